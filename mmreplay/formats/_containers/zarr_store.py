"""A store for zarr-python over plain functions that read and write files."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from mmreplay._remote.transfers import Cancellation


class CallbackStore(Store):
    """A Zarr store that knows its keys beforehand: those that it is given, and those that are written to it.

    A file that cannot be read therefore raises an error. Other stores may take it for a missing chunk, which
    reads as fill values.

    `read` takes a key and the bounds of a slice. Without `write`, the store is read-only. At most `threads`
    calls of those two run at once, and none starts after `close`.
    """

    supports_writes = supports_listing = True
    supports_deletes = supports_partial_writes = False

    def __init__(
        self,
        keys: Iterable[str],
        threads: int,
        read: Callable[[str, int | None, int | None], bytes],
        write: Callable[[str, bytes], None] | None = None,
    ) -> None:
        super().__init__(read_only=write is None)
        self._keys, self._read, self._write = set(keys), read, write
        self._documents: dict[str, bytes] = {}  # zarr reads the metadata that it wrote many times.
        self._pool = ThreadPoolExecutor(threads, "mmreplay-zarr")
        self._read_cancellation = Cancellation()

    def __eq__(self, other: object) -> bool:
        return self is other

    def close(self) -> None:
        """Cancel the reads and wait for the writes. When one call fails, zarr leaves the others running."""
        self._read_cancellation.is_set = True
        self._pool.shutdown(cancel_futures=True)
        super().close()

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self._keys:
            return None
        if key in self._documents and byte_range is None:
            return prototype.buffer.from_bytes(self._documents[key])
        reading = self._pool.submit(self._read_cancellation.run, self._read, key, *_bounds(byte_range))
        content = await asyncio.wrap_future(reading)
        return prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Any:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._keys

    async def set(self, key: str, value: Any) -> None:
        if self._write is None:
            raise NotImplementedError("the store is read-only")
        await asyncio.wrap_future(self._pool.submit(self._write, key, value.to_bytes()))
        self._keys.add(key)
        if key.endswith("zarr.json"):
            self._documents[key] = value.to_bytes()

    async def set_partial_values(self, key_start_values: Any) -> None:
        """Older releases of zarr require this method, but it is never called."""
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        if key in self._keys:
            raise NotImplementedError("the store deletes nothing")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in sorted(key for key in self._keys if key.startswith(prefix)):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = f"{prefix.rstrip('/')}/".lstrip("/")
        inside = (key.removeprefix(folder) for key in self._keys if key.startswith(folder))
        for name in sorted({key.partition("/")[0] for key in inside}):
            yield name


def _bounds(byte_range: Any) -> tuple[int | None, int | None]:
    """Return the start and the end of the slice that one of zarr's requests asks for."""
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.start, byte_range.end
    if isinstance(byte_range, OffsetByteRequest):
        return byte_range.offset, None
    return (-byte_range.suffix if isinstance(byte_range, SuffixByteRequest) else None), None
