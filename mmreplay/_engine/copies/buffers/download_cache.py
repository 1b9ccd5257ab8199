"""A local folder of files from backups, shared by all processes of one user, and kept within a size.

A file is named by its content, and is whole. Whoever opens one takes a shared `flock`, which lasts as long as
any map of it. Only files that nobody holds are deleted, since the others' space would not be freed. So a
process that finds no room lets go of its own maps, and by touching a file asks the others to do the same.

Where a map does not keep its lock, as on macOS, a deleted file may still be mapped. There, every deletion
asks all processes to let go, which frees its space.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from errno import EACCES
from pathlib import Path

from mmreplay._files import staging
from mmreplay._format.manifest import DIGEST, Piece
from mmreplay._kernel import core
from mmreplay._remote.transfers import cancellable_sleep
from mmreplay._util import system
from mmreplay.errors import StorageError

_LOCK, _CROWDED = "lock", "crowded"
_ROOM = 0  # The lock file's byte for making room. Each file has another, for its download.


class DownloadCache:
    """Safe between threads. `unmap_chunks` unmaps what this handle has mapped."""

    def __init__(self, path: str, most_bytes: int, unmap_chunks: Callable[[], None]) -> None:
        """The files lie in a private folder inside `path`, which may itself be open to others."""
        self.path = os.path.join(path, f"user-{os.geteuid()}")
        self._most_bytes, self._unmap_chunks = most_bytes, unmap_chunks
        with staging.system_calls(path):
            if self._make_folder():
                self._take_in(path)
        self._crowded_ns, self._is_over = self._time_of_crowding(), False

    def open(self, size_bytes: int, pieces: Sequence[Piece], fill: Callable[[int], None]) -> int:
        """A descriptor of the file. If it is not there, `fill` writes the pieces to one."""
        name = hashlib.sha256(repr((size_bytes, list(pieces))).encode()).hexdigest()
        path = os.path.join(self.path, name)
        with staging.system_calls(self.path):
            if (fd := _held(path, size_bytes)) is not None:
                return fd
            with self._turn(1 + int(name[:14], 16)):
                fd = _held(path, size_bytes)
                return (
                    self._add(path, size_bytes, sum(size for _, size in pieces), fill) if fd is None else fd
                )

    def run_upkeep(self) -> None:
        """Heed the others, and delete what was too much once its call has ended."""
        if (crowded_ns := self._time_of_crowding()) != self._crowded_ns:
            self._crowded_ns = crowded_ns
            self._unmap_chunks()
        if self._is_over:
            self._unmap_chunks()
            with suppress(OSError), self._turn(_ROOM):
                self._is_over = not self._make_room(0)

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

    def _take_in(self, folder: str) -> None:
        """Move in the user's files from where release 2 kept them, readable by all."""
        for entry in list(os.scandir(folder)):
            with suppress(FileNotFoundError):
                if _is_cached(entry) and entry.stat().st_uid == os.geteuid():
                    os.rename(entry.path, os.path.join(self.path, entry.name))

    def _time_of_crowding(self) -> int:
        with suppress(OSError):
            return os.stat(os.path.join(self.path, _CROWDED)).st_mtime_ns
        return 0

    @contextmanager
    def _turn(self, byte: int) -> Iterator[None]:
        self._make_folder()  # Its user may delete it at any time.
        lock = core.LockFile(core.Directory(self.path), _LOCK, True)
        try:
            while not lock.try_lock_exclusive(byte, 1):  # A wait in the kernel would not heed Ctrl-C.
                cancellable_sleep(0.002)
            yield
        finally:
            lock.close()

    def _add(self, path: str, size_bytes: int, used_bytes: int, fill: Callable[[int], None]) -> int:
        # A name of its own, since the lock keeps nobody out once the folder has been deleted.
        fd, partial = -1, f"{path}.{os.urandom(8).hex()}"
        try:
            with self._turn(_ROOM):
                if not self._make_room(used_bytes):
                    self._unmap_chunks()
                    if not self._make_room(used_bytes):
                        Path(self.path, _CROWDED).touch()
                        self._is_over = True
                fd = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
                system.lock_shared(fd)
                core.Directory(self.path).allocate(partial, max(used_bytes, 1))
            os.ftruncate(fd, size_bytes)
            fill(fd)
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
        """What was opened longest ago goes first."""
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
                excess, has_deleted = excess - size, True
        if has_deleted and not system.MAPS_KEEP_LOCKS:
            Path(self.path, _CROWDED).touch()
        return excess <= 0


def _is_cached(entry: os.DirEntry[str]) -> bool:
    """Return whether it is a cached file, whole or on its way."""
    return bool(DIGEST.fullmatch(entry.name.partition(".")[0])) and entry.is_file(follow_symlinks=False)


def _held(path: str, size_bytes: int) -> int | None:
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
