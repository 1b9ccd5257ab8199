"""The handles through which the public classes reach the engine. They outlast forks and changes of a task.

A `BufferHandle` keeps a buffer's store open, and opens it again after a fork or an unpickling.

A `TaskHandle` gives a call the task's current `TaskLog`, which is one process's open view of the task. A log
goes stale when any process changes the task's fields or drops it, when the buffer is rewound, and when the
process forks. So the public classes hold a handle and never a log. Readers take no lock, so a read may also
find that its steps have just been evicted. It then raises `StaleRead`, and the handle calls it again. A
rewind moves a task's files, so its metadata must be read through `run_read` or `run_scan` too.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mmreplay._api.open_episodes import WriterRegistry
from mmreplay._api.upload import Uploads
from mmreplay._engine.copies.buffers.backup_reader import BackupAddress, BackupDirectory
from mmreplay._engine.durability import task_changes, task_creation
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import writes
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.survey import CursorSurvey
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.task_group import TaskGroup, TaskGroups
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import Closing
from mmreplay._util.retries import StaleRead, StalledProcess, attempts
from mmreplay.errors import ClosedError, DamagedError, NotFoundError, StorageError, UnknownTaskError

_T = TypeVar("_T")

# The pause before `TaskHandle.change` tries again. It is long because each try holds other processes off.
_STALLED_RETRY_S = 0.5
# For so long after an update has come too late for a rewind, another with the same ids counts as late too.
_LATE_IDS_S = 1.0


class BufferHandle:
    """The state that one call of `open` creates: the open store and the random generator.

    A buffer and all its tasks and writers share one handle. It is safe between threads. The store's thread
    has no reference to the handle, so the buffer is closed when its last user is collected.
    """

    def __init__(
        self, path: str | BackupAddress, mode: str, seed: int | None, sync_every_s: float | None
    ) -> None:
        self._address = path if isinstance(path, BackupAddress) else None
        self.mode = mode
        self._mode_to_reopen = "r" if mode == "r" else "r+"
        self.sync_every_s = sync_every_s
        self.random = seeded_random(seed)
        self._store = self._open(path, mode)
        self._forked_stores: dict[int, BufferStore] = {}  # The stores of forked children, by `lineage`.
        self.consumers = weakref.WeakSet[Closing]()  # The open consumers, which `close` closes too.
        handle = weakref.proxy(self)  # A cycle would put off the closing of a buffer that is no longer used.
        self.writers = WriterRegistry(lambda: handle.store.root.timeline())
        self.rewound_to: str | None = None  # The id of the last rewind's checkpoint, until the next is taken.
        self.uploads = Uploads()

    @property
    def path(self) -> str:
        """Where the buffer is now, if it is open and still exists. Otherwise, where it was opened."""
        with suppress(NotFoundError):
            return self._store.root.location()
        return self._store.root.path

    def _open(self, path: str | BackupAddress, mode: str) -> BufferStore:
        """Open a store, which is closed at the latest when this handle is collected."""
        root = BackupDirectory(path) if isinstance(path, BackupAddress) else path
        store = BufferStore(root, mode, self.sync_every_s)
        weakref.finalize(self, store.close_soon).atexit = False
        return store

    @property
    def store(self) -> BufferStore:
        """This process's store. A forked child opens the buffer again when it first asks for it."""
        store = self._store
        if store.inherited and not store.closed:
            opened = self._open(self._address or self.path, self._mode_to_reopen)
            if opened.uid != store.uid and opened.home != store.home:
                opened.close()
                raise ClosedError(f"the buffer at {self.path} was replaced by another; open it again")
            # Two threads may have got here at once. Both use the store of the first.
            self._store = store = self._forked_stores.setdefault(system.lineage(), opened)
            if store is not opened:
                opened.close()
        return store

    def close(self) -> None:
        """Wait for uploads, then close the store, and then the consumers. A failure stops none of that."""
        try:
            try:
                self.uploads.finish()
            finally:
                self._store.close()
        finally:
            for consumer in list(self.consumers):
                consumer.close()

    @property
    def closed(self) -> bool:
        return self._store.closed

    def post(self, function: Callable[[], object]) -> None:
        """Run `function` in the store's background thread. A finalizer may call this."""
        self._store.post(function)

    def __reduce__(self) -> tuple[Any, ...]:
        # The seed is left out, since many workers may load one pickle and must not repeat each other's draws.
        return BufferHandle, (self._address or self.path, self._mode_to_reopen, None, self.sync_every_s)


