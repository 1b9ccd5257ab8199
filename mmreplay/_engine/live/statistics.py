"""Statistics of a field over the whole stored range, in bounded memory."""

from typing import Any

import numpy as np

from mmreplay._base.arguments import Array, Path, label, nest
from mmreplay._base.blocks import blocks
from mmreplay._engine.live.log import Log
from mmreplay.errors import ArgumentError


def field_statistics(log: Log, prefix: Path) -> dict[str, Any]:
    """Those of one field, or nested ones for a group."""
    start, stop = log.stored_bounds()
    paths = log.paths_under(prefix)
    if paths == [prefix]:
        return _of_column(log, prefix, start, stop)
    return nest((path[len(prefix) :], _of_column(log, path, *log.stored_bounds())) for path in paths)


def _of_column(log: Log, path: Path, start: int, stop: int) -> dict[str, Array]:
    field = log.fields[path]
    if field.dtype.kind == "c":
        raise ArgumentError(f"{label(path)} is complex, and has no minimum or maximum")
    count, mean, squares = 0, np.zeros(field.shape), np.zeros(field.shape)
    extremes: list[Array] = []
    with np.errstate(invalid="ignore", over="ignore"):
        for first, last in blocks(start, stop, field.row_bytes * 8 // field.dtype.itemsize):
            rows = log.read(path, first, last)
            extremes += [rows.min(axis=0), rows.max(axis=0)]
            extremes = [np.min(extremes, axis=0), np.max(extremes, axis=0)]
            # Chan's merge of centred sums: a plain sum of squares loses all its digits under a large mean.
            centred = rows.astype(np.float64)
            block_mean = centred.mean(axis=0)
            centred -= block_mean
            shift, total = block_mean - mean, count + len(rows)
            squares += np.einsum("i...,i...->...", centred, centred) + shift**2 * (count * len(rows) / total)
            mean += shift * (len(rows) / total)
            count = total
    figures = {"mean": mean, "std": np.sqrt(squares / count), "min": extremes[0], "max": extremes[1]}
    return {name: np.asarray(value) for name, value in figures.items()}
