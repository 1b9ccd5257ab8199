"""Arrays that were allocated whole: which of their rows were written, and in which order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay._util.arrays import Array, true_runs
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumn, DataColumns, LazyColumn, ring_order, take_rows
from mmreplay.formats._reading import names, two_axes
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.normalize import count_steps, has_field, length_error
from mmreplay.formats._reading.observation_index import ObservationIndex

_SIZES = ("size", "crtsize", "currentsize", "cursize", "nstored", "numstored", "storedsteps")
_FULL = ("full", "isfull")


def take_written_rows(
    context: ImportContext, tree: Mapping[Any, Any], columns: DataColumns, where: str
) -> DataColumns:
    """Return the rows that hold steps, oldest first: a file may have room for more, or be a ring."""
    lengths = {column.shape[0] for path, column in columns.items() if path[0] in names.CORE}
    room = min(lengths)
    cursor = names.find_stated_number(tree, names.CURSORS, room)
    if context.rows is not None:
        if (count := context.rows) > room:
            raise FormatError(f"--rows is {count}, but an array in {where} has only {room}")
    else:
        stated = cursor if _says_not_full(tree) else None
        stated = names.find_stated_number(tree, _SIZES, room) if stated is None else stated
        is_stated = stated is not None and stated < room
        count = (stated or 0) if is_stated else max(_count_filled(columns, room, cursor), cursor or 0) or room
        if len(lengths) > 1 and count >= room:
            raise length_error(columns, where)
        _say_unwritten(context, room - count, is_stated)
    order = range(count) if not cursor or not cursor < count == room else ring_order(cursor, count)
    if not isinstance(order, range):
        context.note(f"the arrays are taken as a ring whose oldest row is {cursor}")

    def has_a_row_a_step(column: DataColumn) -> bool:
        is_longer = column.shape[0] > room and (count < room or not two_axes.count_written([column], room))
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
    is_stated = cursor is not None and _says_not_full(tree)
    observed = {path: c for path, c in columns.items() if path[0] == "obs" and c.shape[0] == room + 1}
    stated = cursor if cursor is not None else names.find_stated_number(tree, _SIZES, room)
    last = two_axes.count_written(list(observed.values())) - 1
    steps = columns | {path: take_rows(column, range(1, room + 1)) for path, column in observed.items()}
    count = (cursor or 0) if is_stated else _count_filled(steps, room, stated) or room
    if context.rows is None:
        _say_unwritten(context, room - count, is_stated)
    count = context.rows or count
    if count >= room:
        return columns
    sizes = {room: count, room + 1: count + (last >= count)}
    return {
        path: take_rows(column, range(sizes[column.shape[0]])) if column.shape[0] in sizes else column
        for path, column in columns.items()
    }


def _says_not_full(tree: Mapping[Any, Any]) -> bool:
    values = [tree[key] for key in tree if isinstance(key, str) and normalize_name(key) in _FULL]
    return any(not getattr(value, "shape", None) and not value for value in values)


def _say_unwritten(context: ImportContext, count: int, is_stated: bool) -> None:
    reason = "lie past the size that it states" if is_stated else "are all zero"
    context.add_counted_note(
        f"the last {{}} rows {reason}, and are taken as unwritten; --rows decides", count
    )


def _count_filled(columns: DataColumns, room: int, stated: int | None) -> int:
    """Count the rows before the zeros at the end. Among discrete observations, a few such rows are steps."""
    telling = two_axes.telling(columns)
    count = two_axes.count_written(telling)
    if (
        count >= room
        or count == stated
        or not has_field(columns, "obs")
        or not ObservationIndex(columns, room).is_discrete
    ):
        return count
    is_zero = ObservationIndex(columns, count).keys(telling) == 0
    longest = max((stop - start for start, stop in true_runs(is_zero, 0)), default=0)
    is_even = all(column.shape[0] == room for column in telling)
    return room if is_even and room - count <= 2 * longest + 1 else count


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
    context: ImportContext, columns: DataColumns, apart: Path, room: int, where: str
) -> DataColumns:
    """Use an array that has each episode's last observation, where no flag tells the episodes apart.

    Such a buffer has room for a whole number of episodes of one length, and a row for each in that array.
    """
    obs, lasts, count = columns["obs",], columns[apart], count_steps(columns, where)
    theirs = context.their_name(apart[0])
    steps, episodes = room // max(lasts.shape[0], 1), two_axes.count_written([lasts])
    if steps * lasts.shape[0] != room or steps * episodes != count:
        raise FormatError(
            f"{theirs} in {where} has the last observations of {episodes} episodes, but nothing says where "
            f"in the {count} steps those end. Name a flag with --map NAME=done; or, if the steps are one "
            f"run, leave it out with --map {theirs}="
        )
    context.note(f"{theirs} ends {episodes} episodes of {steps} steps, and gives next_obs")
    numbers = np.arange(count)
    ends = numbers % steps == steps - 1
    rest = {
        path: take_rows(column, range(count)) if column.shape[0] == count + 1 else column
        for path, column in columns.items()
        if path != apart
    }
    following, final = take_rows(obs, np.minimum(numbers + 1, count - 1)), take_rows(lasts, numbers // steps)

    def read(start: int, stop: int) -> Array:
        is_last = ends[start:stop].reshape(-1, *[1] * (len(obs.shape) - 1))
        return np.asarray(np.where(is_last, final[start:stop], following[start:stop]))

    reached = LazyColumn((count, *obs.shape[1:]), np.result_type(obs.dtype, lasts.dtype), read)
    return rest | {("next_obs",): reached, ("episode_ends",): ends}
