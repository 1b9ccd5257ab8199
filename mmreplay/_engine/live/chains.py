"""Reading some steps of a task in blocks, as chains: runs of steps that follow each other in one stream."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mmreplay._base.arguments import Array, Ids, Mask, Path
from mmreplay._base.labels import Label
from mmreplay._engine.live.log import Log
from mmreplay._format.links import is_marked, marked
from mmreplay._kernel import core
from mmreplay._sampling.steps import Members


class Block(NamedTuple):
    ids: Ids
    values: dict[Path, Array]  # Entries for the fields that were asked for as they are stored.
    first_ids: Ids
    begins: Mask  # Whether each row is its episode's first.
    marked: Mask  # Whether `end_episode` ended it there.
    labels: dict[str, Label]
    chains: Ids  # The number of each row's.
    heads: Ids  # By chain: its first row,
    before_heads: Ids  # and the id of the step before that in its stream, or -1.
    tails: Ids  # The rows that are last in their chains, in order,
    go_on: Mask  # and whether a later block will have their successors.


def read_block(
    log: Log, members: Members | None, start: int, stop: int, most_rows: int, as_stored: Collection[Path]
) -> Block | None:
    """The first steps in the range, from at most that many ids in a row. None if it has none."""
    start = max(start, log.bounds()[0])
    if start >= stop or (members is not None and not members.count(start, stop)):
        return None
    first = start if members is None else members.at(np.zeros(1, np.int64), start, stop).item()
    last = min(first + most_rows, stop)
    last = next(log.blocks(first, last))[1] if log.values.varied else last
    links, is_marked_end = log.link_rows(first, last), is_marked(log.forward_words(first, last))
    ids, before, first_ids = links.ids, links.predecessors, links.first_ids
    if members is None or (mask := members.contains(ids)).all():
        values, earlier = (
            {
                path: (log.values.as_stored if path in as_stored else log.read)(path, first, last)
                for path in log.fields
            },
            before - first,
        )
    else:
        mask[0] = True  # Whatever another thread has made of the selection meanwhile.
        ids, before, first_ids, is_marked_end = ids[mask], before[mask], first_ids[mask], is_marked_end[mask]
        values = {
            path: (log.take_as_stored if path in as_stored else log.take)(path, ids) for path in log.fields
        }
        rows = np.where(mask, mask.cumsum() - 1, -1)
        earlier = np.where(before >= first, rows[np.maximum(before - first, 0)], -1)
    heads = np.flatnonzero(earlier < 0)
    numbers = np.empty(len(ids), np.int64)
    numbers[heads] = np.arange(len(heads))
    is_tail = np.ones(len(ids), bool)
    is_tail[earlier[earlier >= 0]] = False
    following = log.links.after(ids[tails := np.flatnonzero(is_tail)], 2, True)[0][:, 1].copy()
    go_on = (
        (following >= last) & (following < stop) & (True if members is None else members.contains(following))
    )
    chains, labels = numbers[core.chain_heads(earlier)], log.labels.now()
    return Block(
        ids,
        values,
        first_ids,
        first_ids == ids,
        is_marked_end,
        labels,
        chains,
        heads,
        before[heads],
        tails,
        go_on,
    )


def mark_ends(log: Log, ids: Ids) -> None:
    """As `end_episode` would have, after steps that have a successor already."""
    ids = ids[ids >= log.bounds()[0]]
    core.scatter(log.columns[log.defined.forward], ids, marked(log.forward_words_at(ids)))
