"""Turning a staged buffer into one in its own place: snapshots, and the end of a restore."""

import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EBUSY, EXDEV

from mmreplay._engine.copies.buffers.capture import CapturedBuffer, capture, copy_file, tallied
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.durability.task_lifecycle import create_cursor
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import RUNTIME_DOCUMENT, BufferDirectory
from mmreplay._files import staging
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.names import INDEX, RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import decode_owner
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arguments import Progress
from mmreplay.errors import (
    DamagedError,
    FormatError,
    NotFoundError,
    StorageError,
    StorageWarning,
)

# A handle that was collected, or whose process was killed, takes a moment to let go.
_WAIT_FOR_CLOSING_S = 0.5


def snapshot(store: BufferStore, dest: str, rng_state: str, progress: Progress) -> None:
    store.check(writing=False)
    staging.require_apart(store.root.location(), dest)
    staging.require_absent(dest)
    staging.make_directories(parent := os.path.dirname(dest))
    with capture(store, rng_state, parent, progress) as captured, staging.stage(parent) as staged:
        # Renaming fails between mounts, even of one file system, and only trying tells.
        try:
            os.rename(captured.path, staged)
        except OSError as error:
            if error.errno != EXDEV:
                raise
            _copy(captured, staged, progress)
        settle(staged)
        staging.publish(staged, dest)


def _copy(captured: CapturedBuffer, path: str, progress: Progress) -> None:
    for file in tallied(captured.files, lambda file: file.used_bytes, progress):
        os.makedirs(os.path.dirname(target := os.path.join(path, file.name)), exist_ok=True)
        copy_file(os.path.join(captured.path, file.name), target, file.size_bytes, file.used_bytes)


def settle(path: str) -> None:
    """Give a staged buffer the runtime files of one that was closed, and sync it."""
    root = BufferDirectory(path, "r")
    try:
        root.make_directory(RUNTIME)
        root.directory.write([f"{RUNTIME}/{ZARR_JSON}", locks.LOCK_FILE], [RUNTIME_DOCUMENT, b""])
        for name, task_id in root.catalog().task_ids.items():
            create_cursor(root, root.record(name, task_id))
    finally:
        root.close()
    staging.sync_tree(path)


def check_source(store: BufferStore) -> None:
    """Opening works round lost steps, as it must in a copy. What replaces a buffer must be whole."""
    for name, task_id in store.root.catalog().task_ids.items():
        record = store.root.record(name, task_id)
        with warnings.catch_warnings(action="ignore", category=StorageWarning):
            log = store.log(name, task_id)
        for notes in log.metadata_in_use():
            notes.now()
        start, stop = log.bounds()
        if log.distrusted_cursor is not None and (stop < record.stop or start > record.oldest_id(stop)):
            raise DamagedError(f"task {name!r} in {store.root.path} has lost steps; see `mmreplay repair`")


def check_target(path: str, replace: bool) -> None:
    """Refuse now what `install` would refuse after all the copying."""
    if not replace:
        staging.require_absent(path, "pass replace=True (--replace) to put the restored buffer in its place")
    elif os.path.lexists(path):
        with _alone(path):
            pass


def install(staged: str, path: str, replace: bool) -> None:
    """What was at `path` ends up at `staged`."""
    settle(staged)
    if replace and os.path.lexists(path):
        with _alone(path):
            shutil.copymode(path, staged)
            staging.publish(staged, path, exchange=True)
    else:
        staging.publish(staged, path)


@contextmanager
def _alone(path: str) -> Iterator[None]:
    """No handle has the buffer open, and none can open it meanwhile."""
    _require_only_a_buffer(path)
    directory = core.Directory(path)
    with staging.system_calls(path):
        os.makedirs(os.path.join(path, RUNTIME), exist_ok=True)
    file = core.LockFile(directory, locks.LOCK_FILE, True)
    try:
        deadline = time.monotonic() + _WAIT_FOR_CLOSING_S
        while not (locks.try_lock_out_handles(file) and system.is_at(directory, path)):
            if time.monotonic() > deadline:
                raise StorageError(EBUSY, f"{path} is open, in this process or another; close it first")
            time.sleep(0.01)
        yield
    finally:
        file.close()


def _require_only_a_buffer(path: str) -> None:
    """A damaged buffer may be replaced, but nothing else, and nothing that somebody has put inside it."""
    try:
        root = BufferDirectory(path, "r")
    except NotFoundError:
        return  # It is empty.
    except DamagedError:
        ours = {RUNTIME, ZARR_JSON} if os.path.isdir(os.path.join(path, RUNTIME)) else set()
    else:
        try:
            ours = {RUNTIME, ZARR_JSON, *map(escape, root.catalog().task_ids)}
        finally:
            root.close()
    directory = core.Directory(path)
    for name in set(directory.names(".")) - ours - {"lost+found"}:
        document = directory.read(f"{name}/{ZARR_JSON}", MAX_DOCUMENT_BYTES) or b""
        if not (ours and (os.path.isdir(os.path.join(path, name, INDEX)) or _is_record(document))):
            raise FormatError(f"{path} holds {name!r}, which is no part of a buffer; move that away first")


def _is_record(content: bytes) -> bool:
    try:
        return bool(decode_owner(content, ""))
    except DamagedError:
        return False
