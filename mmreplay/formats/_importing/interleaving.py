"""Finding the environments that take turns in one run of rows."""

import math

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import BLOCK_BYTES, row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.observation_index import ObservationIndex

_MOST_ENVS = 1 << 16
_PROBES = 64
_MOST_ENVS_BY_LIKENESS = 256


def lanes(context: ImportContext, part: Segment, trail: ObservationIndex, ends: Mask) -> list[Ids] | None:
    """The rows of each, or None if they are one environment's."""
    if (envs := context.envs) is None:
        if numbered := _by_numbers(context, part, ends):
            return numbered
        envs = (
            _by_successors(part.where, trail, ends) if trail.pairs else _by_likeness(part.where, trail, ends)
        )
        if envs > 1:
            context.note(f"{envs} environments take turns, as next_obs shows, and each gets a stream")
    return [np.arange(env, len(ends), envs) for env in range(min(envs, len(ends)))] if envs > 1 else None


def _by_numbers(context: ImportContext, part: Segment, ends: Mask) -> list[Ids] | None:
    """A column tells them, if it has another number in the middle of an episode, and then the first again."""
    for is_one in (names.is_env_number, names.is_episode_number):
        for path, column in part.columns.items():
            if not is_one(path) or math.prod(column.shape) != len(ends) or column.dtype.hasobject:
                continue
            numbers = np.ravel(column[:])
            changes = np.append(numbers[1:] != numbers[:-1], True)
            order = np.argsort(numbers, kind="stable")
            is_same = np.diff(numbers[order]) == 0
            resumed = is_same & changes[order[:-1]] & ~ends[order[:-1]]
            # Without flags, runs that were put end to end also have a number again.
            if resumed.any() and (is_one is names.is_env_number or ends.any() or changes.mean() > 0.5):
                context.note(
                    f"the rows are taken apart by {context.their_name(path[0])}, since those take turns"
                )
                return sorted(np.split(order, np.flatnonzero(~is_same) + 1), key=lambda rows: int(rows[0]))
    return None


def _by_successors(where: str, trail: ObservationIndex, ends: Mask) -> int:
    if (trail.goes_on | ends)[:-1].all() and ends.mean() <= 0.5:
        return 1
    begins, reached, count = trail.begins, trail.ends, trail.count
    votes = np.zeros(_MOST_ENVS + 1, np.int64)
    moves = np.flatnonzero(begins != reached)
    for row in moves[:: max(len(moves) // _PROBES, 1)].tolist():
        votes[1 + np.flatnonzero(begins[row + 1 : row + 1 + _MOST_ENVS] == reached[row])] += 1
    lags = sorted({1, *(lag for lag in np.argsort(-votes, kind="stable")[:8].tolist() if votes[lag])})
    follow = {lag: int((reached[:-lag] == begins[lag:]).sum()) for lag in lags}
    best, *others = (lag for lag in lags if follow[lag] == max(follow.values()))
    if best == 1 or follow[best] < max(count / 4, 2):
        return 1
    if others and not trail.is_distinct:
        raise FormatError(
            f"in {where}, next_obs is as often the obs {best} rows on as that {others[0]} rows on; say how "
            "many environments take turns, with --envs"
        )
    repeats = (reached[1:] == reached[:-1]) & (begins[1:] != begins[:-1]) & (reached[1:] != 0)
    if trail.is_distinct and repeats.sum() >= (count - follow[best]) / 4:
        raise FormatError(
            f"in {where}, next_obs is the obs {best} rows on, and an episode's last rows share theirs. "
            f"Those look like transitions of {best} steps, which --envs 1 stores as they are; --envs {best} "
            "takes them for environments that take turns"
        )
    return best


def _by_likeness(where: str, trail: ObservationIndex, ends: Mask) -> int:
    """It proves nothing, so it only refuses."""
    obs = next((each for each in trail.observed if each.dtype.kind == "f" and row_bytes(each) <= 4096), None)
    if obs is None:
        return 1
    head = np.asarray(obs[: min(BLOCK_BYTES // row_bytes(obs), 8 * _MOST_ENVS_BY_LIKENESS)], float)
    head, lengths = head.reshape(len(head), -1), np.diff(np.flatnonzero(ends[: len(head)]), prepend=-1)

    def distances(others: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.median(np.abs(others[:512] - head[: len(others)][:512]), axis=0))

    # One environment may swing to and fro, but some number of it moves slowly.
    if (
        len(head) < 16
        or (distances(head[1:]) < distances(np.random.default_rng(0).permutation(head)) / 5).any()
    ):
        return 1
    near = distances(head[1:]).sum() / 3
    for lag in range(2, len(head) // 8 + 1):
        # Episodes of one length may be alike, too.
        if 0 < distances(head[lag:]).sum() < near and (
            not len(lengths) or (lag % lengths).any() or lengths.max() == 1
        ):
            raise FormatError(
                f"in {where}, each obs is far more like that {lag} rows on than like the following one. If "
                f"{lag} environments take turns, pass --envs {lag}; if it is one, --envs 1"
            )
    return 1
