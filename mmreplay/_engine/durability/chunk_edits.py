"""Writes the new file of a chunk that loses or changes some of its rows.

A published row is never overwritten, since checkpoints, snapshots and readers' maps share its file. The new
file is renamed over the old one instead. It has holes in the place of the *dead* rows, which are those of the
erased steps and those past `stop`. In a pack the dead entries are absent, and all that stay keep their
offsets. So a reader can go on with its map of the old file, and a backup sends only the pieces that differ.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import ENXIO
from functools import partial
from typing import BinaryIO

import numpy as np

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.base import NewRows
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.names import RUNTIME
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arrays import Array, blocks, true_runs
from mmreplay._util.id_runs import IdRuns
from mmreplay.errors import DamagedError, StorageError

UNFINISHED_CHUNK = f"{RUNTIME}/edited-chunk"
PAGE_BYTES = 4096  # File systems give a file its space in blocks of this size.
_WINDOW_BYTES = 1 << 20  # So much of a file is in memory at a time.
_ABSENT = -1


class ChunkEdit:
    """One chunk of a task, and what its new file must keep. The caller holds the metadata lock."""

    def __init__(self, log: TaskLog, array: ArraySpec, chunk: int, erased: IdRuns | None = None) -> None:
        """`erased` has the steps to leave out, if those are not just the log's erased ones."""
        self._log, self._array = log, array
        self._erased = log.erased if erased is None else erased
        self._directory = log.cursor.locks.directory
        self.name = array.chunk_name(chunk)
        self._first_id = chunk * array.chunk_rows
        self._stop = min(self._first_id + array.chunk_rows, log.bounds()[1])
        self._live = self._erased.gaps(self._first_id, max(self._stop, self._first_id))

    def has_dead_bytes(self) -> bool:
        """Return whether the file has anything but zeros where the new one would have nothing."""
        with _open(self._directory, self.name, "rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            kept, _ = self._kept_bytes(file, size_bytes)
            dead = kept.gaps(self._array.chunk_bytes if self._array.lanes else 0, size_bytes)
            return any(window.any() for _, window, _ in _windows(file, dead, skips_holes=True))

    def replace(self, root: BufferDirectory) -> None:
        """Put the new file in the place of the old one, durably. The chunk may be one of a checkpoint."""
        try:
            self.write(root, UNFINISHED_CHUNK)
            root.directory.sync([UNFINISHED_CHUNK])
            is_own = self._directory is root.directory
            root.directory.rename(
                [UNFINISHED_CHUNK], [self.name if is_own else f"{self._directory.path}/{self.name}"]
            )
        except StorageError:
            root.directory.remove([UNFINISHED_CHUNK])
            raise
        self._directory.sync([self._array.directory])

    def write(self, root: BufferDirectory, target: str, new: NewRows | None = None) -> None:
        """Write the new file under the name `target`, without syncing it. `new` has rows of this chunk."""
        root.directory.remove([target])
        root.directory.write([target], [b""])
        with _open(self._directory, self.name, "rb") as old, _open(root.directory, target, "r+b") as file:
            size_bytes = os.fstat(old.fileno()).st_size
            kept, index = self._kept_bytes(old, size_bytes, new)
            for offset, window, pages in _windows(old, kept):
                for start, stop in pages:
                    file.seek(offset + start)
                    file.write(window[start:stop].data)
            if index is None:
                self._write_rows(file, new)
            else:
                self._write_pack(file, index, int(kept.runs.max(initial=self._array.chunk_bytes)), new)
            if size_bytes < self._array.chunk_bytes:  # The chunk is damaged, and must not seem whole.
                file.truncate(size_bytes)
        if self._array in (self._log.known_layout.amends, self._log.known_layout.mutable_checksums):
            root.directory.allocate(target, size_bytes)  # Scans read all of these rows through maps.
        root.directory.set_times([target], [root.next_mtime_ns(self.name)])

    def _write_rows(self, file: BinaryIO, new: NewRows | None) -> None:
        """Finish the file of a plain chunk."""
        file.truncate(self._array.chunk_bytes)
        if new is not None:
            done = 0
            for start, stop in IdRuns.of_ids(new.numbers).runs.tolist():
                file.seek((start - self._first_id) * self._array.field.row_bytes)
                file.write(new.values[done : done + stop - start].tobytes())
                done += stop - start

    def _write_pack(self, file: BinaryIO, index: Array, end: int, new: NewRows | None) -> None:
        """Finish a pack, whose kept entries lie before the offset `end`. Equal new entries share bytes."""
        if new is not None:
            offsets: dict[bytes, int] = {}
            file.seek(end)
            for entry, content in zip(new.numbers.tolist(), new.values.tolist(), strict=True):
                if content is not None:
                    if content not in offsets:
                        offsets[content] = end
                        end += file.write(content)
                    index[entry - self._first_id * self._array.lanes] = offsets[content], len(content)
        file.seek(0)
        file.write(index.data)

    def _kept_bytes(
        self, file: BinaryIO, size_bytes: int, new: NewRows | None = None
    ) -> tuple[IdRuns, Array | None]:
        """Return the bytes of the old file that stay, and for a pack its index with only those entries."""
        array = self._array
        if not array.lanes:
            live_bytes = IdRuns((self._live.runs - self._first_id) * array.field.row_bytes)
            return live_bytes.within(0, size_bytes), None
        content = os.pread(file.fileno(), array.chunk_bytes, 0).ljust(array.chunk_bytes, b"\xff")
        index = np.frombuffer(bytearray(content), np.int64).reshape(-1, 2)
        first_entry = self._first_id * array.lanes
        is_kept = self._live.mask(self._first_id, self._first_id + array.chunk_rows).repeat(array.lanes)
        shared = self._entries_in_use() - first_entry
        is_kept[shared[(shared >= 0) & (shared < len(is_kept))]] = True
        if new is not None:
            is_kept[new.numbers - first_entry] = False
        index[~is_kept] = _ABSENT
        extents = IdRuns(np.cumsum(index[index[:, 0] >= 0], axis=1))
        return extents.within(array.chunk_bytes, max(size_bytes, array.chunk_bytes)), index

    def _entries_in_use(self) -> Array:
        """Return the references of the steps that are not erased, as far as they can lead into this pack."""
        log, array = self._log, self._array
        references = [np.empty(0, np.int64)]
        # A power cut can bring back the steps that were evicted since the last commit.
        start = max(self._first_id, log.cursor.committed[0])
        stop = min(self._stop + array.rows_kept_behind, log.bounds()[1])
        live = self._erased.gaps(start, max(start, stop)).runs
        for stored in log.known_layout.stored_fields:
            if stored.data == array != stored.array and len(live):
                first, last = int(live[0, 0]), int(live[-1, 1])
                rows = log.columns[stored.array].read(first, last)
                references.append(rows[~self._erased.mask(first, last)].ravel())
        return np.concatenate(references)


def erase_chunk(root: BufferDirectory, log: TaskLog, array: ArraySpec, chunk: int, recent: IdRuns) -> bool:
    """Replace a chunk if it has rows of the `recent` steps or other dead bytes. Return whether it has."""
    edit = ChunkEdit(log, array, chunk)
    if not system.exists_in(root.directory, edit.name):  # It is evicted, or lost.
        return False
    first_id = chunk * array.chunk_rows
    if not (recent.count(first_id, first_id + array.chunk_rows) or edit.has_dead_bytes()):
        return False
    edit.replace(root)
    return True


def chunks_to_erase(log: TaskLog, array: ArraySpec, steps: IdRuns) -> list[int]:
    """Return the chunks that may have bytes of those steps, of evicted ones, or of appends that failed."""
    start, stop = log.bounds()
    chunks = array.open_chunks(start, stop)
    # A frame that an earlier step owns may have stayed only for the sake of these steps.
    rows = np.concatenate([steps.within(start, stop).runs, [(start, start + 1), (stop - 1, stop)]])
    firsts, lasts = (rows - (array.rows_kept_behind, 1)).T // array.chunk_rows
    touched = IdRuns(np.stack([np.maximum(firsts, 0), lasts + 1], axis=1))
    return list(touched.within(chunks.start, chunks.stop).members().tolist())


def zero_priorities(log: TaskLog, steps: IdRuns) -> None:
    """Give erased steps the priority zero, so that no draw proposes them. No copy shares these chunks."""
    if log.layout is not None and log.layout.priorities is not None:
        steps = steps.within(*log.bounds())
        for block in blocks(0, len(steps), row_bytes=16):
            ids = steps.at(np.arange(*block))
            core.scatter_index_rows(
                log.columns[log.layout.priorities], ids, np.full(len(ids), -0.0, np.float32)
            )


def wipe_update_journal(root: BufferDirectory, log: TaskLog) -> None:
    """Overwrite the values that updates have left in their journal. No update may be unfinished."""
    name = log.known_layout.update_journal(log.id)
    with suppress(DamagedError):
        with _open(root.directory, name, "r+b") as file:
            size_bytes = file.seek(0, os.SEEK_END) - file.seek(core.JOURNAL_HEAD_BYTES)
            file.write(bytes(max(size_bytes, 0)))
        root.directory.sync([name])


@contextmanager
def _open(directory: core.Directory, name: str, mode: str) -> Iterator[BinaryIO]:
    """Open a file that ought to exist. The errors of the block become `StorageError`s."""
    try:
        with open(name, mode, opener=partial(system.open_in, directory)) as file:
            yield file  # type: ignore[misc]
    except OSError as error:
        if isinstance(error, StorageError):
            raise
        raise directory.failure(error.errno or 0, name) from None


def _windows(
    file: BinaryIO, wanted: IdRuns, skips_holes: bool = False
) -> Iterator[tuple[int, Array, list[tuple[int, int]]]]:
    """Yield (offset, content, pages) for each window of a file that has wanted bytes. The others are zeroed.

    `pages` has the ranges of the content that consist of the pages with wanted bytes.
    """
    numbers = IdRuns((wanted.runs + np.array([0, _WINDOW_BYTES - 1])) // _WINDOW_BYTES).members()
    for offset in (numbers * _WINDOW_BYTES).tolist():
        if skips_holes and _next_data(file, offset) >= offset + _WINDOW_BYTES:
            continue
        window = np.frombuffer(os.pread(file.fileno(), _WINDOW_BYTES, offset), np.uint8)
        is_wanted = wanted.mask(offset, offset + _WINDOW_BYTES)
        pages = true_runs(np.asarray(is_wanted.reshape(-1, PAGE_BYTES).any(axis=1)), 0)
        if not is_wanted.all():
            window = window * is_wanted[: len(window)]
        yield offset, window, [(start * PAGE_BYTES, stop * PAGE_BYTES) for start, stop in pages]


def _next_data(file: BinaryIO, offset: int) -> float:
    """Return the first offset from that one on which is not in a hole."""
    try:
        return os.lseek(file.fileno(), offset, os.SEEK_DATA)
    except OSError as error:
        return float("inf") if error.errno == ENXIO else offset
