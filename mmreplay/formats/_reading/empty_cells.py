"""Sources with empty cells where an episode ends. For an empty `next_obs`, `obs` stands in, with a mark."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay._schema.flags import END_FLAGS
from mmreplay._util.arrays import Array, Mask
from mmreplay.formats._containers.columns import (
    BLOCK_BYTES,
    DataColumn,
    DataColumns,
    LazyColumn,
    NullableColumn,
    flatten_tree,
    is_numeric,
    row_bytes,
    take_rows,
)
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.normalize import REWARDS, episode_numbers, has_field, read_flags, sum_rewards


def fill_next_obs_in_lists(obs: Sequence[Any], reached: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """(the successors, the mark if any was None)."""
    lacks = np.array([each is None for each in reached], bool)
    filled = [before if after is None else after for before, after in zip(obs, reached, strict=True)]
    return filled, {names.LACKS_SUCCESSOR: lacks} if lacks.any() else {}


def fill_next_obs(context: ImportContext, tree: Mapping[Any, Any], where: str) -> Mapping[Any, Any]:
    keys = [(key,) for key in tree if isinstance(key, str)]
    ours = {new: old[0] for old, new in names.rename_paths(keys, context.chosen_names, {}).items()}
    if ("obs",) not in ours or ("next_obs",) not in ours:
        return tree
    obs, reached = tree[ours["obs",]], tree[key := ours["next_obs",]]
    if isinstance(reached, list) or (isinstance(reached, np.ndarray) and reached.dtype.hasobject):
        if len(obs) == len(reached) and any(each is None for each in reached):
            filled, mark = fill_next_obs_in_lists(obs, list(reached))
            return {**tree, key: filled, **mark}
    elif isinstance(reached, NullableColumn) and is_numeric(obs := flatten_tree({"": obs}).get(("",))):
        lacks = context.memoize((where, "gaps"), lambda: _gaps(reached))
        if lacks.any() and obs.shape == reached.shape:
            return {**tree, key: _filled(obs, reached), names.LACKS_SUCCESSOR: lacks}
    return tree


def _gaps(column: NullableColumn) -> Array:
    count, step = column.shape[0], max(BLOCK_BYTES // row_bytes(column), 1)
    return np.concatenate([column.with_gaps(at, min(at + step, count))[1] for at in range(0, count, step)])


def _filled(obs: Any, reached: NullableColumn) -> LazyColumn:
    def read(start: int, stop: int) -> Array:
        values, gaps = reached.with_gaps(start, stop)
        return np.where(gaps.reshape(-1, *[1] * (values.ndim - 1)), obs[start:stop], values)

    return LazyColumn(reached.shape, np.result_type(obs.dtype, reached.dtype), read)


def fold_rows_without_actions(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
    """In some tables, each episode ends in a row that has only the last observation."""
    actions = columns.get(("actions",))
    if (
        not isinstance(actions, NullableColumn)
        or has_field(columns, "next_obs")
        or not has_field(columns, "obs")
    ):
        return columns
    final = context.memoize((where, "final"), lambda: _gaps(actions))
    if not final.any() or final[0] or (final[1:] & final[:-1]).any():
        return columns
    lenient = {path: _with_gaps_in(column, final) for path, column in columns.items()}
    marks = {name: read_flags(lenient[name,], name) for name in (*END_FLAGS, "done") if (name,) in columns}
    ends = (
        np.append(np.diff(numbers) != 0, True) if (numbers := episode_numbers(lenient)) is not None else None
    )
    if not marks and ends is None:
        return columns
    flagged = np.any([final & False, *marks.values()], axis=0)
    if not (
        (flagged | np.roll(flagged, 1))[final].all() or (ends is not None and (ends == final)[:-1].all())
    ):
        return columns
    context.add_counted_note(
        "{} rows have no action, and only give their episode's last next_obs; their rewards add up to {}",
        final.sum(),
        sum_rewards(lenient.get(REWARDS), final),
    )
    steps = np.flatnonzero(~final[:-1])
    found = {path: take_rows(column, steps) for path, column in lenient.items()}
    found |= {
        ("next_obs", *path[1:]): take_rows(c, steps + 1) for path, c in columns.items() if path[0] == "obs"
    }
    found |= {(name,): mask[steps] | (mask & final)[steps + 1] for name, mask in marks.items()}
    context.add_counted_note("the last step has no row after it, and is dropped", int(not final[-1]))
    return found | {("episode_ends",): final[steps + 1]}


def _with_gaps_in(column: DataColumn, allowed: Mask) -> DataColumn:
    if not isinstance(column, NullableColumn):
        return column

    def read(start: int, stop: int) -> Array:
        values, gaps = column.with_gaps(start, stop)
        for row in (start + np.flatnonzero(gaps & ~allowed[start:stop])[:1]).tolist():
            column.read(row, row + 1)  # It names the cell.
        return values

    return LazyColumn(column.shape, column.dtype, read)