class TaskHandle:
    """Gives access to the current log of one task. It is safe between threads."""

    def __init__(
        self, buffer: BufferHandle, name: str, task_id: int | None = None, timeline: int | None = None
    ) -> None:
        """Open the task of that `name`.

        With a `task_id`, refuse a newer task that has taken the name, unless the buffer has been rewound
        since the `timeline` in which the task had that id.
        """
        self.buffer = buffer
        self.random = buffer.random
        self.name = name
        store = buffer.store
        store.check(writing=False)
        timeline = store.root.timeline() if timeline is None else timeline
        task_id = store.root.task_id(name) if task_id is None else task_id
        self.last_log = self._by_id(store.log, task_id, timeline)
        """The log as of the last refresh, for the fast paths. If it is stale, the kernel refuses it."""
        self._abandoned = range(0)  # The ids that a rewind has taken back, and may have given out again.
        self._late_ids: tuple[Ids, float] | None = None  # The last ids from before it, and when they came.

    @property
    def id(self) -> int:
        """The task's id. Only a rewind can change it."""
        return self.last_log.id

    def log(self) -> TaskLog:
        """Return the task's current log."""
        log = self.last_log
        return self.refresh() if log.cursor.stale else log

    def refresh(self, writing: bool = False) -> TaskLog:
        """Ask the store for the current log. With `writing`, raise an error if the store cannot write."""
        store = self.buffer.store
        return self._follow(lambda name, task_id: store.log(name, task_id, writing))

    def run_by_id(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(name, task id, *arguments)`, such as one of the store's changes."""
        log = self.log()
        return self._by_id(lambda name, task_id: function(name, task_id, *arguments), log.id, log.timeline)

    def _by_id(self, function: Callable[[str, int], _T], task_id: int, timeline: int) -> _T:
        """Return `function(name, task id)`, given the id in that timeline. After a rewind, go by the name."""
        root = self.buffer.store.root
        while True:
            try:
                return function(self.name, task_id)
            except UnknownTaskError:
                earlier, timeline = timeline, root.timeline()
                if timeline == earlier:
                    raise
            task_ids = root.catalog().task_ids
            if self.name not in task_ids:
                raise UnknownTaskError(
                    f"{root.path} was rewound to a checkpoint that has no task {self.name!r}, or the task "
                    "was dropped since"
                )
            task_id = task_ids[self.name]

    def _follow(self, open_log: Callable[[str, int], TaskLog]) -> TaskLog:
        """Make the task's current log the last log, and note the ids that a rewind has abandoned."""
        old = self.last_log
        log = self._by_id(open_log, old.id, old.timeline)
        if log.timeline != old.timeline:
            # The old cursor knows only of the first rewind. A second may have gone back further.
            first = old.cursor.abandoned_from if log.timeline == old.timeline + 1 else 0
            self._abandoned = range(first or 0, max(old.bounds()[1], self._abandoned.stop))
        self.last_log = log
        return log

    def refresh_to_append(self) -> TaskLog:
        """Return the current log for a writer. A task that a rewind has removed is created again, empty."""
        for _ in attempts():
            try:
                return self.refresh(writing=True)
            except UnknownTaskError:
                if not self._was_removed_by_rewind():
                    raise
            self.buffer.store.change(self._create_again)
        raise StorageError(f"task {self.name!r} is rewound away faster than it can be created again")

    def _was_removed_by_rewind(self) -> bool:
        """Return whether a rewind may have removed the missing task, as against a `drop`."""
        old = self.last_log
        kept_steps = old.cursor.abandoned_from
        if kept_steps is None:
            return False
        # If the only rewind has kept some of its steps, the checkpoint had the task.
        return kept_steps == 0 or self.buffer.store.root.timeline() > old.timeline + 1

    def _create_again(self) -> None:
        """Create the task as the last log shows it, but without steps. This needs the metadata lock."""
        store, old = self.buffer.store, self.last_log
        retention = old.retention and replace(old.retention, offers=0, cutoff=None)
        task_creation.create_task(
            store.root, self.name, old.most_steps, old.fields or None, old.attrs, old.semantics, retention
        )
        if old.alpha is not None:
            task_changes.prioritize(
                store.root, store.attach(self.name, store.root.task_id(self.name)), old.alpha
            )

    def without_abandoned(self, ids: Ids, log: TaskLog, timeline: int) -> Ids:
        """Return the ids of an update, with -1 for the steps that a rewind has taken back.

        `timeline` is that of `last_log` when the call began. If the log's is later, the caller has got its
        ids before the rewind, so they do not mean the steps that have got them since.
        """
        if not self._abandoned.stop:
            return ids
        if log.timeline != timeline:
            self._late_ids = ids.copy(), time.monotonic()
        # `_abandoned` knows only of the last rewind. An earlier one may have gone back further.
        late, first = self._late_ids, 0 if log.timeline > timeline + 1 else self._abandoned.start
        if not (late and time.monotonic() < late[1] + _LATE_IDS_S and np.array_equal(ids, late[0])):
            first = max(first, log.bounds()[1])
        return np.where((ids >= first) & (ids < self._abandoned.stop), -1, ids)

    def change(self, function: Callable[..., _T], *arguments: Any, frees_space: bool = False) -> _T:
        """Return `function(root, log, *arguments)`, which runs to its end under the buffer's metadata lock.

        If the change must wait for a process that seems to be stopped, release the lock and try again later.
        `frees_space` is as for `BufferStore.change`.
        """
        store = self.buffer.store

        def run() -> _T:
            log = self._follow(store.attach)
            return function(store.root, log, *arguments)

        return change_patiently(store, run, frees_space)

    def run_write(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Do as `run_read` does, for a function that changes steps. It must be safe to run it twice."""
        if self.last_log.appender is None or self.last_log.cursor.stale:
            self.refresh(writing=True)
        return self.run_read(function, *arguments)

    def run_update(self, function: Callable[..., _T], ids: Ids, timeline: int, *arguments: Any) -> _T:
        """Return `function(log, ids, *arguments)` as `run_write` does, but skip abandoned steps.

        `timeline` is that of `last_log` when the user's call began.
        """
        return self.run_write(
            lambda log: function(log, self.without_abandoned(ids, log, timeline), *arguments)
        )

    def run_read(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(log, *arguments)`. Call it again whenever the task has changed under it."""
        try:
            return function(self.log(), *arguments)
        except (StaleRead, DamagedError):
            return read_tasks([self], lambda logs: function(logs[0], *arguments))

    def run_scan(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Do as `run_read` does, for a function that reads all stored steps.

        A fast writer would outrun such a read every time. So the later attempts get a log whose stored range
        is frozen, and whose steps stay readable while they are evicted.
        """

        def scan(log: TaskLog) -> _T:
            try:
                return function(log, *arguments)
            finally:
                if log.cursor.abandoned_from is not None:
                    raise StaleRead  # A frozen log reads on in the abandoned steps.

        try:
            return scan(self.log())
        except (StaleRead, DamagedError):
            return read_tasks([self], lambda logs: logs[0].with_frozen_bounds(scan))

    def __reduce__(self) -> tuple[Any, ...]:
        log = self.last_log
        return TaskHandle, (self.buffer, self.name, log.id, log.timeline)


class TaskGroupHandle:
    """Gives access to all tasks of a buffer as one `TaskGroup`. It is safe between threads."""

    def __init__(self, tasks: list[TaskHandle]) -> None:
        self.tasks = tasks
        # Both are for the same logs. They are one tuple so that a thread replaces them in one step.
        self._cached: tuple[CursorSurvey, TaskGroups] | None = None

    def run_read(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(group, *arguments)`. Call it again whenever one of the tasks has changed under it.

        One kernel call reads the stored ranges of all tasks. Python looks at each task only if a log is
        stale or the first attempt fails.
        """
        if cached := self._cached:
            survey, groups = cached
            bounds = survey.bounds()
            if bounds is not None:
                with suppress(StaleRead, DamagedError):
                    return function(groups.now(*bounds), *arguments)
        return read_tasks(self.tasks, lambda logs: function(self._make_group(logs), *arguments))

    def _make_group(self, logs: list[TaskLog]) -> TaskGroup:
        """Return the group of these logs, and cache what the next `run_read` needs for its shortcut."""
        cached = self._cached
        if cached is None or cached[0].logs != logs:
            self._cached = cached = CursorSurvey(logs), TaskGroups(logs)
        starts, stops = np.array([log.bounds() for log in logs], np.int64).reshape(-1, 2).T
        may_have_discards = np.ones(len(logs), bool)
        return cached[1].now(starts, stops, may_have_discards)


def change_patiently(store: BufferStore, function: Callable[[], _T], frees_space: bool = False) -> _T:
    """Do as `store.change` does. If the function meets a stopped process, release the lock and try again."""
    while True:
        with suppress(StalledProcess):
            return store.change(function, frees_space=frees_space)
        time.sleep(_STALLED_RETRY_S)


def read_tasks(tasks: Sequence[TaskHandle], function: Callable[[list[TaskLog]], _T]) -> _T:
    """Return `function(logs)`. Call it again whenever one of the tasks has changed under it.

    The logs of one buffer's tasks are all of one timeline.
    """
    logs = [task.log() for task in tasks]
    for _ in attempts():
        try:
            _require_one_moment(tasks, logs)
            return function(logs)
        except (StaleRead, DamagedError) as error:
            failed_logs = logs
            logs = [task.refresh() for task in tasks]
            # A buffer in mode "r" may have a private copy of the live cursor, which misses the evictions
            # by a later writer. So a missing file is damage only if the log that missed it is still current.
            if isinstance(error, DamagedError) and failed_logs == logs:
                raise
    names = ", ".join(repr(task.name) for task in tasks[:5])
    raise StorageError(f"task {names} turns over faster than this call can read it; read less at once")


def _require_one_moment(tasks: Sequence[TaskHandle], logs: list[TaskLog]) -> None:
    """Raise `StaleRead` if a rewind has come between the fetching of two of these logs.

    A read need not notice that: during a rewind, a reader's log is of the checkpoint, which stays readable.
    The tasks of different buffers may rightly differ in their timelines, so each task is asked again.
    """
    if len({log.timeline for log in logs}) > 1 and any(
        task.log().timeline != log.timeline for task, log in zip(tasks, logs, strict=True)
    ):
        raise StaleRead


def update_task_priorities(
    parts: Sequence[tuple[TaskHandle, Ids, Array]], skips_dropped: bool = False
) -> None:
    """Set priorities in several tasks. Each part is (task, step ids, priorities).

    A first pass only checks, so that no task is changed if another refuses its part.
    """
    timelines = [task.last_log.timeline for task, _, _ in parts]  # Several parts may be of one task.
    for write in (False, True):
        for (task, ids, priorities), timeline in zip(parts, timelines, strict=True):
            try:
                task.run_update(writes.update_priorities, ids, timeline, priorities, write)
            except UnknownTaskError:
                if not skips_dropped:
                    raise
