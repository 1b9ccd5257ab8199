"""Taking a checkpoint: save the user's files, pin the buffer, write the record, and publish the folder."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from mmreplay._engine.copies.buffers.mutable_copy import Base
from mmreplay._engine.copies.buffers.pinning import pin_buffer
from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.copies.checkpoints.integrity import Stamps, is_unaltered, read_stamps, write_stamps
from mmreplay._engine.copies.checkpoints.user_files import FileSource, save_files
from mmreplay._engine.durability.settled import run_settled
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._format.checkpoint import CheckpointRecord, HandleState, is_undo, new_id, record_name
from mmreplay._format.documents import MAX_DOCUMENT_BYTES
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import ArgumentError, Error, StorageError


def take_checkpoint(
    store: BufferStore,
    files: Mapping[str, FileSource],
    state: Callable[[], HandleState],
    keep: int,
    checkpoint_id: str | None = None,
) -> CheckpointRecord:
    """Take a checkpoint, which is durable when this returns. No older one is removed.

    `state` is called once the files are written. By default the id is a new one.

    If a rewind or a purge comes in between, all of it is done again. Otherwise the newest checkpoint would
    hold the abandoned or erased steps, or a state whose ids mean other steps.
    """
    for _ in attempts():
        with suppress(StaleRead):
            return _take_in_one_epoch(store, files, state, keep, checkpoint_id)
    raise StorageError(f"{store.root.path} is rewound or purged faster than a checkpoint can be taken")


def _take_in_one_epoch(
    store: BufferStore,
    files: Mapping[str, FileSource],
    state: Callable[[], HandleState],
    keep: int,
    checkpoint_id: str | None,
) -> CheckpointRecord:
    root = store.root
    store.check(writing=True)
    began_in = folder.epoch(root)
    with folder.stage_in(root) as path, _newest_as_base(root) as (base, base_stamps):
        user_files = save_files(files, path)
        handle_state = state()
        pinned = pin_buffer(store, path, json.dumps(handle_state.rng_state), lambda *_: None, base)
        tasks = [task.record for task in pinned.tasks]
        record = CheckpointRecord(
            checkpoint_id or new_id(root.checkpoint_ids()),
            pinned.catalog.uid,
            pinned.taken_ns,
            keep,
            {task.name: (task.start, task.stop) for task in tasks},
            handle_state,
            user_files,
        )
        write_stamps(path, tasks, base_stamps)
        write_record(path, record)
        folder.publish(store, path, record.id, began_in)
    return record


def stage_without_steps(
    store: BufferStore,
    path: str,
    files: Mapping[str, FileSource],
    state: Callable[[], HandleState],
    keep: int,
    checkpoint_id: str,
) -> CheckpointRecord:
    """Build the checkpoint of a read-only handle at `path`. It only notes which steps the buffer has."""
    user_files = save_files(files, path)
    uid, bounds = store.root.catalog().uid, present_bounds(store)
    record = CheckpointRecord(
        checkpoint_id, uid, time.time_ns(), keep, bounds, state(), user_files, has_steps=False
    )
    write_record(path, record)
    return record


def present_bounds(store: BufferStore) -> dict[str, tuple[int, int]]:
    """Return each task's `start` and `stop`, by name."""

    def read_bounds(settled: BufferStore) -> dict[str, tuple[int, int]]:
        return {name: settled.log(name, id).bounds() for name, id in settled.root.catalog().task_ids.items()}

    return run_settled(store, read_bounds)


def write_record(path: str, record: CheckpointRecord) -> None:
    content = record.encode()
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ArgumentError(
            f"the names and the state in this checkpoint take {len(content)} bytes, over the limit of "
            f"{MAX_DOCUMENT_BYTES}; put the files into an archive"
        )
    core.Directory(path).write([record_name(record.id)], [content])


@contextmanager
def _newest_as_base(root: BufferDirectory) -> Iterator[tuple[Base | None, Stamps]]:
    """Yield the newest checkpoint as a base, with its stamps. One that cannot be read is simply not used."""
    saved = [id for id in root.checkpoint_ids() if not is_undo(id)]
    with ExitStack() as stack:
        base, stamps = None, {}
        if saved:
            with suppress(Error):
                newest = stack.enter_context(closing(BufferDirectory(root.checkpoint_path(saved[-1]), "r")))
                stamps = read_stamps(newest.directory)
                base = Base(
                    newest.directory,
                    partial(_task_in, newest),
                    partial(is_unaltered, newest.directory, stamps),
                )
        yield base, stamps


def _task_in(checkpoint: BufferDirectory, name: str) -> TaskRecord | None:
    with suppress(Error):
        return checkpoint.record(name, checkpoint.task_id(name))
    return None
