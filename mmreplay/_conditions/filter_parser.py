"""Reading a filter as people type it: in the manner of SQL, of Python or of pandas."""

import re
from typing import NoReturn

from mmreplay._conditions.filters import (
    Among,
    ColumnName,
    Comparison,
    Filter,
    Flag,
    Joined,
    Missing,
    Not,
    parse_number,
)
from mmreplay.errors import ArgumentError

_MOST_CHARACTERS, _DEEPEST = 100_000, 32
_QUOTES = "\"'`“\N{LEFT SINGLE QUOTATION MARK}"
_PUNCTUATION = "<>=!≤≥≠(),[]{}&|"
_TOKEN = re.compile(
    r"""\s*("[^"]*"|'[^']*'|`[^`]*`|“[^”]*”|\u2018[^\u2019]*\u2019|[<>=!]=|=[<>]|<>|&&|\|\|"""
    rf"""|[{re.escape(_PUNCTUATION)}]|[^\s{re.escape(_PUNCTUATION + _QUOTES)}]+)"""
)
_SIGNS = {"==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "=<": "<=", "=>": ">="} | {
    sign: sign for sign in ("=", "!=", "<", "<=", ">", ">=")
}
_MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ABSENCES = ("None", "null", "NULL", "missing")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def parse_filter(text: str) -> Filter:
    if len(text) > _MOST_CHARACTERS:
        raise ArgumentError(f"a filter has up to {_MOST_CHARACTERS} characters")
    tokens, position, text = [], 0, text.removeprefix("\N{BYTE ORDER MARK}").strip()
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            raise ArgumentError(f"the filter has a quote that is not closed: {text[position:].strip()!r:.60}")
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
        raise ArgumentError(
            f"the filter has {found} where it needs {wanted}; one is like 'returns > 10 and not success'"
        )

    def ahead(self, count: int = 0) -> str:
        """Return a token that is yet to be read, or "" past the end."""
        return self.tokens[-1 - count] if count < len(self.tokens) else ""

    def takes(self, *options: str) -> bool:
        is_next = self.ahead().lower() in options
        if is_next:
            self.tokens.pop()
        return is_next

    def expect(self, token: str) -> None:
        if not self.takes(token):
            self.fail(repr(token))

    def word(self, wanted: str = "a value") -> str:
        if not self.tokens or self.ahead()[0] in _PUNCTUATION:
            self.fail(wanted)
        word = self.tokens.pop()
        return word[1:-1] if word[0] in _QUOTES else word

    def either(self, depth: int) -> Filter:
        parts = [self.both(depth)]
        while self.takes("or", "|", "||"):
            parts.append(self.both(depth))
        return _joined("or", parts)

    def both(self, depth: int) -> Filter:
        parts = [self.term(depth)]
        while self.takes("and", "&", "&&"):
            parts.append(self.term(depth))
        return _joined("and", parts)

    def term(self, depth: int) -> Filter:
        if depth > _DEEPEST:
            raise ArgumentError(f"a filter nests at most {_DEEPEST} deep")
        if self.ahead().startswith("~") and self.ahead() != "~":
            self.tokens[-1:] = [self.ahead()[1:], "~"]
        if self.takes("not", "!", "~"):
            return Not(self.term(depth + 1))
        if self.takes("("):
            inner = self.either(depth + 1)
            self.expect(")")
            return inner
        if _is_number(self.ahead()) and self.ahead(1) in _SIGNS:
            return self.from_the_left()
        return self.test(self.name())

    def from_the_left(self) -> Filter:
        """Read `3 < x`, or `3 < x <= 5`."""
        value, sign = self.word(), _MIRRORED[_SIGNS[self.tokens.pop()]]
        name = self.name()
        parts: list[Filter] = [Comparison(name, sign, value)]
        if self.ahead() in _SIGNS:
            parts.append(self.test(name))
        return _joined("and", parts)

    def name(self) -> ColumnName:
        """Read `x`, `obs/top`, `obs['top']` or `obs[0]`."""
        if _is_number(self.ahead()):
            self.fail("a column's name")
        path = [self.word("a column's name")]
        element: list[int] = []
        while self.takes("["):
            if not element and self.ahead().startswith(tuple(_QUOTES)):
                path.append(self.word())
            else:
                element.append(self.index())
                while self.takes(","):
                    element.append(self.index())
            self.expect("]")
        return ColumnName(tuple(path), tuple(element))

    def index(self) -> int:
        if not isinstance(index := parse_number(self.ahead()), int):
            self.fail("an index, or a name in quotes")
        self.tokens.pop()
        return index

    def test(self, name: ColumnName) -> Filter:
        if self.ahead() in _SIGNS:
            sign = _SIGNS[self.tokens.pop()]
            if self.ahead() in _ABSENCES:
                raise ArgumentError(
                    f"nothing is compared with {self.ahead()}; write '{name} is missing', or put that word "
                    "in quotes if it is the text"
                )
            return Comparison(name, sign, self.word())
        if self.takes("is"):
            return Not(self.state(name)) if self.takes("not") else self.state(name)
        if self.takes("not"):
            return Not(self.range(name))
        return self.range(name) if self.ahead().lower() in ("in", "between") else Flag(name)

    def state(self, name: ColumnName) -> Filter:
        if self.takes("missing", "null", "none", "nan"):
            return Missing(name)
        if self.ahead().lower() not in ("true", "false"):
            self.fail("missing, true or false")
        return Comparison(name, "=", self.word().lower())

    def range(self, name: ColumnName) -> Filter:
        if self.takes("between"):
            lowest = Comparison(name, ">=", self.word())
            self.expect("and")
            return Joined("and", (lowest, Comparison(name, "<=", self.word())))
        if not self.takes("in") or self.ahead() not in _BRACKETS:
            self.fail("'in' and values in brackets")
        closing, values = _BRACKETS[self.tokens.pop()], set()
        while not self.takes(closing):
            values.add(self.word())
            if not self.takes(",") and self.ahead() != closing:
                self.fail("',' or a closing bracket")
        return Among(name, tuple(sorted(values)))


def _is_number(token: str) -> bool:
    """A column may be called `inf` or `nan`."""
    return parse_number(token) is not None and not token.isalpha()


def _joined(word: str, parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else Joined(word, tuple(parts))
