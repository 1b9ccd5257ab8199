"""The public call for a report, and its HTML: each task's facts, charts, tables and film strips."""

import json
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from html import escape
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from mmreplay._api import internal
from mmreplay._api.base.source import Source
from mmreplay._api.selection import LocalSteps
from mmreplay._files.staging import is_within
from mmreplay._sampling.picks.recent import Recent
from mmreplay._sampling.views.sequence import Sequence as Window
from mmreplay._schema.labels import DISCARDED, KIND_NAMES, OWN_COLUMNS, LabelColumn
from mmreplay._util.arguments import MAX_COUNT, Progress, checked_progress, progress_counter, whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import AmbiguityError, ArgumentError, DamagedError, EmptyError, IdError, UnknownTaskError
from mmreplay.formats._containers.file_io import Location, replacing_file
from mmreplay.formats._opening import open_steps
from mmreplay.formats._report import pictures
from mmreplay.formats._report.pictures import format_number
from mmreplay.formats._report.scan import SHOWN_CHARACTERS, FieldFigures, TaskScan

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
.elements { width: auto } .elements tr > :last-child { width: auto; text-align: right }
img { display: block; max-height: 128px; width: 100%; object-fit: contain; object-position: left;
  image-rendering: pixelated }
"""
_MOST_LISTED = 10  # The page lists at most this many texts, values of a label, or discarded episodes.
_STRIPS = 3  # Each field of images gets this many film strips.
_STRIP_FRAMES = 10  # A strip has this many frames, spread over up to `_STRIP_STEPS` consecutive steps.
_STRIP_STEPS = 200


class TaskSection(NamedTuple):
    """A task's warnings as plain text, and the HTML that stands above and below them."""

    warnings: list[str]
    facts: str = ""
    details: str = ""


