"""Flat arrays with a row for each step, such as D4RL's, in any type of file.

This reader is tried last, so it also takes home-made data sets, and has to work out how they are arranged.
It reads what `flat_writing.py` exports, too.
"""

import base64
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay._util.imports import importing
from mmreplay._util.trees import Path, nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import flatten_tree, is_numeric, take_rows
from mmreplay.formats._containers.scratch import RowSpool
from mmreplay.formats._containers.unpickling import unpickle
from mmreplay.formats._datasets.lists import episode_columns
from mmreplay.formats._reading import array_layouts, empty_cells, names, normalize
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping, keys_by_role, roles_in
from mmreplay.formats._reading.segment_columns import SegmentColumns, mark_last_rows

_EPISODE_LENGTH_NAMES = ("trajlengths", "episodelengths", "eplengths", "eplens", "lengths")
_PACKED_PREFIX = "BCJNG"  # RLlib packs arrays as LZ4 frames, which begin with this in base 64.


def recognises(context: ImportContext) -> bool:
    keys = keys_by_role(_find_steps(context, context.first_content())).values()
    # A single key of one letter, such as "a", is too little to go by.
    return len(keys) > 1 or any(len(key) > 1 for key in keys) or bool(context.chosen_names)


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        tree = _find_steps(context, content)
        exported_names = context.read_description_of(content)
        if exported_names is not None:
            yield _read_export(context, tree, exported_names, where)
            continue
        row_kind = context.memoize((where, "row kind"), partial(_find_row_kind, context, tree, where))
        if row_kind == "episodes":
            yield from _read_episodes(context, tree, where)
        else:
            tree = _join_batches(context, tree, where) if row_kind == "batches" else tree
            yield from _read_arrays(context, empty_cells.fill_next_obs(context, tree, where), where)


def _find_steps(context: ImportContext, content: Any) -> Mapping[Any, Any]:
    """Return the group that has the arrays of steps. It may lie up to three levels deep in the content.

    Raise `FormatError` if several groups have steps.
    """
    tree = as_mapping(content)
    for _ in range(3):
        inner = [key for key in tree if len(roles_in(tree[key])) > 1]
        if len(roles_in(tree)) > 1 or not inner or context.read_description_of(content) is not None:
            break
        if len(inner) > 1:
            raise FormatError(f"{context.source.name} has steps under {inner[:9]}; choose one with --key")
        for key in tree.keys() - set(inner):
            context.skipped.setdefault(str(key), "it lies beside the steps")
        tree = as_mapping(tree[inner[0]])
    return tree


def _read_export(context: ImportContext, tree: Any, exported: Mapping[Path, Path], where: str) -> Segment:
    """Read one of our own exports. `exported` says which field each array is."""
    arrays = tree
    if hasattr(tree, "ragged"):  # This is Parquet. Its column of episode numbers is left out.
        kept = [key for key in tree if (key,) in exported]
        arrays = {key: tree.ragged(key) if key in context.ragged_groups else tree[key] for key in kept}
    columns = context.name_columns(arrays, exported)
    if context.rows:
        columns = array_layouts.take_written_rows(context, tree, columns, where)
    return Segment(columns, where)


def _read_arrays(context: ImportContext, tree: Mapping[Any, Any], where: str) -> Iterator[Segment]:
    """Read arrays that have one leading axis, or two such as (steps, environments)."""
    columns = _bounds_as_marks(context.name_columns(tree, {("metadata",): (), ("meta",): ()}), where)
    if not columns.has("obs", "actions"):
        raise FormatError(
            f"{where} has neither observations nor actions, but {list(tree)[:20]}; name them with --map"
        )
    if axis := array_layouts.detect_second_axis(context, columns, where):
        if len(columns.select(*names.CORE).lengths) == 1:
            columns = array_layouts.take_written_rows(context, tree, columns, where)
        yield from array_layouts.split_segments(context, columns, axis, where)
    else:
        columns = empty_cells.fold_rows_without_actions(context, columns, where)
        yield _read_one_axis(context, tree, columns, where)


def _read_one_axis(context: ImportContext, tree: Any, columns: SegmentColumns, where: str) -> Segment:
    """Find where the episodes end, and which rows of the arrays were written."""
    is_marked = columns.has(*names.FLAGS, names.LACKS_SUCCESSOR) or any(map(names.is_episode_number, columns))
    is_episode_file = context.has_several_files and not is_marked
    capacity = columns.count_steps(where)
    last_obs = None if is_marked else array_layouts.find_last_observations(columns, capacity)
    if last_obs or (not context.rows and (_has_one_more_obs(columns, where) or is_episode_file)):
        columns = array_layouts.drop_spare_rows(context, tree, columns, where)
    if last_obs:
        columns = array_layouts.apply_last_observations(context, columns, last_obs, capacity, where)
        return Segment(columns, where)
    if not is_marked:
        taken = "each file is one episode" if is_episode_file else "all steps are one unfinished episode"
        context.note(f"nothing marks the ends of episodes, so {taken}; name a flag with --map NAME=done")
    if _has_one_more_obs(columns, where) and not _ends_before_last_step(columns):
        context.note("with one more observation than steps, a file is taken as one episode")
        is_episode_file = True
    elif not context.rows:
        columns = _split_final_values(context, columns, where)
    if context.rows or not is_episode_file:
        columns = array_layouts.take_written_rows(context, tree, columns, where)
    return Segment(columns, where, ends_episode=is_episode_file, may_hide_resets=True)


