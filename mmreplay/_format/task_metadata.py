"""A task's notes: its labels, its consumers' places and its updated attrs.

The state of each kind is the sum of a list of entries. An entry is JSON, and overrides what it names.
`note_files.py` says how the entries are stored.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from mmreplay._format import features
from mmreplay._schema.labels import (
    DISCARDED,
    KIND_NAMES,
    Label,
    merged_labels,
    require_same_kind,
    text_values,
)
from mmreplay._util.arguments import whole_number

_S = TypeVar("_S")

_DTYPES = {"bool": bool, "int": np.int64, "float": np.float64}
_VALUES_AN_ENTRY = 1 << 16


class MetadataKind(ABC, Generic[_S]):
    """Its state is a dict that never changes."""

    name: ClassVar[str]  # Of its feature and its file.
    number: ClassVar[int]  # Of its counters in the live cursor.

    @abstractmethod
    def applied(self, state: dict[str, _S], entries: Sequence[Any]) -> dict[str, _S]: ...

    @abstractmethod
    def encoded(self, state: dict[str, _S]) -> Any:
        """Return the entry that makes this state from none."""

    def entries(self, state: dict[str, _S]) -> Iterator[Any]:
        """Yield entries of a moderate size that together make this state from none."""
        yield self.encoded(state)

    def below(self, state: dict[str, _S], stop: int) -> dict[str, _S]:
        """For a task that has lost its steps from `stop` on. The same object if nothing names those."""
        return state

    def since(self, state: dict[str, _S], start: int) -> dict[str, _S]:
        """For a task that has evicted its steps below `start`."""
        return state


class _Labels(MetadataKind[Label]):
    name, number = features.LABELS, 0

    def applied(self, state: dict[str, Label], entries: Sequence[Any]) -> dict[str, Label]:
        columns: dict[str, list[Any]] = {}
        for entry in entries:
            for column in entry:
                columns.setdefault(str(column["name"]), []).append(column)
        state = dict(state)
        for name, own in columns.items():
            for type_name, alike in groupby(own, lambda column: column["type"]):
                new = _decoded(type_name, list(alike))
                known = state.get(name)
                if name == DISCARDED:
                    require_same_kind(name, np.dtype(bool), new.dtype)
                elif known is not None:
                    require_same_kind(name, known.dtype, new.dtype)
                state[name] = new if known is None else known.updated(new)
        return state

    def encoded(self, state: dict[str, Label]) -> Any:
        return [_encoded(name, label, slice(None)) for name, label in state.items()]

    def entries(self, state: dict[str, Label]) -> Iterator[Any]:
        for name, label in state.items():
            # A label that no episode has any more keeps its type.
            for first in range(0, max(len(label.first_ids), 1), _VALUES_AN_ENTRY):
                yield [_encoded(name, label, slice(first, first + _VALUES_AN_ENTRY))]

    def below(self, state: dict[str, Label], stop: int) -> dict[str, Label]:
        if all((label.first_ids[-1:] < stop).all() for label in state.values()):
            return state
        return {name: label.only(label.first_ids < stop) for name, label in state.items()}

    def since(self, state: dict[str, Label], start: int) -> dict[str, Label]:
        """A discard outlasts the first step of its episode."""
        return {
            name: label.only(label.values if name == DISCARDED else label.first_ids >= start)
            for name, label in state.items()
        }


def _decoded(type_name: str, columns: list[Any]) -> Label:
    if any(len(column["first_ids"]) != len(column["values"]) for column in columns):
        raise ValueError("a label does not fit its episodes")
    first_ids = np.array([id for column in columns for id in column["first_ids"]], np.int64)
    listed = [value for column in columns for value in column["values"]]
    values = text_values(listed) if type_name == "text" else np.array(listed, _DTYPES[type_name])
    if values.ndim != 1 or first_ids.ndim != 1 or (first_ids < 0).any():
        raise ValueError("a label does not fit its episodes")
    return merged_labels([Label(first_ids, values)])


def _encoded(name: str, label: Label, rows: slice) -> dict[str, Any]:
    values = label.values[rows].tolist()
    if label.dtype.kind == "f" and not np.isfinite(label.values[rows]).all():
        values = [value if math.isfinite(value) else repr(value) for value in values]
    first_ids = label.first_ids[rows].tolist()
    return {"name": name, "type": KIND_NAMES[label.dtype.kind], "first_ids": first_ids, "values": values}


class ConsumerOffset(NamedTuple):
    next_id: int
    missed: int


class _Consumers(MetadataKind[ConsumerOffset]):
    name, number = features.CONSUMERS, 1

    def applied(self, state: dict[str, ConsumerOffset], entries: Sequence[Any]) -> dict[str, ConsumerOffset]:
        return state | {
            name: ConsumerOffset(*(whole_number(key, place[key], 0) for key in ConsumerOffset._fields))
            for entry in entries
            for name, place in entry.items()
        }

    def encoded(self, state: dict[str, ConsumerOffset]) -> Any:
        return {name: place._asdict() for name, place in state.items()}

    def below(self, state: dict[str, ConsumerOffset], stop: int) -> dict[str, ConsumerOffset]:
        if all(place.next_id <= stop for place in state.values()):
            return state
        return {name: place._replace(next_id=min(place.next_id, stop)) for name, place in state.items()}


class _Attrs(MetadataKind[Any]):
    name, number = features.UPDATED_ATTRS, 2

    def applied(self, state: dict[str, Any], entries: Sequence[Any]) -> dict[str, Any]:
        return state | {key: value for entry in entries for key, value in entry.items()}

    def encoded(self, state: dict[str, Any]) -> Any:
        return state


LABELS, CONSUMERS, ATTRS = _Labels(), _Consumers(), _Attrs()
METADATA_KINDS: tuple[MetadataKind[Any], ...] = (LABELS, CONSUMERS, ATTRS)
