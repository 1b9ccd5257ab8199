"""Bringing the segments of every format into one form: columns of one length, two flags, and `next_obs`."""

import math
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np

from mmreplay._schema.conversion import float_dtype_for
from mmreplay._schema.flags import END_FLAGS
from mmreplay._util.arrays import Array, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    DataColumn,
    DataColumns,
    LazyColumn,
    iter_blocks,
    take_rows,
    take_rows_of_each,
)
from mmreplay.formats._reading import names, observations
from mmreplay.formats._reading.context import ImportContext, Segment

TERMINALS, TRUNCATIONS, REWARDS = ("terminals",), ("truncations",), ("rewards",)
LACKS_NEXT_OBS = (names.LACKS_SUCCESSOR,)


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
    count = count_steps(segment.columns, segment.where)
    columns = _fit_lengths(context, segment, count)
    if context.is_export:
        terminals, truncations = derive_end_flags(context, select_columns(columns, END_FLAGS), count, segment)
    else:
        terminals, truncations = derive_end_flags(context, columns, count, segment)
        columns = {path: column for path, column in columns.items() if path[0] not in names.MARKS}
    if segment.resets is not None:
        truncations = truncations | (segment.resets & ~terminals)
    # Without `next_obs`, only the distance between observations can show where the resets are.
    needs_check = context.derive_next_obs or (segment.may_hide_resets and not context.is_export)
    if needs_check and not has_field(columns, "next_obs") and not context.is_shuffled:
        terminals, truncations = context.memoize(
            ("resets", key), lambda: observations.align_flags(context, columns, terminals, truncations)
        )
    columns |= {TERMINALS: terminals, TRUNCATIONS: truncations}
    if REWARDS in columns:
        columns[REWARDS] = _as_float_rewards(columns[REWARDS], segment.where)
    return replace(segment, columns=_settle_next_obs(context, columns, segment.where))


def _fit_lengths(context: ImportContext, segment: Segment, count: int) -> DataColumns:
    """Return the columns that have `count` rows. In a whole episode, one more row also gives `next_NAME`."""
    columns: DataColumns = {}
    for path, column in segment.columns.items():
        if column.shape[0] == count:
            columns[path] = column
        elif column.shape[0] == count + 1 and segment.ends_episode and path[0] not in names.CORE_BUT_OBS:
            columns[path] = take_rows(column, range(count))
            if names.next_path(path) not in segment.columns:
                columns[names.next_path(path)] = take_rows(column, range(1, count + 1))
        elif path[0] in names.CORE:
            raise length_error(segment.columns, segment.where)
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


def _settle_next_obs(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
    """Deal with a `next_obs` that is missing in some rows or all: derive it, drop steps, or only say so."""
    if LACKS_NEXT_OBS in columns:
        return _drop_steps_without_next_obs(context, columns, where)
    if not has_field(columns, "obs"):
        if context.derive_next_obs:
            raise FormatError(f"{where} has no obs to derive next_obs from; name it with --map NAME=obs")
        context.note("nothing is taken for obs; to name it: --map NAME=obs, or NAME=obs/NAME for several")
    elif not has_field(columns, "next_obs"):
        if context.derive_next_obs:
            return _derive_next_obs(context, columns)
        context.note("no next_obs is stored, as the last observations are missing; see --derive-next-obs")
    return columns


def _derive_next_obs(context: ImportContext, columns: DataColumns) -> DataColumns:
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
            sum_rewards(columns, dropped),
            sum_rewards(columns),
        )
    return fold_final_rows(columns, ends)


def _drop_steps_without_next_obs(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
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
        sum_rewards(columns, lost),
    )
    columns[TRUNCATIONS] = truncations | (in_next_row(lost & truncations) & ~terminals)
    return take_rows_of_each(columns, np.flatnonzero(~lost))


def derive_end_flags(
    context: ImportContext, columns: DataColumns, count: int, segment: Segment
) -> tuple[Mask, Mask]:
    """Return the terminals and the truncations, from all the flags, marks and episode numbers there are."""
    given = read_all_flags(columns, segment.where)
    is_numbered = any(map(names.is_episode_number, columns))
    if "not_done" in given:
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
        if math.prod(columns[path].shape[1:]) == 1:
            numbers = np.ravel(columns[path][:])
            ends[:-1] |= numbers[1:] != numbers[:-1]

    if segment.ends_episode:
        early = terminals | truncations | ends
        if not segment.is_one_episode:
            # Only the run of flags at the very end counts: a flag may stay set for the last few steps.
            early = np.logical_and.accumulate(early[::-1])[::-1]
        early[-1:] = False
        if early.any() and (segment.is_one_episode or not (segment.may_hide_resets or is_numbered)):
            context.note("flags that are set before an episode's last step are cleared")
            terminals, truncations, ends = (mask & ~early for mask in (terminals, truncations, ends))
        ends[-1:] = True
    return terminals, truncations | (ends & ~terminals)


