"""Reading what is left of a damaged buffer. Only the steps' checksums decide what is intact.

The source is never written to. Its chunks are seen through a scaffold of symbolic links, in which each
missing or cut one is replaced by a file of full size that holds what could be read.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from errno import ENOENT
from itertools import chain
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.metadata_reader import metadata_readers_of
from mmreplay._engine.repair.verify import Damage
from mmreplay._fields.columns import has_chunk
from mmreplay._fields.mutable import MutableValues
from mmreplay._fields.registry import KINDS
from mmreplay._format.arrays import ArraySpec, chunk_numbers
from mmreplay._format.catalog import Catalog
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.links import MAX_ID, Words
from mmreplay._format.names import INDEX, RUNTIME, SPARE_RECORD, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import LABELS
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Mask, true_runs
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError, DamagedError, FormatError, NotFoundError, StorageError


class DamagedBuffer:
    """`losses` grows with each thing that is found missing."""

    def __init__(self, path: str) -> None:
        if not os.path.isdir(path):
            raise NotFoundError(ENOENT, f"there is no buffer at {path}")
        self.path = path
        self.losses: list[Damage] = []
        self._directory = core.Directory(path)
        self._unchecked: list[range] = []  # The last task's steps that have lost a chunk of a mutable array.

    def _read(self, name: str) -> bytes:
        try:
            return self._directory.read(name, MAX_DOCUMENT_BYTES) or b""
        except StorageError:
            return b""

    def records(self) -> list[TaskRecord]:
        """Of the tasks whose description survives, by id."""
        try:
            folders = list(map(escape, Catalog.decode(self._read(ZARR_JSON), self.path).task_ids))
        except (DamagedError, FormatError) as error:
            names = sorted(set(self._directory.names(".")) - {RUNTIME})
            folders = [name for name in names if os.path.isdir(os.path.join(self.path, name, INDEX))]
            folders += [name for name in names if name not in folders and self._decode(f"{name}/{ZARR_JSON}")]
            if not any(map(self._description, folders)):
                raise FormatError(f"{self.path} holds nothing that can be repaired") from error
        found = []
        for folder in folders:
            files = (f"{folder}/{ZARR_JSON}",)
            if (record := self._description(folder)) is None:
                self.losses.append(Damage(unquote(folder), "all steps are lost with the metadata", files))
            else:
                found.append(record)
        return sorted(found, key=lambda record: record.id)

    def _decode(self, name: str) -> TaskRecord | None:
        try:
            record = TaskRecord.decode(self._read(name), name, KINDS)
            return record if name.startswith(f"{escape(record.name)}/") else None
        except (DamagedError, ArgumentError):
            return None

    def _description(self, folder: str) -> TaskRecord | None:
        if record := self._decode(f"{folder}/{ZARR_JSON}"):
            return record
        if (spare := self._decode(f"{folder}/{SPARE_RECORD}")) is None or spare.layout is None:
            return None
        # The spare is not rewritten by each commit, but the arrays' lengths are.
        stop = spare.stop
        with suppress(ValueError, TypeError, LookupError, RecursionError, OverflowError):
            stop = max(stop, int(json.loads(self._read(spare.layout.links.document_name))["shape"][0]))
        return replace(spare, start=spare.oldest_id(stop), stop=stop)

    def notes(self, record: TaskRecord) -> dict[str, dict[str, Any]]:
        """By their kind's name."""
        found = {}
        for notes in metadata_readers_of(self._directory, record):
            try:
                found[notes.kind.name] = notes.now()
            except StorageError:
                also = ", discards among them" * (notes.kind is LABELS)
                files = (notes.file_name,)
                self.losses.append(Damage(record.name, f"its {notes.kind.name} are lost{also}", files))
        return found

    def _chunks(self, array: ArraySpec) -> list[int]:
        try:
            names = self._directory.names(array.directory)
        except StorageError:
            return []
        return chunk_numbers(names)

    def _live_stop(self, record: TaskRecord) -> int:
        with suppress(StorageError):
            cursor = core.Cursor(core.LockFile(self._directory, None, False), cursor_name(record.id), False)
            if cursor.initialised:
                return cursor.bounds()[1]
        return MAX_ID - 1

    def log(self, record: TaskRecord, scaffold: str) -> TaskLog:
        """All rows that may be intact: those that the index has chunks for, uncommitted ones too."""
        links = record.layout.links if record.layout else None
        stop = start = record.start
        if links and (chunks := self._chunks(links)):
            limit = max(record.stop, self._live_stop(record))
            # Past the commit, a gap in the index ends the task.
            end = max((chunk + 1 for chunk in chunks if chunk * links.chunk_rows < record.stop), default=0)
            while end in chunks:
                end += 1
            start = max(start, chunks[0] * links.chunk_rows)
            stop = max(min(limit, end * links.chunk_rows), start)
        self._unchecked = []
        for array in record.layout.arrays if record.layout else ():
            os.makedirs(os.path.join(scaffold, array.directory))
            for chunk in array.chunks(array.first_needed_row(start), stop) if start < stop else ():
                self._provide(record, array, chunk, os.path.join(scaffold, array.chunk_name(chunk)))
        locks = core.LockFile(core.Directory(scaffold), None, False)
        log = private_log(locks, replace(record, capacity=None), start, stop)
        if log.values.mutable:
            log.values.mutable = _SalvagedValues(log, self._unchecked)
            log.values.mutable.journal.directory = self._directory
        return log

    def _provide(self, record: TaskRecord, array: ArraySpec, chunk: int, stand_in: str) -> None:
        source = os.path.join(self.path, name := array.chunk_name(chunk))
        with suppress(StorageError):
            if has_chunk(self._directory, array, chunk):
                os.symlink(source, stand_in)
                return
        content = b""
        if os.path.isfile(source):
            with suppress(OSError), open(source, "rb") as file:
                content = file.read(array.chunk_bytes)
        rows = len(content) // array.field.row_bytes
        with open(stand_in, "xb") as file:
            if array.mutable:
                content = content[: rows * array.field.row_bytes]
                if array.field.default is not None:
                    default = np.broadcast_to(array.field.default, array.field.shape)
                    content += default.tobytes() * (array.chunk_rows - rows)
            file.write(content)
            file.truncate(array.chunk_bytes)
        first = chunk * array.chunk_rows
        steps = range(max(first + rows, record.start), min(first + array.chunk_rows, record.stop))
        if record.layout and array in record.layout.mutable_arrays:
            self._unchecked.append(range(first + rows, first + array.chunk_rows))
        if record.layout and array == record.layout.mutable_checksums and steps:
            self.losses.append(Damage(record.name, "kept, but with mutable values unchecked", (name,), steps))
        elif array.mutable and steps:
            self.losses.append(Damage(record.name, "kept, but with these values reset", (name,), steps))

    def intact_steps(
        self, record: TaskRecord, log: TaskLog, advance: Callable[[int], None]
    ) -> NDArray[np.bool_]:
        """Which of the log's rows to keep."""
        start, stop = log.bounds()
        intact = np.zeros(stop - start, bool)
        for first, last in log.blocks(start, stop):
            intact[first - start : last - start] = _check(log, first, last)
            advance(last - first)
        # Past the commit, rows count only up to the end of the last whole call, as in any recovery.
        committed = min(max(record.stop - start, 0), len(intact))
        end = committed
        for row in reversed(np.flatnonzero(intact[committed:]) + committed):
            if log.link_rows(start + row, start + row + 1).closes_append[0]:
                end = int(row) + 1
                break
        intact[end:] = False
        oldest = record.oldest_id(max(start + end, record.stop))
        intact[: max(oldest - start, 0)] = False
        gaps = _gaps(intact[:end], start, oldest, max(start + end, record.stop))
        self.losses += [Damage(record.name, "lost", (), gap) for gap in gaps]
        if isinstance(log.values.mutable, _SalvagedValues):
            damaged = np.zeros_like(intact)
            for run in true_runs(intact, start):
                for first, last in log.blocks(*run):
                    damaged[first - start : last - start] = log.values.mutable.read_damaged(first, last)[1]
            problem = "kept, but with their mutable values reset, which did not match their checksum"
            self.losses += [
                Damage(record.name, problem, (), range(*run)) for run in true_runs(damaged, start)
            ]
        return intact


