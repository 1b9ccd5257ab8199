"""Changing a task's notes. The caller holds the metadata lock.

An entry in a journal outlasts a kill, and the next commit makes it durable.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mmreplay._engine.durability import metadata_commit
from mmreplay._engine.durability.schema_changes import announce_change
from mmreplay._engine.live import zarr_nodes as nodes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.metadata_reader import MetadataReader
from mmreplay._engine.live.updates import require_issued
from mmreplay._format import metadata_files
from mmreplay._format.features import METADATA_JOURNALS
from mmreplay._format.record import checked_attrs
from mmreplay._format.task_metadata import ConsumerOffset
from mmreplay._schema.labels import Label, merge_labels, require_compatible
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import ArgumentError

_MOST_CONSUMERS = 10_000


def label_episodes(root: BufferDirectory, log: TaskLog, ids: Ids, values: Mapping[str, Array]) -> None:
    """For flat ids, of which evicted ones and -1 are skipped."""
    require_issued(log, ids)
    if (is_stored := ids >= log.bounds()[0]).any():
        first_ids = log.links.first_ids(ids[is_stored])
        set_labels(
            root,
            log,
            {name: merge_labels([Label(first_ids, own[is_stored])]) for name, own in values.items()},
        )


def set_labels(root: BufferDirectory, log: TaskLog, labels: dict[str, Label]) -> None:
    require_compatible(log.labels.reading(look=True).state, labels)
    append(root, log, log.labels, labels)


def update_attrs(root: BufferDirectory, log: TaskLog, attrs: dict[str, Any]) -> None:
    checked_attrs(log.current_attrs() | attrs)
    append(root, log, log.updated_attrs, attrs)


def find_consumer_offset(root: BufferDirectory, log: TaskLog, name: str) -> ConsumerOffset:
    """A new consumer begins at the oldest step."""
    if name not in (places := log.consumers.reading(look=True).state):
        if len(places) >= _MOST_CONSUMERS:
            raise ArgumentError(f"a task has up to {_MOST_CONSUMERS} consumers; use one of their names again")
        set_consumer_offset(root, log, name, ConsumerOffset(log.bounds()[0], 0))
    return log.consumers.now()[name]


def set_consumer_offset(root: BufferDirectory, log: TaskLog, name: str, place: ConsumerOffset) -> None:
    append(root, log, log.consumers, {name: place})


def append(root: BufferDirectory, log: TaskLog, notes: MetadataReader[Any], changes: dict[str, Any]) -> None:
    kind = notes.kind
    entry = metadata_files.encode_entry(kind.to_entry(changes))
    create_journal(root, log, notes)
    reading = notes.reading(look=True)
    if metadata_commit.needs_replacing(reading):
        metadata_commit.rewrite_journal(root, log, notes, reading.state)
        reading = notes.reading()
    log.cursor.add_to_metadata_counters(kind.number, 0, 1)
    log.cursor.request_commit()
    with (
        root.system_calls(),
        open(notes.file_name, "r+b", opener=partial(system.open_in, root.directory)) as file,
    ):
        if reading.size > reading.offset:
            file.truncate(reading.offset)
        file.seek(reading.offset)
        file.write(entry)
    log.cursor.add_to_metadata_counters(kind.number, 0, 1)


def create_journal(root: BufferDirectory, log: TaskLog, new: MetadataReader[Any]) -> None:
    """Write a journal for a new kind, and for each that release 2 stored. Then name them in the record."""
    if {new.kind.name, METADATA_JOURNALS} <= new.record.features:
        return
    record = root.record(log.name, log.id)
    log.adopt_record(record)
    old = [] if new.has_journals else log.metadata_in_use()
    states = {notes.kind: notes.reading(look=True).state for notes in old}
    if new.kind.name not in record.features:
        states[new.kind] = {}
    if not states:
        return
    nodes.install(root, nodes.missing_nodes(root, metadata_files.folder_documents(log.name)))
    for kind, state in states.items():
        content = metadata_files.encode_journal(kind, state, metadata_files.new_uid())
        root.replace({metadata_files.journal_name(log.name, kind): content})
    record = replace(record, features=record.features | {new.kind.name, METADATA_JOURNALS})
    root.upgrade_format_for(record)
    with announce_change(log.cursor):
        root.replace(record.documents())
    log.adopt_record(record)
    for kind in states:
        log.cursor.add_to_metadata_counters(kind.number, 2, 0)
    for notes in old:
        nodes.discard(root, os.path.dirname(metadata_files.legacy_document_name(log.name, notes.kind)))
        metadata_commit.remove_old_entries(root, log, notes)
