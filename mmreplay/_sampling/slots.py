"""Slots, which are what a pick draws.

A slot is a place where a view's window may start. For most views it is simply a step's id. If windows may
overhang an episode's beginning by up to `before` steps, each step has `before + 1` slots, and a slot is
`id * slots_per_step + overhang`.

A slot is *valid* if its step is stored, is neither discarded nor outside the selection, and meets the view's
`WindowRule`. Every range here includes its `first` and excludes its `last`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.steps import (
    Random,
    Reals,
    Steps,
    StepSet,
    WindowRule,
    count_in_range,
    steps_at_one_moment,
)
from mmreplay._sampling.task_group import TaskGroup
from mmreplay._util.arrays import Ids, Mask, blocks
from mmreplay.errors import ArgumentError

_SLOTS_PER_SCAN = 1 << 18  # The index is searched for windows in blocks of this many slots.
_SPARSE = 32  # If a set holds fewer than one step in this many, all its slots serve as the shortlist.


@dataclass(slots=True)
class Draws:
    """Slots that a pick has drawn or proposed from a sequence of tasks, in the order of their drawing."""

    slots: Ids
    task_numbers: Ids | None = None  # Each slot's task, as an index into the sequence. None for one task.
    masses: Reals | None = None  # These are in proportion to the slots' chances. None if those are equal.
    mean_mass: float = 1.0  # The mean over all slots that could have been proposed.
    may_be_invalid: bool = False  # Whether that mean includes slots that are not valid.

    @staticmethod
    def from_lists(lists: list[Ids]) -> "Draws":
        """Return all slots of the lists, of which there is one for each task."""
        if len(lists) == 1:
            return Draws(lists[0])
        task_numbers = np.repeat(np.arange(len(lists)), [len(slots) for slots in lists])
        return Draws(np.concatenate(lists), task_numbers)

    @staticmethod
    def from_positions(positions: Ids, ends: Ids, lasts: Ids) -> "Draws":
        """Return the slots at those positions, when the tasks' ranges are laid end to end.

        For each task, `ends` has the position at which its range ends, and `lasts` its `last` slot.
        """
        task_numbers = ends.searchsorted(positions, side="right")
        return Draws(positions + (lasts - ends)[task_numbers], task_numbers if len(ends) > 1 else None)

    @staticmethod
    def concatenate(parts: Sequence["Draws"]) -> "Draws":
        """Return the slots of all parts, in order. The last part has the most exact `mean_mass`."""
        last = parts[-1]
        joined = Draws(np.concatenate([part.slots for part in parts]), mean_mass=last.mean_mass)
        if last.task_numbers is not None:
            joined.task_numbers = np.concatenate([part.task_of_each() for part in parts])
        if last.masses is not None:
            joined.masses = np.concatenate([part.mass_of_each() for part in parts])
        return joined

    def select(self, which: Mask | Ids | slice) -> "Draws":
        """Return those of the draws that the mask, the indices or the slice chooses."""
        task_numbers = None if self.task_numbers is None else self.task_numbers[which]
        masses = None if self.masses is None else self.masses[which]
        return Draws(self.slots[which], task_numbers, masses, self.mean_mass)

    def task_of_each(self) -> Ids:
        return np.zeros(len(self.slots), np.int64) if self.task_numbers is None else self.task_numbers

    def mass_of_each(self) -> Reals:
        return np.ones(len(self.slots)) if self.masses is None else self.masses

    def relative_masses(self) -> Reals:
        """Return each mass divided by the mean mass of the valid slots.

        Where each task's share of a batch is given, the weights must correct only for this ratio.
        """
        if self.masses is None or not self.may_be_invalid or not len(self.masses):
            return self.mass_of_each() / self.mean_mass
        # `mean_mass` includes slots that cannot be drawn. The draws' harmonic mean estimates the right one.
        return self.masses * float((1 / self.masses).mean())


def indices_by_task(task_numbers: Ids) -> Iterator[tuple[int, Ids]]:
    """Yield each number that occurs, together with the indices at which it does."""
    counts = np.bincount(task_numbers)
    narrow = task_numbers.astype(np.min_scalar_type(len(counts)))  # NumPy sorts narrow integers by radix.
    order = np.argsort(narrow, kind="stable")
    offset, numbers = 0, np.flatnonzero(counts)
    for number, count in zip(numbers.tolist(), counts[numbers].tolist(), strict=True):
        yield number, order[offset : offset + count]
        offset += count


class Slots:
    """The slots of one task for one call, as any pick's `draw` sees them. The task may lie on a shard."""

    buffer_uid: str
    task_id: int
    is_named: bool  # Whether the call names this task, and does not draw from all tasks together.
    key: str  # This tells a selection, or a source of a `Mix`, from others on the same task.
    slots_per_step: int
    first: int  # All valid slots lie from `first` to before `last`.
    last: int
    size: int  # The number of slots in that range whose steps are selected and not discarded.
    may_be_invalid: bool  # Whether there may be slots in that range that are not valid.

    @abstractmethod
    def which_valid(self, slots: Ids) -> Mask | None:
        """Return a mask of the slots that are valid, or None if all are."""

    @abstractmethod
    def shortlist(self) -> Ids:
        """Return a list of slots that has all valid ones, and usually few others.

        The list depends only on the stored steps, and not on what earlier calls have cached.
        """

    def valid_among(self, slots: Ids) -> Ids:
        valid = self.which_valid(slots)
        return slots if valid is None else slots[valid]


