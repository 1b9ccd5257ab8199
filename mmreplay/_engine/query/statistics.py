"""Statistics of a field over the whole stored range, in bounded memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.ordering import step_set_blocks
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.steps import StepSet, count_in_range, steps_at_one_moment
from mmreplay._util.arrays import Array, blocks
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path, format_path, nest, resolve_path
from mmreplay.errors import ArgumentError, EmptyError

# Quantiles come from all rows, or from a sample within these limits.
MOST_SAMPLED_ROWS = 1 << 20
_MOST_SAMPLED_BYTES = 128 << 20
_LEAST_SAMPLED_ROWS = 16
_RISK = 0.001  # That a quantile's error is larger than stated.


def field_statistics(
    log: TaskLog, members: StepSet | None, prefix: Path, quantiles: Array | None
) -> dict[str, Any]:
    """Those of one field, or nested ones for a group."""
    log.nonempty_bounds()
    members, start, stop = steps_at_one_moment(log, members)
    if members is not None and not members.step_count.included:
        raise EmptyError(f"task {log.name!r} has no step to describe; {members.exclusions()}", log.name)
    found, prefix = {}, resolve_path(log.fields, prefix)
    paths = log.paths_under(prefix)
    numeric_paths = [path for path in paths if log.fields[path].form.is_numeric]
    for path in numeric_paths or paths:
        form = log.fields[path].form
        if not form.is_numeric:
            raise ArgumentError(f"{format_path(path)} is {form.name}, and has no statistics")
        if quantiles is not None and not form.has_fixed_shape:
            raise ArgumentError(f"{format_path(path)} is {form.name}, and has no quantiles")
        found[path] = _of_column(log, members, path, start, stop)
        if quantiles is not None:
            found[path] |= _quantiles(log, members, path, quantiles, start, stop)
    return found.get(prefix) or nest((path[len(prefix) :], own) for path, own in found.items())


def _quantiles(
    log: TaskLog, members: StepSet | None, path: Path, quantiles: Array, start: int, stop: int
) -> dict[str, Any]:
    field, count = log.fields[path], count_in_range(members, start, stop)
    size = min(max(_MOST_SAMPLED_BYTES // field.row_bytes, _LEAST_SAMPLED_ROWS), MOST_SAMPLED_ROWS, count)
    positions = np.arange(size)
    if size < count:  # One from each of as many equal parts, so Hoeffding's bound holds.
        positions = np.minimum(
            (positions + seeded_random(0).fractions(size)) * (count / size), count - 1
        ).astype(np.int64)
    rows = log.take(path, start + positions if members is None else members.at(positions, start, stop))
    columns = rows.reshape(size, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        found = [
            np.quantile(columns[:, a:b].astype(float), quantiles, axis=0)
            for a, b in blocks(0, columns.shape[1], 8 * size)
        ]
    error = 0.0 if size == count else math.sqrt(math.log(2 / _RISK) / (2 * size)) + 1 / size
    return {
        "quantiles": np.concatenate(found, axis=-1).reshape(quantiles.shape + field.shape),
        "quantile_error": error,
    }


def _blocks(log: TaskLog, members: StepSet | None, path: Path, start: int, stop: int) -> Iterator[Array]:
    """Of the values; of a ragged field, of their items."""
    field = log.fields[path]
    for first, last, mask in step_set_blocks(
        members, start, stop, field.row_bytes * 8 // field.dtype.itemsize
    ):
        for a, b in [(first, last)] if field.form.has_fixed_shape else log.blocks(first, last, 1):
            rows = log.read(path, a, b)[slice(None) if mask is None else mask[a - first : b - first]]
            items = field.form.items(rows)
            if len(items):
                yield items


def _of_column(log: TaskLog, members: StepSet | None, path: Path, start: int, stop: int) -> dict[str, Any]:
    field = log.fields[path]
    if field.dtype.kind == "c":
        raise ArgumentError(f"{format_path(path)} is complex, and has no minimum or maximum")
    shape = field.form.item_shape
    count, mean, squares = 0, np.zeros(shape), np.zeros(shape)
    extremes: list[Array] = []
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in _blocks(log, members, path, start, stop):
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
    if not count and not field.form.has_fixed_shape and log.bounds()[0] == start:
        raise EmptyError(f"every value of {format_path(path)} is empty", log.name)
    if not count:
        raise StaleRead  # The selected steps have been evicted meanwhile.
    figures = {"mean": mean, "std": np.sqrt(squares / count), "min": extremes[0], "max": extremes[1]}
    return {name: np.asarray(value) for name, value in figures.items()}
