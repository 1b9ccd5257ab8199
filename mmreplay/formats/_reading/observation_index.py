"""What the observations say of which row follows which."""

import math
from functools import lru_cache

import numpy as np

from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.classes import lazy_property
from mmreplay.formats._containers.columns import BLOCK_BYTES, DataColumn, DataColumns, row_bytes

_MOST_OBJECTS = 128
_DISTINCT = 0.9


class ObservationIndex:
    """Each of its findings costs a pass over the observations, and is made when it is first asked for."""

    def __init__(self, columns: DataColumns, count: int) -> None:
        self.count = count
        own = {path: column for path, column in columns.items() if path[0] == "obs"}
        self.pairs = [
            (obs, reached)
            for path, obs in own.items()
            if (reached := columns.get(("next_obs", *path[1:]))) is not None
            and math.prod(reached.shape) == math.prod(obs.shape)
        ]
        self.observed = [obs for obs, _ in self.pairs] or list(own.values())

    def _spans(self) -> list[tuple[int, int]]:
        step = max(BLOCK_BYTES // 2 // sum(map(row_bytes, self.observed)), 1)
        step = min(step, _MOST_OBJECTS) if any(obs.dtype.hasobject for obs in self.observed) else step
        return [(start, min(start + step, self.count)) for start in range(0, self.count, step)]

    @lazy_property
    def goes_on(self) -> Mask:
        """Whether each row's `next_obs` is the following row's `obs`. The first row follows the last."""
        found = np.ones(self.count, bool)
        for obs, reached in self.pairs:
            first = np.array(obs[:1])
            for start, stop in self._spans():
                following = np.asarray(obs[start : stop + 1])[1:]
                following = np.concatenate([following, first]) if stop == self.count else following
                found[start:stop] &= ~differing_rows(following, np.asarray(reached[start:stop]))
        return found

    @lazy_property
    def begins(self) -> Array:
        """A number for each row's `obs`. It is 0 for zeros."""
        return self.keys(self.observed)

    @lazy_property
    def ends(self) -> Array:
        """The same for its `next_obs`."""
        return self.keys([reached for _, reached in self.pairs])

    @lazy_property
    def is_distinct(self) -> bool:
        """Whether observations hardly ever recur, so that two equal ones are the same moment."""
        return self.share_distinct(self.begins) >= _DISTINCT

    @lazy_property
    def is_constant(self) -> bool:
        """Whether all observations are the same, so that they tell nothing of where episodes end."""
        heads = (np.asarray(obs[:100]) for obs in self.observed)
        if any(differing_rows(head[1:], head[:-1]).any() for head in heads):
            return False  # That saves a pass over them all.
        return bool((self.begins == self.begins[0]).all())

    @lazy_property
    def is_discrete(self) -> bool:
        """Whether they are a few whole numbers."""
        if any(obs.dtype.hasobject or math.prod(obs.shape[1:]) > 32 for obs in self.observed):
            return False
        heads = (np.asarray(obs[:100]) for obs in self.observed if obs.dtype.kind in "fc")
        return all((head == np.round(head)).all() for head in heads)

    @staticmethod
    def share_distinct(keys: Array) -> float:
        return len(np.unique(keys)) / max(len(keys), 1)

    def keys(self, columns: list[DataColumn]) -> Array:
        """Return a number for each row's values in those columns. It is 0 for zeros."""
        keys = np.zeros(self.count, np.uint64)
        for number, column in enumerate(columns):
            for start, stop in self._spans():
                words = _words(np.asarray(column[start:stop]))
                keys[start:stop] += np.einsum(
                    "ij,j->i", words, _factors(number, words.shape[1]), dtype=np.uint64
                )
        return keys


def _words(block: Array) -> Array:
    """Unsigned numbers that are the same for the same values, whichever their dtype."""
    if block.dtype.hasobject:
        cells = (cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in block)
        return np.array([hash(cell) for cell in cells], np.int64).view(np.uint64)[:, None]
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(block.real.reshape(len(block), -1), np.float32) + np.float32(0)
    return values.view(np.uint32)


@lru_cache(maxsize=64)
def _factors(number: int, count: int) -> Array:
    return np.random.default_rng(number).integers(1 << 63, size=count, dtype=np.uint64) * 2 + 1
