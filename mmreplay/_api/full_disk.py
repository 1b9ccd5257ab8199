"""Tries a write again once a commit has made room for it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from mmreplay._api.handles import TaskHandle
from mmreplay._engine.durability import task_changes
from mmreplay._engine.live.buffer_directory import is_disk_full
from mmreplay._util.retries import Backlog
from mmreplay.errors import StorageError, UnknownTaskError

_T = TypeVar("_T")


def retry_if_disk_full(task: TaskHandle, write: Callable[[], _T]) -> _T:
    """Return `write()`. If the disk is full, commit, which deletes the evicted chunks, and try once more.

    If that fails too, free the space that the failed write has taken, and raise its error.
    """
    try:
        return _retry_after_backlog(task, write)
    except StorageError as error:
        if not is_disk_full(error):
            raise
    task.buffer.store.flush()
    try:
        return _retry_after_backlog(task, write)
    except StorageError:
        with suppress(StorageError):
            task.change(task_changes.trim_unpublished)
        raise


def _retry_after_backlog(task: TaskHandle, write: Callable[[], _T]) -> _T:
    """Return `write()`. If it finds that evicted steps are piling up undeleted, commit and try again."""
    while True:
        try:
            return write()
        except Backlog:
            pass
        with suppress(UnknownTaskError):  # It was dropped or rewound, which the next write finds out.
            task.buffer.store.catch_up(task.name, task.id)
