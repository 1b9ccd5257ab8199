"""Filters such as `returns > 10 and operator = left`, as trees of small objects that can be pickled.

A filter's text is never run as code. `filter_parser.py` builds the tree, and `str` gives its text back.

As in SQL, a test of a missing value is neither true nor false, and `not` leaves it so. A row matches only if
the whole filter is true. NaN counts as missing. Every test of a label that no episode has is neither true nor
false, so a misspelt name matches nothing.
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

_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_BOOLS = {"true": True, "yes": True, "false": False, "no": False}
TEXT_KINDS = "OTU"  # The values of `dtype.kind` that a column of text may have.


class ColumnName(NamedTuple):
    """Names a column, as `obs['top']` does, or one element of each of its rows, as `obs[0]` does."""

    path: Path
    element: tuple[int, ...] = ()

    def __str__(self) -> str:
        return _quote(self.path[0]) + "".join(f"[{key!r}]" for key in (*self.path[1:], *self.element))


ColumnLookup = Callable[[ColumnName], LabelColumn]
"""Returns one value for each row. If no row has the column, its values have the dtype `UNKNOWN`."""


class FilterResult(NamedTuple):
    """The rows for which a filter is true, and those for which it is false. A missing value is in neither."""

    true: Mask
    false: Mask


class Filter(ABC):
    """A node of a filter's tree."""

    @abstractmethod
    def evaluate(self, columns: ColumnLookup) -> FilterResult:
        """Test all rows of the columns."""

    @abstractmethod
    def names(self) -> Iterator[ColumnName]:
        """Yield each column that the filter mentions."""


@dataclass(frozen=True)
class _ValueTest(Filter):
    """A test of the values of one column. It is neither true nor false where a row has no value."""

    name: ColumnName

    def names(self) -> Iterator[ColumnName]:
        yield self.name

    def evaluate(self, columns: ColumnLookup) -> FilterResult:
        column = columns(self.name)
        is_set = _has_value(column)
        if column.values.dtype == UNKNOWN:
            return FilterResult(is_set, is_set)  # Both are false in every row.
        holds = self._holds(column.values)
        return FilterResult(holds & is_set, ~holds & is_set)

    @abstractmethod
    def _holds(self, values: Array) -> Mask:
        """Test each value, without regard to which of them are missing."""

    def _parse_operand(self, values: Array, text: str) -> Any:
        """Convert a value from the filter's text into one that can be compared with the column."""
        kind = values.dtype.kind
        if kind in TEXT_KINDS:
            return text
        value = {"0": False, "1": True}.get(text, parse_bool(text)) if kind == "b" else parse_number(text)
        if value is None:
            wanted = "true or false" if kind == "b" else "a number"
            raise ArgumentError(f"{self.name} is {wanted}, and {text!r:.60} is not")
        if kind == "f" and abs(value) <= float(np.finfo(values.dtype).max):
            return values.dtype.type(value)  # Round it as the column's values were rounded.
        if abs(value) >= 2**64:
            return np.float64(text.replace("\N{MINUS SIGN}", "-"))
        if kind in "iu" and isinstance(value, float) and value.is_integer():
            return int(value)
        return np.float64(value) if kind == "f" else value


@dataclass(frozen=True)
class Comparison(_ValueTest):
    """A test such as `x >= 3`. On numbers, `x = nan` means `x is missing`."""

    sign: str
    value: str  # It stays text, since the column's dtype decides how to read it.

    def evaluate(self, columns: ColumnLookup) -> FilterResult:
        is_nan = self.value.lower() == "nan" and columns(self.name).values.dtype.kind in "iuf"
        if is_nan and self.sign in ("=", "!="):
            missing = IsMissing(self.name)
            return (missing if self.sign == "=" else Negation(missing)).evaluate(columns)
        return super().evaluate(columns)

    def _holds(self, values: Array) -> Mask:
        operand = self._parse_operand(values, self.value)
        if values.dtype.kind in TEXT_KINDS:
            values, operand = values.astype(object, copy=False), np.array(operand, object)
        elif values.dtype.kind == "f" and operand.dtype != values.dtype:
            values = values.astype(float)
        return np.asarray(_COMPARISONS[self.sign](values, operand))

    def __str__(self) -> str:
        return f"{self.name} {self.sign} {_quote(self.value)}"


