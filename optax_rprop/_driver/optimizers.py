"""What the driver must know of particular optimisers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_rprop._default import refresh
from optax_rprop._support import conversion, models
from optax_rprop._support.trees import PyTree, nodes

_CANNOT_DRIVE = {
    optax.contrib.SAMState: "`sam` moves to points that it does not mean to keep",
    optax.LookaheadState: "`lookahead` needs two sets of parameters",
    optax.contrib.HutchinsonState: "`sophia` needs the loss's second derivatives",
}


def init(
    optimizer: optax.GradientTransformation, state_type: optax.OptState | None, params: PyTree
) -> optax.OptState:
    """Returns `optimizer.init(params)`, widened to the shapes and dtypes of `state_type`."""
    state = optimizer.init(params)
    conversion.check_representable("optimizer.init(params)", state)
    state = jax.tree.map(lambda leaf: models.canonical(jnp.asarray(leaf)), state)
    state = state if state_type is None else jax.tree.map(_widen_leaf, state, state_type)
    reasons = [reason for kind, reason in _CANNOT_DRIVE.items() if nodes(state, kind)]
    for free in nodes(state, optax.contrib.ScheduleFreeState):
        if jax.tree.structure(free.z) != jax.tree.structure(params):  # type: ignore[operator]
            reasons.append("`schedule_free` sees only some of the parameters")
    if reasons:
        raise ValueError(f"{reasons[0]}, so it cannot be driven here. Use it in your own loop.")
    return state


def update(optimizer: Any, loss_and_aux: Any, *args: PyTree) -> tuple[PyTree, optax.OptState]:
    params, state, loss, grads, each = args
    extra = {"value": loss, "grad": grads, "value_fn": lambda point: loss_and_aux(point, each)[0]}
    extra |= {"caller_refreshes": True} if refresh.period(state) else {}
    moves, new = optimizer.update(optax.tree.conj(grads), state, params, **extra)
    moves = jax.tree.map(lambda move, x: jnp.broadcast_to(move, x.shape), moves, params)
    if jax.tree.structure(new) != jax.tree.structure(state):  # type: ignore[operator]
        raise TypeError(
            f"`optimizer.init` returns a state with the structure {jax.tree.structure(state)}, "
            f"but `update` returns {jax.tree.structure(new)}. A compiled loop needs one "
            "structure: use zeros in `init` in place of `None`."
        )
    return moves, jax.tree.map(_widen_leaf, new, state)


def _widen_leaf(leaf: jax.typing.ArrayLike, target: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """Returns `leaf` in the smallest shape and dtype that also hold an array like `target`."""
    array = jnp.asarray(leaf)
    if array.dtype != target.dtype:
        array = array.astype(jnp.result_type(leaf, target.dtype))
    if array.size == 1 and array.shape != target.shape:
        array = jnp.broadcast_to(array, jnp.broadcast_shapes(array.shape, target.shape))
    return models.canonical(array)


def only_descends(optimizer: Any, params: PyTree) -> bool:
    """Whether any lower loss suits it. Weight decay and projections need the parameters."""

    def without_params(params: PyTree) -> None:
        if not searches(state := optimizer.init(params)):
            optax.with_extra_args_support(optimizer).update(params, state, None, value=0.0)

    try:
        jax.eval_shape(without_params, params)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def holding(optimizer: Any, fixed: PyTree) -> optax.GradientTransformationExtraArgs:
    """A zero gradient is not enough: weight decay and noise move an entry without one."""
    inner = optax.with_extra_args_support(optimizer)

    def update(*args: PyTree, **extra: Any) -> tuple[PyTree, optax.OptState]:
        moves, state = inner.update(*args, **extra)
        return jax.tree.map(lambda held, move: jnp.where(held, 0, move), fixed, moves), state

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


def averaged(state: optax.OptState, params: PyTree) -> PyTree | None:
    """The point that `schedule_free` offers as its answer, which is not where it steps from."""
    for free in nodes(state, optax.contrib.ScheduleFreeState):
        return optax.tree.cast_like(optax.contrib.schedule_free_eval_params(free, params), params)
    return None


def wolfe_search(state: optax.OptState) -> Any:
    """The state of a Wolfe search that ends the chain: it has evaluated the next point."""
    if type(state) is tuple and state:
        return wolfe_search(state[-1])
    return state if isinstance(state, optax.ScaleByZoomLinesearchState) else None


def searches(state: optax.OptState) -> list[jax.Array]:
    """For each line search, the evaluations in its last update."""
    return [count for _, count in optax.tree.get_all_with_path(state, "num_linesearch_steps")]


def search_cost(state: optax.OptState) -> tuple[Any, Any]:
    """The losses and the gradients that the last update's line searches evaluated."""
    with_grads = [it.num_linesearch_steps for it in nodes(state, optax.ZoomLinesearchInfo)]
    return jnp.int32(sum(searches(state))), jnp.int32(sum(with_grads))
