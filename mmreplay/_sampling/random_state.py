"""A handle's random state, as of the batches that the user has been given.

A prefetching iterator draws from a copy of the state, and moves the handle's state only when it delivers a
batch. So it gives the batches that `sample` would.

Another draw from the handle takes the very numbers that the iterator has drawn ahead. The iterator then
branches off to a sequence of its own, so that it can go on drawing ahead. A saved state holds those branches
by number, and an iterator has the lowest number that no open one has.
"""

import itertools
import threading
from typing import Any, NamedTuple

from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.steps import Random

State = dict[str, Any]

_BRANCHES = "batches"


class Position(NamedTuple):
    """The state from which an iterator's next batch is drawn."""

    state: State
    is_branch: bool
    restores: int  # How often the handle's state was set. That voids what was drawn ahead.


class IteratorPosition:
    """Holds the position of the iterator with one number, and then of the next one with that number."""

    def __init__(self, random: Random, number: int) -> None:
        self._random, self._number = random, number
        self._position = Position(random.state, False, 0)
        self._taken = threading.Lock()  # Nobody ever waits for it.

    def take(self) -> bool:
        """Give it to a new iterator, unless an open one has it."""
        if not self._taken.acquire(blocking=False):
            return False
        if not self._position.is_branch:
            self.restore(None)
        return True

    def release(self) -> None:
        """Keep its branch, if it has one, for the next iterator."""
        self._position = self.position()
        self._taken.release()

    def position(self) -> Position:
        """Return where the next batch begins. Asking changes nothing, so any thread may ask."""
        last = self._position
        if last.is_branch or not self._taken.locked() or last.state == self._random.state:
            return last
        words = last.state["state"]
        return Position(
            seeded_random([words["state"], words["inc"], self._number]).state, True, last.restores
        )

    def advance(self, before: Position, after: Position) -> None:
        """Note that the batch between those positions is delivered."""
        if before.is_branch or self._random.replace_state(before.state, after.state):
            self._position = after

    def restore(self, branch: State | None) -> None:
        """Go on from that branch, or else from the handle's state."""
        state = self._random.state if branch is None else branch
        self._position = Position(state, branch is not None, self._position.restores + 1)


def take_place(random: Random) -> IteratorPosition:
    """Return the free place with the lowest number, for a new iterator."""
    places = (_place(random, number) for number in itertools.count())
    return next(place for place in places if place.take())


def _place(random: Random, number: int) -> IteratorPosition:
    place: IteratorPosition = random.places.get(number) or random.places.setdefault(
        number, IteratorPosition(random, number)
    )
    return place


def random_at(state: State) -> Random:
    """Return a new generator in that state."""
    random = seeded_random(0)
    random.state = state
    return random


def save_state(random: Random) -> State:
    """Return the state with its branches, as plain data."""
    positions = {number: place.position() for number, place in random.places.copy().items()}
    branches = {str(number): each.state for number, each in positions.items() if each.is_branch}
    return {**random.state, _BRANCHES: branches} if branches else random.state


def restore_state(random: Random, saved: State) -> None:
    """Go back to a `save_state`. Open iterators follow. A malformed state raises, and changes nothing."""
    state = dict(saved)
    branches = {int(number): random_at(own).state for number, own in dict(state.pop(_BRANCHES, {})).items()}
    random.state = state
    for number in {*random.places, *branches}:
        _place(random, number).restore(branches.get(number))
