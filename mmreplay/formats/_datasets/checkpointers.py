"""TorchRL's flat, nested and H5 checkpoints, as the trees that its storage had.

Each environment's rows lie together, oldest first, with those that were never written. What has a successor
has one more row for each trajectory, and the newest step ends one whatever its flag says.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay._util.trees import nest
from mmreplay.formats._containers.columns import DataColumns, flatten_tree, is_numeric, take_rows
from mmreplay.formats._containers.source import natural_sort_key
from mmreplay.formats._reading.normalize import read_flags

FACTS = ("shift", "is_full", "_storage_shape")
_OF_THE_SUCCESSOR = ("done", "terminated", "truncated", "reward")


def _sizes(tree: Mapping[str, Any], total: int) -> tuple[int, int]:
    """(an environment's rows, how many of them are written)."""
    shape = tree.get("_storage_shape")
    size = total if shape is None else int(shape[0])
    return size, size if np.ravel(tree["is_full"]).all() else int(np.ravel(tree["shift"])[0])


def _restored(arrays: DataColumns, total: int, steps: Ids, places: Ids) -> dict[str, Any]:
    found: DataColumns = {}
    for path, column in arrays.items():
        if path[-1] in _OF_THE_SUCCESSOR:
            found["next", *path] = take_rows(column, steps)
        elif column.shape[0] == total:
            found[path] = take_rows(column, steps)
        else:
            found[path], found["next", *path] = take_rows(column, places), take_rows(column, places + 1)
    return nest(found.items())


def from_flat(tree: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    arrays = {
        p: c
        for p, c in flatten_tree({k: v for k, v in tree.items() if k not in FACTS}).items()
        if is_numeric(c)
    }
    done = read_flags(arrays["done",], "done")
    size, written = _sizes(tree, total := len(done))
    done[written - 1 :: size] = True
    places = np.arange(total) + np.cumsum(done) - done
    if {column.shape[0] for column in arrays.values()} - {total, total + done.sum()}:
        raise ValueError("its arrays do not have a row for each step, or one more for each trajectory")
    for first in range(0, total, size):
        steps = np.arange(first, first + written)
        yield _restored(arrays, total, steps, places[steps])


def from_groups(tree: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    groups = sorted((key for key in tree if key.startswith("traj_")), key=natural_sort_key)
    lengths = [tree[key]["done"].shape[0] for key in groups]
    size, written = _sizes(tree, sum(lengths))
    for key, count, first in zip(groups, lengths, np.cumsum([0, *lengths]).tolist(), strict=False):
        if first % size < written:
            arrays = {path: column for path, column in flatten_tree(tree[key]).items() if is_numeric(column)}
            yield _restored(arrays, count, np.arange(count), np.arange(count))
