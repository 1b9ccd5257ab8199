"""One process's attachment to a buffer: the logs of its tasks, and the decision when to commit them.

Every commit, and every change of a document, runs on the store's worker thread under the metadata lock.
Between such jobs the worker commits what is due, and unmaps what is evicted.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from errno import EROFS
from functools import cache
from typing import TypeVar

from mmreplay._engine.durability import rewinding, task_changes, task_creation
from mmreplay._engine.durability.attaching import attach_reader, attach_writer
from mmreplay._engine.durability.commit import commit, has_uncommitted_steps, is_committed, mark_at_rest
from mmreplay._engine.durability.worker import BackgroundWorker
from mmreplay._engine.live.buffer_directory import BufferDirectory, is_disk_full
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.survey import CursorFileSurvey, CursorSurvey
from mmreplay._format.record import UNBOUNDED
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.retries import StaleRead
from mmreplay.errors import (
    ClosedError,
    DamagedError,
    Error,
    FormatError,
    ReadOnlyError,
    UnknownTaskError,
)

_T = TypeVar("_T")

_TICK_S = 0.05  # How often a writer's worker looks whether a commit is due.
_RELEASE_EVERY_S = 1.0  # How often evicted chunks are unmapped.
# While nothing is written, the next look for tasks that need an early commit is put off by this much for each
# attached task. That keeps an idle buffer with many tasks cheap, and does not delay `sync_every`.
_IDLE_S_PER_TASK = 50e-6
_RETRY_AFTER_S = 1.0  # The pause after a background commit has failed.
# The uncommitted rows determine how long a recovery takes, and how much disk the evicted chunks hold.
_MOST_UNCOMMITTED_BYTES = 256 << 20
_LEAST_COMMIT_BYTES = 1 << 20  # Evicted rows that take less than this never cause an early commit.

_open_stores: set["BufferStore"] = set()
# `_thread.changing` says whether this thread holds a metadata lock. Only a finalizer, which the garbage
# collector runs in the middle of a change, can call a store then. That finalizer must neither wait for a
# worker, nor start a change inside the one under way.
_thread = threading.local()


class BufferStore:
    """An open buffer below the public interface. It is safe between threads; a forked child opens its own.

    Attributes:
        root: The buffer's directory.
        uid: The uid that the buffer had when it was opened. A rewind may give an empty buffer another.
        home: What `Locks.home` gave then, which no rewind changes.
    """

    def __init__(self, path: str | BufferDirectory, mode: str, sync_every_s: float | None) -> None:
        self.root = root = path if isinstance(path, BufferDirectory) else BufferDirectory(path, mode)
        self._lock_file = root.locks.file
        self._logs: dict[int, TaskLog] = {}  # By task id.
        root.unmap_chunks = self._unmap_all
        self._logs_version = 0  # It rises whenever `_logs` changes.
        self._last_survey = (0, CursorSurvey(()))  # A version of `_logs`, and its survey.
        self._unattached_survey: CursorFileSurvey | None = None
        self._failure: Exception | None = None  # What a background commit raised, until a call reports it.
        self._failed_timeline: int | None = None  # The timeline that it was raised in, if that is known.
        self._sync_every_s = sync_every_s
        self._synced_at = self._released_at = time.monotonic()
        # The earliest times for a commit after a failed one, and for the next look for early commits.
        self._retry_at = self._look_at = 0.0
        self._can_commit = False
        tick_s = min(_TICK_S, (sync_every_s or _TICK_S) / 2) if root.writable else _RELEASE_EVERY_S
        self._worker = BackgroundWorker(self._tick, tick_s)
        _open_stores.add(self)
        _arrange_commit_at_exit(system.lineage())
        try:
            if root.writable:
                self.change(lambda: self._prepare_for_writing(mode))
            self.uid, self.home = root.catalog().uid, root.locks.home()
        except BaseException:
            self.close_soon()
            raise

    def _prepare_for_writing(self, mode: str) -> None:
        if self._sync_every_s is not None:
            self.root.locks.ask_for_durability()
        self.root.prepare(mode)
        task_creation.remove_leftovers(self.root)
        rewinding.remove_staged(self.root)
        self._can_commit = True

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that opened the store."""
        return self._lock_file.inherited

    @property
    def closed(self) -> bool:
        return self._lock_file.closing

    def check(self, writing: bool) -> None:
        """Raise an error if the store is closed or read-only, or if a background commit has failed.

        A background failure is raised once. A full disk is raised only for a call that is `writing`.
        """
        if self.closed:
            raise ClosedError(f"the buffer at {self.root.path} is closed; open it again")
        if writing and not self.root.writable:
            raise ReadOnlyError(EROFS, f'{self.root.path} is open in mode "r"; open it in mode "r+" to write')
        if self._failure is None or self._worker.is_current_thread:
            return
        self._forget_abandoned_failure()
        failure = self._failure
        if failure is not None and (writing or not is_disk_full(failure)):
            self._set_failure(None)
            raise failure

    def raise_later(self, error: Exception, origin: str) -> None:
        """Have the next call raise an error that no running call can raise."""
        error.add_note(f"It was raised by {origin}; this call did nothing.")
        self._failed_timeline = None
        with suppress(Error):
            self._failed_timeline = self.root.timeline()
        self._set_failure(error)

    def _forget_abandoned_failure(self) -> None:
        """Forget a failure from before a rewind, since it concerns steps that the buffer no longer has."""
        with suppress(Error):
            if self._failure is not None and self._failed_timeline not in (None, self.root.timeline()):
                self._set_failure(None)

    def _set_failure(self, failure: Exception | None) -> None:
        self._failure = failure
        # The alarm makes every cursor stale, so that the kernel's fast paths come back to `check`.
        self._lock_file.alarm = failure is not None

    # Logs

    def log(self, name: str, task_id: int, writing: bool = False) -> TaskLog:
        """Return the task's current log, and attach to the task if need be."""
        self.check(writing)
        log = self._logs.get(task_id)
        if log is not None and _is_current(log) and log.name == name:
            return log
        if self.root.writable:
            return self._run_locked(lambda: self.attach(name, task_id))
        return self.attach(name, task_id)

    def attach(self, name: str, task_id: int) -> TaskLog:
        """Do what `log` does, for a caller that holds the metadata lock or whose store only reads."""
        previous = self._logs.get(task_id)
        if previous is not None and previous.name != name:  # A rewind has given the id to another task.
            self.root.task_id(name, task_id)
            self._forget(previous)
            previous = None
        if previous is not None and _is_current(previous):
            return previous
        attach_task = attach_writer if self.root.writable else attach_reader
        try:
            log = attach_task(self.root, name, task_id, previous)
        except (UnknownTaskError, FormatError):  # It was dropped, or a newer release has given it a feature.
            if previous is not None:
                self._forget(previous)
            raise
        self._logs[task_id] = log
        if log is not previous:
            self._logs_version += 1
            if previous is not None:
                previous.retire()
        return log

    def _forget(self, log: TaskLog) -> None:
        """Let go of the log of a task that is gone."""
        if self._logs.pop(log.id, None) is not None:
            self._logs_version += 1
            log.retire()
            log.cursor.detach()

    def finish_rewind(self) -> None:
        """If this store writes, wait for a rewind that is under way, or finish that of a dead process."""
        if self.root.writable and self.root.catalog().rewinding:
            self._run_locked(lambda: None)

    def _refresh_logs(self) -> list[TaskLog]:
        """Return the current logs of all attached tasks, and forget the tasks that are gone."""
        logs = []
        for log in list(self._logs.values()):
            with suppress(UnknownTaskError, FormatError):
                logs.append(self.attach(log.name, log.id))
        return logs

    def _unmap_all(self) -> None:
        for log in list(self._logs.values()):
            log.release()

    def _survey(self) -> CursorSurvey:
        """Return the survey of the attached logs. Only the worker may call this."""
        version = self._logs_version
        if self._last_survey[0] != version:
            self._last_survey = version, CursorSurvey(self._logs.values())
        return self._last_survey[1]

    # Changes

    def change(self, function: Callable[[], _T], *, frees_space: bool = False) -> _T:
        """Run a function under the metadata lock, and return its result. Ctrl-C does not stop it half way.

        A change that `frees_space` runs even if a background commit has just found the disk full.
        """
        if frees_space and is_disk_full(self._failure):
            self._set_failure(None)
        self.check(writing=True)
        added = 0

        def run() -> _T:
            nonlocal added
            _, before = core.own_writes()
            try:
                return function()
            finally:
                added = core.own_writes()[1] - before

        try:
            return self._run_locked(run)
        finally:
            core.count_write(added)  # What the worker has written for this thread counts as its own.

    def _run_locked(self, function: Callable[[], _T]) -> _T:
        """Have the worker run a function under the metadata lock, and return its result."""

        def run() -> _T:
            with self.root.locks.metadata():
                _thread.changing = True
                try:
                    rewinding.finish(self.root)
                    return function()
                finally:
                    _thread.changing = False

        if _is_in_a_change():
            raise Error("a finalizer called this in the middle of a commit; only close and flush may be")
        return self._worker.call(run)

    def post(self, function: Callable[[], object]) -> None:
        """Run a function in the background, and ignore how it ends. This is safe in a finalizer."""
        if not self.inherited:
            self._worker.post(function)

    def resize(self, name: str, task_id: int, capacity: int | None) -> None:
        self._move_start(name, task_id, lambda cursor: cursor.resize(capacity or UNBOUNDED, clear=False))

    def clear(self, name: str, task_id: int) -> None:
        self._move_start(name, task_id, lambda cursor: cursor.resize(cursor.capacity, clear=True))

    def _move_start(self, name: str, task_id: int, move: Callable[[core.Cursor], None]) -> None:
        """Apply `move` to the task's live cursor, commit that, and free the space that it leaves unused."""

        def run() -> None:
            log = self.attach(name, task_id)
            move(log.cursor)
            commit(self.root, [log], durable=self._must_sync)
            task_changes.trim_unpublished(self.root, log)

        self.change(run, frees_space=True)

    def drop(self, name: str) -> None:
        def run() -> None:
            task_creation.drop_task(self.root, name)
            self._refresh_logs()  # This unmaps the task's files, which frees their space.

        self.change(run, frees_space=True)

    # Commits

    @property
    def _must_sync(self) -> bool:
        """Whether this handle, or any other, has been promised safety from power cuts.

        Another handle's promise counts too. A commit that does not sync would delete evicted rows that were
        durable, before the rows that displace them are.
        """
        return self._sync_every_s is not None or self.root.locks.another_needs_durability()

    def flush(self) -> None:
        """Commit all tasks durably. A finalizer that has interrupted a change only schedules that."""
        self.check(writing=self.root.writable)
        if self.root.writable and _is_in_a_change():
            self.post(self.flush)
        elif self.root.writable:
            self._run_locked(self.commit_all)

    def catch_up(self, name: str, task_id: int) -> None:
        """Wait for the commit under way, and make another if the task still has much to delete.

        An append calls this when the kernel refuses it because too many evicted rows are still on the disk.
        """

        def run() -> None:
            log = self.attach(name, task_id)
            if _needs_early_commit(log, counts_new_rows=False):
                commit(self.root, [log], durable=self._must_sync)

        self.change(run)

    def commit_all(self) -> None:
        """Commit all tasks durably, also those that only other processes use. Needs the metadata lock."""
        self._synced_at = time.monotonic()
        self._attach_uncommitted()
        self._commit([log for log in self._refresh_logs() if not is_committed(log)], durable=True)

    def _commit(self, logs: list[TaskLog], durable: bool) -> None:
        """Commit the tasks together. If that fails, commit each by itself, and raise the first error."""
        try:
            commit(self.root, logs, durable=durable)
        except Error:
            # One damaged task must not keep the others from their commit.
            if len(logs) > 1:
                for log in logs:
                    with suppress(Error):
                        commit(self.root, [log], durable=durable)
            raise

    def _uncommitted_elsewhere(self) -> list[tuple[str, int]]:
        """Return the name and id of each task that has uncommitted steps and is not attached here."""
        task_ids = self.root.catalog().task_ids
        attached = self._survey()
        survey = self._unattached_survey
        if survey is None or survey.task_ids is not task_ids or survey.attached is not attached:
            survey = self._unattached_survey = CursorFileSurvey(task_ids, attached)
        tasks = []
        for name, task_id in survey.unsettled(self.root.directory):
            # The damage of a task that this handle has never used is not its concern.
            with suppress(DamagedError):
                if has_uncommitted_steps(self.root, task_id):
                    tasks.append((name, task_id))
        return tasks

    def _attach_uncommitted(self) -> None:
        """Attach to the tasks that only other processes have written to, so that a commit includes them."""
        for name, task_id in self._uncommitted_elsewhere():
            # A handle that is closing cannot recover a task. That is then left to whoever opens it next.
            with suppress(DamagedError, FormatError, StaleRead):
                self.attach(name, task_id)

    # What the worker does between jobs

    def _tick(self) -> None:
        """Do the upkeep and the commits that are due. The next call on the store reports a failed commit."""
        now = time.monotonic()
        if now - self._released_at >= _RELEASE_EVERY_S:
            self._released_at = now
            self.root.run_upkeep()
            self._release_evicted()
        if self._can_commit and now >= self._retry_at:
            try:
                self._commit_if_due(now)
            except Exception as error:
                self.raise_later(error, "a commit in the background")
                self._retry_at = time.monotonic() + _RETRY_AFTER_S

    def _release_evicted(self) -> None:
        """Unmap the chunks that were evicted, replaced or dropped. A file takes space while it is mapped."""
        for log in self._survey().replacing:
            replaced = log.cursor.chunks_replaced
            if replaced != log.chunks_replaced:
                log.chunks_replaced = replaced
                log.release()
        for log in self._survey().recently_evicting():
            # Whatever is wrong, the next call on the task will meet it too.
            with suppress(Exception):
                log.release_evicted()
                if _is_current(log):
                    continue
                if self._failure is None:
                    self.log(log.name, log.id)
                else:
                    log.release()

    def _commit_if_due(self, now: float) -> None:
        """Commit everything if `sync_every` has passed, and otherwise the tasks that cannot wait for that."""
        syncs = self._sync_every_s is not None

        def commit_early() -> None:
            logs = [log for log in self._refresh_logs() if _needs_early_commit(log, syncs)]
            self._commit(logs, self._must_sync)

        if self._sync_every_s is not None and now - self._synced_at >= self._sync_every_s:
            self._synced_at = now
            survey = self._survey()
            is_settled = all(log.has_deleted_evicted for log in survey.logs)
            is_settled = is_settled and all(map(is_committed, survey.unsettled()))
            if not is_settled or self._uncommitted_elsewhere():
                self._run_locked(self.commit_all)
        elif now >= self._look_at:
            unsettled = self._survey().unsettled()
            if not unsettled:
                self._look_at = now + len(self._logs) * _IDLE_S_PER_TASK
            elif any(_needs_early_commit(log, syncs) for log in unsettled):
                self._run_locked(commit_early)

    # Closing

    def close(self) -> None:
        """Commit, and let go of all files. Closing twice is harmless."""
        if self.inherited:
            self._lock_file.closing = True
            self.root.directory.close()
        elif _is_in_a_change():
            self.close_soon()
        elif self in _open_stores:
            with suppress(ClosedError):
                self._worker.call(self._close)

    def close_soon(self) -> None:
        """Close in the background. This is safe in a finalizer."""
        self.post(self._close)

    def _close(self) -> None:
        """Commit, close all files and stop the worker. Raise a background failure that is unreported."""
        # What a dead writer left must be recovered while reading still works. The commit reports any failure.
        with suppress(Error):
            if self._can_commit and self._uncommitted_elsewhere():
                self._run_locked(self._attach_uncommitted)
        self._forget_abandoned_failure()
        self._lock_file.closing = True
        try:
            self._come_to_rest()
        finally:
            for log in self._logs.values():
                log.cursor.detach()
                log.retire()
            self._logs.clear()
            self._last_survey = (self._logs_version, CursorSurvey(()))
            self._unattached_survey = None
            self.root.close()
            self._worker.stop()
            _open_stores.discard(self)
        if self._failure is not None:
            raise self._failure

    def commit_for_exit(self) -> None:
        """Commit as `close` would, but stay open."""
        self._worker.call(self._come_to_rest)

    def _come_to_rest(self) -> None:
        """Commit, and note in the live cursors that a copy which is taken from now on is whole."""

        def run() -> None:
            self.commit_all()
            for log in self._logs.values():
                mark_at_rest(self.root, log)

        if self._can_commit and (self._logs or self._uncommitted_elsewhere()):
            self._run_locked(run)


