"""The option `--where`, and how the commands apply a filter to a task's episodes."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
import numpy as np

import mmreplay
from mmreplay._api import internal
from mmreplay._api.selection import Selection
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._conditions.filters import ColumnName, Filter, parse_filter
from mmreplay._schema.labels import LabelColumn
from mmreplay._util.arrays import Ids, Mask
from mmreplay.errors import ArgumentError, EmptyError


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Turn an `ArgumentError` into click's error for bad usage, which has the exit status 2."""
    try:
        yield
    except ArgumentError as error:
        raise click.UsageError(str(error)) from None


def _parse_filter(_: click.Context, __: click.Parameter, text: str | None) -> Filter | None:
    with as_usage_error():
        return None if text is None else parse_filter(text)


def known_column(columns: EpisodeColumns, name: ColumnName) -> LabelColumn:
    """Return a column's values, and the mask of those that are set. An unknown column is a usage error.

    A selection accepts an unknown label, which may be set later. A command runs once, so it refuses one.
    """
    if columns.resolve_name(name) is None:
        raise click.UsageError(
            f"the episodes have no column {'/'.join(name.path)!r:.60}; they have {', '.join(columns.names)}"
        )
    return columns.for_filter(name)


def filter_mask(columns: EpisodeColumns, where: Filter) -> Mask:
    """Return the mask of the episodes that meet the filter."""
    with as_usage_error():
        return where.evaluate(lambda name: known_column(columns, name)).true


def first_ids_meeting(task: mmreplay.Task, where: Filter, with_discarded: bool) -> Ids:
    """Return the first ids of the task's episodes that meet the filter."""
    columns = internal.episode_table(task, with_discarded)
    return np.asarray(columns.builtin["first_ids"][filter_mask(columns, where)])


def episodes_meeting(task: mmreplay.Task, where: Filter) -> Selection:
    """Select the episodes that meet the filter now. Raise `EmptyError` if there are none."""
    first_ids = first_ids_meeting(task, where, with_discarded=False)
    if not len(first_ids):
        raise EmptyError(f"task {task.name!r} has no episode that meets the filter")
    selection: Selection = task.select(episodes=first_ids)
    return selection


where_option = click.option(
    "--where",
    metavar="FILTER",
    callback=_parse_filter,
    help="Only the episodes that meet it, such as 'returns > 10 and operator = left'.",
)
