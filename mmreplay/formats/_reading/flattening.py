"""Giving a segment one row for each step: the options `rows`, `oldest` and `second_axis`, and listed ends."""

import math

import numpy as np

from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.trees import Path
from mmreplay.formats._containers.columns import is_numeric, merge_first_axes, take_rows
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.layout import FINAL_ROW, NONZERO, SourceLayout
from mmreplay.formats._reading.observations import ObservationIndex
from mmreplay.formats._reading.segment_columns import SegmentColumns, is_wide, mark_last_rows, ring_order
from mmreplay.formats._refusals import RefusalError, Remedy

_BOUNDS = ("starts", "ends", "lasts", "lengths")


class FlatRows:
    """A segment's written rows along one axis, oldest first. Environments may still take turns in them.

    Attributes:
        columns: Those that have a row for each of the `count` steps.
        others: Those that have another length. Some may fit once the episodes are known.
        streams: The number of each row's stream, if the arrays had two leading axes.
        shares_obs: Whether `next_obs` is `obs` again, one step on.
        first_row: The row of a ring that now comes first.
        is_leftover: Whether each row lies after its episode, if (episodes, steps) come with their lengths.
    """

    def __init__(self, context: ImportContext, segment: Segment, layout: SourceLayout) -> None:
        self.context, self.segment = context, segment
        self.streams: Ids | None = None
        self.shares_obs = False
        self.is_leftover: Mask | None = None
        if segment.holds == "file":
            context.used |= {"--rows", "--oldest"}
        else:
            layout = layout.updated(rows=None, oldest=None)
        columns = _take_written(segment, layout)
        self.count = columns.count_steps(segment.where)
        unwritten = segment.columns.count_steps(segment.where) - self.count
        context.add_counted_note("the last {} rows are taken as unwritten", unwritten)
        if isinstance(layout.oldest, int) and layout.oldest > self.count:
            raise RefusalError(f"{segment.where} has only {self.count} rows, so none is row {layout.oldest}")
        oldest = 0 if layout.oldest is None else segment.stated_number(layout.oldest) % max(self.count, 1)
        self.first_row = oldest
        if layout.second_axis in ("envs", "steps") and segment.holds == "file":
            context.used.add("--second-axis")
            columns = self._merge_axes(columns, layout.second_axis, oldest)
            oldest = 0
        elif not layout.last_obs:
            columns = self._split_longer_obs(columns, layout.envs if isinstance(layout.envs, int) else 1)
        if layout.second_axis == "values" and any(column.shape[1:] for column in columns.values()):
            context.used.add("--second-axis")
        bounds = [self._read_bounds(columns, *each, layout) for each in layout.episode_arrays(*_BOUNDS)]
        if bounds:
            columns["episode_ends",] = np.any(bounds, axis=0)
        self.columns = columns.with_length(self.count)
        self.others = SegmentColumns({p: c for p, c in columns.items() if p not in self.columns})
        if layout.last_obs not in (None, FINAL_ROW):  # There may be room for one more observation.
            self.columns |= self.others.select("obs").with_length(self.count + 1).take(range(self.count))
            self.others = SegmentColumns({p: c for p, c in self.others.items() if p not in self.columns})
        if oldest:
            self.columns = self.columns.take(ring_order(oldest, self.count))
        if not self.others.has(*names.CORE) and not layout.last_obs:
            self._keep_first(context.most_rows(self.columns))
        self.index = ObservationIndex(self.columns, self.count)

    def _keep_first(self, most: float) -> None:
        """Keep only the beginning, when advice is being tried on a large source."""
        if most < self.count:
            count = int(most)
            self.columns, self.count = self.columns.take(range(count)), count
            self.streams = None if self.streams is None else self.streams[:count]

    def step_indicators(self) -> SegmentColumns:
        """Return the columns that are zero in padding. `obs` is not, if it holds a last observation there."""
        return zero_if_unwritten(self.columns.without("obs") if self.shares_obs else self.columns, self.count)

    def find(self, name: str, columns: SegmentColumns | None = None) -> Path:
        """Return the path of the column that an option names, which must have one value a row."""
        columns = self.columns if columns is None else columns
        path = self.segment.path_of(name)
        if path not in columns or is_wide(columns[path]):
            raise RefusalError(f"{self.segment.where} has no array {name!r} with one value in each row")
        return path

    def _read_bounds(self, columns: SegmentColumns, way: str, name: str, layout: SourceLayout) -> Mask:
        """Remove the array that lists the episodes' bounds, and return a mask of their last rows."""
        column = columns.pop(self.find(name, columns))
        listed = np.ravel(column[:]) if is_numeric(column) else np.full(1, np.nan)
        stops = np.cumsum(listed) if way == "lengths" else listed + (way == "lasts")
        room, are_rows = self.count, way == "lengths" and layout.second_axis == "steps"
        if self.streams is not None:
            if not are_rows or len(listed) != self.streams[-1] + 1:
                cause = f"with two leading axes, {name} can only have the length of each row of steps"
                raise RefusalError(cause, Remedy("If flags end the episodes", episodes=None))
            room, stops = self.count // len(listed), listed
        may_go_beyond = bool(layout.rows) and self.streams is None
        fits = (listed >= 0) & (listed == np.round(listed)) & (may_go_beyond | (stops <= room))
        if not fits.all():
            raise RefusalError(
                f"{name} in {self.segment.where} holds {listed[fits.argmin()]} in row {fits.argmin() + 1}, "
                f"so those are not the {way} of episodes in {room} steps"
            )
        if self.streams is not None:
            steps_left = np.subtract.outer(listed.astype(np.int64), np.arange(room)).ravel()
            self.is_leftover = steps_left < 1
            return np.asarray(steps_left == 1)
        return mark_last_rows(np.append(stops, self.count) if way == "starts" else stops, self.count)

    def _split_longer_obs(self, columns: SegmentColumns, envs: int) -> SegmentColumns:
        """Make `next_obs` from an `obs` that has one more row for each environment."""
        longer = columns.select("obs").with_length(self.count + envs)
        self.shares_obs = bool(longer) and not columns.has("next_obs")
        following = longer.take(range(envs, self.count + envs)) if self.shares_obs else {}
        return (
            columns | longer.take(range(self.count)) | {names.next_path(p): c for p, c in following.items()}
        )

    def _merge_axes(self, columns: SegmentColumns, axis: str, oldest: int) -> SegmentColumns:
        """Join two leading axes. An array that is one longer along time also gives `next_NAME`."""
        shape = leading_shape(columns)
        if shape is None:
            shapes = {self.segment.their_name(p): c.shape for p, c in columns.select(*names.CORE).items()}
            cause = f"the arrays in {self.segment.where} do not begin with the same two axes: {shapes}"
            raise RefusalError(cause, Remedy("If they have one leading axis", second_axis="values"))
        self.count, (size, width) = math.prod(shape), shape
        outer = np.roll(np.arange(size), -oldest)
        self.first_row = oldest * width if axis == "envs" else 0
        self.streams = np.arange(self.count) % width if axis == "envs" else np.arange(self.count) // width
        longer, step = ((size + 1, width), width) if axis == "envs" else ((size, width + 1), 1)
        # This has the merged rows that are steps, by the size of an array's second axis.
        rows = {each: np.add.outer(outer * each, np.arange(width)).ravel() for each in {width, longer[1]}}
        merged = SegmentColumns(columns)
        for path, column in columns.items():
            if column.shape[:2] in (shape, longer):
                merged[path] = take_rows(merge_first_axes(column), rows[column.shape[1]])
            if column.shape[:2] == longer and names.next_path(path) not in columns:
                merged[names.next_path(path)] = take_rows(merge_first_axes(column), rows[longer[1]] + step)
                self.shares_obs |= path[0] == "obs"
            elif column.shape[:2] not in (shape, longer) and axis == "steps" and column.shape[0] == size:
                merged[path] = take_rows(column, outer)  # It has a row for each episode.
        return merged


