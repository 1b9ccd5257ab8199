"""What goes into a batch: the fields that a call has chosen, and the plan of which rows to copy.

A view makes the plan, and an executor carries it out. Views do not copy, so that the same plan can fill new
arrays, the arrays of `out=`, a part of a batch of several tasks, or tensors on a device.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from mmreplay._sampling.steps import Gatherer, Steps
from mmreplay._schema.element_names import KnownNames, names_by_path
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, field_path, format_path, resolve_path
from mmreplay.errors import ArgumentError

GathererFor = Callable[[tuple[Path, ...]], Gatherer]


class FieldRows:
    """Some fields of one task, whose rows a plan copies: into the batch itself, or into its group `under`."""

    def __init__(self, steps: Steps, paths: tuple[Path, ...], under: str | None = None) -> None:
        self.fields = {path: steps.fields[path] for path in paths}
        self.dtypes = tuple(field.dtype for field in self.fields.values())
        self.mutable_paths = tuple(path for path, field in self.fields.items() if field.mutable)
        self.under = under
        self.gatherer = steps.gatherer(paths)
        self.gatherer_for: GathererFor | None = None  # Only a copy that `through` has made has one.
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
"""A plan for some of a batch's rows, and the places of those rows in the batch.

A number is the first of consecutive rows, and an array has the place of each row. Rows are counted over
all leading axes.
"""


FieldNames = str | Iterable[str | Path] | None
"""The argument `fields=`, as the user gives it."""


Prefixes = tuple[Path, ...] | None
"""The paths of the fields and groups that `fields=` names. None chooses all fields."""


def check_field_names(fields: Any) -> tuple[Path, ...]:
    """Return `fields=` as paths. A name chooses a field or a whole group; a tuple, one inside a group."""
    is_one_name = isinstance(fields, str) or not isinstance(fields, Iterable)
    return tuple(map(field_path, [fields] if is_one_name else fields))


class FieldChoice:
    """The chosen fields of one task. The task caches it from call to call, and threads can share it."""

    def __init__(self, steps: Steps, paths: tuple[Path, ...]) -> None:
        self.paths = paths
        self.rows = FieldRows(steps, paths)
        self.names = frozenset(path[0] for path in paths)
        self.descriptions = {path: f"{f.dtype.name} {f.shape}" for path, f in self.rows.fields.items()}
        self.element_names = names_by_path(self.rows.fields)
        # Tasks with equal signatures can share a batch.
        self.signature = repr((self.descriptions, self.element_names))
        self.last_checked: object = None  # The options that were last found to suit these fields.
        self.cache: dict[object, Any] = {}  # Views keep here what they work out only once.

    def rows_under(self, group: str) -> FieldRows:
        """Return the same fields as `rows`, but for copying into that group of the batch."""
        if group not in self.cache:
            self.cache[group] = FieldRows(self.rows.steps, self.paths, group)
        rows: FieldRows = self.cache[group]
        return rows


def choice_of(steps: Steps, prefixes: Prefixes) -> FieldChoice:
    """Return the task's fields at or under those paths, in their order; or all of them for None."""
    choice: FieldChoice | None = steps.cache.get(prefixes)
    if choice is None:
        paths = steps.fields
        if prefixes is not None:
            named = [resolve_path(steps.fields, prefix) for prefix in prefixes if prefix != ("ids",)]
            paths = {path: paths[path] for prefix in named for path in steps.paths_under(prefix)}
        choice = steps.remember(prefixes, FieldChoice(steps, tuple(paths)))
    return choice


def choice_like(
    steps: Steps, prefixes: Prefixes, first: FieldChoice, first_name: str, name: str, any_dtype: bool = False
) -> FieldChoice:
    """Return the task's chosen fields in the order of `first`, which is the choice of a batch's first task.

    Raise an `ArgumentError` if the two tasks' fields differ. The error calls them `first_name` and `name`.
    With `any_dtype`, numbers may differ in their dtypes. One of the two may lack the names of elements.
    """
    choice = choice_of(steps, prefixes)
    for path in first.descriptions | choice.descriptions:
        one, other = first.rows.fields.get(path), choice.rows.fields.get(path)
        if one is None or other is None or not one.form.can_share_batch(other.form, may_cast=any_dtype):
            raise ArgumentError(
                f"{format_path(path)} is {first.descriptions.get(path, 'absent')} in {first_name}, but "
                f"{choice.descriptions.get(path, 'absent')} in {name}; name the fields that they share "
                "in fields=, or sample them apart"
            )
    if first.element_names and choice.element_names:
        known = names_of_batch()
        known.add(first.element_names, first_name)
        known.add(choice.element_names, name)
    return choice_of(steps, first.paths)


def names_of_batch() -> KnownNames:
    """Return a new `KnownNames`, to which the `element_names` of a batch's tasks can be added."""
    return KnownNames("leave that field out with fields=, or sample them apart")
