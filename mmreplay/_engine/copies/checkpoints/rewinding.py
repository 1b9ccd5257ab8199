"""Rewinding a buffer to one of its checkpoints.

All that can fail comes first, while the writers go on: the checkpoint is checked, and a copy of it that may
be written to is staged and synced. That copy is then swapped for the buffer's tasks.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from mmreplay._engine.copies.buffers.capture import CapturedBuffer, capture
from mmreplay._engine.copies.buffers.snapshot import finish_buffer
from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.durability.rewinding import Bounds, swap_in
from mmreplay._engine.durability.settled import run_settled
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.buffer_directory import SECOND_NS, BufferDirectory
from mmreplay._format import record as task_record
from mmreplay._format.checkpoint import CheckpointRecord, HandleState, displaced, is_undo, new_id, record_name
from mmreplay._format.names import ZARR_JSON, escape
from mmreplay._kernel import core
from mmreplay.errors import ArgumentError, DamagedError, Error

Swap = Callable[[HandleState, str | None], int]
"""A function that carries a staged rewind out, under the metadata lock.

It takes the undo's state, and the undo's id or None for a new one, and returns the new timeline. After
`StalledProcess`, call it again.
"""


def require_own(store: BufferStore, buffer_uid: str, what: str) -> None:
    """Refuse the checkpoint of another buffer, unless this one is new and so may become that buffer.

    `what` names the checkpoint in the message.
    """

    def is_other(settled: BufferStore) -> bool:
        catalog = settled.root.catalog()
        stops = (settled.log(name, task_id).bounds()[1] for name, task_id in catalog.task_ids.items())
        return buffer_uid != catalog.uid and (any(stops) or _has_checkpoint_of(store.root, catalog.uid))

    # Another process may be making the buffer that very one.
    if buffer_uid != store.root.catalog().uid and run_settled(store, is_other):
        raise _other_buffer(store.root, what)


def _has_checkpoint_of(root: BufferDirectory, buffer_uid: str) -> bool:
    """Return whether a checkpoint here has that uid. A new buffer may have fetched another's."""
    for checkpoint_id in root.checkpoint_ids():
        with suppress(Error):
            if (
                folder.read_record(root.checkpoint_path(checkpoint_id), checkpoint_id).buffer_uid
                == buffer_uid
            ):
                return True
    return False


def _other_buffer(root: BufferDirectory, what: str) -> ArgumentError:
    remedy = (
        "rewind before any step is added, or in a new directory" if root.writable else "use another place"
    )
    return ArgumentError(
        f"{what} belongs to another buffer than {root.path}, so nothing was changed; {remedy}"
    )


@contextmanager
def staged_rewind(store: BufferStore, record: CheckpointRecord) -> Iterator[Swap]:
    """Prepare to rewind to a local checkpoint that was found intact, and yield the function that does it."""
    root = store.root
    store.check(writing=True)
    path = root.checkpoint_path(record.id)
    require_own(store, record.buffer_uid, f"checkpoint {record.id}")
    with ExitStack() as stack:
        try:
            source = stack.enter_context(closing(BufferStore(path, "r", sync_every_s=None)))
            captured = stack.enter_context(
                capture(source, None, folder.runtime_path(root), lambda *_: None, related=root.directory)
            )
        except Error:
            folder.require_present(path)
            raise
        _advance_file_times(root, captured)
        finish_buffer(captured.path, root.locks.home(), skips_linked=True)
        yield partial(_swap, store, record, captured)


def _advance_file_times(root: BufferDirectory, captured: CapturedBuffer) -> None:
    """Give the files that are new a second which no file of that name has had, for copying tools to see."""
    tasks = captured.catalog.task_ids
    times_ns = {escape(name): root.next_mtime_ns(task_record.record_name(name)) + SECOND_NS for name in tasks}
    names = [file.name for file in captured.files if file.name != ZARR_JSON]
    new = [name for name in names if os.stat(os.path.join(captured.path, name)).st_nlink == 1]
    core.Directory(captured.path).set_times(new, [times_ns[name.partition("/")[0]] for name in new])


def _swap(
    store: BufferStore,
    record: CheckpointRecord,
    captured: CapturedBuffer,
    state: HandleState,
    undo_id: str | None,
) -> int:
    root = store.root
    folder.require_present(root.checkpoint_path(record.id))  # Readers need it while the files are moved.
    old = root.catalog()
    for name, task_id in old.task_ids.items():
        with suppress(DamagedError):  # A damaged task goes into the undo as it is.
            store.attach(name, task_id)
    is_own = old.uid == record.buffer_uid
    undo_id = (undo_id or new_id(root.checkpoint_ids(), is_undo=True)) if is_own else None

    def describe_undo(bounds: Bounds) -> dict[str, bytes]:
        if undo_id is None:
            if len(bounds) < len(old.task_ids) or any(stop for _, stop in bounds.values()):
                raise _other_buffer(root, f"checkpoint {record.id}")
            return {}
        undo = CheckpointRecord(undo_id, old.uid, time.time_ns(), record.keep, bounds, state)
        catalog = replace(old, rng_state=json.dumps(state.rng_state))
        return {ZARR_JSON: catalog.encode(), record_name(undo_id): undo.encode()}

    catalog = replace(captured.catalog, format=max(old.format, captured.catalog.format))
    swap_in(root, captured.path, catalog, record.id, undo_id, describe_undo)
    return root.timeline()


def prune_undos(store: BufferStore, record: CheckpointRecord) -> None:
    """Remove old undos after a rewind to that checkpoint. A run that keeps failing would fill the disk."""
    folder.remove(
        store, lambda ids: (id for id in displaced(ids, record.keep) if is_undo(id) and id != record.id)
    )
