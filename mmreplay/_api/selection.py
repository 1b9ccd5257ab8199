"""`Selection`, and `LocalSteps`, which has the reading calls that it shares with `Task`."""

import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._api.base.source import Selectable, StepCounter
from mmreplay._api.handles import TaskHandle
from mmreplay._conditions.criteria import Criterion, equality_key
from mmreplay._engine.live import writes
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.named_steps import with_named_steps
from mmreplay._engine.live.selector import SelectedSteps, Selector
from mmreplay._engine.query.statistics import field_statistics
from mmreplay._engine.query.step_counts import LocalStepCounter
from mmreplay._sampling.batches import sample_task
from mmreplay._sampling.executor import execute_drawn
from mmreplay._sampling.reading import read, require_stored
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import StepSet, count_in_range, steps_at_one_moment
from mmreplay._util.arrays import Array, Ids, as_array, as_ids
from mmreplay._util.notebook import html_summary
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path, field_path, format_path, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError, DamagedError, IdError


class LocalSteps(Selectable):
    """Some steps of one local task: all that are not discarded, or those of a selection."""

    def __init__(self, handle: TaskHandle) -> None:
        self._handle = handle
        self._random = handle.random

    def _step_set(self, log: TaskLog) -> StepSet | None:
        """Return the steps that can be picked, or None if that is all of the stored range."""
        return log.undiscarded()

    def _selected_steps(self, log: TaskLog) -> StepSet | None:
        """Return a selection's steps, or None for a task.

        `read(ids)` refuses the ids outside this set. A task has none, because it reads discarded steps too.
        """
        return None

    @property
    def name(self) -> str:
        """The task's name in its buffer."""
        return self._handle.name

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""
        return self._handle.log().alpha

    def __len__(self) -> int:
        return self._handle.run_read(self._count)

    def _count(self, log: TaskLog) -> int:
        step_set = self._step_set(log)
        start, stop = log.bounds()
        return stop - start if step_set is None else step_set.step_count.included

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        return LocalStepCounter(lambda: [self._handle.log()])

    def _timeline(self) -> Hashable:
        return self._handle.log().timeline

    def _draw_from_step_set(self, log: TaskLog, n: int, out: Batch | None) -> Batch | None:
        """Do the work of `_draw_fast` where not all stored steps can be picked."""
        step_set = None if out is not None or log.cursor.stale else self._step_set(log)
        if step_set is None:
            return None
        return execute_drawn(log.full_gatherer, step_set.draw(self._random, *log.bounds(), n))

    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch:
        run = self._handle.run_scan if ids is None else self._handle.run_read
        return run(lambda log: read(log, request, ids, self._selected_steps(log)))

    def _update_priorities(self, ids: Ids, priorities: Array) -> None:
        self._handle.run_update(writes.update_priorities, ids, self._handle.last_log.timeline, priorities)

    def _first_ids(self, ids: Ids) -> Ids:
        return self._handle.run_read(writes.first_ids_of, ids)

    def _make_selection(self, criteria: tuple[Criterion, ...]) -> "Selection":
        named = self._handle.run_scan(lambda log: tuple(with_named_steps(log, each) for each in criteria))
        return Selection(self._handle, named)

    def __getitem__(self, index: int | slice | ArrayLike) -> Batch:
        """Return the steps at some positions. Position 0 is the oldest of the steps that `len` counts."""
        return self._handle.run_scan(self._read_at, index)

    def _read_at(self, log: TaskLog, index: Any) -> Batch:
        ids = self._ids_at(log, index)
        try:
            return read(log, SampleRequest(self._random, view=None), ids)
        except IdError:
            raise StaleRead from None  # The steps were evicted meanwhile.

    def _ids_at(self, log: TaskLog, index: Any) -> Ids:
        """Return the ids of the steps that `self[index]` reads."""
        step_set, start, stop = steps_at_one_moment(log, self._step_set(log))
        positions = _positions(index, count_in_range(step_set, start, stop))
        return np.asarray(start + positions) if step_set is None else step_set.at(positions, start, stop)

    def priorities(self, ids: ArrayLike | None = None) -> Array:
        """Return the priorities of stored steps, to about six digits.

        With an alpha of 0, every priority that is not zero is stored as 1.

        Args:
            ids: The steps' ids, in any shape. By default they are the steps that `read()` returns.

        Raises:
            ArgumentError: `prioritize` was not called.
            IdError: A step is not stored.

        Examples:
            >>> task.prioritize()
            >>> task.update_priorities([1], [4.0])
            >>> task.priorities([0, 1]).round(4)
            array([1., 4.])
        """
        given = None if ids is None else as_ids(ids)

        def read_priorities(log: TaskLog) -> Array:
            alpha = log.require_priorities()
            steps = self._ids_at(log, slice(None)) if given is None else given
            # What is stored is each step's mass, which is `priority ** alpha`.
            masses = log.priorities.masses(steps) if log.fields else np.empty(steps.shape)
            require_stored(log, steps)  # Checking afterwards also catches an eviction during the read.
            return np.reshape(masses ** (1 / alpha) if alpha else masses, steps.shape)

        def read_all(log: TaskLog) -> Array:
            # With a capacity, a writer could evict the oldest steps while they are read.
            return log.with_frozen_bounds(read_priorities) if log.capacity else read_priorities(log)

        return self._handle.run_read(read_all if given is None else read_priorities)

    def stats(self, name: str | Path, quantiles: float | Iterable[float] | None = None) -> dict[str, Any]:
        """Compute a field's statistics over all these steps, in bounded memory.

        Up to 2^20 steps or 128 MiB of the field, the quantiles are those that NumPy gives. Beyond that they
        come from an evenly spread sample of that size. `"quantile_error"` then says how far the share of the
        steps below each quantile may be off. The chance that it is off by more is 0.1%. For a sample of 2^20
        rows, the error is 0.0019.

        Args:
            name: The name of a field or a group. Inside a group, write it as "obs/top", or as a tuple.
            quantiles: The quantiles to compute, as shares from 0 to 1, such as (0.01, 0.99).

        Returns:
            A dict with "mean", "std", "min" and "max", each in the field's shape. With `quantiles`, it also
            has "quantiles", with one more axis in front, and "quantile_error". For a group, the result has
            such a dict for each field.

        Raises:
            EmptyError: There are no steps.
            ArgumentError: There is no such field, or it is complex.

        Examples:
            >>> low, high = task.stats("obs", quantiles=(0.01, 0.99))["quantiles"]
            >>> low.shape
            (3,)
        """
        path = field_path(name)
        shares = None if quantiles is None else _checked_quantiles(quantiles)
        return self._handle.run_scan(lambda log: field_statistics(log, self._step_set(log), path, shares))

    def _html_summary(self, title: str, facts: dict[str, str]) -> str:
        """Return what a notebook shows: these facts, the labels and attrs, and a table of the fields."""
        fields, labels, attrs = self._handle.run_read(
            lambda log: (log.fields, log.labels.now(), log.current_attrs())
        )
        rows = ((format_path(path), field.shape, field.dtype.name) for path, field in fields.items())
        shown = {"buffer": self._handle.buffer.path, **facts, "labels": ", ".join(labels), "attrs": attrs}
        return html_summary(title, shown.items(), ("field", "shape", "dtype"), rows)


