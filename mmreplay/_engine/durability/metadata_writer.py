"""Writing a task's labels, consumer offsets and attrs to their journals. The caller holds the metadata lock.

Each change appends one entry to the journal of its kind, where it outlasts a kill at once. The next commit
syncs what was appended, and nothing more. A journal's *base* is the entries that it was first written with.
Once the appended entries outweigh the base, the journal is rewritten with the present state as its base. So
each change pays for rewriting no more than a few times its own size.

Damaged metadata is an error for whoever reads it. It stops neither a commit nor a recovery.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory, is_disk_full
from mmreplay._engine.live.log import TaskLog, announce_change
from mmreplay._engine.live.metadata_reader import MetadataReader, MetadataSnapshot
from mmreplay._engine.live.writes import require_issued
from mmreplay._format import task_metadata
from mmreplay._format.features import METADATA_JOURNALS
from mmreplay._format.names import RUNTIME
from mmreplay._format.record import checked_attrs
from mmreplay._format.task_metadata import LABELS, ConsumerOffset, MetadataKind
from mmreplay._schema.labels import DISCARDED, Label, merge_labels, require_compatible
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.runs import find
from mmreplay.errors import ArgumentError, DamagedError, IdError, StorageError

_MOST_CONSUMERS = 10_000
# So many bytes can be appended to a journal before it is rewritten, however short its base is.
LEAST_BYTES_TO_REWRITE = 1 << 16
_DISCARDS_WORTH_A_SCAN = 64  # See `_has_old_discards`.

_Reader = MetadataReader[Any]
_Snapshot = MetadataSnapshot[Any]


# Changes


def label_episodes(root: BufferDirectory, log: TaskLog, ids: Ids, values: Mapping[str, Array]) -> None:
    """Label the episodes of these steps. `values` has an array for each label, with a value for each id.

    `ids` is one-dimensional. Evicted ids, -1 and the steps of purged episodes are skipped.
    """
    require_issued(log, ids)
    is_stored = ids >= log.bounds()[0]
    if log.erased and is_stored.any():
        is_purged = np.zeros(len(ids), bool)
        oldest, _ = log.links.seek(ids[is_stored], np.zeros(np.count_nonzero(is_stored), np.int64))
        is_purged[is_stored] = log.erased.contains(oldest)
        if DISCARDED in values and not values[DISCARDED][is_purged].all():
            id = ids[is_purged & ~values[DISCARDED]][0]
            raise IdError(f"the episode of step {id} of task {log.name!r} was erased, and cannot come back")
        is_stored &= ~is_purged
    if is_stored.any():
        first_ids = log.links.first_ids(ids[is_stored])
        labels = {name: merge_labels([Label(first_ids, array[is_stored])]) for name, array in values.items()}
        set_labels(root, log, labels)


def set_labels(root: BufferDirectory, log: TaskLog, labels: dict[str, Label]) -> None:
    """Store labels that name their episodes by first ids. Refuse one that has another type in the task."""
    require_compatible(log.labels.snapshot(reread=True).state, labels)
    _append_entry(root, log, log.labels, labels)


def forget_erased_labels(root: BufferDirectory, log: TaskLog, still_discarded: Ids) -> None:
    """Rewrite the journal without the labels of erased and evicted episodes, and without overridden values.

    The episodes with the ascending first ids `still_discarded` keep their discards.
    """
    if LABELS.name in log.labels.record.features:
        kept = {}
        for name, label in log.labels.snapshot(reread=True).state.items():
            is_kept = ~log.erased.contains(label.first_ids)
            if name == DISCARDED:
                is_kept |= find(still_discarded, label.first_ids)[1]
            kept[name] = label.only(is_kept)
        _rewrite_journal(root, log, log.labels, kept)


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


def _append_entry(root: BufferDirectory, log: TaskLog, reader: _Reader, changes: Any) -> None:
    """Append the changes to the journal of the reader's kind. They have the form of that kind's state."""
    kind = reader.kind
    entry = task_metadata.encode_entry(kind.to_entry(changes))
    create_journal(root, log, reader)
    snapshot = reader.snapshot(reread=True)
    if _needs_rewriting(snapshot):
        _rewrite_journal(root, log, reader, snapshot.state)
        snapshot = reader.snapshot()
    # The entry is counted twice. The count before it is written makes the next commit sync it, even if this
    # process dies right after the write. The count after it makes readers that looked in between look again.
    log.cursor.add_to_metadata_counters(kind.number, journals=0, entries=1)
    log.cursor.request_commit()
    with _open_journal(root, reader.file_name) as file:
        if snapshot.size > snapshot.offset:
            file.truncate(snapshot.offset)  # A crash or a full disk has left part of an entry.
        file.seek(snapshot.offset)
        file.write(entry)
    log.cursor.add_to_metadata_counters(kind.number, journals=0, entries=1)


def create_journal(root: BufferDirectory, log: TaskLog, reader: _Reader) -> None:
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
    states = {old.kind: old.snapshot(reread=True).state for old in legacy}
    if reader.kind.name not in record.features:
        states[reader.kind] = {}
    if not states:
        return
    task_files.install(root, task_files.missing_nodes(root, task_metadata.folder_documents(log.name)))
    for kind, state in states.items():
        root.replace({task_metadata.journal_name(log.name, kind): task_metadata.encode_journal(kind, state)})
    record = replace(record, features=record.features | features)
    root.upgrade_format_for(record)
    with announce_change(log.cursor):
        root.replace(record.documents())
    log.adopt_record(record)
    for kind in states:  # Readers must look again. Adding 2 keeps the counter from becoming odd.
        log.cursor.add_to_metadata_counters(kind.number, journals=2, entries=0)
    for old in legacy:
        task_files.discard(root, os.path.dirname(task_metadata.legacy_document_name(log.name, old.kind)))
        root.directory.remove(legacy_entry_files(root, log.id, old.kind))


# Commits and recovery


def commit_metadata(root: BufferDirectory, log: TaskLog) -> None:
    """Sync or rewrite each journal that needs it. This is the last stage of a commit."""
    for reader in log.metadata_in_use():
        is_synced = log.cursor.is_metadata_committed(reader.kind.number)
        # A synced journal is skipped, except labels that this process has read: evictions alone may make
        # those worth a rewrite.
        if is_synced and (reader.kind is not LABELS or reader.last is None):
            continue
        try:
            snapshot = reader.snapshot(reread=not is_synced)
        except DamagedError:
            continue
        must_rewrite = _needs_rewriting(snapshot) or (snapshot.is_legacy and not is_synced)
        if must_rewrite or (reader.kind is LABELS and _is_half_evicted(log, snapshot.state)):
            _rewrite_if_room(root, log, reader, snapshot)
        elif not is_synced:
            _sync_journal(root, log, reader, snapshot)


def recover_metadata(root: BufferDirectory, log: TaskLog) -> None:
    """Make sure that no metadata names a lost step, and that no journal has a hole.

    This must run before any of the lost steps' ids is given out again.
    """
    for reader in log.metadata_in_use():
        try:
            snapshot = reader.snapshot(reread=True)
        except DamagedError:
            continue
        if snapshot.header is None:
            continue
        state = reader.kind.without_steps_from(snapshot.state, log.bounds()[1])
        if state is not snapshot.state:
            _rewrite_journal(root, log, reader, state)
        elif snapshot.size != snapshot.header.committed or _needs_rewriting(snapshot):
            _rewrite_if_room(root, log, reader, snapshot)


def _needs_rewriting(snapshot: _Snapshot) -> bool:
    """Return whether the journal is long, is cut short, or cannot be trusted to reach the disk."""
    header = snapshot.header
    if header is None:
        return False
    is_long = snapshot.offset - header.base > max(LEAST_BYTES_TO_REWRITE, header.base)
    # After a failed sync, Linux marks the pages as clean, and a second sync would succeed without them.
    has_failed_sync = snapshot.counters[0] % 2 == 1
    return is_long or has_failed_sync or snapshot.offset < header.committed


def _rewrite_journal(root: BufferDirectory, log: TaskLog, reader: _Reader, state: dict[str, Any]) -> None:
    """Replace the journal by one that has this state as its base, less the labels of evicted episodes."""
    kind = reader.kind
    if kind is LABELS:
        state = _without_evicted_labels(log, state)
    if reader.snapshot().is_legacy:
        name = task_metadata.legacy_document_name(log.name, kind)
        content = task_metadata.encode_legacy_document(kind, state)
    else:
        name = task_metadata.journal_name(log.name, kind)
        content = task_metadata.encode_journal(kind, state)
    with _mark_syncing(log, kind):
        root.replace({name: content}, urgent=True)
    if not reader.has_journals:
        root.directory.remove(legacy_entry_files(root, log.id, kind))


def legacy_entry_files(
    root: BufferDirectory, task_id: int | None, kind: MetadataKind[Any] | None
) -> list[str]:
    """Return the names of the runtime files with legacy entries. None stands for all tasks, or all kinds."""
    prefix = "notes-" if task_id is None else task_metadata.legacy_entries_prefix(task_id, kind)
    return [f"{RUNTIME}/{name}" for name in root.directory.names(RUNTIME) if name.startswith(prefix)]


def _rewrite_if_room(root: BufferDirectory, log: TaskLog, reader: _Reader, snapshot: _Snapshot) -> None:
    """Rewrite the journal. If the disk is full, sync the present one, which makes its state as durable.

    The reserved space does not always help, since the new journal may be larger than that.
    """
    try:
        _rewrite_journal(root, log, reader, snapshot.state)
    except StorageError as error:
        if not is_disk_full(error):
            raise
        if not snapshot.is_legacy:
            _sync_journal(root, log, reader, snapshot)
        elif snapshot.header is not None and snapshot.size:
            name = task_metadata.legacy_entries_name(log.id, reader.kind, snapshot.header.uid)
            root.directory.sync([name, RUNTIME])


def _sync_journal(root: BufferDirectory, log: TaskLog, reader: _Reader, snapshot: _Snapshot) -> None:
    """Sync the entries, and then record in the header how far they are durable.

    The header itself needs no sync. If a power cut brings back the previous header, that one claims fewer
    durable entries, which is still true.
    """
    if snapshot.header is None:
        return
    name = task_metadata.journal_name(log.name, reader.kind)
    with _mark_syncing(log, reader.kind):
        root.directory.sync([name])
        with _open_journal(root, name) as file:
            file.write(snapshot.header._replace(committed=snapshot.offset).encode())


@contextmanager
def _open_journal(root: BufferDirectory, name: str) -> Iterator[BinaryIO]:
    """Open a journal to write into it."""
    with root.system_calls(), open(name, "r+b", opener=partial(system.open_in, root.directory)) as file:
        yield file


@contextmanager
def _mark_syncing(log: TaskLog, kind: MetadataKind[Any]) -> Iterator[None]:
    """Make the kind's counter `journals` odd, and make it even again only if the block succeeds."""
    is_odd = log.cursor.metadata_counters(kind.number)[0] % 2
    log.cursor.add_to_metadata_counters(kind.number, journals=2 if is_odd else 1, entries=0)
    yield
    log.cursor.add_to_metadata_counters(kind.number, journals=1, entries=0)
    log.cursor.mark_metadata_committed(kind.number)


