"""What a selection is made of: conditions on steps and on episodes. They hold no state, and pickle."""

import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from mmreplay._base.arguments import (
    Array,
    Ids,
    Mask,
    Path,
    as_array,
    as_ids,
    field_path,
    flatten,
    label,
    real_number,
    squeezed,
    whole_number,
)
from mmreplay._base.cells import finished
from mmreplay._base.fields import is_varied
from mmreplay._base.labels import DEFAULTS, DISCARDED, find
from mmreplay._base.retries import Moved
from mmreplay._sampling.steps import Steps
from mmreplay.errors import ArgumentError, ArgumentTypeError, Error

Table = dict[str, Array]


class StepColumns(Mapping[str, Any]):
    """A run of steps, nested like a batch. A field is read when it is asked for."""

    def __init__(self, steps: Steps, start: int, stop: int, id_offset: int, prefix: Path = ()) -> None:
        self._steps, self._range, self._id_offset, self._prefix = steps, (start, stop), id_offset, prefix
        self.size = stop - start

    def __iter__(self) -> Iterator[str]:
        depth = len(self._prefix)
        paths = [path for path, field in self._steps.fields.items() if not field.mutable] + [("ids",)]
        return iter(dict.fromkeys(path[depth] for path in paths if path[:depth] == self._prefix))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, key: object) -> bool:
        return key in list(iter(self))

    def __getitem__(self, key: str | Path) -> Any:
        path, steps = self._prefix + field_path(key), self._steps
        if path == ("ids",):
            return np.arange(*self._range) + self._id_offset
        if steps.paths_under(path) != [path]:
            return StepColumns(steps, *self._range, self._id_offset, path)
        if steps.fields[path].mutable:
            raise ArgumentError(
                f"where= cannot follow {label(path)}, which is mutable; label the episodes instead"
            )
        values, field = steps.read(path, *self._range), steps.fields[path]
        return finished(path, values, field) if is_varied(field) else values


@dataclass(frozen=True, eq=False)
class Where:
    """On each step by itself: a function, values by path, or ids in order."""

    condition: Any

    def mask(self, columns: StepColumns) -> Mask:
        if callable(self.condition):
            return _called("where=", self.condition, columns, columns.size, "step")
        if isinstance(self.condition, np.ndarray):
            return find(self.condition, columns["ids"])[1]
        mask = np.ones(columns.size, bool)
        for path, value in self.condition.items():
            if not isinstance(column := columns[path], np.ndarray):
                raise ArgumentError(
                    f"{label(path)} is a group or ragged; give where= a function, or a field in it"
                )
            mask &= _equal(f"where= for {label(path)}", column, value)
        return mask

    def __str__(self) -> str:
        return f"where={_shown(self.condition)}"


@dataclass(frozen=True, eq=False)
class Episodes:
    """On the table of episodes: a function, values by name, first ids in order, or True."""

    condition: Any
    is_rest: bool = False  # Whether it takes all steps but those of the episodes that meet it.

    def mask(self, table: Table) -> Mask:
        mask = np.ones(count := len(table["first_ids"]), bool)
        if isinstance(self.condition, np.ndarray):
            return find(self.condition, table["first_ids"])[1]
        if not count or self.condition is True:
            return mask
        if callable(self.condition):
            return _called("episodes=", self.condition, table, count, "episode")
        for name, value in self.condition.items():
            # A label that no episode has yet is one that all lack.
            default = np.full(count, DEFAULTS.get(np.asarray(value).dtype.kind, 0))
            mask &= _equal(f"episodes= for {name!r}", table.get(name, default), value)
        return mask

    def __str__(self) -> str:
        return f"{'all but ' * self.is_rest}episodes={_shown(self.condition)}"


@dataclass(frozen=True)
class Lowest:
    """For `Episodes`: that many with the lowest hashes."""

    count: int
    seed: int

    def __call__(self, table: Table) -> Mask:
        mask = np.zeros(len(table["first_ids"]), bool)
        mask[np.argsort(hashes(table["first_ids"], self.seed))[: self.count]] = True
        return mask


@dataclass(frozen=True)
class Side:
    """Of a split by a share. It needs only an episode's first id, so it takes open ones too."""

    share: float
    seed: int
    is_val: bool

    def mask(self, first_ids: Ids) -> Mask:
        return np.asarray((hashes(first_ids, self.seed) >> np.uint64(11) < self.share * 2**53) == self.is_val)

    def __str__(self) -> str:
        return f"the {'val' if self.is_val else 'train'} side of split({self.share}, seed={self.seed})"


Criterion = Where | Episodes | Side


