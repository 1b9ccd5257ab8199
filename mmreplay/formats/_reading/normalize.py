"""Bringing the segments of every format into one form: columns of one length, two flags, and `next_obs`."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from mmreplay._schema.conversion import float_dtype_for
from mmreplay._schema.flags import END_FLAGS
from mmreplay._util.arrays import Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumn, LazyColumn, iter_blocks, take_rows
from mmreplay.formats._reading import names, observations
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.names import LACKS_NEXT_OBS, REWARDS, TERMINALS, TRUNCATIONS
from mmreplay.formats._reading.segment_columns import SegmentColumns, in_next_row, is_wide, read_flags


def normalize_segment(context: ImportContext, segment: Segment, key: Hashable) -> Segment:
    """Return the segment with a column for each field, all of one length, with bool flags and float rewards.

    `key` must be the same for this segment in both passes over the source.
    """
    single_names = END_FLAGS if context.is_export else names.FLAGS
    for path in segment.columns:
        if len(path) > 1 and path[0] in single_names:
            raise FormatError(
                f"what is taken for {path[0]} in {segment.where} is a group, such as a flag for each agent; "
                "name the one that ends episodes with --map GROUP/NAME=terminals, and keep the rest with "
                "--map GROUP=agent_flags"
            )
    count = segment.columns.count_steps(segment.where)
    columns = _fit_lengths(context, segment, count)
    if context.is_export:
        terminals, truncations = derive_end_flags(context, columns.select(*END_FLAGS), count, segment)
    else:
        terminals, truncations = derive_end_flags(context, columns, count, segment)
        columns = columns.without(*names.MARKS)
    if segment.resets is not None:
        truncations = truncations | (segment.resets & ~terminals)
    # Without `next_obs`, only the distance between observations can show where the resets are.
    needs_check = context.derive_next_obs or (segment.may_hide_resets and not context.is_export)
    if needs_check and not columns.has("next_obs") and not context.is_shuffled:
        terminals, truncations = context.memoize(
            ("resets", key), lambda: observations.align_flags(context, columns, terminals, truncations)
        )
    columns |= {TERMINALS: terminals, TRUNCATIONS: truncations}
    if REWARDS in columns:
        columns[REWARDS] = _as_float_rewards(columns[REWARDS], segment.where)
    return replace(segment, columns=_settle_next_obs(context, columns, segment.where))


def _fit_lengths(context: ImportContext, segment: Segment, count: int) -> SegmentColumns:
    """Return the columns that have `count` rows. In a whole episode, one more row also gives `next_NAME`."""
    columns = SegmentColumns()
    for path, column in segment.columns.items():
        if column.shape[0] == count:
            columns[path] = column
        elif column.shape[0] == count + 1 and segment.ends_episode and path[0] not in names.CORE_BUT_OBS:
            columns[path] = take_rows(column, range(count))
            if names.next_path(path) not in segment.columns:
                columns[names.next_path(path)] = take_rows(column, range(1, count + 1))
        elif path[0] in names.CORE:
            raise segment.columns.length_error(segment.where)
        else:
            context.skip(path, "not one row a step")
    return columns


def _as_float_rewards(rewards: DataColumn, where: str) -> DataColumn:
    """Return the rewards as floats that hold them exactly, and as scalars if a step has only one."""
    if rewards.dtype.hasobject:
        raise FormatError(f"the rewards in {where} are not numbers")
    shape = rewards.shape if is_wide(rewards) else rewards.shape[:1]
    dtype = rewards.dtype
    if dtype.kind not in "fc":
        dtype = np.result_type(np.float32, *{float_dtype_for(block) for _, block in iter_blocks(rewards)})
    return LazyColumn(shape, dtype, lambda start, stop: rewards[start:stop].astype(dtype, copy=False))


def _settle_next_obs(context: ImportContext, columns: SegmentColumns, where: str) -> SegmentColumns:
    """Deal with a `next_obs` that is missing in some rows or all: derive it, drop steps, or only say so."""
    if LACKS_NEXT_OBS in columns:
        return _drop_steps_without_next_obs(context, columns, where)
    if not columns.has("obs"):
        if context.derive_next_obs:
            raise FormatError(f"{where} has no obs to derive next_obs from; name it with --map NAME=obs")
        context.note("nothing is taken for obs; to name it: --map NAME=obs, or NAME=obs/NAME for several")
    elif not columns.has("next_obs"):
        if context.derive_next_obs:
            return _derive_next_obs(context, columns)
        context.note("no next_obs is stored, as the last observations are missing; see --derive-next-obs")
    return columns


def _derive_next_obs(context: ImportContext, columns: SegmentColumns) -> SegmentColumns:
    """Take each step's `next_obs` from the following row, and drop the last step of each episode."""
    if context.is_shuffled:
        raise FormatError("next_obs cannot be derived from rows that are shuffled")
    terminals = columns[TERMINALS][:]
    ends = terminals | columns[TRUNCATIONS][:]
    if context.is_first_pass:  # The sums cost a pass over the rewards.
        dropped = ends.copy()
        dropped[-1:] = True
        context.add_counted_note(
            "next_obs is derived, so each episode's last step is dropped: {} steps, {} of them terminal, "
            "with rewards of {} out of {} in all",
            dropped.sum(),
            terminals.sum(),
            columns.sum_rewards(dropped),
            columns.sum_rewards(),
        )
    return columns.to_transitions(ends)


