"""Keeps a selection by ids to the steps that those ids meant, when a rewind gives the ids out again.

A step is known by its checksum. So this holds after any number of rewinds, and in a pickled selection.
"""

from dataclasses import replace

import numpy as np

from mmreplay._conditions.criteria import Criterion, EpisodeCriterion, NamedSteps, SplitSide, StepCriterion
from mmreplay._engine.live.episodes import IndexedSteps
from mmreplay._util.arrays import Ids, Mask


def with_named_steps(log: IndexedSteps, criterion: Criterion) -> Criterion:
    """Return the criterion, and if it is by ids, with a note of the steps that they mean now."""
    if isinstance(criterion, SplitSide) or criterion.named or not isinstance(criterion.condition, np.ndarray):
        return criterion
    ids, (start, stop) = criterion.condition, log.bounds()
    checksums, is_stored = np.full(len(ids), -1, np.int64), (ids >= start) & (ids < stop)
    if is_stored.any():
        checksums[is_stored] = log.checksums_at(ids[is_stored])
    return replace(criterion, named=NamedSteps(log.timeline, checksums))


def without_reissued(
    log: IndexedSteps, criterion: StepCriterion | EpisodeCriterion, ids: Ids, mask: Mask
) -> Mask:
    """Return the criterion's `mask` of those stored steps, without the ones that only have a named id."""
    named = criterion.named
    if named is None or named.timeline == log.timeline or not mask.any():
        return mask
    chosen, kept = ids[mask], mask.copy()
    kept[mask] = log.checksums_at(chosen) == named.checksums[criterion.condition.searchsorted(chosen)]
    return kept
