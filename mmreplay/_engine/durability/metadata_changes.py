"""Changing a task's labels, consumer offsets and attrs. The caller holds the metadata lock.

Each change appends one entry to the journal of its kind. The entry outlasts a kill at once, and the next
commit makes it durable.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmreplay._engine.durability import metadata_commit
from mmreplay._engine.durability.schema_changes import announce_change
from mmreplay._engine.live import zarr_nodes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.metadata_reader import MetadataReader
from mmreplay._engine.live.updates import require_issued
from mmreplay._format import metadata_files
from mmreplay._format.features import METADATA_JOURNALS
from mmreplay._format.record import checked_attrs
from mmreplay._format.task_metadata import ConsumerOffset
from mmreplay._schema.labels import Label, merge_labels, require_compatible
from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import ArgumentError

_MOST_CONSUMERS = 10_000


def label_episodes(root: BufferDirectory, log: TaskLog, ids: Ids, values: Mapping[str, Array]) -> None:
    """Give the episodes of these steps one value of each label.

    `ids` is flat; -1 and evicted ids are skipped.
    """
    require_issued(log, ids)
    is_stored = ids >= log.bounds()[0]
    if is_stored.any():
        first_ids = log.links.first_ids(ids[is_stored])
        labels = {name: merge_labels([Label(first_ids, each[is_stored])]) for name, each in values.items()}
        set_labels(root, log, labels)


def set_labels(root: BufferDirectory, log: TaskLog, labels: dict[str, Label]) -> None:
    """Store labels that name their episodes by first ids. Refuse one that has another type in the task."""
    require_compatible(log.labels.snapshot(reread=True).state, labels)
    _append_entry(root, log, log.labels, labels)


def update_attrs(root: BufferDirectory, log: TaskLog, attrs: dict[str, Any]) -> None:
    checked_attrs(log.current_attrs() | attrs)  # The limit on the size holds for all attrs together.
    _append_entry(root, log, log.updated_attrs, attrs)


def find_consumer_offset(root: BufferDirectory, log: TaskLog, name: str) -> ConsumerOffset:
    """Return the offset of a consumer. If the name is new, first store it with that of the oldest step."""
    offsets = log.consumers.snapshot(reread=True).state
    if name not in offsets:
        if len(offsets) >= _MOST_CONSUMERS:
            raise ArgumentError(f"a task has up to {_MOST_CONSUMERS} consumers; use one of their names again")
        set_consumer_offset(root, log, name, ConsumerOffset(next_id=log.bounds()[0], missed=0))
    return log.consumers.now()[name]


def set_consumer_offset(root: BufferDirectory, log: TaskLog, name: str, offset: ConsumerOffset) -> None:
    _append_entry(root, log, log.consumers, {name: offset})


def _append_entry(root: BufferDirectory, log: TaskLog, reader: MetadataReader[Any], changes: Any) -> None:
    """Append the changes to the journal of the reader's kind. They have the form of that kind's state."""
    kind = reader.kind
    entry = metadata_files.encode_entry(kind.to_entry(changes))
    create_journal(root, log, reader)
    snapshot = reader.snapshot(reread=True)
    if metadata_commit.needs_rewriting(snapshot):
        metadata_commit.rewrite_journal(root, log, reader, snapshot.state)
        snapshot = reader.snapshot()
    # The first count has the next commit sync the entry even if this process dies right after writing it.
    # The second has the readers that looked in between look again.
    log.cursor.add_to_metadata_counters(kind.number, journals=0, entries=1)
    log.cursor.request_commit()
    with metadata_commit.open_journal(root, reader.file_name) as file:
        if snapshot.size > snapshot.offset:
            file.truncate(snapshot.offset)  # A death or a full disk has left part of an entry.
        file.seek(snapshot.offset)
        file.write(entry)
    log.cursor.add_to_metadata_counters(kind.number, journals=0, entries=1)


def create_journal(root: BufferDirectory, log: TaskLog, reader: MetadataReader[Any]) -> None:
    """Give the reader's kind a journal, unless it has one, and convert all legacy metadata to journals.

    The journals are written first, then the record lists their features, and then the legacy files are
    deleted.
    """
    features = {reader.kind.name, METADATA_JOURNALS}
    if features <= reader.record.features:
        return
    record = root.record(log.name, log.id)
    log.adopt_record(record)
    legacy = [] if reader.has_journals else log.metadata_in_use()
    states = {each.kind: each.snapshot(reread=True).state for each in legacy}
    if reader.kind.name not in record.features:
        states[reader.kind] = {}
    if not states:
        return
    zarr_nodes.install(root, zarr_nodes.missing_nodes(root, metadata_files.folder_documents(log.name)))
    for kind, state in states.items():
        content = metadata_files.encode_journal(kind, state, metadata_files.new_uid())
        root.replace({metadata_files.journal_name(log.name, kind): content})
    record = replace(record, features=record.features | features)
    root.upgrade_format_for(record)
    with announce_change(log.cursor):
        root.replace(record.documents())
    log.adopt_record(record)
    for kind in states:
        log.cursor.add_to_metadata_counters(kind.number, journals=2, entries=0)
    for each in legacy:
        zarr_nodes.discard(root, os.path.dirname(metadata_files.legacy_document_name(log.name, each.kind)))
        root.directory.remove(metadata_commit.legacy_entry_files(root, log.id, each.kind))
