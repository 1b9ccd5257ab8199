"""Sources that have empty cells, or None, where an episode ends: in `next_obs`, or in the actions.

Where `next_obs` is empty, `obs` stands in for it, and a mask under `names.LACKS_SUCCESSOR` says where.
`normalize_segment` later decides which of those steps can stay.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay._schema.flags import END_FLAGS
from mmreplay._util.arrays import Array, Mask, blocks
from mmreplay.formats._containers.columns import (
    DataColumn,
    DataColumns,
    LazyColumn,
    NullableColumn,
    flatten_tree,
    is_numeric,
    row_bytes,
    take_rows,
    take_rows_of_each,
)
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.normalize import episode_numbers, has_field, read_flags, sum_rewards


def fill_next_obs_in_lists(obs: Sequence[Any], next_obs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return `next_obs` with `obs` in the place of each None, and a tree with the mask if there was one."""
    lacks = np.array([after is None for after in next_obs], bool)
    filled = [before if after is None else after for before, after in zip(obs, next_obs, strict=True)]
    return filled, {names.LACKS_SUCCESSOR: lacks} if lacks.any() else {}


def fill_next_obs(context: ImportContext, tree: Mapping[Any, Any], where: str) -> Mapping[Any, Any]:
    """Return the tree with `obs` in the empty cells of `next_obs`, and with the mask if there were any."""
    paths = [(key,) for key in tree if isinstance(key, str)]
    keys = {new: old[0] for old, new in names.rename_paths(paths, context.chosen_names, {}).items()}
    if ("obs",) not in keys or ("next_obs",) not in keys:
        return tree
    next_key = keys["next_obs",]
    obs, next_obs = tree[keys["obs",]], tree[next_key]
    if isinstance(next_obs, list) or (isinstance(next_obs, np.ndarray) and next_obs.dtype.hasobject):
        if len(obs) == len(next_obs) and any(after is None for after in next_obs):
            filled, mask = fill_next_obs_in_lists(obs, list(next_obs))
            return {**tree, next_key: filled, **mask}
    elif isinstance(next_obs, NullableColumn):
        obs = flatten_tree({"": obs}).get(("",))  # A list becomes an array, and a group becomes None.
        if obs is not None and is_numeric(obs):
            lacks = context.memoize((where, "gaps"), lambda: _find_gaps(next_obs))
            if lacks.any() and obs.shape == next_obs.shape:
                return {**tree, next_key: _fill_gaps(next_obs, obs), names.LACKS_SUCCESSOR: lacks}
    return tree


def _find_gaps(column: NullableColumn) -> Mask:
    """Return which rows have an empty cell."""
    ranges = blocks(0, column.shape[0], row_bytes(column))
    return np.concatenate([column.with_gaps(start, stop)[1] for start, stop in ranges])


def _fill_gaps(column: NullableColumn, stand_in: DataColumn) -> DataColumn:
    def read(start: int, stop: int) -> Array:
        values, gaps = column.with_gaps(start, stop)
        return np.where(np.expand_dims(gaps, tuple(range(1, values.ndim))), stand_in[start:stop], values)

    return LazyColumn(column.shape, np.result_type(stand_in.dtype, column.dtype), read)


def fold_rows_without_actions(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
    """Make `next_obs` for a table in which each episode ends in a row that has only the last observation.

    Such a row has no action, and the flags or episode numbers must agree. Other tables are returned as given.
    """
    actions = columns.get(("actions",))
    lacks_next_obs = has_field(columns, "obs") and not has_field(columns, "next_obs")
    if not isinstance(actions, NullableColumn) or not lacks_next_obs:
        return columns
    final = context.memoize((where, "final"), lambda: _find_gaps(actions))
    if not final.any() or final[0] or (final[1:] & final[:-1]).any():
        return columns
    lenient = {path: _allow_gaps(column, final) for path, column in columns.items()}
    flags = {name: read_flags(lenient[name,], name) for name in (*END_FLAGS, "done") if (name,) in columns}
    flagged = np.any([np.zeros_like(final), *flags.values()], axis=0)
    # The flag may be in the final row, or in the step before it.
    flags_agree = (flagged | np.roll(flagged, 1))[final].all()
    numbers = episode_numbers(lenient)
    numbers_agree = numbers is not None and ((np.diff(numbers) != 0) == final[:-1]).all()
    if not (flags_agree or numbers_agree):
        return columns
    context.add_counted_note(
        "{} rows have no action, and only give their episode's last next_obs; their rewards add up to {}",
        final.sum(),
        sum_rewards(lenient, final),
    )
    context.add_counted_note("the last step has no row after it, and is dropped", int(not final[-1]))
    steps = np.flatnonzero(~final[:-1])
    found = take_rows_of_each(lenient, steps)
    for path, column in columns.items():
        if path[0] == "obs":
            found[names.next_path(path)] = take_rows(column, steps + 1)
    for name, mask in flags.items():
        found[name,] = mask[steps] | (mask & final)[steps + 1]
    return found | {("episode_ends",): final[steps + 1]}


def _allow_gaps(column: DataColumn, allowed: Mask) -> DataColumn:
    """Return a column that gives zeros for empty cells in the `allowed` rows, and still refuses others."""
    if not isinstance(column, NullableColumn):
        return column

    def read(start: int, stop: int) -> Array:
        values, gaps = column.with_gaps(start, stop)
        refused = gaps & ~allowed[start:stop]
        if refused.any():
            row = start + int(refused.argmax())
            column.read(row, row + 1)  # It raises the error that names the cell.
        return values

    return LazyColumn(column.shape, column.dtype, read)
