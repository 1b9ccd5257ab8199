"""Computes statistics of a field over the steps of a task or a selection, in bounded memory."""

import math
from typing import Any

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.steps import StepSet, count_in_range, step_set_blocks, steps_at_one_moment
from mmreplay._util.arrays import Array, blocks
from mmreplay._util.moments import RunningMoments
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path, format_path, nest, resolve_path
from mmreplay.errors import ArgumentError, EmptyError

# Quantiles come from all rows, or from a sample within these limits.
MOST_SAMPLED_ROWS = 1 << 20
_MOST_SAMPLED_BYTES = 128 << 20
_LEAST_SAMPLED_ROWS = 16
_RISK = 0.001  # The probability that a sampled quantile's error is larger than stated.


def field_statistics(
    log: TaskLog, step_set: StepSet | None, prefix: Path, quantiles: Array | None
) -> dict[str, Any]:
    """Return the statistics of the field at `prefix`, or a nested dict of them if that is a group.

    A group's text fields are left out. `step_set` is None for all steps of the task.
    """
    log.nonempty_bounds()
    step_set, start, stop = steps_at_one_moment(log, step_set)
    if step_set is not None and not step_set.step_count.included:
        raise EmptyError(f"task {log.name!r} has no step to describe; {step_set.exclusions()}", log.name)
    prefix = resolve_path(log.fields, prefix)
    paths = log.paths_under(prefix)
    numeric_paths = [path for path in paths if log.fields[path].form.is_numeric]
    if not numeric_paths:
        form = log.fields[paths[0]].form
        raise ArgumentError(f"{format_path(paths[0])} is {form.name}, and has no statistics")
    by_path = {}
    for path in numeric_paths:
        form = log.fields[path].form
        if quantiles is not None and not form.has_fixed_shape:
            raise ArgumentError(f"{format_path(path)} is {form.name}, and has no quantiles")
        by_path[path] = _moments(log, step_set, path, start, stop)
        if quantiles is not None:
            by_path[path] |= _quantiles(log, step_set, path, quantiles, start, stop)
    return by_path.get(prefix) or nest((path[len(prefix) :], stats) for path, stats in by_path.items())


def _quantiles(
    log: TaskLog, step_set: StepSet | None, path: Path, quantiles: Array, start: int, stop: int
) -> dict[str, Any]:
    """Return the `quantiles` of each element, and `quantile_error`, which is 0 if all rows were read."""
    field = log.fields[path]
    count = count_in_range(step_set, start, stop)
    size = min(max(_MOST_SAMPLED_BYTES // field.row_bytes, _LEAST_SAMPLED_ROWS), MOST_SAMPLED_ROWS, count)
    positions = np.arange(size)
    if size < count:
        # Draw one row from each of `size` equal parts, so that Hoeffding's bound holds.
        drawn = (positions + seeded_random(0).fractions(size)) * (count / size)
        positions = np.minimum(drawn, count - 1).astype(np.int64)
    rows = log.take(path, start + positions if step_set is None else step_set.at(positions, start, stop))
    columns = rows.reshape(size, -1)
    values = np.empty((*quantiles.shape, columns.shape[1]))
    with np.errstate(invalid="ignore", over="ignore"):
        for first, last in blocks(0, columns.shape[1], 8 * size):
            values[..., first:last] = np.quantile(columns[:, first:last].astype(float), quantiles, axis=0)
    # Hoeffding's bound on how far a sampled quantile's rank is off, as a share of all rows.
    error = 0.0 if size == count else math.sqrt(math.log(2 / _RISK) / (2 * size)) + 1 / size
    return {"quantiles": values.reshape(quantiles.shape + field.shape), "quantile_error": error}


def _moments(log: TaskLog, step_set: StepSet | None, path: Path, start: int, stop: int) -> dict[str, Any]:
    """Return the mean, the standard deviation, the minimum and the maximum of each element.

    For a ragged field, they are taken over the items of all its values.
    """
    field = log.fields[path]
    if field.dtype.kind == "c":
        raise ArgumentError(f"{format_path(path)} is complex, and has no minimum or maximum")
    moments = RunningMoments()
    float_row_bytes = field.row_bytes * 8 // field.dtype.itemsize
    for first, last, mask in step_set_blocks(step_set, start, stop, float_row_bytes):
        # For values of variable length, `row_bytes` is only a guess, so the block may need splitting.
        for low, high in blocks(first, last, log.values.max_value_bytes([path], first, last)):
            rows = log.read(path, low, high)
            items = field.form.items(rows if mask is None else rows[mask[low - first : high - first]])
            if len(items):
                moments.add(items)
    if moments.count:
        return moments.figures()
    if log.bounds()[0] == start < stop:
        raise EmptyError(f"every value of {format_path(path)} is empty", log.name)
    raise StaleRead  # The selected steps have been evicted meanwhile.
