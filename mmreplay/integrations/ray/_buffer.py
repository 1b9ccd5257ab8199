"""The sharded buffer on a Ray cluster: opening it, and its backups."""

import os
from collections.abc import Callable, Mapping, Sequence
from errno import ENOENT
from typing import Any, Literal, Self

import numpy as np
import ray

from mmreplay._api.buffer import Buffer, open
from mmreplay._api.restore import restore
from mmreplay._sharding.buffer import ClusterBuffer
from mmreplay._sharding.checkpoints.rounds import ShardedBackup, shared_url
from mmreplay._sharding.cluster import MAX_SHARDS, SHARD_NAME, shard_name
from mmreplay._util.arguments import checked_sync_every, real_number, whole_number
from mmreplay._util.urls import absolute_url, redact_url
from mmreplay.errors import ArgumentError, NotFoundError
from mmreplay.integrations.ray._cluster import RayCluster, find_nodes, living_nodes, run_on_nodes
from mmreplay.types import Backup


class ShardedBuffer(ClusterBuffer):
    """Like `Buffer`, with a shard on each node's disk. It creates the shards, or finds and resumes them.

    Threads can share it, and it can be passed to Ray's tasks. Any call may raise a `ShardError`.

    Shards that are running already keep their `sync_every`. If they commit less often than you ask, the
    constructor raises `ArgumentError`.

    After a failure:

    - A shard's process crashes: Ray restarts it from its disk, and calls wait for that. A write that was
      under way is sent again, and stored once: its steps hold a receipt that identifies it. Episodes go on.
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

    Creating, clearing and dropping tasks, `prioritize`, `purge`, `backup`, `publish`, `checkpoint` and
    `rewind` need all shards. A receipt is evicted or erased with its steps, so a write is stored again if,
    between two tries, its shard both crashes and loses all its steps. Each shard is backed up at its own
    moment.

    Args:
        path: The buffer's directory, which is the same on every node.
        mode: With "a" the buffer is created if it does not exist. With "r+" that raises a `NotFoundError`.
        shards: The number of shards. By default there is one for each node.
        nodes: The ids of the Ray nodes to use. By default all are used.
        if_missing: With "warn", sampling and writing go on with the shards that answer. With "fail", they
            raise a `ShardError`.
        timeout: The seconds after which a shard that has not answered counts as missing.
        seed, sync_every: These mean what they do for `mmreplay.open`.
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
        count = None if shards is None else whole_number("shards", shards, 1, MAX_SHARDS)
        sync_every, timeout = checked_sync_every(sync_every), real_number("timeout", timeout, 0.1, 1e6)
        path = _checked_path(path)
        shard_nodes, has_tasks = find_nodes(path, count, _checked_nodes(nodes))
        if mode == "r+" and not has_tasks:
            raise NotFoundError(ENOENT, f"no living node has a shard of {path} that holds a task")
        cluster = RayCluster(path, shard_nodes, sync_every, strict=if_missing == "fail", timeout_s=timeout)
        super().__init__(cluster, seed, is_new=not has_tasks)

    def backup(
        self, url: str | os.PathLike[str], *, keep: int = 2, storage_options: Mapping[str, Any] | None = None
    ) -> list[Backup]:
        """Back each shard up as `Buffer.backup` does, and return a `Backup` for each.

        Each node sends its shard to a folder under `url`, and goes on serving. All shards must be there.
        """
        url = shared_url("url", url)
        ShardedBackup(url, storage_options).require_private()
        return self._send_shards(
            lambda buffer, name: buffer.backup(f"{url}/{name}", keep=keep, storage_options=storage_options)
        )

    def publish(
        self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> list[Backup]:
        """Publish each shard as `Buffer.publish` does, and return a `Backup` for each.

        Each node sends its shard to a folder under `url`, and `ShardedBuffer.restore` restores them. All
        shards must be there. If the call is interrupted, some shards may still have their earlier
        publication, so call it again.
        """
        url = shared_url("url", url)
        ShardedBackup(url, storage_options).claim_for_publication(self._cluster.count)
        return self._send_shards(
            lambda buffer, name: buffer.publish(f"{url}/{name}", storage_options=storage_options)
        )

    def _send_shards(self, send: Callable[[Buffer, str], Backup]) -> list[Backup]:
        """Call `send` on each shard's node, with the shard's own buffer and the name of its folder."""
        cluster = self._cluster
        self.flush()
        nodes = cluster.ask(("node",), of_all=True)
        calls = [(nodes[n], cluster.directory(n), shard_name(n, cluster.count)) for n in range(cluster.count)]

        def back_up(directory: str, name: str) -> Backup:
            with open(directory, "r+", sync_every=None) as buffer:
                return send(buffer, name)

        def back_up_all() -> list[Backup]:
            backups = run_on_nodes(back_up, calls)
            cluster.catch_up()  # If a rewind has come between the shards' backups, all are made again.
            return backups

        return cluster.in_one_timeline(back_up_all)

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
        """Restore each shard's newest backup as `mmreplay.restore` does, and return the opened buffer.

        The shards are spread over `nodes`, which may be fewer or more than before. The `options` go to the
        constructor.
        """
        url, path = shared_url("source", source), _checked_path(path)
        usable = _checked_nodes(nodes)
        backup = ShardedBackup(url, storage_options)
        names = backup.names()
        shards = [(int(match[1]), int(match[2])) for match in map(SHARD_NAME.fullmatch, names) if match]
        if not shards or sorted(shards) != [(number, len(shards)) for number in range(len(shards))]:
            message = f"{redact_url(url)} has no backup of all shards, but {sorted(names)[:10]}"
            raise NotFoundError(ENOENT, message)
        # A shard that exists is restored on its node. Any other goes to the node with the fewest shards.
        shard_nodes = find_nodes(path, len(shards), usable)[0]
        for number, current in enumerate(shard_nodes):
            shard_nodes[number] = current or min(usable, key=shard_nodes.count)

        def restore_one(name: str, number: int) -> None:
            backups, directory = f"{url}/{name}", f"{path}/{name}"
            restore(
                backups, directory, replace=replace, number=number, storage_options=storage_options
            ).close()

        numbers = backup.numbers_to_restore(len(shards))
        calls = [(node, shard_name(n, len(shards)), numbers[n]) for n, node in enumerate(shard_nodes)]
        run_on_nodes(restore_one, calls)
        return cls(path, nodes=nodes, **options)


def _checked_path(path: Any) -> str:
    text = absolute_url("path", path)
    if "://" in text:
        raise ArgumentError(f"{redact_url(text)!r} is not a path; shards lie on their nodes' own disks")
    return text


def _checked_nodes(nodes: Sequence[str] | None) -> list[str]:
    """Check the argument `nodes`, and return it as a list. By default, return all living nodes."""
    if not ray.is_initialized():
        raise ArgumentError("Ray is not running; call ray.init first")
    living = living_nodes()
    if nodes is not None and not (len(nodes) and np.isin(nodes, living).all()):
        raise ArgumentError(f"nodes must be ids of living nodes, as in ray.nodes(), not {nodes!r:.200}")
    return living if nodes is None else list(nodes)
