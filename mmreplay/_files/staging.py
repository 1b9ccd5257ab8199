"""Building a directory or file aside, so that it appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EEXIST, EINVAL, ENOENT, ENOLCK, ENOSYS, ENOTEMPTY, ENOTSUP, EOPNOTSUPP, EXDEV

from mmreplay._format.names import RUNTIME
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.retries import attempts
from mmreplay.errors import ArgumentError, DamagedError, Error, ExistsError, StorageError

_STAGE_NAME = re.compile(r"\.mmreplay-[0-9a-f]{16}\.partial")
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
    """With its parents, durably."""
    if not os.path.lexists(path):
        make_directories(parent := os.path.dirname(path))
        with system_calls(parent), suppress(FileExistsError):
            os.mkdir(path)
        core.Directory(parent).sync(["."])


@contextmanager
def stage(directory: str) -> Iterator[str]:
    """A free path in a hidden folder of `directory`. What lies there in the end is deleted.

    The folder is locked while it is in use, so the next stage there deletes those of dead processes. Only
    its owner can enter it, unless it lies in a buffer, whose own permissions guard it.
    """
    mode = 0o777 if os.path.basename(directory) == RUNTIME else 0o700
    make_directories(directory)
    sweep(directory)
    with system_calls(directory):
        for _ in attempts():
            os.mkdir(folder := _new_folder(directory), mode)
            try:
                lock = _claim(folder, if_no_locks=True)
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
    with suppress(OSError):
        for name in filter(_STAGE_NAME.fullmatch, os.listdir(directory)):
            folder = os.path.join(directory, name)
            with suppress(OSError):  # It may be another user's.
                lock = _claim(folder, if_no_locks=False)
                if lock is not None:
                    _delete(folder, lock)


def _claim(folder: str, if_no_locks: bool) -> core.LockFile | None:
    """The folder's lock, or None if another process has it or has swept it away.

    It is on a file, since NFS keeps the locks of a directory to one host.
    """
    try:
        if os.path.islink(folder):
            return None
        lock = core.LockFile(directory := core.Directory(folder), _STAGE_LOCK, True)
    except DamagedError:
        return None
    except StorageError as error:
        if not if_no_locks or error.errno not in (ENOLCK, ENOSYS, ENOTSUP, EOPNOTSUPP, EINVAL):
            raise
        return core.LockFile(directory, None, False)
    with suppress(FileNotFoundError):
        if lock.try_lock_exclusive(0, 1) and os.path.samestat(
            system.stat_open(lock), os.stat(f"{folder}/{_STAGE_LOCK}")
        ):
            return lock
    lock.close()
    return None


def _delete(folder: str, lock: core.LockFile) -> None:
    # Moved away first, so that an owner whom the lock has not protected finds it gone, and not half gone.
    with suppress(OSError):
        os.rename(folder, aside := _new_folder(os.path.dirname(folder)))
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


def sync_tree(path: str) -> None:
    def fail(error: OSError) -> None:
        raise error

    names = [path]
    with system_calls(path):
        for directory, folders, files in os.walk(path, onerror=fail) if os.path.isdir(path) else ():
            names += [os.path.join(directory, name) for name in (*folders, *files)]
    core.Directory(os.path.dirname(path)).sync(names)


def replace_file(staged: str, path: str) -> None:
    """Move a file that is staged and synced to its path, whatever is there, in one durable step."""
    os.replace(staged, path)
    core.Directory(os.path.dirname(path)).sync(["."])


def publish(staged: str, path: str, *, exchange: bool = False) -> None:
    """Move what is staged and synced to a path that is free, or swap the two, in one durable step."""
    if not os.path.exists(os.path.join(os.path.dirname(staged), _STAGE_LOCK)):
        raise StorageError(
            ENOENT, f"another process has deleted {staged} while it was being built; try again"
        )
    code = core.rename_or_exchange(staged, path, exchange)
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
    """Of two real paths. A URL is apart from all."""
    return (
        os.path.isabs(path)
        and os.path.isabs(directory)
        and os.path.commonpath([path, directory]) == directory
    )


def require_apart(one: str, other: str) -> None:
    """Refuse two real paths if either lies within the other."""
    if is_within(one, other) or is_within(other, one):
        raise ArgumentError(f"{one} and {other} are the same, or one lies in the other; keep them apart")
