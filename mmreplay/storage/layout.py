"""Which Zarr arrays a task consists of, and how they are cut into chunks."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mmreplay._kernel import core
from mmreplay.arguments import Path, flatten, nest, whole_number
from mmreplay.fields import MAX_ROW_BYTES, Field, checked_fields
from mmreplay.lazy import lazy
from mmreplay.storage.documents import array_document
from mmreplay.storage.names import INDEX, METADATA, escape

LINKS = Field(4, "uint32")
FORWARD = Field((), "uint32", mutable=True)
AMENDS = Field((), "uint32")
PRIORITIES = Field((), "float32", mutable=True)
INDEX_ROW_BYTES = LINKS.row_bytes + FORWARD.row_bytes

_SMALLEST_CHUNK_BYTES = 16 << 10
_LARGEST_CHUNK_BYTES = 64 << 20
_UNBOUNDED_CHUNK_ROWS = 1 << 17
_CHUNK_NAME = re.compile(r"c\.(\d+)(?:\.0)*", re.ASCII)


@dataclass(frozen=True)
class ArraySpec:
    """One Zarr array. Row i belongs to step i."""

    directory: str  # From the buffer's root.
    field: Field
    chunk_rows: int
    factor: int = 0  # Of its CRC in a step's digest; 0 if it has no part in it.
    rows_kept_behind: int = 0  # Below `start`.

    @property
    def mutable(self) -> bool:
        return self.field.mutable

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.field.row_bytes

    @property
    def document_name(self) -> str:
        return f"{self.directory}/{METADATA}"

    def document(self, rows: int) -> bytes:
        name = self.directory.rpartition("/")[2]
        return array_document(name, rows, self.field.shape, self.field.dtype, self.chunk_rows, "step")

    def chunk_name(self, chunk: int) -> str:
        return f"{self.directory}/c.{chunk}{'.0' * len(self.field.shape)}"

    def chunks(self, start: int, stop: int) -> range:
        """The chunks that hold rows `start` to `stop`."""
        return (
            range(start // self.chunk_rows, (stop - 1) // self.chunk_rows + 1) if start < stop else range(0)
        )

    def first_needed_row(self, start: int) -> int:
        return max(start - self.rows_kept_behind, 0)


def chunk_number(file_name: str) -> int | None:
    match = _CHUNK_NAME.fullmatch(file_name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class StoredField:
    path: Path
    field: Field
    number: int  # Never reused in a task.
    chunk_rows: int

    def encode(self) -> dict[str, Any]:
        default = self.field.default
        return {
            "path": self.path,
            "number": self.number,
            "shape": self.field.shape,
            "dtype": self.field.dtype.name,
            "default": None if default is None else default.tobytes().hex(),
            "mutable": self.field.mutable,
            "chunk_rows": self.chunk_rows,
        }

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        field = Field(stored["shape"], stored["dtype"])
        default = None
        if stored["default"] is not None:
            default = np.frombuffer(bytes.fromhex(stored["default"]), field.dtype)
            default = default.reshape(field.shape if default.size > 1 else ())
        field = Field(field.shape, field.dtype, default=default, mutable=stored["mutable"])
        number = whole_number("a field's number", stored["number"], 0, 2**31 - 1)
        return cls(tuple(stored["path"]), field, number, _checked_chunk_rows(stored["chunk_rows"], field))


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
        added = (
            StoredField(path, field, number, _chunk_rows(field, capacity, step_bytes))
            for number, (path, field) in enumerate(fields.items(), self.next_number)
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
        _ = self.arrays  # Refuses the names that cannot be stored.
        return self

    @lazy
    def fields(self) -> dict[Path, Field]:
        return {stored.path: stored.field for stored in self.stored_fields}

    @lazy
    def field_arrays(self) -> dict[Path, ArraySpec]:
        return {
            stored.path: ArraySpec(
                "/".join([self.directory, *map(escape, stored.path)]),
                stored.field,
                stored.chunk_rows,
                factor=0 if stored.field.mutable else 2 * stored.number + 1,
            )
            for stored in self.stored_fields
        }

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
        return (*self.field_arrays.values(), *(array for array in index if array is not None))

    @lazy
    def groups(self) -> list[str]:
        """The directories between the task's and its arrays', parents first."""
        paths = (array.directory.split("/") for array in self.arrays)
        return sorted({"/".join(parts[:depth]) for parts in paths for depth in range(2, len(parts))})

    @lazy
    def row_bytes(self) -> int:
        """Of one step, with its index."""
        return sum(array.field.row_bytes for array in self.arrays)


def _chunk_rows(field: Field, capacity: int | None, step_bytes: int) -> int:
    """A power of two: large for few files and maps, but small enough that disk use stays near the data."""
    if capacity is None:
        rows = _UNBOUNDED_CHUNK_ROWS
    else:
        # A window spans up to two chunks more than its rows fill. They get what the index leaves of a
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
