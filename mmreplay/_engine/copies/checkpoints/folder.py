"""Adding checkpoints to a buffer's folder of them, and removing them. Both happen under the metadata lock."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from errno import ENOENT

from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import RUNTIME_DOCUMENT, BufferDirectory
from mmreplay._files import staging
from mmreplay._format.checkpoint import CheckpointRecord, displaced, record_name
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.names import CHECKPOINTS, PURGED, RUNTIME, ZARR_JSON
from mmreplay._kernel import core
from mmreplay._util.retries import StaleRead
from mmreplay.errors import DamagedError, NotFoundError


def stage_in(root: BufferDirectory) -> AbstractContextManager[str]:
    """Return a context with a free path inside the buffer, as `staging.stage` does."""
    return staging.stage(runtime_path(root))


def runtime_path(root: BufferDirectory) -> str:
    return os.path.join(root.location(), RUNTIME)


def read_record(path: str, checkpoint_id: str) -> CheckpointRecord:
    """Read the record of the checkpoint at `path`. Raise `NotFoundError` if the checkpoint is gone."""
    name = record_name(checkpoint_id)
    try:
        directory = core.Directory(path)
        content = directory.read(name, MAX_DOCUMENT_BYTES)
        if content is None:
            raise directory.failure(ENOENT, name)
    except DamagedError:
        require_present(path)
        raise
    return CheckpointRecord.decode(content, checkpoint_id, os.path.join(path, name))


def require_present(path: str) -> None:
    if not os.path.isdir(path):
        raise NotFoundError(ENOENT, f"newer checkpoints have displaced {path} meanwhile") from None


def epoch(root: BufferDirectory) -> object:
    """Return a value that changes with each rewind and each purge. No checkpoint may be taken across one."""
    return root.timeline(), root.directory.read(PURGED, MAX_DOCUMENT_BYTES)


def outdate_staged(root: BufferDirectory) -> None:
    """Have the checkpoints that are being taken begin again, since they may have steps that are purged."""
    root.replace({PURGED: str(time.time_ns()).encode()}, urgent=True)


def publish(store: BufferStore, staged: str, checkpoint_id: str, began_in: object = None) -> None:
    """Sync a staged checkpoint, and move it among the buffer's. Do nothing if one has that id already.

    Raise `StaleRead` if `began_in` is given, and is no longer the `epoch`.
    """
    root = store.root

    def move_in() -> None:
        if began_in not in (None, epoch(root)):
            raise StaleRead
        task_files.install(
            root, task_files.missing_nodes(root, {f"{CHECKPOINTS}/{ZARR_JSON}": RUNTIME_DOCUMENT})
        )
        if checkpoint_id not in root.checkpoint_ids():
            staging.publish(staged, root.checkpoint_path(checkpoint_id))

    staging.sync_tree(staged, skips_linked=True)
    store.change(move_in)


def prune(store: BufferStore, newest: CheckpointRecord) -> None:
    """Remove the checkpoints that a new one displaces."""
    remove(store, lambda ids: (id for id in displaced(ids, newest.keep) if id != newest.spared))


def remove(store: BufferStore, choose: Callable[[list[str]], Iterable[str]]) -> None:
    """Remove the checkpoints that `choose` returns when it is given all ids.

    They are first moved out of sight, so that a crash cannot leave half of one.
    """
    root = store.root
    if not list(choose(root.checkpoint_ids())):
        return
    with stage_in(root) as doomed:

        def move_out() -> None:
            ids = list(choose(root.checkpoint_ids()))
            root.directory.rename([f"{CHECKPOINTS}/{id}" for id in ids], [f"{doomed}-{id}" for id in ids])
            root.directory.sync([CHECKPOINTS])

        store.change(move_out, frees_space=True)
