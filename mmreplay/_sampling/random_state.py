"""Keeps a buffer's random state in step with the batches that the user has been given.

A prefetching iterator draws ahead from a copy of the state, and moves the buffer's own state only when it
delivers a batch. So it gives the same batches as `sample` would, and the state can be saved at any time.

Any other draw from the buffer uses up the very numbers that the iterator has drawn ahead. The iterator then
branches off to a random sequence of its own, so that it can go on drawing ahead. A saved state holds those
branches by the numbers of their iterators. A new iterator gets the lowest number that no open one has.
"""

import itertools
import threading
from typing import Any, NamedTuple

from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.steps import Random

State = dict[str, Any]

_BRANCHES_KEY = "batches"  # A saved state has its branches under this key.


class DrawPosition(NamedTuple):
    """The random state from which an iterator draws its next batch."""

    state: State
    is_branch: bool  # Whether the iterator has left the buffer's own sequence.
    restores: int  # How often the state has been restored. Each time voids what was drawn ahead.


class PositionTracker:
    """Holds the position of one numbered iterator. A later iterator with the same number inherits it."""

    def __init__(self, random: Random, number: int) -> None:
        self._random, self._number = random, number
        self._position = DrawPosition(random.state, is_branch=False, restores=0)
        self._claimed = threading.Lock()  # It serves as an atomic flag. Nobody ever waits for it.

    def try_claim(self) -> bool:
        """Claim the tracker for a new iterator. Return False if an open iterator has it."""
        if not self._claimed.acquire(blocking=False):
            return False
        if not self._position.is_branch:
            self.restore(None)
        return True

    def release(self) -> None:
        """Free the tracker. If it is on a branch, the next iterator goes on from there."""
        self._position = self.position()
        self._claimed.release()

    def position(self) -> DrawPosition:
        """Return where the next batch begins. This changes nothing, so any thread may call it."""
        last = self._position
        if last.is_branch or not self._claimed.locked() or last.state == self._random.state:
            return last
        # Another draw has moved the buffer's state. The branch's seed is the state that was left behind.
        integers = last.state["state"]
        branch = seeded_random([integers["state"], integers["inc"], self._number])
        return DrawPosition(branch.state, is_branch=True, restores=last.restores)

    def advance(self, before: DrawPosition, after: DrawPosition) -> None:
        """Record that the batch between these two positions has been delivered."""
        if before.is_branch or self._random.replace_state(before.state, after.state):
            self._position = after

    def restore(self, branch: State | None) -> None:
        """Go on from this branch. With None, go on from the buffer's own state."""
        state = self._random.state if branch is None else branch
        self._position = DrawPosition(state, branch is not None, self._position.restores + 1)


def claim_tracker(random: Random) -> PositionTracker:
    """Claim the free tracker with the lowest number for a new iterator."""
    trackers = (_tracker(random, number) for number in itertools.count())
    return next(tracker for tracker in trackers if tracker.try_claim())


def _tracker(random: Random, number: int) -> PositionTracker:
    """Return the tracker with that number, and create it if there is none."""
    trackers: dict[int, PositionTracker] = random.position_trackers
    # It uses `setdefault` because another thread may create the tracker first.
    return trackers.get(number) or trackers.setdefault(number, PositionTracker(random, number))


def random_at(state: State) -> Random:
    """Return a new generator in that state."""
    random = seeded_random(0)
    random.state = state
    return random


def save_state(random: Random) -> State:
    """Return the generator's state and the branches of its iterators, as plain data."""
    random.is_repeatable = True
    positions = {number: tracker.position() for number, tracker in random.position_trackers.copy().items()}
    branches = {str(number): each.state for number, each in positions.items() if each.is_branch}
    return {**random.state, _BRANCHES_KEY: branches} if branches else random.state


def restore_state(random: Random, saved: State) -> None:
    """Go back to a saved state, with all open iterators. A malformed state raises, and changes nothing."""
    state = dict(saved)
    saved_branches = dict(state.pop(_BRANCHES_KEY, {}))
    branches = {int(number): random_at(branch).state for number, branch in saved_branches.items()}
    random.state, random.is_repeatable = state, True
    for number in {*random.position_trackers, *branches}:
        _tracker(random, number).restore(branches.get(number))
