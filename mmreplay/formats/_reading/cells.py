"""A home-made source's cells: empty ones, lists of varying length, and text among numbers.

This carries out the options `text` and `ragged`. An empty cell gets zeros and a mark in the group `GAPS`,
since its row may yet turn out to be no step. `Finisher` refuses the marks that are left.
"""

from functools import partial

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path
from mmreplay.formats._containers import columns as kinds
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.names import CORE, GAPS, LACKS_NEXT_OBS
from mmreplay.formats._reading.segment_columns import SegmentColumns
from mmreplay.formats._refusals import RefusalError, Remedy, UnevenListsError, leaving_out


def settle_cells(context: ImportContext, segment: Segment) -> None:
    """Give each of a segment's columns its final kind, and mark the empty cells."""
    columns, given = segment.columns, context.layout
    count = columns.count_steps(segment.where)
    for path, column in list(columns.items()):
        name, is_text = segment.theirs[path], kinds.is_text(column)
        is_free_text = is_text and path[0] not in CORE  # It may be empty.
        if is_text and name in given.text:
            context.used.add(f"--text {name}")
        elif not is_text and name in given.ragged and (column.shape[1:] or column.dtype.hasobject):
            context.used.add(f"--ragged {name}")
            columns[path] = kinds.with_zeros(kinds.as_ragged_rows(column) if column.shape[1:] else column)
        elif is_text and (stray := kinds.find_stray_text(column)):
            if path[0] in CORE or given.map.get(name):
                cause = f"{name} in {segment.where} cannot be stored as numbers: {stray}"
                raise RefusalError(cause, Remedy(f"If {name} is text", text=(name,)), leaving_out(name))
            del columns[path]
            context.skipped[name] = f"{stray}; --text {name} stores it as text"
        elif isinstance(column, kinds.NullableColumn) and len(column) == count and not is_free_text:
            _mark_gaps(columns, path, *context.memoize((segment.where, path), partial(_find_gaps, column)))
    _fill_next_obs(columns)


def _find_gaps(column: kinds.NullableColumn) -> tuple[Ids, bool]:
    """Return the rows of the empty cells, and whether the column's lists vary in length."""
    try:
        return np.flatnonzero(column.find_gaps()), False
    except UnevenListsError as error:
        try:
            return np.flatnonzero(kinds.as_ragged_rows(column).find_gaps()), True
        except ValueError:  # They differ in more than their first axis.
            raise error from None


def _mark_gaps(columns: SegmentColumns, path: Path, rows: Ids, is_ragged: bool) -> None:
    if is_ragged or len(rows):
        columns[path] = kinds.with_zeros(kinds.as_ragged_rows(columns[path]) if is_ragged else columns[path])
    if len(rows):
        columns[GAPS, *path] = numbers = np.zeros(columns[path].shape[0], np.int64)
        numbers[rows] = rows + 1


def _fill_next_obs(columns: SegmentColumns) -> None:
    """Where all of `next_obs` is empty, let `obs` stand in for it, and mark those rows."""
    pairs = {path: columns.get(("obs", *path[1:])) for path in columns.select("next_obs")}
    fitting = {
        path: obs for path, obs in pairs.items() if obs is not None and obs.shape == columns[path].shape
    }
    if pairs and all(path in fitting and (GAPS, *path) in columns for path in pairs):
        columns[LACKS_NEXT_OBS] = lacks = np.all([columns[GAPS, *path][:] > 0 for path in pairs], axis=0)
        for path, obs in fitting.items():
            columns[path] = kinds.choose_rows(lacks, obs, columns[path])
            columns[GAPS, *path] = columns[GAPS, *path][:] * ~lacks
