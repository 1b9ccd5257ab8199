"""Arrays that are read a few rows at a time."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import MAX_DEPTH, Path

BLOCK_BYTES = 8 << 20
_NUMBERS = re.compile(
    r"\s*([-+]?[\d.]+(e[-+]?\d+)?|true|false|nan|(?!\([^,\s]+\))[\[(](?!.*\.\.\.)[-+\d\s.,e\[\]()]*)\s*", re.I
)
_ABSENT = {"TimeLimit.truncated": False}  # Gym wrote it only at the time limit.


class DataColumn(Protocol):
    """An ndarray is one, and so are the arrays of h5py and zarr."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, take_rows: slice, /) -> Any: ...


DataColumns = dict[Path, DataColumn]


@dataclass(frozen=True)
class LazyColumn:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]

    def __getitem__(self, take_rows: slice) -> Array:
        start, stop, _ = take_rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self.read(start, stop).reshape(stop - start, *self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)


@dataclass(frozen=True)
class NullableColumn(LazyColumn):
    """A column of a table. `read` refuses an empty cell; `with_gaps` gives zeros, and says in which rows."""

    with_gaps: Callable[[int, int], tuple[Array, Mask]]


@dataclass(frozen=True)
class IncompleteColumn(LazyColumn):
    """An array that lacks parts. They may be lost, or its writer may have left out what is all zeros."""

    lack: str


class DataTable(dict[str, Any]):
    """Columns by their headings."""

    attrs: Mapping[str, Any] = {}


@dataclass(frozen=True)
class NotAColumn:
    """Stands in a tree for what cannot be a column."""

    reason: str
    text: "DataColumn | None" = None  # If it is text, which only some formats take.

    def explain(self) -> str:
        """It reads the text, to name a cell that keeps it from being numbers."""
        for first, block in iter_blocks(self.text) if self.text is not None else ():
            for row, cell in enumerate(block[:, 0], first + 1):
                if cell and not _NUMBERS.fullmatch(cell):
                    hint = "; is that a decimal comma?" * bool(
                        re.fullmatch(r"[-+]?[\d.]+,[\de+-]+", cell, re.I)
                    )
                    return f"row {row} holds the text {cell[:40]!r}{hint}"
        return self.reason


def is_numeric(value: Any) -> bool:
    return bool(getattr(value, "shape", None)) and value.dtype.kind in "biufc"


def object_dtype_for(field: Field) -> np.dtype[Any]:
    """Of a column with an object a row: text, a ragged value or an image file. It names their field."""
    return np.dtype(object, metadata={"field": field})


def field_of(column: Any) -> Field | None:
    return (getattr(getattr(column, "dtype", None), "metadata", None) or {}).get("field")


def as_text(column: Any) -> DataColumn | None:
    """None unless it is one."""
    if len(getattr(column, "shape", ())) != 1:
        return None
    if hasattr(column, "asstr") and (column.dtype.metadata or {}).get("vlen") in (str, bytes):  # HDF5's.
        strings = column.asstr()
    elif column.dtype.kind in "UT" or field_of(column) == Field((), str):
        strings = column
    else:
        return None
    return LazyColumn(
        column.shape, object_dtype_for(Field((), str)), lambda a, b: np.asarray(strings[a:b]).astype(object)
    )


def as_ragged(values: DataColumn, lengths: DataColumn) -> DataColumn:
    """From all rows' items end to end, and how many each row has."""
    edges = np.concatenate([[0], np.cumsum(lengths[:])])
    if edges.dtype.kind != "i" or (np.diff(edges) < 0).any() or edges[-1] != values.shape[0]:
        raise ValueError("the lengths of a ragged array do not add up to its values")

    def read(start: int, stop: int) -> Array:
        items = np.asarray(values[int(edges[start]) : int(edges[stop])])
        return object_array(np.split(items, edges[start + 1 : stop] - edges[start]))

    return LazyColumn(
        (len(edges) - 1,), object_dtype_for(Field((None, *values.shape[1:]), values.dtype)), read
    )


def decode_utf8(ragged: DataColumn) -> DataColumn:
    """The text that a column of ragged bytes holds."""

    def read(start: int, stop: int) -> Array:
        return object_array([cell.tobytes().decode() for cell in ragged[start:stop]])

    return LazyColumn(ragged.shape, object_dtype_for(Field((), str)), read)


