"""Where a writer cuts an episode although no flag has ended it.

A *jump* is a step whose `obs` is not the `next_obs` of the step before it in its stream. The kernel
finds jumps as it appends. A writer may also cut where a field that numbers the trajectories changes.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError


class CutAtJumps(IntEnum):
    """Whether a writer cuts its episodes at jumps. The kernel has the same numbers."""

    AS_THE_TASK = 0  # It cuts unless the task has `jumps="allow"`.
    ALWAYS = 1
    NEVER = 2

    def applies_to(self, roles: Roles) -> bool:
        """Return whether such a writer cuts the episodes of a task with these roles."""
        return self == CutAtJumps.ALWAYS or (
            self == CutAtJumps.AS_THE_TASK and bool(roles.cutting_successions())
        )


class CutPolicy(NamedTuple):
    """Where a writer cuts its episodes."""

    at_jumps: CutAtJumps = CutAtJumps.AS_THE_TASK
    key: Path | None = None  # A field that numbers the trajectories. A change of its value cuts too.

    @classmethod
    def of_writer(cls, cut_on_jump: bool) -> "CutPolicy":
        """Return the policy for the argument `cut_on_jump` of `task.writer`."""
        return cls(CutAtJumps.ALWAYS if cut_on_jump else CutAtJumps.AS_THE_TASK)


AS_THE_TASK = CutPolicy()


def require_successions(roles: Roles) -> None:
    """Refuse to cut at jumps unless each field of `obs` has a counterpart of its shape in `next_obs`."""
    parts, successions = roles.parts("obs"), roles.successions()
    if not parts:
        raise ArgumentError("cut_on_jump compares obs with next_obs, but the steps have no obs")
    for rest, path in parts.items():
        if path not in successions:
            successor = format_path((*roles.names.get("next_obs", ("next_obs",)), *rest))
            raise ArgumentError(f"cut_on_jump needs a field {successor} shaped like {format_path(path)}")


class KeyChangeDetector:
    """Finds the steps at which one field, the *key*, has another value than in the stream's step before.

    Rows must come as a writer appends them: either one step of some streams, or several steps of all streams,
    step by step. `envs` has each row's stream, or is None if there is only one.
    """

    def __init__(self, key: Path, stream_count: int) -> None:
        self._key, self._stream_count = key, stream_count
        self._last: Array | None = None

    def find(self, rows: Mapping[Path, Array], envs: Ids | None) -> NDArray[np.uint8]:
        """Return 1 for each row whose key has changed, and 0 for the others."""
        keys, streams = rows[self._key], self._streams(envs)
        # The first rows follow the remembered keys, and each later row follows one of this call.
        before = np.concatenate([self._last_keys(keys)[streams], keys[: len(keys) - len(streams)]])
        differs: Array = (keys != before) & ((keys == keys) | (before == before))  # NaN equals NaN here.
        return np.asarray(differs.reshape(len(keys), -1).any(axis=1), np.uint8)

    def remember(self, rows: Mapping[Path, Array], envs: Ids | None) -> None:
        """Keep each stream's last key. Call this once the rows are stored."""
        keys, streams = rows[self._key], self._streams(envs)
        self._last_keys(keys)[streams] = keys[-len(streams) :]

    def _streams(self, envs: Ids | None) -> Ids:
        """Return the streams that a call has rows for, each once."""
        return np.zeros(1, np.int64) if envs is None else envs[: self._stream_count]

    def _last_keys(self, keys: Array) -> Array:
        """Return each stream's last key. All are zero at first, and after a change of shape or dtype."""
        if self._last is None or (self._last.shape[1:], self._last.dtype) != (keys.shape[1:], keys.dtype):
            self._last = np.zeros((self._stream_count, *keys.shape[1:]), keys.dtype)
        return self._last


def differing_rows(these: Array, those: Array) -> NDArray[np.bool_]:
    """Return which rows of two unpadded arrays differ. NaN equals NaN.

    In arrays of a fixed shape, a difference as small as the rounding of float32 does not count.
    """
    differs = np.zeros(len(these), bool)
    if these.dtype.kind == "O" or those.dtype.kind == "O":
        pairs = zip(these, those, strict=True)
        differs[:] = [not np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind in "fc") for a, b in pairs]
    elif these.size:
        these, those = these.reshape(len(these), -1), those.reshape(len(these), -1)
        rows = np.flatnonzero((these != those).any(axis=1))
        differs[rows] = ~np.isclose(these[rows], those[rows], rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
    return differs
