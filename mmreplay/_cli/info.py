"""The command `info`, with its option `--watch`."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

import mmreplay
from mmreplay._api import internal
from mmreplay._cli.checkpoints import checkpoint_line, describe_checkpoint
from mmreplay._cli.options import flag_option, json_option, storage_option
from mmreplay._cli.output import counted, progress_bar, say
from mmreplay._codecs import parse_codec
from mmreplay._format.record import SOURCES_ATTR
from mmreplay._schema.fields import image_codec
from mmreplay._util.text import printable
from mmreplay._util.trees import Path, field_path, flatten

_RATE_INTERVALS = 5  # `--watch` averages the steps per second over this many intervals.
_SHOWN_NAMES = 4  # Without `--json`, only this many names of a field's elements are shown.


@click.command()
@click.argument("path")
@json_option
@flag_option("--watch", "watching", help="Keep showing the fill and the steps per second.")
@click.option("--interval", type=click.FloatRange(0.01, 1e6), default=1.0, help="Seconds between looks.")
@storage_option
def info(path: str, as_json: bool, watching: bool, interval: float, storage_options: dict[str, Any]) -> None:
    """Show tasks, fields, steps, episodes, returns, checkpoints and disk use.

    For the URL of a backup, only metadata is fetched, so episodes are not counted.
    """
    if watching and "://" in path:
        raise click.UsageError("--watch is for a local buffer; a backup does not change")
    if watching:
        _watch(path, interval, as_json)  # It never returns.
    tasks = []
    # Neither a task that needs a newer mmreplay nor a damaged checkpoint may hide the rest.
    failures: list[Exception] = []
    with (
        mmreplay.open(path, "r", storage_options=storage_options or None) as buffer,
        internal.guard_timeline(buffer, "this command"),
        progress_bar("reading tasks") as show,
    ):
        names = buffer.tasks
        for done, name in enumerate(names):
            show(done, len(names))
            try:
                tasks.append(_describe(buffer[name], reads_steps="://" not in path))
            except mmreplay.errors.UnknownTaskError:
                continue  # It was dropped meanwhile.
            except mmreplay.errors.FormatError as error:
                failures.append(error)
        try:
            backup = path if "://" in path else None
            checkpoints = buffer.checkpoints(backup, storage_options=storage_options or None)
        except (mmreplay.errors.FormatError, mmreplay.errors.DamagedError) as error:
            checkpoints = []
            failures.append(error)
        summary = {"path": buffer.path, "disk_bytes": buffer.disk_bytes(), "tasks": tasks}
        summary["checkpoints"] = [describe_checkpoint(checkpoint) for checkpoint in checkpoints]
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _show(summary)
    if failures:
        raise failures[0]


def _describe(task: mmreplay.Task, reads_steps: bool) -> dict[str, Any]:
    """Return a task's entry in the JSON output. Without `reads_steps`, only metadata is read."""
    episodes, ambiguity = {}, None
    try:
        if reads_steps:
            episodes = task.episodes()
    except mmreplay.errors.AmbiguityError as error:
        ambiguity = str(error)
    roles = {role: name and "/".join(field_path(name)) for role, name in task.roles.items()}
    census, keep = internal.census_of(task, reads_steps), task.keep
    return {
        "name": task.name,
        "id": task.id,
        # At a URL, the steps that a `keep` has displaced are not known, so the capacity caps the count.
        "steps": min(census.stored, task.capacity or census.stored),
        "discarded_steps": census.discarded if reads_steps else None,
        "erased_steps": census.erased,
        "displaced_steps": census.displaced if reads_steps else None,
        "start": census.start,
        "stop": census.stop,
        "capacity": task.capacity,
        "keep": None if keep is None else {"rule": str(keep), "unit": keep.unit, "offered": task.offered},
        "episodes": len(episodes["lengths"]) if episodes else None,
        "terminated": int(episodes["terminated"].sum()) if episodes else None,
        "lengths": _statistics(episodes["lengths"]) if episodes else None,
        "returns": _statistics(episodes["returns"].real) if episodes and roles["rewards"] else None,
        "ambiguity": ambiguity,
        "roles": roles,
        "disk_bytes": task.disk_bytes(),
        "attrs": task.attrs,
        "fields": [_describe_field(path, field) for path, field in flatten(task.fields).items()],
    }


def _describe_field(path: Path, field: mmreplay.Field) -> dict[str, Any]:
    """Return a field's name, path, shape and dtype, followed by those of its options that are set."""
    facts = {"name": "/".join(path), "path": path, "shape": field.shape, "dtype": field.dtype.name}
    codec = field.codec
    if codec and not image_codec(field):
        codec = parse_codec(codec).id
    options = {"mutable": field.mutable, "codec": codec, "dedupe": field.dedupe, "names": field.names}
    stack = {"stack": field.stack, "stack_axis": field.stack_axis} if field.stack > 1 else {}
    return facts | {name: value for name, value in options.items() if value} | stack


def _statistics(values: Any) -> dict[str, float | None] | None:
    """Return the mean, least and greatest value, or None if there are no values."""
    if not values.size:
        return None
    with np.errstate(all="ignore"):
        figures = {"mean": values.mean(), "min": values.min(), "max": values.max()}
    # JSON has no NaN or infinity, so those become None.
    return {name: value.item() if np.isfinite(value) else None for name, value in figures.items()}


