"""Finding how a CSV file is laid out. DuckDB guesses that, and a guess that would lose rows is refused."""

import glob
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice, pairwise
from typing import Any, NamedTuple

from mmreplay._util.imports import needing
from mmreplay.errors import FormatError

with needing("duckdb", "a table of text"):
    import duckdb

MAX_ROW_BYTES = 16 << 20
# DuckDB may take nothing for a comment, or it would lose a row that begins with #N/A.
OPTIONS = f"header = true, comment = '', max_line_size = {MAX_ROW_BYTES}, buffer_size = {MAX_ROW_BYTES}"
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
# A spreadsheet fills the rows of a title with separators, up to the width of the table.
_PADDED_TITLE = re.compile(rf'("[^"]*"|[^{_SEPARATORS}]*)[{_SEPARATORS}]{{2,}} *\n|\s*')


class CsvDialect(NamedTuple):
    """The options of DuckDB's `read_csv`, under their names. `columns` has the type of each column."""

    delim: str
    quote: str
    escape: str
    skip: int
    columns: dict[str, str]


class _CsvLine(NamedTuple):
    """A line's number in its file, and how many cells it has."""

    number: int
    cells: int
    opens_quote: bool  # One of its cells begins with a quote that the line does not close.


def write_plain_copy(file: str, copy: str) -> None:
    """Copy a file with one kind of line end, and without the blanks and padded titles that mislead DuckDB.

    Every line keeps its number, so that messages hold for the user's file.
    """
    with open(file, encoding="utf-8-sig") as lines, open(copy, "w", encoding="utf-8") as plain:
        is_above_table = True
        for line in lines:
            is_title = is_above_table and _PADDED_TITLE.fullmatch(line)
            plain.write("\n" if is_title or line.isspace() else line)
            if is_above_table and not is_title and _has_separator(line):
                is_above_table = False


def _has_separator(text: str) -> bool:
    return any(separator in text for separator in _SEPARATORS)


def find_dialect(database: Any, file: str, is_tsv: bool, where: str) -> CsvDialect:
    """Find the layout of a file that `write_plain_copy` wrote."""
    given = {"delim": "\t"} if is_tsv else {}
    try:
        dialect = _sniff(database, file, given)
        if dialect.quote == "'" and _find_stray_quote(file, dialect):  # It is an apostrophe, as in 'tis.
            dialect = _sniff(database, file, {"delim": dialect.delim, "quote": '"'})
    except duckdb.InvalidInputException:
        _require_even_rows(file, where)
        raise
    if len(dialect.columns) == 1:  # This is DuckDB's answer when no separator fits every row.
        _require_even_rows(file, where)
    if number := _find_stray_quote(file, dialect):
        raise _stray_quote_error(number, where)
    _check_title(file, dialect, where)
    _check_headings(file, dialect, where)
    return dialect


def _sniff(database: Any, file: str, given: dict[str, str]) -> CsvDialect:
    """Have DuckDB guess the options that are not `given`.

    It looks at every row. With only a sample, a later 0.5 in a column of whole numbers would be rounded.
    """
    options = "".join(f", {name} = ${name}" for name in given)
    *marks, skip, columns = database.execute(
        f"SELECT Delimiter, Quote, Escape, SkipRows, Columns FROM sniff_csv($file, {OPTIONS}{options}, "
        "sample_size = -1, auto_type_candidates = ['BOOLEAN', 'BIGINT', 'DOUBLE'])",
        {"file": glob.escape(file), **given},
    ).fetchone()
    delim, quote, escape = (mark.replace("(empty)", "") for mark in marks)
    return CsvDialect(delim, quote, escape, skip, {column["name"]: column["type"] for column in columns})


