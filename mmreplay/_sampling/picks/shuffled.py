"""The pick that draws without replacement, in constant memory.

A *pass* visits each slot once. It lays the tasks' slots end to end, and walks through a pseudo-random
permutation of them that is computed from a key. So its whole state is the ranges, the key and a position.
"""

import ast
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.independent import are_rare, next_round_size
from mmreplay._sampling.picks.pick import Moves, NothingToDraw, Pick
from mmreplay._sampling.slots import Draws, Slots, which_valid
from mmreplay._sampling.steps import Random
from mmreplay._util import system
from mmreplay._util.arguments import checked_seed, whole_number
from mmreplay._util.arrays import Ids
from mmreplay.errors import ArgumentError

_MOST_RANKS = 1 << 16  # This is the largest `world_size`.

PassName = tuple[Any, ...]
"""The name of a pass tells apart the tasks, selections and sets of tasks that one pick is used on."""


class _Pass(NamedTuple):
    """Where a pass stands. Pickles hold these values in this order."""

    ranges: dict[int, tuple[int, int]]  # Each task's slots when the pass began, by the task's id.
    key: int  # It determines the permutation.
    position: int = 0
    number: int = 0  # How many passes came before this one.
    checksum: tuple[int, ...] | None = None  # `_checksum` at the last draw, if ranks share the pass.


