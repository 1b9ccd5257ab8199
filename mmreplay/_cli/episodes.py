"""The commands that work on a task's episodes: `episodes`, `label`, `discard` and `copy`."""

import json
import math
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

import mmreplay
from mmreplay._api import internal
from mmreplay._api.selection import Selection
from mmreplay._cli.filtering import (
    as_usage_error,
    episodes_meeting,
    filter_mask,
    first_ids_meeting,
    known_column,
    where_option,
)
from mmreplay._cli.options import flag_option, json_option, pairs_option, task_option
from mmreplay._cli.output import counted, say
from mmreplay._conditions.columns import POSITIONS, EpisodeColumns
from mmreplay._conditions.filters import ColumnName, Filter, parse_bool, parse_number
from mmreplay._schema.labels import ALL_FALSE, DISCARDED, KIND_NAMES, Label
from mmreplay._schema.semantics import RATE, Jumps
from mmreplay._util.arrays import Ids
from mmreplay._util.text import printable
from mmreplay.errors import ArgumentError, EmptyError, IdError
from mmreplay.formats._opening import only_task

_ids_argument = click.argument("ids", nargs=-1, type=click.IntRange(0, 2**62 - 1))


@click.command()
@click.argument("path")
@task_option
@where_option
@click.option("--sort", metavar="COLUMN", help="The column to sort by, lowest first. By default first_ids.")
@flag_option("--reverse", help="List the highest, or the newest, first.")
@click.option("--limit", type=click.IntRange(0), help="Show only this many.")
@flag_option("--all", "with_discarded", help="List the discarded ones too.")
@json_option
def episodes(
    path: str,
    task: str | None,
    where: Filter | None,
    sort: str | None,
    reverse: bool,
    limit: int | None,
    with_discarded: bool,
    as_json: bool,
) -> None:
    """List the ended episodes, with their labels."""
    with mmreplay.open(path, "r") as buffer:
        table = internal.episode_table(only_task(buffer, task), with_discarded)
    order = _sort_order(table, sort or "first_ids", reverse)
    if where is not None:
        order = order[filter_mask(table, where)[order]]
    order = order[:limit]
    columns = {name: _column_values(table, name, order) for name in table.names}
    if as_json:
        rows = zip(*columns.values(), strict=True)
        click.echo(json.dumps([dict(zip(columns, map(_finite_or_none, row), strict=True)) for row in rows]))
        return
    cells = [[printable(name), *map(_format_cell, values)] for name, values in columns.items()]
    # A column is padded to at most 40 characters. A longer cell is printed whole.
    widths = [min(max(map(len, column)), 40) for column in cells]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)))


def _sort_order(table: EpisodeColumns, column: str, reverse: bool) -> Ids:
    """Return the table's row numbers, sorted by a column. The rows without a value come last."""
    keys, is_set = known_column(table, ColumnName((column,)))
    order = np.argsort(keys, kind="stable")
    if reverse:
        order = order[::-1]
    is_missing = ~is_set | (keys != keys)  # Only NaN differs from itself.
    return order[np.argsort(is_missing[order], kind="stable")]


def _column_values(table: EpisodeColumns, name: str, order: Ids) -> list[Any]:
    """Return a column's values in that order, with None for a missing number."""
    values, is_set = table.column(name)
    listed = (values.real if name == "returns" else values)[order].tolist()
    if values.dtype.kind not in "if":
        return list(listed)
    return [value if has_it else None for value, has_it in zip(listed, is_set[order], strict=True)]


