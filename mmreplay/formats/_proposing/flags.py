"""Proposing what a home-made source's flags mean, where the observations contradict their names."""

from collections.abc import Iterator

import numpy as np

from mmreplay._util.arrays import Array, Mask
from mmreplay.formats._reading import names
from mmreplay.formats._reading.layout import FINAL_ROW, Changes
from mmreplay.formats._reading.observations import distinct_share, hash_rows
from mmreplay.formats._reading.ordering import RowOrder, repeated_ends
from mmreplay.formats._reading.segment_columns import in_next_row
from mmreplay.formats._refusals import RefusalError, Remedy

_DOUBTED = ("terminals", "done")  # Sources also use these for 1 - done, or for reaching a goal.
_SUSPICIOUS_SHARE = 0.4  # If this share of the episodes has one step, a flag probably means something else.
_RESET_FACTOR = 5  # Beside a flag, a move of this many times the usual one is evidence enough of a reset.


def doubted_flags(order: RowOrder) -> Iterator[tuple[str, str, Mask]]:
    """Yield the name, the source's name and the mask of each flag whose meaning is only a guess."""
    for name in _DOUBTED:
        theirs = order.segment.theirs.get((name,))
        if name in order.flags and theirs and theirs not in (*order.given.map, *order.layout.shift):
            yield name, theirs, order.flags[name]


def inverted_or_late(order: RowOrder) -> Changes:
    """Find a flag that is 1 - done, or is set in the row after an episode's last."""
    for _, theirs, mask in doubted_flags(order) if order.has_own_next_obs else ():
        goes_on, has_successor = order.goes_on, ~order.is_last
        on_where_set, on_where_clear = goes_on[mask & has_successor], goes_on[~mask & has_successor]
        # The flag is plausible as it is if the observations mostly break off where it is set.
        if not len(on_where_set) or on_where_set.mean() <= 0.5:
            continue
        has_evidence = (~mask).any() and (len(on_where_clear) or len(on_where_set) > 1)
        # It is inverted if they go on in at most one in twenty of the rows where it is clear.
        if has_evidence and on_where_clear.sum() <= len(on_where_clear) / 20:
            return {"map": {theirs: "not_done"}}
        row_before = in_next_row(mask) & has_successor
        if row_before.sum() > 1 and not goes_on[row_before].any():
            return {"shift": {theirs: -1}}
    return {}


def repeats(order: RowOrder) -> Changes:
    """Find rows that only repeat the end of an episode, as padding."""
    flat, index, layout, ends = order.flat, order.index, order.layout, order.flagged
    repeated = repeated_ends(ends, order.is_last)
    is_settled = layout.padding or layout.last_obs or order.given.names_flags or order.segment.is_one_episode
    if is_settled or not repeated.any() or not index.obs_columns:
        return {}
    # Each of those rows must be zeros, or repeat its episode's last row or last observation.
    obs = index.obs_hashes[order.rows]
    is_idle = _same_as_before(obs)
    if index.pairs:
        next_obs = index.next_obs_hashes[order.rows]
        stands_still = (obs == next_obs) & (is_idle | (obs == np.roll(next_obs, 1)))
        is_idle = (is_idle & _same_as_before(next_obs)) | stands_still
    # A row with a reward of its own is a step. So are all repeats of a bandit's one observation.
    rewards = hash_rows(flat.columns.select("rewards").values(), flat.count)[order.rows]
    is_filler = (is_idle | (obs == 0)) & (_same_as_before(rewards) | (rewards == 0))
    if not is_filler[repeated].all() or (order.is_loose and len(np.unique(obs[~repeated])) == 1):
        return {}
    # They must also fill all episodes up to one length, or be common while observations hardly recur.
    lengths = np.diff(np.flatnonzero(ends & ~in_next_row(repeated)), prepend=-1)
    are_common = repeated.sum() >= _SUSPICIOUS_SHARE * ends.sum() and distinct_share(obs[~repeated]) > 0.8
    return {"padding": "repeats"} if are_common or (len(lengths) > 1 and np.ptp(lengths) == 0) else {}


