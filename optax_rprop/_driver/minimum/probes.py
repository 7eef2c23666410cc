"""Evaluates the loss around the best point. A step of 1 moves a parameter by its reach."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree import conj

from optax_rprop._driver.problem import Problem
from optax_rprop._rprop.bounds import is_blocked
from optax_rprop._run.state import RunState
from optax_rprop._support.packing import Packing, RealVector
from optax_rprop._support.trees import select

# A reach is eps to this power of a parameter's size. In a shorter one, rounding would swamp the
# gradient's change; a longer one would leave the floor of a curved valley.
_REACH_POWER = 0.5
_FLOOR = 16  # in squared reaches: see `least_curvature`
_LENT = 0.1  # of a parameter's start, or of 1 if that is less: its size where it is about zero
_ESSENTIAL = 0.01  # of the loss: if removal and probe each cost that, a parameter is not zero,
_LONGEST_REACH = 4e-3  # and a probe beyond this share of it leaves the floor of a curved valley
PRECISION_POWER = 2 / 3  # of eps: the share of the loss, or of a parameter, that does not matter
_LOOSEST = 0.01  # that share, in half precision
_ROUNDINGS = 4  # of a parameter or the loss: a change that means nothing
# Of s . y, by which the loss may miss the parabola. A kink does by 1/2. x⁴ does by 1/4, and would
# pass for a far stiffer parabola than it is, which is harmless only where the loss is zero.
_STRAIGHT, _STRAIGHT_AT_ZERO = 0.1, 0.3
_NOISE = 1e-3  # of the loss: the rounding of a long sum, or a solver's error, may reach this
SHRINK = 8  # a probe that misses by more is shortened so much: it met a kink or a narrow feature
# Half a reach to a whole one, either way. A table compiles far sooner than a generator.
_RANDOM = np.random.default_rng(0).permutation(np.r_[-1:-0.5:510j, 0.5:1:511j])
_STRIDE = 97  # through that table, from one probe to the next


class Probe(NamedTuple):
    step: jax.Array  # as it was taken, after bounds and rounding
    rise: jax.Array  # of the loss
    grad: jax.Array

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(self.rise + jnp.sum(self.grad))


class Tally(NamedTuple):
    """What all probes so far have cost and found."""

    evaluations: jax.Array
    lowest: jax.Array  # the lowest rise
    point: jax.Array  # where that was


class Neighbourhood:
    """Vectors have one entry per real parameter."""

    def __init__(
        self,
        problem: Problem,
        state: RunState,
        rtol: jax.Array,
        most: jax.Array,
        suspects: Any = False,
    ) -> None:
        """The `suspects` of a first test borrow no size, and no bound holds them."""
        self.problem, self.most, self.space = problem, most, RealVector(state.params)
        space, best = self.space, state.best
        self.point, self.loss, self.eps = space.flatten(best.params), best.loss, space.limit("eps")
        eps = float(jnp.finfo(best.loss.dtype).eps)
        self.least_rtol = min(eps**PRECISION_POWER, _LOOSEST)
        fall, dtype = state.watch.first_loss - best.loss, self.point.dtype
        self.rounding_of_fall = (eps * fall).astype(dtype)
        self.rounding_of_loss = (_ROUNDINGS * eps * jnp.abs(best.loss)).astype(dtype)
        tolerance = jnp.maximum(rtol, self.least_rtol) * jnp.abs(best.loss)
        self.tolerance, start = tolerance.astype(dtype), space.flatten(state.start)
        lent = _LENT * jnp.where(start != 0, jnp.minimum(jnp.abs(start), 1), _LENT)
        self.size = jnp.abs(self.point) + jnp.where(suspects & (self.point != 0), 0, lent)
        self.lower, self.upper = map(space.flatten, problem.corners(best.params))
        width = jnp.where(self.upper > self.lower, self.upper - self.lower, jnp.inf)
        self.reach = jnp.minimum(self.eps**_REACH_POWER * self.size, width / 4)

        grad = space.join(conj(best.grads))
        self.moved = space.mask(state.test.moved) | (self.point != start)
        frozen = ~self.moved & (grad != 0)  # as by `optax.set_to_zero`
        self.blocked = is_blocked(self.lower, self.upper, self.point, grad)
        self.blocked &= jnp.logical_not(suspects)
        movable = ~frozen & (self.lower < self.upper)
        if problem.fixed is not None:
            movable &= ~space.mask(Packing(best.params).pack(problem.fixed))
        self.free = movable & ~self.blocked
        # So faint a push against a bound may only mean that another parameter is slightly off.
        own = jnp.where(self.point != 0, self.eps**_REACH_POWER * jnp.abs(self.point), self.reach)
        self.barely_held = movable & self.blocked & (jnp.abs(grad) * own < self.tolerance)
        self.frozen = frozen & ~self.blocked
        zero = jnp.zeros_like(self.point)
        self.centre = Probe(zero, jnp.zeros((), zero.dtype), self._scaled(grad))
        self.seed = state.steps % len(_RANDOM)
        # A probe that leaves a curved valley sees about this much, relative to the walls'.
        self.least_curvature = _FLOOR * jnp.max(self.eps) ** (2 * _REACH_POWER)
        # Rounding and third derivatives each change a probe's y by up to this share of the walls'.
        self.probe_error = _ROUNDINGS * jnp.max(self.eps) ** _REACH_POWER

    def _scaled(self, grad: jax.Array) -> jax.Array:
        return jnp.where(self.free, grad * self.reach, 0)

    def rounding(self, response: jax.Array) -> jax.Array:
        """How much rounding the parameters raises a minimum, given y over a reach."""
        return jnp.sum(response * (_ROUNDINGS * self.eps * self.size / self.reach) ** 2)

    def mistaken_for_zero(self, response: jax.Array) -> jax.Array:
        """Parameters that have borrowed their size, though the loss could not do without them."""
        own, loss = jnp.abs(self.point), jnp.abs(self.loss)
        rise = jnp.where(self.free, response * (own / self.reach) ** 2, 0)  # if set to zero
        # A loss below eps of that is as good as zero, and the point needs no more proof.
        matters = (jnp.minimum(rise, response) > _ESSENTIAL * loss) & (self.eps * rise < loss)
        # Where all are about zero, what is left of them causes all that is left of the loss.
        has_scale = (own > self.eps**PRECISION_POWER * self.size)[jnp.argmax(rise)]
        return matters & has_scale & (self.reach > _LONGEST_REACH * own)

    def is_rounding(self, length: jax.Array) -> jax.Array:
        """Whether a probe of so many reaches is too short to show anything."""
        return jnp.all(length * self.reach < _ROUNDINGS * self.eps * self.size)

    def follows_parabola(
        self, start: Probe, end: Probe, length: jax.Array, response: Any = 0
    ) -> jax.Array:
        """Whether the loss between two probes is as their gradients say.

        Earlier probes may have shown the `response`.
        """
        s, y = end.step - start.step, end.grad - start.grad
        sy = jnp.sum(s * y)
        miss = jnp.abs(end.rise - start.rise - jnp.sum(s * start.grad) - sy / 2)
        # No kink makes the loss miss by more than s . y, so that is noise.
        noise = jnp.where(miss > jnp.abs(sy), _NOISE * jnp.abs(self.loss), 0)
        noise += self.tolerance + self.rounding(jnp.abs(y) / length)
        # Along a valley y is small, but the noise is the walls'. Residuals multiply their rounding.
        walls = self.rounding(response)
        noise += walls + jnp.sqrt(walls * jnp.abs(self.loss))
        is_zero = jnp.abs(self.loss) < jnp.max(self.eps) * jnp.abs(sy)
        share = jnp.where(is_zero, _STRAIGHT_AT_ZERO, _STRAIGHT)
        return end.is_finite & (miss <= share * jnp.abs(sy) + noise)

    def nothing_yet(self) -> Tally:
        return Tally(jnp.int32(0), self.centre.rise, self.point)

    def random(self, number: jax.typing.ArrayLike) -> jax.Array:
        places = jnp.arange(self.point.size, dtype=jnp.int32) + self.seed + _STRIDE * number
        return jnp.asarray(_RANDOM.tolist(), self.point.dtype)[places % len(_RANDOM)]

    def after(self, step: jax.Array) -> jax.Array:
        """The point to which `step` leads. It is finite and in the box: a solver may raise."""
        moved = self.point + jnp.nan_to_num(step * self.reach, posinf=0, neginf=0)
        return self.space.round(jnp.clip(jnp.nan_to_num(moved), self.lower, self.upper))

    def step_to(self, point: jax.Array) -> jax.Array:
        return (point - self.point) / self.reach

    def evaluate(self, point: jax.Array) -> Probe:
        loss, _, grads = self.problem.evaluate(self.space.unflatten(point), self.problem.each)
        wide = jnp.promote_types(loss.dtype, point.dtype)
        rise = (loss.astype(wide) - self.loss.astype(wide)).astype(point.dtype)
        return Probe(self.step_to(point), rise, self._scaled(self.space.flatten(conj(grads))))

    def probe(self, step: jax.Array, old: Tally) -> tuple[Probe, Tally]:
        found = self.evaluate(point := self.after(step))
        lowest = select(found.rise < old.lowest, (found.rise, point), old[1:])
        return found, Tally(old.evaluations + 1, *lowest)
