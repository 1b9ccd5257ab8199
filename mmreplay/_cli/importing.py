"""The commands for other people's files: `inspect` and `import`."""

import shlex
from typing import Any

import click

from mmreplay._cli.options import codec_option, flag_option, pairs_option, storage_option
from mmreplay._cli.output import progress_bar, say
from mmreplay._util.trees import flatten
from mmreplay.formats import import_data, load
from mmreplay.formats._importing.readers import READERS
from mmreplay.formats._outline import outline
from mmreplay.formats._reading.layout import CHOICES, as_options


@click.command()
@click.argument("source")
@flag_option("--all", "shows_all", help="Show every numbered group or file, and not only the first.")
@storage_option
def inspect(source: str, shows_all: bool, storage_options: dict[str, Any]) -> None:
    """Show what a file, folder or URL holds: paths, shapes, dtypes and a few values."""
    say(*outline(load(source, storage_options=storage_options), None if shows_all else 200))


@click.command("import")
@click.argument("source", nargs=-1, required=True)
@click.argument("path")
@click.option("--task", help="The task's name; by default the source's.")
@flag_option("--append", help="Add to the task; skip the sources that it has already.")
@flag_option("--dry-run", help="Read and check everything, say what was understood, write nothing.")
@click.option("--format", metavar="FORMAT", help=f"By default it is recognised: {', '.join(READERS)}.")
@click.option(
    "--key", metavar="PATH", help="Where the steps lie, such as agent/memory or runs/{episode}/steps."
)
@pairs_option(
    "--map",
    metavar="THEIRS=OURS",
    help="Name an array: by its path, a position (0 or 0:4), several names (x,y or joint*) or a pattern "
    "(states_{episode}). THEIRS= leaves it out. May be repeated.",
)
@click.option(
    "--episodes",
    multiple=True,
    metavar="HOW",
    help="What ends episodes besides the flags: file, group, jumps, a length, numbers=NAME, counter=NAME, "
    "starts=NAME, ends=NAME, lasts=NAME or lengths=NAME. flags says that nothing else does. May be repeated.",
)
@click.option(
    "--last-obs",
    metavar="NAME|row",
    help="The array of episodes' last observations, or row for a last row each.",
)
@click.option("--rows", metavar="N|NAME|nonzero", help="How many rows are written.")
@click.option("--oldest", metavar="N|NAME", help="The row at which a full ring begins.")
@click.option(
    "--second-axis",
    type=click.Choice(CHOICES["second_axis"]),
    help="What the second of two leading axes holds.",
)
@click.option(
    "--envs",
    metavar="N|NAME",
    help="How many environments take turns in the rows, or the array that says which; 1 keeps the order.",
)
@flag_option("--relink", help="Put the rows in the order in which next_obs leads to obs.")
@flag_option("--shuffled", help="The rows are transitions in no order.")
@pairs_option("--shift", metavar="FLAG=-1|1", help="Move a flag to the row before or after. May be repeated.")
@click.option(
    "--padding", type=click.Choice(CHOICES["padding"]), help="Drop such rows after each episode's end."
)
@flag_option("--derive-next-obs", help="Take next_obs from the next step; drop steps without one.")
@click.option(
    "--text", multiple=True, metavar="NAME", help="Store it as text, even if it looks like numbers."
)
@click.option("--ragged", multiple=True, metavar="NAME", help="Its lists may have any length.")
@click.option("--bgr", multiple=True, metavar="NAME", help="Swap red and blue in these images.")
@codec_option("For images; encoded ones stay as they are under their own codec, or under keep.", "keep")
@storage_option
def import_(source: tuple[str, ...], path: str, shift: dict[str, str], **options: Any) -> None:
    """Store files, folders, URLs or globs in a task, each wholly or not at all.

    The options from --format on describe the layout. Those that you leave out are proposed, and printed.
    """
    if not set(shift.values()) <= {"-1", "1", "+1"}:
        raise click.BadParameter("write it as FLAG=-1 or FLAG=1", param_hint="--shift")
    offsets = {name: int(offset) for name, offset in shift.items()}
    with progress_bar("importing steps") as show:
        result = import_data(source, path, shift=offsets, progress=show, **options)
    say(f"format: {result.format}")
    if result.layout:
        say(f"layout: {shlex.join(as_options(result.layout))}")
    for source_name, field_name in result.mapping.items():
        say(f"  {source_name} -> {field_name}" if source_name != field_name else f"  {source_name}")
    if options["dry_run"]:
        for name, field in flatten(result.fields).items():
            say(f"field {'/'.join(name)}: {field.shape} {field.form.dtype_name}")
    for source_name, reason in result.skipped.items():
        say(f"skipped {source_name}: {reason}")
    for note in result.notes:
        say(f"note: {note}")
    for doubt in result.unchecked:
        say(f"not checked: {doubt}")
    outcome = f"{result.steps} steps, {result.episodes} episodes ({result.terminated} terminated)"
    if not result.is_new:
        outcome += "; it was imported already"
    elif options["dry_run"]:
        outcome += "; nothing was written"
    say(f"task {result.task!r} in {path}: {outcome}")
