"""Goes through the steps of a task or a selection, either in blocks or episode by episode."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._sampling.steps import StepSet, count_in_range, steps_at_one_moment
from mmreplay._schema.labels import NO_IDS
from mmreplay._util.arrays import Ids, Mask, blocks


def step_set_blocks(
    step_set: StepSet | None, start: int, stop: int, row_bytes: int
) -> Iterator[tuple[int, int, Mask | None]]:
    """Yield (first, last, mask) for each block of the range that has a step of the set.

    A block goes from `first` to before `last`. The mask says which of its steps are in the set, and is None
    if all are. `step_set` is None for all steps of the task.
    """
    for first, last in blocks(start, stop, row_bytes):
        count = count_in_range(step_set, first, last)
        if step_set is None or count == last - first:
            yield first, last, None
        elif count:
            mask = step_set.contains(np.arange(first, last))
            if mask.any():
                yield first, last, mask


class EpisodeOrder(NamedTuple):
    """Steps that are sorted by episode.

    If steps are missing from the middle of an episode, each run of consecutive steps counts as an episode.
    """

    ids: Ids
    stops: Ids  # For each episode, the index in `ids` after its last step.
    first_ids: Ids  # The id of each episode's first step, even if that is evicted or not in the set.
    is_finished: bool  # Whether the last episode has ended, or goes on with a step that is not in the set.
    is_whole: Mask  # Whether each episode is complete, from its first step to its end.


def order_by_episode(log: TaskLog, step_set: StepSet | None) -> EpisodeOrder:
    """Sort the steps of the set, or with None all stored steps, so that each episode's are together."""
    step_set, start, stop = steps_at_one_moment(log, step_set)
    parts = []
    for first, last, mask in step_set_blocks(step_set, start, stop, 64):
        kept = slice(None) if mask is None else mask
        links = log.link_rows(first, last)
        ends = links.ends(log.forward_words(first, last))
        columns = links.ids, links.first_ids, links.positions.astype(np.int32), ends
        parts.append([column[kept] for column in columns])
    if not parts:
        return EpisodeOrder(NO_IDS, NO_IDS, NO_IDS, is_finished=False, is_whole=np.zeros(0, bool))
    ids, first_ids, positions, ends = map(np.concatenate, zip(*parts, strict=True))
    del parts
    order = np.argsort(first_ids, kind="stable")
    first_ids = first_ids[order]
    stops = np.flatnonzero((np.diff(first_ids) != 0) | (np.diff(positions[order]) != 1)) + 1
    stops = np.append(stops, len(order))
    has_ended = ends[order[stops - 1]]
    is_whole = has_ended & (positions[order[np.append(0, stops[:-1])]] == 0)
    _, steps_from_last = log.links.after(ids[order[-1:]], 2, cross=False)
    is_finished = bool(has_ended[-1] or (step_set is not None and steps_from_last[0] > 1))
    return EpisodeOrder(ids[order], stops, first_ids[stops - 1], is_finished, is_whole)
