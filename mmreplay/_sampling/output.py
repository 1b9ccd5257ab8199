"""The arrays of one batch, which the tasks that it is drawn from fill in turn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._base.arguments import Array, Batch, Ids, Path, flatten, label, nest, put
from mmreplay._fields.unpacking import Gatherer
from mmreplay.errors import ArgumentError, ArgumentTypeError


class Output:
    """New arrays for the rows of one task: the common case, with nothing to keep track of."""

    __slots__ = ("_batch",)

    def __init__(self) -> None:
        self._batch: Batch = {}

    def gather(self, selection: Gatherer, ids: Ids, under: str | None = None) -> None:
        """Copy steps into the batch, or into its group `under`. An id of -1 gives zeros."""
        selection.fill(self._batch if under is None else self._batch.setdefault(under, {}), ids)

    def put(self, path: Path, values: Array) -> None:
        """Add computed values. The array becomes the batch's."""
        put(self._batch, path, values)

    def batch(self) -> Batch:
        return self._batch


class SharedOutput(Output):
    """Arrays of any leading shape, perhaps the caller's, that tasks fill in turn.

    `rows` says which rows, counted over all leading axes, the next values are for.
    """

    __slots__ = ("_arrays", "_flat", "_given", "_leading", "_out", "rows")

    def __init__(self, leading: tuple[int, ...], out: Batch | None) -> None:
        if out is not None and not isinstance(out, Mapping):
            raise ArgumentTypeError(f"out must be a batch from an earlier call, not {out!r:.60}")
        self.rows: int | Ids = 0  # The first of a run, or each of them.
        self._leading = leading
        self._out = out
        self._given = None if out is None else flatten(out)
        if self._given and len(set(map(id, self._given.values()))) < len(self._given):
            raise ArgumentError("out holds one array under two names; give each its own")
        self._arrays: dict[tuple[str | None, tuple[Path, ...]], list[Array]] = {}
        self._flat: dict[Path, Array] = {}

    def arrays_for(
        self, selection: Gatherer, inner: tuple[int, ...] = (), under: str | None = None
    ) -> list[Array]:
        """The whole batch's arrays for these fields; `inner` is the shape of one row's ids."""
        arrays = self._arrays.get(key := (under, selection.paths))
        if arrays is None:
            arrays = self._arrays[key] = [
                self._array(path if under is None else (under, *path), inner + column.shape, column.dtype)
                for path, column in zip(selection.paths, selection.columns, strict=True)
            ]
        return arrays

    def gather(self, selection: Gatherer, ids: Ids, under: str | None = None) -> None:
        arrays = self.arrays_for(selection, ids.shape[1:], under)
        width = ids.shape[1] if ids.ndim > 1 else 1
        if isinstance(self.rows, int):
            selection.gather(ids, arrays, self.rows * width)
        else:
            selection.gather(ids, arrays, 0, self.rows[:, None] * width + np.arange(width))

    def put(self, path: Path, values: Array) -> None:
        array = self._flat[path] if path in self._flat else self._array(path, values.shape[1:], values.dtype)
        if array.shape[len(self._leading) :] != values.shape[1:]:
            raise ArgumentError(f"the tasks give {label(path)} different shapes, since their rewards differ")
        if len(self._leading) != 1:
            array = array.reshape(-1, *values.shape[1:])
        array[slice(self.rows, self.rows + len(values)) if isinstance(self.rows, int) else self.rows] = values

    def batch(self) -> Batch:
        if self._out is None or self._given is None:
            return nest(self._flat.items())
        for path in self._given.keys() - self._flat.keys():
            raise ArgumentError(
                f"out holds {label(path)}, which this call does not fill, so it would belong to other steps; "
                "pass a batch from an earlier call with the same arguments"
            )
        if ("ids",) not in self._given:
            self._out["ids"] = self._flat["ids",]
        return self._out

    def _array(self, path: Path, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        shape = self._leading + row_shape
        if self._given is None or (path == ("ids",) and path not in self._given):
            array = np.empty(shape, dtype)
        else:
            given = self._given.get(path)
            if not (
                isinstance(given, np.ndarray)
                and (given.shape, given.dtype) == (shape, dtype)
                and given.flags.carray
            ):
                raise ArgumentError(
                    f"out must hold {label(path)} as a writable, contiguous {dtype} array of shape {shape}; "
                    "pass a batch from an earlier call with the same arguments"
                )
            array = given
        self._flat[path] = array
        return array
