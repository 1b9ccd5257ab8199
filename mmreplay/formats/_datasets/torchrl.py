"""TorchRL: what a replay buffer's `dumps` writes.

By default that is the storage itself: a folder with a file of raw values for each key, sized to the buffer's
capacity, and a `meta.json` that describes them.

A tensordict of TorchRL has a group `next`, with the values after each step, such as `next/observation`.

The flat, nested and H5 checkpointers write a *compact* layout instead. In it, each environment's rows lie
together, oldest first, followed by the rows that were never written. There is no group `next`. In its place,
an array such as `observation` is *long*: after each trajectory it has one more row, which holds the value
after the last step. The newest step ends a trajectory, whatever its flag says.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path, nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import NotAColumn, column_in_file, is_numeric
from mmreplay.formats._containers.source import ImportSource, natural_sort_key
from mmreplay.formats._containers.values import flatten_tree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.segment_columns import SegmentColumns, read_flags, ring_order

_MARKER = "storage_metadata.json"
_TRAJECTORY_IDS = ("collector", "traj_ids")
# A step's own flags and reward are in the group `next`. Those at the root belong to the step before it.
_STEP_OUTCOMES = ("done", "terminated", "truncated", "reward")
_COMPACT_METADATA = ("shift", "is_full", "_storage_shape")
_RENAMES: dict[Path, Path] = {
    ("next", "observation"): ("next_obs",),
    ("next", "reward"): ("rewards",),
    ("next", "terminated"): ("terminals",),
    ("next", "truncated"): ("truncations",),
    ("next", "done"): ("done",),
    ("index",): (),  # The empty path leaves an array out. This one is the row's position in the ring.
}


def recognises(context: ImportContext) -> bool:
    return context.source.folder_with(_MARKER) is not None or _open_h5(context.source) is not None


def read(context: ImportContext) -> Iterator[Segment]:
    source = context.source
    with ExitStack() as closing:
        if h5 := _open_h5(source):
            trees = _expand_groups(h5)
        else:
            folder = source.folder_with(_MARKER)
            if folder is None or source.read_json(f"{folder}/meta.json") is None:
                raise FormatError(
                    f"{source.name} lacks {_MARKER} or meta.json, which TorchRL writes for tensordicts"
                )
            is_compact = bool(source.read_json(f"{folder}/shift/meta.json"))  # Only that layout has `shift`.
            if not is_compact:
                yield from _read_storage(context, folder, closing)
                return
            metadata = {key: _read_meta(source, f"{folder}/{key}").get("data") for key in _COMPACT_METADATA}
            trees = _expand_flat(_open_tensordict(source, folder, closing, is_compact=True), metadata)
        for tree in trees:
            columns = _name_columns(context, tree)
            yield from _split_trajectories(columns, np.arange(columns["done",].shape[0]), source.name)


def _read_storage(context: ImportContext, folder: str, closing: ExitStack) -> Iterator[Segment]:
    """Read the default layout, which is a ring with one or two batch axes."""
    source = context.source
    size, *inner = _read_meta(source, folder)["shape"]
    stored = source.read_json(f"{folder}/{_MARKER}")["len"]
    writer = source.read_json(f"{folder.rpartition('/')[0]}/writer/metadata.json") or {}
    cursor, written = writer.get("cursor"), writer.get("write_count")
    if len(inner) > 1:
        raise FormatError(f"{source.name} has the batch axes {[size, *inner]}, and two at most are read")
    # If the storage was told that it has two axes, they are (time, environments), and its length counts
    # single steps. Otherwise its length counts rows, and each row is a piece of a trajectory.
    # The files do not say which it is, but two signs show that the length counts single steps. Either it
    # exceeds the number of rows, or the ring has not wrapped yet and the length is `cursor * width`.
    width = math.prod(inner)
    by_env = width > 1 and (stored > size or (stored == (cursor or 0) * width and (written or 0) < size))
    count = stored // width if by_env else stored
    if count > size:
        raise FormatError(f"{source.name} claims {count} rows, and has room for {size}")
    if count == size and cursor is None:
        context.note("writer/metadata.json is missing, so the oldest row is taken to be the first")
    order = ring_order(cursor or 0, size) if count == size else np.arange(count)

    columns = _name_columns(context, _open_tensordict(source, folder, closing))
    if not inner:
        yield from _split_trajectories(columns, order, source.name)
    elif by_env:
        for env in range(width):
            yield from _split_trajectories(columns.take_index(env, axis=1), order, source.name)
    else:
        for row in order.tolist():
            yield from _split_trajectories(columns.take_index(row, axis=0), np.arange(width), source.name)


def _name_columns(context: ImportContext, tree: dict[str, Any]) -> SegmentColumns:
    """Give a tensordict's arrays our names."""
    following = tree.get("next", {})
    roles = names.standard_names(list(tree))
    obs_key = next((key for key, role in roles.items() if role == "obs"), "pixels")
    renames: dict[Path, Path] = {("next", key): (f"next_{key}",) for key in following}
    # The flags and the reward at the root belong to the step before, so they are left out.
    renames |= {(key,): () for key in _STEP_OUTCOMES if key in following}
    renames |= _RENAMES | {(obs_key,): ("obs",), ("next", obs_key): ("next_obs",)}
    return context.name_columns(tree, renames)


