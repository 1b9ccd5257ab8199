"""The commands `checkpoints` and `rewind`."""

import json
import os
from typing import Any

import click

import mmreplay
from mmreplay._api import internal
from mmreplay._cli.options import json_option, storage_option
from mmreplay._cli.output import counted, say, steps_in_tasks
from mmreplay._format.names import ZARR_JSON
from mmreplay._util.urls import redact_url
from mmreplay.types import Checkpoint

_MOST_NAMED = 5  # A line names so many of a checkpoint's tasks, and of its files.

_backup_option = click.option(
    "--backup", metavar="URL", help="A directory or URL whose checkpoints count too."
)


def describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a checkpoint's entry in JSON output. Its files are neither fetched nor read."""
    return {
        "id": checkpoint.id,
        "taken": checkpoint.taken.isoformat(timespec="seconds"),
        "is_undo": checkpoint.is_undo,
        "stop": checkpoint.stop,
        "files": internal.file_names_of(checkpoint),
    }


def checkpoint_line(entry: dict[str, Any]) -> str:
    """Return the line that is printed for what `describe_checkpoint` has returned."""
    stops = [f"{name} at {stop:,}" for name, stop in entry["stop"].items()]
    content = "left by a rewind" if entry["is_undo"] else _some(entry["files"], "file")
    return f"{entry['id']}  {entry['taken']}  {_some(stops, 'task')}; {content}"


def _some(names: list[str], noun: str) -> str:
    return ", ".join(names) if 0 < len(names) <= _MOST_NAMED else counted(len(names), noun)


@click.command()
@click.argument("path")
@_backup_option
@json_option
@storage_option
def checkpoints(path: str, backup: str | None, as_json: bool, storage_options: dict[str, Any]) -> None:
    """List the checkpoints of a buffer, or those at a backup, oldest first."""
    options = storage_options or None
    if os.path.isdir(os.path.join(path, "manifests")) and not os.path.exists(os.path.join(path, ZARR_JSON)):
        path = f"file://{os.path.abspath(path)}"
    is_url = "://" in path
    with mmreplay.open(path, "r", storage_options=options if is_url else None) as buffer:
        found = buffer.checkpoints(backup or (path if is_url else None), storage_options=options)
    entries = [describe_checkpoint(checkpoint) for checkpoint in found]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
    else:
        say(*map(checkpoint_line, entries) if entries else [f"{redact_url(path)} has no checkpoints"])


@click.command()
@click.argument("path")
@click.argument("checkpoint", required=False)
@_backup_option
@storage_option
def rewind(path: str, checkpoint: str | None, backup: str | None, storage_options: dict[str, Any]) -> None:
    """Take the buffer back to the checkpoint with that id, by default the newest.

    Other processes may have it open, and follow. What it held is kept as an undo.
    """
    with mmreplay.open(path, "r+" if backup is None else "a") as buffer:
        before = set(internal.checkpoint_ids_of(buffer))
        saved = buffer.rewind(
            checkpoint, backup=backup, continue_episodes=False, storage_options=storage_options or None
        )
        if saved is None:
            raise click.ClickException(f"{path} has no checkpoint to rewind to")
        say(f"{path} is at checkpoint {saved.id}: {steps_in_tasks(buffer)}")
        say(*(f"{name}: {file}" for name, file in saved.files.items()))
        for undo in sorted(set(internal.checkpoint_ids_of(buffer)) - before - {saved.id}):
            say(f"to undo this, rewind to {undo}")
