"""Our export to Parquet: a row for each step, and a column for each field."""

from typing import Any

import numpy as np

from mmreplay._schema.fields import Field, is_text
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay.formats._reading.context import DESCRIPTION_KEY
from mmreplay.formats._writing.export import Export


def write(export: Export, path: str) -> None:
    with importing(), needing("pyarrow", "Parquet"):
        import pyarrow as pa
        from pyarrow import parquet

    def lists(values: Array) -> Any:
        array = pa.array(np.ravel(values))
        for size in values.shape[:0:-1]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array

    def column(values: Array, field: Field) -> Any:
        if is_text(field):
            return pa.array(values.tolist(), pa.string())
        if field.form.has_fixed_shape:
            return lists(values)
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, lists(np.concatenate(values.tolist())))

    export.leave_out(lambda _, field: field.dtype.kind == "c", "Parquet holds no complex numbers")
    keys, numbers, writer = export.array_names({}, "."), "episode_index", None
    while numbers in keys.values():
        numbers += "_"
    description = {DESCRIPTION_KEY: export.describe(keys)}
    with pa.OSFile(path, "wb") as file:
        for first, block in export.blocks(list(keys)):
            columns = {key: column(block[p], export.fields[p]) for p, key in keys.items()}
            rows = first + np.arange(len(block["terminals",]))
            table = pa.table(
                columns | {numbers: export.episode_stops.searchsorted(rows, "right")}, metadata=description
            )
            writer = writer or parquet.ParquetWriter(file, table.schema, compression="zstd")
            writer.write_table(table)
        if writer:
            writer.close()
