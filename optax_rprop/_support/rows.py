"""Trees whose leaves have one leading row per item, kept on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_rprop._support.trees import PyTree


@jax.tree_util.register_pytree_node_class
class _HostKeys:
    """PRNG keys as plain integers, which NumPy can hold."""

    def __init__(self, data: Any, implementation: Any) -> None:
        self.data, self.implementation = data, implementation

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.data,), self.implementation

    @classmethod
    def tree_unflatten(cls, implementation: Any, leaves: tuple[Any]) -> "_HostKeys":
        return cls(*leaves, implementation)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_on_mesh(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array):
        return False
    return len(leaf.sharding.device_set) > 1 or not jax.typeof(leaf).sharding.mesh.empty


def uses_mesh(tree: PyTree) -> bool:
    return not jax.sharding.get_abstract_mesh().empty or any(
        map(_is_on_mesh, jax.tree.leaves(tree))
    )


def off_its_mesh(array: jax.Array) -> jax.Array:
    """Frees an array that every device holds whole, so that each can work alone."""
    if uses_mesh(()) or not (_is_on_mesh(array) and array.is_fully_replicated):
        return array
    return jax.device_put(from_host(to_host(array)))


def to_host(tree: PyTree) -> PyTree:
    def unwrap(leaf: Any) -> Any:
        if not is_key(leaf):
            return leaf
        return _HostKeys(jax.random.key_data(leaf), jax.random.key_impl(leaf))

    return jax.device_get(jax.tree.map(unwrap, tree))


def from_host(tree: PyTree) -> PyTree:
    """Gives keys their type again. Other leaves stay NumPy arrays."""

    def is_wrapped(node: Any) -> bool:
        return isinstance(node, _HostKeys)

    def wrap(node: Any) -> Any:
        if not is_wrapped(node):
            return node
        return jax.random.wrap_key_data(node.data, impl=node.implementation)

    return jax.tree.map(wrap, tree, is_leaf=is_wrapped)


def take(table: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda column: column[rows], table)


def load(table: PyTree, rows: Any) -> PyTree:
    """A chunk for JAX. Rows past the end wrap around, and a single row loses its axis."""
    index = rows % len(jax.tree.leaves(table)[0])
    return from_host(take(table, index if len(rows) > 1 else index[0]))


def fetch(chunk: PyTree, wanted: Any) -> PyTree:
    """A copy on the host of the `wanted` rows of what `load` began."""
    chunk = to_host(chunk)
    return take(chunk if len(wanted) > 1 else take(chunk, None), wanted)


def put(table: PyTree, rows: Any, new: PyTree) -> None:
    for column, entries in zip(jax.tree.leaves(table), jax.tree.leaves(new), strict=True):
        column[rows] = entries


def empty(count: int, like: PyTree) -> PyTree:
    return jax.tree.map(lambda column: np.empty((count, *column.shape[1:]), column.dtype), like)


def row_shapes(table: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), table)
