"""Flax networks.

`FeedForward` and `Elman` take patterns on the last axis: with a handful of
units a layer, only that axis is long enough to fill a vector register.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

Activation = Callable[[jax.Array], jax.Array]


def uniform(limit: float) -> Callable[..., jax.Array]:
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -limit, limit)


def _with_bias(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x, jnp.ones_like(x[:1])])


class FeedForward(nn.Module):
    """Layers of the given widths; with `shortcuts`, each feeds all later ones."""

    widths: tuple[int, ...]
    shortcuts: bool = False
    activation: Activation = nn.soft_sign
    weight_range: float = 0.5

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = uniform(self.weight_range)
        if not self.shortcuts:
            for layer, width in enumerate(self.widths):
                x = _with_bias(self.activation(x) if layer else x)
                x = self.param(f"layer_{layer}", init, (width, len(x))) @ x
            return x
        # Each layer adds to the inputs of all later units, in one product.
        x = _with_bias(x)
        pending = self.param("layer_0", init, (sum(self.widths), len(x))) @ x
        for layer, width in enumerate(self.widths[:-1], start=1):
            x, pending = self.activation(pending[:width]), pending[width:]
            pending += self.param(f"layer_{layer}", init, (len(pending), width)) @ x
        return pending


class Elman(nn.Module):
    """The extended Elman network: a delayed copy of all units feeds all units."""

    hidden: int = 5
    weight_range: float = 0.1

    @nn.compact
    def __call__(self, series: jax.Array) -> jax.Array:
        init, units = uniform(self.weight_range), self.hidden + 1
        outer = self.param("from_input", init, (units, 3))
        memory = self.param("from_memory", init, (units, units))
        readout = self.param("from_hidden", init, (self.hidden,))
        delayed = jnp.pad(series[:, :-1], ((0, 0), (1, 0)))
        drive = _with_bias(jnp.concatenate([series, delayed])).T

        def tick(last: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
            total = jnp.sum(outer * inputs, axis=1) + jnp.sum(memory * last, axis=1)
            hidden = jnp.tanh(total[:-1])
            output = jnp.tanh(total[-1] + jnp.sum(readout * hidden))
            return jnp.append(hidden, output), output

        return jax.lax.scan(tick, jnp.zeros(units, memory.dtype), drive)[1][None]


class Ordinary(nn.Module):
    """The network that a Flax user would write: `nn.Dense`, one pattern per row."""

    widths: tuple[int, ...]
    shortcuts: bool = False
    activation: Activation = nn.tanh

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths[:-1]:
            hidden = self.activation(nn.Dense(width)(x))
            x = jnp.concatenate([x, hidden], axis=-1) if self.shortcuts else hidden
        return nn.Dense(self.widths[-1])(x)
