"""Converting CSV, TSV and JSON Lines to Parquet, with DuckDB. `arrow.py` then reads the Parquet."""

import glob
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from mmreplay._util.imports import needing
from mmreplay._util.trees import MAX_DEPTH
from mmreplay.errors import FormatError

with needing("duckdb", "a table of text"):
    import duckdb

MAX_ROW_BYTES = 16 << 20
# Comments are turned off, since DuckDB would otherwise lose a row that begins with #N/A.
_CSV_OPTIONS = f"header = true, comment = '', max_line_size = {MAX_ROW_BYTES}, buffer_size = {MAX_ROW_BYTES}"
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
# A spreadsheet fills the rows of a title with separators, up to the width of the table. This matches such a
# line, as in "My results,,,", or a blank one.
_PADDED_TITLE = re.compile(rf'("[^"]*"|[^{_SEPARATORS}]*)[{_SEPARATORS}]{{2,}} *\n|\s*')
MAX_JSON_BYTES = 64 << 20
_MAX_JSON_DEPTH = 200
_NO_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))
# From these words on, DuckDB's errors speak of SQL and of options that our users cannot set.
_DUCKDB_ADVICE = re.compile(r"\s*(Possible (fixes|Solution)|The search space|LINE 1)")
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
    "memory_limit": "400MB",
}
# With Hive's partitions, a folder named reward=0.5 would take the place of that column.
_FILE = "$file, hive_partitioning = false"
_READ_CSV = (
    f"read_csv({_FILE}, {_CSV_OPTIONS}, auto_detect = false, delim = $delim, quote = $quote, "
    "escape = $escape, skip = $skip, columns = $columns)"
)
_JSON_OPTIONS = f"{_FILE}, maximum_object_size = {MAX_JSON_BYTES}"
_READ_JSON = f"read_json({_JSON_OPTIONS}, format = 'auto', columns = $columns)"
_JSON_TYPES = (
    f"DESCRIBE FROM read_json({_JSON_OPTIONS}, sample_size = -1, maximum_depth = {MAX_DEPTH}, "
    "map_inference_threshold = -1, field_appearance_threshold = 0)"
)


def convert_to_parquet(file: str, kind: str, dest: str, where: str) -> None:
    """Write the table in `file` to `dest` as Parquet. Temporary files have names that begin with `dest`."""
    workspace = f"{dest}.spill"
    os.mkdir(workspace)
    try:
        if kind == "JSON":
            _require_shallow(file, where)
        else:
            _write_plain_copy(file, f"{workspace}/plain")
            file = f"{workspace}/plain"
        with duckdb.connect(config=_SETTINGS | {"temp_directory": workspace}) as database:
            database.execute("SET enable_progress_bar = false")
            # A row group of the Parquet file holds up to about 32 MB of the text.
            group_rows = max(min(1 << 14, (32 << 20) // _mean_line_bytes(file)), 1)
            call, arguments = _reading_call(database, file, kind, where)
            statement = _copy_statement(f"FROM {call}", dest, group_rows)
            database.execute(statement, arguments)
            if huge := _columns_beyond_int64(database, dest) & arguments["columns"].keys():
                # These columns are read again as text, for which `_tidy` finds an exact type.
                arguments["columns"] |= dict.fromkeys(huge, "VARCHAR")
                database.execute(statement, arguments)
            _tidy(database, dest, group_rows)
    except UnicodeDecodeError as error:
        raise FormatError(f"{where} cannot be read as {kind}, which must be UTF-8: {error.reason}") from None
    except duckdb.Error as error:
        before_advice = _DUCKDB_ADVICE.split(str(error).replace(file, where))[0]
        reason = " ".join(before_advice.split())
        rule = "a table with as many cells in each row"
        if kind == "JSON":
            rule = "UTF-8, with nothing but records"
        raise FormatError(f"{where} cannot be read as {kind}, which must be {rule}: {reason:.400}") from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _require_shallow(file: str, where: str) -> None:
    """Refuse deeply nested JSON. DuckDB 1.3 follows nesting without a limit, and overflows its stack."""
    depth = 0
    with open(file, "rb") as opened:
        while lines := b"".join(opened.readlines(1 << 20)):
            unescaped = lines.replace(b"\\\\", b"").replace(b'\\"', b"")
            outside_strings = unescaped.translate(None, _NO_BRACKETS_OR_QUOTES).split(b'"')[::2]
            brackets = np.frombuffer(b"".join(outside_strings), np.uint8)
            depths = depth + np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1), dtype=np.int32)
            if depths.max(initial=0) > _MAX_JSON_DEPTH:
                raise FormatError(f"{where} cannot be read, since it is nested over {_MAX_JSON_DEPTH} deep")
            depth = depths[-1] if len(depths) else depth


