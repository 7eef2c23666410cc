"""A direct line search: bracket a minimum, then close in on it by Brent's method.

Both phases share one loop with one evaluation per pass, so that starts under
`vmap` need not be in the same phase.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_rprop._support.trees import select

_GOLDEN = (1 + 5**0.5) / 2
_SECTION = 2 - _GOLDEN
_LONGEST_LEAP = 100.0


class LineSearchResult(NamedTuple):
    """The best step length found (0 if none lowers the loss), its loss, and the cost."""

    step: jax.Array
    loss: jax.Array
    evaluations: jax.Array


class _Point(NamedTuple):
    at: jax.Array
    loss: jax.Array


class _Search(NamedTuple):
    best: _Point
    second: _Point
    third: _Point
    low: jax.Array  # the bracket, with an infinite side until the loss has risen there
    high: jax.Array
    last_move: jax.Array
    earlier_move: jax.Array
    evaluations: jax.Array


def _next_move(s: _Search, resolution: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The move from the best point, and the move that the next one must undercut."""
    near, far = s.second.at - s.best.at, s.third.at - s.best.at
    rise_near, rise_far = (s.second.loss - s.best.loss) / near, (s.third.loss - s.best.loss) / far
    curvature = (rise_far - rise_near) / (far - near)
    vertex = (near - rise_near / curvature) / 2  # NaN until there are three points
    convex = curvature > 0

    leap = jnp.clip(vertex / -near, None, _LONGEST_LEAP)
    outward = -near * jnp.where(convex & (leap > 0.01), leap, _GOLDEN)

    wider_side = jnp.where(2 * s.best.at >= s.low + s.high, s.low, s.high) - s.best.at
    end = s.best.at + vertex
    trusted = convex & (jnp.abs(vertex) < jnp.abs(s.earlier_move) / 2)
    trusted &= (end > s.low) & (end < s.high) & (jnp.abs(s.earlier_move) > resolution)
    cramped = jnp.minimum(end - s.low, s.high - end) < 2 * resolution
    inward = jnp.where(cramped, jnp.copysign(resolution, wider_side), vertex)
    inward = jnp.where(trusted, inward, _SECTION * wider_side)
    inward = jnp.copysign(jnp.maximum(jnp.abs(inward), resolution), inward)

    bracketed = jnp.isfinite(s.high - s.low)
    move = jnp.where(s.evaluations == 0, 1, jnp.where(bracketed, inward, outward))
    return move, jnp.where(bracketed & trusted, s.last_move, wider_side)


def line_search(
    loss_at: Callable[[jax.Array], jax.Array],
    loss_at_zero: jax.typing.ArrayLike,
    tolerance: jax.typing.ArrayLike = 2e-4,
    max_evaluations: jax.typing.ArrayLike = 100,
) -> LineSearchResult:
    """Minimises a function of one step length, from 0 and 1, without derivatives.

    Args:
        loss_at: The loss at a step length. A non-finite loss counts as high.
        loss_at_zero: `loss_at(0)`, which the caller already knows.
        tolerance: The relative precision wanted of the step length.
        max_evaluations: The most calls of `loss_at`.

    Returns:
        A `LineSearchResult`.

    Examples:
        >>> print(f"{line_search(lambda t: (t - 3) ** 2, 9.0).step:.3f}")
        3.000
    """
    dtype = jnp.promote_types(jnp.result_type(loss_at_zero, float), jnp.float32)
    zero = jnp.zeros((), dtype)

    def resolution(s: _Search) -> jax.Array:
        return jnp.asarray(tolerance, dtype) * jnp.abs(s.best.at) + 1e-10

    def unfinished(s: _Search) -> jax.Array:
        widest = jnp.maximum(s.best.at - s.low, s.high - s.best.at)
        return (widest > 2 * resolution(s)) & (s.evaluations < max_evaluations)

    def probe(s: _Search) -> _Search:
        move, earlier_move = _next_move(s, resolution(s))
        loss = jnp.asarray(loss_at(s.best.at + move), dtype)
        new = _Point(s.best.at + move, jnp.where(jnp.isfinite(loss), loss, jnp.inf))
        wins = new.loss < s.best.loss
        is_second = wins | (new.loss <= s.second.loss) | (s.second.at == s.best.at)
        is_third = (new.loss <= s.third.loss) | (s.third.at == s.best.at)
        is_third |= s.third.at == s.second.at
        fence = jnp.where(wins, s.best.at, new.at)
        raises_low = wins == (move > 0)
        return _Search(
            best=select(wins, new, s.best),
            second=select(wins, s.best, select(is_second, new, s.second)),
            third=select(is_second, s.second, select(is_third, new, s.third)),
            low=jnp.where(raises_low, fence, s.low),
            high=jnp.where(raises_low, s.high, fence),
            last_move=move,
            earlier_move=earlier_move,
            evaluations=s.evaluations + 1,
        )

    origin = _Point(zero, jnp.asarray(loss_at_zero, dtype))
    start = _Search(
        origin, origin, origin, zero - jnp.inf, zero + jnp.inf, zero, zero, jnp.int32(0)
    )
    found = jax.lax.while_loop(unfinished, probe, start)
    return LineSearchResult(*found.best, found.evaluations)
