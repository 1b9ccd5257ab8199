"""Copying a task's mutable values to other files, each step's as one update has left them."""

import os
from dataclasses import replace

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._format.links import LINKS
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util.arrays import blocks
from mmreplay.errors import StorageError, UnknownTaskError


def stage_mutable_values(
    root: BufferDirectory, record: TaskRecord, source: core.Directory, path: str
) -> None:
    """Give the staged buffer at `path` chunks of its own for the stored rows of the `mutable_arrays`.

    `source` has the task's chunks, or hard links to them.
    """
    arrays, scratch = record.layout.mutable_arrays if record.layout else (), f"{path}.mutable"
    for array in arrays:
        os.makedirs(os.path.join(scratch, array.directory), exist_ok=True)
    old, new = _log_in(source, record), _log_in(core.Directory(scratch), record)
    try:
        _copy(root, old, new, with_new_checksums=False)
        if _has_other_checksums_now(root, record):
            _copy(root, old, new, with_new_checksums=True)
    finally:
        old.release()
    for array in arrays:
        for name in map(array.chunk_name, array.chunks(record.start, record.stop)):
            os.rename(os.path.join(scratch, name), os.path.join(path, name))


def _log_in(directory: core.Directory, record: TaskRecord) -> TaskLog:
    locks = core.LockFile(directory, None, False)
    return private_log(locks, replace(record, capacity=None), record.start, record.stop)


def _copy(root: BufferDirectory, old: TaskLog, new: TaskLog, with_new_checksums: bool) -> None:
    mutable, layout = old.values.mutable, old.defined
    assert mutable is not None
    mutable.journal.directory = root.directory
    step_bytes = LINKS.row_bytes + sum(array.field.row_bytes for array in layout.mutable_arrays)
    for first, last in blocks(*old.bounds(), step_bytes):
        rows = mutable.read_all(first, last)
        abandoned = min(mutable.journal.abandoned_below(), last)
        if first < abandoned and not mutable.check(first, abandoned).all():
            raise StorageError(f"an updater of task {old.name!r} died while the task was copied; try again")
        if with_new_checksums and layout.mutable_checksums:
            values = {path: rows[array] for path, array in mutable.arrays.items()}
            rows[layout.mutable_checksums] = mutable.checksums(values, first, last)
        for array, own in rows.items():
            new.columns[array].write(first, own, create=True)


def _has_other_checksums_now(root: BufferDirectory, record: TaskRecord) -> bool:
    """After a change of fields, updates change the values that `record` names, but not its checksums."""
    try:
        now, then = root.record(record.name, record.id).layout, record.layout
    except UnknownTaskError:
        return False
    return now is not None and then is not None and then.mutable_number not in (now.mutable_number, None)
