"""The command `purge`, which says what it will erase and asks before it does."""

import sys
from collections.abc import Collection

import click
import numpy as np
from rich.filesize import decimal

import mmreplay
from mmreplay._api import internal
from mmreplay._cli.options import flag_option
from mmreplay._cli.output import counted, progress_bar, say


@click.command()
@click.argument("path")
@click.option("--task", "names", multiple=True, help="Only this task. May be repeated.  [default: all]")
@flag_option("--drop-checkpoints", help="Delete the checkpoints that hold erased steps.")
@flag_option("--yes", help="Do not ask. Without a terminal, nothing is erased unless you pass this.")
def purge(path: str, names: tuple[str, ...], drop_checkpoints: bool, yes: bool) -> None:
    """Erase the discarded episodes for good, and give their disk space back.

    Other steps keep their ids, and writers go on. It also finishes a purge that was interrupted. Snapshots
    and backups stay as they are.
    """
    with mmreplay.open(path, "r+") as buffer:
        tasks = [buffer[name] for name in dict.fromkeys(names or buffer.tasks)]
        timeline = internal.timeline_of(buffer)
        shown = [internal.discarded_episodes(task) for task in tasks]
        holders: set[str] = set()
        for task, first_ids in zip(tasks, shown, strict=True):
            plan = task.purge(dry_run=True)
            holders.update(plan.checkpoints)
            say(f"task {task.name!r}: {_describe_plan(task, len(first_ids), plan.steps)}")
        if holders:
            fate = "to be deleted" if drop_checkpoints else "to be kept"
            say(f"checkpoints that hold such steps, {fate}: {_listed(holders)}")
        if not yes:
            _ask()
            now = map(internal.discarded_episodes, tasks)
            are_shown = (np.isin(new, old).all() for new, old in zip(now, shown, strict=True))
            if internal.timeline_of(buffer) != timeline or not all(are_shown):
                raise click.ClickException(
                    "nothing was changed, since other episodes are discarded by now; run the command again"
                )
        _erase(buffer, tasks, drop_checkpoints)


def _describe_plan(task: mmreplay.Task, episode_count: int, step_count: int) -> str:
    """Say what a purge will do to one task."""
    displaced = min(internal.census_of(task).displaced, step_count)
    parts = []
    if step_count > displaced:
        parts.append(
            f"{counted(step_count - displaced, 'step')} of {counted(episode_count, 'discarded episode')}"
        )
    if displaced:
        parts.append(f"{counted(displaced, 'step')} that its keep has displaced")
    text = f"to be erased: {', and '.join(parts)}" if parts else "no stored step is to be erased"
    return f"{text}; an interrupted purge is to be finished" if internal.is_half_purged(task) else text


def _ask() -> None:
    """Return only if the user agrees on a terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise click.ClickException("nothing was changed, since there is no terminal to ask on; pass --yes")
    sys.stdout.flush()
    if not click.confirm("This cannot be undone. Purge?", err=True):
        raise click.ClickException("nothing was changed")


def _erase(buffer: mmreplay.Buffer, tasks: list[mmreplay.Task], drop_checkpoints: bool) -> None:
    """Purge the tasks, and say what has come of it."""
    bytes_before, reports = buffer.disk_bytes(), []
    with progress_bar("purging tasks") as show:
        for done, task in enumerate(tasks):
            show(done, len(tasks))
            reports.append(task.purge(drop_checkpoints=drop_checkpoints))
    freed = decimal(max(bytes_before - buffer.disk_bytes(), 0))
    say(f"erased {counted(sum(each.steps for each in reports), 'step')}, and freed {freed}")
    if dropped := {id for each in reports for id in each.dropped_checkpoints}:
        say(f"deleted checkpoints: {_listed(dropped)}")
    if holders := {id for each in reports for id in each.checkpoints}:
        say(f"checkpoints that still hold erased steps: {_listed(holders)}; --drop-checkpoints deletes them")


def _listed(checkpoint_ids: Collection[str]) -> str:
    return ", ".join(sorted(checkpoint_ids))
