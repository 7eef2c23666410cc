"""Control flow that stays cheap and safe under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap


def count_in_batch(flag: jax.Array) -> jax.Array:
    """How often `flag` is set, over every `vmap` around this call.

    The count is the same for the whole batch, so a branch or a loop on it stays a
    real one. On `flag` itself, `vmap` would run both branches and select.
    """
    return _sum_over_batch(flag.astype(jnp.int32))


@custom_vmap
def _sum_over_batch(count: jax.Array) -> jax.Array:
    return count


@_sum_over_batch.def_vmap
def _(size: int, batched: list[bool], counts: jax.Array) -> tuple[jax.Array, bool]:
    return _sum_over_batch(jnp.sum(counts, dtype=counts.dtype)), False


def on_batch_size(check: Callable[[int], None], array: jax.Array, size: int = 1) -> jax.Array:
    """Returns `array`. Every `vmap` that batches it calls `check` with the size so far."""
    check(size)
    watched = custom_vmap(lambda array: array)
    watched.def_vmap(lambda more, _, rows: (on_batch_size(check, rows, size * more), True))
    return watched(array)


def in_turn_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, a CPU takes one row at a time: batched LAPACK calls can deadlock XLA."""
    in_turn = jax.custom_jvp(sequential_vmap(function))
    in_turn.defjvp(functools.partial(jax.jvp, function))  # `jax.grad` cannot enter a `custom_vmap`
    return lambda *args: jax.lax.platform_dependent(*args, cpu=in_turn, default=function)
