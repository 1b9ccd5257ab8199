"""Finding the stored range that a task really has, when no living writer vouches for its live cursor.

After a kill, the live cursor is right. After a power cut it may be ahead of the data, and the record is
right. In a copy of a running buffer, even the record may be ahead of the data, or behind the evictions.
"""

import json
import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass
from errno import ENOENT

import numpy as np

from mmreplay._engine.durability import metadata_commit
from mmreplay._engine.durability.commit import commit_anew
from mmreplay._engine.live import chunks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.overlay import copy_up
from mmreplay._fields.columns import has_chunk
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.links import MAX_ID, forward_words_to
from mmreplay._format.names import RUNTIME, cursor_name
from mmreplay._format.record import SPLICING_ATTR, UNBOUNDED, TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arrays import blocks
from mmreplay.errors import DamagedError, StorageWarning


@dataclass(frozen=True)
class IntactRange:
    start: int
    stop: int
    checked_from: int  # Rows from here on were not known to be durable.
    copied: bool


def find_intact_range(root: BufferDirectory, record: TaskRecord, live: core.Cursor | None) -> IntactRange:
    """The longest stored range that is intact. Writes nothing."""
    if live is not None and not live.initialised:
        live = None
    copied = live is None or live.home != root.locks.home()
    if record.layout is None:
        return IntactRange(0, 0, 0, copied)
    log = private_log(root.locks.file, record, 0, 0)
    limit = max(record.stop, live.bounds()[1]) if live else MAX_ID - 1
    if not live and record.attrs.get(SPLICING_ATTR) == record.stop:
        limit = record.stop
    start, trusted = record.start, max(record.start, record.synced)
    if copied and not _was_at_rest(root, log, record, live):
        start, trusted = _salvage(root, log, record, live.bounds()[0] if live else 0, limit)
    stop = _intact_stop(root, log, start, trusted, limit)
    where = f"task {record.name!r} in {root.path}"
    if stop < record.stop or start > record.oldest_id(stop):
        cause = "it was copied while in use" if copied else "its rows were not synced before a power cut"
        warnings.warn(
            f"{where} had committed steps {record.start} to {record.stop}, but {cause}, and only steps "
            f"{start} to {stop} are whole",
            StorageWarning,
            stacklevel=2,
        )
    elif live and stop < limit:
        # To be expected after a power cut or in a copy, so it is no warning that could be made an error.
        logging.getLogger("mmreplay").warning("%s: uncommitted steps %d to %d are lost", where, stop, limit)
    return IntactRange(record.oldest_id(stop, start), stop, trusted, copied)


