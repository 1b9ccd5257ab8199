"""The commands that work on a task's episodes: `episodes`, `label`, `discard` and `copy`."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
import numpy as np

import mmreplay
from mmreplay._api import internal
from mmreplay._cli.options import flag_option, json_option, pairs_option, task_option
from mmreplay._cli.output import counted, say
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._conditions.filters import ColumnName, Filter, parse_bool, parse_filter, parse_number
from mmreplay._schema.labels import ALL_FALSE, DISCARDED, KIND_NAMES, Label, LabelColumn
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.text import printable
from mmreplay.errors import ArgumentError, EmptyError, IdError
from mmreplay.formats._opening import only_task


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """Turn an `ArgumentError` into click's error for bad usage, which has the exit status 2."""
    try:
        yield
    except ArgumentError as error:
        raise click.UsageError(str(error)) from None


def _parse_filter(_: click.Context, __: click.Parameter, text: str | None) -> Filter | None:
    with _as_usage_error():
        return None if text is None else parse_filter(text)


def _known_column(columns: EpisodeColumns, name: ColumnName) -> LabelColumn:
    """Return a column's values, and the mask of those that are set. An unknown column is a usage error.

    A selection accepts an unknown label, which may be set later. A command runs once, so it refuses one.
    """
    if columns.resolve_name(name) is None:
        raise click.UsageError(
            f"the episodes have no column {'/'.join(name.path)!r:.60}; they have {', '.join(columns.names)}"
        )
    return columns.for_filter(name)


def _filter_mask(columns: EpisodeColumns, where: Filter) -> Mask:
    """Return the mask of the episodes that meet the filter."""
    with _as_usage_error():
        return where.evaluate(lambda name: _known_column(columns, name)).true


def _first_ids_meeting(task: mmreplay.Task, where: Filter, with_discarded: bool) -> Ids:
    """Return the first ids of the task's episodes that meet the filter."""
    columns = internal.episode_table(task, with_discarded)
    return np.asarray(columns.builtin["first_ids"][_filter_mask(columns, where)])


_where_option = click.option(
    "--where",
    metavar="FILTER",
    callback=_parse_filter,
    help="Only the episodes that meet it, such as 'returns > 10 and operator = left'.",
)
_ids_argument = click.argument("ids", nargs=-1, type=click.IntRange(0, 2**62 - 1))


@click.command()
@click.argument("path")
@task_option
@_where_option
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
        order = order[_filter_mask(table, where)[order]]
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
    keys, is_set = _known_column(table, ColumnName((column,)))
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
    steps = np.array(ids) if where is None else _first_ids_meeting(task, where, with_discarded=True)
    task.label(steps, **labels)
    count = len(np.unique(internal.episode_first_ids(task, steps)))
    return f"{counted(count, 'episode')} of task {task.name!r}"


@click.command()
@click.argument("path")
@_ids_argument
@pairs_option("--set", "labels", metavar="NAME=VALUE", required=True, help="A label. May be repeated.")
@task_option
@_where_option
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
@_where_option
@flag_option("--undo", help="Bring the episodes back.")
def discard(path: str, ids: tuple[int, ...], task: str | None, where: Filter | None, undo: bool) -> None:
    """Leave out the episodes of the steps IDS, or those that meet a filter. Nothing is deleted."""
    with mmreplay.open(path, "r+") as buffer:
        changed = _label_episodes(only_task(buffer, task), ids, where, {DISCARDED: not undo})
        say(f"brought back {changed}" if undo else f"discarded {changed}")


@click.command()
@click.argument("path")
@click.argument("dest")
@task_option
@_where_option
@click.option("--as", "name", help="The task's name in DEST. By default the same.")
@flag_option("--append", help="Add the steps that it lacks to a task that has some.")
def copy(
    path: str, dest: str, task: str | None, where: Filter | None, name: str | None, append: bool
) -> None:
    """Copy a task, or the episodes that meet a filter, into a task of the buffer DEST."""
    with mmreplay.open(path, "r") as buffer:
        source = original = only_task(buffer, task)
        if where is not None:
            source = original.select(episodes=_first_ids_meeting(original, where, with_discarded=False))
        if not len(source):
            lacking = "step" if where is None else "episode that meets the filter"
            raise EmptyError(f"task {original.name!r} has no {lacking}")
        with mmreplay.open(dest) as other:
            name = original.name if name is None else name
            target = other[name] if name in other else other.task(name, attrs=original.attrs)
            if target.stop and not append:
                raise ArgumentError(
                    f"task {name!r} in {dest} has steps already; choose a name with --as, or pass --append"
                )
            count = target.extend_from(source, only_new=append)
            say(f"copied {count} steps to task {name!r} in {dest}")
