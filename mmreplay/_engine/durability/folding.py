"""Making a task's notes durable, by folding their journals into their documents. Needs the metadata lock."""

import os
from typing import Any

import numpy as np

from mmreplay._base.blocks import blocks
from mmreplay._base.labels import DISCARDED, Label, find
from mmreplay._engine.live.ballast import is_disk_full
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.notes import Notes, Reading
from mmreplay._engine.live.root import Root
from mmreplay._format.names import RUNTIME
from mmreplay._format.notes import LABELS, Position
from mmreplay.errors import DamagedError, StorageError

# A journal is begun anew once it outweighs this and its document. Then every reader reads the document again.
LONGEST_JOURNAL_BYTES = 1 << 20
_DISCARDS_WORTH_A_SCAN = 64


def fold(root: Root, log: Log) -> None:
    """At the end of a commit. Damaged notes are an error for whoever reads them, and stop no commit."""
    for notes in log.notes_in_use():
        is_folded = log.cursor.is_folded(notes.kind.number)
        if is_folded and (notes.kind is not LABELS or notes.last is None):
            continue  # A process that only adds need not read them.
        try:
            reading = notes.reading(look=not is_folded)
        except DamagedError:
            continue
        if (position := reading.position) is None:
            continue
        try:
            if (
                reading.counters[0] & 1
                or is_long(reading)
                or (notes.kind is LABELS and _is_half_evicted(log, reading.state))
            ):
                begin_anew(root, log, notes, reading.state)
            elif not is_folded:
                size_bytes = _write(root, log, notes, reading.state, position)
                notes.last = reading._replace(folded=position.offset, document_bytes=size_bytes)
                log.cursor.mark_folded(notes.kind.number)
        except StorageError as error:
            if not is_disk_full(error):
                raise
            # The document may be larger than the ballast. A journal that is synced keeps the promise too.
            journal = notes.kind.journal_name(log.id, position.journal)
            if os.path.basename(journal) in root.directory.names(RUNTIME):
                root.directory.sync([journal, RUNTIME])


def is_long(reading: Reading[Any]) -> bool:
    return reading.position is not None and reading.position.offset > max(
        LONGEST_JOURNAL_BYTES, reading.document_bytes
    )


def begin_anew(root: Root, log: Log, notes: Notes[Any], state: dict[str, Any]) -> None:
    """With a document that has this state, less what is evicted, and an empty journal."""
    number, cursor = notes.kind.number, log.cursor
    cursor.count_note(number, 1 + cursor.note_counters(number)[0] % 2, 0)
    _write(root, log, notes, _unevicted(log, state) if notes.kind is LABELS else state, Position.new())
    cursor.count_note(number, 1, 0)
    cursor.mark_folded(number)
    prefix = os.path.basename(notes.kind.journal_name(log.id, ""))
    root.directory.remove(
        [f"{RUNTIME}/{name}" for name in root.directory.names(RUNTIME) if name.startswith(prefix)]
    )


def _write(root: Root, log: Log, notes: Notes[Any], state: dict[str, Any], position: Position) -> int:
    content = notes.kind.document(state, position)
    root.replace({notes.kind.document_name(log.name): content}, urgent=True)
    return len(content)


def mend(root: Root, log: Log) -> None:
    """In a recovery, before any id is issued again: no note names a lost step, and no journal has a hole."""
    for notes in log.notes_in_use():
        try:
            reading = notes.reading(look=True)
        except DamagedError:
            continue
        if reading.position is None:
            continue
        try:
            name = notes.kind.journal_name(log.id, reading.position.journal)
            size_bytes = os.stat(name, dir_fd=root.directory.fd).st_size
        except OSError:
            size_bytes = 0
        state = notes.kind.below(reading.state, log.bounds()[1])
        if state is not reading.state or size_bytes != reading.folded or reading.counters[0] & 1:
            try:
                begin_anew(root, log, notes, state)
            except StorageError as error:
                if state is not reading.state or not is_disk_full(error):
                    raise


def _is_half_evicted(log: Log, labels: dict[str, Label]) -> bool:
    start, own = log.bounds()[0], [label.first_ids for name, label in labels.items() if name != DISCARDED]
    evicted = sum(int(ids.searchsorted(start)) for ids in own)
    return 2 * evicted > sum(map(len, own)) or _has_old_discards(log, labels)


def _has_old_discards(log: Log, labels: dict[str, Label]) -> bool:
    """An episode stays discarded while any of its steps is stored, and only a scan of the index tells."""
    start, stop = log.bounds()
    old = labels[DISCARDED].first_ids.searchsorted(2 * start - stop) if DISCARDED in labels else 0
    # Right after `clear`, a writer may still be in one.
    return bool(old >= log.discards_kept + _DISCARDS_WORTH_A_SCAN and start < stop)


def _unevicted(log: Log, labels: dict[str, Label]) -> dict[str, Label]:
    start, stop = log.bounds()
    kept = {
        name: label if name == DISCARDED else label.only(label.first_ids >= start)
        for name, label in labels.items()
    }
    if _has_old_discards(log, labels):
        first_ids = labels[DISCARDED].first_ids
        is_stored = first_ids >= start
        for block in blocks(start, stop, 64):
            places, is_discarded = find(first_ids, log.link_rows(*block).first_ids)
            is_stored[places[is_discarded]] = True
        kept[DISCARDED] = labels[DISCARDED].only(is_stored)
        log.discards_kept = int(np.count_nonzero(is_stored & (first_ids < 2 * start - stop)))
    return kept