def _split_trajectories(columns: SegmentColumns, order: Ids, where: str) -> Iterator[Segment]:
    """Yield the rows in `order`, with a segment for each trajectory. Flattened batches interleave them."""
    groups = [order]
    if _TRAJECTORY_IDS in columns and len(order):
        numbers = np.ravel(columns.take(order)[_TRAJECTORY_IDS][:])
        by_number = np.argsort(numbers, kind="stable")
        pieces = np.split(by_number, np.flatnonzero(np.diff(numbers[by_number])) + 1)
        groups = [order[piece] for piece in sorted(pieces, key=lambda piece: piece[0])]
    for rows in groups:
        yield Segment(columns.take(rows), where, may_hide_resets=True)


# Opening the files


def _open_h5(source: ImportSource) -> Any:
    """Return the tree of a file that `H5StorageCheckpointer` wrote, or None if the source has none."""
    files = [file for file in source.files if file.endswith("/checkpoint.h5") or not source.is_folder]
    tree = source.open_tree(files[0]) if len(files) == 1 and source.kind_of(files[0]) == "HDF5" else {}
    return tree if all(key in tree for key in ("shift", "is_full", "traj_0")) else None


def _read_meta(source: ImportSource, folder: str) -> Any:
    return source.read_json(f"{folder}/meta.json") or {}


def _open_tensordict(
    source: ImportSource, folder: str, closing: ExitStack, is_compact: bool = False, depth: int = 0
) -> dict[str, Any]:
    """Open a tensordict's folder as a tree. Nested tensors are only read in the compact layout."""
    tree: dict[str, Any] = {}
    for key, entry in _read_meta(source, folder).items():
        if not isinstance(entry, dict) or depth > 10:
            continue
        stem = f"{folder}/{entry.get('filename', key)}"
        if "dtype" not in entry:
            inner = _open_tensordict(source, stem, closing, is_compact, depth + 1)
            tree[key] = inner or NotAColumn("not tensors")
        elif (entry.get("is_nested") and not is_compact) or "bfloat" in entry["dtype"]:
            tree[key] = NotAColumn("of varying shape, or bfloat16")
        else:
            shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"].removeprefix("torch."))
            file = f"{stem}.memmap"
            if entry.get("is_nested"):  # The trajectories lie end to end, and another file has their shapes.
                with source.open(f"{stem}.shape.memmap") as shapes:
                    row_shape = np.frombuffer(shapes.read(8 * shape[1]), "<i8").tolist()[1:]
                shape = (source.size(file) // (math.prod(row_shape) * dtype.itemsize), *row_shape)
            if file not in source.files or source.size(file) < math.prod(shape) * dtype.itemsize:
                raise FormatError(f"{source.name_of(file)} is missing, or cut short")
            tree[key] = column_in_file(closing.enter_context(source.open(file)), 0, shape, dtype)
    return tree


# From the compact layout back to tensordicts


def _expand_flat(tree: Mapping[str, Any], metadata: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a tensordict for each environment, from arrays in which all trajectories lie end to end."""
    arrays = _numeric_leaves({key: node for key, node in tree.items() if key not in metadata})
    done = read_flags(arrays["done",], "done")
    total = len(done)
    size, written = _rows_per_env(metadata, total)
    done[written - 1 :: size] = True
    # This is each step's row in the long arrays, where every earlier trajectory has added one row.
    long_rows = np.arange(total) + np.cumsum(done) - done
    allowed_lengths = {total, total + done.sum()}
    if not arrays.lengths <= allowed_lengths:
        raise ValueError("its arrays do not have a row for each step, or one more for each trajectory")
    for first in range(0, total, size):
        rows = np.arange(first, first + written)
        yield _restore_next(arrays, total, rows, long_rows[rows])


def _expand_groups(tree: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a tensordict for each trajectory that was written, from groups such as `traj_0`."""
    groups = sorted((key for key in tree if key.startswith("traj_")), key=natural_sort_key)
    lengths = [tree[key]["done"].shape[0] for key in groups]
    size, written = _rows_per_env(tree, sum(lengths))
    for key, count, first in zip(groups, lengths, accumulate(lengths, initial=0), strict=False):
        if first % size < written:
            yield _restore_next(_numeric_leaves(tree[key]), count, np.arange(count), np.arange(count))


def _numeric_leaves(tree: Mapping[str, Any]) -> SegmentColumns:
    return SegmentColumns({path: column for path, column in flatten_tree(tree).items() if is_numeric(column)})


def _rows_per_env(metadata: Mapping[str, Any], total: int) -> tuple[int, int]:
    """Return how many of the `total` rows each environment has, and how many of its rows were written."""
    shape = metadata.get("_storage_shape")
    size = total if shape is None else int(shape[0])
    written = size if np.ravel(metadata["is_full"]).all() else int(np.ravel(metadata["shift"])[0])
    return size, written


def _restore_next(arrays: SegmentColumns, total: int, rows: Ids, long_rows: Ids) -> dict[str, Any]:
    """Return some steps as a tensordict with its group `next`.

    The steps are at `rows` in the arrays that have `total` rows, and at `long_rows` in the long arrays.
    """
    at_rows, before, after = arrays.take(rows), arrays.take(long_rows), arrays.take(long_rows + 1)
    columns = SegmentColumns()
    for path, column in arrays.items():
        if path[-1] in _STEP_OUTCOMES:
            columns["next", *path] = at_rows[path]
        elif column.shape[0] == total:
            columns[path] = at_rows[path]
        else:
            columns[path] = before[path]
            columns["next", *path] = after[path]
    return nest(columns.items())
