"""A buffer: a directory of tasks."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from mmreplay._api.base.buffer import BaseBuffer, TaskSpec
from mmreplay._api.base.private_access import declare_fields
from mmreplay._api.base.source import StepCounter
from mmreplay._api.selection import handle_of
from mmreplay._api.task import Task
from mmreplay._api.task_handle import BufferHandle, TaskGroupHandle, TaskHandle, read_tasks
from mmreplay._engine.copies.buffers.backup import Backup, send
from mmreplay._engine.copies.buffers.backup_reader import BackupAddress
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.snapshot import snapshot
from mmreplay._engine.durability import task_lifecycle
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import updates
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.repair.verify import Damage, verify_task
from mmreplay._format.names import escape
from mmreplay._sampling import mixing
from mmreplay._sampling.batches import Quota
from mmreplay._sampling.random_state import restore_state, save_state
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random
from mmreplay._util.arguments import (
    Progress,
    checked_path,
    checked_progress,
    checked_seed,
    checked_sync_every,
    whole_number,
)
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.notebook import html_summary
from mmreplay._util.trees import Batch
from mmreplay._util.urls import checked_url, redact_url
from mmreplay.errors import ArgumentError, DamagedError, Error, FormatError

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
    """Open the buffer in a directory. No mode wipes data.

    With a URL:

    - The cache may be deleted at any time. What was opened longest ago goes first, and a call may exceed the
      limit by the chunks that it reads, until a second or two after its end.
    - The handle stays with its backup, in forks and pickles too. A pickle holds the URL and
      `storage_options`, with any password. If newer backups remove what it needs, it raises `StorageError`.
    - It refuses `snapshot` and `backup`, and all that mode `"r"` refuses. A sharded buffer's backup opens one
      shard at a time.

    Args:
        path: A directory on a local file system. In mode "r" also the URL of a backup.
        mode: "a" creates or resumes the buffer. With "r+" it must exist, with "x" it must not, and "r"
            writes nothing.
        seed: Fixes this handle's draws.
        sync_every: The seconds between commits to the disk. None is for scratch data, which outlasts a
            killed process but not a power cut.
        storage_options: For a URL: what fsspec needs, such as credentials.
        cache_dir: For a URL: where fetched files lie. By default $MMREPLAY_CACHE_DIR or ~/.cache/mmreplay.
        cache_bytes: For a URL: the most that they take. By default $MMREPLAY_CACHE_BYTES, or 20 GiB.

    Returns:
        The buffer. Close it, or use it in a `with` statement; nothing is lost if the process dies first.

    Raises:
        NotFoundError: There is no buffer, in mode "r" or "r+".
        ExistsError: There is one, in mode "x".
        FormatError: The path holds something else, or a buffer of a newer format.

    Examples:
        >>> with mr.open("replay.zarr", seed=0) as buffer:
        ...     buffer.task("walker", capacity=1_000_000).add(obs=np.zeros(17), rewards=1.0)
        0
    """
    if mode not in ("a", "r+", "x", "r"):
        raise ArgumentError(f'mode must be "a", "r+", "x" or "r", not {mode!r}; no mode wipes a buffer')
    seed, sync_every = checked_seed(seed), checked_sync_every(sync_every)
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


class Buffer(BaseBuffer[Task]):
    """Named tasks in one directory, shared by all processes that open it. Made by `mmreplay.open`.

    Safe between threads and across `fork`; it pickles as its path and mode.

    A fork waits while another thread is in mmreplay's first import of a library, so that the child cannot
    hang on it. A forked or unpickled copy starts new episodes and draws its own random numbers, so loader
    workers never repeat each other. A forked copy derives them from its parent's state. An unpickled one
    takes them from the operating system, because many workers may load one pickle; to fix a worker's draws,
    open the path there with a seed.

    Signal handlers may call `flush` and `close`. Each open buffer has one background thread and two
    descriptors.
    """

    def __init__(self, handle: BufferHandle) -> None:
        self._handle = handle
        self._tasks: dict[str, Task] = {}
        self._all_handles: tuple[dict[str, int] | None, TaskGroupHandle] = (None, TaskGroupHandle([]))

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def mode(self) -> str:
        """The mode that it was opened in."""
        return self._handle.mode

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._handle.closed

    @property
    def rng_state(self) -> dict[str, Any]:
        """The state behind this handle's draws, as plain data. Setting it repeats them.

        It does not count what `batches` has drawn ahead and not yet delivered.
        """
        return save_state(self._handle.random)

    @rng_state.setter
    def rng_state(self, state: dict[str, Any]) -> None:
        try:
            restore_state(self._handle.random, state)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise ArgumentError(
                f"rng_state must be a value read from rng_state, not {state!r:.60}"
            ) from error

    # Tasks

    def _create_or_resume(self, wish: TaskSpec) -> tuple[Task, int | None]:
        store, (name, capacity, fields, attrs, meaning) = self._handle.store, wish
        if name not in self:
            store.change(
                lambda: task_lifecycle.create_task(store.root, name, capacity, fields, attrs or {}, meaning)
            )
        task = self[name]
        if fields is not None and not task.fields:
            wish.require(task.capacity, wish.attrs_to_match(task))
            declare_fields(task, fields)
        return task, task.capacity

    def __getitem__(self, name: str) -> Task:
        task = self._tasks.get(name) if isinstance(name, str) else None
        if task is not None and not handle_of(task).last_log.cursor.stale:
            return task
        escape(name)
        if task is not None and task.id == self._task_ids().get(name):
            return task
        if task is not None:
            self._tasks.pop(name, None)
        return self._tasks.setdefault(name, Task(TaskHandle(self._handle, name)))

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
        """Delete a task and its files. Its handles, in any process, raise an error from then on.

        Args:
            name: The task's name.

        Raises:
            UnknownTaskError: There is no such task.
        """
        escape(name)
        self._handle.store.drop(name)
        self._tasks.pop(name, None)

    # Across tasks

    @property
    def _random(self) -> Random:
        return self._handle.random

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        if (shares := request.shares) is not None:
            return self._reading(
                shares,
                lambda logs: mixing.sample_shares(
                    [Quota([log], 0, True) for log in logs], [*shares.values()], request, n
                ),
            )
        return self._with_all_tasks(
            lambda task_ids: self._all(task_ids).together(
                lambda crowd: mixing.sample_together(crowd, request, n)
            )
        )

    def _draw_each(self, request: SampleRequest, names: Sequence[str], n: int) -> Batch:
        return self._reading(names, lambda logs: mixing.sample_each(logs, request, n))

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        bounds: dict[int, tuple[int, int]] = {}  # Of dropped tasks too: their credit has been spent.

        def totals(logs: list[TaskLog]) -> tuple[int, int]:
            bounds.update({log.id: log.bounds() for log in logs})
            return sum(start for start, _ in bounds.values()), sum(stop for _, stop in bounds.values())

        return lambda: self._reading(request.shares, totals)

    def _update_priorities(self, parts: list[tuple[int, Ids, Array]]) -> None:
        self._handle.store.check(writing=True)
        names = {task_id: name for name, task_id in self._task_ids().items()}
        present = [(handle_of(self[names[id]]), ids, values) for id, ids, values in parts if id in names]
        for write in (False, True):
            for task, ids, values in present:
                task.run_write(updates.update_priorities, ids, values, write)

    def _reading(self, names: Iterable[str] | None, function: Callable[[list[TaskLog]], _T]) -> _T:
        """`function(logs)` for those tasks, or for all."""
        if names is None:
            return self._with_all_tasks(lambda task_ids: read_tasks(self._all(task_ids).each, function))
        return read_tasks([handle_of(self[name]) for name in names], function)

    def _all(self, task_ids: dict[str, int]) -> TaskGroupHandle:
        known, handles = self._all_handles
        if known is not task_ids:
            self._all_handles = (
                task_ids,
                handles := TaskGroupHandle([handle_of(self[name]) for name in task_ids]),
            )
        return handles

    # The files

    def disk_bytes(self) -> int:
        """Return the disk space that the buffer takes."""
        store = self._handle.store
        store.check(writing=False)
        return store.root.disk_bytes()

    def verify(self, *, progress: Progress | None = None) -> list[Damage]:
        """Check every file and every step's checksum. Writers may go on.

        Args:
            progress: A function that is called with the steps checked so far and their total.

        Returns:
            What is damaged: an empty list if all is well.

        Examples:
            >>> buffer.verify()
            []
        """
        store, task_ids, show = self._handle.store, self._task_ids(), checked_progress(progress)
        done = total = 0
        for name in task_ids if progress else ():
            try:
                total += len(self[name])
            except (DamagedError, FormatError, KeyError):
                continue

        def advance(steps: int) -> None:
            nonlocal done
            done += steps
            show(done, max(done, total))

        return [found for name, id in task_ids.items() for found in verify_task(store, name, id, advance)]

    def snapshot(self, dest: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Commit, and copy the buffer as it is now, with its random state. Writers go on.

        The copy is complete or absent. It is mostly hard links, but neither side can change the other.

        Like a backup, it needs room on the buffer's disk for the mutable columns and each array's last chunk.
        Each task is taken at one moment, and its mutable values just after. A handle in mode "r" cannot
        commit or hold off evictions, so it may fail beside a fast writer.

        Args:
            dest: A local directory that does not exist yet.
            progress: A function that is called with the bytes done so far and their total.

        Raises:
            ExistsError: `dest` exists.
            DamagedError: A file of the buffer is missing or short.

        Examples:
            >>> buffer.snapshot("checkpoint-1")
        """
        rng_state = json.dumps(self.rng_state)
        snapshot(
            self._own_files("snapshot"), checked_path("dest", dest), rng_state, checked_progress(progress)
        )

    def backup(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int = 2,
        storage_options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> Backup:
        """Send a snapshot elsewhere: only the parts that are not there yet. Writers go on.

        An interrupted backup harms no earlier one. A new one holds nothing of evicted or cleared steps.

        - Each call makes its own SFTP or FTP connection, makes it anew if it breaks, and closes it. SFTP
          waits for an answer to every 32 KiB, so it is slow over a long distance.
        - Failures that may pass are tried again for about twelve seconds, and then raise `StorageError`. A
          wrong password raises it at once. `NotFoundError` means that the server answered and has no such
          thing.
        - An SFTP server must be among the user's known hosts, or in the file of the option `known_hosts`.
        - An SFTP or FTP server that is silent for 30 seconds has failed; the option `timeout` changes that.
          With the second try, the error comes after one or two minutes.
        - Messages leave out a URL's password. Give one that has `/`, `?`, `#` or brackets as the option
          `password`.
        - A URL to write to may not go through one of fsspec's caches, nor have `*`, `?` or `[` in its path,
          which fsspec takes for a pattern.

        Args:
            url: A directory, or a URL that fsspec knows, such as "s3://bucket/run".
            keep: How many of the newest backups there to keep.
            storage_options: For fsspec, such as credentials.
            progress: A function that is called with the bytes done so far and their total.

        Returns:
            The backup's number and sizes.

        Raises:
            StorageError: The place cannot be reached or written to.

        Examples:
            >>> buffer.backup("backups").number
            1
        """
        rng_state, keep = json.dumps(self.rng_state), whole_number("keep", keep, 1)
        store = self._own_files("backup")
        with BackupRepository(checked_url("url", url), storage_options) as remote:
            return send(store, remote, rng_state, keep, checked_progress(progress))

    def _own_files(self, purpose: str) -> BufferStore:
        if (store := self._handle.store).root.directory.is_remote:
            raise ArgumentError(
                f"{self.path} is open at a URL, and has no {purpose}; `restore` makes a local copy"
            )
        return store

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

    def _repr_html_(self) -> str:
        def row(name: str) -> tuple[object, ...]:
            try:
                task = self[name]
                return (
                    name,
                    f"{len(task):,}",
                    f"{task.capacity:,}" if task.capacity else "",
                    ", ".join(task.fields),
                )
            except Error as error:
                return name, "", "", error

        names = [] if self.closed else self.tasks
        facts = [
            ("mode", "closed" if self.closed else self.mode),
            ("tasks", f"{len(names):,}" * (not self.closed)),
        ]
        return html_summary(
            f"Buffer {self.path}", facts, ("task", "steps", "capacity", "fields"), map(row, names)
        )


def store_of(buffer: Buffer) -> BufferStore:
    return buffer._handle.store  # noqa: SLF001 (the one way in for the rest of the package)
