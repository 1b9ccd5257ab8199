"""What a selection is made of: conditions on steps and on episodes. They hold no state, and pickle."""

import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmreplay._conditions.columns import EpisodeColumns, StepColumns
from mmreplay._conditions.filter_parser import parse_filter
from mmreplay._conditions.filters import Filter
from mmreplay._conditions.fingerprints import fingerprint
from mmreplay._conditions.functions import UserFunction
from mmreplay._schema.labels import DISCARDED, UNKNOWN, Label, find
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array, Ids, Mask, as_array, as_ids, splitmix64, squeezed
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import field_path, flatten, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError, Error

_SHOWN_CHARACTERS = 200


@dataclass(frozen=True, eq=False)
class Where:
    """On each step by itself: a filter, a function, values by path, or ids in order."""

    condition: Any

    def mask(self, columns: StepColumns) -> Mask:
        if isinstance(self.condition, Filter):
            return self.condition.truth(columns.for_filter).true
        if isinstance(self.condition, UserFunction):
            return _called("where=", self.condition, columns, columns.size, "step")
        if isinstance(self.condition, np.ndarray):
            return find(self.condition, columns["ids"])[1]
        mask = np.ones(columns.size, bool)
        for path, value in self.condition.items():
            if not isinstance(column := columns[path], np.ndarray):
                raise ArgumentError(
                    f"{format_path(path)} is a group or ragged; give where= a function, or a field in it"
                )
            mask &= _equal(f"where= for {format_path(path)}", column, value)
        return mask

    def __str__(self) -> str:
        return f"where={_shown(self.condition)}"


@dataclass(frozen=True, eq=False)
class Episodes:
    """On ended episodes: a filter, a function, a `Lowest`, values by name, first ids in order, or True."""

    condition: Any
    is_rest: bool = False  # Whether it takes all steps but those of the episodes that meet it.
    other_labels: Mapping[str, Label] = field(default_factory=dict)  # Those of other shards, without values.

    @property
    def needs_all(self) -> bool:
        """Whether the verdict on one episode can depend on the others."""
        return isinstance(self.condition, (UserFunction, Lowest))

    def mask(self, columns: EpisodeColumns) -> Mask:
        condition, columns = self.condition, self._with_other_labels(columns)
        if isinstance(condition, Filter):
            return condition.truth(columns.for_filter).true
        if isinstance(condition, np.ndarray):
            return find(condition, columns.column("first_ids").values)[1]
        if isinstance(condition, Lowest):
            return condition.mask(columns.identities + columns.id_offset)
        mask = np.ones(columns.size, bool)
        if not columns.size or condition is True:
            return mask
        if isinstance(condition, UserFunction):
            return _called("episodes=", condition, columns.shown(), columns.size, "episode")
        for name, value in condition.items():
            mask &= _has_value(columns, name, value)
        return mask

    def lack(self, columns: EpisodeColumns) -> str:
        """Say which label it names that no episode has, and which there are. Empty if there is none."""
        columns, unknown = self._with_other_labels(columns), []
        if isinstance(self.condition, Filter):
            unknown = ["/".join(name.path) for name in self.condition.names() if not columns.name_of(name)]
        elif isinstance(self.condition, dict):
            unknown = [name for name in self.condition if name not in columns.names]
        if not unknown:
            return ""
        return f"no episode has the label {unknown[0]!r:.60}; the columns are {', '.join(columns.names)}"

    def _with_other_labels(self, columns: EpisodeColumns) -> EpisodeColumns:
        return columns._replace(labels={**self.other_labels, **columns.labels})

    def __str__(self) -> str:
        return f"{'all but ' if self.is_rest else ''}episodes={_shown(self.condition)}"


@dataclass(frozen=True)
class Lowest:
    """For `Episodes`: that many with the lowest hashes. Of those with one identity, the older comes first."""

    count: int
    seed: int

    def mask(self, identities: Ids) -> Mask:
        if self.count >= len(identities):
            return np.ones(len(identities), bool)
        own = hashes(identities, self.seed)
        limit = np.partition(own, self.count)[self.count]
        mask: Mask = own < limit
        mask[np.flatnonzero(own == limit)[: self.count - np.count_nonzero(mask)]] = True
        return mask


@dataclass(frozen=True)
class SplitSide:
    """Of a split by a share. It needs only an episode's identity, so it takes open ones too."""

    share: float
    seed: int
    is_val: bool

    def mask(self, identities: Ids) -> Mask:
        is_val = hashes(identities, self.seed) >> np.uint64(11) < self.share * 2**53
        return np.asarray(is_val == self.is_val)

    def __str__(self) -> str:
        return f"the {'val' if self.is_val else 'train'} side of split({self.share}, seed={self.seed})"


Criterion = Where | Episodes | SplitSide


