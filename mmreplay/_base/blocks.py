"""Going through many rows in little memory."""

from collections.abc import Iterator

BLOCK_BYTES = 8 << 20


def blocks(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The range in pieces of about `BLOCK_BYTES`."""
    rows = max(BLOCK_BYTES // max(row_bytes, 1), 1)
    for first in range(start, stop, rows):
        yield first, min(first + rows, stop)
