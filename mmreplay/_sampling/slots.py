"""What a pick draws from: the slots of a task under a view, and the rule that tells the valid ones.

A slot is a step's id, times the view's variants (one, unless windows overhang an episode's beginning), plus
the overhang.
"""

from collections.abc import Iterator, Sequence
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

_SCAN_SLOTS = 1 << 18
_FEW = 32  # One step in this many.


@dataclass(slots=True)
class Draws:
    """Slots in the order of their drawing."""

    slots: Ids
    sources: Ids | None = None  # Which source each belongs to; None if there is only one.
    masses: Reals | None = None  # In proportion to their chances; None if those are equal.
    mean_mass: float = 1.0
    is_thinned: bool = False  # Whether that mean takes in slots that are not valid.

    def select(self, which: Mask | Ids | slice) -> "Draws":
        sources = None if self.sources is None else self.sources[which]
        masses = None if self.masses is None else self.masses[which]
        return Draws(self.slots[which], sources, masses, self.mean_mass)


def joined(parts: Sequence[Draws]) -> Draws:
    last = parts[-1]
    return Draws(
        np.concatenate([part.slots for part in parts]),
        None if last.sources is None else np.concatenate([p.sources for p in parts if p.sources is not None]),
        None if last.masses is None else np.concatenate([p.masses for p in parts if p.masses is not None]),
        last.mean_mass,
    )


def by_source(sources: Ids) -> Iterator[tuple[int, Ids]]:
    """(source, the indices that name it) for each source that occurs."""
    counts = np.bincount(sources)
    # Narrow integers are sorted by radix.
    order = np.argsort(sources.astype(np.min_scalar_type(len(counts))), kind="stable")
    offset, found = 0, np.flatnonzero(counts)
    for source, count in zip(found.tolist(), counts[found].tolist(), strict=True):
        yield source, order[offset : (offset := offset + count)]


