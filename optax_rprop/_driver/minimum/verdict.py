"""Tells a minimum from a kink, a saddle, an inflection, a plateau or an endless slope.

An optimiser comes to rest at all of them. docs/stopping.md says the same in words.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_rprop._driver.minimum import lines, newton, silence, valley
from optax_rprop._driver.minimum.probes import PRECISION_POWER, Neighbourhood, Tally
from optax_rprop._driver.termination import first_that_applies
from optax_rprop._run.state import Finding
from optax_rprop._support.trees import select

_SMOOTH = 1e-3  # of a probe's change of slope: beside a kink, the slope itself is as large
_NEAR = 4  # reaches: the probes vouch for a step of this length
# Along a flat direction, rounding alone gives Newton's step less length, or less of the tolerance.
_FLAT_REACHES, _FLAT_SHARE = 2, 0.1
_SOFT_REACHES = 16  # so far that a third derivative shows
_CLOSE_FIT = 30  # times the loss: where one probe raises it so much, a valley can hide most of it


class Verdict(NamedTuple):
    finding: jax.Array
    point: jax.Array  # the best one to evaluate next
    evaluations: jax.Array
    suspects: jax.Array  # parameters that may have been wrongly taken for zero, or for held
    shortened: jax.Array  # whether the loss left the parabola within a reach


def examine(around: Neighbourhood, most_probes: jax.Array, can_wait: jax.Array) -> Verdict:
    """If the run `can_wait`, a valley too flat to measure is left to the optimiser for now."""
    # 1. Set aside the parameters that have no effect.
    survey = silence.survey(around)

    # 2. Fit a parabola to the others.
    model = newton.solve(around, survey, most_probes)
    solved = newton.is_solved(around, model, around.free & ~survey.silent)
    kinked = around.is_rounding(model.length)
    flat = model.curvature < around.least_curvature

    # 3. Weigh Newton's step. An optimum at zero has no size of its own, so the start lends one.
    negligible = around.rounding_of_fall
    tolerance = around.tolerance + jnp.minimum(around.rounding(model.response), negligible)
    size = jnp.where(model.gain <= negligible, around.size, jnp.abs(around.point))

    def is_short(step: jax.Array) -> jax.Array:
        return jnp.all(jnp.abs(step * around.reach) <= around.eps**PRECISION_POWER * size)

    smooth = model.gain <= _SMOOTH * jnp.sum(model.response) * model.length**2
    # Probes may shrink until a kink hides in the tolerance. Its slope does not shrink with them.
    rough = ~smooth & (model.length < 1)
    futile = smooth & (model.gain <= tolerance)
    near = jnp.all(jnp.abs(model.step) <= _NEAR)
    settled = is_short(model.step) | (futile & near)
    # A direction that is really flat has no slope either. A loss of zero needs no such proof.
    is_zero = jnp.abs(around.loss) <= tolerance
    slopes = jnp.any(jnp.abs(model.step) > _FLAT_REACHES) & ~is_zero
    share = model.gain / _FLAT_SHARE
    slopes &= (around.tolerance < share) & (share < jnp.abs(around.loss))

    # The probes' own errors may have made so low a curvature, and hidden a long way down.
    faint = (model.curvature * model.length < around.probe_error) & ~is_zero
    close_fit = jnp.sum(model.response) > _CLOSE_FIT * jnp.abs(around.loss)
    in_doubt = faint & (close_fit | ~(settled | flat))

    # 4. See what the loss really does, where the parabola may be wrong.
    checks = valley.routes(model, in_doubt)
    tally, seen = _look_farther(around, survey, model, settled, tolerance, checks)
    at_step, beyond = seen.slopes[0] / jnp.sum(model.step * around.centre.grad)
    hides = in_doubt & valley.may_hide_a_fall(around, model, seen.slopes[-len(checks) :, 0])
    lower = (tally.lowest < -tolerance) & ~is_short(around.step_to(tally.point))
    level = seen.level[0]  # at Newton's point, as the parabola said
    fading = ~level & (at_step > 0) & (at_step < 1) & (beyond >= 0) & (beyond < at_step / 2)

    minimum = jnp.where(jnp.any(survey.silent), int(Finding.minimum_of_some), int(Finding.minimum))
    reasons = [
        (Finding.crossed_bounds, jnp.any(around.lower > around.upper)),
        (Finding.nothing, tally.evaluations >= around.most),
        (Finding.endless_slope, tally.lowest == -jnp.inf),
        (Finding.lower_loss, lower),
        (Finding.no_move, jnp.any(around.frozen) & ~jnp.any(around.moved)),
        (Finding.plateau, survey.plateau),
        (Finding.domain_edge, model.outside),
        (minimum, kinked & smooth & is_zero),  # but for noise
        (Finding.kink, kinked),
        (Finding.endless_slope, fading & ~near),
        (Finding.curved_valley, hides & (close_fit | ~level)),
        (Finding.kink, rough & ~is_zero & (model.gain > around.rounding(model.response))),
        (minimum, solved & (settled | level | futile) & ~(flat & (can_wait | slopes))),
        (Finding.kink, rough),
    ]
    beaten = lower | (tally.lowest < -model.gain - around.rounding_of_loss)
    point = jnp.where(beaten, tally.point, around.after(model.step))
    finding = first_that_applies(reasons, Finding.unresolved)
    suspects = around.mistaken_for_zero(model.response) | around.barely_held
    return Verdict(finding, point, tally.evaluations, suspects, model.length < 1)


def _look_farther(
    around: Neighbourhood,
    survey: silence.Survey,
    model: newton.Model,
    settled: jax.Array,
    tolerance: jax.Array,
    checks: list[lines.Line],
) -> tuple[Tally, lines.Seen]:
    """Follows Newton's step, the softest direction and `checks`, in that order."""
    # A silent parameter may be frozen, so no point counts at which it has moved.
    nothing = around.nothing_yet()._replace(evaluations=model.tally.evaluations)
    tally = select(jnp.any(survey.silent), nothing, model.tally)
    # The probes went one way along that direction, so an inflection falls on the other side.
    behind = -_SOFT_REACHES * model.length * model.softest
    # Beside a kink the parabola is no guide, but a probe that went down is.
    behind = jnp.where(tally.lowest < -tolerance, around.step_to(tally.point), behind)
    probed, curved = model.directions > 0, model.curvature > 0
    routes = [
        lines.Line(model.step, wanted=~settled, backtracks=jnp.array(True)),
        lines.Line(behind, wanted=probed, backtracks=~curved),
        lines.Line(-behind, probed & (~curved | (survey.evaluations > 0)), backtracks=~curved),
    ]
    return lines.follow(around, routes + checks, tolerance, tally)
