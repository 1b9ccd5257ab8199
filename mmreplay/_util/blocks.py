"""Going through many rows in little memory."""

from collections.abc import Iterator

import numpy as np

from mmreplay._util.arguments import Mask

BLOCK_BYTES = 8 << 20


def blocks(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The range in pieces of about `BLOCK_BYTES`."""
    rows = max(BLOCK_BYTES // max(row_bytes, 1), 1)
    for first in range(start, stop, rows):
        yield first, min(first + rows, stop)


def true_runs(mask: Mask, first_id: int) -> list[tuple[int, int]]:
    """(start, stop) of each run of true values, where the mask's first value is that of `first_id`."""
    edges = (first_id + np.flatnonzero(np.diff(mask, prepend=False, append=False))).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
