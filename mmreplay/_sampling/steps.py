"""All that picks, views and the executor know of a task. The engine's `TaskLog` provides it; so could a list.

Any call may raise `StaleRead` if another process has evicted the steps or changed the fields meanwhile.
Whoever began the batch then begins it anew. An id of -1 is padding. Text and ragged values are unpadded (see
`_schema/forms.py`), except in a batch that `Gatherer.fill` has filled.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mmreplay._format.links import MAX_ID
from mmreplay._schema.fields import Field
from mmreplay._schema.flags import terminated
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path, format_path
from mmreplay.errors import ArgumentError, EmptyError

Reals = NDArray[np.float64]

_CACHE_ENTRIES = 256


class Random(Protocol):
    """Safe between threads."""

    state: dict[str, Any]

    @property
    def places(self) -> dict[int, Any]:
        """Where this process's prefetching iterators stand. See `random_state.py`."""

    def replace_state(self, old: dict[str, Any], new: dict[str, Any]) -> bool:
        """Move to the state `new` if the state is `old`, and say whether it was."""

    def integers(self, start: int, stop: int, count: int) -> Ids: ...

    def fractions(self, count: int) -> Reals:
        """Uniform in [0, 1)."""

    def take_back(self, result: Ids) -> None:
        """Undo the call that gave `result`, unless another thread has drawn since."""

    def permute(self, indices: Ids, size: int, key: int, inverse: bool = False) -> Ids:
        """Where the permutation of `range(size)` that `key` stands for sends each index."""


class WindowRule(NamedTuple):
    """Which steps may start a view's window."""

    length: int = 1  # So many steps must follow, the first included,
    before: int = 0  # less up to this many at the episode's first step,
    after: int = 0  # and less up to this many if the episode is over.
    stride: int = 1  # The position in the episode must be a multiple of it.
    cross: bool = False  # Whether the steps of the stream's next episodes count.
    # Whether the episode must be over; or must have ended, and begin with this step.
    episode: Literal["any", "settled", "complete"] = "any"
    span: int = 0  # With `cross`: the most steps that a window holds.


class Links(Protocol):
    """The ways from stored steps to the others of their episodes."""

    def positions(self, ids: Ids) -> Ids:
        """Each step's position in its episode."""

    def first_ids(self, ids: Ids) -> Ids:
        """The id of the first step of each one's episode."""

    def seek(self, ids: Ids, positions: Ids) -> tuple[Ids, Ids]:
        """(ids, positions) of the stored steps nearest to those positions in the same episodes."""

    def after(self, ids: Ids, length: int, cross: bool) -> tuple[Ids, Ids]:
        """(up to `length` ids from each step on, padded; how many). With `cross`, over episode ends."""

    def before(self, ids: Ids, length: int) -> Ids:
        """The `length` ids before each step in its episode, oldest first, padded on the left."""

    def count_cuts(self, ids: Ids) -> tuple[int, int]:
        """Of the steps whose predecessor ended no episode, count (those that begin one, those that go on)."""


class Priorities(Protocol):
    """A step's mass is its priority raised to alpha."""

    def total(self) -> float: ...

    def masses(self, ids: Ids) -> Reals: ...

    def draw(self, random: Any, count: int) -> tuple[Ids, Reals, float]:
        """(ids in proportion to their masses, those masses, the total). A few ids may be -1."""


class StepCount(NamedTuple):
    """How many members there were at one moment, and the range that was stored then."""

    included: int
    start: int
    stop: int

    @property
    def excluded(self) -> int:
        return self.stop - self.start - self.included


class StepSet(Protocol):
    """The steps of a task that can be picked, where those are not all. Ranges go to before their `last`."""

    @property
    def key(self) -> str:
        """Tells it from the task's other selections, in any process. Empty if it leaves out only discards."""

    @property
    def step_count(self) -> StepCount:
        """Of when it was last brought up to date. It lacks the steps that have come since."""

    def settled(self) -> "StepSet":
        """Return the present members, in an object that no other thread changes."""

    def count(self, first: int, last: int) -> int: ...

    def contains(self, ids: Ids) -> Mask: ...

    def at(self, positions: Ids, first: int, last: int) -> Ids:
        """The members at those positions among the ones in the range."""

    def draw(self, random: Any, first: int, last: int, count: int) -> Ids:
        """Uniformly."""

    def has_episodes(self, ids: Ids) -> Mask:
        """Return whether the episode of each of these stored steps is not left out as a whole."""

    def exclusions(self) -> str:
        """What it has left out, for the error if that is all."""


def count_in_range(members: StepSet | None, first: int, last: int) -> int:
    """None stands for all steps."""
    return last - first if members is None else members.count(first, last)


def steps_at_one_moment(steps: "Steps", members: StepSet | None) -> tuple[StepSet | None, int, int]:
    """Return the present members, which then stay as they are, and the stored range that goes with them.

    A range that is read later would lack the members that are evicted by then, and those that came instead.
    """
    if members is None:
        return None, *steps.bounds()
    members = members.settled()
    return members, members.step_count.start, members.step_count.stop


class Gatherer(Protocol):
    """Copies the values of some fields, each step's mutable ones from one moment. Padding gives zeros."""

    def fill(self, batch: Batch, ids: Ids) -> None:
        """Add new arrays to the batch."""

    def gather(self, ids: Ids, arrays: list[Array], offset: int = 0, places: Ids | None = None) -> None:
        """Into an array for each field: from row `offset` on, or to the rows `places`."""


