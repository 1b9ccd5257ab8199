"""Parses the text of a filter, which may be written in the manner of SQL, of Python or of pandas."""

import re
from typing import NoReturn

from mmreplay._conditions.filters import (
    ColumnName,
    Combination,
    Comparison,
    Filter,
    IsIn,
    IsMissing,
    IsTrue,
    Negation,
    parse_number,
)
from mmreplay.errors import ArgumentError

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
_SIGNS = {"==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "=<": "<=", "=>": ">="} | {
    sign: sign for sign in ("=", "!=", "<", "<=", ">", ">=")
}
# The sign that says the same when the two sides are swapped.
_MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NULL_WORDS = ("None", "null", "NULL", "missing")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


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

    def parse_or(self, depth: int) -> Filter:
        parts = [self.parse_and(depth)]
        while self.accept("or", "|", "||"):
            parts.append(self.parse_and(depth))
        return _combine("or", parts)

    def parse_and(self, depth: int) -> Filter:
        parts = [self.parse_term(depth)]
        while self.accept("and", "&", "&&"):
            parts.append(self.parse_term(depth))
        return _combine("and", parts)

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
                element.append(self.parse_index())
                while self.accept(","):
                    element.append(self.parse_index())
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
    """`inf` and `nan` do not count as numbers here, since a column may have such a name."""
    return parse_number(token) is not None and not token.isalpha()


def _combine(conjunction: str, parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else Combination(conjunction, tuple(parts))
