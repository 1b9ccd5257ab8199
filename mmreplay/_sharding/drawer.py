"""A client's side of a draw: exact over all shards, and mostly in one round of calls.

Each proposal gets a uniform number first. The numbers are shared out by the weights last heard, to know how
many proposals to ask each shard for, and then again by the weights that come with the answers. So a stale
guess costs another round, and never a bias.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.pick import NothingToDraw, by_weight
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import by_source
from mmreplay._sharding.offers import Offer
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead, attempts
from mmreplay._util.trees import Batch
from mmreplay.errors import EmptyError, StorageError

Cell = tuple[int, str]
"""A shard, and a task."""


class Shards(Protocol):
    path: str
    count: int

    def ask(self, calls: Any) -> dict[int, Any]:
        """The answers of those that are there to (method, *arguments): one call for all, or one by shard.

        The methods are those of `Offering`, and `facts(task)`: its `id`, `start`, `stop` and `count`.
        """


@dataclass
class Piece:
    """The first rows of a shard's batch, which go to the `places` of their group."""

    task: str
    batch: Batch
    places: Ids
    masses: Array | None = None


@dataclass
class Group:
    """`count` rows from all steps of some tasks together."""

    tasks: Sequence[str]
    count: int
    pieces: list[Piece] = field(default_factory=list)
    filled: int = 0
    mean_mass: float = 1
    is_thinned: bool = False
    weight_axes: tuple[int, ...] = ()
    numbers: Array = field(default_factory=lambda: np.empty(0))  # Drawn, and not used yet.


