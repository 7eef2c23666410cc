"""Momentum whose strength follows the sign rule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_rprop._rprop import rule
from optax_rprop._support import checks
from optax_rprop._support.trees import (
    PyTree,
    as_real,
    dot,
    from_real,
    largest,
    real_leaves,
    real_zeros,
    unzip,
    working_dtype,
)

_RATES = rule.Adaptation(eta_minus=0.5, eta_plus=1.2, min_step_size=0.01, max_step_size=1.0)


class MomentumState(NamedTuple):
    """State of `with_momentum`.

    Attributes:
        inner_state: The wrapped optimiser's state.
        velocity: The running mean of the updates.
        strength: The share of `velocity` that is added to an update.
        prev_updates: The last updates, to take back a step that leaves the domain.
    """

    inner_state: optax.OptState
    velocity: PyTree
    strength: jax.Array
    prev_updates: PyTree


@jax.jit
def _push(
    moves: PyTree, grads: PyTree, state: MomentumState, in_domain: Any, decay: Any
) -> tuple[PyTree, MomentumState]:
    dtype = state.strength.dtype
    slopes, velocities = real_leaves(grads, dtype), jax.tree.leaves(state.velocity)
    unit = largest(slopes)
    downhill = (dot([g / unit for g in slopes], velocities) < 0) & in_domain
    verdict = jnp.where(downhill, rule.AGREED, rule.FLIPPED)
    strength = rule.adapt(state.strength, verdict, _RATES)
    decay = jnp.asarray(decay, dtype)

    def push(move: Any, grad: Any, velocity: Any, last: Any) -> tuple[Any, Any, Any]:
        step = as_real(move) + jnp.where(downhill & (grad != 0), strength * velocity, 0)
        step, last = rule.take_back(step, last, grad, in_domain)
        return from_real(step, move), decay * velocity + (1 - decay) * step, last

    lasts = jax.tree.leaves(state.prev_updates)
    pushed = list(map(push, jax.tree.leaves(moves), slopes, velocities, lasts))
    moves, velocity, prev_updates = unzip(moves, pushed, 3)
    return moves, MomentumState(state.inner_state, velocity, strength, prev_updates)


def with_momentum(
    optimizer: optax.GradientTransformation, decay: jax.typing.ArrayLike = 0.7
) -> optax.GradientTransformationExtraArgs:
    """Adds momentum to an Rprop variant, for as long as it points downhill.

    While the running mean of the updates opposes the gradient, a share of it is
    added to the update and that share grows by 1.2, up to 1. Otherwise nothing
    is added and the share halves, down to 0.01.

    Args:
        optimizer: The transformation to wrap.
        decay: How much of the running mean is kept at each step.

    Returns:
        A transformation whose state is a `MomentumState`.
    """
    checks.check_optimizer(optimizer)
    checks.check_scalar("decay", decay, lambda x: 0 <= x < 1, "from 0 to below 1, such as 0.7")
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> MomentumState:
        checks.check_inexact(params)
        strength = jnp.full((), 0.1, working_dtype(*jax.tree.leaves(params)))
        return MomentumState(inner.init(params), real_zeros(params), strength, real_zeros(params))

    def update(
        updates: PyTree, state: MomentumState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, MomentumState]:
        in_domain = checks.in_domain(extra_args.get("value"))
        moves, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        moves, state = _push(moves, updates, state._replace(inner_state=None), in_domain, decay)
        return moves, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
