"""Encoding, reading and checksumming the values of all a task's fields, whatever their kinds are.

A step's checksum is made in three stages:

1. Each of its values has a *CRC*.
2. The step's *digest* is the sum of those CRCs, each multiplied by its field's *factor*. A factor is an odd
   number that differs between fields, so that swapped values change the sum. A mutable field has the factor
   0, since its values change after the append. `mutable.py` checks those.
3. The *checksum*, which alone is stored, is a CRC of the digest, the step's id and links, and the checksum
   of the step before. The kernel computes it.

*Sharers* are the fields whose values lie in one array, and which are therefore encoded and gathered together.
That is a single field, except for a deduplicated `<name>` and its `next_<name>`.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewRows, NewSteps
from mmreplay._fields.columns import ColumnSet
from mmreplay._fields.mutable import MutableValues
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._format.links import Words
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import Batch, Path, set_leaf
from mmreplay.errors import DamagedError


class FieldValues:
    """Encodes and reads a task's values for the engine. It is safe to use from several threads.

    Attributes:
        kinds: Each field, as an instance of its kind.
        not_plain: The paths of the fields whose values must go through `encode` before an append.
        variable_length: The paths of the text and ragged fields.
        mutable: The mutable fields, if there are any.
    """

    def __init__(self, layout: Layout | None, columns: ColumnSet, task_id: int) -> None:
        self.kinds = cast(dict[Path, FieldKind], layout.stored if layout else {})
        self.not_plain = [path for path, kind in self.kinds.items() if not kind.is_plain]
        fields = layout.fields if layout else {}
        self.variable_length = [path for path, field in fields.items() if not field.form.has_fixed_shape]
        self.mutable = MutableValues(layout, columns, task_id) if layout and layout.mutable_fields else None
        self._columns = columns

    def gatherer(self, paths: tuple[Path, ...]) -> "core.Gatherer | _MixedGatherer":
        """Return an object that copies these fields' values into batches."""
        kinds = [self.kinds[path] for path in paths]
        if all(kind.is_plain for kind in kinds):
            return _plain_gatherer(self._columns, kinds)
        return _MixedGatherer(self._columns, kinds)

    def read(self, path: Path, start: int, stop: int, out: Array | None = None) -> Array:
        """Return one field's unpadded values for a run of steps, which need not be published yet.

        The values of erased steps mean nothing.
        """
        out = self.kinds[path].field.form.empty((stop - start,)) if out is None else out
        self.read_into({path: out}, start, stop)
        return out

    def read_into(self, outs: Mapping[Path, Array], start: int, stop: int) -> None:
        """Like `read`, for several fields. A step's mutable values are all from the same moment."""
        mutable = {}
        for path, out in outs.items():
            kind = self.kinds[path]
            if kind.field.mutable:
                mutable[kind.array] = out
            else:
                kind.read(self._columns, start, stop, out)
        if self.mutable and mutable:
            self.mutable.read(mutable, start, stop)

    def read_as_stored(self, path: Path, start: int, stop: int) -> Array:
        """Like `read`, but return encoded values if the field stores those.

        The result is what the steps' checksums cover, and `encode` takes it as it is.
        """
        kind = self.kinds[path]
        if kind.stores_encoded:
            return kind.take_encoded(self._columns, self._columns.readable_ids(start, stop), stop)
        return self.read(path, start, stop)

    def max_value_bytes(self, paths: Iterable[Path], start: int, stop: int) -> int:
        """Return roughly the most memory that these fields take for one step in a run of steps."""
        return sum(self.kinds[path].max_value_bytes(self._columns, start, stop) for path in paths)

    def encode(
        self, paths: Iterable[Path], new: NewSteps, memory: Mapping[str, Any]
    ) -> dict[str, EncodedSteps]:
        """Encode these fields of new steps.

        `memory` is what the kinds have kept from this writer's last append, such as the frames that they need
        not store again. It and the result are keyed by the directory of each array that holds values.
        """
        return {
            name: sharers[0].encode(sharers, self._columns, new, memory.get(name))
            for name, sharers in _group_sharers(self.kinds[path] for path in paths).items()
        }

    def replacements(self, ids: Ids, values: Mapping[Path, Array]) -> dict[ArraySpec, NewRows]:
        """Return what must change in each array for stored steps to have these values. See `FieldKind`."""
        directories = {self.kinds[path].data.directory for path in values}
        groups = _group_sharers(kind for kind in self.kinds.values() if kind.data.directory in directories)
        changes: dict[ArraySpec, NewRows] = {}
        for sharers in groups.values():
            changes |= sharers[0].replacements(sharers, self._columns, ids, values)
        return changes

    def add_digests(
        self, digests: Words, values: Mapping[Path, Array], paths: Collection[Path], sign: int = 1
    ) -> None:
        """Add these fields' part to their steps' digests. With a `sign` of -1, take it away."""
        for path in paths:
            factor = sign * self.kinds[path].factor % 2**32
            if values[path].dtype.hasobject:
                digests += row_crcs(values[path]) * np.uint32(factor)
            else:
                core.add_digests(digests, values[path], factor)

    def add_stored_digests(self, digests: Words, start: int, stop: int) -> Mask:
        """Add the stored values of all fields to the digests. Return which steps could be decoded."""
        readable = np.ones(stop - start, bool)
        for path, kind in self.kinds.items():
            if kind.factor:  # Mutable fields have the factor 0.
                values = (
                    self.read(path, start, stop) if kind.is_plain else self._salvage(path, start, readable)
                )
                self.add_digests(digests, {path: values}, [path])
        return readable

    def _salvage(self, path: Path, start: int, readable: Mask) -> Array:
        """Like `read_as_stored`, but give a damaged step a blank value, and clear its item in `readable`.

        The run begins at `start`, and is as long as `readable`. Damaged steps are found by halving it.
        """
        try:
            return self.read_as_stored(path, start, start + len(readable))
        except DamagedError:
            if len(readable) == 1:
                readable[0] = False
                field = self.kinds[path].field
                if self.kinds[path].stores_encoded:
                    return np.full((1, field.stack), b"", object)
                return np.zeros((1, *field.shape), field.dtype)
        half = len(readable) // 2
        earlier = self._salvage(path, start, readable[:half])
        return np.concatenate([earlier, self._salvage(path, start + half, readable[half:])])


