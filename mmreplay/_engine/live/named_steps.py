"""Keeps a selection by ids to the steps that those ids meant, when a rewind gives the ids out again.

A step is known by its checksum. So this holds after any number of rewinds, and in a pickled selection.
"""

from dataclasses import replace

import numpy as np

from mmreplay._conditions.criteria import Criterion, EpisodeCriterion, NamedSteps, SplitSide, StepCriterion
from mmreplay._engine.live.episodes import IndexedSteps
from mmreplay._util.arrays import Ids, Mask


def ids_to_name(criterion: Criterion) -> Ids | None:
    """Return the ids of a criterion that is by ids, unless it has a note of their steps already."""
    if isinstance(criterion, SplitSide) or criterion.named or not isinstance(criterion.condition, np.ndarray):
        return None
    return criterion.condition


def stored_checksums(log: IndexedSteps, ids: Ids) -> Ids:
    """Return the checksum of each id's step, or -1 if that is not stored."""
    start, stop = log.bounds()
    checksums, is_stored = np.full(len(ids), -1, np.int64), (ids >= start) & (ids < stop)
    if is_stored.any():
        checksums[is_stored] = log.checksums_at(ids[is_stored])
    return checksums


def with_named_steps(log: IndexedSteps, criterion: Criterion) -> Criterion:
    """Return the criterion, and if it is by ids, with a note of the steps that they mean now."""
    ids = ids_to_name(criterion)
    if ids is None or isinstance(criterion, SplitSide):
        return criterion
    return replace(criterion, named=NamedSteps(log.timeline, stored_checksums(log, ids)))


def without_reissued(
    log: IndexedSteps, criterion: StepCriterion | EpisodeCriterion, ids: Ids, mask: Mask, id_offset: int
) -> Mask:
    """Return the criterion's `mask` of those stored steps, without the ones that only have a named id.

    On a shard, the criterion has the ids plus `id_offset`.
    """
    named = criterion.named
    if named is None or named.timeline == log.timeline or not mask.any():
        return mask
    chosen, kept = ids[mask], mask.copy()
    kept[mask] = (
        log.checksums_at(chosen) == named.checksums[criterion.condition.searchsorted(chosen + id_offset)]
    )
    return kept
