"""Capturing a buffer as it stands at one moment, while writers go on, and making a snapshot of that.

A capture is a hidden folder. Every needed chunk is first *pinned* there by a hard link, which takes little
time and keeps it from eviction. The chunks that the capture cannot share with the buffer are then *detached*,
which replaces their links by copies:

- Mutable chunks, and the last chunk of each array, may still change. Their copies have the rows below `stop`.
  So the capture shares with the buffer only files that neither will write to.
- A task deletes only whole chunks, so its oldest ones hold evicted steps. Their copies have zeros in place of
  those. All other bytes keep their offsets, so that a backup sends again only the pieces that have changed.

Throughout, `path` is the folder of the capture. An array has `lanes` if its chunks are packs, and their
number is how many values one step can have in a pack.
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
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.durability.task_changes import create_cursor
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import RUNTIME_DOCUMENT, BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.task_files import has_chunk, node_documents
from mmreplay._files import staging
from mmreplay._format.arrays import EXTENT_BYTES, ArraySpec
from mmreplay._format.catalog import Catalog
from mmreplay._format.links import LINKS, cut_forward_words
from mmreplay._format.names import RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import MetadataStates, files_for_copy
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay.errors import DamagedError, StorageError, UnknownTaskError

_T = TypeVar("_T")

_ATTEMPTS = 20  # How often a reader tries to pin a task that changes under it.
# The errors by which a file system says that it cannot make this hard link.
_NO_HARD_LINKS = (EXDEV, EPERM, EMLINK, EROFS, ENOTSUP, EOPNOTSUPP, ENOSYS)
_BLOCK_BYTES = 4 << 20
_ABSENT = -1  # The offset and size, in a pack's index, of a value that the pack does not have.

_ByteRange = tuple[int, int]
"""The offsets at which a run of bytes begins and ends."""


# Captures, with which backups and restores begin too


@dataclass(frozen=True)
class CapturedFile:
    """One file of a capture."""

    name: str  # The name is relative to the buffer's root.
    size_bytes: int
    used_bytes: int  # After this many bytes, the file has only zeros.
    earlier_bytes: int = 0  # The rough size of its array's earlier chunks, evicted ones included.


@dataclass
class _PinnedChunk:
    """A chunk that a capture needs. `record` has the stored range that is captured."""

    array: ArraySpec
    number: int
    record: TaskRecord
    is_final: bool  # Whether the buffer will never write to the chunk again.
    is_linked: bool = True  # It is false if no hard link could be made.

    @property
    def name(self) -> str:
        return self.array.chunk_name(self.number)

    @property
    def first_id(self) -> int:
        return self.number * self.array.chunk_rows

    @property
    def rows(self) -> int:
        """How many of the chunk's rows lie below `stop`."""
        return min(self.record.stop - self.first_id, self.array.chunk_rows)

    @property
    def data_bytes(self) -> int:
        """What those rows take before compression."""
        return self.rows * self.array.field.row_bytes

    @property
    def has_mutable_values(self) -> bool:
        """Whether `update` writes to the chunk. Only `_copy_mutable_values` may copy such a chunk."""
        return self.record.start < self.record.stop and self.array in self.record.mutable_arrays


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
    chunks: list[_PinnedChunk]
    metadata_files: dict[str, bytes]