def _read_lines(file: str, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not empty. Numbers count from 1."""
    with open(file, encoding="utf-8") as opened:
        yield from (each for each in islice(enumerate(opened, 1), start, stop) if each[1] != "\n")


def _measure_lines(texts: Iterator[tuple[int, str]], delim: str, quote: str) -> Iterator[_CsvLine]:
    """Measure each line as if it were a whole row."""
    begins = rf"(?<![^{delim}]) *{quote}"  # This matches a quote at the beginning of a cell.
    closed = re.compile(rf"{begins}[^{quote}]*(?:{quote * 2}[^{quote}]*)*{quote} *(?![^{delim}\n])")
    unclosed = re.compile(rf"{begins}(?!\[)")  # NumPy prints a long list over several lines.
    for number, text in texts:
        # Cells in closed quotes are emptied, so that the separators inside them do not count.
        bare = closed.sub("", text) if quote in text else text
        yield _CsvLine(number, bare.count(delim) + 1, quote in bare and bool(unclosed.search(bare)))


def _find_stray_quote(file: str, dialect: CsvDialect) -> int | None:
    """Return the first line whose quote would make one cell of the rows up to the next quote."""
    quote = dialect.quote
    if not quote or not any(text.count(quote) % 2 for _, text in _read_lines(file, dialect.skip)):
        return None
    for line, following in pairwise(_measure_lines(_read_lines(file, dialect.skip), dialect.delim, quote)):
        if line.opens_quote and line.cells == following.cells == len(dialect.columns):
            return line.number
    return None


def _stray_quote_error(number: int, where: str) -> FormatError:
    return FormatError(
        f"a cell in line {number} of {where} begins with a quote that the line does not close, so the "
        'rows after it would be read as part of that cell. Remove the quote, or write it as """'
    )


def _require_even_rows(file: str, where: str) -> None:
    """Raise an error that names the first line with another number of cells than the headings, if any."""

    def table_lines() -> Iterator[tuple[int, str]]:
        return dropwhile(lambda line: line[1][0] == "#" or not _has_separator(line[1]), _read_lines(file))

    _, headings = next(table_lines(), (0, ""))
    lines = _measure_lines(table_lines(), max(_SEPARATORS, key=headings.count), '"')
    first = next(lines, None)
    for line in lines:
        if line.opens_quote:
            raise _stray_quote_error(line.number, where)
        if first and line.cells != first.cells:
            raise FormatError(_describe_uneven(first.number, first.cells, line.number, line.cells, where))


def _describe_uneven(number: int, cells: int, other_number: int, other_cells: int, where: str) -> str:
    return (
        f"line {number} of {where} has {cells} cells, and line {other_number} has {other_cells}. A table "
        "needs one row of headings, and as many cells in each row. If two tables were joined, split the "
        f"file before line {other_number}"
    )


def _split_cells(text: str, dialect: CsvDialect) -> list[str]:
    return [cell.strip("\"' \n") for cell in text.split(dialect.delim)]


def _check_title(file: str, dialect: CsvDialect, where: str) -> None:
    """Refuse a file if a line that DuckDB skips looks like headings or data.

    DuckDB skips, as a title, all that comes before the rows with the most cells.
    """
    for number, text in _read_lines(file, 0, dialect.skip):
        cells = _split_cells(text, dialect)
        has_headings = len(cells) > 1 and len(dialect.columns.keys() & cells) > len(cells) / 2
        has_numbers = len(cells) > 2 and any(map(_NUMBER.fullmatch, cells))
        if (has_headings or has_numbers) and not text.startswith("#"):
            fault = _describe_uneven(number, len(cells), dialect.skip + 1, len(dialect.columns), where)
            raise FormatError(f"{fault}; if line {number} is a title, begin it with #")


def _check_headings(file: str, dialect: CsvDialect, where: str) -> None:
    """Refuse a heading that occurs twice. DuckDB would rename a second `obs` to `obs_1`.

    Headings that are numbers are refused later, with another message.
    """
    _, headings = next(_read_lines(file, dialect.skip), (0, ""))
    counts = Counter(_split_cells(headings, dialect))
    for heading in dialect.columns:
        if counts[heading] > 1 and not _NUMBER.fullmatch(heading):
            raise FormatError(f"{where} has {counts[heading]} columns named {heading!r}; rename them")
