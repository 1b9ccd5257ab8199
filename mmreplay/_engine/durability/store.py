"""One process's attachment to a buffer: its logs, and the thread that commits them."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from errno import EROFS
from functools import cache
from typing import TypeVar

from mmreplay._engine.durability import schema_changes as schema
from mmreplay._engine.durability import task_lifecycle as changes
from mmreplay._engine.durability.attach import attach_reader, attach_writer
from mmreplay._engine.durability.commit import commit, has_uncommitted_steps, is_committed, mark_at_rest
from mmreplay._engine.durability.worker import BackgroundWorker
from mmreplay._engine.live import reserved_space as ballast
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.survey import CursorFileSurvey, CursorSurvey
from mmreplay._format.record import UNBOUNDED
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.retries import StaleRead
from mmreplay.errors import ClosedError, DamagedError, Error, FormatError, ReadOnlyError, UnknownTaskError

_T = TypeVar("_T")

_TICK_S = 0.05
_RELEASE_EVERY_S = 1.0
# While nothing is written, a look for large writes comes this much later for each task.
_IDLE_S_A_TASK = 50e-6
_RETRY_AFTER_S = 1.0
# Uncommitted rows bound the time that recovery takes, and the disk that evicted chunks hold.
_MOST_UNCOMMITTED_BYTES = 256 << 20
_LEAST_COMMIT_BYTES = 1 << 20

_open_stores: set["BufferStore"] = set()
# Says whether this thread holds a metadata lock. Only a finalizer, run by the garbage collector in the
# middle of a change, can call in then. It must not wait for a worker, nor start a change inside that one.
_thread = threading.local()


class BufferStore:
    """Safe between threads. A forked child makes its own."""

    def __init__(self, path: str | BufferDirectory, mode: str, sync_every_s: float | None) -> None:
        self.root = root = path if isinstance(path, BufferDirectory) else BufferDirectory(path, mode)
        self._locks = root.locks.file
        self._logs: dict[int, TaskLog] = {}
        root.let_go = self._unmap_all
        self._changes_of_logs = 0
        self._surveyed = (0, CursorSurvey(()))
        self._elsewhere: CursorFileSurvey | None = None
        self._failure: Exception | None = None
        self._sync_every_s = sync_every_s
        self._synced_at = self._released_at = time.monotonic()
        self._retry_at = self._look_at = 0.0
        self._prepared = False
        tick_s = min(_TICK_S, (sync_every_s or _TICK_S) / 2) if root.writable else _RELEASE_EVERY_S
        self._worker = BackgroundWorker(self._tick, tick_s)
        _open_stores.add(self)
        _arrange_commit_at_exit(system.lineage())
        try:
            if root.writable:
                self.change(lambda: self._prepare(mode))
            self.uid = root.catalog().uid
        except BaseException:
            self.close_soon()
            raise

    def _prepare(self, mode: str) -> None:
        if self._sync_every_s is not None:
            self.root.locks.ask_for_durability()
        self.root.prepare(mode)
        changes.remove_leftovers(self.root)
        self._prepared = True

    @property
    def inherited(self) -> bool:
        return self._locks.inherited

    @property
    def closed(self) -> bool:
        return self._locks.closing

    def check(self, writing: bool) -> None:
        """Raise what stands in the way of a call, or what went wrong in the background since the last."""
        if self.closed:
            raise ClosedError(f"the buffer at {self.root.path} is closed; open it again")
        if writing and not self.root.writable:
            raise ReadOnlyError(EROFS, f'{self.root.path} is open in mode "r"; open it in mode "r+" to write')
        failure = self._failure
        # A full disk does not stand in the way of reading.
        if (
            failure is not None
            and not self._worker.is_calling
            and (writing or not ballast.is_disk_full(failure))
        ):
            self._failure = None
            self._locks.alarm = False
            raise failure

    # Logs

    def log(self, name: str, task_id: int, writing: bool = False) -> TaskLog:
        """The task's current log."""
        self.check(writing)
        log = self._logs.get(task_id)
        if log is not None and _is_current(log):
            return log
        if self.root.writable:
            return self._locked(lambda: self.attached(name, task_id))
        return self.attached(name, task_id)

    def attached(self, name: str, task_id: int) -> TaskLog:
        """The task's current log. A writing handle calls it under the metadata lock."""
        previous = self._logs.get(task_id)
        if previous is not None and _is_current(previous):
            return previous
        try:
            log = (attach_writer if self.root.writable else attach_reader)(self.root, name, task_id, previous)
        except (UnknownTaskError, FormatError):  # A newer release may have given it a feature.
            if self._logs.pop(task_id, None) is not None and previous is not None:
                self._changes_of_logs += 1
                previous.retire()
                previous.cursor.detach()
            raise
        self._logs[task_id] = log
        self._changes_of_logs += previous is not log
        if previous is not None and previous is not log:
            previous.retire()
        return log

    def _unmap_all(self) -> None:
        for log in list(self._logs.values()):
            log.release()

    def _survey(self) -> CursorSurvey:
        """Of the attached logs. For the worker alone."""
        if self._surveyed[0] != (changes := self._changes_of_logs):
            self._surveyed = changes, CursorSurvey(self._logs.values())
        return self._surveyed[1]

    def _attached_logs(self) -> list[TaskLog]:
        logs = []
        for log in list(self._logs.values()):
            with suppress(UnknownTaskError, FormatError):
                logs.append(self.attached(log.name, log.id))
        return logs

    # Changes

    def change(self, function: Callable[[], _T], *, frees_space: bool = False) -> _T:
        """Run a change of metadata to its end, alone among all processes."""
        if frees_space and ballast.is_disk_full(self._failure):
            self._failure = None
            self._locks.alarm = False
        self.check(writing=True)
        return self._locked(function)

    def _locked(self, function: Callable[[], _T]) -> _T:
        def run() -> _T:
            with self.root.locks.metadata():
                _thread.changing = True
                try:
                    return function()
                finally:
                    _thread.changing = False

        if _in_a_change():
            raise Error("a finalizer called this in the middle of a commit; only close and flush may be")
        return self._worker.call(run)

    @property
    def _durable(self) -> bool:
        # A scratch commit deletes synced rows without syncing their successors.
        return self._sync_every_s is not None or self.root.locks.another_needs_durability()

    def post(self, function: Callable[[], object]) -> None:
        """Run it in the background, and ignore how it ends. Safe in a finalizer."""
        if not self.inherited:
            self._worker.post(function)

    def resize(self, name: str, task_id: int, capacity: int | None) -> None:
        self._move_bounds(name, task_id, lambda cursor: cursor.resize(capacity or UNBOUNDED, False))

    def clear(self, name: str, task_id: int) -> None:
        self._move_bounds(name, task_id, lambda cursor: cursor.resize(cursor.capacity, True))

    def _move_bounds(self, name: str, task_id: int, move: Callable[[core.Cursor], None]) -> None:
        def run() -> None:
            log = self.attached(name, task_id)
            move(log.cursor)
            commit(self.root, [log], durable=self._durable)
            schema.trim_unpublished(self.root, log)

        self.change(run, frees_space=True)

    def drop(self, name: str) -> None:
        def run() -> None:
            changes.drop_task(self.root, name)
            self._attached_logs()

        self.change(run, frees_space=True)

    def flush(self) -> None:
        self.check(writing=self.root.writable)
        if self.root.writable and _in_a_change():
            self.post(self.flush)
        elif self.root.writable:
            self._locked(self.commit_all)

    def catch_up(self, name: str, task_id: int) -> None:
        """Wait for the commit under way, and make another if the task still has much to delete."""

        def run() -> None:
            log = self.attached(name, task_id)
            if _is_heavy(log, durable=False):
                commit(self.root, [log], durable=self._durable)

        self.change(run)

    def _uncommitted_elsewhere(self) -> list[tuple[str, int]]:
        """The tasks with uncommitted steps that only other processes have used."""
        tasks = []
        task_ids, attached, survey = self.root.catalog().task_ids, self._survey(), self._elsewhere
        if survey is None or survey.task_ids is not task_ids or survey.attached is not attached:
            survey = self._elsewhere = CursorFileSurvey(task_ids, attached)
        for name, task_id in survey.unsettled(self.root.directory):
            # The damage of a task that this handle has never used is not its concern.
            with suppress(DamagedError):
                if has_uncommitted_steps(self.root, task_id):
                    tasks.append((name, task_id))
        return tasks

    def _attach_uncommitted(self) -> None:
        for task in self._uncommitted_elsewhere():
            # A handle that is closing cannot recover a task. That is then left to whoever opens it next.
            with suppress(DamagedError, FormatError, StaleRead):
                self.attached(*task)

    def commit_all(self) -> None:
        """Needs the metadata lock."""
        self._synced_at = time.monotonic()
        self._attach_uncommitted()
        self._commit([log for log in self._attached_logs() if not is_committed(log)], durable=True)

    def _commit(self, logs: list[TaskLog], durable: bool) -> None:
        try:
            commit(self.root, logs, durable=durable)
        except Error:
            # One damaged task must not keep the others from their commit. The failure is reported anyway.
            for log in logs if len(logs) > 1 else ():
                with suppress(Error):
                    commit(self.root, [log], durable=durable)
            raise

    # The background

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._released_at >= _RELEASE_EVERY_S:
            self._released_at = now
            self.root.attend()
            for log in self._survey().recently_evicting():
                # Whatever is wrong, the next call on the task will meet it too.
                with suppress(Exception):
                    log.release_evicted()
                    if not _is_current(log):
                        self.log(log.name, log.id) if self._failure is None else log.release()
        if self._prepared and now >= self._retry_at:
            try:
                self._commit_if_due(now)
            except Exception as error:
                error.add_note("It was raised by a commit in the background; this call did nothing.")
                self._failure = error
                self._locks.alarm = True
                self._retry_at = time.monotonic() + _RETRY_AFTER_S

    def _commit_if_due(self, now: float) -> None:
        durable = self._sync_every_s is not None
        if self._sync_every_s is not None and now - self._synced_at >= self._sync_every_s:
            self._synced_at = now
            survey = self._survey()
            is_settled = all(log.has_deleted_evicted for log in survey.logs) and all(
                map(is_committed, survey.unsettled())
            )
            if not is_settled or self._uncommitted_elsewhere():
                self._locked(self.commit_all)
        elif now >= self._look_at:
            if not (unsettled := self._survey().unsettled()):
                self._look_at = now + len(self._logs) * _IDLE_S_A_TASK
            elif any(_is_heavy(log, durable) for log in unsettled):
                self._locked(
                    lambda: self._commit(
                        [log for log in self._attached_logs() if _is_heavy(log, durable)], self._durable
                    )
                )

    # The end

    def close(self) -> None:
        """Commit and let go. Closing twice is harmless."""
        if self.inherited:
            self._locks.closing = True
            self.root.directory.close()
            return
        if _in_a_change():
            self.close_soon()
        elif self in _open_stores:
            with suppress(ClosedError):
                self._worker.call(self._close)

    def close_soon(self) -> None:
        self.post(self._close)

    def _close(self) -> None:
        # What a dead writer left must be recovered while reading still works. The commit reports any failure.
        with suppress(Error):
            if self._prepared and self._uncommitted_elsewhere():
                self._locked(self._attach_uncommitted)
        self._locks.closing = True
        try:
            self._rest()
        finally:
            for log in self._logs.values():
                log.cursor.detach()
                log.retire()
            self._logs.clear()
            self._surveyed, self._elsewhere = (self._changes_of_logs, CursorSurvey(())), None
            self.root.close()
            self._worker.stop()
            _open_stores.discard(self)
        if self._failure is not None:
            raise self._failure

    def rest(self) -> None:
        self._worker.call(self._rest)

    def _rest(self) -> None:
        """Commit, and leave word that a copy taken from now on is whole."""

        def run() -> None:
            self.commit_all()
            for log in self._logs.values():
                mark_at_rest(self.root, log)

        if self._prepared and (self._logs or self._uncommitted_elsewhere()):
            self._locked(run)


