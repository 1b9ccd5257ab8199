"""`Steps` is all that picks, views and the executor know of a task. The other protocols here are its parts.

The engine's `TaskLog` implements it on the disk, and `tests/sampling/listed.py` on a list.

- Any call may raise `StaleRead`, if another process has evicted the steps or changed the fields meanwhile.
  Whoever began the batch then begins it anew.
- An id of -1 is padding.
- An episode is *cut* if it stops without an end flag, as at a jump. It is *over* if it has ended or is cut.
- Every range includes its beginning (`start`, `first`) and excludes its end (`stop`, `last`).
- Text and ragged values are unpadded (see `_schema/forms.py`), except in a batch that `Gatherer.fill` filled.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mmreplay._format.links import MAX_EPISODE_STEPS, MAX_ID
from mmreplay._schema.fields import Field
from mmreplay._schema.flags import terminated
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, Ids, Mask, blocks
from mmreplay._util.id_runs import NO_RUNS, IdRuns
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path, format_path
from mmreplay.errors import ArgumentError, EmptyError

Reals = NDArray[np.float64]

# `Steps.remember` empties a task's cache when it has this many entries.
_CACHE_ENTRIES = 256


class Random(Protocol):
    """A buffer's random number generator. Threads can share it."""

    state: dict[str, Any]
    is_repeatable: bool  # Whether it was seeded, or its state has been saved or restored.

    @property
    def position_trackers(self) -> dict[int, Any]:
        """The `PositionTracker` of each prefetching iterator, by its number. See `random_state.py`."""

    def replace_state(self, old: dict[str, Any], new: dict[str, Any]) -> bool:
        """Move to the state `new` if the state is `old`, and return whether it was."""

    def integers(self, start: int, stop: int, count: int) -> Ids:
        """Draw `count` whole numbers uniformly from the range."""

    def fractions(self, count: int) -> Reals:
        """Draw `count` numbers uniformly from [0, 1)."""

    def take_back(self, result: Ids) -> None:
        """Undo the call that gave `result`, unless another thread has drawn since."""

    def permute(self, indices: Ids, size: int, key: int, inverse: bool = False) -> Ids:
        """Return where each index is sent by the permutation of `range(size)` that `key` stands for."""


class WindowRule(NamedTuple):
    """Which steps can start a view's window. With the defaults, every step can."""

    length: int = 1  # The window needs this many stored steps of the episode, from its first on.
    before: int = 0  # It may also begin up to this many places before the episode's first step.
    after: int = 0  # If the episode is over, the window may lack up to this many steps at its end.
    stride: int = 1  # The window's position in the episode must be a multiple of this.
    cross: bool = False  # Whether the window may go on into its stream's next episodes.
    # With "settled", the episode must have ended or be cut. With "complete", it must have ended, and the
    # window must begin at its first step.
    episode: Literal["any", "settled", "complete"] = "any"
    span: int = 0  # With `cross`, this is the most steps that a window holds.


class Links(Protocol):
    """Leads from stored steps to the other steps of their episodes, by following the task's index."""

    def positions(self, ids: Ids) -> Ids:
        """Return each step's position in its episode, counted from 0."""

    def first_ids(self, ids: Ids) -> Ids:
        """Return the id of the first step of each step's episode."""

    def seek(self, ids: Ids, positions: Ids) -> tuple[Ids, Ids]:
        """In each step's episode, find the stored step that is nearest to the given position.

        Return the ids and the positions of the steps that were found.
        """

    def after(self, ids: Ids, length: int, cross: bool) -> tuple[Ids, Ids]:
        """Return a row of `length` ids from each step on, padded on the right, and each row's real length.

        With `cross`, a row goes on over the ends of episodes.
        """

    def before(self, ids: Ids, length: int) -> Ids:
        """Return the `length` ids before each step in its episode, oldest first and padded on the left."""

    def count_cuts(self, ids: Ids) -> tuple[int, int]:
        """Return how many of the steps begin an episode by a cut, and how many continue an episode.

        A step counts only if the step before it in its stream is stored, and did not end an episode.
        """


def episode_ends(links: Links, ids: Ids) -> tuple[Ids, Ids]:
    """Return the id and the position of the last stored step of each step's episode."""
    return links.seek(ids, np.full(len(ids), MAX_EPISODE_STEPS))


class Priorities(Protocol):
    """A task's sum tree. A step's mass is its priority raised to the task's alpha."""

    def total(self) -> float:
        """Return the sum of the masses of all stored steps."""

    def masses(self, ids: Ids) -> Reals:
        """Return each step's mass, which is zero for an evicted step."""

    def draw(self, random: Any, count: int) -> tuple[Ids, Reals, float]:
        """Draw ids by their masses, and return them, their masses and the total. A few ids may be -1."""


class StepCount(NamedTuple):
    """How many steps a `StepSet` included at one moment, and the range that was stored then."""

    included: int
    start: int
    stop: int

    @property
    def excluded(self) -> int:
        return self.stop - self.start - self.included


