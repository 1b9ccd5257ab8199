"""Pinning a buffer: making a folder that holds it as it stood at one moment, while writers go on.

- A chunk of an immutable array is *pinned* by a hard link, which takes little time and keeps it from
  eviction. Its rows below `stop` never change, although the buffer may append more.
- Mutable values and priorities are copied (`mutable_copy.py`). Updaters wait only for the last round, and the
  moment lies within that. Appends wait at most while the tasks' stored ranges are read.
- The array `forward` is linked too, and is put right afterwards (`forward_chunks.py`).

A buffer in mode "r" can hold nobody off. Its tasks are pinned one by one, with mutable values from just
after.

Nothing may ever write to a pinned buffer. Throughout, `path` is its folder.
"""

import itertools
import os
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from errno import ENOENT
from typing import NamedTuple

from mmreplay._engine.copies.buffers.chunk_files import PinnedChunk, link_or_copy
from mmreplay._engine.copies.buffers.forward_chunks import cut_chunk, is_final_chunk
from mmreplay._engine.copies.buffers.mutable_copy import Base, ChangedRows, MutableCopy
from mmreplay._engine.durability.settled import run_settled
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.task_files import has_chunk, node_documents
from mmreplay._format.catalog import Catalog
from mmreplay._format.names import STAGED_SUFFIX, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import MetadataStates, files_for_copy
from mmreplay._kernel import core
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.retries import StaleRead
from mmreplay.errors import DamagedError, StorageError, UnknownTaskError

_ATTEMPTS = 20  # How often a reader tries to pin a task that changes under it.
_MOST_ROUNDS = 5  # How many rounds of copying come before the updaters are held off.
_SHORT_ROUND_S = 0.01  # After a round that takes less, the next is the last.
_UPDATER_PATIENCE_S = 0.02  # An updater that keeps its lock for longer is taken to be stopped.
_MOST_PENDING_BYTES = 256 << 20  # So much of the last round is kept in memory until the updaters go on.


class PinnedTask(NamedTuple):
    """A pinned task. `record` has the stored range that is pinned."""

    record: TaskRecord
    chunks: list[PinnedChunk]
    metadata: MetadataStates


class PinnedBuffer(NamedTuple):
    """What a pinned buffer holds. `documents` has the sizes of its files that are not chunks, by name."""

    catalog: Catalog
    tasks: list[PinnedTask]
    documents: dict[str, int]
    taken_ns: int  # The moment, in nanoseconds since 1970.


def pin_buffer(
    store: BufferStore,
    path: str,
    rng_state: str | None,
    progress: Progress,
    base: Base | None = None,
    related: core.Directory | None = None,
) -> PinnedBuffer:
    """Pin a buffer at `path`, which must come from `staging.stage`. Nothing there is synced.

    A store that writes is committed. `rng_state` goes into the catalog. Chunks that are the same in the base
    are shared with it. If the store is a checkpoint's, `related` may be the directory of its buffer.
    """

    def pin_unlocked(store: BufferStore) -> tuple[Catalog, list[PinnedTask], int]:
        shutil.rmtree(path, ignore_errors=True)  # An earlier attempt may have met a rewind.
        taken_ns = time.time_ns()
        return *_pin_without_lock(store, copies, path, progress), taken_ns

    copies = _MutableCopies(f"{path}.mutable", base)
    if store.root.writable:
        catalog, tasks, taken_ns = _pin_with_lock(store, copies, path)
    else:
        catalog, tasks, taken_ns = run_settled(store, pin_unlocked)
    catalog = replace(catalog, rng_state=rng_state)
    documents = {ZARR_JSON: catalog.encode()}
    sizes: dict[str, int] = {}
    for record, chunks, metadata in tasks:
        for index, chunk in enumerate(chunks):
            if record.layout and chunk.array == record.layout.forward:
                is_final = is_final_chunk(path, chunk, related or (base and base.directory))
                chunks[index] = replace(chunk, is_final=is_final)
                if not is_final:
                    cut_chunk(path, chunk, store.root.is_frozen, base)
        documents |= node_documents(record.layout, record.stop) | record.documents()
        documents |= files_for_copy(record, metadata)
        if record.layout and record.layout.erasure:
            sizes[record.erased_list_name] = record.layout.erasure.size_bytes
    for folder in set(map(os.path.dirname, documents)):
        os.makedirs(os.path.join(path, folder), exist_ok=True)
    core.Directory(path).write(list(documents), list(documents.values()))
    return PinnedBuffer(
        catalog, tasks, sizes | {name: len(content) for name, content in documents.items()}, taken_ns
    )


