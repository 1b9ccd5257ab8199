"""What the record of a task with a `keep` says about it. `_engine/live/ranking.py` has the rule itself."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from mmreplay._schema.keep import Best, Keep, Reservoir
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array

LARGEST_SCORE = sys.float_info.max
SCORES = ("ids",)
"""The path under which an append takes its steps' scores. No field can have it."""


def comparable(scores: Array) -> Array:
    """Return the scores as finite numbers. NaN becomes the lowest."""
    return np.asarray(np.fmin(np.fmax(scores, -LARGEST_SCORE), LARGEST_SCORE))


class Cutoff(NamedTuple):
    """The best offer that did not fit, as of the last erasure. A later offer must have a higher score."""

    score: float
    length: int
    stop: int  # The task's `stop` then. Once the steps below it are all gone, the cutoff means nothing.


@dataclass(frozen=True)
class Retention:
    """A task's `keep`, and its state.

    Attributes:
        capacity: The most steps that the task holds. The record's own `capacity` is None.
        salt: What makes a reservoir's scores differ from another's.
        offers: How many offers there had been at the last commit.
    """

    keep: Keep
    capacity: int
    salt: int
    offers: int = 0
    cutoff: Cutoff | None = None

    def encode(self) -> dict[str, Any]:
        """Return the value of the key `keep`."""
        keep = self.keep
        return {
            "best": {"by": keep.by, "lowest": keep.lowest} if isinstance(keep, Best) else None,
            "unit": keep.unit,
            "capacity": self.capacity,
            "salt": self.salt,
            "offers": self.offers,
            "cutoff": self.cutoff and self.cutoff._asdict(),
        }

    @classmethod
    def decode(cls, document: dict[str, Any]) -> Self:
        """Parse what `encode` returned. Raise if it is damaged."""
        best, unit, cutoff = document["best"], document["unit"], document["cutoff"]
        keep: Keep = Reservoir(unit=unit)
        if best is not None:
            by = best["by"]
            keep = Best(by if isinstance(by, str) else tuple(by), lowest=best["lowest"], unit=unit)
        if cutoff is not None:
            score = real_number("score", cutoff["score"], -LARGEST_SCORE, LARGEST_SCORE)
            cutoff = Cutoff(score, *(whole_number(key, cutoff[key], 1) for key in ("length", "stop")))
        capacity = whole_number("capacity", document["capacity"], 1)
        salt, offers = (whole_number(key, document[key], 0) for key in ("salt", "offers"))
        return cls(keep, capacity, salt, offers, cutoff)
