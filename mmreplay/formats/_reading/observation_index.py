"""What a segment's observations say about which row follows which."""

import math
from functools import lru_cache

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.classes import lazy_property
from mmreplay.formats._containers.columns import BLOCK_BYTES, DataColumn, DataColumns, row_bytes
from mmreplay.formats._reading.names import next_path

DISTINCT_SHARE = 0.9
_MOST_OBJECT_ROWS = 128  # The size of text, ragged values and image files is not known before they are read.
_SAMPLE_ROWS = 100
_MOST_DISCRETE_ELEMENTS = 32


class ObservationIndex:
    """Compares the observations in the first `count` rows. Each result is computed when it is first used.

    Attributes:
        pairs: Each column of `obs` that has a column of `next_obs`, with that column.
        obs_columns: The columns of `obs` in those pairs, or all columns of `obs` if there is no pair.
    """

    def __init__(self, columns: DataColumns, count: int) -> None:
        self.count = count
        all_obs = {path: column for path, column in columns.items() if path[0] == "obs"}
        self.pairs = []
        for path, obs in all_obs.items():
            next_obs = columns.get(next_path(path))
            if next_obs is not None and math.prod(next_obs.shape) == math.prod(obs.shape):
                self.pairs.append((obs, next_obs))
        self.obs_columns = [obs for obs, _ in self.pairs] or list(all_obs.values())

    @lazy_property
    def goes_on(self) -> Mask:
        """Whether each row's `next_obs` is the following row's `obs`. The first row follows the last."""
        found = np.ones(self.count, bool)
        for obs, next_obs in self.pairs:
            first_row = np.array(obs[:1])
            for start, stop in self._blocks():
                following = np.asarray(obs[start : stop + 1])[1:]
                if stop == self.count:
                    following = np.concatenate([following, first_row])
                found[start:stop] &= ~differing_rows(following, np.asarray(next_obs[start:stop]))
        return found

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
            return False  # That saves a pass over them all.
        return bool((self.obs_hashes == self.obs_hashes[0]).all())

    @lazy_property
    def is_discrete(self) -> bool:
        """Whether an observation is a few whole numbers, so that two may be equal by chance."""
        for obs in self.obs_columns:
            if obs.dtype.hasobject or math.prod(obs.shape[1:]) > _MOST_DISCRETE_ELEMENTS:
                return False
        samples = (np.asarray(obs[:_SAMPLE_ROWS]) for obs in self.obs_columns if obs.dtype.kind in "fc")
        return all((sample == np.round(sample)).all() for sample in samples)

    def hash_rows(self, columns: list[DataColumn]) -> Array:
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
