"""What a segment's observations say about which row follows which, and about where the resets are.

With `next_obs`, rows are compared exactly. Without it, only the distance between observations can show a
reset.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, Mask
from mmreplay._util.classes import lazy_property
from mmreplay.formats._containers.columns import DataColumn, iter_blocks, row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.segment_columns import SegmentColumns

DISTINCT_SHARE = 0.9  # Observations "hardly ever recur" if at least this share of them is distinct.
# A block of text, ragged values or image files has at most this many rows, since their size is not known.
_MOST_OBJECT_ROWS = 128
_SAMPLE_ROWS = 100
_MOST_DISCRETE_ELEMENTS = 32
# A *move* is the distance between two consecutive observations. It is a *leap* if it is over this many times
# the 90th percentile of the moves.
LEAP_FACTOR = 20
_LEAST_MOVES = 50  # With fewer moves, it is not known how far a usual one goes.
_RESET_FACTOR = 5  # Beside a flag, a move of this many times the usual one is evidence enough of a reset.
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
            for start, stop in self._blocks():
                following = np.asarray(obs[start : stop + 1])[1:]
                if stop == self.count:
                    following = np.concatenate([following, first_row])
                matches[start:stop] &= ~differing_rows(following, np.asarray(next_obs[start:stop]))
        return matches

    @lazy_property
    def obs_hashes(self) -> Array:
        """The hash of each row's `obs`."""
        return self.hash_rows(self.obs_columns)

    @lazy_property
    def next_obs_hashes(self) -> Array:
        """The hash of each row's `next_obs`, which equals that of an equal `obs`."""
        return self.hash_rows([next_obs for _, next_obs in self.pairs])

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
            if obs.dtype.hasobject or math.prod(obs.shape[1:]) > _MOST_DISCRETE_ELEMENTS:
                return False
        samples = (np.asarray(obs[:_SAMPLE_ROWS]) for obs in self.obs_columns if obs.dtype.kind in "fc")
        return all((sample == np.round(sample)).all() for sample in samples)

    def hash_rows(self, columns: Iterable[DataColumn]) -> Array:
        """Return a hash of each row's values in those columns. A row of zeros has the hash 0."""
        hashes = np.zeros(self.count, np.uint64)
        for number, column in enumerate(columns):
            for start, stop in self._blocks():
                words = _as_words(np.asarray(column[start:stop]))
                factors = _hash_factors(number, words.shape[1])
                hashes[start:stop] += np.einsum("ij,j->i", words, factors, dtype=np.uint64)
        return hashes

    def _blocks(self) -> list[tuple[int, int]]:
        rows = max(BLOCK_BYTES // 2 // sum(map(row_bytes, self.obs_columns)), 1)
        if any(obs.dtype.hasobject for obs in self.obs_columns):
            rows = min(rows, _MOST_OBJECT_ROWS)
        return [(start, min(start + rows, self.count)) for start in range(0, self.count, rows)]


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


def align_flags(
    context: ImportContext, columns: SegmentColumns, terminals: Mask, truncations: Mask
) -> tuple[Mask, Mask]:
    """Return the terminals and the truncations, corrected if most lie one row before or after a reset.

    If `next_obs` is to be derived, also count the leaps that remain inside episodes, for a note.
    """
    may_move = not any(map(context.has_chosen, names.FLAGS))
    if not (context.derive_next_obs or (may_move and (terminals | truncations).sum() > 1)):
        return terminals, truncations
    vectors = list(filter(is_float_vector, columns.select("obs").values()))
    if not vectors or len(terminals) < 2:
        return terminals, truncations
    moves = np.sqrt(sum(map(_squared_moves, vectors)))
    if may_move:
        terminals, truncations = _move_to_resets(context, moves, terminals, truncations)
    if context.derive_next_obs:
        context.add_counted_note(
            f"in {{}} steps, the derived next_obs is over {LEAP_FACTOR} times as far from obs as is usual; "
            "if the environment was reset there, name a flag with --map NAME=done",
            are_leaps(moves[~(terminals | truncations)[:-1]]).sum(),
        )
    return terminals, truncations


def _squared_moves(obs: DataColumn) -> Array:
    """Return the squared distance from each row but the last to the following one."""
    squares, last_row = [], None
    for _, block in iter_blocks(obs):
        with np.errstate(all="ignore"):
            moves = np.diff(block if last_row is None else np.concatenate([last_row, block]), axis=0)
            squares.append(np.nan_to_num(np.square(moves, dtype=float).sum(axis=1), posinf=0))
        last_row = block[-1:]
    return np.concatenate(squares)


def _move_to_resets(
    context: ImportContext, moves: Array, terminals: Mask, truncations: Mask
) -> tuple[Mask, Mask]:
    """Return the terminals and the truncations, each moved by one row if the `moves` show resets there."""
    given = {"terminals": terminals, "truncations": truncations}
    aligned = {name: mask.copy() for name, mask in given.items()}
    for name, mask in given.items():
        offset, rows = _find_offset(moves, mask, terminals | truncations)
        if not offset:
            continue
        if name == "terminals" and offset > 0:
            # The row after a terminal step may hold the last observation, as with Gymnasium's autoreset.
            aligned["truncations"][rows + offset] = True
            outcome = "the following row is marked as truncated"
        else:
            aligned[name][rows] = False
            aligned[name][rows + offset] = True
            outcome = "they are moved"
        theirs = context.their_name(name if name in context.mapping.values() else "done")
        context.add_counted_note(
            f"{{}} {name} lie one row {'after' if offset < 0 else 'before'} a reset, as the observations "
            f"show, so {outcome}; --map {theirs}={context.mapping.get(theirs, name)} takes them as they are",
            len(rows),
        )
    return aligned["terminals"], aligned["truncations"]


def _find_offset(moves: Array, flags: Mask, ends: Mask) -> tuple[int, Ids]:
    """Return how many rows after most of the flags the reset comes (-1, 0 or 1), and the rows to correct."""
    rows = np.flatnonzero(flags[1:-2]) + 1
    usual = np.quantile(moves, 0.75) if len(rows) > 1 else 0
    if usual:
        least_reset = _RESET_FACTOR * np.maximum(moves[rows], usual)
        for offset in (-1, 1):
            is_unflagged = ~ends[rows + offset]
            if ((moves[rows + offset] > least_reset) & is_unflagged).mean() > 0.5:
                return offset, rows[(moves[rows + offset] > moves[rows]) & is_unflagged]
    return 0, rows