# Forgetting the labels of evicted episodes


def _labelled_range(log: TaskLog) -> tuple[int, int]:
    """Return the start and stop of the steps whose labels must be kept.

    Steps that were evicted since the last commit are included. A snapshot of that commit has them, and a
    power cut brings them back.
    """
    start, stop = log.bounds()
    return min(start, log.cursor.committed[0]), stop


def _is_half_evicted(log: TaskLog, labels: dict[str, Label]) -> bool:
    """Return whether most labels are of evicted episodes, or enough discards are old to be worth a scan."""
    start, stop = _labelled_range(log)
    ordinary = [label for name, label in labels.items() if name != DISCARDED]
    evicted = sum(label.count_below(start) for label in ordinary)
    return 2 * evicted > sum(label.count_below(stop) for label in ordinary) or _has_old_discards(log, labels)


def _has_old_discards(log: TaskLog, labels: dict[str, Label]) -> bool:
    """Return whether enough discards have become old since the last scan of the index to be worth another.

    An episode stays discarded while any of its steps is stored, and only such a scan tells whether one is. A
    discard is old if its episode began more than the length of the stored range before `start`.
    """
    start, stop = _labelled_range(log)
    old = labels[DISCARDED].count_below(start - (stop - start)) if DISCARDED in labels else 0
    # Right after `clear` no step is stored, but a writer may still be inside a discarded episode.
    return old >= log.discards_kept + _DISCARDS_WORTH_A_SCAN and start < stop


def _without_evicted_labels(log: TaskLog, labels: dict[str, Label]) -> dict[str, Label]:
    """Return the labels that must be kept. After a scan for old discards, update `log.discards_kept`."""
    start, stop = _labelled_range(log)
    kept = LABELS.without_steps_below(labels, start)
    if _has_old_discards(log, labels):
        first_ids = kept[DISCARDED].first_ids
        is_stored = first_ids >= start
        for block in blocks(start, stop, row_bytes=64):
            rows, is_discarded = find(first_ids, log.link_rows(*block).first_ids)
            is_stored[rows[is_discarded]] = True
        kept[DISCARDED] = kept[DISCARDED].only(is_stored)
        log.discards_kept = int(np.count_nonzero(is_stored & (first_ids < start - (stop - start))))
    return kept