def _positions(index: Any, count: int) -> Ids:
    """Turn an index into positions from 0 to before `count`. A negative one counts from the end."""
    if isinstance(index, slice):
        try:
            return np.arange(*index.indices(count))
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"{index!r:.60} is no slice of positions: {error}") from None
    if isinstance(index, str):
        raise ArgumentTypeError(f"steps are indexed by position; for a field, use read(fields={index!r:.60})")
    if type(index) is int:
        index = max(min(index, 2**62), -(2**62))  # A huge index must fit an int64 to be refused below.
    positions = as_ids(index)
    is_outside = (positions < -count) | (positions >= count)
    if is_outside.any():
        raise IdError(f"position {positions[is_outside].flat[0]} is out of range for {count} steps")
    positions[positions < 0] += count
    return positions


def _checked_quantiles(quantiles: Any) -> Array:
    """Return the argument `quantiles` of `stats` as an array of floats."""
    is_array_like = isinstance(quantiles, (numbers.Real, np.ndarray, str))
    shares = as_array("quantiles", quantiles if is_array_like else list(quantiles))
    has_right_form = shares.dtype.kind in "iuf" and shares.ndim <= 1 and 0 < shares.size <= 1001
    if not has_right_form or not ((shares >= 0) & (shares <= 1)).all():
        raise ArgumentError(
            f"quantiles must be up to 1,001 shares from 0 to 1, such as (0.01, 0.99), not {quantiles!r:.60}"
        )
    return shares.astype(float)


