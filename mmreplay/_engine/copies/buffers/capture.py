"""Capturing a buffer: pinning it, and then *detaching* the chunks that a copy cannot share with it.

Detaching replaces a hard link by a file of the copy's own:

- The last chunk of each array may still grow, and a checkpoint's mutable chunks must not be written to. Their
  copies have the rows below `stop`. So the capture shares only files that nobody will write to.
- A task deletes only whole chunks, so its oldest ones hold evicted steps. Their copies have zeros in place of
  those. All other bytes keep their offsets, so that a backup sends again only the pieces that have changed.

Throughout, `path` is the folder of the capture. An array has `lanes` if its chunks are packs, and their
number is how many values one step can have in a pack.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mmreplay._engine.copies.buffers.chunk_files import (
    ByteRange,
    PinnedChunk,
    read_range,
    read_rows,
    replace_by_copy,
    unshare,
    wrong_size,
)
from mmreplay._engine.copies.buffers.holes import erased_pages
from mmreplay._engine.copies.buffers.pinning import pin_buffer
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.buffer_directory import read_erased
from mmreplay._files import staging
from mmreplay._format.arrays import EXTENT_BYTES, ArraySpec
from mmreplay._format.catalog import Catalog
from mmreplay._format.names import RUNTIME
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.id_runs import NO_RUNS, IdRuns

_ABSENT = -1  # The offset and size, in a pack's index, of a value that the pack does not have.


@dataclass(frozen=True)
class CapturedFile:
    """One file of a capture."""

    name: str  # The name is relative to the buffer's root.
    size_bytes: int
    used_bytes: int  # After this many bytes, the file has only zeros.
    earlier_bytes: int = 0  # The rough size of its array's earlier chunks, evicted ones included.
    holes: IdRuns = NO_RUNS  # The pages that a copy leaves out if they have only zeros.


@dataclass(frozen=True)
class CapturedBuffer:
    """A folder that holds a whole buffer but for its runtime files. Nothing in it is synced."""

    path: str
    catalog: Catalog
    files: list[CapturedFile]
    taken_ns: int  # The moment that it shows, in nanoseconds since 1970.
    is_publication: bool = False


@contextmanager
def capture(
    store: BufferStore,
    rng_state: str | None,
    beside: str,
    progress: Progress,
    *,
    is_only_read: bool = False,
    related: core.Directory | None = None,
) -> Iterator[CapturedBuffer]:
    """Yield a capture of the buffer, and delete it afterwards unless the caller has moved it away.

    A store that writes commits, and puts the folder inside the buffer. One that only reads puts it into the
    directory `beside`. A capture that `is_only_read` shares the mutable chunks of a checkpoint too.
    `related` is as for `pin_buffer`.
    """
    root = store.root
    store.check(writing=False)
    with staging.stage(os.path.join(root.location(), RUNTIME) if root.writable else beside) as path:
        if not root.writable and os.path.basename(beside) != RUNTIME:
            os.chmod(os.path.dirname(path), 0o700)  # The buffer's own permissions do not guard that place.
        pinned = pin_buffer(store, path, rng_state, progress, related=related)
        total_bytes = sum(chunk.data_bytes for task in pinned.tasks for chunk in task.chunks)
        advance, directory = progress_counter(progress, total_bytes), core.Directory(path)
        files = []
        for record, chunks, _ in pinned.tasks:
            erased = read_erased(directory, record).listed
            frames_in_use = _find_frames_in_use(path, record, erased)
            for chunk in chunks:
                holes = erased_pages(record.layout, chunk.array, chunk.number, erased)
                files.append(_detach_chunk(path, chunk, frames_in_use.get(chunk.array), holes, is_only_read))
                advance(chunk.data_bytes)
        files += [CapturedFile(name, size_bytes, size_bytes) for name, size_bytes in pinned.documents.items()]
        yield CapturedBuffer(path, pinned.catalog, files, pinned.taken_ns)


def _detach_chunk(
    path: str, chunk: PinnedChunk, frames_in_use: Ids | None, holes: IdRuns, is_only_read: bool
) -> CapturedFile:
    """Replace a pinned chunk by a copy of what the stored steps need of it, unless it can stay as it is.

    For an array of frames, `frames_in_use` has the frames of evicted steps that must be kept.
    """
    array, record = chunk.array, chunk.record
    file = os.path.join(path, chunk.name)
    first_needed = record.start if array.lanes else array.first_needed_row(record.start)
    evicted_rows = min(max(first_needed - chunk.first_id, 0), chunk.rows)
    status = os.stat(file)
    # The copy gets `head` at its start, and the `ranges` of the old file.
    if chunk.is_final and not evicted_rows:
        used_bytes = size_bytes = status.st_size
        head, ranges = b"", []
    elif array.lanes:
        index = _stored_index(file, chunk, frames_in_use)
        offsets, sizes = index.T
        used_bytes = size_bytes = int((offsets + sizes)[offsets != _ABSENT].max(initial=array.chunk_bytes))
        head = index.tobytes().ljust(array.chunk_bytes, b"\xff")
        ranges = _ranges_of_values(index, len(head)) if evicted_rows else [(len(head), used_bytes)]
    else:
        used_bytes, size_bytes = chunk.data_bytes, array.chunk_bytes
        head, ranges = b"", [(evicted_rows * array.field.row_bytes, used_bytes)]
    if size_bytes > status.st_size:
        raise wrong_size(chunk.name)
    if evicted_rows or not (chunk.is_final or array.mutable):
        replace_by_copy(file, size_bytes, ranges, head, holes)
    elif not chunk.is_final and status.st_nlink > 1 and not is_only_read:
        unshare(file, used_bytes, holes)
    # This only sets the sizes of a backup's pieces, so a guess at the compression will do.
    row_bytes = array.field.row_bytes // (32 if array.codec else 1)
    return CapturedFile(chunk.name, size_bytes, used_bytes, chunk.first_id * row_bytes, holes)


# Packs


def _find_frames_in_use(path: str, record: TaskRecord, erased: IdRuns) -> dict[ArraySpec, Ids]:
    """Return, for each array of frames, the frames of evicted steps that stored steps still refer to."""
    in_use = {}
    # `sharers` groups the fields by the array that holds their values. A deduplicated field keeps its frames
    # in `data`, and its references to them in `array`. For any other field, the two are the same.
    for fields in record.layout.sharers if record.layout else ():
        frames = fields[0].data
        if frames != fields[0].array:
            # Only the first `rows_kept_behind` stored steps can refer to a frame of an evicted step.
            stop = min(record.stop, record.start + frames.rows_kept_behind)
            is_live = ~erased.mask(record.start, stop)  # A blank row would seem to refer to the first frame.
            parts = [read_rows(path, each.array, record.start, stop)[is_live].ravel() for each in fields]
            references = np.concatenate(parts)
            in_use[frames] = np.unique(references[references < record.start * frames.lanes])
    return in_use


def _stored_index(file: str, chunk: PinnedChunk, frames_in_use: Ids | None) -> Array:
    """Return the (offset, size) of each of a pack's values, for the steps below `stop`.

    The values of evicted steps are marked `_ABSENT`, unless they are among `frames_in_use`.
    """
    lanes = chunk.array.lanes
    index = (
        np.frombuffer(read_range(file, 0, chunk.rows * lanes * EXTENT_BYTES), np.int64).reshape(-1, 2).copy()
    )
    numbers = chunk.first_id * lanes + np.arange(len(index))
    is_gone = numbers < chunk.record.start * lanes
    if frames_in_use is not None and is_gone.any():
        is_gone &= ~np.isin(numbers, frames_in_use)
    index[is_gone] = _ABSENT
    return index


def _ranges_of_values(index: Array, index_bytes: int) -> list[ByteRange]:
    """Return the bytes of a pack that its index points to. Several rows may point to the same bytes."""
    ranges: list[ByteRange] = []
    for offset, size_bytes in sorted(index.tolist()):
        if offset < index_bytes:  # The value is absent, or its offset is damaged.
            continue
        if ranges and offset <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], offset + size_bytes)
        else:
            ranges.append((offset, offset + size_bytes))
    return ranges
