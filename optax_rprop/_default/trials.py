"""Judges a step from the anchor: whether to keep it, and whether to learn from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_rprop._default.rotated_state import RotatedState
from optax_rprop._support.trees import Leaves, dot, largest, total

# A change of the loss below eps to this power, as a share of it, may be the rounding of a
# long sum. Gradients still resolve it (Hager and Zhang 2006).
_ROUNDING_POWER = 2 / 3
# A rejected step is learned from if q lies between a wall (0) and just past a kink (2),
_LOWEST_Q, _HIGHEST_Q = 0.3, 2.2
_FLAT = 0.1  # and it ends on no plateau, where the slope is below this share of the first.
_VANISHED = 0.05  # a derivative that falls to this share has lost sight of the data,
_PLATEAU_SHARE = 1 / 8  # and on a plateau this share of them has, two at least,
_QUADRATIC_Q = 1.01  # with a q above this: Newton's step makes them vanish too, at q = 1
_SAME_SLOPE = 1e-3  # so close that a long step will not meet it by chance
_MIN_SIGNAL_TO_NOISE = 10  # |s . g| over `value_noise`, from which `value` judges a step.
_MAX_GRADIENT_CHANGE = 8  # |s| . |y| over |s| . |g|, up to which the trapezoid rule judges one.
_ROUNDINGS = 8  # of the loss, by which a rise is more than chance


class Trial(NamedTuple):
    """What a step showed. Gradients and losses are divided by `unit`."""

    s: Leaves  # the step
    y: Leaves  # the gradient's change
    unit: jax.Array
    slope: jax.Array  # s . g at the anchor
    sy: jax.Array  # s . y
    sy_bound: jax.Array  # |s| . |y|
    rise: jax.Array  # of the loss
    q: jax.Array  # the curvature that the losses show over that which the gradients show
    kinked: jax.Array  # most derivatives kept their exact size, as at kinks or under clipping
    plateau: jax.Array
    rejected: jax.Array
    informative: jax.Array
    value_noise: jax.Array


def judge(
    state: RotatedState,
    s: Leaves,
    grads: Leaves,
    value: jax.Array | None,
    is_modified: jax.Array,
    is_reevaluation: jax.Array,
) -> Trial:
    """Evaluates the step `s`, which led from `state.prev_params` to `grads` and `value`.

    A step that `is_modified` by the caller cannot be reverted, so it is accepted. In a
    reevaluation `s` is zero, and any change of `value` is noise or drift.
    """
    unit, pairs = largest(grads + state.prev_grads), list(zip(grads, state.prev_grads, strict=True))
    # A fused multiply-add can leave a residue where the two gradients are equal.
    y = [jnp.where(g == old, 0, g / unit - old / unit) for g, old in pairs]
    slope, sy = dot(s, [g / unit for g in state.prev_grads]), dot(s, y)
    sy_bound = dot(list(map(jnp.abs, s)), list(map(jnp.abs, y)))
    resized = total([jnp.abs(g) != jnp.abs(old) for g, old in pairs])
    kept = total([(jnp.abs(g) == jnp.abs(old)) & (g != 0) for g, old in pairs])

    rise, q, noise = slope + sy / 2, jnp.ones_like(sy), state.value_noise  # the trapezoid rule
    uses_value = jnp.array(False)
    if value is not None:
        eps = max(jnp.finfo(it.dtype).eps.item() for it in (value, unit))
        size = jnp.abs(state.prev_loss) / unit
        seen = (value.astype(state.prev_loss.dtype) - state.prev_loss) / unit
        resolved = jnp.maximum(jnp.abs(seen), jnp.abs(slope)) > eps**_ROUNDING_POWER * size
        # A fixed loss cannot increase along a descent step over which its slope is constant.
        contradicts = (seen > _ROUNDINGS * eps * size) & (sy_bound < -_SAME_SLOPE * slope)
        is_noisy = is_reevaluation | contradicts
        is_noisy |= jnp.abs(slope) < _MIN_SIGNAL_TO_NOISE * noise / unit
        error = (jnp.abs(seen - rise) * unit).astype(noise.dtype)
        noise = jnp.where(is_noisy & jnp.isfinite(error), error, noise)
        uses_value = resolved & ~is_noisy
        rise = jnp.where(uses_value, seen.astype(rise.dtype), rise)
        q = jnp.where(uses_value, 2 * (rise - slope) / sy, q)
    slope_bound = dot(list(map(jnp.abs, s)), [jnp.abs(g) / unit for g in state.prev_grads])
    is_unverified = ~uses_value & (sy_bound > _MAX_GRADIENT_CHANGE * slope_bound)

    kinked = kept > resized
    # A plateau may lie below a start whose background is off, but no way leads down from it.
    vanished = total([jnp.abs(g) < _VANISHED * jnp.abs(old) for g, old in pairs])
    plateau = (vanished >= jnp.maximum(2, _PLATEAU_SHARE * resized)) & (q > _QUADRATIC_Q)
    # Where every derivative keeps its size, the steps are plain Rprop's, which may go uphill.
    rejected = (((rise > 0) & (resized > 0)) | plateau | is_unverified) & ~is_modified
    convex = (q > _LOWEST_Q) & (q < _HIGHEST_Q) & (slope + sy > _FLAT * jnp.abs(slope))
    informative = ~kinked & (sy_bound > 0) & (convex | ~rejected) & ~plateau & ~is_modified
    return Trial(
        s, y, unit, slope, sy, sy_bound, rise, q, kinked, plateau, rejected, informative, noise
    )
