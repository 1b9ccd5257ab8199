"""Checking a CSV file's rows with Python's `csv`, and copying them in the one form that DuckDB is given."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from mmreplay.errors import FormatError

MAX_ROW_BYTES = 16 << 20
_SEPARATORS = ",;\t|"
_TITLE_LINES = 50  # The headings are looked for among this many lines.
# This matches a value, as opposed to a heading: a number, perhaps at either end of a list, or a bool.
_VALUE = re.compile(r"[\[( ]*([-+]?[\d.,]*\d\.?(e[-+]?\d+)?|true|false)([\]), ].*)?", re.I | re.DOTALL)
# This matches a line that is no row: a blank one, a Markdown fence, a comment, or Excel's hint.
_NO_ROW = re.compile(rf"[\s{_SEPARATORS}]*|(```\w*|#[^{_SEPARATORS}]*+|sep=.)\s*")

_Row = tuple[int, list[str]]  # It has the number of a row's first line, and the row's cells.


def write_plain_copy(file: str, copy: str, is_tsv: bool, where: str) -> str:
    """Copy the headings and the rows, with double quotes and one kind of line end. Return the separator.

    A table without headings gets its columns' positions for them. Numbers that only spaces separate, as
    `np.savetxt` writes them, are a table too.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # The module has no other setting.
    with open(file, encoding="utf-8-sig", newline="") as lines, open(copy, "w", encoding="utf-8") as plain:
        head = list(islice(lines, _TITLE_LINES))
        # The separator is the one that most lines have outside quotes and lists.
        bare = re.sub(r'"[^"]*"|\[[^\[\]]*\]', "", "".join(head)).splitlines()
        counts = {mark: (sum(mark in line for line in bare), bare[0].count(mark)) for mark in _SEPARATORS}
        separator = "\t" if is_tsv else max(counts, key=counts.__getitem__)
        texts: Iterator[str] = chain(head, lines)
        if 2 * counts[separator][0] < len(bare) and all(map(_VALUE.fullmatch, bare[-1].split())):
            texts = (separator.join(line.split()) for line in texts)
        # Spaces after a separator are part of a text, unless every separator has one.
        is_padded = all(line.count(f"{separator} ") == line.count(separator) for line in bare[-2:])
        rows = _read_rows(texts, separator, is_padded, where)
        number, headings, first_rows = _find_headings(list(islice(rows, _TITLE_LINES)), where)
        if not first_rows:
            raise FormatError(f"{where} has headings, but no rows")
        writer = csv.writer(plain, delimiter=separator, lineterminator="\n")
        writer.writerow(headings)
        for other_number, cells in chain(first_rows, rows):
            if len(cells) != len(headings):
                raise _uneven_error(number, len(headings), other_number, cells, where)
            writer.writerow(cells)
    return separator


def _read_rows(lines: Iterator[str], separator: str, is_padded: bool, where: str) -> Iterator[_Row]:
    number = 0
    for line in lines:
        number += 1
        if _NO_ROW.fullmatch(line):
            continue
        quote = "'" if "'[" in line and '"' not in line and "['" not in line else '"'
        reader = csv.reader(
            chain([line], lines), delimiter=separator, quotechar=quote, skipinitialspace=is_padded
        )
        cells = next(reader)
        # A quote that is not meant as one would make a single cell of all the rows up to the next quote.
        for cell in cells if reader.line_num > 1 else ():
            widths = {text.count(separator) + 1 for text in cell.splitlines()[1:3]}
            if widths == {len(cells)} and cell[0] not in "[(":
                raise FormatError(
                    f"a cell in line {number} of {where} begins with a quote that the line does not close, "
                    'so the rows after it would be part of that cell. Remove the quote, or write it as """'
                )
        yield number, cells
        number += reader.line_num - 1


def _find_headings(rows: list[_Row], where: str) -> tuple[int, list[str], list[_Row]]:
    """Return the first line of the table, its headings, and those of the rows that follow them."""
    if not rows:
        raise FormatError(f"{where} is empty")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    # A spreadsheet fills a title's row with empty cells.
    starts = (i for i, (_, cells) in enumerate(rows) if len(cells) == width and (width < 3 or any(cells[1:])))
    start = next(starts, 0)
    titles, (number, cells), rows = rows[:start], rows[start], rows[start + 1 :]
    for title_number, title in titles:
        has_headings = 2 * len(set(title) & set(cells) - {""}) > len(title) > 1
        has_values = len(title) > 2 and any(map(_VALUE.fullmatch, title[1:]))
        if (has_headings or has_values) and not title[0].startswith("#"):
            raise _uneven_error(title_number, len(title), number, cells, where)
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    positions = [str(position) for position in range(width)]
    # pandas gives unnamed columns their positions for headings.
    are_positions = values == positions[: len(values)] and (len(values) < width or width > 3)
    if not are_positions and (2 * len(values) > width or not "".join(values).isdigit()):
        return number, positions, [(number, cells), *rows]
    headings = [cell.strip() for cell in cells]
    for heading, count in Counter(filter(None, headings)).most_common(1):
        if count > 1:
            raise FormatError(f"{where} has {count} columns named {heading!r}; rename them")
    return number, headings, rows


def _uneven_error(number: int, width: int, other_number: int, cells: list[str], where: str) -> FormatError:
    return FormatError(
        f"line {number} of {where} has {width} cells, and line {other_number} has {len(cells)}, which begin "
        f"with {cells[0]!r:.40}. A table needs as many cells in each row. If two tables were joined, split "
        "the file; if a line is a title, begin it with #"
    )
