"""Telling a copy that lowers the frame rate from one that only trims episodes or drops their pauses.

A *stride* is the number of the source's steps that pass for each step of the copy. It is 1 for a trimmed
episode, 2 for every second step, and 3/2 for two steps of every three. None stands for a stride that is not
known, as when the steps are spread irregularly.
"""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from mmreplay._util.arrays import Ids

_LONGEST_PERIOD = 30  # The most gaps in a pattern that is recognized.
_LEAST_REPEATS = 3  # Gaps that repeat less often than this may be pauses.
_LEAST_EQUAL = 0.75  # If this share of the gaps are equal, the others are pauses that were dropped.


def stride_of(gaps: Ids) -> Fraction | None:
    """Return the stride of one episode, given the distance from each kept step to the next."""
    # An episode's last step is often kept whatever its position.
    regular = gaps[:-1] if len(gaps) > _LEAST_REPEATS else gaps
    for period in range(1, min(len(regular) // _LEAST_REPEATS, _LONGEST_PERIOD) + 1):
        if np.array_equal(regular[period:], regular[:-period]):
            return Fraction(int(regular[:period].sum()), period)
    if len(gaps) and np.mean(gaps == np.median(gaps)) >= _LEAST_EQUAL:
        return Fraction(int(np.median(gaps)))
    return None


class StrideTally:
    """Counts the gaps between steps by the stride of their episode."""

    def __init__(self) -> None:
        self._gaps: Counter[Fraction | None] = Counter()

    def add(self, stride: Fraction | None, gap_count: int) -> None:
        if gap_count:
            self._gaps[stride] += gap_count

    def most_common(self) -> Fraction | None:
        """Return the stride that the most gaps have, or None if there are no gaps."""
        return self._gaps.most_common(1)[0][0] if self._gaps else None


def common_stride(positions: Iterable[Ids]) -> Fraction | None:
    """Return the stride of a selection, given the positions of the steps that it keeps of each episode."""
    tally = StrideTally()
    for kept in positions:
        tally.add(stride_of(np.diff(kept)), len(kept) - 1)
    return tally.most_common()
