"""Comparing a step's `obs` with the `next_obs` of the step before it, whatever the kinds of their fields.

The kernel compares plain fields as it appends. For the others it compares fingerprints, which are made here.
Images that are encoded alike are compared by their files, so lossy codecs make no difference.
"""

from collections.abc import Callable, Mapping

import numpy as np

from mmreplay._fields.values import row_crcs
from mmreplay._format.links import Words
from mmreplay._kernel import core
from mmreplay._schema.encoded import have_same_encoding, is_stored_encoded
from mmreplay._schema.fields import is_plain
from mmreplay._schema.jumps import differing_rows
from mmreplay._schema.roles import Roles, Take
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import Path


class JumpDetector:
    """The pairs of a part of `obs` and that part of `next_obs`, by how they are compared."""

    def __init__(self, roles: Roles) -> None:
        self.roles, fields = roles, roles.fields
        self.plain: list[tuple[Path, Path]] = []
        self._encoded: list[tuple[Path, Path]] = []  # What is stored of them can be compared.
        self._unlike: list[tuple[Path, Path]] = []  # Only the pixels that a caller gives can.
        for pair in roles.successions().items():
            one, other = (fields[path] for path in pair)
            if is_plain(one) and is_plain(other):
                self.plain.append(pair)
            elif have_same_encoding(one, other) or not (is_stored_encoded(one) or is_stored_encoded(other)):
                self._encoded.append(pair)
            else:
                self._unlike.append(pair)
        # A number for the fields that are compared, since fields can be added under a writer.
        self.compared_parts = core.crc32c(repr((self.plain, self._encoded, self._unlike)).encode())

    def fingerprints(
        self, given: Mapping[Path, Array], stored: Mapping[Path, Array], crcs: Mapping[Path, Words]
    ) -> Words | None:
        """Return (rows, 2) fingerprints of `obs` and `next_obs`. `crcs` are those known of `stored`."""
        sides = [self._crcs(pair, stored, crcs) for pair in self._encoded]
        for pair in self._unlike:
            if not any(given[path].dtype.hasobject for path in pair):
                sides.append(self._crcs(pair, given, {}))
        if not sides:
            return None
        found = np.empty((len(sides[0][0]), 2), np.uint32)
        found[:, 0], found[:, 1] = sides[0]
        for number, pair_crcs in enumerate(sides[1:], 1):
            found += np.stack(pair_crcs, axis=1) * np.uint32(2 * number + 1)
        return found

    def stored_fingerprints(self, take_as_stored: Take, ids: Ids, is_stored: Mask) -> Words | None:
        """Return those of some steps, or None if they cannot be told from what is stored."""
        if self._unlike or not self._encoded or not is_stored.any():
            return None
        stored = {path: take_as_stored(path, ids[is_stored]) for pair in self._encoded for path in pair}
        found: Array = np.zeros((len(ids), 2), np.uint32)
        found[is_stored] = self.fingerprints(stored, stored, {})
        return found

    def stored_jumps(self, take_as_stored: Callable[[Path, Ids], Array], before: Ids, ids: Ids) -> Mask:
        """Return whether each stored step does not go on from the one `before` it, as an append judges."""
        found = np.zeros(len(ids), bool)
        for obs, next_obs in (*self.plain, *self._encoded) if len(ids) else ():
            these, those = _comparable(take_as_stored(obs, ids), take_as_stored(next_obs, before))
            found |= (these != those).any(axis=1) if these.dtype.hasobject else differing_rows(these, those)
        for is_set in self.roles.read_flags(take_as_stored, before).values() if found.any() else ():
            # An agent that is done need not go on from its last observation.
            found &= ~is_set.reshape(len(ids), -1).any(axis=1)
        return found

    @staticmethod
    def _crcs(
        pair: tuple[Path, Path], values: Mapping[Path, Array], known: Mapping[Path, Words]
    ) -> list[Words]:
        arrays = _comparable(*(values[path] for path in pair))
        return [
            known[path] if array is values[path] and path in known else row_crcs(array)
            for path, array in zip(pair, arrays, strict=True)
        ]


def _comparable(one: Array, other: Array) -> tuple[Array, Array]:
    """Return both so that equal numbers have equal bytes. Floats get the narrower dtype, and lose -0.0."""
    floats = [array.dtype for array in (one, other) if array.dtype.kind == "f"]
    if floats:
        dtype = min(floats, key=lambda each: each.itemsize)
        with np.errstate(all="ignore"):
            return one.astype(dtype) + dtype.type(0), other.astype(dtype) + dtype.type(0)
    dtype = np.result_type(one, other)
    return one.astype(dtype, copy=False), other.astype(dtype, copy=False)
