"""How steps lie in flat arrays: with unwritten rows at the end, in a ring, or along two leading axes.

`room` is the number of steps that the arrays could hold. A `tree` is the level of the file that has the
arrays, where a size or a ring's cursor may be stated beside them. Two leading axes are (steps, environments)
or (episodes, steps). Those layouts are called by their second axis, "envs" and "steps".
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._schema.spellings import normalize_name
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, Mask, true_runs
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import choose_rows, merge_first_axes, row_bytes, take_rows
from mmreplay.formats._containers.scratch import RowReorderer
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.observations import ObservationIndex
from mmreplay.formats._reading.segment_columns import (
    SegmentColumns,
    is_wide,
    is_written,
    read_flags,
    ring_order,
)

# Under these names, a file may state how many rows are written, and whether its ring is full.
_SIZES = ("size", "crtsize", "currentsize", "cursize", "nstored", "numstored", "storedsteps")
_FULL = ("full", "isfull")
_ENDING_PATHS = [(name,) for name in names.ENDING]
_MOST_COMPARED_ROWS = 256
_MOST_PROBED_ROWS = 20


# Arrays that were allocated whole


def take_written_rows(
    context: ImportContext, tree: Mapping[Any, Any], columns: SegmentColumns, where: str
) -> SegmentColumns:
    """Return the rows that hold steps, oldest first: a file may have room for more, or be a ring."""
    lengths = columns.select(*names.CORE).lengths
    room = min(lengths)
    cursor = names.find_stated_number(tree, names.CURSORS, room)
    if context.rows is not None:
        count = context.rows
        if count > room:
            raise FormatError(f"--rows is {count}, but an array in {where} has only {room}")
    else:
        cursor_is_size = _says_not_full(tree) and cursor is not None
        stated = cursor if cursor_is_size else names.find_stated_number(tree, _SIZES, room)
        if stated is not None and stated < room:
            count = stated
        else:
            count = max(_count_steps_before_zeros(columns, room, cursor), cursor or 0) or room
        if len(lengths) > 1 and count >= room:
            raise columns.length_error(where)
        _note_unwritten(context, room - count, is_stated=count == stated)
    order: range | Ids = range(count)
    if cursor and cursor < count == room:
        order = ring_order(cursor, count)
        context.note(f"the arrays are taken as a ring whose oldest row is {cursor}")
    written = SegmentColumns(columns)
    for path, column in columns.items():
        # A longer array is cut like the others, unless they are full and it has values beyond their end.
        is_longer = column.shape[0] > room
        has_more = is_longer and count >= room and SegmentColumns({path: column}).count_written_rows(room)
        if (is_longer and not has_more) or column.shape[0] in lengths:
            written[path] = take_rows(column, order)
    return written


def drop_spare_rows(
    context: ImportContext, tree: Mapping[Any, Any], columns: SegmentColumns, where: str
) -> SegmentColumns:
    """Return the written rows of arrays that are not a ring. An extra row of `obs` is kept if written."""
    room = columns.count_steps(where)
    cursor = names.find_stated_number(tree, names.CURSORS, room)
    longer_obs = columns.select("obs").with_length(room + 1)
    written_obs = longer_obs.count_written_rows()
    is_stated = cursor is not None and _says_not_full(tree)
    if is_stated:
        count = cursor or 0
    else:
        stated = names.find_stated_number(tree, _SIZES, room) if cursor is None else cursor
        # A step is judged by the observation that it led to.
        count = _count_steps_before_zeros(columns | longer_obs.take(range(1, room + 1)), room, stated) or room
    if context.rows is None:
        _note_unwritten(context, room - count, is_stated=is_stated)
    else:
        count = context.rows
    if count >= room:
        return columns
    longer = columns.with_length(room + 1).take(range(count + 1 if written_obs > count else count))
    return columns | columns.with_length(room).take(range(count)) | longer


def _says_not_full(tree: Mapping[Any, Any]) -> bool:
    """Return whether the file states that its ring is not full. Its cursor is its size then."""
    values = [tree[key] for key in tree if isinstance(key, str) and normalize_name(key) in _FULL]
    return any(not getattr(value, "shape", None) and not value for value in values)


def _note_unwritten(context: ImportContext, count: int, *, is_stated: bool) -> None:
    reason = "lie past the size that it states" if is_stated else "are all zero"
    context.add_counted_note(
        f"the last {{}} rows {reason}, and are taken as unwritten; --rows decides", count
    )


def _count_steps_before_zeros(columns: SegmentColumns, room: int, stated: int | None) -> int:
    """Count the rows before the zeros at the end.

    With discrete observations a real step can be all zeros. So the zeros at the end count as steps if their
    run is not much longer than the longest one before, unless the file has `stated` where the steps stop.
    """
    indicators = _zero_if_unwritten(columns)
    count = indicators.count_written_rows()
    if count >= room or count == stated or not columns.has("obs"):
        return count
    if not ObservationIndex(columns, room).is_discrete:
        return count
    is_zero = ObservationIndex(columns, count).hash_rows(indicators.values()) == 0
    longest_run = max((stop - start for start, stop in true_runs(is_zero, 0)), default=0)
    return room if indicators.lengths == {room} and room - count <= 2 * longest_run + 1 else count


def _zero_if_unwritten(columns: SegmentColumns) -> SegmentColumns:
    """Return the columns that are zero where nothing was written. `not_done` may be allocated as ones."""
    return columns.select(*names.CORE).without("not_done")


def find_last_observations(columns: SegmentColumns, room: int) -> Path | None:
    """Find an array that has a row for each episode, with the observation that it ended in."""
    obs = columns.get(("obs",))
    if obs is None or columns.has("next_obs"):
        return None
    for path, column in columns.items():
        if names.is_last_observation(path) and column.shape[0] < room and column.shape[1:] == obs.shape[1:]:
            return path
    return None


def apply_last_observations(
    context: ImportContext, columns: SegmentColumns, last_path: Path, room: int, where: str
) -> SegmentColumns:
    """Make `next_obs` and the episodes' ends from the array that `find_last_observations` has found.

    Such a buffer has no flags. It has room for a whole number of episodes of one length, and that array has a
    row for each of them.
    """
    obs, last_obs = columns["obs",], columns[last_path]
    count = columns.count_steps(where)
    theirs = context.their_name(last_path[0])
    length = room // max(last_obs.shape[0], 1)
    episodes = SegmentColumns({last_path: last_obs}).count_written_rows()
    if length * last_obs.shape[0] != room or length * episodes != count:
        raise FormatError(
            f"{theirs} in {where} has the last observations of {episodes} episodes, but nothing says where "
            f"in the {count} steps those end. Name a flag with --map NAME=done; or, if the steps are one "
            f"run, leave it out with --map {theirs}="
        )
    context.note(f"{theirs} ends {episodes} episodes of {length} steps, and gives next_obs")
    rows = np.arange(count)
    ends = rows % length == length - 1
    following = take_rows(obs, np.minimum(rows + 1, count - 1))
    next_obs = choose_rows(ends, take_rows(last_obs, rows // length), following)
    others = columns | columns.with_length(count + 1).take(range(count))
    del others[last_path]
    return others | {("next_obs",): next_obs, ("episode_ends",): ends}


# Two leading axes. `shape` is their two sizes.


def detect_second_axis(context: ImportContext, columns: SegmentColumns, where: str) -> str | None:
    """Return "envs" or "steps", or None if the second axis belongs to a step's own values.

    Raise `FormatError` if the arrays seem to have two leading axes, and nothing shows which is which.
    """
    if context.second_axis:
        return None if context.second_axis == "values" else context.second_axis
    flags = columns.select(*names.FLAGS)
    has_wide_flags = any(map(is_wide, flags.values()))
    has_rewards = columns.has("rewards")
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
    has_third_axis = any(c.shape[2:] for c in columns.select("obs", "actions", "rewards").values())
    is_doubtful = has_rewards or (columns.has("actions") and has_third_axis)
    if has_wide_flags or (is_doubtful and not flags and not axis):
        raise FormatError(
            f"the arrays in {where} have two leading axes, which could be (steps, environments) or "
            "(episodes, steps). If all arrays begin with those, say which with --second-axis envs or "
            "steps; if the second axis is a step's own, such as its agents, with --second-axis values"
        )
    return None


def _leading_shape(columns: SegmentColumns) -> tuple[int, ...] | None:
    """Return the two sizes that all arrays begin with, or None. `obs` may have one more along either."""
    obs_columns = columns.select("obs").values()
    obs_shapes = {column.shape[:2] for column in obs_columns}
    others = columns.select(*names.CORE_BUT_OBS).items()
    other_shapes = {c.shape[:2] for path, c in others if path[0] not in names.FLAGS or is_wide(c)}
    shape, *rivals = other_shapes or obs_shapes or [()]
    if rivals or len(shape) < 2:
        return None
    # An `obs` vector that is one longer than the actions' vector is too common to mean anything by itself.
    scalars = columns.select("rewards", *names.FLAGS).values()
    allowed = {shape}
    if any(column.shape[:2] == shape for column in scalars) or all(obs.shape[2:] for obs in obs_columns):
        allowed |= {(shape[0] + 1, shape[1]), (shape[0], shape[1] + 1)}
    return shape if obs_shapes <= allowed else None


def _infer_axis(columns: SegmentColumns, shape: tuple[int, ...], has_wide_flags: bool) -> str | None:
    """Tell the layout by where `obs` has one more entry, by `next_obs`, or by a flag at each row's end.

    Return None if there is no such sign. `has_wide_flags` says that a flag has several values in each row.
    """
    for path, obs in columns.select("obs").items():
        if obs.shape[:2] != shape and (obs.shape[2:] or has_wide_flags):
            if not (has_wide_flags or columns.has("rewards")):
                return None
            return "steps" if obs.shape[0] == shape[0] else "envs"
        next_obs = columns.get(names.next_path(path))
        if next_obs is not None and next_obs.shape == obs.shape and not obs.dtype.hasobject:
            count = max(min(BLOCK_BYTES // row_bytes(obs), _MOST_COMPARED_ROWS), 2)
            before, after = np.asarray(obs[:count]), np.asarray(next_obs[:count])
            down = _equal_share(before[1:], after[:-1])
            across = _equal_share(before[:, 1:], after[:, :-1])
            # Time runs along the axis on which `next_obs` matches the following `obs` clearly more often.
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


def _read_ends(columns: SegmentColumns, shape: tuple[int, ...]) -> Mask:
    """Return a mask of that shape, which is set where any flag of that shape is."""
    ends = np.zeros(shape, bool)
    for path in _ENDING_PATHS:
        if path in columns and columns[path].shape[:2] == shape:
            ends |= read_flags(merge_first_axes(columns[path]), path[0]).reshape(shape)
    return ends


def split_segments(
    context: ImportContext, columns: SegmentColumns, axis: str, where: str
) -> Iterator[Segment]:
    """Yield a segment for each environment if `axis` is "envs", or for each row if it is "steps"."""
    shape = _leading_shape(columns)
    if shape is None:
        shapes = {path[0]: column.shape for path, column in columns.select(*names.CORE).items()}
        raise FormatError(f"the arrays in {where} do not begin with the same two axes: {shapes}; see --map")
    longer = (shape[0] + 1, shape[1]) if axis == "envs" else (shape[0], shape[1] + 1)
    fitting = SegmentColumns()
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
    if axis == "steps":
        yield from _split_rows(context, fitting, episode_flags, ends, where)
        return
    count, envs = shape
    merged = {path: RowReorderer(merge_first_axes(c), context.source.scratch) for path, c in fitting.items()}
    for env in range(envs):
        rows = {path: np.arange(column.shape[0]) * envs + env for path, column in fitting.items()}
        stream = SegmentColumns({path: merged[path].reorder(rows[path]) for path in fitting})
        yield Segment(_take_steps(stream, count, count, ends[:, env]), where, may_hide_resets=True)


def _split_rows(
    context: ImportContext, columns: SegmentColumns, episode_flags: dict[Path, Mask], ends: Mask, where: str
) -> Iterator[Segment]:
    """Yield each row without its padding. The rows are episodes, or streams if some go on after an end."""
    width = ends.shape[1]
    are_streams = _goes_on_after_an_end(columns, ends)
    for index, row_ends in enumerate(ends):
        row = columns.take_index(index, axis=0)
        indicators = _zero_if_unwritten(row.take(range(width)))
        count = context.memoize((where, index), indicators.count_written_rows)
        if count < width:
            context.note("the zeros at the end of an episode are taken as padding")
        has_last_values = any(length > width for length in row.lengths)
        if count and has_last_values and not are_streams and row_ends[: count - 1].any():
            count = int(row_ends.argmax()) + 1  # What follows the flag is the last observation, and no step.
        steps = _take_steps(row, width, count, row_ends if are_streams else None)
        for path, flags in episode_flags.items():
            steps[path] = (np.arange(count) == count - 1) & flags[index]
        yield Segment(steps, where, ends_episode=not are_streams, may_hide_resets=are_streams)


def _goes_on_after_an_end(columns: SegmentColumns, ends: Mask) -> bool:
    """Return whether some row has actions or rewards after a flag, so that it holds several episodes."""
    is_last_flag = ends[:, :-1] & ~ends[:, 1:]  # It is the last of a run of flags, and the row has more room.
    for index in np.flatnonzero(is_last_flag.any(axis=1))[:_MOST_PROBED_ROWS].tolist():
        after = int(is_last_flag[index].argmax()) + 1
        for column in columns.select("actions", "rewards").values():
            if is_written(column[index : index + 1][0, after : ends.shape[1]]).any():
                return True
    return False


def _take_steps(columns: SegmentColumns, room: int, count: int, stream_ends: Mask | None) -> SegmentColumns:
    """Return the first `count` steps. A column that has more than `room` rows also gives `next_NAME`.

    In a stream, the observation after an end is the next episode's, so the steps at `stream_ends` are marked
    as lacking `next_obs`.
    """
    steps = columns.take(range(count))
    for path, column in columns.items():
        if column.shape[0] > room and names.next_path(path) not in steps:
            steps[names.next_path(path)] = take_rows(column, range(1, count + 1))
            if stream_ends is not None and path[0] == "obs":
                steps[names.LACKS_NEXT_OBS] = stream_ends[:count]
    return steps
