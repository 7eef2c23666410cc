"""Compares the step that the caller applied with the step that was proposed.

A later transformation in a chain may mask or rescale an update. The quasi-Newton model holds
only for the entries that follow it, whereas the sign rule needs no such assumption.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_rprop._default import diagonal
from optax_rprop._default.rotated_state import RETURNED, RotatedState
from optax_rprop._support.trees import Leaves, map_nodes, total

_ROUNDING_ULPS = 2  # Covers the rounding of the update and of its sum with the parameter.


class AppliedStep(NamedTuple):
    """The displacement of the parameters from the last accepted point."""

    offset: Leaves
    is_frozen: Leaves  # Per entry: a descent step was proposed, and the entry did not move.
    is_modified: jax.Array  # Whether any other entry differs from its proposed step.


def assume_applied(state: RotatedState) -> AppliedStep:
    """Returns the proposed step, for a caller that passes no `params`."""
    offset = [jnp.where(state.rejections == RETURNED, 0, step) for step in state.prev_updates]
    return AppliedStep(offset, [jnp.zeros_like(x, bool) for x in offset], jnp.array(False))


def measure_applied(state: RotatedState, params: Leaves, precision: jnp.finfo) -> AppliedStep:
    """Compares `params` with `state.prev_params + state.prev_updates`, up to `precision`."""

    def compare_entries(
        x: jax.Array, origin: jax.Array, proposed: jax.Array, grad: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        offset = jnp.where(state.calls == 0, 0, x - origin)
        rounding = _ROUNDING_ULPS * float(precision.eps) * (jnp.abs(origin) + jnp.abs(proposed))
        differs = jnp.abs(offset - proposed) > rounding + float(precision.tiny)
        # A bound never blocks a descent step, since `with_bounds` masks that gradient.
        is_frozen = differs & (offset == 0) & (jnp.sign(grad) * proposed < 0)
        return offset, is_frozen & (state.rejections != RETURNED), differs & ~is_frozen

    rows = map(compare_entries, params, state.prev_params, state.prev_updates, state.prev_grads)
    offset, is_frozen, differs = map(list, zip(*rows, strict=True))
    # An update that also reverts a rejected step carries the rounding error of that step.
    is_modified = (total(differs) > state.overridden_count) & (state.rejections == 0)
    return AppliedStep(offset, is_frozen, is_modified)


def report_overridden(state: optax.OptState, count: jax.Array) -> optax.OptState:
    """Tells each `RotatedState` in `state` that `count` entries of its step were replaced.

    The caller must apply the next update as proposed, so that the step can still be reverted.
    """

    def add_count(node: RotatedState) -> RotatedState:
        return node._replace(overridden_count=node.overridden_count + count.astype(jnp.int32))

    return map_nodes(add_count, state, RotatedState)


def mask_frozen(applied: AppliedStep, grads: Leaves) -> Leaves:
    """Returns the gradient of the problem in the entries that are not frozen."""
    return [jnp.where(mask, 0, g) for mask, g in zip(applied.is_frozen, grads, strict=True)]


def retry_frozen(
    applied: AppliedStep, state: RotatedState, step: Leaves, growth: jax.typing.ArrayLike
) -> Leaves:
    """Gives each frozen entry of `step` a sign step, which shows when the entry is released.

    That step grows by `growth` up to the size of a first step, because an update that is
    scaled down and then lost to rounding also leaves its entry unchanged.
    """

    def select_step(
        is_frozen: jax.Array, x: jax.Array, grad: jax.Array, last: jax.Array, new: jax.Array
    ) -> jax.Array:
        size = jnp.minimum(growth * jnp.abs(last), diagonal.first_step_sizes(x))
        return jnp.where(is_frozen, -jnp.sign(grad) * jnp.maximum(size, jnp.abs(last)), new)

    rows = state.prev_params, state.prev_grads, state.prev_updates
    return list(map(select_step, applied.is_frozen, *rows, step))
