"""The attr `fps`, which gives the rate of a task's steps, and so must agree when steps are merged."""

import math
from collections.abc import Mapping
from typing import Any

from mmreplay.errors import ArgumentError

RATE = "fps"


def require_same_rate(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], our_name: str, their_name: str
) -> None:
    """Refuse to merge steps whose attrs give different rates, since a task has one rate for all."""
    our_rate, their_rate = ours.get(RATE), theirs.get(RATE)
    if our_rate is not None and their_rate is not None and not _are_alike(our_rate, their_rate):
        raise ArgumentError(
            f"{our_name} has {RATE}={our_rate!r:.60} and {their_name} has {RATE}={their_rate!r:.60}, but a "
            "task has one rate for all its steps; give each rate a task of its own"
        )


def _are_alike(one: Any, other: Any) -> bool:
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        return math.isclose(one, other, rel_tol=1e-6)  # One of them may have been a float32.
    return bool(one == other)


def rate_to_adopt(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the source's rate as attrs if the task has none, so that later sources are held to it."""
    return {RATE: theirs[RATE]} if ours.get(RATE) is None and theirs.get(RATE) is not None else {}