class Selection(LocalSteps):
    """A live, read-only part of a task. `select` and `split` make it.

    A selection is safe between threads and across `fork`. It can be pickled if its functions can. Two
    selections of one task are equal if their conditions are the same and none of them is a function.

    Making a selection reads the task's index, and the fields that its condition names. After that, each call
    looks only at new steps, and at episodes that have ended or were labelled since. A function of the
    episodes, or a split by a count, gets the whole table of episodes again whenever that has changed. If the
    rewards are mutable, the episodes' returns are summed again after each `update`.

    A selection takes some dozens of bytes of memory for each episode. It also takes a bit for each step in a
    run of 4,096 ids that is only partly selected.
    """

    def __init__(self, handle: TaskHandle, criteria: tuple[Criterion, ...]) -> None:
        super().__init__(handle)
        self._criteria = criteria
        self._selector = Selector(criteria)
        self._equality_key = handle.buffer.path, handle.name, handle.id, equality_key(criteria)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and self._equality_key == other._equality_key

    def __hash__(self) -> int:
        return hash(self._equality_key)

    def _step_set(self, log: TaskLog) -> SelectedSteps:
        return self._selector.members(log)

    _selected_steps = _step_set

    @property
    def fields(self) -> dict[str, Any]:
        """The task's `Field` objects, nested like a step."""
        return nest(self._handle.log().fields.items())

    def _draw_fast(self, n: int, out: Batch | None) -> Batch | None:
        try:
            return self._draw_from_step_set(self._handle.last_log, n, out)
        except (StaleRead, DamagedError):
            return None

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        return self._handle.run_read(lambda log: sample_task(log, request, n, self._step_set(log)))

    def episodes(self) -> dict[str, Array]:
        return self._handle.run_scan(lambda log: self._step_set(log).episodes(log).shown())

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self._handle, self._criteria)

    def __repr__(self) -> str:
        criteria = ", ".join(map(str, self._criteria)) or "all steps"
        return f"<mmreplay Selection of task {self.name!r} in {self._handle.buffer.path}: {criteria}>"

    def _repr_html_(self) -> str:
        start, stop = self._handle.log().bounds()
        facts = {"steps": f"{len(self):,} of {stop - start:,}", "by": ", ".join(map(str, self._criteria))}
        return self._html_summary(f"Selection of task {self.name!r}", facts)


def handle_of(steps: LocalSteps) -> TaskHandle:
    """Return the handle of a task, or of a selection's task."""
    return steps._handle  # noqa: SLF001


def step_set_of(steps: LocalSteps) -> Callable[[TaskLog], StepSet | None]:
    """Return a function that takes the task's log, and gives the steps that can be picked.

    That function gives None if all stored steps can be picked.
    """
    return steps._step_set  # noqa: SLF001
