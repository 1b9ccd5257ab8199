"""Tells what an erasure would do, and how many of a task's ids still have a step.

Nothing here changes anything, or needs a lock.
"""

from typing import NamedTuple

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.ranking import Ranking
from mmreplay._schema.labels import discards_in
from mmreplay._util.arrays import Ids
from mmreplay._util.runs import find


class StepCensus(NamedTuple):
    """What has become of the ids from a task's `start` to its `stop`, at one moment."""

    start: int
    stop: int
    erased: int
    displaced: int  # The task's `keep` has given these up, and they wait to be erased.
    discarded: int  # These count as stored, since they can be brought back.

    @property
    def stored(self) -> int:
        return self.stop - self.start - self.erased - self.displaced


def count_steps(log: TaskLog, reads_steps: bool) -> StepCensus:
    """Count a task's steps. Without `reads_steps`, none counts as displaced or discarded."""
    kept = log.undiscarded() if reads_steps else None
    if kept is None:
        start, stop = log.bounds()
        return StepCensus(start, stop, log.erased.count(start, stop), 0, 0)
    count = kept.step_count
    erased = log.erased.count(count.start, count.stop)
    displaced = len(Ranking(log.retention, count.start).catch_up(log, count.stop)) if log.retention else 0
    return StepCensus(count.start, count.stop, erased, displaced, count.excluded - erased - displaced)


def discarded_episodes(log: TaskLog) -> tuple[Ids, Ids]:
    """Return the first ids of the discarded episodes whose first step is evicted, and those of the others."""
    start, stop = log.bounds()
    discards = discards_in(log.labels.now())
    first_ids = discards.first_ids[discards.values & (discards.first_ids < stop)]
    return first_ids[first_ids < start], first_ids[first_ids >= start]


def discarded_first_ids(log: TaskLog) -> Ids:
    """Return the first ids of the discarded episodes that have a step which is neither erased nor evicted."""
    first_ids = np.concatenate(discarded_episodes(log))
    start, stop = log.bounds()
    has_steps = (first_ids >= start) & ~log.erased.contains(first_ids)
    if not has_steps.all():  # Such an episode may have later steps, and only a scan finds those.
        for first, last in log.blocks(start, stop, step_bytes=64):
            of_steps = log.link_rows(first, last).first_ids[~log.erased.mask(first, last)]
            rows, is_discarded = find(first_ids, of_steps)
            has_steps[rows[is_discarded]] = True
    return np.asarray(first_ids[has_steps])


def has_unfinished_erasure(log: TaskLog) -> bool:
    return bool(log.layout and log.layout.erasure and not log.layout.erasure.is_finished)