def _copy_statement(query: str, parquet: str, group_rows: int) -> str:
    """Return the SQL that writes a query's result to a Parquet file."""
    # DuckDB 1.3 takes no parameter for the path, so it is quoted.
    path = "'" + parquet.replace("'", "''") + "'"
    return f"COPY ({query}) TO {path} (FORMAT parquet, ROW_GROUP_SIZE {group_rows})"


def _reading_call(database: Any, file: str, kind: str, where: str) -> tuple[str, dict[str, Any]]:
    """Return the SQL call that reads the file, and its arguments. The argument `columns` has the types."""
    arguments = {"file": glob.escape(file)}
    if kind != "JSON":
        return _READ_CSV, arguments | _find_dialect(database, file, kind == "TSV", where)._asdict()
    described = database.execute(_JSON_TYPES, arguments).fetchall()
    columns = {name: _without_hugeint(sql_type) for name, sql_type, *_ in described}
    return _READ_JSON, {**arguments, "columns": columns}


def _without_hugeint(sql_type: str) -> str:
    """Replace HUGEINT, which Parquet would hold as a float. `_numeric_cast` later converts the text."""
    if sql_type.startswith("HUGEINT"):
        return "VARCHAR"
    return re.sub(r"HUGEINT(?=[\[,)])", "UBIGINT", sql_type)


def _columns_beyond_int64(database: Any, parquet: str) -> set[str]:
    """Return the columns of floats that may be rounded whole numbers, such as seeds."""
    query = (
        "SELECT DISTINCT replace(path_in_schema, ', list, element', '') FROM parquet_metadata($file) "
        "WHERE type = 'DOUBLE' AND greatest(-stats_min_value::DOUBLE, stats_max_value::DOUBLE) >= pow(2, 63)"
    )
    return {name for (name,) in database.execute(query, {"file": glob.escape(parquet)}).fetchall()}


def _tidy(database: Any, parquet: str, group_rows: int) -> None:
    """Turn text that spells numbers into numbers, and drop the rows that are wholly empty."""
    database.read_parquet(glob.escape(parquet), hive_partitioning=False).create_view("plain")
    described = database.execute("DESCRIBE plain").fetchall()
    types = {'"' + name.replace('"', '""') + '"': sql_type for name, sql_type, *_ in described}
    casts = {column: _numeric_cast(database, column) for column in types if types[column] == "VARCHAR"}
    is_empty = " AND ".join(f"{column} IS NULL" for column in types)
    if any(casts.values()) or _first_match(database, is_empty):
        chosen = ", ".join(f"{casts.get(column) or column} AS {column}" for column in types)
        query = f"SELECT {chosen} FROM plain WHERE NOT ({is_empty})"
        database.execute(_copy_statement(query, f"{parquet}.tidied", group_rows))
        os.replace(f"{parquet}.tidied", parquet)


