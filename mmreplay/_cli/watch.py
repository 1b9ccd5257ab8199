"""`mmreplay info --watch`. It reads only cursors, so it costs a running experiment nothing."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

import mmreplay
from mmreplay._cli.output import printable, say

_RATE_OVER_TICKS = 5


def watch(path: str, interval_s: float, as_json: bool) -> None:
    """Until Ctrl-C. On a terminal it draws a table in place, and elsewhere it prints lines."""
    console = Console()
    with mmreplay.open(path, "r") as buffer:
        if console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for tasks in _ticks(buffer, interval_s):
                    live.update(_table(tasks), refresh=True)
        for tasks in _ticks(buffer, interval_s):
            if as_json:
                click.echo(json.dumps({"time": time.time(), "tasks": tasks}))
            else:
                say(
                    "; ".join(f"{task['name']}: {', '.join(_cells(task))}" for task in tasks)
                    or "no tasks yet"
                )


def _ticks(buffer: mmreplay.Buffer, interval_s: float) -> Iterator[list[dict[str, Any]]]:
    stops: dict[int, deque[tuple[float, int]]] = {}
    while True:
        tasks = []
        for name in buffer.tasks:
            with suppress(mmreplay.errors.UnknownTaskError):
                task = buffer[name]
                seen = stops.setdefault(task.id, deque(maxlen=_RATE_OVER_TICKS + 1))
                seen.append((time.monotonic(), task.stop))
                (then, before), (now, stop) = seen[0], seen[-1]
                rate = (stop - before) / (now - then) if now > then else None
                facts = {
                    "steps": len(task),
                    "stop": stop,
                    "capacity": task.capacity,
                    "steps_per_second": rate,
                }
                tasks.append({"name": name, **facts})
        yield tasks
        time.sleep(interval_s)


def _cells(task: dict[str, Any]) -> list[str]:
    steps, capacity, rate = task["steps"], task["capacity"], task["steps_per_second"]
    fill = f"{steps:,} steps" if capacity is None else f"{steps:,} of {capacity:,} ({steps / capacity:.0%})"
    return [fill, f"{task['stop']:,} ever added", f"{'?' if rate is None else format(rate, ',.0f')} steps/s"]


def _table(tasks: list[dict[str, Any]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for task in tasks:
        bar = ProgressBar(task["capacity"], task["steps"], width=16) if task["capacity"] else ""
        table.add_row(Text(printable(task["name"]), "bold"), bar, *_cells(task))
    return table
