"""Checking a segment's order, streams and flags against its own observations, whatever its format.

The docstring of `mmreplay.formats` lists for users what the check does in each case. In the arrays here,
`is_last` is set at the last row of each stream, and `goes_on` where a row's `next_obs` is the following row's
`obs`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.scratch import RowReorderer
from mmreplay.formats._importing import reordering
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.observations import DISTINCT_SHARE, ObservationIndex, distinct_share
from mmreplay.formats._reading.segment_columns import SegmentColumns, in_next_row

_MOST_JUMPS = 0.4  # If a larger share of the steps jumps, unmarked resets cannot be the cause.
_JUMPS_NOTE = "of {1} steps inside episodes, {0} have a next_obs that is not the following obs"
_DOUBTED = ("terminals", "done")  # Sources also use these for 1 - done, or for reaching a goal.
_SUSPICIOUS_SHARE = 0.4  # If this share of the episodes has one step, a flag probably means something else.

FlagMasks = dict[str, Mask]
"""A segment's flags and marks, by their standard names."""


@dataclass
class _Corrections:
    """What the check has found. Its masks have the rows in the source's order."""

    flags: dict[str, Mask | None] = field(default_factory=dict)  # New masks by name. None drops the column.
    streams: list[Ids] | None = None  # The rows of each stream, or None if all rows stay as they are.
    resets: Mask | None = None  # The steps after which a reset had no mark.


def check_segment(context: ImportContext, segment: Segment, number: int) -> Iterator[Segment]:
    """Yield a corrected segment for each stream in the given segment.

    `number` is the segment's position in its source. The second pass finds the first pass's result by it.
    """
    count = segment.columns.count_steps(segment.where)
    if (context.envs or 1) > 1 and not segment.may_hide_resets:
        raise ArgumentError(
            f"--envs is for rows in one run, and {segment.where} has its own episodes or streams"
        )
    if context.is_export or context.is_shuffled or not count or not _has_regular_shapes(segment, count):
        yield segment
        return
    found = context.memoize(number, lambda: _OrderCheck(context, segment, count).run())
    columns = SegmentColumns(segment.columns)
    for name, mask in found.flags.items():
        columns.pop((name,), None)
        if mask is not None:
            columns[name,] = mask
    if found.streams is None:
        yield replace(segment, columns=columns, resets=found.resets)
        return
    reorderers = {}
    for path, column in columns.items():
        if column.shape[0] == count:
            reorderers[path] = RowReorderer(column, context.source.scratch)
        else:
            context.skip(path, "not one row a step")
    for rows in found.streams:
        stream = SegmentColumns({path: reorderer.reorder(rows) for path, reorderer in reorderers.items()})
        yield replace(segment, columns=stream, resets=None if found.resets is None else found.resets[rows])


def _has_regular_shapes(segment: Segment, count: int) -> bool:
    """Return whether each standard array has one row a step, and each flag one value a step.

    Other segments are not checked. `normalize_segment` fits their lengths, or refuses them.
    """
    flags = segment.columns.select(*names.FLAGS)
    are_single = all(len(path) == 1 and math.prod(flag.shape) == count for path, flag in flags.items())
    return are_single and segment.columns.select(*names.CORE).lengths <= {count}


