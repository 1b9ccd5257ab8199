"""Tables in Parquet and Arrow files, read a few rows at a time."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.imports import needing
from mmreplay._util.trees import MAX_DEPTH
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    BLOCK_BYTES,
    DataTable,
    LazyColumn,
    NotAColumn,
    NullableColumn,
    object_dtype_for,
)
from mmreplay.formats._containers.scratch import ScratchFolder

with needing("pyarrow", "Parquet, Arrow or a table of text"):
    import pyarrow as pa
    from pyarrow import parquet

MAX_COLUMNS = 20_000

_Read = Callable[[int, int], Any]


class ArrowTable(DataTable):
    """Structs nest, lists become axes, and bytes become a column of objects."""

    def __init__(self, columns: list[tuple[Any, _Read]], count: int, where: str, depth: int = 0) -> None:
        if len(columns) > MAX_COLUMNS or depth > MAX_DEPTH:
            raise FormatError(f"{where} has over {MAX_COLUMNS} columns, or is nested over {MAX_DEPTH} deep")
        super().__init__({field.name: _node(field, count, read, where, depth) for field, read in columns})
        if len(self) < len(columns):
            raise FormatError(f"{where} has two columns of one name")
        self.count, self._where, self._depth = count, where, depth
        self._columns = {field.name: (field, read) for field, read in columns}

    def list_lengths(self, name: str) -> Ids | None:
        """Of each row's list. None if it is no column of lists."""
        if name not in self._columns or not _is_list(self._columns[name][0].type):
            return None
        pages = _pages(self._columns[name][1], self.count)
        return np.concatenate([[0], *(page.value_lengths().fill_null(0) for _, page in pages)])[1:]

    def row(self, number: int) -> DataTable:
        """One row, whose lists are the columns."""
        tree, where = DataTable(), f"{self._where}, row {number + 1}"
        for name, (field, read) in self._columns.items():
            if isinstance(inner := self.get(name), ArrowTable):
                tree[name] = inner.row(number)
            elif _is_list(field.type):
                items = read(number, number + 1).flatten()
                tree[name] = _node(
                    pa.field(name, items.type), len(items), partial(_sliced, items), where, self._depth + 1
                )
            else:
                tree[name] = read(number, number + 1)[0].as_py()
        return tree

    def ragged(self, name: str) -> LazyColumn:
        """Of a column whose lists have items of one fixed size."""
        field, read = self._columns[name]
        kind, shape = field.type.value_type, list[int]()
        while _is_list(kind):
            kind, shape = kind.value_type, [*shape, kind.list_size]

        def cells(start: int, stop: int) -> Array:
            values = read(start, stop)
            items = _array(values.flatten(), tuple(shape))
            return object_array(np.split(items, np.cumsum(values.value_lengths())[:-1]))

        return LazyColumn(
            (self.count,), object_dtype_for(Field((None, *shape), kind.to_pandas_dtype())), cells
        )


def open_tree(file: IO[bytes], kind: str, where: str, scratch: ScratchFolder) -> ArrowTable:
    if kind == "Parquet":
        return _parquet(file, where)
    is_large = file.seek(0, os.SEEK_END) > 4 * BLOCK_BYTES
    file.seek(0)
    opened = pa.ipc.open_file(file) if kind == "Arrow" else pa.ipc.open_stream(file)
    batches = map(opened.get_batch, range(opened.num_record_batches)) if kind == "Arrow" else opened
    if not is_large:
        whole = pa.Table.from_batches(batches, opened.schema)
        pages = (lambda _, own=column: iter([(0, own.combine_chunks())]) for column in whole.columns)
        return _table(whole.schema, pages, len(whole), where)
    # Parquet can be read a column at a time. It holds no struct without parts.
    names = [field.name for field in opened.schema if "struct<>" not in str(field.type)]
    schema = opened.schema.empty_table().select(names).schema
    with parquet.ParquetWriter(
        path := scratch.path(), schema, compression="none", use_dictionary=False
    ) as writer:
        for batch in batches:
            writer.write_batch(batch.select(names))
    return _parquet(path, where)


