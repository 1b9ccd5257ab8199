"""The commit, which makes what is live durable and then deletes what is evicted.

Each stage is durable before the next begins:
1. the rows, whoever wrote them, the update journal, and their files' new times;
2. the arrays' shapes, and with them the directory entries of new chunks;
3. the task's record, which is the commit itself;
4. only then, the deletion of chunks behind `start`;
5. the notes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmreplay._engine.durability import metadata_commit
from mmreplay._engine.live import chunks, times
from mmreplay._engine.live import reserved_space as ballast
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.columns import has_chunk
from mmreplay._format.names import cursor_name
from mmreplay._format.record import TaskRecord, record_name
from mmreplay._kernel import core
from mmreplay.errors import DamagedError, StorageError


@dataclass
class _Commit:
    log: TaskLog
    old: TaskRecord
    new: TaskRecord
    unsynced: dict[str, bool]  # Whether each of these chunks is full.


def mark_at_rest(root: BufferDirectory, log: TaskLog) -> None:
    """Leave word that a copy taken from now on is whole."""
    if log.cursor.closed_stop != (stop := log.cursor.committed[1]):
        log.cursor.closed_stop = stop
        root.directory.set_times(
            [cursor_name(log.id)], [times.next_after(root.directory, record_name(log.name))]
        )


def is_committed(log: TaskLog) -> bool:
    return log.has_deleted_evicted and not _is_ahead(log.cursor)


def has_uncommitted_steps(root: BufferDirectory, task_id: int) -> bool:
    """A cheap look at a task that is not attached."""
    return _is_ahead(core.Cursor(root.locks.file, cursor_name(task_id), False))


def _is_ahead(cursor: core.Cursor) -> bool:
    return cursor.bounds() != cursor.committed or cursor.touched


def commit(root: BufferDirectory, logs: Sequence[TaskLog], *, durable: bool = True) -> None:
    """Commit several tasks stage by stage, so that they share the waits. Needs the metadata lock.

    Unless `durable`, the rows are left to the page cache, and the record says so.
    """
    commits = []
    for log in logs:
        old = root.record(log.name, log.id)
        start, stop = log.bounds()
        if start < old.start or stop < old.stop:
            raise DamagedError(
                f"the live cursor of task {log.name!r} in {root.path} lies behind its last commit; "
                "close the buffer in every process and open it again"
            )
        if durable and log.cursor.sync_failed:
            _write_again(root, log, old.synced, start, stop)
        if log.values.mutable:
            log.values.mutable.finish_update()
        commits.append(_plan(log, old, old.synced, durable))
    for each in commits:
        _move_times(root, each)
    _carry_out(root, commits, durable)


def _move_times(root: BufferDirectory, each: _Commit) -> None:
    """The record's time is that of the last commit. If the record is replaced, it gets a later one still."""
    if each.unsynced:
        time_ns = times.next_after(root.directory, record := each.new.document_name)
        files = each.unsynced | ({record: False} if each.new == each.old else {})
        root.directory.set_times(
            list(files), [time_ns + is_full * times.SECOND_NS for is_full in files.values()]
        )


def commit_ahead(root: BufferDirectory, log: TaskLog, record: TaskRecord) -> None:
    """Commit the rows of a log whose cursor is its own. The live one is behind, so nothing is evicted yet."""
    planned = _plan(log, record, record.synced, True)
    planned.new = replace(planned.new, capacity=record.capacity)
    _move_times(root, planned)
    root.directory.sync(list(planned.unsynced))
    root.replace({array.document_name: array.document(planned.new.stop) for array in log.arrays})
    root.replace(planned.new.documents())


def commit_anew(root: BufferDirectory, log: TaskLog, old: TaskRecord) -> None:
    """Commit the whole stored range that recovery found, whatever the record claimed.

    No time moves ahead: in a copy, it could meet the one that the original's next commit gives.
    """
    planned = _plan(log, old, 0, True)
    # A lost chunk is an error for whoever reads it. It need not shut everyone out.
    start, stop = log.bounds()
    planned.unsynced = {
        array.chunk_name(chunk): False
        for array in log.arrays
        for chunk in array.chunks(array.first_needed_row(start), stop)
        if has_chunk(root.directory, array, chunk)
    } | _update_journal(log)
    _carry_out(root, [planned], True, anew=True)


