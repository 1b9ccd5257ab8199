"""Arrays with two leading axes: (steps, environments), or (episodes, steps)."""

import math
from collections.abc import Iterator

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    BLOCK_BYTES,
    DataColumn,
    DataColumns,
    iter_blocks,
    merge_first_axes,
    row_bytes,
    take_rows,
)
from mmreplay.formats._containers.scratch import RowReorderer
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import LACKS_NEXT_OBS, TERMINALS, has_field, read_flags

_ENDS = (TERMINALS, ("truncations",), ("done",))


def detect_second_axis(context: ImportContext, columns: DataColumns, where: str) -> str | None:
    """Either "envs" or "steps", or None if it is a step's own."""
    if context.second_axis:
        return None if context.second_axis == "values" else context.second_axis
    marks = [column for path, column in columns.items() if path[0] in names.FLAGS]
    has_wide_marks, shape = any(math.prod(column.shape[1:]) > 1 for column in marks), _shape(columns)
    if not has_wide_marks and (shape is None or shape[1] < 2):
        return None
    axis = shape and _by_evidence(columns, shape, has_wide_marks)
    if axis == "steps" or (axis and (has_wide_marks or (not marks and has_field(columns, "rewards")))):
        context.note(
            f"the second axis is taken for {axis}, as the observations or flags show; see --second-axis"
        )
        return axis
    core = [column for path, column in columns.items() if path[0] in ("obs", "actions", "rewards")]
    is_doubtful = has_field(columns, "rewards") or (
        has_field(columns, "actions") and any(c.shape[2:] for c in core)
    )
    if has_wide_marks or (is_doubtful and not marks and not axis):
        raise FormatError(
            f"the arrays in {where} have two leading axes, which could be (steps, environments) or "
            "(episodes, steps). If all arrays begin with those, say which with --second-axis envs or "
            "steps; if the second axis is a step's own, such as its agents, with --second-axis values"
        )
    return None


def _shape(columns: DataColumns) -> tuple[int, ...] | None:
    """The two sizes that the steps' arrays begin with. Observations may have one more along either."""
    observed = {column.shape[:2] for path, column in columns.items() if path[0] == "obs"}
    others = {
        column.shape[:2]
        for path, column in columns.items()
        if path[0] in names.CORE[1:] and (path[0] not in names.FLAGS or math.prod(column.shape[1:]) > 1)
    }
    if len(shapes := others or observed) != 1 or len(shape := min(shapes)) < 2:
        return None
    # A vector that is one longer than the actions' is too common to mean anything.
    is_stepwise = any(
        path[0] in ("rewards", *names.FLAGS) and c.shape[:2] == shape for path, c in columns.items()
    )
    is_stepwise = is_stepwise or all(c.shape[2:] for path, c in columns.items() if path[0] == "obs")
    longer = {(shape[0] + 1, shape[1]), (shape[0], shape[1] + 1)} if is_stepwise else set()
    return shape if observed <= {shape, *longer} else None


