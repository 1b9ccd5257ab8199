"""A shard's side of a draw.

A slot is *valid* if its step is selected and the view's window can start there. For an `IndependentPick`, the
shard *proposes* slots: it draws them from a set that holds all the valid ones and perhaps others. Its *offer*
has the rows of the valid proposals, and that set's total mass. The client divides its proposals among the
shards in proportion to those totals, and so draws exactly as it would from one buffer. For any other pick,
the client chooses the slots itself, and the offer has just their rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from mmreplay._sampling.executor import UNPADDED, seeded_random
from mmreplay._sampling.picks.independent import IndependentPick, Proposer
from mmreplay._sampling.picks.pick import NothingToDraw
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import TaskSlots
from mmreplay._sampling.steps import Steps, StepSet
from mmreplay._sampling.views.view import weight_axes
from mmreplay._schema.element_names import Names
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path

# A shard first makes `_PROBES` trial proposals. If fewer than `_LEAST_VALID_PROBES` are valid, most proposals
# would be wasted, so it lists the valid slots and proposes from that list.
_PROBES = 64
_LEAST_VALID_PROBES = 16


@dataclass(frozen=True)
class Offer:
    """The rows that one shard offers from one task. The default is the offer of a shard that has nothing."""

    valid: Mask | None = None  # Which of the proposed slots are valid. None if all are.
    batch: Batch = field(default_factory=dict)  # A row for each valid slot. Empty if none is valid.
    masses: Array | None = None  # The mass of each of those rows.
    weight_axes: tuple[int, ...] = ()  # The axes of size 1 that the batch's "weights" need after the rows.
    # What `View.field_meanings` gives. The client checks that the tasks of one batch agree in it.
    field_meanings: Mapping[object, object] = field(default_factory=dict)
    element_names: Mapping[Path, Names] = field(default_factory=dict)  # They must agree in these too.
    total_mass: float = 0  # This and the next two describe the set of slots that the shard proposes from.
    slot_count: int = 0
    may_be_invalid: bool = False
    largest_mass: float = 1  # The largest mass that the shard knows of. New steps get that mass.


def offer_proposals(
    steps: Steps, step_set: StepSet | None, request: SampleRequest, count: int, newest: int | None
) -> Offer:
    """Have an `IndependentPick` propose `count` slots, and offer the rows of the valid ones."""
    pick = cast(IndependentPick, request.pick)
    task = TaskSlots(steps, request.view.rule, step_set, newest=newest)
    request.choice(steps, added=pick.adds)
    if task.is_mostly_evicted:
        raise StaleRead
    try:
        propose, slot_count = _choose_proposer(pick, task, request)
        draws = propose(count)
    except NothingToDraw as failure:
        if pick.can_draw(task, failure):
            raise StaleRead from None  # A writer has added something to draw meanwhile.
        return Offer()
    valid = task.which_valid(draws.slots)
    if valid is not None:
        draws = draws.select(valid)
    return replace(
        _offer_rows(steps, request, draws.slots, valid, pick.adds),
        masses=draws.masses,
        total_mass=draws.mean_mass * slot_count,
        slot_count=slot_count,
        may_be_invalid=task.may_be_invalid,
    )


def offer_slots(
    steps: Steps, step_set: StepSet | None, request: SampleRequest, slots: Ids, added: frozenset[str]
) -> Offer:
    """Offer the rows of the slots that a client has drawn, except for those that are no longer valid.

    `added` has the names that the client's pick adds to the batch.
    """
    valid = TaskSlots(steps, request.view.rule, step_set).which_valid(slots)
    return _offer_rows(steps, request, slots if valid is None else slots[valid], valid, added)


def _choose_proposer(pick: IndependentPick, task: TaskSlots, request: SampleRequest) -> tuple[Proposer, int]:
    """Return a function that proposes slots, and the number of slots that it proposes from."""
    if not task.size:
        raise NothingToDraw
    if task.may_be_invalid:
        # The seed is fixed, since a total mass that changed between rounds by chance would bias the draw.
        valid = task.which_valid(pick.propose_slots(task, seeded_random(0), _PROBES).slots)
        if valid is not None and valid.sum() < _LEAST_VALID_PROBES:
            slots = task.valid_among(task.shortlist())
            if not len(slots):
                raise NothingToDraw
            return pick.list_proposer([task], [slots], request.random, is_exact=True), len(slots)
    return partial(pick.propose_slots, task, request.random), task.size


def _offer_rows(
    steps: Steps, request: SampleRequest, slots: Ids, valid: Mask | None, added: frozenset[str]
) -> Offer:
    if not len(slots):
        return Offer(valid)
    view, choice = request.view, request.choice(steps, added=added)
    batch = UNPADDED.execute(request.plan(steps, choice, slots))
    axes = weight_axes(steps, view, choice) if "weights" in added else ()
    meanings = view.field_meanings(steps)
    return Offer(valid, batch, weight_axes=axes, field_meanings=meanings, element_names=choice.element_names)
