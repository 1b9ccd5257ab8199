"""The arrays of one batch, which the tasks that it is drawn from fill in turn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._kernel import core
from mmreplay.arguments import Array, Batch, Ids, Path, flatten, label, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError


class Output:
    """For one call. `rows` says which rows, counted over all leading axes, the next values are for."""

    __slots__ = ("_arrays", "_flat", "_given", "_leading", "_out", "_whole", "rows")

    def __init__(self, leading: tuple[int, ...], out: Batch | None, parts: int) -> None:
        if out is not None and not isinstance(out, Mapping):
            raise ArgumentTypeError(f"out must be a batch from an earlier call, not {out!r:.60}")
        self.rows: int | Ids = 0  # The first of a run, or each of them.
        self._leading = leading
        self._out = out
        self._given = None if out is None else flatten(out)
        self._whole = parts == 1 and out is None and len(leading) == 1
        self._arrays: dict[tuple[Path, tuple[Path, ...]], list[Array]] = {}
        self._flat: dict[Path, Array] = {}

    def gather(self, selection: core.Selection, ids: Ids, under: Path = ()) -> None:
        """Copy steps into the batch: `ids` has a row for each of `rows`, and -1 for zeros."""
        if self._whole and not under:
            arrays = selection.allocate(ids.shape)
            self._flat.update(zip(selection.paths, arrays, strict=True))
            selection.gather(ids, arrays)
            return
        key = (under, selection.paths)
        if key not in self._arrays:
            self._arrays[key] = [
                self._array(under + path, ids.shape[1:] + column.shape, column.dtype)
                for path, column in zip(selection.paths, selection.columns, strict=True)
            ]
        width = ids.shape[1] if ids.ndim > 1 else 1
        if isinstance(self.rows, int):
            selection.gather(ids, self._arrays[key], self.rows * width)
        else:
            selection.gather(ids, self._arrays[key], 0, self.rows[:, None] * width + np.arange(width))

    def put(self, path: Path, values: Array) -> None:
        """Add computed values, a row for each of `rows`. The array becomes the batch's."""
        if self._whole:
            self._flat[path] = values
            return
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
