"""Arrays that were allocated whole: which of their rows were written, and in which order.

`room` is the number of steps that the arrays could hold. A `tree` is the level of the file that has the
arrays, where a size or a ring's cursor may be stated beside them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay._util.arrays import Array, Ids, true_runs
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    DataColumn,
    DataColumns,
    LazyColumn,
    iter_blocks,
    ring_order,
    row_bytes,
    take_rows,
)
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.normalize import count_steps, has_field, length_error, select_columns
from mmreplay.formats._reading.observation_index import ObservationIndex

_SIZES = ("size", "crtsize", "currentsize", "cursize", "nstored", "numstored", "storedsteps")
_FULL = ("full", "isfull")


def take_written_rows(
    context: ImportContext, tree: Mapping[Any, Any], columns: DataColumns, where: str
) -> DataColumns:
    """Return the rows that hold steps, oldest first: a file may have room for more, or be a ring."""
    lengths = {column.shape[0] for column in select_columns(columns, names.CORE).values()}
    room = min(lengths)
    cursor = names.find_stated_number(tree, names.CURSORS, room)
    if context.rows is not None:
        count = context.rows
        if count > room:
            raise FormatError(f"--rows is {count}, but an array in {where} has only {room}")
    else:
        if _says_not_full(tree) and cursor is not None:
            stated: int | None = cursor
        else:
            stated = names.find_stated_number(tree, _SIZES, room)
        if stated is not None and stated < room:
            count = stated
        else:
            count = max(_count_steps_before_zeros(columns, room, cursor), cursor or 0) or room
        if len(lengths) > 1 and count >= room:
            raise length_error(columns, where)
        _note_unwritten(context, room - count, is_stated=count == stated)
    order: range | Ids = range(count)
    if cursor and cursor < count == room:
        order = ring_order(cursor, count)
        context.note(f"the arrays are taken as a ring whose oldest row is {cursor}")

    def has_a_row_a_step(column: DataColumn) -> bool:
        """A longer array does too, unless the others are full and it has values beyond them."""
        is_longer = column.shape[0] > room and (count < room or not count_written_rows([column], room))
        return is_longer or column.shape[0] in lengths

    return {
        path: take_rows(column, order) if has_a_row_a_step(column) else column
        for path, column in columns.items()
    }


def drop_spare_rows(
    context: ImportContext, tree: Mapping[Any, Any], columns: DataColumns, where: str
) -> DataColumns:
    """Return the written rows of arrays that are no ring. `obs` may have one more, which stays if written."""
    room = count_steps(columns, where)
    cursor = names.find_stated_number(tree, names.CURSORS, room)
    longer_obs = {path: c for path, c in columns.items() if path[0] == "obs" and c.shape[0] == room + 1}
    written_obs = count_written_rows(list(longer_obs.values()))
    is_stated = cursor is not None and _says_not_full(tree)
    if is_stated:
        count = cursor or 0
    else:
        stated = names.find_stated_number(tree, _SIZES, room) if cursor is None else cursor
        # A step is judged by the observation that it led to.
        next_obs = {path: take_rows(column, range(1, room + 1)) for path, column in longer_obs.items()}
        count = _count_steps_before_zeros(columns | next_obs, room, stated) or room
    if context.rows is None:
        _note_unwritten(context, room - count, is_stated=is_stated)
    else:
        count = context.rows
    if count >= room:
        return columns
    new_lengths = {room: count, room + 1: count + 1 if written_obs > count else count}
    return {
        path: take_rows(column, range(new_lengths[column.shape[0]]))
        if column.shape[0] in new_lengths
        else column
        for path, column in columns.items()
    }


def _says_not_full(tree: Mapping[Any, Any]) -> bool:
    """Return whether the file states that its ring is not full. Its cursor is its size then."""
    values = [tree[key] for key in tree if isinstance(key, str) and normalize_name(key) in _FULL]
    return any(not getattr(value, "shape", None) and not value for value in values)


def _note_unwritten(context: ImportContext, count: int, *, is_stated: bool) -> None:
    reason = "lie past the size that it states" if is_stated else "are all zero"
    context.add_counted_note(
        f"the last {{}} rows {reason}, and are taken as unwritten; --rows decides", count
    )


def _count_steps_before_zeros(columns: DataColumns, room: int, stated: int | None) -> int:
    """Count the rows before the zeros at the end.

    With discrete observations a real step can be all zeros. So the zeros at the end count as steps if their
    run is not much longer than the longest one before, unless the file has `stated` where the steps stop.
    """
    telling = zero_if_unwritten(columns)
    count = count_written_rows(telling)
    if count >= room or count == stated or not has_field(columns, "obs"):
        return count
    if not ObservationIndex(columns, room).is_discrete:
        return count
    is_zero = ObservationIndex(columns, count).hash_rows(telling) == 0
    longest_run = max((stop - start for start, stop in true_runs(is_zero, 0)), default=0)
    have_one_length = all(column.shape[0] == room for column in telling)
    return room if have_one_length and room - count <= 2 * longest_run + 1 else count


def zero_if_unwritten(columns: DataColumns) -> list[DataColumn]:
    """Return the columns that are zero where nothing was written. `not_done` may be allocated as ones."""
    return [column for path, column in columns.items() if path[0] in names.CORE and path[0] != "not_done"]


def count_written_rows(columns: list[DataColumn], start: int = 0) -> int:
    """Count the rows up to the last one that is not all zeros or NaN. Return 0 if none from `start` on is."""
    count = 0
    for column in sorted(columns, key=row_bytes):  # The small ones spare us most of the large ones.
        for first, block in iter_blocks(column, max(count, start)):
            written = np.flatnonzero(is_written(block).any(axis=1))
            if len(written):
                count = first + int(written[-1]) + 1
    return count


def is_written(values: Array) -> Array:
    """Return which elements are neither zero nor NaN."""
    return np.asarray((values != 0) & (values == values))


def find_last_observations(columns: DataColumns, room: int) -> Path | None:
    """Find an array that has a row for each episode, with the observation that it ended in."""
    obs = columns.get(("obs",))
    if obs is None or has_field(columns, "next_obs"):
        return None
    for path, column in columns.items():
        if names.is_last_observation(path) and column.shape[0] < room and column.shape[1:] == obs.shape[1:]:
            return path
    return None


def apply_last_observations(
    context: ImportContext, columns: DataColumns, last_path: Path, room: int, where: str
) -> DataColumns:
    """Make `next_obs` and the episodes' ends from the array that `find_last_observations` has found.

    Such a buffer has no flags. It has room for a whole number of episodes of one length, and that array has a
    row for each of them.
    """
    obs, last_obs = columns["obs",], columns[last_path]
    count = count_steps(columns, where)
    theirs = context.their_name(last_path[0])
    length = room // max(last_obs.shape[0], 1)
    episodes = count_written_rows([last_obs])
    if length * last_obs.shape[0] != room or length * episodes != count:
        raise FormatError(
            f"{theirs} in {where} has the last observations of {episodes} episodes, but nothing says where "
            f"in the {count} steps those end. Name a flag with --map NAME=done; or, if the steps are one "
            f"run, leave it out with --map {theirs}="
        )
    context.note(f"{theirs} ends {episodes} episodes of {length} steps, and gives next_obs")
    rows = np.arange(count)
    ends = rows % length == length - 1
    following = take_rows(obs, np.minimum(rows + 1, count - 1))
    final = take_rows(last_obs, rows // length)

    def read_next_obs(start: int, stop: int) -> Array:
        is_last = np.expand_dims(ends[start:stop], tuple(range(1, len(obs.shape))))
        return np.asarray(np.where(is_last, final[start:stop], following[start:stop]))

    others = {
        path: take_rows(column, range(count)) if column.shape[0] == count + 1 else column
        for path, column in columns.items()
        if path != last_path
    }
    next_obs = LazyColumn((count, *obs.shape[1:]), np.result_type(obs.dtype, last_obs.dtype), read_next_obs)
    return others | {("next_obs",): next_obs, ("episode_ends",): ends}
