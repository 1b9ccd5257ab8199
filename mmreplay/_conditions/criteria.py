"""The criteria that make up a selection, and how the arguments of `select` and `split` become criteria.

A criterion holds no results, and can be pickled. Its `str` appears in errors, and also identifies the
selection in a pickled `Shuffled`. So that text is the same in every process, and must not change.
"""

import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmreplay._conditions.columns import EpisodeColumns, StepColumns, group_or_ragged_error
from mmreplay._conditions.filters import TEXT_KINDS, Filter, parse_filter
from mmreplay._conditions.fingerprints import fingerprint
from mmreplay._conditions.functions import UserFunction
from mmreplay._schema.labels import DISCARDED, UNKNOWN, Label
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array, Ids, Mask, as_array, as_ids, splitmix64, squeezed
from mmreplay._util.runs import find
from mmreplay._util.trees import Path, field_path, flatten, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

_SHOWN_CHARACTERS = 200  # A longer text of a condition is cut here, and gets a fingerprint of the whole.

_FirstIdsOf = Callable[[Ids], Ids]
"""Returns the first ids of some steps' episodes, and refuses ids that do not exist."""


@dataclass(frozen=True, eq=False)
class NamedSteps:
    """Which steps the ids of a condition have meant. A rewind may give those ids to others."""

    timeline: int  # The timeline in which the selection was made.
    checksums: Ids  # The checksum of each id's step, or -1 if that was not stored.


@dataclass(frozen=True, eq=False)
class StepCriterion:
    """The `where=` of `select`, which tests each step by itself."""

    # A `Filter`, a `UserFunction`, a dict of the values that fields must equal, or a sorted array of ids.
    condition: Any
    named: NamedSteps | None = None  # A selection sets this if the condition is ids.

    def mask(self, columns: StepColumns) -> Mask:
        """Return which of the steps meet the condition."""
        if isinstance(self.condition, Filter):
            return self.condition.evaluate(columns.for_filter).true
        if isinstance(self.condition, UserFunction):
            return self.condition.mask("where=", columns, columns.size, "step")
        if isinstance(self.condition, np.ndarray):
            return find(self.condition, columns["ids"])[1]
        mask = np.ones(columns.size, bool)
        for path, value in self.condition.items():
            column = columns[path]
            if not isinstance(column, np.ndarray):
                raise group_or_ragged_error(path)
            mask &= _rows_equal(f"where= for {format_path(path)}", column, value)
        return mask

    def __str__(self) -> str:
        return f"where={_format_condition(self.condition)}"


@dataclass(frozen=True, eq=False)
class EpisodeCriterion:
    """The `episodes=` of `select`, or one side of a split by a count. It tests episodes that have ended."""

    # A `Filter`, a `UserFunction`, a `LowestHashes`, a dict of the values that columns must equal, a sorted
    # array of first ids, or True for every episode that has ended.
    condition: Any
    # If set, the selection holds all steps except those of the episodes that meet the condition.
    is_complement: bool = False
    # The labels that only other shards have. They give a name and a dtype, but hold no values.
    other_labels: Mapping[str, Label] = field(default_factory=dict)
    named: NamedSteps | None = None  # A selection sets this if the condition is ids.

    @property
    def needs_all(self) -> bool:
        """Whether the result for one episode can depend on the other episodes."""
        return isinstance(self.condition, (UserFunction, LowestHashes))

    def mask(self, columns: EpisodeColumns) -> Mask:
        """Return which of the episodes meet the condition. The caller applies `is_complement`."""
        condition, columns = self.condition, self._with_other_labels(columns)
        if isinstance(condition, Filter):
            return condition.evaluate(columns.for_filter).true
        if isinstance(condition, np.ndarray):
            return find(condition, columns.column("first_ids").values)[1]
        if isinstance(condition, LowestHashes):
            return condition.mask(columns.identities + columns.id_offset)
        mask = np.ones(columns.size, bool)
        if not columns.size or condition is True:
            return mask
        if isinstance(condition, UserFunction):
            return condition.mask("episodes=", columns.shown(), columns.size, "episode")
        for name, value in condition.items():
            mask &= _episodes_with_value(columns, name, value)
        return mask

    def describe_unknown_label(self, columns: EpisodeColumns) -> str:
        """Return a phrase on the first label that the condition names but no episode has, or else ""."""
        condition, columns = self.condition, self._with_other_labels(columns)
        unknown = []
        if isinstance(condition, Filter):
            unknown = ["/".join(name.path) for name in condition.names() if not columns.resolve_name(name)]
        elif isinstance(condition, dict):
            unknown = [name for name in condition if name not in columns.names]
        if not unknown:
            return ""
        return f"no episode has the label {unknown[0]!r:.60}; the columns are {', '.join(columns.names)}"

    def _with_other_labels(self, columns: EpisodeColumns) -> EpisodeColumns:
        return columns._replace(labels={**self.other_labels, **columns.labels})

    def __str__(self) -> str:
        return f"{'all but ' if self.is_complement else ''}episodes={_format_condition(self.condition)}"


