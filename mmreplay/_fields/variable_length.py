"""The kinds for text and ragged fields, whose packs hold Zarr's values of variable length.

A value that its stream's last step had is not written again: the pack's index points to the same bytes. Steps
share bytes only within one pack, which is evicted as a whole.
"""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewRows, NewSteps
from mmreplay._fields.columns import ColumnSet
from mmreplay._fields.packs import read_encoded, undecodable_error
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking
from mmreplay._kernel import core
from mmreplay._schema.fields import Field
from mmreplay._schema.forms import MAX_ROW_BYTES, RaggedForm, TextForm, object_array
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import StorageError

# Zarr puts this before a chunk's values: their number, which here is 1, and the size of that one value.
_HEADER = struct.Struct("<II")
# Packs are planned for values of this size. That keeps them short, which matters since the whole index of a
# pack is checked for each new value.
_PLANNED_BYTES = 32 << 10


class _VariableLengthField(FieldKind):
    """A field that stores for each step the bytes that its form makes of the value.

    The `memory` of `encode` is a pair: the field's number, and a dict that maps each stream to the encoded
    value and the id of its last step.
    """

    stores_encoded = True

    @classmethod
    def row(cls, field: Field) -> Field:
        return Field((), str)

    @classmethod
    def plan_chunk_rows(cls, field: Field, chunking: Chunking) -> int:
        return chunking.pack_rows(_PLANNED_BYTES)

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        stored = sharers[0]
        # The memory may be that of a field which was dropped, and had the same name.
        last_of_stream = memory[1] if memory and memory[0] == stored.number else {}
        values, streams = new.values[stored.path][:, 0].tolist(), new.streams.tolist()
        distinct: dict[bytes, int] = {}  # The distinct values, numbered.
        # For each step, the number of its value.
        choices = np.array([distinct.setdefault(value, len(distinct)) for value in values])
        origins = np.full(len(distinct), -1)  # For each value, the newest step known to have it, or -1.
        for value, id in filter(None, map(last_of_stream.get, set(streams))):
            if value in distinct:
                origins[distinct[value]] = max(origins[distinct[value]], id)
        data = b"".join(part for value in distinct for part in (_HEADER.pack(1, len(value)), value))
        sizes = np.array([[_HEADER.size + len(value)] for value in distinct])
        no_references = np.empty((0, len(distinct), 1), np.int64)
        pack = core.VariableLengthWrite(columns[stored.array], data, sizes, no_references, choices, origins)

        def remember() -> Any:
            for step, stream in enumerate(streams):
                last_of_stream[stream] = values[step], pack.start + step
            return stored.number, last_of_stream

        return EncodedSteps({}, pack, remember, {stored.path: new.values[stored.path]})

    @classmethod
    def replacements(
        cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, values: Mapping[Path, Array]
    ) -> dict[ArraySpec, NewRows]:
        contents = values[sharers[0].path][:, 0].tolist()
        entries = {content: _HEADER.pack(1, len(content)) + content for content in set(contents)}
        return {sharers[0].array: NewRows(ids, object_array([entries[content] for content in contents]))}

    def take_encoded(self, columns: ColumnSet, ids: Ids, stop: int = -1) -> Array:
        """Return the values without Zarr's header. Raise `DamagedError` if a header does not fit."""
        contents = read_encoded(columns, self.array, ids, stop)
        # Each distinct content is checked once, and its steps share one object. Only padding may be empty.
        without_header = {b"": b""}
        for id, content in zip(ids.tolist(), contents, strict=True):
            if id != -1 and (not content or content not in without_header):
                if content[: _HEADER.size] != _HEADER.pack(1, max(len(content) - _HEADER.size, 0)):
                    raise undecodable_error(self.array, id, "its two lengths differ")
                without_header[content] = content[_HEADER.size :]
        return object_array([without_header[content] for content in contents])[:, None]

    def take_unpadded(self, columns: ColumnSet, ids: Ids, stop: int = -1) -> Array:
        """Decode what `take_encoded` returns. Steps with equal values share one object."""
        encoded = self.take_encoded(columns, ids, stop)[:, 0].tolist()
        decoded: dict[bytes, Any] = {}
        for id, content in zip(ids.tolist(), encoded, strict=True):
            if content not in decoded:
                try:
                    decoded[content] = self.field.form.from_bytes(content)
                except ValueError as error:
                    raise undecodable_error(self.array, id, error) from None
        return object_array([decoded[content] for content in encoded])

    def take_batch(self, columns: ColumnSet, ids: Ids) -> Any:
        return self.field.form.to_batch(self.take_unpadded(columns, ids.ravel()).reshape(ids.shape))

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, outs: Sequence[Array]) -> None:
        outs[0][...] = sharers[0].take_unpadded(columns, ids)

    def read(self, columns: ColumnSet, start: int, stop: int, out: Array) -> None:
        out[...] = self.take_unpadded(columns, columns.readable_ids(start, stop), stop)

    def sizes(self, columns: ColumnSet, ids: Ids) -> Ids:
        return _sizes_in(columns.take(self.array, ids))

    def max_value_bytes(self, columns: ColumnSet, start: int, stop: int) -> int:
        with suppress(StaleRead, StorageError):  # Whoever goes on to read the values meets the error too.
            return int(_sizes_in(columns[self.array].read(start, stop)).max(initial=self.field.row_bytes))
        return _PLANNED_BYTES


def _sizes_in(index_rows: Array) -> Ids:
    """Return the sizes in rows of a pack's index. They are clipped, since a damaged one may be anything."""
    return index_rows.view(np.int64)[:, 0, 1].clip(0, MAX_ROW_BYTES)


class TextField(_VariableLengthField):
    """A text field, which Zarr sees as an array of strings."""

    feature = "text"

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return isinstance(field.form, TextForm)

    def _array(self) -> ArraySpec:
        return replace(super()._array(), lanes=1, data_type="string")


class RaggedField(_VariableLengthField):
    """A ragged field, which Zarr sees as an array of bytes. Its attributes tell other readers the rest."""

    feature = "ragged"

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return isinstance(field.form, RaggedForm)

    def _array(self) -> ArraySpec:
        attributes = ("dtype", self.field.dtype.name), ("item_shape", self.field.form.item_shape)
        return replace(super()._array(), lanes=1, data_type="bytes", attributes=attributes)

    def take_batch(self, columns: ColumnSet, ids: Ids) -> Any:
        """Read and pad the values in one kernel call, without making an object for each."""
        form = self.field.form
        rows, lengths = core.pad_entries(columns[self.array], ids, form.item_bytes)
        longest = rows.shape[1] // form.item_bytes
        values = rows.reshape(-1).view(form.dtype).reshape(*ids.shape, longest, *form.item_shape)
        return {"values": values, "lengths": lengths.reshape(ids.shape)}
