"""Proposing which rows are written, where a ring begins, and which arrays have a row for each episode."""

import numpy as np

from mmreplay._schema.spellings import is_spelled, normalize_name
from mmreplay._util.arrays import true_runs
from mmreplay.formats._containers.columns import is_numeric
from mmreplay.formats._proposing import axes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.flattening import (
    count_written,
    leading_shape,
    room_for_steps,
    zero_if_unwritten,
)
from mmreplay.formats._reading.layout import NONZERO, SourceLayout
from mmreplay.formats._reading.observations import ObservationIndex, hash_rows
from mmreplay.formats._reading.segment_columns import is_wide
from mmreplay.formats._refusals import RefusalError, Remedy

# These spellings are as `normalize_name` gives them. A *cursor* is the row that a ring would write next.
_CURSORS = ("ptr", "pos", "position", "idx", "index", "cursor", "top", "ctr", "pointer", "insertindex")
# These cursors may count past the end.
_COUNTERS = ("ptr", "ctr", "cursor", "pointer", "nextidx", "memcntr", "memcounter", "buffercounter")
_SIZES = ("size", "crtsize", "currentsize", "cursize", "nstored", "numstored", "storedsteps")
_LAST_OBS = [word + obs for word in ("last", "final", "terminal") for obs in ("obs", "observation")]
_BOUNDS_WORDS = {
    "lengths": ("length", "len"),
    "starts": ("start", "startidx", "startindic"),
    "ends": ("end",),
}
_BOUNDS_PREFIXES = ("episode", "ep", "traj", "trajectory", "path", "")
_BOUNDS = {
    way: [prefix + word for prefix in _BOUNDS_PREFIXES for word in words]
    for way, words in _BOUNDS_WORDS.items()
}


def propose(context: ImportContext, segment: Segment, layout: SourceLayout) -> SourceLayout:
    """Return the layout with all that `FlatRows` needs to know of a whole home-made file."""
    if segment.holds != "file" or context.is_export:
        return layout
    layout = layout.updated(second_axis=layout.second_axis or axes.propose(segment))
    layout = layout.updated(rows=layout.rows or _find_rows(segment))
    # In the file of one episode, a number such as `index` is no cursor.
    is_one_of_many = context.has_several_files and not segment.columns.has(*names.FLAGS)
    if layout.oldest is None and not is_one_of_many and not names.EPISODE_FILE.search(segment.where):
        layout = layout.updated(oldest=_find_oldest(segment, layout))
    if layout.second_axis == "steps" and not layout.episodes:
        return layout.updated(episodes=_find_row_lengths(segment))
    if layout.second_axis in ("envs", "steps"):
        return layout
    layout = layout.updated(episodes=layout.episodes or _find_listed_bounds(segment, layout))
    return layout if layout.last_obs else _with_last_observations(segment, layout)


def _named(segment: Segment, spellings: tuple[str, ...], most: float) -> str | None:
    """Return the name of the first number from 0 to `most` that has one of the spellings."""
    fits = (name for name, value in segment.numbers.items() if 0 <= value <= most)
    return next((name for name in fits if normalize_name(name) in spellings), None)


def _leads_on(segment: Segment, row: int) -> bool:
    """Return whether `next_obs` shows that the step in a row follows the one in the row before."""
    index = ObservationIndex(segment.columns.select("obs", "next_obs").take(range(row - 1, row + 1)), 2)
    return bool(index.pairs and not index.is_discrete and not index.is_constant and index.goes_on[0])


