"""Making a task's notes durable, and keeping their journals short. Needs the metadata lock.

A commit syncs what was appended to a journal, and nothing more. Once the appended entries outweigh the base,
they are folded into a new one. So each change pays for rewriting no more than a few times its own size.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.metadata_reader import MetadataReader, MetadataSnapshot
from mmreplay._engine.live.reserved_space import is_disk_full
from mmreplay._format import metadata_files
from mmreplay._format.names import RUNTIME
from mmreplay._format.task_metadata import LABELS
from mmreplay._schema.labels import DISCARDED, Label
from mmreplay._util import system
from mmreplay._util.arrays import blocks
from mmreplay._util.runs import find
from mmreplay.errors import DamagedError, StorageError

# So many bytes can be appended to a journal however short its base is.
LONGEST_JOURNAL_BYTES = 1 << 16
_DISCARDS_WORTH_A_SCAN = 64


def commit_metadata(root: BufferDirectory, log: TaskLog) -> None:
    """At the end of a commit. Damaged notes are an error for whoever reads them, and stop no commit."""
    for notes in log.metadata_in_use():
        is_synced = log.cursor.is_metadata_committed(notes.kind.number)
        if is_synced and (notes.kind is not LABELS or notes.last is None):
            continue  # A process that only adds need not read them.
        try:
            reading = notes.reading(look=not is_synced)
        except DamagedError:
            continue
        if (
            needs_replacing(reading)
            or (reading.is_old and not is_synced)
            or (notes.kind is LABELS and _is_half_evicted(log, reading.state))
        ):
            _replace_if_room(root, log, notes, reading)
        elif not is_synced:
            _sync(root, log, notes, reading)


def recover_metadata(root: BufferDirectory, log: TaskLog) -> None:
    """In a recovery, before any id is issued again: no note names a lost step, and no journal has a hole."""
    for notes in log.metadata_in_use():
        try:
            reading = notes.reading(look=True)
        except DamagedError:
            continue
        if reading.header is None:
            continue
        state = notes.kind.without_steps_from(reading.state, log.bounds()[1])
        if state is not reading.state:
            rewrite_journal(root, log, notes, state)
        elif reading.size != reading.header.committed or needs_replacing(reading):
            _replace_if_room(root, log, notes, reading)


def needs_replacing(reading: MetadataSnapshot[Any]) -> bool:
    """Whether the journal is long, or is not to be trusted.

    After a failed sync, Linux calls the pages clean, and a second sync would succeed without them.
    """
    if reading.header is None:
        return False
    is_long = reading.offset - reading.header.base > max(LONGEST_JOURNAL_BYTES, reading.header.base)
    return is_long or reading.counters[0] % 2 == 1 or reading.offset < reading.header.committed


def rewrite_journal(
    root: BufferDirectory, log: TaskLog, notes: MetadataReader[Any], state: dict[str, Any]
) -> None:
    """Replace the journal by one that has this state as its base, less what is evicted."""
    kind, uid = notes.kind, metadata_files.new_uid()
    state = _unevicted(log, state) if kind is LABELS else state
    if notes.reading().is_old:
        files = {
            metadata_files.legacy_document_name(log.name, kind): metadata_files.encode_legacy_document(
                kind, state, uid
            )
        }
    else:
        files = {metadata_files.journal_name(log.name, kind): metadata_files.encode_journal(kind, state, uid)}
    with _in_doubt(log, notes):
        root.replace(files, urgent=True)
    if not notes.has_journals:
        remove_old_entries(root, log, notes)


def remove_old_entries(root: BufferDirectory, log: TaskLog, notes: MetadataReader[Any]) -> None:
    prefix = os.path.basename(metadata_files.legacy_entries_name(log.id, notes.kind, b""))
    root.directory.remove(
        [f"{RUNTIME}/{name}" for name in root.directory.names(RUNTIME) if name.startswith(prefix)]
    )


def _replace_if_room(
    root: BufferDirectory, log: TaskLog, notes: MetadataReader[Any], reading: MetadataSnapshot[Any]
) -> None:
    """The new journal may be larger than the ballast. Syncing the present one keeps the promise too."""
    try:
        rewrite_journal(root, log, notes, reading.state)
    except StorageError as error:
        if not is_disk_full(error):
            raise
        if not reading.is_old:
            _sync(root, log, notes, reading)
        elif reading.header is not None and reading.size:
            root.directory.sync(
                [metadata_files.legacy_entries_name(log.id, notes.kind, reading.header.uid), RUNTIME]
            )


def _sync(
    root: BufferDirectory, log: TaskLog, notes: MetadataReader[Any], reading: MetadataSnapshot[Any]
) -> None:
    """The header follows the entries, and needs no sync of its own: an older one is right too."""
    if reading.header is None:
        return
    name = metadata_files.journal_name(log.name, notes.kind)
    with _in_doubt(log, notes):
        root.directory.sync([name])
        with root.system_calls(), open(name, "r+b", opener=partial(system.open_in, root.directory)) as file:
            file.write(reading.header._replace(committed=reading.offset).encode())


@contextmanager
def _in_doubt(log: TaskLog, notes: MetadataReader[Any]) -> Iterator[None]:
    """Keep the kind's first counter odd, unless the journal has been made durable."""
    number, cursor = notes.kind.number, log.cursor
    cursor.add_to_metadata_counters(number, 1 + cursor.metadata_counters(number)[0] % 2, 0)
    yield
    cursor.add_to_metadata_counters(number, 1, 0)
    cursor.mark_metadata_committed(number)


def _lasting_bounds(log: TaskLog) -> tuple[int, int]:
    """Steps that were evicted since the last commit are in its snapshots, and come back after a power cut."""
    start, stop = log.bounds()
    return min(start, log.cursor.committed[0]), stop


def _is_half_evicted(log: TaskLog, labels: dict[str, Label]) -> bool:
    start, stop = _lasting_bounds(log)
    own = [label for name, label in labels.items() if name != DISCARDED]
    evicted = sum(label.count_below(start) for label in own)
    return 2 * evicted > sum(label.count_below(stop) for label in own) or _has_old_discards(log, labels)


def _has_old_discards(log: TaskLog, labels: dict[str, Label]) -> bool:
    """An episode stays discarded while any of its steps is stored, and only a scan of the index tells."""
    start, stop = _lasting_bounds(log)
    old = labels[DISCARDED].count_below(2 * start - stop) if DISCARDED in labels else 0
    # Right after `clear`, a writer may still be in one.
    return old >= log.discards_kept + _DISCARDS_WORTH_A_SCAN and start < stop


def _unevicted(log: TaskLog, labels: dict[str, Label]) -> dict[str, Label]:
    start, stop = _lasting_bounds(log)
    kept = LABELS.without_steps_below(labels, start)
    if _has_old_discards(log, labels):
        first_ids = kept[DISCARDED].first_ids
        is_stored = first_ids >= start
        for block in blocks(start, stop, 64):
            places, is_discarded = find(first_ids, log.link_rows(*block).first_ids)
            is_stored[places[is_discarded]] = True
        kept[DISCARDED] = kept[DISCARDED].only(is_stored)
        log.discards_kept = int(np.count_nonzero(is_stored & (first_ids < 2 * start - stop)))
    return kept
