"""Arrays and work that span several processes."""

from typing import Any

import jax
import numpy as np

from optax_rprop._support import rows
from optax_rprop._support.trees import PyTree


def is_global(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def gather(tree: PyTree) -> PyTree:
    """A global array whole, or every process's rows of a local one. Their shapes must agree."""
    from jax.experimental.multihost_utils import process_allgather  # slow to import

    return process_allgather(tree, tiled=True)


def localize(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: gather(leaf) if is_global(leaf) else leaf, tree)


def gather_uneven(vector: Any) -> Any:
    """Every process's vector, one after another."""
    lengths = gather(np.array([len(vector)]))
    whole = gather(np.pad(vector, (0, lengths.max() + 1 - len(vector)))[None])
    return whole[np.arange(whole.shape[1]) < lengths[:, None]]


def share(count: int) -> Any:
    """This process's rows. Shares are equal, for `gather`: the last may repeat the first rows."""
    shape = jax.process_count(), -(-count // jax.process_count())
    return np.resize(np.arange(count), shape)[jax.process_index()]


def spans_processes(tree: PyTree) -> bool:
    return any(map(is_global, jax.tree.leaves(tree)))


def gather_shares(table: PyTree, count: int) -> PyTree:
    """All `count` rows, from every process's `share` of them."""
    return rows.from_host(rows.take(gather(rows.to_host(table)), slice(count)))
