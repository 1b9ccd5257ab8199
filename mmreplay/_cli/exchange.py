"""`mmreplay import` and `export`."""

from typing import Any

import click

from mmreplay._cli.options import codec, pairs, storage_options
from mmreplay._cli.output import progress_bar, say
from mmreplay._util.trees import flatten
from mmreplay._util.urls import redact_url
from mmreplay.formats import export_data, import_data
from mmreplay.formats._exporting import WRITERS
from mmreplay.formats._importing.readers import READERS


@click.command("import")
@click.argument("source", nargs=-1, required=True)
@click.argument("path")
@click.option("--task", help="The task's name; by default the source's.")
@click.option("--append", is_flag=True, help="Add to the task; skip the sources that it has already.")
@click.option(
    "--dry-run", is_flag=True, help="Read and check everything, say what was understood, write nothing."
)
@click.option("--format", metavar="FORMAT", help=f"By default it is recognised: {', '.join(READERS)}.")
@click.option(
    "--map",
    metavar="THEIRS=OURS",
    multiple=True,
    callback=pairs,
    help="Rename an array or group; THEIRS= leaves it out. May be repeated.",
)
@click.option(
    "--derive-next-obs", is_flag=True, help="Take it from the following step; drop steps without one."
)
@click.option("--key", help="The group or attribute that holds the steps, such as agent/memory.")
@click.option("--rows", type=click.IntRange(1), help="How many rows of flat arrays are written.")
@click.option(
    "--second-axis",
    type=click.Choice(["envs", "steps", "values"]),
    help="For flat arrays with two leading axes.",
)
@click.option(
    "--envs", type=click.IntRange(1), help="How many take turns in the rows; 1 takes the order as it is."
)
@click.option("--shuffled", is_flag=True, help="The rows are transitions in no order.")
@codec("For images; encoded ones stay as they are under their own codec, or under keep.", "keep")
@storage_options
def import_(source: tuple[str, ...], path: str, **options: Any) -> None:
    """Store files, folders, URLs or globs in a task, each wholly or not at all."""
    with progress_bar("importing steps") as show:
        done = import_data(source, path, progress=show, **options)
    say(f"format: {done.format}")
    for theirs, ours in done.mapping.items():
        say(f"  {theirs} -> {ours}" if theirs != ours else f"  {theirs}")
    for name, field in flatten(done.fields).items() if options["dry_run"] else ():
        say(f"field {'/'.join(name)}: {field.shape} {field.form.dtype_name}")
    for theirs, reason in done.skipped.items():
        say(f"skipped {theirs}: {reason}")
    for note in done.notes:
        say(f"note: {note}")
    counts = f"{done.steps} steps, {done.episodes} episodes ({done.terminated} terminated)"
    outcome = "; it was imported already" if not done.is_new else "; nothing was written" * options["dry_run"]
    say(f"task {done.task!r} in {path}: {counts}{outcome}")


@click.command()
@click.argument("path")
@click.argument("dest")
@click.option("--format", type=click.Choice(list(WRITERS)), help="By default, DEST's suffix decides.")
@click.option("--task", help="Which one, if there are several.")
@click.option("--replace", is_flag=True, help="Replace a file, or an earlier export, at DEST.")
@click.option("--fps", type=float, help="For LeRobot: the steps a second; by default the attr fps.")
@click.option("--instruction", metavar="FIELD", help="For LeRobot: the text field that holds the tasks.")
@storage_options
def export(path: str, dest: str, **options: Any) -> None:
    """Write a task in another format, episode by episode."""
    with progress_bar("exporting", in_bytes=True) as show:
        done = export_data(path, dest, progress=show, **options)
    for note in done.notes:
        say(f"note: {note}")
    say(f"{redact_url(dest)}: {done.steps} steps in {done.episodes} episodes, as {done.format}")
