"""The metadata that a task stores beside its steps: labels, consumer offsets and updated attrs.

The *state* of each of these three kinds is a dict, keyed by the name of a label, a consumer or an attr. It
is built from a list of *entries*. An entry is JSON, and overrides what it names in earlier entries.

Each kind has one journal. A journal is a header, then the entries that made up the state when the file was
written (its *base*), then the entries that were appended since. It is a single file, so that a copy of it is
whole whenever it is taken. Only the header's `committed` is ever overwritten.

A task without the feature `note-journals` has its metadata in the *legacy* form, as release 2 stored it. Each
kind then has a document with the state at the last commit, which names a runtime file with the later entries.
"""

import json
import math
import os
import re
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from mmreplay._format import documents, features
from mmreplay._format.names import INDEX, RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._schema import labels
from mmreplay._schema.labels import DISCARDED, Label
from mmreplay._util.arguments import whole_number
from mmreplay.errors import ArgumentError

_S = TypeVar("_S")

_DTYPES = {"bool": bool, "int": np.int64, "float": np.float64}
_VALUES_PER_ENTRY = 1 << 16

_HEADER = struct.Struct("<8sQQ")  # The fields of `JournalHeader`. Their checksum follows.
_CHECKSUM = struct.Struct("<I")
_ENTRY_HEAD = struct.Struct("<II")  # The size and the CRC-32 of the JSON that follows.
HEADER_BYTES = _HEADER.size + _CHECKSUM.size
MAX_ENTRY_BYTES = 2**32 - 1


# States and entries


class MetadataKind(ABC, Generic[_S]):
    """Converts between the state of one kind of metadata and its entries. No method changes a state in place.

    Attributes:
        name: The name of the kind's feature, and of its file.
        number: The kind's index in the live cursor, which has a pair of counters for each kind.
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
                    labels.require_same_kind(name, np.dtype(bool), new.dtype)
                elif known is not None:
                    labels.require_same_kind(name, known.dtype, new.dtype)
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
        """Drop the labels of episodes that begin below `start`, but keep every episode's discard.

        A discarded episode may still have stored steps after its first one is evicted.
        """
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
    values = labels.text_values(listed) if type_name == "text" else np.array(listed, _DTYPES[type_name])
    if values.ndim != 1 or first_ids.ndim != 1 or (first_ids < 0).any():
        raise ValueError("a label does not fit its episodes")
    return labels.merge_labels([Label(first_ids, values)])


def _encode_column(name: str, label: Label, rows: slice) -> dict[str, Any]:
    """Return some of a label's values as JSON, in which floats that are not finite become text."""
    values = label.values[rows].tolist()
    if label.dtype.kind == "f" and not np.isfinite(label.values[rows]).all():
        values = [value if math.isfinite(value) else repr(value) for value in values]
    type_name = labels.KIND_NAMES[label.dtype.kind]
    return {"name": name, "type": type_name, "first_ids": label.first_ids[rows].tolist(), "values": values}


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


# Journals


class JournalHeader(NamedTuple):
    """The first bytes of a metadata journal. Its offsets count from the start of the file."""

    uid: bytes  # It tells this file from those that it has replaced.
    base: int  # The end of the entries that the file was created with.
    committed: int  # The end of the entries that are known to be durable.

    def encode(self) -> bytes:
        content = _HEADER.pack(*self)
        return content + _CHECKSUM.pack(zlib.crc32(content))

    @classmethod
    def decode(cls, content: bytes) -> "JournalHeader":
        """Parse a header. Raise `ValueError` if it is damaged."""
        if len(content) != HEADER_BYTES:
            raise ValueError("it is cut short")
        header = cls(*_HEADER.unpack_from(content))
        if header.encode() != content:
            raise ValueError("its header does not match its checksum")
        return header


def encode_entry(entry: Any) -> bytes:
    """Return an entry as it lies in a journal: its size, its checksum and its JSON."""
    content = documents.canonical_json(entry)
    if len(content) > MAX_ENTRY_BYTES:
        raise ArgumentError(f"one call can store up to {MAX_ENTRY_BYTES} bytes of labels; make several")
    return _ENTRY_HEAD.pack(len(content), zlib.crc32(content)) + content


