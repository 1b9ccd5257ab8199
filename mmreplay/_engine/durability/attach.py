"""Attaching to a task: getting a log that shows its present state, as a writer or as a reader.

In each function, `previous` is the log that this handle had before, if any. It is used again where it can be,
so that its chunks stay mapped.
"""

from mmreplay._engine.durability.metadata_commit import recover_metadata
from mmreplay._engine.durability.recovery import find_intact_range, recover
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.overlay import is_overlay
from mmreplay._format.names import cursor_name
from mmreplay._format.record import UNBOUNDED
from mmreplay._kernel import core
from mmreplay.errors import DamagedError

_ATTEMPTS = 100


def attach_writer(root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None) -> TaskLog:
    """Recover the task unless a writer vouches for it, and vouch for it. Needs the metadata lock."""
    root.task_id(name, task_id)  # This raises an error if the task was dropped.
    if not root.locks.is_vouched_for(task_id):
        recover(root, root.record(name, task_id))
    root.locks.vouch(task_id)
    cursor = core.Cursor(root.locks.file, cursor_name(task_id), writable=True)
    if cursor.revision & 1:
        # A change is unfinished. Its author would hold the metadata lock, so it has died or failed. The
        # record tells how far it got. If it was a copy, it may have written the labels of steps that never
        # came.
        record = root.record(name, task_id)
        cursor.raise_stop(record.stop)
        recover_metadata(root, TaskLog(record, cursor, writable=False))
        cursor.end_change()
    return _live_log(root, name, task_id, previous, cursor)


def attach_reader(root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None) -> TaskLog:
    """Use the live cursor if it can be trusted, and otherwise a private one.

    Take no lock and write nothing.
    """
    if root.directory.is_remote:
        record = root.record(name, task_id)
        log = private_log(root.locks.file, record, record.oldest_id(record.stop), record.stop)
        log.cursor.is_final = True
        return log
    if previous is not None and previous.distrusted_cursor is None and not previous.cursor.superseded:
        # A cursor that was once right stays so: only a power cut or a copy can make it wrong.
        return _live_log(root, name, task_id, previous)
    file = cursor_name(task_id)
    for _ in range(_ATTEMPTS):
        if root.locks.is_vouched_for(task_id):
            return _live_log(root, name, task_id, previous=None)
        content = _read_cursor_file(root, file)
        root.task_id(name, task_id)
        if previous is not None and previous.distrusted_cursor == (content,):
            return previous
        # A writer that comes meanwhile may change what is being checked. So a result, or an error, counts
        # only if the cursor's file is the same afterwards.
        try:
            log = _checked_log(root, name, task_id, content)
        except DamagedError:
            if content == _read_cursor_file(root, file):
                raise
            continue
        if content == _read_cursor_file(root, file):
            return log
    raise DamagedError(f"{root.path}/{file} keeps changing, but no writer holds the buffer's lock file")


def _read_cursor_file(root: BufferDirectory, file: str) -> bytes | None:
    if not root.directory.has(file, core.CURSOR_BYTES):
        return None
    return root.directory.read(file, core.CURSOR_BYTES)


def _checked_log(root: BufferDirectory, name: str, task_id: int, cursor_content: bytes | None) -> TaskLog:
    """Return a reader's log of the intact steps. It is on the live cursor only if that has just those."""
    live = None
    if cursor_content is not None:
        live = core.Cursor(root.locks.file, cursor_name(task_id), writable=False, watched=is_overlay(root))
    record = root.record(name, task_id)
    intact = find_intact_range(root, record, live)
    expected = (intact.start, intact.stop, record.capacity or UNBOUNDED)
    if live is not None and live.initialised and (*live.bounds(), live.capacity) == expected:
        return TaskLog(record, live, writable=False)
    log = private_log(root.locks.file, record, intact.start, intact.stop)
    log.distrusted_cursor = (cursor_content,)
    return log


def _live_log(
    root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None, live: core.Cursor | None = None
) -> TaskLog:
    """Return a log on the live cursor, which is opened for reading unless it is given."""
    try:
        cursor = live or core.Cursor(root.locks.file, cursor_name(task_id), writable=False)
    except DamagedError:
        root.task_id(name, task_id)  # It is no damage if the task was dropped.
        raise
    # The revision is read before the documents, so that any later change makes the log stale again.
    cursor.known_revision = cursor.revision
    root.task_id(name, task_id)
    record = root.record(name, task_id)
    schema = (record.layout, record.alpha, record.meaning)
    if previous is None or (previous.layout, previous.alpha, previous.meaning) != schema:
        return TaskLog(record, cursor, root.writable)
    for array in previous.arrays:
        previous.columns[array].release_tail()  # What lay past `stop` may have been removed.
    previous.adopt_record(record)
    previous.cursor.known_revision = cursor.known_revision
    return previous
