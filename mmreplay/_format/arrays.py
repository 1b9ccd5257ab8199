"""One Zarr array of a task, and the names of its files."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay._codecs.base import RAW, Codec
from mmreplay._codecs.registry import parse_codec
from mmreplay._format.documents import array_document
from mmreplay._format.names import ZARR_JSON
from mmreplay._schema.fields import Field
from mmreplay._util.classes import lazy_property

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
    attributes: tuple[tuple[str, Any], ...] = ()  # For other readers of the array.
    data_type: str | None = None  # Zarr's, if its entries are of any length.

    @lazy_property
    def codec(self) -> Codec | None:
        """Of a pack's entries."""
        return None if self.field.codec is None else parse_codec(self.field.codec)

    @property
    def mutable(self) -> bool:
        return self.field.mutable

    @property
    def chunk_bytes(self) -> int:
        """Of a pack, only the index."""
        return self.chunk_rows * (self.lanes * EXTENT_BYTES or self.field.row_bytes)

    @property
    def document_name(self) -> str:
        return f"{self.directory}/{ZARR_JSON}"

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
            self.data_type or field.dtype.name,
            self.length(self.chunk_rows),
            self._entry_codecs() if self.lanes else None,
            dict(self.attributes),
        )

    def _entry_codecs(self) -> list[dict[str, Any]]:
        if self.data_type:
            return [
                {"name": {"string": "vlen-utf8", "bytes": "vlen-bytes"}[self.data_type], "configuration": {}}
            ]
        return self.codec.documents(self.field.shape, self.field.dtype) if self.codec else [RAW]

    def chunk_name(self, chunk: int) -> str:
        return f"{self.directory}/c.{chunk}{'.0' * len(self.field.shape)}"

    def chunks(self, start: int, stop: int) -> range:
        """The chunks that hold rows `start` to `stop`."""
        return (
            range(start // self.chunk_rows, (stop - 1) // self.chunk_rows + 1) if start < stop else range(0)
        )

    def head_bytes(self, rows: int) -> int:
        """How much of a chunk's beginning `cut` needs to see."""
        return rows * self.lanes * EXTENT_BYTES

    def cut(self, head: bytes, rows: int) -> tuple[bytes, int, int]:
        """For a copy of a chunk's first rows: (its new beginning, how far the old bytes count, its size)."""
        if not self.lanes:
            return b"", rows * self.field.row_bytes, self.chunk_bytes
        offsets, sizes = np.frombuffer(head, np.int64).reshape(-1, 2).T
        size_bytes = int((offsets + sizes)[offsets != -1].max(initial=self.chunk_bytes))
        return head.ljust(self.chunk_bytes, b"\xff"), size_bytes, size_bytes

    def first_needed_row(self, start: int) -> int:
        return max(start - self.rows_kept_behind, 0)


def chunk_numbers(file_names: list[str]) -> list[int]:
    """Of those that name chunks, in order."""
    return sorted({int(match[1]) for match in map(_CHUNK_NAME.fullmatch, file_names) if match})