def _find_rows(segment: Segment) -> str | None:
    """Go by a size that the file states, or else by the zeros at the end."""
    numbers, room = segment.numbers, room_for_steps(segment)
    cursor = _named(segment, _CURSORS + _COUNTERS, room)
    stated = cursor if cursor and _named(segment, ("full", "isfull"), 0) else _named(segment, _SIZES, room)
    if stated and 0 < numbers[stated] < room and not _leads_on(segment, numbers[stated]):
        return stated
    indicators = zero_if_unwritten(segment.columns, room)
    count = indicators.count_written_rows()
    if not 0 < count < room or (cursor and numbers[cursor] == room):
        return None
    if cursor and count <= numbers[cursor]:
        return cursor
    if segment.columns.has("obs") and ObservationIndex(segment.columns, room).is_discrete:
        # A real step can then be all zeros. So they count unless their run is much longer than any before.
        runs = true_runs(hash_rows(indicators.values(), count) == 0, 0)
        longest = max((stop - start for start, stop in runs), default=0)
        if indicators.lengths == {room} and room - count <= 2 * longest + 1:
            return next((name for name, value in numbers.items() if value == count), None)
    return NONZERO


def _find_oldest(segment: Segment, layout: SourceLayout) -> str | None:
    """Return the name of a cursor that lies inside a full ring."""
    room = room_for_steps(segment)
    cursor = _named(segment, _CURSORS, room) or _named(segment, _COUNTERS, np.inf)
    if not cursor or not room or not segment.numbers[cursor] % room or count_written(segment, layout) != room:
        return None
    return None if _leads_on(segment, segment.numbers[cursor] % room) else cursor


def _with_last_observations(segment: Segment, layout: SourceLayout) -> SourceLayout:
    """Find an array that has a row for each episode, with the observation that it ended in."""
    columns, room = segment.columns, room_for_steps(segment)
    if ("obs",) not in columns or columns.has("next_obs", *names.FLAGS):
        return layout
    for path, column in columns.items():
        fits = 0 < column.shape[0] < room and column.shape[1:] == columns["obs",].shape[1:]
        if fits and is_spelled(path[0], _LAST_OBS):
            # Such a buffer has room for a whole number of episodes of one length.
            length, rest = divmod(room, column.shape[0])
            episodes = layout.episodes or (() if rest else (str(length),))
            return layout.updated(last_obs=segment.their_name(path), episodes=episodes)
    return layout


def _find_row_lengths(segment: Segment) -> tuple[str, ...]:
    """Find the array that says how much of each row of (episodes, steps) is used."""
    shape = leading_shape(segment.columns) or (0, 0)
    for path in segment.columns.named(_BOUNDS["lengths"]):
        column = segment.columns[path]
        if column.shape == shape[:1] and column.dtype.kind in "iu" and np.max(column[:]) <= shape[1]:
            return (f"lengths={segment.their_name(path)}",)
    return ()


def _find_listed_bounds(segment: Segment, layout: SourceLayout) -> tuple[str, ...]:
    """Find the arrays that say where the episodes begin or end, or how long they are."""
    found: dict[str, bool] = {}  # For each entry of `episodes`, this says whether it covers all steps.
    for path, column in segment.columns.items():
        if len(path) > 1 or not is_numeric(column) or is_wide(column):
            continue
        for way, spellings in _BOUNDS.items() if 0 < column.shape[0] < room_for_steps(segment) else ():
            if is_spelled(path[0], spellings):
                listed, count = np.ravel(column[:]), count_written(segment, layout)
                last = listed.sum() if way == "lengths" else listed.max()
                if way == "ends" and last == count - 1:
                    found[f"lasts={segment.their_name(path)}"] = True
                else:
                    is_whole = listed[0] == 0 and last <= count if way == "starts" else last == count
                    found[f"{way}={segment.their_name(path)}"] = is_whole
    whole = tuple(entry for entry, is_whole in found.items() if is_whole)
    if found and not whole and not segment.columns.with_length(room_for_steps(segment)).has(*names.FLAGS):
        way, _, name = min(found).partition("=")
        raise RefusalError(
            f"{name} in {segment.where} seems to list the {way} of episodes, but does not cover all steps",
            Remedy("If the other steps are an unfinished episode", episodes=(min(found),)),
            Remedy(f"If {name} is something else", map={name: ""}),
        )
    return whole
