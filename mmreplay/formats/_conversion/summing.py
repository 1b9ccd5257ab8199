"""The statistics that an export stores for normalising, gathered as its steps pass."""

import math
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array

_KEPT_VALUES = 1 << 20
_QUANTILES = (1, 10, 50, 90, 99)


class Summary:
    """Of each element. The quantiles come from rows that are spread evenly over all steps."""

    def __init__(self, steps: int) -> None:
        self._steps, self._count = steps, 0
        self._kept: list[Array] = []
        self._figures: Any = (0.0, 0.0, np.inf, -np.inf)  # Mean, sum of squared deviations, least, most.

    def add(self, values: Array, has_several: bool = False) -> None:
        """Those of some steps; with `has_several`, several for each along axis 1."""
        stride = math.ceil(self._steps * values[0].size / _KEPT_VALUES)
        rows = (values.reshape(-1, *values.shape[2:]) if has_several else values).astype(float)
        self._kept.append(rows[-self._count % stride :: stride].copy())
        mean, squares, least, most = self._figures
        with np.errstate(all="ignore"):
            shift, total = rows.mean(axis=0) - mean, self._count + len(rows)
            squares = squares + rows.var(axis=0) * len(rows) + shift**2 * (self._count * len(rows) / total)
            mean = mean + shift * (len(rows) / total)
        self._figures = mean, squares, np.minimum(least, rows.min(axis=0)), np.maximum(most, rows.max(axis=0))
        self._count = total

    def figures(self) -> dict[str, Any]:
        mean, squares, least, most = self._figures
        found = {"min": least, "max": most, "mean": mean, "std": np.sqrt(squares / self._count)}
        with np.errstate(all="ignore"):
            quantiles = np.percentile(np.concatenate(self._kept), _QUANTILES, axis=0)
        found |= {f"q{share:02}": own for share, own in zip(_QUANTILES, quantiles, strict=True)}
        return {name: own.tolist() for name, own in found.items()} | {"count": [self._steps]}
