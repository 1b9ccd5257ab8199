"""Running functions on Ray's nodes, and finding the node whose disk has each shard."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from errno import EHOSTUNREACH
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mmreplay._format.catalog import Catalog
from mmreplay._format.names import ZARR_JSON
from mmreplay._sharding.cluster import shard_name
from mmreplay.errors import ArgumentError, Error, FormatError, ShardError

SHARD_NAME = re.compile(r"shard-(\d{1,4})-of-(\d{1,4})", re.ASCII)


def living_nodes() -> list[str]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return sorted(node["NodeID"] for node in nodes if node["Alive"])


def run_on_nodes(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """For each call `(node, *arguments)`, run `function(*arguments)` on that node. All run at once."""

    def run(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Error as error:
            return error

    remote = ray.remote(num_cpus=0)(run)
    try:
        results = ray.get(
            [remote.options(scheduling_strategy=on_node(node)).remote(*rest) for node, *rest in calls]
        )
    except exceptions.RayError as error:
        raise ShardError(EHOSTUNREACH, f"a node could not do its part: {error}") from error
    return list(map(raise_if_error, results))


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def raise_if_error(result: Any) -> Any:
    """Raise an error of the library that came back as a result. Ray would have wrapped a raised one."""
    if isinstance(result, Error):
        raise result
    return result


def shards_here(path: str) -> dict[tuple[int, int], str]:
    """Find the shards on this node's disk. Return a mark for each, by its number and the count of shards.

    Different copies of a shard have different marks. The mark of a shard that never had a task is empty.
    """
    found = {}
    for match in filter(None, map(SHARD_NAME.fullmatch, os.listdir(path) if os.path.isdir(path) else ())):
        with suppress(FileNotFoundError), open(os.path.join(path, match[0], ZARR_JSON), "rb") as file:
            catalog = Catalog.decode(file.read(), os.path.join(path, match[0]))
            mark = f"{catalog.uid} {os.fstat(file.fileno()).st_mtime_ns}"
            found[int(match[1]), int(match[2])] = mark if catalog.next_task_id else ""
    return found


def find_homes(path: str, count: int | None, nodes: Sequence[str]) -> tuple[list[str | None], bool]:
    """Return each shard's node, and whether any shard has ever had a task.

    New shards are spread over `nodes`. But if any has had a task, one that is not found gets None.
    """
    everywhere = living_nodes()
    seen = dict(
        zip(everywhere, run_on_nodes(shards_here, [(node, path) for node in everywhere]), strict=True)
    )
    used = {stored for found in seen.values() for (_, stored), mark in found.items() if mark}
    counts = used or {stored for found in seen.values() for _, stored in found}
    if len(counts | ({count} if count else set())) > 1:
        stored = " and ".join(map(str, counts))
        raise ArgumentError(f"{path} has {stored} shards, and cannot have {count or 'both'}")
    count = count or max(counts, default=len(nodes))
    homes: list[str | None] = []
    for number in range(count):
        # Nodes that share a disk all see the shard.
        marks = {node: found[number, count] for node, found in seen.items() if (number, count) in found}
        able = [node for node, mark in marks.items() if mark] or list(marks)
        if not able and not used:
            able = list(nodes)
        if len({marks.get(node) for node in able}) > 1:
            raise FormatError(
                f"several nodes have different copies of {path}/{shard_name(number, count)}; move the "
                f"stale ones away. The nodes are {', '.join(able)}"
            )
        able = [node for node in nodes if node in able] or able
        homes.append(min(able, key=homes.count) if able else None)
    return homes, bool(used)
