"""Stores the records by which erasures and rewrites take effect. The caller holds the metadata lock.

`_engine/editing` has both from start to end. This is the part that attaching and recovery need too.
"""

from contextlib import suppress
from dataclasses import replace

from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory, read_timeline
from mmreplay._engine.live.log import TaskLog, announce_change
from mmreplay._format.erasure import ErasedSteps
from mmreplay._format.names import STAGED_SUFFIX, TIMELINE
from mmreplay._format.record import TaskRecord
from mmreplay.errors import StorageError


def store_erased(root: BufferDirectory, record: TaskRecord, steps: ErasedSteps, below: int) -> TaskRecord:
    """Write a new list of erased steps, and then the record that names it. Return that record."""
    assert record.layout is not None
    layout = record.layout.with_erasure(steps, below)
    assert layout.erasure is not None
    chunk = layout.erasure.chunk_name(layout.directory)
    try:
        task_files.prune(root, layout.directory, record.layout)
        task_files.install(root, layout.erasure.documents(layout.directory))
        root.directory.write([chunk], [steps.encode()])
        root.directory.sync([chunk, layout.erasure.directory(layout.directory)])
        return store_edited(root, record.with_layout(layout))
    finally:
        with suppress(StorageError):
            task_files.prune(root, layout.directory, root.record(record.name, record.id).layout)


def store_edited(root: BufferDirectory, record: TaskRecord) -> TaskRecord:
    """Store and return a record after which chunks are replaced."""
    root.upgrade_format_for(record)
    _store_for_all_readers(root, record)
    return record


def _store_for_all_readers(root: BufferDirectory, record: TaskRecord) -> None:
    # A reader that does not trust the live cursor sees no revision. It watches this file instead.
    root.replace({TIMELINE: str(read_timeline(root.directory)).encode()}, urgent=True)
    root.replace(record.documents(), urgent=True)


def staged_chunks(root: BufferDirectory, log: TaskLog) -> list[str]:
    """Return the names of the task's staged chunks."""
    names = (
        f"{array.directory}/{name}" for array in log.arrays for name in root.directory.names(array.directory)
    )
    return [name for name in names if name.endswith(STAGED_SUFFIX)]


def remove_staged_chunks(root: BufferDirectory, log: TaskLog) -> None:
    """Durably delete what a rewrite has staged and never committed."""
    names = staged_chunks(root, log)
    root.directory.remove(names)
    root.directory.sync(sorted({name.rpartition("/")[0] for name in names}))


def rename_staged_chunks(root: BufferDirectory, log: TaskLog) -> None:
    """Finish a rewrite that is committed. Readers find the new chunks at every moment of this."""
    with announce_change(log.cursor):
        names = staged_chunks(root, log)
        root.directory.rename(names, [name.removesuffix(STAGED_SUFFIX) for name in names])
        root.directory.sync([array.directory for array in log.arrays])
        record = root.record(log.name, log.id)
        layout = replace(log.known_layout, has_staged_chunks=False)
        _store_for_all_readers(root, record.with_layout(layout))
