"""The files that hold a task's notes.

Each kind of note has one journal: a header, the entries that made up the state when the file was written
(its base), and the entries that were appended since. It is one file, so that a copy of it is whole whenever
it is taken. Only the header's `committed` is ever overwritten.

A task without the feature `note-journals` has its notes as release 2 stored them: in a document that has
the state at the last commit, and names a file of later entries among the runtime files.
"""

import json
import os
import re
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from mmreplay._format.documents import (
    array_document,
    compact,
    group_document,
    sealed_group_document,
    unseal,
)
from mmreplay._format.features import NOTE_JOURNALS
from mmreplay._format.names import INDEX, RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import METADATA_KINDS, MetadataKind
from mmreplay._util.arguments import whole_number
from mmreplay.errors import ArgumentError

_S = TypeVar("_S")

_HEADER = struct.Struct("<8sQQ")
_CHECKSUM = struct.Struct("<I")
_ENTRY_HEAD = struct.Struct("<II")
HEADER_BYTES = _HEADER.size + _CHECKSUM.size
MAX_ENTRY_BYTES = 2**32 - 1


class JournalHeader(NamedTuple):
    """The first bytes of a journal. Its sizes count from the start of the file."""

    uid: bytes  # It tells this file from those that it has replaced.
    base: int  # Where the entries end that the file was written with.
    committed: int  # Where the entries end that are known to be durable.

    def encode(self) -> bytes:
        content = _HEADER.pack(*self)
        return content + _CHECKSUM.pack(zlib.crc32(content))

    @classmethod
    def decode(cls, content: bytes) -> "JournalHeader":
        if len(content) != HEADER_BYTES:
            raise ValueError("it is cut short")
        header = cls(*_HEADER.unpack_from(content))
        if header.encode() != content:
            raise ValueError("its header does not match its checksum")
        return header


def encode_entry(entry: Any) -> bytes:
    content = compact(entry)
    if len(content) > MAX_ENTRY_BYTES:
        raise ArgumentError(f"one call can store up to {MAX_ENTRY_BYTES} bytes of labels; make several")
    return _ENTRY_HEAD.pack(len(content), zlib.crc32(content)) + content


def decode_entries(content: bytes) -> tuple[list[Any], int]:
    """Return the whole entries that it begins with, and their size."""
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
    base = b"".join(map(encode_entry, kind.entries(state)))
    size = HEADER_BYTES + len(base)
    return JournalHeader(uid, size, size).encode() + base


def new_uid() -> bytes:
    return os.urandom(8)


def folder_documents(task_name: str) -> dict[str, bytes]:
    """Return the nodes round the journals. Their folder is an empty array, whose files Zarr passes over."""
    index = f"{escape(task_name)}/{INDEX}"
    return {
        f"{index}/{ZARR_JSON}": group_document(),
        f"{index}/notes/{ZARR_JSON}": array_document(["none"], [0], "uint8", 1),
    }


def note_files(record: TaskRecord, states: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files of a copy with these states, by kind. Equal states give the same bytes."""
    kinds = [kind for kind in METADATA_KINDS if kind.name in states]
    if not kinds:
        return {}
    if NOTE_JOURNALS in record.features:
        journals = {journal_name(record.name, k): encode_journal(k, states[k.name], bytes(8)) for k in kinds}
        return folder_documents(record.name) | journals
    documents = {old_document_name(record.name, k): old_document(k, states[k.name], bytes(8)) for k in kinds}
    return {f"{escape(record.name)}/{INDEX}/{ZARR_JSON}": group_document()} | documents


# As release 2 stored them


def old_document_name(task_name: str, kind: MetadataKind[Any]) -> str:
    return f"{escape(task_name)}/{INDEX}/{kind.name}/{ZARR_JSON}"


def old_entries_prefix(task_id: int) -> str:
    return f"notes-{task_id}-"


def old_entries_name(task_id: int, kind: MetadataKind[Any], uid: bytes) -> str:
    return f"{RUNTIME}/{old_entries_prefix(task_id)}{kind.name}-{uid.hex()}"


def old_document(kind: MetadataKind[_S], state: dict[str, _S], uid: bytes) -> bytes:
    position = {"journal": uid.hex(), "offset": 0}
    return sealed_group_document("mmreplay", position, "values", compact(kind.encoded(state)))


def decode_old_document(content: bytes) -> tuple[Any, bytes, int]:
    """Return its one entry, the uid of the file of later entries, and the offset at which those begin."""
    ours = unseal(json.loads(content)["attributes"]["mmreplay"], ("journal", "offset", "values"))
    if not re.fullmatch("[0-9a-f]{16}", ours["journal"]):
        raise ValueError("its journal has no such name")
    return ours["values"], bytes.fromhex(ours["journal"]), whole_number("offset", ours["offset"], 0)
