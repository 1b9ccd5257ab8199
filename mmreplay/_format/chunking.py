"""Choosing how many rows the chunks of a new array get. An existing array keeps what its record says."""

import math
from dataclasses import dataclass
from typing import Any

from mmreplay._format.links import INDEX_ROW_BYTES, LINKS
from mmreplay._schema.forms import MAX_ROW_BYTES
from mmreplay._util.arguments import whole_number

_SMALLEST_CHUNK_BYTES = 16 << 10
_LARGEST_CHUNK_BYTES = 64 << 20
_UNBOUNDED_CHUNK_ROWS = 1 << 17
_SMALLEST_PACK_ROWS = 64
_LARGEST_PACK_ROWS = 8192  # A pack's index is written whole when the pack is created.
# References reach back far enough for this many interleaved environments, if the capacity is large enough.
_REACH_ENVS = 4096
_LEAST_REACH_ENVS = 64


@dataclass(frozen=True)
class Chunking:
    """Chooses the sizes of the chunks of one task. A chunk's number of rows is always a power of two.

    Attributes:
        capacity: The task's capacity in steps, or None if it is unbounded.
        step_bytes: What all of the task's fields take for one step.
    """

    capacity: int | None
    step_bytes: int

    def chunk_rows(self, row_bytes: int) -> int:
        """Return the rows of a plain chunk.

        Large chunks need few files and maps. Small ones keep the disk use near the size of the stored steps.
        """
        if self.capacity is None:
            rows = _UNBOUNDED_CHUNK_ROWS
        else:
            # The aim is to take at most 1.25 times the size of the data. What the index leaves of that margin
            # is spare. A stored range spans up to two chunks more than its rows fill, so each chunk gets a
            # little less than half of the spare share, but from 1/128 to 1/24 of the capacity.
            spare_share = 1.25 * self.step_bytes / (self.step_bytes + INDEX_ROW_BYTES) - 1
            rows = int(self.capacity * min(max(spare_share / 2.5, 1 / 128), 1 / 24))
        rows = max(rows, math.ceil(_SMALLEST_CHUNK_BYTES / row_bytes))
        # The index arrays all get one number of rows, so it must suit `links` too.
        return _floor_power_of_two(min(rows, _LARGEST_CHUNK_BYTES // max(row_bytes, LINKS.row_bytes)))

    def pack_rows(self, row_bytes: int) -> int:
        """Return the rows of a pack. A pack grows with its data, so only the oldest one wastes space."""
        rows = _UNBOUNDED_CHUNK_ROWS
        if self.capacity is not None:
            rows = max(self.capacity // 100, _SMALLEST_PACK_ROWS)
        return _floor_power_of_two(min(rows, _LARGEST_PACK_ROWS, _LARGEST_CHUNK_BYTES // row_bytes))

    def reach(self, stack: int) -> int:
        """Return how many steps back a reference to a frame may point, for values of `stack` frames."""
        reach = _REACH_ENVS * (stack + 1)
        if self.capacity is None:
            return reach
        # The steps within reach of the oldest one stay on the disk, so a small task gets a short reach.
        return min(reach, max(self.capacity // 50, _LEAST_REACH_ENVS * (stack + 1)))


def _floor_power_of_two(rows: int) -> int:
    return 1 << (max(rows, 1).bit_length() - 1)


def checked_chunk_rows(rows: Any, row_bytes: int) -> int:
    """Return the `chunk_rows` that a record gives. Raise `ValueError` if no chunk can have that many."""
    count = whole_number("chunk_rows", rows, 1, MAX_ROW_BYTES // row_bytes)
    if count & (count - 1):
        raise ValueError(f"chunk_rows is {count}, which is no power of two")
    return count