def hashes(identities: Ids, seed: int) -> Array:
    """SplitMix64, started from the mixed seed. People's splits depend on it, so it never changes."""
    return splitmix64(
        splitmix64(np.array([seed], np.uint64))
        + (identities.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    )


def criteria_for(where: Any, episodes: Any, first_ids_of: Callable[[Ids], Ids]) -> tuple[Criterion, ...]:
    """The arguments of `select`, checked. `episodes=` sees the table before `where=` has thinned it."""
    criteria: list[Criterion] = []
    if isinstance(episodes, Mapping):
        criteria.append(Episodes({_name(name): _value(name, value) for name, value in episodes.items()}))
    elif isinstance(episodes, str):
        criteria.append(Episodes(_episode_filter(episodes)))
    elif callable(episodes):
        criteria.append(Episodes(UserFunction(episodes)))
    elif episodes is True:
        criteria.append(Episodes(True))
    elif episodes is not None:
        criteria.append(Episodes(np.unique(first_ids_of(_ids("episodes", episodes)))))
    if isinstance(where, Mapping):
        leaves = {
            field_path(key) + path[1:]: v
            for key, each in where.items()
            for path, v in flatten({"": each}).items()
        }
        criteria.append(Where({path: _wanted(format_path(path), value) for path, value in leaves.items()}))
    elif isinstance(where, str):
        criteria.append(Where(parse_filter(where)))
    elif callable(where):
        criteria.append(Where(UserFunction(where)))
    elif where is not None:
        first_ids_of(ids := _ids("where", where))  # It refuses those that do not exist.
        criteria.append(Where(np.unique(ids)))
    return tuple(criteria)


def meaning_of(criteria: tuple[Criterion, ...]) -> Hashable:
    """Return what equal selections have in common. One with a function equals only itself."""
    conditions = [getattr(each, "condition", None) for each in criteria]
    return *map(str, criteria), *(each for each in conditions if isinstance(each, UserFunction))


def sides_for(
    earlier: tuple[Criterion, ...], size: Any, seed: Any, episode_count: Callable[[], int]
) -> tuple[Criterion, Criterion]:
    """(train, val) for the arguments of `split`. A side that is split again needs other hashes."""
    depth = sum(isinstance(each, SplitSide) or isinstance(each.condition, Lowest) for each in earlier)
    seed = (whole_number("seed", seed, 0, 2**64 - 1) + (depth << 32)) % 2**64
    if isinstance(size, (float, np.floating)):
        if not 0 < (share := real_number("a share", size, 0, 1)) < 1:
            raise ArgumentError(
                f"a share must lie between 0 and 1, not be {size}; a count of episodes is an int"
            )
        return SplitSide(share, seed, False), SplitSide(share, seed, True)
    lowest = Lowest(whole_number("the share or count", size, 1), seed)
    if (available := episode_count()) < lowest.count:
        raise ArgumentError(
            f"val cannot have {lowest.count} episodes, since only {available} have ended; or pass a share"
        )
    return Episodes(lowest, is_rest=True), Episodes(lowest)


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a column of the episodes is named by text, not {name!r:.60}")
    return name


def _episode_filter(text: str) -> Filter:
    condition = parse_filter(text)
    for name in condition.names():
        _refuse_discarded(name.path[0])
    return condition


def _value(name: str, value: Any) -> Any:
    _refuse_discarded(name)
    return _wanted(f"episodes= for {name!r}", value)


def _refuse_discarded(name: str) -> None:
    if name == DISCARDED:
        raise ArgumentError("no selection has a discarded episode; episodes(all=True) lists them")


def _wanted(what: str, value: Any) -> Array:
    """A value that a column is to equal."""
    if isinstance(value, (list, tuple, set)) and any(isinstance(item, str) for item in value):
        raise ArgumentError(
            f"{what} must be one value; for one of several, pass a filter such as 'x in (a, b)'"
        )
    return np.array(str.__str__(value), object) if isinstance(value, str) else as_array(what, value).copy()


def _ids(what: str, value: Any) -> Ids:
    try:
        return as_ids(sorted(value) if isinstance(value, (set, frozenset)) else value).ravel()
    except ArgumentError as error:
        raise ArgumentTypeError(
            f"{what} must be a filter, a function, a dict of values or ids, not {value!r:.60}"
        ) from error


def _called(what: str, function: UserFunction, columns: Mapping[str, Any], count: int, row: str) -> Mask:
    return function.guarded(lambda: _mask_from(what, function.function, columns, count, row))


def _mask_from(
    what: str, function: Callable[[Any], Any], columns: Mapping[str, Any], count: int, row: str
) -> Mask:
    try:
        result = function(columns)
    except (Error, StaleRead):
        raise
    except Exception as error:
        known = f"; the columns are {', '.join(columns)}" if isinstance(error, KeyError) else ""
        raise ArgumentError(f"the function of {what} raised {error!r:.200}{known}") from error
    mask = as_array(f"what the function of {what} returned", result)
    if mask.dtype != bool or mask.shape[:1] != (count,) or mask.size != count:
        raise ArgumentError(
            f"the function of {what} must return a bool for each {row}, of shape ({count},), not "
            f"{mask.dtype} of shape {mask.shape}"
        )
    return np.asarray(mask.reshape(count) != 0)


def _has_value(columns: EpisodeColumns, name: str, value: Array) -> Mask:
    """An episode that lacks the label matches only NaN, which is what `episodes()` shows for it."""
    values, is_set = columns.column(name)
    if values.dtype == UNKNOWN:
        return is_set
    mask = _equal(f"episodes= for {name!r}", values, value) & is_set
    return mask | ~is_set if value.dtype.kind == "f" and np.isnan(value).all() else mask


def _equal(what: str, column: Array, value: Array) -> Mask:
    is_text = column.dtype.kind in "OTU"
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
            value = value.astype(column.dtype)  # As it was rounded when it was stored.
        return np.asarray(((column == value) | (np.isnan(column) & np.isnan(value))).all(axis=1))
    return np.asarray((column == value).all(axis=1))


def _shown(condition: Any) -> str:
    """Return text that is the same in every process, and differs for every other condition."""
    if isinstance(condition, np.ndarray):
        return f"{len(condition)} ids (#{zlib.crc32(condition.tobytes()):08x})"
    if isinstance(condition, dict):
        text = repr(
            {key if isinstance(key, str) else format_path(key): v.tolist() for key, v in condition.items()}
        )
    elif isinstance(condition, Filter):
        text = repr(str(condition))
    else:
        return str(condition)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}… (#{fingerprint(text)})"
