"""The index of a task: what its words mean. The kernel writes them; all other code reads them here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Ids, Mask

MAX_ID = 2**62
MAX_EPISODE_STEPS = 2**30 - 1
"""The most steps that an episode, or one append, can have; and the farthest that a link can reach."""
PRIORITY_BLOCK_ROWS = 32

LINKS = Field(4, "uint32")
FORWARD = Field((), "uint32", mutable=True)
IDENTITY = Field(2, "int64")
"""Of a copied step: its episode's identity, and its fingerprint, which is never 0. Other steps have zeros."""
INDEX_ROW_BYTES = LINKS.row_bytes + FORWARD.row_bytes

Words = NDArray[np.uint32]

_ENDS = np.uint32(1 << 31)
_CLOSES_APPEND = np.uint32(1 << 30)
_MARKED_END = np.uint32(1 << 31)


class LinkRows(NamedTuple):
    """Rows of the array `links`, for consecutive steps from `start` on."""

    start: int
    words: Words

    @property
    def ids(self) -> Ids:
        return np.arange(self.start, self.start + len(self.words))

    @property
    def checksums(self) -> Words:
        return self.words[:, 0]

    @property
    def predecessors(self) -> Ids:
        """The id of the step before each in its stream, or -1."""
        return np.where(self.words[:, 1] > 0, self.ids - self.words[:, 1], -1)

    @property
    def first_ids(self) -> Ids:
        """The id of the first step of each one's episode, or of the first that was copied here."""
        return self.ids - self.words[:, 2]

    @property
    def positions(self) -> Ids:
        """In their episodes."""
        return (self.words[:, 3] & MAX_EPISODE_STEPS).astype(np.int64)

    @property
    def closes_append(self) -> Mask:
        """Whether each is the last step of the call that stored it."""
        return np.asarray(self.words[:, 3] & _CLOSES_APPEND != 0)

    def ends(self, forward: Words) -> Mask:
        """Whether each ends its episode, by a flag or by `end_episode`, given its forward word."""
        return np.asarray((self.words[:, 3] & _ENDS != 0) | is_marked_end(forward))


def is_marked_end(forward: Words) -> Mask:
    """Whether `end_episode` was called after each step."""
    return np.asarray(forward & _MARKED_END != 0)


def position_words(positions: Ids, ends: Mask) -> Words:
    """What the appender takes for steps that are copied."""
    return np.asarray(positions.astype(np.uint32) | ends * _ENDS, np.uint32)


def forward_words_to(forward: Words, distances: Ids) -> Words:
    """The forward words of steps whose successors lie that many ids ahead."""
    return np.asarray(forward & _MARKED_END | distances, np.uint32)


def cut_forward_words(forward: Words, start: int, stop: int) -> Words:
    """The forward words of steps from `start` on, for a copy that ends at `stop` and has no writers."""
    words = forward.copy()
    # Few words are large enough to be worth a closer look.
    rows = np.flatnonzero(words >= max(min(stop - start, MAX_EPISODE_STEPS + 1) - len(words), 0))
    distances = (words[rows] & ~_MARKED_END).astype(np.int64)
    words[rows[(distances > MAX_EPISODE_STEPS) | (start + rows + distances >= stop)]] &= _MARKED_END
    return words
