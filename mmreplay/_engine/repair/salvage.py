"""Reading what is left of a damaged buffer.

Only the steps' checksums decide what is intact. The damaged buffer is never written to. Its chunks are seen
through a *scaffold*: a directory with a symbolic link to each chunk. Where a chunk is missing or cut short,
the scaffold has a file of the full size instead, which holds what could be read.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from errno import ENOENT
from itertools import chain
from urllib.parse import unquote

import numpy as np

from mmreplay._engine.live.buffer_directory import is_checkpoint, read_erased
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.metadata_reader import metadata_readers_of
from mmreplay._engine.live.task_files import list_chunks
from mmreplay._engine.repair.verify import Damage
from mmreplay._fields.mutable import MutableValues
from mmreplay._fields.registry import KINDS
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.catalog import Catalog
from mmreplay._format.documents import MALFORMED, MAX_DOCUMENT_BYTES
from mmreplay._format.erasure import ErasedSteps
from mmreplay._format.links import MAX_ID, Words
from mmreplay._format.names import (
    CHECKPOINTS,
    INDEX,
    RUNTIME,
    SPARE_RECORD,
    STAGED_SUFFIX,
    ZARR_JSON,
    cursor_name,
    escape,
)
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import LABELS, MetadataStates
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Mask, true_runs
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError, DamagedError, FormatError, NotFoundError, StorageError

_RESET = "kept, but with their mutable values reset, which did not match their checksum"


class DamagedBuffer:
    """A buffer that is read for a repair. `losses` grows with each thing that is found missing."""

    def __init__(self, path: str) -> None:
        if not os.path.isdir(path):
            raise NotFoundError(ENOENT, f"there is no buffer at {path}")
        self.path = path
        self.losses: list[Damage] = []
        self._directory = core.Directory(path)
        with suppress(DamagedError, FormatError):
            if rewinding := Catalog.decode(self._read(ZARR_JSON), path).rewinding:
                # The tasks may be half moved, but the checkpoint has what they are to become.
                self.path = os.path.join(path, CHECKPOINTS, rewinding.checkpoint)
                self._directory = core.Directory(self.path)

    # Documents

    def records(self) -> list[TaskRecord]:
        """Return the records that survive, in the order of their tasks' ids."""
        records = []
        for folder in self._task_folders():
            if record := self._record_or_spare(folder):
                records.append(record)
            else:
                files = (f"{folder}/{ZARR_JSON}",)
                self.losses.append(Damage(unquote(folder), "all steps are lost with the metadata", files))
        return sorted(records, key=lambda record: record.id)

    def _task_folders(self) -> list[str]:
        """Return the folders that the catalog lists. If that is lost, return those that look like tasks."""
        try:
            return list(map(escape, Catalog.decode(self._read(ZARR_JSON), self.path).task_ids))
        except (DamagedError, FormatError) as error:
            names = sorted(set(self._directory.names(".")) - {RUNTIME})
            folders = [name for name in names if os.path.isdir(os.path.join(self.path, name, INDEX))]
            folders += [name for name in names if name not in folders and self._record(f"{name}/{ZARR_JSON}")]
            if not any(map(self._record_or_spare, folders)):
                raise FormatError(f"{self.path} holds nothing that can be repaired") from error
            return folders

    def _record_or_spare(self, folder: str) -> TaskRecord | None:
        """Return a task's record, or None if it is lost.

        If the record is damaged, return the spare copy of it, brought up to date as far as possible.
        """
        if record := self._record(f"{folder}/{ZARR_JSON}"):
            return record
        spare = self._record(f"{folder}/{SPARE_RECORD}")
        if spare is None or spare.layout is None:
            return None
        # The spare is not rewritten by each commit, but the arrays' lengths are.
        stop = spare.stop
        with suppress(*MALFORMED):
            stop = max(stop, int(json.loads(self._read(spare.layout.links.document_name))["shape"][0]))
        return replace(spare, start=spare.oldest_id(stop), stop=stop)

    def _record(self, name: str) -> TaskRecord | None:
        """Return the record in that file, unless it is damaged or belongs in another task's folder."""
        try:
            record = TaskRecord.decode(self._read(name), name, KINDS)
            return record if name.startswith(f"{escape(record.name)}/") else None
        except (DamagedError, ArgumentError):
            return None

    def _read(self, name: str) -> bytes:
        """Return a document's content, which is empty if the file is missing or cannot be read."""
        try:
            return self._directory.read(name, MAX_DOCUMENT_BYTES) or b""
        except StorageError:
            return b""

    def read_metadata(self, record: TaskRecord) -> MetadataStates:
        """Return the state of each kind of the task's metadata that can still be read."""
        states = {}
        for reader in metadata_readers_of(self._directory, record):
            try:
                states[reader.kind] = reader.now()
            except StorageError:
                problem = f"its {reader.kind.name} are lost"
                if reader.kind is LABELS:
                    problem += ", discards among them"
                self.losses.append(Damage(record.name, problem, (reader.file_name,)))
        return states

    # Steps

    def open_log(self, record: TaskRecord, scaffold: str) -> TaskLog:
        """Put a task's chunks into the scaffold, and return a log of all rows that may be intact."""
        start, stop = self._indexed_range(record)
        erased = self._erased_steps(record)
        unchecked = []
        for array in record.arrays:
            os.makedirs(os.path.join(scaffold, array.directory))
            for chunk in array.needed_chunks(start, stop):
                lost = self._add_to_scaffold(record, array, chunk, scaffold)
                if lost is not None and array.mutable:
                    self._report_lost_values(record, array, chunk, lost)
                    if array in record.mutable_arrays:
                        unchecked.append(lost)
        locks = core.LockFile(core.Directory(scaffold), None, writable=False)
        log = private_log(locks, replace(record, capacity=None), start, stop, erased)
        if log.values.mutable:
            log.values.mutable = _SalvagedValues(log, unchecked)
            log.values.mutable.journal.directory = self._directory
        return log

    def _erased_steps(self, record: TaskRecord) -> ErasedSteps:
        """Read the list of erased steps. Without it, those steps count as damaged, and are left out too."""
        try:
            return read_erased(self._directory, record)
        except StorageError:
            self.losses.append(
                Damage(record.name, "its list of erased steps is lost", (record.erased_list_name,))
            )
            return ErasedSteps()

    def _indexed_range(self, record: TaskRecord) -> tuple[int, int]:
        """Return the start and stop of the rows that the index has chunks for, uncommitted ones included."""
        chunks: list[int] = []
        with suppress(StorageError):
            chunks = list_chunks(self._directory, record.layout.links) if record.layout else []
        if not (record.layout and chunks):
            return record.start, record.start
        chunk_rows = record.layout.links.chunk_rows
        # Past the commit, a gap in the index ends the task.
        end_chunk = max((chunk + 1 for chunk in chunks if chunk * chunk_rows < record.stop), default=0)
        while end_chunk in chunks:
            end_chunk += 1
        start = max(record.start, chunks[0] * chunk_rows)
        stop = min(max(record.stop, self._live_stop(record)), end_chunk * chunk_rows)
        return start, max(stop, start)

    def _live_stop(self, record: TaskRecord) -> int:
        """Return the `stop` of the task's live cursor. If that cannot be read, return the largest id."""
        if is_checkpoint(self._directory):
            return record.stop  # The buffer has gone on appending to the chunks that it shares.
        with suppress(StorageError):
            locks = core.LockFile(self._directory, None, writable=False)
            cursor = core.Cursor(locks, cursor_name(record.id), writable=False)
            if cursor.initialised:
                return cursor.bounds()[1]
        return MAX_ID - 1

    def _add_to_scaffold(
        self, record: TaskRecord, array: ArraySpec, chunk: int, scaffold: str
    ) -> range | None:
        """Link a whole chunk and return None, or write a stand-in and return the ids of the rows it lacks."""
        name = array.chunk_name(chunk)
        source, target = os.path.join(self.path, name), os.path.join(scaffold, name)
        if record.layout and record.layout.has_staged_chunks and os.path.isfile(source + STAGED_SUFFIX):
            # A rewrite has committed this file, so it stands for the chunk even if it is damaged.
            name, source = name + STAGED_SUFFIX, source + STAGED_SUFFIX
        with suppress(StorageError):
            if self._directory.has(name, array.chunk_bytes, or_more=array.lanes > 0):
                os.symlink(source, target)
                return None
        content = b""
        if os.path.isfile(source):
            with suppress(OSError), open(source, "rb") as file:
                content = file.read(array.chunk_bytes)
        whole_rows = len(content) // array.field.row_bytes
        if array.mutable:
            content = content[: whole_rows * array.field.row_bytes]
            if array.field.default is not None:
                default = np.broadcast_to(array.field.default, array.field.shape)
                content += default.tobytes() * (array.chunk_rows - whole_rows)
        with open(target, "xb") as file:
            file.write(content)
            file.truncate(array.chunk_bytes)
        return range(chunk * array.chunk_rows + whole_rows, (chunk + 1) * array.chunk_rows)

    def _report_lost_values(self, record: TaskRecord, array: ArraySpec, chunk: int, rows: range) -> None:
        """Report that the steps `rows` have lost their values in a mutable array, if they were committed."""
        if steps := range(max(rows.start, record.start), min(rows.stop, record.stop)):
            is_checksums = record.layout and array == record.layout.mutable_checksums
            effect = "mutable values unchecked" if is_checksums else "these values reset"
            files = (array.chunk_name(chunk),)
            self.losses.append(Damage(record.name, f"kept, but with {effect}", files, steps))

    def find_intact_steps(self, record: TaskRecord, log: TaskLog, advance: Callable[[int], None]) -> Mask:
        """Return which rows of a log from `open_log` to keep, and add lost and reset steps to `losses`.

        After each block, `advance` is called with the number of steps that were checked.
        """
        start, stop = log.bounds()
        intact = np.zeros(stop - start, bool)
        for first, last in log.blocks(start, stop):
            intact[first - start : last - start] = _check_rows(log, first, last)
            advance(last - first)
        kept_rows = _rows_of_whole_appends(log, intact, record.stop)
        intact[kept_rows:] = False
        expected_stop = max(start + kept_rows, record.stop)
        oldest = record.oldest_id(expected_stop)
        intact[: max(oldest - start, 0)] = False
        intact &= ~log.erased.mask(start, stop)
        # The runs of intact steps alternate with the gaps between them.
        edges = [oldest, *chain.from_iterable(true_runs(intact, start)), expected_stop]
        gaps = map(range, edges[::2], edges[1::2])
        lost = (run for gap in gaps if gap for run in log.erased.gaps(gap.start, gap.stop).runs.tolist())
        self.losses += [Damage(record.name, "lost", (), range(*run)) for run in lost]
        self.losses += [Damage(record.name, _RESET, (), range(*run)) for run in _reset_runs(log, intact)]
        return intact


