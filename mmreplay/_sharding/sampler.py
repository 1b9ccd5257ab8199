"""A client's side of a draw. Each row has the chance that it would have in one buffer.

A *part* is one shard's share of one task. A *round* is one call to every shard, and most draws need only one.
`offers.py` explains proposals and offers.

For an `IndependentPick`, the client draws a uniform number for each proposal. That number chooses a part, in
proportion to the parts' total masses. The client first uses the totals of its last draw, to guess how many
proposals to ask each part for. The answers bring the true totals, and the same numbers then choose again by
those. So a wrong guess costs another round, and never biases the draw.

Any other pick draws in the client, from `_RemoteSlots`, and the rows of its slots are fetched afterwards.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.independent import choose_by_weight
from mmreplay._sampling.picks.pick import NothingToDraw
from mmreplay._sampling.random_state import State
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import Slots, indices_by_task
from mmreplay._sampling.steps import WindowRule
from mmreplay._sharding.cluster import Cluster
from mmreplay._sharding.offers import Offer
from mmreplay._sharding.shard import PartInfo, ProposalRequest
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import EmptyError, StorageError

_Limits = dict[tuple[int, str], int]
"""By shard and task, how many of its newest steps a part draws from. It is empty if the pick has no limit."""

_MOST_GUESSES = 4096  # A sampler forgets all remembered totals once it has more than this many sets of them.


class BatchPiece(NamedTuple):
    """The first rows of one shard's offer, which go into a quota.

    `places` has each row's index in the quota, and so says how many of the offer's rows are used.
    """

    task: str
    offer: Offer
    places: Ids
    masses: Array | None


@dataclass
class ShardedQuota:
    """A request for `size` rows from the steps of some tasks together, with the pieces received so far."""

    tasks: Sequence[str]
    size: int
    pieces: list[BatchPiece] = field(default_factory=list)
    filled: int = 0
    mean_mass: float = 1  # This and `may_be_invalid` mean what they do in `Draws`.
    may_be_invalid: bool = False
    numbers: Array = field(default_factory=lambda: np.empty(0))  # The uniform numbers that are not used yet.


@dataclass
class DrawGuesses:
    """Each part's total mass, and the share of valid proposals, in the last draw with that `_guess_key`.

    Guesses never bias a draw, but they do decide which random numbers it uses.
    """

    total_masses: dict[Any, Array] = field(default_factory=dict)
    valid_shares: dict[Any, float] = field(default_factory=dict)


class ShardSampler:
    """Fills quotas with rows from the shards. Threads can share it; a stale guess only costs a round."""

    def __init__(self, cluster: Cluster, seed: int | None) -> None:
        self.cluster = cluster
        self.random = seeded_random(seed)
        # With `random`, these two are what a checkpoint holds of the client.
        self.writers = cluster.writers
        self.rewound_to: str | None = None
        self._shared_guesses = DrawGuesses()
        self._thread = threading.local()  # Its `guesses` stand in for the shared ones.
        # Each task's largest mass on any shard, by the timeline's number and the task. Every round tells it
        # to all shards, for their new steps.
        self._largest_masses: dict[tuple[int, str], float] = {}
        self.fresh_states: list[State] = []  # Where each sequence of draws stood at the last `begin_afresh`.

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSampler, (self.cluster, None)

    def forget(self, task: str) -> None:
        """Forget a task that was dropped, so that a new one of its name begins afresh."""
        self._largest_masses.pop((self.cluster.timeline.number, task), None)

    def begin_afresh(self) -> None:
        """Forget what earlier draws have found, so that the next ones depend only on the random state."""
        self._shared_guesses, self._largest_masses = DrawGuesses(), {}
        trackers = self.random.position_trackers.copy().values()
        self.fresh_states = [self.random.state, *(each.position().state for each in trackers)]

    @contextmanager
    def guessing_from(self, guesses: DrawGuesses) -> Iterator[None]:
        """Have this thread use those guesses, so that it cannot affect the draws of another."""
        self._thread.guesses = guesses
        try:
            yield
        finally:
            self._thread.guesses = None

    @property
    def _guesses(self) -> DrawGuesses:
        return getattr(self._thread, "guesses", None) or self._shared_guesses

    def fill(self, quotas: Sequence[ShardedQuota], request: SampleRequest) -> None:
        """Add pieces to the quotas until each has all its rows."""
        if not all(quota.tasks for quota in quotas):
            raise EmptyError("the buffer has no tasks; add steps first")
        limits = self._share_out_newest(quotas, request.pick.newest)
        if request.pick.is_independent:
            _repeat_until_full(quotas, lambda unfilled: self._draw_on_shards(unfilled, request, limits))
            return
        with request.pick.lock():
            for quota in quotas:
                _repeat_until_full([quota], lambda unfilled: self._draw_here(unfilled[0], request, limits))

    def _share_out_newest(self, quotas: Sequence[ShardedQuota], newest: int | None) -> _Limits:
        """Divide a pick's limit of `newest` steps among each task's parts, in proportion to their sizes.

        Shards share no clock, so nobody can tell which steps are the newest of all.
        """
        limits: _Limits = {}
        if newest is None:
            return limits
        for task in {task for quota in quotas for task in quota.tasks}:
            sizes = {shard: info.count for shard, info in self.cluster.ask(("info", task)).items() if info}
            fraction = min(newest / max(sum(sizes.values()), 1), 1)
            edges = np.round(np.cumsum([0, *sizes.values()]) * fraction)
            limits |= {(shard, task): int(size) for shard, size in zip(sizes, np.diff(edges), strict=True)}
        return limits

    # Independent picks

    def _parts(self, quota: ShardedQuota) -> list[tuple[int, str]]:
        """Return the (shard, task) of each part of the quota. Counts, totals and offers have this order."""
        return [(shard, task) for task in quota.tasks for shard in range(self.cluster.count)]

    def _draw_on_shards(
        self, quotas: Sequence[ShardedQuota], request: SampleRequest, limits: _Limits
    ) -> None:
        """Make one round of calls, which asks each shard for the proposals of all quotas at once."""
        timeline = self.cluster.own_timeline().number
        keys = [_guess_key(quota, request) for quota in quotas]
        counts = [self._guess_counts(quota, key, request) for quota, key in zip(quotas, keys, strict=True)]
        by_shard: dict[int, list[ProposalRequest]] = {shard: [] for shard in range(self.cluster.count)}
        for quota, part_counts in zip(quotas, counts, strict=True):
            for (shard, task), count in zip(self._parts(quota), part_counts.tolist(), strict=True):
                newest = limits.get((shard, task), 0) if request.pick.newest else None
                by_shard[shard].append((task, count, newest, self._largest_masses.get((timeline, task), 1)))
        options = (request.view, request.pick, request.prefixes)
        calls = {shard: ("propose", asks, options, _new_seed(request)) for shard, asks in by_shard.items()}
        replies = self.cluster.ask(calls)
        answers = {shard: iter(replies.get(shard, ())) for shard in calls}  # A missing shard offers nothing.
        for quota, key, part_counts in zip(quotas, keys, counts, strict=True):
            offers = [next(answers[shard], Offer()) for shard, _ in self._parts(quota)]
            self._accept(quota, key, part_counts, offers, request)

    def _guess_counts(self, quota: ShardedQuota, key: Any, request: SampleRequest) -> Ids:
        """Give the quota enough uniform numbers, and return how many proposals to ask each part for."""
        wanted, valid_share = quota.size - quota.filled, self._guesses.valid_shares.get(key, 1)
        if valid_share < 1:  # Three standard deviations to spare make a second round rare.
            wanted = math.ceil((wanted + 3 * math.sqrt(wanted * (1 - valid_share))) / valid_share) + 1
        lacking = max(wanted - len(quota.numbers), 0)
        quota.numbers = np.append(quota.numbers, request.random.fractions(lacking))
        totals = self._guesses.total_masses.get(key)
        # Without totals to guess from, ask for no proposals. The answers will bring the totals.
        if totals is None:
            return np.zeros(len(self._parts(quota)), np.int64)
        counts = np.bincount(choose_by_weight(np.cumsum(totals), quota.numbers), minlength=len(totals))
        return np.where(counts > 0, counts + 1 + counts // 200, 0)  # Ask for spares, as totals drift.

    def _accept(
        self, quota: ShardedQuota, key: Any, counts: Ids, offers: list[Offer], request: SampleRequest
    ) -> None:
        """Add to the quota those offered rows that its uniform numbers choose, and remember the totals."""
        totals = np.array([offer.total_mass for offer in offers], float)
        if not totals.any():
            self._guesses.total_masses.pop(key, None)
            raise _empty_error(quota, request)
        if len(self._guesses.total_masses) > _MOST_GUESSES:
            self._guesses.total_masses.clear()
            self._guesses.valid_shares.clear()
        self._guesses.total_masses[key] = totals
        quota.may_be_invalid = any(offer.may_be_invalid for offer in offers)
        quota.mean_mass = totals.sum() / sum(offer.slot_count for offer in offers)
        # For each part, `draws` has the indices of the uniform numbers that choose it.
        by_part = list(indices_by_task(choose_by_weight(np.cumsum(totals), quota.numbers)))
        # The numbers are used in their order, up to the first whose part has sent too few proposals.
        unserved = (int(draws[counts[part]]) for part, draws in by_part if len(draws) > counts[part])
        used = min(unserved, default=len(quota.numbers))
        is_valid = np.zeros(len(quota.numbers), bool)
        for part, draws in by_part:
            draws, valid = draws[draws < used], offers[part].valid
            is_valid[draws] = True if valid is None else valid[: len(draws)]
        # Fewer proposals say too little about the share. Its floor limits the size of the next request.
        if used >= 16:
            self._guesses.valid_shares[key] = max(float(is_valid.sum() / used), 0.1)
        places, parts = quota.filled + np.cumsum(is_valid) - 1, self._parts(quota)
        for part, draws in by_part:
            draws, offer = draws[is_valid[draws] & (places[draws] < quota.size)], offers[part]
            if len(draws):
                masses = None if offer.masses is None else offer.masses[: len(draws)]
                quota.pieces.append(BatchPiece(parts[part][1], offer, places[draws], masses))
        largest, timeline = self._largest_masses, self.cluster.own_timeline().number
        for (_, task), offer in zip(parts, offers, strict=True):
            largest[timeline, task] = max(largest.get((timeline, task), 1), offer.largest_mass)
        quota.filled = min(quota.filled + int(is_valid.sum()), quota.size)
        quota.numbers = quota.numbers[used:]

    # Other picks

    def _draw_here(self, quota: ShardedQuota, request: SampleRequest, limits: _Limits) -> None:
        """Have the pick draw slots in this process, fetch their rows, and add those to the quota.

        Slots that are evicted meanwhile are skipped, so the quota may still lack rows afterwards.
        """
        rule = request.view.rule
        try:
            parts = [
                _RemoteSlots(self.cluster, shard, task, info, rule, limits.get((shard, task)), quota.tasks)
                for task in quota.tasks
                for shard, info in self.cluster.ask(("info", task)).items()
                if info and info.count and limits.get((shard, task)) != 0
            ]
            if not parts:
                raise NothingToDraw
            draws = request.pick.draw(parts, request.random, quota.size - quota.filled)
        except NothingToDraw:
            raise _empty_error(quota, request) from None
        except StaleRead:
            return
        options = (request.view, None, request.prefixes)  # The shards need no pick, since it has drawn here.
        is_kept, fetched = np.zeros(len(draws.slots), bool), []
        for number, rows in indices_by_task(draws.task_of_each()):
            with suppress(StaleRead):
                seed = _new_seed(request)
                offer = parts[number].ask("rows", draws.slots[rows], options, request.pick.adds, seed)
                is_kept[rows] = True if offer.valid is None else offer.valid
                fetched.append((parts[number].task, offer, rows[is_kept[rows]]))
        places, masses = quota.filled + np.cumsum(is_kept) - 1, draws.mass_of_each()
        quota.pieces += [
            BatchPiece(task, offer, places[rows], masses[rows]) for task, offer, rows in fetched if len(rows)
        ]
        quota.mean_mass, quota.may_be_invalid = draws.mean_mass, any(part.may_be_invalid for part in parts)
        quota.filled += int(is_kept.sum())


class _RemoteSlots(Slots):
    """The slots of one shard's part of a task, for a pick that draws in the client."""

    is_named = False
    key = ""

    def __init__(
        self,
        cluster: Cluster,
        shard: int,
        task: str,
        info: PartInfo,
        rule: WindowRule | None,
        newest: int | None,
        all_tasks: Sequence[str],
    ) -> None:
        self._cluster, self._shard, self.task, self._rule, self._newest = cluster, shard, task, rule, newest
        # Pickles of `Shuffled` hold the next two values, so the way they are computed must never change.
        self.buffer_uid = repr((cluster.path, *all_tasks)) + getattr(task, "key", "")
        self.task_id = info.id * cluster.count + shard
        self.slots_per_step = per_step = 1 if rule is None else rule.before + 1
        self.first, self.last, self.size = info.start * per_step, info.stop * per_step, info.count * per_step
        self.may_be_invalid = rule is not None or info.count < info.stop - info.start
        if newest is not None:
            self.first, self.last, self.size = self.ask(
                "on_slots", rule, newest, attrgetter("first", "last", "size")
            )

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Shard` for this task. A shard that does not answer counts as a stale read."""
        answers = self._cluster.ask({self._shard: (method, self.task, *arguments)})
        if self._shard not in answers:
            raise StaleRead
        return answers[self._shard]

    def which_valid(self, slots: Ids) -> Mask | None:
        is_inside = (slots >= self.first) & (slots < self.last)
        if not self.may_be_invalid or not len(slots):
            return is_inside
        valid = self.ask("on_slots", self._rule, None, methodcaller("which_valid", slots))
        return is_inside if valid is None else is_inside & valid

    def shortlist(self) -> Ids:
        return np.asarray(self.ask("on_slots", self._rule, self._newest, methodcaller("shortlist")))


def _guess_key(quota: ShardedQuota, request: SampleRequest) -> Any:
    """Return a key that is equal for draws that are likely to find the same total masses."""
    tasks = tuple(getattr(task, "uid", task) for task in quota.tasks)
    return tasks, request.view.rule, type(request.pick), request.pick.newest


def _new_seed(request: SampleRequest) -> int:
    return int(request.random.integers(0, MAX_ID, 1)[0])


def _repeat_until_full(quotas: Sequence[ShardedQuota], draw: Callable[[list[ShardedQuota]], None]) -> None:
    """Call `draw` on the quotas that lack rows until all are full. Raise an error if it keeps adding none."""
    while unfilled := [quota for quota in quotas if quota.filled < quota.size]:
        filled = sum(quota.filled for quota in unfilled)
        for _ in attempts():
            draw(unfilled)
            if sum(quota.filled for quota in unfilled) > filled:
                break
        else:
            raise StorageError("the shards' tasks turn over faster than a batch can be drawn from them")


def _empty_error(quota: ShardedQuota, request: SampleRequest) -> EmptyError:
    task = quota.tasks[0] if len(quota.tasks) == 1 else None
    text = f"the shards that answer have {request.view.lack()} in {', '.join(map(repr, quota.tasks[:5]))}"
    if key := getattr(task, "key", ""):
        text += f" among those selected by {key}"
    text += ", so nothing can be drawn"
    if request.pick.zero_masses_reason:
        text += f". Or they have {request.pick.zero_masses_reason}"
    return EmptyError(text, task and str(task))
