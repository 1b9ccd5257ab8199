"""Opening a backup where it lies, without restoring it.

The backup's manifest stands in for the buffer's directory. Where the kernel would open a chunk's file, it
asks this directory for a descriptor instead. The file is then downloaded into a local cache, and is mapped
from there like any other.
"""

import hashlib
import os
import posixpath
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from errno import EACCES, ENOENT, ESTALE
from functools import partial
from pathlib import Path
from typing import Any

from mmreplay._engine.copies.buffers.holes import HoleFinder, parts_to_write
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.locks import Locks
from mmreplay._files import staging
from mmreplay._format.manifest import DIGEST, MAX_FILE_BYTES, Manifest, Piece, with_offsets
from mmreplay._kernel import core
from mmreplay._remote.transfers import cancellable_sleep, run_in_threads
from mmreplay._util import system
from mmreplay._util.arguments import checked_path, whole_number
from mmreplay._util.id_runs import IdRuns
from mmreplay.errors import ArgumentError, ClosedError, DamagedError, NotFoundError, StorageError

_LOCK, _CROWDED = "lock", "crowded"  # The names of two files in the cache. See `DownloadCache`.
_ROOM_BYTE = 0  # This byte of the lock file is for making room. Each file has another, for its download.
DEFAULT_CACHE_BYTES = 20 << 30


# The cache


class DownloadCache:
    """A local folder of files from backups. All processes of one user share it, and keep it within a size.

    A file is named by its content, and gets that name only once it is whole. Whoever opens a file takes a
    shared `flock`, which lasts as long as any map of it. Only files that nobody holds are deleted, since
    deleting the others would free no space. So a process that finds no room unmaps its own files, and asks
    the others to do the same by touching the file `crowded`.

    Where a map does not keep its lock, as on macOS, a deleted file may still be mapped. There, every deletion
    asks all processes to unmap their files, which frees its space.

    Each handle has its own object of this class, which is safe between threads.
    """

    def __init__(self, path: str, most_bytes: int, unmap_chunks: Callable[[], None]) -> None:
        """Open the user's private folder inside `path`, which may itself be open to others.

        `unmap_chunks` unmaps the files that this handle has mapped.
        """
        self.path = os.path.join(path, f"user-{os.geteuid()}")
        self._most_bytes = most_bytes
        self._unmap_chunks = unmap_chunks
        with staging.system_calls(path):
            if self._make_folder():
                self._adopt_legacy_files(path)
        self._crowded_ns = self._read_crowded_ns()
        self._is_over_size = False

    def open(
        self,
        size_bytes: int,
        pieces: Sequence[Piece],
        download: Callable[[int], None],
        is_sparse: bool = False,
    ) -> int:
        """Return a descriptor of the file with that content.

        If the cache lacks the file, `download` gets the descriptor of a new one, and writes the pieces to it.
        If the file `is_sparse`, it leaves holes among them.
        """
        name = hashlib.sha256(repr((size_bytes, list(pieces))).encode()).hexdigest()
        path = os.path.join(self.path, name)
        with staging.system_calls(self.path):
            fd = _open_and_hold(path, size_bytes)
            if fd is None:
                with self._lock(1 + int(name[:14], 16)):  # The byte for this file comes after `_ROOM_BYTE`.
                    fd = _open_and_hold(path, size_bytes)  # Another process may have downloaded it meanwhile.
                    if fd is None:
                        used_bytes = sum(size for _, size in pieces)
                        fd = self._add(path, size_bytes, used_bytes, download, is_sparse)
            return fd

    def free_space(self) -> None:
        """Unmap this handle's files if another handle has asked for that, and shrink an overfull cache."""
        crowded_ns = self._read_crowded_ns()
        if crowded_ns != self._crowded_ns:
            self._crowded_ns = crowded_ns
            self._unmap_chunks()
        if self._is_over_size:
            self._unmap_chunks()
            with suppress(OSError), self._lock(_ROOM_BYTE):
                self._is_over_size = not self._make_room(0)

    def _make_folder(self) -> bool:
        """Create the folder if need be, and close it to other users. Return whether it is new.

        Raise `StorageError` if it belongs to another user.
        """
        is_new = not os.path.lexists(self.path)
        if is_new:
            staging.make_directories(os.path.dirname(self.path))
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
        status = os.lstat(self.path)
        if status.st_uid != os.geteuid():
            raise StorageError(
                EACCES, f"the cache {self.path} belongs to another user; choose another cache_dir"
            )
        if status.st_mode & 0o077:
            os.chmod(self.path, 0o700)
        return is_new

    def _adopt_legacy_files(self, folder: str) -> None:
        """Move the user's files in from the folder where release 2 kept them, which others could read."""
        for entry in list(os.scandir(folder)):
            with suppress(FileNotFoundError):
                if _is_cached(entry) and entry.stat().st_uid == os.geteuid():
                    os.rename(entry.path, os.path.join(self.path, entry.name))

    def _read_crowded_ns(self) -> int:
        """Return when a process last asked the others to unmap their files."""
        with suppress(OSError):
            return os.stat(os.path.join(self.path, _CROWDED)).st_mtime_ns
        return 0

    @contextmanager
    def _lock(self, byte: int) -> Iterator[None]:
        """Hold one byte of the cache's lock file, against all other threads and processes."""
        self._make_folder()  # The user may delete the folder at any time.
        with closing(core.LockFile(core.Directory(self.path), _LOCK, writable=True)) as lock:
            while not lock.try_lock_exclusive(byte, 1):  # A wait in the kernel would not heed Ctrl-C.
                cancellable_sleep(0.002)
            yield

    def _add(
        self, path: str, size_bytes: int, used_bytes: int, download: Callable[[int], None], is_sparse: bool
    ) -> int:
        """Download a file under a temporary name, rename it to `path`, and return its descriptor.

        Only its first `used_bytes` take space. The rest of its `size_bytes` is a hole.
        """
        # The name is random, since the lock keeps nobody out once the folder has been deleted.
        unfinished = f"{path}.{os.urandom(8).hex()}"
        fd = -1
        try:
            with self._lock(_ROOM_BYTE):
                if not self._make_room(used_bytes):
                    self._unmap_chunks()
                    if not self._make_room(used_bytes):
                        # The call needs the file now, so the cache stays too large until `free_space`.
                        Path(self.path, _CROWDED).touch()
                        self._is_over_size = True
                fd = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
                system.lock_shared(fd)
                if not is_sparse:
                    core.Directory(self.path).allocate(unfinished, max(used_bytes, 1))
            os.ftruncate(fd, size_bytes)
            download(fd)
            system.sync_file(fd)
            with suppress(FileNotFoundError):
                os.rename(unfinished, path)
        except BaseException:
            with suppress(OSError):
                os.close(fd)
                os.remove(unfinished)
            raise
        return fd

    def _make_room(self, needed_bytes: int) -> bool:
        """Delete files that nobody holds, least recently opened first. Return whether there is room now."""
        files = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):
                if _is_cached(entry):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_blocks * 512, entry.path))
        excess = needed_bytes + sum(size for _, size, _ in files) - self._most_bytes
        has_deleted = False
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            with suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as file:
                system.lock_exclusive_now(file.fileno())
                try:
                    os.remove(path)
                finally:
                    system.unlock(file.fileno())  # A child that was just forked would keep the lock.
                excess -= size
                has_deleted = True
        if has_deleted and not system.MAPS_KEEP_LOCKS:
            Path(self.path, _CROWDED).touch()
        return excess <= 0


