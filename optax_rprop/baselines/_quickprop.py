"""Fahlman's Quickprop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_rprop._support import checks
from optax_rprop._support.trees import PyTree, as_real, from_real, unzip, working_dtype


class QuickpropState(NamedTuple):
    """State of `quickprop`: the last gradients and the last updates."""

    prev_grads: PyTree
    prev_updates: PyTree


def quickprop(
    learning_rate: jax.typing.ArrayLike,
    max_growth: jax.typing.ArrayLike = 1.75,
    *,
    plain_secant: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Quickprop: each parameter jumps to the minimum of its own secant parabola.

    Args:
        learning_rate: Epsilon, the weight of a gradient step that is added
            unless the last step overshot. It needs tuning for each problem.
        max_growth: Mu: no jump is longer than this many times the last step.
        plain_secant: Where the slope has grown, the parabola has a maximum. Fahlman
            then goes on downhill by the longest jump. `True` jumps towards the
            maximum instead, which is slower, and fits Igel and Hüsken's curves.

    Returns:
        A transformation whose state is a `QuickpropState`.

    References:
        Fahlman, Faster-learning variations on back-propagation, 1988.
    """
    checks.check_scalar("learning_rate", learning_rate, lambda x: x > 0, "above 0")
    checks.check_scalar("max_growth", max_growth, lambda x: x > 0, "above 0, such as 1.75")

    def init(params: PyTree) -> QuickpropState:
        checks.check_inexact(params)

        def zeros(x: jax.Array) -> jax.Array:
            return jnp.zeros_like(as_real(x), working_dtype(x))

        return QuickpropState(jax.tree.map(zeros, params), jax.tree.map(zeros, params))

    def step(grad: jax.Array, before: jax.Array, last: jax.Array) -> tuple[jax.Array, ...]:
        g = jnp.array(as_real(grad), last.dtype)
        rate, growth = (jnp.asarray(x, last.dtype) for x in (learning_rate, max_growth))
        slope, last_slope = jnp.sign(last) * g, jnp.sign(last) * before
        jump = jnp.where(before == g, 0, last * (g / (before - g)))
        if not plain_secant:
            jump = jnp.where(slope < growth / (1 + growth) * last_slope, growth * last, jump)
        # After an uphill step the secant is unbounded too, and diverges near a minimum.
        jump = jnp.clip(jump, -growth * jnp.abs(last), growth * jnp.abs(last))
        move = jump - jnp.where((slope < 0) | (last == 0), rate * g, 0)
        # Reading `move` orders this write after the read of `before`, which saves XLA a copy.
        return from_real(move, grad), jnp.where(jnp.isnan(move), jnp.nan, g), move

    def update(
        updates: PyTree, state: QuickpropState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, QuickpropState]:
        del params, extra_args
        stepped = list(map(step, *map(jax.tree.leaves, (updates, *state))))
        moves, grads, lasts = unzip(updates, stepped, 3)
        return moves, QuickpropState(grads, lasts)

    return optax.GradientTransformationExtraArgs(init, update)
