"""The contract of a cluster, which carries a client's calls to the shards."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from errno import EHOSTUNREACH
from typing import Any

from mmreplay.errors import ShardError, StorageWarning

Call = tuple[Any, ...]
"""The name of a method of `Shard`, followed by its arguments."""


def shard_name(number: int, count: int) -> str:
    """Return the name of a shard's directory."""
    return f"shard-{number}-of-{count}"


class Cluster(ABC):
    """One client's way to the shards of a buffer. Threads can share it, and it pickles for other clients.

    A shard must get its calls one at a time, and those of one client in their order.
    """

    def __init__(self, path: str, homes: list[str | None], sync_every: float | None, strict: bool) -> None:
        self.path = path
        self.homes = homes  # Each shard's node, or None if it was not found.
        self.count = len(homes)
        self.sync_every = sync_every
        self.strict = strict  # Whether a missing shard is an error for every call, and not only for some.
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
        """Make a call of each of those shards, and return the results of the ones that answer.

        An error that a shard returns is raised. A shard that is restarting is waited for, up to a timeout;
        with `patient`, a busy one is waited for longer. After a restart, `retry` is called and the call is
        made again, so it must bear repeating.
        """

    @abstractmethod
    def stop(self) -> None:
        """End the shards, for all clients."""

    def directory(self, number: int) -> str:
        return os.path.join(self.path, shard_name(number, self.count))

    def ask(
        self, calls: Mapping[int, Call] | Call, *, of_all: bool = False, patient: bool = False
    ) -> dict[int, Any]:
        """Like `call`, but one call goes to every shard, and shards that do not answer are reported.

        They cause a `ShardError` with `of_all`, if the cluster is strict or if no shard is left, and
        otherwise a warning.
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
        """Return the error that says that those shards cannot be reached."""
        numbers = sorted(missing)
        which = f"shard {numbers[0]}" if len(numbers) == 1 else f"shards {', '.join(map(str, numbers))}"
        return ShardError(EHOSTUNREACH, f"{which} of {self.path} cannot be reached{consequence}")
