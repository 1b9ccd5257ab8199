"""Filters, such as `returns > 10 and operator = left`, as data. They pickle and compare, and are never run.

As in SQL, a test of a missing value is neither true nor false, and `not` leaves it so. A row meets a filter
only if the whole is true. NaN counts as missing. Every test of a label that no episode has is left open, so
a misspelt name matches nothing.
"""

import math
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from mmreplay._schema.labels import UNKNOWN, LabelColumn
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


class ColumnName(NamedTuple):
    """A column, or one element of each of its rows."""

    path: Path
    element: tuple[int, ...] = ()

    def __str__(self) -> str:
        return _quoted(self.path[0]) + "".join(f"[{key!r}]" for key in (*self.path[1:], *self.element))


Columns = Callable[[ColumnName], LabelColumn]
"""Gives one value for each row. The values of a column that no row has are of the dtype `UNKNOWN`."""


class Truth(NamedTuple):
    """Where a filter is true, and where it is false. Elsewhere a missing value leaves it open."""

    true: Mask
    false: Mask


class Filter(ABC):
    @abstractmethod
    def truth(self, columns: Columns) -> Truth: ...

    @abstractmethod
    def names(self) -> Iterator[ColumnName]: ...


@dataclass(frozen=True)
class _Test(Filter):
    """A test of one column."""

    name: ColumnName

    def names(self) -> Iterator[ColumnName]:
        yield self.name

    def truth(self, columns: Columns) -> Truth:
        column = columns(self.name)
        is_set = _has_value(column)
        if column.values.dtype == UNKNOWN:
            return Truth(is_set, is_set)
        holds = self._holds(column.values)
        return Truth(holds & is_set, ~holds & is_set)

    @abstractmethod
    def _holds(self, values: Array) -> Mask: ...

    def _operand(self, values: Array, text: str) -> Any:
        """Read a value that was typed as one of the column's kind."""
        kind = values.dtype.kind
        if kind in "OTU":
            return text
        value = {"0": False, "1": True}.get(text, parse_bool(text)) if kind == "b" else parse_number(text)
        if value is None:
            wanted = "true or false" if kind == "b" else "a number"
            raise ArgumentError(f"{self.name} is {wanted}, and {text!r:.60} is not")
        if kind == "f" and abs(value) <= float(np.finfo(values.dtype).max):
            return values.dtype.type(value)  # As it was rounded when it was stored.
        if abs(value) >= 2**64:
            return np.float64(text.replace("\N{MINUS SIGN}", "-"))
        if kind in "iu" and isinstance(value, float) and value.is_integer():
            return int(value)
        return np.float64(value) if kind == "f" else value


@dataclass(frozen=True)
class Comparison(_Test):
    sign: str
    value: str  # As it was typed: the column's kind decides how it is read.

    def truth(self, columns: Columns) -> Truth:
        is_nan = self.value.lower() == "nan" and columns(self.name).values.dtype.kind in "iuf"
        if is_nan and self.sign in ("=", "!="):
            missing = Missing(self.name)
            return (missing if self.sign == "=" else Not(missing)).truth(columns)
        return super().truth(columns)

    def _holds(self, values: Array) -> Mask:
        operand = self._operand(values, self.value)
        if values.dtype.kind in "OTU":
            values, operand = values.astype(object, copy=False), np.array(operand, object)
        elif values.dtype.kind == "f" and operand.dtype != values.dtype:
            values = values.astype(float)
        return np.asarray(COMPARISONS[self.sign](values, operand))

    def __str__(self) -> str:
        return f"{self.name} {self.sign} {_quoted(self.value)}"


@dataclass(frozen=True)
class Among(_Test):
    values: tuple[str, ...]  # In order.

    def _holds(self, values: Array) -> Mask:
        operands = {self._operand(values, text) for text in self.values}
        if values.dtype.kind in "OTU":
            return np.array([value in operands for value in values.tolist()], bool)
        if values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype)
            whole = [each for each in operands if isinstance(each, int) and limits.min <= each <= limits.max]
            return np.isin(values, np.array(whole, values.dtype))
        return np.isin(values, list(operands))

    def __str__(self) -> str:
        return f"{self.name} in ({', '.join(map(_quoted, self.values))})"


@dataclass(frozen=True)
class Flag(_Test):
    def _holds(self, values: Array) -> Mask:
        if values.dtype != bool:
            raise ArgumentError(f"{self.name} is not true or false; compare it with a value")
        return values

    def __str__(self) -> str:
        return str(self.name)


@dataclass(frozen=True)
class Missing(Filter):
    name: ColumnName

    def names(self) -> Iterator[ColumnName]:
        yield self.name

    def truth(self, columns: Columns) -> Truth:
        column = columns(self.name)
        if column.values.dtype == bool:
            raise ArgumentError(f"{self.name} is never missing, since a bool that is not set is false")
        is_set = _has_value(column)
        return Truth(~is_set & (column.values.dtype != UNKNOWN), is_set)

    def __str__(self) -> str:
        return f"{self.name} is missing"


@dataclass(frozen=True)
class Not(Filter):
    inner: Filter

    def names(self) -> Iterator[ColumnName]:
        return self.inner.names()

    def truth(self, columns: Columns) -> Truth:
        inner = self.inner.truth(columns)
        return Truth(inner.false, inner.true)

    def __str__(self) -> str:
        return f"not {_bracketed(self.inner)}"


@dataclass(frozen=True)
class Joined(Filter):
    word: str  # "and" or "or"
    parts: tuple[Filter, ...]

    def names(self) -> Iterator[ColumnName]:
        for part in self.parts:
            yield from part.names()

    def truth(self, columns: Columns) -> Truth:
        return reduce(self._of_two, (part.truth(columns) for part in self.parts))

    def _of_two(self, one: Truth, other: Truth) -> Truth:
        if self.word == "and":
            return Truth(one.true & other.true, one.false | other.false)
        return Truth(one.true | other.true, one.false & other.false)

    def __str__(self) -> str:
        return f" {self.word} ".join(map(_bracketed, self.parts))


def parse_number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            continue
    return None


def parse_bool(text: str) -> bool | None:
    return _TRUTHS.get(text.lower())


def spelled_as(name: str, names: Iterable[str]) -> str | None:
    """Return the one that a typed name means. Letter case does not matter, unless two differ only by it."""
    alike = [each for each in names if each.lower() == name.lower()]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


def one_value_each(name: ColumnName, values: Array) -> Array:
    """Return the element of each row that the name stands for."""
    shape = values.shape[1:]
    if name.element:
        sizes = zip(name.element, shape, strict=False)
        if len(name.element) > len(shape) or not all(-size <= index < size for index, size in sizes):
            raise ArgumentError(f"there is no {name}, since {ColumnName(name.path)} has the shape {shape}")
        index: Any = (slice(None), *name.element)
        values = values[index]
    if math.prod(values.shape[1:]) != 1:
        example = ColumnName(name.path, name.element + (0,) * (values.ndim - 1))
        raise ArgumentError(
            f"{name} has the shape {values.shape[1:]}; name one element, such as {example}, "
            "or pass a function"
        )
    if values.dtype.kind == "c":
        raise ArgumentError(f"{name} is complex, and a filter compares real numbers; pass a function")
    return values.reshape(len(values))


def _has_value(column: LabelColumn) -> Mask:
    return column.is_set & ~np.isnan(column.values) if column.values.dtype.kind == "f" else column.is_set


def _bracketed(part: Filter) -> str:
    return f"({part})" if isinstance(part, Joined) else str(part)


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w./+-]+", text) else repr(text)