@dataclass(frozen=True)
class LowestHashes:
    """The condition of a split by a count: the `count` episodes whose identities have the lowest hashes.

    Among episodes that have the same identity, the older ones come first.
    """

    count: int
    seed: int

    def mask(self, identities: Ids) -> Mask:
        if self.count >= len(identities):
            return np.ones(len(identities), bool)
        hashed = split_hashes(identities, self.seed)
        limit = np.partition(hashed, self.count)[self.count]
        mask: Mask = hashed < limit
        ties = np.flatnonzero(hashed == limit)
        mask[ties[: self.count - np.count_nonzero(mask)]] = True
        return mask

    def __str__(self) -> str:
        return f"Lowest(count={self.count}, seed={self.seed})"


@dataclass(frozen=True)
class SplitSide:
    """One side of a split by a share.

    Only an episode's identity decides its side, so episodes that have not ended yet get a side too.
    """

    share: float  # The share of the episodes that go to the validation side.
    seed: int
    is_val: bool

    def mask(self, identities: Ids) -> Mask:
        """Return which of the episodes are on this side."""
        top_53_bits = split_hashes(identities, self.seed) >> np.uint64(11)
        return np.asarray((top_53_bits < self.share * 2**53) == self.is_val)

    def __str__(self) -> str:
        return f"the {'val' if self.is_val else 'train'} side of split({self.share}, seed={self.seed})"


Criterion = StepCriterion | EpisodeCriterion | SplitSide