def _mean_line_bytes(file: str) -> int:
    """Estimate the length of a line from the beginning of the file."""
    with open(file, "rb") as opened:
        head = opened.read(1 << 20)
    return max(len(head) // (head.count(b"\n") + 1), 1)


def _first_match(database: Any, condition: str, value: str = "1") -> Any:
    """Return the first row of the view `plain` that meets the condition, as `[(value,)]`, or else `[]`."""
    return database.execute(f"SELECT {value} FROM plain WHERE {condition} LIMIT 1").fetchall()


def _numeric_cast(database: Any, column: str) -> str | None:
    """Return the SQL that turns a column of text into numbers, or None if a cell does not allow that.

    The cells may be numbers, bools, or lists as JSON, Python or NumPy prints them.
    """
    first = _first_match(database, f"{column} IS NOT NULL", column)
    if not first:
        return None
    opening = re.split(r"[^\[(\s]", first[0][0])[0]  # The first cell begins with these brackets.
    axes = opening.count("[") + opening.count("(")
    if axes > MAX_DEPTH:
        return None
    if axes and _first_match(database, rf"regexp_full_match(trim({column}), '\([^,\s]+\)')"):
        return None  # "(5)" is a spreadsheet's negative number. Python would print "(5,)".
    text = f"translate(trim({column}), '()', '[]')"
    text = rf"regexp_replace({text}, 'np\.\w+\[([^\[\]]*)\]', '\1', 'g')"  # NumPy 2 prints np.int32(3).
    if axes:  # Put exactly one comma between items, and none next to a bracket.
        for pattern, new in ((r"\[\s+", "["), (r"[\s,]+\]", "]"), (r"[\s,;]+", ",")):
            text = f"regexp_replace({text}, '{pattern}', '{new}', 'g')"
    # The types are tried in this order. Each has a pattern for text that DuckDB would wrongly accept as it.
    not_whole = r"[^-+\d,\[\]]"
    candidates = {"BIGINT": not_whole, "UBIGINT": not_whole, "DOUBLE": r"\.\.\.|_", "BOOLEAN": r"\d"}
    for item_type, forbidden in candidates.items():
        if item_type == "DOUBLE" and not _first_match(database, f"regexp_matches({text}, '{not_whole}')"):
            return None  # As floats, whole numbers of over 64 bits would be rounded.
        cast = f"TRY_CAST({text} AS {item_type}{'[]' * axes})"
        flat = "flatten(" * axes + f"[{cast}]" + ")" * axes
        fails = f"regexp_matches({text}, '{forbidden}') OR {cast} IS NULL OR list_count({flat}) < len({flat})"
        if not _first_match(database, f"{column} IS NOT NULL AND ({fails})"):
            return cast
    return None


# Finding how a CSV file is laid out


class _CsvDialect(NamedTuple):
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


def _write_plain_copy(file: str, copy: str) -> None:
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


def _find_dialect(database: Any, file: str, is_tsv: bool, where: str) -> _CsvDialect:
    """Find the layout of a file that `_write_plain_copy` wrote. Refuse a guess that would lose rows."""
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


def _sniff(database: Any, file: str, given: dict[str, str]) -> _CsvDialect:
    """Have DuckDB guess the options that are not `given`.

    It looks at every row. With only a sample, a later 0.5 in a column of whole numbers would be rounded.
    """
    options = "".join(f", {name} = ${name}" for name in given)
    *marks, skip, columns = database.execute(
        f"SELECT Delimiter, Quote, Escape, SkipRows, Columns FROM sniff_csv($file, {_CSV_OPTIONS}{options}, "
        "sample_size = -1, auto_type_candidates = ['BOOLEAN', 'BIGINT', 'DOUBLE'])",
        {"file": glob.escape(file), **given},
    ).fetchone()
    delim, quote, escape = (mark.replace("(empty)", "") for mark in marks)
    return _CsvDialect(delim, quote, escape, skip, {column["name"]: column["type"] for column in columns})


def _read_lines(file: str, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not empty. Numbers count from 1."""
    with open(file, encoding="utf-8") as opened:
        yield from (each for each in islice(enumerate(opened, 1), start, stop) if each[1] != "\n")


def _measure_lines(texts: Iterator[tuple[int, str]], delim: str, quote: str) -> Iterator[_CsvLine]:
    """Count the cells of each line as if it were a whole row, and see whether it leaves a quote open."""
    begins = rf"(?<![^{delim}]) *{quote}"  # This matches a quote at the beginning of a cell.
    closed = re.compile(rf"{begins}[^{quote}]*(?:{quote * 2}[^{quote}]*)*{quote} *(?![^{delim}\n])")
    unclosed = re.compile(rf"{begins}(?!\[)")  # NumPy prints a long list over several lines.
    for number, text in texts:
        # Cells in closed quotes are emptied, so that the separators inside them do not count.
        bare = closed.sub("", text) if quote in text else text
        yield _CsvLine(number, bare.count(delim) + 1, quote in bare and bool(unclosed.search(bare)))


def _find_stray_quote(file: str, dialect: _CsvDialect) -> int | None:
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


def _split_cells(text: str, dialect: _CsvDialect) -> list[str]:
    return [cell.strip("\"' \n") for cell in text.split(dialect.delim)]


def _check_title(file: str, dialect: _CsvDialect, where: str) -> None:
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


def _check_headings(file: str, dialect: _CsvDialect, where: str) -> None:
    """Refuse a heading that occurs twice. DuckDB would rename a second `obs` to `obs_1`.

    Headings that are numbers are refused later, with another message.
    """
    _, headings = next(_read_lines(file, dialect.skip), (0, ""))
    counts = Counter(_split_cells(headings, dialect))
    for heading in dialect.columns:
        if counts[heading] > 1 and not _NUMBER.fullmatch(heading):
            raise FormatError(f"{where} has {counts[heading]} columns named {heading!r}; rename them")