@dataclass(frozen=True)
class IsIn(_ValueTest):
    """A test such as `x in (1, 2)`."""

    values: tuple[str, ...]  # They are sorted, so that equal tests have the same text.

    def _holds(self, values: Array) -> Mask:
        operands = {self._parse_operand(values, text) for text in self.values}
        if values.dtype.kind in TEXT_KINDS:
            return np.array([value in operands for value in values.tolist()], bool)
        if values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype)
            whole = [each for each in operands if isinstance(each, int) and limits.min <= each <= limits.max]
            return np.isin(values, np.array(whole, values.dtype))
        return np.isin(values, list(operands))

    def __str__(self) -> str:
        return f"{self.name} in ({', '.join(map(_quote, self.values))})"


@dataclass(frozen=True)
class IsTrue(_ValueTest):
    """A column of bools that is named by itself, such as `success`."""

    def _holds(self, values: Array) -> Mask:
        if values.dtype != bool:
            raise ArgumentError(f"{self.name} is not true or false; compare it with a value")
        return values

    def __str__(self) -> str:
        return str(self.name)


@dataclass(frozen=True)
class IsMissing(Filter):
    """The test `x is missing`."""

    name: ColumnName

    def names(self) -> Iterator[ColumnName]:
        yield self.name

    def evaluate(self, columns: ColumnLookup) -> FilterResult:
        column = columns(self.name)
        if column.values.dtype == bool:
            raise ArgumentError(f"{self.name} is never missing, since a bool that is not set is false")
        is_set = _has_value(column)
        return FilterResult(~is_set & (column.values.dtype != UNKNOWN), is_set)

    def __str__(self) -> str:
        return f"{self.name} is missing"


@dataclass(frozen=True)
class Negation(Filter):
    """`not`, followed by another filter."""

    inner: Filter

    def names(self) -> Iterator[ColumnName]:
        return self.inner.names()

    def evaluate(self, columns: ColumnLookup) -> FilterResult:
        inner = self.inner.evaluate(columns)
        return FilterResult(inner.false, inner.true)

    def __str__(self) -> str:
        return f"not {_bracket(self.inner)}"


@dataclass(frozen=True)
class Combination(Filter):
    """Several filters, joined by `and` or by `or`."""

    conjunction: str  # "and" or "or"
    parts: tuple[Filter, ...]

    def names(self) -> Iterator[ColumnName]:
        for part in self.parts:
            yield from part.names()

    def evaluate(self, columns: ColumnLookup) -> FilterResult:
        return reduce(self._combine, (part.evaluate(columns) for part in self.parts))

    def _combine(self, one: FilterResult, other: FilterResult) -> FilterResult:
        if self.conjunction == "and":
            return FilterResult(one.true & other.true, one.false | other.false)
        return FilterResult(one.true | other.true, one.false & other.false)

    def __str__(self) -> str:
        return f" {self.conjunction} ".join(map(_bracket, self.parts))


def parse_number(text: str) -> int | float | None:
    """Return the number that the text spells, or None if it spells none."""
    for kind in (int, float):
        try:
            return kind(text.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            continue
    return None


def parse_bool(text: str) -> bool | None:
    """Return the bool for "true", "yes", "false" or "no" in any letter case, and otherwise None."""
    return _BOOLS.get(text.lower())


def match_name(name: str, names: Iterable[str]) -> str | None:
    """Return which of `names` the user means. Letter case matters only if two of them differ by it alone."""
    alike = [each for each in names if each.lower() == name.lower()]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


def scalar_per_row(name: ColumnName, values: Array) -> Array:
    """Return the element of each row that the name stands for. Raise unless that is one real value."""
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


def _bracket(part: Filter) -> str:
    return f"({part})" if isinstance(part, Combination) else str(part)


def _quote(text: str) -> str:
    return text if re.fullmatch(r"[\w./+-]+", text) else repr(text)
