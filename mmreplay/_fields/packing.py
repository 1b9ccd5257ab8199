"""Turning compressed and deduplicated values into pack entries, before the append takes its lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmreplay._base import compression
from mmreplay._base.arguments import Array, Ids, Path
from mmreplay._base.fields import Field
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core

Recent = list[tuple[bytes, int]]
"""The frames of a stream's last step, each with its reference."""


@dataclass
class Packed:
    """What some steps add to one array of packs."""

    write: core.PackWrite
    references: dict[Path, Ids] = field(default_factory=dict)  # Absolute once the write has its ids.
    recent: dict[int, Recent] = field(default_factory=dict)  # By stream.

    def recent_after(self, first_id: int, array: ArraySpec) -> dict[int, Recent]:
        """`recent` with absolute references, given the id that the first step got."""
        base = first_id * array.lanes
        return {
            stream: [
                (frame, reference if reference >= 0 else base - 1 - reference) for frame, reference in frames
            ]
            for stream, frames in self.recent.items()
        }


def pack_rows(column: core.Column, array: ArraySpec, rows: Array) -> Packed:
    """A compressed field: one entry a step."""
    entries = [_encoded(array, row.tobytes()) for row in rows.reshape(len(rows), -1)]
    sizes = np.array([[len(entry)] for entry in entries])
    return Packed(core.PackWrite(column, b"".join(entries), sizes, np.empty((0, len(rows), 1), np.int64)))


def pack_frames(
    column: core.Column,
    array: ArraySpec,
    fields: Mapping[Path, Field],
    rows: Mapping[Path, Array],
    streams: Sequence[int],
    known: Mapping[int, Recent],
    first_id: int,
) -> Packed:
    """Fields that share frames. A frame is reused only if its bytes equal one of its stream's last step.

    `first_id` is the id that the first step is expected to get; the append checks the reach again.
    """
    lanes, stack = array.lanes, next(iter(fields.values())).stack
    stacks = [rows[path].reshape(len(streams), field._pieces, stack, -1) for path, field in fields.items()]
    references = np.empty((len(fields), len(streams), stack), np.int64)
    sizes = np.full((len(streams), lanes), -1)
    entries = []
    recent: dict[int, Recent] = {}
    for step, stream in enumerate(streams):
        oldest = step - array.rows_kept_behind
        candidates = [
            (frame, reference)
            for frame, reference in reversed(recent.get(stream) or known.get(stream, []))
            if (reference // lanes - first_id if reference >= 0 else (-1 - reference) // lanes) >= oldest
        ]
        used: dict[int, bytes] = {}
        lane = 0
        for number, values in enumerate(stacks):
            for position in range(stack):
                frame = values[step, :, position].tobytes()
                for other, reference in candidates:  # noqa: B007
                    if other == frame:
                        break
                else:
                    reference = -1 - (step * lanes + lane)
                    candidates.append((frame, reference))
                    entries.append(_encoded(array, frame))
                    sizes[step, lane] = len(entries[-1])
                    lane += 1
                references[number, step, position] = reference
                used[reference] = frame
        recent[stream] = [(frame, reference) for reference, frame in used.items()]
    write = core.PackWrite(column, b"".join(entries), sizes, references)
    return Packed(write, dict(zip(fields, references, strict=True)), recent)


def _encoded(array: ArraySpec, data: bytes) -> bytes:
    codec = array.field._codec
    return data if codec is None else compression.encode(codec.config, data, array.field.dtype)
