"""Writing encoded values to packs, and decoding a pack's entries into arrays.

The entry `step * array.lanes + lane` is the encoded value that a step has stored in that lane. The entry -1
stands for padding. A function that takes `stop` may read the entries of any step below that id, published or
not. By default it may read only up to the end of the stored range.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mmreplay._codecs import Compressor, ImageCodec, Undecodable
from mmreplay._fields import threads
from mmreplay._fields.columns import ColumnSet
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay._schema.fields import Field, image_codec, split_frames
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import DamagedError

_BLOCK_BYTES = 32 << 20  # A thread decodes about so much at a time.
_IMAGE_EFFORT = 4  # How many times as long a byte takes to decode with an image codec as with the others.

DecodeJobs = Sequence[tuple[Ids, Array]]
"""Each job has the entries that make up some values, in the shape (steps, stack), and the array to fill."""


def encode_frame(array: ArraySpec, frame: Any) -> bytes:
    """Encode one row of the array with its codec. `frame` is any contiguous buffer with the row's bytes."""
    if array.codec is None:
        return bytes(frame)
    return array.codec.encode(np.ndarray(array.field.shape, array.field.dtype, frame))


def encode_frames(array: ArraySpec, field: Field, values: Array) -> Array:
    """Return the encoded frames of each of a field's values, in the shape (steps, stack). Files stay so."""
    if values.dtype.hasobject:
        return values
    frames = (frame for step in range(len(values)) for frame in split_frames(field, values[step, ...]))
    return object_array([encode_frame(array, frame.tobytes()) for frame in frames]).reshape(-1, field.stack)


def guess_frame_bytes(field: Field) -> int:
    """Guess the size of one encoded frame. The number of steps in a pack is chosen by it."""
    codec = image_codec(field)
    return max(field.row_bytes // field.stack // (codec.usual_ratio if codec else 1), 1)


def prepare_pack_write(column: core.Column, encoded: list[bytes]) -> core.PackWrite:
    """Prepare a write of one encoded value for each step."""
    sizes = np.array([[len(value)] for value in encoded])
    no_references = np.empty((0, len(encoded), 1), np.int64)
    return core.PackWrite(column, b"".join(encoded), sizes, no_references)


def read_encoded(columns: ColumnSet, array: ArraySpec, entries: Ids, stop: int = -1) -> list[bytes]:
    """Return the stored bytes of each entry. Padding gives empty bytes."""
    distinct, positions = core.unique_with_inverse(np.ascontiguousarray(entries))
    contents = [b""] if len(distinct) and distinct[0] == -1 else []
    for first in range(len(contents), len(distinct), core.MAX_ENTRIES):
        data, edges = core.read_entries(columns[array], distinct[first : first + core.MAX_ENTRIES], stop)
        contents += [data[start:end].tobytes() for start, end in pairwise(edges.tolist())]
    return [contents[position] for position in positions.tolist()]


def undecodable_error(array: ArraySpec, entry: int, reason: object = "") -> DamagedError:
    """Return the error for a damaged entry. It names the step and the file."""
    step = entry // array.lanes
    name = array.chunk_name(step // array.chunk_rows)
    why = f" ({reason!s:.200})" if reason else ""
    return DamagedError(f"step {step} in {name} cannot be decoded{why}; `mmreplay verify` lists all damage")


def decode_values(
    columns: ColumnSet, array: ArraySpec, field: Field, jobs: DecodeJobs, stop: int = -1
) -> None:
    """Fill each job's array with values of `field`, from the frames in `array`. Padding gives zeros.

    There are several jobs if fields share their frames. A frame that several of them need is decoded once.
    """
    column, frame_bytes = columns[array], array.field.row_bytes
    if isinstance(array.codec, ImageCodec):
        _decode_images(column, array, array.codec, field, jobs, stop)
        return
    # Unless frames are stacked along the first axis, each lies in its stack in several runs of bytes.
    runs_per_frame = math.prod(field.shape[: field.stack_axis])
    if array.codec is None and runs_per_frame == 1:
        for entries, out in jobs:
            core.copy_entries(column, entries, out, frame_bytes, stop)
        return
    block_rows = max(min(core.MAX_ENTRIES, _BLOCK_BYTES // frame_bytes) // (field.stack * len(jobs)), 1)

    def work(start: int, end: int) -> None:
        for row in range(start, end, block_rows):
            rows = slice(row, min(row + block_rows, end))
            wanted = np.concatenate([entries[rows] for entries, _ in jobs])
            distinct, stacks = core.unique_with_inverse(wanted)
            frames = _decode_frames(column, array, distinct, stop)
            for (_, out), job_stacks in zip(jobs, stacks.reshape(len(jobs), -1, field.stack), strict=True):
                core.assemble_stacks(frames, job_stacks, out[rows], runs_per_frame)

    count = len(jobs[0][0])
    # Without a codec the work is only copying, and a size of 0 keeps it in this thread.
    threads.share(work, count, count * len(jobs) * field.row_bytes if array.codec else 0)


def _decode_frames(column: core.Column, array: ArraySpec, entries: Ids, stop: int) -> list[Any]:
    """Return a buffer with the decoded bytes of each entry. The entries are distinct and sorted."""
    frame_bytes = array.field.row_bytes
    if not isinstance(array.codec, Compressor):
        frames = np.empty((len(entries), frame_bytes), np.uint8)
        core.copy_entries(column, entries, frames, frame_bytes, stop)
        return list(frames)
    padding = [bytes(frame_bytes)] if entries[0] == -1 else []
    stored = entries[len(padding) :]
    data, edges = core.read_entries(column, stored, stop)
    try:
        return padding + array.codec.decode(data, edges, frame_bytes)
    except Undecodable as error:
        raise undecodable_error(array, int(stored[error.index])) from None


def _decode_images(
    column: core.Column, array: ArraySpec, codec: ImageCodec, field: Field, jobs: DecodeJobs, stop: int
) -> None:
    """Decode each image straight into the first frame that needs it, and copy it to any others."""
    targets: dict[int, list[Array]] = {}  # For each entry, views of the frames that it fills.
    for entries, out in jobs:
        values = out.view(field.dtype).reshape(len(entries), *field.shape)
        for stack, value in zip(entries.tolist(), values, strict=True):
            for entry, frame in zip(stack, split_frames(field, value), strict=True):
                targets.setdefault(entry, []).append(frame)
    for frame in targets.pop(-1, ()):
        frame[...] = 0
    distinct, frame_bytes = np.array(sorted(targets), np.int64), array.field.row_bytes
    block_rows = max(min(core.MAX_ENTRIES, _BLOCK_BYTES // frame_bytes), 1)

    def work(start: int, end: int) -> None:
        for row in range(start, end, block_rows):
            block = distinct[row : min(row + block_rows, end)]
            data, edges = core.read_entries(column, block, stop)
            for entry, (first, last) in zip(block.tolist(), pairwise(edges.tolist()), strict=True):
                frame, *others = targets[entry]
                try:
                    codec.decode_into(data[first:last], frame)
                except ValueError as error:
                    raise undecodable_error(array, entry, error) from None
                for other in others:
                    other[...] = frame

    threads.share(work, len(distinct), len(distinct) * frame_bytes * _IMAGE_EFFORT)
