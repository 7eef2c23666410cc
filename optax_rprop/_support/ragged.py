"""Tables whose rows differ in length."""

from typing import Any

import jax
import numpy as np

from optax_rprop._support.trees import PyTree

# Padding is made at once unless it takes both this many entries and most of the table.
_MOST_PADDING, _SPARSEST = 2**24, 0.25
_LARGEST_ARRAY = 2**28  # entries: beyond this, not even `as_array` pads


class Ragged(np.lib.mixins.NDArrayOperatorsMixin):
    """Acts as a padded NumPy matrix, but pads only the rows that are asked for."""

    ndim = 2
    _array: Any = None

    def __init__(self, values: Any, lengths: Any, fill: float) -> None:
        """`values` holds the rows one after another."""
        self._values, self._lengths, self._fill = values, lengths, fill
        self._starts = np.cumsum(lengths) - lengths
        self.shape, self.dtype = (len(lengths), int(lengths.max())), values.dtype
        self.size = self.shape[0] * self.shape[1]

    def __getitem__(self, index: Any) -> Any:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if rows is Ellipsis:
            rows = slice(None)
        shaped = (self._starts[:, None], self._lengths[:, None], np.arange(self.shape[1]))
        start, length, column = (np.broadcast_to(x, self.shape)[rows, columns] for x in shaped)
        found = self._values.take(start + column, mode="clip")
        return np.where(column < length, found, self.dtype.type(self._fill))[()]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        table = np.full(self.shape, self._fill, self.dtype)
        table[np.arange(self.shape[1]) < self._lengths[:, None]] = self._values
        return table.astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        dense = [np.asarray(x) if isinstance(x, Ragged) else x for x in inputs]
        return getattr(ufunc, method)(*dense, **options)

    def as_array(self) -> Any:
        """Padded once, on the device, unless it is too large for that."""
        if self._array is None and self.size <= _LARGEST_ARRAY:
            with jax.ensure_compile_time_eval():
                self._array = jax.device_put(np.asarray(self))
        return self if self._array is None else self._array

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"Ragged(shape={self.shape}, dtype={self.dtype})"


def padded(values: Any, lengths: Any, fill: float) -> Any:
    """A matrix, or a `Ragged` where that would be mostly padding."""
    table = Ragged(values, lengths, fill)
    if table.size == values.size:
        return values.reshape(table.shape)
    sparse = table.size - values.size > _MOST_PADDING and values.size < _SPARSEST * table.size
    return table if sparse else np.asarray(table)


class Pieces:
    """Collects the rows of some tables of one shape, a few entries at a time."""

    def __init__(self, count: int) -> None:
        self.lengths = np.zeros(count, np.int64)
        self._pieces: list[tuple[Any, Any, Any, list[Any]]] = []

    def add(self, rows: Any, lengths: Any, tables: PyTree) -> None:
        """Appends the first `lengths[i]` entries of each table's row i to row `rows[i]`."""
        if not lengths.any():
            return
        used = np.arange(lengths.max()) < lengths[:, None]
        values = [
            x.reshape(len(rows), -1)[:, : used.shape[1]][used] for x in jax.tree.leaves(tables)
        ]
        rows, lengths = rows[lengths > 0], lengths[lengths > 0]
        self._pieces.append((rows, self.lengths[rows], lengths, values))
        self.lengths[rows] += lengths

    def values(self, dtypes: list[Any]) -> list[Any]:
        """For each table, its rows one after another."""
        starts = np.cumsum(self.lengths) - self.lengths
        joined = [np.empty(self.lengths.sum(), dtype) for dtype in dtypes]
        for rows, offsets, lengths, values in self._pieces:
            shifts = starts[rows] + offsets - (np.cumsum(lengths) - lengths)
            places = np.repeat(shifts, lengths) + np.arange(lengths.sum())
            for whole, part in zip(joined, values, strict=True):
                whole[places] = part
        return joined
