"""Reading the tables in Parquet and Arrow files, a few rows at a time.

A *page* is a run of one column's rows as an Arrow array, together with the number of its first row.
"""

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, Mask
from mmreplay._util.imports import needing
from mmreplay._util.trees import MAX_DEPTH, Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    DataTable,
    LazyColumn,
    NotAColumn,
    NullableColumn,
    column_of_cells,
    object_dtype_for,
)
from mmreplay.formats._containers.scratch import ScratchFolder
from mmreplay.formats._refusals import RefusalError, UnevenListsError, leaving_out

with needing("pyarrow", "Parquet, Arrow or a table of text"):
    import pyarrow as pa
    from pyarrow import parquet

MAX_COLUMNS = 20_000
_MAX_PAGE_ROWS = 1 << 16

_Pages = Iterator[tuple[int, Any]]
_PagesFrom = Callable[[int, int], _Pages]  # It takes a column's index, and the first row that is needed.
_ReadRows = Callable[[int, int], Any]  # It returns a column's rows from start to stop as an Arrow array.
_Columns = Sequence[tuple[Any, _ReadRows]]


class ArrowTable(DataTable):
    """An Arrow table as a tree. Structs nest, lists become axes, and bytes become a column of objects."""

    def __init__(self, columns: _Columns, count: int, where: str, path: Path = ()) -> None:
        """`columns` has each column's Arrow field and reading function. `path` leads to a struct."""
        if len(columns) > MAX_COLUMNS or len(path) > MAX_DEPTH:
            raise FormatError(f"{where} has over {MAX_COLUMNS} columns, or is nested over {MAX_DEPTH} deep")
        super().__init__({field.name: _as_node(field, count, read, where, path) for field, read in columns})
        if len(self) < len(columns):
            raise FormatError(f"{where} has two columns of one name")
        self.count, self._where, self._path = count, where, path
        self._columns = {field.name: (field, read) for field, read in columns}

    def list_lengths(self, name: str) -> Ids | None:
        """Return the length of the list in each row of a column, or None if it is no column of lists."""
        if name not in self._columns or not _is_list(self._columns[name][0].type):
            return None
        pages = _growing_pages(self._columns[name][1], self.count)
        return np.concatenate([[0], *(page.value_lengths().fill_null(0) for _, page in pages)])[1:]

    def row(self, number: int) -> DataTable:
        """Return one row as a table of its own, in which each of the row's lists is a column."""
        table = DataTable()
        where = f"{self._where}, row {number + 1}"
        for name, (field, read) in self._columns.items():
            node = self.get(name)
            if isinstance(node, ArrowTable):
                table[name] = node.row(number)
            elif _is_list(field.type):
                table[name] = _array_as_node(name, read(number, number + 1).flatten(), where, self._path)
            else:
                table[name] = read(number, number + 1)[0].as_py()
        return table

    def ragged(self, name: str) -> LazyColumn:
        """Return a column of lists as a ragged column. The lists' items must have a fixed size."""
        field, read = self._columns[name]
        item_type = field.type.value_type
        item_shape: tuple[int, ...] = ()
        while _is_list(item_type):
            item_shape += (item_type.list_size,)
            item_type = item_type.value_type

        def read_ragged(start: int, stop: int) -> Array:
            values = read(start, stop)
            items = _to_numpy(values.flatten(), item_shape)
            return object_array(np.split(items, np.cumsum(values.value_lengths())[:-1]))

        dtype = object_dtype_for(Field((None, *item_shape), item_type.to_pandas_dtype()))
        return LazyColumn((self.count,), dtype, read_ragged)


def open_lz4(content: bytes) -> IO[bytes]:
    """Return a file that gives the decompressed content of an LZ4 frame."""
    return io.BufferedReader(pa.input_stream(pa.py_buffer(content), compression="lz4"))


# Opening files


