"""The entries of packs: encoding one, and making values from stacks of them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mmreplay._codecs.base import Compressor, Undecodable
from mmreplay._codecs.image import ImageCodec
from mmreplay._fields import threads
from mmreplay._fields.columns import Columns
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay._schema.encoded import split_frames
from mmreplay._schema.fields import Field, image_codec
from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import DamagedError

_BLOCK_BYTES = 32 << 20
_IMAGE_EFFORT = 4  # How much longer a byte of an image takes than one of the other codecs.


def encode_entry(array: ArraySpec, value: Array) -> bytes:
    if array.codec is None:
        return bytes(value)
    return array.codec.encode(np.ndarray(array.field.shape, array.field.dtype, value))


def entry_bytes(field: Field) -> int:
    """A guess, by which packs get their size."""
    codec = image_codec(field)
    return max(field.row_bytes // field.stack // (codec.usual_ratio if codec else 1), 1)


def pack_write(column: core.Column, entries: list[bytes]) -> core.PackWrite:
    """With one for each step."""
    sizes = np.array([[len(entry)] for entry in entries])
    return core.PackWrite(column, b"".join(entries), sizes, np.empty((0, len(entries), 1), np.int64))


def read_entries(columns: Columns, array: ArraySpec, entries: Ids, stop: int = -1) -> list[bytes]:
    """As they are stored. Those of -1 are empty."""
    wanted, places = core.unique_with_inverse(np.ascontiguousarray(entries))
    found = [b""] * int(wanted[:1].tolist() == [-1])
    for first in range(len(found), len(wanted), core.MAX_ENTRIES):
        data, edges = core.read_entries(columns[array], wanted[first : first + core.MAX_ENTRIES], stop)
        found += [data[start:end].tobytes() for start, end in pairwise(edges.tolist())]
    return [found[place] for place in places.tolist()]


def undecodable(array: ArraySpec, entry: int, reason: object = "") -> DamagedError:
    name = array.chunk_name((step := entry // array.lanes) // array.chunk_rows)
    why = f" ({reason!s:.200})" if reason else ""
    return DamagedError(f"step {step} in {name} cannot be decoded{why}; `mmreplay verify` lists all damage")


def unpack(
    columns: Columns, array: ArraySpec, field: Field, jobs: Sequence[tuple[Ids, Array]], stop: int = -1
) -> None:
    """Each job is the (steps, stack) entries that make up values of `field`, and an array to fill.

    An entry of -1 is padding. Entries are read up to the step `stop`, by default the task's.
    """
    column, frame_bytes = columns[array], array.field.row_bytes
    if isinstance(array.codec, ImageCodec):
        _unpack_images(column, array, array.codec, field, jobs, stop)
        return
    pieces = math.prod(field.shape[: field.stack_axis])  # In so many runs of bytes a frame lies in its stack.
    if array.codec is None and pieces == 1:
        for entries, out in jobs:
            core.copy_entries(column, entries, out, frame_bytes, stop)
        return
    block_rows = max(min(core.MAX_ENTRIES, _BLOCK_BYTES // frame_bytes) // (field.stack * len(jobs)), 1)

    def work(start: int, end: int) -> None:
        for row in range(start, end, block_rows):
            rows = slice(row, min(row + block_rows, end))
            # Fields that share frames mostly share the same ones, and each is decoded once.
            wanted, stacks = core.unique_with_inverse(np.concatenate([entries[rows] for entries, _ in jobs]))
            frames = _frames(column, array, wanted, stop)
            for (_, out), own in zip(jobs, stacks.reshape(len(jobs), -1, field.stack), strict=True):
                core.assemble_stacks(frames, own, out[rows], pieces)

    count = len(jobs[0][0])
    threads.share(work, count, count * len(jobs) * field.row_bytes if array.codec else 0)


def _unpack_images(
    column: core.Column,
    array: ArraySpec,
    codec: ImageCodec,
    field: Field,
    jobs: Sequence[tuple[Ids, Array]],
    stop: int,
) -> None:
    """Each image is decoded straight into the first place that it has, and copied to any others."""
    places: dict[int, list[Array]] = {}
    for entries, out in jobs:
        values = out.view(field.dtype).reshape(len(entries), *field.shape)
        for numbers, value in zip(entries.tolist(), values, strict=True):
            for number, frame in zip(numbers, split_frames(field, value), strict=True):
                places.setdefault(number, []).append(frame)
    for frame in places.pop(-1, ()):
        frame[...] = 0
    wanted, frame_bytes = np.array(sorted(places), np.int64), array.field.row_bytes
    block_rows = max(min(core.MAX_ENTRIES, _BLOCK_BYTES // frame_bytes), 1)

    def work(start: int, end: int) -> None:
        for row in range(start, end, block_rows):
            data, edges = core.read_entries(column, own := wanted[row : min(row + block_rows, end)], stop)
            for number, (first, last) in zip(own.tolist(), pairwise(edges.tolist()), strict=True):
                frame, *others = places[number]
                try:
                    codec.decode_into(data[first:last], frame)
                except ValueError as error:
                    raise undecodable(array, number, error) from None
                for other in others:
                    other[...] = frame

    threads.share(work, len(wanted), len(wanted) * frame_bytes * _IMAGE_EFFORT)


def _frames(column: core.Column, array: ArraySpec, entries: Ids, stop: int) -> list[Any]:
    """A buffer with the bytes of each of some sorted entries."""
    frame_bytes = array.field.row_bytes
    if not isinstance(array.codec, Compressor):
        frames = np.empty((len(entries), frame_bytes), np.uint8)
        core.copy_entries(column, entries, frames, frame_bytes, stop)
        return list(frames)
    padding = [bytes(frame_bytes)] if entries[0] == -1 else []
    data, edges = core.read_entries(column, stored := entries[len(padding) :], stop)
    try:
        return padding + array.codec.decode(data, edges, frame_bytes)
    except Undecodable as error:
        raise undecodable(array, int(stored[error.index])) from None
