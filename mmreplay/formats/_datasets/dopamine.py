"""Dopamine: checkpoints of a ring buffer, with a gzipped array for each column.

An observation is a single frame, not a stack. Rows of zeros precede each episode as padding.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import column_in_file, iter_blocks
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.names import TERMINALS, TRUNCATIONS
from mmreplay.formats._reading.segment_columns import SegmentColumns, in_next_row, read_flags, ring_order

# This matches paths such as "logs/$store$_observation_ckpt.0.gz" and "logs/add_count_ckpt.0.gz".
_FILE = re.compile(
    r"(?P<folder>.*)/(?P<store>\$store\$_)?(?P<name>[^/]+)_ckpt\.(?P<number>\d{1,9})\.gz", re.ASCII
)
_NEEDED = ("observation", "action", "reward", "terminal", "add_count")


def recognises(context: ImportContext) -> bool:
    return any(match and match["store"] for match in map(_FILE.fullmatch, context.source.files))


def read(context: ImportContext) -> Iterator[Segment]:
    source = context.source
    checkpoints: dict[tuple[str, int], dict[str, str]] = {}  # It has the files of each folder and number.
    for match in filter(None, map(_FILE.fullmatch, source.files)):
        if match["store"] or match["name"] == "add_count":
            checkpoints.setdefault((match["folder"], int(match["number"])), {})[match["name"]] = match[0]
    if not checkpoints:
        raise FormatError(f"{source.name} has no file such as $store$_observation_ckpt.0.gz")
    context.note("obs is a single frame; sample with mr.History(3) for the stacks that the agent saw")
    added_before: dict[str, int] = {}  # It has the `add_count` of each folder's previous checkpoint.
    for (folder, number), files in sorted(checkpoints.items()):
        where = f"{source.name_of(folder)}, checkpoint {number}"
        if missing := [name for name in _NEEDED if name not in files]:
            raise FormatError(f"{where} lacks the file of {missing[0]}; import the folder that has them all")
        with ExitStack() as closing:
            opened = {name: closing.enter_context(source.open(file)) for name, file in files.items()}
            added = int(pickles.read(opened.pop("add_count"), where))
            columns = context.name_columns({name: _open_column(file) for name, file in opened.items()})
            if len(columns.lengths) > 1:
                raise FormatError(f"the arrays in {where} differ in length")
            size = columns.lengths.pop()
            order = ring_order(added % size, size) if added >= size else np.arange(added)
            # Only the rows that were added since the previous checkpoint are taken.
            new = added - added_before.get(folder, added)
            if 0 < new < len(order):
                context.add_counted_note(
                    "{} rows are in two checkpoints, and are taken once", len(order) - new
                )
                order = order[-new:]
            added_before[folder] = added
            kept, ends = context.memoize(where, partial(_drop_padding, context, columns, order))
            steps = columns.take(kept)
            yield Segment(steps | {TRUNCATIONS: ends & ~read_flags(steps[TERMINALS], "terminal")}, where)


def _open_column(compressed: Any) -> Any:
    file = pickles.decompressed(compressed)
    shape, is_fortran, dtype = pickles.npy_header(file)
    if is_fortran or dtype.hasobject or not shape:
        raise ValueError("an array is not as Dopamine writes them")
    return column_in_file(file, file.tell(), shape, dtype)


def _drop_padding(context: ImportContext, columns: SegmentColumns, order: Ids) -> tuple[Ids, Mask]:
    """Return the rows of `order` that are not padding, and for each of them whether padding follows it."""
    is_zero = np.ones(columns[TERMINALS].shape[0], bool)
    for column in columns.values():
        for first, block in iter_blocks(column):
            is_zero[first : first + len(block)] &= ~block.any(axis=1)
    is_zero = is_zero[order]
    terminals = read_flags(columns[TERMINALS], "terminal")[order]
    # Zeros are padding only if they follow every terminal step or, where there is none, begin the buffer.
    after_ends = is_zero[np.flatnonzero(terminals[:-1]) + 1]
    is_padded = after_ends.all() if len(after_ends) else is_zero[:1].any()
    if not is_padded:
        return order, np.zeros(len(order), bool)
    context.add_counted_note("{} rows of zeros before episodes are dropped as padding", is_zero.sum())
    return order[~is_zero], in_next_row(is_zero)[~is_zero]
