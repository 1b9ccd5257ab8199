"""Storing normalised parts in a task. They are gathered aside, and so are there wholly or not at all."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from mmreplay._appending import Appending
from mmreplay._base.arguments import Array, Path, flatten, nest
from mmreplay._base.fields import Field, is_varied
from mmreplay._base.jumps import AS_THE_TASK
from mmreplay._buffer import open, store_of
from mmreplay._engine.copies.splice import splice
from mmreplay._engine.durability import changes
from mmreplay._engine.live import staging
from mmreplay._format.names import RUNTIME
from mmreplay._selection import handle_of
from mmreplay._task import Task
from mmreplay.errors import ArgumentError, ExistsError, FormatError
from mmreplay.formats._containers.columns import BLOCK_BYTES
from mmreplay.formats._containers.files import decoding
from mmreplay.formats._conversion.normalise import TERMINALS, TRUNCATIONS
from mmreplay.formats._conversion.reading import Part, Reading

_MOST_VARIED_ROWS = 128  # Their size is not known before they are read.

Attrs = dict[str, Any]


def build(
    path: str, name: str, fields: dict[Path, Field], attrs: Attrs, fill: Callable[[Task], None]
) -> None:
    """A buffer that does not exist yet is made by renaming, so that a failure leaves none."""
    if exists := os.path.lexists(path):
        open(path).close()
    with staging.stage(os.path.join(path, RUNTIME) if exists else os.path.dirname(path)) as staged:
        with open(staged, "x") as new:
            fill(new.task(name, fields=nest(fields.items()), attrs=attrs))
        with suppress(ExistsError):  # Another import has made it meanwhile.
            if not exists:
                return staging.publish(staged, path)
        with open(path) as buffer:
            store = store_of(buffer)
            return store.change(lambda: changes.adopt_task(store.root, staged, name))


def append(
    path: str, name: str, noted: Callable[[Attrs], Attrs | None], fill: Callable[[Task], None]
) -> bool:
    """`noted` gives the attrs that the task has with the steps, or None if it has them by now."""
    with (
        open(path, "r+") as buffer,
        staging.stage(os.path.join(path, RUNTIME)) as staged,
        open(staged, "x", sync_every=None) as aside,
    ):
        fill(gathered := aside.task(name, fields=buffer[name].fields))
        return handle_of(buffer[name]).change(splice, handle_of(gathered).log(), noted)


def blocks_of(part: Part, fields: Mapping[Path, Field]) -> Iterator[dict[Path, Array]]:
    step = max(BLOCK_BYTES // sum(field.row_bytes for field in fields.values()), 1)
    step = min(step, _MOST_VARIED_ROWS) if any(map(is_varied, fields.values())) else step
    for start in range(0, part.columns[TERMINALS].shape[0], step):
        with decoding(part.where, "a data set"):
            block = {
                path: part.columns[path][start : start + step] for path in fields if path in part.columns
            }
        yield block


def copy(
    reading: Reading,
    parts: Iterator[Part],
    paths: Mapping[Path, Field],
    task: Task,
    total: int,
    advance: Callable[[int], None],
) -> None:
    """Of the source's `paths`, those that the task has."""
    fields = {path: field for path, field in flatten(task.fields).items() if path in paths}
    labels: dict[str, dict[int, Any]] = {}
    with closing(Appending(handle_of(task), 1, AS_THE_TASK)) as appending:
        for part in parts:
            if not part.continues:
                appending.cut()
            for name, value in part.labels.items():
                labels.setdefault(name, {})[task.stop] = value
            for flag in (flag for flag in (TERMINALS, TRUNCATIONS) if flag not in fields):
                if part.columns[flag][:].any():
                    raise FormatError(f"{part.where} has {flag[0]}, and task {task.name!r} lacks that field")
            for block in blocks_of(part, fields):
                count = len(next(iter(block.values())))
                begins = np.ones(count, np.uint8) if reading.is_shuffled else None
                appending.convert_and_add(nest(block.items()), (count,), None, None, begins)
                advance(count)
    if task.stop != total:
        raise FormatError(f"{reading.source.name} changed while it was read")
    for name, exported in reading.labels.items():
        if reading.loses_rows or (exported.first_ids >= total).any():
            reading.note("the labels are left out, since the steps are not those that were exported")
            break
        task.label(exported.first_ids, **{name: exported.values})
    for name, own in labels.items():
        try:
            task.label(list(own), **{name: list(own.values())})
        except ArgumentError as error:
            reading.skipped[name] = str(error)
