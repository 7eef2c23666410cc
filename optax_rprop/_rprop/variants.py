"""The four Rprop variants of Igel and Hüsken, as Optax transformations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_rprop._rprop.rule import Adaptation, OnFlip, apply_rule
from optax_rprop._support import checks
from optax_rprop._support.trees import (
    PyTree,
    as_real,
    from_real,
    jit_under_trace,
    spread_real,
    unzip,
    working_dtype,
)

_NEEDS_VALUE = """\
irprop_plus compares each loss with the last one, so `update` needs it:
    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = optimizer.update(grads, opt_state, params, value=loss)
Flax's `TrainState.apply_gradients` does not pass it on. Instead, write:
    updates, opt_state = state.tx.update(grads, state.opt_state, state.params, value=loss)
    params = optax.apply_updates(state.params, updates)
    state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
Or use irprop_minus, which needs no loss."""


class RpropState(NamedTuple):
    """State of the four variants. A field that a variant never reads is `None`.

    The leaves of a complex parameter have one more axis, for its two parts.

    Attributes:
        step_sizes: One step size per parameter, in float32 or wider.
        prev_grads: What the rule reads of the last gradient, as one `int8` per
            parameter. Bits 0 and 1: the stored derivative is positive, negative.
            Bits 2 and 3: its sign agreed with, differed from the one before.
            Bit 4: the step may be taken back. Bit 5: a step was taken back.
        prev_updates: The last updates (Rprop+ and iRprop+).
        prev_loss: The last `value`, in JAX's widest enabled float (iRprop+).
    """

    step_sizes: PyTree
    prev_grads: PyTree
    prev_updates: PyTree | None
    prev_loss: jax.Array | None


@jit_under_trace(static_argnums=2)
def _init(params: PyTree, firsts: list[Any], on_flip: OnFlip) -> RpropState:
    real = jax.tree.map(as_real, params)
    leaves, structure = jax.tree.flatten(real)

    def fill(leaf: jax.Array, first: jax.typing.ArrayLike) -> jax.Array:
        dtype = working_dtype(leaf)
        return jnp.zeros_like(leaf, dtype) + jnp.asarray(first, dtype)

    def zeros(dtype: Any = None) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros_like(x, dtype or x.dtype), real)

    unknown = jnp.full((), jnp.inf, jnp.result_type(float))
    return RpropState(
        step_sizes=jax.tree.unflatten(structure, map(fill, leaves, firsts)),
        prev_grads=zeros(jnp.int8),
        prev_updates=zeros() if on_flip.backtracks else None,
        prev_loss=unknown if on_flip is OnFlip.REVERT_IF_WORSE else None,
    )


def _rprop(
    on_flip: OnFlip, initial_step_size: PyTree, rates: Adaptation
) -> optax.GradientTransformationExtraArgs:
    checks.check_rates(rates.eta_minus, rates.eta_plus)
    checks.check_step_sizes(initial_step_size, rates.min_step_size, rates.max_step_size)
    needs_loss = on_flip is OnFlip.REVERT_IF_WORSE

    def init(params: PyTree) -> RpropState:
        checks.check_inexact(params)
        return _init(params, spread_real("initial_step_size", initial_step_size, params), on_flip)

    def update(
        updates: PyTree,
        state: RpropState,
        params: PyTree = None,
        *,
        value: jax.typing.ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, RpropState]:
        del params, extra_args
        in_domain = checks.in_domain(value)
        loss = None
        revert_flips: jax.typing.ArrayLike = True
        if needs_loss:
            if value is None:
                raise TypeError(_NEEDS_VALUE)
            last_loss = jnp.asarray(state.prev_loss)
            loss = jnp.array(value, last_loss.dtype)
            revert_flips = loss > last_loss

        def step(grad: Any, size: Any, flags: Any, last: Any, floor: Any, cap: Any) -> Any:
            limits = rates._replace(min_step_size=floor, max_step_size=cap)
            move, size, flags, last = apply_rule(
                as_real(grad), size, flags, last, limits, in_domain, revert_flips, on_flip
            )
            return from_real(move, grad), size, flags, last

        grads, structure = jax.tree.flatten(updates)
        leaves_of = structure.flatten_up_to  # type: ignore[attr-defined]
        stepped = list(
            map(
                step,
                grads,
                leaves_of(state.step_sizes),
                leaves_of(state.prev_grads),
                leaves_of(state.prev_updates) if on_flip.backtracks else [None] * len(grads),
                spread_real("min_step_size", rates.min_step_size, updates),
                spread_real("max_step_size", rates.max_step_size, updates),
            )
        )
        moves, sizes, flags, lasts = unzip(updates, stepped, 4)
        return moves, RpropState(sizes, flags, lasts if on_flip.backtracks else None, loss)

    return optax.GradientTransformationExtraArgs(init, update)


def irprop_plus(
    initial_step_size: PyTree = 0.1,
    eta_minus: jax.typing.ArrayLike = 0.5,
    eta_plus: jax.typing.ArrayLike = 1.2,
    min_step_size: PyTree = 1e-6,
    max_step_size: PyTree = 50.0,
) -> optax.GradientTransformationExtraArgs:
    """iRprop+, the variant that Igel and Hüsken recommend.

    Each parameter moves against the sign of its derivative by its own step size,
    which grows while the sign holds and shrinks when it changes. After a change,
    the parameter's last step is reverted if the loss rose, and otherwise it
    rests. `update` therefore needs the loss, as `value=`.

    A step that lands on a non-finite `value` or a NaN gradient is taken back.
    Put Rprop last in an `optax.chain`: it reverts the updates that it emitted.

    Args:
        initial_step_size: The length of the first step. This and the two limits
            may be a number, or a pytree prefix of the parameters whose leaves
            are numbers or arrays.
        eta_minus: Shrinks a step size when the sign changes; between 0 and 1.
        eta_plus: Grows a step size when the sign holds; above 1.
        min_step_size: A sign change never shrinks a step size below this.
        max_step_size: No new step is longer than this.

    Returns:
        A transformation whose state is an `RpropState`, and whose updates go
        straight to `optax.apply_updates`.

    Examples:
        >>> optimizer, x = irprop_plus(), jnp.array([1.0, -2.0])
        >>> state = optimizer.init(x)
        >>> loss, grads = jax.value_and_grad(lambda x: jnp.sum(x**2))(x)
        >>> updates, state = optimizer.update(grads, state, value=loss)
        >>> print(optax.apply_updates(x, updates))
        [ 0.9 -1.9]

    References:
        Igel and Hüsken, Empirical evaluation of the improved Rprop learning
        algorithms, Neurocomputing 50, 2003.
    """
    rates = Adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
    return _rprop(OnFlip.REVERT_IF_WORSE, initial_step_size, rates)


def irprop_minus(
    initial_step_size: PyTree = 0.1,
    eta_minus: jax.typing.ArrayLike = 0.5,
    eta_plus: jax.typing.ArrayLike = 1.2,
    min_step_size: PyTree = 1e-6,
    max_step_size: PyTree = 50.0,
) -> optax.GradientTransformationExtraArgs:
    """iRprop-: a parameter whose derivative changes sign rests for one step.

    This is the rule of `torch.optim.Rprop`.

    The arguments are those of `irprop_plus`. `value=` is optional: it lets the
    optimiser take back a step that lands on a non-finite loss.
    """
    rates = Adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
    return _rprop(OnFlip.REST, initial_step_size, rates)


def rprop_plus(
    initial_step_size: PyTree = 0.1,
    eta_minus: jax.typing.ArrayLike = 0.5,
    eta_plus: jax.typing.ArrayLike = 1.2,
    min_step_size: PyTree = 1e-6,
    max_step_size: PyTree = 50.0,
) -> optax.GradientTransformationExtraArgs:
    """Rprop+: a parameter whose derivative changes sign reverts its last step.

    This is Riedmiller and Braun's original, and the Rprop of Neural Smithing.

    The arguments are those of `irprop_plus`. `value=` is optional: it lets the
    optimiser take back a step that lands on a non-finite loss.
    """
    rates = Adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
    return _rprop(OnFlip.REVERT, initial_step_size, rates)


def rprop_minus(
    initial_step_size: PyTree = 0.1,
    eta_minus: jax.typing.ArrayLike = 0.5,
    eta_plus: jax.typing.ArrayLike = 1.2,
    min_step_size: PyTree = 1e-6,
    max_step_size: PyTree = 50.0,
) -> optax.GradientTransformationExtraArgs:
    """Rprop-: every parameter steps on every call, also after a change of sign.

    The arguments are those of `irprop_plus`. `value=` is optional: it lets the
    optimiser take back a step that lands on a non-finite loss.
    """
    rates = Adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
    return _rprop(OnFlip.STEP, initial_step_size, rates)
