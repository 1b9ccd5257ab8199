"""Temporary files, for what cannot be read in the order that is needed."""

import itertools
import math
import os
import shutil
import tempfile
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from mmreplay._files import staging
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import Closing
from mmreplay.formats._containers.columns import (
    BLOCK_BYTES,
    DataColumn,
    LazyColumn,
    iter_blocks,
    row_bytes,
    take_rows,
)


class ScratchFolder(Closing):
    """A folder in the system's temporary one, made when first needed. The next clears up after a kill."""

    def __init__(self) -> None:
        self._closing, self._folder, self._numbers = ExitStack(), "", itertools.count()

    def path(self) -> str:
        """A free one."""
        if not self._folder:
            self._folder = self._closing.enter_context(staging.stage(tempfile.gettempdir()))
            os.mkdir(self._folder, 0o700)
        return os.path.join(self._folder, str(next(self._numbers)))

    def copy_of(self, file: IO[bytes]) -> str:
        """Of the rest of it."""
        with staging.system_calls(path := self.path()), open(path, "xb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
        return path

    def close(self) -> None:
        self._closing.close()


class RowSpool:
    """Rows in a file of their own."""

    def __init__(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._path, self.row_shape, self.dtype, self.count = path, shape, dtype, 0

    def append(self, block: Array) -> None:
        with staging.system_calls(self._path), open(self._path, "ab") as file:
            file.write(np.ascontiguousarray(block, self.dtype).tobytes())
        self.count += len(block)

    def column(self) -> DataColumn:
        return LazyColumn((self.count, *self.row_shape), self.dtype, lambda a, b: self.take(np.arange(a, b)))

    def take(self, ids: Ids) -> Array:
        """A window of the file at a time is mapped, so that memory stays bounded."""
        size = math.prod(self.row_shape) * self.dtype.itemsize
        width, found = max(BLOCK_BYTES // size, 1), np.empty((len(ids), *self.row_shape), self.dtype)
        order = np.argsort(ids // width, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(ids[order] // width)) + 1):
            first, last = int(ids[places].min()), int(ids[places].max())
            window = np.memmap(self._path, self.dtype, "r", first * size, (last + 1 - first, *self.row_shape))
            found[places] = window[ids[places] - first]
        return found


class RowReorderer:
    """Gives a column's rows in any order, at the cost of reading it once from front to back."""

    def __init__(self, column: DataColumn, scratch: ScratchFolder) -> None:
        self._column, self._scratch = column, scratch
        self._copy: Array | RowSpool | None = column if isinstance(column, np.ndarray) else None

    def reorder(self, ids: Ids) -> DataColumn:
        if (column := self._column).dtype.hasobject:
            return take_rows(column, ids)
        return LazyColumn((len(ids), *column.shape[1:]), column.dtype, lambda a, b: self._take(ids[a:b]))

    def _take(self, ids: Ids) -> Array:
        column = self._column
        if self._copy is None and column.shape[0] * row_bytes(column) <= BLOCK_BYTES:
            self._copy = np.array(column[:])
        elif self._copy is None:
            spool = RowSpool(self._scratch.path(), column.shape[1:], column.dtype)
            for _, block in iter_blocks(column):
                spool.append(block)
            self._copy = spool
        return self._copy[ids] if isinstance(self._copy, np.ndarray) else self._copy.take(ids)
