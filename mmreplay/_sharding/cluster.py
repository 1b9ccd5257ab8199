"""The contract of a cluster, which carries a client's calls to the shards, and the ids of its steps.

A step's *local id* is its id in its shard's own buffer. Its id in the sharded task has the local id in the
low 48 bits, and the shard's number in the bits above.
"""

import math
import os
import re
import threading
import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from errno import EHOSTUNREACH
from typing import Any, TypeVar

import numpy as np

from mmreplay._api.open_episodes import WriterRegistry
from mmreplay._sharding.timeline import Timeline, TimelineEnded
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import attempts
from mmreplay.errors import Error, IdError, ShardError, StorageError, StorageWarning

_T = TypeVar("_T")

STEP_BITS = 48
MAX_SHARDS = 4096
SHARD_NAME = re.compile(r"shard-(\d{1,4})-of-(\d{1,4})", re.ASCII)  # It matches what `shard_name` returns.

Call = tuple[Any, ...]
"""The name of a method of `Shard`, followed by its arguments."""


def shard_name(number: int, count: int) -> str:
    """Return the name of a shard's directory."""
    return f"shard-{number}-of-{count}"


class Cluster(ABC):
    """One client's connection to the shards. Threads can share it, and it pickles for other clients.

    A shard must get its calls one at a time, and those of one client in the order in which they were made.
    """

    lease_s = 0.25
    """For so long after a shard has answered, a client may take its timeline for the present one.

    A rewind waits this long before it returns. So a client need not ask before each `add` or batch.
    """

    def __init__(self, path: str, nodes: list[str | None], sync_every: float | None, strict: bool) -> None:
        self.path = path
        self.node_of = nodes  # Each shard's node, by the shard's number. None if the shard was not found.
        self.count = len(nodes)
        self.sync_every = sync_every
        self.strict = strict  # Whether a missing shard fails every call, and not only those that need it.
        self.closed = False
        self.timeline = Timeline()  # The latest that this client has heard of.
        self._begin_as_client()

    def _begin_as_client(self) -> None:
        """Set what a copy does not take over."""
        cluster = weakref.proxy(self)
        self.writers = WriterRegistry(lambda: cluster.timeline.number)
        self._confirmed_at = -math.inf  # When the last call was sent that was answered in `timeline`.
        self._timeline_lock = threading.Lock()
        self._pinned = threading.local()  # Its `timeline` is set while a thread is in `in_one_timeline`.

    def __getstate__(self) -> dict[str, Any]:
        own = ("writers", "_confirmed_at", "_timeline_lock", "_pinned")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin_as_client()

    @abstractmethod
    def present(self) -> list[int]:
        """Return the numbers of the shards that are not known to be missing."""

    @abstractmethod
    def own_node(self) -> str:
        """Return the node that this process runs on."""

    @abstractmethod
    def call(
        self, calls: Mapping[int, Call], retry: Callable[[], None] = lambda: None, patient: bool = False
    ) -> dict[int, Any]:
        """Send each shard its call, and return the results of the shards that answer, by shard number.

        An error that a shard returns is raised. A shard that is restarting is waited for, up to a timeout;
        with `patient`, a busy one is waited for longer. After a restart, `retry` is called and the call is
        made again. So every call must be safe to make twice.
        """

    @abstractmethod
    def stop(self) -> None:
        """Stop the shards' processes, for all clients."""

    def directory(self, number: int) -> str:
        return os.path.join(self.path, shard_name(number, self.count))

    def ids_by_shard(self, ids: Ids, *, allow_padding: bool = True) -> dict[int, tuple[Ids, Ids]]:
        """Group ids by shard. Each shard that has some gets (their indices in `ids`, their local ids).

        The padding id -1 is left out, or refused without `allow_padding`. An id that names no shard raises an
        `IdError`.
        """
        shards, local_ids = split_ids(ids)
        is_wrong = (ids < (-1 if allow_padding else 0)) | (shards >= self.count)
        if is_wrong.any():
            raise IdError(f"step {ids[is_wrong][0]} does not exist; the buffer has {self.count} shards")
        indices = {shard: np.flatnonzero(shards == shard) for shard in set(shards[shards >= 0].tolist())}
        return {shard: (rows, local_ids[rows]) for shard, rows in indices.items()}

    def ask(
        self,
        calls: Mapping[int, Call] | Call,
        *,
        of_all: bool = False,
        patient: bool = False,
        in_any_timeline: bool = False,
    ) -> dict[int, Any]:
        """Do as `call` does, and report the shards that do not answer. A single `Call` goes to every shard.

        A missing shard raises a `ShardError` if `of_all` is set, if the cluster is strict, or if no shard is
        left. Otherwise it causes a warning. With `of_all`, no call is sent if a shard is known to be missing.

        All answers come from one timeline, unless the calls are fit to be made `in_any_timeline`.
        """
        calls = calls if isinstance(calls, Mapping) else dict.fromkeys(range(self.count), calls)
        missing = calls.keys() - self.present() if of_all else set()
        if missing:
            raise self.error(missing)
        if in_any_timeline:
            answers = self.call(calls, patient=patient)
        else:
            answers = self.in_one_timeline(lambda: self.call_in(self.own_timeline(), calls, patient=patient))
        if missing := calls.keys() - answers.keys():
            if self.strict or of_all or not self.present():
                raise self.error(missing)
            warnings.warn(f"{self.error(missing).strerror}; the others go on", StorageWarning, stacklevel=2)
        return answers

    def error(self, missing: Iterable[int], consequence: str = "") -> ShardError:
        """Return the error for shards that cannot be reached. `consequence` is appended to its message."""
        numbers = sorted(missing)
        which = f"shard {numbers[0]}" if len(numbers) == 1 else f"shards {', '.join(map(str, numbers))}"
        return ShardError(EHOSTUNREACH, f"{which} of {self.path} cannot be reached{consequence}")

    # Timelines

    def in_one_timeline(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(*arguments)`. If a rewind comes between its calls of `ask`, call it again."""
        if getattr(self._pinned, "timeline", None) is not None:
            return function(*arguments)
        try:
            for _ in attempts():
                self._pinned.timeline = self.timeline
                with suppress(TimelineEnded):
                    return function(*arguments)
        finally:
            self._pinned.timeline = None
        raise StorageError(f"{self.path} is rewound faster than this call can finish")

    def own_timeline(self) -> Timeline:
        """Return the timeline in which this thread's calls are made."""
        return getattr(self._pinned, "timeline", None) or self.timeline

    def call_in(
        self,
        timeline: Timeline,
        calls: Mapping[int, Call],
        retry: Callable[[], None] = lambda: None,
        patient: bool = False,
    ) -> dict[int, Any]:
        """Do as `call` does, in that timeline. Raise `TimelineEnded` if a later one has begun.

        A shard that is behind first finishes its rewind, and the calls are then made again.
        """
        calls = {number: ("call_in", timeline.number, *call) for number, call in calls.items()}
        while self.timeline == timeline:
            sent_at = time.monotonic()
            answers = self.call(calls, retry, patient)
            others = {number: each for number, each in answers.items() if isinstance(each, Timeline)}
            if not others:
                if answers:
                    self._confirmed_at = sent_at
                return answers
            if max(others.values()).number > timeline.number:
                with suppress(StorageError):  # A shard that cannot finish fails only the calls that need it.
                    self.finish_rewind(max(others.values()))
            else:
                self.call(dict.fromkeys(others, ("follow", timeline)), patient=True)
        raise TimelineEnded

    def finish_rewind(self, timeline: Timeline) -> None:
        """Enter a timeline that has been decided, and have all shards do so. Each must answer."""
        with self._timeline_lock:
            if timeline.number > self.timeline.number:
                self.timeline = timeline
        answers = self.call(dict.fromkeys(range(self.count), ("follow", timeline)), patient=True)
        if missing := range(self.count) - answers.keys():
            raise self.error(missing)

    def catch_up(self) -> Timeline:
        """Bring this client and the shards that answer into the latest timeline, and return that."""
        calls = dict.fromkeys(range(self.count), ("node",))
        self.in_one_timeline(lambda: self.call_in(self.own_timeline(), calls, patient=True))
        return self.timeline

    def present_timeline(self, shard: int | None = None) -> Timeline:
        """Return a timeline that counts every rewind that has returned. It seldom needs a call.

        If it does, it asks that shard, or another if that is missing. A failure is left for a later call.
        """
        if time.monotonic() - self._confirmed_at >= self.lease_s:
            with suppress(Error, TimelineEnded):
                for number in sorted(self.present(), key=lambda number: number != shard):
                    if self.call_in(self.timeline, {number: ("node",)}):
                        break
        return self.timeline


def join_ids(shard: int, local_ids: Ids) -> Ids:
    """Turn a shard's local ids into ids of the sharded task. Padding stays -1."""
    return np.where(local_ids < 0, -1, local_ids | (shard << STEP_BITS))


def split_ids(ids: Ids) -> tuple[Ids, Ids]:
    """Return the shard of each id, and its id in that shard. Both are -1 for padding."""
    return ids >> STEP_BITS, np.where(ids < 0, -1, ids & ((1 << STEP_BITS) - 1))


def call_all(calls: list[Callable[[], object]]) -> None:
    """Make all the calls even if some fail, and then raise the first failure."""
    failures = []
    for call in calls:
        try:
            call()
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
