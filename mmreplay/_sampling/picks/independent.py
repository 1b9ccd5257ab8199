"""Picks that draw each row of a batch by itself, with replacement.

Such a pick gives each step a *mass*, and a step's chance is in proportion to its mass. The pick proposes
slots by their masses, and `draw` keeps those that are valid for the view. That is rejection sampling. Where
few slots are valid, the pick proposes from a shortlist instead, and in the end from the exact list. All three
ways give the same distribution.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, cast, final

import numpy as np

from mmreplay._sampling.picks.pick import NothingToDraw, Pick, ZeroMasses
from mmreplay._sampling.slots import (
    Draws,
    Slots,
    TaskSlots,
    any_may_be_invalid,
    indices_by_task,
    ranges_of,
    which_valid,
)
from mmreplay._sampling.steps import Random, Reals, Steps
from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import ArgumentError

Proposer = Callable[[int], Draws]
"""A function that proposes that many slots, valid or not."""

# Proposing is given up if, after `PATIENCE` proposals, fewer than one in `RAREST` has been valid.
PATIENCE = 1024
RAREST = 64
_MOST_AT_ONCE = 1 << 20  # A round makes at most this many proposals, unless more rows are missing.


class IndependentPick(Pick):
    """The base of the picks that draw each row by itself. A subclass needs to write only `masses`.

    The defaults of `total_mass` and `propose` ask for the masses of all steps in every call. A pick that
    knows a quicker way overrides both, as `Prioritized` does with its sum tree. An independent pick must
    remember nothing between calls, since shards draw with copies of it.
    """

    is_independent: ClassVar[bool] = True
    zero_masses_reason: ClassVar[str] = "a chance of zero on all that could be drawn"

    def __init_subclass__(cls) -> None:
        if not cls.is_stateless:
            raise TypeError(f"{cls.__name__} has a position, so it must derive from Pick and write `draw`")

    @abstractmethod
    def masses(self, steps: Steps, ids: Ids) -> Reals:
        """Return the mass of each of those stored steps, as finite float64 numbers of at least zero.

        Masses are compared across the tasks of a buffer and across shards. On a shard, `steps` and `ids` are
        the shard's own. A window has the mass of its first step.
        """

    def total_mass(self, task: TaskSlots) -> float:
        """Return the sum of the masses of the steps that `propose` draws from."""
        return float(self._checked_masses(task.steps, task.all_ids()).sum())

    def propose(self, task: TaskSlots, random: Random, count: int) -> tuple[Ids, Reals, float]:
        """Draw `count` ids of one task by their masses. Return the ids, their masses and the total mass.

        The steps need not be valid, but every valid step must have its chance. If the total is zero, the rest
        of the result is ignored.
        """
        ids = task.all_ids()
        masses = self._checked_masses(task.steps, ids)
        if not masses.any():
            return ids, masses, 0
        chosen = choose_by_weight(np.cumsum(masses), random.fractions(count))
        return ids[chosen], masses[chosen], float(masses.sum())

    # Subclasses leave the rest as it is.

    def propose_slots(self, task: TaskSlots, random: Random, count: int) -> Draws:
        """Propose steps of one task, and choose one slot of each."""
        ids, masses, total = self.propose(task, random, count)
        if total == 0:
            task.steps.nonempty_bounds()  # If the task has been cleared meanwhile, the error says that.
            raise ZeroMasses
        mean_mass = total * task.slots_per_step / max(task.size, 1)
        return Draws(task.random_slots_of(ids, random), None, masses, mean_mass)

    def list_proposer(
        self, tasks: Sequence[TaskSlots], lists: list[Ids], random: Random, *, is_exact: bool
    ) -> Proposer:
        """Return a function that proposes from the `lists`, of which there is one of slots for each task.

        `is_exact` says that the lists hold only valid slots. If all masses are zero, such lists raise
        `ZeroMasses`, while shortlists give a function that proposes nothing.
        """
        masses = np.concatenate([self._slot_masses(*pair) for pair in zip(tasks, lists, strict=True)])
        running_sums = np.cumsum(masses)
        listed = replace(Draws.from_lists(lists), masses=masses)
        if not masses.any():
            if is_exact:
                raise ZeroMasses
            return lambda count: listed.select(slice(0))
        listed.mean_mass = float(running_sums[-1]) / len(masses)
        return lambda count: listed.select(choose_by_weight(running_sums, random.fractions(count)))

    @final
    def draw(self, tasks: Sequence[Slots], random: Random, count: int) -> Draws:
        local = cast(Sequence[TaskSlots], tasks)  # Shards run `propose_slots`, and never call this.
        draws = self._draw_by_rejection(local, random, count)
        missing = count - len(draws.slots)
        if not missing:
            return draws
        parts = [draws]
        lists = [task.shortlist() for task in local]
        if any(map(len, lists)):
            parts.append(keep_valid(local, self.list_proposer(local, lists, random, is_exact=False), missing))
            missing -= len(parts[-1].slots)
        if missing:
            lists = [task.valid_among(slots) for task, slots in zip(local, lists, strict=True)]
            if not any(map(len, lists)):
                raise NothingToDraw
            parts.append(self.list_proposer(local, lists, random, is_exact=True)(missing))
        return Draws.concatenate(parts)

    def can_draw(self, task: TaskSlots, failure: NothingToDraw) -> bool:
        if isinstance(failure, ZeroMasses):
            return self.total_mass(task) > 0 and task.has_valid_slot(self.masses)
        return task.has_valid_slot()

    def _draw_by_rejection(self, tasks: Sequence[TaskSlots], random: Random, count: int) -> Draws:
        """Draw up to `count` valid slots. There are fewer if valid slots are rare."""
        if len(tasks) == 1:
            if not tasks[0].size:
                raise NothingToDraw
            return keep_valid(tasks, partial(self.propose_slots, tasks[0], random), count)
        running_sums = np.cumsum([self.total_mass(task) for task in tasks])
        if running_sums[-1] == 0:
            raise ZeroMasses

        def propose_across(count: int) -> Draws:
            task_numbers = choose_by_weight(running_sums, random.fractions(count))
            slots, masses = np.empty(count, np.int64), np.empty(count)
            for number, rows in indices_by_task(task_numbers):
                part = self.propose_slots(tasks[number], random, len(rows))
                slots[rows], masses[rows] = part.slots, part.masses
            return Draws(slots, task_numbers, masses)

        return keep_valid(tasks, propose_across, count)

    def _slot_masses(self, task: TaskSlots, slots: Ids) -> Reals:
        """Return the masses of some slots. A shortlist may hold evicted ones, whose mass is zero."""
        masses, is_stored = np.zeros(len(slots)), slots >= task.first
        masses[is_stored] = self._checked_masses(task.steps, slots[is_stored] // task.slots_per_step)
        return masses

    def _checked_masses(self, steps: Steps, ids: Ids) -> Reals:
        masses = self.masses(steps, ids)
        if not (np.isfinite(masses) & (masses >= 0)).all():
            raise ArgumentError(f"{self!r} gives task {steps.name!r} a negative, infinite or NaN mass")
        return masses


class Uniform(IndependentPick):
    """The default pick, which gives every step the same chance. It never needs to look at masses."""

    zero_masses_reason: ClassVar[str] = ""

    @final
    def masses(self, steps: Steps, ids: Ids) -> Reals:
        return np.ones(len(ids))

    def propose_slots(self, task: TaskSlots, random: Random, count: int) -> Draws:
        return Draws(task.draw_uniformly(random, count))

    def list_proposer(
        self, tasks: Sequence[TaskSlots], lists: list[Ids], random: Random, *, is_exact: bool
    ) -> Proposer:
        listed = Draws.from_lists(lists)
        return lambda count: listed.select(random.integers(0, len(listed.slots), count))

    def _draw_by_rejection(self, tasks: Sequence[TaskSlots], random: Random, count: int) -> Draws:
        if len(tasks) > 1:
            firsts, lasts = ranges_of(tasks)
            ends = np.cumsum(lasts - firsts)

            def propose(count: int) -> Draws:
                return Draws.from_positions(random.integers(0, int(ends[-1]), count), ends, lasts)

            return keep_valid(tasks, propose, count) if any_may_be_invalid(tasks) else propose(count)
        task = tasks[0]
        if not task.size:
            raise NothingToDraw
        if task.rule is None:
            return Draws(task.draw_uniformly(random, count))
        if task.step_set is not None:
            return keep_valid(tasks, partial(self.propose_slots, task, random), count)
        # The kernel has the loop of `keep_valid` for this most common case.
        return Draws(task.steps.draw_valid(task.rule, random, task.first, task.last, count, PATIENCE, RAREST))


UNIFORM = Uniform()


def choose_by_weight(running_sums: Array, fractions: Array) -> Ids:
    """Turn uniform fractions into indices, each with a chance in proportion to its weight.

    `running_sums` has the cumulative weights. An index of weight zero is never chosen, not even by rounding.
    """
    indices = running_sums.searchsorted(fractions * running_sums[-1], side="right")
    last_with_weight = running_sums.searchsorted(running_sums[-1])
    return np.asarray(np.minimum(indices, last_with_weight))


def keep_valid(tasks: Sequence[Slots], propose: Proposer, count: int) -> Draws:
    """Propose slots until `count` are valid, or until valid ones have proved rare. Return the valid ones."""
    draws = propose(count)
    valid = which_valid(tasks, draws)
    if valid is None:
        return draws
    parts = [draws.select(valid)]
    tried, kept = count, len(parts[0].slots)
    while kept < count and not are_rare(tried, kept):
        missing = count - kept
        size = next_round_size(missing, tried, kept)
        draws = propose(size)
        valid = which_valid(tasks, draws)
        parts.append(draws.select(slice(missing) if valid is None else np.flatnonzero(valid)[:missing]))
        tried += size
        kept += len(parts[-1].slots)
    return Draws.concatenate(parts)


def are_rare(tried: int, kept: int) -> bool:
    """Return whether so few proposals have been valid that a shortlist is the quicker way."""
    return tried >= PATIENCE and kept * RAREST < tried


def next_round_size(missing: int, tried: int, kept: int) -> int:
    """Return how many proposals are likely to be enough, without going far past the point of giving up."""
    if tried and not kept:
        return max(PATIENCE - tried, missing)
    tries_for_one = min((tried + 1) / (kept + 1), RAREST)
    # The margin of a quarter and 4 makes it unlikely that one more round is needed.
    return min(int(1.25 * missing * tries_for_one) + 4, max(_MOST_AT_ONCE, missing))
