"""Refuses data whose meaning would change in the conversion to JAX's dtypes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optax_rprop._support.trees import PyTree

# Limits on the rounding error within one slice of an array, such as a row or a column.
_MAX_SPACING_FRACTION = 0.5  # Of the difference between adjacent entries.
_MAX_RANGE_FRACTION = 1e-3  # Of the range, in a slice of at least `_MIN_RANGE_LENGTH` entries.
_MIN_RANGE_LENGTH = 10
_PARALLEL_FRACTION = 0.1  # Of the largest limit among parallel slices, which is always allowed.
_CONSTANT_RTOL = 1e-10  # A smaller relative range is rounding error, as in `diff(linspace(...))`.
_MIN_OFFSET = 1e6  # Values that cluster beyond it are coordinates, such as timestamps.
_CONSTANT_ULPS = 64  # Replaces `_CONSTANT_RTOL` for coordinates.

ENABLE_X64 = 'enable 64-bit mode with `jax.config.update("jax_enable_x64", True)`'


def list_named_leaves(name: str, tree: PyTree) -> list[tuple[str, Any]]:
    """Returns each leaf of the argument `name` with its path, such as `args[0]['time']`."""
    return [(name + jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


def check_unmasked(name: str, array: object) -> None:
    if np.ma.is_masked(array):
        raise ValueError(
            f"`{name}` is a masked array with {np.ma.count_masked(array):,} masked entries, "
            "but JAX has no masks and would use the hidden values. Remove those entries, or "
            "replace them with `.filled(...)`. For data, also pass `~np.ma.getmaskarray(...)` "
            "and multiply the residuals by it."
        )


def check_representable(name: str, tree: PyTree) -> None:
    """Raises if a NumPy array in `tree` has a mask, or a value outside the range of JAX's dtype."""
    for leaf_name, array in _list_numpy_arrays(name, tree):
        check_unmasked(leaf_name, array)
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype == array.dtype or not array.size:
            continue
        if jnp.issubdtype(dtype, jnp.integer):
            limits = np.iinfo(dtype)
            outside = (array < limits.min) | (array > limits.max)
        else:
            with np.errstate(over="ignore"):
                outside = np.isfinite(array) & ~np.isfinite(array.astype(dtype))
        if np.any(outside):
            raise ValueError(
                f"`{leaf_name}` is {array.dtype} and contains {np.extract(outside, array)[0]}, "
                f"which overflows JAX's {dtype}. Subtract an offset or change the unit in NumPy "
                f"before the call, or {ENABLE_X64}."
            )


def check_data(name: str, tree: PyTree, first_axis: int = 0) -> None:
    """Raises unless JAX's dtypes preserve the values in `tree` and the differences among them.

    Entries that differ in an axis before `first_axis` belong to independent fits.
    """
    check_representable(name, tree)
    for leaf_name, array in _list_numpy_arrays(name, tree):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype == array.dtype or not array.size or not jnp.issubdtype(dtype, jnp.inexact):
            continue
        limits, values = np.finfo(dtype), np.asarray(array)
        magnitude = np.max(np.abs(values), where=np.isfinite(values), initial=0)
        if 0 < magnitude < limits.tiny:
            raise ValueError(
                f"`{leaf_name}` is {array.dtype} with a largest magnitude of {magnitude:.3g}, "
                f"which underflows JAX's {dtype}. Change the unit, or {ENABLE_X64}."
            )
        for part in (values.real, values.imag) if np.iscomplexobj(values) else (values,):
            _check_resolution(leaf_name, part, limits.dtype, first_axis)


def _check_resolution(name: str, values: NDArray[Any], dtype: np.dtype, first_axis: int) -> None:
    """Raises if rounding to `dtype` removes the variation along any row or column."""
    values = np.where(np.isfinite(values), values, np.nan)  # `fmax` and `fmin` skip NaN.
    errors = np.abs(values - values.astype(dtype))
    for axis in range(first_axis, values.ndim):
        slices, error = np.moveaxis(values, axis, -1), np.fmax.reduce(errors, axis)
        if np.any(is_lost := _find_unresolved_slices(slices, error)):
            example = slices[is_lost][0]
            raise ValueError(
                f"`{name}` is {values.dtype} with values from {np.nanmin(example)} to "
                f"{np.nanmax(example)}, whose differences JAX's {dtype} cannot resolve: its "
                f"rounding error is {np.extract(is_lost, error)[0]:.3g}. Subtract an offset in "
                f"NumPy before the call, or {ENABLE_X64}. "
                f"To accept the rounding, cast it with `.astype(np.{dtype})`."
            )


def _find_unresolved_slices(slices: NDArray[Any], error: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns whether `error` exceeds its limit, for each slice along the last axis."""
    low, high = np.fmin.reduce(slices, -1), np.fmax.reduce(slices, -1)
    spacings, extent, magnitude = np.abs(np.diff(slices)), high - low, np.abs(high)
    limit = _MAX_SPACING_FRACTION * np.fmax.reduce(spacings, -1, initial=np.nan)
    if slices.shape[-1] >= _MIN_RANGE_LENGTH:
        limit = np.fmin(limit, _MAX_RANGE_FRACTION * extent)
    # A slice that is nearly constant beside the others, like the tail of a peak, is exempt.
    is_lost = error > np.fmax(limit, _PARALLEL_FRACTION * np.fmax.reduce(limit, None))
    is_lost &= extent > _CONSTANT_RTOL * magnitude

    # Coordinates have no exemption, and a few large gaps must not hide their usual spacing.
    is_coordinate = (magnitude > _MIN_OFFSET) & (extent < magnitude / 10)
    is_coordinate &= extent > _CONSTANT_ULPS * np.finfo(slices.dtype).eps * magnitude
    if np.any(is_coordinate):
        is_unresolved = _MAX_SPACING_FRACTION * spacings < error[..., None]
        balance = np.sum(np.where(is_unresolved, 1, -1), axis=-1, where=spacings > 0)
        is_lost |= is_coordinate & ((error > limit) | (balance > 0))
    return is_lost


def _list_numpy_arrays(name: str, tree: PyTree) -> list[tuple[str, NDArray[Any]]]:
    return [
        (leaf_name, np.asanyarray(leaf))
        for leaf_name, leaf in list_named_leaves(name, tree)
        if isinstance(leaf, np.ndarray | np.generic) and is_numeric(leaf.dtype)
    ]


def is_numeric(dtype: np.dtype) -> bool:
    """Returns whether JAX has arrays of this kind. NumPy counts `timedelta64` as an integer."""
    return dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))
