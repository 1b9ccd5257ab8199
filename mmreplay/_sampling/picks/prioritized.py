"""The pick of prioritized experience replay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from mmreplay._sampling.picks.pick import (
    NothingToDraw,
    Pick,
    Proposer,
    ZeroPriorities,
    by_weight,
    flattened,
    valid_proposals,
)
from mmreplay._sampling.slots import Draws, Slots, by_source
from mmreplay._sampling.steps import Random
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Ids


@dataclass(frozen=True)
class Prioritized(Pick):
    """A pick in proportion to `priority ** alpha`, once `task.prioritize(alpha)` has been called.

    It adds "weights": the importance weights, divided by the batch's largest. A window or episode has the
    priority of its first step.

    Args:
        beta: The exponent of the weights: 0 corrects nothing, and 1 all.

    Examples:
        >>> task.prioritize()
        >>> task.sample(32, pick=mr.Prioritized(0.4))["weights"].shape
        (32,)
    """

    beta: float = 0.4
    adds: ClassVar[frozenset[str]] = frozenset({"weights"})

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", real_number("beta", self.beta, 0, 100))

    def _draw_common(self, sources: Sequence[Slots], random: Random, count: int) -> Draws:
        if len(sources) == 1:
            if not sources[0].size:
                raise NothingToDraw
            return valid_proposals(sources, partial(by_priority, sources[0], random), count)
        totals = np.cumsum([source.steps.priorities.total() for source in sources])
        if totals[-1] == 0:
            raise ZeroPriorities

        def propose(count: int) -> Draws:
            which = by_weight(totals, random.fractions(count))
            drawn = Draws(np.empty(count, np.int64), which, masses := np.empty(count))
            for source, indices in by_source(which):
                part = by_priority(sources[source], random, len(indices))
                drawn.slots[indices], masses[indices] = part.slots, part.masses
            return drawn

        return valid_proposals(sources, propose, count)

    def among(
        self, sources: Sequence[Slots], lists: list[Ids], random: Random, exact: bool = False
    ) -> Proposer:
        pairs = zip(sources, lists, strict=True)
        masses = np.concatenate(
            [s.steps.priorities.masses(slots // s.variants) * (slots >= s.first) for s, slots in pairs]
        )
        totals = np.cumsum(masses)
        if totals[-1] == 0:
            if exact:
                raise ZeroPriorities
            return lambda count: replace(flattened(lists), masses=masses).select(slice(0))
        listed = replace(flattened(lists), masses=masses, mean_mass=float(totals[-1]) / len(masses))
        return lambda count: listed.select(by_weight(totals, random.fractions(count)))


def by_priority(source: Slots, random: Random, count: int) -> Draws:
    ids, masses, total = source.steps.priorities.draw(random, count)
    if total == 0:
        source.steps.nonempty_bounds()  # It may have been cleared meanwhile.
        raise ZeroPriorities
    if source.variants > 1:
        ids = ids * source.variants + random.integers(0, source.variants, count)
    return Draws(ids, None, masses, total * source.variants / max(source.size, 1))