def fold_final_rows(
    columns: DataColumns, final: Mask, late: Collection[str] = (), cut: Mask | None = None
) -> DataColumns:
    """Return the steps, with `next_obs`, of a table in which some rows hold only a last observation.

    Args:
        columns: The table. Its last row is never a step.
        final: The rows that hold an episode's last observation, and are no steps.
        late: The names of the fields whose value for a step lies in the following row.
        cut: The rows whose following row is missing. They are no steps either.
    """
    is_no_step = final if cut is None else final | cut
    steps = np.flatnonzero(~is_no_step[:-1])
    result: DataColumns = {}
    for path, column in columns.items():
        result[path] = take_rows(column, steps + 1 if path[0] in late else steps)
        if path[0] == "obs":
            result[names.next_path(path)] = take_rows(column, steps + 1)
    ends = is_no_step[steps + 1]
    terminals = np.zeros(len(steps), bool)
    if "terminals" in late and TERMINALS in result:
        terminals = read_flags(result[TERMINALS], "terminals") & ends
    return result | {TERMINALS: terminals, TRUNCATIONS: ends & ~terminals}


# Small tools for columns and masks


def has_field(columns: DataColumns, name: str) -> bool:
    """Return whether there is a column or a group of that name."""
    return any(path[0] == name for path in columns)


def select_columns(columns: DataColumns, wanted: Collection[str]) -> DataColumns:
    """Return the columns that have one of those names, or lie in a group that has."""
    return {path: column for path, column in columns.items() if path[0] in wanted}


def is_wide(column: DataColumn) -> bool:
    """Return whether a column has more than one value a row."""
    return math.prod(column.shape[1:]) > 1


def count_steps(columns: DataColumns, where: str) -> int:
    """Return the number of steps. That is the number of actions, or else of what is most like them."""
    for name in ("actions", "rewards", "terminals", "done", "obs"):
        for column in select_columns(columns, [name]).values():
            return column.shape[0]
    if not columns:
        raise FormatError(f"{where} holds no arrays of steps")
    return Counter(column.shape[0] for column in columns.values()).most_common(1)[0][0]


def length_error(columns: DataColumns, where: str) -> FormatError:
    """Return the error for arrays with standard names whose lengths do not fit together."""
    lengths = {path[0]: column.shape[0] for path, column in select_columns(columns, names.CORE).items()}
    listed = ", ".join(f"{name} {length}" for name, length in lengths.items())
    return FormatError(f"the arrays in {where} differ in length ({listed}); see --rows and --map")


def read_flags(column: DataColumn, name: str) -> Mask:
    """Read a whole column of zeros and ones as a mask. `name` is for messages."""
    if is_wide(column):
        raise FormatError(
            f"{name} has shape {column.shape}, not one flag a step; see --second-axis and --map"
        )
    found = np.zeros(column.shape[0], bool)
    for first, block in iter_blocks(column):
        if block.dtype != bool and ((block != 0) & (block != 1)).any():
            raise FormatError(
                f"{name} holds values other than 0 and 1; if it is no flag, rename it with --map"
            )
        found[first : first + len(block)] = block[:, 0]
    return found


def read_all_flags(columns: DataColumns, where: str) -> dict[str, Mask]:
    """Read the flags and marks that are among the columns, and return them by name."""
    return {
        name: read_flags(columns[name,], f"{name} in {where}") for name in names.FLAGS if (name,) in columns
    }


def episode_numbers(columns: DataColumns) -> Array | None:
    """Read the first column that gives each row's episode a number, or return None if there is none."""
    for path, column in columns.items():
        if names.is_episode_number(path) and math.prod(column.shape[1:]) == 1 and not column.dtype.hasobject:
            return np.ravel(column[:])
    return None


def sum_rewards(columns: DataColumns, rows: Mask | None = None) -> float:
    """Return the sum of the rewards in those rows, or in all. It is 0 if no rewards are numbers."""
    rewards = columns.get(REWARDS)
    if rewards is None or rewards.dtype.hasobject:
        return 0.0
    total = 0.0
    with np.errstate(all="ignore"):
        for first, block in iter_blocks(rewards):
            chosen = block if rows is None else block[rows[first : first + len(block)]]
            total += float(chosen.real.sum(dtype=float))
    return total


def in_next_row(mask: Mask) -> Mask:
    """Return whether the mask is set in the row after each row."""
    return np.append(mask[1:], False)
