"""A file that holds disk space in reserve, so that a commit is possible even on a full disk.

Evicted chunks are deleted only after a commit, so without the reserve a full disk could never be freed.
"""

from contextlib import suppress
from errno import EDQUOT, ENOSPC

from mmreplay._format.names import RUNTIME
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import StorageError

_FILE = f"{RUNTIME}/ballast"
_BYTES = 2 << 20  # XFS wants some hundred kilobytes free before it creates a file.
# The reserve is spent one slice at a time, since another program may take whatever is freed.
_SLICE_BYTES = 64 << 10


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (ENOSPC, EDQUOT)


def fill(directory: core.Directory) -> None:
    """Reserve the full amount, or as much of it as there is room for."""
    if directory.has(_FILE, _BYTES) and _held_bytes(directory) == _BYTES:
        return
    with suppress(StorageError):
        for size_bytes in range(_held_bytes(directory) + _SLICE_BYTES, _BYTES + 1, _SLICE_BYTES):
            directory.allocate(_FILE, size_bytes, size_bytes - _SLICE_BYTES, is_blank=True)


def spend(directory: core.Directory) -> bool:
    """Free one slice of the reserve. Return False if there was none left."""
    held_bytes = _held_bytes(directory)
    if held_bytes > _SLICE_BYTES:
        directory.allocate(_FILE, held_bytes - _SLICE_BYTES)
    else:
        directory.remove([_FILE])
    return held_bytes > 0


def _held_bytes(directory: core.Directory) -> int:
    """Return how much is reserved, in whole slices.

    The file's blocks are counted, since a failed allocation or a sparse copy leaves a size with no space
    behind it.
    """
    try:
        status = system.stat_in(directory, _FILE)
    except OSError:
        return 0
    return min(status.st_blocks * 512, status.st_size, _BYTES) // _SLICE_BYTES * _SLICE_BYTES
