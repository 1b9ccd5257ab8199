"""Offers whole episodes, or single steps, to a task that has a `keep`.

Each offer gets a score. If that is too low, nothing is written and no lock is taken. Otherwise the offer is
appended in one piece. `_engine/live/ranking.py` says which of the stored offers the task holds.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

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
from mmreplay.errors import ArgumentError, ClosedError, StorageError, UnknownTaskError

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
                with self._ranking(now) as ranking:
                    chosen, has_displaced = ranking.admitted(scores, lengths), ranking.displaced_steps > 0
            except StaleRead:
                continue
            if not len(chosen):
                return first_ids
            try:
                first = retry_if_disk_full(self._task, partial(append, now, chosen))
            except StorageError as error:
                if not (is_disk_full(error) and has_displaced):
                    raise
                erase_displaced(self._task, now)
                continue
            if first >= 0:
                first_ids[chosen] = first + np.cumsum(lengths[chosen]) - lengths[chosen]
                return self._settle(log, scores, first_ids)
        raise StorageError(
            f"other handles keep changing task {log.name!r} under this write; nothing was stored"
        )

    def _settle(self, log: TaskLog, scores: Array, first_ids: Ids) -> Ids:
        """Return the ids with -1 for the offers that are displaced already, and erase such if it is time.

        The offers are stored, so this must not fail. The buffer's next call raises the error instead.
        """

        def rank(now: TaskLog) -> tuple[TaskLog, Mask, bool]:
            if now.timeline != log.timeline:
                return now, np.zeros(len(scores), bool), False
            with self._ranking(now) as ranking:
                is_held = ranking.beat_cutoff(scores, first_ids) & ~now.erased.contains(first_ids)
                return now, is_held, _is_time_to_erase(now, ranking)

        try:
            now, is_held, is_due = self._task.run_read(rank)
            first_ids = np.where(is_held, first_ids, -1)
            if is_due:
                erase_displaced(self._task, now)
        except StorageError as error:
            if not is_disk_full(error):  # The next erasure finishes this one.
                self._task.buffer.store.raise_later(error, "the work after an earlier write")
        except (ClosedError, UnknownTaskError):
            pass
        return first_ids

    @contextmanager
    def _ranking(self, log: TaskLog) -> Iterator[Ranking]:
        """Yield the ranking of the log's present steps."""
        start, stop = log.bounds()
        try:
            known_log, ranking = self._idle.pop()
        except IndexError:
            known_log = None
        if known_log is not log or ranking.start != start:
            ranking = Ranking(retention_of(log), start)
        ranking.catch_up(log, stop)
        yield ranking
        self._idle[:], self._bar = [(log, ranking)], (log, start, ranking.threshold)


def _is_time_to_erase(log: TaskLog, ranking: Ranking) -> bool:
    if ranking.displaced_steps < max(ranking.capacity // 2, 1):
        return False
    values = log.values
    longest = values.max_value_bytes(
        values.variable_length, max(ranking.stop - 64, ranking.start), ranking.stop
    )
    return ranking.displaced_steps * (log.known_layout.row_bytes + longest) >= _LEAST_ERASED_BYTES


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
        self.cuts_at_jumps = cuts.applies_to(log.roles)

    def of_steps(self, values: Values, count: int) -> Array:
        """Return the score of each of these steps."""
        first = self.log.cursor.number_offers(count)
        if self._scorer is None:
            return random_scores(self.retention.salt, first, count)
        return comparable(self._scorer(values))

    def of_offer(self, values: Callable[[], Values]) -> float:
        """Return the score of one episode or step. `values` is called only if the score depends on them."""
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
