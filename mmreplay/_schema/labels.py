"""Labels of episodes: their names and values, and a column of them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._util import runs
from mmreplay._util.arrays import Array, Ids, Mask, as_array, cast_exactly
from mmreplay._util.classes import lazy_property
from mmreplay._util.runs import Run, Runs
from mmreplay._util.runs import find as find
from mmreplay.errors import ArgumentError, ArgumentTypeError

DISCARDED = "discarded"
OWN_COLUMNS = ("first_ids", "lengths", "returns", "terminated")
MAX_LABELS = 256
MAX_CHARACTERS = 1000

# By the kind of a label's dtype. Text is kept as Python's strings, so each takes only its own room.
KIND_NAMES = {"b": "bool", "i": "int", "f": "float", "O": "text"}
_FILLERS = {"b": False, "i": 0, "f": np.nan, "O": ""}
UNKNOWN = np.dtype("V1")  # Of a label that no episode has.
NO_IDS: Ids = np.empty(0, np.int64)


class LabelColumn(NamedTuple):
    """The values of some rows. Where a row has none, `values` holds a filler that means nothing."""

    values: Array
    is_set: Mask

    @classmethod
    def missing(cls, shape: int | tuple[int, ...], dtype: np.dtype[Any] = UNKNOWN) -> "LabelColumn":
        """Return that of rows of which none has the label."""
        if dtype == UNKNOWN:
            return cls(np.zeros(shape, dtype), np.zeros(shape, bool))
        return cls(np.full(shape, _FILLERS[dtype.kind], dtype), np.full(shape, dtype.kind == "b"))

    def shown(self) -> Array:
        """Return it as users get it: NaN stands for a missing number, and "" for missing text."""
        values = self.values
        if values.dtype.kind == "O":
            return _as_text(values)
        if values.dtype.kind != "i" or self.is_set.all():
            return values
        values = values.astype(float if _fit_floats(values) else object)
        values[~self.is_set] = np.nan
        return values


def _as_text(values: Array) -> Array:
    """NumPy 1 has no dtype for text of any length, and NumPy 2's cannot hold a lone surrogate."""
    try:
        return values.astype(getattr(np.dtypes, "StringDType", np.dtypes.ObjectDType)())
    except (UnicodeError, TypeError):
        return values


def _fit_floats(whole_numbers: Array) -> bool:
    return not ((whole_numbers > 2**53) | (whole_numbers < -(2**53))).any()


class Label:
    """The values of the episodes that have a label, by their first ids. It never changes.

    `updated`, `column`, `of` and `changes_since` cost by the episodes that they concern. `first_ids` and
    `values` cost by all that have the label.
    """

    def __init__(self, first_ids: Ids, values: Array) -> None:
        """The ids are in ascending order."""
        self.runs: Runs = ((first_ids, values),)
        self.dtype = values.dtype
        self.true_count = int(np.count_nonzero(values)) if values.dtype.kind == "b" else 0

    @classmethod
    def empty(cls, dtype: DTypeLike) -> "Label":
        """Return one that no episode has."""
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
        for own_ids, own_values in self.runs:
            places, is_there = find(own_ids, first_ids)
            values[is_there] = own_values[places[is_there]]
            is_set |= is_there
        return LabelColumn(values, is_set)

    def of(self, first_ids: Ids) -> Array:
        """Return the values of those episodes as users get them."""
        return self.column(first_ids).shown()

    def only(self, kept: Mask) -> "Label":
        return Label(self.first_ids[kept], self.values[kept])

    def since(self, first_id: int) -> "Label":
        """Return it without the earlier episodes, at a cost that follows their number."""
        below, rest = runs.cut(self.runs, first_id)
        if rest is self.runs:
            return self
        gone = int(np.count_nonzero(below[1])) if self.true_count else 0
        return self._with(rest, self.true_count - gone)

    def updated(self, new: "Label") -> "Label":
        """Return it with later values. Whole numbers become floats beside those."""
        if self.dtype.kind + new.dtype.kind == "if":
            return merge_labels([self, new])
        true_count = self.true_count + new.true_count
        if self.true_count:
            true_count -= int(np.count_nonzero(self.of(new.first_ids)))
        run = new.first_ids, new.values.astype(self.dtype, copy=False)
        return self._with(runs.extend(self.runs, run), true_count)

    def _with(self, new_runs: Runs, true_count: int) -> "Label":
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
        """Count the values that it holds for earlier episodes, with some that were overridden."""
        return sum(int(ids.searchsorted(first_id)) for ids, _ in self.runs)


