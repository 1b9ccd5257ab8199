"""The commit, which makes the live state of tasks durable and then deletes what is evicted.

Each stage is durable before the next begins:
1. the rows, whoever wrote them, the update journal, and their files' new modification times;
2. the arrays' shapes, and with them the directory entries of new chunks;
3. the task's record, which is the commit itself;
4. the deletion of the chunks behind `start`;
5. the task's metadata.

Whoever commits holds the metadata lock.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmreplay._engine.durability import metadata_writer
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import SECOND_NS, BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import cursor_name
from mmreplay._format.record import TaskRecord, record_name
from mmreplay._kernel import core
from mmreplay.errors import DamagedError, StorageError


@dataclass
class _TaskCommit:
    """The plan of one task's commit, which replaces the record `old` by `new`."""

    log: TaskLog
    old: TaskRecord
    new: TaskRecord
    unsynced: dict[str, bool]  # The files to sync, and for each whether it is a chunk that is full.


def is_committed(log: TaskLog) -> bool:
    """Return whether a commit of the task would have nothing to do."""
    return log.has_deleted_evicted and not _is_ahead_of_commit(log.cursor)


def has_uncommitted_steps(root: BufferDirectory, task_id: int) -> bool:
    """Return whether a task has changed since its last commit. This is cheap, and does not attach to it."""
    return _is_ahead_of_commit(core.Cursor(root.locks.file, cursor_name(task_id), writable=False))


def _is_ahead_of_commit(cursor: core.Cursor) -> bool:
    """Return whether the stored range has moved since the last commit, or values in it await a sync."""
    return cursor.bounds() != cursor.committed or cursor.touched


def mark_at_rest(root: BufferDirectory, log: TaskLog) -> None:
    """Note in the live cursor of a committed task that a copy which is taken from now on is whole.

    The note is `closed_stop`, the task's `stop` when a writer last closed it. The next append outdates it.
    """
    stop = log.cursor.committed[1]
    if log.cursor.closed_stop != stop:
        log.cursor.closed_stop = stop
        root.directory.set_times([cursor_name(log.id)], [root.next_mtime_ns(record_name(log.name))])


def commit(root: BufferDirectory, logs: Sequence[TaskLog], *, durable: bool = True) -> None:
    """Commit several tasks stage by stage, so that they share the waits for the disk.

    Unless `durable`, the rows are left to the page cache, and the record's `synced` says so.
    """
    plans = []
    for log in logs:
        old = root.record(log.name, log.id)
        start, stop = log.bounds()
        if start < old.start or stop < old.stop:
            raise DamagedError(
                f"the live cursor of task {log.name!r} in {root.path} lies behind its last commit; "
                "close the buffer in every process and open it again"
            )
        if durable and log.cursor.sync_failed:
            _rewrite_unsynced_rows(root, log, old.synced, start, stop)
        if log.values.mutable:
            log.values.mutable.finish_update()
        plans.append(_plan(log, old, old.synced, durable))
    for plan in plans:
        _advance_file_times(root, plan)
    _carry_out(root, plans, durable, is_recovery=False)


def commit_unpublished(root: BufferDirectory, log: TaskLog, record: TaskRecord) -> None:
    """Commit rows that were appended through a private cursor, as `splice` does.

    Nothing is evicted, because the live cursor does not have those rows yet.
    """
    plan = _plan(log, record, record.synced, durable=True)
    plan.new = replace(plan.new, capacity=record.capacity)
    _advance_file_times(root, plan)
    root.directory.sync(list(plan.unsynced))
    root.replace({array.document_name: array.document(plan.new.stop) for array in log.arrays})
    root.replace(plan.new.documents())


def commit_recovered(root: BufferDirectory, log: TaskLog, old: TaskRecord) -> None:
    """Sync and commit the whole stored range that recovery found, whatever the record claimed.

    No file's time is moved ahead. In a copy, it could equal the time that the original's next commit gives,
    and a copying tool would then take the two files for the same.
    """
    plan = _plan(log, old, synced=0, durable=True)
    start, stop = log.bounds()
    plan.unsynced = {
        array.chunk_name(chunk): False
        for array in log.arrays
        for chunk in array.chunks(array.first_needed_row(start), stop)
        # A lost chunk is an error for whoever reads it. It need not keep the task from opening.
        if task_files.has_chunk(root.directory, array, chunk)
    } | _update_journal_to_sync(log)
    _carry_out(root, [plan], durable=True, is_recovery=True)


def _plan(log: TaskLog, old: TaskRecord, synced: int, durable: bool) -> _TaskCommit:
    """Plan to commit the present stored range, given that the rows below `synced` are on the disk."""
    start, stop = log.bounds()
    touched_from = log.cursor.begin_sync(synced)  # The lowest id whose mutable values need a sync.
    new = replace(old, start=start, stop=stop, synced=stop if durable else synced, capacity=log.capacity)
    new = replace(new, largest_mass=log.cursor.largest_mass).with_offers(log.cursor.offers)
    unsynced: dict[str, bool] = {}
    if durable:
        for array in log.arrays:
            first = max(array.first_needed_row(start), touched_from if array.mutable else synced)
            for chunk in array.chunks(first, stop):
                unsynced[array.chunk_name(chunk)] = chunk < stop // array.chunk_rows
        unsynced |= _update_journal_to_sync(log)
    return _TaskCommit(log, old, new, unsynced)