def hashes(first_ids: Ids, seed: int) -> Array:
    """SplitMix64, started from the mixed seed. People's splits depend on it, so it never changes."""

    def mixed(values: Array) -> Array:
        values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray(values ^ values >> np.uint64(31))

    return mixed(
        mixed(np.array([seed], np.uint64))
        + (first_ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    )


def criteria_for(where: Any, episodes: Any, first_ids_of: Callable[[Ids], Ids]) -> tuple[Criterion, ...]:
    """The arguments of `select`, checked. `episodes=` sees the table before `where=` has thinned it."""
    criteria: list[Criterion] = []
    if isinstance(episodes, Mapping):
        criteria.append(Episodes({_name(name): _value(name, value) for name, value in episodes.items()}))
    elif episodes is True or callable(episodes):
        criteria.append(Episodes(episodes))
    elif episodes is not None:
        criteria.append(Episodes(np.unique(first_ids_of(_ids("episodes", episodes)))))
    if isinstance(where, Mapping):
        leaves = {
            field_path(key) + path[1:]: v
            for key, each in where.items()
            for path, v in flatten({"": each}).items()
        }
        criteria.append(Where({path: _wanted(label(path), value) for path, value in leaves.items()}))
    elif callable(where):
        criteria.append(Where(where))
    elif where is not None:
        first_ids_of(ids := _ids("where", where))  # It refuses those that do not exist.
        criteria.append(Where(np.unique(ids)))
    return tuple(criteria)


def sides_for(
    earlier: tuple[Criterion, ...], size: Any, seed: Any, episode_count: Callable[[], int]
) -> tuple[Criterion, Criterion]:
    """(train, val) for the arguments of `split`. A side that is split again needs other hashes."""
    depth = sum(isinstance(each, Side) or isinstance(each.condition, Lowest) for each in earlier)
    seed = (whole_number("seed", seed, 0, 2**64 - 1) + (depth << 32)) % 2**64
    if isinstance(size, (float, np.floating)):
        if not 0 < (share := real_number("a share", size, 0, 1)) < 1:
            raise ArgumentError(
                f"a share must lie between 0 and 1, not be {size}; a count of episodes is an int"
            )
        return Side(share, seed, False), Side(share, seed, True)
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


def _value(name: str, value: Any) -> Any:
    if name == DISCARDED:
        raise ArgumentError("no selection has a discarded episode; episodes(all=True) lists them")
    return _wanted(f"episodes= for {name!r}", value)


def _wanted(what: str, value: Any) -> Array:
    """A value that a column is to equal."""
    if isinstance(value, (list, tuple, set)) and any(isinstance(item, str) for item in value):
        raise ArgumentError(f"{what} must be one value; for one of several, pass a function with np.isin")
    return (
        np.array(value, "T" if value.endswith("\0") else str)
        if isinstance(value, str)
        else as_array(what, value).copy()
    )


def _ids(what: str, value: Any) -> Ids:
    try:
        return as_ids(sorted(value) if isinstance(value, (set, frozenset)) else value).ravel()
    except ArgumentError as error:
        raise ArgumentTypeError(
            f"{what} must be a function, a dict of values or ids, not {value!r:.60}"
        ) from error


def _called(
    what: str, function: Callable[[Any], Any], columns: Mapping[str, Any], count: int, row: str
) -> Mask:
    try:
        result = function(columns)
    except (Error, Moved):
        raise
    except Exception as error:
        known = f"; the columns are {', '.join(columns)}" * isinstance(error, KeyError)
        raise ArgumentError(f"the function of {what} raised {error!r:.200}{known}") from error
    mask = as_array(f"what the function of {what} returned", result)
    if mask.dtype != bool or mask.shape[:1] != (count,) or mask.size != count:
        raise ArgumentError(
            f"the function of {what} must return a bool for each {row}, of shape ({count},), not "
            f"{mask.dtype} of shape {mask.shape}"
        )
    return np.asarray(mask.reshape(count) != 0)


def _equal(what: str, column: Array, value: Array) -> Mask:
    if (column.dtype.kind in "UT") != (value.dtype.kind in "UT"):
        raise ArgumentTypeError(f"{what} is {value.tolist()!r:.60}, but the column is {column.dtype}")
    if value.ndim and squeezed(value.shape) != squeezed(column.shape[1:]):
        raise ArgumentError(
            f"{what} has shape {value.shape}, and a row {column.shape[1:]}; for one of several values, pass "
            "a function with np.isin"
        )
    column, value = column.reshape(len(column), -1), value.ravel()
    if column.dtype.kind == value.dtype.kind == "f":
        with np.errstate(over="ignore"):
            value = value.astype(column.dtype)  # As it was rounded when it was stored.
        return np.asarray(((column == value) | (np.isnan(column) & np.isnan(value))).all(axis=1))
    return np.asarray((column == value).all(axis=1))


def _shown(condition: Any) -> str:
    """The same in every process, and different for most other conditions."""
    if isinstance(condition, np.ndarray):
        return f"{len(condition)} ids (#{zlib.crc32(condition.tobytes()):08x})"
    if isinstance(condition, dict):
        values = {key if isinstance(key, str) else label(key): own.tolist() for key, own in condition.items()}
        return f"{values!r:.200}"
    if condition is True or isinstance(condition, Lowest):
        return repr(condition)
    name = getattr(condition, "__name__", type(condition).__name__)
    return f"{name} (#{zlib.crc32(_traits(condition, 4).encode()):08x})"


def _traits(value: Any, depth: int) -> str:
    """What tells a function from others, such as those that one loop has made. It holds no address."""
    if isinstance(value, (bool, int, float, str, bytes, np.generic)):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(zlib.crc32(value.tobytes()))
    parts: Any = ()
    if isinstance(value, (list, tuple, dict)):
        parts = islice(value.values() if isinstance(value, dict) else value, 100)
    elif isinstance(value, FunctionType):
        code, captured = value.__code__, inspect.getclosurevars(value).nonlocals
        parts = (
            code.co_code,
            code.co_names,
            code.co_consts,
            value.__defaults__,
            value.__kwdefaults__,
            captured,
        )
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        parts = value.__func__, value.__self__
    elif depth == 4 or is_dataclass(value):
        parts = [getattr(value, "__dict__", None)]
    return type(value).__name__ + (str([_traits(part, depth - 1) for part in parts]) if depth else "")