def _drop_steps_without_next_obs(
    context: ImportContext, columns: SegmentColumns, where: str
) -> SegmentColumns:
    """Keep a terminal step that lacks `next_obs`, since it needs none, and drop another last step that does.

    A step in the middle of an episode that lacks it is an error.
    """
    lacks = read_flags(columns.pop(LACKS_NEXT_OBS), "next_obs")
    terminals, truncations = columns[TERMINALS][:], columns[TRUNCATIONS][:]
    lost = lacks & ~terminals
    stray = (lost & ~truncations)[:-1]
    if stray.any():
        theirs = context.their_name("next_obs")
        raise FormatError(
            f"the column {theirs!r} in {where} is empty in row {stray.argmax() + 1}, which ends no episode; "
            f"fill it in, or leave the column out with --map {theirs}="
        )
    context.add_counted_note(
        "{} terminal steps have no next_obs of their own, so a stored obs stands in for it",
        (lacks & terminals).sum(),
    )
    if not lost.any():
        return columns
    context.add_counted_note(
        "{} last steps have no next_obs and are not terminal, so they are dropped, with rewards of {}",
        lost.sum(),
        columns.sum_rewards(lost),
    )
    columns[TRUNCATIONS] = truncations | (in_next_row(lost & truncations) & ~terminals)
    return columns.take(np.flatnonzero(~lost))


def derive_end_flags(
    context: ImportContext, columns: SegmentColumns, count: int, segment: Segment
) -> tuple[Mask, Mask]:
    """Return the terminals and the truncations, from all the flags, marks and episode numbers there are."""
    given = columns.read_masks(names.FLAGS, segment.where)
    is_numbered = any(map(names.is_episode_number, columns))
    if "not_done" in given:  # Beside `done`, it tells the terminal steps from the time limits.
        given.setdefault("terminals" if "done" in given else "done", ~given["not_done"])
    if LACKS_NEXT_OBS in columns and not given and not is_numbered:
        context.note("a step without a next_obs is taken as terminal")
        given["terminals"] = read_flags(columns[LACKS_NEXT_OBS], "next_obs")
    for path in columns:
        if path[1:] == ("TimeLimit.truncated",) and "truncations" not in given:
            given["truncations"] = read_flags(columns[path], path[1])
    unset = np.zeros(count, bool)
    truncations, done = given.get("truncations", unset), given.get("done", unset)
    terminals = given.get("terminals", done & ~truncations)
    if done.any() and given.keys().isdisjoint(END_FLAGS):
        context.note("done is taken to mean terminated; if it means a time limit: --map NAME=truncations")

    ends = done | given.get("episode_ends", unset)
    inner_terminals = int((terminals & ~ends).sum())
    if inner_terminals and "episode_ends" in given and not segment.ends_episode:
        context.note(f"terminals count only where an episode ends; {inner_terminals} others are cleared")
        terminals = terminals & ends
    if "episode_starts" in given:
        ends[:-1] |= given["episode_starts"][1:]
    for path in filter(names.is_episode_number, columns):
        if not is_wide(columns[path]):
            numbers = np.ravel(columns[path][:])
            ends[:-1] |= numbers[1:] != numbers[:-1]

    if segment.ends_episode:
        early = terminals | truncations | ends  # This becomes the flags that are set too early.
        if not segment.is_one_episode:
            # Only the run of flags at the very end counts: a flag may stay set for the last few steps.
            early = np.logical_and.accumulate(early[::-1])[::-1]
        early[-1:] = False
        if early.any() and (segment.is_one_episode or not (segment.may_hide_resets or is_numbered)):
            context.note("flags that are set before an episode's last step are cleared")
            terminals, truncations, ends = (mask & ~early for mask in (terminals, truncations, ends))
        ends[-1:] = True
    return terminals, truncations | (ends & ~terminals)