class _SalvagedValues(MutableValues):
    """Reads mutable values that do not match their checksum as their fields' defaults, or as zeros."""

    def __init__(self, log: TaskLog, unchecked: list[range]) -> None:
        """`unchecked` has the steps that have lost a chunk of a mutable array, and so cannot be checked."""
        super().__init__(log.known_layout, log.columns, log.id)
        self._unchecked = unchecked

    def read_damaged(self, start: int, stop: int) -> tuple[dict[Path, Array], Mask]:
        """Return the values as they lie on the disk, and which steps' values are to be reset."""
        values, differences = super().read_checked(start, stop)
        for steps in self._unchecked:
            differences[max(steps.start - start, 0) : max(steps.stop - start, 0)] = 0
        return values, differences != 0

    def read_checked(self, start: int, stop: int) -> tuple[dict[Path, Array], Words]:
        values, damaged = self.read_damaged(start, stop)
        for path, array in self.arrays.items():
            values[path][damaged] = 0 if array.field.default is None else array.field.default
        return values, np.zeros(stop - start, np.uint32)


def _check_rows(log: TaskLog, start: int, stop: int) -> Mask:
    """Return whether each row matches its checksum. After a read error, halve the range to find the row."""
    try:
        return log.check(start, stop)
    except StorageError:
        if stop - start == 1:
            return np.zeros(1, bool)
    middle = (start + stop) // 2
    return np.concatenate([_check_rows(log, start, middle), _check_rows(log, middle, stop)])


def _reset_runs(log: TaskLog, intact: Mask) -> list[tuple[int, int]]:
    """Return the start and stop of each run of intact steps whose mutable values will be reset."""
    start = log.bounds()[0]
    is_reset = np.zeros_like(intact)
    if isinstance(log.values.mutable, _SalvagedValues):
        for run in true_runs(intact, start):
            for first, last in log.blocks(*run):
                is_reset[first - start : last - start] = log.values.mutable.read_damaged(first, last)[1]
    return true_runs(is_reset, start)


def _rows_of_whole_appends(log: TaskLog, intact: Mask, committed_stop: int) -> int:
    """Return how many of the log's rows count.

    As in any recovery, rows past the commit count only up to the last intact one that closes an append.
    """
    start = log.bounds()[0]
    committed_rows = min(max(committed_stop - start, 0), len(intact))
    for row in reversed(np.flatnonzero(intact[committed_rows:]) + committed_rows):
        if log.link_rows(start + row, start + row + 1).closes_append[0]:
            return int(row) + 1
    return committed_rows
