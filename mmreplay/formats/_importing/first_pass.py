"""The first pass over an import's sources: it settles the fields, counts the episodes, and checks both."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmreplay._schema.fields import Field, is_image
from mmreplay._util.arrays import squeezed
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import field_of
from mmreplay.formats._containers.images import KEEP
from mmreplay.formats._importing.order_check import judge_jumps_in_fixed_order
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import TERMINALS, TRUNCATIONS

_MOST_ONE_STEP_SHARE = 0.9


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
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class FirstPass:
    """Finds the fields that all segments of all sources have, in dtypes that hold all their values."""

    def __init__(self) -> None:
        self._row_types: dict[Path, _RowType] = {}
        # The field that a column names, if it holds text, ragged values or image files.
        self._declared: dict[Path, Field | None] = {}
        self._video_fields: set[Path] = set()

    def add_source(self, context: ImportContext, segments: Iterable[Segment]) -> SourceCounts:
        """Go through one source's segments, and refuse the source if its episodes are implausible."""
        counts = SourceCounts()
        for segment in segments:
            self._merge_row_types(context, segment)
            counts.add(segment)
        self._video_fields |= context.video_fields
        if unknown := context.chosen_names.keys() - context.seen_names:
            raise ArgumentError(
                f"--map names {min(unknown)!r}, but {context.source.name} has {list(context.mapping)}"
            )
        if not counts.steps:
            raise FormatError(f"{context.source.name} holds no steps")
        judge_jumps_in_fixed_order(context)
        _refuse_one_step_episodes(context, counts)
        context.end_first_pass()
        return counts

    def _merge_row_types(self, context: ImportContext, segment: Segment) -> None:
        """Widen the dtypes for a segment, and leave out the fields that it lacks or has in another shape."""
        given = {path: _RowType(column.shape[1:], column.dtype) for path, column in segment.columns.items()}
        known = self._row_types = self._row_types or dict(given)
        for path in known | given:
            old, new = known.get(path), given.get(path)
            declared = field_of(segment.columns.get(path))
            is_declared_alike = self._declared.setdefault(path, declared) == declared
            if old and new and is_declared_alike and (merged := _merge(old, new)):
                known[path] = merged
            elif path[0] in names.CORE and not any(other[0] == path[0] and other != path for other in known):
                raise FormatError(
                    f"{format_path(path)} has the shape {new and new.shape} in {segment.where}, but "
                    f"{old and old.shape} before"
                )
            else:
                known.pop(path, None)
                context.skip(path, "not alike in all episodes or files")

    def fields(self, context: ImportContext) -> dict[Path, Field]:
        """Return the fields for the sources so far. `obs` and `next_obs` get the same one where they can."""
        types = dict(self._row_types)
        for path, obs_type in self._row_types.items():
            next_type = types.get(names.next_path(path)) if path[0] == "obs" else None
            if next_type and (merged := _merge(obs_type, next_type)):
                types[path] = types[names.next_path(path)] = merged
        fields = {path: self._declared.get(path) or Field(*row_type) for path, row_type in types.items()}
        return {path: self._with_codec(context, path, fields) for path in fields}

    def _with_codec(self, context: ImportContext, path: Path, fields: dict[Path, Field]) -> Field:
        """Give a field of images the codec that was asked for, and `dedupe` if `obs` and `next_obs` agree."""
        field = fields[path]
        codec = None if context.codec == KEEP else context.codec
        may_be_depth_map = field.dtype == np.uint16 and len(field.shape) > 1 and field.form.has_fixed_shape
        is_depth_map = may_be_depth_map and str(codec).startswith(("png", "jpeg"))
        if not (is_image(field) or is_depth_map or field.codec or path in self._video_fields):
            return field
        obs_path = ("obs", *path[1:])
        is_paired = fields.get(obs_path) == fields.get(names.next_path(obs_path)) == field
        field = replace(field, dedupe=is_paired and path[0] in ("obs", "next_obs"))
        is_video = (obs_path if path[0] == "next_obs" else path) in self._video_fields
        try:
            return replace(field, codec=field.codec or codec or ("jpeg" if is_video else None))
        except ArgumentError:
            context.note(f"{format_path(path)} is no image that {codec} can hold, so it has zstd")
            return replace(field, codec="zstd")


def _merge(first: _RowType, other: _RowType) -> _RowType | None:
    """Return a type that holds both, or None if their shapes differ by more than axes of size 1."""
    if squeezed(first.shape) != squeezed(other.shape):
        return None
    return _RowType(first.shape, np.result_type(first.dtype, other.dtype))


def _refuse_one_step_episodes(context: ImportContext, counts: SourceCounts) -> None:
    """Refuse a source in which nearly all episodes have one step, unless the user has said how to read it."""
    if counts.one_step_episodes < max(_MOST_ONE_STEP_SHARE * counts.episodes, 3):
        return
    flags = [name for name in names.FLAGS if name in context.mapping.values()]
    is_layout_known = context.is_export or context.is_shuffled or context.second_axis or context.envs
    if is_layout_known or any(map(context.has_chosen, flags)):
        return
    theirs = context.their_name(flags[0]) if flags else "NAME"
    raise FormatError(
        f"{counts.one_step_episodes} of the {counts.episodes} episodes in {context.source.name} would have "
        f"one step. If {theirs} is 1 - done, pass --map {theirs}=not_done; if it ends no episode, --map "
        f"{theirs}=mark; if the arrays are (episodes, steps), --second-axis steps; and if the episodes are "
        "real, --envs 1"
    )
