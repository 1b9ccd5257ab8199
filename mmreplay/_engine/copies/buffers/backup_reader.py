"""A backup, read where it lies. Its manifest stands in for the directory, and a cache has its files.

A backup at a URL is a `BufferDirectory` whose directory answers from the manifest. The kernel asks it for a
chunk's descriptor where it would open a file, and maps that as ever.
"""

import os
import posixpath
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from errno import ENOENT, ESTALE
from itertools import accumulate
from typing import Any

from mmreplay._engine.copies.buffers.download_cache import DownloadCache
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.restore import find
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.locks import Locks
from mmreplay._format.manifest import Manifest, Piece
from mmreplay._kernel import core
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util import system
from mmreplay._util.arguments import checked_path, whole_number
from mmreplay.errors import ArgumentError, ClosedError, DamagedError, NotFoundError, StorageError

DEFAULT_CACHE_BYTES = 20 << 30


@dataclass
class BackupAddress:
    """All that another process needs to open the same backup."""

    url: str = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(repr=False)
    cache_dir: str | None  # By default, that of the process's own environment.
    cache_bytes: int | None
    number: int | None = None

    def cache(self, unmap_chunks: Callable[[], None]) -> DownloadCache:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        path = self.cache_dir or os.environ.get("MMREPLAY_CACHE_DIR") or os.path.join(home, "mmreplay")
        text = os.environ.get("MMREPLAY_CACHE_BYTES") or str(DEFAULT_CACHE_BYTES)
        if not self.cache_bytes and not (text.isascii() and text.isdigit()):
            raise ArgumentError(f"MMREPLAY_CACHE_BYTES must be a whole number of bytes, not {text!r:.60}")
        most_bytes = self.cache_bytes or whole_number("MMREPLAY_CACHE_BYTES", int(text), 1)
        return DownloadCache(checked_path("cache_dir", path), most_bytes, unmap_chunks)


class PublishedRoot(BufferDirectory):
    def __init__(self, address: BackupAddress) -> None:
        self._lineage, self._cache = system.lineage(), address.cache(lambda: self.unmap_chunks())
        with ExitStack() as on_failure:
            self._remote = remote = on_failure.enter_context(
                BackupRepository(address.url, address.storage_options)
            )
            address.number, self._manifest = find(remote, address.number)
            self.directory = _Files(self._cache.path, remote, address.number, self._manifest, self._cache)
            super().__init__(remote.name, "r")
            on_failure.pop_all()

    def _open(self, mode: str) -> bool:
        self.locks = Locks(self.directory, False)
        return True

    def location(self) -> str:
        return self.path

    def run_upkeep(self) -> None:
        self._cache.run_upkeep()

    def disk_bytes(self, name: str = ".") -> int:
        prefix = "" if name == "." else f"{name}/"
        files = (pieces for file, (_, pieces) in self._manifest.files.items() if file.startswith(prefix))
        return sum(size for pieces in files for _, size in pieces)

    def close(self) -> None:
        super().close()
        if self._lineage == system.lineage():
            self._remote.close()


class _Files(core.Directory):
    def __init__(
        self, _: str, remote: BackupRepository, number: int, manifest: Manifest, cache: DownloadCache
    ) -> None:
        self.path, self.is_remote, self._is_closed = remote.name, True, False
        self._remote, self._number, self._files, self._cache = remote, number, manifest.files, cache
        # The kernel passes over a failure while it looks ahead. It waits here for the call's next try.
        self._thread = threading.local()
        self._folders: dict[str, set[str]] = {}
        for name in self._files:
            while name:
                name, last = posixpath.split(name)
                self._folders.setdefault(name or ".", set()).add(last)

    @property
    def file_system(self) -> int:
        return 0

    def names(self, name: str) -> list[str]:
        if name not in self._folders:
            raise self.failure(ENOENT, name)
        return list(self._folders[name])

    def has(self, name: str, size_bytes: int, or_more: bool = False) -> bool:
        size = self._files.get(name, (-1,))[0]
        return size == size_bytes or (or_more and size > size_bytes)

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        if name not in self._files:
            return None
        if self._files[name][0] > limit_bytes:
            raise DamagedError(f"{self.path}/{name} has the wrong size")
        with open(self._opened(name), "rb") as file:
            return file.read()

    def open_chunk(self, name: str, size_bytes: int, or_more: bool) -> int:
        try:
            if getattr(self._thread, "failure", None) is None:
                if not self.has(name, size_bytes, or_more):
                    raise DamagedError(
                        f"{name} is missing from the backup at {self.path}, or has the wrong size"
                    )
                return self._opened(name)
        except BaseException as error:
            self._thread.failure = error
        return -1

    def failure(self, code: int, name: str) -> BaseException:
        failure: BaseException | None = vars(self._thread).pop("failure", None)
        return failure or super().failure(code, name)

    def _opened(self, name: str) -> int:
        size_bytes, pieces = self._files[name]

        def fill(fd: int) -> None:
            def store(place: tuple[int, Piece], received: bytes) -> None:
                """In the calling thread: after a Ctrl-C the others may outlive the descriptor."""
                content, offset = memoryview(received), place[0]
                while content:
                    written = os.pwrite(fd, content, offset)
                    content, offset = content[written:], offset + written

            places = zip(accumulate((size for _, size in pieces), initial=0), pieces, strict=False)
            run_in_threads(lambda place: self._remote.get(place[1]), places, store, self._remote.threads)

        try:
            self._require_open()
            return self._cache.open(size_bytes, pieces, fill)
        except DamagedError:
            try:
                self._remote.manifest(self._number)
            except NotFoundError:
                raise StorageError(
                    ESTALE, f"newer backups have displaced the one that is open at {self.path}; open it again"
                ) from None
            raise
        except StorageError:
            self._require_open()
            raise

    def close(self) -> None:
        self._is_closed = True
        super().close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"the buffer at {self.path} is closed; open it again")
