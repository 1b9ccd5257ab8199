"""Text and ragged fields: packs whose entries are Zarr's values of any length.

A value that its stream's last step had is not written again: the pack's index points to the same bytes.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewSteps
from mmreplay._fields.columns import Columns
from mmreplay._fields.packs import read_entries, undecodable
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking
from mmreplay._kernel import core
from mmreplay._schema.fields import Field
from mmreplay._schema.forms import MAX_ROW_BYTES, RaggedForm, TextForm, object_array
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import StorageError

_HEADER = struct.Struct("<II")  # The number of values, which is 1, and the size of that.
_PLANNED_BYTES = 32 << 10  # Of a value. Each new one has the whole index of its pack checked.
_ROW = Field((), str)


class _Varied(FieldKind):
    stores_encoded = True

    @classmethod
    def row(cls, field: Field) -> Field:
        return _ROW

    @classmethod
    def plan(
        cls, directory: str, fields: Mapping[Path, Field], numbers: Mapping[Path, int], chunking: Chunking
    ) -> Sequence[Self]:
        rows = chunking.pack_rows(_PLANNED_BYTES)
        return [cls(directory, path, field, numbers[path], rows) for path, field in fields.items()]

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        """The memory is the field's number, and by stream its last entry and step."""
        stored, entries = sharers[0], new.values[sharers[0].path]
        last = memory[1] if memory and memory[0] == stored.number else {}
        own, streams, distinct = entries[:, 0].tolist(), new.streams.tolist(), dict[bytes, int]()
        choices = np.array([distinct.setdefault(entry, len(distinct)) for entry in own])
        origins = np.full(len(distinct), -1)
        for entry, id in filter(None, map(last.get, set(streams))):
            if (number := distinct.get(entry)) is not None:
                origins[number] = max(origins[number], id)
        data = b"".join(part for entry in distinct for part in (_HEADER.pack(1, len(entry)), entry))
        sizes = np.array([[_HEADER.size + len(entry)] for entry in distinct])
        no_references = np.empty((0, len(distinct), 1), np.int64)
        pack = core.VariableLengthWrite(columns[stored.array], data, sizes, no_references, choices, origins)

        def remember() -> Any:
            last.update((stream, (own[step], pack.start + step)) for step, stream in enumerate(streams))
            return stored.number, last

        return EncodedSteps(pack=pack, remember=remember, entries={stored.path: entries})

    def entries(self, columns: Columns, ids: Ids, stop: int = -1) -> Array:
        found = read_entries(columns, self.array, ids, stop)
        values = {b"": b""}  # Of padding. Equal ones become one object.
        for id, entry in zip(ids.tolist(), found, strict=True):
            if id != -1 and (not entry or entry not in values):
                if entry[: _HEADER.size] != _HEADER.pack(1, max(len(entry) - _HEADER.size, 0)):
                    raise undecodable(self.array, id, "its two lengths differ")
                values[entry] = entry[_HEADER.size :]
        return object_array([values[entry] for entry in found])[:, None]

    def _cells(self, columns: Columns, ids: Ids, stop: int = -1) -> Array:
        entries, values = self.entries(columns, ids, stop)[:, 0].tolist(), dict[bytes, Any]()
        for id, entry in zip(ids.tolist(), entries, strict=True):
            if entry not in values:
                try:
                    values[entry] = self.field.form.from_bytes(entry)
                except ValueError as error:
                    raise undecodable(self.array, id, error) from None
        return object_array([values[entry] for entry in entries])

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: Columns, ids: Ids, outs: Sequence[Array]) -> None:
        outs[0][...] = sharers[0]._cells(columns, ids)  # noqa: SLF001 (of its own class)

    def read(self, columns: Columns, start: int, stop: int, out: Array) -> None:
        out[...] = self._cells(columns, np.arange(start, stop), stop)

    def sizes(self, columns: Columns, ids: Ids) -> Ids:
        return columns.take(self.array, ids).view(np.int64)[:, 0, 1].clip(0, MAX_ROW_BYTES)

    def max_value_bytes(self, columns: Columns, start: int, stop: int) -> int:
        with suppress(StaleRead, StorageError):  # Whoever goes on to read the values meets that too.
            sizes = columns[self.array].read(start, stop).view(np.int64)[:, 0, 1]
            return min(int(sizes.max(initial=self.field.row_bytes)), MAX_ROW_BYTES)
        return _PLANNED_BYTES


class Text(_Varied):
    feature = "text"

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return isinstance(field.form, TextForm)

    def _array(self) -> ArraySpec:
        return replace(super()._array(), lanes=1, data_type="string")

    def batch(self, columns: Columns, ids: Ids) -> Any:
        return self.field.form.to_batch(self._cells(columns, ids.ravel()).reshape(ids.shape))


class Ragged(_Varied):
    feature = "ragged"

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return isinstance(field.form, RaggedForm)

    def _array(self) -> ArraySpec:
        attributes = ("dtype", self.field.dtype.name), ("item_shape", self.field.shape[1:])
        return replace(super()._array(), lanes=1, data_type="bytes", attributes=attributes)

    def batch(self, columns: Columns, ids: Ids) -> Any:
        dtype, shape = self.field.dtype, self.field.shape[1:]
        item_bytes = math.prod(shape) * dtype.itemsize
        rows, lengths = core.pad_entries(columns[self.array], ids, item_bytes)
        values = rows.reshape(-1).view(dtype).reshape(*ids.shape, rows.shape[1] // item_bytes, *shape)
        return {"values": values, "lengths": lengths.reshape(ids.shape)}
