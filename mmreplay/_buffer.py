"""A buffer: a directory of tasks."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from numpy.typing import ArrayLike

from mmreplay._base.arguments import (
    Batch,
    Path,
    Progress,
    checked_path,
    checked_progress,
    checked_seed,
    checked_sync_every,
    flatten,
    whole_number,
)
from mmreplay._base.closing import Closing
from mmreplay._base.fields import Field, checked_fields, differences
from mmreplay._base.public import Public
from mmreplay._base.retries import attempts
from mmreplay._base.urls import checked_url
from mmreplay._engine.copies.remote import Remote
from mmreplay._engine.copies.send import Backup, send
from mmreplay._engine.copies.snapshot import snapshot
from mmreplay._engine.durability import changes, schema
from mmreplay._engine.live import updates
from mmreplay._engine.live.log import Log
from mmreplay._engine.repair.verify import Damage, verify_task
from mmreplay._format.names import escape
from mmreplay._format.record import checked_attrs
from mmreplay._handles import Handle, TaskHandle, reading
from mmreplay._sampling import mixing
from mmreplay._sampling.batches import MAX_BATCH, Request
from mmreplay._sampling.columns import FieldNames
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.views import View
from mmreplay._task import Task
from mmreplay.errors import ArgumentError, DamagedError, StorageError, UnknownTaskError

_T = TypeVar("_T")
Mode = Literal["a", "r+", "x", "r"]


def open(
    path: str | os.PathLike[str], mode: Mode = "a", *, seed: int | None = None, sync_every: float | None = 5.0
) -> "Buffer":
    """Open the buffer in the directory `path`. No mode wipes data.

    Mode "a" creates or resumes it; with "r+" it must exist, with "x" it must not, and "r" writes nothing.
    `seed` fixes this handle's draws. Steps are committed to the disk every `sync_every` seconds; None is
    for scratch data, which outlasts a killed process but not a power cut.
    """
    if mode not in ("a", "r+", "x", "r"):
        raise ArgumentError(f'mode must be "a", "r+", "x" or "r", not {mode!r}; no mode wipes a buffer')
    seed, sync_every = checked_seed(seed), checked_sync_every(sync_every)
    return Buffer(Handle(checked_path("path", path), mode, seed, sync_every))


class Buffer(Closing, metaclass=Public):
    """Named tasks in one directory, shared by all processes that open it. Made by `mmreplay.open`.

    Safe between threads and across `fork`; it pickles as its path and mode.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._tasks: dict[str, Task] = {}
        self._all_handles: tuple[dict[str, int] | None, list[TaskHandle]] = (None, [])

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def mode(self) -> str:
        return self._handle.mode

    @property
    def closed(self) -> bool:
        return self._handle.closed

    @property
    def rng_state(self) -> dict[str, Any]:
        """The state behind this handle's draws, as plain data. Setting it repeats them."""
        return self._handle.random.state

    @rng_state.setter
    def rng_state(self, state: dict[str, Any]) -> None:
        try:
            self._handle.random.state = state
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise ArgumentError(
                f"rng_state must be a value read from rng_state, not {state!r:.60}"
            ) from error

    # Tasks

    def task(
        self,
        name: str,
        *,
        capacity: int | None = None,
        fields: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Task:
        """Create a task, or resume it. An argument that contradicts what is stored is refused.

        A new task without `capacity` is unbounded; one without `fields` infers them from its first write.
        `attrs` is JSON data to keep with it, such as the environment's parameters.
        """
        escape(name)
        capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        leaves = None if fields is None else checked_fields(fields)
        attrs = None if attrs is None else checked_attrs(attrs)
        store = self._handle.store
        if name not in self:
            store.change(lambda: changes.create_task(store.root, name, capacity, leaves, dict(attrs or {})))
        task = self[name]
        if leaves is not None and not task.fields:
            require_as_stored(name, (capacity, attrs, None), (task.capacity, task.attrs, {}))
            task._handle.change(schema.define_fields, leaves)
        require_as_stored(name, (capacity, attrs, fields), (task.capacity, task.attrs, flatten(task.fields)))
        return task

    def __getitem__(self, name: str) -> Task:
        """The task of that name, which must exist. It is the same object each time, with its open episode."""
        task = self._tasks.get(name) if isinstance(name, str) else None
        if task is not None and not task._handle.last_log.cursor.stale:
            return task
        escape(name)
        if task is not None and task.id == self._task_ids().get(name):
            return task
        if task is not None:
            self._tasks.pop(name, None)
        return self._tasks.setdefault(name, Task(TaskHandle(self._handle, name)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._task_ids()

    def __iter__(self) -> Iterator[str]:
        return iter(self.tasks)

    @property
    def tasks(self) -> list[str]:
        """The names of all tasks in order of creation, whichever process made them."""
        return list(self._task_ids())

    def _task_ids(self) -> dict[str, int]:
        store = self._handle.store
        store.check(writing=False)
        task_ids = (catalog := store.root.catalog()).task_ids
        if len(self._tasks) > len(task_ids):  # Other handles have dropped some.
            for name in self._tasks.copy().keys() - task_ids.keys():
                if (task := self._tasks.get(name)) and task.id < catalog.next_task_id:
                    self._tasks.pop(name, None)
        return task_ids

    def drop(self, name: str) -> None:
        """Delete a task and its files. Its handles, in any process, raise an error from then on."""
        escape(name)
        self._handle.store.drop(name)
        self._tasks.pop(name, None)

    # Across tasks

    def sample(
        self,
        n: int,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw a batch from several tasks, with the options of `Task.sample`. Adds "task_ids".

        Without `mix`, all tasks count as one. With `mix={"real": 1, "model": 3}`, the rows are grouped in
        that order and in exactly those shares, a fractional remainder being drawn at random.
        """
        shares = None if mix is None else mixing.checked_mix(mix)
        request = Request(self._handle.random, view, pick, fields, out)
        return self._sample(request, whole_number("n", n, 0, MAX_BATCH), shares)

    def _sample(self, request: Request, n: int, shares: dict[str, float] | None) -> Batch:
        if shares is None:
            return self._reading_all(lambda logs: mixing.sample_together(logs, request, n))
        return reading(
            self._handles(shares), lambda logs: mixing.sample_mix(logs, request, n, [*shares.values()])
        )

    def sample_tasks(
        self,
        tasks: int | Iterable[str],
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> Batch:
        """A batch with the leading shape (tasks, n), one task a row. Adds "task_ids".

        `tasks` is a list of names, or a count to draw with replacement from the tasks that have data.
        """
        n = whole_number("n", n, 0, MAX_BATCH)
        request = Request(self._handle.random, view, pick, fields, out)
        if isinstance(chosen := mixing.checked_tasks(tasks, n), int):
            return self._reading_all(lambda logs: mixing.sample_some(logs, request, chosen, n))
        return reading(self._handles(chosen), lambda logs: mixing.sample_each(logs, request, n))

    def batches(
        self,
        n: int,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        prefetch: int = 2,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> Batches:
        """`Task.batches` for `sample`. The replay ratio counts the steps of all tasks that are drawn from."""
        n = whole_number("n", n, 0, MAX_BATCH)
        shares = None if mix is None else mixing.checked_mix(mix)
        request = Request(self._handle.random, view, pick, fields)

        windows: dict[int, tuple[int, int]] = {}  # Of dropped tasks too: their credit has been spent.

        def totals(logs: list[Log]) -> tuple[int, int]:
            windows.update({log.id: log.cursor.bounds() for log in logs})
            return sum(start for start, _ in windows.values()), sum(stop for _, stop in windows.values())

        return Batches(
            lambda: self._sample(request, n, shares),
            n,
            lambda: self._reading_all(totals) if shares is None else reading(self._handles(shares), totals),
            prefetch,
            replay_ratio,
            tolerance,
            sampled,
        )

    def update_priorities(self, batch: Mapping[str, Any], priorities: ArrayLike) -> None:
        """`Task.update_priorities` for a batch from several tasks. The rows of dropped tasks are skipped."""
        self._handle.store.check(writing=True)
        names = {task_id: name for name, task_id in self._task_ids().items()}
        parts = [
            (self[names[task_id]]._handle, ids, values)
            for task_id, ids, values in mixing.split_priorities(batch, priorities)
            if task_id in names
        ]
        for write in (False, True):
            for task, ids, values in parts:
                task.writing(updates.update_priorities, ids, values, write)

    def _handles(self, names: Iterable[str]) -> list[TaskHandle]:
        return [self[name]._handle for name in names]

    def _reading_all(self, function: Callable[[list[Log]], _T]) -> _T:
        for _ in attempts():
            names = self._task_ids()
            try:
                known, handles = self._all_handles
                if known is not names:
                    self._all_handles = (names, handles := self._handles(names))
                return reading(handles, function)
            except UnknownTaskError:
                if names == self._task_ids():
                    raise
        raise StorageError(
            "the buffer's tasks are dropped faster than this call can read them; name some in mix="
        )

    # The files

    def disk_bytes(self) -> int:
        """The disk space that the buffer takes."""
        store = self._handle.store
        store.check(writing=False)
        return store.root.disk_bytes()

    def verify(self, *, progress: Progress | None = None) -> list[Damage]:
        """Check every file and every step's checksum, and list what is damaged. Writers may go on.

        `progress` is called with the steps checked so far and their total.
        """
        store, task_ids, show = self._handle.store, self._task_ids(), checked_progress(progress)
        done = total = 0
        for name in task_ids if progress else ():
            try:
                total += len(self[name])
            except (DamagedError, KeyError):
                continue

        def advance(steps: int) -> None:
            nonlocal done
            done += steps
            show(done, max(done, total))

        return [found for name, id in task_ids.items() for found in verify_task(store, name, id, advance)]

    def snapshot(self, dest: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Commit, and make the new local directory `dest` a buffer as this one is now, with its random state.

        Writers go on. It is complete or absent, and mostly hard links; neither side can change the other.
        """
        rng_state = json.dumps(self.rng_state)
        snapshot(self._handle.store, checked_path("dest", dest), rng_state, checked_progress(progress))

    def backup(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int = 2,
        storage_options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> Backup:
        """Send a snapshot to a directory or an fsspec URL: only the parts that are not there yet.

        Then all but the newest `keep` backups there are removed. An interrupted one harms no earlier one.
        """
        rng_state, keep = json.dumps(self.rng_state), whole_number("keep", keep, 1)
        with Remote(checked_url("url", url), storage_options) as remote:
            return send(self._handle.store, remote, rng_state, keep, checked_progress(progress))

    def flush(self) -> None:
        """Commit now: when it returns, every stored step is on the disk, whoever wrote it."""
        self._handle.store.flush()

    def close(self) -> None:
        """Commit, and let go of the files. Open episodes are left cut."""
        self._handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._handle,)

    def __repr__(self) -> str:
        return f"<mmreplay.Buffer {self.path}, {'closed' if self.closed else f'mode {self.mode!r}'}>"


def require_as_stored(
    name: str,
    given: tuple[int | None, Mapping[str, Any] | None, Mapping[str, Any] | None],
    stored: tuple[int | None, Mapping[str, Any], Mapping[Path, Field]],
) -> None:
    """Each is a task's (capacity, attrs, fields). What is given as None may be anything."""
    (capacity, attrs, fields), conflicts = given, []
    if capacity not in (None, stored[0]):
        conflicts.append(f"capacity is {capacity}, but stored as {stored[0]} (task.resize changes it)")
    for key in () if attrs is None else {**stored[1], **attrs}:
        if attrs is not None and (key in attrs, attrs.get(key)) != (key in stored[1], stored[1].get(key)):
            conflicts.append(
                f"attrs[{key!r}] is {_shown(attrs, key)}, but stored as {_shown(stored[1], key)}"
            )
    conflicts += [] if fields is None else differences(fields, stored[2])
    if conflicts:
        raise ArgumentError(
            f"task {name!r} exists and differs: {'; '.join(conflicts)}. "
            "Leave the argument out to resume it, or use another name"
        )


def _shown(attrs: Mapping[str, Any], key: str) -> str:
    return f"{attrs[key]!r:.60}" if key in attrs else "absent"
