"""All that the Python code asks of the operating system beyond POSIX. The kernel's is in `system.h`."""

import fcntl
import os
import sys
import zlib
from contextlib import suppress
from errno import EINVAL, ENOTSUP, ENOTTY

# By the magic numbers that statfs(2) gives.
NETWORK_FILE_SYSTEMS = {
    1: "not local",  # All that the kernel tells on macOS.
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

# On macOS, a `flock` ends with the file's last descriptor, even if the file is still mapped.
MAPS_KEEP_LOCKS = sys.platform == "linux"

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def lineage() -> int:
    """A number that differs between a process and each of its forked descendants."""
    return _forks << 32 | os.getpid()


def _boot_session() -> bytes:
    """Of macOS. Its host name will not do, since that changes with the network."""
    import ctypes

    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ctypes.CDLL(None).sysctlbyname(
        b"kern.bootsessionuuid", value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


_BOOT_SESSION = _boot_session() if sys.platform == "darwin" else b""


def host_number() -> int:
    """The same for all processes that share this kernel, in containers too."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return zlib.crc32(file.read())
    return zlib.crc32(_BOOT_SESSION or os.uname().nodename.encode())


def sync_file(fd: int) -> None:
    """Make a file's content outlast a power cut. The `fsync` of macOS leaves it in the drive's cache."""
    os.fsync(fd)
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (ENOTSUP, ENOTTY, EINVAL):  # A file system that lacks it has done its best.
                raise


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def most_maps() -> int | None:
    """How many memory maps a process may have, if that is known."""
    with suppress(OSError, ValueError), open("/proc/sys/vm/max_map_count", "rb") as file:
        return int(file.read())
    return None


def path_of(fd: int) -> str | None:
    """Where an open file or directory is now, if that is known."""
    with suppress(OSError):
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{fd}")
    return None