class Frames(Protocol):
    """The values of a field as stacks of frames, each of which may be in many."""

    @property
    def pool(self) -> str:
        """The same for the fields of a task that have the same frames."""

    @property
    def reach(self) -> int:
        """The most steps back that a frame may have been stored."""

    @property
    def lanes(self) -> int:
        """A frame's number, divided by this, is the id of the step that stored it."""

    def references(self, ids: Ids) -> Ids:
        """The numbers of each step's frames, along a new last axis. -1 for padding."""

    def gather(self, numbers: Ids, out: Array) -> None:
        """The bytes of each of those frames into a row of `out`; zeros for -1."""


class Steps(Protocol):
    """One task, with the fields that it has now. Safe between threads."""

    name: str
    id: int
    buffer_uid: str
    fields: dict[Path, Field]
    cache: dict[object, Any]  # For whatever is derived from the fields.
    bounds: Callable[[], tuple[int, int]]  # Gives the stored range.
    mutable_paths: tuple[Path, ...] = ()  # Those of the fields that an update can change at any moment.
    is_retired: bool = False  # Whether no later call will come with this object.

    @property
    def underlying(self) -> "Steps":
        """The task itself. A view may be given a wrapper, which lasts only for one batch."""
        return self

    @property
    def capacity(self) -> int | None:
        return None

    @property
    def revision(self) -> int:
        """While it is the same, an id stands for the same immutable values."""
        return 0

    @property
    def roles(self) -> Roles: ...

    @property
    def buffer_path(self) -> str:
        """The directory, for the commands that errors suggest."""
        return "."

    def require_episodes(self) -> int:
        """Refuse the task if it is not known where its episodes end. Return the `stop` for the next look."""
        return MAX_ID

    @property
    def links(self) -> Links: ...

    @property
    def priorities(self) -> Priorities:
        """Raises an ArgumentError if the task has none."""

    def undiscarded(self) -> StepSet | None:
        """The steps that are not discarded, as of now; None if that is all."""
        return None

    def gatherer(self, paths: tuple[Path, ...]) -> Gatherer: ...

    def frames(self, path: Path) -> Frames | None:
        """None unless the field's values are made of them."""
        return None

    def read(self, path: Path, start: int, stop: int, out: Array | None = None) -> Array:
        """One field's values for a run of steps, by a way that suits long runs."""

    def read_into(self, outs: Mapping[Path, Array], start: int, stop: int) -> None:
        """Like `read`, for several fields. A step's mutable values are all from the same moment."""
        for path, out in outs.items():
            self.read(path, start, stop, out)

    def update_sequence(self) -> int:
        """No update has come between two calls that give the same even number."""
        return 0

    def which_valid(self, rule: WindowRule | None, slots: Ids, first: int, last: int) -> Mask | None:
        """Which slots lie in the range from `first` to before `last` and meet the rule; None if all do."""

    def draw_valid(
        self, rule: WindowRule, random: Any, first: int, last: int, count: int, patience: int, rarest: int
    ) -> Ids:
        """Uniformly. Fewer than `count` if, after `patience` tries, under one in `rarest` meets the rule."""

    def window_ends(self, rule: WindowRule, start: int, stop: int) -> Ids:
        """(ids, slots): each step in the range that is the last which some slot needs, and that slot."""

    def returns(
        self, ids: Ids, n: int, gamma: float, rewards: Sequence[Path]
    ) -> tuple[Ids, list[Array], Array]:
        """Over up to `n` steps from each: (the last ids, each field's discounted sums, the discounts).

        Raises `StaleRead` if a window is still being written.
        """

    # What follows from the above

    def nonempty_bounds(self) -> tuple[int, int]:
        """The stored range of a task that must have steps."""
        start, stop = bounds = self.bounds()
        if start == stop:
            raise EmptyError(
                f"task {self.name!r} is empty; add steps first, or wait for them with task.wait(n)", self.name
            )
        if not self.fields:
            raise StaleRead
        return bounds

    def paths_under(self, prefix: Path) -> list[Path]:
        """The field at that path, or those of the group there."""
        paths = [path for path in self.fields if path[: len(prefix)] == prefix]
        if not paths:
            known = ", ".join(map(format_path, self.fields)) or "not known yet"
            raise ArgumentError(
                f"task {self.name!r} has no field {format_path(prefix)}; its fields are {known}"
            )
        return paths

    def take(self, path: Path, ids: Ids) -> Array:
        """One field's values."""
        self.gatherer((path,)).gather(ids, [values := self.fields[path].form.empty(ids.shape)])
        return values

    def terminated(self, ids: Ids, by: Sequence[Path] = ()) -> Mask:
        """Whether each step is a terminal one: by those flags, under their standard names, or by all."""
        roles = self.roles
        rows = roles.read_flags(
            self.take, ids, by or [flag for flag in roles.flags if flag[0] == "terminals"]
        )
        return terminated(rows, len(ids), roles.meaning.ends)

    def remember(self, key: object, value: Any) -> Any:
        """Put it in the cache, and return it."""
        if len(self.cache) >= _CACHE_ENTRIES:
            self.cache.clear()
        self.cache[key] = value
        return value