class _OrderCheck:
    """The check of one segment. It keeps a current order of the rows, which each stage of `run` may improve.

    The properties give their values in that order.
    """

    def __init__(self, context: ImportContext, segment: Segment, count: int) -> None:
        self._context, self._segment = context, segment
        self._index = ObservationIndex(segment.columns, count)
        # These masks have the rows in the source's order.
        self._source_flags = segment.columns.read_masks((*names.FLAGS, names.LACKS_SUCCESSOR), segment.where)
        self._found = _Corrections()
        self._order: Ids | slice = slice(None)  # It is a slice for as long as no row has moved or gone.
        self._is_last: Mask = np.zeros(count, bool)  # Whether each row is the last of its stream.
        self._is_last[-1] = True

    def run(self) -> _Corrections:
        """Return the corrections. Raise `FormatError` if only the user can say what the rows mean."""
        segment = self._segment
        has_next_obs = bool(self._index.pairs)
        if segment.may_hide_resets:
            self._separate_streams()
        if has_next_obs and not segment.is_one_episode:
            self._correct_flags()
        if not segment.is_one_episode:
            self._drop_padding()
        if segment.may_hide_resets and "episode_ends" not in self._source_flags:
            self._keep_goal_flag_as_field()
        if has_next_obs and segment.may_hide_resets and self._context.envs is None:
            self._relink()
        if has_next_obs:
            self._judge_jumps()
            self._note_lost_last_observations()
        if not isinstance(self._order, slice):
            self._found.streams = np.split(self._order, np.flatnonzero(self._is_last[:-1]) + 1)
        return self._found

    @property
    def _flags(self) -> FlagMasks:
        return {name: mask[self._order] for name, mask in self._source_flags.items()}

    @property
    def _ends(self) -> Mask:
        """Where the flags end an episode."""
        return _episode_ends(self._flags, len(self._is_last))

    @property
    def _episode_numbers(self) -> Array | None:
        numbers = self._segment.columns.episode_numbers()
        return None if numbers is None or len(numbers) != self._index.count else numbers[self._order]

    @property
    def _number_ends(self) -> Mask:
        """Where the following row of the stream has another episode number."""
        numbers = self._episode_numbers
        if numbers is None:
            return np.zeros(len(self._is_last), bool)
        changes: Mask = np.append(numbers[1:] != numbers[:-1], False)
        return changes & ~self._is_last

    @property
    def _goes_on(self) -> Mask:
        """Where a row's `next_obs` is the `obs` of the following row of its stream."""
        index, order = self._index, self._order
        if isinstance(order, slice):
            return index.goes_on & ~self._is_last
        matches: Mask = index.next_obs_hashes[order] == np.roll(index.obs_hashes[order], -1)
        return matches & ~self._is_last

    def _doubted_flags(self) -> Iterator[tuple[str, str, Mask]]:
        """Yield the name, the source's name and the mask of each flag whose meaning is only a guess."""
        for name, mask in self._flags.items():
            if name in _DOUBTED and not self._context.has_chosen(name):
                yield name, self._context.their_name(name), mask

    def _in_source_order(self, mask: Mask) -> Mask:
        """Convert a mask from the current order to the source's. Rows that were dropped are not set."""
        reordered = np.zeros(self._index.count, bool)
        reordered[self._order] = mask
        return reordered

    def _set_flag(self, name: str, mask: Mask) -> None:
        self._source_flags[name] = self._found.flags[name] = self._in_source_order(mask)

    def _reorder(self, rows: Ids, is_last: Mask) -> None:
        """Keep only `rows`, which are positions in the current order, and make them the new order."""
        self._order = np.arange(self._index.count)[self._order][rows]
        self._is_last = is_last

    def _separate_streams(self) -> None:
        """If several environments take turns in the rows, put each one's rows together."""
        streams = reordering.find_streams(self._context, self._segment, self._index, self._ends)
        if not streams:
            return
        self._order = np.concatenate(streams)
        self._is_last[np.cumsum([len(rows) for rows in streams]) - 1] = True
        if self._episode_numbers is not None and not self._ends.any() and not self._number_ends.any():
            self._set_flag("episode_ends", self._is_last)  # Each stream is one numbered episode.

    def _correct_flags(self) -> None:
        """Correct the flags that are inverted, or are set one row late."""
        goes_on, has_successor = self._goes_on, ~self._is_last
        for name, theirs, mask in self._doubted_flags():
            on_where_set, on_where_clear = goes_on[mask & has_successor], goes_on[~mask & has_successor]
            # The flag is plausible as it is if the observations mostly break off where it is set.
            if not len(on_where_set) or on_where_set.mean() <= 0.5:
                continue
            has_evidence = (~mask).any() and (len(on_where_clear) or len(on_where_set) > 1)
            row_before = in_next_row(mask) & has_successor
            # It is inverted if they go on in at most one in twenty of the rows where it is clear.
            if has_evidence and on_where_clear.sum() <= len(on_where_clear) / 20:
                self._set_flag(name, ~mask)
                taken_as = "1 - done, since episodes go on where it is set and nowhere else"
            elif row_before.sum() > 1 and not goes_on[row_before].any():
                self._set_flag(name, row_before)
                taken_as = (
                    "set on the row after an episode's last, since that is where next_obs stops following"
                )
            else:
                continue
            self._context.note(f"{theirs} is taken as {taken_as}; --map {theirs}={name} takes it as it is")

    def _drop_padding(self) -> None:
        """Drop the rows that only repeat the end of an episode."""
        index, ends = self._index, self._ends
        repeated = _repeated_ends(ends, self._is_last)
        is_vouched_for = any(map(self._context.has_chosen, self._source_flags))
        if not repeated.any() or not index.obs_columns or is_vouched_for:
            return
        obs = index.obs_hashes[self._order]
        next_obs = index.next_obs_hashes[self._order] if index.pairs else None
        if not _is_padding(repeated, ends, obs, next_obs):
            return
        # If the observation never changes in the other rows either, as with a bandit, repeats are real steps.
        if self._segment.may_hide_resets and len(np.unique(obs[~repeated])) == 1:
            return
        if names.REWARDS in self._segment.columns:
            rewards = index.hash_rows([self._segment.columns[names.REWARDS]])[self._order]
            if not (_same_as_before(rewards) | (rewards == 0))[repeated].all():
                return  # A row with a reward of its own is a step.
        self._context.add_counted_note(
            "{} rows only repeat the end of an episode, and are dropped as padding; their rewards add up "
            "to {}",
            repeated.sum(),
            self._segment.columns.sum_rewards(self._in_source_order(repeated)),
        )
        kept = np.flatnonzero(~repeated)
        stream_numbers: Ids = np.cumsum(self._is_last) - self._is_last
        self._reorder(kept, np.diff(stream_numbers[kept], append=-1) != 0)

    def _keep_goal_flag_as_field(self) -> None:
        """Find a flag that is set in runs while the episode goes on, as at a goal in AntMaze.

        `next_obs` must show that, and other flags or the episode numbers must hold the real ends. A flag that
        is set in runs without such proof is refused.
        """
        index, is_last = self._index, self._is_last
        goes_on = self._goes_on if index.pairs else None
        if goes_on is not None and goes_on[:-1].all() and index.is_constant:
            goes_on = None  # The observations tell nothing.
        other_flags = {name: mask for name, mask in self._flags.items() if name not in _DOUBTED}
        other_ends = _episode_ends(other_flags, len(is_last)) | self._number_ends
        for name, theirs, mask in self._doubted_flags():
            in_runs = in_next_row(_repeated_ends(mask, is_last | other_ends))  # The next row has it too.
            if goes_on is not None:
                if not in_runs.any() or goes_on[in_runs].mean() < 0.9:
                    continue
                if other_ends.any() and goes_on[mask & ~other_ends & ~is_last].all():
                    self._context.note(
                        f"{theirs} is set while the run goes on, so it ends no episode and is kept as "
                        f"at_goal; --map {theirs}={name} takes it as it is"
                    )
                    self._found.flags |= {name: None, "at_goal": self._source_flags.pop(name)}
                    return
            if in_runs.sum() >= max(3, _SUSPICIOUS_SHARE * mask.sum()):
                raise FormatError(
                    f"{theirs} in {self._segment.where} is set on {mask.sum()} of {len(mask)} rows, and "
                    f"would make {in_runs.sum()} episodes of one step. If it marks a goal while the run "
                    f"goes on, keep it as a field with --map {theirs}=at_goal; if it is 1 - done, pass --map "
                    f"{theirs}=not_done; if the arrays are (episodes, steps), --second-axis steps; and if "
                    f"those episodes are real, --map {theirs}={name}"
                )

    def _relink(self) -> None:
        """Join runs of rows whose successors lie elsewhere, if observations are distinct enough to tell."""
        index, ends, goes_on = self._index, self._ends, self._goes_on
        loose = ~ends & ~goes_on  # These rows end no episode, and yet do not lead to the following row.
        if not loose.any():
            return
        # The last row of any unfinished run is loose. That matters only if it leads to the first row.
        if isinstance(self._order, slice) and not loose[:-1].any() and not index.goes_on[-1]:
            return
        obs, next_obs = index.obs_hashes[self._order], index.next_obs_hashes[self._order]
        if distinct_share(obs) < (1 if index.is_discrete else DISTINCT_SHARE):
            return
        may_follow = ~self._flags.get("episode_starts", np.zeros_like(ends))
        rows = reordering.relink_runs(obs, next_obs, goes_on & ~ends, loose, may_follow, index.is_discrete)
        if rows is None:
            return
        self._context.note(
            "the rows are put in the order in which next_obs leads to obs; --envs 1 leaves them as they are"
        )
        # If the source has flags, a run that stops without one is the end of a stream.
        is_last = (next_obs[rows] != np.roll(obs[rows], -1)) & ~ends[rows] & ends.any()
        is_last[-1] = True
        self._reorder(rows, is_last)

    def _judge_jumps(self) -> None:
        """Take a few jumps for resets that had no mark, and many for rows that are in no known order."""
        context, goes_on = self._context, self._goes_on
        is_inner = ~(self._ends | self._number_ends | self._is_last)
        jumps = is_inner & ~goes_on
        jump_count, inner_count = int(jumps.sum()), int(is_inner.sum())
        if not self._segment.may_hide_resets:
            context.inner_jumps += jump_count
            context.inner_steps += inner_count
        elif jump_count <= _MOST_JUMPS * (inner_count + 1) or goes_on.mean() > 1 - _MOST_JUMPS:
            context.add_counted_note(
                "{} steps are marked as truncated, since the following obs is not their next_obs", jump_count
            )
            self._found.resets = self._in_source_order(jumps) if jump_count else None
        else:
            if context.envs is None:
                self._refuse_flag_on_most_rows()
            _note_frequent_jumps(context, jump_count, inner_count)

    def _refuse_flag_on_most_rows(self) -> None:
        """Refuse a flag that is set on most rows, since it is probably inverted.

        The rows are in no known order, so their observations cannot settle that, and `sample` would return
        the wrong flag without any error.
        """
        for name, theirs, mask in self._doubted_flags():
            if mask.mean() > 0.5:
                raise FormatError(
                    f"{theirs} in {self._segment.where} is set on most rows, and the others do not lead to "
                    f"the following obs. If it is 1 - done, pass --map {theirs}=not_done; if it does end "
                    f"episodes, --map {theirs}={name}"
                )

    def _note_lost_last_observations(self) -> None:
        """Tell the user if truncated steps seem to have the observation after the reset as `next_obs`."""
        truncated = self._flags.get("truncations", np.zeros_like(self._is_last)) & ~self._is_last
        if truncated.sum() > 2 and self._goes_on[truncated].all():
            self._context.add_counted_note(
                "after {} truncated steps, next_obs is the following episode's first obs; if the "
                "environment was reset there, the real one is lost",
                truncated.sum(),
            )


