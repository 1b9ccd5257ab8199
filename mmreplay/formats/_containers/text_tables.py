"""Converting CSV, TSV and JSON Lines to Parquet, with DuckDB. `arrow.py` then reads the Parquet."""

import glob
import os
import re
import shutil
from collections.abc import Collection
from typing import Any

import numpy as np

from mmreplay._util.imports import needing
from mmreplay._util.trees import MAX_DEPTH
from mmreplay.errors import FormatError
from mmreplay.formats._containers.csv_files import MAX_ROW_BYTES, write_plain_copy
from mmreplay.formats._containers.values import MAX_DOCUMENT_BYTES

with needing("duckdb", "a table of text"):
    import duckdb

MAX_JSON_BYTES = 64 << 20
_MAX_JSON_DEPTH = 200
_NO_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))
# From these words on, DuckDB's errors speak of SQL and of options that our users cannot set.
_DUCKDB_ADVICE = re.compile(r"\s*(Possible (fixes|[Ss]olution)|The search space|LINE 1)")
# These replacements unwrap what NumPy and PyTorch print, such as np.int32(3), np.True_ or tensor([1., 2.]).
_WRAPPERS = (
    (r"(?:np\.\w+|array|tensor)\(([^()]*?)(,\s*(dtype|device)=[^()]*)?\)", r"\1"),
    (r"np\.(True|False)_", r"\1"),
)
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
    "memory_limit": "400MB",
}
# With Hive's partitions, a folder named reward=0.5 would take the place of that column.
_FILE = "$file, hive_partitioning = false"
# Comments are turned off, since DuckDB would otherwise lose a row that begins with #N/A.
_CSV_OPTIONS = (
    f"""{_FILE}, header = true, skip = 0, comment = '', delim = $delim, quote = '"', escape = '"', """
    f"max_line_size = {MAX_ROW_BYTES}, buffer_size = {MAX_ROW_BYTES}"
)
_READ_CSV = f"read_csv({_CSV_OPTIONS}, auto_detect = false, columns = $columns)"
# The types go by every row. With only a sample, a later 0.5 in a column of whole numbers would be rounded.
_CSV_TYPES = (
    f"DESCRIBE FROM read_csv({_CSV_OPTIONS}, sample_size = -1, "
    "auto_type_candidates = ['BOOLEAN', 'BIGINT', 'DOUBLE'])"
)
_JSON_OPTIONS = f"{_FILE}, maximum_object_size = {MAX_JSON_BYTES}"
_READ_JSON = f"read_json({_JSON_OPTIONS}, format = 'auto', columns = $columns)"
_JSON_TYPES = (
    f"DESCRIBE FROM read_json({_JSON_OPTIONS}, sample_size = -1, maximum_depth = {MAX_DEPTH}, "
    "map_inference_threshold = -1, field_appearance_threshold = 0)"
)


