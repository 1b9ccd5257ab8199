"""Arrays with one row a step, such as D4RL's and d3rlpy's: in HDF5, npz, npy, Zarr, Parquet or a pickle."""

import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.fields import is_text
from mmreplay._schema.spellings import normalize_name
from mmreplay._util.arrays import Ids
from mmreplay._util.imports import importing
from mmreplay._util.trees import format_path
from mmreplay.errors import FormatError
from mmreplay.formats._containers import npz
from mmreplay.formats._containers.columns import DataColumns, take_rows
from mmreplay.formats._conversion import axes, filling, names, successors
from mmreplay.formats._conversion.descriptions import exported_names
from mmreplay.formats._conversion.names import FLAGS
from mmreplay.formats._conversion.normalise import LACKS, end_flags, flags, has, length
from mmreplay.formats._conversion.reading import NOTE_KEY, Part, Reading, attributes, keys_by_role, roles
from mmreplay.formats._conversion.writing import Export
from mmreplay.formats._datasets import tables

D4RL_NAMES = {"obs": "observations", "next_obs": "next_observations", "truncations": "timeouts"}
_LENGTHS = ("trajlengths", "episodelengths", "eplengths", "eplens", "lengths")
_FREE_CHARACTERS, _MOST_PADDING = 1 << 18, 8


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
        for key in tree.keys() - inner.keys():
            reading.skipped.setdefault(str(key), "it lies beside the steps")
        tree = attributes(*inner.values())
    return tree


def read(reading: Reading) -> Iterator[Part]:
    for where, content in reading.contents():
        tree = _table(reading, content)
        if (fixed := exported_names(reading, content)) is not None:
            columns = reading.named(tables.as_exported(reading, tree, fixed), fixed)
            yield Part(filling.written(reading, tree, columns, where) if reading.rows else columns, where)
        elif tables.has_an_episode_a_row(reading, tree, where):
            yield from tables.episodes(reading, tree, where)
        else:
            tree = tables.batches_joined(reading, tree, where) or tree
            yield from _parts(reading, successors.in_tree(reading, tree, where), where)


def _parts(reading: Reading, tree: Mapping[Any, Any], where: str) -> Iterator[Part]:
    several = reading.has_several_files
    columns = _with_bounds_as_marks(reading.named(tree, {("metadata",): (), ("meta",): ()}), where)
    if not (has(columns, "obs") or has(columns, "actions")):
        raise FormatError(
            f"{where} has neither observations nor actions, but {list(tree)[:20]}; name them with --map"
        )
    if axis := axes.second_axis(reading, columns, where):
        is_even = len({column.shape[0] for path, column in columns.items() if path[0] in names.CORE}) == 1
        columns = filling.written(reading, tree, columns, where) if is_even else columns
        yield from axes.parts(reading, columns, axis, where)
        return
    columns = successors.from_rows_without_actions(reading, columns, where)
    marked = any(has(columns, name) for name in (*FLAGS, names.LACKS_SUCCESSOR))
    marked = marked or any(map(names.is_episode_number, columns))
    room = length(columns, where)
    lasts = None if marked else filling.last_observations(columns, room)
    if lasts or (
        not reading.rows and (_has_one_more_observation(columns, where) or (several and not marked))
    ):
        columns = filling.without_spare_rows(reading, tree, columns, where)
    if lasts:
        yield Part(filling.with_last_observations(reading, columns, lasts, room, where), where)
        return
    if not marked:
        taken = "each file is one episode" if several else "all steps are one unfinished episode"
        reading.note(f"nothing marks the ends of episodes, so {taken}; name a flag with --map NAME=done")
    if has_last := _has_last_observation(columns, where):
        reading.note("with one more observation than steps, a file is taken as one episode")
    elif not reading.rows:
        columns = _with_final_values(reading, columns, where)
    whole = has_last or (several and not marked)
    columns = columns if whole and not reading.rows else filling.written(reading, tree, columns, where)
    yield Part(columns, where, ends_episode=whole, may_hide_resets=True)


