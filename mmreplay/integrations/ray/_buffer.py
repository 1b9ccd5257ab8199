"""The sharded buffer: its tasks, draws across them, and backups."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from errno import ENOENT
from typing import Any, Literal, Self

import numpy as np
import ray
from numpy.typing import ArrayLike

from mmreplay._api.base.buffer import BaseBuffer, TaskSpec
from mmreplay._api.base.private_access import declare_fields
from mmreplay._api.buffer import open
from mmreplay._api.restore import restore
from mmreplay._engine.copies.buffers.backup import Backup
from mmreplay._remote.files import RemoteFiles
from mmreplay._sampling import mixing
from mmreplay._sampling.request import SampleRequest
from mmreplay._sharding import ids as cluster_ids
from mmreplay._sharding.drawer import Drawer
from mmreplay._sharding.pieces import draw_batches
from mmreplay._sharding.source import Bounds, ShardedSource
from mmreplay._util.arguments import checked_seed, checked_sync_every, real_number, whole_number
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.trees import Batch
from mmreplay._util.urls import checked_url, redact_url
from mmreplay.errors import ArgumentError, NotFoundError, UnknownTaskError
from mmreplay.integrations.ray._cluster import SHARD_NAME, Cluster, living_nodes, on_nodes, place, shard_name
from mmreplay.integrations.ray._parts import Parts
from mmreplay.integrations.ray._task import ShardedTask, each


class ShardedBuffer(BaseBuffer[ShardedTask], ShardedSource):
    """Like `Buffer`, with a shard on each node's disk. It creates the shards, or finds and resumes them.

    Safe between threads; it can be passed to Ray's tasks. Any call may raise a `ShardError`.

    Shards that are running already keep their `sync_every`. If they commit less often than you ask, the
    constructor raises `ArgumentError`.

    What happens when:

    - A shard's process dies: Ray restarts it from its disk, and calls wait for that. A write that was under
      way is sent again, and stored once: the shard looks for its receipt. Its episodes go on.
    - A node is gone, with `"warn"`: Sampling, `len`, `flush` and updates of priorities use the other
      shards, and warn. `read`, `episodes` and `update` raise `ShardError` if they concern the missing one.
      The write that was under way is stored at most once, and the next acknowledging call raises
      `ShardError`; the writer goes on with new episodes on another shard.
    - A node is gone, with `"fail"`: Calls raise `ShardError`. A writer keeps its steps, and its next call
      tries them again.
    - A node joins that has a missing shard's directory: The shard starts there, within seconds of a client's
      next call.
    - The whole cluster restarts: The same constructor finds each directory. Once any is found, the others
      count as missing and are never made anew. Two different copies of a shard are an error.

    Creating, clearing and dropping tasks, `prioritize` and `backup` need all shards. A receipt is evicted
    with its steps, so a write is stored again if, between two tries, its shard both dies and evicts all its
    steps. Each shard is backed up at its own moment.

    Args:
        path: A directory, the same on every node.
        mode: "a", or "r+" to raise a `NotFoundError` rather than create the buffer.
        shards: Their number; by default one for each node.
        nodes: The ids of the Ray nodes to use; by default all.
        if_missing: With "warn", sampling and writing go on with the shards that answer. With "fail", they
            raise a `ShardError`.
        timeout: The seconds after which a shard that has not answered is missing.
        seed, sync_every: As for `mmreplay.open`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Literal["a", "r+"] = "a",
        *,
        shards: int | None = None,
        nodes: Sequence[str] | None = None,
        if_missing: Literal["warn", "fail"] = "warn",
        timeout: float = 30,
        seed: int | None = None,
        sync_every: float | None = 5.0,
    ) -> None:
        if if_missing not in ("warn", "fail"):
            raise ArgumentError(f'if_missing must be "warn" or "fail", not {if_missing!r}')
        if mode not in ("a", "r+"):
            raise ArgumentError(f'mode must be "a" or "r+", not {mode!r}')
        count = None if shards is None else whole_number("shards", shards, 1, cluster_ids.MAX_SHARDS)
        settings = (
            checked_sync_every(sync_every),
            if_missing == "fail",
            real_number("timeout", timeout, 0.1, 1e6),
        )
        homes, is_used = place(self_path := _checked_path(path), count, _checked_nodes(nodes))
        if mode == "r+" and not is_used:
            raise NotFoundError(ENOENT, f"no living node has a shard of {self_path} that holds a task")
        self._cluster = cluster = Cluster(self_path, homes, *settings)
        self._drawer = Drawer(cluster, checked_seed(seed))
        self._tasks: dict[str, ShardedTask] = {}
        self._is_owner = True
        for number, node in cluster.ask(("node" if is_used else "create",), patient=True).items():
            cluster.homes[number] = node  # It may have been running already.
        running = cluster.call(dict.fromkeys(range(cluster.count), ("sync_every",)))
        for found in running.values():
            if cluster.sync_every is not None and (found is None or found > cluster.sync_every):
                raise ArgumentError(
                    f"shards of {self_path} are running already with sync_every={found}, so they would not "
                    f"commit every {cluster.sync_every} s. Pass sync_every={found}; to change it, close that "
                    "buffer and open it again"
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tasks": {}, "_is_owner": False}

    @property
    def path(self) -> str:
        return self._cluster.path

    @property
    def nodes(self) -> list[str | None]:
        """The id of each shard's node; None for a shard that was found missing."""
        present = self._cluster.present()
        return [node if number in present else None for number, node in enumerate(self._cluster.homes)]

    @staticmethod
    def locate(ids: ArrayLike) -> tuple[Ids, Ids]:
        """Return the shard of each of the `ids`, and its id in that shard's own buffer."""
        return cluster_ids.split(as_ids(ids))

    # Tasks

    def _create_or_resume(self, wish: TaskSpec) -> tuple[ShardedTask, int | None]:
        """Creating needs all shards. The capacity is split evenly among them."""
        (name, capacity, fields, attrs, _), cluster, count = wish, self._cluster, self._cluster.count
        capacity = capacity and whole_number("capacity, for a step a shard,", capacity, count)
        parts = [capacity and capacity // count + (number < capacity % count) for number in range(count)]
        if not all((found := cluster.ask(("facts", name))).values()):
            if missing := sorted(set(range(count)) - found.keys()):
                raise cluster.error(missing, ", and a new task needs all")
            first = cluster.ask({0: ("create_task", name, parts[0], attrs or {}, None)}, of_all=True)[0]
            wish._replace(capacity=parts[0]).require(
                first.capacity, first.first_attrs if first.first_attrs == attrs else first.attrs
            )
            if capacity is None:
                parts = [first.capacity] * count  # Another client is creating it, or died in that.
            calls = {n: ("create_task", name, parts[n], first.first_attrs, first.id) for n in range(count)}
            found = cluster.ask(calls, of_all=True, patient=True)
        if name in self._tasks and self._tasks[name].id != found[min(found)].id:
            del self._tasks[name]  # Another client dropped it.
            self._drawer.forget(name)
        if fields:
            declare_fields(self[name], fields)
        return self[name], sum(
            found[n].capacity or 0 if n in found else parts[n] or 0 for n in range(count)
        ) or None

    def _task_ids(self) -> dict[str, int]:
        answers = self._cluster.ask(("task_ids",))
        return dict(answers[min(answers)])

    def __getitem__(self, name: str) -> ShardedTask:
        if name not in self._tasks:
            if name not in (task_ids := self._task_ids()):
                raise UnknownTaskError(
                    f"{self.path} has no task {name!r}; its tasks are {list(task_ids)[:10]}"
                )
            self._tasks.setdefault(
                name, ShardedTask(self._drawer, Parts(self._cluster, name, task_ids[name]))
            )
        return self._tasks[name]

    def drop(self, name: str) -> None:
        """Delete the task of that `name` from all shards. Stop its writers first."""
        self[name].flush()
        self._cluster.ask(("drop", name), of_all=True, patient=True)
        self._drawer.forget(name)
        del self._tasks[name]

    # Across tasks

    def _send_own_steps(self) -> None:
        for task in list(self._tasks.values()):
            task._send_own_steps()  # noqa: SLF001 (both are a `ShardedSource`)

    def _bounds_for(self, request: SampleRequest) -> Bounds:
        tasks = (Parts(self._cluster, name, self[name].id) for name in request.shares or self.tasks)
        return {key: bounds for task in tasks for key, bounds in task.bounds().items()}

    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        if (shares := request.shares) is None:
            task_ids = self._task_ids()
            return draw_batches(self._drawer, request, [list(task_ids)], lambda: [n], (n,), batches, task_ids)
        counts = lambda: mixing.apportion(n, [*shares.values()], request.random, 1)[0].tolist()  # noqa: E731
        task_ids = {name: self[name].id for name in shares}
        return draw_batches(self._drawer, request, [[t] for t in shares], counts, (n,), batches, task_ids)

    def _draw_each(self, request: SampleRequest, names: Sequence[str], n: int) -> Batch:
        self._send_own_steps()
        task_ids, counts = {name: self[name].id for name in names}, [n] * len(names)
        tasks = [[name] for name in names]
        return draw_batches(self._drawer, request, tasks, lambda: counts, (len(names), n), 1, task_ids)[0]

    def _update_priorities(self, parts: list[tuple[int, Ids, Array]]) -> None:
        names = {task.id: name for name, task in self._tasks.items()}
        if any(task_id not in names for task_id, _, _ in parts):
            names = {task_id: name for name, task_id in self._task_ids().items()}
        for task_id, ids, values in parts:
            if task_id in names:
                self[names[task_id]].update_priorities(ids, values)

    # The files

    def flush(self) -> None:
        """Have this handle's steps acknowledged, and every shard commit to its disk."""
        each([task.flush for task in list(self._tasks.values())])
        self._cluster.ask(("on_buffer", "flush"), patient=True)

    def close(self) -> None:
        """Flush. The handle that was not passed on from another also stops the shards, for all clients."""
        if not (cluster := self._cluster).closed:
            closing = dict.fromkeys(range(cluster.count) if self._is_owner else (), ("on_buffer", "close"))
            flushes = [task.flush for task in list(self._tasks.values())]
            try:
                each([*flushes, lambda: cluster.call(closing, patient=True)])
            finally:
                cluster.closed = True
                if self._is_owner:
                    cluster.stop()

    def backup(
        self, url: str | os.PathLike[str], *, keep: int = 2, storage_options: Mapping[str, Any] | None = None
    ) -> list[Backup]:
        """Like `Buffer.backup`, with `keep` and `storage_options`; it returns a `Backup` for each shard.

        Each node sends its shard to a folder under `url`, and goes on serving. All must be there.
        """
        url, cluster = _absolute(checked_url("url", url)), self._cluster
        self.flush()
        nodes = cluster.ask(("node",), of_all=True)
        calls = [
            (nodes[n], cluster.directory(n), f"{url}/{shard_name(n, cluster.count)}")
            for n in range(cluster.count)
        ]

        def back_up(directory: str, url: str) -> Backup:
            with open(directory, "r+", sync_every=None) as buffer:
                return buffer.backup(url, keep=keep, storage_options=storage_options)

        return on_nodes(back_up, calls)

    @classmethod
    def restore(
        cls,
        source: str | os.PathLike[str],
        path: str | os.PathLike[str],
        *,
        replace: bool = False,
        nodes: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Like `mmreplay.restore`, with `source`, `path`, `replace` and `storage_options`.

        It spreads the newest backup of each shard over `nodes`, which may be fewer or more than before, and
        returns the buffer, opened with `options`.
        """
        url, path, able = _absolute(checked_url("source", source)), _checked_path(path), _checked_nodes(nodes)
        names = []
        with RemoteFiles(url, storage_options) as saved, suppress(FileNotFoundError):
            names = [posixpath.basename(entry["name"].rstrip("/")) for entry in saved.listing(saved.root)]
        found = [(int(match[1]), int(match[2])) for match in map(SHARD_NAME.fullmatch, names) if match]
        if not found or sorted(found) != [(number, len(found)) for number in range(len(found))]:
            raise NotFoundError(
                ENOENT, f"{redact_url(url)} has no backup of all shards, but {sorted(names)[:10]}"
            )
        homes = place(path, len(found), able)[0]
        for number, home in enumerate(homes):
            homes[number] = home or min(able, key=homes.count)

        def restore_one(name: str) -> None:
            restore(
                f"{url}/{name}", f"{path}/{name}", replace=replace, storage_options=storage_options
            ).close()

        on_nodes(restore_one, [(node, shard_name(number, len(found))) for number, node in enumerate(homes)])
        return cls(path, nodes=nodes, **options)

    def __repr__(self) -> str:
        return f"<mmreplay ShardedBuffer {self.path}, {self._cluster.count} shards>"


def _absolute(url: str) -> str:
    """Other nodes have other working directories."""
    return url.rstrip("/") if "://" in url else os.path.abspath(os.path.expanduser(url))


def _checked_path(path: Any) -> str:
    if "://" in (text := checked_url("path", path)):
        raise ArgumentError(f"{redact_url(text)!r} is not a path; shards lie on their nodes' own disks")
    return _absolute(text)


def _checked_nodes(nodes: Sequence[str] | None) -> list[str]:
    if not ray.is_initialized():
        raise ArgumentError("Ray is not running; call ray.init first")
    living = living_nodes()
    if nodes is not None and not (len(nodes) and np.isin(nodes, living).all()):
        raise ArgumentError(f"nodes must be ids of living nodes, as in ray.nodes(), not {nodes!r:.200}")
    return living if nodes is None else list(nodes)
