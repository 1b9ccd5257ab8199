"""Changing a task's notes. The caller holds the metadata lock.

An entry in a journal outlasts a kill, and the next commit makes it durable.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmreplay._base.arguments import Array, Ids
from mmreplay._base.labels import Label, merged_labels, require_compatible
from mmreplay._engine.durability import folding
from mmreplay._engine.durability.schema import changing
from mmreplay._engine.live import nodes
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.notes import Notes, open_in
from mmreplay._engine.live.root import Root
from mmreplay._engine.live.updates import require_issued
from mmreplay._format.documents import group_document
from mmreplay._format.names import INDEX, METADATA, escape
from mmreplay._format.notes import MAX_NOTE_BYTES, Place, Position, framed
from mmreplay._format.record import checked_attrs
from mmreplay.errors import ArgumentError

_MOST_CONSUMERS = 10_000


def label(root: Root, log: Log, ids: Ids, values: Mapping[str, Array]) -> None:
    """For flat ids, of which evicted ones and -1 are skipped."""
    require_issued(log, ids)
    if (is_stored := ids >= log.bounds()[0]).any():
        first_ids = log.links.first_ids(ids[is_stored])
        set_labels(
            root,
            log,
            {name: merged_labels([Label(first_ids, own[is_stored])]) for name, own in values.items()},
        )


def set_labels(root: Root, log: Log, labels: dict[str, Label]) -> None:
    require_compatible(log.labels.reading(look=True).state, labels)
    append(root, log, log.labels, labels)


def update_attrs(root: Root, log: Log, attrs: dict[str, Any]) -> None:
    checked_attrs(log.current_attrs() | attrs)
    append(root, log, log.updated_attrs, attrs)


def find_place(root: Root, log: Log, name: str) -> Place:
    """A new consumer begins at the oldest step."""
    if name not in (places := log.consumers.reading(look=True).state):
        if len(places) >= _MOST_CONSUMERS:
            raise ArgumentError(f"a task has up to {_MOST_CONSUMERS} consumers; use one of their names again")
        set_place(root, log, name, Place(log.bounds()[0], 0))
    return log.consumers.now()[name]


def set_place(root: Root, log: Log, name: str, place: Place) -> None:
    append(root, log, log.consumers, {name: place})


def append(root: Root, log: Log, notes: Notes[Any], changes: dict[str, Any]) -> None:
    entry, kind = framed(notes.kind.encoded(changes)), notes.kind
    if len(entry) <= MAX_NOTE_BYTES and kind.name not in notes.record.features:
        _introduce(root, log, notes)
    reading = notes.reading(look=True)
    offset = reading.position.offset if reading.position else 0
    is_full = reading.document_bytes + offset - reading.folded + len(entry) > MAX_NOTE_BYTES
    if reading.position and (reading.counters[0] & 1 or is_full or folding.is_long(reading)):
        folding.begin_anew(root, log, notes, reading.state)
        reading = notes.reading()
    if reading.position is None or (is_full and reading.document_bytes + len(entry) > MAX_NOTE_BYTES):
        raise ArgumentError(
            f"the {kind.name} of task {log.name!r} would take over {MAX_NOTE_BYTES} bytes; keep what every "
            "episode has in a field"
        )
    log.cursor.count_note(kind.number, 0, 1)
    log.cursor.await_commit()
    with root.system_calls():
        fd = open_in(
            root.directory, kind.journal_name(log.id, reading.position.journal), os.O_WRONLY | os.O_CREAT
        )
        with open(fd, "wb") as file:
            file.truncate(
                file.seek(reading.position.offset)
            )  # What a death or a full disk has left of an entry.
            file.write(entry)
    log.cursor.count_note(kind.number, 0, 1)


def _introduce(root: Root, log: Log, notes: Notes[Any]) -> None:
    """First the document, and then the feature that makes it count."""
    record, name = root.record(log.name, log.id), notes.kind.document_name(log.name)
    if notes.kind.name not in record.features:
        nodes.discard(root, os.path.dirname(name))
        index = {f"{escape(log.name)}/{INDEX}/{METADATA}": group_document()}
        nodes.install(root, nodes.absent(root, index) | {name: notes.kind.document({}, Position.new())})
        record = replace(record, features=record.features | {notes.kind.name})
        root.admit(record)
        with changing(log.cursor):
            root.replace(record.documents())
    notes.record = record
    log.cursor.count_note(notes.kind.number, 2, 0)
