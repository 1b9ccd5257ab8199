"""Labels of episodes: their names and values, and a column of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay._base.arguments import Array, Ids, Mask, as_array, cast
from mmreplay.errors import ArgumentError, ArgumentTypeError

DISCARDED = "discarded"
OWN_COLUMNS = ("first_ids", "lengths", "returns", "terminated")
MAX_LABELS = 256
MAX_CHARACTERS = 1000

DEFAULTS = {"b": False, "i": 0, "f": np.nan, "U": ""}
KIND_NAMES = {"b": "bool", "i": "int", "f": "float", "U": "text"}
NO_IDS: Ids = np.empty(0, np.int64)


def find(ordered: Ids, ids: Ids) -> tuple[Ids, Mask]:
    """(where each id is or would be among some in order, whether it is)."""
    places = ordered.searchsorted(ids)
    return places, (ordered.take(places, mode="clip") == ids if len(ordered) else np.zeros(ids.shape, bool))


class Label(NamedTuple):
    """Of the episodes that have it, by their first ids in order. The arrays never change."""

    first_ids: Ids
    values: Array

    def of(self, first_ids: Ids) -> Array:
        places, is_set = find(self.first_ids, first_ids)
        values = np.full(len(first_ids), DEFAULTS[self.values.dtype.kind], self.values.dtype)
        values[is_set] = self.values[places[is_set]]
        return values

    def only(self, kept: Mask) -> "Label":
        return Label(self.first_ids[kept], self.values[kept])


def merged_labels(parts: list[Label]) -> Label:
    """The later value counts. Whole numbers become floats beside those."""
    first_ids, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    order = np.argsort(first_ids, kind="stable")
    last = order[np.diff(first_ids[order], append=-1) != 0]
    return Label(first_ids[last], values[last])


def moved_labels(labels: Mapping[str, Label], old_ids: Ids, new_ids: Ids) -> dict[str, Label]:
    """Of episodes that have been copied, and begin at `new_ids` now, which are in order."""
    found = {name: find(label.first_ids, old_ids) for name, label in labels.items()}
    return {
        name: Label(new_ids[has_it], labels[name].values[places[has_it]])
        for name, (places, has_it) in found.items()
    }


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
        return cast(what, array, np.dtype({"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64)))
    for item in items.flat:
        if not isinstance(item, str):
            raise ArgumentTypeError(f"{what} mixes text with {item!r:.60}")
        if len(item) > MAX_CHARACTERS or "\0" in item:
            raise ArgumentError(f"{what} must have at most {MAX_CHARACTERS} characters, and no NUL")
    return items.astype(str)


def require_same_kind(name: str, known: Array, new: Array) -> None:
    if len(kinds := {known.dtype.kind, new.dtype.kind}) > 1 and kinds != {"i", "f"}:
        raise ArgumentTypeError(
            f"the label {name!r} is {KIND_NAMES[known.dtype.kind]}, not {KIND_NAMES[new.dtype.kind]}; use "
            "another name"
        )


def require_compatible(known: Mapping[str, Label], new: Mapping[str, Label]) -> None:
    if len(known.keys() | new.keys()) > MAX_LABELS:
        raise ArgumentError(f"a task has up to {MAX_LABELS} kinds of label; use one label with many values")
    for name in known.keys() & new.keys():
        require_same_kind(name, *(both := (known[name].values, new[name].values)))
        for whole, other in (both, both[::-1]):
            if whole.dtype.kind + other.dtype.kind == "if" and ((whole > 2**53) | (whole < -(2**53))).any():
                raise ArgumentError(f"the label {name!r} has whole numbers too large to become floats")
