"""A field with a codec: its array has packs, with one entry for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewSteps
from mmreplay._fields.columns import Columns
from mmreplay._fields.packs import encode_entry, entry_bytes, pack_write, unpack
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking
from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path


class Compressed(FieldKind):
    feature: ClassVar[str | None] = None

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.codec is not None and not field.dedupe

    @classmethod
    def plan(
        cls, directory: str, fields: Mapping[Path, Field], numbers: Mapping[Path, int], chunking: Chunking
    ) -> Sequence[Self]:
        return [
            cls(directory, p, f, numbers[p], chunking.pack_rows(entry_bytes(f))) for p, f in fields.items()
        ]

    def _array(self) -> ArraySpec:
        return replace(super()._array(), lanes=1)

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        array, values = sharers[0].array, new.values[sharers[0].path]
        entries = [encode_entry(array, values[step, ...]) for step in range(len(values))]
        return EncodedSteps(pack=pack_write(columns[array], entries))

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: Columns, ids: Ids, outs: Sequence[Array]) -> None:
        unpack(columns, sharers[0].array, sharers[0].field, [(ids[:, None], outs[0])])

    def read(self, columns: Columns, start: int, stop: int, out: Array) -> None:
        unpack(columns, self.array, self.field, [(np.arange(start, stop)[:, None], out)], stop)
