"""Tells what an erasure or a rewrite would do, and how many of a task's ids still have a step.

Nothing here changes anything, or needs a lock.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from mmreplay._engine.editing.rewriting import _checked_values, _require_no_new_jumps, _rows_of
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.ranking import Ranking
from mmreplay._engine.live.writes import require_issued
from mmreplay._schema.labels import discards_in
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.runs import find
from mmreplay._util.trees import Path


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


def discarded_first_ids(log: TaskLog) -> Ids:
    """Return the first ids of the discarded episodes that have a step which is neither erased nor evicted."""
    discards = discards_in(log.labels.now())
    first_ids = discards.first_ids[discards.values]
    start, stop = log.bounds()
    has_steps = (first_ids >= start) & (first_ids < stop) & ~log.erased.contains(first_ids)
    if not has_steps.all():  # Such an episode may have later steps, and only a scan finds those.
        for first, last in log.blocks(start, stop, step_bytes=64):
            of_steps = log.link_rows(first, last).first_ids[~log.erased.mask(first, last)]
            rows, is_discarded = find(first_ids, of_steps)
            has_steps[rows[is_discarded]] = True
    return np.asarray(first_ids[has_steps])


def has_unfinished_erasure(log: TaskLog) -> bool:
    return bool(log.layout and log.layout.erasure and not log.layout.erasure.is_finished)


def check_rewrite(log: TaskLog, ids: Ids, leaves: Mapping[Path, Any]) -> None:
    """Raise the error with which `rewrite_steps` would refuse these ids or values. `ids` has one axis."""
    require_issued(log, ids)
    values = _checked_values(log, ids.shape, leaves)
    unique, from_end = np.unique(log.without_erased(ids)[::-1], return_index=True)
    is_stored = unique >= log.bounds()[0]
    if is_stored.any():
        values = {path: _rows_of(array, len(ids) - 1 - from_end[is_stored]) for path, array in values.items()}
        rewritten = _AsIfRewritten(log, unique[is_stored], values)
        _require_no_new_jumps(log, cast(TaskLog, rewritten), unique[is_stored], values)


class _AsIfRewritten:
    """Reads stored values for a log's jump detector, with new ones for the steps with some ascending ids."""

    def __init__(self, log: TaskLog, ids: Ids, values: Mapping[Path, Array]) -> None:
        self._log, self._ids, self._values = log, ids, values
        self.jump_detector = log.jump_detector

    def take_as_stored(self, path: Path, ids: Ids) -> Array:
        stored = self._log.take_as_stored(path, ids)
        if path in self._values:
            rows, is_new = find(self._ids, ids)
            stored[is_new] = self._values[path][rows[is_new]]
        return stored
