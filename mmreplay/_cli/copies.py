"""`mmreplay snapshot`, `backup`, `restore` and `repair`."""

import os
from typing import Any

import click
from rich.filesize import decimal

import mmreplay
from mmreplay._api.restore import adopt_saved_rng_state
from mmreplay._cli.options import pairs, storage_options
from mmreplay._cli.output import progress_bar, say, steps_in_tasks
from mmreplay._schema.flags import Ends
from mmreplay._schema.meaning import Jumps
from mmreplay._util.urls import redact_url


def _open(path: str) -> mmreplay.Buffer:
    """Only a handle that may write can commit, and hold off evictions."""
    buffer = mmreplay.open(path, "r+" if os.access(path, os.W_OK) else "r", sync_every=None)
    adopt_saved_rng_state(buffer)
    return buffer


@click.command()
@click.argument("path")
@click.argument("dest")
def snapshot(path: str, dest: str) -> None:
    """Make the new directory DEST a buffer as PATH is now. Writers go on."""
    with _open(path) as buffer, progress_bar("copying", in_bytes=True) as show:
        buffer.snapshot(dest, progress=show)
    with mmreplay.open(dest, "r") as copy:
        say(f"{dest}: {steps_in_tasks(copy)}")


@click.command()
@click.argument("path")
@click.argument("url")
@click.option("--keep", type=click.IntRange(1), default=2, show_default=True, help="Backups to keep there.")
@storage_options
def backup(path: str, url: str, keep: int, storage_options: dict[str, Any]) -> None:
    """Send what is new to a directory or an fsspec URL. Writers go on."""
    with _open(path) as buffer, progress_bar("backing up", in_bytes=True) as show:
        done = buffer.backup(url, keep=keep, storage_options=storage_options, progress=show)
    total, sent = decimal(done.total_bytes), decimal(done.sent_bytes)
    say(f"{redact_url(url)}: backup {done.number} holds {total}, of which {sent} was sent")


@click.command()
@click.argument("source")
@click.argument("path")
@click.option("--replace", is_flag=True, help="Replace the buffer at PATH, if nobody has it open.")
@click.option("--number", type=click.IntRange(1), help="Which backup; by default the newest.")
@storage_options
def restore(
    source: str, path: str, replace: bool, number: int | None, storage_options: dict[str, Any]
) -> None:
    """Make PATH a buffer as it was in a snapshot or backup."""
    with progress_bar("restoring", in_bytes=True) as show:
        buffer = mmreplay.restore(
            source, path, replace=replace, number=number, storage_options=storage_options, progress=show
        )
    with buffer:
        say(f"{path}: {steps_in_tasks(buffer)}")


@click.command()
@click.argument("path")
@click.argument("dest")
@click.option(
    "--task", metavar="NAME", multiple=True, help="Form this task's episodes anew. It may be repeated."
)
@click.option(
    "--role",
    "roles",
    metavar="ROLE=FIELD",
    multiple=True,
    callback=pairs,
    help="Give a field a role, as in terminals=is_last. With no field, none has the role.",
)
@click.option("--ends", type=click.Choice(["any", "all"]), help="Which agents' flags end an episode.")
@click.option("--jumps", type=click.Choice(["cut", "allow"]), help="Whether a jump in obs cuts an episode.")
def repair(
    path: str, dest: str, task: tuple[str, ...], roles: dict[str, str], ends: Ends | None, jumps: Jumps | None
) -> None:
    """Copy every intact step into the new buffer DEST, and say what was lost.

    PATH is left alone. Episodes are cut at the gaps, and the steps get new ids.
    """
    given = {role: name or None for role, name in roles.items()}
    with progress_bar("copying steps") as show:
        losses = mmreplay.repair(path, dest, task=task, roles=given, ends=ends, jumps=jumps, progress=show)
    for loss in losses:
        say(str(loss))
    steps = sum(len(loss.steps) for loss in losses if not loss.files)
    with mmreplay.open(dest, "r") as copy:
        tasks = len({loss.task for loss in losses} - set(copy.tasks))
        lost = f"lost: {steps} steps" + f", and {tasks} whole task{'s' * (tasks > 1)}" * bool(tasks)
        say(f"{dest}: {steps_in_tasks(copy)}; {lost if losses else 'nothing was lost'}")
