"""Which Zarr arrays a task consists of, and how they are cut into chunks."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from mmreplay._base.arguments import Path, flatten, nest, whole_number
from mmreplay._base.fields import MAX_ROW_BYTES, Field, checked_fields, frame_owner
from mmreplay._base.lazy import lazy
from mmreplay._format.arrays import EXTENT_BYTES, ArraySpec
from mmreplay._format.names import INDEX, escape
from mmreplay._kernel import core

LINKS = Field(4, "uint32")
FORWARD = Field((), "uint32", mutable=True)
AMENDS = Field((), "uint32")
PRIORITIES = Field((), "float32", mutable=True)
INDEX_ROW_BYTES = LINKS.row_bytes + FORWARD.row_bytes

_SMALLEST_CHUNK_BYTES = 16 << 10
_LARGEST_CHUNK_BYTES = 64 << 20
_UNBOUNDED_CHUNK_ROWS = 1 << 17
_SMALLEST_PACK_ROWS = 64
_LARGEST_PACK_ROWS = 8192  # Its index is written whole when it is created.
# References reach back far enough for this many interleaved environments, if the capacity is large enough.
_REACH_ENVS = 4096
_LEAST_REACH_ENVS = 64


@dataclass(frozen=True)
class Frames:
    """Where the frames of one or two deduplicated fields lie."""

    number: int
    chunk_rows: int
    lanes: int  # The most frames that one step can add.
    reach: int  # The most steps back that a reference may point.

    @classmethod
    def plan(cls, number: int, field: Field, sharers: int, capacity: int | None) -> Self:
        # The steps within reach of the oldest one stay on the disk, so a small task gets a short reach.
        reach = _REACH_ENVS * (field.stack + 1)
        if capacity is not None:
            reach = min(reach, max(capacity // 50, _LEAST_REACH_ENVS * (field.stack + 1)))
        return cls(number, _pack_rows(field.row_bytes // field.stack, capacity), sharers * field.stack, reach)

    @classmethod
    def decode(cls, stored: dict[str, Any], field: Field) -> Self:
        lanes = whole_number("lanes", stored["lanes"], field.stack, 2 * field.stack)
        return cls(
            whole_number("the frames' number", stored["number"], 0, 2**30),
            _checked_chunk_rows(stored["chunk_rows"], Field(lanes * EXTENT_BYTES, "uint8")),
            lanes,
            whole_number("reach", stored["reach"], 0, 2**30),
        )


@dataclass(frozen=True)
class StoredField:
    path: Path
    field: Field
    number: int  # Never reused in a task.
    chunk_rows: int
    frames: Frames | None = None

    @property
    def factor(self) -> int:
        """Of its CRC in a step's digest."""
        return 0 if self.field.mutable else 2 * self.number + 1

    def encode(self) -> dict[str, Any]:
        default = self.field.default
        return {
            "path": self.path,
            "number": self.number,
            "shape": self.field.shape,
            "dtype": self.field.dtype.name,
            "default": None if default is None else default.tobytes().hex(),
            "mutable": self.field.mutable,
            "codec": self.field._codec and self.field._codec.config,
            "stack": self.field.stack,
            "stack_axis": self.field.stack_axis,
            "frames": self.frames and asdict(self.frames),
            "chunk_rows": self.chunk_rows,
        }

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        field = Field(stored["shape"], stored["dtype"])
        default = None
        if stored["default"] is not None:
            default = np.frombuffer(bytes.fromhex(stored["default"]), field.dtype)
            default = default.reshape(field.shape if default.size > 1 else ())
        options = {key: stored[key] for key in ("mutable", "codec", "stack", "stack_axis")}
        field = replace(field, default=default, dedupe=stored["frames"] is not None, **options)
        return cls(
            tuple(stored["path"]),
            field,
            whole_number("a field's number", stored["number"], 0, 2**30),
            _checked_chunk_rows(stored["chunk_rows"], _row_of(field)),
            Frames.decode(stored["frames"], field) if field.dedupe else None,
        )


