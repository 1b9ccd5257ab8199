"""Building a directory or file aside, so that it appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EEXIST, EINVAL, ENOENT, ENOLCK, ENOSYS, ENOTEMPTY, ENOTSUP, EOPNOTSUPP, EXDEV
from pathlib import PurePath

from mmreplay._format.names import RUNTIME
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.retries import attempts
from mmreplay.errors import ArgumentError, DamagedError, Error, ExistsError, StorageError

_STAGE_NAME = re.compile(r"\.mmreplay-[0-9a-f]{16}\.partial")  # The names that `_new_folder` gives.
_STAGE_LOCK = "lock"


@contextmanager
def system_calls(directory: str) -> Iterator[None]:
    """Raise the failures of `os` functions as our own errors. Relative names are in `directory`."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        name = error.filename if isinstance(error.filename, str) else ""
        path = os.path.join(directory, name) if name else directory
        raise StorageError(error.errno, f"{error.strerror or error}: {path}") from error


def make_directories(path: str) -> None:
    """Create a directory and its missing parents, and sync the entry of each."""
    if not os.path.lexists(path):
        parent = os.path.dirname(path)
        make_directories(parent)
        with system_calls(parent), suppress(FileExistsError):
            os.mkdir(path)
        core.Directory(parent).sync(["."])


@contextmanager
def stage(directory: str) -> Iterator[str]:
    """Yield a free path in a hidden folder of `directory`, and afterwards delete whatever still lies there.

    The folder is locked while it is in use. Unlocked ones were left by dead processes, and are deleted first.
    Only its owner can enter the folder, unless it lies in a buffer, whose own permissions guard it.
    """
    mode = 0o777 if os.path.basename(directory) == RUNTIME else 0o700
    make_directories(directory)
    sweep(directory)
    with system_calls(directory):
        for _ in attempts():
            folder = _new_folder(directory)
            os.mkdir(folder, mode)
            try:
                lock = _claim(folder, allows_no_lock=True)
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            if lock is not None:
                try:
                    yield os.path.join(folder, "staged")
                finally:
                    _delete(folder, lock)
                return
        raise StorageError(f"other processes keep deleting the folder that this one makes in {directory}")


def sweep(directory: str) -> None:
    """Delete the hidden folders that dead processes have left in the directory."""
    with suppress(OSError):
        for name in filter(_STAGE_NAME.fullmatch, os.listdir(directory)):
            folder = os.path.join(directory, name)
            with suppress(OSError):  # It may be another user's.
                lock = _claim(folder, allows_no_lock=False)
                if lock is not None:
                    _delete(folder, lock)


def _claim(folder: str, allows_no_lock: bool) -> core.LockFile | None:
    """Take and return the folder's lock, or None if another process has it or has swept the folder away.

    The lock is on a file, since NFS keeps the locks of a directory to one host. If the file system has no
    locks, raise an error, or with `allows_no_lock` return a lock that holds nothing.
    """
    try:
        if os.path.islink(folder):
            return None
        directory = core.Directory(folder)
        lock = core.LockFile(directory, _STAGE_LOCK, writable=True)
    except DamagedError:
        return None
    except StorageError as error:
        if not allows_no_lock or error.errno not in (ENOLCK, ENOSYS, ENOTSUP, EOPNOTSUPP, EINVAL):
            raise
        return core.LockFile(directory, name=None, writable=False)
    with suppress(FileNotFoundError):
        is_locked = lock.try_lock_exclusive(0, 1)
        if is_locked and os.path.samestat(system.stat_open(lock), os.stat(f"{folder}/{_STAGE_LOCK}")):
            return lock
    lock.close()
    return None


def _delete(folder: str, lock: core.LockFile) -> None:
    """Delete a hidden folder, and close its lock."""
    # The folder is renamed first. If its owner is alive although the lock was free, that owner then finds it
    # gone, and cannot publish half of it.
    with suppress(OSError):
        aside = _new_folder(os.path.dirname(folder))
        os.rename(folder, aside)
        folder = aside
    shutil.rmtree(folder, ignore_errors=True)
    lock.close()
    with suppress(OSError):
        os.rmdir(folder)  # NFS keeps a file for as long as it is open.


def _new_folder(directory: str) -> str:
    return os.path.join(directory, f".mmreplay-{os.urandom(8).hex()}.partial")


def require_absent(path: str, remedy: str = "choose a new path") -> None:
    if os.path.lexists(path):
        raise ExistsError(EEXIST, f"{path} exists already; {remedy}")


def sync_tree(path: str, *, skips_linked: bool = False) -> None:
    """Sync a file, or a directory with everything in it.

    With `skips_linked`, the files that have another hard link are known to be durable. Each sync would cost
    a wait for the disk even so.
    """

    def fail(error: OSError) -> None:
        raise error

    names = [path]
    with system_calls(path):
        for directory, folders, files in os.walk(path, onerror=fail) if os.path.isdir(path) else ():
            paths = [os.path.join(directory, name) for name in files]
            names += [os.path.join(directory, name) for name in folders]
            names += [file for file in paths if not skips_linked or os.lstat(file).st_nlink == 1]
    core.Directory(os.path.dirname(path)).sync(names)


def replace_file(staged: str, path: str) -> None:
    """Move a file that is staged and synced to its path, whatever is there, in one durable step."""
    os.replace(staged, path)
    core.Directory(os.path.dirname(path)).sync(["."])


def publish(staged: str, path: str, *, exchange: bool = False) -> None:
    """Move what is staged and synced to a path that is free, in one durable step.

    `staged` must come from `stage`. Raise `ExistsError` if `path` is taken. With `exchange`, swap the two
    instead, or raise `StorageError` if the file system cannot.
    """
    if not os.path.exists(os.path.join(os.path.dirname(staged), _STAGE_LOCK)):
        raise StorageError(
            ENOENT, f"another process has deleted {staged} while it was being built; try again"
        )
    code = core.rename_or_exchange(staged, path, exchange)
    # These codes say that the file system lacks this kind of rename. A plain one will do, except for a swap.
    if code in (EINVAL, ENOSYS, ENOTSUP, EOPNOTSUPP) or (exchange and code == EXDEV):
        if exchange:
            raise StorageError(
                code, f"the file system of {path} cannot replace it in one step; move it away first"
            )
        require_absent(path)
        with system_calls(path):
            os.rename(staged, path)
    elif code:
        if code in (EEXIST, ENOTEMPTY):
            require_absent(path)
        raise StorageError(code, f"{os.strerror(code)}: {path}")
    core.Directory(os.path.dirname(path)).sync(["."])


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or lies below it. Both are real paths; a URL gives False."""
    return os.path.isabs(path) and PurePath(path).is_relative_to(directory)


def require_apart(one: str, other: str) -> None:
    """Refuse two real paths if either lies within the other."""
    if is_within(one, other) or is_within(other, one):
        raise ArgumentError(f"{one} and {other} are the same, or one lies in the other; keep them apart")
