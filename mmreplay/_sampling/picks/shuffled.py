"""Drawing without replacement, in constant memory."""

import ast
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.pick import (
    PATIENCE,
    RAREST,
    Moves,
    NothingToDraw,
    Pick,
    flattened,
    located,
    next_round,
)
from mmreplay._sampling.slots import Draws, Slots, joined, which_valid
from mmreplay._sampling.steps import Random
from mmreplay._util import system
from mmreplay._util.arguments import checked_seed, whole_number
from mmreplay._util.arrays import Ids
from mmreplay.errors import ArgumentError

_MOST_RANKS = 1 << 16

PassName = tuple[Any, ...]
"""Tells apart the tasks, selections and sets of tasks that one pick is used on."""


class _Pass(NamedTuple):
    """A walk through a permutation, which `key` stands for, of the tasks' slots laid end to end."""

    ranges: dict[int, tuple[int, int]]  # By task id, as the stored range stood when the pass began.
    key: int
    position: int = 0
    number: int = 0  # Of the passes before it.
    census: tuple[int, ...] | None = None  # Of the steps that it began on, if ranks share it.


class _Turn:
    """One process's lock on a pick, and where the batch that is being made has moved its passes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.passes: dict[PassName, _Pass] = {}


class Shuffled(Pick):
    """A pick without replacement, in constant memory.

    A pass covers the steps that were stored when it began, less what is evicted. A batch that reaches the end
    of a pass goes on into the next. The object holds the position, for each task or set of tasks that it is
    used on, and pickles. It moves when a batch is delivered, not when `batches` draws one ahead. Safe between
    threads.

    Each rank gets every `world_size`-th step of a pass, so all have as many batches. Copies of the object go
    on through the same pass.

    Args:
        seed: Fixes the order of each pass. By default that follows from the source's random state.
        rank, world_size: With one seed, that many processes share out each pass, and need not talk. They
            must begin it on the same steps, and ask for the same view. If the steps change during such a
            pass, drawing from it raises `ArgumentError`.

    Examples:
        >>> pick = mr.Shuffled()
        >>> len({id for _ in range(4) for id in task.sample(25, pick=pick)["ids"]})
        100
    """

    is_stateless = False
    _rank = 0
    seed: int | None = None
    rank, world_size = 0, 1

    def __init__(self, seed: int | None = None, rank: int = 0, world_size: int = 1) -> None:
        self.seed, self.world_size = (
            checked_seed(seed),
            whole_number("world_size", world_size, 1, _MOST_RANKS),
        )
        self.rank = whole_number("rank", rank, 0, self.world_size - 1)
        if seed is None and self.world_size > 1:
            raise ArgumentError("ranks can share out a pass only if they have one seed; pass seed=0")
        self._passes: dict[PassName, _Pass] = {}
        self._turns: dict[int, _Turn] = {}  # By process.

    def __getstate__(self) -> Any:
        passes: Any = [(name, tuple(current)) for name, current in self._passes.copy().items()] or [None]
        return passes if self.seed is None else (passes, self.seed, self.rank, self.world_size)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            state, self.seed, self.rank, self.world_size = state
        self._passes = {name: _Pass(*current) for name, current in filter(None, state)}
        self._turns = {}

    def __repr__(self) -> str:
        return "Shuffled()" if self.seed is None else f"Shuffled({self.seed}, {self.rank}, {self.world_size})"

    def for_rank(self, rank: int) -> "Shuffled":
        """One that makes other passes than any other rank's, and keeps their positions in this object."""
        other = Shuffled()
        vars(other).update(vars(self), _rank=rank if self.world_size == 1 else 0)
        return other

    def copy(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _passes=self._passes.copy(), _turns={})
        return other

    def moves_since(self, earlier: Self) -> Moves:
        known = earlier._passes
        return {name: (known.get(name), now) for name, now in self._passes.items() if known.get(name) != now}

    def follow(self, moves: Moves) -> bool:
        with self._turn().lock:
            if any(self._passes.get(name) != old for name, (old, _) in moves.items()):
                return False
            self._passes.update({name: new for name, (_, new) in moves.items()})
            return True

    def _turn(self) -> _Turn:
        lineage = system.lineage()
        return self._turns.get(lineage) or self._turns.setdefault(lineage, _Turn())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One batch at a time; one that fails or is begun anew uses up no steps."""
        turn = self._turn()
        with turn.lock:
            try:
                yield
                self._passes.update(turn.passes)
            finally:
                turn.passes.clear()

    def draw(self, sources: Sequence[Slots], random: Random, count: int) -> Draws:
        name, moved = pass_name(sources, self._rank), self._turn().passes
        census = _census(sources) if self.world_size > 1 else None
        parts = [flattened([np.empty(0, np.int64)] * len(sources))]
        current = moved.get(name) or self._passes.get(name)
        is_used_up = False
        count *= self.world_size  # Each rank walks the whole pass, so all get as many valid slots.
        while count:
            is_new = current is None or is_used_up
            if current is None or is_used_up:
                current = self._new_pass(sources, random, 0 if current is None else current.number + 1)
            found, position = _Walk(sources, current, random).take(count)
            if is_new and not len(found.slots):
                raise NothingToDraw
            if len(found.slots) and current.census not in (None, census):
                raise ArgumentError(
                    f"the steps have changed during a pass that {self.world_size} ranks share by {self!r}, "
                    "so the ranks would draw the same steps. Draw from a snapshot of the buffer, or make a "
                    "new Shuffled on each rank once all of them find the same steps"
                )
            parts.append(found)
            count -= len(found.slots)
            moved[name], is_used_up = current._replace(position=position, census=census), True
        drawn = joined(parts)
        if self.world_size == 1:
            return drawn
        return drawn.select(np.arange(self.rank, len(drawn.slots), self.world_size))

    def _new_pass(self, sources: Sequence[Slots], random: Random, number: int) -> _Pass:
        ranges = {source.steps.id: (source.first, source.last) for source in sources}
        keys = random if self.seed is None else seeded_random([number, self._rank, self.seed])
        return _Pass(ranges, int(keys.integers(0, MAX_ID, 1)[0]), 0, number)


def pass_name(sources: Sequence[Slots], rank: int = 0) -> PassName:
    """Pickles hold these names, so they never change."""
    first = sources[0]
    name: PassName = (first.steps.buffer_uid, first.steps.id if first.alone else None, first.variants)
    if rank:
        name += (rank,)
    if first.alone and first.key:
        name += (first.key,)
    return name


def position_text(pick: Shuffled) -> str:
    """Return where the pick stands in its passes, for a checkpoint that holds only plain data."""
    return repr({name: tuple(current) for name, current in pick._passes.copy().items()})  # noqa: SLF001


def move_to(pick: Shuffled, text: str) -> None:
    """Put the pick at a `position_text`."""
    pick._passes = {name: _Pass(*current) for name, current in ast.literal_eval(text).items()}  # noqa: SLF001


def _census(sources: Sequence[Slots]) -> tuple[int, ...]:
    """Numbers that change whenever steps are added, evicted or discarded."""
    return tuple(np.sum([(each.first, each.last, each.size) for each in sources], axis=0).tolist())


class _Walk:
    """The rest of a pass, over the sources as they are now."""

    def __init__(self, sources: Sequence[Slots], current: _Pass, random: Random) -> None:
        self.permute = random.permute
        self.sources = sources
        self.key = current.key
        self.position = current.position
        ranges = np.array(list(current.ranges.values()), np.int64)
        self.firsts, self.lasts = ranges[:, 0], ranges[:, 1]
        self.ends = np.cumsum(self.lasts - self.firsts)
        self.size = int(self.ends[-1])
        numbers = {source.steps.id: number for number, source in enumerate(sources)}
        self.numbers = np.array([numbers.get(task_id, -1) for task_id in current.ranges])

    def take(self, missing: int) -> tuple[Draws, int]:
        """Up to that many valid slots, and the position after them. Fewer only at the pass's end."""
        parts = [self._valid_at(np.empty(0, np.int64))[0]]
        tried = kept = 0
        ahead = None
        while missing and self.position < self.size:
            count = next_round(missing, tried, kept)
            if ahead is None and tried >= PATIENCE and kept * RAREST < tried:
                ahead, tried, kept = self._shortlisted_positions(missing), 0, 0
            if ahead is None or ahead is _MANY:
                positions = np.arange(self.position, min(self.position + max(count, tried), self.size))
            else:
                positions = ahead[ahead.searchsorted(self.position) :][: max(count, tried)]
            found, at = self._valid_at(positions)
            parts.append(found.select(slice(missing)))
            if len(at) >= missing:
                self.position = int(at[missing - 1]) + 1
            else:
                self.position = int(positions[-1]) + 1 if len(positions) else self.size
            tried = min(tried + len(positions), 1 << 20)
            kept += len(parts[-1].slots)
            missing -= len(parts[-1].slots)
        return joined(parts), self.position

    def _valid_at(self, positions: Ids) -> tuple[Draws, Ids]:
        drawn = located(self.permute(positions, self.size, self.key), self.ends, self.lasts)
        numbers = self.numbers[np.zeros(len(positions), int) if drawn.sources is None else drawn.sources]
        present = numbers >= 0
        drawn = Draws(drawn.slots, numbers if len(self.sources) > 1 else None).select(present)
        valid = which_valid(self.sources, drawn)
        return (
            (drawn, positions[present]) if valid is None else (drawn.select(valid), positions[present][valid])
        )

    def _shortlisted_positions(self, missing: int) -> Ids:
        """Where the pass meets the slots that may be valid, unless walking on is cheaper."""
        indices = [np.empty(0, np.int64)]
        for number, first, last, end in zip(self.numbers, self.firsts, self.lasts, self.ends, strict=True):
            if number >= 0 and last > self.sources[number].first:
                source = self.sources[number]
                slots = (
                    range(max(source.first, first), last)
                    if source.rule is None and not source.members
                    else source.shortlist()
                )
                if len(slots) ** 2 > 4 * missing * self.size:
                    return _MANY
                slots = np.asarray(slots)
                indices.append(slots[(slots >= first) & (slots < last)] + (end - last))
        return np.sort(self.permute(np.concatenate(indices), self.size, self.key, inverse=True))


_MANY: Ids = np.empty(0, np.int64)
