"""Sorts what users bring, such as Equinox and NNX models, into arrays and the rest."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_rprop._support.checks import check_inexact
from optax_rprop._support.conversion import is_numeric
from optax_rprop._support.trees import PyTree

_NNX_RECIPE = """\
params{path} is a {kind}, which must not be fitted along with the `Param`s. Split the model:
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    result = minimize(lambda params: loss(nnx.merge(graph, params, rest)), params)
    nnx.update(model, result.params)"""


class Rest(NamedTuple):
    """What is left of a tree without its arrays: `None` marks their places."""

    structure: Any
    leaves: tuple[Any, ...]


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return is_numeric(leaf.dtype)
    return isinstance(leaf, jax.Array)


def map_arrays(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if is_array(leaf) else leaf, tree)


def canonical(array: Any) -> Any:
    """In the dtype that JAX gives it, and not weakly typed."""
    if isinstance(array, jax.Array):
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array
    # A copy: JAX would remember its own conversion of this array, whatever is written to it.
    return np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))


def on_device(array: Any) -> jax.Array:
    return array if isinstance(array, jax.Array) else jax.device_put(canonical(array))


def to_device(tree: PyTree, device: Any = None) -> PyTree:
    """Without a `device`, moves only the NumPy arrays."""
    if device is not None:
        return jax.device_put(tree, device)
    leaves, structure = jax.tree.flatten(tree)
    on_host = {i: x for i, x in enumerate(leaves) if isinstance(x, np.ndarray | np.generic)}
    moved = jax.device_put(on_host)
    return jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])


def is_table(node: object) -> bool:
    """Returns whether `node` is a pandas Series, DataFrame, Index or extension array."""
    return any(_is_a(node, "pandas", name) for name in ("NDFrame", "Index", "ExtensionArray"))


def convert_tables(tree: PyTree) -> PyTree:
    """Replaces each pandas object in `tree` that holds only numbers with a NumPy array."""

    def convert_table(leaf: Any) -> Any:
        if not is_table(leaf):
            return leaf
        array = np.asarray(leaf)
        # Boolean beside float columns, or nullable dtypes, give an array of objects.
        if array.dtype == object and all(map(_is_number_or_missing, array.flat)):
            array = np.array(leaf.to_numpy(object, na_value=np.nan).tolist())
        return array if is_array(array) else leaf

    return jax.tree.map(convert_table, tree)


def _is_number_or_missing(entry: object) -> bool:
    return isinstance(entry, numbers.Number | np.bool_) or _is_a(entry, "pandas", "NAType")


def convert_numbers(tree: PyTree) -> PyTree:
    """Converts Python numbers, except in an Equinox module, where they are settings."""

    def convert(node: Any) -> Any:
        if isinstance(node, int | float | complex) and not isinstance(node, bool):
            return np.asarray(float(node) if isinstance(node, int) else node)
        return np.asarray(node) if hasattr(node, "__array__") and not is_array(node) else node

    return jax.tree.map(convert, convert_tables(tree), is_leaf=_is_module)


def split(tree: PyTree) -> tuple[PyTree, Rest | None]:
    """The tree with `None` for what is not a number, and those leaves, if there are any."""
    leaves, structure = jax.tree.flatten(convert_numbers(tree))
    rest = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    arrays = jax.tree.unflatten(structure, [canonical(x) if is_array(x) else None for x in leaves])
    return arrays, Rest(structure, rest) if any(x is not None for x in rest) else None


def merge(arrays: PyTree, rest: Rest | None) -> PyTree:
    if rest is None:
        return arrays
    found = iter(jax.tree.leaves(arrays))
    return jax.tree.unflatten(
        rest.structure, [next(found) if x is None else x for x in rest.leaves]
    )


def check_numeric(name: str, tree: PyTree) -> None:
    """For data with a row per start. Only a model may hold what has no rows."""
    for path, leaf in jax.tree.leaves_with_path(convert_numbers(tree), _is_module):
        if not (_is_module(leaf) or is_array(leaf)):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is {leaf!r}, but `{name}` must hold arrays of "
                "numbers with one row per start. Give each kind of thing a number."
            )


def check_trainable(params: PyTree) -> None:
    """Refuses what has no gradient, and an NNX model with statistics beside its `Param`s."""

    def is_variable(node: Any) -> bool:
        return _is_a(node, "flax", "Variable")

    variables = [it for it in jax.tree.leaves_with_path(params, is_variable) if is_variable(it[1])]
    others = [it for it in variables if not _is_a(it[1], "flax", "Param")]
    if 0 < len(others) < len(variables):
        path, kind = jax.tree_util.keystr(others[0][0]), type(others[0][1]).__name__
        raise TypeError(_NNX_RECIPE.format(path=path, kind=kind))
    if not jax.tree.leaves(params):
        raise ValueError(
            "`params` holds no arrays, so there is nothing to fit. "
            "In an Equinox module, a Python number is a setting: wrap it in `jnp.array`."
        )
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        shapes = ", ".join(str(leaf.shape) for leaf in jax.tree.leaves(params))
        raise ValueError(f"`params` has no entries, so there is nothing to fit: got {shapes}.")
    check_inexact(params, "pass it to the loss in `args`")


def _is_module(node: Any) -> bool:
    return _is_a(node, "equinox", "Module")


def _is_a(node: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(c.__name__ == name and c.__module__.startswith(package) for c in type(node).__mro__)
