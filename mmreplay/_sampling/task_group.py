"""Many tasks that are drawn from as one, at a cost that follows the batch and hardly their number."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, overload

import numpy as np

from mmreplay._sampling.steps import Steps, StepSet
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.retries import StaleRead

_OPTIONS_KEPT = 8


class TaskGroup(Sequence[Steps]):
    """Some tasks with steps, and their stored ranges as one call has found them."""

    def __init__(
        self, tasks: Sequence[Steps], starts: Ids, stops: Ids, checked: list[tuple[Any, Any]]
    ) -> None:
        self._tasks, self.starts, self.stops = tasks, starts, stops
        self._checked = checked

    partial: Mapping[int, StepSet] = MappingProxyType({})  # Of those that have discards, by their indices.

    def find_discards(self, doubtful: list[int]) -> None:
        """Their ranges are read again afterwards, since a discard goes once its steps are evicted."""
        self.partial = {i: members for i in doubtful if (members := self[i].undiscarded()) is not None}
        self.starts, self.stops = self.starts.copy(), self.stops.copy()
        for i in doubtful:
            self.starts[i], self.stops[i] = start, stop = self[i].bounds()
            if start == stop:
                raise StaleRead

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> Steps: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Steps]: ...
    def __getitem__(self, index: int | slice) -> Steps | Sequence[Steps]:
        return self._tasks[index]

    def recall(self, options: object) -> Any:
        """What an earlier call with these options has found out about the same tasks, or None."""
        return next((found for known, found in self._checked if known == options), None)

    def remember(self, options: object, found: Any) -> None:
        self._checked[:] = [(options, found), *self._checked[: _OPTIONS_KEPT - 1]]


class TaskGroups:
    """Gives the `TaskGroup` among the same tasks, call after call. Safe between threads."""

    def __init__(self, tasks: Sequence[Steps]) -> None:
        self._tasks = tasks
        self._last: tuple[bytes, list[Steps], list[tuple[Any, Any]]] = b"", [], []

    def now(self, starts: Ids, stops: Ids, may_have_discards: Mask | None) -> TaskGroup:
        has_steps, last = starts < stops, self._last
        if last[0] != has_steps.tobytes():
            filled = [self._tasks[i] for i in np.flatnonzero(has_steps).tolist()]
            self._last = last = has_steps.tobytes(), filled, []
        if len(last[1]) < len(starts):
            starts, stops = starts[has_steps], stops[has_steps]
        crowd = TaskGroup(last[1], starts, stops, last[2])
        if may_have_discards is not None:
            crowd.find_discards(np.flatnonzero(may_have_discards[has_steps]).tolist())
        return crowd
