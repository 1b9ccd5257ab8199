"""A task's notes: its labels, its consumers' places and its updated attrs.

Each kind has a document, and a journal of the entries that came after it. An entry is JSON of the same form
as the document's `values`, and overrides what it names.
"""

import json
import math
import os
import re
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from mmreplay._base.arguments import whole_number
from mmreplay._base.labels import DISCARDED, KIND_NAMES, Label, merged_labels, require_same_kind
from mmreplay._format import features
from mmreplay._format.documents import compact, parsing, sealed_group_document, unsealed
from mmreplay._format.names import INDEX, METADATA, RUNTIME, escape

_S = TypeVar("_S")

MAX_NOTE_BYTES = 48 << 20
_HEAD = struct.Struct("<II")
_DTYPES = {"bool": bool, "int": np.int64, "float": np.float64, "text": str}


class Position(NamedTuple):
    """In a journal, which has a random name."""

    journal: str
    offset: int

    @classmethod
    def new(cls) -> "Position":
        return cls(os.urandom(8).hex(), 0)


class NoteKind(ABC, Generic[_S]):
    """Its state is a dict that never changes."""

    name: ClassVar[str]  # Of its feature and its group.
    number: ClassVar[int]  # Of its counters in the live cursor.

    @abstractmethod
    def applied(self, state: dict[str, _S], entries: Sequence[Any]) -> dict[str, _S]: ...

    @abstractmethod
    def encoded(self, state: dict[str, _S]) -> Any:
        """The entry that makes this state from none."""

    def below(self, state: dict[str, _S], stop: int) -> dict[str, _S]:
        """For a task that has lost its steps from `stop` on. The same object if nothing names those."""
        return state

    def document_name(self, task_name: str) -> str:
        return f"{escape(task_name)}/{INDEX}/{self.name}/{METADATA}"

    def journal_name(self, task_id: int, journal: str) -> str:
        return f"{RUNTIME}/{journal_prefix(task_id)}{self.name}-{journal}"

    def document(self, state: dict[str, _S], position: Position) -> bytes:
        return sealed_group_document("mmreplay", position._asdict(), "values", compact(self.encoded(state)))

    def decode(self, content: bytes, path: str) -> tuple[dict[str, _S], Position]:
        with parsing(path):
            ours = unsealed(json.loads(content)["attributes"]["mmreplay"], ("journal", "offset", "values"))
            if not re.fullmatch("[0-9a-f]{16}", ours["journal"]):
                raise ValueError("its journal has no such name")
            return self.applied({}, [ours["values"]]), Position(
                ours["journal"], whole_number("offset", ours["offset"], 0)
            )


def journal_prefix(task_id: int) -> str:
    return f"notes-{task_id}-"


def framed(entry: Any) -> bytes:
    content = compact(entry)
    return _HEAD.pack(len(content), zlib.crc32(content)) + content


def unframed(content: bytes) -> tuple[list[Any], int]:
    """(the whole entries that it begins with, their size)."""
    entries, offset = [], 0
    while offset + _HEAD.size < len(content):
        size, checksum = _HEAD.unpack_from(content, offset)
        entry = content[offset + _HEAD.size : offset + _HEAD.size + size]
        if not size or len(entry) < size or zlib.crc32(entry) != checksum:
            break
        entries.append(json.loads(entry))
        offset += _HEAD.size + size
    return entries, offset


class _Labels(NoteKind[Label]):
    name, number = features.LABELS, 0

    def applied(self, state: dict[str, Label], entries: Sequence[Any]) -> dict[str, Label]:
        parts: dict[str, list[Label]] = {}
        for column in (column for entry in entries for column in entry):
            values = np.array(column["values"], _DTYPES[column["type"]])
            new, name = Label(np.array(column["first_ids"], np.int64), values), str(column["name"])
            if values.ndim != 1 or new.first_ids.shape != values.shape or (new.first_ids < 0).any():
                raise ValueError("a label does not fit its episodes")
            known = parts.setdefault(name, [state[name]] if name in state else [])
            require_same_kind(
                name, np.empty(0, bool) if name == DISCARDED else (known or [new])[0].values, values
            )
            known.append(new)
        changed = {name: merged_labels(own) for name, own in parts.items()}
        if DISCARDED in changed:
            changed[DISCARDED] = changed[DISCARDED].only(changed[DISCARDED].values)
        return state | changed

    def encoded(self, state: dict[str, Label]) -> Any:
        columns = []
        for name, (first_ids, values) in state.items():
            listed = values.tolist()
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                listed = [value if math.isfinite(value) else repr(value) for value in listed]
            columns.append(
                {
                    "name": name,
                    "type": KIND_NAMES[values.dtype.kind],
                    "first_ids": first_ids.tolist(),
                    "values": listed,
                }
            )
        return columns

    def below(self, state: dict[str, Label], stop: int) -> dict[str, Label]:
        if all((label.first_ids[-1:] < stop).all() for label in state.values()):
            return state
        return {name: label.only(label.first_ids < stop) for name, label in state.items()}


class Place(NamedTuple):
    next_id: int
    missed: int


class _Consumers(NoteKind[Place]):
    name, number = features.CONSUMERS, 1

    def applied(self, state: dict[str, Place], entries: Sequence[Any]) -> dict[str, Place]:
        return state | {
            name: Place(*(whole_number(key, place[key], 0) for key in Place._fields))
            for entry in entries
            for name, place in entry.items()
        }

    def encoded(self, state: dict[str, Place]) -> Any:
        return {name: place._asdict() for name, place in state.items()}

    def below(self, state: dict[str, Place], stop: int) -> dict[str, Place]:
        if all(place.next_id <= stop for place in state.values()):
            return state
        return {name: place._replace(next_id=min(place.next_id, stop)) for name, place in state.items()}


class _Attrs(NoteKind[Any]):
    name, number = features.UPDATED_ATTRS, 2

    def applied(self, state: dict[str, Any], entries: Sequence[Any]) -> dict[str, Any]:
        return state | {key: value for entry in entries for key, value in entry.items()}

    def encoded(self, state: dict[str, Any]) -> Any:
        return state


LABELS, CONSUMERS, ATTRS = _Labels(), _Consumers(), _Attrs()
NOTE_KINDS: tuple[NoteKind[Any], ...] = (LABELS, CONSUMERS, ATTRS)
