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
_VALUE = re.compile(
    r"[\[( ]*([-+]?[\d.,]*\d\.?(e[-+]?\d+)?|true|false)([\]), ].*)?", re.IGNORECASE | re.DOTALL
)
# This matches a line that is no row: a blank one, a Markdown fence, a comment, or Excel's hint.
_NO_ROW = re.compile(rf"[\s{_SEPARATORS}]*|(```\w*|#[^{_SEPARATORS}]*|sep=.)\s*")


def write_plain_copy(file: str, copy: str, is_tsv: bool, where: str) -> str:
    """Copy the headings and the rows, with double quotes and one kind of line end. Return the separator.

    A table without headings gets its columns' positions for them. Numbers that only spaces separate, as
    `np.savetxt` writes them, are a table too.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open(file, encoding="utf-8-sig", newline="") as lines, open(copy, "w", encoding="utf-8") as plain:
        head = list(islice(lines, _TITLE_LINES))
        # The separator is the one that most lines have outside quotes and lists.
        bare = re.sub(r'"[^"]*"|\[[^\[\]]*\]', "", "".join(head)).splitlines()
        counts = {mark: (sum(mark in line for line in bare), bare[0].count(mark)) for mark in _SEPARATORS}
        separator = "\t" if is_tsv else max(counts, key=counts.__getitem__)
        is_spaced = 2 * counts[separator][0] < len(bare) and all(map(_VALUE.fullmatch, bare[-1].split()))
        texts = (
            (separator.join(line.split()) for line in chain(head, lines)) if is_spaced else chain(head, lines)
        )
        rows = _read_rows(iter(texts), separator, where)
        number, headings, first_rows = _find_headings(list(islice(rows, _TITLE_LINES)), where)
        writer = csv.writer(plain, delimiter=separator, lineterminator="\n")
        writer.writerow(headings)
        for other_number, cells in chain(first_rows, rows):
            if len(cells) != len(headings):
                raise _uneven_error(number, len(headings), other_number, cells, where)
            writer.writerow(cells)
    return separator


def _read_rows(lines: Iterator[str], separator: str, where: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, after the number of its first line."""
    number = 0
    for line in lines:
        number += 1
        if _NO_ROW.fullmatch(line):
            continue
        quote = "'" if "'[" in line and '"' not in line and "['" not in line else '"'
        reader = csv.reader(chain([line], lines), delimiter=separator, quotechar=quote, skipinitialspace=True)
        cells = next(reader)
        # A quote that is not meant as one would make a single cell of all the rows up to the next quote.
        for cell in cells if reader.line_num > 1 else ():
            inner = cell.splitlines()[1:3]
            if (
                inner
                and cell[0] not in "[("
                and {text.count(separator) + 1 for text in inner} == {len(cells)}
            ):
                raise FormatError(
                    f"a cell in line {number} of {where} begins with a quote that the line does not close, "
                    'so the rows after it would be part of that cell. Remove the quote, or write it as """'
                )
        yield number, cells
        number += reader.line_num - 1


def _find_headings(
    rows: list[tuple[int, list[str]]], where: str
) -> tuple[int, list[str], list[tuple[int, list[str]]]]:
    """Return the first line of the table, its headings, and those of the rows that follow them."""
    if not rows:
        raise FormatError(f"{where} is empty")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    while True:
        number, cells = rows.pop(0)
        is_padded_title = len(cells) > 2 and not any(cells[1:])
        if (len(cells) == width and not is_padded_title) or not rows:
            break
        if len(cells) > 2 and not (is_padded_title or cells[0].startswith("#")):
            raise _uneven_error(number, len(cells), *next(row for row in rows if len(row[1]) == width), where)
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