class _SalvagedValues(MutableValues):
    """Mutable values that do not match their checksum read as their fields' defaults, or as zeros."""

    def __init__(self, log: TaskLog, unchecked: list[range]) -> None:
        super().__init__(log.defined, log.columns, log.id)
        self._unchecked = unchecked

    def read_damaged(self, start: int, stop: int) -> tuple[dict[Path, Array], Mask]:
        """Return the values as they lie, and which steps' are to be reset."""
        values, differences = super().read_checked(start, stop)
        for steps in self._unchecked:
            differences[max(steps.start - start, 0) : max(steps.stop - start, 0)] = 0
        return values, differences != 0

    def read_checked(self, start: int, stop: int) -> tuple[dict[Path, Array], Words]:
        values, damaged = self.read_damaged(start, stop)
        for path, array in self.arrays.items():
            values[path][damaged] = 0 if array.field.default is None else array.field.default
        return values, np.zeros(stop - start, np.uint32)


def _check(log: TaskLog, start: int, stop: int) -> NDArray[np.bool_]:
    """Rows that the disk cannot read are found by halving."""
    try:
        return log.check(start, stop)
    except StorageError:
        if stop - start == 1:
            return np.zeros(1, bool)
    return np.concatenate([_check(log, start, half := (start + stop) // 2), _check(log, half, stop)])


def _gaps(intact: NDArray[np.bool_], first_id: int, start: int, stop: int) -> Iterator[range]:
    """The runs of ids from `start` to `stop` that are not intact."""
    bounds = [start, *chain.from_iterable(true_runs(intact, first_id)), stop]
    yield from filter(None, map(range, bounds[::2], bounds[1::2]))
