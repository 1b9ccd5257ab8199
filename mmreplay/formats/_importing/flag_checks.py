"""Testing what a source's flags say against its observations.

All arrays here have the rows stream by stream, in order. `is_last` is set at the last row of each stream, and
`goes_on` where a row's `next_obs` is the following row's `obs`.
"""

import numpy as np

from mmreplay._util.arrays import Array, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.normalize import in_next_row
from mmreplay.formats._reading.observation_index import distinct_share

FlagMasks = dict[str, Mask]
"""A segment's flags and marks, by their standard names."""

GOAL_FIELD = "at_goal"
_DOUBTED = ("terminals", "done")  # People use these names for other things too.
_SUSPICIOUS_SHARE = 0.4  # So many episodes of one step are taken for a sign that something else is meant.


def episode_ends(flags: FlagMasks, count: int) -> Mask:
    """Return where the flags say that an episode ends."""
    ends = np.zeros(count, bool)
    for name, mask in flags.items():
        if name == "episode_starts":
            ends[:-1] |= mask[1:]
        elif name == "not_done":
            ends |= ~mask
        elif not (name == "terminals" and "episode_ends" in flags):
            ends |= mask
    return ends


def doubted_names(context: ImportContext, flags: FlagMasks) -> list[str]:
    """Return the names of the flags whose meaning is only a guess, since the user has not named them."""
    return [name for name in _DOUBTED if name in flags and not context.has_chosen(name)]


def correct_flags(context: ImportContext, flags: FlagMasks, goes_on: Mask, is_last: Mask) -> FlagMasks:
    """Return the corrected masks of those flags that are inverted, or are set one row late."""
    corrected = {}
    for name in doubted_names(context, flags):
        mask, theirs = flags[name], context.their_name(name)
        on_where_set, on_where_clear = goes_on[mask & ~is_last], goes_on[~mask & ~is_last]
        if not len(on_where_set) or on_where_set.mean() <= 0.5:
            continue
        has_evidence = (~mask).any() and (len(on_where_clear) or len(on_where_set) > 1)
        row_before = in_next_row(mask) & ~is_last
        if has_evidence and on_where_clear.sum() <= len(on_where_clear) / 20:
            context.note(
                f"{theirs} is taken as 1 - done, since episodes go on where it is set and nowhere else; "
                f"--map {theirs}={name} takes it as it is"
            )
            corrected[name] = ~mask
        elif row_before.sum() > 1 and not goes_on[row_before].any():
            context.note(
                f"{theirs} is taken as set on the row after an episode's last, since that is where next_obs "
                f"stops following; --map {theirs}={name} takes it as it is"
            )
            corrected[name] = row_before
    return corrected


def repeated_ends(ends: Mask, is_last: Mask) -> Mask:
    """Return the ends that come right after another in their stream. Each would be an episode of one step."""
    found: Mask = np.append(False, (ends & ~is_last)[:-1]) & ends
    return found


def same_as_before(hashes: Array) -> Mask:
    """Return which rows have the same hash as the row before."""
    return np.append(False, hashes[1:] == hashes[:-1])


def is_padding(repeated: Mask, ends: Mask, obs: Array, next_obs: Array | None) -> bool:
    """Return whether the `repeated` ends are padding. `obs` and `next_obs` are the hashes of the rows.

    Each must be zeros, or repeat the episode's last row or last observation. They must also fill all episodes
    up to one length, or be common where observations otherwise hardly recur.
    """
    is_idle = same_as_before(obs)
    if next_obs is not None:
        stands_still = (obs == next_obs) & (is_idle | (obs == np.roll(next_obs, 1)))
        is_idle = (is_idle & same_as_before(next_obs)) | stands_still
    if not (is_idle | (obs == 0))[repeated].all():
        return False
    padded_lengths = np.diff(np.flatnonzero(ends & ~in_next_row(repeated)), prepend=-1)
    if len(padded_lengths) > 1 and len(np.unique(padded_lengths)) == 1:
        return True
    return bool(repeated.sum() >= _SUSPICIOUS_SHARE * ends.sum() and distinct_share(obs[~repeated]) > 0.8)


def find_goal_flag(
    context: ImportContext,
    where: str,
    flags: FlagMasks,
    number_ends: Mask,
    goes_on: Mask | None,
    is_last: Mask,
) -> str | None:
    """Return the name of a flag that is set in runs while the episode goes on, as at a goal in AntMaze.

    Other flags, or the changes of the episode's number in `number_ends`, must then hold the real ends. A flag
    that is set in runs without such proof is refused. `goes_on` is None if the observations tell nothing.
    """
    if "episode_ends" in flags:
        return None
    other_flags = {name: mask for name, mask in flags.items() if name not in _DOUBTED}
    other_ends = episode_ends(other_flags, len(is_last)) | number_ends
    for name in doubted_names(context, flags):
        mask, theirs = flags[name], context.their_name(name)
        in_runs = in_next_row(repeated_ends(mask, is_last | other_ends))  # The next row has the flag too.
        is_common = in_runs.sum() >= _SUSPICIOUS_SHARE * mask.sum()
        if goes_on is not None:
            if not in_runs.any() or goes_on[in_runs].mean() < 0.9:
                continue
            if other_ends.any() and goes_on[mask & ~other_ends & ~is_last].all():
                context.note(
                    f"{theirs} is set while the run goes on, so it ends no episode and is kept as "
                    f"{GOAL_FIELD}; --map {theirs}={name} takes it as it is"
                )
                return name
        if is_common and in_runs.sum() >= 3:
            raise FormatError(
                f"{theirs} in {where} is set on {mask.sum()} of {len(mask)} rows, and would make "
                f"{in_runs.sum()} episodes of one step. If it marks a goal while the run goes on, keep it as "
                f"a field with --map {theirs}={GOAL_FIELD}; if it is 1 - done, pass --map {theirs}=not_done; "
                "if the arrays are (episodes, steps), --second-axis steps; and if those episodes are real, "
                f"--map {theirs}={name}"
            )
    return None