def judge_jumps_in_fixed_order(context: ImportContext) -> None:
    """After the first pass, judge the jumps in all the segments whose order is fixed by their format."""
    jumps, inner_steps = context.inner_jumps, context.inner_steps
    if jumps > _MOST_JUMPS * (inner_steps + 1) or (jumps and context.envs):
        _note_frequent_jumps(context, jumps, inner_steps)
    else:
        note = f"{_JUMPS_NOTE}, so those episodes are cut there; --envs 1 keeps them whole"
        context.add_counted_note(note, jumps, inner_steps)


def _note_frequent_jumps(context: ImportContext, jumps: int, inner_steps: int) -> None:
    """Tell the user that many steps jump. They are stored all the same.

    If the user has stated their order with `envs`, let the task allow jumps. Otherwise no view joins them.
    """
    if context.envs is None:
        outcome = (
            "and no other order fits, so no window or episode joins those. If the rows are a sample of "
            "transitions, pass --shuffled; if N environments take turns, --envs N; if they are in order, "
            "with observations that are normalised or noised, --envs 1; and if a name is wrong, --map"
        )
    else:
        context.allows_jumps = True
        outcome = "so the task allows jumps"
    context.add_counted_note(f"{_JUMPS_NOTE}, {outcome}", jumps, inner_steps)


