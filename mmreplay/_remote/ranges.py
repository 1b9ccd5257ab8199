"""A seekable file object for a remote file that can only be read by requesting ranges of bytes."""

import io
from collections.abc import Callable
from errno import EIO
from typing import Any

from mmreplay.errors import StorageError

_BLOCK_BYTES = 256 << 10
_MAX_BLOCKS_AHEAD = 32
_MAX_CACHED_BLOCKS = 128


class RangeReader(io.RawIOBase):
    """Fetches a file in blocks, with read-ahead and a cache.

    The longer the file is read straight through, the further this reads ahead. After a seek, it does not read
    ahead at all. It caches the blocks that were used last, since formats such as HDF5 keep returning to their
    indexes.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        """`read(start, end)` returns that range of the file, and `size` is the file's size in bytes."""
        self._read, self._size = read, size
        self._offset = 0
        self._blocks: dict[int, bytes] = {}  # The least recently used block comes first.
        self._run = range(0)  # The blocks that were last fetched in sequence. Its length sets the read-ahead.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset < 0:
            raise OSError("a seek before the start of the file")
        self._offset = offset
        return offset

    def readall(self) -> bytes:
        return self._read_next(self._size)

    def readinto(self, buffer: Any) -> int:
        content = self._read_next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _read_next(self, count: int) -> bytes:
        end = min(self._offset + count, self._size)
        parts = []
        offset = self._offset
        while offset < end:
            number, skipped = divmod(offset, _BLOCK_BYTES)
            if number not in self._blocks:
                self._fetch(number, -(-end // _BLOCK_BYTES))  # The division rounds up.
            block = self._blocks[number] = self._blocks.pop(number)  # This moves it to the end.
            parts.append(block[skipped : skipped + end - offset])
            offset += len(parts[-1])
        self._offset = offset
        return b"".join(parts)

    def _fetch(self, first: int, wanted_stop: int) -> None:
        """Fetch the blocks from `first` up to `wanted_stop` or further, stopping at one that is cached."""
        run_start = self._run.start if first == self._run.stop else first
        ahead = min(first - run_start, _MAX_BLOCKS_AHEAD)
        limit = min(max(wanted_stop, first + ahead), first + _MAX_CACHED_BLOCKS)
        stop = next((number for number in range(first, limit) if number in self._blocks), limit)
        start, end = first * _BLOCK_BYTES, min(stop * _BLOCK_BYTES, self._size)
        content = self._read(start, end)
        if len(content) != end - start:
            raise StorageError(EIO, "a file has changed its size while it was read; try again")
        self._run = range(run_start, stop)
        for number, offset in enumerate(range(0, len(content), _BLOCK_BYTES), first):
            self._blocks[number] = content[offset : offset + _BLOCK_BYTES]
        while len(self._blocks) > _MAX_CACHED_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
