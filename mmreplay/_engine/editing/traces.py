"""Finds and removes what holds a task's erased steps outside the task: checkpoints, and staged files.

A checkpoint that has such steps stays as it is. But one that has none may hold their bytes all the same,
since it shares whole chunks with the buffer, which went on appending to them. It gets files of its own for
those chunks, with only its own rows.
"""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.durability import chunk_edits, rewinding
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._files import staging
from mmreplay._format.links import MAX_ID
from mmreplay._format.names import RUNTIME, escape
from mmreplay._util.arrays import blocks
from mmreplay._util.id_runs import NO_RUNS, IdRuns
from mmreplay.errors import DamagedError, Error, FormatError, NotFoundError, UnknownTaskError


def oldest_checkpointed_id(root: BufferDirectory, name: str) -> int:
    """Return the lowest id that the task has in any checkpoint."""
    starts = [MAX_ID]
    for checkpoint_id in root.checkpoint_ids():
        with suppress(Error, KeyError):
            starts.append(
                folder.read_record(root.checkpoint_path(checkpoint_id), checkpoint_id).bounds[name][0]
            )
    return min(starts)


def evicted_steps_in_checkpoints(root: BufferDirectory, log: TaskLog, steps: IdRuns) -> IdRuns:
    """Return the steps that the task has evicted and a checkpoint has, of the episodes that `steps` begin."""
    start = log.bounds()[0]
    first_ids, found = steps.within(0, start), []
    for _, theirs in _logs_in_checkpoints(root, log) if first_ids else ():
        if theirs is not None:
            for block in blocks(theirs.bounds()[0], min(theirs.bounds()[1], start), row_bytes=64):
                with suppress(DamagedError):
                    links = theirs.link_rows(*block)
                    found.append(IdRuns.of_ids(links.ids[first_ids.contains(links.first_ids)]))
    return IdRuns.union(found)


class Holders(NamedTuple):
    """The ids of the checkpoints that have some steps, and of those that are too damaged to tell."""

    certain: list[str]
    unreadable: list[str]


def checkpoints_holding(root: BufferDirectory, log: TaskLog, steps: IdRuns) -> Holders:
    """Return the checkpoints that have values of these steps of the task."""
    holders = Holders([], [])
    for checkpoint_id, theirs in _logs_in_checkpoints(root, log) if steps else ():
        try:
            if theirs is None:
                holders.unreadable.append(checkpoint_id)
            elif _holds(theirs, log, steps):
                holders.certain.append(checkpoint_id)
        except DamagedError:
            holders.unreadable.append(checkpoint_id)
    return holders


def _holds(theirs: TaskLog, log: TaskLog, steps: IdRuns) -> bool:
    """Return whether a checkpoint's task has one of these steps, and not just other steps under their ids.

    Two timelines agree up to some step. From there on their checksums differ, since those are chained.
    """
    erasure = theirs.known_layout.erasure
    held = steps.within(*theirs.bounds()) - (theirs.erased if erasure and erasure.is_finished else NO_RUNS)
    if not held:
        return False
    first = held.runs[:1, 0]
    return bool(first < log.bounds()[0] or theirs.checksums_at(first) == log.checksums_at(first))


def trim_checkpoints(root: BufferDirectory, log: TaskLog) -> None:
    """Take the bytes of the task's erased steps out of the checkpoints that do not have those steps."""
    if log.layout is None or log.layout.erasure is None:
        return
    holding = checkpoints_holding(root, log, log.erased_steps.listed).certain
    for checkpoint_id, theirs in _logs_in_checkpoints(root, log):
        if theirs is None or checkpoint_id in holding:
            continue
        start = theirs.bounds()[0]
        dead = theirs.erased | IdRuns([(0, start)])
        for array in theirs.known_layout.erasable_arrays:
            for chunk in chunk_edits.chunks_to_erase(theirs, array, NO_RUNS):
                edit = chunk_edits.ChunkEdit(theirs, array, chunk, dead)
                with suppress(DamagedError):
                    if edit.has_dead_bytes():
                        edit.replace(root)


def _logs_in_checkpoints(root: BufferDirectory, log: TaskLog) -> Iterator[tuple[str, TaskLog | None]]:
    """Yield the id of each checkpoint with fields of that task, and its log, or None if it is damaged."""
    name = log.name
    for checkpoint_id in root.checkpoint_ids():
        path = root.checkpoint_path(checkpoint_id)
        if not os.path.isdir(os.path.join(path, escape(name))):
            continue
        try:
            with closing(BufferDirectory(path, "r")) as checkpoint:
                record = checkpoint.record(name, checkpoint.task_id(name))
                if record.layout is not None and record.id == log.id:
                    yield (
                        checkpoint_id,
                        private_log(
                            checkpoint.locks.file, record, record.oldest_id(record.stop), record.stop
                        ),
                    )
        except (DamagedError, FormatError, NotFoundError, UnknownTaskError):
            yield checkpoint_id, None


def remove_staged_files(root: BufferDirectory) -> None:
    """Delete the copies of chunks and metadata that killed processes have left among the runtime files."""
    staging.sweep(folder.runtime_path(root))
    root.remove_tree(task_files.STAGE)
    rewinding.remove_staged(root)
    staged = [f"{RUNTIME}/{name}" for name in root.directory.names(RUNTIME) if name.startswith("staged-")]
    root.directory.remove([chunk_edits.UNFINISHED_CHUNK, *staged])
    root.directory.sync([RUNTIME])