@contextmanager
def capture(
    store: BufferStore, rng_state: str | None, beside: str, progress: Progress
) -> Iterator[CapturedBuffer]:
    """Yield a capture of the buffer, and delete it afterwards unless the caller has moved it away.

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
        stop = max(stop, committed.stop)  # `splice` moves the record before it moves the live cursor.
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
) -> list[_PinnedChunk]:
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
                chunks.append(_PinnedChunk(array, number, record, is_final))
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
        _copy_mutable_values(root, record, source, path)
    return chunks


def _link_or_copy(source: core.Directory, chunk: _PinnedChunk, target: str) -> None:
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
                _copy_ranges(file, target, size_bytes, [(0, used_bytes)])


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


# Detaching chunks


def _detach_chunks(
    root: BufferDirectory, tasks: list[_PinnedTask], path: str, progress: Progress
) -> list[CapturedFile]:
    """Replace the pinned chunks that cannot be shared with the buffer by copies, and describe all chunks."""
    frames_in_use: dict[ArraySpec, Ids] = {}
    for task in tasks:
        frames_in_use |= _find_frames_in_use(path, task.record)
        mutable = [chunk for chunk in task.chunks if chunk.has_mutable_values]
        if mutable and all(chunk.is_linked for chunk in mutable):
            _copy_mutable_values(root, task.record, core.Directory(path), path)
    chunks = [chunk for task in tasks for chunk in task.chunks]
    reported = _with_progress(chunks, lambda chunk: chunk.data_bytes, progress)
    return [_detach_chunk(path, chunk, frames_in_use.get(chunk.array)) for chunk in reported]


def _detach_chunk(path: str, chunk: _PinnedChunk, frames_in_use: Ids | None) -> CapturedFile:
    """Replace a pinned chunk by a copy of what the stored steps need of it, unless it can stay as it is.

    For an array of frames, `frames_in_use` has the frames of evicted steps that must be kept.
    """
    array, record = chunk.array, chunk.record
    file = os.path.join(path, chunk.name)
    first_needed = record.start if array.lanes else array.first_needed_row(record.start)
    evicted_rows = min(max(first_needed - chunk.first_id, 0), chunk.rows)
    # The copy gets `head` at its start, and the `ranges` of the old file.
    if array.lanes:
        index = _stored_index(file, chunk, frames_in_use)
        offsets, sizes = index.T
        used_bytes = size_bytes = int((offsets + sizes)[offsets != _ABSENT].max(initial=array.chunk_bytes))
        head = index.tobytes().ljust(array.chunk_bytes, b"\xff")
        ranges = _ranges_of_values(index, len(head)) if evicted_rows else [(len(head), used_bytes)]
    else:
        used_bytes, size_bytes = chunk.data_bytes, array.chunk_bytes
        head = b""
        ranges = [(evicted_rows * array.field.row_bytes, used_bytes)]
    file_bytes = os.stat(file).st_size
    if size_bytes > file_bytes:
        raise wrong_size(chunk.name)
    if record.layout and array == record.layout.forward:  # No word may lead to a step that is not captured.
        words = np.frombuffer(_read(file, 0, used_bytes), np.uint32)
        words = cut_forward_words(words, chunk.first_id, record.stop)
        words[:evicted_rows] = 0
        head, ranges = words.tobytes(), []
    if chunk.is_final and not evicted_rows:  # The pinned file stays as it is.
        size_bytes = used_bytes = file_bytes
    elif not chunk.has_mutable_values:
        with open(file, "rb") as source:
            _copy_ranges(source, f"{file}.copy", size_bytes, ranges, head)
        os.rename(f"{file}.copy", file)
    # This only sets the sizes of a backup's pieces, so a guess at the compression will do.
    row_bytes = array.field.row_bytes // (32 if array.codec else 1)
    return CapturedFile(chunk.name, size_bytes, used_bytes, earlier_bytes=chunk.first_id * row_bytes)


def _copy_ranges(
    source: BinaryIO, target: str, size_bytes: int, ranges: list[_ByteRange], head: bytes = b""
) -> None:
    """Create a file that has `head`, those ranges of the source at their own offsets, and holes elsewhere."""
    with open(target, "xb") as writer:
        writer.write(head)
        for offset, end in ranges:
            source.seek(offset)
            writer.seek(offset)
            while offset < end:
                block = source.read(min(end - offset, _BLOCK_BYTES))
                if not block:
                    raise wrong_size(source.name)
                offset += writer.write(block)
        writer.truncate(size_bytes)


def wrong_size(name: str) -> DamagedError:
    """Return the error for a file that turns out to be too short while it is copied."""
    return DamagedError(f"{name} has the wrong size; `mmreplay verify` lists all damage")


def _read(file: str, offset: int, size_bytes: int) -> bytes:
    with open(file, "rb") as opened:
        opened.seek(offset)
        return opened.read(size_bytes)


# Detaching packs


def _find_frames_in_use(path: str, record: TaskRecord) -> dict[ArraySpec, Ids]:
    """Return, for each array of frames, the frames of evicted steps that stored steps still refer to."""
    in_use = {}
    # `sharers` groups the fields by the array that holds their values. A deduplicated field keeps its frames
    # in `data`, and its references to them in `array`. For any other field, the two are the same.
    for fields in record.layout.sharers if record.layout else ():
        frames = fields[0].data
        if frames != fields[0].array:
            # Only the first `rows_kept_behind` stored steps can refer to a frame of an evicted step.
            stop = min(record.stop, record.start + frames.rows_kept_behind)
            parts = [_read_references(path, stored.array, record.start, stop) for stored in fields]
            references = np.concatenate(parts)
            in_use[frames] = np.unique(references[references < record.start * frames.lanes])
    return in_use


def _read_references(path: str, array: ArraySpec, start: int, stop: int) -> Ids:
    """Return the frames that a run of steps refers to in a deduplicated field's array."""
    content = []
    row_bytes = array.field.row_bytes
    for number in array.chunks(start, stop):
        first_id = number * array.chunk_rows
        first, last = max(start - first_id, 0), min(stop - first_id, array.chunk_rows)
        file = os.path.join(path, array.chunk_name(number))
        content.append(_read(file, first * row_bytes, (last - first) * row_bytes))
    return np.frombuffer(b"".join(content), np.int64)


