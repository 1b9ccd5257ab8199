"""Temporary files, for data that cannot be read in the order in which it is needed."""

import itertools
import math
import os
import shutil
import tempfile
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from mmreplay._files import staging
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids
from mmreplay._util.classes import Closing
from mmreplay.formats._containers.columns import DataColumn, LazyColumn, iter_blocks, take_rows


class ScratchFolder(Closing):
    """A private folder in the system's temporary directory, which is created when it is first needed.

    `close` deletes it. If the process is killed, the next `ScratchFolder` to be used deletes what is left.
    """

    def __init__(self) -> None:
        self._closing = ExitStack()
        self._folder = ""
        self._numbers = itertools.count()

    def path(self) -> str:
        """Return a new path in the folder, at which nothing exists yet."""
        if not self._folder:
            self._folder = self._closing.enter_context(staging.stage(tempfile.gettempdir()))
            os.mkdir(self._folder, 0o700)
        return os.path.join(self._folder, str(next(self._numbers)))

    def copy_of(self, file: IO[bytes]) -> str:
        """Copy an open file from its current position on, and return the path of the copy."""
        path = self.path()
        with staging.system_calls(path), open(path, "xb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
        return path

    def close(self) -> None:
        self._closing.close()


class RowSpool:
    """A temporary file to which rows are appended, and from which they can be read in any order."""

    def __init__(self, path: str, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._path, self.row_shape, self.dtype = path, row_shape, dtype
        self.count = 0

    def append(self, block: Array) -> None:
        with staging.system_calls(self._path), open(self._path, "ab") as file:
            file.write(np.ascontiguousarray(block, self.dtype).tobytes())
        self.count += len(block)

    def column(self) -> DataColumn:
        """Return the rows that have been appended so far as a column."""
        return LazyColumn((self.count, *self.row_shape), self.dtype, lambda a, b: self.take(np.arange(a, b)))

    def take(self, ids: Ids) -> Array:
        """Read the rows with those numbers. One block of the file is mapped at a time, to bound memory."""
        size = math.prod(self.row_shape) * self.dtype.itemsize
        blocks = ids // max(BLOCK_BYTES // size, 1)
        order = np.argsort(blocks, kind="stable")
        result = np.empty((len(ids), *self.row_shape), self.dtype)
        for positions in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            first, last = int(ids[positions].min()), int(ids[positions].max())
            mapped = np.memmap(self._path, self.dtype, "r", first * size, (last + 1 - first, *self.row_shape))
            result[positions] = mapped[ids[positions] - first]
        return result


class RowReorderer:
    """Gives a column's rows in any order, at the cost of copying the column once from front to back."""

    def __init__(self, column: DataColumn, scratch: ScratchFolder) -> None:
        self._column, self._scratch = column, scratch
        self._copy: Array | RowSpool | None = column if isinstance(column, np.ndarray) else None

    def reorder(self, ids: Ids) -> DataColumn:
        """Return a column of the rows with those numbers. The copy is made when a row is first read."""
        column = self._column
        if column.dtype.hasobject:  # Objects cannot be copied to a file.
            return take_rows(column, ids)
        return LazyColumn((len(ids), *column.shape[1:]), column.dtype, lambda a, b: self._take(ids[a:b]))

    def _take(self, ids: Ids) -> Array:
        column = self._column
        if self._copy is None and math.prod(column.shape) * column.dtype.itemsize <= BLOCK_BYTES:
            self._copy = np.array(column[:])
        elif self._copy is None:
            spool = RowSpool(self._scratch.path(), column.shape[1:], column.dtype)
            for _, block in iter_blocks(column):
                spool.append(block)
            self._copy = spool
        return self._copy[ids] if isinstance(self._copy, np.ndarray) else self._copy.take(ids)
