"""One Zarr array of a task, and the names of its files."""

import re
from dataclasses import dataclass

from mmreplay._base.fields import Field
from mmreplay._format.documents import array_document
from mmreplay._format.names import METADATA
from mmreplay._kernel import core

EXTENT_BYTES = 16
_CHUNK_NAME = re.compile(r"c\.(\d+)(?:\.0)*", re.ASCII)


@dataclass(frozen=True)
class ArraySpec:
    """Its rows belong to steps, in order: one each, or in an array of frames `lanes` each."""

    directory: str  # From the buffer's root.
    field: Field  # One row.
    chunk_rows: int  # Counted in steps, like all that follows.
    factor: int = 0  # Of its CRC in a step's digest, if its rows are a field's plain values; else 0.
    rows_kept_behind: int = 0  # Below `start`.
    lanes: int = 0  # Above 0 if its chunks are packs.
    frames: tuple[str, int] | None = (
        None  # For references: the array that they point into, and the stack's axis.
    )

    @property
    def mutable(self) -> bool:
        return self.field.mutable

    @property
    def chunk_bytes(self) -> int:
        """Of a pack, only the index."""
        return self.chunk_rows * (self.lanes * EXTENT_BYTES or self.field.row_bytes)

    @property
    def document_name(self) -> str:
        return f"{self.directory}/{METADATA}"

    def length(self, stop: int) -> int:
        return stop * max(self.lanes, 1)

    def document(self, stop: int) -> bytes:
        # To xarray, axes of one name must have one length throughout the task.
        field, name = self.field, self.directory.partition("/")[2].replace("/", ":")
        return array_document(
            [
                f"step_lane_{self.lanes}" if self.lanes > 1 else "step",
                *(f"{name}_{axis}" for axis in range(len(field.shape))),
            ],
            [self.length(stop), *field.shape],
            field.dtype,
            self.length(self.chunk_rows),
            ([field._codec.document(field.dtype)] if field._codec else []) if self.lanes else None,
            self.frames and {"frames": self.frames[0], "stack_axis": self.frames[1]},
        )

    def chunk_name(self, chunk: int) -> str:
        return f"{self.directory}/c.{chunk}{'.0' * len(self.field.shape)}"

    def has_chunk(self, directory: core.Directory, chunk: int) -> bool:
        return directory.has(self.chunk_name(chunk), self.chunk_bytes, self.lanes > 0)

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
