"""The columns of some steps under the standard names, and the questions that readers ask of them."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from mmreplay._schema.spellings import is_spelled
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import Path
from mmreplay.formats._containers.columns import (
    DataColumn,
    LazyColumn,
    is_text,
    iter_blocks,
    row_bytes,
    take_rows,
)
from mmreplay.formats._containers.values import describe_value
from mmreplay.formats._reading import names
from mmreplay.formats._reading.names import GAPS, REWARDS, TERMINALS, TRUNCATIONS
from mmreplay.formats._refusals import RefusalError, Remedy


class SegmentColumns(dict[Path, DataColumn]):
    """Columns by their paths. Until they are normalised, they may differ in length.

    A method that takes names matches them against the first part of each path, so "obs" also stands for all
    the columns in a group of that name. A method that returns columns makes a new dict of them.
    """

    def __or__(self, other: Mapping[Path, DataColumn]) -> "SegmentColumns":  # type: ignore[override]
        return SegmentColumns({**self, **other})

    @property
    def lengths(self) -> set[int]:
        """The different numbers of rows that the columns have."""
        return {column.shape[0] for column in self.values()}

    def has(self, *wanted: str) -> bool:
        """Return whether there is a column of one of those names."""
        return any(path[0] in wanted for path in self)

    def select(self, *wanted: str) -> "SegmentColumns":
        """Return the columns that have one of those names."""
        return SegmentColumns({path: column for path, column in self.items() if path[0] in wanted})

    def without(self, *unwanted: str) -> "SegmentColumns":
        """Return the columns that have none of those names."""
        return SegmentColumns({path: column for path, column in self.items() if path[0] not in unwanted})

    def named(self, spellings: Collection[str]) -> list[Path]:
        """Return the top-level columns that have one of those spellings, and one value a row."""
        return [p for p, c in self.items() if len(p) == 1 and is_spelled(p[0], spellings) and not is_wide(c)]

    def with_length(self, length: int) -> "SegmentColumns":
        """Return the columns that have exactly that many rows."""
        return SegmentColumns({path: column for path, column in self.items() if column.shape[0] == length})

    def take(self, ids: range | Ids) -> "SegmentColumns":
        """Return the rows with those numbers of each column."""
        return SegmentColumns({path: take_rows(column, ids) for path, column in self.items()})

    def take_index(self, index: int, axis: int) -> "SegmentColumns":
        """Return `column[index]` of each column if `axis` is 0, or `column[:, index]` if it is 1."""
        return SegmentColumns({path: _take_index(column, index, axis) for path, column in self.items()})

    def count_steps(self, where: str) -> int:
        """Return the number of steps, which is the length of the first standard array in the list below.

        Without any of those, return the most common length. Refuse a segment that has no columns.
        """
        for name in ("actions", "rewards", "terminals", "done", "obs"):
            for column in self.select(name).values():
                return column.shape[0]
        if not self:
            raise RefusalError(f"{where} holds no arrays of steps")
        return Counter(column.shape[0] for column in self.values()).most_common(1)[0][0]

    def find_gaps(self, name: str) -> Mask:
        """Return the rows in which a column of that name has an empty cell. All must have one length."""
        gaps = [column[:] > 0 for path, column in self.items() if path[:2] == (GAPS, name)]
        return np.asarray(np.any([np.zeros(min(self.lengths), bool), *gaps], axis=0))

    def find_written(self) -> Mask:
        """Return the rows that are not all zeros or NaN. All columns must have one length."""
        written = np.zeros(min(self.lengths), bool)
        for column in self.values():
            for first, block in iter_blocks(column):
                written[first : first + len(block)] |= is_written(block).any(axis=1)
        return written

    def sum_rewards(self, rows: Mask | None = None) -> float:
        """Return the sum of the rewards in those rows, or in all. It is 0 if no rewards are numbers."""
        rewards = self.get(REWARDS)
        if rewards is None or rewards.dtype.hasobject:
            return 0.0
        total = 0.0
        with np.errstate(all="ignore"):
            for first, block in iter_blocks(rewards):
                chosen = block if rows is None else block[rows[first : first + len(block)]]
                total += float(chosen.real.sum(dtype=float))
        return total

    def count_written_rows(self, start: int = 0) -> int:
        """Count the rows up to the last one that is not all zeros or NaN.

        Only the rows from `start` on are read. Return 0 if none of those was written.
        """
        count = 0
        # Narrow columns come first, so that the wide ones need only be read beyond the count so far.
        for column in sorted(self.values(), key=row_bytes):
            for first, block in iter_blocks(column, max(count, start)):
                written = np.flatnonzero(is_written(block).any(axis=1))
                if len(written):
                    count = first + int(written[-1]) + 1
        return count

    def to_transitions(
        self, final: Mask, late: Collection[str] = (), cut: Mask | None = None
    ) -> "SegmentColumns":
        """Turn rows of consecutive observations into steps that have `next_obs` and the two flags.

        A step's `next_obs` is the `obs` of the following row, so the very last row is never a step. The step
        before a `final` or `cut` row ends its episode. That step is truncated, unless "terminals" is in
        `late` and is set in the following row.

        Args:
            final: The rows that hold an episode's last observation, and are no steps.
            late: The names of the fields whose value for a step lies in the following row.
            cut: The rows whose following row is missing. They are no steps either.
        """
        is_no_step = final if cut is None else final | cut
        steps = np.flatnonzero(~is_no_step[:-1])
        result = SegmentColumns()
        for path, column in self.items():
            result[path] = take_rows(column, steps + 1 if path[0] in late else steps)
            if path[0] == "obs":
                result[names.next_path(path)] = take_rows(column, steps + 1)
        ends = is_no_step[steps + 1]
        terminals = np.zeros(len(steps), bool)
        if "terminals" in late and TERMINALS in result:
            terminals = read_flags(result[TERMINALS], "terminals") & ends
        return result | {TERMINALS: terminals, TRUNCATIONS: ends & ~terminals}


def _take_index(column: DataColumn, index: int, axis: int) -> DataColumn:
    if axis == 0:
        return LazyColumn(column.shape[1:], column.dtype, lambda a, b: column[index : index + 1][0, a:b])
    shape = (column.shape[0], *column.shape[2:])
    return LazyColumn(shape, column.dtype, lambda a, b: column[a:b][:, index])


def is_wide(column: DataColumn) -> bool:
    """Return whether a column has more than one value a row."""
    return math.prod(column.shape[1:]) > 1


def is_binary(values: Array) -> bool:
    """Return whether an array of numbers has only zeros and ones."""
    return bool(np.isin(values, (0, 1)).all())


def is_written(values: Array) -> Array:
    """Return which elements are neither zero, NaN nor empty."""
    if values.dtype.hasobject:
        return np.array([len(value) > 0 for value in values.flat]).reshape(values.shape)
    return np.asarray((values != 0) & (values == values))


def in_next_row(mask: Mask) -> Mask:
    """Return whether the mask is set in the row after each row."""
    return np.append(mask[1:], False)


def number_runs(is_last: Mask) -> Ids:
    """Return the number of each row's run, such as its episode or stream, given the runs' last rows."""
    numbers: Ids = np.cumsum(is_last) - is_last
    return numbers


def read_flags(column: DataColumn, name: str, where: str = "the source") -> Mask:
    """Read a column of zeros and ones as a mask, and refuse any other. `name` is the source's for it."""
    as_field = Remedy(f"If {name} is no flag", map={name: f"source_{name}".replace("/", "_")})
    if is_wide(column) or (column.dtype.hasobject and not is_text(column)):
        raise RefusalError(f"{name} in {where} has lists in its rows, not one flag a step", as_field)
    mask = np.zeros(column.shape[0], bool)
    for first, block in iter_blocks(column):
        if block.dtype != bool and (odd := (block != 0) & (block != 1)).any():
            row, value = first + odd.argmax() + 1, describe_value(block[odd.argmax(), 0])
            raise RefusalError(f"{name} in {where} holds {value} in row {row}, not 0 or 1", as_field)
        mask[first : first + len(block)] = block[:, 0]
    return mask


def ring_order(oldest: int, size: int) -> Ids:
    """Return the numbers of a full ring buffer's rows, from the oldest to the newest."""
    return np.roll(np.arange(size), -oldest)


def mark_last_rows(stops: Ids, count: int) -> Mask:
    """Return a mask of `count` rows, in which the row before each of the `stops` is set."""
    mask = np.zeros(count, bool)
    mask[stops[(stops > 0) & (stops <= count)].astype(np.int64) - 1] = True
    return mask
