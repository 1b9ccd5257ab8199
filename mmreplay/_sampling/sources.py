"""What a pick draws from: the slots of a task under a view, and the rule that tells the valid ones.

A slot is a step's id, times the view's variants (one, unless windows overhang an episode's beginning).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Ids
from mmreplay._engine.live.log import Log
from mmreplay._kernel import core
from mmreplay._sampling.columns import remember
from mmreplay.errors import ArgumentError

Mask = NDArray[np.bool_]

_SCAN_SLOTS = 1 << 18


@dataclass(slots=True)
class Drawn:
    """Slots in the order of their drawing."""

    slots: Ids
    sources: Ids | None = None  # Which source each belongs to; None if there is only one.
    masses: NDArray[np.float64] | None = None  # In proportion to their chances; None if those are equal.
    mean_mass: float = 1.0

    def select(self, which: Mask | Ids | slice) -> "Drawn":
        sources = None if self.sources is None else self.sources[which]
        masses = None if self.masses is None else self.masses[which]
        return Drawn(self.slots[which], sources, masses, self.mean_mass)


def joined(parts: Sequence[Drawn]) -> Drawn:
    last = parts[-1]
    return Drawn(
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
    offset = 0
    for source in np.flatnonzero(counts).tolist():
        yield source, order[offset : (offset := offset + int(counts[source]))]


class Source:
    """For one call. Without a rule, every stored step is valid."""

    __slots__ = ("alone", "first", "last", "log", "rule", "variants")

    def __init__(self, log: Log, rule: core.Rule | None, newest: int | None, alone: bool) -> None:
        start, stop = log.stored_bounds()
        self.log = log
        self.rule = rule
        self.alone = alone  # Drawn from by name, not as one of all the buffer's tasks.
        self.variants = variants = 1 if rule is None else rule.variants
        if stop * variants >= core.MAX_ID:
            raise ArgumentError(f"task {log.name!r} has too many steps for windows with that much padding")
        self.first = (start if newest is None else max(start, stop - newest)) * variants
        self.last = stop * variants  # One past the last.

    def judge(self, slots: Ids) -> Mask | None:
        """Which slots are valid; None if all are."""
        if core.first_outside(slots, self.first, self.last) is None:
            return None if self.rule is None else self.rule.judge(self.log.links, slots)
        inside = (slots >= self.first) & (slots < self.last)
        return inside if self.rule is None else self.rule.judge(self.log.links, np.where(inside, slots, -1))

    def is_outrun(self) -> bool:
        """Whether much of what this call set out to draw from has been evicted since."""
        return 2 * self.log.cursor.bounds()[0] * self.variants > self.first + self.last

    def shortlist(self) -> Ids:
        """All valid slots, and usually few others. It depends on the stored steps alone."""
        if self.rule is None:
            return np.arange(self.first, self.last)
        key = ("witnesses", self.rule.key)
        start, stop = self.first // self.variants, self.last // self.variants
        known: _Witnesses | None = self.log.cache.pop(key, None)
        if known is None or not known.start <= start <= known.stop <= stop:
            known = _Witnesses(start)
        known.move_to(self.log, self.rule, start, stop)
        slots = known.slots()
        # A dense list is needed only in rare corners, and would take much memory.
        if len(slots) <= max((self.last - self.first) // 8, _SCAN_SLOTS):
            remember(self.log, key, known)
        return slots


def judge(sources: Sequence[Source], drawn: Drawn) -> Mask | None:
    if drawn.sources is None:
        return sources[0].judge(drawn.slots)
    valid = None
    for source, indices in by_source(drawn.sources):
        verdicts = sources[source].judge(drawn.slots[indices])
        if verdicts is not None:
            valid = np.ones(len(drawn.slots), bool) if valid is None else valid
            valid[indices] = verdicts
    return valid


class _Witnesses:
    """A rule's witnesses (see the kernel) among the steps `start` to `stop`. One thread at a time has it."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self._table: Ids = np.empty((2, 0), np.int64)
        self._first = self._last = 0

    def slots(self) -> Ids:
        return self._table[1, self._first : self._last]

    def move_to(self, log: Log, rule: core.Rule, start: int, stop: int) -> None:
        self._first += int(self._table[0, self._first : self._last].searchsorted(start))
        rows = max(_SCAN_SLOTS // rule.variants, 1)
        for first in range(self.stop, stop, rows):
            self._append(rule.witnesses(log.links, first, min(first + rows, stop)))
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
