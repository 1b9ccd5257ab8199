"""A Zarr v3 group of plain arrays that begin at row 0, as xarray opens it. `flat` reads it back."""

import warnings
from typing import Any

from mmreplay._util.imports import importing
from mmreplay.formats._reading.context import DESCRIPTION_KEY
from mmreplay.formats._writing.export import Export


def write(export: Export, place: Any) -> None:
    """`place` is a path or a store."""
    with importing():
        import zarr

    keys = export.array_names({}, ".")
    root = zarr.create_group(place, attributes={DESCRIPTION_KEY: "unfinished"})
    for table in export.arrays(keys, "."):
        axes = [f"{table.name}_{axis}" for axis in range(len(table.shape) - 1)]
        array = root.create_array(
            table.name,
            shape=table.shape,
            dtype=str if table.dtype.kind == "U" else table.dtype,
            chunks=table.chunks,
            dimension_names=[f"{table.items_of}_item" if table.items_of else "step", *axes],
            config={"write_empty_chunks": True},
        )
        table.write_to(array)
    root.attrs[DESCRIPTION_KEY] = export.describe(keys)
    # xarray warns if the metadata is not consolidated, and zarr if it is.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(place)
