"""`IdRuns`: an immutable set of whole numbers, such as ids or byte offsets, that is held as its runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids, Mask


class IdRuns:
    """A set of numbers from 0 on. Its size and the cost of its methods go by the number of runs.

    Attributes:
        runs: A row (start, stop) for each run, in ascending order. No two of them touch.
    """

    def __init__(self, runs: Any = ()) -> None:
        """Take rows (start, stop), which may be empty, overlap, and come in any order."""
        rows = np.asarray(runs, np.int64).reshape(-1, 2)
        rows = rows[rows[:, 0] < rows[:, 1]]
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        reach = np.maximum.accumulate(rows[:, 1])
        begins = rows[:, 0] > np.append(-1, reach)[:-1]
        self._starts, self._stops = rows[begins, 0], reach[np.roll(begins, -1)]
        self.runs: Ids = np.stack([self._starts, self._stops], axis=1)
        self._before = np.append(0, np.cumsum(self._stops - self._starts))  # The members of earlier runs.
        self._stops_before = np.append(-1, self._stops)

    @classmethod
    def of_ids(cls, ids: Ids) -> "IdRuns":
        return cls(np.stack([ids, ids + 1], axis=1))

    @classmethod
    def union(cls, sets: Iterable["IdRuns"]) -> "IdRuns":
        return cls(np.concatenate([NO_RUNS.runs, *(each.runs for each in sets)]))

    def __or__(self, other: "IdRuns") -> "IdRuns":
        return IdRuns.union([self, other])

    def __sub__(self, other: "IdRuns") -> "IdRuns":
        stop = int(self._stops_before[-1]) + 1
        return (self.gaps(0, stop) | other).gaps(0, stop)

    def __len__(self) -> int:
        return int(self._before[-1])

    def within(self, start: int, stop: int) -> "IdRuns":
        """Return the members from `start` to before `stop`."""
        rows = slice(self._stops.searchsorted(start, "right"), self._starts.searchsorted(stop))
        return IdRuns(self.runs[rows].clip(start, stop))

    def gaps(self, start: int, stop: int) -> "IdRuns":
        """Return the numbers from `start` to before `stop` that are not members."""
        return IdRuns(np.concatenate([[start], self.within(start, stop).runs.ravel(), [stop]]))

    def contains(self, ids: Ids) -> Mask:
        return np.asarray(self._starts.searchsorted(ids, "right") > self._stops.searchsorted(ids, "right"))

    def mask(self, start: int, stop: int) -> Mask:
        """Return whether each number from `start` to before `stop` is a member."""
        lengths = np.diff(np.concatenate([[start], self.within(start, stop).runs.ravel(), [stop]]))
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)

    def members(self) -> Ids:
        """Return all members, in ascending order."""
        offsets: Ids = np.repeat(self._starts - self._before[:-1], self._stops - self._starts)
        return offsets + np.arange(len(self))

    def at(self, ranks: Ids) -> Ids:
        """Number the members from 0 on, and return those that have these ranks."""
        runs = self._before.searchsorted(ranks, "right") - 1
        return np.asarray(self._starts[runs] + ranks - self._before[runs])

    def count(self, start: int, stop: int) -> int:
        """Count the members from `start` to before `stop`."""
        return int(np.diff(self.count_below(np.array([start, stop])))[0]) if len(self.runs) else 0

    def count_below(self, ids: Ids) -> Ids:
        """Count the members below each of the numbers."""
        begun = self._starts.searchsorted(ids)
        unreached = np.maximum(self._stops_before[begun] - ids, 0)
        return np.asarray(self._before[begun] - unreached)

    def next_other(self, id: int) -> int:
        """Return the lowest number from `id` on that is not a member."""
        return max(id, int(self._stops_before[self._starts.searchsorted(id, "right")]))

    def others_at(self, ranks: Ids) -> Ids:
        """Number all that are not members from 0 on, and return those that have these ranks."""
        return np.asarray(
            ranks + self._before[(self._starts - self._before[:-1]).searchsorted(ranks, "right")]
        )


NO_RUNS = IdRuns()
