"""Leaving evicted and cleared steps out of a copy of a chunk.

A task deletes only whole chunks, so its oldest ones still hold steps below `start`. A copy has zeros in their
place. All other bytes keep their offsets, so that a backup sends again only the pieces that have changed.
"""

import os

import numpy as np

from mmreplay._format.arrays import ArraySpec
from mmreplay._format.record import TaskRecord
from mmreplay._util.arrays import Ids

Span = tuple[int, int]
"""The offsets at which a run of bytes begins and ends."""

_ABSENT = -1


def frames_in_use(path: str, record: TaskRecord) -> dict[ArraySpec, Ids]:
    """For each array of frames, those of evicted steps that stored steps still refer to.

    `path` is the folder in which the task's chunks are staged.
    """
    found = {}
    for sharers in record.layout.sharers if record.layout else ():
        frames = sharers[0].data
        if frames != sharers[0].array:
            stop = min(record.stop, record.start + frames.rows_kept_behind)
            parts = [_references(path, stored.array, record.start, stop) for stored in sharers]
            references = np.concatenate(parts)
            found[frames] = np.unique(references[references < record.start * frames.lanes])
    return found


def _references(path: str, array: ArraySpec, start: int, stop: int) -> Ids:
    parts = [np.empty(0, np.int64)]
    for number in array.chunks(start, stop):
        first_id = number * array.chunk_rows
        first, last = max(start - first_id, 0), min(stop - first_id, array.chunk_rows)
        with open(os.path.join(path, array.chunk_name(number)), "rb") as file:
            file.seek(first * array.field.row_bytes)
            parts.append(np.frombuffer(file.read((last - first) * array.field.row_bytes), np.int64))
    return np.concatenate(parts)


def index_from(index: bytes, first_entry: int, first_stored: int, in_use: Ids | None) -> bytes:
    """A pack's index, less the entries below `first_stored` that are not `in_use`."""
    extents = np.frombuffer(index, np.int64).reshape(-1, 2).copy()
    entries = first_entry + np.arange(len(extents))
    is_gone = entries < first_stored
    if in_use is not None:
        is_gone &= ~np.isin(entries, in_use)
    extents[is_gone] = _ABSENT
    return extents.tobytes()


def spans_of(index: bytes) -> list[Span]:
    """The bytes of a pack that its index points to. Several rows may point to the same."""
    spans: list[Span] = []
    for offset, size_bytes in sorted(np.frombuffer(index, np.int64).reshape(-1, 2).tolist()):
        if offset < len(index):  # It is absent, or damaged.
            continue
        if spans and offset <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], offset + size_bytes)
        else:
            spans.append((offset, offset + size_bytes))
    return spans
