"""Filters on episodes, such as `returns > 10 and operator = left`. They are parsed, never run."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NoReturn

import click
import numpy as np

from mmreplay._base.arguments import Array, Mask

Filter = Callable[[Mapping[str, Array]], Mask]

_MOST_CHARACTERS, _DEEPEST = 100_000, 32
_TOKEN = re.compile(
    r"""\s*("[^"]*"|'[^']*'|“[^”]*”|[<>=!]=|<>|&&?|\|\|?|[<>=!(),\[\]]|[^\s<>=!(),\[\]&|"'“]+)"""
)
_COMPARISONS = {
    **dict.fromkeys(("=", "=="), operator.eq),
    **dict.fromkeys(("!=", "<>"), operator.ne),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def as_number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            continue
    return None


def as_truth(text: str) -> bool | None:
    return _TRUTHS.get(text.lower())


def column_of(table: Mapping[str, Array], name: str) -> Array:
    """One value for each episode. The name's letter case does not matter, unless two columns differ by it."""
    names = [name] if name in table else [each for each in table if each.lower() == name.lower()]
    if len(names) != 1:
        raise click.UsageError(f"the episodes have no column {name!r:.60}; they have {', '.join(table)}")
    column = table[names[0]].real if names[0] == "returns" else table[names[0]]
    return np.asarray(column.sum(axis=tuple(range(1, column.ndim)))) if column.ndim > 1 else column


def parsed(text: str) -> Filter:
    if len(text) > _MOST_CHARACTERS:
        raise click.UsageError(f"a filter has up to {_MOST_CHARACTERS} characters")
    tokens, position, text = [], 0, text.strip()
    while position < len(text):
        if (match := _TOKEN.match(text, position)) is None:
            raise click.UsageError(
                f"the filter has a quote that is not closed: {text[position:].strip()!r:.60}"
            )
        tokens.append(match[1])
        position = match.end()
    parser = _Parser(tokens[::-1])
    result = parser.either(0)
    if parser.tokens:
        parser.fail("and, or, or its end")
    return result


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens  # The next is last.

    def fail(self, wanted: str) -> NoReturn:
        found = f"{self.tokens[-1]!r:.60}" if self.tokens else "nothing"
        raise click.UsageError(
            f"the filter has {found} where it needs {wanted}; one is like 'returns > 10 and not success'"
        )

    def takes(self, *options: str) -> bool:
        return bool(self.tokens and self.tokens[-1].lower() in options and self.tokens.pop())

    def word(self, wanted: str) -> str:
        if not self.tokens or self.tokens[-1][0] in "<>=!(),[]&|":
            self.fail(wanted)
        word = self.tokens.pop()
        return word[1:-1] if word[0] in "\"'“" else word

    def either(self, depth: int) -> Filter:
        parts = [self.both(depth)]
        while self.takes("or", "|", "||"):
            parts.append(self.both(depth))
        return lambda table: reduce(operator.or_, (part(table) for part in parts))

    def both(self, depth: int) -> Filter:
        parts = [self.term(depth)]
        while self.takes("and", "&", "&&"):
            parts.append(self.term(depth))
        return lambda table: reduce(operator.and_, (part(table) for part in parts))

    def term(self, depth: int) -> Filter:
        if depth > _DEEPEST:
            raise click.UsageError(f"a filter nests at most {_DEEPEST} deep")
        if self.takes("not", "!"):
            inner = self.term(depth + 1)
            return lambda table: ~inner(table)
        if self.takes("("):
            inner = self.either(depth + 1)
            return inner if self.takes(")") else self.fail("')'")
        name = self.word("a column's name")
        if self.tokens and self.tokens[-1] in _COMPARISONS:
            compare, value = _COMPARISONS[self.tokens.pop()], self.word("a value")
            return lambda table: _compared(column_of(table, name), name, compare, value)
        if (is_negated := self.takes("not")) or (self.tokens and self.tokens[-1].lower() == "in"):
            values = self.listed()
            return lambda table: (
                is_negated
                ^ np.isin(column := column_of(table, name), [_value(column, name, v) for v in values])
            )
        return lambda table: _flags(column_of(table, name), name)

    def listed(self) -> list[str]:
        if not (self.takes("in") and self.takes("(", "[")):
            self.fail("'in' and values in brackets")
        values = [self.word("a value")]
        while self.takes(","):
            values.append(self.word("a value"))
        return values if self.takes(")", "]") else self.fail("',' or a closing bracket")


def _flags(column: Array, name: str) -> Mask:
    if column.dtype != bool:
        raise click.UsageError(f"{name} is not true or false; compare it with a value")
    return column


def _value(column: Array, name: str, text: str) -> Any:
    if column.dtype.kind == "U":
        return text
    if column.dtype == bool:
        value: Any = {"0": False, "1": True}.get(text, as_truth(text))
    else:
        value = as_number(text)
    if value is None or (isinstance(value, int) and abs(value) >= 2**63):
        raise click.UsageError(
            f"{name} is {'true or false' if column.dtype == bool else 'a number'}, and {text!r:.60} is not"
        )
    return value


def _compared(column: Array, name: str, compare: Callable[[Any, Any], Any], text: str) -> Mask:
    if (value := _value(column, name, text)) != value and compare in (operator.eq, operator.ne):
        return np.asarray(compare(np.isnan(column), True))
    return np.asarray(compare(column, value))
