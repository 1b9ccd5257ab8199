"""The second pass over a source: copying its normalised segments into a task, with their labels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mmreplay._api import internal
from mmreplay._api.task import Task
from mmreplay._schema.fields import Field
from mmreplay._schema.labels import Label
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, squeezed
from mmreplay._util.trees import Path, format_path, nest
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import BLOCK_BYTES
from mmreplay.formats._containers.file_io import reading_as
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import TERMINALS, TRUNCATIONS

_MOST_VARIABLE_ROWS = 128  # The size of variable-length values is not known before they are read.


def read_segment(segment: Segment, fields: Mapping[Path, Field]) -> Iterator[dict[Path, Array]]:
    """Yield a segment's values for those fields, in blocks that take little memory."""
    rows = max(BLOCK_BYTES // sum(field.row_bytes for field in fields.values()), 1)
    if not all(field.form.has_fixed_shape for field in fields.values()):
        rows = min(rows, _MOST_VARIABLE_ROWS)
    columns = segment.columns
    for start in range(0, columns[TERMINALS].shape[0], rows):
        with reading_as(segment.where, "a data set"):
            block = {path: columns[path][start : start + rows] for path in fields if path in columns}
        yield block


def _path_in_task(path: Path, roles: Roles) -> Path:
    """Return the task's field for one of a source's. A task may have its own name for each role."""
    return (*roles.names.get(path[0], path[:1]), *path[1:])


def require_fields_fit(
    context: ImportContext, fields: Mapping[Path, Field], roles: Roles, task_name: str
) -> None:
    """Refuse a source's fields unless they match those of an existing task. The task may lack the flags."""
    where, stored = context.source.name, roles.fields
    filled: set[Path] = set()
    for source_path, field in fields.items():
        path = _path_in_task(source_path, roles)
        name = format_path(path)
        if path in filled:
            role = roles.locate(path)[0]
            remedy = f"if {path[0]} is its {role}, pass --map {path[0]}={role}" if role else "see --map"
            raise FormatError(f"two arrays in {where} would both be {name} in task {task_name!r}; {remedy}")
        filled.add(path)
        if path not in stored and path not in (TERMINALS, TRUNCATIONS):
            theirs = context.their_name("/".join(source_path))
            raise FormatError(
                f"task {task_name!r} has no {name}, which {where} has; to leave it out: --map {theirs}="
            )
        if path in stored and squeezed(field.shape) != squeezed(stored[path].shape):
            raise FormatError(
                f"{name} has the shape {field.shape} in {where}, and {stored[path].shape} in task "
                f"{task_name!r}"
            )
    for path, field in stored.items():
        if path not in filled and field.default is None:
            raise FormatError(f"{where} lacks {format_path(path)}, which task {task_name!r} has; see --map")


def store_segments(
    context: ImportContext,
    segments: Iterable[Segment],
    paths: Iterable[Path],
    task: Task,
    expected_steps: int,
    advance: Callable[[int], None],
) -> None:
    """Add one source's segments to an empty task.

    Of the source's `paths`, those that the task has are stored. `expected_steps` is what the first pass has
    counted. `advance` is called with the number of steps in each block.
    """
    roles = internal.steps_of(task).roles
    targets = {path: _path_in_task(path, roles) for path in paths}
    fields = {path: roles.fields[target] for path, target in targets.items() if target in roles.fields}
    segment_labels: dict[str, dict[int, Any]] = {}  # By name, and then by the first id of the episode.
    file_labels: list[tuple[int, dict[str, Label]]] = []  # Each exported file's first id, and its labels.
    with internal.BulkWriter(task) as writer:
        for segment in segments:
            if not segment.continues:
                writer.cut()
            if not file_labels or file_labels[-1][1] is not context.labels:
                file_labels.append((task.stop, context.labels))
            for name, value in segment.labels.items():
                segment_labels.setdefault(name, {})[task.stop] = value
            for flag in (TERMINALS, TRUNCATIONS):
                if flag not in fields and segment.columns[flag][:].any():
                    raise FormatError(
                        f"{segment.where} has {flag[0]}, and task {task.name!r} lacks that field"
                    )
            for block in read_segment(segment, fields):
                count = len(next(iter(block.values())))
                values = nest((targets[path], rows) for path, rows in block.items())
                writer.add(values, count, is_shuffled=context.is_shuffled)
                advance(count)
    if task.stop != expected_steps:
        raise FormatError(f"{context.source.name} changed while it was read")
    _restore_exported_labels(context, task, file_labels)
    for name, by_first_id in segment_labels.items():
        try:
            task.label(list(by_first_id), **{name: list(by_first_id.values())})
        except ArgumentError as error:
            context.skipped[name] = str(error)


def _restore_exported_labels(
    context: ImportContext, task: Task, file_labels: list[tuple[int, dict[str, Label]]]
) -> None:
    stops = [*(start for start, _ in file_labels[1:]), task.stop]
    for (start, labels), stop in zip(file_labels, stops, strict=True):
        if labels and context.derive_next_obs:
            context.note("the labels are left out, since the steps are not those that were exported")
            return
        for name, label in labels.items():
            is_stored = label.first_ids < stop - start  # With --rows, the later episodes are not.
            if is_stored.any():
                task.label(start + label.first_ids[is_stored], **{name: label.values[is_stored]})
