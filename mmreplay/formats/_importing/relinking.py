"""Joining runs of rows whose successor lies elsewhere: in a ring, among other environments', or shuffled."""

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask


def relinked(
    begins: Array, reached: Array, linked: Mask, loose: Mask, may_follow: Mask, is_discrete: bool
) -> Ids | None:
    """A new order of the rows, or None if no loose one has its successor in exactly one place.

    A row is `linked` to the one after it, or ends an episode, or is `loose`. Among observations that are
    discrete, a few may meet by chance.
    """
    tails, by_key = np.flatnonzero(loose), np.argsort(begins, kind="stable")
    low, high = (begins[by_key].searchsorted(reached[tails], side) for side in ("left", "right"))
    tails, heads = tails[high - low == 1], by_key[low[high - low == 1]]
    is_head = np.append(True, ~linked[:-1])
    fits = (is_head & may_follow)[heads] & (heads != tails) & (np.bincount(heads, minlength=1)[heads] == 1)
    if len(tails := tails[fits]) < max(1, loose.sum() / 2 * is_discrete):
        return None
    heads, count = heads[fits], len(begins)
    if (tails.tolist(), heads.tolist()) == ([count - 1], [0]) and loose.sum() == 2:
        return np.roll(np.arange(count), -1 - int(loose.argmax()))  # A ring, whose newest row is the other.
    starts, run_of = np.flatnonzero(is_head), np.cumsum(is_head) - 1
    following = np.full(len(starts), -1)
    following[run_of[tails]] = run_of[heads]
    runs, successors = [], following.tolist()
    for run in np.setdiff1d(np.arange(len(starts)), following).tolist():
        while run >= 0:
            runs.append(run)
            run = successors[run]
    if len(runs) < len(starts):
        return None  # Some lead in a circle.
    lengths = np.diff(starts, append=count)[runs]
    order: Ids = np.repeat(starts[runs] - (np.cumsum(lengths) - lengths), lengths) + np.arange(count)
    return order
