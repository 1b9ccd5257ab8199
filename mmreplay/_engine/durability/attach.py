"""Getting a current log for a task, as a writer or as a reader."""

from mmreplay._engine.durability import metadata_commit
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
    """Needs the metadata lock."""
    root.task_id(name, task_id)
    if not root.locks.is_vouched_for(task_id):
        recover(root, root.record(name, task_id))
    root.locks.vouch(task_id)
    cursor = core.Cursor(root.locks.file, cursor_name(task_id), True)
    if cursor.revision & 1:
        # Its author would hold the metadata lock, so it died or failed. The record tells how far it got.
        record = root.record(name, task_id)
        cursor.follow(record.stop)
        metadata_commit.recover_metadata(
            root, TaskLog(record, cursor, writable=False)
        )  # A copy writes labels ahead of its steps.
        cursor.end_change()
    return _follow(root, name, task_id, cursor, previous)


def attach_reader(root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None) -> TaskLog:
    """Takes no lock and writes nothing."""
    file = cursor_name(task_id)
    if root.directory.is_remote:
        record = root.record(name, task_id)
        log = private_log(
            root.locks.file,
            record,
            record.oldest_id(record.stop),
            record.stop,
        )
        log.cursor.is_final = True
        return log
    if previous is not None and previous.distrusted_cursor is None and not previous.cursor.superseded:
        # A cursor that was once right stays so: only a power cut or a copy can make it wrong.
        return _follow(root, name, task_id, None, previous)
    for _ in range(_ATTEMPTS):
        if root.locks.is_vouched_for(task_id):
            return _follow(root, name, task_id, None, None)
        content = _cursor_content(root, file)
        root.task_id(name, task_id)
        if previous is not None and previous.distrusted_cursor == (content,):
            return previous
        try:
            log = _survey(root, name, task_id, content)
        except DamagedError:
            if content == _cursor_content(root, file):
                raise
            continue
        # A writer that came meanwhile may have changed what the survey was looking at.
        if content == _cursor_content(root, file):
            return log
    raise DamagedError(f"{root.path}/{file} keeps changing, but no writer holds the buffer's lock file")


def _cursor_content(root: BufferDirectory, file: str) -> bytes | None:
    return (
        root.directory.read(file, core.CURSOR_BYTES) if root.directory.has(file, core.CURSOR_BYTES) else None
    )


def _survey(root: BufferDirectory, name: str, task_id: int, content: bytes | None) -> TaskLog:
    live = (
        None
        if content is None
        else core.Cursor(root.locks.file, cursor_name(task_id), False, is_overlay(root))
    )
    record = root.record(name, task_id)
    found = find_intact_range(root, record, live)
    if (
        live is not None
        and live.initialised
        and (*live.bounds(), live.capacity) == (found.start, found.stop, record.capacity or UNBOUNDED)
    ):
        return TaskLog(record, live, False)
    log = private_log(root.locks.file, record, found.start, found.stop)
    log.distrusted_cursor = (content,)
    return log


def _follow(
    root: BufferDirectory, name: str, task_id: int, cursor: core.Cursor | None, previous: TaskLog | None
) -> TaskLog:
    """A log on the live cursor. It is `previous`, with its maps, if the fields are still the same."""
    try:
        cursor = cursor or core.Cursor(root.locks.file, cursor_name(task_id), False)
    except DamagedError:
        root.task_id(name, task_id)  # It is no damage if the task was dropped.
        raise
    # Read before the documents: a change after this point makes the log stale again.
    cursor.known_revision = cursor.revision
    root.task_id(name, task_id)
    record = root.record(name, task_id)
    kept = previous and (previous.layout, previous.alpha, previous.meaning)
    if previous is not None and kept == (record.layout, record.alpha, record.meaning):
        for array in previous.arrays:
            previous.columns[array].release_tail()  # What lay past `stop` may have been removed.
        previous.adopt_record(record)
        previous.cursor.known_revision = cursor.known_revision
        return previous
    return TaskLog(record, cursor, root.writable)