def convert_to_parquet(file: str, kind: str, dest: str, where: str, text_names: Collection[str]) -> bool:
    """Write the table in `file` to `dest` as Parquet. Temporary files have names that begin with `dest`.

    The columns in `text_names` stay text. Return False for JSON that is no table, and can be read whole.
    """
    may_be_document = kind == "JSON" and os.path.getsize(file) <= MAX_DOCUMENT_BYTES
    workspace = f"{dest}.spill"
    os.mkdir(workspace)
    try:
        arguments: dict[str, Any] = {"file": glob.escape(file if kind == "JSON" else f"{workspace}/plain")}
        if kind == "JSON":
            _require_shallow(file, where)
        else:
            arguments["delim"] = write_plain_copy(file, f"{workspace}/plain", kind == "TSV", where)
        with duckdb.connect(config=_SETTINGS | {"temp_directory": workspace}) as database:
            database.execute("SET enable_progress_bar = false")
            # A row group of the Parquet file holds up to about 32 MB of the text.
            group_rows = max(min(1 << 14, (32 << 20) // _mean_line_bytes(file)), 1)
            types, call = (_JSON_TYPES, _READ_JSON) if kind == "JSON" else (_CSV_TYPES, _READ_CSV)
            described = database.execute(types, arguments).fetchall()
            arguments["columns"] = {name: _without_hugeint(sql_type) for name, sql_type, *_ in described}
            if may_be_document and _is_document(arguments["columns"]):
                return False
            arguments["columns"] |= dict.fromkeys(arguments["columns"].keys() & text_names, "VARCHAR")
            statement = _copy_statement(f"FROM {call}", dest, group_rows)
            database.execute(statement, arguments)
            if huge := _columns_beyond_int64(database, dest) & arguments["columns"].keys():
                # These columns are read again as text, for which `_tidy` finds an exact type.
                arguments["columns"] |= dict.fromkeys(huge, "VARCHAR")
                database.execute(statement, arguments)
            _tidy(database, dest, group_rows, text_names)
            return not may_be_document or len(database.execute("FROM plain LIMIT 2").fetchall()) > 1
    except UnicodeDecodeError as error:
        raise FormatError(f"{where} cannot be read as {kind}, which must be UTF-8: {error.reason}") from None
    except duckdb.Error as error:
        if may_be_document:
            return False
        reason = " ".join(_DUCKDB_ADVICE.split(str(error).replace(file, where))[0].split())
        raise FormatError(f"{where} cannot be read as a table of {kind}: {reason:.400}") from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _is_document(columns: dict[str, str]) -> bool:
    """Return whether JSON has no records, or has values of mixed types or lists of records outside `info`."""
    types = (sql_type for name, sql_type in columns.items() if name not in ("info", "infos"))
    return list(columns) == ["json"] or any(re.search(r"\bJSON\b|(\)|VARCHAR)\[\]", each) for each in types)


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


def _tidy(database: Any, parquet: str, group_rows: int, text_names: Collection[str]) -> None:
    """Turn text that spells numbers into numbers, and drop empty rows, and empty unnamed columns."""
    database.read_parquet(glob.escape(parquet), hive_partitioning=False).create_view("plain")
    described = database.execute("DESCRIBE plain").fetchall()
    types = {'"' + name.replace('"', '""') + '"': sql_type for name, sql_type, *_ in described}
    free = [column for column, (name, *_) in zip(types, described, strict=True) if name not in text_names]
    casts = {column: _numeric_cast(database, column) for column in free if types[column] == "VARCHAR"}
    is_empty = " AND ".join(f"{column} IS NULL" for column in types)
    unnamed = (column for column in types if re.fullmatch(r'"column\d+"', column))
    void = {column for column in unnamed if not _first_match(database, f"{column} IS NOT NULL")}
    if any(casts.values()) or void or _first_match(database, is_empty):
        chosen = ", ".join(f"{casts.get(each) or each} AS {each}" for each in types if each not in void)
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
    text = f"trim({column})"
    for pattern, new in _WRAPPERS:
        text = f"regexp_replace({text}, '{pattern}', '{new}', 'g')"
    first = _first_match(database, f"{column} IS NOT NULL", text)
    if not first:
        return None
    opening = re.split(r"[^\[(\s]", first[0][0])[0]  # The first cell begins with these brackets.
    axes = opening.count("[") + opening.count("(")
    if axes > MAX_DEPTH:
        return None
    if axes and _first_match(database, rf"regexp_full_match(trim({column}), '\([^,\s]+\)')"):
        return None  # "(5)" is a spreadsheet's negative number. Python would print "(5,)".
    text = f"translate({text}, '()', '[]')"
    if axes:  # Put exactly one comma between items, and none next to a bracket.
        for pattern, new in ((r"\[\s+", "["), (r"[\s,]+\]", "]"), (r"[\s,;]+", ",")):
            text = f"regexp_replace({text}, '{pattern}', '{new}', 'g')"
    # The types are tried in this order. Each has a pattern for text that DuckDB would wrongly accept as it.
    not_whole = r"[^-+\d,\[\]]"
    not_bool, not_float = r"\d|\b[tTfFyYnN]\b", r"\.\.\.|_"
    candidates = {"BOOLEAN": not_bool, "BIGINT": not_whole, "UBIGINT": not_whole, "DOUBLE": not_float}
    has_fraction = "." in first[0][0]
    for item_type, forbidden in list(candidates.items())[3 if has_fraction else 0 :]:
        if item_type != "BOOLEAN":  # Bools may stand among numbers.
            text = f"replace(replace({text}, 'True', '1'), 'False', '0')"
        is_float = item_type == "DOUBLE" and not has_fraction
        if is_float and not _first_match(database, f"regexp_matches({text}, '{not_whole}')"):
            return None  # As floats, whole numbers of over 64 bits would be rounded.
        cast = f"TRY_CAST({text} AS {item_type}{'[]' * axes})"
        flat = "flatten(" * axes + f"[{cast}]" + ")" * axes
        fails = f"regexp_matches({text}, '{forbidden}') OR {cast} IS NULL OR list_count({flat}) < len({flat})"
        if not _first_match(database, f"{column} IS NOT NULL AND ({fails})"):
            return cast
    return None