def _stored_index(file: str, chunk: _PinnedChunk, frames_in_use: Ids | None) -> Array:
    """Return the (offset, size) of each of a pack's values, for the steps below `stop`.

    The values of evicted steps are marked `_ABSENT`, unless they are among `frames_in_use`.
    """
    lanes = chunk.array.lanes
    index = np.frombuffer(_read(file, 0, chunk.rows * lanes * EXTENT_BYTES), np.int64).reshape(-1, 2).copy()
    numbers = chunk.first_id * lanes + np.arange(len(index))
    is_gone = numbers < chunk.record.start * lanes
    if frames_in_use is not None and is_gone.any():
        is_gone &= ~np.isin(numbers, frames_in_use)
    index[is_gone] = _ABSENT
    return index


def _ranges_of_values(index: Array, index_bytes: int) -> list[_ByteRange]:
    """Return the bytes of a pack that its index points to. Several rows may point to the same bytes."""
    ranges: list[_ByteRange] = []
    for offset, size_bytes in sorted(index.tolist()):
        if offset < index_bytes:  # The value is absent, or its offset is damaged.
            continue
        if ranges and offset <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], offset + size_bytes)
        else:
            ranges.append((offset, offset + size_bytes))
    return ranges


# Detaching mutable values


def _copy_mutable_values(
    root: BufferDirectory, record: TaskRecord, source: core.Directory, path: str
) -> None:
    """Give the capture its own chunks of a task's mutable arrays, with each step as one update has left it.

    `source` has the task's chunks, or hard links to them.
    """
    scratch = f"{path}.mutable"
    for array in record.mutable_arrays:
        os.makedirs(os.path.join(scratch, array.directory), exist_ok=True)
    old, new = _log_in(source, record), _log_in(core.Directory(scratch), record)
    try:
        _copy_mutable_rows(root, old, new, renews_checksums=False)
        if _has_other_checksums_now(root, record):
            _copy_mutable_rows(root, old, new, renews_checksums=True)
    finally:
        old.release()
    for array in record.mutable_arrays:
        for name in map(array.chunk_name, array.chunks(record.start, record.stop)):
            os.rename(os.path.join(scratch, name), os.path.join(path, name))


def _log_in(directory: core.Directory, record: TaskRecord) -> TaskLog:
    """Return a log of the record's stored range, whose chunks lie in that directory."""
    locks = core.LockFile(directory, None, writable=False)
    return private_log(locks, replace(record, capacity=None), record.start, record.stop)


def _copy_mutable_rows(root: BufferDirectory, old: TaskLog, new: TaskLog, renews_checksums: bool) -> None:
    """Copy all mutable rows. With `renews_checksums`, compute their checksums instead of copying those."""
    mutable, layout = old.values.mutable, old.known_layout
    assert mutable is not None
    mutable.journal.directory = root.directory  # Updaters go on writing to the journal in the buffer itself.
    step_bytes = LINKS.row_bytes + sum(array.field.row_bytes for array in layout.mutable_arrays)
    for first, last in blocks(*old.bounds(), step_bytes):
        rows = mutable.read_all(first, last)
        # A dead updater's work is not finished for evicted steps, so those below this id may be half updated.
        abandoned = min(mutable.journal.abandoned_below(), last)
        if first < abandoned and not mutable.check(first, abandoned).all():
            raise StorageError(f"an updater of task {old.name!r} died while the task was copied; try again")
        if renews_checksums and layout.mutable_checksums:
            values = {path: rows[array] for path, array in mutable.arrays.items()}
            rows[layout.mutable_checksums] = mutable.checksums(values, first, last)
        for array, content in rows.items():
            new.columns[array].write(first, content, create=True)


def _has_other_checksums_now(root: BufferDirectory, record: TaskRecord) -> bool:
    """Return whether a change of fields has replaced the array of mutable checksums that the record names.

    Updates then go on changing the values that were captured, but no longer those checksums.
    """
    try:
        now = root.record(record.name, record.id).layout
    except UnknownTaskError:
        return False
    then = record.layout
    return now is not None and then is not None and then.mutable_number not in (now.mutable_number, None)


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
            _copy_ranges(source, target, file.size_bytes, [(0, file.used_bytes)])


def finish_buffer(path: str) -> None:
    """Give a staged buffer the runtime files of one that was closed, and sync all its files."""
    with closing(BufferDirectory(path, "r")) as root:
        root.make_directory(RUNTIME)
        root.directory.write([f"{RUNTIME}/{ZARR_JSON}", locks.LOCK_FILE], [RUNTIME_DOCUMENT, b""])
        for name, task_id in root.catalog().task_ids.items():
            create_cursor(root, root.record(name, task_id))
    staging.sync_tree(path)
