"""The kind of field that has a codec, and is not deduplicated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from mmreplay._fields.base import EncodedSteps, FieldKind, NewRows, NewSteps
from mmreplay._fields.columns import ColumnSet
from mmreplay._fields.packs import (
    decode_values,
    encode_frame,
    encode_frames,
    guess_frame_bytes,
    prepare_pack_write,
)
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking
from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path


class CompressedField(FieldKind):
    """A field whose array consists of packs, with one compressed value for each step."""

    feature: ClassVar[str | None] = None

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.codec is not None and not field.dedupe

    @classmethod
    def plan_chunk_rows(cls, field: Field, chunking: Chunking) -> int:
        return chunking.pack_rows(guess_frame_bytes(field))

    def _array(self) -> ArraySpec:
        return replace(super()._array(), lanes=1)

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        array, values = sharers[0].array, new.values[sharers[0].path]
        encoded = [encode_frame(array, values[step, ...]) for step in range(len(values))]
        return EncodedSteps(pack=prepare_pack_write(columns[array], encoded))

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, outs: Sequence[Array]) -> None:
        decode_values(columns, sharers[0].array, sharers[0].field, [(ids[:, None], outs[0])])

    @classmethod
    def replacements(
        cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, values: Mapping[Path, Array]
    ) -> dict[ArraySpec, NewRows]:
        stored = sharers[0]
        return {
            stored.array: NewRows(ids, encode_frames(stored.array, stored.field, values[stored.path])[:, 0])
        }

    def read(self, columns: ColumnSet, start: int, stop: int, out: Array) -> None:
        decode_values(
            columns, self.array, self.field, [(columns.readable_ids(start, stop)[:, None], out)], stop
        )
