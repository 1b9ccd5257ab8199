"""CSV, TSV and JSON Lines. DuckDB reads them, and turns them into Parquet."""

import os
import re
from typing import Any

from mmreplay._base.arguments import MAX_DEPTH
from mmreplay._base.extras import needing
from mmreplay.errors import FormatError

with needing("duckdb", "a table of text"):
    import duckdb

MAX_ROW_BYTES, MAX_JSON_BYTES = 16 << 20, 64 << 20
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
    "memory_limit": "400MB",
}
# Every row is looked at for the types: with a sample, a later 0.5 in a column of whole numbers is rounded.
# And nothing is a comment, or a row that begins with #N/A would be lost.
_CSV = (
    "$file, header = true, sample_size = -1, comment = '', "
    f"max_line_size = {MAX_ROW_BYTES}, buffer_size = {MAX_ROW_BYTES}"
)
_READERS = {
    "CSV": f"read_csv({_CSV})",
    "TSV": f"read_csv({_CSV}, delim = '\t')",
    "JSON": f"read_json($file, sample_size = -1, maximum_object_size = {MAX_JSON_BYTES}, "
    f"maximum_depth = {MAX_DEPTH}, map_inference_threshold = -1, field_appearance_threshold = 0)",
}


def convert(file: str, kind: str, dest: str, where: str) -> None:
    """No pattern may be in the two paths."""
    os.mkdir(spill := f"{dest}.spill")
    try:
        with duckdb.connect(config=_SETTINGS | {"temp_directory": spill}) as database:
            database.execute("SET enable_progress_bar = false")
            rows = max(min(1 << 14, (32 << 20) // _first_lines_bytes(file)), 1)
            options = f"(FORMAT parquet, ROW_GROUP_SIZE {rows})"
            database.execute(f"COPY (FROM {_READERS[kind]}) TO $dest {options}", {"file": file, "dest": dest})
            database.read_parquet(dest).create_view("plain")
            kinds = {_quoted(name): own for name, own, *_ in database.execute("DESCRIBE plain").fetchall()}
            casts = {cell: _as_numbers(database, cell) for cell, own in kinds.items() if own == "VARCHAR"}
            is_empty = " AND ".join(f"{cell} IS NULL" for cell in kinds)
            if any(casts.values()) or _first(database, "1", is_empty):
                chosen = ", ".join(f"{casts.get(cell) or cell} AS {cell}" for cell in kinds)
                query = f"COPY (SELECT {chosen} FROM plain WHERE NOT ({is_empty})) TO $dest {options}"
                database.execute(query, {"dest": f"{dest}.tidied"})
                os.replace(f"{dest}.tidied", dest)
    except duckdb.Error as error:
        reason = re.split(
            r"\s*(Possible (fixes|Solution)|The search space|LINE 1)", str(error).replace(file, where)
        )[0]
        raise FormatError(
            f"{where} cannot be read as {kind}, which must be UTF-8, with one kind of line end and as many "
            f"cells in each row: {' '.join(reason.split()):.400}"
        ) from None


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
    text = f"translate(trim({cell}), '()', '[]')"
    for pattern, new in ((r"\[\s+", "["), (r"[\s,]+\]", "]"), (r"[\s,;]+", ","))[: 3 * axes]:
        text = f"regexp_replace({text}, '{pattern}', '{new}', 'g')"
    for item, others in (("BIGINT", r"[^-+\d,\[\]]"), ("DOUBLE", r"\.\.\."), ("BOOLEAN", r"\d")):
        cast = f"TRY_CAST({text} AS {item}{'[]' * axes})"
        flat = "flatten(" * axes + f"[{cast}]" + ")" * axes
        misfit = f"regexp_matches({text}, '{others}') OR {cast} IS NULL OR list_count({flat}) < len({flat})"
        if not _first(database, "1", f"{cell} IS NOT NULL AND ({misfit})"):
            return cast
    return None
