"""CSV, TSV and JSON Lines. DuckDB reads them, and turns them into Parquet."""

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
_DEEPEST_JSON = 200
_NO_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
    "memory_limit": "400MB",
}
# With Hive's partitions, a folder named reward=0.5 would take the place of that column.
_FILE = "$file, hive_partitioning = false"
_CSV = (
    f"read_csv({_FILE}, {csv_dialect.OPTIONS}, auto_detect = false, delim = $delim, quote = $quote, "
    "escape = $escape, skip = $skip, columns = $columns)"
)
_JSON_OPTIONS = f"{_FILE}, maximum_object_size = {MAX_JSON_BYTES}"
_JSON = f"read_json({_JSON_OPTIONS}, format = 'auto', columns = $columns)"
_JSON_TYPES = (
    f"DESCRIBE FROM read_json({_JSON_OPTIONS}, sample_size = -1, maximum_depth = {MAX_DEPTH}, "
    "map_inference_threshold = -1, field_appearance_threshold = 0)"
)


def convert(file: str, kind: str, dest: str, where: str) -> None:
    """Write the table in `file` to `dest` as Parquet. Paths that begin like `dest` are used on the way."""
    os.mkdir(spill := f"{dest}.spill")
    try:
        if kind == "JSON":
            _require_shallow(file, where)
        else:
            csv_dialect.write_plain_copy(file, f"{spill}/plain")
            file = f"{spill}/plain"
        with duckdb.connect(config=_SETTINGS | {"temp_directory": spill}) as database:
            database.execute("SET enable_progress_bar = false")
            rows = max(min(1 << 14, (32 << 20) // _first_lines_bytes(file)), 1)
            reader, arguments = _reader(database, file, kind, where)
            query = _copying(f"FROM {reader}", dest, rows)
            database.execute(query, arguments)
            if huge := _beyond_int64(database, dest) & arguments["columns"].keys():
                arguments["columns"] |= dict.fromkeys(huge, "VARCHAR")
                database.execute(query, arguments)
            _tidy(database, dest, rows)
    except UnicodeDecodeError as error:
        raise FormatError(f"{where} cannot be read as {kind}, which must be UTF-8: {error.reason}") from None
    except duckdb.Error as error:
        reason = re.split(
            r"\s*(Possible (fixes|Solution)|The search space|LINE 1)", str(error).replace(file, where)
        )[0]
        rule = (
            "UTF-8, with nothing but records" if kind == "JSON" else "a table with as many cells in each row"
        )
        raise FormatError(
            f"{where} cannot be read as {kind}, which must be {rule}: {' '.join(reason.split()):.400}"
        ) from None
    finally:
        shutil.rmtree(spill, ignore_errors=True)


def _require_shallow(file: str, where: str) -> None:
    """DuckDB 1.3 follows nested values without a limit, and overflows its stack."""
    depth = 0
    with open(file, "rb") as opened:
        while lines := b"".join(opened.readlines(1 << 20)):
            unescaped = lines.replace(b"\\\\", b"").replace(b'\\"', b"")
            outside_strings = unescaped.translate(None, _NO_BRACKETS_OR_QUOTES).split(b'"')[::2]
            brackets = np.frombuffer(b"".join(outside_strings), np.uint8)
            depths = depth + np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1), dtype=np.int32)
            if depths.max(initial=0) > _DEEPEST_JSON:
                raise FormatError(f"{where} cannot be read, since it is nested over {_DEEPEST_JSON} deep")
            depth = depths[-1] if len(depths) else depth


def _copying(query: str, parquet: str, rows: int) -> str:
    """DuckDB 1.3 takes no parameter for the path, so it is quoted."""
    path = "'" + parquet.replace("'", "''") + "'"
    return f"COPY ({query}) TO {path} (FORMAT parquet, ROW_GROUP_SIZE {rows})"


def _reader(database: Any, file: str, kind: str, where: str) -> tuple[str, dict[str, Any]]:
    """Return a call that reads the file, and its arguments, among which `columns` has the types."""
    arguments = {"file": glob.escape(file)}
    if kind != "JSON":
        return _CSV, arguments | csv_dialect.dialect_of(database, file, kind == "TSV", where)._asdict()
    columns = {
        name: _without_hugeint(own) for name, own, *_ in database.execute(_JSON_TYPES, arguments).fetchall()
    }
    return _JSON, {**arguments, "columns": columns}


