"""Pytree and dtype helpers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any
Leaves: TypeAlias = list[jax.Array]
# A field of a registered dataclass that is part of its structure, and not a leaf.
static: Any = functools.partial(dataclasses.field, metadata={"static": True})


def as_real(x: jax.typing.ArrayLike) -> jax.Array:
    """Gives a complex array a last axis that holds its real and imaginary parts."""
    x = jnp.asarray(x)
    return jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x


def from_real(x: jax.Array, like: jax.typing.ArrayLike) -> jax.Array:
    """Undoes `as_real`, and casts to the dtype of `like`."""
    if jnp.iscomplexobj(like):
        x = jax.lax.complex(x[..., 0], x[..., 1])
    return x.astype(jnp.result_type(like))


def working_dtype(*arrays: jax.typing.ArrayLike) -> np.dtype[Any]:
    """The real dtype for step sizes: half precision would round their growth away."""
    widest = max((jnp.finfo(jnp.result_type(x)).bits for x in arrays), default=32)
    return np.dtype(np.float64 if widest > 32 else np.float32)


def real_zeros(params: PyTree) -> PyTree:
    """Zeros like `as_real` of each leaf, all in the tree's working dtype."""
    dtype = working_dtype(*jax.tree.leaves(params))
    return jax.tree.map(lambda x: jnp.zeros_like(as_real(x), dtype), params)


def ints_as_floats(tree: PyTree) -> PyTree:
    """`jit` takes a Python or NumPy integer for an int32, which a limit like `10**10` overflows."""

    def convert_integer(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu":
            return leaf.astype(float)
        return float(leaf) if isinstance(leaf, int) else leaf

    return jax.tree.map(convert_integer, tree)


def spread(name: str, setting: PyTree, params: PyTree) -> list[Any]:
    """Returns one entry of `setting`, a scalar or a prefix of `params`, per leaf."""
    leaves = jax.tree.leaves_with_path(params)
    if not leaves:
        return []
    try:
        entries = jax.tree.leaves(jax.tree.broadcast(ints_as_floats(setting), params))
    except ValueError as error:
        raise ValueError(
            f"`{name}` has the structure {jax.tree.structure(setting)}, but the parameters have "
            f"{jax.tree.structure(params)}. Pass one number, or a pytree like the parameters "
            "(an array, not a list, for an array)."
        ) from error
    for entry, (path, leaf) in zip(entries, leaves, strict=True):
        shape, wanted = np.shape(entry), np.shape(leaf)
        sizes = zip(shape[::-1], wanted[::-1], strict=False)
        if len(shape) > len(wanted) or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"`{name}` has shape {shape} for params{jax.tree_util.keystr(path)}, which has "
                f"shape {wanted}. Pass one number, or an array that broadcasts to the parameter."
            )
    return [
        jnp.broadcast_to(entry, np.shape(leaf)) if np.ndim(entry) else entry
        for entry, (_, leaf) in zip(entries, leaves, strict=True)
    ]


def spread_real(name: str, setting: PyTree, params: PyTree) -> list[Any]:
    """Like `spread`, with entries that broadcast against `as_real` of each leaf."""
    return [
        entry[..., None] if np.ndim(entry) and jnp.iscomplexobj(leaf) else entry
        for entry, leaf in zip(spread(name, setting, params), jax.tree.leaves(params), strict=True)
    ]


def select(condition: jax.typing.ArrayLike, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def everywhere(predicate: Callable[..., jax.Array], *trees: PyTree) -> jax.Array:
    """Whether `predicate` holds for every entry of every leaf."""
    verdicts = jax.tree.map(lambda *leaves: jnp.all(predicate(*leaves)), *trees)
    return jnp.all(jnp.array(jax.tree.leaves(verdicts), bool))


def real_leaves(tree: PyTree, dtype: np.dtype[Any]) -> Leaves:
    return [as_real(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)]


def dot(a: Leaves, b: Leaves) -> jax.Array:
    return total([x * y for x, y in zip(a, b, strict=True)])


def total(leaves: Leaves) -> jax.Array:
    # XLA would copy a chain of additions into every kernel that reads the sum.
    return jnp.sum(jnp.array([jnp.sum(leaf) for leaf in leaves]))


def largest(leaves: Leaves) -> jax.Array:
    """The largest magnitude, or 1 if all are zero: dividing by it keeps products in range."""
    peak = jnp.max(jnp.array([jnp.max(jnp.abs(leaf), initial=0) for leaf in leaves]), initial=0)
    return jnp.where(peak > 0, peak, 1)


def unzip(like: PyTree, rows: list[Any], width: int) -> list[PyTree]:
    """Turns one tuple per leaf of `like` into `width` trees."""
    structure = jax.tree.structure(like)
    return [jax.tree.unflatten(structure, [row[i] for row in rows]) for i in range(width)]


def auto_sharded(function: Callable[..., Any], like: PyTree) -> Callable[..., Any]:
    """Lets XLA lay out products over sharded axes, which an explicit mesh calls ambiguous.

    The result of `function` is sharded as `like` is.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return function
    layouts = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    return jax.sharding.auto_axes(function, out_sharding=layouts)


def nodes(tree: PyTree, kind: Any) -> list[Any]:
    """The outermost nodes that are a `kind`."""
    found = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


def map_nodes(function: Callable[[Any], Any], tree: PyTree, kind: type) -> PyTree:
    """Returns `tree` with `function` applied to each outermost node of type `kind`."""

    def is_match(node: PyTree) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda x: function(x) if is_match(x) else x, tree, is_leaf=is_match)


def children(node: Any) -> dict[str, Any] | None:
    """By name, whatever the node's class. `None` for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
    if jax.tree_util.treedef_is_leaf(structure) and pairs:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}


def with_children(node: Any, new: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(node, lambda child: child is not node), new)


def nbytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(leaf: Any) -> bool:
    """Whether it is an array that can be read, and no tracer or placeholder."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_traced(leaf)


def jit_under_trace(**options: Any) -> Callable[..., Any]:
    """For an `init`, which is traced at every fit. On arrays, `jit` would lose their sharding."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function, **options)
        return lambda params, *args: (jitted if is_traced(params) else function)(params, *args)

    return decorate
