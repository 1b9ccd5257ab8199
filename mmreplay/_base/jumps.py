"""Noticing that an environment was reset although no flag said so."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Array, Ids, Path, label
from mmreplay.errors import ArgumentError


class JumpDetector:
    """Compares each `obs` with the `next_obs` that came before it in its stream.

    Rows come as a writer appends them: some streams once, or every stream once for each step in turn.
    """

    def __init__(self, stream_count: int) -> None:
        self._stream_count = stream_count
        self._last: dict[Path, Array] = {}

    @staticmethod
    def pairs(fields: Mapping[Path, Any]) -> dict[Path, Path]:
        """The successor of each part of `obs`. `fields` holds anything with a shape."""
        pairs = {path: ("next_obs", *path[1:]) for path in fields if path[0] == "obs"}
        if not pairs:
            raise ArgumentError("cut_on_jump compares obs with next_obs, but the steps have no obs")
        for path, successor in pairs.items():
            if successor not in fields or fields[successor].shape != fields[path].shape:
                raise ArgumentError(f"cut_on_jump needs a field {label(successor)} shaped like {label(path)}")
        return pairs

    def find(self, rows: Mapping[Path, Array], envs: Ids | None) -> NDArray[np.uint8]:
        """Whether each row starts somewhere else than its stream's last step led to."""
        count = len(next(iter(rows.values())))
        jumps = np.zeros(count, bool)
        for path, successor in self.pairs(rows).items():
            obs, next_obs = rows[path], rows[successor]
            streams = self._streams(envs)
            last = self._last_of(successor, next_obs)[streams]
            expected = np.concatenate([last, next_obs[: count - len(streams)]])
            differs = (obs != expected) & ((obs == obs) | (expected == expected))  # NaN follows NaN.
            jumps |= differs.reshape(count, -1).any(axis=1)
        return jumps.view(np.uint8)

    def continued_by(self, values: Mapping[str, Any]) -> Array | None:
        """The remembered `next_obs`, to be overwritten, if the values' one plain `obs` has its very bytes."""
        last, obs, next_obs = self._last.get(("next_obs",)), values.get("obs"), values.get("next_obs")
        if (
            last is None
            or len(self._last) > 1
            or type(obs) is not np.ndarray
            or type(next_obs) is not np.ndarray
        ):
            return None
        alike = last.shape == obs.shape == next_obs.shape and last.dtype == obs.dtype == next_obs.dtype
        return last if alike and last.dtype.kind != "O" and obs.tobytes() == last.tobytes() else None

    def remember(self, rows: Mapping[Path, Array], envs: Ids | None) -> None:
        streams = self._streams(envs)
        for successor in self.pairs(rows).values():
            self._last_of(successor, rows[successor])[streams] = rows[successor][-len(streams) :]

    def _streams(self, envs: Ids | None) -> Ids:
        return np.zeros(1, np.int64) if envs is None else envs[: self._stream_count]

    def _last_of(self, path: Path, like: Array) -> Array:
        last = self._last.get(path)
        if last is None or (last.shape[1:], last.dtype) != (like.shape[1:], like.dtype):
            last = self._last[path] = np.zeros((self._stream_count, *like.shape[1:]), like.dtype)
        return last


def differing_rows(these: Array, those: Array) -> NDArray[np.bool_]:
    """For stored data or cells, where rounding and NaN are no difference."""
    found = np.zeros(len(these), bool)
    if these.dtype.kind == "O" or those.dtype.kind == "O":
        pairs = zip(these, those, strict=True)
        found[:] = [not np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind in "fc") for a, b in pairs]
    elif these.size:
        these, those = these.reshape(len(these), -1), those.reshape(len(these), -1)
        rows = np.flatnonzero((these != those).any(axis=1))
        found[rows] = ~np.isclose(these[rows], those[rows], rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
    return found