def write_report(
    path: Location | Source,
    output: Location,
    *,
    tasks: Sequence[str] = (),
    newest: int | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write a web page about a buffer. Other processes may keep adding steps meanwhile.

    It warns of:

    - NaN and infinity: They occur in any field.
    - constants: A field never changes, or some elements of a vector never do. The two flags are exempt.
    - jumps: `obs` is not the `next_obs` before it, no flag says why, and the task does not allow jumps.
    - jumps inside an episode: In one step, `obs` moves over 20 times the 90th percentile of its moves.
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
        RewoundError: The buffer was rewound meanwhile. No page is written.
    """
    most_steps = MAX_COUNT if newest is None else whole_number("newest", newest, 1)
    progress = checked_progress(progress)
    sections: list[tuple[str, TaskSection]] = []
    with (
        open_steps(path, has_task_name=bool(tasks)) as (buffer, given),
        internal.guard_timeline(buffer, "the report"),
    ):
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
                sections.append((name, _describe_task(given or buffer[name], most_steps, advance)))
            except (DamagedError, UnknownTaskError) as error:
                sections.append((name, TaskSection([str(error)])))
        page = _render_page(os.path.basename(buffer.path), buffer.disk_bytes(), sections)
    with replacing_file(output) as staged:
        pathlib.Path(staged).write_text(page, encoding="utf-8", errors="backslashreplace")
    return [f"task {name!r}: {warning}" for name, section in sections for warning in section.warnings]


def _render_page(title: str, disk_bytes: int, sections: list[tuple[str, TaskSection]]) -> str:
    links = body = ""
    for index, (name, section) in enumerate(sections):
        links += f'<a href="#task-{index}">{escape(name)}</a> '
        items = "".join(f"<li>{escape(warning)}</li>" for warning in section.warnings)
        warnings = f'<ul class="warnings">{items}</ul>' if items else ""
        content = section.facts + warnings + section.details
        body += f'<section id="task-{index}"><h2>{escape(name)}</h2>{content}</section>'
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


def _describe_task(task: LocalSteps, most_steps: int, advance: Callable[[int], None]) -> TaskSection:
    """Read up to `most_steps` of the newest steps, and call `advance` with the number in each block."""
    scan = TaskScan(task, most_steps, advance)
    warnings = scan.warnings()
    facts = charts = labels = strips = ""
    try:
        episodes = task.episodes()
    except AmbiguityError as error:
        warnings.insert(0, str(error))
    else:
        terminated = episodes["terminated"]
        facts = f"{len(terminated):,} whole episodes, {terminated.sum():,} of them terminated."
        with np.errstate(all="ignore"):
            charts = _charts(episodes, has_rewards=bool(internal.steps_of(task).roles.rewards))
        labels = _label_table(task, episodes)
        strips = "".join(_film_strips(task))
    facts = escape(_count_steps(task)) + facts
    if scan.step_count != len(task):
        facts += f" The table and warnings cover {scan.step_count:,} steps."
    with np.errstate(all="ignore"):
        field_rows = [_field_rows(path, figures) for path, figures in scan.figures.items()]
    fields = _scrolling(_table(("field", "type", "min", "mean", "std", "max", "histogram"), field_rows))
    texts = "".join(_text_table(path, figures) for path, figures in scan.figures.items())
    elements = "".join(_element_table(path, figures) for path, figures in scan.figures.items())
    details = f'<div class="charts">{charts}</div>{fields}{elements}{labels}{texts}{strips}'
    if attrs := internal.attrs_of(task):
        attrs_text = escape(json.dumps(attrs, indent=2, ensure_ascii=False))
        details += f"<details><summary>attrs</summary><pre>{attrs_text}</pre></details>"
    return TaskSection(warnings, f"<p>{facts}</p>", details)


def _count_steps(task: LocalSteps) -> str:
    """Say in plain text how many steps are stored, discarded, erased and selected."""
    census, keep = internal.census_of(task), internal.keep_of(task)
    most_steps = keep[1] if keep else internal.steps_of(task).capacity
    capacity = "unbounded" if most_steps is None else f"capacity {most_steps:,}"
    text = f"{census.stored:,} steps stored, {census.stop:,} ever added, {capacity}. "
    if census.discarded:
        first_ids = internal.discarded_episodes(task)
        first_ids = first_ids[first_ids >= census.start]
        shown = ", ".join(f"{id:,}" for id in first_ids[:_MOST_LISTED].tolist())
        if len(first_ids) > _MOST_LISTED:
            shown += ", …"
        which = f" (the episodes that begin at {shown})" if shown else ""
        text += f"{census.discarded:,} of them are discarded, and left out below{which}. "
    selected = internal.current_step_set(task)
    if selected is not None and selected.key:
        text += f"{selected.step_count.included:,} are selected, by {selected.key}. "
    if census.erased:
        text += f"{census.erased:,} other steps are erased. "
    if keep:
        rule, _, offered = keep
        text += f"It keeps {rule}, of {offered:,} {rule.unit}s offered. "
    return text


def _table(headings: Iterable[str], rows: list[str], attributes: str = "") -> str:
    """Return a table of those rows, or nothing if there are none."""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(rows)
    return f"<table{attributes}><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if rows else ""


def _scrolling(table: str) -> str:
    return f'<div class="scroll">{table}</div>' if table else ""


def _table_row(heading: str, cells: Iterable[str]) -> str:
    """Return a row with a heading in plain text, and cells that are HTML already."""
    return f"<tr><th>{escape(heading)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _charts(episodes: dict[str, Array], *, has_rewards: bool) -> str:
    first_ids, returns = episodes["first_ids"], episodes["returns"].real
    charts = ""
    if has_rewards:
        charts = pictures.trend(first_ids, returns.sum(axis=tuple(range(1, returns.ndim))), "Episode return")
    return charts + pictures.trend(first_ids, episodes["lengths"], "Episode length")


def _field_rows(path: Path, figures: FieldFigures) -> str:
    """Return a field's row in the table, and a second one for its lengths if they vary."""
    field, cells = figures.field, [""] * 5
    if figures.moments.count:
        moments = figures.moments.figures()
        low, high = figures.lows.min(), figures.highs.max()
        cells = [format_number(float(value)) for value in (low, moments["mean"], moments["std"], high)]
        sample = np.concatenate(figures.samples)
        cells.append(pictures.histogram(sample, low, high, are_integers=field.dtype.kind in "biu"))
    row = _table_row(format_path(path), [f"{field.dtype.name} {field.shape or ''}", *cells])
    return row if figures.lengths is None else row + _field_rows((*path, "lengths"), figures.lengths)


def _element_table(path: Path, figures: FieldFigures) -> str:
    """Return a table of each element's range, which unfolds, if the field's elements have names."""
    names = figures.field.names
    if not names:
        return ""
    rows = []
    for index, (name, low, high) in enumerate(zip(names, figures.lows, figures.highs, strict=True)):
        extremes = [format_number(float(low)), format_number(float(high))] if low <= high else ["", ""]
        rows.append(_table_row(name, [str(index), *extremes]))
    table = _scrolling(_table(("element", "index", "min", "max"), rows, ' class="elements"'))
    return f"<details><summary>the elements of {escape(format_path(path))}</summary>{table}</details>"


def _text_table(path: Path, figures: FieldFigures) -> str:
    """Return a table of a text field's most common values."""
    rows = []
    for text, count in figures.texts.most_common(_MOST_LISTED):
        shown = text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…"
        rows.append(f"<tr><td>{count:,}</td><td>{escape(shown)}</td></tr>")
    return _table(("steps", format_path(path)), rows, ' class="labels"')


def _label_table(task: LocalSteps, episodes: dict[str, Array]) -> str:
    labels, rows = internal.labels_of(task), []
    for name in episodes:
        if name not in (*OWN_COLUMNS, DISCARDED):
            spread = _describe_spread(labels[name].column(episodes["first_ids"]))
            rows.append(_table_row(name, [KIND_NAMES[labels[name].dtype.kind], escape(spread)]))
    return _scrolling(_table(("label", "type", "episodes by value"), rows, ' class="labels"'))


def _describe_spread(column: LabelColumn) -> str:
    """Say how many episodes have each value of a label, or give the range of one with many numbers."""
    values = column.values[column.is_set & (column.values == column.values)]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > _MOST_LISTED and values.dtype.kind in "if":
        finite = values[np.isfinite(values)]  # At most two of the distinct values are infinite.
        least, most, mean = map(format_number, (finite.min(), finite.max(), finite.mean()))
        return f"{len(finite):,} from {least} to {most}, mean {mean}"
    shown = [f"{distinct[i]}: {counts[i]:,}" for i in np.argsort(-counts, kind="stable")[:_MOST_LISTED]]
    if len(values) < len(column.values):
        shown.append(f"none: {len(column.values) - len(values):,}")
    if len(distinct) > _MOST_LISTED:
        shown.append(f"and {len(distinct) - _MOST_LISTED:,} other values")
    return ", ".join(shown)


def _film_strips(task: LocalSteps) -> Iterator[str]:
    """Yield a figure for each field of images and each of a few stretches of episodes."""
    images = {
        path: field
        for path, field in internal.steps_of(task).fields.items()
        if not path[0].startswith("next_") and pictures.looks_like_image(field)
    }
    with suppress(EmptyError, IdError):  # The task may be empty, or the steps may be evicted meanwhile.
        # The oldest quarter of the steps is avoided, since it may soon be evicted.
        starts = task.sample(8 * _STRIPS, pick=Recent(len(task) * 3 // 4 + 1), fields=())["ids"]
        stretches = _longest_stretches(task, starts) if images else []
        for path, field in images.items():
            for stretch in stretches:
                ids = stretch[np.unique(np.linspace(0, len(stretch) - 1, _STRIP_FRAMES).astype(int))]
                strip = pictures.film_strip(internal.read_values(task, [path], ids)[path], field)
                caption = escape(f"{format_path(path)}, steps {ids[0]:,} to {ids[-1]:,}")
                image = f'<img alt="{caption}" src="{strip}">'
                yield f"<figure><figcaption>{caption}</figcaption>{image}</figure>"


def _longest_stretches(task: LocalSteps, starts: Ids) -> list[Ids]:
    """Return the ids of the longest few windows that begin at those steps, oldest first."""
    if not internal.steps_of(task).has_windows:  # The task keeps single steps, so one strip shows several.
        return [np.unique(starts)]
    # Unlike `sample`, `read` also gives a window that is still being written.
    windows = task.read(starts, view=Window(_STRIP_STEPS, pad=True), fields=())["ids"]
    by_start = {int(ids[0]): ids[ids >= 0] for ids in windows}
    longest = sorted(by_start, key=lambda start: -len(by_start[start]))[:_STRIPS]
    return [by_start[start] for start in sorted(longest)]
