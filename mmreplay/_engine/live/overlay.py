"""Supports buffers in a lower layer of an overlay file system, such as those in a container's image.

Opening a lower file for writing copies it to the upper layer, but a map that was made before goes on showing
the lower file. So a task's first writer copies up all files that may change, and the live cursor last. A
reader for which no writer vouches watches the cursor's file, and maps everything anew once that file has
changed.
"""

import os
from contextlib import suppress

from mmreplay._engine.live import chunks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._format.record import TaskRecord
from mmreplay._util import system
from mmreplay.errors import DamagedError


def is_overlay(root: BufferDirectory) -> bool:
    return root.directory.file_system == system.OVERLAY_FILE_SYSTEM


def copy_up(root: BufferDirectory, record: TaskRecord, stop: int) -> None:
    """Copy the task's files that may change to the upper layer, if the buffer is on an overlay.

    These are the chunks of mutable arrays, the chunks that hold rows from `stop` on, and the update journal.
    """
    if record.layout is None or not is_overlay(root):
        return
    for array in record.layout.arrays:
        with suppress(DamagedError), root.system_calls():
            for chunk in chunks.list_chunks(root.directory, array):
                if array.mutable or chunk >= stop // array.chunk_rows:
                    _open_for_writing(root, array.chunk_name(chunk))
    with root.system_calls(), suppress(FileNotFoundError):
        _open_for_writing(root, record.layout.update_journal(record.id))


def _open_for_writing(root: BufferDirectory, name: str) -> None:
    os.close(system.open_in(root.directory, name, os.O_RDWR))
