"""Keeping the set of a selection's steps current, at a cost that follows what has changed.

A selection is a tuple of criteria (`_conditions/criteria.py`), and in each process a set of ids. The set is
bitmaps with counts, so a uniform draw is a rank that is looked up, however rare the members are. One
comparison with the live cursor tells that it is current.

Otherwise each new step is judged once. An episode is judged when it ends, and again when one of its labels
changes. Only a criterion that compares episodes with each other needs all of them again. Then the steps of
the episodes whose verdict has changed are walked.

Threads share the set, and one may draw from it while another catches up. A call that needs it to stand still
borrows it. If the set must change before it is given back, the selection goes on with a copy.

Discards are a selection without criteria, which a task that has none never makes.
"""

import copy
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmreplay._conditions.columns import EpisodeColumns, StepColumns
from mmreplay._conditions.criteria import Criterion, EpisodeCriterion, SplitSide, StepCriterion
from mmreplay._engine.live.episodes import EpisodeList, EpisodeRows, Indexed, joined_rows
from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._sampling.steps import StepCount
from mmreplay._schema.labels import ALL_FALSE, NO_IDS, Label, discards_in
from mmreplay._util import system
from mmreplay._util.arrays import Ids, Mask, blocks
from mmreplay._util.retries import StaleRead

_Locks = dict[int, threading.RLock]


def _turn(locks: _Locks) -> threading.RLock:
    return locks.setdefault(system.lineage(), threading.RLock())


class Selector:
    """For one selection of one task. Safe between threads, which take turns, and across `fork`.

    `id_offset` is what a shard's ids lack of its cluster's.
    """

    def __init__(self, criteria: Sequence[Criterion], id_offset: int = 0) -> None:
        self.criteria, self._id_offset = tuple(criteria), id_offset
        self._locks: _Locks = {}
        self._found: SelectedSteps | None = None

    def members(self, log: Indexed) -> "SelectedSteps":
        found = self._found
        if found is not None and found.state == log.cursor.state() and found.log() is log:
            return found
        if log.is_retired:  # It is here for one call, and must not displace what the next needs.
            (found := SelectedSteps(log, self.criteria, self._id_offset, {})).catch_up(log)
            return found
        with _turn(self._locks):
            found = self._found
            if found is None or found.log() is not log or found.revision != log.revision or found.is_midway:
                self._found = found = SelectedSteps(log, self.criteria, self._id_offset, self._locks)
            if found.state != log.cursor.state():
                found.catch_up(log)
        return found

    def revise(self, criteria: Sequence[Criterion]) -> None:
        """Take other `EpisodeCriterion` in the places of those that it has."""
        self.criteria = tuple(criteria)
        if self._found is not None:
            self._found.revise(self.criteria)


class _Verdict(NamedTuple):
    """What is known of the episodes. It never changes."""

    episodes: EpisodeList  # Kept current only for a selection that has `EpisodeCriterion`.
    updates: int  # The task's count of updates when their rewards were summed.
    labels: dict[str, Label]
    # The ended episodes that are taken. Where open ones are taken too, the ended ones that are left out.
    chosen: Label = ALL_FALSE
    accounts: list[str] | None = None  # What each criterion has kept, if it has judged all episodes at once.


