"""Sources that have empty cells, or None, where an episode ends: in `next_obs`, or in the actions.

Where `next_obs` is empty, `obs` stands in for it, and a mask under `names.LACKS_SUCCESSOR` says where.
`normalize_segment` later decides which of those steps can stay.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay.formats._containers.columns import NullableColumn, choose_rows, flatten_tree, is_numeric
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.segment_columns import SegmentColumns


def fill_next_obs_in_lists(obs: Sequence[Any], next_obs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return `next_obs` with `obs` in the place of each None, and a dict to add to the source's tree.

    That dict holds the mask of the rows that were None. It is empty if there were no such rows.
    """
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
            lacks = context.memoize((where, "gaps"), next_obs.find_gaps)
            if lacks.any() and obs.shape == next_obs.shape:
                column = choose_rows(lacks, obs, next_obs.allow_gaps(lacks))
                return {**tree, next_key: column, names.LACKS_SUCCESSOR: lacks}
    return tree


def fold_rows_without_actions(context: ImportContext, columns: SegmentColumns, where: str) -> SegmentColumns:
    """Make `next_obs` for a table in which each episode ends in a row that has only the last observation.

    Such a row has no action, and the flags or episode numbers must agree. Other tables are returned as given.
    """
    actions = columns.get(("actions",))
    if not isinstance(actions, NullableColumn) or not columns.has("obs") or columns.has("next_obs"):
        return columns
    final = context.memoize((where, "final"), actions.find_gaps)
    if not final.any() or final[0] or (final[1:] & final[:-1]).any():
        return columns
    lenient = columns | {p: c.allow_gaps(final) for p, c in columns.items() if isinstance(c, NullableColumn)}
    flags = lenient.read_masks(names.ENDING)
    flagged = np.any([np.zeros_like(final), *flags.values()], axis=0)
    # The flag may be in the final row, or in the step before it.
    flags_agree = (flagged | np.roll(flagged, 1))[final].all()
    numbers = lenient.episode_numbers()
    numbers_agree = numbers is not None and ((np.diff(numbers) != 0) == final[:-1]).all()
    if not (flags_agree or numbers_agree):
        return columns
    context.add_counted_note(
        "{} rows have no action, and only give their episode's last next_obs; their rewards add up to {}",
        final.sum(),
        lenient.sum_rewards(final),
    )
    context.add_counted_note("the last step has no row after it, and is dropped", int(not final[-1]))
    steps = np.flatnonzero(~final[:-1])
    result = lenient.take(steps)
    result |= {names.next_path(path): obs for path, obs in columns.select("obs").take(steps + 1).items()}
    for name, mask in flags.items():
        result[name,] = mask[steps] | (mask & final)[steps + 1]
    return result | {("episode_ends",): final[steps + 1]}
