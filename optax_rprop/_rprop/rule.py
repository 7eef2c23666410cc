"""The sign rule, on one real array.

The rule runs as a chain: the gradient becomes one byte of flags, the flags give
the step size, and those two give the update. No link reads a value that an
earlier link replaced, so XLA overwrites every state array in place.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# These bits are the checkpoint format of `RpropState.prev_grads`.
POSITIVE = np.int8(1)
NEGATIVE = np.int8(2)
SIGN = np.int8(3)  # both bits at once stand for NaN
AGREED = np.int8(4)
FLIPPED = np.int8(8)
CAN_RETREAT = np.int8(16)  # the step left from a point inside the loss's domain
RETREATED = np.int8(32)  # the sign bits are then those of the step taken back
_NONE = np.int8(0)


class OnFlip(enum.Enum):
    """What a parameter does when its derivative changes sign."""

    STEP = "Rprop-"
    REST = "iRprop-"
    REVERT = "Rprop+"
    REVERT_IF_WORSE = "iRprop+"

    @property
    def backtracks(self) -> bool:
        return self in (OnFlip.REVERT, OnFlip.REVERT_IF_WORSE)


class Adaptation(NamedTuple):
    """How step sizes change, and their limits."""

    eta_minus: jax.typing.ArrayLike
    eta_plus: jax.typing.ArrayLike
    min_step_size: jax.typing.ArrayLike
    max_step_size: jax.typing.ArrayLike


def has(flags: jax.Array, bit: jax.typing.ArrayLike) -> jax.Array:
    return (flags & bit) != _NONE


def compare_signs(
    grad: jax.Array, flags: jax.Array, in_domain: jax.typing.ArrayLike, on_flip: OnFlip
) -> jax.Array:
    """Returns the new flags: this gradient's sign, and how it relates to the last."""
    sign = jnp.where(grad <= 0, _NONE, POSITIVE) | jnp.where(grad >= 0, _NONE, NEGATIVE)
    last_sign = flags & SIGN
    remembered = jnp.where(has(flags, RETREATED), _NONE, last_sign)
    agreed = jnp.where((sign & remembered) != _NONE, sign | AGREED, sign)
    flipped = sign | FLIPPED if on_flip is OnFlip.STEP else FLIPPED
    stepped = jnp.where((sign ^ remembered) == SIGN, flipped, agreed)
    stepped = stepped | jnp.where(in_domain, CAN_RETREAT, _NONE)

    is_nan = sign == SIGN
    retreats = has(flags, CAN_RETREAT) & (is_nan | jnp.logical_not(in_domain))
    return jnp.where(retreats, last_sign | RETREATED, jnp.where(is_nan, SIGN, stepped))


def adapt(step_size: jax.Array, flags: jax.Array, rates: Adaptation) -> jax.Array:
    """Returns the new step sizes: equation 3 of Igel and Hüsken."""
    # A step size that reached zero or infinity could never change again.
    limits = jnp.finfo(step_size.dtype)
    shrunk = jnp.maximum(step_size * rates.eta_minus, limits.tiny)
    adapted = jnp.where(has(flags, AGREED), step_size * rates.eta_plus, step_size)
    adapted = jnp.where(has(flags, FLIPPED), jnp.maximum(shrunk, rates.min_step_size), adapted)
    adapted = jnp.minimum(adapted, jnp.clip(rates.max_step_size, limits.tiny, limits.max))
    # A retreat ignores the limits: the floor may be what left the domain, and
    # the variants that store no update work out the last one from this product.
    return jnp.where(flags > RETREATED, shrunk, adapted)


def descend(step_size: jax.Array, flags: jax.Array) -> jax.Array:
    """Returns a step against the sign in `flags`."""
    return jnp.where(
        has(flags, POSITIVE),
        jnp.where(has(flags, NEGATIVE), jnp.nan, -step_size),
        jnp.where(has(flags, NEGATIVE), step_size, 0),
    )


@functools.partial(jax.jit, static_argnames="on_flip")
def apply_rule(
    grad: jax.Array,
    step_size: jax.Array,
    flags: jax.Array,
    prev_update: jax.Array | None,
    rates: Adaptation,
    in_domain: jax.typing.ArrayLike,
    revert_flips: jax.typing.ArrayLike,
    on_flip: OnFlip,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """Returns the update, then the new `step_size`, `flags` and `prev_update`."""
    rates = Adaptation(*(jnp.asarray(rate, step_size.dtype) for rate in rates))
    flags = compare_signs(grad, flags, in_domain, on_flip)
    step_size = adapt(step_size, flags, rates)
    update = descend(step_size, flags)
    if prev_update is None:
        update = jnp.where(has(flags, RETREATED), update * (-1 / rates.eta_minus), update)
        return update.astype(grad.dtype), step_size, flags, None
    reverting = jnp.where(revert_flips, RETREATED | FLIPPED, RETREATED)
    update = jnp.where(has(flags, reverting), -prev_update.astype(update.dtype), update)
    update = update.astype(grad.dtype)
    # A copy, so that a caller outside `jit` may donate the update and the state together.
    return update, step_size, flags, jnp.array(update, prev_update.dtype)


def take_back(
    move: jax.Array,
    last_move: jax.Array,
    grad: jax.Array,
    in_domain: jax.typing.ArrayLike,
    shorten: Callable[[jax.Array], jax.Array] = lambda move: move,
) -> tuple[jax.Array, jax.Array]:
    """The retreat, for a wrapper: the optimiser inside knows only its own part of a step.

    Returns the move to make, and the `last_move` to keep: zero if it cannot be undone.
    """
    lost = jnp.isnan(grad) | jnp.logical_not(in_domain)
    move = shorten(jnp.where(lost & (last_move != 0), -last_move.astype(move.dtype), move))
    return move, jnp.where(lost, 0, move).astype(last_move.dtype)
