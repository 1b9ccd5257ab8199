"""Arrays with one row a step, such as D4RL's and d3rlpy's: in HDF5, npz, npy, Zarr, Parquet or a pickle."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._base.imports import importing
from mmreplay._base.spellings import plain
from mmreplay.errors import FormatError
from mmreplay.formats._containers import npz
from mmreplay.formats._containers.columns import Column, Columns, blocks, lane, ring, row_bytes, rows
from mmreplay.formats._conversion import names
from mmreplay.formats._conversion.normalise import flags, has, length, unequal
from mmreplay.formats._conversion.reading import Part, Reading, attributes, keys_by_role, roles
from mmreplay.formats._conversion.writing import NOTE_KEY, Export, exported_names

D4RL_NAMES = {"obs": "observations", "next_obs": "next_observations", "truncations": "timeouts"}
_SIZES = ("size", "crtsize", "currentsize", "cursize", "nstored", "numstored", "storedsteps")
_CURSORS = ("ptr", "pos", "position", "idx", "index", "cursor", "top", "ctr", "pointer", "insertindex")
_LENGTHS = ("trajlengths", "episodelengths", "eplengths", "eplens", "lengths")
_FLAGS = ("terminals", "truncations", *names.MARKS)


def recognises(reading: Reading) -> bool:
    keys = keys_by_role(_table(reading, reading.first())).values()
    return len(keys) > 1 or any(len(key) > 1 for key in keys) or bool(reading.chosen_names)


def _table(reading: Reading, content: Any) -> Mapping[Any, Any]:
    """The level that has the arrays, which may lie inside some others."""
    tree = attributes(content)
    for _ in range(3):
        inner = {key: value for key in tree if len(roles(value := tree[key])) > 1}
        if len(roles(tree)) > 1 or not inner or exported_names(reading, content) is not None:
            break
        if len(inner) > 1:
            raise FormatError(
                f"{reading.source.name} has steps under {list(inner)[:9]}; choose one with --key"
            )
        tree = attributes(*inner.values())
    return tree


def read(reading: Reading) -> Iterator[Part]:
    several = len(reading.source.data_files()) > 1
    for where, content in reading.contents():
        tree = _table(reading, content)
        if (fixed := exported_names(reading, content)) is not None:
            columns = reading.named(tree, fixed)
            yield Part(_written(reading, tree, columns, where) if reading.rows else columns, where)
            continue
        columns = _with_bounds_as_marks(reading.named(tree, {("metadata",): (), ("meta",): ()}), where)
        if not (has(columns, "obs") or has(columns, "actions")):
            raise FormatError(
                f"{where} has neither observations nor actions, but {list(tree)[:20]}; name them with --map"
            )
        marked = any(has(columns, name) for name in _FLAGS) or any(map(names.is_episode_number, columns))
        if not marked:
            taken = "each file is one episode" if several else "all steps are one unfinished episode"
            reading.note(f"nothing marks the ends of episodes, so {taken}; name a flag with --map NAME=done")
        if reading.second_axis or _has_lanes(columns):
            yield from _lanes(reading, _written(reading, tree, columns, where), where)
        else:
            if has_last := _has_last_observation(columns, where):
                reading.note("with one more observation than steps, a file is taken as one episode")
            whole = has_last or (several and not marked)
            columns = columns if whole and not reading.rows else _written(reading, tree, columns, where)
            yield Part(columns, where, ends_episode=whole, may_hide_resets=True)


def _with_bounds_as_marks(columns: Columns, where: str) -> Columns:
    """Some files list where episodes stop, or how long they are."""
    count = length(columns, where)
    for path, column in columns.items():
        is_lengths = plain(path[0]) in _LENGTHS
        if len(path) == 1 and (is_lengths or path == ("episode_ends",)) and column.shape[0] < count:
            stops = np.cumsum(column[:]) if is_lengths else np.ravel(column[:])
            if stops[-1:].tolist() == [count]:
                rest = {other: each for other, each in columns.items() if other != path}
                return rest | {("episode_ends",): np.isin(np.arange(1, count + 1), stops)}
    return columns


def _has_last_observation(columns: Columns, where: str) -> bool:
    """Whether it is one episode, with one more observation than steps."""
    count = length(columns, where)
    core = {path: column.shape[0] - count for path, column in columns.items() if path[0] in names.CORE}
    if not has(columns, "obs") or any(more != (path[0] == "obs") for path, more in core.items()):
        return False
    ends = [
        flags(columns[name,], name) for name in ("terminals", "truncations", "done") if (name,) in columns
    ]
    return not any(each[:-1].any() for each in ends)


def _has_lanes(columns: Columns) -> bool:
    if marks := [column for path, column in columns.items() if path[0] in _FLAGS]:
        return any(math.prod(column.shape[1:]) > 1 for column in marks)
    shapes = {column.shape[:2] for path, column in columns.items() if path[0] in names.CORE}
    return has(columns, "rewards") and len(shapes) == 1 and shapes.pop()[1:] > (1,)


def _lanes(reading: Reading, columns: Columns, where: str) -> Iterator[Part]:
    shapes = {column.shape[:2] for path, column in columns.items() if path[0] in names.CORE}
    if not reading.second_axis or len(shapes) > 1 or len(shape := shapes.pop()) < 2:
        raise FormatError(
            f"the flags or rewards in {where} have more than one axis, which could be (steps, "
            "environments) or (episodes, steps). If all arrays begin with those, say which with "
            "--second-axis envs or steps"
        )
    for path in [path for path, column in columns.items() if column.shape[:2] != shape]:
        reading.skip(path, "not one row a step")
        del columns[path]
    axis = int(reading.second_axis == "envs")
    for index in range(shape[axis]):
        each = {path: lane(column, index, axis) for path, column in columns.items()}
        if not axis and (count := _count_written(_telling(each))) < shape[1]:
            reading.note("the zeros at the end of an episode are taken as padding")
            each = {path: rows(column, range(count)) for path, column in each.items()}
        yield Part(each, where, not axis)


def _telling(columns: Columns) -> list[Column]:
    """Those that are zero where nothing was written."""
    return [column for path, column in columns.items() if path[0] in names.CORE and path[0] != "not_done"]


def _written(reading: Reading, tree: Mapping[Any, Any], columns: Columns, where: str) -> Columns:
    """The rows that hold steps, oldest first: a file may have room for more, or be a ring."""
    lengths = {column.shape[0] for path, column in columns.items() if path[0] in names.CORE}
    room = min(lengths)
    size, cursor = (_number(tree, spellings, room) for spellings in (_SIZES, _CURSORS))
    if reading.rows is not None:
        if (count := reading.rows) > room:
            raise FormatError(f"--rows is {count}, but an array in {where} has only {room}")
    else:
        stated = cursor if cursor is not None and "full" in tree and not tree["full"] else size
        if stated is not None and stated < room:
            count, reason = stated, "lie past the size that it states"
        else:
            count, reason = max(_count_written(_telling(columns)), cursor or 0) or room, "are all zero"
        if len(lengths) > 1 and count >= room:
            raise unequal(columns, where)
        if count < room:
            reading.note(f"the last {room - count} rows {reason}, and are taken as unwritten; --rows decides")
    order = range(count) if not cursor or not cursor < count == room else ring(cursor, count)
    if not isinstance(order, range):
        reading.note(f"the arrays are taken as a ring whose oldest row is {cursor}")

    def has_a_row_a_step(column: Column) -> bool:
        is_longer = column.shape[0] > room and (count < room or not _count_written([column], room))
        return is_longer or column.shape[0] in lengths

    return {
        path: rows(column, order) if has_a_row_a_step(column) else column for path, column in columns.items()
    }


def _number(tree: Mapping[Any, Any], spellings: tuple[str, ...], most: int) -> int | None:
    values = [tree[key] for key in tree if isinstance(key, str) and plain(key) in spellings]
    return next((int(v) for v in values if isinstance(v, (int, np.integer)) and 0 <= v <= most), None)


def _count_written(columns: list[Column], start: int = 0) -> int:
    """The rows up to the last one from `start` on that is not all zeros or NaN; 0 if there is none."""
    count = 0
    for column in sorted(columns, key=row_bytes):
        for first, block in blocks(column, max(count, start)):
            if len(found := np.flatnonzero(((block != 0) & (block == block)).any(axis=1))):
                count = first + int(found[-1]) + 1
    return count


def write_hdf5(export: Export, path: str) -> None:
    with importing():
        from mmreplay.formats._containers import hdf5

    export.require_no_nul("HDF5")
    keys = export.keys(D4RL_NAMES, "/")
    with hdf5.create(path) as file:
        file.attrs[NOTE_KEY] = export.description(keys)
        for table in export.tables(keys, "/"):
            table.write_to(hdf5.create_array(file, table.name, table.shape, table.dtype))


def write_npz(export: Export, path: str) -> None:
    export.require_no_nul("npz")
    keys = export.keys(D4RL_NAMES, "/")
    with zipfile.ZipFile(path, "w") as archive:
        if len(description := export.description(keys, (1 << 16) - 1).encode()) < 1 << 16:
            archive.comment = description
        for table in export.tables(keys, "/"):
            blocks = (block.astype(table.dtype, copy=False) for block in table.blocks)
            npz.write_array(archive, table.name, table.shape, table.dtype, blocks)