def decode_entries(content: bytes) -> tuple[list[Any], int]:
    """Return the whole entries with which `content` begins, and how many bytes they take."""
    entries, offset = [], 0
    while offset + _ENTRY_HEAD.size < len(content):
        size, checksum = _ENTRY_HEAD.unpack_from(content, offset)
        entry = content[offset + _ENTRY_HEAD.size : offset + _ENTRY_HEAD.size + size]
        if not size or len(entry) < size or zlib.crc32(entry) != checksum:
            break
        entries.append(json.loads(entry))
        offset += _ENTRY_HEAD.size + size
    return entries, offset


def journal_name(task_name: str, kind: MetadataKind[Any]) -> str:
    return f"{escape(task_name)}/{INDEX}/notes/{kind.name}"


def encode_journal(kind: MetadataKind[_S], state: dict[str, _S], uid: bytes | None = None) -> bytes:
    """Return the content of a journal that has this state as its base. By default it gets a random uid."""
    base = b"".join(map(encode_entry, kind.base_entries(state)))
    size = HEADER_BYTES + len(base)
    return JournalHeader(uid or os.urandom(8), base=size, committed=size).encode() + base


def folder_documents(task_name: str) -> dict[str, bytes]:
    """Return the documents of the journals' folder and of its parent, by file name.

    To Zarr the folder is an empty array, so Zarr passes over the files in it.
    """
    index = f"{escape(task_name)}/{INDEX}"
    return {
        f"{index}/{ZARR_JSON}": documents.group_document(),
        f"{index}/notes/{ZARR_JSON}": documents.array_document(["none"], [0], "uint8", 1),
    }


def files_for_copy(record: TaskRecord, states: MetadataStates) -> dict[str, bytes]:
    """Return the metadata files of a copy of a task, by name, given the state of each kind that it uses.

    The copy keeps only the metadata of the record's stored range. Equal states give the same bytes, so that a
    backup need not send them again.
    """
    files: dict[str, bytes] = {}
    uid = bytes(8)
    for kind, state in states.items():
        state = kind.without_steps_below(kind.without_steps_from(state, record.stop), record.start)
        if features.METADATA_JOURNALS in record.features:
            files |= folder_documents(record.name)
            files[journal_name(record.name, kind)] = encode_journal(kind, state, uid)
        else:
            files[f"{escape(record.name)}/{INDEX}/{ZARR_JSON}"] = documents.group_document()
            files[legacy_document_name(record.name, kind)] = encode_legacy_document(kind, state, uid)
    return files


# The legacy form


def legacy_document_name(task_name: str, kind: MetadataKind[Any]) -> str:
    return f"{escape(task_name)}/{INDEX}/{kind.name}/{ZARR_JSON}"


def legacy_entries_prefix(task_id: int, kind: MetadataKind[Any] | None) -> str:
    """Return how the names of a task's runtime files of later entries begin, for one kind or for all."""
    return f"notes-{task_id}-" if kind is None else f"notes-{task_id}-{kind.name}-"


def legacy_entries_name(task_id: int, kind: MetadataKind[Any], uid: bytes) -> str:
    """Return the name of the file with the entries that are later than the document with that uid."""
    return f"{RUNTIME}/{legacy_entries_prefix(task_id, kind)}{uid.hex()}"


def encode_legacy_document(kind: MetadataKind[_S], state: dict[str, _S], uid: bytes | None = None) -> bytes:
    """Return the content of a document that has this state. By default it names a random uid."""
    position = {"journal": (uid or os.urandom(8)).hex(), "offset": 0}
    return documents.sealed_group_document(position, "values", documents.canonical_json(kind.to_entry(state)))


def decode_legacy_document(content: bytes) -> tuple[Any, bytes, int]:
    """Return the document's one entry, the uid of the file of later entries, and where in it those begin."""
    ours = documents.unseal(json.loads(content)["attributes"]["mmreplay"], ("journal", "offset", "values"))
    if not re.fullmatch("[0-9a-f]{16}", ours["journal"]):
        raise ValueError("its journal has no such name")
    return ours["values"], bytes.fromhex(ours["journal"]), whole_number("offset", ours["offset"], 0)
