"""The locks on a buffer. Each is a lock on one byte of its lock file, and ends when its process dies.

| byte | mode | held by |
| --- | --- | --- |
| 0 | exclusive | whoever reads metadata in order to change it |
| 1 | shared | each writing handle whose `sync_every` promises safety from power cuts |
| 2 | exclusive | whoever is publishing a backup, and pruning the older ones |
| _VOUCHERS + task id | shared | each writing handle that has found the task's live cursor to be right |
| _HOSTS + host number | shared | each open handle; a restore that replaces the buffer takes them all |
| _COPIES + task id | exclusive | whoever is copying another task's missing steps into the task |
| _CONSUMERS + a hash | exclusive | whoever has the consumer of that name open |
| from 2**61 | shared | each writing handle, as its token for the append lock |
"""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from errno import EBUSY, EMLINK

from mmreplay._format.names import RUNTIME
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import StorageError, StorageWarning

LOCK_FILE = f"{RUNTIME}/lock"

_METADATA = 0
_DURABLE = 1
_BACKUP = 2
_VOUCHERS = 1 << 41
_HOSTS = 1 << 42
_HOST_COUNT = 1 << 32
_COPIES = 1 << 43
_CONSUMERS = 1 << 60


class Locks:
    """The locks of one handle. Its threads share them, so only one of those may take the metadata lock."""

    def __init__(self, directory: core.Directory, writable: bool) -> None:
        self._directory = directory
        self._vouched: set[int] = set()
        # Whether the lock file is missing. A reader cannot create it, and has no locks to look at until a
        # writer has done so.
        self.absent = not writable and not directory.has(LOCK_FILE, 0)
        self.file = core.LockFile(directory, None if self.absent else LOCK_FILE, writable)
        if not self.absent:
            self._claim_host()
        if writable and system.stat_open(self.file).st_nlink > 1:
            self.file.close()
            raise StorageError(
                EMLINK,
                f"{directory.path} shares its files with a copy that was made with hard links (cp -l, rsync "
                "--link-dest), so writing to either would damage the other. Open it in mode 'r', or copy it "
                "with `cp -a` and write to that copy",
            )
        if kind := system.NETWORK_FILE_SYSTEMS.get(directory.file_system):
            warnings.warn(
                f"{directory.path} is on a network file system ({kind}): one host at a time can open it, "
                "and it may be slow. Prefer a local disk",
                StorageWarning,
                stacklevel=2,
            )

    def _claim_host(self) -> None:
        """Mark the buffer as open on this host, and raise if it is open on another.

        Hosts do not share a page cache, so their memory maps of one file would drift apart.
        """
        ours = _HOSTS + system.host_number()
        self.file.lock_shared(ours)
        # The bytes of all other hosts, as (offset, length) before and after this host's byte.
        others = ((_HOSTS, ours - _HOSTS), (ours + 1, _HOSTS + _HOST_COUNT - ours - 1))
        if any(self.file.held_by_another(*span) for span in others):
            self.file.close()
            raise StorageError(
                EBUSY, f"{self._directory.path} is open on another host; close it there, or use a copy"
            )

    @contextmanager
    def metadata(self) -> Iterator[None]:
        """Hold the metadata lock, after waiting for any other handle that has it."""
        self.file.lock_exclusive(_METADATA)
        try:
            yield
        finally:
            self.file.release(_METADATA)

    def ask_for_durability(self) -> None:
        """Tell other handles that their commits must sync, for as long as this one is open."""
        self.file.lock_shared(_DURABLE)

    def another_needs_durability(self) -> bool:
        return self.file.held_by_another(_DURABLE)

    def vouch(self, task_id: int) -> None:
        """Tell other handles that the task's live cursor is right, for as long as this one is open."""
        self.file.lock_shared(_VOUCHERS + task_id)
        self._vouched.add(task_id)

    def is_vouched_for(self, task_id: int) -> bool:
        """Return whether a living writer knows that no power cut or copy has made the live cursor wrong."""
        if task_id in self._vouched:
            return True
        if self.absent and self._directory.has(LOCK_FILE, 0):
            self.file.open(LOCK_FILE, writable=False)
            self.absent = False
            self._claim_host()
        return self.file.held_by_another(_VOUCHERS + task_id)

    def claim_consumer(self, task_id: int, task_name: str, name: str) -> core.LockFile:
        """Lock a consumer's name until the file that is returned is closed. Raise if the name is locked.

        That file has a descriptor of its own, so the lock also keeps out the other threads of this process.
        The lock is for the task's id and name, since a drop frees the name and a rewind may free the id.
        """
        digest = hashlib.blake2b(ascii((task_id, task_name, name)).encode(), digest_size=7).digest()
        file = core.LockFile(self._directory, LOCK_FILE, writable=True)
        if not file.try_lock_exclusive(_CONSUMERS + int.from_bytes(digest, "little"), 1):
            file.close()
            raise StorageError(
                EBUSY,
                f"the consumer {name!r} of task {task_name!r} is held, here or elsewhere; close it there",
            )
        return file

    def copying(self, task_id: int) -> AbstractContextManager[None]:
        """Return a context that waits for other copies into the task, and keeps them out."""
        return _take_turn(self._directory, LOCK_FILE, _COPIES + task_id)

    def home(self) -> int:
        """Return a number that identifies these very files, and differs in any copy of the buffer.

        It is a hash of the lock file's inode and change time, and is 0 only if there is no lock file. A live
        cursor stores it as `home`, so that recovery can tell whether the buffer has been copied since.
        """
        if self.absent:
            return 0
        status = system.stat_open(self.file)
        return (status.st_ino * 1_000_003 + status.st_ctime_ns) % 2**62 + 1


def backing_up(directory: core.Directory, name: str | None) -> AbstractContextManager[None]:
    """Return a context that holds the backup lock in the file `name`. With None, it locks nothing."""
    return nullcontext() if name is None else _take_turn(directory, name, _BACKUP)


@contextmanager
def _take_turn(directory: core.Directory, name: str, byte: int) -> Iterator[None]:
    """Hold an exclusive lock through a descriptor of its own, so that threads take turns too."""
    with closing(core.LockFile(directory, name, writable=True)) as file:
        file.lock_exclusive(byte)
        yield


def try_lock_out_handles(file: core.LockFile) -> bool:
    """Return whether no handle is open. If none is, none can open until this file is closed."""
    return file.try_lock_exclusive(_HOSTS, _HOST_COUNT)
