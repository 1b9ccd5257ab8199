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
from mmreplay.formats._datasets import tables
from mmreplay.formats._reading import empty_cells, names, preallocated, two_axes
from mmreplay.formats._reading.context import (
    DESCRIPTION_KEY,
    ImportContext,
    Segment,
    as_mapping,
    keys_by_role,
    roles_in,
)
from mmreplay.formats._reading.descriptions import read_description_of
from mmreplay.formats._reading.names import FLAGS
from mmreplay.formats._reading.normalize import (
    LACKS_NEXT_OBS,
    count_steps,
    derive_end_flags,
    has_field,
    read_flags,
)
from mmreplay.formats._writing.export import Export

D4RL_NAMES = {"obs": "observations", "next_obs": "next_observations", "truncations": "timeouts"}
_LENGTHS = ("trajlengths", "episodelengths", "eplengths", "eplens", "lengths")
_FREE_CHARACTERS, _MOST_PADDING = 1 << 18, 8


def recognises(context: ImportContext) -> bool:
    keys = keys_by_role(_table(context, context.first_content())).values()
    return len(keys) > 1 or any(len(key) > 1 for key in keys) or bool(context.chosen_names)


def _table(context: ImportContext, content: Any) -> Mapping[Any, Any]:
    """The level that has the arrays, which may lie inside some others."""
    tree = as_mapping(content)
    for _ in range(3):
        inner = {key: value for key in tree if len(roles_in(value := tree[key])) > 1}
        if len(roles_in(tree)) > 1 or not inner or read_description_of(context, content) is not None:
            break
        if len(inner) > 1:
            raise FormatError(
                f"{context.source.name} has steps under {list(inner)[:9]}; choose one with --key"
            )
        for key in tree.keys() - inner.keys():
            context.skipped.setdefault(str(key), "it lies beside the steps")
        tree = as_mapping(*inner.values())
    return tree


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        tree = _table(context, content)
        if (fixed := read_description_of(context, content)) is not None:
            columns = context.name_columns(tables.as_exported(context, tree, fixed), fixed)
            yield Segment(
                preallocated.take_written_rows(context, tree, columns, where) if context.rows else columns,
                where,
            )
        elif tables.has_an_episode_a_row(context, tree, where):
            yield from tables.episodes(context, tree, where)
        else:
            tree = tables.batches_joined(context, tree, where) or tree
            yield from _parts(context, empty_cells.fill_next_obs(context, tree, where), where)


def _parts(context: ImportContext, tree: Mapping[Any, Any], where: str) -> Iterator[Segment]:
    several = context.has_several_files
    columns = _with_bounds_as_marks(context.name_columns(tree, {("metadata",): (), ("meta",): ()}), where)
    if not (has_field(columns, "obs") or has_field(columns, "actions")):
        raise FormatError(
            f"{where} has neither observations nor actions, but {list(tree)[:20]}; name them with --map"
        )
    if axis := two_axes.detect_second_axis(context, columns, where):
        is_even = len({column.shape[0] for path, column in columns.items() if path[0] in names.CORE}) == 1
        columns = preallocated.take_written_rows(context, tree, columns, where) if is_even else columns
        yield from two_axes.split_segments(context, columns, axis, where)
        return
    columns = empty_cells.fold_rows_without_actions(context, columns, where)
    marked = any(has_field(columns, name) for name in (*FLAGS, names.LACKS_SUCCESSOR))
    marked = marked or any(map(names.is_episode_number, columns))
    room = count_steps(columns, where)
    lasts = None if marked else preallocated.find_last_observations(columns, room)
    if lasts or (
        not context.rows and (_has_one_more_observation(columns, where) or (several and not marked))
    ):
        columns = preallocated.drop_spare_rows(context, tree, columns, where)
    if lasts:
        yield Segment(preallocated.apply_last_observations(context, columns, lasts, room, where), where)
        return
    if not marked:
        taken = "each file is one episode" if several else "all steps are one unfinished episode"
        context.note(f"nothing marks the ends of episodes, so {taken}; name a flag with --map NAME=done")
    if has_last := _has_last_observation(columns, where):
        context.note("with one more observation than steps, a file is taken as one episode")
    elif not context.rows:
        columns = _with_final_values(context, columns, where)
    whole = has_last or (several and not marked)
    columns = (
        columns
        if whole and not context.rows
        else preallocated.take_written_rows(context, tree, columns, where)
    )
    yield Segment(columns, where, ends_episode=whole, may_hide_resets=True)