def _parquet(file: IO[bytes] | str, where: str) -> ArrowTable:
    reader = parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    groups = [reader.metadata.row_group(i) for i in range(reader.num_row_groups)]
    edges = np.cumsum([0, *(group.num_rows for group in groups)])
    # By their number too, since values that repeat take next to no room in the file.
    values = sum(group.column(i).num_values for group in groups[:1] for i in range(group.num_columns))
    row_bytes = max(8 * values, groups[0].total_byte_size) / max(edges[1], 1) if groups else 1
    rows = int(min(max(BLOCK_BYTES // max(row_bytes, 1), 1), 1 << 16))

    def pages(name: str, start: int) -> Iterator[tuple[int, Any]]:
        for group in range(int(edges.searchsorted(start, "right")) - 1, len(groups)):
            first = int(edges[group])
            for batch in reader.iter_batches(rows, [group], [name], use_threads=False):
                yield first, batch[name]
                first += len(batch)

    schema = reader.schema_arrow
    return _table(schema, (partial(pages, field.name) for field in schema), int(edges[-1]), where)


def _table(schema: Any, pages: Iterable[Any], count: int, where: str) -> ArrowTable:
    table = ArrowTable(
        [(field, _Forward(own).read) for field, own in zip(schema, pages, strict=True)], count, where
    )
    table.attrs = {
        key.decode("latin-1"): text.decode("latin-1") for key, text in (schema.metadata or {}).items()
    }
    return table


def unpacked_lz4(content: bytes) -> IO[bytes]:
    return io.BufferedReader(pa.input_stream(pa.py_buffer(content), compression="lz4"))


class _Forward:
    """Over pages that come in order. It keeps those that were last needed, and one before them."""

    def __init__(self, pages_from: Callable[[int], Iterator[tuple[int, Any]]]) -> None:
        self._pages_from = pages_from
        self._pages: Iterator[tuple[int, Any]] = iter(())
        self._kept: list[tuple[int, Any]] = []

    def read(self, start: int, stop: int) -> Any:
        kept = self._kept
        if not kept or start < kept[0][0]:
            self._pages, kept[:] = self._pages_from(start), []
        while not kept or kept[-1][0] + len(kept[-1][1]) < stop:
            if (page := next(self._pages, None)) is None:
                raise EOFError("a column ends early")
            kept.append(page)
            while len(kept) > 2 and kept[2][0] <= start:
                del kept[0]
        pieces = [
            page[max(start - first, 0) : stop - first]
            for first, page in kept
            if first < stop and first + len(page) > start
        ]
        values = pa.concat_arrays(pieces) if pieces[1:] else pieces[0]
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        return getattr(values, "storage", values)  # Of an extension type.


def _sliced(values: Any, start: int, stop: int) -> Any:
    return values[start:stop]


def _pages(read: _Read, count: int) -> Iterator[tuple[int, Any]]:
    """They grow, since the first row mostly tells what is wanted."""
    first, rows = 0, 1
    while first < count:
        yield first, (page := read(first, min(first + rows, count)))
        first, rows = first + rows, min(2 * rows, max(BLOCK_BYTES * rows // max(page.nbytes, 1), 1), 1 << 16)


def _bare(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    return isinstance(_bare(kind), (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _node(field: Any, count: int, read: _Read, where: str, depth: int) -> Any:
    kind, axes = _bare(field.type), 0
    if not count:
        return NotAColumn("no rows")
    if pa.types.is_struct(kind):
        parts = [(part, lambda a, b, i=i: read(a, b).flatten()[i]) for i, part in enumerate(kind)]
        return ArrowTable(parts, count, where, depth + 1)  # type: ignore[arg-type]
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return LazyColumn((count,), np.dtype(object), lambda a, b: read(a, b).to_numpy(zero_copy_only=False))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        text = LazyColumn(
            (count,),
            object_dtype_for(Field((), str)),
            lambda a, b: read(a, b).fill_null("").to_numpy(zero_copy_only=False),
        )
        return NotAColumn("not numbers", text)
    while _is_list(kind):
        kind, axes = _bare(_bare(kind).value_type), axes + 1
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return NotAColumn("its lists hold text, or numbers in quotes")
    if not (pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return NotAColumn("it is empty" if pa.types.is_null(kind) else "not numbers")
    if (shape := _row_shape(read, count, axes) if axes else ()) is None:
        return NotAColumn("it is empty")
    # Minari flattens the arrays in its infos, and notes their shape.
    noted = tuple(int(size) for size in (field.metadata or {}).get(b"shape", b"0").split(b",") if size)
    given = noted if math.prod(noted) == math.prod(shape) else shape
    dtype = np.dtype(kind.to_pandas_dtype())

    def with_gaps(start: int, stop: int) -> tuple[Array, Mask]:
        values, gaps = read(start, stop), np.zeros(stop - start, bool)
        try:
            return _array(values, shape).reshape(-1, *given), gaps
        except ValueError:
            gaps, is_uneven = _faults(values, shape)
        if is_uneven.any():
            raise FormatError(
                f"the list in row {start + is_uneven.argmax() + 1} of the column {field.name!r} in {where} "
                f"does not have the shape {shape} of the first; to leave the column out: --map {field.name}="
            )
        array = np.zeros((stop - start, *given), dtype)
        array[~gaps] = _array(values.filter(pa.array(~gaps)), shape).reshape(-1, *given)
        return array, gaps

    def whole(start: int, stop: int) -> Array:
        array, gaps = with_gaps(start, stop)
        if gaps.any():
            raise FormatError(
                f"the column {field.name!r} in {where} is empty in row {start + gaps.argmax() + 1}; fill it "
                f"in, or leave the column out with --map {field.name}="
            )
        return array

    return NullableColumn((count, *given), dtype, whole, with_gaps)


def _row_shape(read: _Read, count: int, axes: int) -> tuple[int, ...] | None:
    """That of the first row which is not empty."""
    for _, values in _pages(read, count):
        shape: list[int] = []
        while len(shape) < axes and (size := next(filter(None, values.value_lengths().to_pylist()), 0)):
            shape.append(size)
            values = values.flatten()[:size]
        if len(shape) == axes:
            return tuple(shape)
    return None


def _array(values: Any, shape: tuple[int, ...]) -> Array:
    for size in shape:
        if values.null_count or (values.value_lengths().to_numpy() != size).any():
            raise ValueError("the rows of a column differ in length")
        values = values.flatten()
    if values.null_count:
        raise ValueError("a column has empty cells")
    array: Array = values.to_numpy(zero_copy_only=False)
    return array.reshape(-1, *shape)


def _faults(values: Any, shape: tuple[int, ...]) -> tuple[Mask, Mask]:
    """The rows that have something empty, and those that have a list of another length."""
    owners, (gaps, is_uneven) = np.arange(len(values)), np.zeros((2, len(values)), bool)
    for size in shape:
        lengths = values.value_lengths().fill_null(0).to_numpy()
        gaps[owners[lengths == 0]] = is_uneven[owners[(lengths != size) & (lengths != 0)]] = True
        owners, values = np.repeat(owners, lengths), values.flatten()
    gaps[owners[values.is_null().to_numpy(zero_copy_only=False)]] = True
    return gaps, is_uneven
