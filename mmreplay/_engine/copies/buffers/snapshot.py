"""Making a snapshot, which is a capture that gets runtime files, is synced and is then renamed."""

import os
import shutil
from contextlib import closing
from errno import EXDEV

from mmreplay._engine.copies.buffers.capture import CapturedBuffer, capture
from mmreplay._engine.copies.buffers.chunk_files import copy_ranges, link_checkpoint
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.durability.task_creation import create_cursor
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import RUNTIME_DOCUMENT, BufferDirectory
from mmreplay._files import staging
from mmreplay._format.names import CHECKPOINTS, RUNTIME, ZARR_JSON
from mmreplay._kernel import core
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay.errors import NotFoundError


def make_snapshot(
    store: BufferStore, dest: str, rng_state: str, progress: Progress, with_checkpoints: bool
) -> None:
    """Copy the buffer to `dest`, where it appears whole or not at all.

    `rng_state` goes into its catalog.
    """
    store.check(writing=False)
    staging.require_apart(store.root.location(), dest)
    staging.require_absent(dest)
    parent = os.path.dirname(dest)
    staging.make_directories(parent)
    with capture(store, rng_state, parent, progress) as captured, staging.stage(parent) as staged:
        # Renaming fails between mounts, even of one file system, and only trying tells.
        try:
            os.rename(captured.path, staged)
        except OSError as error:
            if error.errno != EXDEV:
                raise
            _copy_files(captured, staged, progress)
        if with_checkpoints:
            copy_checkpoints(store.root, staged)
        finish_buffer(staged, skips_linked=store.root.writable)  # A writer has committed what it links.
        staging.publish(staged, dest)


def _copy_files(captured: CapturedBuffer, path: str, progress: Progress) -> None:
    advance = progress_counter(progress, sum(file.used_bytes for file in captured.files))
    for file in captured.files:
        target = os.path.join(path, file.name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(os.path.join(captured.path, file.name), "rb") as source:
            copy_ranges(source, target, file.size_bytes, [(0, file.used_bytes)], file.holes)
        advance(file.used_bytes)


def copy_checkpoints(root: BufferDirectory, path: str) -> None:
    """Give the staged buffer at `path` the checkpoints of another. Those pruned meanwhile are left out."""
    for checkpoint_id in root.checkpoint_ids():
        target = os.path.join(path, CHECKPOINTS, checkpoint_id)
        os.makedirs(target)
        core.Directory(path).write([f"{CHECKPOINTS}/{ZARR_JSON}"], [RUNTIME_DOCUMENT])
        try:
            link_checkpoint(root.checkpoint_path(checkpoint_id), target)
        except NotFoundError:
            shutil.rmtree(target)


def finish_buffer(path: str, home: int = 0, *, skips_linked: bool = False) -> None:
    """Give a staged buffer the runtime files of one that was closed, and sync all its files.

    Its live cursors get that `home`, if they are to be moved into another buffer. `skips_linked` is as
    for `sync_tree`.
    """
    with closing(BufferDirectory(path, "r")) as root:
        root.make_directory(RUNTIME)
        root.directory.write([f"{RUNTIME}/{ZARR_JSON}", locks.LOCK_FILE], [RUNTIME_DOCUMENT, b""])
        for name, task_id in root.catalog().task_ids.items():
            create_cursor(root, root.record(name, task_id)).home = home
    staging.sync_tree(path, skips_linked=skips_linked)