class Slots:
    """Those of one task, for one call. Without a rule and `members`, every stored step is valid."""

    __slots__ = (
        "alone",
        "first",
        "is_behind",
        "key",
        "last",
        "members",
        "newest",
        "rule",
        "size",
        "steps",
        "variants",
    )

    def __init__(
        self,
        steps: Steps,
        rule: WindowRule | None,
        newest: int | None,
        alone: bool,
        bounds: tuple[int, int] | None = None,
        members: StepSet | None = None,
    ) -> None:
        """`members` is a selection's. By default they are the steps that are not discarded."""
        self.members = members = members or steps.undiscarded()
        start, stop = bounds or steps.nonempty_bounds()
        self.steps = steps
        self.rule, self.newest = rule, newest
        self.alone = alone  # Drawn from by name, not as one of all the buffer's tasks.
        self.key = members.key if members else ""  # Tells it from others of the same task.
        self.variants = variants = 1 if rule is None else rule.before + 1
        if stop * variants >= MAX_ID:
            raise ArgumentError(f"task {steps.name!r} has too many steps for windows with that much padding")
        count = count_in_range(members, start, stop)
        # Whether a writer has evicted most of the members that are known.
        self.is_behind = members is not None and 2 * count < members.step_count.included
        if newest is not None and newest < count:
            start = (
                stop - newest
                if members is None
                else members.at(np.array([count - newest]), start, stop).item()
            )
            count = newest
        self.first, self.last = start * variants, stop * variants  # The last is one past.
        self.size = count * variants  # Of those that `propose` draws from.

    def propose(self, random: Random, count: int) -> Ids:
        """Uniformly among the slots of the steps that can be picked."""
        if self.members is None:
            return random.integers(self.first, self.last, count)
        ids = self.members.draw(random, self.first // self.variants, self.last // self.variants, count)
        return ids if self.variants == 1 else ids * self.variants + random.integers(0, self.variants, count)

    def which_valid(self, slots: Ids) -> Mask | None:
        """Which slots are valid; None if all are."""
        if (members := self.members) is None:
            return self.steps.which_valid(self.rule, slots, self.first, self.last)
        slots = np.where(members.contains(slots // self.variants), slots, -1)
        valid = self.steps.which_valid(self.rule, slots, self.first, self.last)
        if self.rule is None or not self.rule.cross:
            return valid
        # A window must not run on into an episode that is left out.
        valid, links = np.ones(len(slots), bool) if valid is None else valid, self.steps.links
        for block in blocks(0, len(slots), 32 * self.rule.span):
            rows = block[0] + np.flatnonzero(valid[slice(*block)])
            windows = links.after(slots[rows], self.rule.span, True)[0]
            is_allowed = windows < 0
            is_allowed[windows >= 0] = members.has_episodes(windows[windows >= 0])
            valid[rows] = is_allowed.all(axis=1)
        return None if valid.all() else valid

    def every(self) -> Ids:
        """All that `propose` draws from, in order."""
        if self.members is None:
            return np.arange(self.first, self.last)
        start, stop = self.first // self.variants, self.last // self.variants
        ids = self.members.at(np.arange(self.members.count(start, stop)), start, stop)
        return (
            ids if self.variants == 1 else (ids[:, None] * self.variants + np.arange(self.variants)).ravel()
        )

    def shortlist(self) -> Ids:
        """All valid slots, and usually few others. It depends on the stored steps alone."""
        start, stop = self.first // self.variants, self.last // self.variants
        if self.rule is None or self.size * _FEW < self.last - self.first:
            return self.every()
        key = ("witnesses", self.rule)
        known: _Witnesses | None = self.steps.cache.pop(key, None)
        if known is None or not known.start <= start <= known.stop <= stop:
            known = _Witnesses(start)
        known.move_to(self.steps, self.rule, start, stop)
        slots = known.slots()
        # A dense list is needed only in rare corners, and would take much memory.
        if len(slots) <= max((self.last - self.first) // 8, _SCAN_SLOTS):
            self.steps.remember(key, known)
        return slots

    def has_any(self, by_priority: bool) -> bool:
        """Look afresh whether there is a valid slot, or with `by_priority` one whose priority is not zero.

        A draw that finds none proves nothing: a writer may have replaced them meanwhile.
        """
        steps, variants = self.steps, self.variants
        if by_priority and not steps.priorities.total():
            return False
        members, start, stop = steps_at_one_moment(steps, self.members or steps.undiscarded())
        now = Slots(steps, self.rule, self.newest, self.alone, (start, stop), members)
        if not now.size or (self.rule is None and not by_priority):
            return now.size > 0

        def valid(slots: Ids) -> Ids:
            return slots if (mask := now.which_valid(slots)) is None else slots[mask]

        listed = valid(now.shortlist())
        if steps.priorities.masses(listed // variants).any() if by_priority else len(listed):
            return True
        # What has been evicted since is on no shortlist, and has no priority. Were one such slot enough to
        # doubt that all priorities are zero, a call beside a busy writer could never say so.
        oldest = min(steps.bounds()[0] * variants, now.last)
        evicted = sum(len(valid(np.arange(*block))) for block in blocks(now.first, oldest, 64))
        return evicted >= max(int(np.count_nonzero(listed >= oldest)), 1)


class GroupSlots(Sequence[Slots]):
    """Those of each task in a crowd, made when they are asked for."""

    def __init__(self, crowd: TaskGroup, rule: WindowRule | None, newest: int | None) -> None:
        self._crowd, self._options = crowd, (rule, newest, False)
        self._made: dict[int, Slots] = {}
        variants = self[int(crowd.stops.argmax())].variants  # It refuses what would overflow.
        starts = crowd.starts if newest is None else np.maximum(crowd.starts, crowd.stops - newest)
        self.ranges = starts * variants, crowd.stops * variants
        self.has_discards = bool(crowd.partial)
        for index in crowd.partial:
            self.ranges[0][index] = self[index].first

    def __len__(self) -> int:
        return len(self._crowd)

    def __getitem__(self, index: Any) -> Any:
        if (slots := self._made.get(index)) is None:
            crowd = self._crowd
            steps, bounds = crowd[index], (crowd.starts.item(index), crowd.stops.item(index))
            slots = self._made[index] = Slots(steps, *self._options, bounds, crowd.partial.get(index))
        return slots


def is_thinned(sources: Sequence[Slots]) -> bool:
    """Whether any slot in their ranges may not be valid."""
    if sources[0].rule is not None:
        return True
    return sources.has_discards if isinstance(sources, GroupSlots) else any(each.members for each in sources)


def ranges_of(sources: Sequence[Slots]) -> tuple[Ids, Ids]:
    """(each one's `first`, each one's `last`)."""
    if isinstance(sources, GroupSlots):
        return sources.ranges
    return np.array([source.first for source in sources]), np.array([source.last for source in sources])


def which_valid(sources: Sequence[Slots], drawn: Draws) -> Mask | None:
    if drawn.sources is None:
        return sources[0].which_valid(drawn.slots)
    valid = None
    for source, indices in by_source(drawn.sources):
        verdicts = sources[source].which_valid(drawn.slots[indices])
        if verdicts is not None:
            valid = np.ones(len(drawn.slots), bool) if valid is None else valid
            valid[indices] = verdicts
    return valid


class _Witnesses:
    """A rule's witnesses among the steps `start` to `stop`. One thread at a time has it."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self._table: Ids = np.empty((2, 0), np.int64)
        self._first = self._last = 0

    def slots(self) -> Ids:
        return self._table[1, self._first : self._last]

    def move_to(self, steps: Steps, rule: WindowRule, start: int, stop: int) -> None:
        self._first += int(self._table[0, self._first : self._last].searchsorted(start))
        rows = max(_SCAN_SLOTS // (rule.before + 1), 1)
        for first in range(self.stop, stop, rows):
            self._append(steps.window_ends(rule, first, min(first + rows, stop)))
        self.start, self.stop = start, stop

    def _append(self, found: Ids) -> None:
        count = found.shape[1]
        if self._last + count > self._table.shape[1]:
            # Into a new table, since earlier callers may still be reading this one.
            kept = self._table[:, self._first : self._last]
            self._table = np.empty((2, (kept.shape[1] + count) * 3 // 2), np.int64)
            self._first, self._last = 0, kept.shape[1]
            self._table[:, : self._last] = kept
        self._table[:, self._last : self._last + count] = found
        self._last += count
