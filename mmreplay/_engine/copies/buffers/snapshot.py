"""Making a snapshot: a capture of a buffer that becomes a buffer of its own."""

import os
from contextlib import closing
from errno import EXDEV

from mmreplay._engine.copies.buffers.capture import CapturedBuffer, capture, with_progress
from mmreplay._engine.copies.buffers.chunk_copies import copy_ranges
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.durability.task_lifecycle import create_cursor
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import RUNTIME_DOCUMENT, BufferDirectory
from mmreplay._files import staging
from mmreplay._format.names import RUNTIME, ZARR_JSON
from mmreplay._util.arguments import Progress


def make_snapshot(store: BufferStore, dest: str, rng_state: str, progress: Progress) -> None:
    """Copy the buffer to `dest`, where it appears whole or not at all. `rng_state` goes into its catalog."""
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
        finish_buffer(staged)
        staging.publish(staged, dest)


def _copy_files(captured: CapturedBuffer, path: str, progress: Progress) -> None:
    for file in with_progress(captured.files, lambda file: file.used_bytes, progress):
        target = os.path.join(path, file.name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(os.path.join(captured.path, file.name), "rb") as source:
            copy_ranges(source, target, file.size_bytes, [(0, file.used_bytes)])


def finish_buffer(path: str) -> None:
    """Give a staged buffer the runtime files of one that was closed, and sync all its files."""
    with closing(BufferDirectory(path, "r")) as root:
        root.make_directory(RUNTIME)
        root.directory.write([f"{RUNTIME}/{ZARR_JSON}", locks.LOCK_FILE], [RUNTIME_DOCUMENT, b""])
        for name, task_id in root.catalog().task_ids.items():
            create_cursor(root, root.record(name, task_id))
    staging.sync_tree(path)
