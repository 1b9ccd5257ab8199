"""The entries of packs: encoding one, and making values from stacks of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay._base.arguments import Array, Ids
from mmreplay._base.codecs.codec import Undecodable
from mmreplay._base.fields import Field
from mmreplay._fields import threads
from mmreplay._fields.columns import Columns
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay.errors import DamagedError

_BLOCK_BYTES = 32 << 20


def encode_entry(array: ArraySpec, value: Array) -> bytes:
    if array.codec is None:
        return bytes(value)
    return array.codec.encode(np.ndarray(array.field.shape, array.field.dtype, value))


def unpack(
    columns: Columns, array: ArraySpec, field: Field, jobs: Sequence[tuple[Ids, Array]], stop: int = -1
) -> None:
    """Each job is the (steps, stack) entries that make up values of `field`, and an array to fill.

    An entry of -1 is padding. Entries are read up to the step `stop`, by default the task's.
    """
    column, frame_bytes = columns[array], array.field.row_bytes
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
            wanted, stacks = core.distinct(np.concatenate([entries[rows] for entries, _ in jobs]))
            frames = _frames(column, array, wanted, stop)
            for (_, out), own in zip(jobs, stacks.reshape(len(jobs), -1, field.stack), strict=True):
                core.assemble(frames, own, out[rows], pieces)

    count = len(jobs[0][0])
    threads.share(work, count, count * len(jobs) * field.row_bytes if array.codec else 0)


def _frames(column: core.Column, array: ArraySpec, entries: Ids, stop: int) -> list[Any]:
    """A buffer with the bytes of each of some sorted entries."""
    frame_bytes = array.field.row_bytes
    if array.codec is None:
        frames = np.empty((len(entries), frame_bytes), np.uint8)
        core.copy_entries(column, entries, frames, frame_bytes, stop)
        return list(frames)
    padding = [bytes(frame_bytes)] if entries[0] == -1 else []
    data, edges = core.read_entries(column, stored := entries[len(padding) :], stop)
    try:
        return padding + array.codec.decode(data, edges, frame_bytes)
    except Undecodable as error:
        step = int(stored[error.index]) // array.lanes
    name = array.chunk_name(step // array.chunk_rows)
    raise DamagedError(f"step {step} in {name} cannot be decoded; `mmreplay verify` lists all damage")
