"""The metadata that a task stores beside its steps: labels, consumer offsets and updated attrs.

The *state* of a kind is a dict by name: of the label, the consumer or the attr. It is built from a list of
*entries*. An entry is JSON, and overrides what it names in earlier entries. `metadata_files.py` says how the
entries are stored.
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
    merge_labels,
    require_same_kind,
    text_values,
)
from mmreplay._util.arguments import whole_number

_S = TypeVar("_S")

_DTYPES = {"bool": bool, "int": np.int64, "float": np.float64}
_VALUES_PER_ENTRY = 1 << 16


class MetadataKind(ABC, Generic[_S]):
    """Converts between the state of one kind of metadata and its entries. No method changes a state in place.

    Attributes:
        name: The name of the kind's feature, and of its file.
        number: Which of the live cursor's pairs of counters is this kind's.
    """

    name: ClassVar[str]
    number: ClassVar[int]

    @abstractmethod
    def apply_entries(self, state: dict[str, _S], entries: Sequence[Any]) -> dict[str, _S]:
        """Return the state after these entries."""

    @abstractmethod
    def to_entry(self, state: dict[str, _S]) -> Any:
        """Return the entry that makes this state from an empty one."""

    def base_entries(self, state: dict[str, _S]) -> Iterator[Any]:
        """Yield entries of a moderate size that together make this state from an empty one."""
        yield self.to_entry(state)

    def without_steps_from(self, state: dict[str, _S], stop: int) -> dict[str, _S]:
        """Return the state for a task that has lost its steps from `stop` on.

        It is the very same object if nothing in it refers to those steps.
        """
        return state

    def without_steps_below(self, state: dict[str, _S], start: int) -> dict[str, _S]:
        """Return the state for a task that has evicted its steps below `start`."""
        return state


class _LabelsKind(MetadataKind[Label]):
    """The labels of episodes. An entry is a list of columns, each of which has some values of one label."""

    name, number = features.LABELS, 0

    def apply_entries(self, state: dict[str, Label], entries: Sequence[Any]) -> dict[str, Label]:
        columns_by_name: dict[str, list[Any]] = {}
        for entry in entries:
            for column in entry:
                columns_by_name.setdefault(str(column["name"]), []).append(column)
        state = dict(state)
        for name, columns in columns_by_name.items():
            for type_name, same_type in groupby(columns, lambda column: column["type"]):
                new = _decode_columns(type_name, list(same_type))
                known = state.get(name)
                if name == DISCARDED:
                    require_same_kind(name, np.dtype(bool), new.dtype)
                elif known is not None:
                    require_same_kind(name, known.dtype, new.dtype)
                state[name] = new if known is None else known.updated(new)
        return state

    def to_entry(self, state: dict[str, Label]) -> Any:
        return [_encode_column(name, label, slice(None)) for name, label in state.items()]

    def base_entries(self, state: dict[str, Label]) -> Iterator[Any]:
        for name, label in state.items():
            # A label that no episode has any more still gets an entry, so that it keeps its type.
            for first in range(0, max(len(label.first_ids), 1), _VALUES_PER_ENTRY):
                yield [_encode_column(name, label, slice(first, first + _VALUES_PER_ENTRY))]

    def without_steps_from(self, state: dict[str, Label], stop: int) -> dict[str, Label]:
        if all((label.first_ids[-1:] < stop).all() for label in state.values()):
            return state
        return {name: label.only(label.first_ids < stop) for name, label in state.items()}

    def without_steps_below(self, state: dict[str, Label], start: int) -> dict[str, Label]:
        """Keep every discard, since a discarded episode may have stored steps after its first is evicted."""
        return {
            name: label.only(label.values if name == DISCARDED else label.first_ids >= start)
            for name, label in state.items()
        }


def _decode_columns(type_name: str, columns: list[Any]) -> Label:
    """Return the label that these columns of one type make together. Later columns override earlier ones."""
    if any(len(column["first_ids"]) != len(column["values"]) for column in columns):
        raise ValueError("a label does not fit its episodes")
    first_ids = np.array([id for column in columns for id in column["first_ids"]], np.int64)
    listed = [value for column in columns for value in column["values"]]
    values = text_values(listed) if type_name == "text" else np.array(listed, _DTYPES[type_name])
    if values.ndim != 1 or first_ids.ndim != 1 or (first_ids < 0).any():
        raise ValueError("a label does not fit its episodes")
    return merge_labels([Label(first_ids, values)])


def _encode_column(name: str, label: Label, rows: slice) -> dict[str, Any]:
    """Return some of a label's values as JSON, in which floats that are not finite become text."""
    values = label.values[rows].tolist()
    if label.dtype.kind == "f" and not np.isfinite(label.values[rows]).all():
        values = [value if math.isfinite(value) else repr(value) for value in values]
    first_ids = label.first_ids[rows].tolist()
    return {"name": name, "type": KIND_NAMES[label.dtype.kind], "first_ids": first_ids, "values": values}


class ConsumerOffset(NamedTuple):
    """How far a consumer has read."""

    next_id: int  # The id from which it reads on.
    missed: int  # How many steps were evicted before it could read them.


_Offsets = dict[str, ConsumerOffset]


class _ConsumersKind(MetadataKind[ConsumerOffset]):
    """The offsets of the task's consumers."""

    name, number = features.CONSUMERS, 1

    def apply_entries(self, state: _Offsets, entries: Sequence[Any]) -> _Offsets:
        return state | {
            name: ConsumerOffset(*(whole_number(key, offset[key], 0) for key in ConsumerOffset._fields))
            for entry in entries
            for name, offset in entry.items()
        }

    def to_entry(self, state: _Offsets) -> Any:
        return {name: offset._asdict() for name, offset in state.items()}

    def without_steps_from(self, state: _Offsets, stop: int) -> _Offsets:
        if all(offset.next_id <= stop for offset in state.values()):
            return state
        return {name: offset._replace(next_id=min(offset.next_id, stop)) for name, offset in state.items()}


class _AttrsKind(MetadataKind[Any]):
    """The attrs that were set after the task was created. They override those in its record."""

    name, number = features.UPDATED_ATTRS, 2

    def apply_entries(self, state: dict[str, Any], entries: Sequence[Any]) -> dict[str, Any]:
        return state | {key: value for entry in entries for key, value in entry.items()}

    def to_entry(self, state: dict[str, Any]) -> Any:
        return state


MetadataStates = dict[MetadataKind[Any], dict[str, Any]]
"""The state of each kind of metadata that a task uses."""

LABELS, CONSUMERS, ATTRS = _LabelsKind(), _ConsumersKind(), _AttrsKind()
METADATA_KINDS: tuple[MetadataKind[Any], ...] = (LABELS, CONSUMERS, ATTRS)
