"""Staging a buffer as it stands at one moment, while writers go on.

Every needed chunk is first pinned by a hard link, which takes little time. Those that may still change, the
mutable ones and each array's last, are then replaced by copies of their rows below `stop`. So the result
shares with its source only files that neither will write to. Each array's oldest chunks are copied too,
without the steps below `start`.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from errno import EMLINK, ENOENT, ENOSYS, ENOTSUP, EOPNOTSUPP, EPERM, EROFS, EXDEV
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mmreplay._engine.copies.buffers import chunk_copies as evicted
from mmreplay._engine.copies.mutable import stage_mutable_values
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.zarr_nodes import node_documents
from mmreplay._fields.columns import has_chunk
from mmreplay._files import staging
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.catalog import Catalog
from mmreplay._format.links import FORWARD, cut_forward_words
from mmreplay._format.metadata_files import files_for_copy
from mmreplay._format.names import RUNTIME, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import Ids
from mmreplay.errors import DamagedError, StorageError, UnknownTaskError

_T = TypeVar("_T")

_ATTEMPTS = 20
_BLOCK_BYTES = 4 << 20
_NO_LINKS = (EXDEV, EPERM, EMLINK, EROFS, ENOTSUP, EOPNOTSUPP, ENOSYS)


@dataclass(frozen=True)
class CapturedFile:
    name: str  # From the buffer's root.
    size_bytes: int
    used_bytes: int  # Only zeros follow.
    earlier_bytes: int = 0  # Roughly what its array's earlier chunks hold, evicted ones too.


@dataclass(frozen=True)
class CapturedBuffer:
    """A whole buffer but for its runtime files. Nothing of it is synced."""

    path: str
    catalog: Catalog
    files: list[CapturedFile]
    taken_ns: int


@dataclass
class _Chunk:
    array: ArraySpec
    number: int
    record: TaskRecord
    final: bool  # The source will never write to it again.
    is_linked: bool = True

    @property
    def has_mutable_values(self) -> bool:
        layout = self.record.layout
        return (
            layout is not None
            and self.array in layout.mutable_arrays
            and self.record.start < self.record.stop
        )

    @property
    def name(self) -> str:
        return self.array.chunk_name(self.number)

    @property
    def first_id(self) -> int:
        return self.number * self.array.chunk_rows

    @property
    def rows(self) -> int:
        return min(self.record.stop - self.first_id, self.array.chunk_rows)


@contextmanager
def capture(
    store: BufferStore, rng_state: str | None, beside: str, progress: Progress
) -> Iterator[CapturedBuffer]:
    """A writing handle commits, and stages inside the buffer. One that only reads stages in `beside`."""
    root = store.root
    store.check(writing=False)
    with staging.stage(os.path.join(root.location(), RUNTIME) if root.writable else beside) as path:
        taken_ns = time.time_ns()
        if not root.writable:  # The buffer's own permissions do not guard that place.
            os.chmod(os.path.dirname(path), 0o700)
        if root.writable:
            # Under the metadata lock, nothing is evicted or changed.
            catalog, tasks = store.change(lambda: _pin_committed(store, path))
        else:
            catalog, tasks = _pin_live(store, path, progress)
        catalog = replace(catalog, rng_state=rng_state)
        chunks = [chunk for _, _, chunks, _ in tasks for chunk in chunks]
        in_use: dict[ArraySpec, Ids] = {}
        for _, record, own, _ in tasks:
            in_use |= evicted.frames_in_use(path, record)
            mutable = [chunk for chunk in own if chunk.has_mutable_values]
            if mutable and all(chunk.is_linked for chunk in mutable):
                stage_mutable_values(root, record, core.Directory(path), path)
        files = []
        for chunk in tallied(chunks, _size_bytes, progress):
            files.append(_detached(path, chunk, in_use.get(chunk.array)))
        documents = {ZARR_JSON: catalog.encode()}
        for log, record, _, notes in tasks:
            # Read last, so that it is at least every priority that was copied.
            record = replace(record, largest_mass=log.cursor.largest_mass)
            documents |= node_documents(record.layout, record.stop) | record.documents() | notes
        for name in documents:
            os.makedirs(os.path.dirname(os.path.join(path, name)), exist_ok=True)
        core.Directory(path).write(list(documents), list(documents.values()))
        files += [CapturedFile(name, len(content), len(content)) for name, content in documents.items()]
        yield CapturedBuffer(path, catalog, files, taken_ns)


_Pinned = tuple[Catalog, list["_PinnedTask"]]
_PinnedTask = tuple[TaskLog, TaskRecord, list[_Chunk], dict[str, bytes]]


def _note_states(log: TaskLog, record: TaskRecord) -> dict[Any, Any]:
    return {notes.kind: notes.now() for notes in log.metadata_readers if notes.kind.name in record.features}


def _pin_committed(store: BufferStore, path: str) -> _Pinned:
    catalog = store.root.catalog()
    logs = [store.attached(name, task_id) for name, task_id in catalog.task_ids.items()]
    store.commit_all()
    records = [store.root.record(log.name, log.id) for log in logs]
    return catalog, [
        (
            log,
            record,
            _pin(store, record, record.stop, path, lambda *_: None),
            files_for_copy(record, _note_states(log, record)),
        )
        for log, record in zip(logs, records, strict=True)
    ]


def _pin_live(store: BufferStore, path: str, progress: Progress) -> _Pinned:
    """Without the lock, so a task is begun anew if it moves on."""
    catalog, tasks = store.root.catalog(), []
    for name, task_id in catalog.task_ids.items():
        try:
            tasks.append(_pin_live_task(store, name, task_id, path, progress))
        except UnknownTaskError:
            shutil.rmtree(os.path.join(path, escape(name)), ignore_errors=True)
    # Read anew: a task may have gained a feature meanwhile.
    task_ids, version = {log.name: log.id for log, *_ in tasks}, store.root.catalog().format
    return replace(catalog, task_ids=task_ids, format=version), tasks


def _pin_live_task(store: BufferStore, name: str, task_id: int, path: str, progress: Progress) -> _PinnedTask:
    for _ in range(_ATTEMPTS):
        log = store.log(name, task_id)
        revision = log.cursor.known_revision
        committed = store.root.record(name, task_id)
        states = _note_states(log, committed)  # First: later they may lack what has been evicted since.
        start, stop = log.bounds()
        stop = max(stop, committed.stop)  # A splice commits before it publishes.
        record = replace(committed, start=start, stop=stop, synced=stop, capacity=log.capacity)

        def is_unchanged(log: TaskLog = log, revision: int = revision, record: TaskRecord = record) -> bool:
            same = store.log(name, task_id) is log and log.cursor.revision == revision
            return same and log.layout == record.layout

        try:
            # After a power cut, the source may write its unsynced rows anew.
            chunks = _pin(store, record, min(committed.synced, stop), path, progress)
            if is_unchanged():
                return log, record, chunks, files_for_copy(record, states)
        except DamagedError:
            if is_unchanged() and log.bounds()[0] == start:
                raise
        shutil.rmtree(os.path.join(path, escape(name)), ignore_errors=True)
    raise StorageError(f'task {name!r} moves on faster than it can be copied; open the buffer in mode "r+"')


def _pin(
    store: BufferStore, record: TaskRecord, final_below: int, path: str, progress: Progress
) -> list[_Chunk]:
    source = store.root.directory
    chunks = []
    for array in record.layout.arrays if record.layout else ():
        os.makedirs(os.path.join(path, array.directory))
        for number in range(
            array.first_needed_row(record.start) // array.chunk_rows, -(-record.stop // array.chunk_rows)
        ):
            final = not array.mutable and (number + 1) * array.chunk_rows <= final_below
            if has_chunk(source, array, number):
                chunks.append(_Chunk(array, number, record, final))
            elif record.start < record.stop:
                raise source.failure(ENOENT, array.chunk_name(number))
    # Oldest first, to stay ahead of the evictions.
    for chunk in tallied(sorted(chunks, key=lambda chunk: chunk.first_id), _size_bytes, progress):
        try:
            try:
                system.link_from(source, chunk.name, os.path.join(path, chunk.name))
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                chunk.is_linked = False
                if chunk.has_mutable_values:
                    continue
                size_bytes = system.stat_in(source, chunk.name).st_size
                used_bytes = size_bytes if chunk.array.lanes else _size_bytes(chunk)
                copy_file(
                    chunk.name, os.path.join(path, chunk.name), size_bytes, used_bytes, directory=source
                )
        except FileNotFoundError:
            raise source.failure(ENOENT, chunk.name) from None
    if any(chunk.has_mutable_values and not chunk.is_linked for chunk in chunks):
        stage_mutable_values(store.root, record, source, path)  # Now, since nothing keeps them from eviction.
    return chunks


def _size_bytes(chunk: _Chunk) -> int:
    """Before compression."""
    return chunk.rows * chunk.array.field.row_bytes


def tallied(items: list[_T], size_bytes: Callable[[_T], int], progress: Progress) -> Iterator[_T]:
    """The items, with the progress reported after each."""
    done, total = 0, sum(map(size_bytes, items))
    for item in items:
        yield item
        progress(done := done + size_bytes(item), total)


def _detached(path: str, chunk: _Chunk, frames_in_use: Ids | None) -> CapturedFile:
    """Leave in the staged file only what the stored steps need, and unshare it unless it is final."""
    array, record, file = chunk.array, chunk.record, os.path.join(path, chunk.name)
    # Of the frames that are kept behind `start`, only those in use are needed.
    first_needed = record.start if array.lanes else array.first_needed_row(record.start)
    evicted_rows = min(max(first_needed - chunk.first_id, 0), chunk.rows)
    head = _read(file, array.head_bytes(chunk.rows))
    if array.lanes and evicted_rows:
        head = evicted.index_from(
            head, chunk.first_id * array.lanes, record.start * array.lanes, frames_in_use
        )
    head, used_bytes, size_bytes = array.cut(head, chunk.rows)
    if size_bytes > os.stat(file).st_size:
        raise DamagedError(f"{chunk.name} has the wrong size; `mmreplay verify` lists all damage")
    if record.layout and array == record.layout.forward:
        words = np.frombuffer(_read(file, chunk.rows * FORWARD.row_bytes), np.uint32)
        words = cut_forward_words(words, chunk.first_id, record.stop)
        words[:evicted_rows] = 0
        head = words.tobytes()
    if chunk.final and not evicted_rows:
        size_bytes = used_bytes = os.stat(file).st_size
    elif not chunk.has_mutable_values:
        if array.lanes and evicted_rows:
            spans = evicted.spans_of(head)
        else:
            spans = [(max(len(head), evicted_rows * array.field.row_bytes), used_bytes)]
        _copy_spans(file, f"{file}.copy", size_bytes, head, spans)
        os.rename(f"{file}.copy", file)
    row_bytes = array.field.row_bytes // (32 if array.codec else 1)
    return CapturedFile(chunk.name, size_bytes, used_bytes, chunk.first_id * row_bytes)


def _read(file: str, size_bytes: int) -> bytes:
    with open(file, "rb") as opened:
        return opened.read(size_bytes)


def copy_file(
    source: str, target: str, size_bytes: int, used_bytes: int, directory: core.Directory | None = None
) -> None:
    """A new file of `size_bytes`: the source's bytes up to `used_bytes`, then a hole.

    A relative `source` lies in `directory`, if one is given.
    """
    _copy_spans(source, target, size_bytes, b"", [(0, used_bytes)], directory)


def _copy_spans(
    source: str,
    target: str,
    size_bytes: int,
    head: bytes,
    spans: Sequence[evicted.Span],
    directory: core.Directory | None = None,
) -> None:
    """A new file that has `head`, those spans of the source at their own offsets, and holes elsewhere."""
    opener = None if directory is None else partial(system.open_in, directory)
    with open(source, "rb", opener=opener) as reader, open(target, "xb") as writer:
        writer.write(head)
        for offset, end in spans:
            reader.seek(offset)
            writer.seek(offset)
            while offset < end:
                block = reader.read(min(end - offset, _BLOCK_BYTES))
                if not block:
                    raise DamagedError(f"{source} has the wrong size; `mmreplay verify` lists all damage")
                offset += writer.write(block)
        writer.truncate(size_bytes)
