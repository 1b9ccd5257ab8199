"""The contract of a pick: how it draws, and what it declares to the code that makes batches."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

from mmreplay._sampling.executor import importance_weights
from mmreplay._sampling.slots import Draws, Slots, TaskSlots
from mmreplay._sampling.steps import Random, Reals
from mmreplay._sampling.views.view import View
from mmreplay._util.arrays import Array
from mmreplay._util.classes import PicklesByPublicName

Moves = dict[Any, tuple[Any, Any]]
"""How draws have moved a pick: the old and the new value of each of its positions that changed.

A *position* is what a pick remembers between calls, such as how far `Shuffled` has come in a pass.
"""

_NO_LOCK = nullcontext()


class NothingToDraw(Exception):
    """A pick has found no valid slot. Its caller turns this into an `EmptyError` that says why."""


class ZeroMasses(NothingToDraw):
    """There may be valid slots, but the pick gives each of them a chance of zero."""


class Pick(metaclass=PicklesByPublicName):
    """The base of all picks, for annotations. Its members are the library's own, and may change."""

    adds: ClassVar[frozenset[str]] = frozenset()
    """The names that the pick adds to a batch.

    If "weights" is among them, every source puts the result of the method `weights` into the batch.
    """

    is_independent: ClassVar[bool] = False
    """Whether this is an `IndependentPick`, for which each shard can propose rows by itself.

    Any other pick's `draw` runs in the client, on the slots of all shards.
    """

    is_stateless: ClassVar[bool] = True
    """Whether drawing leaves the pick as it was. If not, it overrides the six methods from `lock` on."""

    zero_masses_reason: ClassVar[str] = ""
    """The words that complete "the task has ..." in the `EmptyError`, if the pick raises `ZeroMasses`."""

    @property
    def newest(self) -> int | None:
        """The pick is shown only this many of each task's newest steps. With None, it is shown all."""
        return None

    def check(self, view: View) -> None:
        """Raise an `ArgumentError` if the pick cannot draw for that view."""

    @abstractmethod
    def draw(self, tasks: Sequence[Slots], random: Random, count: int) -> Draws:
        """Draw `count` valid slots from all the tasks together, or raise `NothingToDraw`."""

    def weights(self, masses: Reals) -> Array:
        """Return one batch's "weights", given its rows' masses, which are in proportion to their chances.

        By default they correct fully for the chances, and the largest is 1.
        """
        return importance_weights(masses, 1)

    def can_draw(self, task: TaskSlots, failure: NothingToDraw) -> bool:
        """Look at a task again after a draw has failed, and return whether a second try may succeed.

        It may if a writer has changed the steps meanwhile.
        """
        return task.has_valid_slot()

    # For picks that have a position

    def lock(self) -> AbstractContextManager[None]:
        """Return the context in which a batch is made. If its block fails, the position must not move."""
        return _NO_LOCK

    def copy(self) -> Self:
        """Return a pick at the same position, whose draws do not move this one."""
        return self

    def moves_since(self, earlier: Self) -> Moves:
        """Return how the pick has moved since that `copy` of it was made."""
        return {}

    def follow(self, moves: Moves) -> bool:
        """Make the moves that a copy has made, if the pick is still where they begin.

        Return whether it was.
        """
        return True

    def position_text(self) -> str:
        """Return where the pick stands, for a checkpoint, which holds only plain data."""
        return ""

    def move_to(self, text: str) -> None:
        """Put the pick where `position_text` found it. Empty text stands for the beginning."""
