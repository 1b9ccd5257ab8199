"""Checking every file and every step of a task, while other processes may be writing to it."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from mmreplay._engine.copies.checkpoints.integrity import find_all_flaws
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory, read_erased
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.metadata_reader import metadata_readers_of
from mmreplay._engine.live.task_files import node_documents
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.documents import MALFORMED
from mmreplay._format.names import CHECKPOINTS
from mmreplay._format.record import TaskRecord, record_name
from mmreplay._util.arrays import true_runs
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import DamagedError, FormatError, StorageError, UnknownTaskError

# In a `Damage`, the names of the files follow this text.
_TORN = "mutable values do not match their checksum (one update of all mutable fields mends that) in one of"
_BAD_DOCUMENT = "missing or altered metadata"
# A longer run of missing chunks is one finding, since an altered cursor could claim billions of them.
_MOST_CHUNKS_LISTED = 1000


@dataclass(frozen=True)
class Damage(metaclass=PicklesByPublicName):
    """One finding, made by `Buffer.verify` or `repair`. `str` gives it as a sentence.

    Attributes:
        task: The task's name. It is empty for the files of a checkpoint that belong to no task.
        problem: What is wrong.
        files: The files concerned, from the buffer's root. A checksum covers a whole step, so a mismatch
            names all files that hold the step.
        steps: The ids of the steps that it affects.
        checkpoint: The id of the checkpoint that is damaged, or None if it is the buffer itself.
    """

    task: str
    problem: str
    files: tuple[str, ...]
    steps: range = range(0)
    checkpoint: str | None = None

    def __str__(self) -> str:
        parts = [f"checkpoint {self.checkpoint}"] if self.checkpoint else []
        if self.task:
            parts.append(f"task {self.task!r}")
        if self.steps:
            first, last = self.steps.start, self.steps.stop - 1
            parts.append(f"step {first}" if first == last else f"steps {first} to {last}")
        parts.append(self.problem)
        if self.files:
            parts.append(", ".join(self.files))
        return ": ".join(parts)


def verify_task(store: BufferStore, name: str, task_id: int, advance: Callable[[int], None]) -> list[Damage]:
    """Return the damage in one task. Steps that writers evict meanwhile are passed over.

    `advance` is called with the number of steps that have been checked since its last call.
    """
    root = store.root
    for _ in attempts():
        try:
            record = root.record(name, task_id)
        except UnknownTaskError:
            return []
        except FormatError as error:
            return [Damage(name, f"not checked: {error}", ())]
        except StorageError as error:
            return [Damage(name, _describe(error), (record_name(name),))]
        try:
            read_erased(root.directory, record)
        except StorageError as error:
            with suppress(UnknownTaskError):
                if root.record(name, task_id).layout == record.layout:
                    return [Damage(name, _describe(error), (record.erased_list_name,))]
            continue
        try:
            log = _log_to_check(store, record)
            findings = [*_check_documents(root, log, record), *_check_metadata(root, record)]
            return findings + _check_steps(root, log, advance)
        except (StaleRead, UnknownTaskError):
            continue
    raise StorageError(
        f"task {name!r} is cleared or changed faster than it can be checked; verify a snapshot"
    )


def verify_checkpoints(root: BufferDirectory, is_buffer_intact: bool) -> list[Damage]:
    """Return the damage in all checkpoints. Chunks that an intact buffer shares are skipped."""
    findings = []
    for checkpoint_id in root.checkpoint_ids():
        path = root.checkpoint_path(checkpoint_id)
        flaws = find_all_flaws(path, checkpoint_id, root if is_buffer_intact else None)
        if os.path.isdir(path):  # Otherwise it was pruned meanwhile.
            for task, problem, file, steps, _ in flaws:
                findings.append(
                    Damage(task, problem, (f"{CHECKPOINTS}/{checkpoint_id}/{file}",), steps, checkpoint_id)
                )
    return findings


def _log_to_check(store: BufferStore, record: TaskRecord) -> TaskLog:
    """Return the task's live log if its cursor can be trusted, or else a log of all committed steps."""
    stop = record.stop
    with suppress(DamagedError):
        log = store.log(record.name, record.id)
        if log.distrusted_cursor is None:
            return log
        stop = max(stop, log.bounds()[1])
    # Recovery leaves out damaged steps, or fails at them. They must be reported all the same.
    return private_log(store.root.locks.file, replace(record, capacity=None), record.start, stop)


def _describe(error: StorageError) -> str:
    """Return the problem that an error in reading a file stands for."""
    if isinstance(error, DamagedError):
        return _BAD_DOCUMENT
    return f"unreadable ({os.strerror(error.errno or 0)})"


def _check_documents(root: BufferDirectory, log: TaskLog, record: TaskRecord) -> Iterator[Damage]:
    """Check the documents of the task's arrays and groups, on which other Zarr readers depend."""
    if log.layout is not None and log.layout == record.layout:
        for name, content in node_documents(log.layout, record.stop).items():
            if not _has_document(root, name, json.loads(content)):
                yield Damage(log.name, _BAD_DOCUMENT, (name,))


