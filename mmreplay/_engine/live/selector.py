"""Keeps the set of a selection's steps up to date, at a cost that depends only on what has changed.

A selection is a tuple of criteria (`_conditions/criteria.py`). Each process that uses it holds the ids of the
matching steps in a `core.IdSet`. That is a bitmap with counts, so a uniform draw is one look-up by rank,
however few steps match. One comparison with the live cursor tells whether the set is up to date.

If it is not, the set catches up. Each new step is tested once. An episode is tested when it ends, and again
when one of its labels changes. All episodes are tested again only for a criterion that may compare them with
each other. Then the steps of the episodes whose result has changed are added or removed, by following their
links.

Threads share the set, and one may draw from it while another catches up. A call that needs the set to stand
still borrows it with `settled`. If the set must change while it is borrowed, the selection goes on with a
copy.

A task's undiscarded steps are a selection without criteria. Its set is built only if the task has discards,
erased steps or a `keep`. The episodes that a `keep` has displaced count as discarded here.
"""

import copy
import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from mmreplay._conditions.columns import EpisodeColumns, StepColumns
from mmreplay._conditions.criteria import Criterion, EpisodeCriterion, SplitSide, StepCriterion
from mmreplay._engine.live.episodes import EpisodeList, EpisodeRows, IndexedSteps
from mmreplay._engine.live.named_steps import without_reissued
from mmreplay._engine.live.ranking import DisplacedEpisodes
from mmreplay._kernel import core
from mmreplay._sampling.steps import StepCount, episode_ends
from mmreplay._schema.labels import ALL_FALSE, NO_IDS, Label, discards_in
from mmreplay._util import runs, system
from mmreplay._util.arrays import Ids, Mask, blocks
from mmreplay._util.retries import StaleRead


class Selector:
    """Supplies the current steps of one selection of one task. It is safe between threads and across forks.

    `id_offset` is added to a shard's ids to give those of its cluster.
    """

    def __init__(self, criteria: Sequence[Criterion], id_offset: int = 0) -> None:
        self._criteria = tuple(criteria)
        self._id_offset = id_offset
        self._locks: system.LocksByProcess = {}
        self._current: SelectedSteps | None = None

    def members(self, log: IndexedSteps) -> "SelectedSteps":
        """Return the selection's steps as of now. Only a catch-up takes the lock."""
        current = self._current
        if current is not None and current.state == log.cursor.state() and current.log() is log:
            return current
        if log.is_retired:  # This log serves only one call, so its set must not replace the lasting one.
            current = SelectedSteps(log, self._criteria, self._id_offset, {})
            current.catch_up(log)
            return current
        with system.own_lock(self._locks):
            current = self._current
            if current is None or current.log() is not log or not current.can_catch_up(log):
                self._current = current = SelectedSteps(log, self._criteria, self._id_offset, self._locks)
            if current.state != log.cursor.state():
                current.catch_up(log)
        return current

    def revise(self, criteria: Sequence[Criterion]) -> None:
        """Replace the criteria by the same kinds in the same order. Only an `EpisodeCriterion` may differ."""
        self._criteria = tuple(criteria)
        if self._current is not None:
            self._current.revise(self._criteria)


class _EpisodeResults(NamedTuple):
    """The ended episodes, and which of them the criteria have accepted. It is immutable."""

    episodes: EpisodeList  # It is kept up to date only if the selection has an `EpisodeCriterion`.
    labels: dict[str, Label]  # The labels that the episodes were tested with.
    # If the selection takes only ended episodes, this flags those that it takes. If it takes open ones too,
    # it flags the ended ones that it leaves out. Either way, an episode that is still open needs no flag.
    flagged: Label = ALL_FALSE
    # For errors: how many episodes each criterion kept. It is None if only some episodes were tested.
    summaries: list[str] | None = None


