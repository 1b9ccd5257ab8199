"""A file that is read by asking for ranges of it."""

import io
from collections.abc import Callable
from typing import Any


class RangeReader(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._offset = read, size, 0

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
        end = min(self._offset + count, self._size)
        content = self._read(self._offset, end) if end > self._offset else b""
        self._offset += len(content)
        return content
