"""Labels of episodes: what they may be called and hold, and how their values are kept in memory.

An episode is known by the id of its first step. A label holds bools, integers, floats or text.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._util import runs
from mmreplay._util.arrays import Array, Ids, Mask, as_array, cast_exactly
from mmreplay._util.classes import lazy_property
from mmreplay._util.runs import Run, Runs
from mmreplay.errors import ArgumentError, ArgumentTypeError

DISCARDED = "discarded"
OWN_COLUMNS = ("first_ids", "lengths", "returns", "terminated")  # `episodes()` has these beside the labels.
MAX_LABELS = 256
MAX_CHARACTERS = 1000

# The keys are the kinds of the labels' dtypes. Text is kept as Python strings, so that none is padded.
KIND_NAMES = {"b": "bool", "i": "int", "f": "float", "O": "text"}
_FILLERS = {"b": False, "i": 0, "f": np.nan, "O": ""}
UNKNOWN = np.dtype("V1")  # The dtype of a label that no episode has.
NO_IDS: Ids = np.empty(0, np.int64)


class LabelColumn(NamedTuple):
    """A label's values for some rows. Where `is_set` is false, `values` holds a meaningless filler."""

    values: Array
    is_set: Mask

    @classmethod
    def missing(cls, shape: int | tuple[int, ...], dtype: np.dtype[Any] = UNKNOWN) -> "LabelColumn":
        """Return a column in which no row has the label. A missing bool counts as set to False."""
        if dtype == UNKNOWN:
            return cls(np.zeros(shape, dtype), np.zeros(shape, bool))
        return cls(np.full(shape, _FILLERS[dtype.kind], dtype), np.full(shape, dtype.kind == "b"))

    def shown(self) -> Array:
        """Return the values as users get them: NaN stands for a missing number, and "" for missing text."""
        values = self.values
        if values.dtype.kind == "O":
            return _as_text(values)
        if values.dtype.kind != "i" or self.is_set.all():
            return values
        # Integers have no NaN, so they become floats, or objects if floats would round them.
        values = values.astype(float if _fit_floats(values) else object)
        values[~self.is_set] = np.nan
        return values


def _as_text(values: Array) -> Array:
    """Convert to `StringDType` if possible. NumPy 1 lacks that dtype, and it cannot hold a lone surrogate."""
    try:
        return values.astype(getattr(np.dtypes, "StringDType", np.dtypes.ObjectDType)())
    except (UnicodeError, TypeError):
        return values


def _fit_floats(whole_numbers: Array) -> bool:
    """Whether float64 holds all these integers exactly."""
    return not ((whole_numbers > 2**53) | (whole_numbers < -(2**53))).any()


class Label:
    """One label's values, for the episodes that have it. It never changes: methods return new labels.

    The values lie in sorted runs (see `_util/runs.py`). So the cost of `updated`, `column`, `of` and
    `changes_since` grows only with the episodes that they concern. That of `first_ids` and `values` grows
    with all the episodes that have the label.

    Attributes:
        true_count: How many episodes have the value True. It is 0 unless the label holds bools.
    """

    def __init__(self, first_ids: Ids, values: Array) -> None:
        """`first_ids` are the episodes that have the `values`, and must be in ascending order."""
        self.runs: Runs = ((first_ids, values),)
        self.dtype = values.dtype
        self.true_count = int(np.count_nonzero(values)) if values.dtype.kind == "b" else 0

    @classmethod
    def empty(cls, dtype: DTypeLike) -> "Label":
        """Return a label that no episode has."""
        return cls(NO_IDS, np.empty(0, dtype))

    @lazy_property
    def _flat(self) -> Run:
        return runs.flatten(self.runs)

    @property
    def first_ids(self) -> Ids:
        return self._flat[0]

    @property
    def values(self) -> Array:
        return self._flat[1]

    def column(self, first_ids: Ids) -> LabelColumn:
        """Return the values of those episodes. A bool that was never set counts as false."""
        values, is_set = LabelColumn.missing(first_ids.shape, self.dtype)
        for run_ids, run_values in self.runs:
            positions, is_there = runs.find(run_ids, first_ids)
            values[is_there] = run_values[positions[is_there]]
            is_set |= is_there
        return LabelColumn(values, is_set)

    def of(self, first_ids: Ids) -> Array:
        """Return the values of those episodes as users get them."""
        return self.column(first_ids).shown()

    def only(self, kept: Mask) -> "Label":
        """Return the label for only those episodes that a mask over `first_ids` keeps."""
        return Label(self.first_ids[kept], self.values[kept])

    def since(self, first_id: int) -> "Label":
        """Return the label without the episodes before `first_id`. It costs time only for those."""
        below, rest = runs.cut(self.runs, first_id)
        if rest is self.runs:
            return self
        true_below = int(np.count_nonzero(below[1])) if self.true_count else 0
        return self._with_runs(rest, self.true_count - true_below)

    def updated(self, new: "Label") -> "Label":
        """Return the label with the values of `new` on top. If those are floats, integers become floats."""
        if (self.dtype.kind, new.dtype.kind) == ("i", "f"):
            return merge_labels([self, new])
        true_count = self.true_count + new.true_count
        if self.true_count:
            true_count -= int(np.count_nonzero(self.of(new.first_ids)))
        run = new.first_ids, new.values.astype(self.dtype, copy=False)
        return self._with_runs(runs.extend(self.runs, run), true_count)

    def _with_runs(self, new_runs: Runs, true_count: int) -> "Label":
        label = Label.empty(self.dtype)
        label.runs, label.true_count = new_runs, true_count
        return label

    def changes_since(self, earlier: "Label") -> Ids:
        """Return the first ids of the episodes that had another value, or none, in an earlier version."""
        if earlier is self:
            return NO_IDS
        unshared = runs.unshared(self.runs, earlier.runs)
        first_ids = np.concatenate([NO_IDS, *(ids for ids, _ in unshared)])
        now, then = self.column(first_ids), earlier.column(first_ids)
        is_nan = (now.values != now.values) & (then.values != then.values)
        is_same = ((now.values == then.values) | is_nan) & (now.is_set == then.is_set)
        return np.unique(first_ids[~is_same])

    def count_below(self, first_id: int) -> int:
        """Count the values held for episodes before `first_id`. Overridden ones count until runs merge."""
        return sum(int(ids.searchsorted(first_id)) for ids, _ in self.runs)