class SelectedSteps:
    """The steps of a selection in one open log, as a `StepSet` for sampling.

    Any thread may draw from it. Only a thread that holds the selector's lock may make it catch up.
    """

    def __init__(
        self, log: IndexedSteps, criteria: tuple[Criterion, ...], id_offset: int, locks: system.LocksByProcess
    ) -> None:
        self.log = weakref.ref(log)
        self._criteria = criteria
        self._id_offset = id_offset
        self._locks = locks
        self.key = ", ".join(map(str, criteria))
        self._revision = log.revision
        start = log.bounds()[0]
        # The `cursor.state()` that the set is right for. It is None before the first catch-up, while the
        # ids are changing, and after `revise`.
        self.state: tuple[int, ...] | None = None
        self.step_count = StepCount(0, start, start)
        self.is_half_updated = False  # It stays set if an exception stops a catch-up while ids are changing.
        self.is_settled = False  # Whether this is a copy from `settled`, which never catches up.
        self._borrowers: weakref.WeakSet[SelectedSteps] = weakref.WeakSet()  # The copies that share `ids`.
        self._use_ids(core.IdSet(start))
        self._assigned_stop = start  # The steps from this id on have not been put into the set or left out.

        # For the index of each `StepCriterion`: the first ids of the episodes with a step that has passed it
        # and the earlier ones.
        on_steps = [index for index, criterion in enumerate(criteria) if isinstance(criterion, StepCriterion)]
        self._episodes_passed = {index: core.IdSet(start) for index in on_steps}
        self._steps_passed = core.IdSet(start) if on_steps else None  # The steps that passed every one.
        self._tested_stop = start  # The steps from this id on have not been tested.

        self._sides = [criterion for criterion in criteria if isinstance(criterion, SplitSide)]
        on_episodes = [criterion for criterion in criteria if isinstance(criterion, EpisodeCriterion)]
        self._tests_episodes = bool(on_episodes)
        # Only ended episodes are tested. A complement leaves out those that match, so it takes open ones.
        self._takes_only_ended = any(not criterion.is_complement for criterion in on_episodes)
        # Whether a criterion may compare episodes with each other. After any change, all are then tested.
        self._needs_all = any(criterion.needs_all for criterion in on_episodes)
        self.episode_list = EpisodeList.empty(log)  # `episodes` uses it if no criterion needs such a list.
        self._results = _EpisodeResults(self.episode_list, {})
        self._tested_by: tuple[Criterion, ...] | None = None  # The criteria that gave those results.
        self._displaced = DisplacedEpisodes(log.retention) if log.retention else None
        self._stored_labels: dict[str, Label] = {}  # The labels of those results, without the displaced.

    def _use_ids(self, ids: core.IdSet) -> None:
        """Take this set, and expose its methods directly, which saves a Python call in each draw."""
        self.ids = ids
        self.count, self.contains, self.at, self.draw = ids.count, ids.contains, ids.at, ids.draw

    def revise(self, criteria: tuple[Criterion, ...]) -> None:
        """Take other criteria. The next catch-up tests all episodes with them."""
        self._criteria, self.state = criteria, None

    # Catching up

    def can_catch_up(self, log: IndexedSteps) -> bool:
        """Return False if the set must be built anew, because fields have changed or a catch-up broke off."""
        return self._revision == log.revision and not self.is_half_updated

    def catch_up(self, log: IndexedSteps) -> None:
        """Update the set to the task's state at one moment, whatever a writer evicts meanwhile.

        If a user's function raises an error, the set stays as it was, and the next call tries again.
        """
        state, stored_labels = log.labels.read_along_with(log.cursor.state)
        log.cursor.raise_if_changed()  # An erasure takes its episodes' discards away.
        _, start, stop, *_ = state
        labels = self._displaced.add_to(stored_labels, log, start, stop) if self._displaced else stored_labels
        if self._sides:
            log.require_episodes()
        if self._borrowers:
            # Leave the present sets to the borrowers, and go on with copies.
            self._use_ids(self.ids.copy())
            self._episodes_passed = {index: ids.copy() for index, ids in self._episodes_passed.items()}
            self._borrowers.clear()
        if self._steps_passed is not None:
            for ids in (self._steps_passed, *self._episodes_passed.values()):
                ids.drop_below(start)
            if log.fields:
                self._test_new_steps(log, self._steps_passed, start, stop)
        before, criteria = self._results, self._criteria
        if self._tests_episodes:
            results, last_ids = self._test_changed_episodes(log, state, labels)
        else:
            results, last_ids = before._replace(labels=labels), NO_IDS
        # No user's function runs from here on, and the set of ids begins to change.
        self.state, self.is_half_updated = None, True
        self.ids.drop_below(start)
        self._results, self._tested_by, self._stored_labels = results, criteria, stored_labels
        first = max(self._assigned_stop, start)
        self._assign_episodes(log, last_ids, start)
        if not self._takes_only_ended:
            if not self._follow_discards(log, discards_in(before.labels), start, first):
                first = start
            for block in blocks(first, stop, row_bytes=64):
                self._assign_block(log, *block)
        self.step_count = StepCount(self.count(start, stop), start, stop)
        self._assigned_stop, self.state, self.is_half_updated = stop, state, False

    def _test_new_steps(self, log: IndexedSteps, steps_passed: core.IdSet, start: int, stop: int) -> None:
        """Apply each `StepCriterion` to the steps that have not been tested yet."""
        for first, last in log.blocks(max(self._tested_stop, start), stop):
            columns = StepColumns(log, first, last, self._id_offset)
            first_ids = log.link_rows(first, last).first_ids[columns.ids - first]
            mask = np.ones(columns.size, bool)
            for index, episodes_passed in self._episodes_passed.items() if columns.size else ():
                criterion = cast(StepCriterion, self._criteria[index])
                mask &= without_reissued(
                    log, criterion, columns.ids, criterion.mask(columns), self._id_offset
                )
                episodes_passed.add(first_ids[mask])
            steps_passed.add(columns.ids[mask])
            self._tested_stop = last

    def _test_changed_episodes(
        self, log: IndexedSteps, state: Sequence[int], labels: dict[str, Label]
    ) -> tuple[_EpisodeResults, Ids]:
        """Test the episodes whose result may have changed, and return (the new results, last ids).

        The last ids name the episodes whose steps must be added or removed. Those are the episodes whose flag
        has changed, and the flagged episodes that have lost their first step.
        """
        before = self._results
        episodes, new, gone = before.episodes.caught_up(log, state)
        results = before._replace(episodes=episodes, labels=labels)
        relabelled = _relabelled_episodes(before.labels, labels)
        if relabelled is None or self._tested_by is not self._criteria:
            rows, is_all = episodes.all_ended(), True
        elif not (len(new.first_ids) or len(gone.first_ids) or len(relabelled)):
            return results, NO_IDS
        elif self._needs_all:
            rows, is_all = episodes.all_ended(), True
        else:
            rows, is_all = EpisodeRows(*runs.merge([new, runs.rows_at(episodes.ended, relabelled)])), False
        is_flagged, summaries = self._test_episodes(log, rows, labels)
        differs = is_flagged != before.flagged.of(rows.first_ids)
        _, start, *_ = state
        flagged = before.flagged.since(start).updated(Label(rows.first_ids[differs], is_flagged[differs]))
        last_ids = np.concatenate([rows.last_ids[differs], gone.last_ids[before.flagged.of(gone.first_ids)]])
        return results._replace(flagged=flagged, summaries=summaries if is_all else None), last_ids

    def _test_episodes(
        self, log: IndexedSteps, rows: EpisodeRows, labels: dict[str, Label]
    ) -> tuple[Mask, list[str]]:
        """Apply all criteria to these episodes, and return (which are flagged, the summaries)."""
        is_flagged = np.zeros(len(rows.first_ids), bool)
        summaries = []
        # The rows that have passed all criteria so far. Each criterion sees only those.
        kept = np.flatnonzero(~discards_in(labels).of(rows.first_ids))
        for index, criterion in enumerate(self._criteria):
            if isinstance(criterion, EpisodeCriterion):
                left = rows if len(kept) == len(is_flagged) else rows.only(kept)
                columns = left.columns(labels, self._id_offset)
                meets = without_reissued(
                    log, criterion, left.first_ids, criterion.mask(columns), self._id_offset
                )
                mask = meets != criterion.is_complement
                if not self._takes_only_ended:
                    is_flagged[kept[~mask]] = True
                summaries.append(_summarise(criterion, columns, mask))
            elif isinstance(criterion, SplitSide):
                mask = criterion.mask(rows.identities[kept] + self._id_offset)
            else:
                mask = self._episodes_passed[index].contains(rows.first_ids[kept])
            kept = kept[mask]
        is_flagged[kept] = self._takes_only_ended
        return is_flagged, summaries

    def _follow_discards(self, log: IndexedSteps, before: Label, start: int, stop: int) -> bool:
        """Update the steps below `stop` of the episodes that were discarded or restored since `before`.

        Return False if those steps can be found only by a scan of the whole task.
        """
        changed = discards_in(self._results.labels).changes_since(before) if stop > start else NO_IDS
        if not len(changed):
            return True
        if changed[0] < start:
            return False  # The episode's first step is evicted, so no link leads to its other steps.
        last_ids, _ = episode_ends(log.links, changed[changed < stop])
        self._assign_episodes(log, last_ids, start)
        return True

    def _assign_episodes(self, log: IndexedSteps, last_ids: Ids, start: int) -> None:
        """Add or remove all stored steps of the episodes that have these last ids, as the results say."""
        if len(last_ids):
            ids = last_ids[last_ids >= start]
            is_member = self._takes_episodes(log, ids, log.links.first_ids(ids))
            self.ids.assign_episodes(log.links, ids[~is_member], is_member=False, among=None)
            self.ids.assign_episodes(log.links, ids[is_member], is_member=True, among=self._steps_passed)

    def _assign_block(self, log: IndexedSteps, first: int, last: int) -> None:
        """Add or remove each step from `first` to before `last`, as the results say."""
        erased_count = log.erased.count(first, last)
        if erased_count == last - first:  # Their index is not worth reading.
            self.ids.assign(first, np.zeros(erased_count, np.uint8))
            return
        first_ids = log.link_rows(first, last).first_ids
        # Neighbouring steps mostly belong to one episode, so each run of such steps is looked up only once.
        starts = np.flatnonzero(np.diff(first_ids, prepend=-1))
        is_taken = self._takes_episodes(log, first + starts, first_ids[starts])
        mask = is_taken.repeat(np.diff(starts, append=len(first_ids)))
        if self._steps_passed is not None:
            mask &= self._steps_passed.contains(np.arange(first, last))
        if erased_count:
            mask &= ~log.erased.mask(first, last)
        self.ids.assign(first, mask.view(np.uint8))

    # Queries

    def settled(self) -> "SelectedSteps":
        """Return a copy that shares the present ids. They stay as they are for as long as the copy lives.

        Raise `StaleRead` if the set must be built anew.
        """
        if self.is_settled:
            return self
        with system.own_lock(self._locks):
            log = self.log()
            if log is None or not self.can_catch_up(log):
                raise StaleRead
            # The caller has just caught up. Doing so again is cheap, unless a criterion needs all episodes.
            if self.state is None or (not self._needs_all and self.state != log.cursor.state()):
                self.catch_up(log)
            borrower = copy.copy(self)
            self._borrowers.add(borrower)
        borrower.is_settled = True
        return borrower

    def has_episodes(self, ids: Ids) -> Mask:
        """Return whether the selection takes each stored step's episode."""
        log = self._live_log()
        return self._takes_episodes(log, ids, log.links.first_ids(ids))

    def displaced(self, first_ids: Ids) -> Mask:
        """Return whether the task's `keep` has displaced each of these episodes."""
        return (self._displaced.label if self._displaced else ALL_FALSE).of(first_ids)

    def _live_log(self) -> IndexedSteps:
        log = self.log()
        if log is None:
            raise StaleRead
        return log

    def _takes_episodes(self, log: IndexedSteps, ids: Ids, first_ids: Ids) -> Mask:
        """Return whether the selection takes each stored step's episode, which begins at `first_ids`."""
        results = self._results
        if self._takes_only_ended:
            return results.flagged.of(first_ids)
        mask = ~discards_in(results.labels).of(first_ids)
        if log.erased:
            mask &= ~log.erased.contains(ids)
        if self._tests_episodes:
            mask &= ~results.flagged.of(first_ids)
        for side in self._sides:
            mask &= side.mask(log.identities(ids, first_ids) + self._id_offset)
        return mask

    def episodes(self, log: IndexedSteps) -> EpisodeColumns:
        """Return the ended episodes that have a selected step."""
        if not self.is_settled:
            settled = self.settled()
            columns = settled.episodes(log)
            self.episode_list = settled.episode_list  # The next call goes on from there.
            return columns
        state, results = self.state, self._results
        if state is None:
            raise StaleRead
        if self._tests_episodes:
            rows = results.episodes.all_ended()
        else:
            self.episode_list, _, _ = self.episode_list.caught_up(log, state)
            rows = self.episode_list.all_ended()
        mask = self._takes_episodes(log, rows.last_ids, rows.first_ids)
        for episodes_passed in self._episodes_passed.values():
            mask &= episodes_passed.contains(rows.first_ids)
        return rows.only(mask).columns(self._stored_labels, self._id_offset)

    def exclusions(self) -> str:
        """Say how many steps are selected and what each criterion keeps, for an error message."""
        _, start, stop = self.step_count
        results = self._results
        summaries = results.summaries
        if summaries is None:
            summaries = self._test_episodes(self._live_log(), results.episodes.all_ended(), results.labels)[1]
        reasons = [*summaries, *(f"it has only {side}" for side in self._sides)]
        if self._steps_passed is not None:
            wheres = " and ".join(str(self._criteria[index]) for index in self._episodes_passed)
            reasons.append(f"{self._steps_passed.count(start, stop)} steps meet {wheres}")
        if discarded := discards_in(self._stored_labels).true_count:
            reasons.append(f"{discarded} episodes are discarded")
        if erased := self._live_log().erased.count(start, stop):
            reasons.append(f"{erased} steps are erased")
        return f"{self.count(start, stop)} of its {stop - start} steps are selected: {'; '.join(reasons)}"


def _relabelled_episodes(before: dict[str, Label], after: dict[str, Label]) -> Ids | None:
    """Return the first ids of the episodes whose labels differ, or None if a label is new or retyped."""
    if before is after:
        return NO_IDS
    if before.keys() != after.keys() or any(before[name].dtype != after[name].dtype for name in after):
        return None
    return np.concatenate([NO_IDS, *(after[name].changes_since(before[name]) for name in after)])


def _summarise(criterion: EpisodeCriterion, columns: EpisodeColumns, mask: Mask) -> str:
    """Say how many episodes a criterion has kept, for the error about an empty selection."""
    summary = f"{criterion} keeps {np.count_nonzero(mask)} of {len(mask)} ended episodes"
    unknown = criterion.describe_unknown_label(columns)
    return f"{summary} ({unknown})" if unknown else summary
