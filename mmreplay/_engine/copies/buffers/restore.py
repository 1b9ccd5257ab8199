"""Restoring a buffer from a snapshot or a backup.

The new buffer is built in a hidden folder beside its place, and is moved there in one step. With `replace`,
that step swaps it for the buffer that is there, so a crash leaves the old buffer or the new one.
"""

import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from errno import EAGAIN, EBUSY, ENOSPC

from mmreplay._engine.copies.buffers.capture import capture
from mmreplay._engine.copies.buffers.chunk_files import write_at
from mmreplay._engine.copies.buffers.holes import HoleFinder
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.snapshot import copy_checkpoints, finish_buffer
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._files import staging
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.manifest import Files, Piece, with_offsets
from mmreplay._format.names import CHECKPOINT, CHECKPOINTS, INDEX, RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import decode_owner
from mmreplay._kernel import core
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util import system
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.id_runs import IdRuns
from mmreplay.errors import DamagedError, FormatError, NotFoundError, StorageError, StorageWarning

# A handle that was collected, or whose process was killed, takes a moment to let go of the buffer.
_WAIT_FOR_CLOSING_S = 0.5


def restore_snapshot(source: str, path: str, replace: bool, progress: Progress) -> None:
    """Make the buffer at `path` a copy of the snapshot at `source`."""
    with closing(BufferStore(source, "r", sync_every_s=None)) as store:
        _check_target(path, replace)
        _require_whole(store)
        with capture(store, store.root.catalog().rng_state, os.path.dirname(path), progress) as captured:
            copy_checkpoints(store.root, captured.path)
            _install(captured.path, path, replace)


def restore_backup(
    repository: BackupRepository, number: int | None, path: str, replace: bool, progress: Progress
) -> None:
    """Make the buffer at `path` a copy of the backup with that number, or of the newest."""
    number, manifest = repository.find_manifest(number)
    _check_target(path, replace)
    # A backup may be a checkpoint. What that holds beside the buffer stays where it is.
    names = [name for name in manifest.files if name.partition("/")[0] != CHECKPOINT]
    with staging.stage(os.path.dirname(path)) as staged:
        download(repository, number, {name: manifest.files[name] for name in names}, staged, progress)
        _install(staged, path, replace)


def _require_whole(store: BufferStore) -> None:
    """Refuse a snapshot that has lost steps or metadata. Merely opening it would hide the loss."""
    for name, task_id in store.root.catalog().task_ids.items():
        record = store.root.record(name, task_id)
        with warnings.catch_warnings(action="ignore", category=StorageWarning):
            log = store.log(name, task_id)
        for reader in log.metadata_in_use():
            reader.now()  # This raises an error if the metadata is damaged.
        start, stop = log.bounds()
        if log.distrusted_cursor is not None and (stop < record.stop or start > record.oldest_id(stop)):
            raise DamagedError(f"task {name!r} in {store.root.path} has lost steps; see `mmreplay repair`")


def download(repository: BackupRepository, number: int, files: Files, path: str, progress: Progress) -> None:
    """Write files of the backup with that number into a new directory. A repeated piece is fetched once."""
    used_bytes = {name: sum(size for _, size in pieces) for name, (_, pieces) in files.items()}
    total_bytes = sum(used_bytes.values())
    holes = HoleFinder.in_backup(files, lambda name: b"".join(map(repository.get, files[name][1])))
    least_bytes = total_bytes - sum(holes.of(name).count(0, used) for name, used in used_bytes.items())
    os.mkdir(path)
    free_bytes = shutil.disk_usage(path).free
    if least_bytes > free_bytes:
        raise StorageError(
            ENOSPC, f"the backup holds at least {least_bytes} bytes, and the disk has {free_bytes} free"
        )
    targets: dict[Piece, list[tuple[str, int, IdRuns]]] = {}  # Each piece's files, offsets there, and holes.
    for name, (size_bytes, pieces) in files.items():
        file = os.path.join(path, name)
        os.makedirs(os.path.dirname(file), exist_ok=True)
        with open(file, "xb") as opened:
            opened.truncate(size_bytes)
        own_holes = holes.of(name)
        for offset, piece in with_offsets(pieces):
            targets.setdefault(piece, []).append((file, offset, own_holes))

    def receive(piece: Piece) -> int:
        """Write a piece wherever it occurs, and return how many bytes that makes."""
        content = repository.get(piece)
        for file, offset, own_holes in targets[piece]:
            with open(file, "r+b") as opened:
                write_at(opened, offset, content, own_holes)
        return len(content) * len(targets[piece])

    advance = progress_counter(progress, total_bytes)
    try:
        run_in_threads(receive, targets, lambda _, size: advance(size), repository.threads)
    except DamagedError:
        if number not in repository.numbers_to_read():
            raise StorageError(
                EAGAIN, f"newer backups displaced number {number} meanwhile; try again"
            ) from None
        raise


def _check_target(path: str, replace: bool) -> None:
    """Refuse now what `_install` would refuse after all the copying."""
    if not replace:
        staging.require_absent(path, "pass replace=True (--replace) to put the restored buffer in its place")
    elif os.path.lexists(path):
        with _lock_out_handles(path):
            pass


def _install(staged: str, path: str, replace: bool) -> None:
    """Move the staged buffer to `path`. A buffer that it replaces ends up at `staged`."""
    finish_buffer(staged)
    if replace and os.path.lexists(path):
        with _lock_out_handles(path):
            shutil.copymode(path, staged)
            staging.publish(staged, path, exchange=True)
    else:
        staging.publish(staged, path)


@contextmanager
def _lock_out_handles(path: str) -> Iterator[None]:
    """Keep every process from opening the buffer. Raise an error if one has it open."""
    _require_only_a_buffer(path)
    directory = core.Directory(path)
    with staging.system_calls(path):
        os.makedirs(os.path.join(path, RUNTIME), exist_ok=True)
    with closing(core.LockFile(directory, locks.LOCK_FILE, writable=True)) as file:
        deadline = time.monotonic() + _WAIT_FOR_CLOSING_S
        while not (locks.try_lock_out_handles(file) and system.is_at(directory, path)):
            if time.monotonic() > deadline:
                raise StorageError(EBUSY, f"{path} is open, in this process or another; close it first")
            time.sleep(0.01)
        yield


def _require_only_a_buffer(path: str) -> None:
    """Refuse to replace a directory that holds anything but a buffer. That buffer may be damaged."""
    try:
        root = BufferDirectory(path, "r")
    except NotFoundError:
        return  # The directory is empty.
    except DamagedError:  # With the catalog lost, a task is recognised by its index or its record, below.
        ours = {RUNTIME, CHECKPOINTS, ZARR_JSON} if os.path.isdir(os.path.join(path, RUNTIME)) else set()
    else:
        with closing(root):
            ours = {RUNTIME, CHECKPOINTS, ZARR_JSON, *map(escape, root.catalog().task_ids)}
    directory = core.Directory(path)
    for name in set(directory.names(".")) - ours - {"lost+found"}:
        document = directory.read(f"{name}/{ZARR_JSON}", MAX_DOCUMENT_BYTES) or b""
        is_task = os.path.isdir(os.path.join(path, name, INDEX)) or _is_record(document)
        if not (ours and is_task):
            raise FormatError(f"{path} holds {name!r}, which is no part of a buffer; move that away first")


def _is_record(content: bytes) -> bool:
    try:
        return bool(decode_owner(content, ""))
    except DamagedError:
        return False
