"""Finds jumps: steps whose `obs` is not the `next_obs` of the step before them in their stream.

The kernel compares plain fields by itself as it appends. For fields of other kinds it compares fingerprints,
which are CRCs of the values that are computed here. (They are unrelated to the fingerprints of steps in
`query/identities.py`.) Images that have the same codec are compared in their encoded form, so a lossy codec
makes no difference.
"""

from collections.abc import Mapping

import numpy as np

from mmreplay._fields.values import row_crcs
from mmreplay._format.links import Words
from mmreplay._kernel import core
from mmreplay._schema.fields import have_same_encoding, is_plain, is_stored_encoded
from mmreplay._schema.flags import FlagRule, pair_flags
from mmreplay._schema.jumps import differing_rows
from mmreplay._schema.roles import Roles, Take
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import Path


class JumpDetector:
    """Knows how to compare each field of `obs` with the matching field of `next_obs`, for one task."""

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        # Each list has pairs (path in `obs`, path in `next_obs`).
        self.plain: list[tuple[Path, Path]] = []  # The kernel compares these by itself.
        self._by_stored: list[tuple[Path, Path]] = []  # Their stored values can be compared.
        self._by_given: list[tuple[Path, Path]] = []  # Their codecs differ, so the caller's values are used.
        for pair in roles.successions().items():
            one, other = (roles.fields[path] for path in pair)
            if is_plain(one) and is_plain(other):
                self.plain.append(pair)
            elif have_same_encoding(one, other) or not (is_stored_encoded(one) or is_stored_encoded(other)):
                self._by_stored.append(pair)
            else:
                self._by_given.append(pair)
        # A hash of the three lists. When it changes, a writer knows that its last fingerprints are useless.
        self.compared_parts = core.crc32c(repr((self.plain, self._by_stored, self._by_given)).encode())

    def fingerprints(
        self, given: Mapping[Path, Array], stored: Mapping[Path, Array], crcs: Mapping[Path, Words]
    ) -> Words | None:
        """Return a row (fingerprint of `obs`, of `next_obs`) for each new step, or None if none is needed.

        `given` has the values as the caller passed them, and `stored` has them as they are checksummed.
        `crcs` has the CRCs of `stored` that have been computed already.
        """
        pairs = [_crcs(pair, stored, crcs) for pair in self._by_stored]
        for pair in self._by_given:
            if not any(given[path].dtype.hasobject for path in pair):
                pairs.append(_crcs(pair, given, {}))
        if not pairs:
            return None
        result = np.empty((len(pairs[0][0]), 2), np.uint32)
        result[:, 0], result[:, 1] = pairs[0]
        # Each pair has another odd weight, so that swapping two fields' values changes the sum.
        for number, pair_crcs in enumerate(pairs[1:], 1):
            result += np.stack(pair_crcs, axis=1) * np.uint32(2 * number + 1)
        return result

    @property
    def can_check_resumed(self) -> bool:
        """Whether a jump would be found right after a writer has resumed from a stored step."""
        pairs = pair_flags(self.roles.flags, self.roles.semantics.ends)
        has_agents = any(pair.rule != FlagRule.ANY_ELEMENT for pair in pairs)
        return bool(self.plain or self._by_stored) and not (self._by_given or has_agents)

    def stored_fingerprints(self, take_as_stored: Take, ids: Ids, is_stored: Mask) -> Words | None:
        """Return the fingerprints of the steps, with zeros where `is_stored` is false.

        Return None if none are needed, or if they cannot be computed from what is stored.
        """
        if self._by_given or not self._by_stored or not is_stored.any():
            return None
        stored = {path: take_as_stored(path, ids[is_stored]) for pair in self._by_stored for path in pair}
        result: Array = np.zeros((len(ids), 2), np.uint32)
        result[is_stored] = self.fingerprints(stored, stored, {})
        return result

    def jumps_within(self, values: Mapping[Path, Array]) -> Mask:
        """Return whether each of a stream's new steps, from the second on, is a jump from the one before."""
        pairs = [
            pair
            for pair in (*self.plain, *self._by_stored)
            if len({values[path].dtype.hasobject for path in pair}) == 1
        ]
        rows = np.arange(len(next(iter(values.values()))) - 1)
        if all(np.array_equal(values[obs][1:], values[next_obs][:-1]) for obs, next_obs in pairs):
            return np.zeros(len(rows), bool)
        return self.stored_jumps(lambda path, ids: values[path][ids], rows, rows + 1)

    def stored_jumps(self, take_as_stored: Take, before: Ids, ids: Ids) -> Mask:
        """Return whether each stored step is a jump from the step `before` it, as an append would decide."""
        is_jump = np.zeros(len(ids), bool)
        if not len(ids):
            return is_jump
        for obs, next_obs in (*self.plain, *self._by_stored):
            these, those = _comparable(take_as_stored(obs, ids), take_as_stored(next_obs, before))
            # Encoded values are `bytes` objects, which must be exactly equal.
            is_jump |= (these != those).any(axis=1) if these.dtype.hasobject else differing_rows(these, those)
        if is_jump.any():
            # An agent that is done need not go on from its last observation.
            for is_set in self.roles.read_flags(take_as_stored, before).values():
                is_jump &= ~is_set.reshape(len(ids), -1).any(axis=1)
        return is_jump


def _crcs(pair: tuple[Path, Path], values: Mapping[Path, Array], known: Mapping[Path, Words]) -> list[Words]:
    """Return the CRC of each row for both fields of a pair. Those that are `known` are reused."""
    arrays = _comparable(*(values[path] for path in pair))
    return [
        known[path] if array is values[path] and path in known else row_crcs(array)
        for path, array in zip(pair, arrays, strict=True)
    ]


def _comparable(one: Array, other: Array) -> tuple[Array, Array]:
    """Convert two arrays so that equal numbers have equal bytes.

    Floats get the narrower of their dtypes, and adding zero turns -0.0 into 0.0.
    """
    floats = [array.dtype for array in (one, other) if array.dtype.kind == "f"]
    if floats:
        dtype = min(floats, key=lambda candidate: candidate.itemsize)
        with np.errstate(all="ignore"):
            return one.astype(dtype) + dtype.type(0), other.astype(dtype) + dtype.type(0)
    dtype = np.result_type(one, other)
    return one.astype(dtype, copy=False), other.astype(dtype, copy=False)
