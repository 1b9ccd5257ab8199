"""Finds and removes what holds a task's erased steps outside the task: checkpoints, and staged files.

A checkpoint that has such steps stays as it is. But one that has none may hold their bytes all the same,
since it shares whole chunks with the buffer, which went on appending to them. It gets files of its own for
those chunks, with only its own rows.
"""

import os
from collections.abc import Iterator
from contextlib import closing, suppress

from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.durability import chunk_edits
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._files import staging
from mmreplay._format.links import MAX_ID
from mmreplay._format.names import RUNTIME, escape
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


def checkpoints_holding(root: BufferDirectory, name: str, steps: IdRuns) -> list[str]:
    """Return the checkpoints in which the task has values under one of those ids, or which cannot be read."""
    holding = []
    for checkpoint_id, log in _logs_in_checkpoints(root, name) if steps else ():
        if log is None:
            holding.append(checkpoint_id)
            continue
        erasure = log.known_layout.erasure
        erased = log.erased if erasure and erasure.is_finished else NO_RUNS
        if (erased | steps).count(*log.bounds()) > erased.count(*log.bounds()):
            holding.append(checkpoint_id)
    return holding


def trim_checkpoints(root: BufferDirectory, log: TaskLog) -> None:
    """Take the bytes of the task's erased steps out of the checkpoints that do not have those steps."""
    steps = log.erased_steps.listed
    holding = checkpoints_holding(root, log.name, steps)
    for checkpoint_id, theirs in _logs_in_checkpoints(root, log.name) if steps else ():
        if theirs is None or checkpoint_id in holding:
            continue
        start = theirs.bounds()[0]
        dead = theirs.erased | IdRuns([(0, start)])
        for array in theirs.known_layout.erasable_arrays:
            for chunk in chunk_edits.chunks_to_erase(theirs, array, NO_RUNS):
                edit = chunk_edits.ChunkEdit(theirs, array, chunk, dead)
                with suppress(DamagedError):
                    if (
                        steps.count(chunk * array.chunk_rows, (chunk + 1) * array.chunk_rows)
                        and edit.has_dead_bytes()
                    ):
                        edit.replace(root)


def _logs_in_checkpoints(root: BufferDirectory, name: str) -> Iterator[tuple[str, TaskLog | None]]:
    """Yield the id of each checkpoint with fields of that task, and its log, or None if it is damaged."""
    for checkpoint_id in root.checkpoint_ids():
        path = root.checkpoint_path(checkpoint_id)
        if not os.path.isdir(os.path.join(path, escape(name))):
            continue
        try:
            with closing(BufferDirectory(path, "r")) as checkpoint:
                record = checkpoint.record(name, checkpoint.task_id(name))
                if record.layout is not None:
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
    staged = [f"{RUNTIME}/{name}" for name in root.directory.names(RUNTIME) if name.startswith("staged-")]
    root.directory.remove([chunk_edits.UNFINISHED_CHUNK, *staged])
    root.directory.sync([RUNTIME])
