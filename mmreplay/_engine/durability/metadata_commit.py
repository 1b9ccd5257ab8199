"""Making a task's metadata durable, and keeping its journals short. The caller holds the metadata lock.

A commit syncs what was appended to a journal, and nothing more. Once the appended entries outweigh the base,
the journal is rewritten with the present state as its base. So each change pays for rewriting no more than a
few times its own size.

Damaged metadata is an error for whoever reads it. It stops neither a commit nor a recovery.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.metadata_reader import MetadataReader, MetadataSnapshot
from mmreplay._engine.live.reserved_space import is_disk_full
from mmreplay._format import metadata_files
from mmreplay._format.names import RUNTIME
from mmreplay._format.task_metadata import LABELS, MetadataKind
from mmreplay._schema.labels import DISCARDED, Label
from mmreplay._util import system
from mmreplay._util.arrays import blocks
from mmreplay._util.runs import find
from mmreplay.errors import DamagedError, StorageError

# So many bytes can be appended to a journal before it is rewritten, however short its base is.
LEAST_BYTES_TO_REWRITE = 1 << 16
_DISCARDS_WORTH_A_SCAN = 64

_Reader = MetadataReader[Any]
_Snapshot = MetadataSnapshot[Any]


def commit_metadata(root: BufferDirectory, log: TaskLog) -> None:
    """Sync or rewrite each journal that needs it. This is the last stage of a commit."""
    for reader in log.metadata_in_use():
        is_synced = log.cursor.is_metadata_committed(reader.kind.number)
        # Labels may need a rewrite because of evictions alone, but a process that only adds skips them.
        if is_synced and (reader.kind is not LABELS or reader.last is None):
            continue
        try:
            snapshot = reader.snapshot(reread=not is_synced)
        except DamagedError:
            continue
        if (
            needs_rewriting(snapshot)
            or (snapshot.is_legacy and not is_synced)
            or (reader.kind is LABELS and _is_half_evicted(log, snapshot.state))
        ):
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
            rewrite_journal(root, log, reader, state)
        elif snapshot.size != snapshot.header.committed or needs_rewriting(snapshot):
            _rewrite_if_room(root, log, reader, snapshot)


def needs_rewriting(snapshot: _Snapshot) -> bool:
    """Return whether the journal is long, is cut short, or cannot be trusted to reach the disk."""
    header = snapshot.header
    if header is None:
        return False
    is_long = snapshot.offset - header.base > max(LEAST_BYTES_TO_REWRITE, header.base)
    # After a failed sync, Linux calls the pages clean, and a second sync would succeed without them.
    has_failed_sync = snapshot.counters[0] % 2 == 1
    return is_long or has_failed_sync or snapshot.offset < header.committed


def rewrite_journal(root: BufferDirectory, log: TaskLog, reader: _Reader, state: dict[str, Any]) -> None:
    """Replace the journal by one that has this state as its base, less the labels of evicted episodes."""
    kind = reader.kind
    if kind is LABELS:
        state = _without_evicted_labels(log, state)
    if reader.snapshot().is_legacy:
        name = metadata_files.legacy_document_name(log.name, kind)
        content = metadata_files.encode_legacy_document(kind, state, metadata_files.new_uid())
    else:
        name = metadata_files.journal_name(log.name, kind)
        content = metadata_files.encode_journal(kind, state, metadata_files.new_uid())
    with _mark_syncing(log, kind):
        root.replace({name: content}, urgent=True)
    if not reader.has_journals:
        root.directory.remove(legacy_entry_files(root, log.id, kind))


def legacy_entry_files(
    root: BufferDirectory, task_id: int, kind: MetadataKind[Any] | None = None
) -> list[str]:
    """Return the names of a task's runtime files with legacy entries, for one kind or for all."""
    prefix = metadata_files.legacy_entries_prefix(task_id, kind)
    return [f"{RUNTIME}/{name}" for name in root.directory.names(RUNTIME) if name.startswith(prefix)]


def _rewrite_if_room(root: BufferDirectory, log: TaskLog, reader: _Reader, snapshot: _Snapshot) -> None:
    """Rewrite the journal. If the disk is full, sync the present one, which makes its state as durable.

    The reserved space does not always help, since the new journal may be larger than that.
    """
    try:
        rewrite_journal(root, log, reader, snapshot.state)
    except StorageError as error:
        if not is_disk_full(error):
            raise
        if not snapshot.is_legacy:
            _sync_journal(root, log, reader, snapshot)
        elif snapshot.header is not None and snapshot.size:
            name = metadata_files.legacy_entries_name(log.id, reader.kind, snapshot.header.uid)
            root.directory.sync([name, RUNTIME])


def _sync_journal(root: BufferDirectory, log: TaskLog, reader: _Reader, snapshot: _Snapshot) -> None:
    """Sync the entries, and then say so in the header.

    That needs no sync, since an older one is right too.
    """
    if snapshot.header is None:
        return
    name = metadata_files.journal_name(log.name, reader.kind)
    with _mark_syncing(log, reader.kind):
        root.directory.sync([name])
        with open_journal(root, name) as file:
            file.write(snapshot.header._replace(committed=snapshot.offset).encode())


@contextmanager
def open_journal(root: BufferDirectory, name: str) -> Iterator[BinaryIO]:
    """Open a journal to write into it."""
    with root.system_calls(), open(name, "r+b", opener=partial(system.open_in, root.directory)) as file:
        yield file


@contextmanager
def _mark_syncing(log: TaskLog, kind: MetadataKind[Any]) -> Iterator[None]:
    """Make the kind's counter of journals odd, and make it even again only if the block succeeds."""
    is_odd = log.cursor.metadata_counters(kind.number)[0] % 2
    log.cursor.add_to_metadata_counters(kind.number, journals=2 if is_odd else 1, entries=0)
    yield
    log.cursor.add_to_metadata_counters(kind.number, journals=1, entries=0)
    log.cursor.mark_metadata_committed(kind.number)


# Forgetting the labels of evicted episodes


def _labelled_range(log: TaskLog) -> tuple[int, int]:
    """Return the start and stop of the steps whose labels must be kept.

    Steps that were evicted since the last commit count: its snapshots have them, and a power cut brings them
    back.
    """
    start, stop = log.bounds()
    return min(start, log.cursor.committed[0]), stop


def _is_half_evicted(log: TaskLog, labels: dict[str, Label]) -> bool:
    """Return whether most labels are of evicted episodes, or many discards may be."""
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
