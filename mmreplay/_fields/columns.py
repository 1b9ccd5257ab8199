"""A task's open arrays. The kernel calls an open array a column. Its chunks are plain rows or packs.

How the kernel reads a column:

- It maps each chunk on first use. The whole process stays within a third of `vm.max_map_count`, and within
  any limit on its address space.
- It copies a batch with software prefetch. For a large batch it pins the maps, and releases the GIL.
- A call that finds a chunk evicted starts again. A call that reads the whole task therefore *freezes* the
  stored range: it maps all the chunks first, since a map outlasts the deletion of its file.
- Maps for reading are marked `MADV_RANDOM`, except those of immutable rows of up to 128 bytes, whose
  neighbours are worth reading too. Appends go through a map of their own, which is not marked.
- A task turns *cold* when a batch is slow and has major page faults. It stays so until a few batches have
  read next to nothing from the disk. While it is cold, each batch is announced with `MADV_WILLNEED`, in one
  `process_madvise` call where the system allows it. On macOS no task turns cold.
- glibc gives large freed blocks back to the system, so every page of the next batch would fault. To prevent
  that, the kernel frees one block the size of a few batches, up to 31 MiB. glibc then keeps such memory.
"""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay._schema.fields import Field
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.id_runs import NO_RUNS, IdRuns
from mmreplay._util.trees import Path


class ColumnSet:
    """Holds the kernel's column for each of a task's arrays. It is safe to use from several threads."""

    def __init__(
        self,
        cursor: core.Cursor,
        arrays: Iterable[ArraySpec],
        erased: IdRuns = NO_RUNS,
        staged_suffix: str = "",
    ) -> None:
        """The steps in `erased` have no values. `staged_suffix` is as for the kernel's `Column`."""
        self.cursor = cursor
        self.by_directory = {array.directory: _open_column(cursor, array, staged_suffix) for array in arrays}
        self.erased = erased
        self._erased_ids = None
        if erased:
            self._erased_ids = core.IdSet(erased.next_other(0))
            self._erased_ids.add_runs(erased.runs)

    def __getitem__(self, array: ArraySpec) -> core.Column:
        return self.by_directory[array.directory]

    def gatherer(self, arrays: Mapping[Path, ArraySpec]) -> core.Gatherer:
        """Return what copies the rows of these arrays to those places in a batch. It refuses erased steps."""
        return core.Gatherer(
            self.cursor, tuple(arrays), tuple(map(self.__getitem__, arrays.values())), self._erased_ids
        )

    def readable_ids(self, start: int, stop: int) -> Ids:
        """Return the ids of a run of steps, with -1 for the erased ones, which then read as padding does."""
        ids = np.arange(start, stop)
        if self.erased:
            ids[self.erased.mask(start, stop)] = -1
        return ids

    def read(self, array: ArraySpec, start: int, stop: int, out: Array) -> None:
        """Fill `out` with a run of rows. A frozen cursor reads through maps, which must not touch holes.

        On tmpfs that would fill them, and kill the process if there is no room.
        """
        if self.cursor.frozen and self.erased.count(start, stop):
            self._rows_gatherer(array).gather(self.readable_ids(start, stop), [out])
        else:
            self[array].read(start, stop, out)

    def take(self, array: ArraySpec, ids: Ids) -> Array:
        """Return stored steps' rows of an array. For packs, those are the rows of their indexes."""
        gatherer = self._rows_gatherer(array)
        rows = gatherer.allocate(ids.shape)
        gatherer.gather(ids, rows)
        return rows[0]

    def _rows_gatherer(self, array: ArraySpec) -> core.Gatherer:
        return core.Gatherer(self.cursor, (("rows",),), (self[array],))

    def write_blank(self, array: ArraySpec, id: int) -> None:
        """Write a blank row for a step whose row nothing needs, in order to create its chunk."""
        if array.lanes:
            no_sizes, no_references = np.full((1, array.lanes), -1), np.empty((0, 1, 1), np.int64)
            core.PackWrite(self[array], b"", no_sizes, no_references).write_at(id, continues=False)
        else:
            self[array].write(id, np.zeros((1, *array.field.shape), array.field.dtype), create=True)

    def write_again(self, directory: core.Directory, array: ArraySpec, start: int, stop: int) -> None:
        """Write a run of rows over themselves, so that the system counts their pages as changed.

        That is needed after a failed sync, which can leave pages marked as clean that never reached the disk.
        """
        rows = self[array].read(start, stop)
        self[array].write(start, rows)
        if not array.lanes:
            return
        # Those rows were only the packs' indexes. The encoded values that they point to follow.
        for id, extents in enumerate(rows.view(np.int64).tolist(), start):
            fd = system.open_in(directory, array.chunk_name(id // array.chunk_rows), os.O_RDWR)
            try:
                for offset, size_bytes in extents:
                    content = os.pread(fd, size_bytes, offset) if offset >= 0 else b""
                    while content:
                        written = os.pwrite(fd, content, offset)
                        content, offset = content[written:], offset + written
            finally:
                os.close(fd)


def _open_column(cursor: core.Cursor, array: ArraySpec, staged_suffix: str) -> core.Column:
    # To the kernel, the rows of a pack are those of its index: an offset and a size for each lane.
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
        len(array.field.shape) if array.lanes else -1,  # The axes of a pack's values. -1 means no packs.
        staged_suffix,
    )