class TaskSlots(Slots):
    """The slots of a task whose steps this process can read."""

    def __init__(
        self,
        steps: Steps,
        rule: WindowRule | None,
        step_set: StepSet | None = None,
        *,
        newest: int | None = None,
        bounds: tuple[int, int] | None = None,
        is_named: bool = True,
    ) -> None:
        """Find the range of slots.

        `step_set` holds a selection's steps, and by default those that are not discarded. `bounds` is the
        stored range, if the caller has read it already. `newest` limits the slots to so many of the steps.
        """
        self.step_set = step_set = step_set or steps.undiscarded()
        start, stop = bounds or steps.nonempty_bounds()
        self.steps, self.buffer_uid, self.task_id = steps, steps.buffer_uid, steps.id
        self.rule, self.newest, self.is_named = rule, newest, is_named
        self.key = step_set.key if step_set else ""
        self.may_be_invalid = rule is not None or step_set is not None
        self.slots_per_step = per_step = 1 if rule is None else rule.before + 1
        if stop * per_step >= MAX_ID:
            raise ArgumentError(f"task {steps.name!r} has too many steps for windows with that much padding")
        count = count_in_range(step_set, start, stop)
        # Whether over half of the set's steps were evicted since it was last brought up to date.
        self.is_mostly_evicted = step_set is not None and 2 * count < step_set.step_count.included
        if newest is not None and newest < count:
            if step_set is None:
                start = stop - newest
            else:
                start = step_set.at(np.array([count - newest]), start, stop).item()
            count = newest
        self.start, self.stop = start, stop  # These are ids, while `first` and `last` are slots.
        self.first, self.last, self.size = start * per_step, stop * per_step, count * per_step

    def draw_uniformly(self, random: Random, count: int) -> Ids:
        """Draw from `all_slots`, without making that list."""
        if self.step_set is None:
            return random.integers(self.first, self.last, count)
        return self.random_slots_of(self.step_set.draw(random, self.start, self.stop, count), random)

    def random_slots_of(self, ids: Ids, random: Random) -> Ids:
        """Choose one of the slots of each of those steps, uniformly."""
        if self.slots_per_step == 1:
            return ids
        return ids * self.slots_per_step + random.integers(0, self.slots_per_step, len(ids))

    def all_ids(self) -> Ids:
        """Return, in order, the steps that are selected and not discarded. They need not meet the rule."""
        if self.step_set is None:
            return np.arange(self.start, self.stop)
        return self.step_set.at(np.arange(self.step_set.count(self.start, self.stop)), self.start, self.stop)

    def all_slots(self) -> Ids:
        """Return the slots of `all_ids`."""
        if self.slots_per_step == 1:
            return self.all_ids()
        return (self.all_ids()[:, None] * self.slots_per_step + np.arange(self.slots_per_step)).ravel()

    def which_valid(self, slots: Ids) -> Mask | None:
        if self.step_set is None:
            return self.steps.which_valid(self.rule, slots, self.first, self.last)
        slots = np.where(self.step_set.contains(slots // self.slots_per_step), slots, -1)
        valid = self.steps.which_valid(self.rule, slots, self.first, self.last)
        if self.rule is None or not self.rule.cross:
            return valid
        # A window that crosses episodes must not run on into one that is left out.
        valid = np.ones(len(slots), bool) if valid is None else valid
        for first, last in blocks(0, len(slots), 32 * self.rule.span):
            rows = first + np.flatnonzero(valid[first:last])
            windows, _ = self.steps.links.after(slots[rows], self.rule.span, cross=True)
            is_allowed = windows < 0
            is_allowed[windows >= 0] = self.step_set.has_episodes(windows[windows >= 0])
            valid[rows] = is_allowed.all(axis=1)
        return None if valid.all() else valid

    def shortlist(self) -> Ids:
        if self.rule is None or self.size * _SPARSE < self.last - self.first:
            return self.all_slots()
        key = (_WindowEnds, self.rule)
        ends: _WindowEnds | None = self.steps.cache.pop(key, None)  # No other thread can use it meanwhile.
        if ends is None or not ends.start <= self.start <= ends.stop <= self.stop:
            ends = _WindowEnds(self.start)
        ends.move_to(self.steps, self.rule, self.start, self.stop)
        slots = ends.slots()
        # Only a short list is cached. A long one is seldom needed, and would take much memory.
        if len(slots) <= max((self.last - self.first) // 8, _SLOTS_PER_SCAN):
            self.steps.remember(key, ends)
        return slots

    def has_valid_slot(self, masses: Callable[[Steps, Ids], Reals] | None = None) -> bool:
        """Look afresh whether the task has a valid slot; with `masses`, one whose mass is above zero.

        A draw that has found none proves nothing, since a writer may have replaced the steps meanwhile.
        """
        steps = self.steps
        step_set, start, stop = steps_at_one_moment(steps, self.step_set or steps.undiscarded())
        now = TaskSlots(steps, self.rule, step_set, newest=self.newest, bounds=(start, stop))
        if not now.size or (self.rule is None and masses is None):
            return now.size > 0
        valid = now.valid_among(now.shortlist())
        if len(valid) and (masses is None or masses(steps, valid // self.slots_per_step).any()):
            return True
        # Slots that were evicted during this call are on no shortlist and have no mass, so it is unknown
        # whether they could be drawn. They count as a yes only if they are at least as many as the valid
        # slots that remain. If one were enough, a call beside a busy writer could never report zero masses.
        oldest = min(steps.bounds()[0] * self.slots_per_step, now.last)
        evicted = sum(len(now.valid_among(np.arange(*block))) for block in blocks(now.first, oldest, 64))
        return evicted >= max(int(np.count_nonzero(valid >= oldest)), 1)


class GroupSlots(Sequence[TaskSlots]):
    """The slots of each task of a `TaskGroup`. A task's `TaskSlots` is made only if a pick asks for it."""

    def __init__(self, group: TaskGroup, rule: WindowRule | None, newest: int | None) -> None:
        self._group, self._rule, self._newest = group, rule, newest
        self._made: dict[int, TaskSlots] = {}
        # Making the slots of the task with the largest ids raises an error if any task's would overflow.
        per_step = self[int(group.stops.argmax())].slots_per_step
        starts = group.starts if newest is None else np.maximum(group.starts, group.stops - newest)
        # This has an array of each task's `first` slot, and one of each task's `last`.
        self.ranges = starts * per_step, group.stops * per_step
        self.may_be_invalid = rule is not None or bool(group.step_sets)
        for index in group.step_sets:
            self.ranges[0][index] = self[index].first

    def __len__(self) -> int:
        return len(self._group)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._made:
            group = self._group
            steps, step_set = group[index], group.step_sets.get(index)
            bounds = group.starts.item(index), group.stops.item(index)
            self._made[index] = TaskSlots(
                steps, self._rule, step_set, newest=self._newest, bounds=bounds, is_named=False
            )
        return self._made[index]


def any_may_be_invalid(tasks: Sequence[Slots]) -> bool:
    if isinstance(tasks, GroupSlots):
        return tasks.may_be_invalid
    return any(task.may_be_invalid for task in tasks)


def ranges_of(tasks: Sequence[Slots]) -> tuple[Ids, Ids]:
    """Return an array of each task's `first`, and one of each task's `last`."""
    if isinstance(tasks, GroupSlots):
        return tasks.ranges
    return np.array([task.first for task in tasks]), np.array([task.last for task in tasks])


def which_valid(tasks: Sequence[Slots], draws: Draws) -> Mask | None:
    """Return a mask of the draws that are valid in their tasks, or None if all are."""
    if draws.task_numbers is None:
        return tasks[0].which_valid(draws.slots)
    valid = None
    for number, indices in indices_by_task(draws.task_numbers):
        valid_in_task = tasks[number].which_valid(draws.slots[indices])
        if valid_in_task is not None:
            valid = np.ones(len(draws.slots), bool) if valid is None else valid
            valid[indices] = valid_in_task
    return valid


class _WindowEnds:
    """The windows under one rule whose last needed step lies from `start` to before `stop`.

    A window is listed by that step, and not by its first, because that step is what completes it. So the list
    changes only at its two ends as the task grows and evicts, and only new steps need to be scanned.
    """

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self._table: Ids = np.empty((2, 0), np.int64)  # Row 0 has the last steps, and row 1 the slots.
        self._first = self._last = 0  # The columns that are in use.

    def slots(self) -> Ids:
        return self._table[1, self._first : self._last]

    def move_to(self, steps: Steps, rule: WindowRule, start: int, stop: int) -> None:
        """Drop the windows that end before `start`, and add those that have come, up to `stop`."""
        self._first += int(self._table[0, self._first : self._last].searchsorted(start))
        rows = max(_SLOTS_PER_SCAN // (rule.before + 1), 1)
        for first in range(self.stop, stop, rows):
            self._append(steps.window_ends(rule, first, min(first + rows, stop)))
        self.start, self.stop = start, stop

    def _append(self, columns: Ids) -> None:
        count = columns.shape[1]
        if self._last + count > self._table.shape[1]:
            # This takes a new table, since earlier callers may still be reading the old one.
            kept = self._table[:, self._first : self._last]
            self._table = np.empty((2, (kept.shape[1] + count) * 3 // 2), np.int64)
            self._first, self._last = 0, kept.shape[1]
            self._table[:, : self._last] = kept
        self._table[:, self._last : self._last + count] = columns
        self._last += count
