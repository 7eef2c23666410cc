"""Checks a curvature so low that the probes' own errors may have made it.

Newton's step then looks short, though the floor of a curved valley may lead far lower.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_rprop._driver.minimum.lines import Line
from optax_rprop._driver.minimum.newton import Model
from optax_rprop._driver.minimum.probes import Neighbourhood
from optax_rprop._support.trees import largest

# Two probes measure the curvature again, since one may agree by chance. The third goes a third of
# a parameter's size in float32, to see whether the valley is straight.
REACHES = np.array([2, -2, -1024])
_SAME = 0.1  # of the curvature: a second measurement may differ so much,
_WALL = 3  # and by this many times what the far probe shows that the bend adds at 2 reaches
_STRAIGHT = 5  # times the curvature: a far probe that meets more has run up a wall


def _unit(model: Model) -> jax.Array:
    return model.length * model.softest / largest([model.softest])


def routes(model: Model, wanted: jax.Array) -> list[Line]:
    return [Line(int(it) * _unit(model), wanted, jnp.array(False)) for it in REACHES]


def may_hide_a_fall(around: Neighbourhood, model: Model, slopes: jax.Array) -> jax.Array:
    """Whether the valley is curved, and its curvature was chance. The slopes are of `routes`."""
    unit, reaches, least = _unit(model), REACHES.astype(slopes.dtype), around.least_curvature
    changes = slopes / reaches - jnp.sum(unit * around.centre.grad)
    curvatures = changes / (reaches * jnp.sum(model.response * unit**2))
    near, far = curvatures[:-1], jnp.abs(curvatures[-1])
    bend = _WALL * jnp.nan_to_num(far, posinf=0) * (reaches[0] / reaches[-1]) ** 2
    confirmed = jnp.all(jnp.abs(near - model.curvature) <= _SAME * model.curvature + least + bend)
    straight = far <= _STRAIGHT * jnp.maximum(model.curvature, least)
    return ~confirmed & ~straight