def row_bytes(column: DataColumn) -> int:
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def iter_blocks(column: DataColumn, start: int = 0) -> Iterator[tuple[int, Array]]:
    """(first row, the rows with one axis for all their elements)."""
    step = max(BLOCK_BYTES // max(row_bytes(column), 1), 1)
    for first in range(start, column.shape[0], step):
        block = column[first : first + step]
        yield first, block.reshape(len(block), -1)


def take_rows(column: DataColumn, ids: range | Ids) -> DataColumn:
    """Those rows, in that order."""

    def read(start: int, stop: int) -> Array:
        wanted = ids[start:stop]
        if isinstance(wanted, range):
            return np.asarray(column[wanted.start : wanted.stop])
        gaps = np.diff(wanted)
        runs = np.split(wanted, np.flatnonzero((gaps < 1) | (gaps > 4)) + 1)
        return np.concatenate([column[int(run[0]) : int(run[-1]) + 1][run - run[0]] for run in runs])

    return LazyColumn((len(ids), *column.shape[1:]), column.dtype, read)


def ring_order(oldest: int, size: int) -> Ids:
    """The places of a full ring, oldest first."""
    return np.roll(np.arange(size), -oldest)


def take_index(column: DataColumn, index: int, axis: int) -> DataColumn:
    """What lies at one index of the first or the second axis."""
    if axis == 0:
        return LazyColumn(column.shape[1:], column.dtype, lambda a, b: column[index : index + 1][0, a:b])
    shape = (column.shape[0], *column.shape[2:])
    return LazyColumn(shape, column.dtype, lambda a, b: column[a:b][:, index])


def join_columns(head: DataColumn, tail: DataColumn) -> DataColumn:
    count = head.shape[0]

    def read(start: int, stop: int) -> Array:
        parts = [head[start:stop]] if start < count else []
        return np.concatenate([*parts, tail[max(start - count, 0) : max(stop - count, 0)]])

    return LazyColumn((count + tail.shape[0], *head.shape[1:]), np.result_type(head.dtype, tail.dtype), read)


def column_in_file(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DataColumn:
    """A C array in a file. A compressed file seeks back by starting again, so the last rows read are kept."""
    size = math.prod(shape[1:]) * dtype.itemsize
    kept_from, kept = 0, b""

    def read(start: int, stop: int) -> Array:
        nonlocal kept_from, kept
        first, wanted = offset + start * size, (stop - start) * size
        kept = kept[first - kept_from :] if kept_from <= first else b""
        kept_from = first
        if len(kept) < wanted:
            file.seek(first + len(kept))
            kept += file.read(wanted - len(kept))
        if len(kept) < wanted:
            raise EOFError("an array ends early")
        return np.frombuffer(kept, dtype, wanted // dtype.itemsize)

    return LazyColumn(shape, dtype, read)


def flatten_tree(tree: Mapping[Any, Any], prefix: Path = ()) -> dict[Path, Any]:
    """Like `flatten`, for what any file may hold. Lists of numbers, arrays or dicts become arrays."""
    found: dict[Path, Any] = {}
    for key, value in tree.items():
        path = (*prefix, key.decode("latin-1") if isinstance(key, bytes) else str(key))
        if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            value = stack_values(value.tolist() if isinstance(value, np.ndarray) else value, len(path))
        if not isinstance(value, Mapping):
            found[path] = value
        elif len(path) < MAX_DEPTH - 1:
            found |= flatten_tree(value, path)
        else:
            found[path] = NotAColumn("nested too deep")
    return found


def group_by_key(items: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    keys = {key: None for item in items for key in item}
    return {key: [item.get(key, _ABSENT.get(key)) for item in items] for key in keys}


def stack_values(items: Any, depth: int = 0) -> Any:
    """One value a step as an array, or as a dict of them. Integers among floats become floats."""
    if not isinstance(items, (list, tuple)):
        return items
    if items and all(isinstance(item, Mapping) for item in items) and depth < MAX_DEPTH:
        return {key: stack_values(values, depth + 1) for key, values in group_by_key(items).items()}
    if (gap := next((row for row, item in enumerate(items, 1) if item is None), None)) is not None:
        return NotAColumn(f"it holds None in row {gap}")
    try:
        array = np.array(items)
    except ValueError:
        # A reset may give (1, n) where a step gives (n,).
        try:
            array = np.array([np.squeeze(item) for item in items])
        except ValueError:
            return NotAColumn("its shape varies")
    if array.dtype.hasobject:
        odd = next((item for item in array.flat if not isinstance(item, (int, float, np.generic))), None)
        return NotAColumn(f"it holds {odd!r:.50}" if not isinstance(odd, (dict, list)) else "not numbers")
    return array


def merge_first_axes(column: DataColumn) -> DataColumn:
    """With its first two axes as one."""
    count, width, *rest = column.shape

    def read(start: int, stop: int) -> Array:
        block = np.asarray(column[start // width : -(-stop // width)]).reshape(-1, *rest)
        return block[start % width :][: stop - start]

    return LazyColumn((count * width, *rest), column.dtype, read)
