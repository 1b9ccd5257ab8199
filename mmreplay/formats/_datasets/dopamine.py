"""Dopamine: a gzipped array for each column of a ring. Frames are single, and zeros precede each episode."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import (
    DataColumns,
    column_in_file,
    iter_blocks,
    ring_order,
    take_rows,
)
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import TERMINALS, TRUNCATIONS, read_flags

_FILE = re.compile(
    r"(?P<folder>.*)/(?P<store>\$store\$_)?(?P<name>[^/]+)_ckpt\.(?P<number>\d{1,9})\.gz", re.ASCII
)
_NEEDED = ("observation", "action", "reward", "terminal", "add_count")


def recognises(context: ImportContext) -> bool:
    return any(match and match["store"] for match in map(_FILE.fullmatch, context.source.files))


def read(context: ImportContext) -> Iterator[Segment]:
    source, checkpoints = context.source, dict[tuple[str, int], dict[str, str]]()
    for match in filter(None, map(_FILE.fullmatch, source.files)):
        if match["store"] or match["name"] == "add_count":
            checkpoints.setdefault((match["folder"], int(match["number"])), {})[match["name"]] = match[0]
    if not checkpoints:
        raise FormatError(f"{source.name} has no file such as $store$_observation_ckpt.0.gz")
    context.note("obs is a single frame; sample with mr.History(3) for the stacks that the agent saw")
    before = ("", 0)
    for (folder, number), files in sorted(checkpoints.items()):
        where = f"{source.name_of(folder)}, checkpoint {number}"
        if missing := [name for name in _NEEDED if name not in files]:
            raise FormatError(f"{where} lacks the file of {missing[0]}; import the folder that has them all")
        with ExitStack() as closing:
            opened = {name: closing.enter_context(source.open(file)) for name, file in files.items()}
            added = int(pickles.read(opened.pop("add_count"), where))
            columns = context.name_columns(
                {name: _column(pickles.decompressed(file)) for name, file in opened.items()}
            )
            if len(sizes := {column.shape[0] for column in columns.values()}) > 1:
                raise FormatError(f"the arrays in {where} differ in length")
            order = ring_order(added % size, size) if added >= (size := sizes.pop()) else np.arange(added)
            if folder == before[0] and 0 < added - before[1] < len(order):
                context.add_counted_note(
                    "{} rows are in two checkpoints, and are taken once", len(order) - added + before[1]
                )
                order = order[before[1] - added :]
            before = folder, added
            kept, ends = context.memoize(where, lambda: _steps(context, columns, order))  # noqa: B023
            steps = {path: take_rows(column, kept) for path, column in columns.items()}
            yield Segment(steps | {TRUNCATIONS: ends & ~read_flags(steps[TERMINALS], "terminal")}, where)


def _column(file: Any) -> Any:
    shape, is_fortran, dtype = pickles.npy_header(file)
    if is_fortran or dtype.hasobject or not shape:
        raise ValueError("an array is not as Dopamine writes them")
    return column_in_file(file, file.tell(), shape, dtype)


def _steps(context: ImportContext, columns: DataColumns, order: Ids) -> tuple[Ids, Mask]:
    """(the rows that are no padding, whether padding follows each)."""
    is_zero = np.ones(columns[TERMINALS].shape[0], bool)
    for column in columns.values():
        for first, block in iter_blocks(column):
            is_zero[first : first + len(block)] &= ~block.any(axis=1)
    is_zero, terminals = is_zero[order], read_flags(columns[TERMINALS], "terminal")[order]
    after_ends = is_zero[np.flatnonzero(terminals[:-1]) + 1]
    if not (after_ends.all() if len(after_ends) else is_zero[:1].any()):
        return order, np.zeros(len(order), bool)
    context.add_counted_note("{} rows of zeros before episodes are dropped as padding", is_zero.sum())
    return order[~is_zero], np.append(is_zero[1:], False)[~is_zero]