def split_hashes(identities: Ids, seed: int) -> Array:
    """Hash with SplitMix64, started from the hashed seed. Users' splits depend on it, so it never changes."""
    increments = (identities.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return splitmix64(splitmix64(np.array([seed], np.uint64)) + increments)


def selection_criteria(where: Any, episodes: Any, first_ids_of: _FirstIdsOf) -> tuple[Criterion, ...]:
    """Check the arguments of `select`, and return them as criteria.

    `episodes=` comes first, so that it sees the episodes before `where=` has removed any.
    """
    criteria: list[Criterion] = []
    if episodes is not None:
        criteria.append(EpisodeCriterion(_episode_condition(episodes, first_ids_of)))
    if where is not None:
        criteria.append(StepCriterion(_step_condition(where, first_ids_of)))
    return tuple(criteria)


def _episode_condition(episodes: Any, first_ids_of: _FirstIdsOf) -> Any:
    """Check the argument `episodes=`, and return it as the condition of an `EpisodeCriterion`."""
    if isinstance(episodes, Mapping):
        for name in episodes:
            _check_column_name(name)
        return {name: _value_to_equal(f"episodes= for {name!r}", value) for name, value in episodes.items()}
    if isinstance(episodes, str):
        condition = parse_filter(episodes)
        for name in condition.names():
            _check_column_name(name.path[0])
        return condition
    if callable(episodes):
        return UserFunction(episodes)
    return True if episodes is True else np.unique(first_ids_of(_checked_ids("episodes", episodes)))


def _step_condition(where: Any, first_ids_of: _FirstIdsOf) -> Any:
    """Check the argument `where=`, and return it as the condition of a `StepCriterion`."""
    if isinstance(where, Mapping):
        leaves: dict[Path, Any] = {}
        for key, nested in where.items():
            leaves |= {field_path(key) + path[1:]: value for path, value in flatten({"": nested}).items()}
        return {path: _value_to_equal(format_path(path), value) for path, value in leaves.items()}
    if isinstance(where, str):
        return parse_filter(where)
    if callable(where):
        return UserFunction(where)
    ids = _checked_ids("where", where)
    first_ids_of(ids)  # This raises an error for ids that do not exist.
    return np.unique(ids)


def split_criteria(
    earlier: tuple[Criterion, ...], size: Any, seed: Any, episode_count: Callable[[], int]
) -> tuple[Criterion, Criterion]:
    """Check the arguments of `split`, and return the criteria (train, val).

    `size` is val's share if it is a float, and otherwise its number of episodes. `earlier` has the criteria
    of the selection that is being split. Each split among them changes the seed, since the same hashes would
    not divide one of its sides again.
    """
    splits = sum(isinstance(each, SplitSide) or isinstance(each.condition, LowestHashes) for each in earlier)
    seed = (whole_number("seed", seed, 0, 2**64 - 1) + (splits << 32)) % 2**64
    if isinstance(size, (float, np.floating)):
        share = real_number("a share", size, 0, 1)
        if not 0 < share < 1:
            raise ArgumentError(
                f"a share must lie between 0 and 1, not be {size}; a count of episodes is an int"
            )
        return SplitSide(share, seed, is_val=False), SplitSide(share, seed, is_val=True)
    lowest = LowestHashes(whole_number("the share or count", size, 1), seed)
    available = episode_count()
    if available < lowest.count:
        raise ArgumentError(
            f"val cannot have {lowest.count} episodes, since only {available} have ended; or pass a share"
        )
    return EpisodeCriterion(lowest, is_complement=True), EpisodeCriterion(lowest)


def equality_key(criteria: tuple[Criterion, ...]) -> Hashable:
    """Return a value that is equal for equal selections. A selection with a function equals only itself."""
    conditions = [getattr(each, "condition", None) for each in criteria]
    return *map(str, criteria), *(each for each in conditions if isinstance(each, UserFunction))


def _check_column_name(name: Any) -> None:
    """Raise an error unless `episodes=` may test a column of that name."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a column of the episodes is named by text, not {name!r:.60}")
    if name == DISCARDED:
        raise ArgumentError("no selection has a discarded episode; episodes(all=True) lists them")


def _value_to_equal(what: str, value: Any) -> Array:
    """Check a value that a column's rows must equal, and return a copy of it as an array."""
    if isinstance(value, (list, tuple, set)) and any(isinstance(item, str) for item in value):
        raise ArgumentError(
            f"{what} must be one value; for one of several, pass a filter such as 'x in (a, b)'"
        )
    # `str.__str__` gives the plain text of a subclass of `str`, such as an enum's member.
    return np.array(str.__str__(value), object) if isinstance(value, str) else as_array(what, value).copy()


def _checked_ids(what: str, value: Any) -> Ids:
    try:
        return as_ids(sorted(value) if isinstance(value, (set, frozenset)) else value).ravel()
    except ArgumentError as error:
        raise ArgumentTypeError(
            f"{what} must be a filter, a function, a dict of values or ids, not {value!r:.60}"
        ) from error


def _episodes_with_value(columns: EpisodeColumns, name: str, value: Array) -> Mask:
    """Return which episodes have that value in the column `name`.

    An episode that lacks the label matches only NaN, which is what `episodes()` shows for it.
    """
    values, is_set = columns.column(name)
    if values.dtype == UNKNOWN:
        return is_set  # No episode has the label, so this is false in every row.
    mask = _rows_equal(f"episodes= for {name!r}", values, value) & is_set
    return mask | ~is_set if value.dtype.kind == "f" and np.isnan(value).all() else mask


def _rows_equal(what: str, column: Array, value: Array) -> Mask:
    """Return which rows equal the value in all their elements. NaN equals NaN here."""
    is_text = column.dtype.kind in TEXT_KINDS
    if is_text != (value.dtype.kind == "O"):
        kind = "text" if is_text else column.dtype
        raise ArgumentTypeError(f"{what} is {value.tolist()!r:.60}, but the column is {kind}")
    if value.ndim and squeezed(value.shape) != squeezed(column.shape[1:]):
        raise ArgumentError(
            f"{what} has shape {value.shape}, and a row {column.shape[1:]}; for one of several values, pass "
            "a filter such as 'x in (1, 2)'"
        )
    column, value = column.reshape(len(column), -1), value.ravel()
    if column.dtype.kind == value.dtype.kind == "f":
        with np.errstate(over="ignore"):
            value = value.astype(column.dtype)  # Round it as the column's values were rounded.
        return np.asarray(((column == value) | (np.isnan(column) & np.isnan(value))).all(axis=1))
    return np.asarray((column == value).all(axis=1))


def _format_condition(condition: Any) -> str:
    """Return text that is the same in every process, and differs for every other condition."""
    if isinstance(condition, np.ndarray):
        return f"{len(condition)} ids (#{zlib.crc32(condition.tobytes()):08x})"
    if isinstance(condition, dict):
        names = [key if isinstance(key, str) else format_path(key) for key in condition]
        text = repr({name: value.tolist() for name, value in zip(names, condition.values(), strict=True)})
    elif isinstance(condition, Filter):
        text = repr(str(condition))
    else:
        return str(condition)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}… (#{fingerprint(text)})"
