"""The diagonal matrix D = Δ / R, from Rprop's step sizes Δ and the responses R to them."""

import jax
import jax.numpy as jnp

from optax_rprop._support.trees import Leaves, total

_FIRST_SHARE = 0.1  # of a parameter, for its first step
_FIRST_AT_ZERO = 0.01  # for a parameter that has no size to go by
_ZERO = 1e-30  # below this, products with a step underflow in float32
_DECAY = 0.7  # of the running squares: older steps would repeat what the secants know
_MIN_FRACTION = 0.5  # Of the mean of Δ R, which the normalisation of R makes about 1 / n.
_TRUST_RADIUS = 3.0  # In step sizes: bounds the step along an axis that no pair has measured.


def first_step_sizes(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < _ZERO, _FIRST_AT_ZERO, _FIRST_SHARE * jnp.abs(x))


def fit_to_loss(size: jax.Array, x: jax.Array, g: jax.Array, value: jax.Array) -> jax.Array:
    """Corrects the first step sizes where a parameter's size says nothing of its scale."""
    whole = jnp.abs(value / g).astype(size.dtype)  # the step that promises all of the loss
    negligible = jnp.abs(x) < jnp.finfo(size.dtype).eps * whole
    fitted = jnp.minimum(jnp.where(negligible, jnp.maximum(size, _FIRST_AT_ZERO), size), whole)
    return jnp.where(jnp.isfinite(whole) & (whole > 0), fitted, size)


def running_size(old: jax.Array, new: jax.Array, counts: jax.Array) -> jax.Array:
    """A root mean square that neither overflows nor underflows."""
    return jnp.where(counts, jnp.hypot(_DECAY**0.5 * old, (1 - _DECAY) ** 0.5 * new), old)


def keep_share(sizes: Leaves, old: Leaves, responses: Leaves) -> Leaves:
    """Stops Δ from shrinking where Δ R, its share of the curvature, is small already.

    There R answers to the other axes' steps, so nothing else would stop it.
    """
    least = _MIN_FRACTION / sum(x.size for x in sizes)
    rows = zip(sizes, old, responses, strict=True)
    return [
        jnp.where(r > 0, jnp.maximum(new, jnp.minimum(was, least / r)), new) for new, was, r in rows
    ]


def scale(sizes: Leaves, responses: Leaves, s: Leaves, y: Leaves) -> jax.Array:
    """The number that makes D y as long as s: the root of s . D⁻¹ s over y . D y."""
    rows = list(zip(sizes, responses, s, y, strict=True))
    steps = total([(s / size) * (s * response) for size, response, s, _ in rows])
    # A response is as large as the last change, unless the derivative has fallen to zero.
    changes = total(
        [jnp.where(r > jnp.abs(y) / 2, (y / r) * (y * size), 0) for size, r, _, y in rows]
    )
    return jnp.sqrt(steps / changes)


def descend(size: jax.Array, response: jax.Array, g: jax.Array) -> jax.Array:
    """Returns -D g, with each entry clipped to `_TRUST_RADIUS` times its step size."""
    return jnp.where(g == 0, 0, -size * (g / jnp.maximum(response, jnp.abs(g) / _TRUST_RADIUS)))
