"""The problem: the user's functions, traced anew at every call, and their data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_rprop._default.rotated import for_starts
from optax_rprop._driver import constraints, optimizers
from optax_rprop._rprop.bounds import Bounded, Box, with_bounds
from optax_rprop._support import checks, conversion, models, processes, rows
from optax_rprop._support.settings import without_debugging
from optax_rprop._support.trees import PyTree, nbytes, static
from optax_rprop._tracing import forward
from optax_rprop._tracing.interpreter import HostCallback
from optax_rprop._tracing.program import Cost, add_costs, under_transformation
from optax_rprop._tracing.traced import Traced, trace

_MAX_WIDENINGS = 3  # A widened leaf may widen another at the next update.


class Evaluation(NamedTuple):
    loss: jax.Array
    aux: PyTree
    grads: PyTree  # as JAX gives them: descent follows the conjugate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Its structure says what is computed, and its leaves are the data."""

    evaluate: Traced  # (params, each) -> Evaluation
    validate: Traced | None  # (params, each) -> validation loss
    init: Traced  # params -> opt_state
    update: Traced  # (params, opt_state, loss, grads, each) -> moves, opt_state
    box: Box | None
    fixed: PyTree  # None, or a boolean for every entry
    may_jump: bool = static()  # whether the test for a minimum may choose the next point
    state_bytes: int = static()  # of one start
    # The rest is not shared: `start` and `each` have `count` rows, unless that is `None`.
    start: PyTree = None
    each: PyTree = None
    args: dict[str, jax.Array] | None = None  # The arrays in `args` by name, for diagnoses.
    count: int | None = static(default=None)
    rest: models.Rest | None = static(default=None)  # of the parameters: what is not fitted

    def shared(self) -> "Problem":
        return dataclasses.replace(self, start=None, each=None, args=None, count=None, rest=None)

    def clip(self, params: PyTree) -> PyTree:
        return params if self.box is None else self.box.clip(params)

    def corners(self, params: PyTree) -> list[PyTree]:
        """The lower and the upper bound of every entry."""

        def corner(side: float) -> PyTree:
            def far(x: jax.Array) -> jax.Array:
                return jnp.full_like(x, complex(side, side) if jnp.iscomplexobj(x) else side)

            return self.clip(jax.tree.map(far, params))

        return [corner(-jnp.inf), corner(jnp.inf)]

    @property
    def host_callbacks(self) -> list[HostCallback]:
        parts = (self.evaluate, self.validate, self.init, self.update)
        return [callback for part in parts if part for callback in part.callbacks]

    @property
    def cost(self) -> Cost:
        """Of one step of one start."""
        parts = (self.evaluate, self.validate, self.update)
        return add_costs(*(part.program.cost for part in parts if part))