ALL_FALSE = Label.empty(bool)


def discards_in(labels: Mapping[str, Label]) -> Label:
    """Return the label that says which episodes are discarded."""
    return labels.get(DISCARDED, ALL_FALSE)


def merge_labels(parts: list[Label]) -> Label:
    """Merge labels, whose ids may be in any order. Later values win. Integers beside floats become floats."""
    return Label(*runs.merge([run for part in parts for run in part.runs]))


def move_labels(labels: Mapping[str, Label], old_ids: Ids, new_ids: Ids) -> dict[str, Label]:
    """Return the labels of copied episodes, which began at `old_ids` and begin at the ascending `new_ids`."""
    moved = {}
    for name, label in labels.items():
        first_ids, values = runs.rows_at(label.runs, old_ids)
        positions, has_it = runs.find(first_ids, old_ids)
        moved[name] = Label(new_ids[has_it], values[positions[has_it]])
    return moved


def checked_labels(labels: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Array]:
    """Check the labels that a user gives for ids of that shape, and return a flat array of each."""
    if not labels:
        raise ArgumentError("no label was given; pass one, such as success=True")
    arrays = {}
    for name, value in labels.items():
        if name in OWN_COLUMNS or not 0 < len(name) <= 255:
            raise ArgumentError(f"a label cannot be called {name!r:.60}; choose another name")
        array = _checked_values(f"the label {name!r}", value)
        if name == DISCARDED and array.dtype.kind != "b" and array.size:
            raise ArgumentTypeError(f"{DISCARDED} must be True or False, not {value!r:.60}")
        if array.ndim and array.shape != shape[: array.ndim]:
            raise ArgumentError(
                f"the label {name!r} has shape {array.shape}, and the ids {shape}; give one for each, "
                "or one for all"
            )
        missing_axes = (1,) * (len(shape) - array.ndim)
        arrays[name] = np.broadcast_to(array.reshape(array.shape + missing_axes), shape).ravel()
    return arrays


def _checked_values(what: str, value: Any) -> Array:
    """Return one label's values as bools, int64, float64 or strings. Errors call the label `what`."""
    dtype_kind = getattr(getattr(value, "dtype", None), "kind", "")
    if not isinstance(value, (str, list, tuple)) and dtype_kind not in ("U", "T", "O"):
        return _checked_numbers(what, value)
    items = np.asarray(value, object)
    if not any(isinstance(item, str) for item in items.flat):
        return _checked_numbers(what, items.tolist())
    for item in items.flat:
        if not isinstance(item, str):
            raise ArgumentTypeError(f"{what} mixes text with {item!r:.60}")
        if len(item) > MAX_CHARACTERS or "\0" in item:
            raise ArgumentError(f"{what} must have at most {MAX_CHARACTERS} characters, and no NUL")
    return text_values(items.ravel()).reshape(items.shape)


def _checked_numbers(what: str, value: Any) -> Array:
    array = as_array(what, value)
    if array.dtype.kind == "c":
        raise ArgumentTypeError(f"{what} must be bools, real numbers or text")
    if array.dtype.kind == "f" and array.itemsize < 8:
        array = array.astype(str).astype(float)  # So a float32 0.1 becomes the 0.1 that it was meant as.
    dtype = {"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64)
    return cast_exactly(what, array, np.dtype(dtype))


def text_values(items: Iterable[str]) -> Array:
    """Return strings in an array as a label holds them. Equal strings share their memory."""
    shared: dict[str, str] = {}
    # `str.__str__` makes a plain string of a subclass, such as NumPy's or an enum's.
    return np.array([shared.setdefault(item, str.__str__(item)) for item in items], object)


def require_same_kind(name: str, known: np.dtype[Any], new: np.dtype[Any]) -> None:
    """Refuse `new` values of another kind than a label's `known` dtype. Integers and floats may mix."""
    if known.kind != new.kind and {known.kind, new.kind} != {"i", "f"}:
        old_kind, new_kind = KIND_NAMES[known.kind], KIND_NAMES[new.kind]
        raise ArgumentTypeError(f"the label {name!r} is {old_kind}, not {new_kind}; use another name")


def require_compatible(known: Mapping[str, Label], new: Mapping[str, Label]) -> None:
    """Refuse `new` labels that cannot be merged into the `known` ones, which the task has already."""
    if len((known.keys() | new.keys()) - {DISCARDED}) > MAX_LABELS:
        raise ArgumentError(f"a task has up to {MAX_LABELS} kinds of label; use one label with many values")
    for name in known.keys() & new.keys():
        require_same_kind(name, known[name].dtype, new[name].dtype)
        for label in (known[name], new[name]):
            becomes_float = label.dtype.kind == "i" and known[name].dtype.kind != new[name].dtype.kind
            if becomes_float and not _fit_floats(label.values):
                raise ArgumentError(f"the label {name!r} has whole numbers too large to become floats")