def _update_journal_to_sync(log: TaskLog) -> dict[str, bool]:
    """Return the update journal as an item of `unsynced`, if it has ever been used.

    An older state of it, on the disk or in a copy, would have recovery write old values over new ones.
    """
    journal = log.values.mutable.journal if log.values.mutable else None
    return {journal.name: False} if journal and journal.sequence() else {}


def _advance_file_times(root: BufferDirectory, plan: _TaskCommit) -> None:
    """Give the files that are about to be synced a time after the last commit's, for copying tools to see.

    The record's own time is that of the last commit, so it moves too if the record is not replaced. A chunk
    that is full gets one second more, so that its final content has a time that no earlier content had.
    """
    if not plan.unsynced:
        return
    time_ns = root.next_mtime_ns(plan.new.document_name)
    files = {name: time_ns + SECOND_NS if is_full else time_ns for name, is_full in plan.unsynced.items()}
    if plan.new == plan.old:
        files[plan.new.document_name] = time_ns
    root.directory.set_times(list(files), list(files.values()))


def _carry_out(root: BufferDirectory, plans: list[_TaskCommit], durable: bool, is_recovery: bool) -> None:
    """Run the five stages of a commit, each for all of the tasks."""
    try:
        root.directory.sync([name for plan in plans for name in plan.unsynced])
    except StorageError as error:
        if not isinstance(error, DamagedError):  # A missing file does not mean that the disk failed.
            for plan in plans:
                plan.log.cursor.sync_failed = True
        raise

    shapes = {
        array.document_name: array.document(plan.new.stop)
        for plan in plans
        if plan.new.stop != plan.old.stop or is_recovery
        for array in plan.log.arrays
    }
    root.replace(shapes, urgent=True, later=not is_recovery)

    records = {name: content for plan in plans for name, content in _changed_records(plan).items()}
    root.replace(records, urgent=True, later=not is_recovery)

    evicted = [name for plan in plans for name in _evicted_chunks(root, plan)]
    for plan in plans:
        plan.log.release_evicted()
    root.directory.remove(evicted)
    for plan in plans:
        plan.log.has_deleted_evicted = True
        plan.log.cursor.committed = (plan.new.start, plan.new.stop)

    if durable:
        for plan in plans:
            plan.log.cursor.sync_failed = False
            plan.log.adopt_record(plan.new)
            metadata_writer.commit_metadata(root, plan.log)
            plan.log.cursor.end_sync()
    root.fill_reserve()


def _changed_records(plan: _TaskCommit) -> dict[str, bytes]:
    """Return the record's file if it has changed.

    The *spare* is a second copy of the record, which `repair` reads if the record is lost. It is included
    only after a change that `repair` could not work out from the arrays' lengths.
    """
    old, new = plan.old, plan.new
    was_cleared = new.start > new.oldest_id(new.stop, old.start)
    has_first_steps = old.synced == 0 and new.stop > 0
    if was_cleared or has_first_steps or old.capacity != new.capacity:
        return new.documents()
    return {} if new == old else {new.document_name: new.encode()}


def _evicted_chunks(root: BufferDirectory, plan: _TaskCommit) -> list[str]:
    """Return the names of the chunk files that the new record no longer needs."""
    names = []
    for array in plan.log.arrays:
        first_kept = array.first_needed_row(plan.new.start) // array.chunk_rows
        first_kept_before = array.first_needed_row(plan.old.start) // array.chunk_rows
        # A handle's first commit also clears up after a process that died at this stage.
        if first_kept > (first_kept_before if plan.log.has_deleted_evicted else 0):
            listed = task_files.list_chunks(root.directory, array)
            names += [array.chunk_name(chunk) for chunk in listed if chunk < first_kept]
    return names


def _rewrite_unsynced_rows(root: BufferDirectory, log: TaskLog, synced: int, start: int, stop: int) -> None:
    """Check the rows from `synced` on, and write them again so that the next sync covers them.

    After a failed sync, Linux marks the pages as clean, and a second sync would succeed without them.
    """
    for first, last in log.blocks(max(start, synced), stop):
        intact = log.check(first, last)
        if not intact.all():
            raise DamagedError(
                f"step {first + int(intact.argmin())} of task {log.name!r} was lost when the disk failed to "
                "write it; close the buffer in every process and open it again to keep the steps before it"
            )
    # Mutable values are left out: they may change while they are written again, which would undo an update.
    for array in (array for array in log.arrays if not array.mutable):
        for first, last in log.blocks(max(array.first_needed_row(start), synced), stop):
            with root.system_calls():
                log.columns.write_again(root.directory, array, first, last)
