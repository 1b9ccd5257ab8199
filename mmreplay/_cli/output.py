"""What the commands share in showing things."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

import mmreplay


@contextmanager
def progress_bar(description: str, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). The bar shows on a terminal only, and is gone afterwards."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn() if in_bytes else MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(printable(description), total=None)
        yield lambda done, total: progress.update(bar, completed=done, total=total)


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    click.echo(printable(text))


def steps_in_tasks(buffer: mmreplay.Buffer) -> str:
    sizes = [len(buffer[name]) for name in buffer.tasks]
    return f"{sum(sizes)} steps in {len(sizes)} task{'s' * (len(sizes) != 1)}"
