"""`open`, and the `Buffer` that it returns: a directory of tasks on this machine."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from mmreplay._api.base.buffer import BaseBuffer, TaskSpec
from mmreplay._api.base.source import StepCounter
from mmreplay._api.checkpointing import Checkpointing
from mmreplay._api.copying import Copying
from mmreplay._api.handles import (
    BufferHandle,
    TaskGroupHandle,
    TaskHandle,
    read_tasks,
    update_task_priorities,
)
from mmreplay._api.selection import handle_of
from mmreplay._api.task import Task
from mmreplay._engine.copies.buffers.backup_reader import BackupAddress
from mmreplay._engine.durability import task_creation
from mmreplay._engine.durability.settled import run_settled
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.step_counts import LocalStepCounter
from mmreplay._engine.repair.verify import Damage, verify_checkpoints, verify_task
from mmreplay._format.names import escape
from mmreplay._format.retention import Retention
from mmreplay._sampling import mixing
from mmreplay._sampling.batches import Quota, sample_task_group
from mmreplay._sampling.random_state import restore_state, save_state
from mmreplay._sampling.request import SampleRequest
from mmreplay._util.arguments import (
    MAX_COUNT,
    Progress,
    checked_path,
    checked_progress,
    checked_seed,
    checked_sync_every,
    progress_counter,
    whole_number,
)
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.notebook import html_summary
from mmreplay._util.trees import Batch
from mmreplay._util.urls import checked_url, redact_url
from mmreplay.errors import ArgumentError, DamagedError, Error, FormatError, UnknownTaskError

_T = TypeVar("_T")
Mode = Literal["a", "r+", "x", "r"]


def open(
    path: str | os.PathLike[str],
    mode: Mode = "a",
    *,
    seed: int | None = None,
    sync_every: float | None = 5.0,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
) -> "Buffer":
    """Open the buffer in a directory, or create it. No mode wipes data.

    In mode "r", `path` may be the URL of a backup. Its files are then fetched into a cache as they are read:

    - You may delete the cache at any time. When it is full, the files that were opened longest ago go first.
      A call may exceed the limit by the chunks that it reads, until a second or two after it ends.
    - The buffer stays with the backup that it opened, in forks and pickles too. If newer backups remove a
      file that it needs, it raises `StorageError`.
    - A pickle of it holds the URL and `storage_options`, including any password.
    - It refuses `snapshot`, `backup`, and all that mode "r" refuses. The backup of a sharded buffer opens one
      shard at a time.

    Args:
        path: A directory on a local file system, or in mode "r" the URL of a backup.
        mode: "a" creates or resumes the buffer. With "r+" it must exist, with "x" it must not, and "r"
            writes nothing.
        seed: The seed of the random generator that all draws from this buffer object use.
        sync_every: The seconds between commits to the disk. Pass None for scratch data, which survives a
            killed process but not a power cut.
        storage_options: What fsspec needs to reach the URL, such as credentials.
        cache_dir: The directory for the files that are fetched from the URL. The default is
            $MMREPLAY_CACHE_DIR, or ~/.cache/mmreplay.
        cache_bytes: The most bytes that the fetched files may take. The default is $MMREPLAY_CACHE_BYTES,
            or 20 GiB.

    Returns:
        The buffer. Close it, or use it in a `with` statement; nothing is lost if the process dies first.

    Raises:
        NotFoundError: The mode is "r" or "r+", and there is no buffer.
        ExistsError: The mode is "x", and there is a buffer.
        FormatError: The path holds something else, or a buffer of a newer format.

    Examples:
        >>> with mr.open("replay.zarr", seed=0) as buffer:
        ...     buffer.task("walker", capacity=1_000_000).add(obs=np.zeros(17), rewards=1.0)
        0
    """
    if mode not in ("a", "r+", "x", "r"):
        raise ArgumentError(f'mode must be "a", "r+", "x" or "r", not {mode!r}; no mode wipes a buffer')
    seed = checked_seed(seed)
    sync_every = checked_sync_every(sync_every)
    if isinstance(path, str) and "://" in path:
        if mode != "r":
            raise ArgumentError(
                f'{redact_url(path)} is not a path; a backup at a URL opens in mode "r", and `restore` makes '
                "a copy to write to"
            )
        cache_dir = None if cache_dir is None else checked_path("cache_dir", cache_dir)
        cache_bytes = None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 1)
        address = BackupAddress(checked_url("path", path), storage_options, cache_dir, cache_bytes)
        return Buffer(BufferHandle(address, mode, seed, sync_every))
    if (storage_options, cache_dir, cache_bytes) != (None, None, None):
        raise ArgumentError("storage_options, cache_dir and cache_bytes are for a URL, and this is a path")
    return Buffer(BufferHandle(checked_path("path", path), mode, seed, sync_every))


class Buffer(BaseBuffer[Task], Checkpointing, Copying):
    """Named tasks in one directory, which all processes that open it share. `mmreplay.open` makes it.

    A buffer is safe between threads and across `fork`. It is pickled as its path and mode.

    A forked or unpickled copy starts new episodes and draws its own random numbers, so loader workers never
    repeat each other. A forked copy derives them from its parent's state. An unpickled copy takes them from
    the operating system, because many workers may load one pickle. To fix a worker's draws, open the path in
    the worker with a seed.

    A fork waits while another thread is in mmreplay's first import of a library, so that the child cannot
    hang on that import. Signal handlers may call `flush` and `close`. Each open buffer has one background
    thread and two file descriptors.
    """

    def __init__(self, handle: BufferHandle) -> None:
        self._handle = handle
        self._random = handle.random
        self._tasks: dict[str, Task] = {}  # One `Task` for each name, since it holds an open episode.
        # The handle for all tasks, with the dict of task ids that it was made for.
        self._cached_group: tuple[dict[str, int] | None, TaskGroupHandle] = (None, TaskGroupHandle([]))

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def mode(self) -> str:
        """The mode that the buffer was opened in."""
        return self._handle.mode

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._handle.closed

    @property
    def rng_state(self) -> dict[str, Any]:
        """The state of the random generator, as plain data. Set it to an earlier value to repeat the draws.

        It does not count the batches that `batches` has drawn ahead and not yet delivered.
        """
        return save_state(self._random)

    @rng_state.setter
    def rng_state(self, state: dict[str, Any]) -> None:
        try:
            restore_state(self._random, state)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            message = f"rng_state must be a value read from rng_state, not {state!r:.60}"
            raise ArgumentError(message) from error

    # Tasks

    def _create_or_resume(self, spec: TaskSpec) -> tuple[Task, int | None]:
        store = self._handle.store
        name, capacity, fields, attrs, semantics, keep = spec
        if name not in self:
            retention = None
            if keep is not None:
                if capacity is None:
                    raise ArgumentError(f"{keep} needs a capacity, which is the most steps to keep")
                retention = Retention(keep, capacity, salt=int(self._random.integers(0, MAX_COUNT, 1)[0]))
            store.change(
                lambda: task_creation.create_task(
                    store.root, name, capacity, fields, attrs or {}, semantics, retention
                )
            )
        task = self[name]
        if fields is not None and not task.fields:
            # A call that is refused for its capacity or attrs must not declare the fields.
            spec.require(task.capacity, task._first_and_current_attrs())  # noqa: SLF001 (its own task)
            task._declare(fields)  # noqa: SLF001
        return task, task.capacity

    def __getitem__(self, name: str) -> Task:
        task = self._tasks.get(name) if isinstance(name, str) else None
        if task is not None and not handle_of(task).last_log.cursor.stale:
            return task
        escape(name)  # This refuses a name that no task can have.
        if task is not None:
            task_id = self._task_ids().get(name)
            if task_id not in (None, task.id):
                with suppress(UnknownTaskError):
                    handle_of(task).refresh()  # A rewind may have given the task another id.
            if task.id == task_id:
                return task
            self._tasks.pop(name, None)  # It was dropped, and another task may have its name now.
        return self._tasks.setdefault(name, Task(TaskHandle(self._handle, name)))

    def _task_ids(self) -> dict[str, int]:
        store = self._handle.store
        store.check(writing=False)
        catalog = store.root.catalog()
        if len(self._tasks) > len(catalog.task_ids):  # Others have dropped tasks, so forget their objects.
            for name in self._tasks.copy().keys() - catalog.task_ids.keys():
                task = self._tasks.get(name)
                # A task with a higher id was created by another thread after the catalog was read.
                if task is not None and task.id < catalog.next_task_id:
                    self._tasks.pop(name, None)
        return catalog.task_ids

    def drop(self, name: str) -> None:
        """Delete a task and its files. From then on its `Task` objects raise an error, in every process.

        Args:
            name: The task's name.

        Raises:
            UnknownTaskError: There is no such task.
        """
        escape(name)  # This refuses a name that no task can have.
        self._handle.store.drop(name)
        self._tasks.pop(name, None)

    # Across tasks

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        shares = request.shares
        if shares is None:
            return self._with_all_tasks(
                lambda task_ids: self._group_handle(task_ids).run_read(sample_task_group, request, n)
            )

        def draw_shares(logs: list[TaskLog]) -> Batch:
            return mixing.sample_shares([Quota([log]) for log in logs], [*shares.values()], request, n)

        return self._read_tasks(shares, draw_shares)

    def _draw_each(self, request: SampleRequest, names: Sequence[str], n: int) -> Batch:
        return self._read_tasks(names, lambda logs: mixing.sample_each(logs, request, n))

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        return LocalStepCounter(lambda: self._read_tasks(request.shares, list))

    def _timeline(self) -> Hashable:
        # A rewind makes every log stale. So any that is current gives the answer, and no file need be read.
        for task in self._cached_group[1].tasks[:1]:
            log = task.last_log
            if not log.cursor.stale:
                return log.timeline
        self._handle.store.check(writing=False)
        return self._handle.store.root.timeline()

    def _follow_rewind(self) -> None:
        for task in list(self._tasks.values()):
            with suppress(UnknownTaskError):
                handle_of(task).refresh()

    def _update_priorities(self, parts: list[tuple[int, Ids, Array]]) -> None:
        self._handle.store.check(writing=True)
        known = self._tasks.copy()
        names = {task_id: name for name, task_id in self._task_ids().items()}
        by_task = []
        for task_id, ids, values in parts:
            if task_id not in names:
                continue
            task = known.get(names[task_id])  # It is not refreshed here, so that the update notices a rewind.
            if task is None or task.id != task_id:
                was_anothers = any(each.id == task_id for each in known.values())  # As before a rewind.
                try:
                    task = self[names[task_id]]  # From now on, the id is known as this task's.
                except UnknownTaskError:
                    continue
                if was_anothers:
                    continue
            by_task.append((handle_of(task), ids, values))
        update_task_priorities(by_task, skips_dropped=True)

    def _read_tasks(self, names: Iterable[str] | None, function: Callable[[list[TaskLog]], _T]) -> _T:
        """Return `function(logs)` for the named tasks, or for all if `names` is None."""
        if names is None:
            return self._with_all_tasks(
                lambda task_ids: read_tasks(self._group_handle(task_ids).tasks, function)
            )
        return read_tasks([handle_of(self[name]) for name in names], function)

    def _group_handle(self, task_ids: dict[str, int]) -> TaskGroupHandle:
        """Return the handle for all tasks. The catalog gives the same dict until its tasks change."""
        cached_ids, group = self._cached_group
        if cached_ids is not task_ids:
            group = TaskGroupHandle([handle_of(self[name]) for name in task_ids])
            self._cached_group = task_ids, group
        return group

    # The files

    def disk_bytes(self) -> int:
        """Return the number of bytes that the buffer takes on the disk."""
        store = self._handle.store
        store.check(writing=False)
        return store.root.disk_bytes()

    def verify(self, *, progress: Progress | None = None) -> list[Damage]:
        """Check every file and every step's checksum, in the checkpoints too. Writers can go on meanwhile.

        Args:
            progress: A function that is called with the steps checked so far and their total.

        Returns:
            A list of what is damaged. It is empty if all is well.

        Examples:
            >>> buffer.verify()
            []
        """
        store = self._handle.store
        task_ids = self._task_ids()
        show = checked_progress(progress)
        total = 0
        if progress:
            for name in task_ids:
                with suppress(DamagedError, FormatError, KeyError):  # Such a task adds nothing to the total.
                    total += len(self[name])
        advance = progress_counter(show, total)

        def verify_tasks(settled: BufferStore) -> list[Damage]:
            tasks = settled.root.catalog().task_ids.items()
            return [damage for name, id in tasks for damage in verify_task(settled, name, id, advance)]

        findings = run_settled(store, verify_tasks)
        return findings + verify_checkpoints(store.root, is_buffer_intact=not findings)

    def flush(self) -> None:
        """Commit now. When it returns, every stored step is on the disk, whichever process wrote it."""
        self._handle.store.flush()

    def close(self) -> None:
        """Commit, and release the files. Open episodes are left cut."""
        self._handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._handle,)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"mode {self.mode!r}"
        return f"<mmreplay.Buffer {self.path}, {state}>"

    def _repr_html_(self) -> str:
        def row(name: str) -> tuple[object, ...]:
            try:
                task = self[name]
                capacity = f"{task.capacity:,}" if task.capacity else ""
                return name, f"{len(task):,}", capacity, ", ".join(task.fields)
            except Error as error:
                return name, "", "", error

        names = [] if self.closed else self.tasks
        facts = [("mode", "closed")] if self.closed else [("mode", self.mode), ("tasks", f"{len(names):,}")]
        headings = ("task", "steps", "capacity", "fields")
        return html_summary(f"Buffer {self.path}", facts, headings, map(row, names))


def store_of(buffer: Buffer) -> BufferStore:
    """Return a buffer's store. The rest of the package reaches it only through this function."""
    return buffer._handle.store  # noqa: SLF001
