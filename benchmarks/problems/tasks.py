"""The tasks of the paper and of the textbook."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.problems import data
from benchmarks.problems.networks import Elman, FeedForward, Ordinary


@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss, and a way to draw one start from a random key."""

    loss: Callable[[Any], jax.Array]
    draw: Callable[[jax.Array], Any]
    to_percent: float = 1.0  # turns a mean squared error into PROBEN1's error percentage

    @functools.cached_property
    def _draw_many(self) -> Callable[[jax.Array], Any]:
        return jax.jit(jax.vmap(self.draw))

    def starts(self, count: int) -> Any:
        return self._draw_many(jax.random.split(jax.random.key(0), count))

    @property
    def size(self) -> int:
        shapes = jax.eval_shape(self.draw, jax.random.key(0))
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))


@dataclasses.dataclass(frozen=True)
class Entry:
    build: Callable[[], Problem]
    kind: str
    held_out: bool = False  # first run after the defaults were fixed
    float64: bool = False


def regression(
    network: nn.Module,
    inputs: data.Array,
    targets: data.Array,
    warm_up: int = 0,
    dtype: Any = np.float32,
) -> Problem:
    """The mean squared error of `network` on all patterns after the first `warm_up`."""
    x, y = (np.asarray(rows, dtype) for rows in (inputs, targets))
    if not isinstance(network, Ordinary):
        x, y = x.T.copy(), y.T.copy()

    def loss(params: Any) -> jax.Array:
        return jnp.mean((jnp.asarray(network.apply(params, x)) - y)[..., warm_up:] ** 2)

    return Problem(loss, lambda key: network.init(key, x), float(100 / np.ptp(targets) ** 2))


def dense(name: str, widths: tuple[int, ...]) -> Problem:
    """An ordinary network on the sunspots, or on a PROBEN1 set."""
    patterns = data.sunspots() if name == "sunspots" else data.proben1(name)
    return regression(Ordinary(widths), *patterns)


@functools.cache
def diabetes1() -> Problem:
    return regression(FeedForward((2, 2, 2), shortcuts=True), *data.proben1("diabetes1"))


@functools.cache
def cancer1() -> Problem:
    return regression(FeedForward((4, 2, 2), shortcuts=True), *data.proben1("cancer1"))


@functools.cache
def sunspots(low: float = 0.2, high: float = 0.8) -> Problem:
    return regression(FeedForward((5, 1)), *data.sunspots(low, high))


@functools.cache
def lorenz(hidden: int = 5, weight_range: float = 0.1, skipped: int = 0) -> Problem:
    return regression(Elman(hidden, weight_range), *data.lorenz(skipped=skipped), warm_up=20)


def paraboloid_axes(key: jax.Array, size: int, ratio: jax.typing.ArrayLike) -> jax.Array:
    """A random orthogonal basis whose rows grow in length from 1 to `ratio`."""
    basis, _ = jnp.linalg.qr(jax.random.normal(key, (size, size)))
    return basis.T * ratio ** jnp.linspace(0, 1, size)[:, None]


def paraboloid(weights: jax.Array, axes: jax.Array) -> jax.Array:
    """Equation 10 of the paper."""
    return jnp.sum(jnp.sum(axes * weights[None], axis=1) ** 2)