def _plan(log: TaskLog, old: TaskRecord, synced: int, durable: bool) -> _Commit:
    start, stop = log.bounds()
    touched_from = log.cursor.begin_sync(synced)
    new = replace(old, start=start, stop=stop, synced=stop if durable else synced, capacity=log.capacity)
    new = replace(new, largest_mass=log.cursor.largest_mass)
    unsynced: dict[str, bool] = {}
    if durable:
        for array in log.arrays:
            first = max(array.first_needed_row(start), touched_from if array.mutable else synced)
            unsynced |= {array.chunk_name(c): c < stop // array.chunk_rows for c in array.chunks(first, stop)}
        unsynced |= _update_journal(log)
    return _Commit(log, old, new, unsynced)


def _update_journal(log: TaskLog) -> dict[str, bool]:
    """An older state of it, on the disk or in a copy, would have recovery write old values over new ones."""
    journal = log.values.mutable.journal if log.values.mutable else None
    return {journal.name: False} if journal and journal.sequence() else {}


def _carry_out(root: BufferDirectory, commits: list[_Commit], durable: bool, anew: bool = False) -> None:
    try:
        root.directory.sync([name for each in commits for name in each.unsynced])
    except StorageError as error:
        for each in commits:
            each.log.cursor.sync_failed |= not isinstance(error, DamagedError)
        raise
    shapes = {
        array.document_name: array.document(each.new.stop)
        for each in commits
        if each.new.stop != each.old.stop or anew
        for array in each.log.arrays
    }
    root.replace(shapes, urgent=True, later=not anew)
    records: dict[str, bytes] = {}
    for each in commits:
        cleared = each.new.start > each.new.oldest_id(each.new.stop, each.old.start)
        if cleared or each.old.synced == 0 < each.new.stop or each.old.capacity != each.new.capacity:
            records |= each.new.documents()
        elif each.new != each.old:
            records[each.new.document_name] = each.new.encode()
    root.replace(records, urgent=True, later=not anew)
    evicted = [name for each in commits for name in _evicted_chunks(root, each)]
    for each in commits:
        each.log.release_evicted()
    root.directory.remove(evicted)
    for each in commits:
        each.log.has_deleted_evicted = True
        each.log.cursor.committed = (each.new.start, each.new.stop)
    for each in commits if durable else ():
        each.log.cursor.sync_failed = False
        each.log.adopt_record(each.new)
        metadata_commit.commit_metadata(root, each.log)
        each.log.cursor.end_sync()
    ballast.fill(root.directory)


def _evicted_chunks(root: BufferDirectory, each: _Commit) -> list[str]:
    names = []
    for array in each.log.arrays:
        old_first, first = (array.first_needed_row(r.start) // array.chunk_rows for r in (each.old, each.new))
        # A handle's first commit also clears up after a process that died at this stage.
        if first > (old_first if each.log.has_deleted_evicted else 0):
            names += [array.chunk_name(c) for c in chunks.list_chunks(root.directory, array) if c < first]
    return names


def _write_again(root: BufferDirectory, log: TaskLog, synced: int, start: int, stop: int) -> None:
    """After a failed sync, Linux calls the pages clean, and a second sync would succeed without them."""
    for first, last in log.blocks(max(start, synced), stop):
        intact = log.check(first, last)
        if not intact.all():
            raise DamagedError(
                f"step {first + int(intact.argmin())} of task {log.name!r} was lost when the disk failed to "
                "write it; close the buffer in every process and open it again to keep the steps before it"
            )
    # Mutable values may change under the copy, which would undo an update.
    for array in (array for array in log.arrays if not array.mutable):
        for first, last in log.blocks(max(array.first_needed_row(start), synced), stop):
            with root.system_calls():
                log.columns.write_again(root.directory, array, first, last)
