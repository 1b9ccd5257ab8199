"""Going through a task's steps, or those of a selection: in blocks, or episode by episode."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._sampling.steps import StepSet, count_in_range, steps_at_one_moment
from mmreplay._schema.labels import NO_IDS
from mmreplay._util.arrays import Ids, Mask, blocks


def step_set_blocks(
    members: StepSet | None, start: int, stop: int, row_bytes: int
) -> Iterator[tuple[int, int, Mask | None]]:
    """(first, last, which of those steps count) for the blocks that have any. None stands for all."""
    for first, last in blocks(start, stop, row_bytes):
        count = count_in_range(members, first, last)
        if members is None or count == last - first:
            yield first, last, None
        elif count and (mask := members.contains(np.arange(first, last))).any():
            yield first, last, mask


class EpisodeOrder(NamedTuple):
    """An episode with gaps counts as one for each run of its steps."""

    ids: Ids  # Episode by episode.
    stops: Ids  # Where each episode stops among them.
    first_ids: Ids  # Each episode's, stored or not.
    is_finished: bool  # Whether nothing is to follow the last.
    is_whole: Mask  # Whether each has all of its episode, from the first step to an end.


def order_by_episode(log: TaskLog, members: StepSet | None) -> EpisodeOrder:
    parts, (members, start, stop) = [], steps_at_one_moment(log, members)
    for first, last, mask in step_set_blocks(members, start, stop, 64):
        links, kept = log.link_rows(first, last), slice(None) if mask is None else mask
        ends = links.ends(log.forward_words(first, last))
        parts.append(
            (links.ids[kept], links.first_ids[kept], links.positions[kept].astype(np.int32), ends[kept])
        )
    if not parts:
        return EpisodeOrder(NO_IDS, NO_IDS, NO_IDS, False, np.zeros(0, bool))
    ids, first_ids, positions, ends = map(np.concatenate, zip(*parts, strict=True))
    del parts
    order = np.argsort(first_ids, kind="stable")
    first_ids = first_ids[order]
    stops = np.append(
        np.flatnonzero((np.diff(first_ids) != 0) | (np.diff(positions[order]) != 1)) + 1, len(order)
    )
    last = int(ids[order[-1]])
    is_cut_short = log.links.after(np.array([last]), 2, False)[1][0] > 1 and members is not None
    has_ended = ends[order[stops - 1]]
    is_whole = has_ended & (positions[order[np.append(0, stops[:-1])]] == 0)
    return EpisodeOrder(
        ids[order], stops, first_ids[stops - 1], bool(has_ended[-1] or is_cut_short), is_whole
    )
