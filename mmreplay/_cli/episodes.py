"""`mmreplay episodes`, `label`, `discard` and `copy`."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click
import numpy as np

import mmreplay
from mmreplay._api import internal
from mmreplay._cli.options import pairs
from mmreplay._cli.output import printable, say
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._conditions.filter_parser import parse_filter
from mmreplay._conditions.filters import ColumnName, Filter, parse_bool, parse_number
from mmreplay._schema.labels import ALL_FALSE, DISCARDED, KIND_NAMES, Label
from mmreplay._util.arrays import Ids, Mask
from mmreplay.errors import ArgumentError, EmptyError, IdError
from mmreplay.formats._opening import only_task


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise click.UsageError(str(error)) from None


def _filter(_: click.Context, __: click.Parameter, text: str | None) -> Filter | None:
    with _as_usage_error():
        return None if text is None else parse_filter(text)


def _columns(task: mmreplay.Task, with_discarded: bool) -> EpisodeColumns:
    return internal.episode_table(task, with_discarded)


def _require_known(columns: EpisodeColumns, name: ColumnName) -> ColumnName:
    """A command runs once, so it cannot be waiting for a label that is yet to come."""
    if columns.name_of(name) is None:
        raise click.UsageError(
            f"the episodes have no column {'/'.join(name.path)!r:.60}; they have {', '.join(columns.names)}"
        )
    return name


def _meeting(columns: EpisodeColumns, where: Filter) -> Mask:
    with _as_usage_error():
        return where.truth(lambda name: columns.for_filter(_require_known(columns, name))).true


def _first_ids_meeting(task: mmreplay.Task, where: Filter, with_discarded: bool) -> Ids:
    columns = _columns(task, with_discarded)
    return np.asarray(columns.own["first_ids"][_meeting(columns, where)])


_task = click.option("--task", help="Which one, if there are several.")
_where = click.option(
    "--where",
    metavar="FILTER",
    callback=_filter,
    help="Only the episodes that meet it, such as 'returns > 10 and operator = left'.",
)
_ids = click.argument("ids", nargs=-1, type=click.IntRange(0, 2**62 - 1))


@click.command()
@click.argument("path")
@_task
@_where
@click.option("--sort", metavar="COLUMN", help="Lowest first. By default in the order of their first steps.")
@click.option("--reverse", is_flag=True, help="Highest, or newest, first.")
@click.option("--limit", type=click.IntRange(0), help="Show only this many.")
@click.option("--all", "with_discarded", is_flag=True, help="List the discarded ones too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def episodes(
    path: str,
    task: str | None,
    where: Any,
    sort: str | None,
    reverse: bool,
    limit: int | None,
    with_discarded: bool,
    as_json: bool,
) -> None:
    """List the ended episodes, with their labels."""
    with mmreplay.open(path, "r") as buffer:
        table = _columns(only_task(buffer, task), with_discarded)
    keys, is_set = table.for_filter(_require_known(table, ColumnName((sort or "first_ids",))))
    order = np.argsort(keys, kind="stable")
    order = order[::-1] if reverse else order
    is_missing = ~is_set | (keys != keys)
    order = order[np.argsort(is_missing[order], kind="stable")]  # Those without a value come last.
    order = (order if where is None else order[_meeting(table, where)[order]])[:limit]
    columns = {name: _listed(table, name, order) for name in table.names}
    if as_json:
        rows = zip(*columns.values(), strict=True)
        click.echo(json.dumps([dict(zip(columns, map(_finite, row), strict=True)) for row in rows]))
        return
    cells = [[printable(name), *map(_cell, values)] for name, values in columns.items()]
    widths = [min(max(map(len, column)), 40) for column in cells]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)))


def _listed(table: EpisodeColumns, name: str, order: Ids) -> list[Any]:
    """Return a column's values in that order, with None for a missing number."""
    values, is_set = table.column(name)
    listed = (values.real if name == "returns" else values)[order].tolist()
    if values.dtype.kind not in "if":
        return list(listed)
    return [value if has_it else None for value, has_it in zip(listed, is_set[order], strict=True)]


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    if value is None:
        return "nan"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _named(task: mmreplay.Task, ids: tuple[int, ...], where: Any) -> Ids:
    """A step of each episode that the command is for."""
    if bool(ids) == (where is not None):
        raise click.UsageError("name the episodes either by the ids of steps, or with --where")
    if where is None:
        if gone := [id for id in ids if id < task.start]:
            raise IdError(f"step {gone[0]} was evicted; task {task.name!r} begins at step {task.start}")
        return np.array(ids)
    return _first_ids_meeting(task, where, with_discarded=True)


