"""Copying mutable values and priorities while other processes update them.

The copy is made in rounds. The first copies everything, and each later one only what has changed since the
last. So the last round, for which the updaters are held off, is short. A copy can also begin from a *base*,
which is an earlier checkpoint. It then shares the base's chunks by hard links until one of their rows
differs.

Changes are found by comparing a *witness* array of four bytes a step. For priorities that is the array
itself. For mutable fields it is their checksums, which are always copied together with the values that they
cover.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mmreplay._engine.copies.buffers.chunk_files import link_or_copy, replace_by_copy, unshare
from mmreplay._engine.copies.buffers.holes import erased_pages
from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.columns import ColumnSet
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._format.links import MAX_ID
from mmreplay._format.record import UNBOUNDED, TaskRecord
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.id_runs import NO_RUNS
from mmreplay.errors import StorageError

_CALL_BYTES = 4096  # A system call takes about as long as copying this much.
_ID_BYTES = 8


class Base(NamedTuple):
    """An earlier checkpoint, whose files a new one may share.

    Attributes:
        directory: Its open folder.
        record: A function that returns a task's record there by its name, or None.
        is_unaltered: A function that tells whether a file there is still as it was written.
    """

    directory: core.Directory
    record: Callable[[str], TaskRecord | None]
    is_unaltered: Callable[[str], bool]


class ChangedRows(NamedTuple):
    """The present rows of some steps, in each of the copied arrays. The ids ascend."""

    ids: Ids | range
    rows: dict[ArraySpec, Array]


class MutableCopy:
    """A copy, in a folder of its own, of a task's mutable values or of its priorities."""

    def __init__(self, path: str, layout: Layout, is_priorities: bool) -> None:
        self._path, self._layout, self._is_priorities = path, layout, is_priorities
        # A task from release 1 or 2 has no checksums, but gets another layout before its first update.
        self._witness = layout.priorities if is_priorities else layout.mutable_checksums
        self.arrays = (self._witness,) if is_priorities and self._witness else layout.mutable_arrays
        self._step_bytes = _ID_BYTES + sum(array.field.row_bytes for array in self.arrays)
        for array in self.arrays:
            os.makedirs(os.path.join(path, array.directory))
        cursor = core.Cursor(core.LockFile(core.Directory(path), None, writable=False), None, writable=False)
        cursor.reset(0, MAX_ID - 1, UNBOUNDED)
        cursor.known_revision = cursor.revision
        self._columns = ColumnSet(cursor, self.arrays)
        self._stop = 0  # The copy has the rows from the task's `start` to before this id.
        self._shared: set[str] = set()  # The chunks that are still hard links to the base's.
        self._compared_at: object = None  # What `version` gave before the last whole round.
        self._erased = NO_RUNS  # The task's erased steps, as of the last round.

    def version(self, log: TaskLog) -> object:
        """Return a value that changes with each update of the arrays."""
        return log.cursor.priority_changes if self._is_priorities else log.update_sequence()

    def begin_from(self, base: Base, log: TaskLog) -> None:
        """Take the base's chunks as the first round, if it has these arrays and the oldest steps."""
        record = base.record(log.name)
        start, stop = log.bounds()
        if record is None or record.layout is None or record.start > start or self._witness is None:
            return
        if self._is_priorities:
            is_same = record.layout.priorities == self._witness
        else:
            # After an erasure, the base's chunks may have values that the task's have lost.
            is_same = all(
                getattr(record.layout, name) == getattr(self._layout, name)
                for name in ("mutable_checksums", "mutable_fields", "erasure")
            )
        stop = min(stop, record.stop)
        names = [array.chunk_name(chunk) for array in self.arrays for chunk in array.chunks(start, stop)]
        if is_same and all(map(base.is_unaltered, names)):
            try:
                link_or_copy(base.directory, dict.fromkeys(names), self._path)
            except StorageError:  # The base has been pruned meanwhile.
                for name in names:
                    with suppress(FileNotFoundError):
                        os.remove(os.path.join(self._path, name))
            else:
                self._stop, self._shared = stop, set(names)

    def catch_up(self, log: TaskLog, start: int, stop: int) -> None:
        """Make one round. After an error, the next round goes on with the rows that are still missing."""
        for changed in self.changes(log, start, stop):
            self.store(changed)

    def changes(self, log: TaskLog, start: int, stop: int) -> Iterator[ChangedRows]:
        """Yield the steps of that range that are new or have changed. The caller must `store` them all."""
        version, self._erased = self.version(log), log.erased
        first_new = min(max(self._stop, start), stop)
        if self._witness is not None and version != self._compared_at:
            live, copied = log.columns[self._witness], self._columns[self._witness]
            for block in blocks(start, first_new, _ID_BYTES):
                ids = core.differing_rows(live, copied, *block)
                for first, last in blocks(0, len(ids), self._step_bytes):
                    yield self._gather(log, ids[first:last])
        for first, last in blocks(first_new, stop, self._step_bytes):
            if log.values.mutable and not self._is_priorities:
                rows = log.values.mutable.read_all(first, last)
            else:
                rows = {array: log.columns[array].read(first, last) for array in self.arrays}
            yield ChangedRows(range(first, last), rows)
        self._compared_at = version

    def _gather(self, log: TaskLog, ids: Ids) -> ChangedRows:
        """Read some steps in one call, so that each has the values and the checksum of one update."""
        paths = tuple((array.directory,) for array in self.arrays)
        gatherer = core.Gatherer(log.cursor, paths, tuple(log.columns[array] for array in self.arrays))
        rows = gatherer.allocate(ids.shape)
        gatherer.gather(ids, rows)
        return ChangedRows(ids, dict(zip(self.arrays, rows, strict=True)))

    def store(self, changed: ChangedRows) -> None:
        """Write what `changes` has yielded into the copy."""
        ids = changed.ids
        for array, rows in changed.rows.items():
            first = 0
            while first < len(ids):
                last = bisect_left(ids, (ids[first] // array.chunk_rows + 1) * array.chunk_rows, first)
                self._store_in_chunk(array, ids[first:last], rows[first:last])
                first = last
        self._stop = max(self._stop, int(ids[-1]) + 1)

    def _store_in_chunk(self, array: ArraySpec, ids: Ids | range, rows: Array) -> None:
        column, first, last = self._columns[array], int(ids[0]), int(ids[-1]) + 1
        number = first // array.chunk_rows
        name = array.chunk_name(number)
        if name in self._shared:
            if last <= self._stop and self._columns.take(array, np.asarray(ids)).tobytes() == rows.tobytes():
                return  # Only another field of these steps was updated.
            known_rows = min(self._stop - number * array.chunk_rows, array.chunk_rows)
            # This copy is still written to, so it gets its holes only in `move_to`.
            unshare(os.path.join(self._path, name), known_rows * array.field.row_bytes, NO_RUNS)
            self._shared.remove(name)
            column.release(MAX_ID)
        if isinstance(ids, range):
            column.write(first, rows, create=True)
        elif (last - first) * array.field.row_bytes < len(ids) * _CALL_BYTES:
            patched = column.read(first, last)
            patched[ids - first] = rows
            column.write(first, patched)
        else:
            core.write_rows(column, ids, rows)

    def move_to(self, path: str, start: int, stop: int) -> None:
        """Move the chunks of that stored range into a capture. The copy is of no use afterwards."""
        for array in self.arrays:
            self._columns[array].release(MAX_ID)
            os.makedirs(os.path.join(path, array.directory), exist_ok=True)
            for number in array.open_chunks(start, stop):
                name = array.chunk_name(number)
                if start < stop:
                    holes = erased_pages(self._layout, array, number, self._erased)
                    if holes and name not in self._shared:
                        rows = min(stop - number * array.chunk_rows, array.chunk_rows)
                        ranges = [(0, rows * array.field.row_bytes)]
                        replace_by_copy(
                            os.path.join(self._path, name), array.chunk_bytes, ranges, holes=holes
                        )
                    os.rename(os.path.join(self._path, name), os.path.join(path, name))
                else:  # The next append goes on in this chunk.
                    with open(os.path.join(path, name), "xb") as blank:
                        blank.truncate(array.chunk_bytes)
