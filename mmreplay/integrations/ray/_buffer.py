"""The sharded buffer: its tasks, draws across them, and backups."""

import os
import posixpath
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from errno import ENOENT
from typing import Any, Literal, Self

import numpy as np
import ray
from numpy.typing import ArrayLike

from mmreplay._base.arguments import (
    Batch,
    Ids,
    as_ids,
    checked_seed,
    checked_sync_every,
    flatten,
    nest,
    real_number,
    whole_number,
)
from mmreplay._base.closing import Closing
from mmreplay._base.fields import checked_fields
from mmreplay._base.places.place import Place
from mmreplay._base.urls import checked_url, shown
from mmreplay._buffer import open, require_as_stored
from mmreplay._copies import restore
from mmreplay._engine.copies.send import Backup
from mmreplay._format.names import escape
from mmreplay._format.record import checked_attrs
from mmreplay._sampling import mixing
from mmreplay._sampling.batches import MAX_BATCH, Request
from mmreplay._sampling.columns import FieldNames
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.views import View
from mmreplay.errors import ArgumentError, EmptyError, NotFoundError, StorageWarning, UnknownTaskError
from mmreplay.integrations.ray import _ids as cluster_ids
from mmreplay.integrations.ray._batches import draw_batches
from mmreplay.integrations.ray._cluster import SHARD_NAME, Cluster, living_nodes, on_nodes, place, shard_name
from mmreplay.integrations.ray._drawing import Drawer
from mmreplay.integrations.ray._task import ShardedTask, each, one_by_one, totals


