"""Proposing `second_axis`, where all arrays begin with the same two axes. `shape` is their two sizes."""

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import Array
from mmreplay.formats._containers.columns import DataColumn, block_rows, is_numeric
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import Segment
from mmreplay.formats._reading.flattening import leading_shape
from mmreplay.formats._reading.segment_columns import SegmentColumns, is_wide
from mmreplay.formats._refusals import RefusalError, Remedy

_MOST_COMPARED_ROWS = 256


def propose(segment: Segment) -> str | None:
    """Return "envs" or "steps", or None if the second axis belongs to a step's own values."""
    columns = segment.columns
    flags, shape = columns.select(*names.FLAGS), leading_shape(columns)
    has_wide_flags, has_rewards = any(map(is_wide, flags.values())), columns.has("rewards")
    if shape is None or (not has_wide_flags and shape[1] < 2):
        return None
    axis = _infer_axis(columns, shape, has_wide_flags)
    # With one flag a row, or with neither flags nor rewards, the "environments" may be one step's agents.
    if axis == "steps" or (axis == "envs" and (has_wide_flags or (has_rewards and not flags))):
        return axis
    has_third_axis = any(c.shape[2:] for c in columns.select("obs", "actions", "rewards").values())
    is_doubtful = has_rewards or (columns.has("actions") and has_third_axis)
    if not (has_wide_flags or (is_doubtful and not flags and not axis)):
        return None
    remedies = [
        Remedy("If they are (episodes, steps)", second_axis="steps"),
        Remedy("If they are (steps, environments)", second_axis="envs"),
    ]
    is_time_first = min(shape) > 1 and any(map(_moves_along_first_axis, columns.select("obs").values()))
    raise RefusalError(
        f"the arrays in {segment.where} have two leading axes, {shape}, and nothing proves which is time",
        *(remedies[::-1] if is_time_first else remedies),
        Remedy("If the second axis is a step's own, such as its agents", second_axis="values"),
    )


def _head(obs: DataColumn) -> Array:
    return np.asarray(obs[: max(min(block_rows(obs), _MOST_COMPARED_ROWS), 2)])


def _moves_along_first_axis(obs: DataColumn) -> bool:
    """Return whether neighbours along the first axis are more alike than others are, along either axis."""
    head = _head(obs).astype(float) if is_numeric(obs) else np.zeros((2, 2))
    near, across = (np.abs(np.diff(head, axis=axis)).mean() for axis in (0, 1))
    return bool(near < across and near < np.abs(head - np.roll(head, len(head) // 2, 0)).mean() / 1.5)


def _infer_axis(columns: SegmentColumns, shape: tuple[int, ...], has_wide_flags: bool) -> str | None:
    """Tell the layout by where `obs` has one more entry, by `next_obs`, or by a flag at each row's end."""
    for path, obs in columns.select("obs").items():
        if obs.shape[:2] != shape and (obs.shape[2:] or has_wide_flags):
            if not (has_wide_flags or columns.has("rewards")):
                return None
            return "steps" if obs.shape[0] == shape[0] else "envs"
        next_obs = columns.get(names.next_path(path))
        if next_obs is not None and next_obs.shape == obs.shape and not obs.dtype.hasobject:
            before = _head(obs)
            after = np.asarray(next_obs[: len(before)])
            down, across = _equal_share(before[1:], after[:-1]), _equal_share(before[:, 1:], after[:, :-1])
            # Time runs along the axis on which `next_obs` matches the following `obs` clearly more often.
            if max(down, across) > max(0.2, 2 * min(down, across)):
                return "envs" if down > across else "steps"
    ends = np.zeros(shape, bool)
    for flag in columns.select(*names.ENDING).values():
        if flag.shape[:2] == shape:
            ends |= np.reshape(flag[:], (*shape, -1)).any(axis=2)
    return "steps" if min(shape) > 1 and ends[:, -1].all() and not ends[:, :-1].any() else None


def _equal_share(one: Array, other: Array) -> float:
    """Return the share of the observations that are equal in two arrays with two leading axes."""
    shape = (-1, 1, *one.shape[2:])
    return float(1 - differing_rows(one.reshape(shape), other.reshape(shape)).mean()) if one.size else 0
