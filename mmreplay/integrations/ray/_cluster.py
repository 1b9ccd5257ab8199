"""The cluster whose shards are Ray's actors. It calls them through restarts and the loss of nodes."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from errno import EIO
from typing import Any

import ray
from ray import exceptions

from mmreplay._sharding.cluster import Call, Cluster, shard_name
from mmreplay._sharding.shard import Shard
from mmreplay.errors import ClosedError, ShardError
from mmreplay.integrations.ray._nodes import living_nodes, on_node, raise_if_error, run_on_nodes, shards_here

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


@dataclass
class _Absence:
    """What is known of a missing shard."""

    ping: Any = None  # A call that is under way, to see whether it is back.
    looked_at: float = field(default_factory=time.monotonic)


class RayCluster(Cluster):
    """One client's way to the actors. It pickles as its settings and the actors' handles."""

    def __init__(
        self, path: str, homes: list[str | None], sync_every: float | None, strict: bool, timeout_s: float
    ) -> None:
        super().__init__(path, homes, sync_every, strict)
        self.timeout_s = timeout_s
        self._known_nodes = set(living_nodes())
        self._actors: list[Any] = [home and self._actor(number, home) for number, home in enumerate(homes)]
        self._absent = {number: _Absence() for number, home in enumerate(homes) if home is None}

    def __getstate__(self) -> dict[str, Any]:
        """Have the copy look for the missing shards at its first call."""
        return {**vars(self), "_absent": {number: _Absence(None, -math.inf) for number in list(self._absent)}}

    def own_node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def _name(self, number: int) -> str:
        return f"{shard_name(number, self.count)}-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]}"

    def _actor(self, number: int, node: str) -> Any:
        """Find or start a shard's actor. It is detached, so that it outlives the client that starts it."""
        actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1)(Shard)
        configured = actor_class.options(
            name=self._name(number),
            namespace=_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            scheduling_strategy=on_node(node),
        )
        return configured.remote(self.directory(number), number, self.sync_every, node)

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
                    self.homes[number] = node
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
        if self.homes[number] in nodes:
            return
        new = [node for node in nodes if node not in self._known_nodes]
        with suppress(ShardError):
            shards = run_on_nodes(shards_here, [(node, self.path) for node in new])
            for node, found in zip(new, shards, strict=True):
                if (number, self.count) in found:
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
        deadline = time.monotonic() + (1e6 if patient else self.timeout_s)
        present = set(self.present())
        refs = {n: self._actors[n].call.remote(*call) for n, call in calls.items() if n in present}
        with suppress(*_UNREACHABLE):
            results = ray.get(list(refs.values()), timeout=min(self.timeout_s, _LOOK_EVERY_S))
            return dict(zip(refs, map(raise_if_error, results), strict=True))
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
                    if is_late or self.homes[number] not in living_nodes():
                        self._absent[number] = _Absence()
                    elif not is_slow:
                        time.sleep(0.05)
                        retry()
                        ref = self._actors[number].call.remote(*calls[number])
        return {number: raise_if_error(answer) for number, answer in answers.items()}
