"""What a segment's observations say about which row follows which, and about where the resets are."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.classes import lazy_property
from mmreplay.formats._containers.columns import DataColumn, block_rows, iter_blocks, row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.segment_columns import SegmentColumns

DISTINCT_SHARE = 0.9  # Observations "hardly ever recur" if at least this share of them is distinct.
_SAMPLE_ROWS = 100
_MOST_DISCRETE_ELEMENTS = 32
# A *move* is the distance between two consecutive observations. It is a *leap* if it is over this many times
# the 90th percentile of the moves.
LEAP_FACTOR = 20
_LEAST_MOVES = 50  # With fewer moves, it is not known how far a usual one goes.
_MOST_VECTOR_BYTES = 4096


class ObservationIndex:
    """Compares the observations in the first `count` rows. Each result is computed when it is first used.

    Attributes:
        pairs: Each column of `obs` that has a column of `next_obs`, with that column.
        obs_columns: The columns of `obs` in those pairs, or all columns of `obs` if there is no pair.
    """

    def __init__(self, columns: SegmentColumns, count: int) -> None:
        self.count = count
        all_obs = columns.select("obs")
        self.pairs = []
        for path, obs in all_obs.items():
            next_obs = columns.get(names.next_path(path))
            if next_obs is not None and math.prod(next_obs.shape) == math.prod(obs.shape):
                self.pairs.append((obs, next_obs))
        self.obs_columns = [obs for obs, _ in self.pairs] or list(all_obs.values())

    @lazy_property
    def goes_on(self) -> Mask:
        """Whether each row's `next_obs` is the following row's `obs`. The first row follows the last."""
        matches = np.ones(self.count, bool)
        for obs, next_obs in self.pairs:
            first_row = np.array(obs[:1])
            for start, stop in _blocks(obs, self.count):
                following = np.asarray(obs[start : stop + 1])[1:]
                if stop == self.count:
                    following = np.concatenate([following, first_row])
                matches[start:stop] &= ~differing_rows(following, np.asarray(next_obs[start:stop]))
        return matches

    @lazy_property
    def obs_hashes(self) -> Array:
        """The hash of each row's `obs`."""
        return hash_rows(self.obs_columns, self.count)

    @lazy_property
    def next_obs_hashes(self) -> Array:
        """The hash of each row's `next_obs`, which equals that of an equal `obs`."""
        return hash_rows([next_obs for _, next_obs in self.pairs], self.count)

    @lazy_property
    def is_distinct(self) -> bool:
        """Whether observations hardly ever recur, so that two equal ones are the same moment."""
        return distinct_share(self.obs_hashes) >= DISTINCT_SHARE

    @lazy_property
    def is_constant(self) -> bool:
        """Whether all observations are the same, so that they tell nothing of where episodes end."""
        samples = (np.asarray(obs[:_SAMPLE_ROWS]) for obs in self.obs_columns)
        if any(differing_rows(sample[1:], sample[:-1]).any() for sample in samples):
            return False  # The first rows differ, so the rest need not be hashed.
        return bool((self.obs_hashes == self.obs_hashes[0]).all())

    @lazy_property
    def is_discrete(self) -> bool:
        """Whether an observation is a few whole numbers, so that two may be equal by chance."""
        for obs in self.obs_columns:
            if math.prod(obs.shape[1:]) > _MOST_DISCRETE_ELEMENTS or not _is_short(obs):
                return False
        samples = (np.asarray(obs[:_SAMPLE_ROWS]) for obs in self.obs_columns if obs.dtype.kind in "fc")
        return all((sample == np.round(sample)).all() for sample in samples)

    @lazy_property
    def moves(self) -> Array | None:
        """The distance from each row's `obs` to the next row's. It is None unless `obs` has a few floats."""
        vectors = list(filter(is_float_vector, self.obs_columns))
        return np.sqrt(sum(map(_squared_moves, vectors))) if vectors and self.count > 1 else None


def hash_rows(columns: Iterable[DataColumn], count: int) -> Array:
    """Return a hash of each of the first rows' values in those columns. A row of zeros has the hash 0."""
    hashes = np.zeros(count, np.uint64)
    for number, column in enumerate(columns):
        for start, stop in _blocks(column, count):
            words = _as_words(np.asarray(column[start:stop]))
            factors = _hash_factors(number, words.shape[1])
            hashes[start:stop] += np.einsum("ij,j->i", words, factors, dtype=np.uint64)
    return hashes


def _blocks(column: DataColumn, count: int) -> list[tuple[int, int]]:
    rows = max(block_rows(column) // 2, 1)
    return [(start, min(start + rows, count)) for start in range(0, count, rows)]


def _is_short(obs: DataColumn) -> bool:
    """Return whether an observation is numbers, or text that is as short as the name of a state."""
    return not obs.dtype.hasobject or all(
        isinstance(text, str) and len(text) < 100 for text in obs[:_SAMPLE_ROWS]
    )


def distinct_share(hashes: Array) -> float:
    """Return the number of different values as a share of all."""
    return len(np.unique(hashes)) / max(len(hashes), 1)


def _as_words(block: Array) -> Array:
    """Return rows of unsigned integers that are the same for the same values, whichever their dtype."""
    if block.dtype.hasobject:
        values = (value.tobytes() if isinstance(value, np.ndarray) else value for value in block)
        return np.array([hash(value) for value in values], np.int64).view(np.uint64)[:, None]
    with np.errstate(all="ignore"):
        # Adding 0 turns -0.0 into 0.0.
        floats = np.ascontiguousarray(block.real.reshape(len(block), -1), np.float32) + np.float32(0)
    return floats.view(np.uint32)


@lru_cache(maxsize=64)
def _hash_factors(seed: int, count: int) -> Array:
    """Return `count` random odd numbers."""
    return np.random.default_rng(seed).integers(1 << 63, size=count, dtype=np.uint64) * 2 + 1


# Finding resets without `next_obs`


def are_leaps(moves: Array) -> Mask:
    """Return which of those distances are far beyond the usual one."""
    if len(moves) < _LEAST_MOVES:
        return np.zeros(len(moves), bool)
    found: Mask = moves > LEAP_FACTOR * (np.quantile(moves, 0.9) or np.inf)
    return found


def is_float_vector(obs: DataColumn) -> bool:
    """Return whether an observation is a few floats, so that distances between its rows mean something."""
    return obs.dtype.kind == "f" and row_bytes(obs) <= _MOST_VECTOR_BYTES


def _squared_moves(obs: DataColumn) -> Array:
    """Return the squared distance from each row but the last to the following one."""
    squares, last_row = [], None
    for _, block in iter_blocks(obs):
        with np.errstate(all="ignore"):
            moves = np.diff(block if last_row is None else np.concatenate([last_row, block]), axis=0)
            squares.append(np.nan_to_num(np.square(moves, dtype=float).sum(axis=1), posinf=0))
        last_row = block[-1:]
    return np.concatenate(squares)


# Finding the order by `next_obs`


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
