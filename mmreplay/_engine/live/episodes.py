"""A task's ended episodes, listed from its index and kept current."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._engine.live.metadata_reader import MetadataReader
from mmreplay._format.links import LinkRows, Words, is_marked_end
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._sampling.steps import Steps
from mmreplay._schema.labels import ALL_FALSE, DISCARDED, NO_IDS, OWN_COLUMNS, Label, discards_in, find
from mmreplay._util import runs
from mmreplay._util.arrays import Array, Ids, Mask, blocks, squeezed


class Indexed(Steps, Protocol):
    """What following a task's episodes needs of its log."""

    cursor: core.Cursor
    labels: MetadataReader[Label]

    @property
    def links(self) -> core.Links: ...

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, int]]: ...

    def link_rows(self, start: int, stop: int) -> LinkRows: ...

    def identities(self, ids: Ids, first_ids: Ids) -> Ids: ...

    def forward_words(self, start: int, stop: int) -> Words: ...

    def forward_words_at(self, ids: Ids) -> Words: ...


class EpisodeRows(NamedTuple):
    """By their first ids, in order."""

    first_ids: Ids
    lengths: Ids
    returns: Array
    terminated: Mask
    last_ids: Ids
    identities: Ids

    def only(self, which: Any) -> "EpisodeRows":
        return EpisodeRows(*(column[which] for column in self))

    def columns(self, labels: dict[str, Label], id_offset: int = 0) -> EpisodeColumns:
        return EpisodeColumns(dict(zip(OWN_COLUMNS, self, strict=False)), labels, self.identities, id_offset)

    def undiscarded(self, labels: dict[str, Label]) -> "EpisodeRows":
        discards = discards_in(labels)
        return self.only(~discards.of(self.first_ids)) if discards.true_count else self


def joined_rows(parts: list[EpisodeRows]) -> EpisodeRows:
    return EpisodeRows(*runs.merge(parts))


class EpisodeList(NamedTuple):
    """The episodes that are wholly stored among the steps below `stop`. It never changes.

    Each step's index row and rewards are read once, in blocks; memory grows with the episodes, not the steps.
    """

    ended: runs.Runs  # Of the columns of `EpisodeRows`.
    open: EpisodeRows  # Few, unless many were cut.
    stop: int

    @classmethod
    def empty(cls, log: Indexed) -> "EpisodeList":
        rewards = {rest: log.fields[path] for rest, path in log.roles.parts("rewards").items()}
        # A group's return is the team's sum.
        shape = squeezed(rewards[()].shape) if () in rewards else ()
        is_complex = any(field.dtype.kind == "c" for field in rewards.values())
        returns = np.empty((0, *shape), complex if is_complex else float)
        none = EpisodeRows(NO_IDS, NO_IDS, returns, np.empty(0, bool), NO_IDS, NO_IDS)
        return cls((none,), none, 0)

    def all_ended(self) -> EpisodeRows:
        return EpisodeRows(*runs.flatten(self.ended))

    def ended_among(self, first_ids: Ids) -> EpisodeRows:
        return EpisodeRows(*runs.rows_at(self.ended, first_ids))

    def since(self, start: int) -> tuple["EpisodeList", EpisodeRows]:
        """Return it without the episodes that begin before that id, and the ended ones among those."""
        gone, ended = runs.cut(self.ended, start)
        return EpisodeList(ended, _from(self.open, start), max(self.stop, start)), EpisodeRows(*gone)

    def continued(self, log: Indexed, stop: int) -> tuple["EpisodeList", EpisodeRows]:
        """Return it with the steps below that id, and the episodes that have ended since."""
        stop = max(stop, self.stop)  # Another thread may have come further.
        parts, still_open = [self.open.only(slice(0))], self.open
        rewards = log.roles.rewards
        for first, last in blocks(self.stop, stop, 64 + sum(log.fields[p].row_bytes for p in rewards)):
            still_open = _with_steps(still_open, log, log.link_rows(first, last), rewards, parts)
        if len(still_open.last_ids):  # `end_episode` may come at any time after a step.
            still_open = _closed(
                still_open, is_marked_end(log.forward_words_at(still_open.last_ids)), log, parts
            )
        new = joined_rows(parts) if parts[1:] else parts[0]
        return EpisodeList(runs.extend(self.ended, new), still_open, stop), new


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
    rows.identities[len(known.first_ids) :] = log.identities(begun, begun)
    episode, is_whole = find(rows.first_ids, first_ids)
    episode = episode[is_whole]
    arrays = {path: log.fields[path].form.empty(ids.shape) for path in rewards}
    log.read_into(arrays, links.start, links.start + len(ids))
    for array in arrays.values():
        values = array.reshape(len(ids), -1, *rows.returns.shape[1:])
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


def episode_columns(log: Indexed, with_discarded: bool, id_offset: int = 0) -> EpisodeColumns:
    log.require_episodes()
    require_rewards(log)
    (start, stop), labels = log.labels.read_along_with(log.bounds)
    rows = EpisodeList.empty(log).since(start)[0].continued(log, stop)[1]
    if with_discarded:
        return rows.columns({DISCARDED: ALL_FALSE} | labels, id_offset)
    return rows.undiscarded(labels).columns(labels, id_offset)


def list_episodes(log: Indexed, with_discarded: bool) -> dict[str, Array]:
    return episode_columns(log, with_discarded).shown()
