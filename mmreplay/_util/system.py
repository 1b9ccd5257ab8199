"""The seam between the package's Python code and the operating system.

Every call that Python does not offer on all systems is made here: file names relative to an open directory,
file locks, fork hooks, and questions about the machine. No other module uses `dir_fd`, `fcntl` or
`os.register_at_fork`, and ruff and `tests/util/test_system.py` check that. The kernel has a seam of its own,
`system.h`.

The functions raise plain `OSError`s, which their callers turn into the package's errors.
"""

import fcntl
import os
import shutil
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from errno import EINVAL, ENOTSUP, ENOTTY
from typing import Protocol

from mmreplay.errors import ArgumentError

# The keys are the magic numbers that statfs(2) reports.
NETWORK_FILE_SYSTEMS = {
    1: "not local",  # On macOS, the kernel tells only whether a file system is local.
    0x6969: "NFS",
    0x517B: "SMB",
    0xFF534D42: "CIFS",
    0xFE534D42: "SMB",
    0x0BD00BD0: "Lustre",
    0x47504653: "GPFS",
    0x19830326: "BeeGFS",
    0x00C36400: "CephFS",
    0x01021997: "9p",
    0x5346414F: "AFS",
    0x6B414653: "AFS",
    0xAAD7AAEA: "PanFS",
    0x18031977: "WekaFS",
    0x65735546: "FUSE",
}
OVERLAY_FILE_SYSTEM = 0x794C7630
_FICLONE = 0x40049409

# On macOS, a `flock` ends with the file's last descriptor, even if the file is still mapped.
MAPS_KEEP_LOCKS = sys.platform == "linux"

MOST_THREADS = 64
_USUAL_THREADS = 8  # Copying is limited by the memory's bandwidth, which a few cores use up.


# Open files, and names inside an open directory
#
# A buffer's files are named relative to its open directory. So a handle goes on working after the directory
# is renamed, and never reaches into another buffer that has taken its path.


class OpenFile(Protocol):
    """An open file or directory, such as the kernel's `LockFile` or `Directory`."""

    @property
    def fd(self) -> int:
        """The file descriptor."""


def stat_open(file: OpenFile) -> os.stat_result:
    return os.fstat(file.fd)


def is_at(file: OpenFile, path: str) -> bool:
    """Return whether `path` leads to this open file or directory."""
    try:
        return os.path.samestat(stat_open(file), os.stat(path))
    except OSError:
        return False


