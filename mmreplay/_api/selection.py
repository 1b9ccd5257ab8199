"""Reading some steps of a local task: all that are not discarded, or a selection."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._api.base.selectable import Selectable
from mmreplay._api.base.source import StepCounter
from mmreplay._api.task_handle import TaskHandle
from mmreplay._conditions.criteria import Criterion, equality_key
from mmreplay._engine.live import updates
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.selector import SelectedSteps, Selector
from mmreplay._engine.query.statistics import field_statistics
from mmreplay._sampling.batches import sample_task
from mmreplay._sampling.executor import execute_drawn
from mmreplay._sampling.reading import read, require_stored
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random, StepSet, count_in_range, steps_at_one_moment
from mmreplay._util.arrays import Array, Ids, as_array, as_ids
from mmreplay._util.notebook import html_summary
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path, field_path, format_path, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError, DamagedError, IdError


class LocalSteps(Selectable):
    """What a `Task` and a `Selection` share."""

    _handle: TaskHandle

    def _members(self, log: TaskLog) -> StepSet | None:
        return log.undiscarded()

    def _own(self, log: TaskLog) -> StepSet | None:
        """A selection's members. Those of a task are for the callee to find."""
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
        members, (start, stop) = self._members(log), log.bounds()
        return stop - start if members is None else members.step_count.included

    @property
    def _random(self) -> Random:
        return self._handle.random

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        return lambda: self._handle.log().bounds()

    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch:
        way = self._handle.run_scan if ids is None else self._handle.run_read
        return way(lambda log: read(log, request, ids, self._own(log)))

    def _update_priorities(self, ids: Ids, priorities: Array) -> None:
        self._handle.run_write(updates.update_priorities, ids, priorities)

    def _first_ids(self, ids: Ids) -> Ids:
        return self._handle.run_read(updates.first_ids_of, ids)

    def _make_selection(self, criteria: tuple[Criterion, ...]) -> "Selection":
        return Selection(self._handle, criteria)

    def __getitem__(self, index: int | slice | ArrayLike) -> Batch:
        """The steps at an `index` or a slice of positions among those that `len` counts, oldest first."""
        return self._handle.run_scan(self._read_at, index)

    def _read_at(self, log: TaskLog, index: Any) -> Batch:
        ids = self._ids_at(log, index)
        try:
            return read(log, SampleRequest(self._random, None), ids)
        except IdError:
            raise StaleRead from None  # They have been evicted since.

    def _ids_at(self, log: TaskLog, index: Any) -> Ids:
        members, start, stop = steps_at_one_moment(log, self._members(log))
        count = count_in_range(members, start, stop)
        if isinstance(index, slice):
            try:
                positions = np.arange(*index.indices(count))
            except (TypeError, ValueError) as error:
                raise ArgumentTypeError(f"{index!r:.60} is no slice of positions: {error}") from None
        elif isinstance(index, str):
            raise ArgumentTypeError(
                f"steps are indexed by position; for a field, use read(fields={index!r:.60})"
            )
        else:
            positions = as_ids(max(min(index, 2**62), -(2**62)) if type(index) is int else index)
            if (is_odd := (positions < -count) | (positions >= count)).any():
                raise IdError(f"position {positions[is_odd].flat[0]} is out of range for {count} steps")
            positions[positions < 0] += count
        return np.asarray(start + positions) if members is None else members.at(positions, start, stop)

    def priorities(self, ids: ArrayLike | None = None) -> Array:
        """Read priorities back, to about six digits. With an alpha of 0, all but zeros are stored as 1.

        Args:
            ids: The steps, in any shape. By default those of `read()`.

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

        def of(log: TaskLog) -> Array:
            alpha, own = log.require_priorities(), self._ids_at(log, slice(None)) if given is None else given
            masses = log.priorities.masses(own).reshape(own.shape) if log.fields else np.empty(own.shape)
            require_stored(log, own)  # Afterwards, since an evicted step has no mass.
            return np.asarray(masses ** (1 / alpha) if alpha else masses)

        if given is not None:
            return self._handle.run_read(of)
        return self._handle.run_read(lambda log: log.with_frozen_bounds(of) if log.capacity else of(log))

    def stats(self, name: str | Path, quantiles: float | Iterable[float] | None = None) -> dict[str, Any]:
        """Compute a field's statistics over all these steps, in bounded memory.

        Quantiles are NumPy's own up to 2^20 steps or 128 MiB of the field. Beyond that they come from an
        evenly spread sample of that size. `"quantile_error"` then says how far the share of the steps below
        each may be off, with a chance of 0.1% that it is more: 0.0019 for 2^20 rows.

        Args:
            name: A field or a group. One inside a group is named as in "obs/top", or by a tuple.
            quantiles: Some shares from 0 to 1, such as (0.01, 0.99).

        Returns:
            "mean", "std", "min" and "max", each in the field's shape. If asked for, "quantiles" with one
            more axis before that, and "quantile_error". For a group, those of each field.

        Raises:
            EmptyError: There are no steps.
            ArgumentError: There is no such field, or it is complex.

        Examples:
            >>> low, high = task.stats("obs", quantiles=(0.01, 0.99))["quantiles"]
            >>> low.shape
            (3,)
        """
        path, shares = field_path(name), None if quantiles is None else _checked_shares(quantiles)
        return self._handle.run_scan(lambda log: field_statistics(log, self._members(log), path, shares))

    def _summary(self, title: str, more: list[tuple[str, object]]) -> str:
        log = self._handle.log()
        rows = ((format_path(path), field.shape, field.dtype.name) for path, field in log.fields.items())
        facts = [*more, ("labels", ", ".join(log.labels.now())), ("attrs", log.current_attrs())]
        return html_summary(
            title, [("buffer", self._handle.buffer.path), *facts], ("field", "shape", "dtype"), rows
        )


def _checked_shares(quantiles: Any) -> Array:
    shares = as_array(
        "quantiles", quantiles if isinstance(quantiles, (numbers.Real, np.ndarray, str)) else list(quantiles)
    )
    if (
        shares.dtype.kind not in "iuf"
        or shares.ndim > 1
        or not 0 < shares.size <= 1001
        or not ((shares >= 0) & (shares <= 1)).all()
    ):
        raise ArgumentError(
            f"quantiles must be up to 1,001 shares from 0 to 1, such as (0.01, 0.99), not {quantiles!r:.60}"
        )
    return shares.astype(float)


class Selection(LocalSteps):
    """A live, read-only part of a task. Made by `select` and `split`.

    Safe between threads and across `fork`; it pickles if its functions do.

    Two selections of one task are equal if their conditions are the same, and none is a function.

    Making one reads the index, and the fields that its condition names. After that, each call looks only at
    new steps, and at episodes that have ended or were labelled since. A function of the episodes, or a split
    by a count, gets their whole table again whenever that has changed. Mutable rewards are summed anew after
    each `update`. Memory is some dozens of bytes an episode, and a bit a step within each run of 4,096 ids
    that is only partly selected.
    """

    def __init__(self, handle: TaskHandle, criteria: tuple[Criterion, ...]) -> None:
        self._handle, self._criteria = handle, criteria
        self._selector = Selector(criteria)
        self._semantics = handle.buffer.path, handle.id, equality_key(criteria)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and self._semantics == other._semantics

    def __hash__(self) -> int:
        return hash(self._semantics)

    def _members(self, log: TaskLog) -> SelectedSteps:
        return self._selector.members(log)

    _own = _members

    @property
    def fields(self) -> dict[str, Any]:
        """The task's `Field` objects, nested like a step."""
        return nest(self._handle.log().fields.items())

    def _draw_fast(self, n: int, out: Batch | None) -> Batch | None:
        try:
            if out is not None or (log := self._handle.last_log).cursor.stale:
                return None
            members = self._selector.members(log)
            return execute_drawn(log.everything, members.draw(self._handle.random, *log.bounds(), n))
        except (StaleRead, DamagedError):
            return None

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        return self._handle.run_read(lambda log: sample_task(log, request, n, self._members(log)))

    def episodes(self) -> dict[str, Array]:
        return self._handle.run_scan(lambda log: self._members(log).episodes(log).shown())

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self._handle, self._criteria)

    def __repr__(self) -> str:
        criteria = ", ".join(map(str, self._criteria)) or "all steps"
        return f"<mmreplay Selection of task {self.name!r} in {self._handle.buffer.path}: {criteria}>"

    def _repr_html_(self) -> str:
        start, stop = self._handle.log().bounds()
        facts: list[tuple[str, object]] = [
            ("steps", f"{len(self):,} of {stop - start:,}"),
            ("by", ", ".join(map(str, self._criteria))),
        ]
        return self._summary(f"Selection of task {self.name!r}", facts)


def handle_of(steps: LocalSteps) -> TaskHandle:
    return steps._handle  # noqa: SLF001 (with `step_set_of`, the way in for the rest of the package)


def step_set_of(steps: LocalSteps) -> Callable[[TaskLog], StepSet | None]:
    return steps._members  # noqa: SLF001
