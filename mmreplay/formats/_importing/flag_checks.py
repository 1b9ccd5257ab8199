"""Testing what the flags say against the observations. The rows here are in their streams' order."""

import numpy as np

from mmreplay._util.arrays import Array, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.observation_index import ObservationIndex

Marks = dict[str, Mask]

GOAL_MARK = "at_goal"
_ENDING = ("terminals", "done")
_MOST_REPEATS = 0.4


def ending(marks: Marks, count: int) -> Mask:
    """Where the marks say that an episode ends."""
    found = np.zeros(count, bool)
    for name, mask in marks.items():
        if name == "episode_starts":
            found[:-1] |= mask[1:]
        elif name != GOAL_MARK and not (name == "terminals" and "episode_ends" in marks):
            found |= ~mask if name == "not_done" else mask
    return found


def set_right(context: ImportContext, marks: Marks, goes_on: Mask, is_last: Mask) -> Marks:
    """The flags that are the other way round, or a row late, as they should be."""
    changed = {}
    for name in (name for name in _ENDING if name in marks and not context.has_chosen(name)):
        mask, theirs = marks[name], context.their_name(name)
        is_set, is_clear = goes_on[mask & ~is_last], goes_on[~mask & ~is_last]
        if not len(is_set) or is_set.mean() <= 0.5:
            continue
        early = np.append(mask[1:], False) & ~is_last
        if (~mask).any() and is_clear.sum() <= len(is_clear) / 20 and (len(is_clear) or len(is_set) > 1):
            context.note(
                f"{theirs} is taken as 1 - done, since episodes go on where it is set and nowhere else; "
                f"--map {theirs}={name} takes it as it is"
            )
            changed[name] = ~mask
        elif early.sum() > 1 and not goes_on[early].any():
            context.note(
                f"{theirs} is taken as set on the row after an episode's last, since that is where next_obs "
                f"stops following; --map {theirs}={name} takes it as it is"
            )
            changed[name] = early
    return changed


def repeats(ends: Mask, is_last: Mask) -> Mask:
    """The rows that would be episodes of one step, after another episode."""
    found: Mask = np.append(False, (ends & ~is_last)[:-1]) & ends
    return found


def repeated(keys: Array) -> Mask:
    """Return which rows have the same key as the row before."""
    return np.append(False, keys[1:] == keys[:-1])


def is_padding(doubled: Mask, ends: Mask, begins: Array, reached: Array | None) -> bool:
    """Whether the rows of `doubled` all only repeat an episode's last row or observation, or are zeros."""
    is_idle = repeated(begins)
    if reached is not None:
        stays = (begins == reached) & (is_idle | (begins == np.roll(reached, 1)))
        is_idle = (is_idle & repeated(reached)) | stays
    if not (is_idle | (begins == 0))[doubled].all():
        return False
    stops = np.flatnonzero(ends & ~np.append(doubled[1:], False))
    is_even = len(stops) > 1 and len(np.unique(np.diff(stops, prepend=-1))) == 1
    is_common = (
        doubled.sum() >= _MOST_REPEATS * ends.sum()
        and ObservationIndex.share_distinct(begins[~doubled]) > 0.8
    )
    return bool(is_even or is_common)


def goal_mark(
    context: ImportContext, where: str, marks: Marks, bounds: Mask, goes_on: Mask | None, is_last: Mask
) -> str | None:
    """The name of a flag that is set in runs while the episode goes on, if other marks have the real ends."""
    for name in (name for name in _ENDING if name in marks and not context.has_chosen(name)):
        mask, theirs = marks[name], context.their_name(name)
        others = ending({n: m for n, m in marks.items() if n not in _ENDING}, len(mask)) | bounds
        runs = np.append(repeats(mask, is_last | others)[1:], False)
        least = 3 if goes_on is None else 1
        if "episode_ends" in marks or runs.sum() < max(
            least, _MOST_REPEATS * mask.sum() * (not others.any())
        ):
            continue
        if goes_on is not None and goes_on[runs].mean() < 0.9:
            continue
        if goes_on is not None and others.any() and goes_on[mask & ~others & ~is_last].all():
            context.note(
                f"{theirs} is set while the run goes on, so it ends no episode and is kept as {GOAL_MARK}; "
                f"--map {theirs}={name} takes it as it is"
            )
            return name
        if runs.sum() >= max(3, _MOST_REPEATS * mask.sum()):
            raise FormatError(
                f"{theirs} in {where} is set on {mask.sum()} of {len(mask)} rows, and would make "
                f"{runs.sum()} episodes of one step. If it marks a goal while the run goes on, keep it as a "
                f"field with --map {theirs}={GOAL_MARK}; if it is 1 - done, pass --map {theirs}=not_done; "
                "if the arrays are (episodes, steps), --second-axis steps; and if those episodes are real, "
                f"--map {theirs}={name}"
            )
    return None
