"""Checking every file and step of a task."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import chunks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.metadata_reader import metadata_readers_of
from mmreplay._engine.live.zarr_nodes import node_documents
from mmreplay._fields.columns import has_chunk
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.record import TaskRecord, record_name
from mmreplay._util.arrays import true_runs
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import DamagedError, FormatError, StorageError, UnknownTaskError

_TORN = "mutable values do not match their checksum (one update of all mutable fields mends that) in one of"


@dataclass(frozen=True)
class Damage(metaclass=PicklesByPublicName):
    """One finding, made by `Buffer.verify` or `repair`. `str` gives it as a sentence.

    Attributes:
        task: The task's name.
        problem: What is wrong.
        files: From the buffer's root. A checksum covers a whole step, so these are all that hold it.
        steps: The ids that it affects.
    """

    task: str
    problem: str
    files: tuple[str, ...]
    steps: range = range(0)

    def __str__(self) -> str:
        count = self.steps.stop - self.steps.start
        first, last = self.steps.start, self.steps.stop - 1
        steps = "" if count == 0 else f"step {first}: " if count == 1 else f"steps {first} to {last}: "
        return f"task {self.task!r}: {steps}{self.problem}{': ' * bool(self.files)}{', '.join(self.files)}"


def verify_task(store: BufferStore, name: str, task_id: int, advance: Callable[[int], None]) -> list[Damage]:
    """Runs beside writers; steps that they evict meanwhile are passed over. `advance` counts steps."""
    root = store.root
    for _ in attempts():
        try:
            record = root.record(name, task_id)
        except UnknownTaskError:
            return []
        except FormatError as error:
            return [Damage(name, f"not checked: {error}", ())]
        except StorageError as error:
            return [Damage(name, _reason(error), (record_name(name),))]
        try:
            log = _log_to_check(store, record)
            return [*_documents(root, log, record), *_notes(root, record), *_rows(root, log, advance)]
        except (StaleRead, UnknownTaskError):
            continue
    raise StorageError(
        f"task {name!r} is cleared or changed faster than it can be checked; verify a snapshot"
    )


def _log_to_check(store: BufferStore, record: TaskRecord) -> TaskLog:
    stop = record.stop
    try:
        log = store.log(record.name, record.id)
        if log.distrusted_cursor is None:
            return log
        stop = max(stop, log.bounds()[1])
    except DamagedError:
        pass
    # Recovery works round some damage, or fails at it. Look at all that the record claims.
    return private_log(store.root.locks.file, replace(record, capacity=None), record.start, stop)


def _reason(error: StorageError) -> str:
    if isinstance(error, DamagedError):
        return "missing or altered metadata"
    return f"unreadable ({os.strerror(error.errno or 0)})"


def _documents(root: BufferDirectory, log: TaskLog, record: TaskRecord) -> Iterator[Damage]:
    """We never read these, but other Zarr readers depend on them."""
    if log.layout is None or log.layout != record.layout:
        return
    for name, content in node_documents(log.layout, record.stop).items():
        wanted = json.loads(content)
        try:
            found = json.loads(root.directory.read(name, MAX_DOCUMENT_BYTES) or b"")
            # Shapes are committed before the record, so they may be ahead of it.
            if (
                "shape" in wanted
                and type(found["shape"][0]) is int
                and found["shape"][0] > wanted["shape"][0]
            ):
                wanted["shape"][0] = found["shape"][0]
            intact = all(found[key] == value for key, value in wanted.items() if key != "attributes")
            intact = intact and wanted["attributes"].items() <= found["attributes"].items()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, StorageError):
            intact = False
        if not intact:
            yield Damage(log.name, "missing or altered metadata", (name,))


def _notes(root: BufferDirectory, record: TaskRecord) -> Iterator[Damage]:
    for notes in metadata_readers_of(root.directory, record):
        try:
            reading = notes.reading()
        except StorageError as error:
            root.task_id(record.name, record.id)  # It is no damage if the task was dropped meanwhile.
            yield Damage(record.name, _reason(error), (notes.file_name,))
            continue
        if reading.header is not None and reading.offset < reading.header.committed:
            yield Damage(record.name, "wrong size", (notes.file_name,))


def _rows(root: BufferDirectory, log: TaskLog, advance: Callable[[int], None]) -> list[Damage]:
    start, stop = log.bounds()
    lost = [damage for array in log.arrays for damage in _lost_chunks(root, log, array, start, stop)]
    lost.sort(key=lambda damage: damage.steps.start)
    altered: list[Damage] = []
    position = start
    for gap in [*(damage.steps for damage in lost), range(stop, stop)]:
        for first, last in log.blocks(position, gap.start):
            altered += _altered_steps(log, first, last)
            advance(last - first)
        advance(max(gap.stop - max(position, gap.start), 0))
        position = max(position, gap.stop)
    return lost + _joined(altered)


def _lost_chunks(
    root: BufferDirectory, log: TaskLog, array: ArraySpec, start: int, stop: int
) -> Iterator[Damage]:
    needed = array.chunks(array.first_needed_row(start), stop) if start < stop else range(0)
    try:
        listed = [chunk for chunk in chunks.list_chunks(root.directory, array) if chunk in needed]
    except DamagedError:
        listed = []
    spans = [
        ("missing", range(before + 1, after))
        for before, after in pairwise([needed.start - 1, *listed, needed.stop])
    ]
    for chunk in listed:
        try:
            if not has_chunk(root.directory, array, chunk):
                spans.append(("wrong size", range(chunk, chunk + 1)))
        except StorageError as error:
            spans.append((_reason(error), range(chunk, chunk + 1)))
    if log.cursor.revision != log.cursor.known_revision:
        raise StaleRead
    start = log.bounds()[0]
    for problem, span in spans:
        # Few are named one by one; an altered cursor could claim billions.
        for part in [span[i : i + 1] for i in range(len(span))] if len(span) <= 1000 else [span]:
            last_row = part.stop * array.chunk_rows + array.rows_kept_behind
            steps = range(max(part.start * array.chunk_rows, start), min(last_row, stop))
            if steps:
                files = (array.chunk_name(part[0]),) + (
                    ("...", array.chunk_name(part[-1])) if part[1:] else ()
                )
                yield Damage(log.name, problem, files, steps)


def _altered_steps(log: TaskLog, start: int, stop: int) -> list[Damage]:
    try:
        intact = log.check(start, stop)
        is_whole = log.values.mutable.check(start, stop) if log.values.mutable else intact
    except StaleRead:
        evicted_below = log.bounds()[0]
        if evicted_below <= start:
            raise
        return _altered_steps(log, evicted_below, stop) if evicted_below < stop else []
    except StorageError as error:
        return [Damage(log.name, _reason(error), _files(log.arrays, start, stop), range(start, stop))]
    immutable = [array for array in log.arrays if not array.mutable]
    findings = [
        Damage(log.name, problem, _files(arrays, first, last), range(first, last))
        for problem, arrays, is_wrong in (
            ("checksum mismatch in one of", immutable, ~intact),
            (_TORN, log.defined.mutable_arrays, intact & ~is_whole),
        )
        for first, last in true_runs(is_wrong, start)
    ]
    return sorted(findings, key=lambda damage: damage.steps.start)


def _files(arrays: Iterable[ArraySpec], start: int, stop: int) -> tuple[str, ...]:
    return tuple(array.chunk_name(chunk) for array in arrays for chunk in array.chunks(start, stop))


def _joined(findings: list[Damage]) -> list[Damage]:
    """Join the findings that only the edge of a block had parted."""
    joined: list[Damage] = []
    for damage in findings:
        if joined and joined[-1].steps.stop == damage.steps.start and joined[-1].problem == damage.problem:
            before = joined.pop()
            files = tuple(dict.fromkeys(before.files + damage.files))
            damage = replace(before, files=files, steps=range(before.steps.start, damage.steps.stop))
        joined.append(damage)
    return joined
