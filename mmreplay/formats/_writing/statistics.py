"""The statistics that an export stores for normalising, gathered as its steps pass."""

import math
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay._util.moments import RunningMoments

_KEPT_VALUES = 1 << 20
_QUANTILES = (1, 10, 50, 90, 99)


class FeatureStatistics:
    """The statistics of each element of one column over a known number of steps.

    The quantiles come from a limited number of rows, which are spread evenly over all the steps.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._kept: list[Array] = []
        self._moments = RunningMoments()

    def add(self, values: Array, has_several: bool = False) -> None:
        """Add the values of some steps. With `has_several`, each step has several rows, along axis 1."""
        stride = math.ceil(self._steps * values[0].size / _KEPT_VALUES)
        rows = (values.reshape(-1, *values.shape[2:]) if has_several else values).astype(float)
        self._kept.append(rows[-self._moments.count % stride :: stride].copy())
        self._moments.add(rows)

    def figures(self) -> dict[str, Any]:
        """Return the statistics as plain data, under LeRobot's names and in its order."""
        moments = self._moments.figures()
        found = {name: moments[name] for name in ("min", "max", "mean", "std")}
        with np.errstate(all="ignore"):
            quantiles = np.percentile(np.concatenate(self._kept), _QUANTILES, axis=0)
        found |= {f"q{share:02}": own for share, own in zip(_QUANTILES, quantiles, strict=True)}
        return {name: own.tolist() for name, own in found.items()} | {"count": [self._steps]}
