"""What all formats share: arrays of one length, the two flags, and `next_obs`."""

import math
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np

from mmreplay._schema.conversion import float_dtype_for
from mmreplay._schema.flags import END_FLAGS
from mmreplay._util.arrays import Array, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumn, DataColumns, LazyColumn, iter_blocks, take_rows
from mmreplay.formats._reading import names, resets
from mmreplay.formats._reading.context import ImportContext, Segment

TERMINALS, TRUNCATIONS, REWARDS = ("terminals",), ("truncations",), ("rewards",)
LACKS_NEXT_OBS = (names.LACKS_SUCCESSOR,)


def normalize_segment(context: ImportContext, part: Segment, key: Hashable) -> Segment:
    """Return it with a column for each field, all of one length, with bool flags and with float rewards.

    `key` is the same for this part in every pass over the source.
    """
    derive_next_obs = context.derive_next_obs
    for path in part.columns:
        if len(path) > 1 and path[0] in (*END_FLAGS, *(() if context.is_export else names.MARKS)):
            raise FormatError(
                f"what is taken for {path[0]} in {part.where} is a group, such as a flag for each agent; "
                "name the one that ends episodes with --map GROUP/NAME=terminals, and keep the rest with "
                "--map GROUP=agent_flags"
            )
    count = count_steps(part.columns, part.where)
    columns = _fitted(context, part, count)
    if context.is_export:
        marks: DataColumns = {
            path: column for path, column in columns.items() if path in (TERMINALS, TRUNCATIONS)
        }
    else:
        marks, columns = columns, {path: c for path, c in columns.items() if path[0] not in names.MARKS}
    terminals, truncations = derive_end_flags(context, marks, count, part)
    truncations = truncations if part.resets is None else truncations | (part.resets & ~terminals)
    is_blind = not (has_field(columns, "next_obs") or context.is_shuffled)
    if is_blind and (derive_next_obs or (part.may_hide_resets and not context.is_export)):
        terminals, truncations = context.memoize(
            ("resets", key), lambda: resets.at_resets(context, columns, terminals, truncations)
        )
    columns |= {TERMINALS: terminals, TRUNCATIONS: truncations}
    if (rewards := columns.get(REWARDS)) is not None:
        if rewards.dtype.hasobject:
            raise FormatError(f"the rewards in {part.where} are not numbers")
        shape = rewards.shape if math.prod(rewards.shape[1:]) > 1 else (count,)
        dtype = rewards.dtype
        if dtype.kind not in "fc":
            dtype = np.result_type(np.float32, *{float_dtype_for(block) for _, block in iter_blocks(rewards)})
        columns[REWARDS] = LazyColumn(
            shape, dtype, lambda start, stop: rewards[start:stop].astype(dtype, copy=False)
        )
    if LACKS_NEXT_OBS in columns:
        return replace(part, columns=_with_successors(context, columns, part.where))
    if has_field(columns, "obs") and not has_field(columns, "next_obs"):
        if derive_next_obs:
            if context.is_shuffled:
                raise FormatError("next_obs cannot be derived from rows that are shuffled")
            last = terminals | truncations | (np.arange(count) == count - 1)
            if context.figures is not None:
                context.add_counted_note(
                    "next_obs is derived, so each episode's last step is dropped: {} steps, {} of them "
                    "terminal, "
                    "with rewards of {} out of {} in all",
                    last.sum(),
                    terminals.sum(),
                    *(sum_rewards(columns.get(REWARDS), mask) for mask in (last, None)),
                )
            return replace(part, columns=fold_final_rows(columns, terminals | truncations))
        context.note("no next_obs is stored, as the last observations are missing; see --derive-next-obs")
    elif not has_field(columns, "obs"):
        if derive_next_obs:
            raise FormatError(f"{part.where} has no obs to derive next_obs from; name it with --map NAME=obs")
        context.note("nothing is taken for obs; to name it: --map NAME=obs, or NAME=obs/NAME for several")
    return replace(part, columns=columns)


