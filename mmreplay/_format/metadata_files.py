"""The files that hold a task's metadata.

Each kind of metadata has one journal. A journal is a header, then the entries that made up the state when the
file was written (its *base*), then the entries that were appended since. It is a single file, so that a copy
of it is whole whenever it is taken. Only the header's `committed` is ever overwritten.

A task without the feature `note-journals` has its metadata in the *legacy* form, as release 2 stored it. Each
kind then has a document with the state at the last commit, which names a runtime file with the later entries.
"""

import json
import os
import re
import struct
import zlib
from typing import Any, NamedTuple, TypeVar

from mmreplay._format.documents import (
    array_document,
    canonical_json,
    group_document,
    sealed_group_document,
    unseal,
)
from mmreplay._format.features import METADATA_JOURNALS
from mmreplay._format.names import INDEX, RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import MetadataKind, MetadataStates
from mmreplay._util.arguments import whole_number
from mmreplay.errors import ArgumentError

_S = TypeVar("_S")

_HEADER = struct.Struct("<8sQQ")
_CHECKSUM = struct.Struct("<I")
_ENTRY_HEAD = struct.Struct("<II")  # The size and the CRC-32 of the JSON that follows.
HEADER_BYTES = _HEADER.size + _CHECKSUM.size
MAX_ENTRY_BYTES = 2**32 - 1


class JournalHeader(NamedTuple):
    """The first bytes of a metadata journal. Its offsets count from the start of the file."""

    uid: bytes  # It tells this file from those that it has replaced.
    base: int  # The offset at which the entries end that the file was written with.
    committed: int  # The offset at which the entries end that are known to be durable.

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
    content = canonical_json(entry)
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


def encode_journal(kind: MetadataKind[_S], state: dict[str, _S], uid: bytes) -> bytes:
    """Return the content of a journal that has this state as its base."""
    base = b"".join(map(encode_entry, kind.base_entries(state)))
    size = HEADER_BYTES + len(base)
    return JournalHeader(uid, base=size, committed=size).encode() + base


def new_uid() -> bytes:
    """Return the uid for a new journal."""
    return os.urandom(8)


def folder_documents(task_name: str) -> dict[str, bytes]:
    """Return the documents of the journals' folder and of its parent, by file name.

    To Zarr the folder is an empty array, so Zarr passes over the files in it.
    """
    index = f"{escape(task_name)}/{INDEX}"
    return {
        f"{index}/{ZARR_JSON}": group_document(),
        f"{index}/notes/{ZARR_JSON}": array_document(["none"], [0], "uint8", 1),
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
        if METADATA_JOURNALS in record.features:
            files |= folder_documents(record.name)
            files[journal_name(record.name, kind)] = encode_journal(kind, state, uid)
        else:
            files[f"{escape(record.name)}/{INDEX}/{ZARR_JSON}"] = group_document()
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


def encode_legacy_document(kind: MetadataKind[_S], state: dict[str, _S], uid: bytes) -> bytes:
    position = {"journal": uid.hex(), "offset": 0}
    return sealed_group_document(position, "values", canonical_json(kind.to_entry(state)))


def decode_legacy_document(content: bytes) -> tuple[Any, bytes, int]:
    """Return the document's one entry, the uid of the file of later entries, and where in it those begin."""
    ours = unseal(json.loads(content)["attributes"]["mmreplay"], ("journal", "offset", "values"))
    if not re.fullmatch("[0-9a-f]{16}", ours["journal"]):
        raise ValueError("its journal has no such name")
    return ours["values"], bytes.fromhex(ours["journal"]), whole_number("offset", ours["offset"], 0)
