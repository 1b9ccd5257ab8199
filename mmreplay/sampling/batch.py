"""Batches of plain steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmreplay._kernel import core
from mmreplay.arguments import Array, Batch, Ids, Path, as_array, label
from mmreplay.errors import ArgumentError, ArgumentTypeError, EmptyError, IdError
from mmreplay.storage.log import Log

FieldNames = str | Iterable[str | Path] | None


def sample(log: Log, random: core.Random, count: int, fields: FieldNames, out: Batch | None) -> Batch:
    start, stop = log.cursor.window()
    if start == stop:
        raise EmptyError(f"task {log.name!r} is empty; add steps first, or wait for them with task.wait(n)")
    return _gather(select(log, fields), random.integers(start, stop, count), out)


def read(log: Log, ids: Ids, fields: FieldNames) -> Batch:
    start, stop = log.cursor.window()
    outside = (ids < start) | (ids >= stop)
    if outside.any():
        id = int(ids[outside].flat[0])
        fate = "was evicted" if 0 <= id < start else "does not exist"
        held = f"holds steps {start} to {stop - 1}" if start < stop else "is empty"
        raise IdError(f"step {id} {fate}; task {log.name!r} {held}")
    return _gather(select(log, fields), ids, None)


def read_window(log: Log, fields: FieldNames) -> Batch:
    """By system calls, which read ahead well and leave nothing mapped."""
    selection = select(log, fields)
    start, stop = log.cursor.window()
    arrays = selection.allocate((stop - start,))
    # Oldest first in all fields, to stay ahead of the evictions.
    for first, last in log.blocks(start, stop, selection.row_bytes or 1):
        for column, array in zip(selection.columns, arrays, strict=True):
            column.read(first, last, array[first - start : last - start])
    return {**selection.nest(arrays), "ids": np.arange(start, stop)}


def checked_ids(ids: Any) -> Ids:
    """A private copy of the caller's ids."""
    array = as_array("ids", ids)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(f"ids must be integers, not {array.dtype}")
    if array.dtype == np.uint64 and (array >= core.MAX_ID).any():
        raise IdError(f"step {array.max()} does not exist")
    return np.array(array, np.int64, order="C")


def checked_names(fields: Any) -> tuple[Path, ...] | None:
    """`fields=` as paths. A name selects a field or a whole group; a tuple of names, one inside a group."""
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else list(fields)
    paths = tuple(name if isinstance(name, tuple) else (name,) for name in names)
    if not all(path and all(isinstance(key, str) for key in path) for path in paths):
        raise ArgumentTypeError(f"fields must be a list of field names, not {fields!r:.60}")
    return paths


def select(log: Log, prefixes: Any) -> core.Selection:
    if prefixes is None:
        return log.everything
    selection = log.selections.get(prefixes)
    if selection is None:
        paths: dict[Path, None] = {}
        for prefix in prefixes:
            found = [path for path in log.fields if path[: len(prefix)] == prefix]
            if not found and prefix != ("ids",):
                known = ", ".join(map(label, log.fields)) or "not known yet"
                raise ArgumentError(f"task {log.name!r} has no field {label(prefix)}; its fields are {known}")
            paths |= dict.fromkeys(found)
        if len(log.selections) >= 64:
            log.selections.clear()
        selection = log.selections[prefixes] = log.select(tuple(paths))
    return selection


def _gather(selection: core.Selection, ids: Ids, out: Batch | None) -> Batch:
    if out is None:
        arrays = selection.allocate(ids.shape)
        selection.gather(ids, arrays)
        batch = selection.nest(arrays)
        batch["ids"] = ids
        return batch
    arrays = [
        _target(out, path, (*ids.shape, *column.shape), column.dtype)
        for path, column in zip(selection.paths, selection.columns, strict=True)
    ]
    id_target = _target(out, ("ids",), ids.shape, ids.dtype) if "ids" in out else None
    selection.gather(ids, arrays)
    if id_target is None:
        out["ids"] = ids
    else:
        id_target[...] = ids
    return out


def _target(out: Any, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    array = out
    for key in path:
        array = array.get(key) if isinstance(array, Mapping) else None
    if not (
        isinstance(array, np.ndarray) and array.shape == shape and array.dtype == dtype and array.flags.carray
    ):
        raise ArgumentError(
            f"out must hold {label(path)} as a writable, contiguous {dtype} array of shape {shape}; "
            "pass a batch from an earlier call with the same arguments"
        )
    return array