@without_debugging()
def define(
    losses: Any, has_aux: bool, optimizer: Any, limits: Any, start: Any, data: Any, stacked: bool
) -> Problem:
    """The pairs hold the arguments of `multistart` that are named in the next line."""
    (loss, validation_loss), (bounds, fixed), (args, each) = losses, limits, data
    checks.check_tuples(args=args, each=each)
    given_data = conversion.list_named_leaves("args", args)
    given_data += conversion.list_named_leaves("each", each)
    start, each = map(models.convert_numbers, (start, each))
    args = models.convert_tables(args)
    models.check_numeric("each", each)
    conversion.check_representable("stacked_params" if stacked else "params", start)
    conversion.check_data("args", args)
    conversion.check_data("each", each, first_axis=1)
    (start, rest), (each, each_rest) = models.split(start), models.split(each)
    models.check_trainable(start)
    count = checks.count_rows(stacked_params=start, each=each) if stacked else None
    args = models.map_arrays(models.on_device, args)
    if stacked and not under_transformation():
        args = processes.localize(args) if processes.spans_processes(start) else args
        args = models.map_arrays(rows.off_its_mesh, args)
    is_default = optimizer is None
    optimizer = for_starts(count or 1) if is_default else optimizer
    checks.check_optimizer(optimizer)
    if isinstance(optimizer, Bounded) and bounds is None:  # the test for a minimum needs the box
        optimizer, bounds = optimizer.inner, optimizer.box
    params, row = rows.row_shapes((start, each)) if stacked else (start, each)
    fixed = None if fixed is None else constraints.read_fixed(fixed, params)
    box = None if bounds is None else constraints.read_bounds(bounds, params, fixed)
    may_jump = validation_loss is None and (
        is_default or optimizers.only_descends(optimizer, params)
    )
    optimizer = optimizer if fixed is None else optimizers.holding(optimizer, fixed)
    optimizer = with_bounds(optimizer, *box) if box else optax.with_extra_args_support(optimizer)

    def call(function: Any, params: PyTree, each: PyTree) -> Any:
        try:
            return function(models.merge(params, rest), *args, *models.merge(each, each_rest))
        except Exception as error:
            _note_converted_tables(error, given_data)
            raise

    def plain_loss(params: PyTree, each: PyTree) -> tuple[jax.Array, PyTree]:
        return checks.loss_and_aux(call(loss, params, each), has_aux)

    def loss_and_aux(params: PyTree, each: PyTree) -> tuple[jax.Array, PyTree]:
        if fixed is not None:
            params = jax.tree.map(jnp.where, fixed, jax.lax.stop_gradient(params), params)
        return differentiable(params, each)

    def evaluate(params: PyTree, each: PyTree) -> Evaluation:
        (value, aux), grads = jax.value_and_grad(loss_and_aux, has_aux=True)(params, each)
        return models.map_arrays(models.canonical, Evaluation(value, aux, grads))

    def validate(params: PyTree, each: PyTree) -> jax.Array:
        checks.check_loss("The validation loss", score := call(validation_loss, params, each))
        return jnp.asarray(score, float)

    try:
        differentiable: Any = plain_loss
        evaluated, shapes = trace(evaluate, params, row)
    except ValueError as error:
        if not forward.is_needed(error):
            raise
        differentiable = forward.reversible(plain_loss)
        evaluated, shapes = trace(evaluate, params, row)
    validated = None if validation_loss is None else trace(validate, params, row)[0]
    update = functools.partial(optimizers.update, optimizer, loss_and_aux)
    init, updated, state = _trace_optimizer(optimizer, update, params, shapes.loss, row)
    size = nbytes((state, shapes, [params] * 3))
    parts = evaluated, validated, init, updated
    arrays = {
        name: x for name, x in conversion.list_named_leaves("args", args) if models.is_array(x)
    }
    return Problem(*parts, box, fixed, may_jump, size, start, each, arrays, count, rest)


def _note_converted_tables(error: Exception, data: list[tuple[str, object]]) -> None:
    """Adds a note to `error` if the loss may have expected one of the pandas objects in `data`."""
    if names := [f"`{name}`" for name, leaf in data if models.is_table(leaf)]:
        error.add_note(
            f"The loss receives the numeric pandas objects among {', '.join(names)} as arrays "
            "of their values. To select columns by name, pass `dict(frame)`."
        )


def _trace_optimizer(
    optimizer: optax.GradientTransformation,
    update: Callable[..., tuple[PyTree, optax.OptState]],
    params: PyTree,
    loss: jax.ShapeDtypeStruct,
    each: PyTree,
) -> tuple[Traced, Traced, optax.OptState]:
    """Returns the traced `init` and `update`, and the shapes of the state.

    A compiled loop needs one type for its state. Where `update` widens a leaf, as from the
    Python int 0 to an array of floats, `init` is traced again with the wider type.
    """
    widened = None
    for _ in range(_MAX_WIDENINGS + 1):
        init, state = trace(functools.partial(optimizers.init, optimizer, widened), params)
        updated, (_, widened) = trace(update, params, state, loss, params, each)
        pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(widened), strict=True)
        changed = [path for (path, a), b in pairs if (a.shape, a.dtype) != (b.shape, b.dtype)]
        if not changed:
            return init, updated, state
    raise TypeError(
        f"`optimizer` changes the shape or dtype of state{jax.tree_util.keystr(changed[0])} at "
        "every update, which a compiled loop cannot do. Allocate it at full size in `init`."
    )
