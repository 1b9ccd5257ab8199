"""Exports with a row for each step and an array for each field: HDF5, npz, Zarr and Parquet.

Each carries a description of its arrays, by which `homemade.py` reads it back without guessing.
"""

import warnings
import zipfile
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array, Ids
from mmreplay._util.imports import importing, needing
from mmreplay._util.trees import Path, format_path
from mmreplay.formats._containers import npz
from mmreplay.formats._reading.context import DESCRIPTION_KEY
from mmreplay.formats._writing.export import Export, ExportedArray, unused_name

_D4RL_NAMES = {"obs": "observations", "next_obs": "next_observations", "truncations": "timeouts"}
# In npz, a text field is padded only if the result has at most `_FREE_CHARACTERS` more characters than
# `_MAX_PADDING_FACTOR` times the unpadded text.
_FREE_CHARACTERS, _MAX_PADDING_FACTOR = 1 << 18, 8


def write_hdf5(export: Export, dest: str) -> None:
    with importing():
        from mmreplay.formats._containers import hdf5

    export.leave_out_text_with_nul("HDF5")
    keys = export.array_names(_D4RL_NAMES, "/")
    with hdf5.create(dest) as file:
        file.attrs[DESCRIPTION_KEY] = export.describe(keys)
        for array in export.arrays(keys, "/"):
            array.write_to(hdf5.create_array(file, array.name, array.shape, array.dtype))


def write_npz(export: Export, dest: str) -> None:
    export.leave_out_text_with_nul("npz")
    keys = export.array_names(_D4RL_NAMES, "/")
    for path in export.text_paths:
        if _is_too_uneven(export.lengths(path)):
            export.store_as_utf8(path)
            export.notes.append(
                f"{format_path(path)} is too uneven to pad, so it is stored as UTF-8 in {keys[path]}/values, "
                f"with each step's number of bytes in {keys[path]}/lengths"
            )
    with zipfile.ZipFile(dest, "w") as archive:
        npz.write_comment(archive, export.describe(keys))
        for array in export.arrays(keys, "/"):
            npz.write_array(archive, array.name, array.shape, array.dtype, array.blocks)


def _is_too_uneven(lengths: Ids) -> bool:
    """Return whether padding wastes too much. NumPy pads each text to the longest, at 4 bytes a character."""
    padded = len(lengths) * int(lengths.max())
    return padded > _FREE_CHARACTERS + _MAX_PADDING_FACTOR * (int(lengths.sum()) + len(lengths))


def write_zarr(export: Export, dest: Any) -> None:
    """Write a Zarr v3 group of plain arrays, as xarray opens it. `dest` is a path or a Zarr store."""
    with importing():
        import zarr

    keys = export.array_names({}, ".")
    root = zarr.create_group(dest, attributes={DESCRIPTION_KEY: "unfinished"})
    for array in export.arrays(keys, "."):
        first_axis = f"{array.items_of}_item" if array.items_of else "step"
        other_axes = [f"{array.name}_{axis}" for axis in range(len(array.shape) - 1)]
        write_zarr_array(root, array, dimension_names=[first_axis, *other_axes])
    root.attrs[DESCRIPTION_KEY] = export.describe(keys)
    # xarray warns if the metadata is not consolidated, and zarr warns if it is.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(dest)


def write_zarr_array(group: Any, array: ExportedArray, **options: Any) -> None:
    """Write an array to a Zarr group. Chunks of zeros are written too, so that none looks lost."""
    dtype = str if array.dtype.kind == "U" else array.dtype
    options |= {"chunks": array.chunks, "config": {"write_empty_chunks": True}}
    array.write_to(group.create_array(array.name, shape=array.shape, dtype=dtype, **options))


def write_parquet(export: Export, dest: str) -> None:
    """Write a table with a column for each field, and one more that numbers the episodes."""
    with importing(), needing("pyarrow", "Parquet"):
        import pyarrow as pa
        from pyarrow import parquet

    def as_nested_lists(values: Array) -> Any:
        array = pa.array(np.ravel(values))
        for size in values.shape[:0:-1]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array

    def as_column(values: Array, path: Path) -> Any:
        if path in text_paths:
            return pa.array(values.tolist(), pa.string())
        if path not in ragged_paths:
            return as_nested_lists(values)
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, as_nested_lists(np.concatenate(values.tolist())))

    complex_paths = [path for path, field in export.fields.items() if field.dtype.kind == "c"]
    export.leave_out(complex_paths, "Parquet holds no complex numbers")
    text_paths, ragged_paths = export.text_paths, export.ragged_paths
    keys = export.array_names({}, ".")
    episode_key = unused_name("episode_index", keys.values())
    description = {DESCRIPTION_KEY: export.describe(keys)}
    writer = None  # It needs the schema, which the first block gives.
    with pa.OSFile(dest, "wb") as file:
        for first, block in export.blocks(list(keys)):
            columns = {key: as_column(block[path], path) for path, key in keys.items()}
            rows = first + np.arange(len(block["terminals",]))
            columns[episode_key] = export.episode_stops.searchsorted(rows, "right")
            table = pa.table(columns, metadata=description)
            writer = writer or parquet.ParquetWriter(file, table.schema, compression="zstd")
            writer.write_table(table)
        if writer:
            writer.close()