def _finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, list):
        return list(map(_finite_or_none, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format_cell(value: Any) -> str:
    """Format a value for the table that is printed."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_cell, value))}]"
    if value is None:
        return "nan"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _label_episodes(
    task: mmreplay.Task, ids: Sequence[int], where: Filter | None, labels: dict[str, Any]
) -> str:
    """Label the episodes that are named by ids or by a filter. Return text that says how many they were."""
    # Exactly one of the two must be given.
    if bool(ids) == (where is not None):
        raise click.UsageError("name the episodes either by the ids of steps, or with --where")
    if evicted := [id for id in ids if id < task.start]:
        raise IdError(f"step {evicted[0]} was evicted; task {task.name!r} begins at step {task.start}")
    steps = np.array(ids) if where is None else first_ids_meeting(task, where, with_discarded=True)
    is_erased = internal.steps_of(task).erased.contains(steps)
    if ids and is_erased.any():
        raise IdError(f"step {steps[is_erased][0]} of task {task.name!r} was erased")
    task.label(steps, **labels)
    count = len(np.unique(internal.episode_first_ids(task, steps)))
    return f"{counted(count, 'episode')} of task {task.name!r}"


@click.command()
@click.argument("path")
@_ids_argument
@pairs_option("--set", "labels", metavar="NAME=VALUE", required=True, help="A label. May be repeated.")
@task_option
@where_option
def label(
    path: str, ids: tuple[int, ...], labels: dict[str, str], task: str | None, where: Filter | None
) -> None:
    """Label the episodes of the steps IDS, or those that meet a filter."""
    with mmreplay.open(path, "r+") as buffer:
        target = only_task(buffer, task)
        stored = {DISCARDED: ALL_FALSE, **internal.labels_of(target)}
        texts = {name.strip(): text.strip() for name, text in labels.items()}
        values = {name: _parse_label_value(name, text, stored.get(name)) for name, text in texts.items()}
        say(f"labelled {_label_episodes(target, ids, where, values)}")


def _parse_label_value(name: str, text: str, stored: Label | None) -> Any:
    """Parse the text as a value of the label's kind. Text in quotes always stays text.

    `stored` is the task's label of that name, or None if it has none. A new label is a bool or a number if
    the text looks like one.
    """
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    number = parse_number(text)
    by_dtype_kind = {"b": parse_bool(text), "i": number, "f": number, "O": text}
    if stored is None:
        return next(value for value in by_dtype_kind.values() if value is not None)
    kind = stored.dtype.kind
    if by_dtype_kind[kind] is None:
        raise click.UsageError(f"the label {name!r} is {KIND_NAMES[kind]}, and {text!r:.60} is not")
    return by_dtype_kind[kind]


@click.command()
@click.argument("path")
@_ids_argument
@task_option
@where_option
@flag_option("--undo", help="Bring the episodes back.")
def discard(path: str, ids: tuple[int, ...], task: str | None, where: Filter | None, undo: bool) -> None:
    """Leave out the episodes of the steps IDS, or those that meet a filter. Only `purge` deletes them."""
    with mmreplay.open(path, "r+") as buffer:
        changed = _label_episodes(only_task(buffer, task), ids, where, {DISCARDED: not undo})
        say(f"brought back {changed}" if undo else f"discarded {changed}")


@click.command()
@click.argument("path")
@click.argument("dest")
@task_option
@where_option
@click.option(
    "--steps",
    metavar="FILTER",
    help="Only the steps that meet it, such as 'speed > 0 and episode_positions >= 5'.",
)
@click.option(
    "--every", metavar="N", type=click.IntRange(1, 2**30), help="Only every Nth step of each episode."
)
@flag_option("--join", help="Make one ended episode of the steps that are left of each.")
@click.option(
    "--jumps",
    type=click.Choice(["allow"]),
    help="Let the task in DEST have episodes in which obs is not the last next_obs.",
)
@click.option("--as", "name", help="The task's name in DEST. By default the same.")
@flag_option("--append", help="Add the steps that it lacks to a task that has some.")
def copy(
    path: str,
    dest: str,
    task: str | None,
    where: Filter | None,
    steps: str | None,
    every: int | None,
    join: bool,
    jumps: Jumps | None,
    name: str | None,
    append: bool,
) -> None:
    """Copy a task, or the episodes and steps that meet filters, into a task of the buffer DEST."""
    if every is not None and not join:
        raise click.UsageError("--every needs --join, since each step would otherwise be cut from the next")
    with mmreplay.open(path, "r") as buffer:
        original = only_task(buffer, task)
        source = _steps_to_copy(original, where, steps, every)
        with mmreplay.open(dest) as other:
            name = original.name if name is None else name
            # Joined steps may have a lower rate, which `extend_from` works out.
            attrs = {key: value for key, value in original.attrs.items() if not (join and key == RATE)}
            target = other[name] if name in other else other.task(name, attrs=attrs)
            if target.stop and not append:
                raise ArgumentError(
                    f"task {name!r} in {dest} has steps already; choose a name with --as, or pass --append"
                )
            if jumps is not None:
                target = other.task(name, jumps=jumps)
            count = target.extend_from(source, only_new=append, join=join)
            say(f"copied {count} steps to task {name!r} in {dest}")
            if steps is not None and not join:
                say("an episode that has lost steps is not whole there; --join would make it so")


def _steps_to_copy(
    task: mmreplay.Task, where: Filter | None, steps: str | None, every: int | None
) -> mmreplay.Task | Selection:
    """Return what the options of `copy` leave of a task. Raise `EmptyError` if that is nothing."""
    source = task if where is None else episodes_meeting(task, where)
    if steps is not None:
        with as_usage_error():
            source = source.select(steps)
    if every is not None:
        source = source.select(lambda columns: columns[POSITIONS] % every == 0)
    if not len(source):
        lacking = "step" if source is task else "step that meets the filter"
        raise EmptyError(f"task {task.name!r} has no {lacking}")
    return source
