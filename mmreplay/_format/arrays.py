"""The description of one Zarr array of a task, and the names of its files."""

import re
from dataclasses import dataclass
from typing import Any

from mmreplay._codecs import RAW, Codec, parse_codec
from mmreplay._format.documents import array_document
from mmreplay._format.names import ZARR_JSON
from mmreplay._schema.fields import Field
from mmreplay._util.classes import lazy_property

EXTENT_BYTES = 16
"""The size of one item of a pack's index: the offset and the size of an encoded value."""

_CHUNK_NAME = re.compile(r"c\.(\d+)(?:\.0)*", re.ASCII)  # The chunk's number, and ".0" for each other axis.
_VARIABLE_LENGTH_CODECS = {"string": "vlen-utf8", "bytes": "vlen-bytes"}


@dataclass(frozen=True)
class ArraySpec:
    """One array of a task. Its rows belong to the task's steps, in order.

    Most arrays have one row for each step. An array of frames has `lanes` rows for each. Every count of rows
    in this class is a count of steps, whatever `lanes` is.

    Attributes:
        directory: The array's directory, from the buffer's root.
        field: The shape, dtype and codec of one row.
        chunk_rows: How many steps one chunk holds.
        factor: What the CRC of a row is multiplied by in its step's digest. It is 0, which leaves the array
            out, unless the rows are the values of a plain, immutable field. See `_fields/values.py`.
        rows_kept_behind: How many of the newest evicted steps keep their rows, since stored steps need them.
        lanes: If the chunks are packs, how many encoded values one step can own. Otherwise it is 0.
        attributes: The array's Zarr attributes, which are there for other readers.
        data_type: Zarr's name for the data type, if the values are of variable length.
    """

    directory: str
    field: Field
    chunk_rows: int
    factor: int = 0
    rows_kept_behind: int = 0
    lanes: int = 0
    attributes: tuple[tuple[str, Any], ...] = ()
    data_type: str | None = None

    @lazy_property
    def codec(self) -> Codec | None:
        """The codec of the values in a pack, if they have one."""
        return None if self.field.codec is None else parse_codec(self.field.codec)

    @property
    def mutable(self) -> bool:
        return self.field.mutable

    @property
    def chunk_bytes(self) -> int:
        """The size of a plain chunk, or of the index with which a pack begins."""
        return self.chunk_rows * (self.lanes * EXTENT_BYTES or self.field.row_bytes)

    @property
    def document_name(self) -> str:
        return f"{self.directory}/{ZARR_JSON}"

    def length(self, stop: int) -> int:
        """Return the length that Zarr sees when the task's steps end at `stop`."""
        return stop * max(self.lanes, 1)

    def document(self, stop: int) -> bytes:
        """Return the content of the array's `zarr.json` when the task's steps end at `stop`."""
        # To xarray, axes of one name must have one length throughout the task.
        name = self.directory.partition("/")[2].replace("/", ":")
        first_axis = f"step_lane_{self.lanes}" if self.lanes > 1 else "step"
        return array_document(
            axes=[first_axis, *(f"{name}_{axis}" for axis in range(len(self.field.shape)))],
            shape=[self.length(stop), *self.field.shape],
            data_type=self.data_type or self.field.dtype.name,
            chunk_rows=self.length(self.chunk_rows),
            value_codecs=self._value_codecs() if self.lanes else None,
            attributes=dict(self.attributes),
        )

    def _value_codecs(self) -> list[dict[str, Any]]:
        """Return the Zarr codecs that decode one value of a pack."""
        if self.data_type:
            return [{"name": _VARIABLE_LENGTH_CODECS[self.data_type], "configuration": {}}]
        return self.codec.documents(self.field.shape, self.field.dtype) if self.codec else [RAW]

    def chunk_name(self, chunk: int) -> str:
        """Return the name of a chunk's file, from the buffer's root."""
        return f"{self.directory}/c.{chunk}{'.0' * len(self.field.shape)}"

    def chunks(self, start: int, stop: int) -> range:
        """Return the numbers of the chunks that hold the rows from `start` to before `stop`."""
        if start >= stop:
            return range(0)
        return range(start // self.chunk_rows, (stop - 1) // self.chunk_rows + 1)

    def needed_chunks(self, start: int, stop: int) -> range:
        """Return the numbers of the chunks that must exist for the steps from `start` to before `stop`."""
        return self.chunks(self.first_needed_row(start), stop) if start < stop else range(0)

    def open_chunks(self, start: int, stop: int) -> range:
        """Return `needed_chunks`, or for an empty task the chunks that its next append goes on from."""
        return range(self.first_needed_row(start) // self.chunk_rows, -(-stop // self.chunk_rows))

    def first_needed_row(self, start: int) -> int:
        """Return the first row that must stay on the disk while the stored range begins at `start`."""
        return max(start - self.rows_kept_behind, 0)


def chunk_numbers(file_names: list[str]) -> list[int]:
    """Return the numbers of the chunks among an array's files, in ascending order."""
    return sorted({int(match[1]) for match in map(_CHUNK_NAME.fullmatch, file_names) if match})