def _in_a_change() -> bool:
    return getattr(_thread, "changing", False)


def _is_current(log: TaskLog) -> bool:
    revision = log.cursor.revision
    is_unchanged = revision == log.cursor.known_revision and not revision & 1
    return is_unchanged and log.distrusted_cursor is None and not log.cursor.superseded


def _is_heavy(log: TaskLog, durable: bool) -> bool:
    """Whether so much is uncommitted that a commit should not wait for its time."""
    if log.layout is None:
        return False
    (start, stop), (committed_start, committed_stop) = log.bounds(), log.cursor.committed
    row_bytes = log.layout.row_bytes
    eviction_bytes = min(max((stop - start) * row_bytes // 8, _LEAST_COMMIT_BYTES), _MOST_UNCOMMITTED_BYTES)
    return (start - committed_start) * row_bytes >= eviction_bytes or (
        durable and (stop - committed_stop) * row_bytes >= _MOST_UNCOMMITTED_BYTES
    )


@cache
def _arrange_commit_at_exit(lineage: int) -> None:
    """Once in each process. The children that multiprocessing forks run its finalizers, and no others."""
    atexit.register(_commit_at_exit)
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _commit_at_exit, exitpriority=-100)


def _commit_at_exit() -> None:
    # The stores stay open, for exit handlers that run later.
    failures = []
    for store in list(_open_stores):
        try:
            if not store.inherited:
                store.rest()
        except ClosedError:
            continue
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]


# Most of the process's maps are left to its other users.
if most_maps := system.most_maps():
    core.set_map_budget(min(most_maps // 3, 1 << 18))
