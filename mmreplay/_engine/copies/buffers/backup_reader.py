"""Opening a backup where it lies, without restoring it.

The backup's manifest stands in for the buffer's directory. Where the kernel would open a chunk's file, it
asks this directory for a descriptor instead. The file is then downloaded into a local cache, and is mapped
from there like any other.
"""

import os
import posixpath
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from errno import ENOENT, ESTALE
from functools import partial
from typing import Any

from mmreplay._engine.copies.buffers.download_cache import DownloadCache
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.locks import Locks
from mmreplay._format.manifest import Manifest, Piece, with_offsets
from mmreplay._kernel import core
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util import system
from mmreplay._util.arguments import checked_path, whole_number
from mmreplay.errors import ArgumentError, ClosedError, DamagedError, NotFoundError, StorageError

DEFAULT_CACHE_BYTES = 20 << 30


@dataclass
class BackupAddress:
    """All that another process needs to open the same backup.

    Where `cache_dir` or `cache_bytes` is None, each process takes it from its own environment. `number` is
    None for the newest backup, and is filled in when that is first opened.
    """

    url: str = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(repr=False)
    cache_dir: str | None
    cache_bytes: int | None
    number: int | None = None

    def open_cache(self, unmap_chunks: Callable[[], None]) -> DownloadCache:
        """Open the cache. It calls `unmap_chunks` when it needs this handle to let go of its files."""
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        path = self.cache_dir or os.environ.get("MMREPLAY_CACHE_DIR") or os.path.join(home, "mmreplay")
        text = os.environ.get("MMREPLAY_CACHE_BYTES") or str(DEFAULT_CACHE_BYTES)
        if not self.cache_bytes and not (text.isascii() and text.isdigit()):
            raise ArgumentError(f"MMREPLAY_CACHE_BYTES must be a whole number of bytes, not {text!r:.60}")
        most_bytes = self.cache_bytes or whole_number("MMREPLAY_CACHE_BYTES", int(text), 1)
        return DownloadCache(checked_path("cache_dir", path), most_bytes, unmap_chunks)


class BackupDirectory(BufferDirectory):
    """The read-only directory of a buffer whose files are those of a backup."""

    def __init__(self, address: BackupAddress) -> None:
        self._lineage = system.lineage()
        self._cache = address.open_cache(lambda: self.unmap_chunks())  # The store sets it later.
        with ExitStack() as on_failure:
            repository = on_failure.enter_context(BackupRepository(address.url, address.storage_options))
            self._repository = repository
            number, self._manifest = repository.find_manifest(address.number)
            address.number = number
            self.directory = _BackupFiles(self._cache.path, repository, number, self._manifest, self._cache)
            super().__init__(repository.name, "r")
            on_failure.pop_all()

    def _open(self, mode: str) -> bool:
        self.locks = Locks(self.directory, writable=False)
        return True

    def location(self) -> str:
        return self.path

    def run_upkeep(self) -> None:
        self._cache.free_space()

    def disk_bytes(self, name: str = ".") -> int:
        prefix = "" if name == "." else f"{name}/"
        files = (pieces for file, (_, pieces) in self._manifest.files.items() if file.startswith(prefix))
        return sum(size for pieces in files for _, size in pieces)

    def close(self) -> None:
        super().close()
        if self._lineage == system.lineage():  # A forked child leaves the connections to its parent.
            self._repository.close()


class _BackupFiles(core.Directory):
    """Answers the kernel's questions about files from a manifest, and downloads the files that are read."""

    def __init__(
        self, _path: str, repository: BackupRepository, number: int, manifest: Manifest, cache: DownloadCache
    ) -> None:
        """The kernel's own constructor has opened `_path`, which can be any local directory."""
        self.path = repository.name
        self.is_remote = True
        self._is_closed = False
        self._repository = repository
        self._number = number
        self._files = manifest.files
        self._cache = cache
        # Its attribute `failure` is what `open_chunk` has met in this thread. The kernel passes over a
        # failure while it looks ahead, so the error is kept here until the kernel asks for it.
        self._thread = threading.local()
        self._folders: dict[str, set[str]] = {}  # The names in each folder.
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
        if name not in self._files:
            return False
        size = self._files[name][0]
        return size == size_bytes or (or_more and size > size_bytes)

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        if name not in self._files:
            return None
        if self._files[name][0] > limit_bytes:
            raise DamagedError(f"{self.path}/{name} has the wrong size")
        with open(self._open_cached(name), "rb") as file:
            return file.read()

    def open_chunk(self, name: str, size_bytes: int, or_more: bool) -> int:
        """Return a descriptor for the kernel to map. After an error return -1, and keep it for `failure`."""
        try:
            if getattr(self._thread, "failure", None) is None:
                if not self.has(name, size_bytes, or_more):
                    raise DamagedError(
                        f"{name} is missing from the backup at {self.path}, or has the wrong size"
                    )
                return self._open_cached(name)
        except BaseException as error:
            self._thread.failure = error
        return -1

    def failure(self, code: int, name: str) -> BaseException:
        failure: BaseException | None = vars(self._thread).pop("failure", None)
        return failure or super().failure(code, name)

    def _open_cached(self, name: str) -> int:
        """Return a descriptor of a file in the cache, and download the file first if need be."""
        size_bytes, pieces = self._files[name]
        try:
            self._require_open()
            return self._cache.open(size_bytes, pieces, partial(self._download, pieces))
        except DamagedError:
            # It is no damage if the whole backup has been removed meanwhile.
            try:
                self._repository.manifest(self._number)
            except NotFoundError:
                raise StorageError(
                    ESTALE, f"newer backups have displaced the one that is open at {self.path}; open it again"
                ) from None
            raise
        except StorageError:
            self._require_open()
            raise

    def _download(self, pieces: list[Piece], fd: int) -> None:
        # Only the calling thread writes. After a Ctrl-C, the other threads may outlive the descriptor.
        def write(located: tuple[int, Piece], received: bytes) -> None:
            offset, content = located[0], memoryview(received)
            while content:
                written = os.pwrite(fd, content, offset)
                offset += written
                content = content[written:]

        get, threads = self._repository.get, self._repository.threads
        run_in_threads(lambda located: get(located[1]), with_offsets(pieces), write, threads)

    def close(self) -> None:
        self._is_closed = True
        super().close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"the buffer at {self.path} is closed; open it again")
