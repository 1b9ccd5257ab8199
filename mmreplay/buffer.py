"""A buffer: a directory of tasks."""

import os
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, Self

from mmreplay.arguments import real_number, whole_number
from mmreplay.errors import ArgumentError, ArgumentTypeError, DamagedError
from mmreplay.fields import checked_fields, differences
from mmreplay.handles import Handle, TaskHandle
from mmreplay.storage import changes
from mmreplay.storage.names import escape
from mmreplay.storage.record import checked_attrs
from mmreplay.storage.verify import Damage, verify_task
from mmreplay.task import Task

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
    seed = None if seed is None else whole_number("seed", seed, 0, 2**128 - 1)
    sync_every = None if sync_every is None else real_number("sync_every", sync_every, 0.001)
    return Buffer(Handle(_checked_path(path), mode, seed, sync_every))


def _checked_path(path: Any) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(f"path must be the path of a directory, not {path!r:.60}")
    text = os.fsdecode(path)
    if not text or "\0" in text or "://" in text:
        raise ArgumentError(f"{text!r} is not a path; a buffer is a directory on a local file system")
    return os.path.realpath(os.path.expanduser(text))


class Buffer:
    """Named tasks in one directory, shared by all processes that open it. Made by `mmreplay.open`.

    Safe between threads and across `fork`; it pickles as its path and mode.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._tasks: dict[str, Task] = {}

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

        conflicts = []
        if capacity is not None and capacity != task.capacity:
            conflicts.append(
                f"capacity is {capacity}, but stored as {task.capacity} (task.resize changes it)"
            )
        if attrs is not None and attrs != (stored := task.attrs):
            conflicts += [
                f"attrs[{key!r}] is {_shown(attrs, key)}, but stored as {_shown(stored, key)}"
                for key in {**stored, **attrs}
                if (key in attrs, attrs.get(key)) != (key in stored, stored.get(key))
            ]
        if leaves is not None:
            if not task.fields and not conflicts:
                store.change(lambda: changes.define_fields(store.root, store.attached(name, task.id), leaves))
            conflicts += differences(leaves, task._handle.log().fields or leaves)
        if conflicts:
            raise ArgumentError(
                f"task {name!r} exists and differs: {'; '.join(conflicts)}. "
                "Leave the argument out to resume it, or use another name"
            )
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
        return store.root.catalog().task_ids

    def drop(self, name: str) -> None:
        """Delete a task and its files. Its handles, in any process, raise an error from then on."""
        escape(name)
        self._handle.store.drop(name)

    # The files

    def disk_bytes(self) -> int:
        """The disk space that the buffer takes."""
        store = self._handle.store
        store.check(writing=False)
        return store.root.disk_bytes()

    def verify(self, progress: Callable[[int, int], None] | None = None) -> list[Damage]:
        """Check every file and every step's checksum, and list what is damaged. Writers may go on.

        `progress` is called with the steps checked so far and their total.
        """
        store = self._handle.store
        task_ids = self._task_ids()
        done = total = 0
        for name in task_ids if progress else ():
            try:
                total += len(self[name])
            except (DamagedError, KeyError):
                continue

        def advance(steps: int) -> None:
            nonlocal done
            done += steps
            if progress:
                progress(done, max(done, total))

        return [found for name, id in task_ids.items() for found in verify_task(store, name, id, advance)]

    def flush(self) -> None:
        """Commit now: when it returns, every stored step is on the disk, whoever wrote it."""
        self._handle.store.flush()

    def close(self) -> None:
        """Commit, and let go of the files. Open episodes are left cut."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._handle,)

    def __repr__(self) -> str:
        return f"<mmreplay.Buffer {self.path}, {'closed' if self.closed else f'mode {self.mode!r}'}>"


def _shown(attrs: Mapping[str, Any], key: str) -> str:
    return f"{attrs[key]!r:.60}" if key in attrs else "absent"
