"""Lists the episodes of a task from its index, and keeps such a list up to date.

An episode is listed once it has ended, and for as long as its first step is neither evicted nor erased.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._engine.live.metadata_reader import MetadataReader
from mmreplay._format.links import LinkRows, Words, is_marked_end
from mmreplay._format.retention import Retention
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._sampling.steps import Steps
from mmreplay._schema.labels import NO_IDS, OWN_COLUMNS, Label
from mmreplay._util import runs
from mmreplay._util.arrays import Array, Ids, Mask, blocks, squeezed
from mmreplay._util.runs import find


class IndexedSteps(Steps, Protocol):
    """The parts of `TaskLog` that this module and the selector need, beyond those that sampling needs.

    Neither can import `TaskLog`, because `log.py` imports the selector to keep track of a task's discards.
    """

    cursor: core.Cursor  # The task's live cursor.
    labels: MetadataReader[Label]
    timeline: int
    retention: Retention | None

    @property
    def links(self) -> core.Links:
        """The links between the task's steps. `core.IdSet` needs the kernel's class, not just a protocol."""

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split a range of ids into blocks (first, last) whose values take little memory."""

    def link_rows(self, start: int, stop: int) -> LinkRows:
        """Read the index rows of a range of steps. Each links its step to earlier ones."""

    def scores(self, start: int, stop: int) -> Array:
        """Read the scores of a range of steps, in a task that has a `keep`."""

    def checksums_at(self, ids: Ids) -> Words:
        """Return the checksums of any stored steps."""

    def identities(self, ids: Ids, first_ids: Ids) -> Ids:
        """Return the identity of each stored step's episode, which begins at `first_ids`."""

    def forward_words(self, start: int, stop: int) -> Words:
        """Read the forward words of a range of steps. Each leads to the next step of its stream."""

    def forward_words_at(self, ids: Ids) -> Words:
        """Like `forward_words`, for any stored steps."""


class EpisodeRows(NamedTuple):
    """A table with one row for each episode, sorted by the id of its first step."""

    first_ids: Ids
    lengths: Ids
    returns: Array
    terminated: Mask
    last_ids: Ids
    identities: Ids  # See `query/identities.py`.

    def only(self, which: Any) -> "EpisodeRows":
        """Return the rows that a mask, a slice or an array of indices picks."""
        return EpisodeRows(*(column[which] for column in self))

    def columns(self, labels: dict[str, Label], id_offset: int = 0) -> EpisodeColumns:
        """Return the table with these labels, in the form that criteria are tested on."""
        return EpisodeColumns(dict(zip(OWN_COLUMNS, self, strict=False)), labels, self.identities, id_offset)


