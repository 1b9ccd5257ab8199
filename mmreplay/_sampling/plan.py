"""What a view hands to the executor: which rows of which fields make up a batch, and what was computed."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from mmreplay._sampling.steps import Gatherer, Steps
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path

GathererFor = Callable[[tuple[Path, ...]], Gatherer]


class FieldRows:
    """Stands for copies of some fields of one task: in the batch itself, or in its group `under`."""

    __slots__ = (
        "_steps",
        "derived",
        "dtypes",
        "fields",
        "gatherer",
        "gatherer_for",
        "key",
        "mutable_paths",
        "under",
    )

    def __init__(self, steps: Steps, paths: tuple[Path, ...], under: str | None = None) -> None:
        self.fields = {path: steps.fields[path] for path in paths}
        self.dtypes = tuple(field.dtype for field in self.fields.values())
        self.mutable_paths = tuple(path for path, field in self.fields.items() if field.mutable)
        self.under = under
        self.gatherer = steps.gatherer(paths)
        self.gatherer_for: GathererFor | None = None  # Where its values come from, if not from the task.
        self.key = repr((under, paths))  # The same for other tasks' rows that go into the same arrays.
        self._steps: Callable[[], Any] = weakref.ref(steps.underlying)  # Their cache holds this.
        self.derived: dict[object, Any] = {}  # For what executors work out once.

    @property
    def steps(self) -> Steps:
        """They live while a batch is being made."""
        steps: Steps = self._steps()
        return steps

    def through(self, gatherer_for: GathererFor) -> "FieldRows":
        """Return these rows for one batch, whose mutable values were read when it was planned."""
        if not self.mutable_paths:
            return self
        rows = copy.copy(self)
        rows.gatherer, rows.gatherer_for = gatherer_for(tuple(self.fields)), gatherer_for
        return rows


Plan = list[tuple[FieldRows | Path, Array]]
"""In the batch's order: `(rows, ids)` copies those steps' values; `(path, array)` puts that array there."""

PlacedPlan = tuple[Plan, int | Ids]
"""A plan for some rows of a batch, counted over all leading axes: the first of a run, or each of them."""
