"""Works out which offers a task with a `keep` holds.

An *offer* is an episode or a single step. One that may be good enough is appended whole, with its score, like
any other steps. Nothing else is written. Put all offers in order, best first, and of equal scores the older
first: the task *holds* the longest beginning of that order which fits into its capacity. The others are
*displaced*, and wait to be erased. The best of them is the *cutoff*, which a new offer must beat. After
a `resize`, an offer may be longer than the capacity. It has no place in the order, or it would displace all
that are worse.

So what the task holds follows from its stored steps alone, as its `start` does from its `stop` in other
tasks. Every process works it out for itself, and no kill, power cut or second writer can make it wrong. An
erasure takes the displaced offers away, and so puts the cutoff into the record.
"""

import heapq
import math

import numpy as np

from mmreplay._engine.live.episodes import IndexedSteps
from mmreplay._format.retention import Cutoff, Retention, comparable
from mmreplay._schema.labels import ALL_FALSE, DISCARDED, NO_IDS, Label, discards_in
from mmreplay._util.arrays import Array, Ids, Mask, blocks
from mmreplay._util.id_runs import NO_RUNS, IdRuns

_SMALL_HEAP = 256
_NO_SCORES = np.empty(0)


class Ranking:
    """The offers that one log holds. Only one thread at a time may use it.

    Most are in arrays, worst first. Those that came since the arrays were sorted are in a heap.

    Attributes:
        start: The task's `start`. If that moves, as it does in a `clear`, a new ranking is needed.
        stop: The offers below this id have been ranked.
        threshold: The score that a new offer must exceed.
    """

    def __init__(self, retention: Retention, start: int) -> None:
        self.capacity, self._is_by_step = retention.capacity, retention.keep.unit == "step"
        self.start = self.stop = start
        self.cutoff = retention.cutoff if retention.cutoff and start < retention.cutoff.stop else None
        self.threshold = self.cutoff.score if self.cutoff else -math.inf
        self._cutoff_id = self.cutoff.stop if self.cutoff else 0  # Older offers win a tie with the cutoff.
        self.held_steps = self.displaced_steps = 0
        self._scores, self._first_ids, self._lengths = _NO_SCORES, NO_IDS, NO_IDS
        self._heap: list[tuple[float, int, int]] = []  # Each item is (score, -first id, length).

    def admitted(self, scores: Array, lengths: Ids) -> Ids:
        """Return the indices of the new offers to store. One of them may only become the cutoff."""
        better = np.flatnonzero((scores > self.threshold) & (lengths <= self.capacity))
        better = better[np.argsort(-scores[better], kind="stable")]
        return np.sort(better[np.cumsum(lengths[better]) - lengths[better] <= self.capacity])

    def beat_cutoff(self, scores: Array, first_ids: Ids) -> Mask:
        """Return which stored offers come before the cutoff. Of those that are ranked, these are held."""
        return np.asarray(
            (scores > self.threshold) | ((scores == self.threshold) & (first_ids < self._cutoff_id))
        )

    def catch_up(self, log: IndexedSteps, stop: int) -> IdRuns:
        """Rank the offers up to `stop`, and return the steps that are displaced by that.

        After an exception, a new ranking is needed.
        """
        if stop <= self.stop:
            return NO_RUNS
        scores, first_ids, lengths = self._read_offers(log, stop)
        is_in = self.beat_cutoff(scores, first_ids) & (lengths <= self.capacity)
        late = np.stack([first_ids, first_ids + lengths], axis=1)[~is_in]
        scores, first_ids, lengths = scores[is_in], first_ids[is_in], lengths[is_in]
        self.held_steps += int(lengths.sum())
        self.stop = stop
        if len(self._heap) + len(scores) > max(_SMALL_HEAP, len(self._scores) // 16):
            lost = self._sort_in(scores, first_ids, lengths)
        else:
            lost = self._push(scores, first_ids, lengths)
        displaced = IdRuns(np.concatenate([late, lost])) if len(late) or len(lost) else NO_RUNS
        self.displaced_steps += len(displaced)
        return displaced

    def _read_offers(self, log: IndexedSteps, stop: int) -> tuple[Array, Ids, Ids]:
        """Return the score, the first id and the length of each offer from `self.stop` on.

        An episode's offer goes on until a step ends it. It has several episodes if it was cut at a jump.
        """
        edges, scores = [], []
        for first, last in blocks(self.stop, stop, row_bytes=64):
            if log.erased.count(first, last) == last - first:  # These count as one offer, and are not read.
                edges.append(np.array([first]))
                scores.append(np.zeros(1))
                continue
            before = max(first - 1, self.stop)
            block = comparable(log.scores(before, last))
            begins = np.ones(len(block), bool)
            if not self._is_by_step:
                begins[1:] = (block[1:] != block[:-1]) | log.link_rows(before, last).ends_by_flags[:-1]
                if log.erased.count(before, last):
                    begins[1:] |= np.diff(log.erased.mask(before, last))
            begins[0] = before == first
            edges.append(before + np.flatnonzero(begins))
            scores.append(block[begins])
        all_edges = np.concatenate([*edges, [stop]])
        first_ids, lengths = all_edges[:-1], all_edges[1:] - all_edges[:-1]
        is_stored = ~log.erased.contains(first_ids)
        return np.concatenate(scores)[is_stored], first_ids[is_stored], lengths[is_stored]

    def _sort_in(self, scores: Array, first_ids: Ids, lengths: Ids) -> Ids:
        """Merge many offers and the heap into the arrays. Return (start, stop) for each that is lost."""
        if self._heap:
            heap_scores, negative_ids, heap_lengths = map(np.array, zip(*self._heap, strict=True))
            scores, first_ids = np.append(scores, heap_scores), np.append(first_ids, -negative_ids)
            lengths, self._heap = np.append(lengths, heap_lengths), []
        scores, first_ids = np.append(scores, self._scores), np.append(first_ids, self._first_ids)
        order = np.lexsort((-first_ids, scores))
        scores, first_ids, lengths = scores[order], first_ids[order], np.append(lengths, self._lengths)[order]
        excess = self.held_steps - self.capacity
        lost = int(np.cumsum(lengths).searchsorted(excess)) + 1 if excess > 0 else 0
        self._scores, self._first_ids, self._lengths = scores[lost:], first_ids[lost:], lengths[lost:]
        if lost:
            self.held_steps -= int(lengths[:lost].sum())
            self._set_cutoff(float(scores[lost - 1]), int(first_ids[lost - 1]), int(lengths[lost - 1]))
        return np.stack([first_ids[:lost], first_ids[:lost] + lengths[:lost]], axis=1)

    def _push(self, scores: Array, first_ids: Ids, lengths: Ids) -> Ids:
        """Do as `_sort_in` does, for a few offers."""
        for item in zip(scores.tolist(), (-first_ids).tolist(), lengths.tolist(), strict=True):
            heapq.heappush(self._heap, item)
        lost = []
        while self.held_steps > self.capacity:
            if len(self._scores):  # The worst of the arrays competes with the worst of the heap.
                heapq.heappush(
                    self._heap, (self._scores.item(0), -self._first_ids.item(0), self._lengths.item(0))
                )
                self._scores, self._first_ids, self._lengths = (
                    self._scores[1:],
                    self._first_ids[1:],
                    self._lengths[1:],
                )
            score, negative_id, length = heapq.heappop(self._heap)
            self.held_steps -= length
            self._set_cutoff(score, -negative_id, length)
            lost.append((-negative_id, length - negative_id))
        return np.array(lost, np.int64).reshape(-1, 2)

    def _set_cutoff(self, score: float, first_id: int, length: int) -> None:
        self.cutoff, self.threshold, self._cutoff_id = Cutoff(score, length, self.stop), score, first_id


class DisplacedEpisodes:
    """Has the displaced episodes of one log count as discarded. Only one thread at a time may use it.

    Attributes:
        label: A label that is true for the displaced episodes.
    """

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._ranking: Ranking | None = None
        self.label = ALL_FALSE
        self._discards = self._both = ALL_FALSE  # The user's discards, and those together with `label`.

    def add_to(self, labels: dict[str, Label], log: IndexedSteps, start: int, stop: int) -> dict[str, Label]:
        """Return the labels of the moment that had that stored range, with the displaced ones discarded."""
        ranking, self._ranking = self._ranking, None  # After an exception, all is worked out anew.
        if ranking is None or ranking.start != start:
            ranking = Ranking(self._retention, start)
            self.label = self._discards = self._both = ALL_FALSE
        if displaced := ranking.catch_up(log, stop):
            first_ids = np.unique(log.links.first_ids(displaced.members()))
            new = Label(first_ids, np.ones(len(first_ids), bool))
            is_same = self._both is self.label
            self.label = self.label.updated(new)
            self._both = self.label if is_same else self._both.updated(new)
        if discards_in(labels) is not self._discards:
            self._discards = discards_in(labels)
            self._both = self._discards.updated(self.label)
        self._ranking = ranking
        return labels | {DISCARDED: self._both}
