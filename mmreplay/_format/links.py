"""What the words of a task's index mean. The kernel writes them, and all other code reads them through here.

A word is a `uint32`. Each step has four words in the array `links`, which never change:

| word | meaning |
| --- | --- |
| 0 | The step's checksum. |
| 1 | How many ids back the previous step of its stream lies, or 0 if it has none. |
| 2 | How many ids back the first step of its episode lies. |
| 3 | Its position in its episode. Bit 30 marks an append's last step, and bit 31 an end by the flags. |

Each step also has one word in the array `forward`, which does change. Its low bits say how many ids ahead the
next step of the stream lies. While there is no next step, bit 30 is set and the low bits name the writer.
Bit 31 says that `end_episode` was called after the step.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Ids, Mask

MAX_ID = 2**62
MAX_EPISODE_STEPS = 2**30 - 1
"""The most steps that an episode or one append can have. It is also the farthest that a link can reach."""
PRIORITY_BLOCK_ROWS = 32  # The kernel sums priorities in blocks of this size, which must lie in one chunk.

LINKS = Field(4, "uint32")
FORWARD = Field((), "uint32", mutable=True)
IDENTITY = Field(2, "int64")
"""A row of the array `identities`. It is all zeros unless the step was copied from another task.

It then holds the id that the episode's first step had where it was recorded, and the step's *fingerprint*:
a hash that is never 0, by which a later copy knows that the task has the step already.
"""
INDEX_ROW_BYTES = LINKS.row_bytes + FORWARD.row_bytes

Words = NDArray[np.uint32]

_ENDS_EPISODE = np.uint32(1 << 31)  # In word 3.
_CLOSES_APPEND = np.uint32(1 << 30)  # In word 3.
_MARKED_END = np.uint32(1 << 31)  # In a forward word.


class LinkRows(NamedTuple):
    """The rows of the array `links` for consecutive steps, of which the first has the id `start`."""

    start: int
    words: Words

    @property
    def ids(self) -> Ids:
        return np.arange(self.start, self.start + len(self.words))

    @property
    def checksums(self) -> Words:
        return self.words[:, 0]

    @property
    def back_distances(self) -> Words:
        """For each step, how many ids back the previous step in its stream lies, or 0."""
        return self.words[:, 1]

    @property
    def predecessors(self) -> Ids:
        """For each step, the id of the previous step in its stream, or -1."""
        return np.where(self.words[:, 1] > 0, self.ids - self.words[:, 1], -1)

    @property
    def first_ids(self) -> Ids:
        """For each step, the id of its episode's first step, or of the first one that was copied here."""
        return self.ids - self.words[:, 2]

    @property
    def positions(self) -> Ids:
        """The position of each step in its episode, from 0."""
        return (self.words[:, 3] & MAX_EPISODE_STEPS).astype(np.int64)

    @property
    def closes_append(self) -> Mask:
        """Whether each step is the last of the call that stored it."""
        return np.asarray((self.words[:, 3] & _CLOSES_APPEND) != 0)

    @property
    def ends_by_flags(self) -> Mask:
        """Whether each step was stored as the end of its episode."""
        return np.asarray((self.words[:, 3] & _ENDS_EPISODE) != 0)

    def ends(self, forward: Words) -> Mask:
        """Return whether each step ends its episode, by a flag or by `end_episode`.

        `forward` has the same steps' rows of the array `forward`.
        """
        return np.asarray(self.ends_by_flags | is_marked_end(forward))


def is_marked_end(forward: Words) -> Mask:
    """Return whether `end_episode` was called after each step, given its forward word."""
    return np.asarray((forward & _MARKED_END) != 0)


def position_words(positions: Ids, ends: Mask) -> Words:
    """Return word 3 for steps that are copied, as the kernel's appender takes it."""
    return np.asarray(positions.astype(np.uint32) | (ends * _ENDS_EPISODE), np.uint32)


def forward_words_to(forward: Words, distances: Ids) -> Words:
    """Return these forward words, changed to point that many ids ahead. A marked end stays marked."""
    return np.asarray((forward & _MARKED_END) | distances, np.uint32)


def forward_distances(forward: Words) -> Words:
    """Return how far ahead each word points. One that names a writer gives more than `MAX_EPISODE_STEPS`."""
    return np.asarray(forward & ~_MARKED_END, np.uint32)


def cut_forward_words(forward: Words, start: int, stop: int) -> Words:
    """Return the forward words of the steps from `start` on, as a copy that ends at `stop` must have them.

    A word that points to `stop` or beyond is cleared, and so is one that names a writer. Marked ends stay.
    """
    words = forward.copy()
    # Most words are below this bound. Those name no writer, and point below `stop` even from the last row.
    harmless_below = max(min(stop - start, MAX_EPISODE_STEPS + 1) - len(words), 0)
    rows = np.flatnonzero(words >= harmless_below)
    distances = (words[rows] & ~_MARKED_END).astype(np.int64)
    names_writer = distances > MAX_EPISODE_STEPS
    words[rows[names_writer | (start + rows + distances >= stop)]] &= _MARKED_END
    return words