def _by_evidence(columns: DataColumns, shape: tuple[int, ...], has_wide_marks: bool) -> str | None:
    for path, obs in columns.items():
        if path[0] == "obs" and obs.shape[:2] != shape and (obs.shape[2:] or has_wide_marks):
            is_sure = has_wide_marks or has_field(columns, "rewards")
            return None if not is_sure else "steps" if obs.shape[0] == shape[0] else "envs"
        reached = columns.get(("next_obs", *path[1:]))
        if (
            path[0] == "obs"
            and reached is not None
            and reached.shape == obs.shape
            and not obs.dtype.hasobject
        ):
            count = max(min(BLOCK_BYTES // row_bytes(obs), 256), 2)
            these, those = np.asarray(obs[:count]), np.asarray(reached[:count])
            along = {
                name: 1 - differing_rows(*(a.reshape(-1, 1, *obs.shape[2:]) for a in pair)).mean()
                if pair[0].size
                else 0
                for name, pair in (
                    ("envs", (these[1:], those[:-1])),
                    ("steps", (these[:, 1:], those[:, :-1])),
                )
            }
            best, other = sorted(along, key=along.__getitem__, reverse=True)
            if along[best] > 0.2 and along[best] > 2 * along[other]:
                return best
    if has_wide_marks and (ends := _ends(columns, shape)).any() and min(shape) > 1:
        return "steps" if ends[:, -1].all() and not ends[:, :-1].any() else None
    return None


def _ends(columns: DataColumns, shape: tuple[int, ...]) -> Mask:
    wide = (
        read_flags(merge_first_axes(columns[p]), p[0])
        for p in _ENDS
        if p in columns and columns[p].shape[:2] == shape
    )
    return np.reshape(np.any([np.zeros(math.prod(shape), bool), *wide], axis=0), shape)


def split_segments(context: ImportContext, columns: DataColumns, axis: str, where: str) -> Iterator[Segment]:
    if (shape := _shape(columns)) is None:
        shapes = {path[0]: column.shape for path, column in columns.items() if path[0] in names.CORE}
        raise FormatError(f"the arrays in {where} do not begin with the same two axes: {shapes}; see --map")
    longer = (shape[0] + 1, shape[1]) if axis == "envs" else (shape[0], shape[1] + 1)
    fitting, single = {}, {}
    for path, column in columns.items():
        if column.shape[:2] in (shape, longer):
            fitting[path] = column
        elif axis == "steps" and path in _ENDS and math.prod(column.shape) == shape[0]:
            single[path] = read_flags(column, path[0])
        elif path[0] in names.CORE:
            raise FormatError(
                f"{path[0]} in {where} has the shape {column.shape}, which --second-axis {axis} does not fit"
            )
        else:
            context.skip(path, "not one row a step")
    ends = _ends(fitting, shape)
    # A row in which an episode ends and others follow is an environment's, and its end is no episode's.
    are_streams = axis == "envs" or bool(_goes_on_after_an_end(fitting, ends))
    merged = {path: merge_first_axes(column) for path, column in fitting.items()}
    shufflers = {path: RowReorderer(column, context.source.scratch) for path, column in merged.items()}
    for index in range(shape[axis == "envs"]):
        if axis == "envs":
            each = {
                p: shufflers[p].reorder(np.arange(index, c.shape[0], shape[1])) for p, c in merged.items()
            }
        else:
            each = {
                p: take_rows(merged[p], range(index * c.shape[1], (index + 1) * c.shape[1]))
                for p, c in fitting.items()
            }
        count = full = shape[axis != "envs"]
        if axis == "steps":
            own = {path: take_rows(column, range(full)) for path, column in each.items()}
            if (count := context.memoize((where, index), lambda: count_written(telling(own)))) < full:  # noqa: B023
                context.note("the zeros at the end of an episode are taken as padding")
            if count and any(c.shape[0] > full for c in each.values()) and ends[index, : count - 1].any():
                count = count if are_streams else int(ends[index].argmax()) + 1
        each = _with_successors(
            each, full, count, ends[:, index] if axis == "envs" else ends[index], are_streams
        )
        each |= {path: (np.arange(count) == count - 1) & flag[index] for path, flag in single.items()}
        yield Segment(each, where, ends_episode=not are_streams, may_hide_resets=are_streams)


def _goes_on_after_an_end(columns: DataColumns, ends: Mask) -> bool:
    for index in np.flatnonzero((ends[:, :-1] & ~ends[:, 1:]).any(axis=1))[:20].tolist():
        after = int((ends[index, :-1] & ~ends[index, 1:]).argmax()) + 1
        later = (
            c[index : index + 1][0, after : ends.shape[1]]
            for p, c in columns.items()
            if p[0] in ("actions", "rewards")
        )
        if any(np.any((values != 0) & (values == values)) for values in later):
            return True
    return False


def _with_successors(columns: DataColumns, full: int, count: int, ends: Mask, is_stream: bool) -> DataColumns:
    """The first `count` steps. In a stream, the observation after an end is the next episode's."""
    found = {path: take_rows(column, range(count)) for path, column in columns.items()}
    for path, column in columns.items():
        if column.shape[0] > full and (successor := (f"next_{path[0]}", *path[1:])) not in found:
            found[successor] = take_rows(column, range(1, count + 1))
            if is_stream and path[0] == "obs":
                found[LACKS_NEXT_OBS] = ends[:count]
    return found


def telling(columns: DataColumns) -> list[DataColumn]:
    """Those that are zero where nothing was written."""
    return [column for path, column in columns.items() if path[0] in names.CORE and path[0] != "not_done"]


def count_written(columns: list[DataColumn], start: int = 0) -> int:
    """The rows up to the last one from `start` on that is not all zeros or NaN; 0 if there is none."""
    count = 0
    for column in sorted(columns, key=row_bytes):
        for first, block in iter_blocks(column, max(count, start)):
            if len(found := np.flatnonzero(((block != 0) & (block == block)).any(axis=1))):
                count = first + int(found[-1]) + 1
    return count
