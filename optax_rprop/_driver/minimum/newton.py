"""Newton's step, by conjugate gradients on differences of gradients.

Many losses have no second derivative. Each probe is a step s, which changes the gradient by y.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_rprop._driver.minimum.probes import SHRINK, Neighbourhood, Tally
from optax_rprop._driver.minimum.silence import Survey
from optax_rprop._support.trees import largest, select

_FEW = 12  # parameters, up to which every direction is probed
_RANDOM_PROBES = 3  # with more, they give the parameters' scales: one alone cancels too often
_MOST_KEPT, _MOST_ENTRIES = 128, 2**20  # of the directions, to keep new ones conjugate
_HIDDEN = 1e-3  # a direction not yet probed may be so much softer than the softest that was
_FLAT = 4  # in eps: a relative curvature below this is rounding, and counts as eps


class Model(NamedTuple):
    """The parabola along the directions probed so far. A downward curvature counts as upward."""

    step: jax.Array  # to its minimum
    gain: jax.Array  # that the step promises
    residual: jax.Array  # the gradient there
    softest: jax.Array  # the direction of the lowest curvature
    curvature: jax.Array  # along that, relative to `response`
    response: jax.Array  # the size of each derivative's change over a random probe
    length: jax.Array  # of the next probe
    outside: jax.Array  # whether the last probe left the loss's domain
    directions: jax.Array  # their number
    steps: jax.Array  # the last of them as rows,
    changes: jax.Array  # their y / s . y,
    inverses: jax.Array  # and their 1 / s . y
    tally: Tally


def is_solved(around: Neighbourhood, model: Model, free: jax.Array) -> jax.Array:
    """Whether the directions not yet probed cannot matter."""
    size, r = jnp.sum(free), model.residual
    softest = jnp.maximum(model.curvature, around.least_curvature)
    hidden = jnp.sum(r * (r / model.response)) / (2 * _HIDDEN * softest)
    spanned = (model.directions >= size) & (size <= len(model.steps))
    negligible = hidden <= around.tolerance + around.rounding(model.response)
    return spanned | ((model.directions >= _FEW) & negligible)


def solve(around: Neighbourhood, survey: Survey, most: jax.Array) -> Model:
    free, base, size = around.free & ~survey.silent, survey.base, around.point.size
    kept = max(1, min(size, _MOST_KEPT, _MOST_ENTRIES // size))
    random_probes, eps = 1 if size <= _FEW else _RANDOM_PROBES, jnp.min(around.eps)

    def direction(old: Model) -> jax.Array:
        """Downhill where the parabola has not been, and conjugate to where it has."""
        downhill = -old.residual / old.response
        is_random = (old.directions < random_probes) | jnp.all(downhill == 0)
        new = jnp.where(free, jnp.where(is_random, around.random(old.directions + 1), downhill), 0)
        for _ in range(2):  # the second pass takes out what rounding left
            new /= largest([new])
            overlaps = jnp.matmul(old.changes, new, precision="highest")
            new -= jnp.matmul(overlaps, old.steps, precision="highest")
        return new / largest([new])

    def extend(old: Model, s: jax.Array, y: jax.Array) -> Model:
        response = jnp.maximum(old.response, jnp.abs(y))
        response = jnp.where(y != 0, response, jnp.maximum(response, eps * largest([y])))
        response = jnp.where(old.directions < random_probes, response, old.response)
        # The errors of earlier probes left some of their directions in s. Its own y shows how much.
        left = jnp.matmul(old.steps, y, precision="highest")
        s -= jnp.matmul(left * old.inverses, old.steps, precision="highest")
        y -= jnp.matmul(left, old.changes, precision="highest")
        curvature = jnp.nan_to_num(jnp.sum(s * y) / jnp.sum(response * s**2))
        y = jnp.where(jnp.abs(curvature) > _FLAT * eps, y, eps * response * s)
        slope, inverse = jnp.sum(s * old.residual), jnp.nan_to_num(1 / jnp.sum(s * y), posinf=0)
        alpha, row = -slope * inverse, old.directions % kept
        return old._replace(
            step=old.step + jnp.sign(inverse) * alpha * s,
            gain=old.gain + jnp.abs(alpha * slope) / 2,
            residual=old.residual + alpha * y,
            softest=jnp.where(curvature < old.curvature, s, old.softest),
            curvature=jnp.minimum(curvature, old.curvature),
            response=response,
            directions=old.directions + 1,
            steps=old.steps.at[row].set(s),
            changes=old.changes.at[row].set(y * inverse),
            inverses=old.inverses.at[row].set(inverse),
        )

    def probe(old: Model) -> Model:
        found, tally = around.probe(base.step + old.length * direction(old), old.tally)
        # Rounding may shift a silent parameter, which must not come to count as moved.
        s, y = (jnp.where(free, x, 0) for x in (found.step - base.step, found.grad - base.grad))
        fits = around.follows_parabola(base, found, old.length, old.response)
        longer = extend(old, s / old.length, y / old.length)
        new = select(fits, longer, old._replace(length=old.length / SHRINK))
        return new._replace(outside=~found.is_finite, tally=tally)

    def unfinished(now: Model) -> jax.Array:
        done = is_solved(around, now, free) | around.is_rounding(now.length)
        return ~done & (now.tally.evaluations < most)

    zero, vector = around.centre.rise, around.centre.step
    start = Model(
        step=vector,
        gain=zero,
        residual=jnp.where(free, around.centre.grad, 0),
        softest=vector,
        curvature=zero + jnp.inf,
        response=vector + jnp.finfo(zero.dtype).tiny,
        length=survey.length,
        outside=jnp.array(False),
        directions=jnp.int32(0),
        steps=jnp.zeros((kept, size), zero.dtype),
        changes=jnp.zeros((kept, size), zero.dtype),
        inverses=jnp.zeros(kept, zero.dtype),
        tally=around.nothing_yet()._replace(evaluations=survey.evaluations),
    )
    return jax.lax.while_loop(unfinished, probe, start)