def _has_one_more_observation(columns: DataColumns, where: str) -> bool:
    count = length(columns, where)
    core = {path: column.shape[0] - count for path, column in columns.items() if path[0] in names.CORE}
    return has(columns, "obs") and all(more == (path[0] == "obs") for path, more in core.items())


def _has_last_observation(columns: DataColumns, where: str) -> bool:
    """Whether it is one episode, with one more observation than steps."""
    if not _has_one_more_observation(columns, where):
        return False
    ends = [
        flags(columns[name,], name) for name in ("terminals", "truncations", "done") if (name,) in columns
    ]
    return not any(each[:-1].any() for each in ends)


def _with_final_values(reading: Reading, columns: DataColumns, where: str) -> DataColumns:
    """An array with one more row for each episode, or one more in all, gives its successor too."""
    count = length(columns, where)
    longer = {p: c for p, c in columns.items() if c.shape[0] > count and p[0] not in names.CORE[1:]}
    even = {path: column for path, column in columns.items() if column.shape[0] == count}
    if (
        not longer
        or not count
        or any(p[0] in names.CORE for p in columns.keys() - longer.keys() - even.keys())
    ):
        return columns
    terminals, truncations = end_flags(reading, even, count, Part(even, where))
    before = np.append(0, np.cumsum((terminals | truncations)[:-1]))
    for path, column in longer.items():
        if column.shape[0] == count + before[-1] + 1:
            places = np.arange(count) + before
        elif column.shape[0] == count + 1 and path[0] == "obs":
            places = np.arange(count)
            even[LACKS] = np.append((terminals | truncations)[:-1], False)
        else:
            continue
        reading.note(
            f"{reading.theirs('/'.join(path))} has the values after last steps too, and gives next_{path[0]}"
        )
        even[path] = take_rows(column, places)
        even.setdefault((f"next_{path[0]}", *path[1:]), take_rows(column, places + 1))
    return columns | even


def _with_bounds_as_marks(columns: DataColumns, where: str) -> DataColumns:
    """Some files list where episodes stop, or how long they are."""
    count = length(columns, where)
    for path, column in columns.items():
        is_lengths = normalize_name(path[0]) in _LENGTHS
        if len(path) == 1 and (is_lengths or path == ("episode_ends",)) and column.shape[0] < count:
            stops = np.cumsum(column[:]) if is_lengths else np.ravel(column[:])
            if stops[-1:].tolist() == [count]:
                rest = {other: each for other, each in columns.items() if other != path}
                return rest | {("episode_ends",): np.isin(np.arange(1, count + 1), stops)}
    return columns


def write_hdf5(export: Export, path: str) -> None:
    with importing():
        from mmreplay.formats._containers import hdf5

    export.require_no_nul("HDF5")
    keys = export.keys(D4RL_NAMES, "/")
    with hdf5.create(path) as file:
        file.attrs[NOTE_KEY] = export.description(keys)
        for table in export.tables(keys, "/"):
            table.write_to(hdf5.create_array(file, table.name, table.shape, table.dtype))


def write_npz(export: Export, file: str) -> None:
    export.require_no_nul("npz")
    keys = export.keys(D4RL_NAMES, "/")
    for path, key in keys.items():
        if is_text(export.fields[path]) and _is_too_uneven(export.lengths(path)):
            export.store_as_utf8(path)
            export.notes.append(
                f"{format_path(path)} is too uneven to pad, so it is stored as UTF-8 in {key}/values, with "
                f"each step's number of bytes in {key}/lengths"
            )
    with zipfile.ZipFile(file, "w") as archive:
        npz.write_comment(archive, export.description(keys))
        for table in export.tables(keys, "/"):
            npz.write_array(archive, table.name, table.shape, table.dtype, table.blocks)


def _is_too_uneven(lengths: Ids) -> bool:
    """NumPy pads each text to the longest, at four bytes a character."""
    padded = len(lengths) * int(lengths.max())
    return padded > _FREE_CHARACTERS + _MOST_PADDING * (int(lengths.sum()) + len(lengths))