def path_of(file: OpenFile) -> str | None:
    """Return the present path of an open file or directory, or None if the system does not tell."""
    with suppress(OSError):
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(file.fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{file.fd}")
    return None


def open_in(directory: OpenFile, name: str, flags: int) -> int:
    """Open a file and return its descriptor.

    A FIFO in the file's place does not hang the call, and a symbolic link does not redirect a write.
    """
    if flags & (os.O_WRONLY | os.O_RDWR):
        flags |= os.O_NOFOLLOW
    return os.open(name, flags | os.O_NONBLOCK, dir_fd=directory.fd)


def stat_in(directory: OpenFile, name: str, *, follow_symlinks: bool = True) -> os.stat_result:
    return os.stat(name, dir_fd=directory.fd, follow_symlinks=follow_symlinks)


def exists_in(directory: OpenFile, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=directory.fd)


def unlink_in(directory: OpenFile, name: str) -> None:
    os.unlink(name, dir_fd=directory.fd)


def mkdir_in(directory: OpenFile, name: str) -> None:
    os.mkdir(name, dir_fd=directory.fd)


def rmdir_in(directory: OpenFile, name: str) -> None:
    os.rmdir(name, dir_fd=directory.fd)


def rmtree_in(directory: OpenFile, name: str) -> None:
    shutil.rmtree(name, dir_fd=directory.fd)


def is_same_file_in(one: OpenFile, other: OpenFile, name: str) -> bool:
    """Return whether two directories have the same file under that name, by a hard link."""
    return os.path.samestat(stat_in(one, name), stat_in(other, name))


def disk_bytes_in(directory: OpenFile, name: str) -> int:
    """Return the disk space that a subdirectory takes. A file counts once, however many links it has there.

    Files may vanish meanwhile.
    """
    blocks = {}
    for _, _, files, fd in os.fwalk(name, dir_fd=directory.fd):
        for file in (".", *files):
            with suppress(FileNotFoundError):
                status = os.stat(file, dir_fd=fd, follow_symlinks=False)
                blocks[status.st_dev, status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def sync_file(fd: int) -> None:
    """Make a file's content outlast a power cut. The `fsync` of macOS leaves it in the drive's cache."""
    os.fsync(fd)
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (ENOTSUP, ENOTTY, EINVAL):  # A file system that lacks it has done its best.
                raise


def clone_file(source_fd: int, target_fd: int) -> bool:
    """Make the target a copy that shares the source's blocks (a reflink). Return whether that is possible."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.ioctl(target_fd, _FICLONE, source_fd)
            return True
    return False


# Locks on whole files. The system releases them when their holder dies.


def lock_shared(fd: int) -> None:
    """Wait for a shared lock. It belongs to the open file, so a forked child holds it too."""
    fcntl.flock(fd, fcntl.LOCK_SH)


def lock_exclusive_now(fd: int) -> None:
    """Take an exclusive lock on the open file, or raise `BlockingIOError` if it is locked elsewhere."""
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def unlock(fd: int) -> None:
    """Release the lock that `lock_shared` or `lock_exclusive_now` took."""
    fcntl.flock(fd, fcntl.LOCK_UN)


def lock_for_process(fd: int) -> None:
    """Wait for an exclusive lock that belongs to this process. It also excludes forks that share `fd`."""
    fcntl.lockf(fd, fcntl.LOCK_EX)


def unlock_for_process(fd: int) -> None:
    fcntl.lockf(fd, fcntl.LOCK_UN)


# Forks


def on_fork(**hooks: Callable[[], object]) -> None:
    """Register functions to run `before` each fork, `after_in_parent` or `after_in_child`."""
    os.register_at_fork(**hooks)


_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


on_fork(after_in_child=_count_fork)


LocksByProcess = dict[int, "threading.RLock"]


def own_lock(locks: LocksByProcess) -> "threading.RLock":
    """Return this process's lock. A forked child gets a new one, since its parent's may have been held."""
    key = lineage()
    return locks.get(key) or locks.setdefault(key, threading.RLock())


def lineage() -> int:
    """Return a number that differs between a process and each of its forked descendants.

    The pid alone would not do, since a descendant can get the pid of an ancestor that has ended.
    """
    return _forks << 32 | os.getpid()


# The machine


def _macos_boot_session() -> bytes:
    """Return the UUID of this boot. The host name would not do, since it changes with the network."""
    import ctypes

    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(64)
    sysctl = ctypes.CDLL(None).sysctlbyname
    sysctl(b"kern.bootsessionuuid", value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


_BOOT_SESSION = _macos_boot_session() if sys.platform == "darwin" else b""


def host_number() -> int:
    """Return a number that is the same for all processes on one running system, in containers too."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return zlib.crc32(file.read())
    return zlib.crc32(_BOOT_SESSION or os.uname().nodename.encode())


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def most_maps() -> int | None:
    """Return how many memory maps a process may have, or None if the system does not tell."""
    with suppress(OSError, ValueError), open("/proc/sys/vm/max_map_count", "rb") as file:
        return int(file.read())
    return None


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_limit() -> int:
    """Return how many threads one call may use, counting the caller's own.

    The environment is read at each call, since a launcher may set it after this module is imported. Raise
    `ArgumentError` if `MMREPLAY_NUM_THREADS` has a wrong value.
    """
    if setting := os.environ.get("MMREPLAY_NUM_THREADS", "").strip():
        if not 1 <= _count_or_zero(setting) <= MOST_THREADS:
            raise ArgumentError(f"MMREPLAY_NUM_THREADS must be from 1 to {MOST_THREADS}, not {setting!r:.60}")
        return int(setting)
    # OpenMP takes a list of counts, one for each depth of nesting. A malformed one is ignored here.
    openmp_threads = _count_or_zero(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip())
    return min(openmp_threads or _USUAL_THREADS, _USUAL_THREADS, usable_cores())


def _count_or_zero(text: str) -> int:
    """Return the number in the text, or 0 if it is none or is absurdly long."""
    return int(text) if text.isdecimal() and len(text) < 9 else 0
