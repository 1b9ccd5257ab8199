"""`mmreplay report`."""

import click

from mmreplay._cli.output import progress_bar, say
from mmreplay.formats import write_report


@click.command()
@click.argument("path")
@click.option("-o", "--output", default="report.html", show_default=True, help="The file to write.")
@click.option("--task", "tasks", multiple=True, help="Only this task. May be repeated.")
@click.option("--newest", type=click.IntRange(1), help="Read only this many steps of each task.")
def report(path: str, output: str, tasks: tuple[str, ...], newest: int | None) -> None:
    """Write one self-contained page of charts, figures and warnings. Writers go on."""
    with progress_bar("reading steps") as show:
        warnings = write_report(path, output, tasks=tasks, newest=newest, progress=show)
    for warning in warnings:
        say(warning)
    say(f"wrote {output}")