def _same_as_before(hashes: Array) -> Mask:
    return np.append(False, hashes[1:] == hashes[:-1])


def at_goal(order: RowOrder) -> Changes:
    """Find a flag that is set in runs while the episode goes on, as at a goal in AntMaze.

    `next_obs` must show that, and other marks must hold the real ends. Runs without such proof are refused.
    """
    is_open = order.is_loose and "episode_ends" not in order.flags and order.layout.last_obs != FINAL_ROW
    for name, theirs, mask in doubted_flags(order) if is_open else ():
        other_ends = order.flagged_by({key: flag for key, flag in order.flags.items() if key not in _DOUBTED})
        for path in order.flat.columns.named(names.EPISODE_NUMBERS):
            other_ends |= order.counted_ends("numbers", path)
        in_runs = in_next_row(repeated_ends(mask, order.is_last | other_ends))  # The next row has it too.
        has_proof = in_runs.any() and order.has_own_next_obs and not order.index.is_constant
        if has_proof and order.goes_on[in_runs].mean() < 0.9:
            continue
        if has_proof and other_ends.any() and order.goes_on[mask & ~other_ends & ~order.is_last].all():
            return {"map": {theirs: "at_goal"}}
        if in_runs.sum() >= max(3, _SUSPICIOUS_SHARE * mask.sum()):
            remedies = [Remedy(f"If {theirs} marks a goal while the run goes on", map={theirs: "at_goal"})]
            remedies.insert(0 if mask.all() else 1, Remedy("If those episodes are real", map={theirs: name}))
            if 0.5 < mask.mean() < 1 and not has_proof:
                ends_at_goals = other_ends.any() and mask[other_ends].all() and mask.mean() < 0.75
                remedies.insert(
                    int(ends_at_goals), Remedy(f"If {theirs} is 1 - done", map={theirs: "not_done"})
                )
            raise RefusalError(
                f"{theirs} in {order.segment.where} is set on {mask.sum()} of {len(mask)} rows, and would "
                f"make {in_runs.sum()} episodes of one step, the first in row {in_runs.argmax() + 2}",
                *remedies,
            )
    return {}


def beside_resets(order: RowOrder) -> Changes:
    """Without `next_obs`, find the flags that mostly lie one row before or after a leap of `obs`."""
    ends, shifts = order.flagged, {}
    is_settled = order.given.shift or order.given.names_flags or order.layout.last_obs or order.index.pairs
    if is_settled or not order.is_loose or order.is_reordered or ends.sum() < 2 or order.index.moves is None:
        return {}
    moves = order.index.moves
    for name in (name for name in names.ENDING if name in order.flags and (name,) in order.segment.theirs):
        theirs, rows = order.segment.theirs[name,], np.flatnonzero(order.flags[name][1:-2]) + 1
        least_reset = _RESET_FACTOR * np.maximum(moves[rows], np.quantile(moves, 0.75) or np.inf)
        for offset in (1, -1) if len(rows) > 1 else ():
            is_beside = (moves[rows + offset] > least_reset) & ~ends[rows + offset]
            if is_beside.mean() <= 0.5:
                continue
            shifts[theirs] = offset
            if is_beside.mean() > 0.9 and (offset < 0 or name == "truncations"):
                break
            # With Gymnasium's autoreset, the row after a flag has the last observation and no real action.
            as_final = Remedy(
                "If the next row has only the last observation", shift=shifts, last_obs=FINAL_ROW
            )
            raise RefusalError(
                f"{theirs} in {order.segment.where} is set one row {'before' if offset > 0 else 'after'} "
                f"the observation leaps, {is_beside.sum()} times from row {rows[is_beside][0] + 1} on",
                *([as_final] if offset > 0 else []),
                Remedy("If the episodes end at the leaps", shift=shifts),
                Remedy("If it is right as it is", map={theirs: name}),
            )
    return {"shift": shifts} if shifts else {}
