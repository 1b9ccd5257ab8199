"""The most common kind of field: numbers without a codec or deduplication."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from mmreplay._fields.base import EncodedSteps, FieldKind, NewRows, NewSteps
from mmreplay._fields.columns import ColumnSet
from mmreplay._format.arrays import ArraySpec
from mmreplay._schema.fields import Field, is_plain
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path


class PlainField(FieldKind):
    """A field whose values lie in its array as they are."""

    feature = None
    is_plain = True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return is_plain(field)

    def _array(self) -> ArraySpec:
        return replace(super()._array(), factor=self.factor)  # The kernel takes the CRC as it appends.

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        return EncodedSteps({sharer.path: new.values[sharer.path] for sharer in sharers})

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, outs: Sequence[Array]) -> None:
        outs[0][...] = columns.take(sharers[0].array, ids)

    @classmethod
    def replacements(
        cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, values: Mapping[Path, Array]
    ) -> dict[ArraySpec, NewRows]:
        return {sharers[0].array: NewRows(ids, values[sharers[0].path])}

    def read(self, columns: ColumnSet, start: int, stop: int, out: Array) -> None:
        columns.read(self.array, start, stop, out)
