"""A Zarr v3 group of plain arrays that begin at row 0, as xarray opens it. `flat` reads it back."""

import warnings
from typing import Any

from mmreplay._base.imports import importing
from mmreplay.formats._conversion.writing import NOTE_KEY, Export


def write(export: Export, place: Any) -> None:
    """`place` is a path or a store."""
    with importing():
        import zarr

    keys = export.keys({}, ".")
    root = zarr.create_group(place, attributes={NOTE_KEY: "unfinished"})
    arrays = {}
    for path, key in keys.items():
        shape = export.shape(path)
        arrays[path] = root.create_array(
            key,
            shape=shape,
            dtype=export.dtype(path),
            chunks=(export.chunk_rows(path), *shape[1:]),
            dimension_names=["step", *(f"{key}_{axis}" for axis in range(len(shape) - 1))],
            config={"write_empty_chunks": True},
        )
    export.fill(arrays)
    root.attrs[NOTE_KEY] = export.description(keys)
    # xarray warns if the metadata is not consolidated, and zarr if it is.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(place)
