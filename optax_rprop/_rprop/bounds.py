"""Box constraints."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_rprop._default.applied import report_overridden
from optax_rprop._default.rotated_state import RotatedState
from optax_rprop._rprop import rule
from optax_rprop._support import checks, conversion, models
from optax_rprop._support.trees import PyTree, nodes, spread, total, unzip, working_dtype

_MAX_WIDTH_FRACTION = 0.1  # The largest rounding error of a bound, relative to upper - lower.


class BoundsState(NamedTuple):
    """State of `with_bounds`.

    Attributes:
        inner_state: The wrapped optimiser's state.
        prev_updates: The last updates, to take back a step that leaves the domain.
    """

    inner_state: optax.OptState
    prev_updates: PyTree


class Box(NamedTuple):
    """Lower and upper bounds, each a number or a pytree prefix of the parameters."""

    lower: PyTree
    upper: PyTree

    @classmethod
    def checked(cls, lower: PyTree, upper: PyTree) -> "Box":
        def fill(side: PyTree, infinity: float) -> PyTree:
            side = models.convert_tables(side)
            return jax.tree.map(lambda x: infinity if x is None else x, side, is_leaf=_is_none)

        box = cls(fill(lower, -np.inf), fill(upper, np.inf))
        checks.check_numbers("lower", box.lower, lambda x: x < np.inf, "finite or -inf")
        checks.check_numbers("upper", box.upper, lambda x: x > -np.inf, "finite or inf")
        checks.check_order("lower", box.lower, "upper", box.upper)
        checks.check_pairs(_check_width, box.lower, box.upper)
        lower = jax.tree.map(functools.partial(_convert_bound, "lower", 1), box.lower)
        return cls(lower, jax.tree.map(functools.partial(_convert_bound, "upper", -1), box.upper))

    def apply(self, function: Any, params: PyTree, *trees: PyTree) -> list[Any]:
        """`function(low, high, x, ...)` for each leaf."""
        if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise TypeError("Complex parameters have no bounds. Fit their two parts instead.")
        sides = spread("lower", self.lower, params), spread("upper", self.upper, params)
        return list(map(function, *sides, *map(jax.tree.leaves, (params, *trees))))

    def clip(self, params: PyTree) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(params), self.apply(_clip, params))

    def blocked(self, params: PyTree, grads: PyTree) -> PyTree:
        """Where descent would leave the box."""
        return jax.tree.unflatten(jax.tree.structure(params), self.apply(is_blocked, params, grads))


class Bounded(optax.GradientTransformationExtraArgs):
    """What `with_bounds` returns. The drivers look inside."""

    inner: optax.GradientTransformation
    box: Box


def _check_width(lower: ArrayLike, upper: ArrayLike) -> None:
    """Raises if rounding to JAX's float would move a bound by much of the box's width."""
    dtype, sides = jnp.result_type(float), np.array(np.broadcast_arrays(lower, upper), float)
    with np.errstate(over="ignore", invalid="ignore"):
        error, width = np.abs(sides - sides.astype(dtype)).max(axis=0), sides[1] - sides[0]
    is_lost = np.isfinite(error) & (width > 0) & (error > _MAX_WIDTH_FRACTION * width)
    if np.any(is_lost):
        low, high = (np.extract(is_lost, side)[0] for side in sides)
        raise ValueError(
            f"The bounds `lower` ({low}) and `upper` ({high}) are too close for {dtype}. "
            f"Fit the parameter's offset from a reference value, or {conversion.ENABLE_X64}."
        )


def _convert_bound(name: str, inward_sign: int, bound: ArrayLike) -> ArrayLike:
    """Keeps a bound that is given on the host from underflowing or overflowing outwards."""
    if isinstance(bound, jax.Array):
        return bound
    limits, values = jnp.finfo(jnp.result_type(float)), np.asarray(bound, float)
    tiny, largest = float(limits.tiny), float(limits.max)
    conversion.check_representable(name, np.where(inward_sign * values > 0, values, 0))
    # A lower bound of 1e-300 must still exclude zero.
    converted = np.where(
        (inward_sign * values > 0) & (np.abs(values) < tiny), inward_sign * tiny, values
    )
    converted = np.where(np.abs(values) > largest, -inward_sign * np.inf, converted)
    return converted if converted.ndim else float(converted)


def _is_none(node: Any) -> bool:
    return node is None


def _inside(bound: Any, x: jax.Array, inwards: int) -> jax.Array:
    """Casts a bound to the dtype of `x`. Half precision must not round it outwards."""
    exact = jnp.asarray(bound, working_dtype(x))
    if jnp.result_type(bound, float).itemsize > exact.dtype.itemsize:  # It may have underflowed.
        tiny = inwards * jnp.finfo(exact.dtype).tiny
        exact = jnp.where((inwards * bound > 0) & (jnp.abs(exact) < abs(tiny)), tiny, exact)
    if exact.dtype == x.dtype:
        return exact
    cast = jax.lax.optimization_barrier(exact.astype(x.dtype))  # or a GPU may skip the rounding
    nudged = jnp.nextafter(cast, jnp.asarray(inwards * jnp.inf, x.dtype))
    return jnp.where(inwards * (exact - cast) > 0, nudged, cast)


@jax.jit
def _clip(low: Any, high: Any, x: jax.Array) -> jax.Array:
    low, high = _inside(low, x, 1), _inside(high, x, -1)
    # `jnp.clip` would halve the gradient of a point on the boundary.
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


@jax.jit
def is_blocked(low: Any, high: Any, x: jax.Array, grad: jax.Array) -> jax.Array:
    low, high = _inside(low, x, 1), _inside(high, x, -1)
    return ((x <= low) & (grad > 0)) | ((x >= high) & (grad < 0)) | (low == high)


def _reach(bound: Any, x: jax.Array, dtype: np.dtype[Any], inwards: int) -> jax.Array:
    """The move to a bound. If rounding carried it outside, it stops just inside."""
    bound, x = _inside(bound, x, inwards).astype(dtype), x.astype(dtype)
    move, nudge = bound - x, inwards * float(jnp.finfo(dtype).eps)
    outside = x + move < bound if inwards > 0 else x + move > bound
    return jnp.where(outside, move * jnp.where(move > 0, 1 + nudge, 1 - nudge), move)


@functools.partial(jax.jit, static_argnames="holds")
def _confine(
    low: Any, high: Any, x: Any, grad: Any, move: Any, last_move: Any, in_domain: Any, holds: bool
) -> tuple[jax.Array, jax.Array]:
    def shorten(move: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, grad)  # that of `x + move`
        return jnp.clip(move.astype(dtype), _reach(low, x, dtype, 1), _reach(high, x, dtype, -1))

    move = jnp.where(is_blocked(low, high, x, grad), 0, move) if holds else move
    return rule.take_back(move, last_move, grad, in_domain, shorten)


def with_bounds(
    optimizer: optax.GradientTransformation, lower: PyTree, upper: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Keeps parameters inside a box. `update` needs `params`.

    Updates are shortened to end in the box, and `optimizer` sees a zero wherever
    the gradient points out through an active bound. A start outside the box is
    inside after one update, or after a few if the box is narrower than the
    start's rounding error. Wrap the whole chain: nothing may change the updates
    afterwards.

    Args:
        optimizer: The transformation to wrap.
        lower: A number, or a pytree prefix of the parameters whose leaves are
            numbers or arrays. `-inf` or `None` leaves that side open.
        upper: Likewise.

    Returns:
        A transformation whose state is a `BoundsState`.

    Examples:
        >>> from optax_rprop import irprop_minus
        >>> optimizer, x = with_bounds(irprop_minus(), 0.0, 1.0), jnp.array([0.05, 0.5])
        >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(x), x)
        >>> print(x + updates)
        [0.  0.4]
    """
    checks.check_optimizer(optimizer)
    inner, box = optax.with_extra_args_support(optimizer), Box.checked(lower, upper)

    def init(params: PyTree) -> BoundsState:
        return BoundsState(inner.init(params), jax.tree.map(jnp.zeros_like, params))

    def update(
        updates: PyTree, state: BoundsState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, BoundsState]:
        if params is None:
            raise TypeError(
                "with_bounds needs the parameters: call `optimizer.update(grads, state, params)`."
            )
        in_domain = checks.in_domain(extra_args.get("value"))
        blocked = box.blocked(params, updates)
        grads = jax.tree.map(lambda stop, g: jnp.where(stop, 0, g), blocked, updates)
        if "grad" in extra_args:
            extra_args["grad"] = grads
        if value_fn := extra_args.get("value_fn"):  # a line search must stay inside too
            extra_args["value_fn"] = lambda point: value_fn(box.clip(point))
        moves, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
        # The default moves a blocked entry only to undo the rejected step that took it there.
        holds = not nodes(inner_state, RotatedState)
        confine = functools.partial(_confine, in_domain=in_domain, holds=holds)
        confined = box.apply(confine, params, updates, moves, state.prev_updates)
        clipped, prev_updates = unzip(updates, confined, 2)
        if not holds:
            differs = jax.tree.map(lambda old, new: old.astype(new.dtype) != new, moves, clipped)
            inner_state = report_overridden(inner_state, total(jax.tree.leaves(differs)))
        return clipped, BoundsState(inner_state, prev_updates)

    bounded = Bounded(init, update)
    bounded.inner, bounded.box = optimizer, box
    return bounded
