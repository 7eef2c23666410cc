"""Follows straight lines from the best point, to see what the loss really does."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_rprop._driver.minimum.probes import Neighbourhood, Tally

_FACTOR = 4  # between the lengths of two probes
_MOST_PROBES = 12  # on one line: enough to go from a reach to the parameters' size
_LEVEL = 0.1  # of the first slope: a line that is flatter than this is at its lowest


class Line(NamedTuple):
    step: jax.Array  # to the first probe
    wanted: jax.Array
    backtracks: jax.Array  # whether an overshoot is tried again, shorter


class Seen(NamedTuple):
    """On one line."""

    slopes: jax.Array  # at its first two probes
    level: jax.Array  # whether the first was at its lowest point


class _Search(NamedTuple):
    probes: jax.Array
    length: jax.Array  # of the next probe, or 0 at the end
    seen: Seen
    tally: Tally


def follow(
    around: Neighbourhood, lines: list[Line], tolerance: jax.Array, tally: Tally
) -> tuple[Tally, Seen]:
    # A plateau is level too, but it lies higher than noise can explain.
    noise = tolerance + jnp.sqrt(tolerance * jnp.abs(around.loss))

    def search(tally: Tally, line: Line) -> tuple[Tally, Seen]:
        first = jnp.sum(line.step * around.centre.grad)

        def probe(old: _Search) -> _Search:
            found, tally = around.probe(old.length * line.step, old.tally)
            slope = jnp.sum(line.step * found.grad)
            level = (old.probes == 0) & (jnp.abs(slope) <= _LEVEL * -first) & (found.rise <= noise)
            longer = (old.length >= 1) & (slope < 0) & (found.rise <= tolerance) & ~level
            shorter = line.backtracks & (old.length <= 1) & ~(found.rise < 0) & ~level
            shorter &= -first * old.length / _FACTOR > tolerance
            factor = jnp.where(longer, _FACTOR, jnp.where(shorter, 1 / _FACTOR, 0))
            slopes = old.seen.slopes.at[old.probes].set(slope, mode="drop")
            seen = Seen(slopes, old.seen.level | level)
            return _Search(old.probes + 1, old.length * factor, seen, tally)

        def unfinished(now: _Search) -> jax.Array:
            return (
                (now.length > 0)
                & (now.probes < _MOST_PROBES)
                & (now.tally.evaluations < around.most)
            )

        length = line.wanted.astype(first.dtype)
        nothing = Seen(jnp.full(2, jnp.nan, first.dtype), jnp.array(False))
        start = _Search(jnp.int32(0), length, nothing, tally)
        end = jax.lax.while_loop(unfinished, probe, start)
        return end.tally, end.seen

    return jax.lax.scan(search, tally, jax.tree.map(lambda *rows: jnp.stack(rows), *lines))
