"""Capturing a buffer as it stands at one moment, while writers go on, and making a snapshot of that.

A capture is a hidden folder. Every needed chunk is first *pinned* there by a hard link, which takes little
time and keeps it from eviction. Those that may still change, which are the mutable ones and each array's
last, are then replaced by copies of their rows below `stop`. So the capture shares with the buffer only files
that neither will write to. Each array's oldest chunks are copied too, without the steps below `start`.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from errno import EMLINK, ENOENT, ENOSYS, ENOTSUP, EOPNOTSUPP, EPERM, EROFS, EXDEV
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

from mmreplay._engine.copies.buffers import chunk_copies
from mmreplay._engine.copies.buffers.chunk_copies import CapturedFile, PinnedChunk, copy_ranges
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.durability.task_lifecycle import create_cursor
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import RUNTIME_DOCUMENT, BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.zarr_nodes import node_documents
from mmreplay._fields.columns import has_chunk
from mmreplay._files import staging
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.catalog import Catalog
from mmreplay._format.names import RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import MetadataStates, files_for_copy
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import Ids
from mmreplay.errors import DamagedError, StorageError, UnknownTaskError

_T = TypeVar("_T")

_ATTEMPTS = 20
_NO_HARD_LINKS = (EXDEV, EPERM, EMLINK, EROFS, ENOTSUP, EOPNOTSUPP, ENOSYS)


# Captures, with which backups and restores begin too


@dataclass(frozen=True)
class CapturedBuffer:
    """A folder that holds a whole buffer but for its runtime files. Nothing in it is synced."""

    path: str
    catalog: Catalog
    files: list[CapturedFile]
    taken_ns: int  # When the capture began, in nanoseconds since 1970.


class _PinnedTask(NamedTuple):
    """A task whose chunks are pinned. `record` has the stored range that is captured."""

    log: TaskLog
    record: TaskRecord
    chunks: list[PinnedChunk]
    metadata_files: dict[str, bytes]


@contextmanager
def capture(
    store: BufferStore, rng_state: str | None, beside: str, progress: Progress
) -> Iterator[CapturedBuffer]:
    """Yield a capture of the buffer, and delete afterwards whatever of it has not been moved away.

    A store that writes commits first, and puts the folder inside the buffer. One that only reads puts it into
    the directory `beside`.
    """
    root = store.root
    store.check(writing=False)
    with staging.stage(os.path.join(root.location(), RUNTIME) if root.writable else beside) as path:
        taken_ns = time.time_ns()
        if root.writable:
            catalog, tasks = store.change(lambda: _pin_committed(store, path))
        else:
            os.chmod(os.path.dirname(path), 0o700)  # The buffer's own permissions do not guard that place.
            catalog, tasks = _pin_live(store, path, progress)
        catalog = replace(catalog, rng_state=rng_state)
        files = _detach_chunks(root, tasks, path, progress)
        files += _write_documents(catalog, tasks, path)
        yield CapturedBuffer(path, catalog, files, taken_ns)


def _pin_committed(store: BufferStore, path: str) -> tuple[Catalog, list[_PinnedTask]]:
    """Commit and pin all tasks.

    The caller holds the metadata lock, so nothing is deleted or changed meanwhile.
    """
    catalog = store.root.catalog()
    logs = [store.attach(name, task_id) for name, task_id in catalog.task_ids.items()]
    store.commit_all()
    tasks = []
    for log in logs:
        record = store.root.record(log.name, log.id)
        chunks = _pin_chunks(store.root, record, record.stop, path, lambda *_: None)
        tasks.append(_PinnedTask(log, record, chunks, files_for_copy(record, _read_metadata(log, record))))
    return catalog, tasks


def _pin_live(store: BufferStore, path: str, progress: Progress) -> tuple[Catalog, list[_PinnedTask]]:
    """Pin the live steps of all tasks without a lock. Leave out the tasks that are dropped meanwhile."""
    catalog = store.root.catalog()
    tasks = []
    for name, task_id in catalog.task_ids.items():
        try:
            tasks.append(_pin_live_task(store, name, task_id, path, progress))
        except UnknownTaskError:
            shutil.rmtree(os.path.join(path, escape(name)), ignore_errors=True)
    task_ids = {task.log.name: task.log.id for task in tasks}
    # The format version is read again, since a task may have gained a feature meanwhile.
    return replace(catalog, task_ids=task_ids, format=store.root.catalog().format), tasks


def _pin_live_task(store: BufferStore, name: str, task_id: int, path: str, progress: Progress) -> _PinnedTask:
    """Pin one task without a lock. Begin again if it is changed, or if a chunk is evicted too soon."""

    def is_unchanged() -> bool:
        is_same_log = store.log(name, task_id) is log and log.cursor.revision == revision
        return is_same_log and log.layout == record.layout

    for _ in range(_ATTEMPTS):
        log = store.log(name, task_id)
        revision = log.cursor.known_revision
        committed = store.root.record(name, task_id)
        # The metadata is read before the bounds. Later on, it may lack the episodes that were evicted since.
        metadata = _read_metadata(log, committed)
        start, stop = log.bounds()
        stop = max(stop, committed.stop)  # A splice commits before it publishes.
        record = replace(committed, start=start, stop=stop, synced=stop, capacity=log.capacity)
        try:
            # Only synced rows are final. After a power cut, the buffer may write other rows in their place.
            chunks = _pin_chunks(store.root, record, min(committed.synced, stop), path, progress)
            if is_unchanged():
                return _PinnedTask(log, record, chunks, files_for_copy(record, metadata))
        except DamagedError:
            if is_unchanged() and log.bounds()[0] == start:
                raise
        shutil.rmtree(os.path.join(path, escape(name)), ignore_errors=True)
    raise StorageError(f'task {name!r} moves on faster than it can be copied; open the buffer in mode "r+"')


def _read_metadata(log: TaskLog, record: TaskRecord) -> MetadataStates:
    return {each.kind: each.now() for each in log.metadata_readers if each.kind.name in record.features}


def _pin_chunks(
    root: BufferDirectory, record: TaskRecord, final_below: int, path: str, progress: Progress
) -> list[PinnedChunk]:
    """Pin the chunks of the record's stored range.

    The immutable rows below `final_below` will never change.
    """
    source = root.directory
    chunks = []
    for array in record.arrays:
        os.makedirs(os.path.join(path, array.directory))
        first = array.first_needed_row(record.start) // array.chunk_rows
        for number in range(first, -(-record.stop // array.chunk_rows)):
            is_final = not array.mutable and (number + 1) * array.chunk_rows <= final_below
            if has_chunk(source, array, number):
                chunks.append(PinnedChunk(array, number, record, is_final))
            elif record.start < record.stop:
                raise source.failure(ENOENT, array.chunk_name(number))
    # The oldest go first, to stay ahead of the evictions.
    oldest_first = sorted(chunks, key=lambda chunk: chunk.first_id)
    for chunk in _with_progress(oldest_first, lambda chunk: chunk.data_bytes, progress):
        try:
            _link_or_copy(source, chunk, os.path.join(path, chunk.name))
        except FileNotFoundError:
            raise source.failure(ENOENT, chunk.name) from None
    if any(chunk.has_mutable_values and not chunk.is_linked for chunk in chunks):
        # This cannot wait, since no link keeps those chunks from eviction.
        chunk_copies.copy_mutable_values(root, record, source, path)
    return chunks


def _link_or_copy(source: core.Directory, chunk: PinnedChunk, target: str) -> None:
    """Make a hard link to a chunk. Where that is impossible, copy the chunk, unless it has mutable values."""
    try:
        system.link_from(source, chunk.name, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        chunk.is_linked = False
        if not chunk.has_mutable_values:
            size_bytes = system.stat_in(source, chunk.name).st_size
            used_bytes = size_bytes if chunk.array.lanes else chunk.data_bytes
            with open(chunk.name, "rb", opener=partial(system.open_in, source)) as file:
                copy_ranges(file, target, size_bytes, [(0, used_bytes)])


def _detach_chunks(
    root: BufferDirectory, tasks: list[_PinnedTask], path: str, progress: Progress
) -> list[CapturedFile]:
    """Replace the pinned chunks that cannot be shared with the buffer by copies, and describe all chunks."""
    frames_in_use: dict[ArraySpec, Ids] = {}
    for task in tasks:
        frames_in_use |= chunk_copies.find_frames_in_use(path, task.record)
        mutable = [chunk for chunk in task.chunks if chunk.has_mutable_values]
        if mutable and all(chunk.is_linked for chunk in mutable):
            chunk_copies.copy_mutable_values(root, task.record, core.Directory(path), path)
    chunks = [chunk for task in tasks for chunk in task.chunks]
    reported = _with_progress(chunks, lambda chunk: chunk.data_bytes, progress)
    return [chunk_copies.detach_chunk(path, chunk, frames_in_use.get(chunk.array)) for chunk in reported]


def _write_documents(catalog: Catalog, tasks: list[_PinnedTask], path: str) -> list[CapturedFile]:
    """Write the catalog, and each task's record, Zarr documents and metadata, into the capture."""
    documents = {ZARR_JSON: catalog.encode()}
    for task in tasks:
        # The largest mass is read last, so that it is at least every priority that was copied.
        record = replace(task.record, largest_mass=task.log.cursor.largest_mass)
        documents |= node_documents(record.layout, record.stop) | record.documents() | task.metadata_files
    for name in documents:
        os.makedirs(os.path.dirname(os.path.join(path, name)), exist_ok=True)
    core.Directory(path).write(list(documents), list(documents.values()))
    return [CapturedFile(name, len(content), len(content)) for name, content in documents.items()]


def _with_progress(items: list[_T], size_bytes: Callable[[_T], int], progress: Progress) -> Iterator[_T]:
    """Yield the items, and report the bytes done and their total after the caller has dealt with each."""
    total = sum(map(size_bytes, items))
    for item, done in zip(items, accumulate(map(size_bytes, items)), strict=True):
        yield item
        progress(done, total)


# Snapshots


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
    for file in _with_progress(captured.files, lambda file: file.used_bytes, progress):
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