def _has_one_more_observation(columns: DataColumns, where: str) -> bool:
    count = count_steps(columns, where)
    core = {path: column.shape[0] - count for path, column in columns.items() if path[0] in names.CORE}
    return has_field(columns, "obs") and all(more == (path[0] == "obs") for path, more in core.items())


def _has_last_observation(columns: DataColumns, where: str) -> bool:
    """Whether it is one episode, with one more observation than steps."""
    if not _has_one_more_observation(columns, where):
        return False
    ends = [
        read_flags(columns[name,], name)
        for name in ("terminals", "truncations", "done")
        if (name,) in columns
    ]
    return not any(each[:-1].any() for each in ends)


def _with_final_values(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
    """An array with one more row for each episode, or one more in all, gives its successor too."""
    count = count_steps(columns, where)
    longer = {p: c for p, c in columns.items() if c.shape[0] > count and p[0] not in names.CORE[1:]}
    even = {path: column for path, column in columns.items() if column.shape[0] == count}
    if (
        not longer
        or not count
        or any(p[0] in names.CORE for p in columns.keys() - longer.keys() - even.keys())
    ):
        return columns
    terminals, truncations = derive_end_flags(context, even, count, Segment(even, where))
    before = np.append(0, np.cumsum((terminals | truncations)[:-1]))
    for path, column in longer.items():
        if column.shape[0] == count + before[-1] + 1:
            places = np.arange(count) + before
        elif column.shape[0] == count + 1 and path[0] == "obs":
            places = np.arange(count)
            even[LACKS_NEXT_OBS] = np.append((terminals | truncations)[:-1], False)
        else:
            continue
        context.note(
            f"{context.their_name('/'.join(path))} has the values after last steps too, and gives "
            f"next_{path[0]}"
        )
        even[path] = take_rows(column, places)
        even.setdefault((f"next_{path[0]}", *path[1:]), take_rows(column, places + 1))
    return columns | even


def _with_bounds_as_marks(columns: DataColumns, where: str) -> DataColumns:
    """Some files list where episodes stop, or how long they are."""
    count = count_steps(columns, where)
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
    keys = export.array_names(D4RL_NAMES, "/")
    with hdf5.create(path) as file:
        file.attrs[DESCRIPTION_KEY] = export.describe(keys)
        for table in export.arrays(keys, "/"):
            table.write_to(hdf5.create_array(file, table.name, table.shape, table.dtype))


def write_npz(export: Export, file: str) -> None:
    export.require_no_nul("npz")
    keys = export.array_names(D4RL_NAMES, "/")
    for path, key in keys.items():
        if is_text(export.fields[path]) and _is_too_uneven(export.lengths(path)):
            export.store_as_utf8(path)
            export.notes.append(
                f"{format_path(path)} is too uneven to pad, so it is stored as UTF-8 in {key}/values, with "
                f"each step's number of bytes in {key}/lengths"
            )
    with zipfile.ZipFile(file, "w") as archive:
        npz.write_comment(archive, export.describe(keys))
        for table in export.arrays(keys, "/"):
            npz.write_array(archive, table.name, table.shape, table.dtype, table.blocks)


def _is_too_uneven(lengths: Ids) -> bool:
    """NumPy pads each text to the longest, at four bytes a character."""
    padded = len(lengths) * int(lengths.max())
    return padded > _FREE_CHARACTERS + _MOST_PADDING * (int(lengths.sum()) + len(lengths))
