"""A file that is read by asking for ranges of it."""

import io
from collections.abc import Callable
from errno import EIO
from typing import Any

from mmreplay.errors import StorageError

_BLOCK_BYTES = 256 << 10
_MOST_AHEAD = 32  # In blocks, like the next.
_MOST_KEPT = 128


class RangeReader(io.RawIOBase):
    """It reads further ahead the longer it is read straight through, and not at all after a jump.

    It keeps the blocks that were used last, since formats such as HDF5 keep returning to their indexes.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._offset = read, size, 0
        self._blocks: dict[int, bytes] = {}
        self._run = range(0)  # The blocks that were fetched since the last jump.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (offset := offset + (0, self._offset, self._size)[whence]) < 0:
            raise OSError("a seek before the start of the file")
        self._offset = offset
        return offset

    def readall(self) -> bytes:
        return self._next(self._size)

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _next(self, count: int) -> bytes:
        end, parts = min(self._offset + count, self._size), []
        offset = self._offset
        while offset < end:
            number, skipped = divmod(offset, _BLOCK_BYTES)
            if number not in self._blocks:
                self._fetch(number, -(-end // _BLOCK_BYTES))
            block = self._blocks[number] = self._blocks.pop(number)
            parts.append(block[skipped : skipped + end - offset])
            offset += len(parts[-1])
        self._offset = offset
        return b"".join(parts)

    def _fetch(self, first: int, wanted: int) -> None:
        """Get the blocks from `first` up to `wanted` or further, but none that is kept already."""
        run_start = self._run.start if first == self._run.stop else first
        limit = min(max(wanted, first + min(first - run_start, _MOST_AHEAD)), first + _MOST_KEPT)
        stop = next((number for number in range(first, limit) if number in self._blocks), limit)
        start, end = first * _BLOCK_BYTES, min(stop * _BLOCK_BYTES, self._size)
        content = self._read(start, end)
        if len(content) != end - start:
            raise StorageError(EIO, "a file has changed its size while it was read; try again")
        self._run = range(run_start, stop)
        for number, offset in enumerate(range(0, len(content), _BLOCK_BYTES), first):
            self._blocks[number] = content[offset : offset + _BLOCK_BYTES]
        while len(self._blocks) > _MOST_KEPT:
            del self._blocks[next(iter(self._blocks))]
