"""Immutable tables that are ordered by id. Extending one takes time mostly for the new rows, not the old.

A table is a tuple of one or more runs, oldest first, as in a log-structured merge tree. A run is a tuple of
arrays of one length, of which the first holds ids in ascending order. A row overrides the rows of older runs
that have its id. A new run is merged with those before it until the one before is at least twice as long. So
there are few runs, and each row is merged only a few times.
"""

from collections.abc import Sequence

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask

Run = tuple[Array, ...]
Runs = tuple[Run, ...]

# Merging so few rows costs no more than looking into one more run.
SHORTEST_RUN = 256


def find(ordered: Ids, ids: Ids) -> tuple[Ids, Mask]:
    """Return where each id is, or would be, in an ascending array, and whether it is there."""
    positions = ordered.searchsorted(ids)
    is_there = ordered.take(positions, mode="clip") == ids if len(ordered) else np.zeros(ids.shape, bool)
    return positions, is_there


def merge(parts: Sequence[Run]) -> Run:
    """Return one run with the last row of each id. The parts need not be in order."""
    columns = tuple(np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if (np.diff(columns[0]) > 0).all():
        return columns
    order = np.argsort(columns[0], kind="stable")
    last = order[np.diff(columns[0][order], append=-1) != 0]
    return tuple(column[last] for column in columns)


def extend(runs: Runs, new: Run) -> Runs:
    """Return the table with the rows of one more run."""
    size = len(new[0])
    if not size:
        return runs
    kept = len(runs)  # The runs from this one on are merged with the new one.
    while kept and len(runs[kept - 1][0]) < max(2 * size, SHORTEST_RUN):
        kept -= 1
        size += len(runs[kept][0])
    return (*runs[:kept], new if kept == len(runs) else merge([*runs[kept:], new]))


def flatten(runs: Runs) -> Run:
    """Return the whole table as one run."""
    return runs[0] if len(runs) == 1 else merge(runs)


def rows_at(runs: Runs, ids: Ids) -> Run:
    """Return the rows of those ids that the table has, in order."""
    parts = []
    for run in runs:
        positions, is_there = find(run[0], ids)
        parts.append(tuple(column[positions[is_there]] for column in run))
    return merge(parts)


def cut(runs: Runs, start: int) -> tuple[Run, Runs]:
    """Return the rows whose ids are below `start`, and the table of the rest.

    If no row is below `start`, the table that is returned is the very object `runs`.
    """
    if all(not len(run[0]) or run[0][0] >= start for run in runs):
        return tuple(column[:0] for column in runs[0]), runs
    below, rest = [], []
    for run in runs:
        position = int(run[0].searchsorted(start))
        below.append(tuple(column[:position] for column in run))
        rest.append(tuple(column[position:] for column in run))
    return merge(below), tuple(run for run in rest if len(run[0])) or (rest[0],)


def unshared(runs: Runs, others: Runs) -> list[Run]:
    """Return the runs that only one of two tables has. The tables can differ only at the ids in those."""
    shared = {id(run) for run in runs} & {id(run) for run in others}
    return [run for run in (*runs, *others) if id(run) not in shared]
