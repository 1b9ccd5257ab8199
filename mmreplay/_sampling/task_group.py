"""Drawing from many tasks together, at a cost that hardly grows with the number of tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay._sampling.steps import Steps, StepSet
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.retries import StaleRead

_OPTIONS_KEPT = 8  # The cache holds the results for this many different sets of options.

_Cache = list[tuple[Any, Any]]
"""Pairs of a call's options and what that call found out about some tasks, newest first."""


class TaskGroup(Sequence[Steps]):
    """The tasks of a buffer that have steps, and their stored ranges as one call has found them."""

    def __init__(self, tasks: Sequence[Steps], starts: Ids, stops: Ids, cache: _Cache) -> None:
        self._tasks, self.starts, self.stops = tasks, starts, stops
        self._cache = cache  # All groups of the same tasks share it.
        self.step_sets: dict[int, StepSet] = {}  # The undiscarded steps of tasks with discards, by index.

    def find_discards(self, indices: list[int]) -> None:
        """Fill in `step_sets` for the tasks that may have discards.

        Their ranges are read again afterwards, since a discard is forgotten once its steps are evicted.
        """
        self.starts, self.stops = self.starts.copy(), self.stops.copy()
        for index in indices:
            step_set = self[index].undiscarded()
            if step_set is not None:
                self.step_sets[index] = step_set
        for index in indices:
            start, stop = self[index].bounds()
            if start == stop:
                raise StaleRead
            self.starts[index], self.stops[index] = start, stop

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: Any) -> Any:
        return self._tasks[index]

    def recall(self, options: object) -> Any:
        """Return what an earlier call with these options has found out about the same tasks, or None."""
        return next((result for key, result in self._cache if key == options), None)

    def remember(self, options: object, result: Any) -> None:
        """Keep a result for `recall`, until the set of tasks changes or newer results displace it."""
        self._cache[:] = [(options, result), *self._cache[: _OPTIONS_KEPT - 1]]


class TaskGroups:
    """Makes a buffer's `TaskGroup` for each call, and reuses what it can. Threads can share it."""

    def __init__(self, tasks: Sequence[Steps]) -> None:
        self._tasks = tasks
        # Which tasks had steps at the last call, as the bytes of a mask; those tasks; and their cache.
        self._last: tuple[bytes, list[Steps], _Cache] = b"", [], []

    def now(self, starts: Ids, stops: Ids, may_have_discards: Mask | None) -> TaskGroup:
        """Return the group of the tasks that have steps, given the stored range of every task."""
        has_steps = starts < stops
        mask, tasks, cache = self._last
        if mask != has_steps.tobytes():
            tasks, cache = [self._tasks[index] for index in np.flatnonzero(has_steps).tolist()], []
            self._last = has_steps.tobytes(), tasks, cache
        if len(tasks) < len(starts):
            starts, stops = starts[has_steps], stops[has_steps]
        group = TaskGroup(tasks, starts, stops, cache)
        if may_have_discards is not None:
            group.find_discards(np.flatnonzero(may_have_discards[has_steps]).tolist())
        return group
