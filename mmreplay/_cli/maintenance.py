"""The commands for whole buffers: `verify`, `snapshot`, `backup`, `publish`, `restore`, `repair`."""

import os
from typing import Any

import click
from rich.filesize import decimal

import mmreplay
from mmreplay._api import internal
from mmreplay._api.restore import adopt_saved_rng_state
from mmreplay._cli.options import flag_option, pairs_option, storage_option
from mmreplay._cli.output import counted, progress_bar, say, steps_in_tasks
from mmreplay._util.urls import redact_url

_checkpoints_option = flag_option(
    "--checkpoints", help="Include the checkpoints, which may hold evicted steps."
)


def _open_to_copy(path: str) -> mmreplay.Buffer:
    """Open a buffer of which a snapshot or backup is to be made.

    It is opened for writing if the directory allows that, since only a writer can commit and hold off
    evictions. If the buffer is itself a snapshot, it takes its saved random state, so that the copy has that
    state too.
    """
    buffer = mmreplay.open(path, "r+" if os.access(path, os.W_OK) else "r", sync_every=None)
    adopt_saved_rng_state(buffer)
    return buffer


@click.command()
@click.argument("path")
def verify(path: str) -> None:
    """Check every file and step, in the checkpoints too, and name the damaged ones.

    It writes nothing, and runs beside writers. The exit status is 1 if there is damage.
    """
    with mmreplay.open(path, "r") as buffer:
        with progress_bar("checking steps") as show:
            findings = buffer.verify(progress=show)
        say(*findings)
        if findings:
            raise click.ClickException(f"{redact_url(path)} is damaged in {counted(len(findings), 'place')}")
        count = len(internal.checkpoint_ids_of(buffer))
        also = f", and {counted(count, 'checkpoint')}" if count else ""
        say(f"{redact_url(path)} is intact: {steps_in_tasks(buffer)}{also}")


@click.command()
@click.argument("path")
@click.argument("dest")
@_checkpoints_option
def snapshot(path: str, dest: str, checkpoints: bool) -> None:
    """Make the new directory DEST a buffer as PATH is now. Writers go on."""
    with _open_to_copy(path) as buffer, progress_bar("copying", in_bytes=True) as show:
        buffer.snapshot(dest, checkpoints=checkpoints, progress=show)
    with mmreplay.open(dest, "r") as copy:
        say(f"{dest}: {steps_in_tasks(copy)}")


@click.command()
@click.argument("path")
@click.argument("url")
@click.option(
    "--keep", type=click.IntRange(1), default=2, show_default=True, help="How many backups to keep."
)
@_checkpoints_option
@storage_option
def backup(path: str, url: str, **options: Any) -> None:
    """Send what is new to a directory or an fsspec URL. Writers go on."""
    with _open_to_copy(path) as buffer, progress_bar("backing up", in_bytes=True) as show:
        done = buffer.backup(url, progress=show, **options)
    total, sent = decimal(done.total_bytes), decimal(done.sent_bytes)
    say(f"{redact_url(url)}: backup {done.number} holds {total}, of which {sent} was sent")


@click.command()
@click.argument("path")
@click.argument("url")
@storage_option
def publish(path: str, url: str, **options: Any) -> None:
    """Send a backup for strangers to a directory or an fsspec URL. Writers go on.

    It has nothing of the steps that were discarded, displaced, evicted or cleared, no checkpoints, and no
    note of imported files. It takes the place of the earlier publication there. PATH is not changed.
    """
    with _open_to_copy(path) as buffer, progress_bar("publishing", in_bytes=True) as show:
        done = buffer.publish(url, progress=show, **options)
    total, sent = decimal(done.total_bytes), decimal(done.sent_bytes)
    say(f"{redact_url(url)}: published {total}, and sent {sent} to do so")


@click.command()
@click.argument("source")
@click.argument("path")
@flag_option("--replace", help="Replace the buffer at PATH, if nobody has it open.")
@click.option("--number", type=click.IntRange(1), help="The backup to restore. By default the newest.")
@storage_option
def restore(source: str, path: str, **options: Any) -> None:
    """Make PATH a buffer as it was in a snapshot or backup."""
    with progress_bar("restoring", in_bytes=True) as show:
        buffer = mmreplay.restore(source, path, progress=show, **options)
    with buffer:
        say(f"{path}: {steps_in_tasks(buffer)}")


@click.command()
@click.argument("path")
@click.argument("dest")
@click.option(
    "--task", metavar="NAME", multiple=True, help="Form this task's episodes anew. It may be repeated."
)
@pairs_option(
    "--role",
    "roles",
    metavar="ROLE=FIELD",
    help="Give a field a role, as in terminals=is_last. With no field, none has the role.",
)
@click.option("--ends", type=click.Choice(["any", "all"]), help="Which agents' flags end an episode.")
@click.option("--jumps", type=click.Choice(["cut", "allow"]), help="Whether a jump in obs cuts an episode.")
def repair(path: str, dest: str, roles: dict[str, str], **options: Any) -> None:
    """Copy every intact step into the new buffer DEST, and say what was lost.

    PATH is left alone. Episodes are cut at the gaps, and the steps get new ids.
    """
    given = {role: name or None for role, name in roles.items()}
    with progress_bar("copying steps") as show:
        losses = mmreplay.repair(path, dest, roles=given, progress=show, **options)
    say(*losses)
    # The steps of a finding that names files were kept, and only some of their values are affected.
    lost_steps = sum(len(loss.steps) for loss in losses if not loss.files)
    outcome = f"lost: {lost_steps} steps" if losses else "nothing was lost"
    with mmreplay.open(dest, "r") as copy:
        if lost_tasks := {loss.task for loss in losses} - set(copy.tasks):
            outcome += f", and {counted(len(lost_tasks), 'whole task')}"
        say(f"{dest}: {steps_in_tasks(copy)}; {outcome}")