class StepSet(Protocol):
    """The steps of a task that can be picked: those of a selection, or those that are not discarded.

    Where all steps can be picked, the code has None instead of a set.
    """

    @property
    def key(self) -> str:
        """Text that tells this selection from the task's others, and is the same in every process.

        The key is empty for the set of undiscarded steps.
        """

    @property
    def step_count(self) -> StepCount:
        """The count when the set was last brought up to date. The set lacks the steps that came since."""

    def settled(self) -> "StepSet":
        """Return the set as it is now, in an object that no other thread changes."""

    def count(self, first: int, last: int) -> int:
        """Count the set's steps in a range of ids."""

    def contains(self, ids: Ids) -> Mask:
        """Return which of those steps are in the set."""

    def at(self, positions: Ids, first: int, last: int) -> Ids:
        """Number the set's steps in the range from 0, and return the ids of those at the positions."""

    def draw(self, random: Any, first: int, last: int, count: int) -> Ids:
        """Draw `count` of the set's steps in the range, uniformly and with replacement."""

    def has_episodes(self, ids: Ids) -> Mask:
        """Return which of these stored steps belong to an episode that the set does not wholly leave out."""

    def exclusions(self) -> str:
        """Describe what the set leaves out, for the error if that is everything."""


def count_in_range(step_set: StepSet | None, first: int, last: int) -> int:
    """Count a set's steps in a range of ids. None stands for the set of all steps."""
    return last - first if step_set is None else step_set.count(first, last)


def step_set_blocks(
    step_set: StepSet | None, start: int, stop: int, row_bytes: int
) -> Iterator[tuple[int, int, Mask | None]]:
    """Yield (first, last, mask) for each block of the range that has a step of the set.

    A block goes from `first` to before `last`. The mask says which of its steps are in the set, and is None
    if all are. `step_set` is None for all steps of the task.
    """
    for first, last in blocks(start, stop, row_bytes):
        count = count_in_range(step_set, first, last)
        if step_set is None or count == last - first:
            yield first, last, None
        elif count:
            mask = step_set.contains(np.arange(first, last))
            if mask.any():
                yield first, last, mask


def steps_at_one_moment(steps: "Steps", step_set: StepSet | None) -> tuple[StepSet | None, int, int]:
    """Return the set in a form that no longer changes, and the `start` and `stop` of the same moment.

    A range that was read later would disagree with the set. It would lack the steps that were evicted in
    between, and would include new steps that the set has not seen.
    """
    if step_set is None:
        return None, *steps.bounds()
    step_set = step_set.settled()
    return step_set, step_set.step_count.start, step_set.step_count.stop


class Gatherer(Protocol):
    """Copies the values of some fields at given ids.

    A step's mutable values are all from the same moment. An id of -1 gives zeros.
    """

    def fill(self, batch: Batch, ids: Ids) -> None:
        """Add a new array for each field to the batch."""

    def gather(self, ids: Ids, arrays: list[Array], offset: int = 0, places: Ids | None = None) -> None:
        """Copy into the given array of each field: to the rows from `offset` on, or to the rows `places`."""


class Frames(Protocol):
    """A field's values as stacks of frames, where one stored frame may be in many stacks.

    The executor for a device copies the single frames, and builds the stacks on the device.
    """

    @property
    def pool(self) -> str:
        """A name for the store of frames. Fields of a task that share their frames have the same one."""

    @property
    def reach(self) -> int:
        """A step's frames were stored at most this many steps before it."""

    @property
    def lanes(self) -> int:
        """The most frames that one step can store. Frame `number` was stored by step `number // lanes`."""

    def references(self, ids: Ids) -> Ids:
        """Return the numbers of each step's frames, along a new last axis. They are -1 for padding."""

    def gather(self, numbers: Ids, out: Array) -> None:
        """Copy the bytes of each of those frames into a row of `out`, and zeros for -1."""


