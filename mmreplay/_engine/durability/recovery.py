"""Recovering a task for whose live cursor no living writer vouches.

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

from mmreplay._engine.durability.commit import commit_recovered
from mmreplay._engine.durability.edit_records import store_erased
from mmreplay._engine.durability.metadata_writer import recover_metadata
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import LONGEST_LEAD_S, SECOND_NS, BufferDirectory, read_erased
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.task_files import copy_up, has_chunk
from mmreplay._format.documents import MALFORMED, MAX_DOCUMENT_BYTES
from mmreplay._format.erasure import ErasedSteps
from mmreplay._format.features import REPLACING_CHUNKS
from mmreplay._format.links import MAX_ID, forward_words_to
from mmreplay._format.names import RUNTIME, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import SPLICING_ATTR, UNBOUNDED, TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arrays import blocks
from mmreplay._util.id_runs import IdRuns
from mmreplay.errors import DamagedError, StorageWarning


@dataclass(frozen=True)
class IntactRange:
    """The stored range that recovery has found."""

    start: int
    stop: int
    checked_from: int  # The rows from this id on were not known to be durable, and had to be checked.
    is_copy: bool  # Whether the buffer was copied here, or has lost its live cursor.


def find_intact_range(root: BufferDirectory, record: TaskRecord, live: core.Cursor | None) -> IntactRange:
    """Return the longest stored range that is intact, and warn if steps are lost. Write nothing.

    `live` is the task's live cursor, if its file exists.
    """
    if live is not None and not live.initialised:
        live = None
    is_copy = live is None or live.home != root.locks.home()
    if record.layout is None:
        return IntactRange(start=0, stop=0, checked_from=0, is_copy=is_copy)
    log = private_log(root.locks.file, record, 0, 0)
    # The rows below `trusted` need no check, and no row from `limit` on can count.
    if live:
        limit = max(record.stop, live.bounds()[1])
    else:
        # The rows that an unfinished `splice` has written past `stop` are intact, but must not count.
        limit = record.stop if record.attrs.get(SPLICING_ATTR) == record.stop else MAX_ID - 1
    start = record.start
    trusted = max(record.start, record.synced)
    if is_copy and not _was_at_rest(root, log, record, live):
        start, trusted = _trusted_range_of_copy(root, log, record, live.bounds()[0] if live else 0, limit)
    stop = _intact_stop(root, log, start, trusted, limit)
    task = f"task {record.name!r} in {root.path}"
    if stop < record.stop or start > record.oldest_id(stop):
        cause = "it was copied while in use" if is_copy else "its rows were not synced before a power cut"
        warnings.warn(
            f"{task} had committed steps {record.start} to {record.stop}, but {cause}, and only steps "
            f"{start} to {stop} are whole",
            StorageWarning,
            stacklevel=2,
        )
    elif live and stop < limit:
        # This is to be expected after a power cut or in a copy. So it is logged, since a program may have
        # turned warnings into errors.
        logging.getLogger("mmreplay").warning("%s: uncommitted steps %d to %d are lost", task, stop, limit)
    return IntactRange(record.oldest_id(stop, start), stop, trusted, is_copy)


def recover(root: BufferDirectory, record: TaskRecord) -> None:
    """Set the live cursor to the intact range, and bring the task's files in line with it.

    It needs the metadata lock. If the process dies at any point, the next writer recovers the task again.
    """
    cursor_file = cursor_name(record.id)
    copy_up(root, record, record.stop)
    root.directory.allocate(cursor_file, core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, cursor_file, writable=True)
    intact = find_intact_range(root, record, cursor)
    lost_committed_steps = intact.stop < record.stop
    if lost_committed_steps:
        copy_up(root, record, intact.stop)
    cursor_was_wrong = intact.is_copy or cursor.bounds() != (intact.start, intact.stop)
    if lost_committed_steps:
        record = _without_lost_erasures(root, record, intact.stop)
    offers = max(record.offers, cursor.offers if cursor.initialised else 0)
    largest_mass = max(record.largest_mass, cursor.largest_mass if cursor.initialised else 1)
    cursor.reset(intact.start, intact.stop, record.capacity or UNBOUNDED, largest_mass)
    cursor.known_revision = cursor.revision
    cursor.committed, cursor.offers = (record.start, record.synced), offers
    log = TaskLog(record, cursor, writable=False)
    _prepare_last_chunks(root, log, lost_committed_steps)
    if log.values.mutable:
        log.values.mutable.recover()
    _restore_forward_words(log, intact)
    _restore_priorities(log, intact)
    recover_metadata(root, log)
    if intact.is_copy or lost_committed_steps:
        commit_recovered(root, log, record)  # Nobody has synced the files of a copy.
    if cursor_was_wrong:
        cursor.home = root.locks.home()
        root.directory.sync([cursor_file, RUNTIME])


# Finding the intact range


def _was_at_rest(root: BufferDirectory, log: TaskLog, record: TaskRecord, live: core.Cursor | None) -> bool:
    """Return whether the files of a copy, each taken at its own time, all show the same closed buffer.

    `closed_stop` is the task's `stop` when a writer last closed it. See `mark_at_rest`.
    """
    if live is not None and not live.closed_stop == live.bounds()[1] == record.stop:
        return False
    for array in log.arrays:
        with suppress(*MALFORMED):
            document = json.loads(root.directory.read(array.document_name, MAX_DOCUMENT_BYTES) or b"")
            if document["shape"][0] != array.length(record.stop):
                return False
    try:
        # The writer may have closed between the copying of a chunk and that of the documents.
        return record.start == record.stop or bool(log.check(record.stop - 1, record.stop)[0])
    except DamagedError:
        return True  # The documents agree, so this is damage. Whoever reads that step gets the error.


def _trusted_range_of_copy(
    root: BufferDirectory, log: TaskLog, record: TaskRecord, live_start: int, limit: int
) -> tuple[int, int]:
    """Return the start and stop of the committed rows that are whole in a copy that was taken under a writer.

    Such a copy may lack old chunks, which were evicted before it got to them. It may also lack new chunks, or
    the last rows in them. `live_start` is the `start` of the copy's live cursor. No row from `limit` on
    counts.
    """
    start = record.start
    trusted = doubtful_from = record.stop
    for array in log.arrays:
        first = array.first_needed_row(record.start) // array.chunk_rows
        listed = task_files.list_chunks(root.directory, array)
        wanted = [chunk for chunk in listed if chunk >= first and chunk * array.chunk_rows < limit]
        present = {chunk for chunk in wanted if has_chunk(root.directory, array, chunk)}
        # Only the last unbroken run of chunks can be used.
        run_start = run_stop = max(present, default=first - 1) + 1
        while run_start - 1 in present:
            run_start -= 1
        trusted = min(trusted, run_stop * array.chunk_rows)
        # Only the chunks that were newest when the copy listed them can have been written to afterwards.
        doubtful_from = min(doubtful_from, (run_stop - 2) * array.chunk_rows)
        if run_start > first:  # Older chunks are missing. That is damage, unless they may have been evicted.
            is_only_run = min(present, default=run_start) == run_start
            may_be_evicted = record.capacity is not None or live_start > record.start or is_only_run
            if may_be_evicted:
                start = max(start, run_start * array.chunk_rows + array.rows_kept_behind)
            elif (run_start - 1) * array.chunk_rows < record.stop:
                raise root.directory.failure(ENOENT, array.chunk_name(run_start - 1))
    doubtful_from = max(start, min(doubtful_from, record.synced))
    _require_no_edit_since(root, log, record, start, min(doubtful_from, trusted))
    for first, last in log.blocks(doubtful_from, trusted):
        intact = log.check(first, last)
        if not intact.all():
            return start, first + int(intact.argmin())
    return start, max(start, trusted)


def _require_no_edit_since(
    root: BufferDirectory, log: TaskLog, record: TaskRecord, start: int, stop: int
) -> None:
    """Raise an error if a copy has some of these steps' files from before an edit, and some from after it.

    If the record is from before the task's first edit, the files from after it are newer than the record.
    """
    doubtful = IdRuns([(start, stop)])
    if record.features.isdisjoint(REPLACING_CHUNKS):
        with root.system_calls():
            record_ns = system.stat_in(root.directory, f"{escape(record.name)}/{ZARR_JSON}").st_mtime_ns
            record_ns -= (LONGEST_LEAD_S + 1) * SECOND_NS  # It may be dated ahead of the clock.
            newer = [
                (chunk * array.chunk_rows, (chunk + 1) * array.chunk_rows)
                for array in log.known_layout.erasable_arrays
                for chunk in (array.chunks(start, stop) if start < stop and not array.mutable else ())
                if system.stat_in(root.directory, array.chunk_name(chunk)).st_mtime_ns >= record_ns
            ]
        doubtful = IdRuns(newer).within(start, stop)
    for run in doubtful.runs.tolist():
        for first, last in log.blocks(*run):
            if not (intact := log.check(first, last)).all():
                raise DamagedError(
                    f"step {first + intact.argmin()} of task {record.name!r} in {root.path} does not match "
                    "its checksum. The buffer was copied while in use, perhaps during a purge or a rewrite; "
                    "take a snapshot instead, or run `mmreplay repair`"
                )


def _intact_stop(root: BufferDirectory, log: TaskLog, start: int, trusted: int, limit: int) -> int:
    """Return the end of the last whole append in the unbroken run of good rows from `trusted` to `limit`."""
    if trusted >= limit:
        return trusted
    # The first missing chunk of any array ends the run. It is damage if it held trusted rows.
    for array in log.arrays:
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
        good_rows = len(intact) if intact.all() else int(intact.argmin())
        closing_rows = np.flatnonzero(log.link_rows(first, last).closes_append[:good_rows])
        if len(closing_rows):
            stop = first + int(closing_rows[-1]) + 1
        if good_rows < len(intact):
            break
    return stop


# Bringing the files in line


def _without_lost_erasures(root: BufferDirectory, record: TaskRecord, stop: int) -> TaskRecord:
    """Store and return a record that has no id from `stop` on as erased, since those are issued again."""
    erased = read_erased(root.directory, record)
    if record.layout is None or record.layout.erasure is None or not erased.listed.count(stop, MAX_ID):
        return record
    kept = ErasedSteps(*(steps.within(0, stop) for steps in erased))
    return store_erased(root, record, kept, min(record.layout.erasure.below, stop))


def _prepare_last_chunks(root: BufferDirectory, log: TaskLog, lost_committed_steps: bool) -> None:
    """Make the chunks at the end of the recovered range ready for the next append."""
    start, stop = log.bounds()
    if lost_committed_steps:
        # A chunk that was full will be written to again. If a snapshot shares it by a hard link, it is
        # replaced by a copy of itself first.
        for array in log.arrays:
            name = array.chunk_name(stop // array.chunk_rows)
            with root.system_calls(), suppress(FileNotFoundError):
                if system.stat_in(root.directory, name).st_nlink > 1:
                    root.replace({name: root.directory.read(name, 1 << 40) or b""})
    if start == stop > 0:
        for array in log.arrays:
            task_files.create_blank_chunks(root.directory, log, array)
    first_unused = (array.chunk_name(-(-stop // array.chunk_rows)) for array in log.arrays)
    if any(system.exists_in(root.directory, name) for name in first_unused):
        task_files.remove_unpublished(root.directory, log)


def _restore_forward_words(log: TaskLog, intact: IntactRange) -> None:
    """Make each checked step's predecessor point to it.

    Forward words have no checksum, so a power cut may have spared a row and lost the word that leads to it.
    """
    for first, last in blocks(max(intact.checked_from, intact.start), intact.stop, row_bytes=64):
        forward = log.known_layout.forward
        links = log.link_rows(first, last)
        is_linked = links.predecessors >= intact.start
        predecessors = links.predecessors[is_linked]
        stored = log.columns.take(forward, predecessors)
        right = forward_words_to(stored, links.ids[is_linked] - predecessors)
        is_wrong = stored != right
        core.scatter_index_rows(log.columns[forward], predecessors[is_wrong], right[is_wrong])


def _restore_priorities(log: TaskLog, intact: IntactRange) -> None:
    """Give the largest priority to each checked step whose own priority never reached the disk."""
    if log.layout is None or log.layout.priorities is None:
        return
    column = log.columns[log.layout.priorities]
    for first, last in blocks(max(intact.checked_from, intact.start), intact.stop, row_bytes=16):
        # A priority of zero is stored as -0.0, so a word of zeros was never written.
        lost = first + np.flatnonzero(column.read(first, last).view(np.uint32) == 0)
        core.scatter_index_rows(column, lost, np.full(len(lost), log.cursor.largest_mass, np.float32))
