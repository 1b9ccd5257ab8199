"""The public call for a report, and the frame of its page."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from html import escape

from rich.filesize import decimal

from mmreplay._api.base.source import Source
from mmreplay._files.staging import is_within
from mmreplay._util.arguments import MAX_COUNT, Progress, checked_progress, progress_counter, whole_number
from mmreplay.errors import ArgumentError, DamagedError, UnknownTaskError
from mmreplay.formats._containers.file_io import Location, replacing_file
from mmreplay.formats._opening import open_steps
from mmreplay.formats._report.section import TaskSection, describe_task

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: #2563c9; --faint: #8888; --soft: #777 }
@media (prefers-color-scheme: dark) { :root { --ink: #7fb0ff; --soft: #aaa } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.25rem; margin: 0 } p { margin: .2rem 0 .8rem }
h1, h2, li, pre, th { overflow-wrap: anywhere } pre { white-space: pre-wrap } a { color: var(--ink) }
section { border-top: 1px solid var(--faint); margin-top: 1.5rem; padding-top: 1rem }
p, figcaption, thead, summary { color: var(--soft) } figure { margin: 0 0 .8rem }
nav a { margin-right: 1rem } .scroll { overflow-x: auto; margin-bottom: 1rem }
.warnings { border-left: 4px solid #d98a00; background: #d98a0020; padding: .5rem 1rem .5rem 2rem }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 1.5rem }
svg text { font-size: 12px; fill: var(--soft) } .grid { stroke: var(--faint); stroke-width: .6 }
.band { fill: var(--ink); opacity: .18 } .histogram { fill: var(--ink); width: 192px; display: block }
.line { fill: none; stroke: var(--ink); stroke-width: 2; stroke-linecap: round; stroke-linejoin: round }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #8883 } td { white-space: nowrap }
tr > :nth-child(-n+2), tr > :last-child { text-align: left } tr > :last-child { width: 192px }
.labels tr > :last-child { width: auto; white-space: normal; overflow-wrap: anywhere }
img { display: block; max-height: 128px; width: 100%; object-fit: contain; object-position: left;
  image-rendering: pixelated }
"""


def write_report(
    path: Location | Source,
    output: Location,
    *,
    tasks: Sequence[str] = (),
    newest: int | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write a web page about a buffer. Writers may go on.

    It warns of:

    - NaN and infinity: They occur in any field.
    - constants: A field never changes, or some elements of a vector never do. The two flags are exempt.
    - jumps: `obs` is not the `next_obs` before it, no flag says why, and the task does not allow jumps.
    - jumps inside an episode: `obs` moves over 20 times as far in one step as it does in nine of ten.
    - doubts: `episodes()` raises an `AmbiguityError`. The page then has no figures of episodes.

    Args:
        path: The buffer, or a task or selection.
        output: The HTML file.
        tasks: The names of the tasks to cover. By default all.
        newest: Read only that many steps of each task. By default all.
        progress: A function that is called with the work done so far and its total.

    Returns:
        The page's warnings about the data.

    Raises:
        UnknownTaskError: The buffer lacks one of the tasks.
    """
    most_steps = MAX_COUNT if newest is None else whole_number("newest", newest, 1)
    progress = checked_progress(progress)
    sections: list[tuple[str, TaskSection]] = []
    with open_steps(path, has_task_name=bool(tasks)) as (buffer, given):
        if is_within(os.path.realpath(os.path.expanduser(output)), buffer.path):
            raise ArgumentError(f"{output} lies inside the buffer; write the report elsewhere")
        names = [given.name] if given else list(tasks) or buffer.tasks
        # A task that the user has named must exist. Any other may have been dropped meanwhile.
        tolerated = (DamagedError,) if tasks else (DamagedError, UnknownTaskError)
        total = 0
        for name in names:
            with suppress(*tolerated):
                total += min(len(given or buffer[name]), most_steps)
        advance = progress_counter(progress, total)
        for name in names:
            try:
                sections.append((name, describe_task(given or buffer[name], most_steps, advance)))
            except (DamagedError, UnknownTaskError) as error:
                sections.append((name, TaskSection([str(error)])))
        page = _render_page(os.path.basename(buffer.path), buffer.disk_bytes(), sections)
    with (
        replacing_file(output) as staged,
        open(staged, "w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write(page)
    return [f"task {name!r}: {warning}" for name, section in sections for warning in section.warnings]


def _render_page(title: str, disk_bytes: int, sections: list[tuple[str, TaskSection]]) -> str:
    links = body = ""
    for index, (name, section) in enumerate(sections):
        links += f'<a href="#task-{index}">{escape(name)}</a> '
        items = "".join(f"<li>{escape(warning)}</li>" for warning in section.warnings)
        warnings = f'<ul class="warnings">{items}</ul>' if items else ""
        body += (
            f'<section id="task-{index}"><h2>{escape(name)}</h2>{section.facts}{warnings}{section.details}'
        )
        body += "</section>"
    task_count = "1 task" if len(sections) == 1 else f"{len(sections)} tasks"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}</title><style>{_STYLE}</style></head>
<body><h1>{escape(title)}</h1>
<p>{task_count}, {decimal(disk_bytes)} on disk, as of {time.strftime("%Y-%m-%d %H:%M %Z")}</p>
<nav>{links if len(sections) > 1 else ""}</nav>{body}</body></html>
"""
