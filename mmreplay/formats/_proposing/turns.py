"""Proposing `envs` and `relink`, where the rows are not in the order of their steps.

A *lag* is the number of rows from a step to the next step of its environment. If N environments take turns,
the lag is N.
"""

import numpy as np

from mmreplay._util.arrays import BLOCK_BYTES, Array, Mask
from mmreplay.formats._containers.columns import row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.layout import Changes
from mmreplay.formats._reading.observations import (
    DISTINCT_SHARE,
    ObservationIndex,
    distinct_share,
    is_float_vector,
)
from mmreplay.formats._reading.ordering import RowOrder
from mmreplay.formats._refusals import RefusalError, Remedy

_ENV_NUMBERS = ("env", "envid", "envidx", "envindex", "environmentid")
_MOST_ENVS = 1 << 16
_PROBED_ROWS = 64  # About this many rows are searched for, to propose lags.
_MOST_LAGS = 8  # This many of the proposed lags are tried on all rows.
# Without `next_obs`, a lag shows only in the likeness of observations. These three bound that search.
_MOST_ENVS_BY_LIKENESS = 512
_LEAST_ROUNDS = 4  # Likeness counts only if each environment has that many rows.
_MOST_COMPARED_ROWS = 512


def envs(order: RowOrder) -> Changes:
    """Find the number of environments, or the column that tells them apart, if several take turns."""
    segment, columns, ends = order.segment, order.flat.columns, order.flagged
    if order.layout.envs or order.is_reordered or not segment.may_hide_resets or segment.holds == "group":
        return {}
    for path in (*columns.named(_ENV_NUMBERS), *columns.named(names.EPISODE_NUMBERS)):
        # They take turns if a number gives way in the middle of an episode, and later comes again.
        numbers, changes = order.values(path), order.counted_ends("numbers", path)
        by_number = np.argsort(numbers, kind="stable")
        comes_again = by_number[:-1][numbers[by_number[1:]] == numbers[by_number[:-1]]]
        # Without flags, an episode's number also comes again where two runs were put end to end.
        is_sure = not names.numbers_episodes(path[0]) or ends.any() or changes.mean() > 0.5
        if is_sure and (changes & ~ends)[comes_again].any():
            return {"envs": segment.their_name(path)}
    if not order.index.pairs:
        _refuse_if_steps_repeat(order)
        _refuse_if_alike_at_a_lag(segment.where, order.index, ends)
    count = _count_envs_by_next_obs(segment.where, order.index, ends) if order.has_own_next_obs else 1
    return {"envs": count} if count > 1 else {}


def relink(order: RowOrder) -> Changes:
    """Find runs of rows whose successors lie elsewhere, if observations are distinct enough to tell."""
    index = order.index
    if not order.has_own_next_obs or not order.is_loose or order.given.envs or order.layout.relink:
        return {}
    # The last row of any unfinished run leads nowhere. That matters only if it leads to the first row.
    may_lead_on = (order.is_last & ~order.flagged).any() and (order.is_reordered or index.goes_on[-1])
    if not (order.jumps.any() or may_lead_on):
        return {}
    if distinct_share(index.obs_hashes[order.rows]) < (1 if index.is_discrete else DISTINCT_SHARE):
        return {}
    relinked = RowOrder(order.flat, order.layout.updated(relink=True))
    return {"relink": True} if "--relink" in relinked.used else {}


def _taking_turns(envs: int) -> Remedy:
    return Remedy(f"If {envs} environments take turns", envs=envs)


