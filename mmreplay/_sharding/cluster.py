"""The contract of a cluster, which carries a client's calls to the shards, and the ids of its steps.

A step's *local id* is its id in its shard's own buffer. Its id in the sharded task has the local id in the
low 48 bits, and the shard's number in the bits above.
"""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from errno import EHOSTUNREACH
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay.errors import IdError, ShardError, StorageWarning

STEP_BITS = 48
MAX_SHARDS = 4096

Call = tuple[Any, ...]
"""The name of a method of `Shard`, followed by its arguments."""


def shard_name(number: int, count: int) -> str:
    """Return the name of a shard's directory."""
    return f"shard-{number}-of-{count}"


class Cluster(ABC):
    """One client's connection to the shards. Threads can share it, and it pickles for other clients.

    A shard must get its calls one at a time, and those of one client in the order in which they were made.
    """

    def __init__(self, path: str, nodes: list[str | None], sync_every: float | None, strict: bool) -> None:
        self.path = path
        self.node_of = nodes  # Each shard's node, by the shard's number. None if the shard was not found.
        self.count = len(nodes)
        self.sync_every = sync_every
        self.strict = strict  # Whether a missing shard fails every call, and not only those that need it.
        self.closed = False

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
        self, calls: Mapping[int, Call] | Call, *, of_all: bool = False, patient: bool = False
    ) -> dict[int, Any]:
        """Do as `call` does, and report the shards that do not answer. A single `Call` goes to every shard.

        A missing shard raises a `ShardError` if `of_all` is set, if the cluster is strict, or if no shard is
        left. Otherwise it causes a warning. With `of_all`, no call is sent if a shard is known to be missing.
        """
        calls = calls if isinstance(calls, Mapping) else dict.fromkeys(range(self.count), calls)
        missing = calls.keys() - self.present() if of_all else set()
        if missing:
            raise self.error(missing)
        answers = self.call(calls, patient=patient)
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


def join_ids(shard: int, local_ids: Ids) -> Ids:
    """Turn a shard's local ids into ids of the sharded task. Padding stays -1."""
    return np.where(local_ids < 0, -1, local_ids | (shard << STEP_BITS))


def split_ids(ids: Ids) -> tuple[Ids, Ids]:
    """Return the shard of each id, and its id in that shard. Both are -1 for padding."""
    return ids >> STEP_BITS, np.where(ids < 0, -1, ids & ((1 << STEP_BITS) - 1))
