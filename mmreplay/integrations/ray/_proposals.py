"""A shard's side of a draw.

It proposes from a set of slots that holds all the valid ones, and says how much that set weighs. A client
that shares the proposals out by those weights, and keeps the valid ones, draws exactly as from one buffer.
"""

from dataclasses import dataclass

import numpy as np

from mmreplay._base.arguments import Array, Batch, Ids
from mmreplay._engine.live.log import Log
from mmreplay._kernel import core
from mmreplay._sampling.batches import Request
from mmreplay._sampling.columns import columns_of
from mmreplay._sampling.output import Output
from mmreplay._sampling.picks import Prioritized, ZeroPriorities, by_priority
from mmreplay._sampling.sources import Drawn, Source
from mmreplay._sampling.views import weight_axes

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
    largest_mass: float = 1


def propose(log: Log, request: Request, count: int, newest: int | None) -> Offer:
    source, random = Source(log, request.view._rule, newest, True), request.random
    request.checked_columns(log, columns_of(log, request.prefixes))
    prioritized = isinstance(request.pick, Prioritized)
    if prioritized:
        log.require_priorities()

    def among_all(count: int, random: core.Random = random) -> Drawn:
        if prioritized:
            return by_priority(source, random, count)
        return Drawn(random.integers(source.first, source.last, count))

    try:
        slot_count, proposer = source.last - source.first, among_all
        # The same probes each time: a weight that changed between rounds by chance would be a bias.
        probes = None if source.rule is None else source.judge(among_all(_PROBES, core.Random(0)).slots)
        if probes is not None and probes.sum() < _LEAST_VALID_PROBES:
            slots = source.shortlist()
            slots = slots if (valid := source.judge(slots)) is None else slots[valid]
            if not (slot_count := len(slots)):
                return Offer()
            proposer = request.pick._list_proposer([source], [slots], random, exact=True)  # type: ignore[assignment]
        drawn = proposer(count)
    except ZeroPriorities:
        return Offer()
    if (valid := source.judge(drawn.slots)) is not None:
        drawn = drawn.select(valid)
    batch = build(log, request, drawn.slots) if len(drawn.slots) else None
    axes = weight_axes(log, request.view)
    return Offer(
        drawn.mean_mass * slot_count, slot_count, valid, batch, drawn.masses, axes, log.cursor.largest_mass
    )


def build(log: Log, request: Request, slots: Ids) -> Batch:
    columns, output = request.checked_columns(log, columns_of(log, request.prefixes)), Output()
    request.view._sized([(log, np.asarray(slots))])._build(log, columns, slots, output, request.random)
    return output.batch()
