"""The commands that read and write other formats: `import`, `export` and `report`."""

from typing import Any

import click

from mmreplay._cli.options import codec_option, pairs_option, storage_option, task_option
from mmreplay._cli.output import progress_bar, say
from mmreplay._util.trees import flatten
from mmreplay._util.urls import redact_url
from mmreplay.formats import export_data, import_data, write_report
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
@pairs_option(
    "--map", metavar="THEIRS=OURS", help="Rename an array or group; THEIRS= leaves it out. May be repeated."
)
@click.option(
    "--derive-next-obs", is_flag=True, help="Take next_obs from the next step; drop steps without one."
)
@click.option("--key", help="The group or attribute that holds the steps, such as agent/memory.")
@click.option("--rows", type=click.IntRange(1), help="How many rows of flat arrays are written.")
@click.option(
    "--second-axis",
    type=click.Choice(["envs", "steps", "values"]),
    help="What the second of two leading axes of flat arrays holds.",
)
@click.option(
    "--envs", type=click.IntRange(1), help="How many environments take turns in the rows; 1 keeps the order."
)
@click.option("--shuffled", is_flag=True, help="The rows are transitions in no order.")
@codec_option("For images; encoded ones stay as they are under their own codec, or under keep.", "keep")
@storage_option
def import_(source: tuple[str, ...], path: str, **options: Any) -> None:
    """Store files, folders, URLs or globs in a task, each wholly or not at all."""
    with progress_bar("importing steps") as show:
        done = import_data(source, path, progress=show, **options)
    say(f"format: {done.format}")
    for theirs, ours in done.mapping.items():
        say(f"  {theirs} -> {ours}" if theirs != ours else f"  {theirs}")
    if options["dry_run"]:
        for name, field in flatten(done.fields).items():
            say(f"field {'/'.join(name)}: {field.shape} {field.form.dtype_name}")
    for theirs, reason in done.skipped.items():
        say(f"skipped {theirs}: {reason}")
    for note in done.notes:
        say(f"note: {note}")
    outcome = f"{done.steps} steps, {done.episodes} episodes ({done.terminated} terminated)"
    if not done.is_new:
        outcome += "; it was imported already"
    elif options["dry_run"]:
        outcome += "; nothing was written"
    say(f"task {done.task!r} in {path}: {outcome}")


@click.command()
@click.argument("path")
@click.argument("dest")
@click.option("--format", type=click.Choice(list(WRITERS)), help="By default, DEST's suffix decides.")
@task_option
@click.option("--replace", is_flag=True, help="Replace a file, or an earlier export, at DEST.")
@click.option("--fps", type=float, help="For LeRobot: the steps a second; by default the attr fps.")
@click.option("--instruction", metavar="FIELD", help="For LeRobot: the text field that holds the tasks.")
@storage_option
def export(path: str, dest: str, **options: Any) -> None:
    """Write a task in another format, episode by episode."""
    with progress_bar("exporting", in_bytes=True) as show:
        done = export_data(path, dest, progress=show, **options)
    for note in done.notes:
        say(f"note: {note}")
    say(f"{redact_url(dest)}: {done.steps} steps in {done.episodes} episodes, as {done.format}")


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
