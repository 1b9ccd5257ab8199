"""Columns: arrays that are read a few rows at a time, so that a data set need not fit in memory.

Most functions here return a new column that reads from another one, and read nothing until that is sliced.
"""

import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, Mask, blocks
from mmreplay._util.imports import importing, needing
from mmreplay._util.trees import MAX_DEPTH, Path

# This matches text that spells a number, a bool or a list of numbers, such as "-1.5e3", "nan", "True",
# "[1, 2]", "[[1. 2.] [3. 4.]]" or "(5,)". Its two lookaheads exclude "(5)", which is a spreadsheet's negative
# number, and "[1 ... 9]", which is an array that NumPy has abbreviated.
_NUMERIC_TEXT = re.compile(
    r"\s*([-+]?[\d.]+(e[-+]?\d+)?|true|false|nan|(?!\([^,\s]+\))[\[(](?!.*\.\.\.)[-+\d\s.,e\[\]()]*)\s*", re.I
)
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,[\de+-]+", re.I)  # Such as "0,5" or "1.234,5".
_VALUES_IF_ABSENT = {"TimeLimit.truncated": False}  # Gym wrote this key only at the time limit.
KEEP = "keep"  # With this as its codec, an import stores image files as they are.


class DataColumn(Protocol):
    """An array whose first axis is its rows. NumPy's arrays are columns, and so are h5py's and zarr's."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, followed by the shape of one row."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values. See `object_dtype_for` for text, ragged values and image files."""

    def __getitem__(self, rows: slice, /) -> Any:
        """Read consecutive rows, and return them as an array. The slice must have no step."""


@dataclass(frozen=True)
class LazyColumn:
    """A column whose rows come from `read(start, stop)`, which is never called for an empty range."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self.read(start, stop).reshape(stop - start, *self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def with_row_shape(self, shape: Sequence[int]) -> "LazyColumn":
        """Return a column of the same values, in which each row has that shape."""
        return LazyColumn((len(self), *shape), self.dtype, self.read)


@dataclass(frozen=True)
class NullableColumn(LazyColumn):
    """A column of a table, in which cells may be empty.

    `read` refuses an empty cell. `with_gaps(start, stop)` returns the rows with zeros for the empty ones, and
    a mask of the rows that were empty.
    """

    with_gaps: Callable[[int, int], tuple[Array, Mask]]

    def find_gaps(self) -> Mask:
        """Return which rows have an empty cell."""
        return np.concatenate([self.with_gaps(*rows)[1] for rows in blocks(0, len(self), row_bytes(self))])

    def allow_gaps(self, allowed: Mask) -> DataColumn:
        """Return a column that gives zeros for empty cells in the `allowed` rows, and refuses others."""

        def read(start: int, stop: int) -> Array:
            values, gaps = self.with_gaps(start, stop)
            refused = gaps & ~allowed[start:stop]
            if refused.any():
                row = start + int(refused.argmax())
                self.read(row, row + 1)  # It raises the error that names the cell.
            return values

        return LazyColumn(self.shape, self.dtype, read)


@dataclass(frozen=True)
class IncompleteColumn(LazyColumn):
    """An array that lacks chunks. They may be lost, or its writer may have left out chunks of zeros."""

    what_is_missing: str  # A message puts this after the array's name, as in "obs lacks 3 chunk files".


class DataTable(dict[str, Any]):
    """The columns of a table by their headings. `attrs` holds the metadata of the table's file."""

    attrs: Mapping[str, Any] = {}


@dataclass(frozen=True)
class NotAColumn:
    """Stands in a tree for a value that cannot be read as a column of numbers, and says why."""

    reason: str
    text: "DataColumn | None" = None  # If the value is text, which only some formats import, this reads it.

    def explain(self) -> str:
        """Return the reason. For text, read it to name the first cell that does not spell a number."""
        if self.text is not None:
            for first, block in iter_blocks(self.text):
                for row, cell in enumerate(block[:, 0], first + 1):
                    if cell and not _NUMERIC_TEXT.fullmatch(cell):
                        hint = "; is that a decimal comma?" if _DECIMAL_COMMA.fullmatch(cell) else ""
                        return f"row {row} holds the text {cell[:40]!r}{hint}"
        return self.reason


