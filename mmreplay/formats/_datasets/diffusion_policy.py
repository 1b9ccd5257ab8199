"""Diffusion Policy and UMI: a Zarr v2 store with a row for each step in the arrays under `data/`.

`meta/episode_ends` lists the row after each episode's last.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay._util.imports import importing
from mmreplay.errors import FormatError
from mmreplay.formats._datasets.flat_writing import write_zarr_array
from mmreplay.formats._reading.context import DESCRIPTION_KEY, ImportContext, Segment
from mmreplay.formats._reading.segment_columns import mark_last_rows
from mmreplay.formats._reading.selecting import as_mapping
from mmreplay.formats._writing.export import Export, ExportedArray


def _has_layout(tree: Any) -> bool:
    return "data" in as_mapping(tree) and "episode_ends" in as_mapping(as_mapping(tree).get("meta"))


def recognises(context: ImportContext) -> bool:
    return _has_layout(context.first_content())


def read(context: ImportContext) -> Iterator[Segment]:
    for where, tree in context.contents():
        if not _has_layout(tree):
            raise FormatError(f"{where} lacks data or meta/episode_ends")
        exported_names = context.read_description_of(tree)
        columns = context.name_columns(tree["data"], exported_names)
        ends = np.asarray(tree["meta"]["episode_ends"][:])
        lengths = sorted(columns.lengths)
        if ends.ndim != 1 or not len(ends) or (np.diff(ends, prepend=0) < 0).any() or lengths != [ends[-1]]:
            raise FormatError(f"episode_ends in {where} does not rise to its arrays' length, {lengths}")
        for name in tree["meta"].keys() - {"episode_ends"}:
            context.skipped[f"meta/{name}"] = "not one row a step"
        # An export of ours has the two flags. Unlike episode_ends, they can show an unfinished episode.
        if exported_names is None:
            columns["episode_ends",] = mark_last_rows(ends, lengths[0])
        yield Segment(columns, where)


def write(export: Export, dest: str) -> None:
    with importing():
        import numcodecs
        import zarr

    export.leave_out(export.ragged_paths, "this format holds no ragged values")
    keys = export.array_names({"actions": "action"}, ".")
    root = zarr.create_group(dest, zarr_format=2, attributes={DESCRIPTION_KEY: export.describe(keys)})
    stops = export.episode_stops
    ends = ExportedArray("meta/episode_ends", stops.shape, np.dtype("int64"), [stops])
    for array in (ends, *export.arrays({path: f"data/{key}" for path, key in keys.items()}, ".")):
        write_zarr_array(root, array, compressors=numcodecs.Blosc("zstd", 3))
