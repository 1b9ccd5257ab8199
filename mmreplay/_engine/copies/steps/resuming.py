"""Going on with an earlier copy, because it was killed or because the source has grown since."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from mmreplay._engine.copies.steps.copier import StepCopier
from mmreplay._engine.copies.steps.destination import Destination, label_copies
from mmreplay._engine.copies.steps.source import LogAccess, StepsToCopy
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._engine.query.identities import StepIndex
from mmreplay._format.links import is_marked_end
from mmreplay._schema.labels import NO_IDS, Label
from mmreplay._util.arrays import Ids

_ROWS_AT_ONCE = 1 << 16


class MarkedEnds(NamedTuple):
    """Copied steps after which `end_episode` was called in the source, perhaps only after the copy."""

    first_ids: Ids  # The first id of each one's episode in the source.
    copies: Ids  # The id of each in the destination.


def leave_out_copied(access: LogAccess, steps: StepsToCopy, copied: StepIndex) -> MarkedEnds:
    """Remove from `steps` those that the destination has already, and return the marked ends among those."""

    def look_up(log: TaskLog, ids: Ids) -> tuple[Ids, MarkedEnds]:
        copies = copied.find(log, ids)
        is_marked = (copies >= 0) & is_marked_end(log.forward_words_at(ids))
        return copies, MarkedEnds(log.links.first_ids(ids[is_marked]), copies[is_marked])

    parts = [MarkedEnds(NO_IDS, NO_IDS)]
    for ids, (copies, ends) in steps.scan(access, look_up, _ROWS_AT_ONCE):
        is_missing = np.zeros(ids[-1] + 1 - ids[0], np.uint8)
        is_missing[ids - ids[0]] = copies < 0
        steps.ids.assign(int(ids[0]), is_missing)
        parts.append(ends)
    return MarkedEnds(*map(np.concatenate, zip(*parts, strict=True)))


def end_copied_episodes(dest: Destination, ends: MarkedEnds, labels: Mapping[str, Label]) -> None:
    """End the episodes that were still open when their last step was copied. They get their labels first."""
    log = dest.log()
    is_stored = ends.copies >= log.bounds()[0]
    if not is_stored.any():
        return
    first_ids, copies = ends.first_ids[is_stored], ends.copies[is_stored]
    is_open = ~stored_ends(log, copies)
    if is_open.any():
        label_copies(dest, labels, first_ids[is_open], copies[is_open])
        with closing(StepCopier(dest)) as copier:
            copier.end_after(copies[is_open])