def _count_envs_by_next_obs(where: str, index: ObservationIndex, ends: Mask) -> int:
    """Return the lag at which `next_obs` most often comes back as an `obs`, or 1 if no lag stands out.

    Refuse two lags that fit equally well, and rows that may be N-step transitions.
    """
    if (index.goes_on | ends)[:-1].all() and ends.mean() <= 0.5:
        return 1
    obs, next_obs = index.obs_hashes, index.next_obs_hashes
    # A few rows propose lags, and the best of those are tried on all rows.
    votes = np.zeros(_MOST_ENVS + 1, np.int64)
    moving_rows = np.flatnonzero(obs != next_obs)
    for row in moving_rows[:: max(len(moving_rows) // _PROBED_ROWS, 1)].tolist():
        votes[1 + np.flatnonzero(obs[row + 1 : row + 1 + _MOST_ENVS] == next_obs[row])] += 1
    proposed = [lag for lag in np.argsort(-votes, kind="stable")[:_MOST_LAGS].tolist() if votes[lag]]
    matches = {lag: int((next_obs[:-lag] == obs[lag:]).sum()) for lag in sorted({1, *proposed})}
    best, *rivals = (lag for lag, count in matches.items() if count == max(matches.values()))
    if best == 1 or matches[best] < max(index.count / 4, 2):
        return 1
    if rivals and not index.is_distinct:
        cause = f"in {where}, next_obs is as often the obs {best} rows on as that {rivals[0]} rows on"
        raise RefusalError(cause, *map(_taking_turns, [best, *rivals]))
    # In N-step transitions, an episode's last N rows all have its final observation as their `next_obs`.
    shares_next_obs = (next_obs[1:] == next_obs[:-1]) & (obs[1:] != obs[:-1]) & (next_obs[1:] != 0)
    if index.is_distinct and shares_next_obs.sum() >= (index.count - matches[best]) / 4:
        cause = f"in {where}, next_obs is the obs {best} rows on, and an episode's last rows share theirs"
        as_they_are = Remedy(f"If the rows are transitions of {best} steps", shuffled=True)
        raise RefusalError(cause, as_they_are, _taking_turns(best))
    return best


def _refuse_if_steps_repeat(order: RowOrder) -> None:
    """Refuse a count of steps that has each value in N rows, as a row for each agent gives."""
    for path in order.flat.columns.named(names.STEP_COUNTERS):
        runs = np.diff(np.flatnonzero(order.counted_ends("numbers", path)), prepend=-1)
        if len(runs) > 2 and runs[0] > 1 and (runs == runs[0]).all():
            cause = f"{order.segment.their_name(path)} in {order.segment.where} has {runs[0]} rows a step"
            raise RefusalError(cause, _taking_turns(int(runs[0])), Remedy("If it is one environment", envs=1))


def _refuse_if_alike_at_a_lag(where: str, index: ObservationIndex, ends: Mask) -> None:
    """Without `next_obs`, look for a lag at which observations are much closer than in adjacent rows.

    Such a lag is no proof, so the source is refused.
    """
    obs = next(filter(is_float_vector, index.obs_columns), None)
    if obs is None:
        return
    count = min(BLOCK_BYTES // row_bytes(obs), _LEAST_ROUNDS * _MOST_ENVS_BY_LIKENESS, obs.shape[0])
    head = np.asarray(obs[:count], float).reshape(count, -1)
    if count < 2 * _LEAST_ROUNDS:
        return

    def distances(others: Array) -> Array:
        """Return each element's median distance between the first rows and those others."""
        others = others[:_MOST_COMPARED_ROWS]
        with np.errstate(all="ignore"):
            return np.asarray(np.median(np.abs(others - head[: len(others)]), axis=0))

    adjacent = distances(head[1:])
    is_smooth = adjacent < distances(np.random.default_rng(0).permutation(head)) / 5
    lengths = np.diff(np.flatnonzero(ends[:count]), prepend=-1)
    for lag in range(2, count // _LEAST_ROUNDS + 1):
        # Episodes of one length may be alike too, at every multiple of that length.
        spans_episodes = len(lengths) and lengths.max() > 1 and not (lag % lengths).any()
        at_lag = distances(head[lag:])
        # If a smooth element is about as close in adjacent rows, they are one environment's.
        if (is_smooth & (adjacent <= 5 * at_lag)).any():
            return
        factor = 3 if count >= 2 * _LEAST_ROUNDS * lag else 20  # Few rounds need clearer evidence.
        if not spans_episodes and 0 < at_lag.sum() < adjacent.sum() / factor:
            cause = f"in {where}, each obs is far more like that {lag} rows on than like the following one"
            raise RefusalError(cause, _taking_turns(lag), Remedy("If it is one environment", envs=1))