class _MutableCopies:
    """The copies of each task's mutable values and priorities, in numbered folders under `path`."""

    def __init__(self, path: str, base: Base | None) -> None:
        self._folders = (os.path.join(path, str(number)) for number in itertools.count())
        self._base = base
        self._by_task: dict[str, tuple[object, list[MutableCopy]]] = {}

    def of(self, log: TaskLog) -> list[MutableCopy]:
        """Return a task's copies. They begin anew if its arrays have been replaced."""
        layout = log.layout
        if layout is None:
            return []
        arrays = layout.mutable_fields, layout.mutable_checksums, layout.priorities
        identity = (log.timeline, log.id, log.edition, arrays)
        copied, copies = self._by_task.get(log.name, (None, []))
        if copied != identity:
            copies = []
            if layout.mutable_arrays:
                copies.append(MutableCopy(next(self._folders), layout, is_priorities=False))
            if layout.priorities:
                copies.append(MutableCopy(next(self._folders), layout, is_priorities=True))
            if self._base:
                for copy in copies:
                    copy.begin_from(self._base, log)
            self._by_task[log.name] = identity, copies
        return copies

    def take(self, log: TaskLog) -> list[MutableCopy]:
        """Return a task's copies, and forget them."""
        copies = self.of(log)
        self._by_task.pop(log.name, None)
        return copies

    def catch_up(self, logs: list[TaskLog]) -> None:
        """Make rounds until one is short. A task that changes or evicts meanwhile is left for a later one."""
        for _ in range(_MOST_ROUNDS):
            began = time.monotonic()
            for log in logs:
                for copy in self.of(log):
                    with suppress(StaleRead, DamagedError):
                        copy.catch_up(log, *log.bounds())
            if time.monotonic() - began < _SHORT_ROUND_S:
                return


# With the metadata lock


def _pin_with_lock(
    store: BufferStore, copies: _MutableCopies, path: str
) -> tuple[Catalog, list[PinnedTask], int]:
    """Pin all tasks at one moment. The lock is free while the bulk of the mutable values is copied."""
    root = store.root

    def attach_all() -> list[TaskLog]:
        return [store.attach(name, task_id) for name, task_id in root.catalog().task_ids.items()]

    def pin_and_commit() -> tuple[Catalog, list[tuple[TaskLog, PinnedTask]], int]:
        """Under the lock, no chunk is deleted and no metadata changes."""
        logs = attach_all()
        copies.catch_up(logs)
        records = _take_moment(root, logs, copies)
        taken_ns = time.time_ns()
        tasks = [
            (
                log,
                PinnedTask(
                    record, _link_chunks(root, record, record.stop, path), _read_metadata(log, record)
                ),
            )
            for log, record in zip(logs, records, strict=True)
        ]
        # After a power cut, the buffer would overwrite pinned rows that were not synced.
        store.commit_all()
        return root.catalog(), tasks, taken_ns

    copies.catch_up(store.change(attach_all))
    store.flush()  # That leaves little for the commit that follows the moment.
    catalog, tasks, taken_ns = store.change(pin_and_commit)
    for log, task in tasks:
        for copy in copies.take(log):
            copy.move_to(path, task.record.start, task.record.stop)
    return catalog, [task for _, task in tasks], taken_ns


def _take_moment(root: BufferDirectory, logs: list[TaskLog], copies: _MutableCopies) -> list[TaskRecord]:
    """Bring the copies to one moment, and return the tasks' records as of that moment."""
    updated = [(number, log, copy) for number, log in enumerate(logs) for copy in copies.of(log)]
    for _ in range(_MOST_ROUNDS):
        pending: list[tuple[MutableCopy, ChangedRows]] = []
        pending_bytes = 0
        with ExitStack() as held:
            for log in {log.id: log for _, log, _ in updated}.values():
                if log.cursor.hold_updates(_UPDATER_PATIENCE_S):
                    held.callback(log.cursor.release_updates)
            versions = [copy.version(log) for _, log, copy in updated]
            bounds = core.bounds_at_one_moment(tuple(log.cursor for log in logs)).tolist()
            for number, log, copy in updated:
                for changed in copy.changes(log, *bounds[number]):
                    pending_bytes += sum(rows.nbytes for rows in changed.rows.values())
                    if pending_bytes <= _MOST_PENDING_BYTES:
                        pending.append((copy, changed))
                    else:
                        copy.store(changed)
            largest_masses = [log.cursor.largest_mass for log in logs]
            # An updater that seemed to be stopped, and so was not held off, may have gone on.
            is_one_moment = versions == [copy.version(log) for _, log, copy in updated]
        for copy, changed in pending:
            copy.store(changed)
        if is_one_moment:
            break
    return [
        replace(
            root.record(log.name, log.id),
            start=start,
            stop=stop,
            synced=stop,
            capacity=log.capacity,
            largest_mass=mass,
        ).with_offers(log.cursor.offers)
        for log, (start, stop), mass in zip(logs, bounds, largest_masses, strict=True)
    ]


# Without the lock


