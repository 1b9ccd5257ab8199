"""Buffers in a lower layer of an overlay file system, as in a container's image.

Opening a lower file for writing copies it to the upper layer. A map that was made before goes on showing the
lower file. So a task's first writer copies up all that may change, and the live cursor last. A reader that no
writer vouches to watches the cursor's file, and maps everything anew once that has changed.
"""

import os
from contextlib import suppress

from mmreplay._base import system
from mmreplay._engine.live import chunks
from mmreplay._engine.live.root import Root
from mmreplay._format.record import Record
from mmreplay.errors import DamagedError


def is_overlay(root: Root) -> bool:
    return root.directory.file_system == system.OVERLAY_FILE_SYSTEM


def copy_up(root: Root, record: Record, stop: int) -> None:
    """The chunks of mutable arrays, and those that hold rows from `stop` on."""
    for array in record.layout.arrays if record.layout and is_overlay(root) else ():
        with suppress(DamagedError), root.system_calls():
            for chunk in chunks.listed(root.directory, array):
                if array.mutable or chunk >= stop // array.chunk_rows:
                    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
                    os.close(os.open(array.chunk_name(chunk), flags, dir_fd=root.directory.fd))
