"""Handles that give a call the current log of a task, and repeat the call if the task changes under it.

A `TaskLog` is one process's open view of a task. It goes stale when any process changes the task's fields or
drops it, and when the process forks. So the public classes hold a handle and never a log. Readers take no
lock, so a read may also find that its steps have just been evicted. It then raises `StaleRead`, and the
handle calls it again.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from mmreplay._api.buffer_handle import BufferHandle
from mmreplay._engine.live import updates
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.survey import CursorSurvey
from mmreplay._sampling.task_group import TaskGroup, TaskGroups
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead, StalledProcess, attempts
from mmreplay.errors import DamagedError, StorageError

_T = TypeVar("_T")

# The wait before a stalled change is tried again. It is long because each try holds other processes off.
_STALLED_RETRY_S = 0.5


class TaskHandle:
    """Gives access to the current log of one task. It is safe between threads."""

    def __init__(self, handle: BufferHandle, name: str, task_id: int | None = None) -> None:
        """With a `task_id`, refuse a task of that name that has another id, because it has replaced ours."""
        self.buffer = handle
        self.random = handle.random
        self.name = name
        handle.store.check(writing=False)
        self.id = handle.store.root.task_id(name, task_id)
        self.last_log = handle.store.log(name, self.id)
        """The log as of the last refresh, for the fast paths. If it is stale, the kernel refuses it."""

    def log(self) -> TaskLog:
        """Return the task's current log."""
        log = self.last_log
        return self.refresh() if log.cursor.stale else log

    def refresh(self, writing: bool = False) -> TaskLog:
        """Ask the store for the current log. With `writing`, raise an error if the store cannot write."""
        self.last_log = log = self.buffer.store.log(self.name, self.id, writing)
        return log

    def change(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(root, log, *arguments)`, which runs to its end under the buffer's metadata lock.

        If the change must wait for a process that seems to be stopped, release the lock and try again later.
        """
        store = self.buffer.store
        while True:
            with suppress(StalledProcess):
                return store.change(
                    lambda: function(store.root, store.attach(self.name, self.id), *arguments)
                )
            time.sleep(_STALLED_RETRY_S)

    def run_write(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Do as `run_read` does, for a function that updates steps. It must be safe to run it twice."""
        if self.last_log.appender is None or self.last_log.cursor.stale:
            self.refresh(writing=True)
        return self.run_read(function, *arguments)

    def run_read(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(log, *arguments)`. Call it again whenever the task has changed under it."""
        try:
            return function(self.log(), *arguments)
        except (StaleRead, DamagedError):
            return read_tasks([self], lambda logs: function(logs[0], *arguments))

    def run_scan(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Do as `run_read` does, for a function that reads all stored steps.

        A fast writer would outrun such a read every time. So the later attempts get a frozen log, which keeps
        its steps readable while they are evicted.
        """
        try:
            return function(self.log(), *arguments)
        except (StaleRead, DamagedError):
            return read_tasks([self], lambda logs: logs[0].with_frozen_bounds(function, *arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskHandle, (self.buffer, self.name, self.id)


class TaskGroupHandle:
    """Gives access to all tasks of a buffer as one `TaskGroup`. It is safe between threads."""

    def __init__(self, tasks: list[TaskHandle]) -> None:
        self.tasks = tasks
        # Both are for the same logs. They are one tuple so that a thread replaces them in one step.
        self._cached: tuple[CursorSurvey, TaskGroups] | None = None

    def run_read(self, function: Callable[[TaskGroup], _T]) -> _T:
        """Return `function(group)`. Call it again whenever one of the tasks has changed under it.

        One kernel call reads the stored ranges of all tasks. Python looks at each task only if a log is
        stale or the first attempt fails.
        """
        if cached := self._cached:
            survey, groups = cached
            bounds = survey.bounds()
            if bounds is not None:
                with suppress(StaleRead, DamagedError):
                    return function(groups.now(*bounds))
        return read_tasks(self.tasks, lambda logs: function(self._make_group(logs)))

    def _make_group(self, logs: list[TaskLog]) -> TaskGroup:
        cached = self._cached
        if cached is None or cached[0].logs != logs:
            self._cached = cached = CursorSurvey(logs), TaskGroups(logs)
        starts, stops = np.array([log.bounds() for log in logs], np.int64).reshape(-1, 2).T
        may_have_discards = np.ones(len(logs), bool)
        return cached[1].now(starts, stops, may_have_discards)


def read_tasks(tasks: Sequence[TaskHandle], function: Callable[[list[TaskLog]], _T]) -> _T:
    """Return `function(logs)`. Call it again whenever one of the tasks has changed under it."""
    logs = [task.log() for task in tasks]
    for _ in attempts():
        try:
            return function(logs)
        except (StaleRead, DamagedError) as error:
            used = logs
            logs = [task.refresh() for task in tasks]
            # A reader's private cursor knows nothing of the evictions by a writer that came later. So a
            # missing file is damage only if the log that missed it is still current.
            if isinstance(error, DamagedError) and used == logs:
                raise
    names = ", ".join(repr(task.name) for task in tasks[:5])
    raise StorageError(f"task {names} turns over faster than this call can read it; read less at once")


def update_task_priorities(parts: Sequence[tuple[TaskHandle, Ids, Array]]) -> None:
    """Set priorities in several tasks. Each part is (task, step ids, priorities).

    A first pass only checks, so that no task is changed if another refuses its part.
    """
    for write in (False, True):
        for task, ids, priorities in parts:
            task.run_write(updates.update_priorities, ids, priorities, write)