class Steps(Protocol):
    """One task, with the fields that it has now. Threads can share it."""

    name: str
    id: int
    buffer_uid: str
    fields: dict[Path, Field]
    cache: dict[object, Any]  # This holds whatever is derived from the fields. Add to it with `remember`.
    bounds: Callable[[], tuple[int, int]]  # Returns the `start` and `stop` of the stored range.
    mutable_paths: tuple[Path, ...] = ()  # An update can change these fields at any moment.
    is_retired: bool = False  # Whether no later call will use this object, so caching for it is pointless.
    erased: IdRuns = NO_RUNS  # The steps that have no values any more. Gathering one raises an `IdError`.
    stores_only_ended: bool = False  # It is true if a `keep` takes the steps when their episode ends.
    has_windows: bool = True  # It is false if the task keeps single steps.

    @property
    def underlying(self) -> "Steps":
        """The task itself. A view may be given a wrapper, which lasts only for one batch."""
        return self

    @property
    def capacity(self) -> int | None:
        """The most steps that the task holds, or None if it has no limit."""
        return None

    @property
    def revision(self) -> int:
        """While this number stays the same, each id stands for the same immutable values."""
        return 0

    @property
    def roles(self) -> Roles:
        """Which fields are the observations, the actions, the rewards and the flags."""

    @property
    def buffer_path(self) -> str:
        """The buffer's directory, for the commands that errors suggest."""
        return "."

    def require_episodes(self) -> int:
        """Raise an `AmbiguityError` if it is unclear where the episodes end.

        Return an id. The check need not be repeated until the task's `stop` reaches that id.
        """
        return MAX_ID

    @property
    def links(self) -> Links:
        """The `Links` that follow this task's episodes."""

    @property
    def priorities(self) -> Priorities:
        """The task's priorities. Asking for them raises an `ArgumentError` if it has none."""

    def undiscarded(self) -> StepSet | None:
        """Return the steps that are not discarded, as of now, or None if none is discarded.

        The set also leaves out the steps that are erased or displaced.
        """
        return None

    def displaced(self, ids: Ids) -> Mask:
        """Return which of these stored steps the task's `keep` has given up. They wait to be erased."""
        return np.zeros(ids.shape, bool)

    def gatherer(self, paths: tuple[Path, ...]) -> Gatherer:
        """Return what copies the values of those fields."""

    def frames(self, path: Path) -> Frames | None:
        """Return the frames of a field, or None if its values are not made of shared frames."""
        return None

    def read(self, path: Path, start: int, stop: int, out: Array | None = None) -> Array:
        """Return one field's values for a range of steps, by a way that suits long ranges."""

    def read_into(self, outs: Mapping[Path, Array], start: int, stop: int) -> None:
        """Like `read`, for several fields. A step's mutable values are all from the same moment."""
        for path, out in outs.items():
            self.read(path, start, stop, out)

    def update_sequence(self) -> int:
        """Return the sequence number of the updates of mutable fields, which is odd during an update.

        No update has come between two calls that give the same even number.
        """
        return 0

    def which_valid(self, rule: WindowRule | None, slots: Ids, first: int, last: int) -> Mask | None:
        """Return a mask of the slots that lie in the range and meet the rule, or None if all do."""

    def draw_valid(
        self, rule: WindowRule, random: Any, first: int, last: int, count: int, patience: int, rarest: int
    ) -> Ids:
        """Draw `count` slots uniformly from those in the range that meet the rule.

        It gives up, and returns fewer, if after `patience` tries under one in `rarest` has met the rule.
        """

    def window_ends(self, rule: WindowRule, start: int, stop: int) -> Ids:
        """Find the windows whose last needed step lies in the range, and return a column for each.

        Row 0 has the id of that step. Row 1 has the window's slot, or -1 if its first step is evicted.
        """

    def returns(
        self, ids: Ids, n: int, gamma: float, rewards: Sequence[Path]
    ) -> tuple[Ids, list[Array], Array]:
        """Sum the discounted rewards of up to `n` steps of the episode, from each id on.

        Return the id of each window's last step, the sums for each field in `rewards`, and the discounts.
        Raise `StaleRead` if a window is still being written.
        """

    # These follow from the members above.

    def nonempty_bounds(self) -> tuple[int, int]:
        """Return the stored range, or raise an `EmptyError` if the task has no steps."""
        start, stop = bounds = self.bounds()
        if start == stop:
            hint = ". Its `keep` stores steps when their episode ends" if self.stores_only_ended else ""
            message = f"task {self.name!r} is empty; add steps first, or wait for them with task.wait(n)"
            raise EmptyError(message + hint, self.name)
        if not self.fields:
            raise StaleRead  # The first steps have come since this object was made.
        return bounds

    def paths_under(self, prefix: Path) -> list[Path]:
        """Return the path of the field `prefix`, or the paths in that group. Raise if there is neither."""
        paths = [path for path in self.fields if path[: len(prefix)] == prefix]
        if not paths:
            known = ", ".join(map(format_path, self.fields)) or "not known yet"
            raise ArgumentError(
                f"task {self.name!r} has no field {format_path(prefix)}; its fields are {known}"
            )
        return paths

    def take(self, path: Path, ids: Ids) -> Array:
        """Return one field's values at those steps."""
        values = self.fields[path].form.empty(ids.shape)
        self.gatherer((path,)).gather(ids, [values])
        return values

    def terminated(self, ids: Ids, by: Sequence[Path] = ()) -> Mask:
        """Return which of the steps are terminal.

        By default all terminal flags count. `by` limits them to some, which it names by their standard paths,
        such as `("terminals", "__all__")`.
        """
        flags = by or [flag for flag in self.roles.flags if flag[0] == "terminals"]
        return terminated(self.roles.read_flags(self.take, ids, flags), len(ids), self.roles.semantics.ends)

    def remember(self, key: object, value: Any) -> Any:
        """Put a value in the cache, which is emptied when it is full, and return the value."""
        if len(self.cache) >= _CACHE_ENTRIES:
            self.cache.clear()
        self.cache[key] = value
        return value
