"""A task's arrays, open. Their chunks are plain rows or packs, and here the two are told apart.

Chunks are mapped on first use, within a third of `vm.max_map_count` for the whole process, and within any
limit on its address space. A batch is copied with software prefetch, and a large one without the GIL, on
pinned maps. A call that finds a chunk evicted starts again. One that reads the whole task does so on a
*frozen* stored range, whose chunks are all mapped first, since a map outlasts its file's deletion.

Maps for reading are marked `MADV_RANDOM`, except those of immutable rows up to 128 bytes, whose neighbours
are worth reading; appends go through a map of their own, which is not. A task is *cold* from a slow batch
with major faults until a few batches have read next to nothing. Meanwhile each batch is announced with
`MADV_WILLNEED`, in one `process_madvise` call where the system allows it. On macOS no task turns cold.

glibc gives large freed blocks back to the system, so that every page of the next batch would fault. The
kernel frees one block of a few batches' size, up to 31 MiB, after which glibc keeps such memory.
"""

import os
from collections.abc import Iterable

import numpy as np

from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay._schema.fields import Field
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids


class Columns:
    """The kernel's column for each array. Safe between threads."""

    def __init__(self, cursor: core.Cursor, arrays: Iterable[ArraySpec]) -> None:
        self.cursor = cursor
        self.by_directory = {array.directory: _opened(cursor, array) for array in arrays}

    def __getitem__(self, array: ArraySpec) -> core.Column:
        return self.by_directory[array.directory]

    def take(self, array: ArraySpec, ids: Ids) -> Array:
        """Some rows of an array, or of its packs' indexes."""
        gatherer = core.Gatherer(self.cursor, (("rows",),), (self[array],))
        gatherer.gather(ids, rows := gatherer.allocate(ids.shape))
        return rows[0]

    def write_blank(self, array: ArraySpec, id: int) -> None:
        """Create the chunk that holds a row which no stored step needs."""
        if array.lanes:
            nothing = np.full((1, array.lanes), -1), np.empty((0, 1, 1), np.int64)
            core.PackWrite(self[array], b"", *nothing).write_at(id, False)
        else:
            self[array].write(id, np.zeros((1, *array.field.shape), array.field.dtype), create=True)

    def write_again(self, directory: core.Directory, array: ArraySpec, start: int, stop: int) -> None:
        """Write some rows as they are, so that their pages count as changed."""
        self[array].write(start, rows := self[array].read(start, stop))
        for id, extents in enumerate(rows.view(np.int64).tolist(), start) if array.lanes else ():
            fd = system.open_in(directory, array.chunk_name(id // array.chunk_rows), os.O_RDWR)
            try:
                for offset, size_bytes in extents:
                    content = os.pread(fd, size_bytes, offset) if offset >= 0 else b""
                    while content:
                        written = os.pwrite(fd, content, offset)
                        content, offset = content[written:], offset + written
            finally:
                os.close(fd)


def has_chunk(directory: core.Directory, array: ArraySpec, chunk: int) -> bool:
    """Whether its file is there, and of the right size."""
    return directory.has(array.chunk_name(chunk), array.chunk_bytes, array.lanes > 0)


def _opened(cursor: core.Cursor, array: ArraySpec) -> core.Column:
    row = Field((array.lanes, 2), "uint64") if array.lanes else array.field
    return core.Column(
        cursor,
        array.directory,
        row.dtype,
        row.shape,
        array.chunk_rows,
        array.factor,
        array.mutable,
        array.rows_kept_behind,
        len(array.field.shape) if array.lanes else -1,
    )
