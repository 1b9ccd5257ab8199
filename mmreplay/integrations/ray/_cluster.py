"""Finding the shards, and calling them through restarts and the loss of nodes."""

import hashlib
import math
import os
import re
import time
import warnings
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
from mmreplay.errors import ArgumentError, ClosedError, Error, FormatError, ShardError, StorageWarning
from mmreplay.integrations.ray._shard import Shard

SHARD_NAME = re.compile(r"shard-(\d{1,4})-of-(\d{1,4})", re.ASCII)
_NAMESPACE = "mmreplay"
_LOOK_EVERY_S = 2.0
_UNREACHABLE = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.GetTimeoutError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)

Call = tuple[Any, ...]
"""A method of `Shard`, and its arguments."""


def shard_name(number: int, count: int) -> str:
    return f"shard-{number}-of-{count}"


def living_nodes() -> list[str]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return sorted(node["NodeID"] for node in nodes if node["Alive"])


def on_nodes(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """`function(*arguments)` for each (node, *arguments), all at once."""

    def run(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Error as error:
            return error

    remote = ray.remote(num_cpus=0)(run)
    try:
        results = ray.get(
            [remote.options(scheduling_strategy=_at(node)).remote(*rest) for node, *rest in calls]
        )
    except exceptions.RayError as error:
        raise ShardError(EHOSTUNREACH, f"a node could not do its part: {error}") from error
    return list(map(_raised, results))


def _at(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _raised(result: Any) -> Any:
    if isinstance(result, Error):
        raise result
    return result


def shards_here(path: str) -> dict[tuple[int, int], str]:
    """By (number, count), a mark of each shard on this node's disk; empty if it never had a task."""
    found = {}
    for match in filter(None, map(SHARD_NAME.fullmatch, os.listdir(path) if os.path.isdir(path) else ())):
        with suppress(FileNotFoundError), open(os.path.join(path, match[0], ZARR_JSON), "rb") as file:
            catalog = Catalog.decode(file.read(), os.path.join(path, match[0]))
            mark = f"{catalog.uid} {os.fstat(file.fileno()).st_mtime_ns}"
            found[int(match[1]), int(match[2])] = mark if catalog.next_task_id else ""
    return found


def place(path: str, count: int | None, nodes: Sequence[str]) -> tuple[list[str | None], bool]:
    """(each shard's node, whether any holds data). If so, a shard that is not found has no node."""
    everywhere = living_nodes()
    seen = dict(zip(everywhere, on_nodes(shards_here, [(node, path) for node in everywhere]), strict=True))
    used = {stored for found in seen.values() for (_, stored), mark in found.items() if mark}
    counts = used or {stored for found in seen.values() for _, stored in found}
    if len(counts | ({count} if count else set())) > 1:
        stored = " and ".join(map(str, counts))
        raise ArgumentError(f"{path} has {stored} shards, and cannot have {count or 'both'}")
    count = count or max(counts, default=len(nodes))
    homes: list[str | None] = []
    for number in range(count):
        # Nodes that share a disk all see it.
        marks = {node: found[number, count] for node, found in seen.items() if (number, count) in found}
        able = [node for node, mark in marks.items() if mark] or list(marks) or ([] if used else list(nodes))
        if len({marks.get(node) for node in able}) > 1:
            raise FormatError(
                f"several nodes have different copies of {path}/{shard_name(number, count)}; move the "
                f"stale ones away. The nodes are {', '.join(able)}"
            )
        able = [node for node in nodes if node in able] or able
        homes.append(min(able, key=homes.count) if able else None)
    return homes, bool(used)


@dataclass
class _Absence:
    ping: Any = None
    looked_at: float = field(default_factory=time.monotonic)


class Cluster:
    """One client's view. Safe between threads; it pickles as its settings and the actors' handles."""

    def __init__(
        self, path: str, homes: list[str | None], sync_every: float | None, strict: bool, timeout_s: float
    ) -> None:
        self.path, self.homes, self.count = path, homes, len(homes)
        self.sync_every, self.strict, self.timeout_s = sync_every, strict, timeout_s
        self.closed = False
        self._known_nodes = set(living_nodes())
        self._actors: list[Any] = [home and self._actor(number, home) for number, home in enumerate(homes)]
        self._absent = {number: _Absence() for number, home in enumerate(homes) if home is None}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_absent": {number: _Absence(None, -math.inf) for number in list(self._absent)}}

    def directory(self, number: int) -> str:
        return os.path.join(self.path, shard_name(number, self.count))

    def _name(self, number: int) -> str:
        return f"{shard_name(number, self.count)}-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]}"

    def _actor(self, number: int, node: str) -> Any:
        """Detached, so that it does not die with the client that happened to start it."""
        options = {
            "name": self._name(number),
            "namespace": _NAMESPACE,
            "lifetime": "detached",
            "get_if_exists": True,
        }
        kind: Any = ray.remote(num_cpus=0, max_restarts=-1)(Shard)
        return kind.options(**options, scheduling_strategy=_at(node)).remote(
            self.directory(number), number, self.sync_every
        )

    def stop(self) -> None:
        for number, actor in enumerate(self._actors) if ray.is_initialized() else ():
            with suppress(ValueError):  # Another client may have started a newer one.
                actor = ray.get_actor(self._name(number), _NAMESPACE)
            if actor:
                ray.kill(actor)

    # Who is there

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
        wait_s = 0.0
        if absence.ping is None and time.monotonic() - absence.looked_at > _LOOK_EVERY_S:
            self._look_for(number)
            absence.ping = self._actors[number] and self._actors[number].call.remote("node")
            absence.looked_at, wait_s = time.monotonic(), 0.5
        if (ping := absence.ping) is not None and ray.wait([ping], timeout=wait_s)[0]:
            absence.ping = None
            with suppress(*_UNREACHABLE):
                if isinstance(node := ray.get(ping), str):
                    self.homes[number] = node
                    return True
        return False

    def _look_for(self, number: int) -> None:
        """A node that comes back has a new id, and Ray does not restart its actors."""
        with suppress(ValueError):
            self._actors[number] = ray.get_actor(self._name(number), _NAMESPACE)
            return
        if self.homes[number] not in (nodes := living_nodes()):
            new = [node for node in nodes if node not in self._known_nodes]
            with suppress(ShardError):
                for node, found in zip(
                    new, on_nodes(shards_here, [(node, self.path) for node in new]), strict=True
                ):
                    if (number, self.count) in found:
                        self._actors[number] = self._actor(number, node)
                        return

    # Calls

    def call(
        self, calls: Mapping[int, Call], retry: Callable[[], None] = lambda: None, patient: bool = False
    ) -> dict[int, Any]:
        """The results of the shards that answer. A call may be made again, so it must bear repeating.

        A shard that is restarting is waited for, up to the timeout; with `patient`, a busy one for longer.
        """
        try:
            return self._call(calls, retry, patient)
        except exceptions.RayError as error:
            raise ShardError(EIO, f"a call to the shards of {self.path} failed: {error}") from error

    def _call(self, calls: Mapping[int, Call], retry: Callable[[], None], patient: bool) -> dict[int, Any]:
        deadline = time.monotonic() + (1e6 if patient else self.timeout_s)
        present = set(self.present())
        refs = {n: self._actors[n].call.remote(*call) for n, call in calls.items() if n in present}
        with suppress(*_UNREACHABLE):
            results = ray.get(list(refs.values()), timeout=min(self.timeout_s, _LOOK_EVERY_S))
            return dict(zip(refs, map(_raised, results), strict=True))
        answers = {}
        for number, ref in refs.items():
            failing_since = None
            while number not in answers and number not in self._absent:
                try:
                    answers[number] = ray.get(ref, timeout=0.5)
                except _UNREACHABLE as error:
                    is_slow, now = isinstance(error, exceptions.GetTimeoutError), time.monotonic()
                    failing_since = failing_since or (None if is_slow else now)
                    is_late = now > min(deadline, (failing_since or deadline) + self.timeout_s)
                    if is_late or self.homes[number] not in living_nodes():
                        self._absent[number] = _Absence()
                    elif not is_slow:
                        time.sleep(0.05)
                        retry()
                        ref = self._actors[number].call.remote(*calls[number])
        return {number: _raised(answer) for number, answer in answers.items()}

    def ask(
        self, calls: Mapping[int, Call] | Call, *, of_all: bool = False, patient: bool = False
    ) -> dict[int, Any]:
        """Like `call`, of every shard by default. It warns of those that do not answer, or fails."""
        calls = calls if isinstance(calls, Mapping) else dict.fromkeys(range(self.count), calls)
        if of_all and (missing := calls.keys() - self.present()):
            raise self.error(sorted(missing))
        answers = self.call(calls, patient=patient)
        if missing := calls.keys() - answers.keys():
            if self.strict or of_all or not self.present():
                raise self.error(sorted(missing))
            warnings.warn(
                f"{self.error(sorted(missing)).strerror}; the others go on", StorageWarning, stacklevel=2
            )
        return answers

    def error(self, numbers: Sequence[int], consequence: str = "") -> ShardError:
        which = f"shard {numbers[0]}" if len(numbers) == 1 else f"shards {', '.join(map(str, numbers))}"
        return ShardError(EHOSTUNREACH, f"{which} of {self.path} cannot be reached{consequence}")
