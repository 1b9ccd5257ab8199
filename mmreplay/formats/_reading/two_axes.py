"""Arrays with two leading axes: (steps, environments), or (episodes, steps).

The two layouts are called by their second axis, "envs" and "steps". `shape` is the sizes of the two axes.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    BLOCK_BYTES,
    DataColumn,
    DataColumns,
    merge_first_axes,
    row_bytes,
    take_rows,
    take_rows_of_each,
)
from mmreplay.formats._containers.scratch import RowReorderer
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import (
    LACKS_NEXT_OBS,
    TERMINALS,
    TRUNCATIONS,
    has_field,
    is_wide,
    read_flags,
    select_columns,
)
from mmreplay.formats._reading.preallocated import count_written_rows, is_written, zero_if_unwritten

_ENDING_PATHS = (TERMINALS, TRUNCATIONS, ("done",))
_MOST_COMPARED_ROWS = 256
_MOST_PROBED_ROWS = 20


def detect_second_axis(context: ImportContext, columns: DataColumns, where: str) -> str | None:
    """Return "envs" or "steps", or None if the second axis belongs to a step's own values."""
    if context.second_axis:
        return None if context.second_axis == "values" else context.second_axis
    flags = select_columns(columns, names.FLAGS)
    has_wide_flags = any(map(is_wide, flags.values()))
    has_rewards = has_field(columns, "rewards")
    shape = _leading_shape(columns)
    if not has_wide_flags and (shape is None or shape[1] < 2):
        return None
    axis = None if shape is None else _infer_axis(columns, shape, has_wide_flags)
    # With one flag a row, or with neither flags nor rewards, the "environments" may be one step's agents.
    if axis == "steps" or (axis == "envs" and (has_wide_flags or (has_rewards and not flags))):
        context.note(
            f"the second axis is taken for {axis}, as the observations or flags show; see --second-axis"
        )
        return axis
    has_third_axis = any(c.shape[2:] for c in select_columns(columns, ("obs", "actions", "rewards")).values())
    is_doubtful = has_rewards or (has_field(columns, "actions") and has_third_axis)
    if has_wide_flags or (is_doubtful and not flags and not axis):
        raise FormatError(
            f"the arrays in {where} have two leading axes, which could be (steps, environments) or "
            "(episodes, steps). If all arrays begin with those, say which with --second-axis envs or "
            "steps; if the second axis is a step's own, such as its agents, with --second-axis values"
        )
    return None


def _leading_shape(columns: DataColumns) -> tuple[int, ...] | None:
    """Return the two sizes that all arrays begin with, or None. `obs` may have one more along either."""
    obs_columns = select_columns(columns, ["obs"]).values()
    obs_shapes = {column.shape[:2] for column in obs_columns}
    other_shapes = {
        column.shape[:2]
        for path, column in select_columns(columns, names.CORE_BUT_OBS).items()
        if path[0] not in names.FLAGS or is_wide(column)
    }
    shape, *rivals = other_shapes or obs_shapes or [()]
    if rivals or len(shape) < 2:
        return None
    # An `obs` vector that is one longer than the actions' vector is too common to mean anything by itself.
    scalars = select_columns(columns, ("rewards", *names.FLAGS)).values()
    allowed = {shape}
    if any(column.shape[:2] == shape for column in scalars) or all(obs.shape[2:] for obs in obs_columns):
        allowed |= {(shape[0] + 1, shape[1]), (shape[0], shape[1] + 1)}
    return shape if obs_shapes <= allowed else None