def is_numeric(value: Any) -> bool:
    """Return whether a value is a column of numbers or bools. A scalar is not."""
    return bool(getattr(value, "shape", None)) and value.dtype.kind in "biufc"


# Columns of text and ragged values


def object_dtype_for(field: Field) -> np.dtype[Any]:
    """Return the dtype of a column that has one object in each row: text, a ragged value or an image file.

    The dtype carries the field that will store those objects, and `field_of` returns it.
    """
    return np.dtype(object, metadata={"field": field})


def field_of(column: Any) -> Field | None:
    """Return the field that a column's dtype carries, or None if it carries none."""
    metadata = getattr(getattr(column, "dtype", None), "metadata", None) or {}
    return metadata.get("field")


def text_column(count: int, read: Callable[[int, int], Array]) -> LazyColumn:
    """Return a column of `count` strings, which `read(start, stop)` gives as an array of objects."""
    return LazyColumn((count,), object_dtype_for(Field((), str)), read)


def as_text(column: Any) -> DataColumn | None:
    """Return a library's array of strings as a column of text. Return None for anything else."""
    if len(getattr(column, "shape", ())) != 1:
        return None
    if hasattr(column, "asstr") and (column.dtype.metadata or {}).get("vlen") in (str, bytes):
        strings = column.asstr()  # These are HDF5's strings.
    elif column.dtype.kind in "UT" or field_of(column) == Field((), str):
        strings = column
    else:
        return None
    return text_column(column.shape[0], lambda start, stop: np.asarray(strings[start:stop]).astype(object))


def as_ragged(values: DataColumn, lengths: DataColumn, *, is_utf8: bool) -> DataColumn:
    """Return a ragged column. `values` has all rows' items end to end, and `lengths` each row's number.

    With `is_utf8`, the items are bytes, and the result is a column of the text that they spell.
    """
    edges = np.concatenate([[0], np.cumsum(lengths[:])])
    if edges.dtype.kind != "i" or (np.diff(edges) < 0).any() or edges[-1] != values.shape[0]:
        raise ValueError("the lengths of a ragged array do not add up to its values")

    def read(start: int, stop: int) -> Array:
        items = np.asarray(values[int(edges[start]) : int(edges[stop])])
        rows = np.split(items, edges[start + 1 : stop] - edges[start])
        return object_array([row.tobytes().decode() for row in rows] if is_utf8 else rows)

    field = Field((None, *values.shape[1:]), values.dtype)
    return LazyColumn((len(edges) - 1,), object_dtype_for(Field((), str) if is_utf8 else field), read)


# Reading and rearranging rows


