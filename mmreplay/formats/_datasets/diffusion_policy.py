"""Diffusion Policy and UMI: Zarr v2, with arrays data/<key>, and meta/episode_ends."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay._util.imports import importing
from mmreplay.errors import FormatError
from mmreplay.formats._conversion.descriptions import exported_names
from mmreplay.formats._conversion.reading import NOTE_KEY, Part, Reading, attributes
from mmreplay.formats._conversion.writing import Export, Table


def recognises(reading: Reading) -> bool:
    tree = attributes(reading.first())
    return "data" in tree and "episode_ends" in attributes(tree.get("meta"))


def read(reading: Reading) -> Iterator[Part]:
    for where, tree in reading.contents():
        if "data" not in attributes(tree) or "episode_ends" not in attributes(tree.get("meta")):
            raise FormatError(f"{where} lacks data or meta/episode_ends")
        fixed = exported_names(reading, tree)
        columns, ends = reading.named(tree["data"], fixed), np.asarray(tree["meta"]["episode_ends"][:])
        lengths = {column.shape[0] for column in columns.values()}
        if ends.ndim != 1 or not len(ends) or (np.diff(ends, prepend=0) < 0).any() or lengths != {ends[-1]}:
            raise FormatError(
                f"episode_ends in {where} does not rise to its arrays' length, {sorted(lengths)}"
            )
        for name in tree["meta"].keys() - {"episode_ends"}:
            reading.skip(("meta", name), "not one row a step")
        # Our own flags say where the last episode is unfinished, which episode_ends cannot.
        if fixed is None:
            columns["episode_ends",] = np.isin(np.arange(1, ends[-1] + 1), ends)
        yield Part(columns, where)


def write(export: Export, path: str) -> None:
    with importing():
        import numcodecs
        import zarr

    export.leave_out(lambda _, field: None in field.shape, "this format holds no ragged values")
    keys = export.keys({"actions": "action"}, ".")
    root = zarr.create_group(path, zarr_format=2, attributes={NOTE_KEY: export.description(keys)})
    options: Any = {"compressors": numcodecs.Blosc("zstd", 3), "config": {"write_empty_chunks": True}}

    ends = Table("meta/episode_ends", export.ends.shape, np.dtype("int64"), [export.ends])
    for table in (ends, *export.tables({path: f"data/{key}" for path, key in keys.items()}, ".")):
        dtype = str if table.dtype.kind == "U" else table.dtype
        table.write_to(
            root.create_array(table.name, shape=table.shape, dtype=dtype, chunks=table.chunks, **options)
        )
