"""The two passes over a source's segments.

The first settles the fields, counts the episodes and checks both. The second copies the steps into a task.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmreplay._api import internal
from mmreplay._api.task import Task
from mmreplay._schema.element_names import names_by_path
from mmreplay._schema.fields import Field, is_image, with_inherited_names
from mmreplay._schema.labels import Label
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import BLOCK_BYTES, Array, squeezed
from mmreplay._util.trees import Path, format_path, nest
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import field_of
from mmreplay.formats._containers.file_io import reading_as
from mmreplay.formats._containers.image_files import KEEP
from mmreplay.formats._importing import checks
from mmreplay.formats._importing.readers import read_segments
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment, names_of_import
from mmreplay.formats._reading.names import TERMINALS, TRUNCATIONS
from mmreplay.formats._refusals import RefusalError, Remedy, leaving_out

# A block of variable-length values has at most this many rows, since their size is not known beforehand.
_MOST_VARIABLE_ROWS = 128


@dataclass
class SourceCounts:
    """The numbers of steps and of ended episodes in one source."""

    steps: int = 0
    episodes: int = 0
    terminated: int = 0
    one_step_episodes: int = 0
    open_steps: int = 0  # The length of the episode that the last segment has left unfinished.

    def add(self, segment: Segment) -> None:
        terminals = segment.columns[TERMINALS][:]
        stops = np.flatnonzero(terminals | segment.columns[TRUNCATIONS][:]) + 1
        edges = np.append(-self.open_steps if segment.continues else 0, stops)
        self.steps += len(terminals)
        self.episodes += len(stops)
        self.terminated += int(terminals.sum())
        self.one_step_episodes += int((np.diff(edges) == 1).sum())
        self.open_steps = len(terminals) - int(edges[-1])


class _RowType(NamedTuple):
    """The shape and dtype that hold every value of one array in a source."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class FirstPass:
    """Finds the fields that all segments of all sources have, in dtypes that hold all their values."""

    def __init__(self) -> None:
        self._row_types: dict[Path, _RowType] = {}
        # The field that each column's dtype carries, if the column holds text, ragged values or image files.
        self._declared: dict[Path, Field | None] = {}
        self._video_fields: set[Path] = set()
        self._element_names = names_of_import()

    def add_source(self, context: ImportContext) -> SourceCounts:
        """Go through one source's segments, and refuse the source if its episodes are implausible."""
        counts = SourceCounts()
        for segment in read_segments(context):
            self._merge_row_types(context, segment)
            counts.add(segment)
        self._video_fields |= context.video_fields
        self._element_names.add(context.element_names.by_path(), context.source.name)
        if not counts.steps:
            raise RefusalError(f"{context.source.name} holds no steps")
        checks.judge_jumps(context)
        checks.refuse_one_step_episodes(context, counts.one_step_episodes, counts.episodes)
        context.end_first_pass()
        return counts

    def _merge_row_types(self, context: ImportContext, segment: Segment) -> None:
        """Widen the dtypes for a segment, and leave out the fields that it lacks or has in another shape.

        Refuse the source if that would leave out all of a standard array, such as `obs`.
        """
        given = {path: _RowType(column.shape[1:], column.dtype) for path, column in segment.columns.items()}
        known = self._row_types = self._row_types or dict(given)
        for path in known | given:
            old, new = known.get(path), given.get(path)
            declared = field_of(segment.columns.get(path))
            known_field = self._declared.setdefault(path, declared)
            if declared and known_field and declared.shape == known_field.shape and None in declared.shape:
                dtype = np.result_type(declared.dtype, known_field.dtype)
                declared = known_field = self._declared[path] = Field(declared.shape, dtype)
            merged = _merge(old, new) if known_field == declared else None
            if merged:
                known[path] = merged
                continue
            theirs = segment.theirs.get(path) or context.their_name("/".join(path))
            if path[0] in names.CORE and not any(other[0] == path[0] and other != path for other in known):
                now, before = (getattr(each, "shape", None) for each in (declared or new, known_field or old))
                raise RefusalError(
                    f"{theirs} has the shape {now} in {segment.where}, but {before} before",
                    Remedy(f"If {theirs} varies in length", ragged=(theirs,)),
                    leaving_out(theirs),
                )
            known.pop(path, None)
            context.skipped.setdefault(theirs, "not alike in all episodes or files")

    def fields(self, context: ImportContext) -> dict[Path, Field]:
        """Return the fields for the sources so far. `obs` and `next_obs` get equal fields where they can."""
        types = dict(self._row_types)
        for path, obs_type in self._row_types.items():
            merged = _merge(obs_type, types.get(names.next_path(path))) if path[0] == "obs" else None
            if merged:
                types[path] = types[names.next_path(path)] = merged
        fields = {path: self._declared.get(path) or Field(*row_type) for path, row_type in types.items()}
        fields = {path: self._with_codec(context, path, fields) for path in fields}
        for path, field in fields.items():
            if element_names := self._element_names.for_field(path, field.shape):
                fields[path] = replace(field, names=element_names)
        return with_inherited_names(fields)

    def _with_codec(self, context: ImportContext, path: Path, fields: dict[Path, Field]) -> Field:
        """Give a field of images the codec that was asked for, and `dedupe` if `obs` and `next_obs` agree."""
        field = fields[path]
        codec = None if context.layout.codec == KEEP else context.layout.codec
        may_be_depth_map = field.dtype == np.uint16 and len(field.shape) > 1 and field.form.has_fixed_shape
        is_depth_map = may_be_depth_map and str(codec).startswith(("png", "jpeg"))
        if not (is_image(field) or is_depth_map or field.codec or path in self._video_fields):
            return field
        context.used.add("--codec")
        obs_path = ("obs", *path[1:])
        is_paired = fields.get(obs_path) == fields.get(names.next_path(obs_path)) == field
        field = replace(field, dedupe=is_paired and path[0] in ("obs", "next_obs"))
        is_video = (obs_path if path[0] == "next_obs" else path) in self._video_fields
        try:
            return replace(field, codec=field.codec or codec or ("jpeg" if is_video else None))
        except ArgumentError:
            context.note(f"{format_path(path)} is no image that {codec} can hold, so it has zstd")
            return replace(field, codec="zstd")


