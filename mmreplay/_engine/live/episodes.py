"""A task's ended episodes, listed from its index and kept current."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay._base.arguments import Array, Ids, Mask, squeezed
from mmreplay._base.blocks import blocks
from mmreplay._base.labels import DISCARDED, NO_IDS, OWN_COLUMNS, Label, find
from mmreplay._engine.live.notes import Notes
from mmreplay._format.links import LinkRows, Words, is_marked
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._sampling.steps import Steps


class Indexed(Steps, Protocol):
    """What following a task's episodes needs of its log."""

    cursor: core.Cursor
    labels: Notes[Label]

    @property
    def links(self) -> core.Links: ...

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, int]]: ...

    def link_rows(self, start: int, stop: int) -> LinkRows: ...

    def forward_words(self, start: int, stop: int) -> Words: ...

    def forward_words_at(self, ids: Ids) -> Words: ...


class EpisodeRows(NamedTuple):
    """By their first ids, in order."""

    first_ids: Ids
    lengths: Ids
    returns: Array
    terminated: Mask
    last_ids: Ids

    def only(self, which: Any) -> "EpisodeRows":
        return EpisodeRows(*(column[which] for column in self))

    def table(self, labels: dict[str, Label]) -> dict[str, Array]:
        """As users get it, in new arrays."""
        own = {name: column.copy() for name, column in zip(OWN_COLUMNS, self, strict=False)}
        return own | {name: label.of(self.first_ids) for name, label in labels.items()}

    def undiscarded(self, labels: dict[str, Label]) -> "EpisodeRows":
        return self.only(~labels[DISCARDED].of(self.first_ids)) if DISCARDED in labels else self


def _joined(parts: list[EpisodeRows]) -> EpisodeRows:
    rows = EpisodeRows(*map(np.concatenate, zip(*parts, strict=True)))
    return (
        rows if (np.diff(rows.first_ids) > 0).all() else rows.only(np.argsort(rows.first_ids, kind="stable"))
    )


class EpisodeList(NamedTuple):
    """The episodes that are wholly stored among the steps below `stop`. It never changes.

    Each step's index row and rewards are read once, in blocks; memory grows with the episodes, not the steps.
    """

    ended: EpisodeRows
    open: EpisodeRows  # Few, unless many were cut.
    stop: int

    @classmethod
    def empty(cls, log: Indexed) -> "EpisodeList":
        rewards = {rest: log.fields[path] for rest, path in log.roles.parts("rewards").items()}
        # A group's return is the team's sum.
        shape = squeezed(rewards[()].shape) if () in rewards else ()
        is_complex = any(field.dtype.kind == "c" for field in rewards.values())
        none = EpisodeRows(
            NO_IDS, NO_IDS, np.empty((0, *shape), complex if is_complex else float), np.empty(0, bool), NO_IDS
        )
        return cls(none, none, 0)

    def continued(self, log: Indexed, start: int, stop: int) -> "EpisodeList":
        """For a later stored range. `ended` stays the same object if no episode has ended or gone."""
        stop = max(stop, self.stop)  # Another thread may have come further.
        parts, still_open = [_from(self.ended, start)], _from(self.open, start)
        rewards = log.roles.rewards
        for first, last in blocks(
            max(self.stop, start), stop, 64 + sum(log.fields[p].row_bytes for p in rewards)
        ):
            still_open = _with_steps(still_open, log, log.link_rows(first, last), rewards, parts)
        if len(still_open.last_ids):  # `end_episode` may come at any time after a step.
            still_open = _closed(still_open, is_marked(log.forward_words_at(still_open.last_ids)), log, parts)
        return EpisodeList(_joined(parts) if parts[1:] else parts[0], still_open, stop)


def _from(rows: EpisodeRows, start: int) -> EpisodeRows:
    gone = rows.first_ids.searchsorted(start)
    return rows.only(slice(gone, None)) if gone else rows


def _with_steps(
    known: EpisodeRows, log: Indexed, links: LinkRows, rewards: list[Any], ended: list[EpisodeRows]
) -> EpisodeRows:
    ids, first_ids = links.ids, links.first_ids
    begun = ids[links.positions == 0]
    grown: list[Any] = [
        np.concatenate([own, np.zeros((len(begun), *own.shape[1:]), own.dtype)]) for own in known[1:]
    ]
    rows = EpisodeRows(np.concatenate([known.first_ids, begun]), *grown)
    episode, is_whole = find(rows.first_ids, first_ids)
    episode = episode[is_whole]
    for path in rewards:
        values = log.read(path, links.start, links.start + len(ids)).reshape(
            len(ids), -1, *rows.returns.shape[1:]
        )
        np.add.at(rows.returns, episode, values[is_whole].sum(axis=1, dtype=rows.returns.dtype))
    np.maximum.at(rows.last_ids, episode, ids[is_whole])
    np.maximum.at(rows.lengths, episode, links.positions[is_whole] + 1)
    has_ended = np.zeros(len(rows.first_ids), bool)
    has_ended[episode[links.ends(log.forward_words(links.start, links.start + len(ids)))[is_whole]]] = True
    return _closed(rows, has_ended, log, ended)


def _closed(rows: EpisodeRows, has_ended: Mask, log: Indexed, ended: list[EpisodeRows]) -> EpisodeRows:
    """Those that are left."""
    if not has_ended.any():
        return rows
    closed = rows.only(has_ended)
    ended.append(closed._replace(terminated=log.terminated(closed.last_ids)))
    return rows.only(~has_ended)


def list_episodes(log: Indexed, with_discarded: bool) -> dict[str, Array]:
    log.require_episodes()
    require_rewards(log)
    rows, labels = EpisodeList.empty(log).continued(log, *log.bounds()).ended, log.labels.now()
    if not with_discarded:
        return rows.undiscarded(labels).table(labels)
    return rows.table({DISCARDED: Label(NO_IDS, np.empty(0, bool))} | labels)