def _with_successors(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
    """A terminal step needs none. Another step that lacks its own must be a last one, and is dropped."""
    lacks, terminals, truncations = (
        read_flags(columns.pop(LACKS_NEXT_OBS), "next_obs"),
        columns[TERMINALS][:],
        columns[TRUNCATIONS][:],
    )
    if (stray := (lacks & ~terminals & ~truncations)[:-1]).any():
        raise FormatError(
            f"the column {context.their_name('next_obs')!r} in {where} is empty in row {stray.argmax() + 1}, "
            "which ends no episode; fill it in, or leave the column out with --map "
            f"{context.their_name('next_obs')}="
        )
    context.add_counted_note(
        "{} terminal steps have no next_obs of their own, so a stored obs stands in for it",
        (lacks & terminals).sum(),
    )
    if not (lost := lacks & ~terminals).any():
        return columns
    context.add_counted_note(
        "{} last steps have no next_obs and are not terminal, so they are dropped, with rewards of {}",
        lost.sum(),
        sum_rewards(columns.get(REWARDS), lost),
    )
    columns[TRUNCATIONS] = truncations | (np.append((lost & truncations)[1:], False) & ~terminals)
    kept = np.flatnonzero(~lost)
    return {path: take_rows(column, kept) for path, column in columns.items()}


def sum_rewards(rewards: DataColumn | None, where: Mask | None = None) -> float:
    if rewards is None or rewards.dtype.hasobject:
        return 0.0
    chosen = (b if where is None else b[where[first : first + len(b)]] for first, b in iter_blocks(rewards))
    with np.errstate(all="ignore"):
        return float(sum(block.real.sum(dtype=float) for block in chosen))


def has_field(columns: DataColumns, name: str) -> bool:
    return any(path[0] == name for path in columns)


def count_steps(columns: DataColumns, where: str) -> int:
    """The number of steps: one for each action."""
    for name in ("actions", "rewards", "terminals", "done", "obs"):
        for path, column in columns.items():
            if path[0] == name:
                return column.shape[0]
    if not columns:
        raise FormatError(f"{where} holds no arrays of steps")
    return Counter(column.shape[0] for column in columns.values()).most_common(1)[0][0]


def length_error(columns: DataColumns, where: str) -> FormatError:
    core = {path[0]: column.shape[0] for path, column in columns.items() if path[0] in names.CORE}
    lengths = ", ".join(f"{name} {count}" for name, count in core.items())
    return FormatError(f"the arrays in {where} differ in length ({lengths}); see --rows and --map")


def _fitted(context: ImportContext, part: Segment, count: int) -> DataColumns:
    """In a whole episode, an array with one more row also gives its successor."""
    columns: DataColumns = {}
    for path, column in part.columns.items():
        successor = (f"next_{path[0]}", *path[1:])
        if column.shape[0] == count:
            columns[path] = column
        elif column.shape[0] == count + 1 and part.ends_episode and path[0] not in names.CORE[1:]:
            columns[path] = take_rows(column, range(count))
            if successor not in part.columns:
                columns[successor] = take_rows(column, range(1, count + 1))
        elif path[0] in names.CORE:
            raise length_error(part.columns, part.where)
        else:
            context.skip(path, "not one row a step")
    return columns


def read_flags(column: DataColumn, name: str) -> Mask:
    if math.prod(column.shape[1:]) > 1:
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


def derive_end_flags(
    context: ImportContext, columns: DataColumns, count: int, part: Segment
) -> tuple[Mask, Mask]:
    given = {
        name: read_flags(columns[name,], f"{name} in {part.where}")
        for name in names.FLAGS
        if (name,) in columns
    }
    if "not_done" in given:
        given.setdefault("terminals" if "done" in given else "done", ~given["not_done"])
    if LACKS_NEXT_OBS in columns and not given and not _is_numbered(columns):
        context.note("a step without a next_obs is taken as terminal")
        given["terminals"] = read_flags(columns[LACKS_NEXT_OBS], "next_obs")
    for path in columns:
        if len(path) == 2 and path[1] == "TimeLimit.truncated" and "truncations" not in given:
            given["truncations"] = read_flags(columns[path], path[1])
    nothing = np.zeros(count, bool)
    truncations, done = given.get("truncations", nothing), given.get("done", nothing)
    terminals = given["terminals"] if "terminals" in given else done & ~truncations
    if done.any() and given.keys().isdisjoint(("terminals", "truncations")):
        context.note("done is taken to mean terminated; if it means a time limit: --map NAME=truncations")

    ends = done | given.get("episode_ends", nothing)
    if "episode_ends" in given and not part.ends_episode and (early := terminals & ~ends).any():
        context.note(f"terminals count only where an episode ends; {int(early.sum())} others are cleared")
        terminals = terminals & ends
    if "episode_starts" in given:
        ends[:-1] |= given["episode_starts"][1:]
    for path in filter(names.is_episode_number, columns):
        if math.prod(columns[path].shape[1:]) == 1:
            numbers = np.ravel(columns[path][:])
            ends[:-1] |= numbers[1:] != numbers[:-1]
    if part.ends_episode:
        # A flag may stay set for an episode's last few steps.
        flagged = terminals | truncations | ends
        early = flagged if part.is_one_episode else np.logical_and.accumulate(flagged[::-1])[::-1]
        early = early & (np.arange(count) < count - 1)
        if early.any() and (part.is_one_episode or not (part.may_hide_resets or _is_numbered(columns))):
            context.note("flags that are set before an episode's last step are cleared")
            terminals, truncations, ends = (each & ~early for each in (terminals, truncations, ends))
    ends[-1:] |= part.ends_episode
    return terminals, truncations | (ends & ~terminals)


def episode_numbers(columns: DataColumns) -> Array | None:
    found = (
        c for path, c in columns.items() if names.is_episode_number(path) and math.prod(c.shape[1:]) == 1
    )
    return next((np.ravel(column[:]) for column in found if not column.dtype.hasobject), None)


def _is_numbered(columns: DataColumns) -> bool:
    return any(map(names.is_episode_number, columns))


def fold_final_rows(
    columns: DataColumns, final: Mask, late: Collection[str] = (), cut: Mask | None = None
) -> DataColumns:
    """For tables in which a row that is `final`, and the last row, hold only the observation that came last.

    The `late` fields of a step lie in the following row. A row that is `cut` has no following row.
    """
    steps = np.flatnonzero(~(final if cut is None else final | cut)[:-1])
    result: DataColumns = {}
    for path, column in columns.items():
        result[path] = take_rows(column, steps + (path[0] in late))
        if path[0] == "obs":
            result["next_obs", *path[1:]] = take_rows(column, steps + 1)
    ends = (final if cut is None else final | cut)[steps + 1]
    terminals = (
        read_flags(result[TERMINALS], "terminals") if "terminals" in late and TERMINALS in result else None
    )
    terminals = np.zeros(len(steps), bool) if terminals is None else terminals & ends
    return result | {TERMINALS: terminals, TRUNCATIONS: ends & ~terminals}
