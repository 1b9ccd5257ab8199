"""A shard's side of a draw.

It proposes from a set of slots that holds all the valid ones, and says how much that set weighs. A client
that shares the proposals out by those weights, and keeps the valid ones, draws exactly as from one buffer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmreplay._conditions.criteria import Criterion
from mmreplay._sampling.executor import UNPADDED, seeded_random
from mmreplay._sampling.picks.pick import Proposer, ZeroPriorities
from mmreplay._sampling.picks.prioritized import Prioritized, by_priority
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import Draws, Slots, is_thinned
from mmreplay._sampling.steps import Random, Steps, StepSet, WindowRule
from mmreplay._sampling.views.view import weight_axes
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch
from mmreplay.errors import EmptyError, UnknownTaskError

_PROBES = 64
_LEAST_VALID_PROBES = 16


@dataclass(frozen=True)
class Offer:
    weight: float = 0
    slot_count: int = 0
    valid: Array | None = None  # Which proposals are; None if all.
    batch: Batch | None = None  # Of those.
    masses: Array | None = None
    weight_axes: tuple[int, ...] = ()
    is_thinned: bool = False  # Whether the weight takes in slots that are not valid.
    largest_mass: float = 1


class Selecting(str):
    """A task's name that stands for a selection of it. Shards keep its steps under `uid`.

    A function of the episodes' table must see all shards' together, so the client puts ids in its place.
    Each time that those change, `version` does.
    """

    uid: str
    version: str
    key: str
    criteria: tuple[Criterion, ...]


class Offering(ABC):
    """The calls that a `Drawer` makes. `options` are a request's view, pick and fields."""

    @abstractmethod
    def reading(self, task: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(steps, members, *arguments)`. `members` is None unless the name is a selection's."""

    @abstractmethod
    def share_largest_mass(self, task: str, mass: float) -> float:
        """Learn of the largest among all shards, which new steps get. Returns the largest known now."""

    @abstractmethod
    def outward(self, batch: Batch, request: SampleRequest) -> Batch:
        """As the client is to see it."""

    def offers(
        self, cells: Sequence[tuple[str, int, int | None, float]], options: Any, seed: int
    ) -> list[Offer]:
        """For each (task, number of proposals, limit to the newest steps, largest mass among all shards)."""
        request, offers = SampleRequest(seeded_random(seed), *options), []
        for task, count, newest, mass in cells:
            try:
                mass = self.share_largest_mass(task, mass)
                offer = Offer() if newest == 0 else self.reading(task, _propose, request, count, newest)
                batch = offer.batch and self.outward(offer.batch, request)
                offers.append(replace(offer, batch=batch, largest_mass=mass))
            except (EmptyError, UnknownTaskError):
                offers.append(Offer())
        return offers

    def which_valid(self, task: str, rule: WindowRule | None, slots: Ids) -> Any:
        return self.reading(
            task, lambda steps, members: Slots(steps, rule, None, True, None, members).which_valid(slots)
        )

    def shortlist(self, task: str, rule: WindowRule | None) -> Any:
        return self.reading(
            task, lambda steps, members: Slots(steps, rule, None, True, None, members).shortlist()
        )

    def rows(self, task: str, slots: Ids, options: Any, seed: int) -> tuple[Mask, Batch | None]:
        """(which have not been evicted since they were drawn, their batch)."""
        request = SampleRequest(seeded_random(seed), *options)
        valid = self.which_valid(task, request.view.rule, slots)
        if not (valid := np.ones(len(slots), bool) if valid is None else valid).any():
            return valid, None
        return valid, self.outward(self.reading(task, _build, request, slots[valid]), request)


def _propose(
    steps: Steps, members: StepSet | None, request: SampleRequest, count: int, newest: int | None
) -> Offer:
    source = Slots(steps, request.view.rule, newest, True, None, members)
    request.choice(steps)
    if source.is_behind:
        raise StaleRead
    if not source.size:
        return _no_offer(source)

    def among_all(count: int, random: Random = request.random) -> Draws:
        if isinstance(request.pick, Prioritized):
            return by_priority(source, random, count)
        return Draws(source.propose(random, count))

    proposer: Proposer = among_all
    slot_count = source.size
    try:
        # The same probes each time: a weight that changed between rounds by chance would be a bias.
        probes = (
            source.which_valid(among_all(_PROBES, seeded_random(0)).slots) if is_thinned([source]) else None
        )
        if probes is not None and probes.sum() < _LEAST_VALID_PROBES:
            slots = source.shortlist()
            slots = slots if (valid := source.which_valid(slots)) is None else slots[valid]
            if not (slot_count := len(slots)):
                return _no_offer(source)
            proposer = request.pick.among([source], [slots], request.random, exact=True)
        drawn = proposer(count)
    except ZeroPriorities:
        return _no_offer(source, by_priority=True)
    if (valid := source.which_valid(drawn.slots)) is not None:
        drawn = drawn.select(valid)
    batch = _build(steps, members, request, drawn.slots) if len(drawn.slots) else None
    axes = weight_axes(steps, request.view, request.choice(steps)) if request.pick.adds else ()
    return Offer(
        drawn.mean_mass * slot_count, slot_count, valid, batch, drawn.masses, axes, is_thinned([source])
    )


def _no_offer(source: Slots, by_priority: bool = False) -> Offer:
    if source.has_any(by_priority):
        raise StaleRead
    return Offer()


def _build(steps: Steps, members: StepSet | None, request: SampleRequest, slots: Ids) -> Batch:
    return UNPADDED.execute(request.plan(steps, request.choice(steps), slots))
