"""Diffusion Policy and UMI: Zarr v2, with arrays data/<key>, and meta/episode_ends."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay._util.imports import importing
from mmreplay.errors import FormatError
from mmreplay.formats._reading.context import DESCRIPTION_KEY, ImportContext, Segment, as_mapping
from mmreplay.formats._reading.descriptions import read_description_of
from mmreplay.formats._writing.export import Export, ExportedArray


def recognises(context: ImportContext) -> bool:
    tree = as_mapping(context.first_content())
    return "data" in tree and "episode_ends" in as_mapping(tree.get("meta"))


def read(context: ImportContext) -> Iterator[Segment]:
    for where, tree in context.contents():
        if "data" not in as_mapping(tree) or "episode_ends" not in as_mapping(tree.get("meta")):
            raise FormatError(f"{where} lacks data or meta/episode_ends")
        fixed = read_description_of(context, tree)
        columns, ends = context.name_columns(tree["data"], fixed), np.asarray(tree["meta"]["episode_ends"][:])
        lengths = {column.shape[0] for column in columns.values()}
        if ends.ndim != 1 or not len(ends) or (np.diff(ends, prepend=0) < 0).any() or lengths != {ends[-1]}:
            raise FormatError(
                f"episode_ends in {where} does not rise to its arrays' length, {sorted(lengths)}"
            )
        for name in tree["meta"].keys() - {"episode_ends"}:
            context.skip(("meta", name), "not one row a step")
        # Our own flags say where the last episode is unfinished, which episode_ends cannot.
        if fixed is None:
            columns["episode_ends",] = np.isin(np.arange(1, ends[-1] + 1), ends)
        yield Segment(columns, where)


def write(export: Export, path: str) -> None:
    with importing():
        import numcodecs
        import zarr

    export.leave_out(lambda _, field: None in field.shape, "this format holds no ragged values")
    keys = export.array_names({"actions": "action"}, ".")
    root = zarr.create_group(path, zarr_format=2, attributes={DESCRIPTION_KEY: export.describe(keys)})
    options: Any = {"compressors": numcodecs.Blosc("zstd", 3), "config": {"write_empty_chunks": True}}

    ends = ExportedArray(
        "meta/episode_ends", export.episode_stops.shape, np.dtype("int64"), [export.episode_stops]
    )
    for table in (ends, *export.arrays({path: f"data/{key}" for path, key in keys.items()}, ".")):
        dtype = str if table.dtype.kind == "U" else table.dtype
        table.write_to(
            root.create_array(table.name, shape=table.shape, dtype=dtype, chunks=table.chunks, **options)
        )
