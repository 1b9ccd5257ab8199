"""Which steps a batch is built round: the picks that draw with replacement.

They propose slots, and keep those that the view finds valid. Where few are, they propose from a shortlist
instead, and in the end from the exact list. Each way gives the same distribution.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import numpy as np

from mmreplay._sampling.slots import Draws, Slots, is_thinned, joined, ranges_of, which_valid
from mmreplay._sampling.steps import Random
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import PicklesByPublicName

Proposer = Callable[[int], Draws]
Moves = dict[Any, tuple[Any, Any]]
"""How draws have moved a pick: for each of its positions that changed, the old and the new value."""

# Proposing goes on while at least one in this many is valid, judged after that many proposals.
RAREST = 64
PATIENCE = 1024
MOST_AT_ONCE = 1 << 20

_NO_TURNS = nullcontext()


class NothingToDraw(Exception):
    """No slot is valid; the caller knows how to say why."""


class ZeroPriorities(NothingToDraw):
    pass


class Pick(metaclass=PicklesByPublicName):
    """The base of all picks, for annotations. Its members are the library's own, and may change.

    By itself it draws uniformly, with replacement.
    """

    adds: ClassVar[frozenset[str]] = frozenset()  # The names that it gives a batch.
    is_stateless: ClassVar[bool] = True  # Then it needs no `turn`.

    @property
    def newest(self) -> int | None:
        """To how many of its newest steps each task is limited."""
        return None

    def turn(self) -> AbstractContextManager[None]:
        """Held while a batch is made."""
        return _NO_TURNS

    def copy(self) -> Self:
        """Return a pick at the same position, whose draws do not move this one."""
        return self

    def moves_since(self, earlier: Self) -> Moves:
        """Return how it has moved since that `copy` of it was made."""
        return {}

    def follow(self, moves: Moves) -> bool:
        """Make the moves that a copy has made, unless it is no longer where they begin. Say if it did."""
        return True

    def draw(self, sources: Sequence[Slots], random: Random, count: int) -> Draws:
        """`count` valid slots from all the sources together. Raises `NothingToDraw` if there is none."""
        drawn = self._draw_common(sources, random, count)
        missing = count - len(drawn.slots)
        if not missing:
            return drawn
        parts = [drawn]
        lists = [source.shortlist() for source in sources]
        if any(map(len, lists)):
            parts.append(valid_proposals(sources, self.among(sources, lists, random), missing))
            missing -= len(parts[-1].slots)
        if missing:
            lists = [
                slots if (v := s.which_valid(slots)) is None else slots[v]
                for s, slots in zip(sources, lists, strict=True)
            ]
            if not any(map(len, lists)):
                raise NothingToDraw
            parts.append(self.among(sources, lists, random, exact=True)(missing))
        return joined(parts)

    def _draw_common(self, sources: Sequence[Slots], random: Random, count: int) -> Draws:
        """Up to `count` valid slots; fewer if they are rare."""
        if len(sources) == 1:
            source = sources[0]
            if not source.size:
                raise NothingToDraw
            if source.rule is None:
                return Draws(source.propose(random, count))
            if source.members is not None:
                return valid_proposals(sources, lambda count: Draws(source.propose(random, count)), count)
            return Draws(
                source.steps.draw_valid(
                    source.rule, random, source.first, source.last, count, PATIENCE, RAREST
                )
            )
        firsts, lasts = ranges_of(sources)
        ends = np.cumsum(lasts - firsts)

        def propose(count: int) -> Draws:
            return located(random.integers(0, int(ends[-1]), count), ends, lasts)

        return valid_proposals(sources, propose, count) if is_thinned(sources) else propose(count)

    def among(
        self, sources: Sequence[Slots], lists: list[Ids], random: Random, exact: bool = False
    ) -> Proposer:
        """What proposes from a list of slots for each source. `exact` says that all are valid."""
        listed = flattened(lists)
        return lambda count: listed.select(random.integers(0, len(listed.slots), count))


UNIFORM = Pick()


def by_weight(totals: Array, fractions: Array) -> Ids:
    """Indices by the weights whose running sums are `totals`. None of weight zero, even by rounding."""
    found = totals.searchsorted(fractions * totals[-1], side="right")
    return np.asarray(np.minimum(found, totals.searchsorted(totals[-1])))


def valid_proposals(sources: Sequence[Slots], propose: Proposer, count: int) -> Draws:
    """Up to `count` of them, for as long as proposing pays."""
    drawn = propose(count)
    if (valid := which_valid(sources, drawn)) is None:
        return drawn
    parts = [drawn.select(valid)]
    tried, kept = count, len(parts[0].slots)
    while kept < count and (tried < PATIENCE or kept * RAREST >= tried):
        size = next_round(count - kept, tried, kept)
        valid = which_valid(sources, drawn := propose(size))
        parts.append(
            drawn.select(slice(count - kept) if valid is None else np.flatnonzero(valid)[: count - kept])
        )
        tried += size
        kept += len(parts[-1].slots)
    return joined(parts)


def next_round(missing: int, tried: int, kept: int) -> int:
    """How many proposals are likely to be enough, without going far past the point of giving up."""
    if tried and not kept:
        return max(PATIENCE - tried, missing)
    return min(int(1.25 * missing * min((tried + 1) / (kept + 1), RAREST)) + 4, max(MOST_AT_ONCE, missing))


def located(indices: Ids, ends: Ids, lasts: Ids) -> Draws:
    """The slots at indices into the sources' ranges, laid end to end."""
    which = ends.searchsorted(indices, side="right")
    return Draws(indices + (lasts - ends)[which], which if len(ends) > 1 else None)


def flattened(lists: list[Ids]) -> Draws:
    if len(lists) == 1:
        return Draws(lists[0])
    return Draws(np.concatenate(lists), np.repeat(np.arange(len(lists)), [len(slots) for slots in lists]))