class Drawer:
    """Safe between threads. What it remembers only saves calls."""

    def __init__(self, shards: Shards, seed: int | None) -> None:
        self._shards = shards
        self.random = seeded_random(seed)
        self._weights: dict[Any, Array] = {}
        self._valid_shares: dict[Any, float] = {}
        self._largest_masses: dict[str, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Drawer, (self._shards, None)

    def fill(self, groups: Sequence[Group], request: SampleRequest) -> None:
        if not all(group.tasks for group in groups):
            raise EmptyError("the buffer has no tasks; add steps first")
        if isinstance(pick := request.pick, Shuffled):
            with pick.turn():
                for group in groups:
                    _until_full([group], lambda groups: self._shuffled_round(groups[0], request, pick))
            return
        newest = self._newest(groups, request.pick.newest)
        _until_full(groups, lambda groups: self._round(groups, request, newest))

    def _cells(self, group: Group) -> list[Cell]:
        return [(shard, task) for task in group.tasks for shard in range(self._shards.count)]

    def _newest(self, groups: Sequence[Group], k: int | None) -> dict[Cell, int]:
        """Shards share no clock, so each has a part of the newest `k` in proportion to its steps."""
        limits: dict[Cell, int] = {}
        for task in {task for group in groups for task in group.tasks} if k else ():
            sizes = {n: f.count for n, f in self._shards.ask(("facts", task)).items() if f}
            edges = np.round(np.cumsum([0, *sizes.values()]) * min((k or 0) / max(sum(sizes.values()), 1), 1))
            limits |= {(n, task): int(size) for n, size in zip(sizes, np.diff(edges), strict=True)}
        return limits

    def _round(self, groups: Sequence[Group], request: SampleRequest, newest: dict[Cell, int]) -> None:
        rule = request.view.rule
        keys = [
            (tuple(getattr(t, "uid", t) for t in g.tasks), rule, type(request.pick), request.pick.newest)
            for g in groups
        ]
        asked = [self._wishes(group, key, request) for group, key in zip(groups, keys, strict=True)]
        wishes: dict[int, list[tuple[str, int, int | None, float]]] = {}
        places = []
        for group, counts in zip(groups, asked, strict=True):
            for (shard, task), count in zip(self._cells(group), counts.tolist(), strict=True):
                own = wishes.setdefault(shard, [])
                limit = newest.get((shard, task), 0) if request.pick.newest else None
                places.append((shard, len(own)))
                own.append((task, count, limit, self._largest_masses.get(task, 1)))
        options = (request.view, request.pick, request.prefixes)
        answers = self._shards.ask({n: ("offers", own, options, _seed(request)) for n, own in wishes.items()})
        offers = (answers[shard][place] if shard in answers else Offer() for shard, place in places)
        for group, key, counts in zip(groups, keys, asked, strict=True):
            self._accept(group, key, counts, [next(offers) for _ in counts], request)

    def _wishes(self, group: Group, key: Any, request: SampleRequest) -> Ids:
        """How many proposals to ask each cell for."""
        missing, share = group.count - group.filled, self._valid_shares.get(key, 1)
        wanted = (
            missing if share == 1 else math.ceil((missing + 3 * math.sqrt(missing * (1 - share))) / share) + 1
        )
        group.numbers = np.append(
            group.numbers, request.random.fractions(max(wanted - len(group.numbers), 0))
        )
        if (weights := self._weights.get(key)) is None:
            return np.zeros(len(self._cells(group)), np.int64)
        counts = np.bincount(by_weight(np.cumsum(weights), group.numbers), minlength=len(weights))
        return counts + (counts > 0) * (1 + counts // 200)  # The weights may have moved a little.

    def _accept(
        self, group: Group, key: Any, counts: Ids, offers: list[Offer], request: SampleRequest
    ) -> None:
        weights = np.array([offer.weight for offer in offers], float)
        if not weights.any():
            self._weights.pop(key, None)
            raise _empty(group, request)
        if len(self._weights) > 4096:
            self._weights.clear()
            self._valid_shares.clear()
        self._weights[key] = weights
        group.is_thinned = any(offer.is_thinned for offer in offers)
        group.mean_mass = weights.sum() / sum(offer.slot_count for offer in offers)
        # The numbers count in their order, up to the first for which too few proposals came.
        cells = list(by_source(by_weight(np.cumsum(weights), group.numbers)))
        used = min(
            (int(own[counts[i]]) for i, own in cells if len(own) > counts[i]), default=len(group.numbers)
        )
        is_valid = np.zeros(len(group.numbers), bool)
        for i, own in cells:
            own, valid = own[own < used], offers[i].valid
            is_valid[own] = True if valid is None else valid[: len(own)]
        if used >= 16:
            self._valid_shares[key] = max(float(is_valid.sum() / used), 0.1)
        places = group.filled + np.cumsum(is_valid) - 1
        for i, own in cells:
            own, offer, task = (
                own[is_valid[own] & (places[own] < group.count)],
                offers[i],
                group.tasks[i // self._shards.count],
            )
            if len(own) and offer.batch is not None:
                masses = None if offer.masses is None else offer.masses[: len(own)]
                group.pieces.append(Piece(task, offer.batch, places[own], masses))
                group.weight_axes = offer.weight_axes
        for (_, task), offer in zip(self._cells(group), offers, strict=True):
            self._largest_masses[task] = max(self._largest_masses.get(task, 1), offer.largest_mass)
        group.filled = min(group.filled + int(is_valid.sum()), group.count)
        group.numbers = group.numbers[used:]

    def forget(self, task: str) -> None:
        self._largest_masses.pop(task, None)

    def _shuffled_round(self, group: Group, request: SampleRequest, pick: Shuffled) -> None:
        """The pass is the client's, over the shards' slots. What is evicted meanwhile is passed over."""
        sources: list[Any] = [
            _RemoteSlots(self._shards, shard, task, facts, request.view, group.tasks)
            for task in group.tasks
            for shard, facts in self._shards.ask(("facts", task)).items()
            if facts and facts.count
        ]
        try:
            if not sources:
                raise NothingToDraw
            drawn = pick.draw(sources, request.random, group.count - group.filled)
        except NothingToDraw:
            raise _empty(group, request) from None
        except StaleRead:
            return
        options, kept, found = (request.view, None, request.prefixes), np.zeros(len(drawn.slots), bool), []
        for i, own in by_source(np.zeros(len(kept), np.int64) if drawn.sources is None else drawn.sources):
            with suppress(StaleRead):
                kept[own], batch = sources[i].ask("rows", drawn.slots[own], options, _seed(request))
                found.append((sources[i].task, batch, own[kept[own]]))
        places = group.filled + np.cumsum(kept) - 1
        group.pieces += [Piece(task, batch, places[own]) for task, batch, own in found if len(own)]
        group.filled += int(kept.sum())


class _RemoteSlots:
    """What `Shuffled` needs of `Slots`."""

    alone = False

    def __init__(
        self, shards: Shards, shard: int, task: str, facts: Any, view: Any, tasks: Sequence[str]
    ) -> None:
        self._shards, self._shard, self.task = shards, shard, task
        self.rule = view.rule
        self.variants = 1 if self.rule is None else self.rule.before + 1
        self.first, self.last = facts.start * self.variants, facts.stop * self.variants
        self.size = facts.count * self.variants
        self.members = facts.count < facts.stop - facts.start
        self.steps = SimpleNamespace(
            buffer_uid=repr((shards.path, *tasks)) + getattr(task, "key", ""),
            id=facts.id * shards.count + shard,
        )

    def ask(self, method: str, *arguments: Any) -> Any:
        if self._shard not in (answers := self._shards.ask({self._shard: (method, self.task, *arguments)})):
            raise StaleRead
        return answers[self._shard]

    def which_valid(self, slots: Ids) -> Any:
        if (self.rule is None and not self.members) or not len(slots):
            return (slots >= self.first) & (slots < self.last)
        return self.ask("which_valid", self.rule, slots)

    def shortlist(self) -> Any:
        return self.ask("shortlist", self.rule)


def _seed(request: SampleRequest) -> int:
    return int(request.random.integers(0, MAX_ID, 1)[0])


def _until_full(groups: Sequence[Group], draw_more: Callable[[list[Group]], None]) -> None:
    while unfilled := [group for group in groups if group.filled < group.count]:
        filled = sum(group.filled for group in unfilled)
        for _ in attempts():
            draw_more(unfilled)
            if sum(group.filled for group in unfilled) > filled:
                break
        else:
            raise StorageError("the shards' tasks turn over faster than a batch can be drawn from them")


def _empty(group: Group, request: SampleRequest) -> EmptyError:
    names = ", ".join(map(repr, group.tasks[:5]))
    lack = request.view.lack() + " with a priority above zero" * isinstance(request.pick, Prioritized)
    task = group.tasks[0] if len(group.tasks) == 1 else None
    among = f" among those selected by {key}" if (key := getattr(task, "key", "")) else ""
    text = f"the shards that answer have {lack} in {names}{among}, so nothing can be drawn"
    return EmptyError(text, task and str(task))
