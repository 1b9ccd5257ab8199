"""The kind of field that stores each frame once.

The field's own array holds references, one for each frame of a step's value. A reference is the number of an
entry in a second array, which consists of packs and lies in the group `_index`. `<name>` and `next_<name>`
share that second array.

A step may refer to any frame that was stored up to `reach` steps before it, but need not. So a writer that
has forgotten a frame stores it again, which costs only space.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmreplay._fields.base import EncodedSteps, FieldKind, NewRows, NewSteps
from mmreplay._fields.columns import ColumnSet
from mmreplay._fields.packs import decode_values, encode_frame, encode_frames, guess_frame_bytes, read_encoded
from mmreplay._format.arrays import EXTENT_BYTES, ArraySpec
from mmreplay._format.chunking import Chunking, checked_chunk_rows
from mmreplay._format.links import MAX_ID
from mmreplay._format.names import INDEX
from mmreplay._kernel import core
from mmreplay._schema.fields import Field, frame_owner, frame_shape
from mmreplay._schema.forms import object_array
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import lazy_property
from mmreplay._util.id_runs import IdRuns
from mmreplay._util.trees import Path


@dataclass(frozen=True)
class FrameLayout:
    """Describes the array in which the frames of one or two fields lie."""

    number: int = 0  # The number of the field that owns the frames. It is part of the array's name.
    chunk_rows: int = 1
    lanes: int = 1  # The most frames that one step can add.
    reach: int = 0  # The most steps back that a reference may point.


@dataclass(frozen=True)
class DeduplicatedField(FieldKind):
    """A field whose values are stacks of frames, which its steps share."""

    frames: FrameLayout = FrameLayout()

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
        owners = {}  # For each field, the field whose array of frames it uses.
        for path, field in fields.items():
            owner = frame_owner(path, fields)
            # A `next_<name>` that is older than its `<name>` has kept its own options, and so its own frames.
            owners[path] = owner if _frame_options(field) == _frame_options(fields[owner]) else path
        planned = []
        for stored in super().plan(directory, fields, numbers, chunking):
            owner, stack = owners[stored.path], stored.field.stack
            rows = chunking.pack_rows(guess_frame_bytes(stored.field))
            lanes = list(owners.values()).count(owner) * stack
            frames = FrameLayout(numbers[owner], rows, lanes, chunking.reach(stack))
            planned.append(replace(stored, frames=frames))
        return planned

    def document(self) -> dict[str, Any]:
        return super().document() | {"frames": asdict(self.frames)}

    def with_details(self, document: dict[str, Any]) -> Self:
        stored, stack = document["frames"], self.field.stack
        lanes = whole_number("lanes", stored["lanes"], stack, 2 * stack)
        number = whole_number("the frames' number", stored["number"], 0, 2**30)
        rows = checked_chunk_rows(stored["chunk_rows"], lanes * EXTENT_BYTES)
        reach = whole_number("reach", stored["reach"], 0, 2**30)
        return replace(self, frames=FrameLayout(number, rows, lanes, reach))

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
        is_alike = all(_frame_options(other.field) == _frame_options(first.field) for other in sharers)
        return is_alike and len(sharers) * first.field.stack <= first.frames.lanes

    @property
    def max_streams(self) -> int:
        return self.frames.reach // self.field.stack

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        """Reuse each frame whose bytes equal those of a frame of its stream's last step, and encode the rest.

        A new frame's reference is negative until the append gives the steps their ids. The append also checks
        the reach again. `memory` is the kernel's copy of each stream's last frames.
        """
        array, field, count = sharers[0].data, sharers[0].field, len(new.streams)
        frame_bytes = array.field.row_bytes
        memory = memory or core.RecentFrames(array.lanes, frame_bytes)
        # Bring the frames to axis 1, so that each is contiguous.
        split_shape = (count, math.prod(field.shape[: field.stack_axis]), field.stack, -1)
        split = [new.values[sharer.path].reshape(split_shape) for sharer in sharers]
        stacks = tuple(np.ascontiguousarray(values.swapaxes(1, 2)) for values in split)
        references = np.empty((len(sharers), count, field.stack), np.int64)
        data, sizes = memory.match(stacks, new.streams, new.first_id, array.rows_kept_behind, references)
        if array.codec is not None:
            new_frames = np.frombuffer(data, np.uint8).reshape(-1, frame_bytes)
            encoded = [encode_frame(array, frame) for frame in new_frames]
            data = b"".join(encoded)
            sizes[sizes >= 0] = [len(frame) for frame in encoded]  # An empty lane has the size -1.

        def remember() -> Any:
            memory.remember(stacks, new.streams, references)
            return memory

        rows = {sharer.path: field_rows for sharer, field_rows in zip(sharers, references, strict=True)}
        return EncodedSteps(rows, core.PackWrite(columns[array], data, sizes, references), remember)

    @classmethod
    def gather(cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, outs: Sequence[Array]) -> None:
        references = [sharer.take_references(columns, ids) for sharer in sharers]
        decode_values(columns, sharers[0].data, sharers[0].field, list(zip(references, outs, strict=True)))

    @classmethod
    def replacements(
        cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, values: Mapping[Path, Array]
    ) -> dict[ArraySpec, NewRows]:
        """Give the steps' lanes to their new frames.

        A frame that lay there, and is still needed, moves to the first step that refers to it. That step has
        a free lane, since it has stored no frame of its own for that reference.
        """
        data, lanes, reach = sharers[0].data, sharers[0].frames.lanes, sharers[0].frames.reach
        near = IdRuns(np.stack([ids, ids + reach + 1], axis=1)).within(*columns.cursor.bounds()).members()
        near = near[~columns.erased.contains(near)]
        references = np.stack([sharer.take_references(columns, near) for sharer in sharers], axis=1)

        # Find the frame for each reference that must be made anew.
        frames = np.full(references.shape, None, object)
        is_new = np.zeros(references.shape, bool)
        rows = near.searchsorted(ids)
        for number, sharer in enumerate(sharers):
            if sharer.path in values:
                frames[rows, number] = encode_frames(data, sharer.field, values[sharer.path])
                is_new[rows, number] = True
        is_moved = np.isin(references // lanes, ids) & ~is_new
        frames[is_moved] = object_array(read_encoded(columns, data, references[is_moved]))

        is_free = columns.take(data, near).view(np.int64)[..., 0] < 0
        is_free[rows] = True
        entries: dict[int, bytes | None] = dict.fromkeys(
            (ids[:, None] * lanes + np.arange(lanes)).ravel().tolist()
        )
        placed: dict[bytes, int] = {}  # The newest entry of each frame.
        for row, number, position in np.argwhere(is_new | is_moved).tolist():
            frame, id = frames[row, number, position], int(near[row])
            if frame not in placed or placed[frame] // lanes < id - reach:
                lane = int(np.flatnonzero(is_free[row])[0])
                is_free[row, lane] = False
                placed[frame] = id * lanes + lane
                entries[placed[frame]] = frame
            references[row, number, position] = placed[frame]

        numbers = sorted(entries)
        changes = {data: NewRows(np.array(numbers), object_array([entries[entry] for entry in numbers]))}
        for number, sharer in enumerate(sharers):
            is_changed = (is_new | is_moved)[:, number].any(axis=1)
            changes[sharer.array] = NewRows(near[is_changed], references[is_changed, number])
        return changes

    def shared_frames(self, columns: ColumnSet) -> Any:
        return _StoredFrames(self, columns)

    def read(self, columns: ColumnSet, start: int, stop: int, out: Array) -> None:
        references = self.take_references(columns, columns.readable_ids(start, stop), stop)
        decode_values(columns, self.data, self.field, [(references, out)], stop)

    def take_references(self, columns: ColumnSet, ids: Ids, stop: int = -1) -> Ids:
        """Return the references of stored steps, along a new last axis. Padding has -1.

        If `stop` is given, the ids are a run that ends there, and need not be published yet.
        """
        # A damaged reference becomes `MAX_ID`. No such entry exists, so reading it raises an error.
        if stop < 0:
            if columns.erased:
                columns.gatherer({}).gather(ids, [])  # Gathering no fields only checks the ids.
            references = columns.take(self.array, ids)
            references[references < 0] = MAX_ID  # A damaged reference must not pass for padding.
        else:
            references = columns[self.array].read(stop - len(ids), stop)
            # A damaged reference must not pass for padding, nor for a reference to an evicted frame.
            oldest = np.maximum(ids[:, None] - self.frames.reach, 0)
            references[references < oldest * self.frames.lanes] = MAX_ID
        references[ids < 0] = -1
        return references


class _StoredFrames:
    """Lets sampling read a field's references and its frames separately. See `FieldKind.shared_frames`."""

    def __init__(self, stored: DeduplicatedField, columns: ColumnSet) -> None:
        self._stored, self._columns = stored, columns
        self.pool, self.reach, self.lanes = stored.data.directory, stored.frames.reach, stored.frames.lanes

    def references(self, ids: Ids) -> Ids:
        return self._stored.take_references(self._columns, ids)

    def gather(self, numbers: Ids, out: Array) -> None:
        data = self._stored.data
        decode_values(self._columns, data, data.field, [(numbers[:, None], out)])


def _frame_options(field: Field) -> tuple[object, ...]:
    """Return what must be equal for two fields to share their frames."""
    return field.shape, field.dtype, field.codec, field.stack, field.stack_axis