def _without_hugeint(kind: str) -> str:
    """Parquet would hold that type as a float. From text, `_as_numbers` finds a type that is exact."""
    return "VARCHAR" if kind.startswith("HUGEINT") else re.sub(r"HUGEINT(?=[\[,)])", "UBIGINT", kind)


def _beyond_int64(database: Any, parquet: str) -> set[str]:
    """Return the columns of floats that may be rounded whole numbers, such as seeds."""
    query = (
        "SELECT DISTINCT replace(path_in_schema, ', list, element', '') FROM parquet_metadata($file) "
        "WHERE type = 'DOUBLE' AND greatest(-stats_min_value::DOUBLE, stats_max_value::DOUBLE) >= pow(2, 63)"
    )
    return {name for (name,) in database.execute(query, {"file": glob.escape(parquet)}).fetchall()}


def _tidy(database: Any, parquet: str, rows: int) -> None:
    """Turn text that spells numbers into numbers, and drop the rows that are wholly empty."""
    database.read_parquet(glob.escape(parquet), hive_partitioning=False).create_view("plain")
    kinds = {_quoted(name): own for name, own, *_ in database.execute("DESCRIBE plain").fetchall()}
    casts = {cell: _as_numbers(database, cell) for cell, own in kinds.items() if own == "VARCHAR"}
    is_empty = " AND ".join(f"{cell} IS NULL" for cell in kinds)
    if any(casts.values()) or _first(database, "1", is_empty):
        chosen = ", ".join(f"{casts.get(cell) or cell} AS {cell}" for cell in kinds)
        database.execute(
            _copying(f"SELECT {chosen} FROM plain WHERE NOT ({is_empty})", f"{parquet}.tidied", rows)
        )
        os.replace(f"{parquet}.tidied", parquet)


def _first_lines_bytes(file: str) -> int:
    with open(file, "rb") as opened:
        head = opened.read(1 << 20)
    return max(len(head) // (head.count(b"\n") + 1), 1)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _first(database: Any, value: str, condition: str) -> Any:
    rows = database.execute(f"SELECT {value} FROM plain WHERE {condition} LIMIT 1").fetchall()
    return rows[0] if rows else None


def _as_numbers(database: Any, cell: str) -> str | None:
    """An expression, if all cells are numbers, bools, or lists as JSON, Python or NumPy prints them."""
    first = _first(database, cell, f"{cell} IS NOT NULL")
    if not first or (axes := len(re.findall(r"[\[(]", re.split(r"[^\[(\s]", first[0])[0]))) > MAX_DEPTH:
        return None
    if axes and _first(database, "1", rf"regexp_full_match(trim({cell}), '\([^,\s]+\)')"):
        return None  # It is a spreadsheet's negative number. Python would print (5,).
    text = f"translate(trim({cell}), '()', '[]')"
    text = rf"regexp_replace({text}, 'np\.\w+\[([^\[\]]*)\]', '\1', 'g')"  # NumPy 2 prints np.int32(3).
    for pattern, new in ((r"\[\s+", "["), (r"[\s,]+\]", "]"), (r"[\s,;]+", ","))[: 3 * axes]:
        text = f"regexp_replace({text}, '{pattern}', '{new}', 'g')"
    fraction = r"[^-+\d,\[\]]"
    items = {"BIGINT": fraction, "UBIGINT": fraction, "DOUBLE": r"\.\.\.|_", "BOOLEAN": r"\d"}
    for item, others in items.items():
        if item == "DOUBLE" and not _first(database, "1", f"regexp_matches({text}, '{fraction}')"):
            return None  # As floats, whole numbers of over 64 bits would be rounded.
        cast = f"TRY_CAST({text} AS {item}{'[]' * axes})"
        flat = "flatten(" * axes + f"[{cast}]" + ")" * axes
        misfit = f"regexp_matches({text}, '{others}') OR {cast} IS NULL OR list_count({flat}) < len({flat})"
        if not _first(database, "1", f"{cell} IS NOT NULL AND ({misfit})"):
            return cast
    return None