class SelectedSteps:
    """It is the `Members` of sampling. Any thread may draw from it while one catches up."""

    def __init__(self, log: Indexed, criteria: tuple[Criterion, ...], id_offset: int, locks: _Locks) -> None:
        self.log, self._criteria, self._id_offset = weakref.ref(log), criteria, id_offset
        self.key = ", ".join(map(str, criteria))
        self.revision, start = log.revision, log.bounds()[0]
        self.state: tuple[int, ...] | None = None
        self.step_count = StepCount(0, start, start)
        self.is_midway = False  # In a change of the set, which only a death of the call leaves undone.
        self.is_settled = False  # Whether it has borrowed another's set, and never catches up.
        self._locks = locks
        self._borrowers: weakref.WeakSet[SelectedSteps] = weakref.WeakSet()
        self._use(core.IdSet(start))
        self._sides = [each for each in criteria if isinstance(each, SplitSide)]
        # By the place of each `StepCriterion`: the first ids of the episodes with a step that has passed so
        # far.
        self._touched = {
            i: core.IdSet(start) for i, each in enumerate(criteria) if isinstance(each, StepCriterion)
        }
        self._passed = core.IdSet(start) if self._touched else None
        self._stop = self._judged_stop = start
        on_episodes = [each for each in criteria if isinstance(each, EpisodeCriterion)]
        self._judges_episodes = bool(on_episodes)
        self._takes_only_ended = any(not each.is_complement for each in on_episodes)
        self._needs_all = any(each.needs_all for each in on_episodes)
        self._verdict = _Verdict(EpisodeList.empty(log), log.cursor.state()[5], {})
        self.listed = self._verdict  # For `episodes`, where no criterion lists them.
        self._judged_by: tuple[Criterion, ...] | None = None

    def _use(self, ids: core.IdSet) -> None:
        self.ids, self.count, self.contains, self.at, self.draw = (
            ids,
            ids.count,
            ids.contains,
            ids.at,
            ids.draw,
        )

    def revise(self, criteria: tuple[Criterion, ...]) -> None:
        self._criteria, self.state = criteria, None

    # Catching up

    def catch_up(self, log: Indexed) -> None:
        """Make the set that of one moment, whatever a writer evicts meanwhile.

        A user's function that raises leaves all as it was, to be tried again.
        """
        state, labels = log.labels.read_along_with(log.cursor.state)
        _, start, stop, *_ = state
        if self._sides:
            log.require_episodes()
        if self._borrowers:
            self._use(self.ids.copy())
            self._touched = {place: touched.copy() for place, touched in self._touched.items()}
            self._borrowers.clear()
        for each in (self._passed, *self._touched.values()):
            if each is not None:
                each.drop_below(start)
        if self._passed is not None and log.fields:
            self._judge_steps(log, self._passed, start, stop)
        before, criteria = self._verdict, self._criteria
        if self._judges_episodes:
            verdict, last_ids = self._judge_changes(log, state, labels)
        else:
            verdict, last_ids = before._replace(labels=labels), NO_IDS
        self.state, self.is_midway = None, True
        self.ids.drop_below(start)
        self._verdict, self._judged_by = verdict, criteria
        first = max(self._stop, start)
        self._reassign(log, last_ids, start)
        if not self._takes_only_ended:
            if not self._follow_discards(log, discards_in(before.labels), start, first):
                first = start
            for block in blocks(first, stop, 64):
                self._assign(log, *block)
        self.step_count = StepCount(self.count(start, stop), start, stop)
        self._stop, self.state, self.is_midway = stop, state, False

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

    def _judge_changes(
        self, log: Indexed, state: Sequence[int], labels: dict[str, Label]
    ) -> tuple[_Verdict, Ids]:
        """Return the new verdict, and the last ids of the episodes for which it is another."""
        before = self._verdict
        verdict, new, gone = _continued(before, log, state)
        verdict, relabelled = verdict._replace(labels=labels), _relabelled(before.labels, labels)
        if relabelled is None or self._judged_by is not self._criteria:
            rows, is_all = verdict.episodes.all_ended(), True
        elif not (len(new.first_ids) or len(gone.first_ids) or len(relabelled)):
            return verdict, NO_IDS
        elif self._needs_all:
            rows, is_all = verdict.episodes.all_ended(), True
        else:
            rows, is_all = joined_rows([new, verdict.episodes.ended_among(relabelled)]), False
        is_chosen, accounts = self._judge(rows, verdict.labels)
        differs = is_chosen != before.chosen.of(rows.first_ids)
        chosen = before.chosen.since(state[1]).updated(Label(rows.first_ids[differs], is_chosen[differs]))
        last_ids = np.concatenate([rows.last_ids[differs], gone.last_ids[before.chosen.of(gone.first_ids)]])
        return verdict._replace(chosen=chosen, accounts=accounts if is_all else None), last_ids

    def _judge(self, rows: EpisodeRows, labels: dict[str, Label]) -> tuple[Mask, list[str]]:
        """Return which of them are chosen, and what each criterion has kept."""
        is_chosen, accounts = np.zeros(len(rows.first_ids), bool), []
        kept = np.flatnonzero(~discards_in(labels).of(rows.first_ids))
        for place, criterion in enumerate(self._criteria):
            if isinstance(criterion, EpisodeCriterion):
                left = rows if len(kept) == len(is_chosen) else rows.only(kept)
                columns = left.columns(labels, self._id_offset)
                mask = criterion.mask(columns) != criterion.is_complement
                if not self._takes_only_ended:
                    is_chosen[kept[~mask]] = True
                accounts.append(_account(criterion, columns, mask))
            elif isinstance(criterion, SplitSide):
                mask = criterion.mask(rows.identities[kept] + self._id_offset)
            else:
                mask = self._touched[place].contains(rows.first_ids[kept])
            kept = kept[mask]
        is_chosen[kept] = self._takes_only_ended
        return is_chosen, accounts

    def _follow_discards(self, log: Indexed, before: Label, start: int, stop: int) -> bool:
        """Revise the steps below `stop` whose episodes came or went. False if only a scan can find them."""
        changed = discards_in(self._verdict.labels).changes_since(before) if stop > start else NO_IDS
        if not len(changed):
            return True
        if changed[0] < start:
            return False
        changed = changed[changed < stop]
        self._reassign(log, log.links.seek(changed, np.full(len(changed), MAX_EPISODE_STEPS))[0], start)
        return True

    def _reassign(self, log: Indexed, last_ids: Ids, start: int) -> None:
        """Bring the steps of these episodes into line with the verdict."""
        if len(last_ids):
            ids = last_ids[last_ids >= start]
            is_member = self._takes(log, ids, log.links.first_ids(ids))
            self.ids.assign_episodes(log.links, ids[~is_member], False, None)
            self.ids.assign_episodes(log.links, ids[is_member], True, self._passed)

    def _assign(self, log: Indexed, first: int, last: int) -> None:
        first_ids = log.link_rows(first, last).first_ids
        # Neighbours are mostly of one episode, and each run is judged once.
        runs = np.flatnonzero(np.diff(first_ids, prepend=-1))
        mask = self._takes(log, first + runs, first_ids[runs]).repeat(np.diff(runs, append=len(first_ids)))
        if self._passed is not None:
            mask &= self._passed.contains(np.arange(first, last))
        self.ids.assign(first, mask.view(np.uint8))

    # Asking

    def settled(self) -> "SelectedSteps":
        if self.is_settled:
            return self
        with _turn(self._locks):
            log = self.log()
            if log is None or self.revision != log.revision or self.is_midway:
                raise StaleRead
            # A second catch-up is short, unless a criterion compares all episodes.
            if self.state is None or (not self._needs_all and self.state != log.cursor.state()):
                self.catch_up(log)
            self._borrowers.add(borrower := copy.copy(self))
        borrower.is_settled = True
        return borrower

    def has_episodes(self, ids: Ids) -> Mask:
        log = self.log()
        if log is None:
            raise StaleRead
        return self._takes(log, ids, log.links.first_ids(ids))

    def _takes(self, log: Indexed, ids: Ids, first_ids: Ids) -> Mask:
        """Return whether it takes the episodes of some stored steps, which have those first ids."""
        verdict = self._verdict
        if self._takes_only_ended:
            return verdict.chosen.of(first_ids)
        mask = ~discards_in(verdict.labels).of(first_ids)
        if self._judges_episodes:
            mask &= ~verdict.chosen.of(first_ids)
        for side in self._sides:
            mask &= side.mask(log.identities(ids, first_ids) + self._id_offset)
        return mask

    def episodes(self, log: Indexed) -> EpisodeColumns:
        """Return those that have a selected step."""
        if not self.is_settled:
            columns = (now := self.settled()).episodes(log)
            self.listed = now.listed
            return columns
        state, verdict = self.state, self._verdict
        if state is None:
            raise StaleRead
        listed = verdict
        if not self._judges_episodes:
            listed = self.listed = _continued(self.listed, log, state)[0]
        rows = listed.episodes.all_ended()
        mask = self._takes(log, rows.last_ids, rows.first_ids)
        for touched in self._touched.values():
            mask &= touched.contains(rows.first_ids)
        return rows.only(mask).columns(verdict.labels, self._id_offset)

    def exclusions(self) -> str:
        (_, start, stop), verdict = self.step_count, self._verdict
        accounts = verdict.accounts
        if accounts is None:
            accounts = self._judge(verdict.episodes.all_ended(), verdict.labels)[1]
        reasons = [*accounts, *(f"it has only {side}" for side in self._sides)]
        if self._passed is not None:
            wheres = " and ".join(str(self._criteria[place]) for place in self._touched)
            reasons.append(f"{self._passed.count(start, stop)} steps meet {wheres}")
        if discarded := discards_in(verdict.labels).true_count:
            reasons.append(f"{discarded} episodes are discarded")
        return f"{self.count(start, stop)} of its {stop - start} steps are selected: {'; '.join(reasons)}"


