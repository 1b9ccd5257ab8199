"""The mean, standard deviation and extremes of rows that arrive in blocks."""

from typing import Any

import numpy as np

from mmreplay._util.arrays import Array


class RunningMoments:
    """Statistics of each element over all the rows that have been added.

    Blocks are merged by Chan's formula for sums of squared deviations. A plain sum of squares would lose all
    its digits under a large mean.
    """

    def __init__(self) -> None:
        self.count = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0  # The sum of the squared deviations from the mean.
        self._extremes: list[Array] = []  # The minimum and the maximum, in the dtype of the rows.

    def add(self, rows: Array) -> None:
        """Add at least one row. The rows lie along the first axis."""
        total = self.count + len(rows)
        with np.errstate(all="ignore"):
            extremes = [*self._extremes, rows.min(axis=0), rows.max(axis=0)]
            self._extremes = [np.min(extremes, axis=0), np.max(extremes, axis=0)]
            centred = rows.astype(np.float64)
            block_mean = centred.mean(axis=0)
            centred -= block_mean
            shift = block_mean - self._mean
            block_squares = np.einsum("i...,i...->...", centred, centred)
            self._squares += block_squares + shift**2 * (self.count * len(rows) / total)
            self._mean += shift * (len(rows) / total)
        self.count = total

    def figures(self) -> dict[str, Array]:
        """Return the `mean`, `std`, `min` and `max`, each in a new array with the shape of a row."""
        figures = self._mean, np.sqrt(self._squares / self.count), *self._extremes
        return dict(zip(("mean", "std", "min", "max"), map(np.array, figures), strict=True))
