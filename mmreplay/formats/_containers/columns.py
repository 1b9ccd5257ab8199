"""Columns: arrays that are read a few rows at a time, so that a data set need not fit in memory.

Most functions here return a new column that reads from another one, and read nothing until that is sliced.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, Mask

# This matches text that spells a number, a bool or a list of numbers, such as "-1.5e3", "nan", "True",
# "[1, 2]", "[[1. 2.] [3. 4.]]" or "(5,)". Its two lookaheads exclude "(5)", which is a spreadsheet's negative
# number, and "[1 ... 9]", which is an array that NumPy has abbreviated.
_NUMERIC_TEXT = re.compile(
    r"\s*+([-+]?(\d++\.?\d*+|\.\d++)(e[-+]?\d+)?|true|false|nan"
    r"|(?!\([^,\s]+\))[\[(](?!.*\.\.\.)[-+\d\s.,e\[\]()]*+)\s*",
    re.I,
)
# This also matches numbers that cannot be read, such as "0,5", "1 000", "(5)", "5%" or "['1', '2']".
_MEANT_AS_NUMBERS = re.compile(
    r"""(?=\D*\d)([-\u2212+\d\s.,e%$\[\]()'"]|(np\.)?\w{1,12}\(|dtype=\w{1,12})*+"""
)
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,[\de+-]+", re.I)  # Such as "0,5" or "1.234,5".
_JUDGED_ROWS = 1000
_TEXT = Field((), str)
_MOST_OBJECT_ROWS = 128  # The size of text, ragged values and image files is not known before they are read.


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
    """A column of a table or from a list, in which cells may be empty.

    `read` refuses an empty cell, except among text. `with_gaps(start, stop)` returns the rows with zeros for
    the empty ones, and a mask of those. `cells(start, stop)` returns Python's values, whatever their shapes.
    """

    with_gaps: Callable[[int, int], tuple[Array, Mask]]
    cells: Callable[[int, int], Any]

    def find_gaps(self) -> Mask:
        """Return which rows have an empty cell."""
        step = block_rows(self)
        stops = ((start, min(start + step, len(self))) for start in range(0, len(self), step))
        return np.concatenate([self.with_gaps(*rows)[1] for rows in stops])


@dataclass(frozen=True)
class IncompleteColumn(LazyColumn):
    """An array that lacks chunks. They may be lost, or its writer may have left out chunks of zeros."""

    what_is_missing: str  # A message puts this after the array's name, as in "obs lacks 3 chunk files".


class DataTable(dict[str, Any]):
    """The columns of a table by their headings. `attrs` holds the metadata of the table's file."""

    attrs: Mapping[str, Any] = {}


@dataclass(frozen=True)
class NotAColumn:
    """Stands in a tree for a value that cannot be stored, and says why."""

    reason: str
    nullable: NullableColumn | None = None  # It is set if the only fault is that some values are None.
    cells: LazyColumn | None = None  # For a table's column, this gives Python's values all the same.


def with_zeros(value: Any) -> Any:
    """Return a column that gives zeros where this one has empty cells. Return anything else as it is."""
    column = getattr(value, "nullable", None) or value
    if not isinstance(column, NullableColumn):
        return value
    return LazyColumn(column.shape, column.dtype, lambda start, stop: column.with_gaps(start, stop)[0])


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


def is_text(column: Any) -> bool:
    """Return whether a value is a column of text."""
    return field_of(column) == _TEXT


def text_column(count: int, read: Callable[[int, int], Array]) -> LazyColumn:
    """Return a column of `count` strings, which `read(start, stop)` gives as an array of objects."""
    return LazyColumn((count,), object_dtype_for(_TEXT), read)


def as_text(column: Any) -> Any:
    """Turn a library's array of strings into a column of text. Return anything else as it is."""
    if len(getattr(column, "shape", ())) != 1 or field_of(column):
        return column
    if column.dtype.kind not in "SUT" and (column.dtype.metadata or {}).get("vlen") not in (str, bytes):
        return column

    def read(start: int, stop: int) -> Array:
        cells = column[start:stop].tolist()
        return object_array([cell.decode() if isinstance(cell, bytes) else cell for cell in cells])

    try:
        read(0, _MOST_OBJECT_ROWS)
    except UnicodeDecodeError:
        return column
    return text_column(column.shape[0], read)


def find_stray_text(column: DataColumn) -> str | None:
    """If a column of text seems meant as numbers, name the first cell that is none. Else return None."""
    head = [cell for cell in column[:_JUDGED_ROWS] if cell]
    like_numbers = [_NUMERIC_TEXT.fullmatch(cell) or _MEANT_AS_NUMBERS.fullmatch(cell) for cell in head]
    if not head or 2 * sum(map(bool, like_numbers)) < len(head):
        return None
    for first, block in iter_blocks(column):
        for row, cell in enumerate(block[:, 0], first + 1):
            if cell and not _NUMERIC_TEXT.fullmatch(cell):
                hint = "; is that a decimal comma?" if _DECIMAL_COMMA.fullmatch(cell) else ""
                return f"row {row} holds the text {cell[:40]!r}{hint}"
    return None


def column_of_cells(cells: Sequence[Any] | LazyColumn, field: Field) -> NullableColumn:
    """Return a column of Python's values, any of which may be None, as the values of that field."""
    holds_text, is_fixed = field == _TEXT, field.form.has_fixed_shape
    shape = [-1 if size is None else size for size in field.shape]
    empty = "" if holds_text else np.zeros([max(size, 0) for size in shape], field.dtype)

    def with_gaps(start: int, stop: int) -> tuple[Array, Mask]:
        block = cells[start:stop]
        rows = [empty if cell is None else cell for cell in block]
        if not holds_text:
            rows = [np.asarray(row, field.dtype).reshape(shape) for row in rows]
        return np.array(rows) if is_fixed else object_array(rows), np.array([cell is None for cell in block])

    def read(start: int, stop: int) -> Array:
        values, gaps = with_gaps(start, stop)
        if gaps.any() and not holds_text:
            raise ValueError(f"row {start + gaps.argmax() + 1} of a column is empty")
        return values

    form = ((len(cells), *shape), field.dtype) if is_fixed else ((len(cells),), object_dtype_for(field))
    return NullableColumn(*form, read, with_gaps, lambda start, stop: list(cells[start:stop]))


def as_ragged_rows(column: DataColumn) -> NullableColumn:
    """Return a column whose rows' first axis may vary in length."""
    read = column.cells if isinstance(column, NullableColumn) else lambda start, stop: column[start:stop]
    cells = LazyColumn(column.shape[:1], np.dtype(object), lambda a, b: object_array(list(read(a, b))))
    return column_of_cells(cells, Field((None, *column.shape[2:]), column.dtype))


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
    return LazyColumn((len(edges) - 1,), object_dtype_for(_TEXT if is_utf8 else field), read)


# Reading and rearranging rows


def row_bytes(column: DataColumn) -> int:
    """Return the size of one row in memory."""
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def block_rows(column: DataColumn) -> int:
    """Return how many rows to read at a time."""
    rows = max(BLOCK_BYTES // max(row_bytes(column), 1), 1)
    return min(rows, _MOST_OBJECT_ROWS) if column.dtype.hasobject else rows


def iter_blocks(column: DataColumn, start: int = 0) -> Iterator[tuple[int, Array]]:
    """Read a column from row `start` on. Yield the index of each block's first row, and the block as 2-D."""
    step = block_rows(column)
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
    dtype = others.dtype if others.dtype.hasobject else np.result_type(chosen.dtype, others.dtype)
    return LazyColumn(others.shape, dtype, lambda a, b: np.where(condition[a:b], chosen[a:b], others[a:b]))


def join_columns(head: DataColumn, tail: DataColumn) -> DataColumn:
    """Return a column of the rows of `head`, followed by those of `tail`."""
    count = head.shape[0]

    def read(start: int, stop: int) -> Array:
        parts = [head[start:stop]] if start < count else []
        return np.concatenate([*parts, tail[max(start - count, 0) : max(stop - count, 0)]])

    return LazyColumn((count + tail.shape[0], *head.shape[1:]), np.result_type(head.dtype, tail.dtype), read)


def stack_columns(columns: Sequence[DataColumn]) -> DataColumn:
    """Stack columns of one shape along a new second axis, or else join their flattened rows into a vector.

    A row counts as empty if it is empty in any of them.
    """
    are_alike = len({column.shape for column in columns}) == 1
    width = sum(math.prod(column.shape[1:]) for column in columns)
    shape = (columns[0].shape[0], *((len(columns), *columns[0].shape[1:]) if are_alike else (width,)))

    def join(blocks: Sequence[Array]) -> Array:
        return np.concatenate([block.reshape(len(block), -1) for block in blocks], 1).reshape(-1, *shape[1:])

    def with_gaps(start: int, stop: int) -> tuple[Array, Mask]:
        values, gaps = zip(*(_read_with_gaps(column, start, stop) for column in columns), strict=True)
        return join(values), np.any(gaps, axis=0)

    def read(start: int, stop: int) -> Array:
        return join([column[start:stop] for column in columns])

    dtype = np.result_type(*{column.dtype for column in columns})
    return NullableColumn(shape, dtype, read, with_gaps, lambda start, stop: read(start, stop).tolist())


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
