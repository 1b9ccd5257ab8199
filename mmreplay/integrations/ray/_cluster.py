"""The cluster whose shards are Ray's actors: finding them, and calling them despite restarts and losses."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from errno import EHOSTUNREACH, EIO
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mmreplay._format.catalog import Catalog
from mmreplay._format.names import ZARR_JSON
from mmreplay._sharding.cluster import SHARD_NAME, Call, Cluster, shard_name
from mmreplay._sharding.shard import Shard
from mmreplay.errors import ArgumentError, ClosedError, Error, FormatError, ShardError

_NAMESPACE = "mmreplay"
_LOOK_EVERY_S = 2.0  # How often a client looks for a missing shard, and how soon a call suspects one.
# Ray's errors that mean that a shard has not answered, because it is slow, restarting or gone.
_UNREACHABLE = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.GetTimeoutError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)


@dataclass
class _Absence:
    """What is known of a missing shard."""

    ping: Any = None  # The call under way that tests whether the shard is back, if there is one.
    looked_at: float = field(default_factory=time.monotonic)


class RayCluster(Cluster):
    """One client's connection to the actors. It pickles as its settings and the actors' handles."""

    def __init__(
        self, path: str, nodes: list[str | None], sync_every: float | None, strict: bool, timeout_s: float
    ) -> None:
        super().__init__(path, nodes, sync_every, strict)
        self.timeout_s = timeout_s
        self._known_nodes = set(living_nodes())
        self._actors: list[Any] = [node and self._actor(number, node) for number, node in enumerate(nodes)]
        self._absent = {number: _Absence() for number, node in enumerate(nodes) if node is None}

    def __getstate__(self) -> dict[str, Any]:
        """Have the copy look for the missing shards at its first call."""
        return {
            **super().__getstate__(),
            "_absent": {number: _Absence(None, -math.inf) for number in list(self._absent)},
        }

    def own_node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def _name(self, number: int) -> str:
        """Return the name of a shard's actor. The hash of the path keeps different buffers apart."""
        return f"{shard_name(number, self.count)}-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]}"

    def _actor(self, number: int, node: str) -> Any:
        """Find or start a shard's actor. It is detached, so that it outlives the client that starts it."""
        actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1)(Shard)
        configured = actor_class.options(
            name=self._name(number),
            namespace=_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            scheduling_strategy=_on_node(node),
        )
        return configured.remote(self.directory(number), number, self.sync_every, node)

    def stop(self) -> None:
        for number, actor in enumerate(self._actors) if ray.is_initialized() else ():
            with suppress(ValueError):  # Look it up, since another client may have started a newer one.
                actor = ray.get_actor(self._name(number), _NAMESPACE)
            if actor:
                ray.kill(actor)

    # Which shards are present

    def present(self) -> list[int]:
        if self.closed:
            raise ClosedError(f"the sharded buffer at {self.path} is closed; open it again")
        if not ray.is_initialized():  # Any call of Ray's would start a cluster, with its defaults.
            raise ClosedError(f"Ray was shut down; call ray.init, and open {self.path} again")
        for number, absence in list(self._absent.items()):
            if self._is_back(number, absence):
                self._absent.pop(number, None)
        return [number for number in range(self.count) if number not in self._absent]

    def _is_back(self, number: int, absence: _Absence) -> bool:
        """Ping a missing shard every few seconds, and return whether it has answered."""
        wait_s = 0.0
        if absence.ping is None and time.monotonic() - absence.looked_at > _LOOK_EVERY_S:
            self._look_for(number)
            absence.ping = self._actors[number] and self._actors[number].call.remote("node")
            absence.looked_at, wait_s = time.monotonic(), 0.5
        ping = absence.ping
        if ping is not None and ray.wait([ping], timeout=wait_s)[0]:
            absence.ping = None
            with suppress(*_UNREACHABLE):
                node = ray.get(ping)
                if isinstance(node, str):
                    self.node_of[number] = node
                    return True
        return False

    def _look_for(self, number: int) -> None:
        """Find the actor that another client has started, or start one on a new node that has the shard.

        A node that comes back has a new id, and Ray does not restart its actors.
        """
        with suppress(ValueError):
            self._actors[number] = ray.get_actor(self._name(number), _NAMESPACE)
            return
        nodes = living_nodes()
        if self.node_of[number] in nodes:
            return
        new_nodes = [node for node in nodes if node not in self._known_nodes]
        with suppress(ShardError):
            for node, shards in _shards_by_node(new_nodes, self.path).items():
                if (number, self.count) in shards:
                    self._actors[number] = self._actor(number, node)
                    return

    # Calls

    def call(
        self, calls: Mapping[int, Call], retry: Callable[[], None] = lambda: None, patient: bool = False
    ) -> dict[int, Any]:
        try:
            return self._call(calls, retry, patient)
        except exceptions.RayError as error:
            raise ShardError(EIO, f"a call to the shards of {self.path} failed: {error}") from error

    def _call(self, calls: Mapping[int, Call], retry: Callable[[], None], patient: bool) -> dict[int, Any]:
        """Do the work of `call`, and mark the shards that do not answer as absent.

        A shard is given up if its node is gone, if its calls keep failing for `timeout_s`, or if it has not
        answered within `timeout_s`. With `patient`, that last limit does not apply.
        """
        deadline = time.monotonic() + (1e6 if patient else self.timeout_s)  # 1e6 s stands for no limit.
        present = set(self.present())
        refs = {n: self._actors[n].call.remote(*call) for n, call in calls.items() if n in present}
        with suppress(*_UNREACHABLE):
            results = ray.get(list(refs.values()), timeout=min(self.timeout_s, _LOOK_EVERY_S))
            return dict(zip(refs, map(_raise_if_error, results), strict=True))
        answers = {}  # Some shard is slow or gone, so each is now waited for by itself.
        for number, ref in refs.items():
            failing_since = None
            while number not in answers and number not in self._absent:
                try:
                    answers[number] = ray.get(ref, timeout=0.5)
                except _UNREACHABLE as error:
                    now = time.monotonic()
                    is_slow = isinstance(error, exceptions.GetTimeoutError)
                    if failing_since is None and not is_slow:
                        failing_since = now
                    is_late = now > min(deadline, (failing_since or deadline) + self.timeout_s)
                    if is_late or self.node_of[number] not in living_nodes():
                        self._absent[number] = _Absence()
                    elif not is_slow:
                        time.sleep(0.05)
                        retry()
                        ref = self._actors[number].call.remote(*calls[number])
        return {number: _raise_if_error(answer) for number, answer in answers.items()}


