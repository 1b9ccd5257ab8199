"""The HTML by which a notebook shows a buffer, a task or a selection."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

_MOST_ROWS = 50
_MOST_CHARACTERS = 300


def html_summary(
    title: str, facts: Iterable[tuple[str, object]], head: Sequence[str], rows: Iterable[Sequence[object]]
) -> str:
    """Return a title, some named facts and a table, all escaped. Facts that are empty are left out."""
    listed = "".join(f"<br>{_as_html(name)}: {_as_html(value)}" for name, value in facts if value)
    shown = list(islice(rows, _MOST_ROWS + 1))
    if len(shown) > _MOST_ROWS:
        shown[-1] = ["…"]
    body = "".join(_table_row("td", row) for row in shown)
    table = f"<table>{_table_row('th', head)}{body}</table>" if shown else ""
    return f"<div><b>{_as_html(title)}</b>{listed}{table}</div>"


def _table_row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag} align=left>{_as_html(cell)}</{tag}>' for cell in cells)}</tr>"


def _as_html(value: object) -> str:
    text = str(value).encode(errors="backslashreplace").decode()
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + "…"
    # A notebook takes text between dollar signs for a formula, unless a tag parts them.
    return escape(text).replace("$", "<span>$</span>")
