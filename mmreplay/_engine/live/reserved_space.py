"""Space that is set aside, so that a full disk can still commit, and so delete."""

from contextlib import suppress
from errno import EDQUOT, ENOSPC

from mmreplay._format.names import RUNTIME
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import StorageError

_FILE = f"{RUNTIME}/ballast"
_BYTES = 2 << 20  # XFS wants some hundred kilobytes free before it creates a file.
# Spent a slice at a time, since another program may take whatever is set free.
_SLICE_BYTES = 64 << 10


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (ENOSPC, EDQUOT)


def fill(directory: core.Directory) -> None:
    """Take as much of the ballast as there is room for."""
    if directory.has(_FILE, _BYTES) and _held_bytes(directory) == _BYTES:
        return
    with suppress(StorageError):
        for size_bytes in range(_held_bytes(directory) + _SLICE_BYTES, _BYTES + 1, _SLICE_BYTES):
            directory.allocate(_FILE, size_bytes, size_bytes - _SLICE_BYTES, is_blank=True)


def spend(directory: core.Directory) -> bool:
    """Set a slice free. False if none is left."""
    held_bytes = _held_bytes(directory)
    if held_bytes > _SLICE_BYTES:
        directory.allocate(_FILE, held_bytes - _SLICE_BYTES)
    else:
        directory.remove([_FILE])
    return held_bytes > 0


def _held_bytes(directory: core.Directory) -> int:
    # By its blocks: a failed allocation or a sparse copy leaves a size that nothing backs.
    try:
        status = system.stat_in(directory, _FILE)
    except OSError:
        return 0
    return min(status.st_blocks * 512, status.st_size, _BYTES) // _SLICE_BYTES * _SLICE_BYTES