def _show(summary: dict[str, Any]) -> None:
    """Print the summary for people."""
    console = Console(markup=False, highlight=False, emoji=False)
    size = f"{counted(len(summary['tasks']), 'task')}, {decimal(summary['disk_bytes'])} on disk"
    console.print(printable(f"{summary['path']}: {size}"), soft_wrap=True)
    for task in summary["tasks"]:
        console.print(f"\n{printable(task['name'])}", style="bold", soft_wrap=True)
        table = _grid(list(_task_rows(task)))
        table.add_row("fields", _grid([*map(_field_row, task["fields"])] or [("not known yet", "", "", "")]))
        console.print(Padding(table, (0, 0, 0, 2), expand=False))
        if task["ambiguity"]:
            console.print(printable(task["ambiguity"]), soft_wrap=True)
    if summary["checkpoints"]:
        console.print("\ncheckpoints", style="bold")
    for entry in summary["checkpoints"]:
        console.print(f"  {printable(checkpoint_line(entry))}", soft_wrap=True)


def _task_rows(task: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the (heading, text) rows that are printed for the description of a task."""
    capacity = "unbounded" if task["capacity"] is None else f"capacity {task['capacity']:,}"
    yield "steps", f"{task['steps']:,} stored, {task['stop']:,} ever added, {capacity}"
    if task["discarded_steps"]:
        yield "discarded", f"{task['discarded_steps']:,} of those steps"
    if task["erased_steps"]:
        yield "erased", f"{task['erased_steps']:,} steps, not counted above"
    if task["displaced_steps"]:
        yield "displaced", f"{task['displaced_steps']:,} steps, not counted above, which wait to be erased"
    if keep := task["keep"]:
        yield "keep", f"{keep['rule']}, of {keep['offered']:,} {keep['unit']}s offered"
    if task["episodes"] is None:
        yield "episodes", "not counted; see below" if task["ambiguity"] else "not counted at a URL"
    else:
        yield "episodes", f"{task['episodes']:,} whole, {task['terminated']:,} of them terminated"
    for heading in ("lengths", "returns"):
        if task[heading]:
            yield heading, ", ".join(f"{name} {_format_figure(x)}" for name, x in task[heading].items())
    if roles := [f"{role}={name}" for role, name in task["roles"].items() if name not in (None, role)]:
        yield "roles", " ".join(roles)
    yield "disk", decimal(task["disk_bytes"])
    if attrs := dict(task["attrs"]):
        if isinstance(attrs.get(SOURCES_ATTR), list):  # The list may be long, so only its length is shown.
            attrs[SOURCES_ATTR] = len(attrs[SOURCES_ATTR])
        yield "attrs", json.dumps(attrs, ensure_ascii=False)


def _format_figure(figure: float | None) -> str:
    return "not finite" if figure is None else f"{figure:.6g}"


def _field_row(field: dict[str, Any]) -> tuple[str, ...]:
    """Return the cells that are printed for the description of a field."""
    options = {name: value for name, value in field.items() if name not in ("name", "path", "shape", "dtype")}
    if names := options.get("names"):
        more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
        options["names"] = ", ".join(names[:_SHOWN_NAMES]) + more
    words = [name if value is True else f"{name}={value}" for name, value in options.items()]
    return field["name"], str(field["shape"]), field["dtype"], " ".join(words)


def _grid(rows: list[Any]) -> Table:
    """Return a table without borders. Long cells are wrapped."""
    table = Table.grid(padding=(0, 2))
    for _ in rows[0]:
        table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _watch(path: str, interval_s: float, as_json: bool) -> None:
    """Show each task's fill and rate until Ctrl-C. On a terminal it redraws a table, else it prints lines.

    It reads no steps, so it costs a running experiment nothing.
    """
    console = Console()
    with mmreplay.open(path, "r") as buffer:
        if console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for tasks in _poll_tasks(buffer, interval_s):
                    live.update(_watch_table(tasks), refresh=True)
        for tasks in _poll_tasks(buffer, interval_s):
            if as_json:
                click.echo(json.dumps({"time": time.time(), "tasks": tasks}))
            else:
                line = "; ".join(f"{task['name']}: {', '.join(_watch_cells(task))}" for task in tasks)
                say(line or "no tasks yet")


def _poll_tasks(buffer: mmreplay.Buffer, interval_s: float) -> Iterator[list[dict[str, Any]]]:
    """Yield the fill and the rate of every task once in each interval, without end."""
    history: dict[int, deque[tuple[float, int]]] = {}  # The newest (time, stop) pairs, by task id.
    timeline = internal.timeline_of(buffer)
    while True:
        tasks = []
        for name in buffer.tasks:
            with suppress(mmreplay.errors.UnknownTaskError):
                task = buffer[name]
                now, stop = time.monotonic(), task.stop
                if internal.timeline_of(buffer) != timeline:  # After a rewind, `stop` has jumped.
                    timeline = internal.timeline_of(buffer)
                    history.clear()
                    now, stop = time.monotonic(), task.stop
                recent = history.setdefault(task.id, deque(maxlen=_RATE_INTERVALS + 1))
                recent.append((now, stop))
                then, stop_then = recent[0]
                rate = (stop - stop_then) / (now - then) if now > then else None
                fill = {"steps": len(task), "stop": stop, "capacity": task.capacity}
                tasks.append({"name": name, **fill, "steps_per_second": rate})
        yield tasks
        time.sleep(interval_s)


def _watch_cells(task: dict[str, Any]) -> list[str]:
    """Return a task's fill, its steps ever added and its rate, as text."""
    steps, capacity, rate = task["steps"], task["capacity"], task["steps_per_second"]
    fill = f"{steps:,} steps" if capacity is None else f"{steps:,} of {capacity:,} ({steps / capacity:.0%})"
    return [fill, f"{task['stop']:,} ever added", f"{'?' if rate is None else format(rate, ',.0f')} steps/s"]


def _watch_table(tasks: list[dict[str, Any]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for task in tasks:
        bar = ProgressBar(task["capacity"], task["steps"], width=16) if task["capacity"] else ""
        table.add_row(Text(printable(task["name"]), "bold"), bar, *_watch_cells(task))
    return table
