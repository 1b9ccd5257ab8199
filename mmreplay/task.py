"""A task: one log of steps with its own fields and capacity."""

import copy
import time
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._kernel import core
from mmreplay.arguments import Array, Batch, Ids, nest, real_number, whole_number
from mmreplay.errors import ArgumentError, WaitTimeoutError
from mmreplay.handles import TaskHandle
from mmreplay.sampling import batch
from mmreplay.sampling.batch import FieldNames
from mmreplay.steps import merged
from mmreplay.storage.episodes import list_episodes
from mmreplay.storage.names import escape
from mmreplay.writer import Writer

MAX_BATCH = 2**40
_LONGEST_NAP_S = 0.02


class Task:
    """The steps with ids from `start` to `stop`, whichever process wrote them. Made by `Buffer.task`.

    Safe between threads and across `fork`; it pickles as its buffer's path and mode. `add`, `extend` and
    `end_episode` write one stream: for several environments or threads, see `writer`.
    """

    def __init__(self, handle: TaskHandle) -> None:
        self._handle = handle
        self._writer = Writer(handle)

    # What it is

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def id(self) -> int:
        """A small integer that the buffer never gives to another task."""
        return self._handle.id

    @property
    def start(self) -> int:
        """The id of the oldest stored step."""
        return self._handle.log().cursor.window()[0]

    @property
    def stop(self) -> int:
        """The id that the next step will get: the number of steps ever added."""
        return self._handle.log().cursor.window()[1]

    def __len__(self) -> int:
        start, stop = self._handle.log().cursor.window()
        return stop - start

    def __bool__(self) -> bool:
        """True even when empty, so that `task or other` means what it seems to."""
        return True

    @property
    def capacity(self) -> int | None:
        return self._handle.log().capacity

    @property
    def fields(self) -> dict[str, Any]:
        """The fields, nested like a step. Empty until they are declared or inferred."""
        return nest(self._handle.log().fields.items())

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attrs that the task was created with."""
        return copy.deepcopy(self._handle.log().attrs)

    def disk_bytes(self) -> int:
        """The disk space that the task's files take."""
        self._handle.log()
        return self._handle.handle.store.root.disk_bytes(escape(self.name))

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> int:
        """Store one step, given as a mapping or as keywords, and return its id."""
        return self._writer._add_one(values if step is None else merged(step, values))

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps of one environment, given along axis 0, all or none. Returns their ids."""
        return self._writer.extend(steps, **values)

    def end_episode(self) -> None:
        """End the open episode, if any, without a flag in the data."""
        self._writer.end_episode()

    def writer(self, num_envs: int | None = None, *, cut_on_jump: bool = False) -> Writer:
        """A further stream with its own open episode; with `num_envs`, one for each environment.

        With `cut_on_jump`, an `obs` that differs from its stream's last `next_obs` starts a new episode.
        """
        self._handle.refresh(writing=True)
        return Writer(self._handle, num_envs, cut_on_jump)

    def resize(self, capacity: int | None) -> None:
        """Keep the newest `capacity` steps from now on; None keeps all. Evicted steps do not come back."""
        capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        self._handle.handle.store.resize(self.name, self.id, capacity)

    def clear(self) -> None:
        """Evict every step. Ids go on from `stop`."""
        self._handle.handle.store.clear(self.name, self.id)

    # Reading

    def sample(self, n: int, *, fields: FieldNames = None, out: Batch | None = None) -> Batch:
        """Draw `n` steps, uniformly and with replacement: an (n, *shape) array for each field, and "ids".

        `fields` limits the batch to some fields. `out` is an earlier batch to fill instead of a new one.
        """
        handle = self._handle
        if fields is out is None and type(n) is int and 0 <= n < MAX_BATCH:
            # The commonest call goes straight to the kernel. Whatever is amiss, the long way sorts out.
            try:
                if (plain := handle.last_log.everything.sample(handle.handle.random, n)) is not None:
                    return plain
            except core.Moved:
                pass
        count = whole_number("n", n, 0, MAX_BATCH)
        return handle.reading(batch.sample, handle.handle.random, count, batch.checked_names(fields), out)

    def read(self, ids: ArrayLike | None = None, *, fields: FieldNames = None) -> Batch:
        """The steps with those ids, in their shape; without `ids`, all stored steps, oldest first."""
        if ids is None:
            return self._handle.reading(batch.read_window, batch.checked_names(fields))
        return self._handle.reading(batch.read, batch.checked_ids(ids), batch.checked_names(fields))

    def episodes(self) -> dict[str, Array]:
        """The ended, wholly stored episodes: arrays "first_ids", "lengths", "returns" and "terminated"."""
        return self._handle.reading(list_episodes)

    def wait(self, min_steps: int, timeout: float | None = None) -> None:
        """Block until `min_steps` steps are stored. Raises a TimeoutError after `timeout` seconds."""
        min_steps = whole_number("min_steps", min_steps, 0)
        deadline = None if timeout is None else time.monotonic() + real_number("timeout", timeout, 0)
        nap_s = 1e-4
        while (stored := len(self)) < min_steps:
            if (capacity := self.capacity) is not None and capacity < min_steps:
                raise ArgumentError(
                    f"task {self.name!r} has a capacity of {capacity}, so it never holds {min_steps} steps"
                )
            if deadline is not None and time.monotonic() >= deadline:
                raise WaitTimeoutError(
                    f"task {self.name!r} has {stored} of {min_steps} steps after {timeout} seconds"
                )
            time.sleep(nap_s)
            nap_s = min(2 * nap_s, _LONGEST_NAP_S)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self._handle,)

    def __repr__(self) -> str:
        return f"<mmreplay.Task {self.name!r} in {self._handle.handle.path}>"
