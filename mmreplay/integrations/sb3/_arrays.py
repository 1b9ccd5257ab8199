"""Stand-ins for the arrays of Stable-Baselines3's buffers, which read only the rows that are asked for."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import ArgumentTypeError


class RingArray(NDArrayOperatorsMixin):
    """Shaped (size, environments, ...). `read` takes places, counted over those two axes.

    What it gives is a copy, and is read-only so that no assignment is lost. `assign` says if it could.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        read: Callable[[Ids], Array],
        assign: Callable[[Any, Any], bool] = lambda key, value: False,
    ) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)
        self.size = int(np.prod(shape))
        self.nbytes = self.size * self.dtype.itemsize
        self._read, self._assign = read, assign

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        if not _leads_with_places(key):
            return self[:][key]
        size, envs = self.shape[:2]
        rows, columns = np.broadcast_arrays(_counting(size)[:, None], np.arange(envs))
        places = np.asarray(rows[key[:2]] * envs + columns[key[:2]])
        values = (
            self._read(places.ravel()).astype(self.dtype, copy=False).reshape(places.shape + self.shape[2:])
        )
        values.flags.writeable = False
        return values[(slice(None),) * places.ndim + key[2:]]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._assign(key, value):
            raise ArgumentTypeError(
                "the steps of a DiskReplayBuffer cannot be changed in place; add new ones, or leave "
                "episodes out with .task.discard(ids)"
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for target in (*options.get("out", ()), *inputs[: method == "at"]):
            if isinstance(target, RingArray):
                target[...] = None
        arrays = (each[:] if isinstance(each, RingArray) else each for each in inputs)
        return getattr(function, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        """The rest of an array's methods, such as `mean`, read all of it."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __repr__(self) -> str:
        return f"<array of a DiskReplayBuffer, {self.shape} {self.dtype}>"


@lru_cache(maxsize=2)
def _counting(size: int) -> Ids:
    """Kept, so that reading a row does not take time in proportion to the size."""
    return np.arange(size)


def _leads_with_places(key: tuple[Any, ...]) -> bool:
    """Whether its first two parts choose the places, and the rest may be applied afterwards."""
    lead = [np.asarray(part) for part in key[:2] if not isinstance(part, slice)]
    if any(part.dtype.kind not in "iub" or (part.dtype == bool and part.ndim != 1) for part in lead):
        return False
    basic = (slice,) if any(part.ndim for part in lead) else (slice, int, np.integer)
    return all(part is Ellipsis or isinstance(part, basic) for part in key[2:])