@dataclass(frozen=True)
class Layout:
    """A task's fields as they lie on disk."""

    directory: str
    stored_fields: tuple[StoredField, ...]
    index_chunk_rows: int
    next_number: int
    amends_number: int | None = None  # Set once a change of fields has altered what old checksums cover.
    alpha: float | None = None  # Set once the task has priorities.

    @classmethod
    def plan(cls, task_name: str, fields: Mapping[Path, Field], capacity: int | None) -> Self:
        step_bytes = sum(field.row_bytes for field in fields.values())
        empty = cls(escape(task_name), (), _chunk_rows(FORWARD, capacity, step_bytes), 0)
        return empty.with_fields(fields, capacity)

    def with_fields(self, fields: Mapping[Path, Field], capacity: int | None) -> Self:
        """This layout with more fields."""
        step_bytes = sum(field.row_bytes for field in (*self.fields.values(), *fields.values()))
        numbers = {path: number for number, path in enumerate(fields, self.next_number)}
        owners = {path: frame_owner(path, fields) for path, field in fields.items() if field.dedupe}
        # One that is older than its owner has kept its own options, and so needs its own frames.
        owners = {
            path: owner if _packs_like(fields[path], fields[owner]) else path
            for path, owner in owners.items()
        }
        frames = {
            path: Frames.plan(numbers[owner], fields[owner], list(owners.values()).count(owner), capacity)
            for path, owner in owners.items()
        }
        added = (
            StoredField(
                path,
                field,
                numbers[path],
                _pack_rows(field.row_bytes, capacity)
                if field._codec and not field.dedupe
                else _chunk_rows(_row_of(field), capacity, step_bytes),
                frames.get(path),
            )
            for path, field in fields.items()
        )
        by_path = {stored.path: stored for stored in (*self.stored_fields, *added)}
        # In the order of a walk through the nested fields.
        ordered = tuple(flatten(nest(by_path.items())).values())
        return replace(self, stored_fields=ordered, next_number=self.next_number + len(fields))._checked()

    def without_fields(self, paths: Collection[Path]) -> Self:
        return replace(
            self, stored_fields=tuple(s for s in self.stored_fields if s.path not in paths)
        )._checked()

    def with_new_amends(self) -> Self:
        return replace(self, amends_number=self.next_number, next_number=self.next_number + 1)

    def encode(self) -> dict[str, Any]:
        return {
            "fields": [stored.encode() for stored in self.stored_fields],
            "index_chunk_rows": self.index_chunk_rows,
            "next_number": self.next_number,
            "amends": self.amends_number,
        }

    @classmethod
    def decode(cls, task_name: str, stored: dict[str, Any], alpha: float | None) -> Self:
        amends = stored["amends"]
        return cls(
            escape(task_name),
            tuple(StoredField.decode(field) for field in stored["fields"]),
            _checked_chunk_rows(stored["index_chunk_rows"], LINKS),
            whole_number("next_number", stored["next_number"], 1, 2**30),
            None if amends is None else whole_number("amends", amends, 0, 2**30),
            alpha,
        )._checked()

    def _checked(self) -> Self:
        if list(checked_fields(nest(self.fields.items()))) != [stored.path for stored in self.stored_fields]:
            raise ValueError("its fields overlap")
        for array, paths in self.packs.items():
            kinds = {
                (field._frame_shape, field.dtype, field.stack, field.stack_axis)
                for field in map(self.fields.get, paths)
                if field
            }
            if len(kinds) > 1 or len(paths) * self.fields[paths[0]].stack > array.lanes:
                raise ValueError("fields that share frames differ")
        # This also refuses the names that cannot be stored.
        if len({array.directory for array in self.arrays}) < len(self.arrays):
            raise ValueError("fields that share frames differ")
        return self

    @lazy
    def fields(self) -> dict[Path, Field]:
        return {stored.path: stored.field for stored in self.stored_fields}

    @lazy
    def factors(self) -> dict[Path, int]:
        return {stored.path: stored.factor for stored in self.stored_fields}

    @lazy
    def field_arrays(self) -> dict[Path, ArraySpec]:
        """The array that bears each field's name. That of a deduplicated one holds references to frames."""
        return {
            stored.path: ArraySpec(
                "/".join([self.directory, *map(escape, stored.path)]),
                _row_of(stored.field),
                stored.chunk_rows,
                factor=0 if stored.field._packed else stored.factor,
                lanes=int(stored.field._packed and not stored.frames),
                frames=(f"{INDEX}/frames-{stored.frames.number}", stored.field.stack_axis)
                if stored.frames
                else None,
            )
            for stored in self.stored_fields
        }

    @lazy
    def packs(self) -> dict[ArraySpec, list[Path]]:
        """Each array of packs, and the fields whose data it holds."""
        found: dict[ArraySpec, list[Path]] = {}
        for stored in self.stored_fields:
            array, field = self.field_arrays[stored.path], stored.field
            if stored.frames and array.frames:
                array = ArraySpec(
                    f"{self.directory}/{array.frames[0]}",
                    Field(field._frame_shape, field.dtype, codec=field.codec),
                    stored.frames.chunk_rows,
                    rows_kept_behind=stored.frames.reach,
                    lanes=stored.frames.lanes,
                )
            if array.lanes:
                found.setdefault(array, []).append(stored.path)
        return found

    @lazy
    def links(self) -> ArraySpec:
        # The oldest step's checksum is chained to that of the step before it.
        return ArraySpec(f"{self.directory}/{INDEX}/links", LINKS, self.index_chunk_rows, rows_kept_behind=1)

    @lazy
    def forward(self) -> ArraySpec:
        return ArraySpec(f"{self.directory}/{INDEX}/forward", FORWARD, self.index_chunk_rows)

    @lazy
    def amends(self) -> ArraySpec | None:
        if self.amends_number is None:
            return None
        return ArraySpec(
            f"{self.directory}/{INDEX}/amends-{self.amends_number}", AMENDS, self.index_chunk_rows
        )

    @lazy
    def priorities(self) -> ArraySpec | None:
        if self.alpha is None:
            return None
        rows = max(self.index_chunk_rows, core.PRIORITY_BLOCK_ROWS)
        return ArraySpec(f"{self.directory}/{INDEX}/priorities", PRIORITIES, rows)

    @lazy
    def arrays(self) -> tuple[ArraySpec, ...]:
        index = (self.links, self.forward, self.amends, self.priorities)
        return tuple(dict.fromkeys([*self.field_arrays.values(), *self.packs, *filter(None, index)]))

    @lazy
    def groups(self) -> list[str]:
        """The directories between the task's and its arrays', parents first."""
        paths = (array.directory.split("/") for array in self.arrays)
        return sorted({"/".join(parts[:depth]) for parts in paths for depth in range(2, len(parts))})

    @lazy
    def row_bytes(self) -> int:
        """Roughly what one step takes on the disk, before compression."""
        return sum(array.field.row_bytes for array in self.arrays)


