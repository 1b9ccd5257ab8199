"""`mmreplay info`."""

import json
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table

import mmreplay
from mmreplay._api import internal
from mmreplay._cli.options import storage_options
from mmreplay._cli.output import printable, progress_bar
from mmreplay._cli.watch import watch
from mmreplay._codecs.registry import parse_codec
from mmreplay._format.record import SOURCES_ATTR
from mmreplay._schema.fields import image_codec
from mmreplay._util.trees import field_path, flatten


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
@click.option("--watch", "watching", is_flag=True, help="Keep showing the fill and the steps per second.")
@click.option("--interval", type=click.FloatRange(0.01, 1e6), default=1.0, help="Seconds between looks.")
@storage_options
def info(path: str, as_json: bool, watching: bool, interval: float, storage_options: dict[str, Any]) -> None:
    """Show tasks, fields, steps, episodes, returns and disk use.

    For the URL of a backup, only metadata is fetched, so episodes are not counted.
    """
    if watching and "://" in path:
        raise click.UsageError("--watch is for a local buffer; a backup does not change")
    if watching:
        watch(path, interval, as_json)
    tasks, unread = [], []
    with (
        mmreplay.open(path, "r", storage_options=storage_options or None) as buffer,
        progress_bar("reading tasks") as show,
    ):
        names = buffer.tasks
        for done, name in enumerate(names):
            show(done, len(names))
            try:
                tasks.append(_describe(buffer[name], "://" not in path))
            except mmreplay.errors.UnknownTaskError:
                continue  # Dropped meanwhile.
            except mmreplay.errors.FormatError as error:
                unread.append(error)
        summary = {"path": buffer.path, "disk_bytes": buffer.disk_bytes(), "tasks": tasks}
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _show(summary)
    if unread:
        raise unread[0]


def _describe(task: mmreplay.Task, reads_steps: bool) -> dict[str, Any]:
    try:
        episodes, ambiguity = task.episodes() if reads_steps else {}, None
    except mmreplay.errors.AmbiguityError as error:
        episodes, ambiguity = {}, str(error)
    roles = {role: name and "/".join(field_path(name)) for role, name in task.roles.items()}
    start, stop = task.start, task.stop
    fields = flatten(task.fields)
    return {
        "name": task.name,
        "id": task.id,
        "steps": min(stop - start, task.capacity or stop),
        "discarded_steps": _discarded_steps(task) if reads_steps else None,
        "start": start,
        "stop": stop,
        "capacity": task.capacity,
        "episodes": len(episodes["lengths"]) if episodes else None,
        "terminated": int(episodes["terminated"].sum()) if episodes else None,
        "lengths": _statistics(episodes["lengths"]) if episodes else None,
        "returns": _statistics(episodes["returns"].real) if episodes and roles["rewards"] else None,
        "ambiguity": ambiguity,
        "roles": roles,
        "disk_bytes": task.disk_bytes(),
        "attrs": task.attrs,
        "fields": [
            {
                "name": "/".join(path),
                "path": path,
                "shape": field.shape,
                "dtype": field.dtype.name,
                **_options(field),
            }
            for path, field in fields.items()
        ],
    }


def _discarded_steps(task: mmreplay.Task) -> int:
    kept = internal.current_step_set(task)
    return 0 if kept is None else kept.step_count.excluded


def _options(field: mmreplay.Field) -> dict[str, Any]:
    """Those that are set."""
    options = {
        "mutable": field.mutable,
        "codec": field.codec and (field.codec if image_codec(field) else parse_codec(field.codec).id),
        "dedupe": field.dedupe,
    }
    stack = {"stack": field.stack, "stack_axis": field.stack_axis} if field.stack > 1 else {}
    return {name: value for name, value in options.items() if value} | stack


def _statistics(values: Any) -> dict[str, float | None] | None:
    if not values.size:
        return None
    with np.errstate(all="ignore"):
        figures = {"mean": values.mean(), "min": values.min(), "max": values.max()}
    # JSON has no NaN.
    return {name: value.item() if np.isfinite(value) else None for name, value in figures.items()}


def _show(summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    count = len(summary["tasks"])
    title = f"{summary['path']}: {count} task{'s' * (count != 1)}, {decimal(summary['disk_bytes'])} on disk"
    console.print(printable(title), soft_wrap=True)
    for task in summary["tasks"]:
        capacity = "unbounded" if task["capacity"] is None else f"capacity {task['capacity']:,}"
        attrs = {
            name: len(own) if name == SOURCES_ATTR and isinstance(own, list) else own
            for name, own in task["attrs"].items()
        }
        roles = [f"{role}={name}" for role, name in task["roles"].items() if name not in (None, role)]
        rows = [
            ("steps", f"{task['steps']:,} stored, {task['stop']:,} ever added, {capacity}"),
            *(
                [("discarded", f"{task['discarded_steps']:,} of those steps")]
                if task["discarded_steps"]
                else []
            ),
            (
                "episodes",
                ("not counted; see below" if task["ambiguity"] else "not counted at a URL")
                if task["episodes"] is None
                else f"{task['episodes']:,} whole, {task['terminated']:,} of them terminated",
            ),
            *((name, _spread(task[name])) for name in ("lengths", "returns") if task[name]),
            *([("roles", " ".join(roles))] if roles else []),
            ("disk", decimal(task["disk_bytes"])),
            *([("attrs", json.dumps(attrs, ensure_ascii=False))] if attrs else []),
        ]
        fields = [
            (
                f["name"],
                str(f["shape"]),
                f["dtype"],
                " ".join(k if v is True else f"{k}={v}" for k, v in list(f.items())[4:]),
            )
            for f in task["fields"]
        ] or [("not known yet", "", "", "")]
        console.print(f"\n{printable(task['name'])}", style="bold", soft_wrap=True)
        table = _grid(rows)
        table.add_row("fields", _grid(fields))
        console.print(Padding(table, (0, 0, 0, 2), expand=False))
        if task["ambiguity"]:
            console.print(printable(task["ambiguity"]), soft_wrap=True)


def _grid(rows: list[Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    for _ in rows[0]:
        table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _spread(figures: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {'not finite' if x is None else format(x, '.6g')}" for name, x in figures.items()
    )