def _has_one_more_obs(columns: SegmentColumns, where: str) -> bool:
    """Return whether the observations, and no other standard array, have one row more than steps."""
    count = columns.count_steps(where)
    others_fit = columns.select(*names.CORE_BUT_OBS).lengths <= {count}
    return others_fit and columns.select("obs").lengths == {count + 1}


def _ends_before_last_step(columns: SegmentColumns) -> bool:
    """Return whether a flag ends an episode anywhere but at the last step."""
    return any(flag[:-1].any() for flag in columns.read_masks(names.ENDING).values())


def _split_final_values(context: ImportContext, columns: SegmentColumns, where: str) -> SegmentColumns:
    """Split each array that also holds the value after each episode's last step into `X` and `next_X`.

    Such an array has one more row for each episode. The observations may instead have one more row in all.
    """
    count = columns.count_steps(where)
    longer = {p: c for p, c in columns.items() if c.shape[0] > count and p[0] not in names.CORE_BUT_OBS}
    even = columns.with_length(count)
    has_misfit = any(path[0] in names.CORE for path in columns.keys() - longer.keys() - even.keys())
    if not longer or not count or has_misfit:
        return columns
    terminals, truncations = normalize.derive_end_flags(context, even, count, Segment(even, where))
    inner_ends = (terminals | truncations)[:-1]
    episode_numbers = np.append(0, np.cumsum(inner_ends))
    for path, column in longer.items():
        if column.shape[0] == count + episode_numbers[-1] + 1:
            rows = np.arange(count) + episode_numbers
        elif column.shape[0] == count + 1 and path[0] == "obs":
            rows = np.arange(count)
            # The row after an end is a new episode's.
            even[names.LACKS_NEXT_OBS] = np.append(inner_ends, False)
        else:
            continue
        name = context.their_name("/".join(path))
        context.note(f"{name} has the values after last steps too, and gives next_{path[0]}")
        even[path] = take_rows(column, rows)
        even.setdefault(names.next_path(path), take_rows(column, rows + 1))
    return columns | even


def _bounds_as_marks(columns: SegmentColumns, where: str) -> SegmentColumns:
    """Replace an array that lists where the episodes stop, or how long they are, with a column of marks."""
    count = columns.count_steps(where)
    for path, column in columns.items():
        is_lengths = normalize_name(path[0]) in _EPISODE_LENGTH_NAMES
        if len(path) == 1 and (is_lengths or path == ("episode_ends",)) and column.shape[0] < count:
            stops = np.cumsum(column[:]) if is_lengths else np.ravel(column[:])
            if stops[-1:].tolist() == [count]:
                del columns[path]
                return columns | {("episode_ends",): mark_last_rows(stops, count)}
    return columns


# Tables whose cells are lists


def _find_row_kind(context: ImportContext, tree: Any, where: str) -> str:
    """Return what a tree's rows are: "steps", "episodes", or "batches" of steps as in RLlib's JSON.

    The rows are batches if there is only one, or if each has a list of episode numbers. Lists that all have
    one length count as steps here, since they are read as arrays with two axes.
    """
    lengths = _list_lengths(context, tree, where)
    if lengths is None:
        return "steps"
    numbers = (tree.list_lengths(name) for name in tree if names.is_episode_number((name,)))
    if not context.second_axis and (len(lengths) == 1 or any(each is not None for each in numbers)):
        return "batches"
    return "episodes" if len(np.unique(lengths[lengths > 0])) > 1 else "steps"


def _read_episodes(context: ImportContext, table: Any, where: str) -> Iterator[Segment]:
    """Yield an episode for each row whose lists are not empty."""
    context.note("each row is taken as an episode")
    for number in np.flatnonzero(_list_lengths(context, table, where)).tolist():
        name = f"{where}, row {number + 1}"
        episode = empty_cells.fill_next_obs(context, _read_row(table, number, where), name)
        yield Segment(episode_columns(context, episode), name, ends_episode=True)


def _join_batches(context: ImportContext, table: Any, where: str) -> Mapping[Any, Any]:
    """Return a tree with the steps of all rows end to end."""
    if table.count == 1:
        return _read_row(table, 0, where)
    spools: dict[Path, RowSpool] = {}
    others: dict[Path, Any] = {}
    for number in range(table.count):
        for path, value in flatten_tree(_read_row(table, number, where)).items():
            if not is_numeric(value):
                others[path] = value
                continue
            if path not in spools:
                spools[path] = RowSpool(context.source.scratch.path(), value.shape[1:], value.dtype)
            if value.shape[1:] != spools[path].row_shape or not np.can_cast(value.dtype, spools[path].dtype):
                name = "/".join(path)
                raise FormatError(f"{name} has another shape or dtype in row {number + 1} of {where}")
            spools[path].append(value[:])
    return nest((others | {path: spool.column() for path, spool in spools.items()}).items())


def _list_lengths(context: ImportContext, tree: Any, where: str) -> Any:
    """Return the length of each row's list of rewards, or else of actions. Return None without such lists."""
    keys = keys_by_role(tree) | {ours: theirs for theirs, ours in context.chosen_names.items()}
    key = keys.get("rewards") or keys.get("actions")
    if not key or not hasattr(tree, "list_lengths"):
        return None
    return context.memoize((where, "lengths"), lambda: tree.list_lengths(key))


def _read_row(table: Any, number: int, where: str) -> dict[str, Any]:
    """Return one row's lists as columns. RLlib packs observations as a compressed pickle in base 64."""
    with importing():
        from mmreplay.formats._containers.arrow import open_lz4

    row = dict(table.row(number))
    for name, value in row.items():
        if isinstance(value, str) and value.startswith(_PACKED_PREFIX):
            row[name] = unpickle(open_lz4(base64.b64decode(value)), where)
    return row
