"""A field whose values lie in its array as they are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from mmreplay._fields.base import EncodedSteps, FieldKind, NewSteps
from mmreplay._fields.columns import Columns
from mmreplay._format.arrays import ArraySpec
from mmreplay._schema.fields import Field, is_plain
from mmreplay._util.arrays import Array, Ids


class Plain(FieldKind):
    feature = None
    is_raw = True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return is_plain(field)

    def _array(self) -> ArraySpec:
        return replace(super()._array(), factor=self.factor)  # The kernel takes the CRC as it appends.

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        return EncodedSteps({stored.path: new.values[stored.path] for stored in sharers})

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: Columns, ids: Ids, outs: Sequence[Array]) -> None:
        outs[0][...] = columns.take(sharers[0].array, ids)

    def read(self, columns: Columns, start: int, stop: int, out: Array) -> None:
        columns[self.array].read(start, stop, out)
