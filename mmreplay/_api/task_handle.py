"""Reopening a buffer's files after a fork, and a task's after another process has changed its fields."""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from mmreplay._engine.copies.buffers.backup_reader import BackupAddress, PublishedRoot
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.survey import CursorSurvey
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.task_group import TaskGroup, TaskGroups
from mmreplay._util import system
from mmreplay._util.classes import Closing
from mmreplay._util.retries import StaleRead, StalledProcess, attempts
from mmreplay.errors import ClosedError, DamagedError, NotFoundError, StorageError

_T = TypeVar("_T")

_HELD_UP_NAP_S = 0.5  # Each try holds the other processes off for a moment.


class BufferHandle:
    """One `open`: a store for each process that uses it, and the random numbers. Safe between threads.

    The store's thread has no reference to it, so the buffer is closed when its last user is collected.
    """

    def __init__(
        self, path: str | BackupAddress, mode: str, seed: int | None, sync_every_s: float | None
    ) -> None:
        self._address = path if isinstance(path, BackupAddress) else None
        self.mode = mode
        self.sync_every_s = sync_every_s
        self.random = seeded_random(seed)
        self._store = self._open(path, mode)
        self._forked_stores: dict[int, BufferStore] = {}
        self.consumers = weakref.WeakSet[Closing]()

    @property
    def path(self) -> str:
        """Where the buffer is now, if it is open and still exists; else where it was opened."""
        with suppress(NotFoundError):
            return self._store.root.location()
        return self._store.root.path

    def _open(self, path: str | BackupAddress, mode: str) -> BufferStore:
        store = BufferStore(
            PublishedRoot(path) if isinstance(path, BackupAddress) else path, mode, self.sync_every_s
        )
        weakref.finalize(self, store.close_soon).atexit = False
        return store

    @property
    def _mode_to_reopen(self) -> str:
        return "r" if self.mode == "r" else "r+"

    @property
    def store(self) -> BufferStore:
        store = self._store
        if store.inherited and not store.closed:
            opened = self._open(self._address or self.path, self._mode_to_reopen)
            if opened.uid != store.uid:
                opened.close()
                raise ClosedError(f"the buffer at {self.path} was replaced by another; open it again")
            # Two threads may have got here.
            self._store = store = self._forked_stores.setdefault(system.lineage(), opened)
            if store is not opened:
                opened.close()
        return store

    def close(self) -> None:
        try:
            self._store.close()
        finally:
            for consumer in list(self.consumers):
                consumer.close()

    @property
    def closed(self) -> bool:
        return self._store.closed

    def post(self, function: Callable[[], object]) -> None:
        self._store.post(function)

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the seed: many workers may load one pickle, and must not repeat each other.
        return BufferHandle, (self._address or self.path, self._mode_to_reopen, None, self.sync_every_s)


class TaskHandle:
    """The way to one task's current log. Safe between threads."""

    def __init__(self, handle: BufferHandle, name: str, task_id: int | None = None) -> None:
        self.buffer = handle
        self.random = handle.random
        self.name = name
        handle.store.check(writing=False)
        self.id = handle.store.root.task_id(name, task_id)
        self.last_log = handle.store.log(name, self.id)
        """Possibly stale. The kernel refuses to act on it then."""

    def log(self) -> TaskLog:
        log = self.last_log
        return self.refresh() if log.cursor.stale else log

    def refresh(self, writing: bool = False) -> TaskLog:
        self.last_log = log = self.buffer.store.log(self.name, self.id, writing)
        return log

    def change(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """`function(root, log, *arguments)`, to its end and alone among all processes."""
        store = self.buffer.store
        while True:
            with suppress(StalledProcess):
                return store.change(
                    lambda: function(store.root, store.attached(self.name, self.id), *arguments)
                )
            time.sleep(_HELD_UP_NAP_S)

    def run_write(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Like `run_read`, for a function that updates steps, and may be run twice."""
        if self.last_log.appender is None or self.last_log.cursor.stale:
            self.refresh(writing=True)
        return self.run_read(function, *arguments)

    def run_read(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """`function(log, *arguments)`, begun anew whenever the task moves on under it."""
        try:
            return function(self.log(), *arguments)
        except (StaleRead, DamagedError):
            return read_tasks([self], lambda logs: function(logs[0], *arguments))

    def run_scan(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Like `run_read`, for a read of all stored steps, which a fast writer would outrun each time."""
        try:
            return function(self.log(), *arguments)
        except (StaleRead, DamagedError):
            return read_tasks([self], lambda logs: logs[0].with_frozen_bounds(function, *arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskHandle, (self.buffer, self.name, self.id)


class TaskGroupHandle:
    """Those of all tasks of a buffer. Safe between threads."""

    def __init__(self, each: list[TaskHandle]) -> None:
        self.each = each
        self._last: tuple[CursorSurvey, TaskGroups] | None = None

    def together(self, function: Callable[[TaskGroup], _T]) -> _T:
        """Like `run_read`, but it looks at each task in Python only if one has changed."""
        if (last := self._last) is not None and (found := last[0].bounds()) is not None:
            with suppress(StaleRead, DamagedError):
                return function(last[1].now(*found))

        def anew(logs: list[TaskLog]) -> _T:
            if (last := self._last) is None or last[0].logs != logs:
                self._last = last = CursorSurvey(logs), TaskGroups(logs)
            starts, stops = np.array([log.bounds() for log in logs], np.int64).reshape(-1, 2).T
            return function(last[1].now(starts, stops, np.ones(len(logs), bool)))

        return read_tasks(self.each, anew)


def read_tasks(tasks: Sequence[TaskHandle], function: Callable[[list[TaskLog]], _T]) -> _T:
    """`function(logs)`, begun anew whenever one of the tasks moves on under it."""
    logs = [task.log() for task in tasks]
    for _ in attempts():
        try:
            return function(logs)
        except (StaleRead, DamagedError) as error:
            used, logs = logs, [task.refresh() for task in tasks]
            # A private cursor knows nothing of the evictions by a writer that came later.
            if isinstance(error, DamagedError) and used == logs:
                raise
    names = ", ".join(repr(task.name) for task in tasks[:5])
    raise StorageError(f"task {names} turns over faster than this call can read it; read less at once")