def _continued(
    verdict: _Verdict, log: Indexed, state: Sequence[int]
) -> tuple[_Verdict, EpisodeRows, EpisodeRows]:
    """Return it with the present episodes, and the episodes that came and that went."""
    _, start, stop, _, _, updates = state
    log.require_episodes()
    require_rewards(log)
    episodes, gone = verdict.episodes.since(start)
    if updates != verdict.updates and any(
        log.fields[path].mutable for path in (*log.roles.rewards, *log.roles.flags.values())
    ):
        episodes = EpisodeList.empty(log).since(start)[0]
    episodes, new = episodes.continued(log, stop)
    return verdict._replace(episodes=episodes, updates=updates), new, gone


def _relabelled(before: dict[str, Label], after: dict[str, Label]) -> Ids | None:
    """Return the first ids of the episodes whose labels differ. None if a label is new or retyped."""
    if before is after:
        return NO_IDS
    if before.keys() != after.keys() or any(before[name].dtype != after[name].dtype for name in after):
        return None
    return np.concatenate([NO_IDS, *(after[name].changes_since(before[name]) for name in after)])


def _account(criterion: EpisodeCriterion, columns: EpisodeColumns, mask: Mask) -> str:
    account = f"{criterion} keeps {np.count_nonzero(mask)} of {len(mask)} ended episodes"
    lack = criterion.lack(columns)
    return f"{account} ({lack})" if lack else account