def _merge(first: _RowType | None, other: _RowType | None) -> _RowType | None:
    """Return a type that holds both, or None if one is missing or their shapes differ beyond axes of 1."""
    if first is None or other is None or squeezed(first.shape) != squeezed(other.shape):
        return None
    return _RowType(first.shape, np.result_type(first.dtype, other.dtype))


# The second pass


def read_blocks(segment: Segment, fields: Mapping[Path, Field]) -> Iterator[dict[Path, Array]]:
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
    """Return the path in the task of a source's field. A task may have its own name for each role."""
    return (*roles.names.get(path[0], path[:1]), *path[1:])


def require_fields_fit(
    context: ImportContext, fields: Mapping[Path, Field], roles: Roles, task_name: str
) -> None:
    """Refuse a source's fields unless they match a task's. It may lack flags, text and ragged fields."""
    where, stored = context.source.name, roles.fields
    filled: set[Path] = set()
    for source_path, field in fields.items():
        path = _path_in_task(source_path, roles)
        name = format_path(path)
        if path in filled:
            role = roles.locate(path)[0]
            cause = f"two arrays in {where} would both be {name} in task {task_name!r}"
            raise RefusalError(cause, Remedy(f"If {path[0]} is its {role}", map={path[0]: role or ""}))
        filled.add(path)
        if path not in stored and path not in (TERMINALS, TRUNCATIONS):
            theirs = context.their_name("/".join(source_path))
            if "/".join(source_path) in names.CORE or field.form.has_fixed_shape:
                raise RefusalError(
                    f"task {task_name!r} has no {name}, which {where} has", leaving_out(theirs)
                )
            context.skipped[theirs] = "the task has no such field"
        if path in stored and squeezed(field.shape) != squeezed(stored[path].shape):
            raise FormatError(
                f"{name} has the shape {field.shape} in {where}, and {stored[path].shape} in task "
                f"{task_name!r}"
            )
    for path, field in stored.items():
        if path not in filled and field.default is None:
            raise FormatError(f"{where} lacks {format_path(path)}, which task {task_name!r} has")


def require_names_fit(context: ImportContext, roles: Roles, task_name: str) -> list[Path]:
    """Refuse a source that names a vector's elements otherwise than the task does.

    Return the paths of the task's fields that have no names, although the source has some for them.
    """
    stored = names_by_path(roles.fields)
    given = {_path_in_task(path, roles): each for path, each in context.element_names.by_path().items()}
    known = names_of_import()
    known.add(stored, f"task {task_name!r}")
    known.add(given, context.source.name)
    return [path for path in given if path in roles.fields and path not in stored]


def store_segments(
    context: ImportContext,
    paths: Iterable[Path],
    task: Task,
    expected: SourceCounts,
    advance: Callable[[int], None],
) -> None:
    """Add one source's segments to an empty task.

    Of the source's `paths`, those that the task has are stored. `expected` is what the first pass has
    counted. `advance` is called with the number of steps in each block.
    """
    roles = internal.steps_of(task).roles
    require_names_fit(context, roles, task.name)  # The task may have got its fields since the first pass.
    targets = {path: _path_in_task(path, roles) for path in paths}
    fields = {path: roles.fields[target] for path, target in targets.items() if target in roles.fields}
    segment_labels: dict[str, dict[int, Any]] = {}  # By name, and then by the first id of the episode.
    file_labels: list[tuple[int, dict[str, Label]]] = []  # Each exported file's first id, and its labels.
    with internal.BulkWriter(task) as writer:
        for segment in read_segments(context):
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
            cuts, first = segment.cuts, 0
            for block in read_blocks(segment, fields):
                count = len(next(iter(block.values())))
                values = nest((targets[path], rows) for path, rows in block.items())
                writer.add(values, count, None if cuts is None else cuts[first : first + count])
                first += count
                advance(count)
    if task.stop != expected.steps:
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
    """Store the labels from our own exports. `file_labels` has each file's first id and its labels."""
    stops = [*(start for start, _ in file_labels[1:]), task.stop]
    for (start, labels), stop in zip(file_labels, stops, strict=True):
        if labels and context.layout.derive_next_obs:
            context.note("the labels are left out, since the steps are not those that were exported")
            return
        for name, label in labels.items():
            is_stored = label.first_ids < stop - start  # With --rows, the later episodes are not.
            if is_stored.any():
                task.label(start + label.first_ids[is_stored], **{name: label.values[is_stored]})
