"""One step of `rotated_rprop`, put together from its parts. docs/rotated.md derives it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_rprop._default import applied, axes, diagonal, lengths, refresh, secants
from optax_rprop._default.rotated_state import RETURNED, RotatedState
from optax_rprop._default.trials import Trial, judge
from optax_rprop._rprop import rule
from optax_rprop._support.packing import Packing
from optax_rprop._support.trees import (
    Leaves,
    PyTree,
    as_real,
    dot,
    everywhere,
    from_real,
    select,
)

PARTS = (
    "sign_rule",
    "diagonal",
    "floor",
    "axes",
    "secants",
    "conjugacy",
    "ageing",
    "cubic",
    "lengths",
)

_AGEING = 1.01  # per step: BFGS soon mends a curvature that is too low, but not one too high
_MOST_CUBIC = 2.0  # the factor by which the losses may correct the gradients' curvature
_LEAST_CURVATURE = 1e-6  # of |s| . |y|: below it, s . y is mostly rounding
_MAX_SIGN_STEP = 50.0  # Limits growth while updates are modified, as in the four variants.
_MIN_SLOPE_CHANGE = 0.1  # |s| . |y| over |s . g|, below which a step is much too short.
_NEGLIGIBLE_FRACTION = 0.01  # Of the mean contribution of an entry to s . g and to s . y.
_MOST_REJECTIONS = 6  # in a row, before the anchor is evaluated again: the loss may have changed


class _Method(NamedTuple):
    layout: Packing
    rates: rule.Adaptation
    without: frozenset[str]
    precision: jnp.finfo  # The lowest among the parameters and their gradients.


def _learn_diagonal(
    method: _Method,
    state: RotatedState,
    trial: Trial,
    grads: Leaves,
    step: applied.AppliedStep,
    resize: jax.Array,
) -> tuple[RotatedState, jax.Array]:
    """Updates the axes' statistics, Δ and R. Also returns the scale of D.

    `resize` multiplies Δ when the last step is repeated with another length.
    """
    sy_bound = jnp.where(trial.informative, trial.sy_bound, 1)
    change = [jnp.where(trial.informative, y / sy_bound, 0) for y in trial.y]
    g, s, y = (
        axes.rotate(method.layout, state.axes, vector)
        for vector in ([g / trial.unit for g in grads], trial.s, change)
    )

    def update_flags(derivative: jax.Array, flags: jax.Array, is_frozen: jax.Array) -> jax.Array:
        new = rule.compare_signs(derivative, flags, in_domain=True, on_flip=rule.OnFlip.REST)
        return jnp.where(is_frozen & (derivative == 0), flags & rule.SIGN, new)

    signs, sizes = list(map(update_flags, g, state.signs, step.is_frozen)), state.step_sizes
    if "sign_rule" not in method.without:
        sizes = [rule.adapt(*pair, method.rates) for pair in zip(sizes, signs, strict=True)]
    counts = [trial.informative & (derivative != 0) for derivative in g]
    # The rule proposes; the steps really taken keep its sizes from drifting apart.
    sizes = list(map(diagonal.running_size, sizes, s, counts))
    responses = list(map(diagonal.running_size, state.responses, y, counts))
    if "floor" not in method.without:
        # Sign steps do not update R, and their sizes must be free to shrink.
        floored = diagonal.keep_share(sizes, state.step_sizes, responses)
        sizes = select(trial.informative | trial.rejected, floored, sizes)
    if "diagonal" in method.without:
        sizes, responses = ([jnp.full_like(x, dot(it, it) ** 0.5) for x in it] for it in (s, y))
        sizes = select(trial.informative, sizes, state.step_sizes)
    gamma = diagonal.scale(sizes, responses, s, y) / sy_bound

    def limit_step_size(
        size: jax.Array, previous: jax.Array, s: jax.Array, g: jax.Array
    ) -> jax.Array:
        # Only an informative step draws Δ towards |s|, so no other may let it outgrow the steps.
        largest = jnp.where(step.is_modified, _MAX_SIGN_STEP, lengths.GROWTH * jnp.abs(s))
        largest = jnp.where(trial.informative, jnp.inf, jnp.maximum(largest, previous))
        size = jnp.minimum(jnp.where(g == 0, size, resize * size), largest)
        return jnp.clip(size, method.rates.min_step_size, method.rates.max_step_size)

    sizes = list(map(limit_step_size, sizes, state.step_sizes, s, g))
    bases = axes.observe(method.layout, state.axes, trial.s, change)
    return state._replace(step_sizes=sizes, signs=signs, responses=responses, axes=bases), gamma


def _cubic(method: _Method, trial: Trial) -> jax.Array:
    """At the new anchor, the curvature of the cubic through both points over s . y (Biggs 1971)."""
    factor = jnp.clip(4 - 3 * trial.q, 1 / _MOST_CUBIC, _MOST_CUBIC)
    return jnp.where(trial.rejected | (trial.sy <= 0) | ("cubic" in method.without), 1, factor)


def _drop_negligible_entries(trial: Trial, grads: Leaves) -> Leaves:
    """Returns `trial.s` without the entries that had no measurable effect on the loss.

    The pair says nothing about their curvature. Extrapolating along it would move them
    outside the trust region, whatever the sign of their derivative.
    """
    effect = jnp.minimum(jnp.abs(trial.slope), jnp.abs(trial.sy))
    threshold = _NEGLIGIBLE_FRACTION * effect / sum(s.size for s in trial.s)
    return [
        jnp.where(jnp.abs(s) * (jnp.abs(g) / trial.unit + jnp.abs(y)) < threshold, 0, s)
        for s, y, g in zip(trial.s, trial.y, grads, strict=True)
    ]


def _learn_secant(method: _Method, state: RotatedState, trial: Trial) -> RotatedState:
    if "secants" in method.without:
        return state
    ageing = jnp.where(trial.informative & ("ageing" not in method.without), _AGEING, 1)
    old = state.secants._replace(
        gains=state.secants.gains * (ageing * trial.unit / state.grad_unit)
    )
    curved = trial.informative & (trial.sy > _LEAST_CURVATURE * trial.sy_bound)
    s, y = _drop_negligible_entries(trial, state.prev_grads), trial.y
    if "conjugacy" not in method.without:
        s, y = secants.conjugate_to_last(old, s, y)
    sy = dot(s, y)
    gain = jnp.where(curved, 1 / (_cubic(method, trial) * sy), 0)
    return state._replace(secants=secants.remember(old, s, [x / sy for x in y], gain))


def _propose(
    method: _Method, state: RotatedState, trial: Trial, gamma: jax.Array
) -> tuple[Leaves, jax.Array]:
    """A step in a new direction from the anchor, and whether it leads downhill."""
    g, plain = [g / trial.unit for g in state.prev_grads], ~trial.informative

    def along_axis(size: jax.Array, response: jax.Array, flags: jax.Array, g: jax.Array) -> Any:
        rests = rule.has(flags, rule.FLIPPED) & ~trial.rejected
        rprop = jnp.where(rests, 0, -size * jnp.sign(g))
        return jnp.where(plain, rprop, diagonal.descend(size, response, gamma * g))

    def explore(rest: Leaves) -> Leaves:
        rotated = axes.rotate(method.layout, state.axes, rest)
        r = list(map(along_axis, state.step_sizes, state.responses, state.signs, rotated))
        r = axes.rotate(method.layout, state.axes, r, back=True)
        loss = jnp.where(plain, 0, state.prev_loss / trial.unit)
        return lengths.resolvable(r, state.prev_params, rest, loss)

    step = secants.step(state.secants, g, explore, used=~plain)
    slope = dot(step, g)
    # A step may fail only because it held an entry whose derivative happened to be zero.
    held = ~everywhere(lambda g, y: (g != 0) | (y == 0), g, trial.y) & (state.rejections == 1)
    length = lengths.of_new_direction(trial, _cubic(method, trial) * trial.sy, slope, held)
    length = jnp.where(plain | ("lengths" in method.without), 1, length)
    return [length * s for s in step], plain | ((slope < 0) & jnp.isfinite(length * slope))


def _is_lost_to_rounding(trial: Trial, state: RotatedState) -> jax.Array:
    """Returns whether rounding removed most of a step over which the gradient hardly changed.

    The gradient of a drifting loss changes a little even then, so `trial.y` is not zero.
    """
    proposed_slope = dot(state.prev_updates, [g / trial.unit for g in state.prev_grads])
    is_too_short = trial.sy_bound < -_MIN_SLOPE_CHANGE * trial.slope
    return is_too_short & (trial.slope > proposed_slope / 2) & (state.overridden_count == 0)


def _advance(
    method: _Method, state: RotatedState, grads: Leaves, params: Leaves | None, value: Any
) -> tuple[Leaves, RotatedState, jax.Array]:
    """One step, on packed real arrays. Also returns whether the anchor stays."""
    first, returned, rates = state.calls == 0, state.rejections == RETURNED, method.rates
    if params is None:
        step = applied.assume_applied(state)
        params = jax.tree.map(jnp.add, state.prev_params, step.offset)
    else:
        step = applied.measure_applied(state, params, method.precision)
    offset = step.offset

    # 1. Judge the step that led here. Nothing is learned outside the domain, or on the way back.
    lost = ~everywhere(jnp.isfinite, grads)
    if value is not None:
        lost |= ~jnp.isfinite(value) & jnp.isfinite(state.prev_loss)
    lost &= ~first
    at_anchor = everywhere(lambda s: s == 0, offset)
    idle = lost | (returned & ~at_anchor)
    seen = select(idle, state.prev_grads, jax.tree.map(_bounded, grads))
    anchor_grads, trial_grads = state.prev_grads, seen
    seen = applied.mask_frozen(step, seen)
    state = state._replace(prev_grads=applied.mask_frozen(step, anchor_grads))
    step = step._replace(is_modified=step.is_modified & ~idle)
    s = [jnp.where(idle, 0, x) for x in offset]
    trial = judge(state, s, seen, value, step.is_modified, is_reevaluation=at_anchor & ~first)
    rejected = trial.rejected & ~idle & ~at_anchor
    trial, stays = trial._replace(rejected=rejected), idle | rejected
    rejections = jnp.where(rejected, state.rejections + 1, 0)
    returns = lost | (rejections >= _MOST_REJECTIONS)

    # 2. Learn from it, and move the anchor.
    repeat = jnp.where(lost, rates.eta_minus**2, jnp.where(returned, 1, lengths.of_repeat(trial)))
    fruitless = ~trial.informative & (rejected | (trial.sy_bound == 0))
    fruitless |= _is_lost_to_rounding(trial, state) & ~stays
    fruitless &= ~first & ~step.is_modified
    resize = jnp.where(fruitless & (lost | ~at_anchor), jnp.sqrt(repeat), 1)
    new, gamma = _learn_diagonal(method, state, trial, seen, step, resize)
    new = _learn_secant(method, new, trial)
    # Without a new gradient from a new point, the sign rule does not apply.
    unadapted = [jnp.maximum(resize * x, rates.min_step_size) for x in state.step_sizes]
    new = new._replace(
        calls=optax.safe_increment(state.calls),
        step_sizes=select(idle | (at_anchor & ~first), unadapted, new.step_sizes),
        prev_params=select(stays, state.prev_params, params),
        prev_grads=select(stays, state.prev_grads, seen),
        prev_loss=jnp.where(stays, state.prev_loss, 0 if value is None else value),
        grad_unit=trial.unit,
        rejections=jnp.where(returns, RETURNED, rejections),
        due=refresh.is_scheduled(state),
        value_noise=jnp.where(idle, state.value_noise, trial.value_noise),
        overridden_count=jnp.zeros_like(state.overridden_count),
    )

    # 3. Take a new direction, or the last one with another length.
    proposed, downhill = _propose(method, new, trial, gamma)
    repeats = ~downhill | (fruitless & ~(rejected & trial.kinked))
    repeat = jnp.where(downhill, repeat, rates.eta_minus)
    proposed = select(repeats, [repeat * s for s in state.prev_updates], proposed)
    smallest = list(map(lengths.smallest, new.prev_params, new.prev_grads, new.step_sizes))
    proposed = select(at_anchor & ~first & ~returned & ~lost, smallest, proposed)
    new = new._replace(prev_grads=select(stays, anchor_grads, trial_grads))
    proposed = applied.retry_frozen(step, new, proposed, rates.eta_plus)

    def next_step(step: Any, offset: Any, g: Any, anchor_grad: Any) -> Any:
        step = jnp.where((anchor_grad == 0) & (g == 0), 0, step)
        step = jnp.clip(step, jnp.negative(rates.max_step_size), rates.max_step_size)
        # A frozen entry is left where it is, unless that keeps the loss from falling.
        step = jnp.where((g == 0) & (new.rejections == 1), offset, step)
        move = jnp.where(returns, 0, step) - jnp.where(stays & ~lost, offset, 0)
        move = jnp.where(jnp.isnan(g) & (first | returned), jnp.nan, move)
        return rule.take_back(move, offset, g, ~lost)[0], step

    pairs = map(next_step, proposed, offset, grads, new.prev_grads)
    moves, steps = map(list, zip(*pairs, strict=True))
    ring = secants.forget(new.secants, ~downhill | (rejections >= _MOST_REJECTIONS))
    return moves, new._replace(prev_updates=steps, secants=ring), stays


def _bounded(grad: jax.Array) -> jax.Array:
    """Leaves room for the difference of two gradients, and for its rotation."""
    limit = jnp.finfo(grad.dtype).max / 16
    return jnp.clip(grad, -limit, limit)


@functools.partial(jax.jit, static_argnames=("without", "fits_first_step", "refreshes"))
def take_step(
    grads: PyTree,
    state: RotatedState,
    params: PyTree,
    value: Any,
    etas: Any,
    without: frozenset[str],
    fits_first_step: bool,
    refreshes: bool,
) -> tuple[PyTree, RotatedState]:
    dtype, layout = state.grad_unit.dtype, Packing(state.prev_params)
    eta_minus, eta_plus = (jnp.asarray(eta, dtype) for eta in etas)
    rates = rule.Adaptation(eta_minus, eta_plus, jnp.finfo(dtype).tiny, jnp.finfo(dtype).max ** 0.5)
    state = refresh.take_new_bases(state) if refreshes else state

    def real(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: as_real(x).astype(dtype), tree)

    anchor, point = state.prev_params, None if params is None else real(params)
    state, g = state._replace(prev_params=layout.pack(anchor)), layout.pack(real(grads))
    if value is not None:
        value = jnp.asarray(value, jnp.result_type(value, 1.0))
    if value is not None and fits_first_step:
        fit = functools.partial(diagonal.fit_to_loss, value=value)
        fitted = list(map(fit, state.step_sizes, state.prev_params, g))
        state = state._replace(step_sizes=select(state.calls == 0, fitted, state.step_sizes))
    packed = None if point is None else layout.pack(point)
    formats = [jnp.finfo(jnp.result_type(x)) for x in jax.tree.leaves((grads, params))]
    method = _Method(layout, rates, without, max(formats, key=lambda it: float(it.eps)))
    moves, state, stays = _advance(method, state, g, packed, value)
    moves = jax.tree.map(from_real, layout.unpack(moves), grads)
    # Leaves of one shape share a kernel for `select`, but not for `unpack`.
    anchor = layout.unpack(state.prev_params) if point is None else select(stays, anchor, point)
    return moves, state._replace(prev_params=anchor)
