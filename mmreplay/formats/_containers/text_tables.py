"""Converting CSV, TSV and JSON Lines to Parquet, with DuckDB. `arrow.py` then reads the Parquet."""

import glob
import os
import re
import shutil
from typing import Any

import numpy as np

from mmreplay._util.imports import needing
from mmreplay._util.trees import MAX_DEPTH
from mmreplay.errors import FormatError
from mmreplay.formats._containers import csv_dialect

with needing("duckdb", "a table of text"):
    import duckdb

MAX_JSON_BYTES = 64 << 20
_MAX_JSON_DEPTH = 200
_NO_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))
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
    f"read_csv({_FILE}, {csv_dialect.OPTIONS}, auto_detect = false, delim = $delim, quote = $quote, "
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
            csv_dialect.write_plain_copy(file, f"{workspace}/plain")
            file = f"{workspace}/plain"
        with duckdb.connect(config=_SETTINGS | {"temp_directory": workspace}) as database:
            database.execute("SET enable_progress_bar = false")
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
        return _READ_CSV, arguments | csv_dialect.find_dialect(database, file, kind == "TSV", where)._asdict()
    described = database.execute(_JSON_TYPES, arguments).fetchall()
    columns = {name: _without_hugeint(sql_type) for name, sql_type, *_ in described}
    return _READ_JSON, {**arguments, "columns": columns}


def _without_hugeint(sql_type: str) -> str:
    """Replace HUGEINT, which Parquet would hold as a float. For text, `_numeric_cast` finds an exact type."""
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
    """Return `(value,)` for the first row of the view `plain` that meets the condition, or else None."""
    rows = database.execute(f"SELECT {value} FROM plain WHERE {condition} LIMIT 1").fetchall()
    return rows[0] if rows else None


def _numeric_cast(database: Any, column: str) -> str | None:
    """Return the SQL that turns a column of text into numbers, or None if a cell does not allow that.

    The cells may be numbers, bools, or lists as JSON, Python or NumPy prints them.
    """
    first = _first_match(database, f"{column} IS NOT NULL", column)
    if not first:
        return None
    opening = re.split(r"[^\[(\s]", first[0])[0]  # These are the brackets that the first cell begins with.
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