ALL_FALSE = Label.empty(bool)


def discards_in(labels: Mapping[str, Label]) -> Label:
    return labels.get(DISCARDED, ALL_FALSE)


def merge_labels(parts: list[Label]) -> Label:
    """The later value counts, and the ids may be in any order. Whole numbers become floats beside those."""
    return Label(*runs.merge([run for part in parts for run in part.runs]))


def move_labels(labels: Mapping[str, Label], old_ids: Ids, new_ids: Ids) -> dict[str, Label]:
    """Return the labels of episodes that have been copied, and now begin at `new_ids`, which are in order."""
    moved = {}
    for name, label in labels.items():
        first_ids, values = runs.rows_at(label.runs, old_ids)
        places, has_it = find(first_ids, old_ids)
        moved[name] = Label(new_ids[has_it], values[places[has_it]])
    return moved


def checked_labels(labels: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Array]:
    """For ids of that shape: a flat array of each label."""
    if not labels:
        raise ArgumentError("no label was given; pass one, such as success=True")
    arrays = {}
    for name, value in labels.items():
        if name in OWN_COLUMNS or not 0 < len(name) <= 255:
            raise ArgumentError(f"a label cannot be called {name!r:.60}; choose another name")
        array = _values(f"the label {name!r}", value)
        if name == DISCARDED and array.dtype.kind != "b" and array.size:
            raise ArgumentTypeError(f"{DISCARDED} must be True or False, not {value!r:.60}")
        if array.ndim and array.shape != shape[: array.ndim]:
            raise ArgumentError(
                f"the label {name!r} has shape {array.shape}, and the ids {shape}; give one for each, "
                "or one for all"
            )
        arrays[name] = np.broadcast_to(
            array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape
        ).ravel()
    return arrays


def _values(what: str, value: Any) -> Array:
    is_listed = isinstance(value, (str, list, tuple)) or getattr(
        getattr(value, "dtype", None), "kind", ""
    ) in ("U", "T", "O")
    items = np.asarray(value, object) if is_listed else np.empty(0)
    if not any(isinstance(item, str) for item in items.flat):
        array = as_array(what, items.tolist() if is_listed else value)
        if array.dtype.kind == "c":
            raise ArgumentTypeError(f"{what} must be bools, real numbers or text")
        if array.dtype.kind == "f" and array.itemsize < 8:
            array = array.astype(str).astype(float)  # The 0.1 that it was meant as.
        return cast_exactly(
            what, array, np.dtype({"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64))
        )
    for item in items.flat:
        if not isinstance(item, str):
            raise ArgumentTypeError(f"{what} mixes text with {item!r:.60}")
        if len(item) > MAX_CHARACTERS or "\0" in item:
            raise ArgumentError(f"{what} must have at most {MAX_CHARACTERS} characters, and no NUL")
    return text_values(items.ravel()).reshape(items.shape)


def text_values(items: Iterable[str]) -> Array:
    """Return them as a label holds them. Equal ones share their memory."""
    known: dict[str, str] = {}
    return np.array([known.setdefault(item, str.__str__(item)) for item in items], object)


def require_same_kind(name: str, known: np.dtype[Any], new: np.dtype[Any]) -> None:
    if known.kind != new.kind and {known.kind, new.kind} != {"i", "f"}:
        raise ArgumentTypeError(
            f"the label {name!r} is {KIND_NAMES[known.kind]}, not {KIND_NAMES[new.kind]}; use another name"
        )


def require_compatible(known: Mapping[str, Label], new: Mapping[str, Label]) -> None:
    if len((known.keys() | new.keys()) - {DISCARDED}) > MAX_LABELS:
        raise ArgumentError(f"a task has up to {MAX_LABELS} kinds of label; use one label with many values")
    for name in known.keys() & new.keys():
        both = known[name], new[name]
        require_same_kind(name, both[0].dtype, both[1].dtype)
        for whole, other in (both, both[::-1]):
            if whole.dtype.kind + other.dtype.kind == "if" and not _fit_floats(whole.values):
                raise ArgumentError(f"the label {name!r} has whole numbers too large to become floats")
