"""Giving a capture its own copies of the chunks that it cannot share with the buffer.

A chunk cannot be shared if the buffer may still write to it, or if it holds evicted steps. A task deletes
only whole chunks, so its oldest ones hold such steps, and a copy has zeros in their place. All other bytes
keep their offsets, so that a backup sends again only the pieces that have changed.

In every function, `capture_path` is the folder of the capture, in which the chunks are pinned already.
"""

import os
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._format.arrays import EXTENT_BYTES, ArraySpec
from mmreplay._format.links import LINKS, cut_forward_words
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay.errors import DamagedError, StorageError, UnknownTaskError

_BLOCK_BYTES = 4 << 20
_ABSENT = -1  # The offset and size, in a pack's index, of a value that the pack does not have.

_ByteRange = tuple[int, int]
"""The offsets at which a run of bytes begins and ends."""


@dataclass(frozen=True)
class CapturedFile:
    """One file of a capture."""

    name: str  # It is relative to the buffer's root.
    size_bytes: int
    used_bytes: int  # Only zeros follow these.
    earlier_bytes: int = 0  # This is roughly what its array's earlier chunks hold, evicted ones included.


@dataclass
class PinnedChunk:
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
        """Whether `update` writes to the chunk, so that it is for `copy_mutable_values` to copy."""
        layout = self.record.layout
        has_steps = self.record.start < self.record.stop
        return has_steps and layout is not None and self.array in layout.mutable_arrays


def detach_chunk(capture_path: str, chunk: PinnedChunk, frames_in_use: Ids | None) -> CapturedFile:
    """Replace a pinned chunk by a copy of what the stored steps need of it, unless it can stay as it is.

    For an array of frames, `frames_in_use` has the frames of evicted steps that must be kept.
    """
    array, record = chunk.array, chunk.record
    file = os.path.join(capture_path, chunk.name)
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
    if record.layout and array == record.layout.forward:
        words = np.frombuffer(_read(file, 0, used_bytes), np.uint32)
        words = cut_forward_words(words, chunk.first_id, record.stop)
        words[:evicted_rows] = 0
        head, ranges = words.tobytes(), []
    if chunk.is_final and not evicted_rows:
        size_bytes = used_bytes = file_bytes
    elif not chunk.has_mutable_values:
        with open(file, "rb") as source:
            copy_ranges(source, f"{file}.copy", size_bytes, ranges, head)
        os.rename(f"{file}.copy", file)
    # This only sets the sizes of a backup's pieces, so a guess at the compression will do.
    row_bytes = array.field.row_bytes // (32 if array.codec else 1)
    return CapturedFile(chunk.name, size_bytes, used_bytes, earlier_bytes=chunk.first_id * row_bytes)


def copy_ranges(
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


# Packs


def find_frames_in_use(capture_path: str, record: TaskRecord) -> dict[ArraySpec, Ids]:
    """Return, for each array of frames, the frames of evicted steps that stored steps still refer to."""
    in_use = {}
    for fields in record.layout.sharers if record.layout else ():
        frames = fields[0].data
        if frames != fields[0].array:
            # Later steps cannot reach back to an evicted one.
            stop = min(record.stop, record.start + frames.rows_kept_behind)
            parts = [_read_references(capture_path, stored.array, record.start, stop) for stored in fields]
            references = np.concatenate(parts)
            in_use[frames] = np.unique(references[references < record.start * frames.lanes])
    return in_use


def _read_references(capture_path: str, array: ArraySpec, start: int, stop: int) -> Ids:
    """Return the frames that a run of steps refers to in a deduplicated field's array."""
    content = []
    row_bytes = array.field.row_bytes
    for number in array.chunks(start, stop):
        first_id = number * array.chunk_rows
        first, last = max(start - first_id, 0), min(stop - first_id, array.chunk_rows)
        file = os.path.join(capture_path, array.chunk_name(number))
        content.append(_read(file, first * row_bytes, (last - first) * row_bytes))
    return np.frombuffer(b"".join(content), np.int64)


def _stored_index(file: str, chunk: PinnedChunk, frames_in_use: Ids | None) -> Array:
    """Return a pack's offsets and sizes up to `stop`.

    Evicted steps' values are absent, unless they are in use.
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


# Mutable values


def copy_mutable_values(
    root: BufferDirectory, record: TaskRecord, source: core.Directory, capture_path: str
) -> None:
    """Give the capture its own chunks of a task's mutable arrays, with each step as one update has left it.

    `source` has the task's chunks, or hard links to them.
    """
    arrays = record.layout.mutable_arrays if record.layout else ()
    scratch = f"{capture_path}.mutable"
    for array in arrays:
        os.makedirs(os.path.join(scratch, array.directory), exist_ok=True)
    old, new = _log_in(source, record), _log_in(core.Directory(scratch), record)
    try:
        _copy_mutable_rows(root, old, new, renews_checksums=False)
        if _has_other_checksums_now(root, record):
            _copy_mutable_rows(root, old, new, renews_checksums=True)
    finally:
        old.release()
    for array in arrays:
        for name in map(array.chunk_name, array.chunks(record.start, record.stop)):
            os.rename(os.path.join(scratch, name), os.path.join(capture_path, name))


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