def leading_shape(columns: SegmentColumns) -> tuple[int, ...] | None:
    """Return the two sizes that all arrays begin with, or None. `obs` may have one more along either."""
    obs_columns = columns.select("obs").values()
    obs_shapes = {column.shape[:2] for column in obs_columns}
    others = columns.select(*names.CORE_BUT_OBS).items()
    other_shapes = {c.shape[:2] for path, c in others if path[0] not in names.FLAGS or is_wide(c)}
    shape, *rivals = other_shapes or obs_shapes or [()]
    if rivals or len(shape) < 2:
        return None
    # An `obs` vector that is one longer than the actions' vector is too common to mean anything by itself.
    scalars = columns.select("rewards", *names.FLAGS).values()
    allowed = {shape}
    if any(column.shape[:2] == shape for column in scalars) or all(obs.shape[2:] for obs in obs_columns):
        allowed |= {(shape[0] + 1, shape[1]), (shape[0], shape[1] + 1)}
    return shape if obs_shapes <= allowed else None


def room_for_steps(segment: Segment) -> int:
    """Return how many steps the arrays could hold."""
    steps = segment.columns.select("obs", "actions", "rewards", "next_obs")
    return min(steps.lengths, default=None) or segment.columns.count_steps(segment.where)


def zero_if_unwritten(columns: SegmentColumns, room: int) -> SegmentColumns:
    """Return the columns that are zero where no step was written. `not_done` may be allocated as ones."""
    indicators = columns.select(*names.CORE)
    if not columns.has("obs"):  # Many a step has the action 0 and no reward, so the other arrays count too.
        indicators |= columns.with_length(room)
    indicators = indicators.without("not_done")
    # If there is room for one more observation, a step is judged by the one that it led to.
    return indicators | indicators.select("obs").with_length(room + 1).take(range(1, room + 1))


def count_written(segment: Segment, layout: SourceLayout) -> int:
    """Return the number of rows that `rows` says were written."""
    room = room_for_steps(segment)
    if layout.rows == NONZERO:
        return min(zero_if_unwritten(segment.columns, room).count_written_rows(), room) or room
    return room if layout.rows is None else segment.stated_number(layout.rows)


def _take_written(segment: Segment, layout: SourceLayout) -> SegmentColumns:
    """Return the written rows. Unless `rows` is a number, an extra row of `obs` stays if it is written."""
    columns, room = SegmentColumns(segment.columns), room_for_steps(segment)
    if layout.rows is None:
        return columns
    count = count_written(segment, layout)
    if count > room:
        cause = f"{count} rows should be written, but an array in {segment.where} has only {room}"
        ring = Remedy("If that counts all steps that a ring has had", rows=None, oldest=layout.rows)
        raise RefusalError(cause, ring, Remedy("If they are all written, and in order", rows=room))
    for path, column in columns.items():
        may_have_last = path[0] == "obs" and column.shape[0] == room + 1 and isinstance(layout.rows, str)
        if may_have_last and SegmentColumns({path: column}).count_written_rows(count):
            columns[path] = take_rows(column, range(count + 1))
        elif column.shape[0] >= room:
            columns[path] = take_rows(column, range(count))
    return columns
