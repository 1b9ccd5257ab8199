"""Storing normalised parts in a task. They are gathered aside, and so are there wholly or not at all."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmreplay._api import internal
from mmreplay._api.task import Task
from mmreplay._schema.fields import Field
from mmreplay._schema.labels import Label
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path, nest
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import BLOCK_BYTES
from mmreplay.formats._containers.file_io import reading_as
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import TERMINALS, TRUNCATIONS

_MOST_VARIED_ROWS = 128  # Their size is not known before they are read.


def blocks_of(part: Segment, fields: Mapping[Path, Field]) -> Iterator[dict[Path, Array]]:
    step = max(BLOCK_BYTES // sum(field.row_bytes for field in fields.values()), 1)
    step = (
        min(step, _MOST_VARIED_ROWS)
        if not all(field.form.has_fixed_shape for field in fields.values())
        else step
    )
    for start in range(0, part.columns[TERMINALS].shape[0], step):
        with reading_as(part.where, "a data set"):
            block = {
                path: part.columns[path][start : start + step] for path in fields if path in part.columns
            }
        yield block


def path_in_task(path: Path, roles: Roles) -> Path:
    """Return the field that takes one of a source's, which has the standard name of its role."""
    return (*roles.names.get(path[0], path[:1]), *path[1:])


def copy(
    context: ImportContext,
    parts: Iterator[Segment],
    paths: Mapping[Path, Field],
    task: Task,
    total: int,
    advance: Callable[[int], None],
) -> None:
    """Of the source's `paths`, those that the task has."""
    roles = internal.steps_of(task).roles
    places = {path: path_in_task(path, roles) for path in paths}
    fields = {path: roles.fields[place] for path, place in places.items() if place in roles.fields}
    labels: dict[str, dict[int, Any]] = {}
    exports: list[tuple[int, dict[str, Label]]] = []  # Each file's first id, and the labels that it has.
    with internal.BulkWriter(task) as writer:
        for part in parts:
            if not part.continues:
                writer.cut()
            if not exports or exports[-1][1] is not context.labels:
                exports.append((task.stop, context.labels))
            for name, value in part.labels.items():
                labels.setdefault(name, {})[task.stop] = value
            for flag in (flag for flag in (TERMINALS, TRUNCATIONS) if flag not in fields):
                if part.columns[flag][:].any():
                    raise FormatError(f"{part.where} has {flag[0]}, and task {task.name!r} lacks that field")
            for block in blocks_of(part, fields):
                count = len(next(iter(block.values())))
                values = nest((places[path], rows) for path, rows in block.items())
                writer.add(values, count, is_shuffled=context.is_shuffled)
                advance(count)
    if task.stop != total:
        raise FormatError(f"{context.source.name} changed while it was read")
    for (start, exported), stop in zip(exports, [*(first for first, _ in exports[1:]), total], strict=True):
        if exported and context.derive_next_obs:
            context.note("the labels are left out, since the steps are not those that were exported")
            break
        for name, label in exported.items():
            is_taken = label.first_ids < stop - start  # With --rows, the later episodes are not.
            if is_taken.any():
                task.label(start + label.first_ids[is_taken], **{name: label.values[is_taken]})
    for name, own in labels.items():
        try:
            task.label(list(own), **{name: list(own.values())})
        except ArgumentError as error:
            context.skipped[name] = str(error)
