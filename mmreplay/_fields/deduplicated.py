"""A field whose frames are stored once: its array holds references into an array of packs in the index.

`<name>` and `next_<name>` share that array. Any stored frame within reach may be referred to, so a frame
that a writer has forgotten costs only space.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewSteps
from mmreplay._fields.columns import Columns
from mmreplay._fields.packs import encode_entry, entry_bytes, unpack
from mmreplay._format.arrays import EXTENT_BYTES, ArraySpec
from mmreplay._format.chunking import Chunking, checked_chunk_rows
from mmreplay._format.links import MAX_ID
from mmreplay._format.names import INDEX
from mmreplay._kernel import core
from mmreplay._schema.fields import Field, frame_owner, frame_shape
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import lazy_property
from mmreplay._util.trees import Path


@dataclass(frozen=True)
class Frames:
    """Where the frames of one or two fields lie."""

    number: int = 0
    chunk_rows: int = 1
    lanes: int = 1  # The most frames that one step can add.
    reach: int = 0  # The most steps back that a reference may point.


@dataclass(frozen=True)
class Deduplicated(FieldKind):
    frames: Frames = Frames()

    feature: ClassVar[str | None] = None

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.dedupe

    @classmethod
    def row(cls, field: Field) -> Field:
        return Field(field.stack, "int64")

    @classmethod
    def plan(
        cls, directory: str, fields: Mapping[Path, Field], numbers: Mapping[Path, int], chunking: Chunking
    ) -> Sequence[Self]:
        owners = {path: frame_owner(path, fields) for path in fields}
        # One that is older than its owner has kept its own options, and so needs its own frames.
        owners = {p: owner if _form(fields[p]) == _form(fields[owner]) else p for p, owner in owners.items()}
        planned = []
        for stored in super().plan(directory, fields, numbers, chunking):
            owner, stack = owners[stored.path], stored.field.stack
            rows = chunking.pack_rows(entry_bytes(stored.field))
            lanes = list(owners.values()).count(owner) * stack
            planned.append(replace(stored, frames=Frames(numbers[owner], rows, lanes, chunking.reach(stack))))
        return planned

    def document(self) -> dict[str, Any]:
        return super().document() | {"frames": asdict(self.frames)}

    def with_details(self, document: dict[str, Any]) -> Self:
        stored, stack = document["frames"], self.field.stack
        lanes = whole_number("lanes", stored["lanes"], stack, 2 * stack)
        number = whole_number("the frames' number", stored["number"], 0, 2**30)
        rows = checked_chunk_rows(stored["chunk_rows"], lanes * EXTENT_BYTES)
        return replace(
            self, frames=Frames(number, rows, lanes, whole_number("reach", stored["reach"], 0, 2**30))
        )

    def _array(self) -> ArraySpec:
        attributes = ("frames", f"{INDEX}/frames-{self.frames.number}"), ("stack_axis", self.field.stack_axis)
        return replace(super()._array(), attributes=attributes)

    @lazy_property
    def data(self) -> ArraySpec:
        return ArraySpec(
            f"{self.directory}/{INDEX}/frames-{self.frames.number}",
            Field(frame_shape(self.field), self.field.dtype, codec=self.field.codec),
            self.frames.chunk_rows,
            rows_kept_behind=self.frames.reach,
            lanes=self.frames.lanes,
        )

    @classmethod
    def can_share(cls, sharers: Sequence[Self]) -> bool:
        first = sharers[0]
        is_alike = all(_form(other.field) == _form(first.field) for other in sharers)
        return is_alike and len(sharers) * first.field.stack <= first.frames.lanes

    @property
    def max_streams(self) -> int:
        return self.frames.reach // self.field.stack

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        """A frame is reused only if its bytes equal one of its stream's last step.

        A new frame's reference is negative until the append, which also checks the reach again.
        """
        array, field, count = sharers[0].data, sharers[0].field, len(new.streams)
        frame_bytes, pieces = array.field.row_bytes, math.prod(field.shape[: field.stack_axis])
        memory = memory or core.RecentFrames(array.lanes, frame_bytes)
        stacks = tuple(
            np.ascontiguousarray(new.values[each.path].reshape(count, pieces, field.stack, -1).swapaxes(1, 2))
            for each in sharers
        )
        references = np.empty((len(sharers), count, field.stack), np.int64)
        data, sizes = memory.match(stacks, new.streams, new.first_id, array.rows_kept_behind, references)
        if array.codec is not None:
            entries = [
                encode_entry(array, frame) for frame in np.frombuffer(data, np.uint8).reshape(-1, frame_bytes)
            ]
            data, sizes[sizes >= 0] = b"".join(entries), [len(entry) for entry in entries]

        def remember() -> Any:
            memory.remember(stacks, new.streams, references)
            return memory

        rows = {stored.path: own for stored, own in zip(sharers, references, strict=True)}
        return EncodedSteps(rows, core.PackWrite(columns[array], data, sizes, references), remember)

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: Columns, ids: Ids, outs: Sequence[Array]) -> None:
        references = [references_of(columns, stored.array, ids) for stored in sharers]
        unpack(columns, sharers[0].data, sharers[0].field, list(zip(references, outs, strict=True)))

    def shared_frames(self, columns: Columns) -> Any:
        return _SharedFrames(self, columns)

    def read(self, columns: Columns, start: int, stop: int, out: Array) -> None:
        unpack(columns, self.data, self.field, [(self._run_of_references(columns, start, stop), out)], stop)

    def _run_of_references(self, columns: Columns, start: int, stop: int) -> Ids:
        references: Ids = columns[self.array].read(start, stop)
        # An altered reference must not pass for padding, nor for one to an evicted frame.
        oldest = np.maximum(np.arange(start, stop)[:, None] - self.frames.reach, 0)
        references[references < oldest * self.frames.lanes] = MAX_ID
        return references


class _SharedFrames:
    def __init__(self, stored: Deduplicated, columns: Columns) -> None:
        self._stored, self._columns = stored, columns
        self.pool, self.reach, self.lanes = stored.data.directory, stored.frames.reach, stored.frames.lanes

    def references(self, ids: Ids) -> Ids:
        return references_of(self._columns, self._stored.array, ids)

    def gather(self, numbers: Ids, out: Array) -> None:
        data = self._stored.data
        unpack(self._columns, data, data.field, [(numbers[:, None], out)])


def references_of(columns: Columns, array: ArraySpec, ids: Ids) -> Ids:
    references = columns.take(array, ids)
    references[references < 0] = MAX_ID  # Damage must not pass for padding.
    references[ids < 0] = -1
    return references


def _form(field: Field) -> tuple[object, ...]:
    return field.shape, field.dtype, field.codec, field.stack, field.stack_axis
