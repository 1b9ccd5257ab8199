"""A local folder of files from backups. All processes of one user share it, and keep it within a size.

A file is named by its content, and gets that name only once it is whole. Whoever opens a file takes a shared
`flock`, which lasts as long as any map of it. Only files that nobody holds are deleted, since deleting the
others would free no space. So a process that finds no room unmaps its own files, and asks the others to do
the same by touching the file `crowded`.

Where a map does not keep its lock, as on macOS, a deleted file may still be mapped. There, every deletion
asks all processes to unmap their files, which frees its space.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from errno import EACCES
from pathlib import Path

from mmreplay._files import staging
from mmreplay._format.manifest import DIGEST, Piece
from mmreplay._kernel import core
from mmreplay._remote.transfers import cancellable_sleep
from mmreplay._util import system
from mmreplay.errors import StorageError

_LOCK, _CROWDED = "lock", "crowded"
_ROOM_BYTE = 0  # This byte of the lock file is for making room. Each file has another, for its download.


class DownloadCache:
    """One handle's access to the cache. It is safe between threads."""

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

    def open(self, size_bytes: int, pieces: Sequence[Piece], download: Callable[[int], None]) -> int:
        """Return a descriptor of the file with that content.

        If the cache lacks the file, `download` gets the descriptor of a new one, and writes the pieces to it.
        """
        name = hashlib.sha256(repr((size_bytes, list(pieces))).encode()).hexdigest()
        path = os.path.join(self.path, name)
        with staging.system_calls(self.path):
            fd = _open_and_hold(path, size_bytes)
            if fd is not None:
                return fd
            with self._lock(1 + int(name[:14], 16)):
                fd = _open_and_hold(path, size_bytes)  # Another process may have downloaded it meanwhile.
                if fd is not None:
                    return fd
                return self._add(path, size_bytes, sum(size for _, size in pieces), download)

    def free_space(self) -> None:
        """Unmap this handle's files if another has asked for that.

        Shrink the cache if a call overfilled it.
        """
        crowded_ns = self._read_crowded_ns()
        if crowded_ns != self._crowded_ns:
            self._crowded_ns = crowded_ns
            self._unmap_chunks()
        if self._is_over_size:
            self._unmap_chunks()
            with suppress(OSError), self._lock(_ROOM_BYTE):
                self._is_over_size = not self._make_room(0)

    def _make_folder(self) -> bool:
        """Make sure of a folder that only this user can enter, and return whether it is new."""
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

    def _add(self, path: str, size_bytes: int, used_bytes: int, download: Callable[[int], None]) -> int:
        """Download a file under a temporary name, rename it to `path`, and return its descriptor."""
        # The name is random, since the lock keeps nobody out once the folder has been deleted.
        partial = f"{path}.{os.urandom(8).hex()}"
        fd = -1
        try:
            with self._lock(_ROOM_BYTE):
                if not self._make_room(used_bytes):
                    self._unmap_chunks()
                    if not self._make_room(used_bytes):
                        # The call needs the file now, so the cache stays too large until `free_space`.
                        Path(self.path, _CROWDED).touch()
                        self._is_over_size = True
                fd = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
                system.lock_shared(fd)
                core.Directory(self.path).allocate(partial, max(used_bytes, 1))
            os.ftruncate(fd, size_bytes)
            download(fd)
            system.sync_file(fd)
            with suppress(FileNotFoundError):
                os.rename(partial, path)
        except BaseException:
            with suppress(OSError):
                os.close(fd)
                os.remove(partial)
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
                    system.unlock(file.fileno())  # A child that was forked just now would keep it.
                excess -= size
                has_deleted = True
        if has_deleted and not system.MAPS_KEEP_LOCKS:
            Path(self.path, _CROWDED).touch()
        return excess <= 0


def _is_cached(entry: os.DirEntry[str]) -> bool:
    """Return whether it is a cached file, whole or still being downloaded."""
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
        os.utime(fd)
    return fd
