"""Attaching to a task: getting a log of it that can be trusted, after any crash and beside any rewind.

Throughout, `previous` is the log that this handle had before, if any. It is used again where it can be, so
that its chunks stay mapped.
"""

from contextlib import closing

from mmreplay._engine.durability.edit_records import rename_staged_chunks
from mmreplay._engine.durability.metadata_writer import recover_metadata
from mmreplay._engine.durability.recovery import find_intact_range, recover
from mmreplay._engine.live.buffer_directory import BufferDirectory, read_timeline
from mmreplay._engine.live.log import TaskLog, edition_of, private_log
from mmreplay._engine.live.task_files import is_overlay
from mmreplay._format.catalog import Rewinding
from mmreplay._format.names import TIMELINE, cursor_name
from mmreplay._format.record import UNBOUNDED, TaskRecord
from mmreplay._kernel import core
from mmreplay.errors import DamagedError, StorageError, UnknownTaskError

_ATTEMPTS = 100  # How often a reader checks a task whose cursor file changes under it.
_REWINDING = (b"rewinding",)  # The `distrusted_cursor` of a log that reads a checkpoint in the task's place.


def attach_writer(root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None) -> TaskLog:
    """Recover the task unless a writer vouches for it, and vouch for it. Needs the metadata lock."""
    root.task_id(name, task_id)  # This raises an error if the task was dropped.
    if not root.locks.is_vouched_for(task_id):
        recover(root, root.record(name, task_id))
    root.locks.vouch(task_id)
    cursor = core.Cursor(root.locks.file, cursor_name(task_id), writable=True)
    if cursor.revision & 1:
        # An odd revision means that a change is unfinished. A running change would hold the metadata lock, so
        # this one has crashed or failed. The record tells how far it got. If it was a copy of steps, it may
        # have written labels for steps that never came.
        record = root.record(name, task_id)
        cursor.raise_stop(record.stop)
        recover_metadata(root, TaskLog(record, cursor, writable=False))
        cursor.end_change()
    log = _live_log(root, name, task_id, _unless_rewound(previous, root.timeline()), cursor)
    if log.layout is not None and log.layout.has_staged_chunks:  # A rewrite has crashed or failed.
        rename_staged_chunks(root, log)
        return attach_writer(root, name, task_id, previous=None)
    return log


def attach_reader(root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None) -> TaskLog:
    """Return a log on the live cursor if that can be trusted, and otherwise on a private one.

    No lock is taken, and nothing is written.
    """
    if root.is_frozen:
        log = _frozen_log(root.locks.file, root.record(name, task_id))
        log.cursor.is_final = True
        return log
    for _ in range(_ATTEMPTS):
        # A rewind may move the files meanwhile. So a result, or an error, counts only if none has begun.
        timeline = read_timeline(root.directory)
        rewinding = root.catalog().rewinding
        try:
            if rewinding:
                return _attach_during_rewind(root, name, task_id, previous, rewinding)
            log = _attach_live_reader(root, name, task_id, _unless_rewound(previous, timeline))
        except (StorageError, UnknownTaskError):
            if root.catalog().rewinding == rewinding and (rewinding or root.timeline() == timeline):
                raise
            continue
        if root.timeline() == timeline:
            return log
    raise StorageError(f"{root.path} is rewound faster than it can be read")


def _frozen_log(locks: core.LockFile, record: TaskRecord) -> TaskLog:
    """Return a log of exactly the committed steps."""
    return private_log(locks, record, record.oldest_id(record.stop), record.stop)


def _unless_rewound(previous: TaskLog | None, timeline: int) -> TaskLog | None:
    """Return the previous log if it shows the task's files in that timeline, and otherwise None."""
    if previous is None or previous.timeline != timeline or previous.distrusted_cursor == _REWINDING:
        return None
    return previous


def _attach_during_rewind(
    root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None, rewinding: Rewinding
) -> TaskLog:
    """Return a log of the checkpoint that an unfinished rewind leads to. So a reader waits for nobody."""
    root.task_id(name, task_id)  # This raises an error if the checkpoint lacks the task.
    if previous and previous.distrusted_cursor == _REWINDING and previous.timeline == rewinding.timeline:
        return previous
    path = root.checkpoint_path(rewinding.checkpoint)
    with closing(BufferDirectory(path, "r")) as checkpoint:
        record = checkpoint.record(name, task_id)
    log = _frozen_log(core.LockFile(core.Directory(path), name=None, writable=False), record)
    log.timeline, log.distrusted_cursor = rewinding.timeline, _REWINDING
    return log


def _attach_live_reader(root: BufferDirectory, name: str, task_id: int, previous: TaskLog | None) -> TaskLog:
    """Do the work of `attach_reader`, for a buffer that is not being rewound."""
    if previous is not None and previous.distrusted_cursor is None and not previous.cursor.superseded:
        # A cursor that was once right stays so: only a power cut or a copy can make it wrong.
        return _live_log(root, name, task_id, previous)
    file = cursor_name(task_id)
    for _ in range(_ATTEMPTS):
        if root.locks.is_vouched_for(task_id):
            return _live_log(root, name, task_id, previous=None)
        content = _read_cursor_file(root, file)
        root.task_id(name, task_id)  # This raises an error if the task was dropped.
        if (
            previous is not None
            and previous.distrusted_cursor == (content,)
            and not previous.cursor.superseded
        ):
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
    """Return a reader's log of the intact steps. It uses the live cursor if that has exactly those."""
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
    log.cursor.watch(TIMELINE)  # No rewind can abandon a private cursor, so it has to look for itself.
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
    schema = (record.layout, record.alpha, record.semantics, edition_of(record, cursor))
    if previous is None or (previous.layout, previous.alpha, previous.semantics, previous.edition) != schema:
        try:
            return TaskLog(record, cursor, root.writable)
        except DamagedError:
            if root.record(name, task_id).layout == record.layout:
                raise
        return _live_log(root, name, task_id, None, live)  # Its list of erased steps was replaced meanwhile.
    for array in previous.arrays:
        previous.columns[array].release_tail()  # What lay past `stop` may have been removed.
    previous.adopt_record(record)
    previous.cursor.known_revision = cursor.known_revision
    return previous
