"""TorchRL: a folder from `dumps`, with a headerless file for each key, sized to the buffer's capacity."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    DataColumns,
    NotAColumn,
    column_in_file,
    ring_order,
    take_index,
    take_rows,
)
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._datasets import checkpointers
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment

_MARKER = "storage_metadata.json"
_TRAJECTORY = ("collector", "traj_ids")
_FIXED: dict[Path, Path] = {
    ("next", "observation"): ("next_obs",),
    ("next", "reward"): ("rewards",),
    ("next", "terminated"): ("terminals",),
    ("next", "truncated"): ("truncations",),
    ("next", "done"): ("done",),
    ("index",): (),
}


def recognises(context: ImportContext) -> bool:
    return context.source.folder_with(_MARKER) is not None or _checkpoint(context) is not None


def _checkpoint(context: ImportContext) -> Any:
    """The tree of one that `H5StorageCheckpointer` wrote."""
    source = context.source
    files = [file for file in source.files if file.endswith("/checkpoint.h5") or not source.is_folder]
    tree = source.open_tree(files[0]) if len(files) == 1 and source.kind_of(files[0]) == "HDF5" else {}
    return tree if all(key in tree for key in ("shift", "is_full", "traj_0")) else None


def _tree(
    source: ImportSource, folder: str, closing: ExitStack, is_flattened: bool = False, depth: int = 0
) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, entry in (source.read_json(f"{folder}/meta.json") or {}).items():
        if not isinstance(entry, dict) or depth > 10:
            continue
        name = entry.get("filename", key)
        if "dtype" not in entry:
            tree[key] = _tree(source, f"{folder}/{name}", closing, is_flattened, depth + 1) or NotAColumn(
                "not tensors"
            )
        elif (entry.get("is_nested") and not is_flattened) or "bfloat" in entry["dtype"]:
            tree[key] = NotAColumn("of varying shape, or bfloat16")
        else:
            shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"].removeprefix("torch."))
            file = f"{folder}/{name}.memmap"
            if entry.get("is_nested"):  # The trajectories lie end to end, and their shapes in another file.
                with source.open(f"{folder}/{name}.shape.memmap") as shapes:
                    row = np.frombuffer(shapes.read(8 * shape[1]), "<i8").tolist()[1:]
                shape = (source.size(file) // (math.prod(row) * dtype.itemsize), *row)
            if file not in source.files or source.size(file) < math.prod(shape) * dtype.itemsize:
                raise FormatError(f"{source.name_of(file)} is missing, or cut short")
            tree[key] = column_in_file(closing.enter_context(source.open(file)), 0, shape, dtype)
    return tree


def _fixed(tree: dict[str, Any]) -> dict[Path, Path]:
    following = tree.get("next", {})
    observed = next(
        (key for key, role in names.standard_names(list(tree)).items() if role == "obs"), "pixels"
    )
    fixed: dict[Path, Path] = {("next", key): (f"next_{key}",) for key in following}
    # Those at the root belong to the step before.
    fixed |= {(key,): () for key in ("done", "terminated", "truncated", "reward") if key in following}
    return fixed | _FIXED | {(observed,): ("obs",), ("next", observed): ("next_obs",)}


def read(context: ImportContext) -> Iterator[Segment]:
    source = context.source
    if (checkpoint := _checkpoint(context)) is not None:
        yield from _parts(context, checkpointers.from_groups(checkpoint))
        return
    if (folder := source.folder_with(_MARKER)) is None or source.read_json(f"{folder}/meta.json") is None:
        raise FormatError(f"{source.name} lacks {_MARKER} or meta.json, which TorchRL writes for tensordicts")
    if source.read_json(f"{folder}/shift/meta.json"):
        with ExitStack() as closing:
            facts = {
                key: (source.read_json(f"{folder}/{key}/meta.json") or {}).get("data")
                for key in checkpointers.FACTS
            }
            yield from _parts(context, checkpointers.from_flat(_tree(source, folder, closing, True) | facts))
        return
    size, *inner = source.read_json(f"{folder}/meta.json")["shape"]
    stored = source.read_json(f"{folder}/{_MARKER}")["len"]
    writer = source.read_json(f"{folder.rpartition('/')[0]}/writer/metadata.json") or {}
    cursor, written = writer.get("cursor"), writer.get("write_count")
    if len(inner) > 1:
        raise FormatError(f"{source.name} has the batch axes {[size, *inner]}, and two at most are read")
    # A storage with two axes counts its cells, and lies (time, environments). With one, each row is a piece.
    width = math.prod(inner)
    by_env = width > 1 and (stored > size or (stored == (cursor or 0) * width and (written or 0) < size))
    count = stored // width if by_env else stored
    if count > size:
        raise FormatError(f"{source.name} claims {count} rows, and has room for {size}")
    if count == size and cursor is None:
        context.note("writer/metadata.json is missing, so the oldest row is taken to be the first")
    order = ring_order(cursor or 0, size) if count == size else np.arange(count)

    with ExitStack() as closing:
        tree = _tree(source, folder, closing)
        columns = context.name_columns(tree, _fixed(tree))
        if not inner:
            yield from _trajectories(columns, order, source.name)
        for index in range(width) if by_env else order.tolist() if inner else ():
            each = {path: take_index(column, index, int(by_env)) for path, column in columns.items()}
            yield from _trajectories(each, order if by_env else np.arange(width), source.name)


def _parts(context: ImportContext, trees: Iterator[dict[str, Any]]) -> Iterator[Segment]:
    for tree in trees:
        columns = context.name_columns(tree, _fixed(tree))
        yield from _trajectories(columns, np.arange(columns["done",].shape[0]), context.source.name)


def _trajectories(columns: DataColumns, order: Ids, where: str) -> Iterator[Segment]:
    """Flattened batches interleave the pieces of several."""
    groups = [order]
    if _TRAJECTORY in columns and len(order):
        numbers = np.ravel(take_rows(columns[_TRAJECTORY], order)[:])
        places = np.argsort(numbers, kind="stable")
        pieces = np.split(places, np.flatnonzero(np.diff(numbers[places])) + 1)
        groups = [order[piece] for piece in sorted(pieces, key=lambda piece: piece[0])]
    for ids in groups:
        yield Segment(
            {path: take_rows(column, ids) for path, column in columns.items()}, where, may_hide_resets=True
        )
