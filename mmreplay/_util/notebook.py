"""How things show in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

MOST_ROWS = 50
_MOST_CHARACTERS = 300


def html_summary(
    title: str, facts: Iterable[tuple[str, object]], head: Sequence[str], rows: Iterable[Sequence[object]]
) -> str:
    """HTML, in which all that is given stays text. Facts that are empty are left out."""

    def line(tag: str, cells: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag} align=left>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    shown = list(islice(rows, MOST_ROWS + 1))
    shown[MOST_ROWS:] = [["…"]] * len(shown[MOST_ROWS:])
    listed = "".join(f"<br>{_text(name)}: {_text(value)}" for name, value in facts if value)
    table = f"<table>{line('th', head)}{''.join(line('td', row) for row in shown)}</table>" * bool(shown)
    return f"<div><b>{_text(title)}</b>{listed}{table}</div>"


def _text(value: object) -> str:
    text = str(value).encode(errors="backslashreplace").decode()
    # A notebook takes text between dollar signs for a formula, unless a tag parts them.
    return escape(text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)).replace(
        "$", "<span>$</span>"
    )