def _label(task: mmreplay.Task, ids: Ids, labels: Mapping[str, Any], done: str) -> None:
    task.label(ids, **labels)
    count = len(np.unique(internal.episode_first_ids(task, ids)))
    say(f"{done} {count} episode{'s' * (count != 1)} of task {task.name!r}")


@click.command()
@click.argument("path")
@_ids
@click.option(
    "--set",
    "labels",
    metavar="NAME=VALUE",
    multiple=True,
    required=True,
    callback=pairs,
    help="May be repeated.",
)
@_task
@_where
def label(path: str, ids: tuple[int, ...], labels: dict[str, str], task: str | None, where: Any) -> None:
    """Label the episodes of the steps IDS, or those that meet a filter."""
    with mmreplay.open(path, "r+") as buffer:
        chosen = only_task(buffer, task)
        known = {DISCARDED: ALL_FALSE, **internal.labels_of(chosen)}
        values = {
            name.strip(): _label_value(name.strip(), text.strip(), known.get(name.strip()))
            for name, text in labels.items()
        }
        _label(chosen, _named(chosen, ids, where), values, "labelled")


def _label_value(name: str, text: str, known: Label | None) -> Any:
    """Of its label's kind; for a new label, what it looks like. Quotes make it text."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    readings = {"b": parse_bool(text), "f": parse_number(text), "O": text}
    if known is None:
        return next(value for value in readings.values() if value is not None)
    if (value := readings[known.dtype.kind.replace("i", "f")]) is None:
        raise click.UsageError(
            f"the label {name!r} is {KIND_NAMES[known.dtype.kind]}, and {text!r:.60} is not"
        )
    return value


@click.command()
@click.argument("path")
@_ids
@_task
@_where
@click.option("--undo", is_flag=True, help="Bring them back.")
def discard(path: str, ids: tuple[int, ...], task: str | None, where: Any, undo: bool) -> None:
    """Leave out the episodes of the steps IDS, or those that meet a filter. Nothing is deleted."""
    with mmreplay.open(path, "r+") as buffer:
        chosen = only_task(buffer, task)
        _label(
            chosen, _named(chosen, ids, where), {DISCARDED: not undo}, "brought back" if undo else "discarded"
        )


@click.command()
@click.argument("path")
@click.argument("dest")
@_task
@_where
@click.option("--as", "name", help="The task's name in DEST. By default the same.")
@click.option("--append", is_flag=True, help="Add the steps that it lacks to a task that has some.")
def copy(path: str, dest: str, task: str | None, where: Any, name: str | None, append: bool) -> None:
    """Copy a task, or the episodes that meet a filter, into a task of the buffer DEST."""
    with mmreplay.open(path, "r") as buffer:
        source = chosen = only_task(buffer, task)
        if where is not None:
            source = chosen.select(episodes=_first_ids_meeting(chosen, where, with_discarded=False))
        if not len(source):
            lacking = "step" if where is None else "episode that meets the filter"
            raise EmptyError(f"task {chosen.name!r} has no {lacking}")
        with mmreplay.open(dest) as other:
            name = chosen.name if name is None else name
            target = other[name] if name in other else other.task(name, attrs=chosen.attrs)
            if target.stop and not append:
                raise ArgumentError(
                    f"task {name!r} in {dest} has steps already; choose a name with --as, or pass --append"
                )
            count = target.extend_from(source, only_new=append)
            say(f"copied {count} steps to task {name!r} in {dest}")
