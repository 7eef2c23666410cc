"""Reads `bounds` and `fixed` as people type them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_rprop._rprop.bounds import Box
from optax_rprop._support import models
from optax_rprop._support.conversion import check_unmasked, list_named_leaves
from optax_rprop._support.trees import (
    PyTree,
    children,
    is_traced,
    spread,
    with_children,
)

_FORMS = (
    "Write `bounds=(lower, upper)`, with each side a number or shaped like the parameters, "
    'or name the bounded ones: `bounds={"rate": (0, 1)}`.'
)
_CROSSED, _TOUCHING, _APART = range(3)


def read_bounds(bounds: Any, params: PyTree, fixed: PyTree) -> Box:
    """`params` gives the shapes. A fixed entry has no bounds: it stays at its start."""
    lower, upper = split_sides(bounds)
    box = Box.checked(
        complete("bounds", lower, params, -np.inf), complete("bounds", upper, params, np.inf)
    )
    box = models.map_arrays(models.canonical, box)
    if fixed is None:
        return box

    def opened(name: str, side: PyTree, infinity: float) -> PyTree:
        side = jax.tree.unflatten(jax.tree.structure(params), spread(name, side, params))
        return jax.tree.map(lambda held, x: jnp.where(held, infinity, x), fixed, side)

    return Box(opened("lower", box.lower, -np.inf), opened("upper", box.upper, np.inf))


def read_fixed(fixed: Any, params: PyTree) -> PyTree:
    """A boolean for every entry of `params`."""
    fixed = models.convert_tables(fixed)
    for flag in jax.tree.leaves(fixed):
        check_unmasked("fixed", flag)
        if getattr(flag, "dtype", type(flag)) != np.dtype(bool):
            raise TypeError(
                f'`fixed` takes booleans, as in `{{"width": True}}` or `[False, True]`, but got '
                f"{flag!r}. A fixed parameter keeps the value that it has in the start."
            )
    flags = spread("fixed", complete("fixed", fixed, params, False), params)
    masks = [
        (jnp if is_traced(flag) else np).broadcast_to(flag != 0, x.shape)
        for flag, x in zip(flags, jax.tree.leaves(params), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(params), masks)


def complete(name: str, given: Any, like: PyTree, default: Any, path: str = "") -> PyTree:
    """Makes `given` a pytree prefix of `like`. What it leaves out becomes `default`."""
    wanted = children(like)
    if given is None or wanted == {}:
        return default
    if wanted is None and not isinstance(given, Mapping):
        array = as_array(given, default)
        return array[0] if np.shape(array) == (1,) else array
    if _is_vector_of_scalars(given, like):
        given = list(given)
    if (found := children(given)) is None:
        return given
    wanted = wanted or {}
    if found.keys() - wanted.keys() or (wanted.keys() - found.keys() and _is_sequence(given)):
        raise ValueError(
            f"`{name}` has the entries {list(found)} for params{path}, which has "
            + (f"{list(wanted)}." if wanted else "none: it is one array.")
            + " Give a dict some of its keys, and a sequence one entry for each."
        )
    parts = [
        complete(name, found.get(key), it, default, f"{path}[{key}]") for key, it in wanted.items()
    ]
    return with_children(like, parts)


def as_array(numbers: Any, default: Any) -> Any:
    """From a list, in which `None` means `default`."""
    if not _is_sequence(numbers):
        return default if numbers is None else numbers
    entries = [as_array(x, default) for x in numbers]
    return (jnp if is_traced(entries) else np).array(entries, type(default))


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple)


def _is_vector_of_scalars(given: Any, like: PyTree) -> bool:
    """Whether an array stands for a list. Otherwise it is meant for every leaf of `like`."""
    scalars = _is_sequence(like) and all(getattr(x, "shape", None) == () for x in like)
    return scalars and models.is_array(given) and given.ndim == 1


def split_sides(bounds: Any) -> tuple[Any, Any]:
    """The lower bounds and the upper ones."""
    if isinstance(bounds, Box):
        return bounds
    bounds = models.convert_tables(bounds)
    for name, leaf in list_named_leaves("bounds", bounds):
        check_unmasked(name, leaf)
    if hasattr(bounds, "lb"):  # `scipy.optimize.Bounds`
        return np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    if isinstance(bounds, Mapping):
        pairs = {key: _split_pair(pair) for key, pair in bounds.items()}
        return {k: it[0] for k, it in pairs.items()}, {k: it[1] for k, it in pairs.items()}
    if not (_is_sequence(bounds) or np.ndim(bounds)):
        raise TypeError(f"`bounds` is {bounds!r}, which is no pair. {_FORMS}")
    if len(bounds) == 2 and not _holds_two_pairs(bounds):
        return bounds[0], bounds[1]
    rows = list(map(_split_pair, bounds))  # SciPy's form: a pair for each parameter
    return [row[0] for row in rows], [row[1] for row in rows]


def _split_pair(pair: Any) -> tuple[Any, Any]:
    if isinstance(pair, Mapping):
        return split_sides(pair)
    if pair is None:
        return None, None
    if not (_is_sequence(pair) or np.ndim(pair)) or len(pair) != 2:
        raise ValueError(f"`bounds` holds {pair!r} where a pair should be. {_FORMS}")
    return pair[0], pair[1]


def _holds_two_pairs(bounds: Any) -> bool:
    """Two by two numbers may be (lower, upper), or SciPy's pair for each of two parameters."""

    def is_two_numbers(row: Any) -> bool:
        numbers = _is_sequence(row) and not any(children(x) or np.ndim(x) for x in row)
        return numbers and len(row) == 2

    rows = bounds.tolist() if isinstance(bounds, np.ndarray) else bounds
    if not all(map(is_two_numbers, rows)):
        return False
    (a, b), (c, d) = rows
    # SciPy's form is mostly typed as a list, and ours as a tuple.
    like_scipy = not isinstance(bounds, tuple)
    if not is_traced(rows):
        ours, scipy = _grade([a, b], [c, d]), _grade([a, c], [b, d])
        likely, other = (scipy, ours) if like_scipy else (ours, scipy)
        same = b == c
        of_lists = not like_scipy and isinstance(rows[0], list)  # as `curve_fit` takes them
        if likely > other or other == _CROSSED or same or (of_lists and rows[0] != rows[1]):
            return like_scipy
        if likely == _CROSSED and other == _APART:
            return not like_scipy
    elif not like_scipy:
        return False
    raise ValueError(
        f"`bounds={bounds}` may be (lower, upper), or a pair for each of two parameters. "
        f"For the first, write `bounds=({[a, b]}, {[c, d]})`; "
        f"for the second, `bounds=({[a, c]}, {[b, d]})`."
    )


def _grade(lower: list[Any], upper: list[Any]) -> int:
    low, high = as_array(lower, -np.inf), as_array(upper, np.inf)
    if np.any(low > high) or np.all(low == high):
        return _CROSSED
    return _TOUCHING if np.any(low == high) else _APART