class EpisodeList(NamedTuple):
    """The episodes of a task among the steps below `stop`. It is immutable, so threads can share it.

    Each step's index row and rewards are read once, in blocks. The memory that it takes grows with the number
    of episodes, not with the number of steps.
    """

    ended: runs.Runs  # A table with the columns of `EpisodeRows`.
    open: EpisodeRows  # The episodes that have not ended. They are few, unless many were cut at jumps.
    stop: int
    updates: int = 0  # The task's count of in-place updates when the rewards were summed.

    @classmethod
    def empty(cls, log: IndexedSteps, start: int = 0) -> "EpisodeList":
        """Return a list that has no episodes, and goes on from the step `start`."""
        rewards = {rest: log.fields[path] for rest, path in log.roles.parts("rewards").items()}
        # If the rewards are a group with a field for each agent, the return is their sum.
        shape = squeezed(rewards[()].shape) if () in rewards else ()
        is_complex = any(field.dtype.kind == "c" for field in rewards.values())
        returns = np.empty((0, *shape), complex if is_complex else float)
        none = EpisodeRows(NO_IDS, NO_IDS, returns, np.empty(0, bool), NO_IDS, NO_IDS)
        return cls((none,), none, start)

    def all_ended(self) -> EpisodeRows:
        return EpisodeRows(*runs.flatten(self.ended))

    def caught_up(
        self, log: IndexedSteps, state: Sequence[int]
    ) -> tuple["EpisodeList", EpisodeRows, EpisodeRows]:
        """Return (the list for that state of the live cursor, newly ended episodes, evicted ended episodes).

        `state` is a result of `cursor.state()`. If an update may have changed rewards or flags, all steps are
        read again, and every episode is new.
        """
        _, start, stop, _, _, updates = state
        log.require_episodes()
        require_rewards(log)
        evicted, ended = runs.cut(self.ended, start)
        paths = (*log.roles.rewards, *log.roles.flags.values())
        if updates != self.updates and any(log.fields[path].mutable for path in paths):
            base = EpisodeList.empty(log, start)
        else:
            first_kept = self.open.first_ids.searchsorted(start)
            still_open = self.open.only(slice(first_kept, None)) if first_kept else self.open
            base = EpisodeList(ended, still_open, max(self.stop, start))
        return *base._extended(log, stop, updates), EpisodeRows(*evicted)

    def _extended(self, log: IndexedSteps, stop: int, updates: int) -> tuple["EpisodeList", EpisodeRows]:
        """Read the steps up to `stop`, and return (the longer list, the episodes that have newly ended)."""
        stop = max(stop, self.stop)  # Another thread may have come further.
        ended = [self.open.only(slice(0))]  # It begins with an empty table, which has the right dtypes.
        still_open = self.open
        # The 64 bytes are a rough allowance for the arrays that are computed from a step's index row.
        row_bytes = 64 + sum(log.fields[path].row_bytes for path in log.roles.rewards)
        for first, last in blocks(self.stop, stop, row_bytes):
            rows, has_ended = _add_steps(still_open, log, first, last)
            still_open = _move_ended(rows, has_ended, log, ended)
        if len(still_open.last_ids):  # `end_episode` may be called at any time after a step was stored.
            is_marked = is_marked_end(log.forward_words_at(still_open.last_ids))
            still_open = _move_ended(still_open, is_marked, log, ended)
        new = EpisodeRows(*runs.merge(ended)) if len(ended) > 1 else ended[0]
        return EpisodeList(runs.extend(self.ended, new), still_open, stop, updates), new


def _add_steps(opened: EpisodeRows, log: IndexedSteps, first: int, last: int) -> tuple[EpisodeRows, Mask]:
    """Count a block of steps into the episodes `opened` earlier, and into those that begin in the block.

    Return (new rows for all those episodes, which of them have ended).
    """
    links = log.link_rows(first, last)
    ids = links.ids
    begun = ids[(links.positions == 0) & ~log.erased.mask(first, last)]
    # Each episode that begins here gets a row with its first id and zeros.
    zeros = [np.zeros((len(begun), *column.shape[1:]), column.dtype) for column in opened[1:]]
    rows = EpisodeRows._make(map(np.concatenate, zip(opened, (begun, *zeros), strict=True)))
    rows.identities[len(opened.first_ids) :] = log.identities(begun, begun)
    # A step's episode is not listed if its first step has been evicted or erased.
    row, is_listed = find(rows.first_ids, links.first_ids)
    row = row[is_listed]
    rewards = {path: log.fields[path].form.empty(ids.shape) for path in log.roles.rewards}
    log.read_into(rewards, first, last)
    for array in rewards.values():
        values = array.reshape(len(ids), -1, *rows.returns.shape[1:])
        np.add.at(rows.returns, row, values[is_listed].sum(axis=1, dtype=rows.returns.dtype))
    np.maximum.at(rows.last_ids, row, ids[is_listed])
    np.maximum.at(rows.lengths, row, links.positions[is_listed] + 1)
    is_end = links.ends(log.forward_words(first, last))
    has_ended = np.zeros(len(rows.first_ids), bool)
    has_ended[row[is_end[is_listed]]] = True
    return rows, has_ended


def _move_ended(
    rows: EpisodeRows, has_ended: Mask, log: IndexedSteps, ended: list[EpisodeRows]
) -> EpisodeRows:
    """Append the episodes that have ended to `ended`, and return those that are still open."""
    if not has_ended.any():
        return rows
    closed = rows.only(has_ended)
    ended.append(closed._replace(terminated=log.terminated(closed.last_ids)))
    return rows.only(~has_ended)
