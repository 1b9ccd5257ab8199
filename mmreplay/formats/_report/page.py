"""The page. All that comes from the buffer is escaped, and the page may load nothing and run nothing."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from html import escape
from typing import Any

import numpy as np
from rich.filesize import decimal

from mmreplay._api import internal
from mmreplay._api.base.source import Source
from mmreplay._files.staging import is_within
from mmreplay._sampling.picks.recent import Recent
from mmreplay._sampling.views.sequence import Sequence as Window
from mmreplay._util.arguments import Progress, checked_progress, whole_number
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path, flatten, format_path
from mmreplay.errors import AmbiguityError, ArgumentError, DamagedError, EmptyError, IdError, UnknownTaskError
from mmreplay.formats._containers.file_io import Location, replacing_file
from mmreplay.formats._opening import opened
from mmreplay.formats._report import pictures
from mmreplay.formats._report.labels import label_table, left_out
from mmreplay.formats._report.pictures import number
from mmreplay.formats._report.survey import SHOWN_CHARACTERS, Figures, survey

_TEXTS = 10
_STRIPS, _FRAMES, _STRIP_STEPS = 3, 10, 200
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
    newest, show = None if newest is None else whole_number("newest", newest, 1), checked_progress(progress)
    warnings: list[str] = []
    with opened(path, bool(tasks)) as (buffer, given):
        if is_within(os.path.realpath(os.path.expanduser(output)), buffer.path):
            raise ArgumentError(f"{output} lies inside the buffer; write the report elsewhere")
        done = total = 0
        for name in (names := [given.name] if given else list(tasks) or buffer.tasks):
            with suppress(DamagedError, *[UnknownTaskError] * (not tasks)):
                total += min(len(given or buffer[name]), newest or 2**62)

        def advance(steps: int) -> None:
            nonlocal done
            show(done := done + steps, max(done, total))

        sections = []
        for index, name in enumerate(names):
            try:
                found, body = _task(given or buffer[name], newest, advance)
            except (DamagedError, UnknownTaskError) as error:
                found, body = [str(error)], ("", "")
            warnings += [f"task {name!r}: {text}" for text in found]
            listed = f'<ul class="warnings">{"".join(f"<li>{escape(text)}</li>" for text in found)}</ul>'
            head = f'<section id="task-{index}"><h2>{escape(name)}</h2>{body[0]}'
            sections.append(f"{head}{listed * bool(found)}{body[1]}</section>")
        title, size = escape(os.path.basename(buffer.path)), decimal(buffer.disk_bytes())
    links = "".join(f'<a href="#task-{index}">{escape(name)}</a> ' for index, name in enumerate(names))
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1>
<p>{len(names)} task{"s" * (len(names) != 1)}, {size} on disk, as of {time.strftime("%Y-%m-%d %H:%M %Z")}</p>
<nav>{links * (len(names) > 1)}</nav>{"".join(sections)}</body></html>
"""
    with (
        replacing_file(output) as staged,
        open(staged, "w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write(page)
    return warnings


def _task(task: Any, newest: int | None, advance: Callable[[int], None]) -> tuple[list[str], tuple[str, str]]:
    """(warnings, (what stands above them, and below))."""
    found = survey(task, newest, advance)
    try:
        episodes, doubts = task.episodes(), []
    except AmbiguityError as error:
        episodes, doubts = None, [str(error)]
    log = internal.steps_of(task)
    (start, stop), capacity = (
        log.bounds(),
        "unbounded" if log.capacity is None else f"capacity {log.capacity:,}",
    )
    facts = f"{stop - start:,} steps stored, {stop:,} ever added, {capacity}. {left_out(task)}"
    if episodes is not None:
        ended = episodes["terminated"]
        facts += f"{len(ended):,} whole episodes, {ended.sum():,} of them terminated."
    facts += f" The table and warnings cover {found.steps:,} steps." * (found.steps != len(task))
    with np.errstate(all="ignore"):
        charts = "" if episodes is None else _charts(episodes, bool(log.roles.rewards))
        rows = "".join(_row(path, figures) for path, figures in found.figures.items())
    heads = "".join(
        f"<th>{head}</th>" for head in ("field", "type", "min", "mean", "std", "max", "histogram")
    )
    table = f'<div class="scroll"><table><thead><tr>{heads}</tr></thead><tbody>{rows}</tbody></table></div>'
    attrs = escape(json.dumps(internal.attrs_of(task), indent=2, ensure_ascii=False))
    body = f'<div class="charts">{charts}</div>{table * bool(rows)}'
    body += "" if episodes is None else label_table(episodes, task)
    body += "".join(_texts(*each) for each in found.figures.items())
    body += "" if episodes is None else "".join(_strips(task))
    body += f"<details><summary>attrs</summary><pre>{attrs}</pre></details>" * bool(internal.attrs_of(task))
    return [*doubts, *found.warnings()], (f"<p>{facts}</p>", body)


def _charts(episodes: dict[str, Array], has_rewards: bool) -> str:
    returns = episodes["returns"].real
    trends = {"Episode return": returns.sum(axis=tuple(range(1, returns.ndim)))} if has_rewards else {}
    trends["Episode length"] = episodes["lengths"]
    return "".join(pictures.trend(episodes["first_ids"], values, title) for title, values in trends.items())


def _row(path: Path, figures: Figures) -> str:
    cells = [f"{figures.field.dtype.name} {figures.field.shape or ''}", *[""] * 5]
    if figures.count:
        low, high = figures.lows.min(), figures.highs.max()
        cells[1:5] = map(number, (low, figures.mean, figures.std, high))
        cells[5] = pictures.histogram(figures.sample, low, high, figures.field.dtype.kind in "biu")
    row = f"<tr><th>{escape(format_path(path))}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
    return row if figures.lengths is None else row + _row((*path, "lengths"), figures.lengths)


def _texts(path: Path, figures: Figures) -> str:
    """The most common."""
    rows = "".join(
        f"<tr><td>{count:,}</td><td>{escape(text[:SHOWN_CHARACTERS] + '…' * bool(text[SHOWN_CHARACTERS:]))}"
        "</td></tr>"
        for text, count in figures.texts.most_common(_TEXTS)
    )
    head = f"<thead><tr><th>steps</th><th>{escape(format_path(path))}</th></tr></thead>"
    return f'<table class="labels">{head}<tbody>{rows}</tbody></table>' * bool(rows)


def _strips(task: Any) -> Iterator[str]:
    """A few stretches of episodes, from among the newer steps, which stay longest."""
    images = {
        path: field
        for path, field in flatten(task.fields).items()
        if not path[0].startswith("next_")
        and field.form.has_fixed_shape
        and pictures.picture(np.zeros(field.shape, bool), field) is not None
    }
    with suppress(EmptyError, IdError):
        view, pick = Window(_STRIP_STEPS, pad=True), Recent(len(task) * 3 // 4 + 1)
        # Only `read` gives a window that is still being written.
        starts = task.sample(8 * _STRIPS, pick=pick, fields=())["ids"]
        windows = task.read(starts, view=view, fields=())["ids"] if images else ()
        by_start = {int(ids[0]): ids[ids >= 0] for ids in windows}
        longest = sorted(by_start, key=lambda first: -len(by_start[first]))[:_STRIPS]
        for path, field in images.items():
            for ids in (by_start[first] for first in sorted(longest)):
                ids = ids[np.unique(np.linspace(0, len(ids) - 1, _FRAMES).astype(int))]
                values = internal.read_values(task, [path], ids)[path]
                frames = [frame for value in values if (frame := pictures.picture(value, field)) is not None]
                caption = escape(f"{format_path(path)}, steps {ids[0]:,} to {ids[-1]:,}")
                image = f'<img alt="{caption}" src="{pictures.film_strip(frames)}">'
                yield f"<figure><figcaption>{caption}</figcaption>{image}</figure>"