def recover(root: BufferDirectory, record: TaskRecord) -> None:
    """Make the live cursor right. Needs the metadata lock. A death at any point leaves it to the next."""
    name = cursor_name(record.id)
    copy_up(root, record, record.stop)
    root.directory.allocate(name, core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, name, True)
    found = find_intact_range(root, record, cursor)
    if found.stop < record.stop:
        copy_up(root, record, found.stop)
    changed = found.copied or cursor.bounds() != (found.start, found.stop)
    largest_mass = max(record.largest_mass, cursor.largest_mass if cursor.initialised else 1)
    cursor.reset(found.start, found.stop, record.capacity or UNBOUNDED, largest_mass)
    cursor.known_revision = cursor.revision
    cursor.committed = (record.start, record.synced)
    log = TaskLog(record, cursor, writable=False)
    for array in log.arrays if found.stop < record.stop else ():
        _unshare(root, array.chunk_name(found.stop // array.chunk_rows))
    for array in log.arrays if found.start == found.stop > 0 else ():
        chunks.create_blank_chunks(root.directory, log, array)
    if any(
        system.exists_in(root.directory, array.chunk_name(-(-found.stop // array.chunk_rows)))
        for array in log.arrays
    ):
        chunks.remove_unpublished(root.directory, log)
    if log.values.mutable:
        log.values.mutable.recover()
    _restore_forward_words(log, found)
    _restore_priorities(log, found)
    metadata_commit.recover_metadata(root, log)
    if found.copied or found.stop < record.stop:
        # Nobody has synced the files of a copy.
        commit_anew(root, log, record)
    if changed:
        cursor.home = root.locks.home()
        root.directory.sync([name, RUNTIME])


def _unshare(root: BufferDirectory, name: str) -> None:
    """Committed steps were lost, so a chunk that a snapshot may link to will be written to again."""
    with root.system_calls(), suppress(FileNotFoundError):
        if system.stat_in(root.directory, name).st_nlink > 1:
            root.replace({name: root.directory.read(name, 1 << 40) or b""})


def _was_at_rest(root: BufferDirectory, log: TaskLog, record: TaskRecord, live: core.Cursor | None) -> bool:
    """Whether the files of a copy, each taken at its own time, all show the same closed buffer."""
    if live is not None and not live.closed_stop == live.bounds()[1] == record.stop:
        return False
    for array in log.arrays:
        try:
            rows = json.loads(root.directory.read(array.document_name, MAX_DOCUMENT_BYTES) or b"")["shape"][0]
        except (ValueError, TypeError, LookupError, RecursionError):
            continue
        if rows != array.length(record.stop):
            return False
    try:
        # The writer may have closed between the copying of a chunk and that of the documents.
        return record.start == record.stop or bool(log.check(record.stop - 1, record.stop)[0])
    except DamagedError:
        return True  # Then it is damage, and an error for whoever reads there.


def _salvage(
    root: BufferDirectory, log: TaskLog, record: TaskRecord, live_start: int, limit: int
) -> tuple[int, int]:
    """(start, trusted) of a copy that may have been taken under a writer."""
    start, trusted, doubtful_from = record.start, record.stop, record.stop
    for array in log.arrays:
        first = array.first_needed_row(record.start) // array.chunk_rows
        present = {
            c
            for c in chunks.list_chunks(root.directory, array)
            if c >= first and c * array.chunk_rows < limit
        }
        present = {chunk for chunk in present if has_chunk(root.directory, array, chunk)}
        end = gap = max(present, default=first - 1) + 1
        while gap - 1 in present:
            gap -= 1
        trusted = min(trusted, end * array.chunk_rows)
        # Only the chunks that were newest when the copy listed them can have been written to afterwards.
        doubtful_from = min(doubtful_from, (end - 2) * array.chunk_rows)
        evicts = record.capacity is not None or live_start > record.start or min(present, default=gap) == gap
        if gap > first and evicts:
            start = max(start, gap * array.chunk_rows + array.rows_kept_behind)
        elif gap > first and (gap - 1) * array.chunk_rows < record.stop:
            raise root.directory.failure(ENOENT, array.chunk_name(gap - 1))
    for first, last in log.blocks(max(start, min(doubtful_from, record.synced)), trusted):
        intact = log.check(first, last)
        if not intact.all():
            return start, first + int(intact.argmin())
    return start, max(start, trusted)


def _intact_stop(root: BufferDirectory, log: TaskLog, start: int, trusted: int, limit: int) -> int:
    """The end of the last whole append in the unbroken run of good rows from `trusted` to `limit`."""
    for array in log.arrays if trusted < limit else ():
        for chunk in array.chunks(array.first_needed_row(trusted), limit):
            if not has_chunk(root.directory, array, chunk):
                if max(chunk * array.chunk_rows, start) < trusted:
                    raise root.directory.failure(ENOENT, array.chunk_name(chunk))
                limit = chunk * array.chunk_rows
                break
    stop = trusted
    for first, last in log.blocks(trusted, limit):
        intact = log.check(first, last)
        if log.values.mutable:
            intact &= log.values.mutable.check(first, last)
        good = len(intact) if intact.all() else int(intact.argmin())
        closing = np.flatnonzero(log.link_rows(first, last).closes_append[:good])
        if len(closing):
            stop = first + int(closing[-1]) + 1
        if good < len(intact):
            break
    return stop


def _restore_forward_words(log: TaskLog, found: IntactRange) -> None:
    """They have no checksum, so a power cut may have spared a row and lost the word that leads to it."""
    for first, last in blocks(max(found.checked_from, found.start), found.stop, row_bytes=64):
        links = log.link_rows(first, last)
        linked = (before := links.predecessors) >= found.start
        words = log.columns.take(log.defined.forward, before[linked])
        right = forward_words_to(words, (links.ids - before)[linked])
        wrong = words != right
        core.scatter_index_rows(log.columns[log.defined.forward], before[linked][wrong], right[wrong])


def _restore_priorities(log: TaskLog, found: IntactRange) -> None:
    """A new step whose priority never reached the disk gets the largest."""
    if log.layout is None or log.layout.priorities is None:
        return
    column = log.columns[log.layout.priorities]
    for first, last in blocks(max(found.checked_from, found.start), found.stop, row_bytes=16):
        lost = first + np.flatnonzero(column.read(first, last).view(np.uint32) == 0)
        core.scatter_index_rows(column, lost, np.full(len(lost), log.cursor.largest_mass, np.float32))
