"""The values of a task's fields, of whatever kinds: all that the engine knows of them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewSteps
from mmreplay._fields.columns import Columns
from mmreplay._fields.mutable import MutableValues
from mmreplay._format.layout import Layout
from mmreplay._format.links import Words
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import Batch, Path, set_leaf
from mmreplay.errors import DamagedError


class FieldValues:
    """Safe between threads."""

    def __init__(self, layout: Layout | None, columns: Columns, task_id: int) -> None:
        self.kinds = cast(dict[Path, FieldKind], layout.stored if layout else {})
        self.encoded = [path for path, kind in self.kinds.items() if not kind.is_raw]
        self.varied = [path for path, kind in self.kinds.items() if not kind.field.form.has_fixed_shape]
        self.mutable = MutableValues(layout, columns, task_id) if layout and layout.mutable_fields else None
        self._columns = columns

    def gatherer(self, paths: tuple[Path, ...]) -> "core.Gatherer | _MixedGatherer":
        kinds = [self.kinds[path] for path in paths]
        if all(kind.is_raw for kind in kinds):
            return _raw_gatherer(self._columns, kinds)
        return _MixedGatherer(self._columns, kinds)

    def read(self, path: Path, start: int, stop: int, out: Array | None = None) -> Array:
        """Rows `start` to `stop`, published or not."""
        out = self.kinds[path].field.form.empty((stop - start,)) if out is None else out
        self.read_into({path: out}, start, stop)
        return out

    def read_into(self, outs: Mapping[Path, Array], start: int, stop: int) -> None:
        """Fill an array for each of some fields. A step's mutable values are all of one moment."""
        mutable = {}
        for path, out in outs.items():
            kind = self.kinds[path]
            if kind.field.mutable:
                mutable[kind.array] = out
            else:
                kind.read(self._columns, start, stop, out)
        if self.mutable and mutable:
            self.mutable.read(mutable, start, stop)

    def as_stored(self, path: Path, start: int, stop: int) -> Array:
        """Likewise, as checksums cover them and `encode` takes them."""
        if (kind := self.kinds[path]).stores_encoded:
            return kind.entries(self._columns, np.arange(start, stop), stop)
        return self.read(path, start, stop)

    def max_value_bytes(self, paths: Iterable[Path], start: int, stop: int) -> int:
        return sum(self.kinds[path].max_value_bytes(self._columns, start, stop) for path in paths)

    def encode(
        self, paths: Iterable[Path], new: NewSteps, memory: Mapping[str, Any]
    ) -> dict[str, EncodedSteps]:
        """By the directory of the array that holds the values, as `memory` is."""
        return {
            name: sharers[0].encode(sharers, self._columns, new, memory.get(name))
            for name, sharers in _sharers(self.kinds[path] for path in paths).items()
        }

    def add_digests(
        self, digests: Words, values: Mapping[Path, Array], paths: Collection[Path], sign: int = 1
    ) -> None:
        """Add what the values of some fields give to their steps' digests, or take it away."""
        for path in paths:
            factor = sign * self.kinds[path].factor % 2**32
            if values[path].dtype.hasobject:
                digests += row_crcs(values[path]) * np.uint32(factor)
            else:
                core.add_digests(digests, values[path], factor)

    def add_stored_digests(self, digests: Words, start: int, stop: int) -> Mask:
        """Of all fields. Returns which rows could be decoded."""
        readable = np.ones(stop - start, bool)
        for path, kind in self.kinds.items():
            if kind.factor:
                values = self.read(path, start, stop) if kind.is_raw else self._salvage(path, start, readable)
                self.add_digests(digests, {path: values}, [path])
        return readable

    def _salvage(self, path: Path, start: int, readable: Mask) -> Array:
        """Like `as_stored`, but a row that cannot be read is only struck from `readable`."""
        try:
            return self.as_stored(path, start, start + len(readable))
        except DamagedError:
            if len(readable) == 1:
                readable[0], field = False, self.kinds[path].field
                if self.kinds[path].stores_encoded:
                    return np.full((1, field.stack), b"", object)
                return np.zeros((1, *field.shape), field.dtype)
        half = len(readable) // 2
        return np.concatenate(
            [self._salvage(path, start, readable[:half]), self._salvage(path, start + half, readable[half:])]
        )


def row_crcs(values: Array) -> Words:
    """Return the CRC of each step's value, or of its entries end to end."""
    if values.dtype.hasobject:
        return np.array([core.crc32c(b"".join(row)) for row in values.tolist()], np.uint32)
    crcs = np.zeros(len(values), np.uint32)
    core.add_digests(crcs, values, 1)
    return crcs


class _MixedGatherer:
    """The kernel's Gatherer, for fields of which some are encoded. Safe between threads."""

    def __init__(self, columns: Columns, kinds: list[FieldKind]) -> None:
        self._columns, self._kinds = columns, kinds
        self._places = {kind.path: place for place, kind in enumerate(kinds)}
        self._raw_places = [place for place, kind in enumerate(kinds) if kind.is_raw]
        self._raw = _raw_gatherer(columns, [kinds[place] for place in self._raw_places])
        self._sharers = list(_sharers(kind for kind in kinds if not kind.is_raw).values())
        self._fixed = [sharers for sharers in self._sharers if sharers[0].field.form.has_fixed_shape]
        self._forms = [(kind.field.form.unpadded_shape, kind.field.form.unpadded_dtype) for kind in kinds]

    def fill(self, batch: Batch, ids: Ids) -> None:
        arrays = [
            None if dtype.hasobject else np.empty(ids.shape + shape, dtype) for shape, dtype in self._forms
        ]
        self._gather(self._fixed, ids, arrays, 0, None)
        for kind, array in zip(self._kinds, arrays, strict=True):
            set_leaf(batch, kind.path, kind.batch(self._columns, ids) if array is None else array)

    def gather(self, ids: Ids, arrays: list[Array], offset: int = 0, places: Ids | None = None) -> None:
        self._gather(self._sharers, ids, arrays, offset, places)

    def _gather(
        self, which: list[list[FieldKind]], ids: Ids, arrays: list[Any], offset: int, places: Ids | None
    ) -> None:
        # This also checks the ids, even if no field is raw.
        self._raw.gather(ids, [arrays[place] for place in self._raw_places], offset, places)
        ids = ids.ravel()
        for sharers in which:
            own = [self._places[kind.path] for kind in sharers]
            wholes = [arrays[place].reshape(-1, *self._forms[place][0]) for place in own]
            outs = [
                whole[offset : offset + len(ids)] if places is None else np.empty_like(whole[: len(ids)])
                for whole in wholes
            ]
            sharers[0].gather(sharers, self._columns, ids, outs)
            if places is not None:
                for whole, out in zip(wholes, outs, strict=True):
                    whole[places.ravel()] = out


def _raw_gatherer(columns: Columns, kinds: list[FieldKind]) -> core.Gatherer:
    paths = tuple(kind.path for kind in kinds)
    return core.Gatherer(columns.cursor, paths, tuple(columns[kind.array] for kind in kinds))


def _sharers(kinds: Iterable[FieldKind]) -> dict[str, list[FieldKind]]:
    found: dict[str, list[FieldKind]] = {}
    for kind in kinds:
        found.setdefault(kind.data.directory, []).append(kind)
    return found
