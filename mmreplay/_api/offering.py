"""Offers whole episodes, or single steps, to a task that has a `keep`.

Each offer gets a score. If that is too low, nothing is written and no lock is taken. Otherwise the offer is
appended in one piece. `_engine/live/ranking.py` says which of the stored offers the task holds.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mmreplay._api.collecting import Values
from mmreplay._api.editing import erase_displaced
from mmreplay._api.full_disk import retry_if_disk_full
from mmreplay._api.handles import TaskHandle
from mmreplay._engine.live.buffer_directory import is_disk_full
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.ranking import Ranking
from mmreplay._format.retention import Retention, comparable
from mmreplay._schema.jumps import CutAtJumps
from mmreplay._schema.keep import Best
from mmreplay._schema.scores import Scorer, random_score, random_scores, scorer_for
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import ArgumentError, StorageError

# Displaced steps are erased once they are half as many as the capacity, and take at least this much.
_LEAST_ERASED_BYTES = 1 << 20

Append = Callable[[TaskLog, Ids], int]
"""Appends the offers with these indices, and returns the first id. After -1 it must be called again."""


class OfferSink:
    """Stores the offers that are good enough, and erases those that they displace. Threads may share it."""

    def __init__(self, task: TaskHandle) -> None:
        self._task = task
        # A thread takes the ranking out of this list while it uses it. Another thread then makes its own.
        self._idle: list[tuple[TaskLog, Ranking]] = []
        self._bar: tuple[TaskLog | None, int, float] = None, 0, -math.inf  # (log, start, threshold)

    def may_take(self, log: TaskLog, score: float) -> bool:
        """Return False if a score is sure to be too low. Within one log, the threshold only rises."""
        known_log, start, threshold = self._bar
        return score > threshold or known_log is not log or start != log.bounds()[0]

    def store(self, log: TaskLog, scores: Array, lengths: Ids, append: Append) -> Ids:
        """Make these offers, which were scored for that log. Return the first id of each, or -1."""
        first_ids = np.full(len(scores), -1)
        if not (len(scores) and self.may_take(log, scores.max())):
            return first_ids
        for _ in attempts():
            now = self._task.refresh_to_append()
            if now.timeline != log.timeline:
                return first_ids  # The offers belong to what a rewind has taken back.
            try:
                chosen = self._ranked(now, lambda ranking: ranking.admitted(scores, lengths))
            except StaleRead:
                continue
            if not len(chosen):
                return first_ids
            first = self._append(now, partial(append, now, chosen))
            if first >= 0:
                first_ids[chosen] = first + np.cumsum(lengths[chosen]) - lengths[chosen]
                return self._settle(log, scores, first_ids)
        raise StorageError(
            f"other handles keep changing task {log.name!r} under this write; nothing was stored"
        )

    def _append(self, log: TaskLog, append: Callable[[], int]) -> int:
        """Return `append()`. If the disk is full and there are displaced steps, erase those and return -1."""
        try:
            return retry_if_disk_full(self._task, append)
        except StorageError as error:
            if not (
                is_disk_full(error) and self._task.run_read(self._ranked, lambda each: each.displaced_steps)
            ):
                raise
        erase_displaced(self._task, log)
        return -1

    def _settle(self, log: TaskLog, scores: Array, first_ids: Ids) -> Ids:
        """Return the ids with -1 for the offers that are displaced already, and erase such if it is time."""

        def look(now: TaskLog) -> tuple[TaskLog, Mask, bool]:
            def judge(ranking: Ranking) -> tuple[TaskLog, Mask, bool]:
                least = max(ranking.capacity // 2, _LEAST_ERASED_BYTES // now.known_layout.row_bytes, 1)
                is_held = ranking.beat_cutoff(scores, first_ids) & ~now.erased.contains(first_ids)
                return now, is_held, ranking.displaced_steps >= least

            if now.timeline != log.timeline:
                return now, np.zeros(len(scores), bool), False
            result: tuple[TaskLog, Mask, bool] = self._ranked(now, judge)
            return result

        now, is_held, is_due = self._task.run_read(look)
        if is_due:
            # The offers are stored, so this call must not fail. The next erasure finishes this one.
            with suppress(StorageError):
                erase_displaced(self._task, now)
        return np.where(is_held, first_ids, -1)

    def _ranked(self, log: TaskLog, function: Callable[[Ranking], Any]) -> Any:
        """Return `function(ranking)` for the log's present steps."""
        start, stop = log.bounds()
        try:
            known_log, ranking = self._idle.pop()
        except IndexError:
            known_log = None
        if known_log is not log or ranking.start != start:
            ranking = Ranking(retention_of(log), start)
        ranking.catch_up(log, stop)
        result = function(ranking)
        self._idle[:], self._bar = [(log, ranking)], (log, start, ranking.threshold)
        return result


def retention_of(log: TaskLog) -> Retention:
    if log.retention is None:
        raise ArgumentError(f"a rewind has replaced task {log.name!r} by one that has no `keep`; write again")
    return log.retention


class Scoring:
    """Numbers and scores the offers to one log."""

    def __init__(self, log: TaskLog, cuts: CutAtJumps = CutAtJumps.AS_THE_TASK) -> None:
        self.log, self.retention = log, retention_of(log)
        keep = self.retention.keep
        self._scorer: Scorer | None = scorer_for(keep, log.roles) if isinstance(keep, Best) else None
        self.is_random = self._scorer is None
        self.cuts_at_jumps = cuts == CutAtJumps.ALWAYS or (
            cuts == CutAtJumps.AS_THE_TASK and bool(log.roles.cutting_successions())
        )

    def of_steps(self, values: Values, count: int) -> Array:
        """Return the score of each of these steps."""
        first = self.log.cursor.number_offers(count)
        if self._scorer is None:
            return random_scores(self.retention.salt, first, count)
        return comparable(self._scorer(values))

    def of_episode(self, values: Callable[[], Values]) -> float:
        """Return the score of one episode. `values` is called only if the score depends on them."""
        number = self.log.cursor.number_offers(1)
        if self._scorer is None:
            return random_score(self.retention.salt, number)
        return float(comparable(self._scorer(values()))[0])

    def require_room(self, length: int) -> None:
        if length > self.retention.capacity:
            raise ArgumentError(
                f"an episode has more steps than task {self.log.name!r} can hold, which is "
                f"{self.retention.capacity}, and `keep` takes whole episodes. End episodes by a flag or by "
                'end_episode, resize the task, or use a task with unit="step"'
            )
