"""How many rows the chunks of a new array get. Stored arrays keep what their record says."""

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
_LARGEST_PACK_ROWS = 8192  # Its index is written whole when it is created.
# References reach back far enough for this many interleaved environments, if the capacity is large enough.
_REACH_ENVS = 4096
_LEAST_REACH_ENVS = 64


@dataclass(frozen=True)
class Chunking:
    """For a task of that capacity, whose fields take `step_bytes` together. Rows come in powers of two."""

    capacity: int | None
    step_bytes: int

    def chunk_rows(self, row_bytes: int) -> int:
        """Many, for few files and maps; but few enough that disk use stays near the data."""
        if self.capacity is None:
            rows = _UNBOUNDED_CHUNK_ROWS
        else:
            # A stored range spans up to two chunks more than its rows fill. They get what the index leaves
            # of a quarter of the data's size, within limits.
            spare = 1.25 * self.step_bytes / (self.step_bytes + INDEX_ROW_BYTES) - 1
            rows = int(self.capacity * min(max(spare / 2.5, 1 / 128), 1 / 24))
        rows = max(rows, math.ceil(_SMALLEST_CHUNK_BYTES / row_bytes))
        return _power_of_two(min(rows, _LARGEST_CHUNK_BYTES // max(row_bytes, LINKS.row_bytes)))

    def pack_rows(self, row_bytes: int) -> int:
        # A pack grows with its data, so only the oldest holds rows that are not needed.
        rows = (
            _UNBOUNDED_CHUNK_ROWS if self.capacity is None else max(self.capacity // 100, _SMALLEST_PACK_ROWS)
        )
        return _power_of_two(min(rows, _LARGEST_PACK_ROWS, _LARGEST_CHUNK_BYTES // row_bytes))

    def reach(self, stack: int) -> int:
        """The most steps back that a reference to a frame may point."""
        # The steps within reach of the oldest one stay on the disk, so a small task gets a short reach.
        reach = _REACH_ENVS * (stack + 1)
        if self.capacity is None:
            return reach
        return min(reach, max(self.capacity // 50, _LEAST_REACH_ENVS * (stack + 1)))


def _power_of_two(rows: int) -> int:
    return 1 << (max(rows, 1).bit_length() - 1)


def checked_chunk_rows(rows: Any, row_bytes: int) -> int:
    """Of a record."""
    count = whole_number("chunk_rows", rows, 1, MAX_ROW_BYTES // row_bytes)
    if count & (count - 1):
        raise ValueError(f"chunk_rows is {count}, which is no power of two")
    return count