class ShardedBuffer(Closing):
    """Like `Buffer`, with a shard at `path` on each node's disk. It creates them, or resumes them.

    `shards` is their number, by default one for each of `nodes`, which are Ray's node ids, by default all.
    A shard that does not answer within `timeout` seconds is missing: then calls warn and use the others, or
    with `if_missing="fail"` raise a `ShardError`. Safe between threads; it can be passed to Ray's tasks.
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
        if found := set(running.values()) - {cluster.sync_every}:
            warnings.warn(
                f"shards of {self_path} were running already, and keep sync_every={found.pop()}; to change "
                "it, close the buffer and open it again",
                StorageWarning,
                stacklevel=2,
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
        """(the shard of each id, its id in that shard's own buffer)."""
        return cluster_ids.split(as_ids(ids))

    # Tasks

    def task(
        self,
        name: str,
        *,
        capacity: int | None = None,
        fields: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> ShardedTask:
        """Create a task, which needs all shards, or resume it. `capacity` is split evenly among them."""
        escape(name)
        cluster, count = self._cluster, self._cluster.count
        capacity = (
            None if capacity is None else whole_number("capacity, for a step a shard,", capacity, count)
        )
        parts = [capacity and capacity // count + (number < capacity % count) for number in range(count)]
        leaves = None if fields is None else checked_fields(fields)
        attrs = None if attrs is None else checked_attrs(attrs)
        if not all((found := cluster.ask(("facts", name))).values()):
            if missing := sorted(set(range(count)) - found.keys()):
                raise cluster.error(missing, ", and a new task needs all")
            first = cluster.ask({0: ("create_task", name, parts[0], attrs or {}, None)}, of_all=True)[0]
            require_as_stored(name, (parts[0], attrs, None), (first.capacity, first.attrs, {}))
            if capacity is None:
                parts = [first.capacity] * count  # Another client is creating it, or died in that.
            calls = {n: ("create_task", name, parts[n], first.attrs, first.id) for n in range(count)}
            found = cluster.ask(calls, of_all=True, patient=True)
        if name in self._tasks and self._tasks[name].id != found[min(found)].id:
            del self._tasks[name]  # Another client dropped it.
            self._drawer.forget(name)
        task = self[name]
        stored_fields = task._known_fields() or (task._define(leaves) if leaves else {})
        stored_capacity = sum(found[n].capacity or 0 if n in found else parts[n] or 0 for n in range(count))
        stored = (stored_capacity or None, found[min(found)].attrs, stored_fields)
        require_as_stored(name, (capacity, attrs, fields), stored)
        return task

    def _task_ids(self) -> dict[str, int]:
        answers = self._cluster.ask(("task_ids",))
        return dict(answers[min(answers)])

    def __getitem__(self, name: str) -> ShardedTask:
        if name not in self._tasks:
            if name not in (task_ids := self._task_ids()):
                raise UnknownTaskError(
                    f"{self.path} has no task {name!r}; its tasks are {list(task_ids)[:10]}"
                )
            self._tasks.setdefault(name, ShardedTask(self._drawer, self._cluster, name, task_ids[name], {}))
        return self._tasks[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tasks

    def __iter__(self) -> Iterator[str]:
        return iter(self.tasks)

    @property
    def tasks(self) -> list[str]:
        return list(self._task_ids())

    def drop(self, name: str) -> None:
        """Stop its writers first."""
        self[name].flush()
        self._cluster.ask(("drop", name), of_all=True, patient=True)
        self._drawer.forget(name)
        del self._tasks[name]

    # Across tasks

    def _send_own_steps(self) -> None:
        for task in list(self._tasks.values()):
            task._writer._send_quietly()

    def _draw(self, n: int, shares: dict[str, float] | None, request: Request, batches: int) -> list[Batch]:
        if shares is None:
            task_ids = self._task_ids()
            return draw_batches(self._drawer, request, [list(task_ids)], lambda: [n], batches, task_ids)
        return draw_batches(
            self._drawer,
            request,
            [[name] for name in shares],
            lambda: mixing.apportioned(n, list(shares.values()), request.random),
            batches,
            {name: self[name].id for name in shares},
        )

    def sample(
        self,
        n: int,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
    ) -> Batch:
        self._send_own_steps()
        shares, request = (
            mix if mix is None else mixing.checked_mix(mix),
            Request(self._drawer.random, view, pick, fields),
        )
        return self._draw(whole_number("n", n, 1, MAX_BATCH), shares, request, 1)[0]

    def sample_tasks(
        self,
        tasks: int | Iterable[str],
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
    ) -> Batch:
        self._send_own_steps()
        n, request = whole_number("n", n, 1, MAX_BATCH), Request(self._drawer.random, view, pick, fields)
        if not isinstance(chosen := mixing.checked_tasks(tasks, n), int):
            return self._sample_each(chosen, n, request)
        able = self.tasks
        while able:
            try:
                return self._sample_each(
                    [able[i] for i in request.random.integers(0, len(able), chosen)], n, request
                )
            except EmptyError as error:
                able.remove(str(error.task))
        raise EmptyError("no task has anything to draw; add steps first, or wait for them with task.wait(n)")

    def _sample_each(self, names: list[str], n: int, request: Request) -> Batch:
        task_ids = {name: self[name].id for name in names}
        (batch,) = draw_batches(
            self._drawer, request, [[name] for name in names], lambda: [n] * len(names), 1, task_ids
        )
        return nest(
            (path, array.reshape(len(names), n, *array.shape[1:])) for path, array in flatten(batch).items()
        )

    def batches(
        self,
        n: int,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        prefetch: int = 16,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> Batches:
        self._send_own_steps()
        n, request = whole_number("n", n, 1, MAX_BATCH), Request(self._drawer.random, view, pick, fields)
        shares = None if mix is None else mixing.checked_mix(mix)
        sample = one_by_one(lambda: self._draw(n, shares, request, max(prefetch, 1)))
        steps = totals(lambda: [self[name] for name in shares or self.tasks])
        return Batches(sample, n, steps, prefetch, replay_ratio, tolerance, sampled)

    def update_priorities(self, batch: Mapping[str, Any], priorities: ArrayLike) -> None:
        parts = list(mixing.split_priorities(batch, priorities))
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
        """Each node sends its shard to a folder under `url`, and goes on serving. All must be there."""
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
        """Spread the newest backup of each shard over the nodes, which may be fewer or more, and open it."""
        url, path, able = _absolute(checked_url("source", source)), _checked_path(path), _checked_nodes(nodes)
        names = []
        with Place(url, storage_options) as saved, suppress(FileNotFoundError):
            names = [posixpath.basename(entry["name"].rstrip("/")) for entry in saved.listing(saved.root)]
        found = [(int(match[1]), int(match[2])) for match in map(SHARD_NAME.fullmatch, names) if match]
        if not found or sorted(found) != [(number, len(found)) for number in range(len(found))]:
            raise NotFoundError(ENOENT, f"{shown(url)} has no backup of all shards, but {sorted(names)[:10]}")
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
        raise ArgumentError(f"{shown(text)!r} is not a path; shards lie on their nodes' own disks")
    return _absolute(text)


def _checked_nodes(nodes: Sequence[str] | None) -> list[str]:
    if not ray.is_initialized():
        raise ArgumentError("Ray is not running; call ray.init first")
    living = living_nodes()
    if nodes is not None and not (len(nodes) and np.isin(nodes, living).all()):
        raise ArgumentError(f"nodes must be ids of living nodes, as in ray.nodes(), not {nodes!r:.200}")
    return living if nodes is None else list(nodes)
