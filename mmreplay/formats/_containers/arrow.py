"""Tables in Parquet and Arrow files."""

import functools
import math
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from mmreplay._base.arguments import Array
from mmreplay._base.extras import needing
from mmreplay._base.fields import Field
from mmreplay.formats._containers.columns import Lazy, Unreadable, dtype_for

with needing("pyarrow", "Parquet or Arrow"):
    import pyarrow as pa
    from pyarrow import parquet


def open_tree(file: IO[bytes], is_parquet: bool) -> dict[str, Any]:
    """Structs nest, lists become axes, and bytes become a column of objects."""
    if not is_parquet:
        table = pa.ipc.open_file(file).read_all()
        return {field.name: _whole(field, table[field.name]) for field in table.schema}
    reader = parquet.ParquetFile(file)
    sizes = [reader.metadata.row_group(i).num_rows for i in range(reader.num_row_groups)]
    return {field.name: _by_row_group(reader, field, np.cumsum([0, *sizes])) for field in reader.schema_arrow}


def _whole(field: Any, values: Any) -> Any:
    return _node(field, len(values), lambda start, stop: values[start:stop].combine_chunks())


def _by_row_group(reader: Any, field: Any, edges: Array) -> Any:
    @functools.lru_cache(maxsize=1)
    def group(number: int) -> Any:
        return reader.read_row_group(number, columns=[field.name], use_threads=False)[field.name]

    def read(start: int, stop: int) -> Any:
        numbers = range(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop)))
        pieces = [group(i)[max(start - edges[i], 0) : stop - edges[i]].combine_chunks() for i in numbers]
        return pa.concat_arrays(pieces)

    return _node(field, int(edges[-1]), read)


def _node(field: Any, count: int, read: Callable[[int, int], Any]) -> Any:
    if not count:
        return Unreadable("no rows")
    if pa.types.is_struct(field.type):
        return {
            part.name: _node(part, count, lambda a, b, name=part.name: read(a, b).field(name))  # type: ignore[misc]
            for part in field.type
        }
    if pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type):
        return Lazy((count,), np.dtype(object), lambda a, b: read(a, b).to_numpy(zero_copy_only=False))
    if pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
        text = Lazy(
            (count,),
            dtype_for(Field((), str)),
            lambda a, b: read(a, b).fill_null("").to_numpy(zero_copy_only=False),
        )
        return Unreadable("not numbers", text)
    try:
        first = _array(read(0, 1))
    except (ValueError, TypeError):
        return Unreadable("not numbers")
    shape = first.shape[1:]
    # Minari flattens the arrays in its infos, and notes their shape.
    if (noted := (field.metadata or {}).get(b"shape")) is not None:
        sizes = tuple(int(size) for size in noted.split(b",") if size)
        shape = sizes if math.prod(sizes) == math.prod(shape) else shape
    return Lazy((count, *shape), first.dtype, lambda a, b: _array(read(a, b)))


def _array(values: Any) -> Array:
    shape = [len(values)]
    values = getattr(values, "storage", values)  # Of an extension type.
    while hasattr(values, "value_lengths") and not values.null_count:
        lengths = np.unique(values.value_lengths())
        if len(lengths) != 1:
            raise ValueError("the rows of a column differ in length")
        shape.append(int(lengths[0]))
        values = values.flatten()
    if values.null_count:
        raise ValueError("a column has empty cells")
    array: Array = values.to_numpy(zero_copy_only=False)
    if array.dtype.kind not in "biuf":
        raise TypeError("not numbers")
    return array.reshape(shape)
