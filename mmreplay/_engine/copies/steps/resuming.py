"""Going on with an earlier copy, because it was killed or because the source has grown since."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from mmreplay._engine.copies.steps.copier import Destination, StepCopier, label_copies
from mmreplay._engine.copies.steps.source import LogAccess, StepsToCopy
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._engine.query.identities import StepIndex
from mmreplay._format.links import is_marked_end
from mmreplay._schema.labels import NO_IDS, Label
from mmreplay._util.arrays import Ids

_ROWS_AT_ONCE = 1 << 16


class MarkedEnds(NamedTuple):
    """Steps after which `end_episode` was called in the source, perhaps only after they were copied."""

    first_ids: Ids  # Of their episodes in the source.
    copies: Ids  # Their ids in the destination.


def leave_out_copied(reading: LogAccess, chosen: StepsToCopy, had: StepIndex) -> MarkedEnds:
    """Take the steps that the destination has out of the chosen ones."""

    def look(log: TaskLog, position: int) -> tuple[Ids, Ids, MarkedEnds]:
        ids = chosen.following(log, position, _ROWS_AT_ONCE)
        if not len(ids):
            return ids, ids, MarkedEnds(ids, ids)
        copies = had.find(log, ids)
        marked = (copies >= 0) & is_marked_end(log.forward_words_at(ids))
        return ids, copies, MarkedEnds(log.links.first_ids(ids[marked]), copies[marked])

    parts = [MarkedEnds(NO_IDS, NO_IDS)]
    ids, copies, ends = reading(look, 0)
    while len(ids):
        is_missing = np.zeros(ids[-1] + 1 - ids[0], np.uint8)
        is_missing[ids - ids[0]] = copies < 0
        chosen.ids.assign(int(ids[0]), is_missing)
        parts.append(ends)
        ids, copies, ends = reading(look, int(ids[-1]) + 1)
    return MarkedEnds(*map(np.concatenate, zip(*parts, strict=True)))


def end_copied_episodes(dest: Destination, ends: MarkedEnds, labels: Mapping[str, Label]) -> None:
    """End the episodes that were open when their last step was copied. They get their labels first."""
    log = dest.log()
    is_stored = ends.copies >= log.bounds()[0]
    first_ids, copies = ends.first_ids[is_stored], ends.copies[is_stored]
    if not len(copies):
        return
    is_open = ~stored_ends(log, copies)
    if not is_open.any():
        return
    label_copies(dest, labels, first_ids[is_open], copies[is_open])
    with closing(StepCopier(dest)) as copier:
        copier.end_after(copies[is_open])