def _is_in_a_change() -> bool:
    return getattr(_thread, "changing", False)


def _is_current(log: TaskLog) -> bool:
    """Return whether the log still shows its task. If not, the store must attach to the task again."""
    revision = log.cursor.revision
    is_unchanged = revision == log.cursor.known_revision and not revision & 1
    return is_unchanged and log.distrusted_cursor is None and not log.cursor.superseded


def _needs_early_commit(log: TaskLog, counts_new_rows: bool) -> bool:
    """Return whether so many rows are evicted, or new, that a commit should not wait for `sync_every`.

    New rows count only with `counts_new_rows`.
    """
    if log.layout is None:
        return False
    start, stop = log.bounds()
    committed_start, committed_stop = log.cursor.committed
    row_bytes = log.layout.row_bytes
    # Evicted rows may take an eighth of what the stored ones do, within limits.
    evicted_limit = min(max((stop - start) * row_bytes // 8, _LEAST_COMMIT_BYTES), _MOST_UNCOMMITTED_BYTES)
    if (start - committed_start) * row_bytes >= evicted_limit:
        return True
    return counts_new_rows and (stop - committed_stop) * row_bytes >= _MOST_UNCOMMITTED_BYTES


@cache
def _arrange_commit_at_exit(lineage: int) -> None:
    """Register the exit handler. The cache on `lineage` makes that happen once in each process."""
    atexit.register(_commit_at_exit)
    # The children that multiprocessing forks run its finalizers, and not those of `atexit`.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _commit_at_exit, exitpriority=-100)


def _commit_at_exit() -> None:
    """Commit all of this process's stores. They stay open, for exit handlers that run later."""
    failures = []
    for store in list(_open_stores):
        try:
            if not store.inherited:
                store.commit_for_exit()
        except ClosedError:
            continue
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]


# The system limits a process's memory maps. The kernel may use a third, and leaves the rest to other code.
if most_maps := system.most_maps():
    core.set_map_budget(min(most_maps // 3, 1 << 18))