class _BatchInProgress:
    """One process's lock on a pick, and the passes that the batch being made has moved so far.

    Those passes become the pick's own only if the batch succeeds.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.passes: dict[PassName, _Pass] = {}


class Shuffled(Pick):
    """A pick that draws without replacement, in constant memory.

    A pass covers the steps that were stored when it began, except for those that are evicted meanwhile. A
    batch that reaches the end of a pass goes on into the next. The object holds a position for each task or
    set of tasks that it is used on, and it pickles. The position moves when a batch is delivered, not when
    `batches` draws one ahead. Threads can share the object, and a copy goes on through the same pass.

    Args:
        seed: This fixes the order of each pass. By default the order follows from the source's random state.
        rank, world_size: That many processes with one seed share out each pass, and need not communicate.
            Each rank gets every `world_size`-th step, so all have as many batches. They must begin the pass
            on the same steps, and ask for the same view. If the steps change during such a pass, drawing from
            it raises `ArgumentError`.

    Examples:
        >>> pick = mr.Shuffled()
        >>> len({id for _ in range(4) for id in task.sample(25, pick=pick)["ids"]})
        100
    """

    is_stateless = False

    # The pickle of a pick without a seed holds none of these.
    seed: int | None = None
    rank = 0
    world_size = 1
    _independent_rank = 0  # See `for_rank`.

    def __init__(self, seed: int | None = None, rank: int = 0, world_size: int = 1) -> None:
        self.seed = checked_seed(seed)
        self.world_size = whole_number("world_size", world_size, 1, _MOST_RANKS)
        self.rank = whole_number("rank", rank, 0, self.world_size - 1)
        if seed is None and self.world_size > 1:
            raise ArgumentError("ranks can share out a pass only if they have one seed; pass seed=0")
        self._passes: dict[PassName, _Pass] = {}
        self._in_progress: dict[int, _BatchInProgress] = {}  # By process, since a fork can copy a held lock.

    def __getstate__(self) -> Any:
        # Pickle would not call `__setstate__` for an empty list.
        passes: Any = list(self._plain_passes().items()) or [None]
        return passes if self.seed is None else (passes, self.seed, self.rank, self.world_size)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            state, self.seed, self.rank, self.world_size = state
        self._passes = {name: _Pass(*current) for name, current in filter(None, state)}
        self._in_progress = {}

    def __repr__(self) -> str:
        return "Shuffled()" if self.seed is None else f"Shuffled({self.seed}, {self.rank}, {self.world_size})"

    def position_text(self) -> str:
        return repr(self._plain_passes())

    def move_to(self, text: str) -> None:
        self._passes = {name: _Pass(*current) for name, current in ast.literal_eval(text or "{}").items()}

    def _plain_passes(self) -> dict[PassName, tuple[Any, ...]]:
        return {name: tuple(current) for name, current in self._passes.copy().items()}

    def for_rank(self, rank: int) -> "Shuffled":
        """Return a pick for one rank of a distributed run, which keeps its positions in this pick.

        The rank gets passes of its own, unless this pick shares each pass out among `world_size` ranks.
        """
        other = Shuffled()
        vars(other).update(vars(self), _independent_rank=rank if self.world_size == 1 else 0)
        return other

    def copy(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _passes=self._passes.copy(), _in_progress={})
        return other

    def moves_since(self, earlier: Self) -> Moves:
        old = earlier._passes
        return {name: (old.get(name), now) for name, now in self._passes.items() if old.get(name) != now}

    def follow(self, moves: Moves) -> bool:
        with self._own_batch().lock:
            if any(self._passes.get(name) != old for name, (old, _) in moves.items()):
                return False
            self._passes.update({name: new for name, (_, new) in moves.items()})
            return True

    def _own_batch(self) -> _BatchInProgress:
        process = system.lineage()
        return self._in_progress.get(process) or self._in_progress.setdefault(process, _BatchInProgress())

    @contextmanager
    def lock(self) -> Iterator[None]:
        batch = self._own_batch()
        with batch.lock:
            try:
                yield
                self._passes.update(batch.passes)
            finally:
                batch.passes.clear()

    def draw(self, tasks: Sequence[Slots], random: Random, count: int) -> Draws:
        name, moved = pass_name(tasks, self._independent_rank), self._own_batch().passes
        checksum = _checksum(tasks) if self.world_size > 1 else None
        parts = [Draws.from_lists([np.empty(0, np.int64)] * len(tasks))]
        current = moved.get(name) or self._passes.get(name)
        is_used_up = False
        missing = count * self.world_size  # Each rank walks the whole pass, so all get as many valid slots.
        while missing:
            is_new = current is None or is_used_up
            if current is None or is_used_up:
                current = self._new_pass(tasks, random, 0 if current is None else current.number + 1)
            taken, position = _PassWalk(tasks, current, random).take(missing)
            if is_new and not len(taken.slots):
                raise NothingToDraw
            if len(taken.slots) and current.checksum not in (None, checksum):
                raise ArgumentError(
                    f"the steps have changed during a pass that {self.world_size} ranks share by {self!r}, "
                    "so the ranks would draw the same steps. Draw from a snapshot of the buffer, or make a "
                    "new Shuffled on each rank once all of them find the same steps"
                )
            parts.append(taken)
            missing -= len(taken.slots)
            moved[name] = current._replace(position=position, checksum=checksum)
            is_used_up = True  # Otherwise nothing is missing, and the loop ends.
        draws = Draws.concatenate(parts)
        if self.world_size == 1:
            return draws
        return draws.select(np.arange(self.rank, len(draws.slots), self.world_size))

    def _new_pass(self, tasks: Sequence[Slots], random: Random, number: int) -> _Pass:
        ranges = {task.task_id: (task.first, task.last) for task in tasks}
        keys = random if self.seed is None else seeded_random([number, self._independent_rank, self.seed])
        return _Pass(ranges, key=int(keys.integers(0, MAX_ID, 1)[0]), number=number)


def pass_name(tasks: Sequence[Slots], rank: int = 0) -> PassName:
    """Return the name of the passes over those tasks. Pickles hold these names, so they never change.

    `rank` is the rank that was given to `Shuffled.for_rank`.
    """
    first = tasks[0]
    name: PassName = (first.buffer_uid, first.task_id if first.is_named else None, first.slots_per_step)
    if rank:
        name += (rank,)
    if first.is_named and first.key:
        name += (first.key,)
    return name


def _checksum(tasks: Sequence[Slots]) -> tuple[int, ...]:
    """Return numbers that change whenever steps are added, evicted or discarded."""
    return tuple(np.sum([(task.first, task.last, task.size) for task in tasks], axis=0).tolist())


class _PassWalk:
    """A walk through the rest of a pass, over the tasks as they are now."""

    def __init__(self, tasks: Sequence[Slots], current: _Pass, random: Random) -> None:
        self.permute = random.permute
        self.tasks = tasks
        self.key = current.key
        self.position = current.position
        ranges = np.array(list(current.ranges.values()), np.int64)
        self.firsts, self.lasts = ranges[:, 0], ranges[:, 1]
        self.ends = np.cumsum(self.lasts - self.firsts)
        self.size = int(self.ends[-1])
        numbers = {task.task_id: number for number, task in enumerate(tasks)}
        # For each range of the pass, this has its task's index in `tasks`, or -1 if that task is gone.
        self.numbers = np.array([numbers.get(task_id, -1) for task_id in current.ranges])

    def take(self, missing: int) -> tuple[Draws, int]:
        """Return that many valid slots, or fewer at the pass's end, and the position after them."""
        # An empty first part lets `Draws.concatenate` work even if the pass is at its end.
        parts = [self._valid_at(np.empty(0, np.int64))[0]]
        tried = kept = 0
        shortlist, has_asked_for_shortlist = None, False
        while missing and self.position < self.size:
            count = next_round_size(missing, tried, kept)
            if not has_asked_for_shortlist and are_rare(tried, kept):
                shortlist, has_asked_for_shortlist = self._shortlisted_positions(missing), True
                tried = kept = 0
            # Each round at least doubles the tries, up to the cap on `tried` below, so rounds are few.
            count = max(count, tried)
            if shortlist is None:
                positions = np.arange(self.position, min(self.position + count, self.size))
            else:
                positions = shortlist[shortlist.searchsorted(self.position) :][:count]
            valid, valid_positions = self._valid_at(positions)
            parts.append(valid.select(slice(missing)))
            if len(valid_positions) >= missing:
                self.position = int(valid_positions[missing - 1]) + 1
            else:
                self.position = int(positions[-1]) + 1 if len(positions) else self.size
            tried = min(tried + len(positions), 1 << 20)
            kept += len(parts[-1].slots)
            missing -= len(parts[-1].slots)
        return Draws.concatenate(parts), self.position

    def _valid_at(self, positions: Ids) -> tuple[Draws, Ids]:
        """Return the valid slots that the pass has at those positions, and the positions that have them."""
        draws = Draws.from_positions(self.permute(positions, self.size, self.key), self.ends, self.lasts)
        numbers = self.numbers[draws.task_of_each()]
        is_present = numbers >= 0
        draws = Draws(draws.slots, numbers if len(self.tasks) > 1 else None).select(is_present)
        valid = which_valid(self.tasks, draws)
        if valid is None:
            return draws, positions[is_present]
        return draws.select(valid), positions[is_present][valid]

    def _shortlisted_positions(self, missing: int) -> Ids | None:
        """Return the positions at which the pass meets slots that may be valid, in order.

        Return None if there are so many that it is cheaper to walk on.
        """
        indices = [np.empty(0, np.int64)]
        for number, first, last, end in zip(self.numbers, self.firsts, self.lasts, self.ends, strict=True):
            if number < 0 or last <= self.tasks[number].first:
                continue
            task = self.tasks[number]
            slots = task.shortlist() if task.may_be_invalid else range(max(task.first, first), last)
            # Sorting the list costs about `len(slots)`, and walking on `missing * size / len(slots)`.
            if len(slots) ** 2 > 4 * missing * self.size:
                return None
            slots = np.asarray(slots)
            indices.append(slots[(slots >= first) & (slots < last)] + (end - last))
        return np.sort(self.permute(np.concatenate(indices), self.size, self.key, inverse=True))