def _packs_like(one: Field, other: Field) -> bool:
    return (one.codec, one.stack, one.stack_axis) == (other.codec, other.stack, other.stack_axis)


def _row_of(field: Field) -> Field:
    return Field(field.stack, "int64") if field.dedupe else field


def _pack_rows(row_bytes: int, capacity: int | None) -> int:
    # A pack grows with its data, so only the oldest holds rows that are not needed.
    rows = _UNBOUNDED_CHUNK_ROWS if capacity is None else max(capacity // 100, _SMALLEST_PACK_ROWS)
    rows = max(min(rows, _LARGEST_PACK_ROWS, _LARGEST_CHUNK_BYTES // row_bytes), 1)
    return 1 << (rows.bit_length() - 1)


def _chunk_rows(field: Field, capacity: int | None, step_bytes: int) -> int:
    """A power of two: large for few files and maps, but small enough that disk use stays near the data."""
    if capacity is None:
        rows = _UNBOUNDED_CHUNK_ROWS
    else:
        # A stored range spans up to two chunks more than its rows fill. They get what the index leaves of a
        # quarter of the data's size, within limits.
        spare = 1.25 * step_bytes / (step_bytes + INDEX_ROW_BYTES) - 1
        rows = int(capacity * min(max(spare / 2.5, 1 / 128), 1 / 24))
    rows = max(rows, math.ceil(_SMALLEST_CHUNK_BYTES / field.row_bytes))
    rows = max(min(rows, _LARGEST_CHUNK_BYTES // max(field.row_bytes, LINKS.row_bytes)), 1)
    return 1 << (rows.bit_length() - 1)


def _checked_chunk_rows(rows: Any, field: Field) -> int:
    count = whole_number("chunk_rows", rows, 1, MAX_ROW_BYTES // field.row_bytes)
    if count & (count - 1):
        raise ValueError(f"chunk_rows is {count}, which is no power of two")
    return count