def _has_document(root: BufferDirectory, name: str, wanted: dict[str, Any]) -> bool:
    """Return whether the file says all that `wanted` does. It may have further keys and attributes."""
    try:
        stored = json.loads(root.read(name))
        # Shapes are committed before the record, so they may be ahead of it.
        if "shape" in wanted and type(stored["shape"][0]) is int:
            wanted["shape"][0] = max(wanted["shape"][0], stored["shape"][0])
        has_keys = all(stored[key] == value for key, value in wanted.items() if key != "attributes")
        return has_keys and wanted["attributes"].items() <= stored["attributes"].items()
    except (*MALFORMED, StorageError):
        return False


def _check_metadata(root: BufferDirectory, record: TaskRecord) -> Iterator[Damage]:
    """Yield a finding for each metadata journal that cannot be read, or is shorter than its header says."""
    for reader in metadata_readers_of(root.directory, record):
        try:
            snapshot = reader.snapshot()
        except StorageError as error:
            root.task_id(record.name, record.id)  # It is no damage if the task was dropped meanwhile.
            yield Damage(record.name, _describe(error), (reader.file_name,))
            continue
        if snapshot.header is not None and snapshot.offset < snapshot.header.committed:
            yield Damage(record.name, "wrong size", (reader.file_name,))


def _check_steps(root: BufferDirectory, log: TaskLog, advance: Callable[[int], None]) -> list[Damage]:
    """Find the lost chunks, and check the checksums of the steps between the gaps that those leave."""
    start, stop = log.bounds()
    lost = [damage for array in log.arrays for damage in _find_lost_chunks(root, log, array, start, stop)]
    lost.sort(key=lambda damage: damage.steps.start)
    altered: list[Damage] = []
    position = start
    for gap in [*(damage.steps for damage in lost), range(stop, stop)]:
        for first, last in log.blocks(position, gap.start):
            altered += _find_altered_steps(log, first, last)
            advance(last - first)
        advance(max(gap.stop - max(position, gap.start), 0))
        position = max(position, gap.stop)
    return lost + _join_adjacent(altered)


def _find_lost_chunks(
    root: BufferDirectory, log: TaskLog, array: ArraySpec, start: int, stop: int
) -> Iterator[Damage]:
    """Yield a finding for each needed chunk of the array that is missing, cut short or unreadable."""
    needed = array.needed_chunks(start, stop)
    try:
        listed = [chunk for chunk in task_files.list_chunks(root.directory, array) if chunk in needed]
    except DamagedError:
        listed = []
    problems = []  # Each is what is wrong, and the numbers of the first and the last chunk concerned.
    for before, after in pairwise([needed.start - 1, *listed, needed.stop]):
        missing = range(before + 1, after)
        if len(missing) > _MOST_CHUNKS_LISTED:
            problems.append(("missing", missing[0], missing[-1]))
        else:
            problems += [("missing", chunk, chunk) for chunk in missing]
    for chunk in listed:
        try:
            if not task_files.has_chunk(root.directory, array, chunk):
                problems.append(("wrong size", chunk, chunk))
        except StorageError as error:
            problems.append((_describe(error), chunk, chunk))
    # A chunk is not lost if a change of fields has removed it meanwhile, or if its steps are evicted by now.
    if log.cursor.revision != log.cursor.known_revision:
        raise StaleRead
    start = log.bounds()[0]
    for problem, first, last in problems:
        affected_stop = (last + 1) * array.chunk_rows + array.rows_kept_behind
        steps = range(max(first * array.chunk_rows, start), min(affected_stop, stop))
        if steps:
            name = array.chunk_name(first)
            files = (name,) if first == last else (name, "...", array.chunk_name(last))
            yield Damage(log.name, problem, files, steps)


def _find_altered_steps(log: TaskLog, start: int, stop: int) -> list[Damage]:
    """Return a finding for each run of steps that do not match their checksum, or their mutable checksum."""
    try:
        intact = log.check(start, stop)
        mutable_intact = log.values.mutable.check(start, stop) if log.values.mutable else intact
    except StaleRead:
        evicted_below = log.bounds()[0]
        if evicted_below <= start:
            raise
        return _find_altered_steps(log, evicted_below, stop) if evicted_below < stop else []
    except StorageError as error:
        return [_finding(log, _describe(error), log.arrays, start, stop)]
    immutable = [array for array in log.arrays if not array.mutable]
    mismatches = true_runs(~intact, start)
    findings = [_finding(log, "checksum mismatch in one of", immutable, *run) for run in mismatches]
    for run in true_runs(intact & ~mutable_intact, start):
        findings.append(_finding(log, _TORN, log.known_layout.mutable_arrays, *run))
    return sorted(findings, key=lambda damage: damage.steps.start)


def _finding(log: TaskLog, problem: str, arrays: Iterable[ArraySpec], start: int, stop: int) -> Damage:
    """Return a finding about a run of steps, which names all chunks of these arrays that hold them."""
    files = tuple(array.chunk_name(chunk) for array in arrays for chunk in array.chunks(start, stop))
    return Damage(log.name, problem, files, range(start, stop))


def _join_adjacent(findings: list[Damage]) -> list[Damage]:
    """Join the findings that only the edge of a block had parted."""
    joined: list[Damage] = []
    for damage in findings:
        if joined and joined[-1].steps.stop == damage.steps.start and joined[-1].problem == damage.problem:
            before = joined.pop()
            files = tuple(dict.fromkeys(before.files + damage.files))
            damage = replace(before, files=files, steps=range(before.steps.start, damage.steps.stop))
        joined.append(damage)
    return joined