def _pin_without_lock(
    store: BufferStore, copies: _MutableCopies, path: str, progress: Progress
) -> tuple[Catalog, list[PinnedTask]]:
    """Pin the tasks one by one. Leave out those that are dropped meanwhile."""
    catalog = store.root.catalog()
    tasks = []
    for name, task_id in catalog.task_ids.items():
        try:
            tasks.append(_pin_task(store, name, task_id, copies, path, progress))
        except UnknownTaskError:
            shutil.rmtree(os.path.join(path, escape(name)), ignore_errors=True)
    task_ids = {task.record.name: task.record.id for task in tasks}
    # The format version is read again, since a task may have gained a feature meanwhile.
    return replace(catalog, task_ids=task_ids, format=store.root.catalog().format), tasks


def _pin_task(
    store: BufferStore, name: str, task_id: int, copies: _MutableCopies, path: str, progress: Progress
) -> PinnedTask:
    """Pin one task without a lock. Begin again if it is changed, or if a chunk is evicted too soon."""
    root = store.root

    def is_unchanged() -> bool:
        is_same_log = store.log(name, task_id) is log and log.cursor.revision == revision
        return is_same_log and log.layout == committed.layout

    def pin(frozen: TaskLog) -> PinnedTask:
        start, stop = frozen.bounds()
        stop = max(stop, committed.stop)  # `splice` moves the record before it moves the live cursor.
        record = replace(committed, start=start, stop=stop, synced=stop, capacity=log.capacity)
        # Only synced rows are final. After a power cut, the buffer may write other rows in their place.
        chunks = _link_chunks(root, record, min(committed.synced, stop), path, progress)
        for copy in copies.take(frozen):
            copy.catch_up(frozen, start, stop)
            copy.move_to(path, start, stop)
        # The largest mass is read last, so that it is at least every priority that was copied.
        record = replace(record, largest_mass=log.cursor.largest_mass).with_offers(log.cursor.offers)
        if record.layout and record.layout.has_staged_chunks:
            record = record.with_layout(replace(record.layout, has_staged_chunks=False))
        return PinnedTask(record, chunks, metadata)

    for _ in range(_ATTEMPTS):
        log = store.log(name, task_id)
        revision, start = log.cursor.known_revision, log.bounds()[0]
        committed = root.record(name, task_id)
        try:
            # The metadata is read before the bounds. Later on, it may lack the episodes evicted since.
            metadata = _read_metadata(log, committed)
            if root.is_frozen:
                return PinnedTask(committed, _link_chunks(root, committed, committed.stop, path), metadata)
            task = log.with_frozen_bounds(pin)
            if is_unchanged():
                return task
        except StaleRead:
            pass
        except DamagedError:
            if is_unchanged() and log.bounds()[0] == start:
                raise
        shutil.rmtree(os.path.join(path, escape(name)), ignore_errors=True)
    raise StorageError(f'task {name!r} moves on faster than it can be copied; open the buffer in mode "r+"')


# What both ways share


def _read_metadata(log: TaskLog, record: TaskRecord) -> MetadataStates:
    return {each.kind: each.now() for each in log.metadata_readers if each.kind.name in record.features}


def _link_chunks(
    root: BufferDirectory, record: TaskRecord, final_below: int, path: str, progress: Progress | None = None
) -> list[PinnedChunk]:
    """Link the chunks of the record's stored range that no `MutableCopy` supplies, and return all its chunks.

    The immutable rows below `final_below` will never change.
    """
    chunks, linked = [], []
    forward = record.layout and record.layout.forward
    for array in record.arrays:
        is_copied = array.mutable and array != forward and not root.is_frozen
        for number in array.open_chunks(record.start, record.stop):
            is_final = not array.mutable and (number + 1) * array.chunk_rows <= final_below
            chunk = PinnedChunk(array, number, record, final_below, is_final)
            if is_copied:
                chunks.append(chunk)
            elif has_chunk(root.directory, array, number):
                linked.append(chunk)
            elif record.start < record.stop:
                raise root.directory.failure(ENOENT, chunk.name)
    linked.sort(key=lambda chunk: chunk.first_id)  # The oldest go first, to stay ahead of the evictions.
    advance = progress_counter(progress or (lambda *_: None), sum(chunk.data_bytes for chunk in linked))
    # A writer links all in one call, which needs the GIL only once while the metadata lock is held.
    for group in [linked] if progress is None else [[chunk] for chunk in linked]:
        files = {chunk.name: None if chunk.array.lanes else chunk.data_bytes for chunk in group}
        if record.layout and record.layout.has_staged_chunks:
            files = {name: size for name, size in files.items() if not _link_staged(root, name, path)}
        link_or_copy(root.directory, files, path)
        advance(sum(chunk.data_bytes for chunk in group))
    if record.layout and record.layout.erasure:
        link_or_copy(root.directory, {record.erased_list_name: None}, path)
    return linked + chunks


def _link_staged(root: BufferDirectory, name: str, path: str) -> bool:
    """Link the file that an unfinished rewrite has staged for a chunk. Return False if there is none."""
    try:
        link_or_copy(root.directory, {name + STAGED_SUFFIX: None}, path)
    except DamagedError:
        return False
    os.rename(os.path.join(path, name + STAGED_SUFFIX), os.path.join(path, name))
    return True