def row_crcs(values: Array) -> Words:
    """Return the CRC of each step's value, or of its encoded values end to end."""
    if values.dtype.hasobject:
        return np.array([core.crc32c(b"".join(row)) for row in values.tolist()], np.uint32)
    crcs = np.zeros(len(values), np.uint32)
    core.add_digests(crcs, values, 1)
    return crcs


class _MixedGatherer:
    """Does the job of the kernel's `Gatherer` where some fields are not plain.

    The kernel copies the plain fields, and each other kind decodes its own. It is safe to use from several
    threads.
    """

    def __init__(self, columns: ColumnSet, kinds: list[FieldKind]) -> None:
        self._columns, self._kinds = columns, kinds
        self._forms = [kind.field.form for kind in kinds]
        self._indices = {kind.path: index for index, kind in enumerate(kinds)}
        self._plain_indices = [index for index, kind in enumerate(kinds) if kind.is_plain]
        self._plain = _plain_gatherer(columns, [kinds[index] for index in self._plain_indices])
        self._not_plain = list(_group_sharers(kind for kind in kinds if not kind.is_plain).values())
        self._fixed_shape = [sharers for sharers in self._not_plain if sharers[0].field.form.has_fixed_shape]

    def fill(self, batch: Batch, ids: Ids) -> None:
        """Add new arrays to the batch. Text and ragged fields make their own, with `take_batch`."""
        arrays = [np.empty(ids.shape + f.shape, f.dtype) if f.has_fixed_shape else None for f in self._forms]
        self._gather(self._fixed_shape, ids, arrays, 0, None)
        for kind, array in zip(self._kinds, arrays, strict=True):
            set_leaf(batch, kind.path, kind.take_batch(self._columns, ids) if array is None else array)

    def gather(self, ids: Ids, arrays: list[Array], offset: int = 0, places: Ids | None = None) -> None:
        """Copy unpadded values into each field's array: from row `offset` on, or to the rows `places`."""
        self._gather(self._not_plain, ids, arrays, offset, places)

    def _gather(
        self, groups: list[list[FieldKind]], ids: Ids, arrays: list[Any], offset: int, places: Ids | None
    ) -> None:
        """Copy all plain fields, and those of the others that are in `groups`, which lists sharers."""
        # This also checks the ids, even if no field is plain.
        self._plain.gather(ids, [arrays[index] for index in self._plain_indices], offset, places)
        ids = ids.ravel()
        for sharers in groups:
            shape = sharers[0].field.form.unpadded_shape
            targets = [arrays[self._indices[kind.path]].reshape(-1, *shape) for kind in sharers]
            if places is None:
                outs = [target[offset : offset + len(ids)] for target in targets]
                sharers[0].gather(sharers, self._columns, ids, outs)
            else:
                outs = [np.empty_like(target[: len(ids)]) for target in targets]
                sharers[0].gather(sharers, self._columns, ids, outs)
                for target, out in zip(targets, outs, strict=True):
                    target[places.ravel()] = out


def _plain_gatherer(columns: ColumnSet, kinds: list[FieldKind]) -> core.Gatherer:
    return columns.gatherer({kind.path: kind.array for kind in kinds})


def _group_sharers(kinds: Iterable[FieldKind]) -> dict[str, list[FieldKind]]:
    """Group fields by the directory of the array that holds their values."""
    by_array: dict[str, list[FieldKind]] = {}
    for kind in kinds:
        by_array.setdefault(kind.data.directory, []).append(kind)
    return by_array