def _infer_axis(columns: DataColumns, shape: tuple[int, ...], has_wide_flags: bool) -> str | None:
    """Tell the layout by where `obs` has one more entry, by `next_obs`, or by a flag at each row's end."""
    for path, obs in select_columns(columns, ["obs"]).items():
        if obs.shape[:2] != shape and (obs.shape[2:] or has_wide_flags):
            if not (has_wide_flags or has_field(columns, "rewards")):
                return None
            return "steps" if obs.shape[0] == shape[0] else "envs"
        next_obs = columns.get(names.next_path(path))
        if next_obs is not None and next_obs.shape == obs.shape and not obs.dtype.hasobject:
            count = max(min(BLOCK_BYTES // row_bytes(obs), _MOST_COMPARED_ROWS), 2)
            before, after = np.asarray(obs[:count]), np.asarray(next_obs[:count])
            down = _equal_share(before[1:], after[:-1])
            across = _equal_share(before[:, 1:], after[:, :-1])
            if max(down, across) > max(0.2, 2 * min(down, across)):
                return "envs" if down > across else "steps"
    if has_wide_flags:
        ends = _read_ends(columns, shape)
        if min(shape) > 1 and ends[:, -1].all() and not ends[:, :-1].any():
            return "steps"
    return None


def _equal_share(one: Array, other: Array) -> float:
    """Return the share of the observations that are equal in two arrays with two leading axes."""
    if not one.size:
        return 0
    shape = (-1, 1, *one.shape[2:])
    return float(1 - differing_rows(one.reshape(shape), other.reshape(shape)).mean())


def _read_ends(columns: DataColumns, shape: tuple[int, ...]) -> Mask:
    """Return a mask of that shape, which is set where any flag of that shape is."""
    ends = np.zeros(shape, bool)
    for path in _ENDING_PATHS:
        if path in columns and columns[path].shape[:2] == shape:
            ends |= read_flags(merge_first_axes(columns[path]), path[0]).reshape(shape)
    return ends


def split_segments(context: ImportContext, columns: DataColumns, axis: str, where: str) -> Iterator[Segment]:
    """Yield a segment for each environment if `axis` is "envs", or for each row if it is "steps"."""
    shape = _leading_shape(columns)
    if shape is None:
        shapes = {path[0]: column.shape for path, column in select_columns(columns, names.CORE).items()}
        raise FormatError(f"the arrays in {where} do not begin with the same two axes: {shapes}; see --map")
    longer = (shape[0] + 1, shape[1]) if axis == "envs" else (shape[0], shape[1] + 1)
    fitting: DataColumns = {}
    episode_flags: dict[Path, Mask] = {}  # These have one flag for each episode.
    for path, column in columns.items():
        if column.shape[:2] in (shape, longer):
            fitting[path] = column
        elif axis == "steps" and path in _ENDING_PATHS and math.prod(column.shape) == shape[0]:
            episode_flags[path] = read_flags(column, path[0])
        elif path[0] in names.CORE:
            raise FormatError(
                f"{path[0]} in {where} has the shape {column.shape}, which --second-axis {axis} does not fit"
            )
        else:
            context.skip(path, "not one row a step")
    ends = _read_ends(fitting, shape)
    if axis == "envs":
        return _split_environments(context, fitting, ends, where)
    return _split_rows(context, fitting, episode_flags, ends, where)


def _split_environments(
    context: ImportContext, columns: DataColumns, ends: Mask, where: str
) -> Iterator[Segment]:
    count, envs = ends.shape
    merged = {path: RowReorderer(merge_first_axes(c), context.source.scratch) for path, c in columns.items()}
    for env in range(envs):
        stream = {
            path: merged[path].reorder(np.arange(c.shape[0]) * envs + env) for path, c in columns.items()
        }
        yield Segment(_take_steps(stream, count, count, ends[:, env]), where, may_hide_resets=True)


def _split_rows(
    context: ImportContext, columns: DataColumns, episode_flags: dict[Path, Mask], ends: Mask, where: str
) -> Iterator[Segment]:
    """Yield each row without its padding. The rows are episodes, or streams if some go on after an end."""
    width = ends.shape[1]
    are_streams = _goes_on_after_an_end(columns, ends)
    for index, row_ends in enumerate(ends):
        row = {path: _take_row(column, index) for path, column in columns.items()}
        telling = zero_if_unwritten(take_rows_of_each(row, range(width)))
        count = context.memoize((where, index), partial(count_written_rows, telling))
        if count < width:
            context.note("the zeros at the end of an episode are taken as padding")
        has_last_values = any(column.shape[0] > width for column in row.values())
        if count and has_last_values and not are_streams and row_ends[: count - 1].any():
            count = int(row_ends.argmax()) + 1  # What follows the flag is the last observation, and no step.
        steps = _take_steps(row, width, count, row_ends if are_streams else None)
        for path, flags in episode_flags.items():
            steps[path] = (np.arange(count) == count - 1) & flags[index]
        yield Segment(steps, where, ends_episode=not are_streams, may_hide_resets=are_streams)


def _take_row(column: DataColumn, index: int) -> DataColumn:
    width = column.shape[1]
    return take_rows(merge_first_axes(column), range(index * width, (index + 1) * width))


def _goes_on_after_an_end(columns: DataColumns, ends: Mask) -> bool:
    """Return whether some row has actions or rewards after a flag, so that it holds several episodes."""
    is_last_flag = ends[:, :-1] & ~ends[:, 1:]  # It is the last of a run of flags, and the row has more room.
    for index in np.flatnonzero(is_last_flag.any(axis=1))[:_MOST_PROBED_ROWS].tolist():
        after = int(is_last_flag[index].argmax()) + 1
        for column in select_columns(columns, ("actions", "rewards")).values():
            if is_written(column[index : index + 1][0, after : ends.shape[1]]).any():
                return True
    return False


def _take_steps(columns: DataColumns, room: int, count: int, stream_ends: Mask | None) -> DataColumns:
    """Return the first `count` steps. A column that has more than `room` rows also gives `next_NAME`.

    In a stream, the observation after an end is the next episode's, so the steps at `stream_ends` are marked
    as lacking `next_obs`.
    """
    steps = take_rows_of_each(columns, range(count))
    for path, column in columns.items():
        if column.shape[0] > room and names.next_path(path) not in steps:
            steps[names.next_path(path)] = take_rows(column, range(1, count + 1))
            if stream_ends is not None and path[0] == "obs":
                steps[LACKS_NEXT_OBS] = stream_ends[:count]
    return steps