# These functions get the rows stream by stream, in order.


def _episode_ends(flags: FlagMasks, count: int) -> Mask:
    """Return where the flags say that an episode ends."""
    ends = np.zeros(count, bool)
    for name, mask in flags.items():
        if name == "episode_starts":
            ends[:-1] |= mask[1:]
        elif name == "not_done":
            ends |= ~mask
        elif not (name == "terminals" and "episode_ends" in flags):  # `episode_ends` overrules `terminals`.
            ends |= mask
    return ends


def _repeated_ends(ends: Mask, is_last: Mask) -> Mask:
    """Return the ends that come right after another in their stream. Each would be an episode of one step."""
    found: Mask = np.append(False, (ends & ~is_last)[:-1]) & ends
    return found


def _same_as_before(hashes: Array) -> Mask:
    """Return which rows have the same hash as the row before."""
    return np.append(False, hashes[1:] == hashes[:-1])


def _is_padding(repeated: Mask, ends: Mask, obs: Array, next_obs: Array | None) -> bool:
    """Return whether the `repeated` ends are padding. `obs` and `next_obs` are the hashes of the rows.

    Each of those rows must be zeros, or repeat its episode's last row or last observation. They must also
    fill all episodes up to one length, or be common while observations otherwise hardly recur.
    """
    is_idle = _same_as_before(obs)
    if next_obs is not None:
        stands_still = (obs == next_obs) & (is_idle | (obs == np.roll(next_obs, 1)))
        is_idle = (is_idle & _same_as_before(next_obs)) | stands_still
    if not (is_idle | (obs == 0))[repeated].all():
        return False
    padded_lengths = np.diff(np.flatnonzero(ends & ~in_next_row(repeated)), prepend=-1)
    if len(padded_lengths) > 1 and len(np.unique(padded_lengths)) == 1:
        return True
    return bool(repeated.sum() >= _SUSPICIOUS_SHARE * ends.sum() and distinct_share(obs[~repeated]) > 0.8)
