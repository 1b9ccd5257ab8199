"""Carries out the erasures and rewrites of a local task, which take the metadata lock many times."""

import time
from typing import Any

from mmreplay._api.base.editing import Purge
from mmreplay._api.handles import TaskHandle
from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.editing import erasing, traces
from mmreplay._engine.editing.previews import has_unfinished_erasure
from mmreplay._engine.editing.rewriting import rewrite_steps
from mmreplay._engine.live.buffer_directory import BufferDirectory, is_disk_full
from mmreplay._engine.live.log import TaskLog
from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path
from mmreplay.errors import DamagedError, StorageError

# A replaced chunk frees its space only once every process has unmapped it, which each does within a second.
_UNMAPPING_S, _NAP_S = 3.0, 0.2


def purge(task: TaskHandle, drop_checkpoints: bool, dry_run: bool) -> Purge:
    """Erase the task's discarded and displaced steps."""

    def foresee(root: BufferDirectory, log: TaskLog) -> tuple[int, traces.Holders]:
        steps = erasing.find_doomed(log, with_discarded=True).steps
        count = (steps - log.erased).count(*log.bounds())
        steps |= traces.evicted_steps_in_checkpoints(root, log, steps) | log.erased_steps.listed
        return count, traces.checkpoints_holding(root, log, steps)

    def begin(root: BufferDirectory, log: TaskLog) -> tuple[int, bool]:
        traces.remove_staged_files(root)
        count = len(erasing.mark_erased(root, log, with_discarded=True))
        return count, bool(count) or has_unfinished_erasure(log)

    def find_holders(root: BufferDirectory, log: TaskLog) -> traces.Holders:
        return traces.checkpoints_holding(root, log, log.erased_steps.listed)

    def drop_holders() -> list[str]:
        holders = task.change(find_holders, frees_space=True).certain if drop_checkpoints else []
        folder.remove(task.buffer.store, lambda ids: (id for id in ids if id in holders))
        return holders

    if dry_run:
        count, (certain, unreadable) = task.change(foresee)
        dropped, left = (certain, unreadable) if drop_checkpoints else ([], certain + unreadable)
    else:
        count, has_work = task.change(begin, frees_space=True)
        dropped = drop_holders()  # This comes first, since a chunk that a checkpoint shares frees no space.
        finish_erasure(task)
        if has_work:
            task.change(lambda root, _: folder.outdate_staged(root))
        dropped += drop_holders()  # One that was being taken may have appeared meanwhile.
        task.change(traces.trim_checkpoints)
        left = [id for ids in task.change(find_holders) for id in ids]
    return Purge(count, tuple(sorted(left)), tuple(dropped))


def erase_displaced(task: TaskHandle, seen: TaskLog) -> None:
    """Erase what the task's `keep` has displaced, unless another writer has begun to since `seen`."""

    def mark(root: BufferDirectory, log: TaskLog) -> bool:
        if log.layout != seen.layout:
            return False
        erasing.mark_erased(root, log, with_discarded=False)
        return True

    if task.change(mark, frees_space=True):
        finish_erasure(task, patience_s=0)


def resize_kept(task: TaskHandle, capacity: int) -> None:
    """Change the capacity of a task that has a `keep`, and erase what does not fit."""
    task.change(erasing.mark_erased, False, capacity, frees_space=True)
    finish_erasure(task)


def finish_erasure(task: TaskHandle, patience_s: float = _UNMAPPING_S) -> None:
    """Replace the chunks of the erased steps. On a full disk, wait so long for old ones to be unmapped."""
    eraser = erasing.ChunkEraser()
    deadline = time.monotonic() + patience_s
    while True:
        try:
            if not task.change(eraser.advance, frees_space=True):
                return
            deadline = time.monotonic() + patience_s
        except DamagedError:
            raise
        except StorageError as error:
            if not is_disk_full(error) or time.monotonic() >= deadline:
                error.add_note(
                    "The steps can no longer be read, but some of their bytes are left; purge again."
                )
                raise
            time.sleep(_NAP_S)


def rewrite(task: TaskHandle, ids: Ids, leaves: dict[Path, Any]) -> int:
    """Give stored steps these values, and return how many have got them."""
    timeline = task.last_log.timeline

    def attempt(root: BufferDirectory, log: TaskLog) -> int | None:
        return rewrite_steps(root, log, task.without_abandoned(ids, log, timeline), leaves)

    count = None
    while count is None:
        count = task.change(attempt)
    task.log()  # This lets go of the old chunks.
    return count
