"""Listing a task's ended episodes from its index."""

import numpy as np

from mmreplay._base.arguments import Array, Ids, squeezed
from mmreplay._base.blocks import blocks
from mmreplay._engine.live.log import Log
from mmreplay._sampling.misreadings import warn_of_misreadings

_REWARDS = ("rewards",)


def list_episodes(log: Log) -> dict[str, Array]:
    """The episodes that have ended and are wholly in the stored range, by their first step.

    It reads the index and the rewards once, in blocks; memory grows with the episodes, not the steps.
    """
    start, stop = log.bounds()
    warn_of_misreadings(log, "ends", "rewards")
    rewards = {path: field for path, field in log.fields.items() if path[:1] == _REWARDS}
    # A group's return is the team's sum.
    return_shape = squeezed(rewards[_REWARDS].shape) if _REWARDS in rewards else ()
    complex_rewards = any(field.dtype.kind == "c" for field in rewards.values())
    # The episodes that have begun and not ended: few, unless many were cut.
    open_ids: Ids = np.empty(0, np.int64)
    open_returns: Array = np.empty((0, *return_shape), np.complex128 if complex_rewards else np.float64)
    parts = [(open_ids, open_ids, open_returns, np.empty(0, bool))]

    for first, last in blocks(start, stop, 64 + sum(field.row_bytes for field in rewards.values())):
        links = log.link_rows(first, last)
        ids, first_ids = links.ids, links.first_ids
        begun = np.concatenate([open_ids, ids[first_ids == ids]])
        returns = np.zeros((len(begun), *return_shape), open_returns.dtype)
        returns[: len(open_ids)] = open_returns
        episode = np.searchsorted(begun, first_ids)
        whole = np.append(begun, -1)[episode] == first_ids
        for path in rewards:
            values = log.read(path, first, last).reshape(last - first, -1, *return_shape)
            np.add.at(returns, episode[whole], values[whole].sum(axis=1, dtype=returns.dtype))
        ends = whole & links.ends(log.forward_words(first, last))
        lengths = links.positions[ends] + 1
        parts.append((first_ids[ends], lengths, returns[episode[ends]], log.terminated(ids[ends])))
        still_open = np.ones(len(begun), bool)
        still_open[episode[ends]] = False
        open_ids, open_returns = begun[still_open], returns[still_open]

    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return {
        name: column[order]
        for name, column in zip(("first_ids", "lengths", "returns", "terminated"), columns, strict=True)
    }


def order_by_episode(log: Log) -> tuple[Ids, Ids, bool]:
    """(the ids, episode by episode; where each episode stops among them; whether the last has ended)."""
    start, stop = log.bounds()
    first_ids = np.arange(start, stop)
    if start == stop:
        return first_ids, first_ids, False
    for first, last in blocks(start, stop, 64):
        first_ids[first - start : last - start] = log.link_rows(first, last).first_ids
    order = np.argsort(first_ids, kind="stable")
    stops = np.append(np.flatnonzero(np.diff(first_ids[order])) + 1, len(order))
    last = start + int(order[-1])
    return (
        start + order,
        stops,
        bool(log.link_rows(last, last + 1).ends(log.forward_words(last, last + 1))[0]),
    )
