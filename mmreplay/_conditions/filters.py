"""The language of filters, such as `returns > 10 and operator = left`.

A filter may be written in the manner of SQL, of Python or of pandas, and is never run as code. `parse_filter`
turns it into a tree of small objects that can be pickled, and `str` gives its text back.

As in SQL, a test of a missing value is neither true nor false, and `not` leaves it so. A row matches only if
the whole filter is true. NaN counts as missing. Every test of a label that no episode has is neither true nor
false, so a misspelt name matches nothing.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from mmreplay._schema.labels import UNKNOWN, LabelColumn
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError

_T = TypeVar("_T")

_COMPARISONS = {"=": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_BOOLS = {"true": True, "yes": True, "false": False, "no": False}
TEXT_KINDS = "OTU"  # The values of `dtype.kind` that a column of text may have.

_MAX_CHARACTERS = 100_000
_MAX_DEPTH = 32
_QUOTES = "\"'`“\N{LEFT SINGLE QUOTATION MARK}"
_PUNCTUATION = "<>=!≤≥≠(),[]{}&|"
# A token is quoted text, an operator of two characters, one punctuation mark, or a word.
_TOKEN = re.compile(
    r"""\s*("[^"]*"|'[^']*'|`[^`]*`|“[^”]*”|\u2018[^\u2019]*\u2019|[<>=!]=|=[<>]|<>|&&|\|\|"""
    rf"""|[{re.escape(_PUNCTUATION)}]|[^\s{re.escape(_PUNCTUATION + _QUOTES)}]+)"""
)
# The standard sign for each spelling of a comparison.
_SIGNS = {"==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "=<": "<=", "=>": ">="}
_SIGNS |= {sign: sign for sign in _COMPARISONS}
# The sign that says the same when the two sides are swapped.
_MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NULL_WORDS = ("None", "null", "NULL", "missing")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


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
        """Convert a value from the filter's text into one that can be compared with the column.

        Raise an `ArgumentError` if the text does not suit the column's dtype.
        """
        kind = values.dtype.kind
        if kind in TEXT_KINDS:
            return text
        value = {"0": False, "1": True}.get(text, parse_bool(text)) if kind == "b" else parse_number(text)
        if value is None:
            wanted = "true or false" if kind == "b" else "a number"
            raise ArgumentError(f"{self.name} is {wanted}, and {text!r:.60} is not")
        if kind == "f" and abs(value) <= float(np.finfo(values.dtype).max):
            return values.dtype.type(value)  # Round it as the column's values were rounded.
        if abs(value) >= 2**64:  # No integer dtype holds it. Unlike a huge int, text converts to inf.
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
        # For a label that no episode has, the test is neither true nor false.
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
        return (name for part in self.parts for name in part.names())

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


def _has_value(column: LabelColumn) -> Mask:
    return column.is_set & ~np.isnan(column.values) if column.values.dtype.kind == "f" else column.is_set


def _bracket(part: Filter) -> str:
    return f"({part})" if isinstance(part, Combination) else str(part)


def _quote(text: str) -> str:
    return text if re.fullmatch(r"[\w./+-]+", text) else repr(text)


# Parsing


def parse_filter(text: str) -> Filter:
    """Return the filter's tree, or raise an `ArgumentError` that says what is wrong with the text."""
    if len(text) > _MAX_CHARACTERS:
        raise ArgumentError(f"a filter has up to {_MAX_CHARACTERS} characters")
    text = text.removeprefix("\N{BYTE ORDER MARK}").strip()
    tokens, position = [], 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            raise ArgumentError(f"the filter has a quote that is not closed: {text[position:].strip()!r:.60}")
        tokens.append(match[1])
        position = match.end()
    parser = _FilterParser(tokens)
    result = parser.parse_or(depth=0)
    if parser.tokens:
        parser.fail("and, or, or its end")
    return result


class _FilterParser:
    """A recursive descent parser. Each `parse_` method consumes the tokens of one rule of the grammar.

    `depth` counts the brackets and negations around the part that is being parsed.
    """

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens[::-1]  # A stack: the next token is the last item.

    def fail(self, wanted: str) -> NoReturn:
        """Raise the error that the next token is not what the grammar needs, which `wanted` describes."""
        found = f"{self.tokens[-1]!r:.60}" if self.tokens else "nothing"
        raise ArgumentError(
            f"the filter has {found} where it needs {wanted}; one is like 'returns > 10 and not success'"
        )

    def peek(self, count: int = 0) -> str:
        """Return the next token, or the one `count` places after it. Return "" past the end."""
        return self.tokens[-1 - count] if count < len(self.tokens) else ""

    def accept(self, *options: str) -> bool:
        """Consume the next token if it is one of these in any letter case, and return whether it was."""
        is_next = self.peek().lower() in options
        if is_next:
            self.tokens.pop()
        return is_next

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(repr(token))

    def take_word(self, wanted: str = "a value") -> str:
        """Consume a name or a value, and return it without its quotes."""
        if not self.tokens or self.peek()[0] in _PUNCTUATION:
            self.fail(wanted)
        word = self.tokens.pop()
        return word[1:-1] if word[0] in _QUOTES else word

    def parse_list(self, parse_item: Callable[[], _T], *separators: str) -> list[_T]:
        """Parse one or more items, with one of these separators between each two."""
        items = [parse_item()]
        while self.accept(*separators):
            items.append(parse_item())
        return items

    def parse_or(self, depth: int) -> Filter:
        return _combine("or", self.parse_list(lambda: self.parse_and(depth), "or", "|", "||"))

    def parse_and(self, depth: int) -> Filter:
        return _combine("and", self.parse_list(lambda: self.parse_term(depth), "and", "&", "&&"))

    def parse_term(self, depth: int) -> Filter:
        """Parse a negation, a filter in brackets, or a test of one column."""
        if depth > _MAX_DEPTH:
            raise ArgumentError(f"a filter nests at most {_MAX_DEPTH} deep")
        if self.peek().startswith("~") and self.peek() != "~":
            self.tokens[-1:] = [self.peek()[1:], "~"]  # `~x` was read as one word.
        if self.accept("not", "!", "~"):
            return Negation(self.parse_term(depth + 1))
        if self.accept("("):
            inner = self.parse_or(depth + 1)
            self.expect(")")
            return inner
        if _is_number(self.peek()) and self.peek(1) in _SIGNS:
            return self.parse_number_first()
        return self.parse_test(self.parse_name())

    def parse_number_first(self) -> Filter:
        """Parse `3 < x`, or `3 < x <= 5`."""
        value = self.take_word()
        sign = _MIRRORED[_SIGNS[self.tokens.pop()]]
        name = self.parse_name()
        parts: list[Filter] = [Comparison(name, sign, value)]
        if self.peek() in _SIGNS:
            parts.append(self.parse_test(name))
        return _combine("and", parts)

    def parse_name(self) -> ColumnName:
        """Parse `x`, `obs/top`, `obs['top']` or `obs[0]`."""
        if _is_number(self.peek()):
            self.fail("a column's name")
        path = [self.take_word("a column's name")]
        element: list[int] = []
        while self.accept("["):
            if not element and self.peek().startswith(tuple(_QUOTES)):
                path.append(self.take_word())
            else:
                element += self.parse_list(self.parse_index, ",")
            self.expect("]")
        return ColumnName(tuple(path), tuple(element))

    def parse_index(self) -> int:
        index = parse_number(self.peek())
        if not isinstance(index, int):
            self.fail("an index, or a name in quotes")
        self.tokens.pop()
        return index

    def parse_test(self, name: ColumnName) -> Filter:
        """Parse what follows a column's name. If nothing does, the column is tested for being true."""
        if self.peek() in _SIGNS:
            sign = _SIGNS[self.tokens.pop()]
            if self.peek() in _NULL_WORDS:
                raise ArgumentError(
                    f"nothing is compared with {self.peek()}; write '{name} is missing', or put that word "
                    "in quotes if it is the text"
                )
            return Comparison(name, sign, self.take_word())
        if self.accept("is"):
            return Negation(self.parse_is(name)) if self.accept("not") else self.parse_is(name)
        if self.accept("not"):
            return Negation(self.parse_in_or_between(name))
        return self.parse_in_or_between(name) if self.peek().lower() in ("in", "between") else IsTrue(name)

    def parse_is(self, name: ColumnName) -> Filter:
        """Parse what follows `x is` or `x is not`."""
        if self.accept("missing", "null", "none", "nan"):
            return IsMissing(name)
        if self.peek().lower() not in ("true", "false"):
            self.fail("missing, true or false")
        return Comparison(name, "=", self.take_word().lower())

    def parse_in_or_between(self, name: ColumnName) -> Filter:
        """Parse `in (a, b)` or `between a and b`, after a column's name."""
        if self.accept("between"):
            lowest = Comparison(name, ">=", self.take_word())
            self.expect("and")
            return Combination("and", (lowest, Comparison(name, "<=", self.take_word())))
        if not self.accept("in") or self.peek() not in _BRACKETS:
            self.fail("'in' and values in brackets")
        closing, values = _BRACKETS[self.tokens.pop()], set()
        while not self.accept(closing):
            values.add(self.take_word())
            if not self.accept(",") and self.peek() != closing:
                self.fail("',' or a closing bracket")
        return IsIn(name, tuple(sorted(values)))


def _is_number(token: str) -> bool:
    """Return whether the token is a number. `inf` and `nan` are not, since a column may have such a name."""
    return parse_number(token) is not None and not token.isalpha()


def _combine(conjunction: str, parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else Combination(conjunction, tuple(parts))
