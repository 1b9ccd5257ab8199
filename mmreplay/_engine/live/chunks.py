"""Lists a task's chunk files, and gets them ready for a writer."""

import os
from contextlib import suppress

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.arrays import ArraySpec, chunk_numbers
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import DamagedError


def list_chunks(directory: core.Directory, array: ArraySpec) -> list[int]:
    """Return the sorted numbers of the chunk files that the array has on the disk."""
    return chunk_numbers(directory.names(array.directory))


def has_chunk(directory: core.Directory, array: ArraySpec, chunk: int) -> bool:
    """Return whether a chunk's file exists and has the right size. A pack must at least hold its index."""
    return directory.has(array.chunk_name(chunk), array.chunk_bytes, or_more=array.lanes > 0)


def create_blank_chunks(directory: core.Directory, log: TaskLog, array: ArraySpec) -> None:
    """Create the chunks that hold no stored step, but that readers and writers expect to exist.

    These are the chunks that are kept behind `start` and, if the task is empty, the one that the next append
    continues.
    """
    start = log.bounds()[0]
    first_chunk = array.first_needed_row(start) // array.chunk_rows
    for chunk in range(first_chunk, (start - 1) // array.chunk_rows + 1):
        if not has_chunk(directory, array, chunk):
            log.columns.write_blank(array, min((chunk + 1) * array.chunk_rows, start) - 1)


def remove_unpublished(directory: core.Directory, log: TaskLog) -> None:
    """Free the disk space of the rows from `stop` on, which no append has published.

    No append may run meanwhile, and afterwards every writer must map its last chunks anew.
    """
    stop = log.bounds()[1]
    for array in log.arrays:
        unpublished = [chunk for chunk in list_chunks(directory, array) if chunk * array.chunk_rows >= stop]
        directory.remove([array.chunk_name(chunk) for chunk in unpublished])
        log.columns[array].punch_from(stop)


def is_overlay(root: BufferDirectory) -> bool:
    """Return whether the buffer is on an overlay file system, as one in a container's image is."""
    return root.directory.file_system == system.OVERLAY_FILE_SYSTEM


def copy_up(root: BufferDirectory, record: TaskRecord, stop: int) -> None:
    """Copy the task's files that may change to the upper layer, if the buffer is on an overlay.

    These are the chunks of mutable arrays, the chunks that hold rows from `stop` on, and the update journal.

    Opening a file of a lower layer for writing copies it to the upper layer, but a map that was made before
    goes on showing the lower file. So a task's first writer copies up all these files, and the live cursor
    last. A reader for which no writer vouches watches the cursor's file, and maps everything anew once that
    has changed.
    """
    if record.layout is None or not is_overlay(root):
        return
    for array in record.layout.arrays:
        with suppress(DamagedError), root.system_calls():
            for chunk in list_chunks(root.directory, array):
                if array.mutable or chunk >= stop // array.chunk_rows:
                    _open_for_writing(root, array.chunk_name(chunk))
    with root.system_calls(), suppress(FileNotFoundError):
        _open_for_writing(root, record.layout.update_journal(record.id))


def _open_for_writing(root: BufferDirectory, name: str) -> None:
    os.close(system.open_in(root.directory, name, os.O_RDWR))
