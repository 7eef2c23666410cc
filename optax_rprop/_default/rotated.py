"""Rprop that learns its axes, as an Optax transformation."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_rprop._default import axes, diagonal, secants
from optax_rprop._default.rotated_state import RotatedState
from optax_rprop._default.step import PARTS, take_step
from optax_rprop._support import checks
from optax_rprop._support.packing import Packing
from optax_rprop._support.trees import (
    PyTree,
    as_real,
    auto_sharded,
    jit_under_trace,
    spread_real,
    working_dtype,
)

_RATES = 0.5, 1.2  # eta_minus and eta_plus, as in the four variants
_LONGEST_AXIS = 256  # an eigendecomposition grows as the cube of the length


@jit_under_trace(static_argnums=(2, 3, 4))
def _init(
    params: PyTree, firsts: Any, memory: int | None, longest_axis: int, starts: int
) -> RotatedState:
    dtype = working_dtype(*jax.tree.leaves(params))
    real = jax.tree.map(lambda x: jnp.array(as_real(x), dtype), params)
    leaves, structure = jax.tree.flatten(real)
    layout = Packing(real)
    # `optax.tree.map_params` passes a tree without leaves, and looks for it in the state.
    packed, bases = (
        (layout.pack(real), axes.init(layout, longest_axis, dtype)) if leaves else [real] * 2
    )
    if firsts is None:
        sizes = jax.tree.map(diagonal.first_step_sizes, packed)
    else:
        pairs = zip(leaves, firsts, strict=True)
        filled = [jnp.zeros_like(x) + jnp.asarray(first, dtype) for x, first in pairs]
        sizes = layout.pack(jax.tree.unflatten(structure, filled))

    def zeros(dtype: Any = dtype) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros_like(x, dtype), packed)

    size = max(1, sum(x.size for x in leaves))
    return RotatedState(
        calls=jnp.zeros((), jnp.int32),
        step_sizes=sizes,
        signs=zeros(jnp.int8),
        responses=zeros(),
        axes=bases,
        secants=secants.init(packed, memory or secants.default_rows(size, dtype, starts), dtype),
        prev_params=real,
        prev_grads=zeros(),
        prev_loss=jnp.zeros((), jnp.result_type(float)),
        prev_updates=zeros(),
        grad_unit=jnp.ones((), dtype),
        rejections=jnp.zeros((), jnp.int32),
        due=jnp.array(False),
        value_noise=jnp.zeros((), jnp.result_type(float)),
        overridden_count=jnp.zeros((), jnp.int32),
    )


def rotated_rprop(
    initial_step_size: PyTree = None,
    eta_minus: jax.typing.ArrayLike = _RATES[0],
    eta_plus: jax.typing.ArrayLike = _RATES[1],
    *,
    memory: int | None = None,
    longest_axis: int | None = None,
    without: Collection[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Rprop that learns its axes: the default of `minimize` and `multistart`.

    Matrix parameters get a learned basis per axis, recent steps give conjugate
    directions with known curvature, and Rprop's step sizes scale the rest. Each
    step costs one gradient; there is no learning rate and no line search.

    Pass `params` to `update`, and `value=` if you have it. It works from gradients
    alone, but only `params` shows that a later transformation has masked an update.
    An entry whose gradient is zero does not move. The updated parameters are a trial
    point; the state's `prev_params` is the last accepted one.

    Args:
        initial_step_size: The length of the first step: a number or a pytree
            prefix. By default a tenth of each parameter, or 0.01 where it is about
            0, but no more than would take `value` to zero at its present slope.
        eta_minus: Shrinks a step size when the sign changes; between 0 and 1.
        eta_plus: Grows a step size when the sign holds; above 1.
        memory: The number of conjugate directions, each stored as two copies of
            the parameters. By default a million / parameters, from 1 to 512 and at
            most four per parameter.
        longest_axis: A longer axis goes unrotated; 256 by default.
        without: Parts to switch off, to see what they earn: any of "sign_rule",
            "diagonal", "floor", "axes", "secants", "conjugacy", "ageing", "cubic" and "lengths".

    Returns:
        A transformation whose state is a `RotatedState`.

    Examples:
        >>> from optax_rprop import minimize
        >>> valley = lambda w: (w[0] + w[1] - 3) ** 2 + 1e4 * (w[0] - w[1] + 1) ** 2
        >>> x, y = minimize(valley, jnp.zeros(2), rotated_rprop(), max_steps=50).params
        >>> print(f"{x:.3f} {y:.3f}")
        1.000 2.000
    """
    checks.check_rates(eta_minus, eta_plus)
    if initial_step_size is not None:
        checks.check_step_sizes(initial_step_size, 0, jnp.inf)
    checks.check_optional_counts(memory=memory, longest_axis=longest_axis)
    without = frozenset([without] if isinstance(without, str) else without)
    if unknown := without.difference(PARTS):
        raise ValueError(f"`without` names {sorted(unknown)}, but the parts are {PARTS}.")
    memory, longest_axis = 1 if "secants" in without else memory, longest_axis or _LONGEST_AXIS
    longest_axis = 1 if "axes" in without else longest_axis
    return _transformation(initial_step_size, (eta_minus, eta_plus), memory, longest_axis, without)


def for_starts(count: int) -> optax.GradientTransformationExtraArgs:
    """`rotated_rprop()`, with as much memory as `count` starts can each have."""
    return _transformation(None, _RATES, None, _LONGEST_AXIS, frozenset(), count)


def _transformation(
    initial_step_size: PyTree,
    etas: Any,
    memory: int | None,
    longest_axis: int,
    without: frozenset[str],
    starts: int = 1,
) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> RotatedState:
        checks.check_inexact(params)
        firsts = None
        if initial_step_size is not None:
            firsts = spread_real("initial_step_size", initial_step_size, params) or None
        return _init(params, firsts, memory, longest_axis, starts)

    def update(
        updates: PyTree,
        state: RotatedState,
        params: PyTree = None,
        *,
        value: jax.typing.ArrayLike | None = None,
        caller_refreshes: bool = False,
        **extra_args: Any,
    ) -> tuple[PyTree, RotatedState]:
        del extra_args
        checks.in_domain(value)
        if not jax.tree.leaves(updates):
            return updates, state
        step = functools.partial(
            take_step,
            without=without,
            fits_first_step=initial_step_size is None,
            refreshes=not caller_refreshes,
        )
        return auto_sharded(step, (updates, state))(updates, state, params, value, etas)

    return optax.GradientTransformationExtraArgs(init, update)