def open_tree(file: IO[bytes], kind: str, where: str, scratch: ScratchFolder) -> ArrowTable:
    """Open a file of the kind "Parquet", "Arrow" or "an Arrow stream"."""
    if kind == "Parquet":
        return _open_parquet(file, where)
    is_large = file.seek(0, os.SEEK_END) > 4 * BLOCK_BYTES
    file.seek(0)
    reader = pa.ipc.open_file(file) if kind == "Arrow" else pa.ipc.open_stream(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if kind == "Arrow" else reader
    if not is_large:
        whole = pa.Table.from_batches(batches, reader.schema)

        def one_page(index: int, start: int) -> _Pages:
            yield 0, whole.column(index).combine_chunks()

        return _table_of_pages(whole.schema, one_page, len(whole), where)
    # A large file is copied to Parquet, which can be read a column at a time but holds no empty struct.
    names = [field.name for field in reader.schema if "struct<>" not in str(field.type)]
    schema = reader.schema.empty_table().select(names).schema
    path = scratch.path()
    with parquet.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for batch in batches:
            writer.write_batch(batch.select(names))
    return _open_parquet(path, where)


def _open_parquet(file: IO[bytes] | str, where: str) -> ArrowTable:
    reader = parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    groups = [reader.metadata.row_group(i) for i in range(reader.num_row_groups)]
    edges = np.cumsum([0, *(group.num_rows for group in groups)])
    # A row's size is estimated from the number of values too, since values that repeat take next to no room.
    value_count = sum(group.column(i).num_values for group in groups[:1] for i in range(group.num_columns))
    row_bytes = max(8 * value_count, groups[0].total_byte_size) / max(edges[1], 1) if groups else 1
    page_rows = int(min(max(BLOCK_BYTES // max(row_bytes, 1), 1), _MAX_PAGE_ROWS))
    schema = reader.schema_arrow

    def pages_from(index: int, start: int) -> _Pages:
        name = schema.field(index).name
        for group in range(int(edges.searchsorted(start, "right")) - 1, len(groups)):
            first = int(edges[group])
            for batch in reader.iter_batches(page_rows, [group], [name], use_threads=False):
                yield first, batch[name]
                first += len(batch)

    return _table_of_pages(schema, pages_from, int(edges[-1]), where)


def _table_of_pages(schema: Any, pages_from: _PagesFrom, count: int, where: str) -> ArrowTable:
    """Return a table. `pages_from(index, start)` yields a column's pages, from row `start` or earlier."""
    columns = [(field, _PageReader(partial(pages_from, i)).read) for i, field in enumerate(schema)]
    table = ArrowTable(columns, count, where)
    metadata = schema.metadata or {}
    table.attrs = {key.decode("latin-1"): text.decode("latin-1") for key, text in metadata.items()}
    return table


class _PageReader:
    """Reads any rows of a column whose pages only come in order.

    It caches the pages that it needed last, and one before them. For earlier rows, it has to start again.
    """

    def __init__(self, pages_from: Callable[[int], _Pages]) -> None:
        self._pages_from = pages_from
        self._pages: _Pages = iter(())
        self._cached: list[tuple[int, Any]] = []

    def read(self, start: int, stop: int) -> Any:
        cached = self._cached
        if not cached or start < cached[0][0]:
            self._pages = self._pages_from(start)
            cached.clear()
        while not cached or cached[-1][0] + len(cached[-1][1]) < stop:
            page = next(self._pages, None)
            if page is None:
                raise EOFError("a column ends early")
            cached.append(page)
            while len(cached) > 2 and cached[2][0] <= start:
                del cached[0]
        pieces = [
            rows[max(start - first, 0) : stop - first]
            for first, rows in cached
            if first < stop and first + len(rows) > start
        ]
        values = pa.concat_arrays(pieces) if len(pieces) > 1 else pieces[0]
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        return getattr(values, "storage", values)  # An extension type has its values in `storage`.


def _growing_pages(read: _ReadRows, count: int) -> _Pages:
    """Yield a whole column in pages that begin small, since the first row is often all that is needed."""
    first, rows = 0, 1
    while first < count:
        page = read(first, min(first + rows, count))
        yield first, page
        first += rows
        rows = min(2 * rows, max(BLOCK_BYTES * rows // max(page.nbytes, 1), 1), _MAX_PAGE_ROWS)


# From Arrow's types to columns


def _plain_type(arrow_type: Any) -> Any:
    """Return the type of the values behind a dictionary type or an extension type."""
    if pa.types.is_dictionary(arrow_type):
        return arrow_type.value_type
    return getattr(arrow_type, "storage_type", arrow_type)


def _is_list(arrow_type: Any) -> bool:
    return isinstance(_plain_type(arrow_type), (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _as_node(field: Any, count: int, read: _ReadRows, where: str, path: Path) -> Any:
    """Return what stands for an Arrow column in a tree: a table, a column or `NotAColumn`."""
    if not count:
        return NotAColumn("no rows")
    kind = _plain_type(field.type)
    if pa.types.is_struct(kind):
        parts = [(part, lambda a, b, i=i: read(a, b).flatten()[i]) for i, part in enumerate(kind)]
        return ArrowTable(parts, count, where, (*path, field.name))
    cells = LazyColumn((count,), np.dtype(object), lambda a, b: object_array(read(a, b).to_pylist()))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return LazyColumn((count,), np.dtype(object), lambda a, b: read(a, b).to_numpy(zero_copy_only=False))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return column_of_cells(cells, Field((), str))
    axes = 0
    while _is_list(kind):
        kind = _plain_type(_plain_type(kind).value_type)
        axes += 1
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        first = next((f"row {row} holds {c!r:.40}" for row, c in enumerate(cells[:100], 1) if c), "it holds")
        return NotAColumn(f"{first}: a list of text, or of numbers in quotes", cells=cells)
    if not (pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return NotAColumn("it is empty" if pa.types.is_null(kind) else "not numbers", cells=cells)
    list_shape = _first_list_shape(read, count, axes) if axes else ()
    if list_shape is None:
        return NotAColumn("it is empty", cells=cells)
    name = "/".join((*path, field.name))
    return _numeric_column(field, name, cells, read, where, list_shape, np.dtype(kind.to_pandas_dtype()))


def _array_as_node(name: str, values: Any, where: str, path: Path) -> Any:
    """Call `_as_node` for an Arrow array that is in memory."""
    return _as_node(pa.field(name, values.type), len(values), lambda a, b: values[a:b], where, path)


def _numeric_column(
    field: Any,
    name: str,
    cells: LazyColumn,
    read: _ReadRows,
    where: str,
    list_shape: tuple[int, ...],
    dtype: Any,
) -> NullableColumn:
    """Return a column of numbers, in each row of which the nested lists must have the shape `list_shape`."""
    # Minari flattens the arrays in its infos, and states their shape in the field's metadata.
    stated = tuple(int(size) for size in (field.metadata or {}).get(b"shape", b"0").split(b",") if size)
    row_shape = stated if math.prod(stated) == math.prod(list_shape) else list_shape

    def read_with_gaps(start: int, stop: int) -> tuple[Array, Mask]:
        values = read(start, stop)
        try:
            return _to_numpy(values, list_shape).reshape(-1, *row_shape), np.zeros(stop - start, bool)
        except ValueError:
            gaps, is_uneven = _find_faulty_rows(values, list_shape)
        if is_uneven.any():
            row = start + is_uneven.argmax() + 1
            cause = f"the list in row {row} of {name!r} in {where} lacks the shape {list_shape} of the first"
            raise UnevenListsError(cause, leaving_out(name))
        array = np.zeros((stop - start, *row_shape), dtype)
        array[~gaps] = _to_numpy(values.filter(pa.array(~gaps)), list_shape).reshape(-1, *row_shape)
        return array, gaps

    def read_without_gaps(start: int, stop: int) -> Array:
        array, gaps = read_with_gaps(start, stop)
        if gaps.any():
            cause = f"the column {name!r} in {where} is empty in row {start + gaps.argmax() + 1}"
            raise RefusalError(cause, leaving_out(name))
        return array

    return NullableColumn((len(cells), *row_shape), dtype, read_without_gaps, read_with_gaps, cells.read)


def _first_list_shape(read: _ReadRows, count: int, axes: int) -> tuple[int, ...] | None:
    """Return the shape of the nested lists in the first row that is not empty, or None if all rows are."""
    for _, values in _growing_pages(read, count):
        shape: list[int] = []
        for _ in range(axes):
            size = next(filter(None, values.value_lengths().to_pylist()), 0)
            if not size:
                break
            shape.append(size)
            values = values.flatten()[:size]
        else:
            return tuple(shape)
    return None


def _to_numpy(values: Any, shape: tuple[int, ...]) -> Array:
    """Convert rows of nested lists to an array. Raise `ValueError` if one is empty or of another shape."""
    for size in shape:
        if values.null_count or (values.value_lengths().to_numpy() != size).any():
            raise ValueError("the rows of a column differ in length")
        values = values.flatten()
    if values.null_count:
        raise ValueError("a column has empty cells")
    array: Array = values.to_numpy(zero_copy_only=False)
    return array.reshape(-1, *shape)


def _find_faulty_rows(values: Any, shape: tuple[int, ...]) -> tuple[Mask, Mask]:
    """Return two masks: the rows with a null or an empty list, and those with a list of a wrong length."""
    gaps, is_uneven = np.zeros((2, len(values)), bool)
    owners = np.arange(len(values))  # This is the row that each of `values` belongs to.
    for size in shape:
        lengths = values.value_lengths().fill_null(0).to_numpy()
        gaps[owners[lengths == 0]] = True
        is_uneven[owners[(lengths != size) & (lengths != 0)]] = True
        owners, values = np.repeat(owners, lengths), values.flatten()
    gaps[owners[values.is_null().to_numpy(zero_copy_only=False)]] = True
    return gaps, is_uneven
