"""Checkpoints at a backup's URL. Each is a backup whose files include its record and the user's files."""

import json
import os
import tempfile
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from mmreplay._engine.copies.buffers.backup import claim, require_own_place, send_capture
from mmreplay._engine.copies.buffers.capture import CapturedBuffer, CapturedFile, capture
from mmreplay._engine.copies.buffers.chunk_files import link_checkpoint, link_or_copy
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.restore import download
from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.copies.checkpoints.integrity import write_stamps
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._files import staging
from mmreplay._format.catalog import Catalog
from mmreplay._format.checkpoint import USER_FILES, CheckpointRecord, is_undo, record_name
from mmreplay._format.manifest import LARGEST_PIECE_BYTES, Manifest
from mmreplay._format.names import CHECKPOINT
from mmreplay._kernel import core
from mmreplay.errors import DamagedError, NotFoundError


class RemoteCheckpoint(NamedTuple):
    """A checkpoint in a repository, where it is the backup with that number."""

    id: str
    number: int
    manifest: Manifest


def list_remote(repository: BackupRepository) -> dict[str, RemoteCheckpoint]:
    """Return a repository's checkpoints by id. Raise `DamagedError` if the newest may be damaged."""
    found: dict[str, RemoteCheckpoint] = {}
    for number in reversed(repository.numbers_to_read()):
        try:
            manifest = repository.manifest(number)
        except NotFoundError:
            continue  # It was displaced meanwhile.
        except DamagedError:
            if not found:
                raise
            continue
        if checkpoint_id := manifest.checkpoint_id:
            found.setdefault(checkpoint_id, RemoteCheckpoint(checkpoint_id, number, manifest))
    return found


def read_remote_record(repository: BackupRepository, remote: RemoteCheckpoint) -> CheckpointRecord:
    name = record_name(remote.id)
    content = b"".join(map(repository.get, remote.manifest.files[name][1]))
    return CheckpointRecord.decode(content, remote.id, f"{repository.name}/{name}")


# Sending


def send_checkpoint(
    root: BufferDirectory, path: str, record: CheckpointRecord, repository: BackupRepository
) -> None:
    """Send the checkpoint at `path`, which nobody may prune meanwhile, and remove those it displaces."""
    require_own_place(root, repository)
    newest_before = claim(repository, record.buffer_uid)
    sizes = {f"{USER_FILES}/{name}": size for name, (size, _) in record.files.contents.items()}
    sizes[record_name(record.id)] = os.path.getsize(os.path.join(path, record_name(record.id)))
    # A model changes throughout, so its file is cut into the largest pieces, as the end of a long array is.
    own_files = [CapturedFile(name, size, size, 32 * LARGEST_PIECE_BYTES) for name, size in sizes.items()]
    with ExitStack() as stack:
        if record.has_steps:
            source = stack.enter_context(closing(BufferStore(path, "r", sync_every_s=None)))
            rng_state = json.dumps(record.state.rng_state)
            beside = os.path.dirname(path)
            buffer = stack.enter_context(
                capture(source, rng_state, beside, lambda *_: None, is_only_read=True, related=root.directory)
            )
            link_or_copy(core.Directory(path), dict.fromkeys(sizes), buffer.path)
        else:
            buffer = CapturedBuffer(path, Catalog(record.buffer_uid), [], record.taken_ns)
        captured = CapturedBuffer(buffer.path, buffer.catalog, buffer.files + own_files, record.taken_ns)
        send_capture(root, captured, repository, record.keep, newest_before, lambda *_: None, record.spared)


def send_missing_checkpoints(store: BufferStore, repository: BackupRepository) -> None:
    """Send those of the buffer's checkpoints that the repository lacks, except the undos."""
    root = store.root
    present = list_remote(repository)
    for checkpoint_id in root.checkpoint_ids():
        if checkpoint_id not in present and not is_undo(checkpoint_id):
            with folder.stage_in(root) if root.writable else staging.stage(tempfile.gettempdir()) as path:
                with suppress(NotFoundError):
                    link_checkpoint(root.checkpoint_path(checkpoint_id), path)
                if checkpoint_id in root.checkpoint_ids():  # Otherwise it was pruned meanwhile.
                    send_checkpoint(root, path, folder.read_record(path, checkpoint_id), repository)


# Fetching


def fetch_checkpoint(
    store: BufferStore, repository: BackupRepository, remote: RemoteCheckpoint, replaces: bool
) -> None:
    """Download a checkpoint into the buffer's folder of them.

    One that has its id goes only if this `replaces` it. Another process may have just fetched it to rewind.
    """
    with folder.stage_in(store.root) as path:
        download(repository, remote.number, remote.manifest.files, path, lambda *_: None)
        _make_user_folders(path, remote.id)
        with closing(BufferDirectory(path, "r")) as fetched:
            tasks = [fetched.record(name, task_id) for name, task_id in fetched.catalog().task_ids.items()]
        write_stamps(path, tasks, {})
        if replaces:
            folder.remove(store, lambda ids: {remote.id}.intersection(ids))
        folder.publish(store, path, remote.id)


def fetch_user_files(repository: BackupRepository, remote: RemoteCheckpoint, path: str) -> None:
    """Download a checkpoint without its steps into a new folder."""
    files = {name: file for name, file in remote.manifest.files.items() if name.startswith(f"{CHECKPOINT}/")}
    download(repository, remote.number, files, path, lambda *_: None)
    _make_user_folders(path, remote.id)


def _make_user_folders(path: str, checkpoint_id: str) -> None:
    """Create the user's empty folders, which a manifest cannot list."""
    for name in folder.read_record(path, checkpoint_id).files.folders:
        os.makedirs(os.path.join(path, USER_FILES, name), exist_ok=True)
