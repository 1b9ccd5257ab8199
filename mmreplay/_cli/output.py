"""How the commands print text and show their progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich import progress
from rich.console import Console

import mmreplay
from mmreplay._util.text import printable


@contextmanager
def progress_bar(description: str, *, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar, and yield the function of (done, total) that moves it.

    The bar shows only on a terminal, and is gone afterwards.
    """
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        row = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(row, completed=done, total=total)


def say(*lines: object) -> None:
    """Print each argument as one line, with its control characters escaped."""
    for line in lines:
        click.echo(printable(str(line)))


def counted(count: int, noun: str) -> str:
    """Return text such as "1 task" or "2 tasks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def steps_in_tasks(buffer: mmreplay.Buffer) -> str:
    """Return text such as "500 steps in 2 tasks"."""
    sizes = [len(buffer[name]) for name in buffer.tasks]
    return f"{sum(sizes)} steps in {counted(len(sizes), 'task')}"
