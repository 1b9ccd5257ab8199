"""A stand-in for an array of Stable-Baselines3's buffers. It reads only the rows that are indexed."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import ArgumentTypeError

_READ_ONLY = (
    "the steps of a DiskReplayBuffer cannot be changed in place; add new ones, or leave episodes out with "
    ".task.discard(ids)"
)


class RingArray(NDArrayOperatorsMixin):
    """Acts as a read-only array of the shape (rows, environments, ...).

    Indexing returns a copy. The copy is read-only too, so that no assignment to it is silently lost.

    Args:
        shape, dtype: Those of the stock buffer's array.
        read: Returns the values at some positions. A position is `row * environments + environment`.
        assign: Is called for `array[key] = value`, and returns whether it has carried that out.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        read: Callable[[Ids], Array],
        assign: Callable[[Any, Any], bool] = lambda key, value: False,
    ) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.ndim = len(shape)
        self.size = int(np.prod(shape))
        self.nbytes = self.size * self.dtype.itemsize
        self._read, self._assign = read, assign

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        if not _begins_with_positions(key):
            return self[:][key]  # Read all rows, and leave such a key to NumPy.
        size, envs = self.shape[:2]
        rows, columns = np.broadcast_arrays(_cached_arange(size)[:, None], np.arange(envs))
        positions = np.asarray(rows[key[:2]] * envs + columns[key[:2]])
        values = self._read(positions.ravel()).astype(self.dtype, copy=False)
        values = values.reshape(positions.shape + self.shape[2:])
        values.flags.writeable = False
        return values[(slice(None),) * positions.ndim + key[2:]]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._assign(key, value):
            raise ArgumentTypeError(_READ_ONLY)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, RingArray) for target in written):
            raise ArgumentTypeError(_READ_ONLY)
        arrays = (value[:] if isinstance(value, RingArray) else value for value in inputs)
        return getattr(function, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        """Provide an array's other methods, such as `mean`, by reading all rows."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __repr__(self) -> str:
        return f"<array of a DiskReplayBuffer, {self.shape} {self.dtype}>"


@lru_cache(maxsize=2)
def _cached_arange(size: int) -> Ids:
    """Return `np.arange(size)` from a cache, so that reading a row takes no longer in a large buffer."""
    return np.arange(size)


def _begins_with_positions(key: tuple[Any, ...]) -> bool:
    """Return whether the key's first two parts choose the positions, and the rest can be applied later."""
    leading = [np.asarray(part) for part in key[:2] if not isinstance(part, slice)]
    if any(part.dtype.kind not in "iub" or (part.dtype == bool and part.ndim != 1) for part in leading):
        return False
    # After an index array, NumPy treats an integer as one too, and that may reorder the axes.
    allowed_later = (slice,) if any(part.ndim for part in leading) else (slice, int, np.integer)
    return all(part is Ellipsis or isinstance(part, allowed_later) for part in key[2:])
