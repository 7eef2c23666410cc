"""How long a step is. The last trial stands in for a line search."""

import jax
import jax.numpy as jnp

from optax_rprop._default.trials import Trial
from optax_rprop._support.trees import Leaves, dot

_BOLDNESS = 1.25  # a step that is a little too long teaches more than one that is too short
_MOST_CHANGE = 10.0  # of the promised decrease, from one step to the next
GROWTH = 4.0  # where the loss shows no upward curvature
_FEWEST_ROUNDINGS = 8  # a step must outweigh the rounding of the parameters,
_FAR_FROM_ZERO = 1e-3  # unless their rounding explains more than this share of the loss


def of_repeat(trial: Trial) -> jax.Array:
    """As a multiple of the last step, if that taught nothing."""
    lowest = trial.slope / (2 * (trial.slope - trial.rise))  # of the parabola through both losses
    shorter = jnp.clip(jnp.where(trial.plateau, 0, jnp.nan_to_num(lowest)), 1 / _MOST_CHANGE, 0.5)
    return jnp.where(trial.rejected, shorter, GROWTH)


def of_new_direction(
    trial: Trial, curvature: jax.Array, slope: jax.Array, excused: jax.Array
) -> jax.Array:
    """As a multiple of the quasi-Newton step, along which the loss has this slope.

    If the trial is `excused`, the new step promises no less.
    """
    # The root damps the swing between steps that are too long and too short.
    change = jnp.sqrt(_BOLDNESS * jnp.abs(trial.slope) / curvature)
    change = jnp.clip(change, jnp.where(excused, 1, 1 / _MOST_CHANGE), _MOST_CHANGE)
    same_promise = jnp.abs(trial.slope / slope)
    return jnp.where(curvature > 0, jnp.minimum(change * same_promise, 1), GROWTH * same_promise)


def smallest(x: jax.Array, g: jax.Array, size: jax.Array) -> jax.Array:
    """A step downhill that rounding will not undo."""
    return -jnp.sign(g) * jnp.where(
        x == 0, size, _FEWEST_ROUNDINGS * jnp.finfo(x.dtype).eps * jnp.abs(x)
    )


def resolvable(step: Leaves, x: Leaves, g: Leaves, loss: jax.Array) -> Leaves:
    """Lengthens a step that rounding would undo, as along the floor of a narrow valley."""
    weights = list(map(jnp.abs, g))
    effect, rounding = (dot(list(map(jnp.abs, it)), weights) for it in (step, x))
    needed = _FEWEST_ROUNDINGS * jnp.finfo(effect.dtype).eps * rounding
    too_short = (effect > 0) & (effect < needed) & (needed < _FAR_FROM_ZERO * jnp.abs(loss))
    return [s * jnp.where(too_short, needed / effect, 1) for s in step]
