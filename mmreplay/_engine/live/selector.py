"""Keeping the set of a selection's steps current, at a cost that follows what has changed.

Conditions on steps are judged once for each new step. Those on episodes are judged on the table whenever
that or a label has changed, and then only the steps of episodes that came or went are visited.

A selection is a tuple of criteria, which hold no state (`_sampling/criteria.py`), and in each process a set
of ids. The set is bitmaps with counts, so a uniform draw is a rank that is
looked up, however rare the members are. One comparison with the live cursor tells that it is current.
Otherwise the new steps are judged, and the episodes whose verdict has changed are walked. Discards are a
selection without criteria, which a task that has none never makes.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmreplay._base import system
from mmreplay._base.arguments import Array, Ids, Mask
from mmreplay._base.blocks import blocks
from mmreplay._base.labels import DISCARDED, NO_IDS, Label, find
from mmreplay._base.retries import Moved
from mmreplay._engine.live.episodes import EpisodeList, EpisodeRows, Indexed
from mmreplay._format.links import LONGEST
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._sampling.criteria import Criterion, Episodes, Side, StepColumns, Where
from mmreplay._sampling.steps import Census


class Selector:
    """For one selection of one task. Safe between threads, which take turns, and across `fork`.

    `id_offset` is what a shard's ids lack of its cluster's.
    """

    def __init__(self, criteria: Sequence[Criterion], id_offset: int = 0) -> None:
        self.criteria, self._id_offset = tuple(criteria), id_offset
        self._locks: dict[int, threading.RLock] = {}
        self._found: Selected | None = None

    def members(self, log: Indexed) -> "Selected":
        found = self._found
        if found is not None and found.state == log.cursor.state() and found.log() is log:
            return found
        if log.is_retired:  # It is here for one call, and must not displace what the next needs.
            (found := Selected(log, self.criteria, self._id_offset)).catch_up(log, log.cursor.state())
            return found
        with self._locks.setdefault(system.lineage(), threading.RLock()):
            state, found = log.cursor.state(), self._found
            if found is None or found.log() is not log or found.revision != state[0] or found.is_midway:
                self._found = found = Selected(log, self.criteria, self._id_offset)
            found.catch_up(log, state)
        return found

    def revise(self, criteria: Sequence[Criterion]) -> None:
        """Take other `Episodes` in the places of those that it has."""
        self.criteria = tuple(criteria)
        if self._found is not None:
            self._found.revise(self.criteria)


class _Verdict(NamedTuple):
    """On episodes: those that are taken, or None for any, and those that are left out all the same."""

    taken: EpisodeRows | None = None
    rest_of: EpisodeRows | None = None
    discarded: Ids = NO_IDS


class Selected:
    """It is the `Members` of sampling. Any thread may draw from it while one catches up."""

    def __init__(self, log: Indexed, criteria: tuple[Criterion, ...], id_offset: int) -> None:
        self.log, self._criteria, self._id_offset = weakref.ref(log), criteria, id_offset
        self.key = ", ".join(map(str, criteria))
        self.revision, start = log.revision, log.bounds()[0]
        self.state: tuple[int, ...] | None = None
        self.census = Census(0, 0)
        self.is_midway = False  # In a change of the set, which only a death of the call leaves undone.
        self.ids = core.IdSet(start)
        self.count, self.contains, self.at, self.draw = (
            self.ids.count,
            self.ids.contains,
            self.ids.at,
            self.ids.draw,
        )
        self._sides = [each for each in criteria if isinstance(each, Side)]
        # By the place of each `Where`: the first ids of the episodes with a step that has passed so far.
        self._touched = {i: core.IdSet(start) for i, each in enumerate(criteria) if isinstance(each, Where)}
        self._passed = core.IdSet(start) if self._touched else None
        self._stop = self._judged_stop = start
        self._episodes = EpisodeList.empty(log)
        self._updates = log.cursor.state()[5]
        self._verdict = _Verdict()
        self._judged: tuple[Any, Any] = None, None  # The ended episodes and the labels of the verdict.
        self._left_out: list[str] = []

    def revise(self, criteria: tuple[Criterion, ...]) -> None:
        self._criteria, self.state, self._judged = criteria, None, (None, None)

    # Catching up

    def catch_up(self, log: Indexed, state: tuple[int, ...]) -> None:
        """A user's function that raises leaves all as it was, to be tried again."""
        _, start, stop, *_ = state
        if self._sides:
            log.require_episodes()
        for each in (self.ids, self._passed, *self._touched.values()):
            if each is not None:
                each.drop_below(start)
        if self._passed is not None and log.fields:
            self._judge_steps(log, self._passed, start, stop)
        labels, verdict = log.labels.now(), self._verdict
        has_episodes = any(isinstance(each, Episodes) for each in self._criteria)
        ended = self._ended(log, state) if has_episodes else None
        if ended is not self._judged[0] or (labels is not self._judged[1] and (labels or self._judged[1])):
            discarded = labels[DISCARDED].first_ids if DISCARDED in labels else NO_IDS
            verdict = (
                _Verdict(discarded=discarded)
                if ended is None
                else self._judge_episodes(ended, labels, discarded)
            )
        self.is_midway = True
        before, self._verdict = self._verdict, verdict
        first = max(self._stop, start)
        if verdict is not before and log.fields and not self._follow(log, before, start, first):
            first = start
        # Only the episodes that have ended can be taken, and those are followed whole.
        for block in blocks(first, stop, 64) if verdict.taken is None else ():
            self._assign(log, *block)
        self.census = Census(count := self.count(start, stop), stop - start - count)
        self._stop, self._judged, self.state, self.is_midway = stop, (ended, labels), state, False

    def _judge_steps(self, log: Indexed, passed: core.IdSet, start: int, stop: int) -> None:
        for first, last in log.blocks(max(self._judged_stop, start), stop):
            columns, first_ids = (
                StepColumns(log, first, last, self._id_offset),
                log.link_rows(first, last).first_ids,
            )
            mask = np.ones(last - first, bool)
            for place, touched in self._touched.items():
                where: Any = self._criteria[place]
                mask &= where.mask(columns)
                touched.add(first_ids[mask])
            passed.assign(first, mask.view(np.uint8))
            self._judged_stop = last

    def _ended(self, log: Indexed, state: Sequence[int]) -> EpisodeRows:
        if state[5] != self._updates and any(
            log.fields[path].mutable for path in (*log.roles.rewards, *log.roles.flags.values())
        ):
            self._episodes = EpisodeList.empty(log)
        log.require_episodes()
        require_rewards(log)
        self._episodes, self._updates = self._episodes.continued(log, state[1], state[2]), state[5]
        return self._episodes.ended

    def _judge_episodes(self, ended: EpisodeRows, labels: dict[str, Label], discarded: Ids) -> _Verdict:
        rows, is_closed, rest_of, left_out = (
            ended.undiscarded(labels),
            False,
            np.zeros(len(ended.first_ids), bool),
            [],
        )
        for place, criterion in enumerate(self._criteria):
            if isinstance(criterion, Episodes):
                table = rows.table(labels)
                table["first_ids"] += self._id_offset
                mask = criterion.mask(table)
                if criterion.is_rest:
                    rest_of |= find(rows.first_ids[mask], ended.first_ids)[1]
                    mask = ~mask
                else:
                    is_closed = True
                left_out.append(_account(criterion, table, mask))
            elif isinstance(criterion, Side):
                mask = criterion.mask(rows.first_ids + self._id_offset)
            else:
                mask = self._touched[place].contains(rows.first_ids)
            rows = rows.only(mask)
        self._left_out = left_out
        return _Verdict(rows if is_closed else None, ended.only(rest_of), discarded)

    def _follow(self, log: Indexed, before: _Verdict, start: int, stop: int) -> bool:
        """Revise the steps of the episodes whose verdict has changed. False if only a scan can find them."""
        after = self._verdict
        last_ids = [_differing(before.taken, after.taken)]
        if after.taken is None:
            changed = (
                np.setxor1d(before.discarded, after.discarded, assume_unique=True) if stop > start else NO_IDS
            )
            if (changed[:1] < start).any():
                return False
            changed = changed[changed < stop]
            last_ids = [
                _differing(before.rest_of, after.rest_of),
                log.links.seek(changed, np.full(len(changed), LONGEST))[0],
            ]
        ids = np.concatenate(last_ids)
        ids = ids[ids >= start]
        is_member = self.has_episodes(log.links.first_ids(ids))
        self.ids.assign_episodes(log.links, ids[~is_member], False, None)
        self.ids.assign_episodes(log.links, ids[is_member], True, self._passed)
        return True

    def _assign(self, log: Indexed, first: int, last: int) -> None:
        first_ids = log.link_rows(first, last).first_ids
        # Neighbours are mostly of one episode, and each run is judged once.
        runs = np.flatnonzero(np.diff(first_ids, prepend=-1))
        mask = self.has_episodes(first_ids[runs]).repeat(np.diff(runs, append=len(first_ids)))
        if self._passed is not None:
            mask &= self._passed.contains(np.arange(first, last))
        self.ids.assign(first, mask.view(np.uint8))

    # Asking

    def has_episodes(self, first_ids: Ids) -> Mask:
        taken, rest_of, discarded = self._verdict
        if taken is not None:
            return find(taken.first_ids, first_ids)[1]
        mask = ~find(discarded, first_ids)[1]
        if rest_of is not None:
            mask &= ~find(rest_of.first_ids, first_ids)[1]
        for side in self._sides:
            mask &= side.mask(first_ids + self._id_offset)
        return mask

    def episodes(self, log: Indexed) -> dict[str, Array]:
        """The table of those that have a selected step."""
        if (state := self.state) is None:
            raise Moved
        labels, ended = self._judged[1] or {}, self._judged[0]
        if ended is None:
            ended = self._ended(log, state)
        rows: EpisodeRows = ended.undiscarded(labels)
        mask = self.has_episodes(rows.first_ids)
        for touched in self._touched.values():
            mask &= touched.contains(rows.first_ids)
        return rows.only(mask).table(labels)

    def exclusions(self) -> str:
        start, stop = (self.state or (0, 0, 0))[1:3]
        reasons = [*self._left_out, *(f"it has only {side}" for side in self._sides)]
        if self._passed is not None:
            wheres = " and ".join(str(self._criteria[place]) for place in self._touched)
            reasons.append(f"{self._passed.count(start, stop)} steps meet {wheres}")
        if discarded := len(self._verdict.discarded):
            reasons.append(f"{discarded} episodes are discarded")
        return f"{self.count(start, stop)} of its {stop - start} steps are selected: {'; '.join(reasons)}"


def _differing(before: EpisodeRows | None, after: EpisodeRows | None) -> Ids:
    """The last ids of the episodes that only one has."""
    if before is None or after is None:
        return rows.last_ids if (rows := before or after) else NO_IDS
    gone, new = (
        one.last_ids[~find(other.first_ids, one.first_ids)[1]]
        for one, other in ((before, after), (after, before))
    )
    return np.concatenate([gone, new])


def _account(criterion: Episodes, table: dict[str, Array], mask: Mask) -> str:
    absent = (
        [name for name in criterion.condition if name not in table]
        if isinstance(criterion.condition, dict)
        else []
    )
    unknown = f" (no episode has the label {absent[0]!r})" if absent else ""
    return f"{criterion} keeps {np.count_nonzero(mask)} of {len(mask)} ended episodes{unknown}"
