"""The chunks that a copy of a buffer consists of, and linking and copying their files.

Throughout, `holes` has the pages of a file that are not written if they have only zeros. See `holes.py`.
"""

import os
from dataclasses import dataclass
from errno import EMLINK, ENOENT, ENOSYS, ENOTSUP, EOPNOTSUPP, EPERM, EROFS, EXDEV
from functools import partial
from typing import BinaryIO

import numpy as np

from mmreplay._engine.copies.buffers.holes import HoleFinder, parts_to_write
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arrays import Array
from mmreplay._util.id_runs import NO_RUNS, IdRuns
from mmreplay.errors import DamagedError, NotFoundError, StorageError

# The errors by which a file system says that it cannot make this hard link.
_NO_HARD_LINKS = (EXDEV, EPERM, EMLINK, EROFS, ENOTSUP, EOPNOTSUPP, ENOSYS)
_BLOCK_BYTES = 4 << 20

ByteRange = tuple[int, int]
"""The offsets at which a run of bytes begins and ends."""


@dataclass(frozen=True)
class PinnedChunk:
    """A chunk of a pinned task. `record` has the stored range that is pinned."""

    array: ArraySpec
    number: int
    record: TaskRecord
    synced: int  # The rows below this id are durable. After a power cut, others may be written anew.
    is_final: bool  # Whether it is full, and no buffer will ever write to it again.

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


def link_or_copy(source: core.Directory, files: dict[str, int | None], path: str) -> None:
    """Make hard links to files under the same names in `path`, or copies where that is impossible.

    `files` says how many bytes of each file a copy needs. None stands for all.
    """
    for folder in {os.path.dirname(name) for name in files}:
        os.makedirs(os.path.join(path, folder), exist_ok=True)
    if not _link(source, list(files), path):
        holes = HoleFinder.in_directory(source)
        for name, used_bytes in files.items():
            if not os.path.lexists(os.path.join(path, name)):
                _copy_from(source, name, used_bytes, os.path.join(path, name), holes.of(name))


def _link(source: core.Directory, names: list[str], path: str) -> bool:
    """Link the files in order. Return False at the first that the file system cannot link."""
    try:
        source.link(names, [os.path.join(path, name) for name in names])
    except StorageError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        return False
    return True


def _copy_from(source: core.Directory, name: str, used_bytes: int | None, target: str, holes: IdRuns) -> None:
    try:
        with open(name, "rb", opener=partial(system.open_in, source)) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            ranges = [(0, size_bytes if used_bytes is None else used_bytes)]
            copy_ranges(file, target, size_bytes, ranges, holes)
    except FileNotFoundError:
        raise source.failure(ENOENT, name) from None


def link_checkpoint(source: str, path: str) -> None:
    """Make `path` a copy of a checkpoint, out of hard links. Raise `NotFoundError` if that is pruned."""
    files: dict[str, int | None] = {}
    try:
        directory = core.Directory(source)
        for folder, _, names in os.walk(source):
            inside = os.path.relpath(folder, source)
            os.makedirs(os.path.join(path, inside), exist_ok=True)
            files |= {os.path.join(inside, name): None for name in names}
        link_or_copy(directory, files, path)
    finally:
        # A checkpoint is renamed before it is deleted. So if it is still there, no file was missed.
        if not os.path.isdir(source):
            raise NotFoundError(ENOENT, f"newer checkpoints have displaced {source} meanwhile")


def copy_ranges(
    source: BinaryIO, target: str, size_bytes: int, ranges: list[ByteRange], holes: IdRuns, head: bytes = b""
) -> None:
    """Create a file that has `head`, those ranges of the source at their own offsets, and holes elsewhere."""
    with open(target, "xb") as writer:
        writer.write(head)
        _write_ranges(source, writer, ranges, holes)
        writer.truncate(size_bytes)


def _write_ranges(source: BinaryIO, writer: BinaryIO, ranges: list[ByteRange], holes: IdRuns) -> None:
    for offset, end in ranges:
        source.seek(offset)
        while offset < end:
            block = source.read(min(end - offset, _BLOCK_BYTES))
            if not block:
                raise wrong_size(source.name)
            write_at(writer, offset, block, holes)
            offset += len(block)


def write_at(writer: BinaryIO, offset: int, content: bytes, holes: IdRuns) -> None:
    """Write into a part of a file that has had nothing so far."""
    for start, part in parts_to_write(content, offset, holes):
        writer.seek(start)
        writer.write(part)


def replace_by_copy(
    file: str, size_bytes: int, ranges: list[ByteRange], head: bytes = b"", holes: IdRuns = NO_RUNS
) -> None:
    """Replace a hard link by a file of its own, with the content that `copy_ranges` gives it."""
    with open(file, "rb") as source:
        copy_ranges(source, f"{file}.copy", size_bytes, ranges, holes, head)
    os.rename(f"{file}.copy", file)


def unshare(file: str, used_bytes: int, holes: IdRuns) -> None:
    """Replace a hard link to a checkpoint's file by a reflink, or else by a copy of its first bytes.

    A reflink is never made to a file of a live buffer. A store through an existing map of that file would
    then need new disk blocks, and a full disk would kill the process.
    """
    with open(file, "rb") as source, open(f"{file}.copy", "xb") as writer:
        if not system.clone_file(source.fileno(), writer.fileno()):
            _write_ranges(source, writer, [(0, used_bytes)], holes)
            writer.truncate(os.fstat(source.fileno()).st_size)
    os.rename(f"{file}.copy", file)


def read_range(file: str, offset: int, size_bytes: int) -> bytes:
    with open(file, "rb") as opened:
        opened.seek(offset)
        return opened.read(size_bytes)


def read_rows(path: str, array: ArraySpec, start: int, stop: int) -> Array:
    """Return a run of rows of a plain array, from its chunks under `path`."""
    rows = np.empty((stop - start, *array.field.shape), array.field.dtype)
    for number in array.chunks(start, stop):
        first_id = number * array.chunk_rows
        first, last = max(start, first_id), min(stop, first_id + array.chunk_rows)
        part = rows[first - start : last - start]
        with open(os.path.join(path, array.chunk_name(number)), "rb") as file:
            file.seek((first - first_id) * array.field.row_bytes)
            if file.readinto(part.data) < part.nbytes:
                raise wrong_size(array.chunk_name(number))
    return rows


def wrong_size(name: str) -> DamagedError:
    """Return the error for a file that turns out to be too short while it is copied."""
    return DamagedError(f"{name} has the wrong size; `mmreplay verify` lists all damage")