def _is_cached(entry: os.DirEntry[str]) -> bool:
    """Return whether the entry is a cached file, whole or still being downloaded."""
    return bool(DIGEST.fullmatch(entry.name.partition(".")[0])) and entry.is_file(follow_symlinks=False)


def _open_and_hold(path: str, size_bytes: int) -> int | None:
    """Return a descriptor that keeps the file from deletion, or None if there is no file of that size."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    if os.fstat(fd).st_size != size_bytes:
        os.close(fd)
        return None
    system.lock_shared(fd)
    with suppress(OSError):
        os.utime(fd)  # `_make_room` goes by this time.
    return fd


# The backup as a directory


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

    file_system = 0  # It is on no local file system.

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
        # The documents come through the cache, so that a cached chunk can be read without a request.
        self._holes = HoleFinder.in_backup(manifest.files, lambda name: self.read(name, MAX_FILE_BYTES))
        # `_thread.failure` is the error that `open_chunk` has met in this thread. The kernel ignores a
        # failure while it looks ahead, so the error is kept here until the kernel calls `failure`.
        self._thread = threading.local()
        self._folders: dict[str, set[str]] = {}  # The names in each folder.
        for name in self._files:
            while name:
                name, last = posixpath.split(name)
                self._folders.setdefault(name or ".", set()).add(last)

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
            holes = self._holes.of(name)
            return self._cache.open(size_bytes, pieces, partial(self._download, pieces, holes), bool(holes))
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

    def _download(self, pieces: list[Piece], holes: IdRuns, fd: int) -> None:
        # Only the calling thread writes. After a Ctrl-C, the other threads may outlive the descriptor.
        def write(located: tuple[int, Piece], received: bytes) -> None:
            for offset, content in parts_to_write(received, located[0], holes):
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
