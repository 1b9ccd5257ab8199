"""A plan says which rows of which fields make up a batch. A view makes it, and an executor carries it out.

Views plan and do not copy, so that the same plan can fill new arrays, the arrays of `out=`, a part of a batch
of several tasks, or tensors on a device.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from mmreplay._sampling.steps import Gatherer, Steps
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path

GathererFor = Callable[[tuple[Path, ...]], Gatherer]


class FieldRows:
    """Some fields of one task, whose rows a plan copies: into the batch itself, or into its group `under`."""

    def __init__(self, steps: Steps, paths: tuple[Path, ...], under: str | None = None) -> None:
        self.fields = {path: steps.fields[path] for path in paths}
        self.dtypes = tuple(field.dtype for field in self.fields.values())
        self.mutable_paths = tuple(path for path, field in self.fields.items() if field.mutable)
        self.under = under
        self.gatherer = steps.gatherer(paths)
        self.gatherer_for: GathererFor | None = None  # `through` sets it.
        self.key = repr((under, paths))  # Other tasks' rows with the same key go into the same arrays.
        # The reference is weak because the task's cache holds this object.
        self._steps: Callable[[], Any] = weakref.ref(steps.underlying)
        self.derived: dict[object, Any] = {}  # Executors keep here what they work out only once.

    @property
    def steps(self) -> Steps:
        """The task. It is sure to be alive while a batch is being made."""
        steps: Steps = self._steps()
        return steps

    def through(self, gatherer_for: GathererFor) -> "FieldRows":
        """Return a copy for one batch, which gets its mutable values from `gatherer_for`."""
        if not self.mutable_paths:
            return self
        rows = copy.copy(self)
        rows.gatherer, rows.gatherer_for = gatherer_for(tuple(self.fields)), gatherer_for
        return rows


Plan = list[tuple[FieldRows | Path, Array]]
"""The entries of a batch, in its order. Each is one of two pairs, whose array has a row for each slot:

- `(field_rows, ids)` copies those steps' values. `ids` may have a time axis, and -1 gives zeros.
- `(path, array)` puts an array that the view has computed at that path.
"""

PlacedPlan = tuple[Plan, int | Ids]
"""A plan for some of a batch's rows, and where they go: the first row of a run, or each row.

Rows are counted over all leading axes.
"""