# Running functions on the nodes, and finding the node whose disk has each shard


def _on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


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
        refs = [remote.options(scheduling_strategy=_on_node(node)).remote(*rest) for node, *rest in calls]
        results = ray.get(refs)
    except exceptions.RayError as error:
        raise ShardError(EHOSTUNREACH, f"a node could not do its part: {error}") from error
    return list(map(_raise_if_error, results))


def _raise_if_error(result: Any) -> Any:
    """Raise an error of the library that came back as a result. Ray would have wrapped a raised one."""
    if isinstance(result, Error):
        raise result
    return result


def _shards_by_node(nodes: Sequence[str], path: str) -> dict[str, dict[tuple[int, int], str]]:
    """Return what `_shards_here` finds on each of the nodes."""
    return dict(zip(nodes, run_on_nodes(_shards_here, [(node, path) for node in nodes]), strict=True))


def _shards_here(path: str) -> dict[tuple[int, int], str]:
    """Return the version of each shard on this node's disk, by (its number, the count of shards).

    A version is text that tells different copies of a shard apart. It is empty if the shard never had a task.
    """
    versions = {}
    for match in filter(None, map(SHARD_NAME.fullmatch, os.listdir(path) if os.path.isdir(path) else ())):
        with suppress(FileNotFoundError), open(os.path.join(path, match[0], ZARR_JSON), "rb") as file:
            catalog = Catalog.decode(file.read(), os.path.join(path, match[0]))
            version = f"{catalog.uid} {os.fstat(file.fileno()).st_mtime_ns}"
            versions[int(match[1]), int(match[2])] = version if catalog.next_task_id else ""
    return versions


def find_nodes(path: str, count: int | None, nodes: Sequence[str]) -> tuple[list[str | None], bool]:
    """Return each shard's node, and whether any shard has ever had a task.

    `count` is the number of shards. By default it is the stored number, or else one for each of `nodes`. The
    shards of a new buffer are spread over `nodes`. Once any shard has had a task, a shard that is not found
    gets None, since making it anew would hide the loss of its steps.
    """
    seen = _shards_by_node(living_nodes(), path)
    # The shard counts in the directories' names. Shards that never had a task count only if all are such.
    used_counts = {total for shards in seen.values() for (_, total), version in shards.items() if version}
    counts = used_counts or {total for shards in seen.values() for _, total in shards}
    if len(counts | ({count} if count else set())) > 1:
        totals = " and ".join(map(str, counts))
        raise ArgumentError(f"{path} has {totals} shards, and cannot have {count or 'both'}")
    count = count or max(counts, default=len(nodes))
    shard_nodes: list[str | None] = []
    for number in range(count):
        # Nodes that share a disk all see the shard.
        versions = {node: shards[number, count] for node, shards in seen.items() if (number, count) in shards}
        candidates = [node for node, version in versions.items() if version] or list(versions)
        if not candidates and not used_counts:
            candidates = list(nodes)
        if len({versions.get(node) for node in candidates}) > 1:
            raise FormatError(
                f"several nodes have different copies of {path}/{shard_name(number, count)}; move the "
                f"stale ones away. The nodes are {', '.join(candidates)}"
            )
        # Prefer the caller's nodes, and among those the one with the fewest shards so far.
        candidates = [node for node in nodes if node in candidates] or candidates
        shard_nodes.append(min(candidates, key=shard_nodes.count) if candidates else None)
    return shard_nodes, bool(used_counts)
