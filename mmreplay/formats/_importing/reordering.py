"""Finding the true order of a segment's rows: environments that take turns, a ring, or shuffled rows.

A *lag* is the number of rows from a step to the next step of its environment. If N environments take turns,
the lag is N.
"""

import math

import numpy as np

from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.observations import ObservationIndex, is_float_vector

_MOST_ENVS = 1 << 16
_PROBED_ROWS = 64  # About this many rows are searched for, to propose lags.
_MOST_LAGS = 8  # This many of the proposed lags are tried on all rows.
# Without `next_obs`, a lag shows only in the likeness of observations. These three bound that search.
_MOST_ENVS_BY_LIKENESS = 256
_LEAST_ROUNDS = 8  # Likeness counts only if each environment has that many rows.
_MOST_COMPARED_ROWS = 512


def find_streams(context: ImportContext, segment: Segment, index: ObservationIndex, ends: Mask) -> list[Ids]:
    """Return the rows of each environment if several take turns, or else an empty list.

    `ends` is set where the flags say that an episode ends.
    """
    envs = context.envs
    if envs is None:
        if streams := _split_by_numbers(context, segment, ends):
            return streams
        if not index.pairs:
            _refuse_if_alike_at_a_lag(segment.where, index, ends)
            return []
        envs = _count_envs_by_next_obs(segment.where, index, ends)
        if envs > 1:
            context.note(f"{envs} environments take turns, as next_obs shows, and each gets a stream")
    return [np.arange(env, len(ends), envs) for env in range(min(envs, len(ends)))] if envs > 1 else []


def _split_by_numbers(context: ImportContext, segment: Segment, ends: Mask) -> list[Ids]:
    """Return the rows of each environment or episode number, if a column shows that those take turns.

    They take turns if a number gives way to another in the middle of an episode, and later comes again.
    Otherwise return an empty list.
    """
    for is_number in (names.is_env_number, names.is_episode_number):
        for path, column in segment.columns.items():
            if not is_number(path) or math.prod(column.shape) != len(ends) or column.dtype.hasobject:
                continue
            numbers = np.ravel(column[:])
            changes = np.append(numbers[1:] != numbers[:-1], True)
            order = np.argsort(numbers, kind="stable")
            comes_again = np.diff(numbers[order]) == 0
            is_resumed = comes_again & changes[order[:-1]] & ~ends[order[:-1]]
            # Without flags, an episode's number also comes again where two runs were put end to end.
            if is_resumed.any() and (is_number is names.is_env_number or ends.any() or changes.mean() > 0.5):
                context.note(
                    f"the rows are taken apart by {context.their_name(path[0])}, since those take turns"
                )
                streams = np.split(order, np.flatnonzero(~comes_again) + 1)
                return sorted(streams, key=lambda rows: int(rows[0]))
    return []


def _count_envs_by_next_obs(where: str, index: ObservationIndex, ends: Mask) -> int:
    """Return the lag at which `next_obs` most often comes back as an `obs`, or 1 if no lag stands out.

    Raise `FormatError` if two lags fit equally well, or if the rows may be N-step transitions.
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
        raise FormatError(
            f"in {where}, next_obs is as often the obs {best} rows on as that {rivals[0]} rows on; say how "
            "many environments take turns, with --envs"
        )
    # In N-step transitions, an episode's last N rows all have its final observation as their `next_obs`.
    shares_next_obs = (next_obs[1:] == next_obs[:-1]) & (obs[1:] != obs[:-1]) & (next_obs[1:] != 0)
    if index.is_distinct and shares_next_obs.sum() >= (index.count - matches[best]) / 4:
        raise FormatError(
            f"in {where}, next_obs is the obs {best} rows on, and an episode's last rows share theirs. "
            f"Those look like transitions of {best} steps, which --envs 1 stores as they are; --envs {best} "
            "takes them for environments that take turns"
        )
    return best


def _refuse_if_alike_at_a_lag(where: str, index: ObservationIndex, ends: Mask) -> None:
    """Without `next_obs`, look for a lag at which observations are much closer than in adjacent rows.

    Such a lag is no proof, so raise a `FormatError` that asks the user how many environments there are.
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
    # If some element is far closer in adjacent rows than in random ones, the rows are one environment's.
    # One such element is enough, since the others may swing to and fro.
    if (adjacent < distances(np.random.default_rng(0).permutation(head)) / 5).any():
        return
    lengths = np.diff(np.flatnonzero(ends[:count]), prepend=-1)
    for lag in range(2, count // _LEAST_ROUNDS + 1):
        # Episodes of one length may be alike too, at every multiple of that length.
        spans_episodes = len(lengths) and lengths.max() > 1 and not (lag % lengths).any()
        if not spans_episodes and 0 < distances(head[lag:]).sum() < adjacent.sum() / 3:
            raise FormatError(
                f"in {where}, each obs is far more like that {lag} rows on than like the following one. If "
                f"{lag} environments take turns, pass --envs {lag}; if it is one, --envs 1"
            )


def relink_runs(
    obs: Array, next_obs: Array, linked: Mask, loose: Mask, may_follow: Mask, is_discrete: bool
) -> Ids | None:
    """Return a new order of the rows in which runs that lead to each other are joined, or None for no change.

    Args:
        obs, next_obs: The hashes of the rows.
        linked: The rows that lead to the following row. Each other row is the last of a *run*.
        loose: The last rows of runs that end no episode. Such a *tail* is joined to the *head* of another
            run if its `next_obs` is that row's `obs`, and no other row's.
        may_follow: The rows that are not marked as the first of an episode.
        is_discrete: Whether observations may be equal by chance. If so, half the tails must find a head.
    """
    count = len(obs)
    tails, by_hash = np.flatnonzero(loose), np.argsort(obs, kind="stable")
    low, high = (obs[by_hash].searchsorted(next_obs[tails], side) for side in ("left", "right"))
    has_one_match = high - low == 1
    tails, heads = tails[has_one_match], by_hash[low[has_one_match]]
    is_head = np.append(True, ~linked[:-1])
    has_one_tail = np.bincount(heads, minlength=1)[heads] == 1
    fits = (is_head & may_follow)[heads] & (heads != tails) & has_one_tail
    tails, heads = tails[fits], heads[fits]
    if not len(tails) or (is_discrete and len(tails) < loose.sum() / 2):
        return None
    if tails.tolist() == [count - 1] and heads.tolist() == [0] and loose.sum() == 2:
        # It is a ring, and the other loose row is its newest.
        return np.roll(np.arange(count), -1 - int(loose.argmax()))
    starts, run_of_row = np.flatnonzero(is_head), np.cumsum(is_head) - 1
    next_run = np.full(len(starts), -1)
    next_run[run_of_row[tails]] = run_of_row[heads]
    runs, successors = [], next_run.tolist()
    for run in np.setdiff1d(np.arange(len(starts)), next_run).tolist():  # Those that no run leads to.
        while run >= 0:
            runs.append(run)
            run = successors[run]
    if len(runs) < len(starts):
        return None  # Some lead in a circle.
    lengths = np.diff(starts, append=count)[runs]
    new_starts = np.cumsum(lengths) - lengths
    order: Ids = np.repeat(starts[runs] - new_starts, lengths) + np.arange(count)
    return order