def row_bytes(column: DataColumn) -> int:
    """Return the size of one row in memory."""
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def iter_blocks(column: DataColumn, start: int = 0) -> Iterator[tuple[int, Array]]:
    """Read a column from row `start` on. Yield the index of each block's first row, and the block as 2-D."""
    step = max(BLOCK_BYTES // max(row_bytes(column), 1), 1)
    for first in range(start, column.shape[0], step):
        block = column[first : first + step]
        yield first, block.reshape(len(block), -1)


def take_rows(column: DataColumn, ids: range | Ids) -> DataColumn:
    """Return a column of the rows with those numbers, in that order. A range must have the step 1."""

    def read(start: int, stop: int) -> Array:
        wanted = ids[start:stop]
        if isinstance(wanted, range):
            return np.asarray(column[wanted.start : wanted.stop])
        # Ascending rows that are at most 4 apart are read as one slice. That saves calls, and yet reads no
        # more than 4 times the rows that are wanted.
        gaps = np.diff(wanted)
        runs = np.split(wanted, np.flatnonzero((gaps < 1) | (gaps > 4)) + 1)
        return np.concatenate([column[int(run[0]) : int(run[-1]) + 1][run - run[0]] for run in runs])

    return LazyColumn((len(ids), *column.shape[1:]), column.dtype, read)


def choose_rows(mask: Mask, chosen: DataColumn, others: DataColumn) -> DataColumn:
    """Return a column with the rows of `chosen` where the mask is set, and elsewhere those of `others`."""
    condition = np.expand_dims(mask, tuple(range(1, len(others.shape))))
    dtype = np.result_type(chosen.dtype, others.dtype)
    return LazyColumn(others.shape, dtype, lambda a, b: np.where(condition[a:b], chosen[a:b], others[a:b]))


def join_columns(head: DataColumn, tail: DataColumn) -> DataColumn:
    """Return a column of the rows of `head`, followed by those of `tail`."""
    count = head.shape[0]

    def read(start: int, stop: int) -> Array:
        parts = [head[start:stop]] if start < count else []
        return np.concatenate([*parts, tail[max(start - count, 0) : max(stop - count, 0)]])

    return LazyColumn((count + tail.shape[0], *head.shape[1:]), np.result_type(head.dtype, tail.dtype), read)


def stack_columns(columns: Sequence[DataColumn]) -> DataColumn:
    """Stack the columns along a new second axis. A row counts as empty if it is empty in any of them."""

    def with_gaps(start: int, stop: int) -> tuple[Array, Mask]:
        values, gaps = zip(*(_read_with_gaps(column, start, stop) for column in columns), strict=True)
        return np.stack(values, 1), np.any(gaps, axis=0)

    shape = (columns[0].shape[0], len(columns), *columns[0].shape[1:])
    dtype = np.result_type(*{column.dtype for column in columns})
    return NullableColumn(shape, dtype, lambda a, b: np.stack([each[a:b] for each in columns], 1), with_gaps)


def _read_with_gaps(column: DataColumn, start: int, stop: int) -> tuple[Array, Mask]:
    if isinstance(column, NullableColumn):
        return column.with_gaps(start, stop)
    return column[start:stop], np.zeros(stop - start, bool)


def merge_first_axes(column: DataColumn) -> DataColumn:
    """Return the column with its first two axes reshaped into one."""
    count, width, *rest = column.shape

    def read(start: int, stop: int) -> Array:
        outer_stop = -(-stop // width)  # This divides and rounds up.
        block = np.asarray(column[start // width : outer_stop]).reshape(-1, *rest)
        return block[start % width :][: stop - start]

    return LazyColumn((count * width, *rest), column.dtype, read)


def column_in_file(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DataColumn:
    """Return a column over an array in C order that begins at `offset` in an open file.

    A compressed file can only seek backwards by starting again, so the rows that were read last are cached.
    """
    size = math.prod(shape[1:]) * dtype.itemsize
    cached_offset, cached = 0, b""

    def read(start: int, stop: int) -> Array:
        nonlocal cached_offset, cached
        first_byte = offset + start * size
        wanted_bytes = (stop - start) * size
        cached = cached[first_byte - cached_offset :] if cached_offset <= first_byte else b""
        cached_offset = first_byte
        if len(cached) < wanted_bytes:
            file.seek(first_byte + len(cached))
            cached += file.read(wanted_bytes - len(cached))
        if len(cached) < wanted_bytes:
            raise EOFError("an array ends early")
        return np.frombuffer(cached, dtype, wanted_bytes // dtype.itemsize)

    return LazyColumn(shape, dtype, read)


# From Python's containers to columns


def flatten_tree(tree: Mapping[Any, Any], prefix: Path = ()) -> dict[Path, Any]:
    """Return a tree's leaves by their paths. Lists of numbers, of arrays or of dicts become arrays.

    The tree may hold anything that a file can, so a leaf may also be a single value or `NotAColumn`.
    """
    leaves: dict[Path, Any] = {}
    for key, value in tree.items():
        path = (*prefix, key.decode("latin-1") if isinstance(key, bytes) else str(key))
        value = stack_values(value, len(path))
        if not isinstance(value, Mapping):
            leaves[path] = value
        elif len(path) < MAX_DEPTH - 1:
            leaves |= flatten_tree(value, path)
        else:
            leaves[path] = NotAColumn("nested too deep")
    return leaves


def group_by_key(items: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Turn a list of dicts into a dict of lists. A missing value is None, or is from `_VALUES_IF_ABSENT`."""
    keys = {key: None for item in items for key in item}
    return {key: [item.get(key, _VALUES_IF_ABSENT.get(key)) for item in items] for key in keys}


def stack_values(items: Any, depth: int = 0) -> Any:
    """Turn a list with a value for each step into an array, a dict of arrays, or `NotAColumn`.

    Integers among floats become floats. Anything but a list, a tuple or an array of objects is returned as
    it is.
    """
    if isinstance(items, np.ndarray) and items.dtype.hasobject:
        items = items.tolist()
    if not isinstance(items, (list, tuple)):
        return items
    if items and all(isinstance(item, Mapping) for item in items) and depth < MAX_DEPTH:
        return {key: stack_values(values, depth + 1) for key, values in group_by_key(items).items()}
    for row, item in enumerate(items, 1):
        if item is None:
            return NotAColumn(f"it holds None in row {row}")
    try:
        array = np.array(items)
    except ValueError:
        # A reset may give the shape (1, n) where a step gives (n,).
        try:
            array = np.array([np.squeeze(item) for item in items])
        except ValueError:
            return NotAColumn("its shape varies")
    if array.dtype.hasobject:
        odd = next((item for item in array.flat if not isinstance(item, (int, float, np.generic))), None)
        return NotAColumn("not numbers" if isinstance(odd, (dict, list)) else f"it holds {odd!r:.50}")
    return array


# Columns in which each row holds the bytes of a JPEG or PNG file


def _holds_image_files(column: Any) -> bool:
    """Return whether the column's first row is an image file. Rows may be padded to one length."""
    if not getattr(column, "shape", None) or not column.shape[0]:
        return False
    if not (column.dtype.hasobject or (column.dtype == np.uint8 and len(column.shape) == 2)):
        return False
    first = column[:1][0]
    head = bytes(first[:10]) if isinstance(first, bytes) or getattr(first, "dtype", None) == np.uint8 else b""
    # These are the signatures of PNG and of JPEG, whose first marker has a code from 0xC0 up.
    return head.startswith(b"\x89PNG\r\n") or (head.startswith(b"\xff\xd8\xff") and head[3:4] >= b"\xc0")


def as_images(column: Any, codec: Any) -> Any:
    """Turn a column of JPEG or PNG files into a column of decoded images. Return anything else as it is.

    The files stay encoded if `codec`, which the user has asked for, is "keep" or is the files' own format.
    """
    if field_of(column) or not _holds_image_files(column):
        return column
    with importing(), needing("pillow", "decoding images"):
        from PIL import Image

    def read_pixels(start: int, stop: int) -> Array:
        files = (io.BytesIO(bytes(row)) for row in column[start:stop])
        return np.stack([np.asarray(Image.open(file, formats=["JPEG", "PNG"])) for file in files])

    def read_files(start: int, stop: int) -> Array:
        # Rows may be padded with zeros. Neither JPEG nor PNG ends in one.
        return object_array([bytes(row).rstrip(b"\0") for row in column[start:stop]])

    first = read_pixels(0, 1)[0]
    file_codec = "png" if bytes(column[:1][0][:1]) == b"\x89" else "jpeg"
    if codec != KEEP and not str(codec).startswith(file_codec):
        return LazyColumn((column.shape[0], *first.shape), first.dtype, read_pixels)
    field = Field(first.shape, first.dtype, codec=file_codec if codec == KEEP else codec)
    return LazyColumn(column.shape[:1], object_dtype_for(field), read_files)
