"""The first pass over a source: its fields and episodes, and whether those are plausible."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field, is_image
from mmreplay._util.arrays import squeezed
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import field_of
from mmreplay.formats._containers.images import KEEP
from mmreplay.formats._importing import order_check
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import TERMINALS, TRUNCATIONS

_MOST_SHORT = 0.9


@dataclass
class Tally:
    steps: int = 0
    episodes: int = 0
    terminated: int = 0
    short: int = 0  # The episodes of one step.
    open_steps: int = 0

    def add(self, part: Segment) -> None:
        terminals = part.columns[TERMINALS][:]
        stops = np.flatnonzero(terminals | part.columns[TRUNCATIONS][:]) + 1
        before = self.open_steps * part.continues
        self.steps += len(terminals)
        self.episodes += len(stops)
        self.terminated += int(terminals.sum())
        self.short += int((np.diff(stops, prepend=-before) == 1).sum())
        self.open_steps = len(terminals) - int(stops[-1] if len(stops) else -before)


@dataclass
class Survey:
    """Of all sources of one import: the fields that all parts have, in dtypes that hold them all."""

    _kinds: dict[Path, tuple[tuple[int, ...], np.dtype[Any]]] = field(default_factory=dict)
    _special: dict[Path, Field | None] = field(default_factory=dict)
    _lossy: set[Path] = field(default_factory=set)

    def add(self, context: ImportContext, parts: Iterator[Segment]) -> Tally:
        tally = Tally()
        for part in parts:
            self._add_fields(context, part)
            tally.add(part)
        self._lossy |= context.video_fields
        if unknown := context.chosen_names.keys() - context.seen:
            raise ArgumentError(
                f"--map names {min(unknown)!r}, but {context.source.name} has {list(context.mapping)}"
            )
        if not tally.steps:
            raise FormatError(f"{context.source.name} holds no steps")
        order_check.conclude(context)
        _require_plausible(context, tally)
        context.say_figures()
        return tally

    def _add_fields(self, context: ImportContext, part: Segment) -> None:
        kinds = self._kinds = self._kinds or {
            path: (c.shape[1:], c.dtype) for path, c in part.columns.items()
        }
        for path in {**kinds, **part.columns}:
            known, column = kinds.get(path), part.columns.get(path)
            is_alike = self._special.setdefault(path, field_of(column)) == field_of(column)
            if known and column is not None and is_alike and squeezed(known[0]) == squeezed(column.shape[1:]):
                kinds[path] = (known[0], np.result_type(known[1], column.dtype))
            elif path[0] in names.CORE and not any(p[0] == path[0] and p != path for p in kinds):
                shapes = (known and known[0], None if column is None else column.shape[1:])
                raise FormatError(
                    f"{format_path(path)} has the shape {shapes[1]} in {part.where}, but {shapes[0]} before"
                )
            else:
                kinds.pop(path, None)
                context.skip(path, "not alike in all episodes or files")

    def fields(self, context: ImportContext) -> dict[Path, Field]:
        kinds = dict(self._kinds)
        for path in [path for path in kinds if path[0] == "obs" and ("next_obs", *path[1:]) in kinds]:
            (shape, dtype), (next_shape, next_dtype) = (
                kinds[path],
                kinds[successor := ("next_obs", *path[1:])],
            )
            if squeezed(shape) == squeezed(next_shape):
                kinds[path] = kinds[successor] = (shape, np.result_type(dtype, next_dtype))
        fields = {path: self._special.get(path) or Field(*kind) for path, kind in kinds.items()}
        return {path: _packed(context, path, fields, self._lossy) for path in fields}


def _require_plausible(context: ImportContext, tally: Tally) -> None:
    flags = [name for name in names.FLAGS if name in context.mapping.values()]
    is_settled = context.is_export or context.is_shuffled or context.second_axis or context.envs
    if (
        tally.short < max(_MOST_SHORT * tally.episodes, 3)
        or is_settled
        or any(map(context.has_chosen, flags))
    ):
        return
    theirs = context.their_name(flags[0]) if flags else "NAME"
    raise FormatError(
        f"{tally.short} of the {tally.episodes} episodes in {context.source.name} would have one step. If "
        f"{theirs} is 1 - done, pass --map {theirs}=not_done; if it ends no episode, --map {theirs}=mark; "
        "if the arrays are (episodes, steps), --second-axis steps; and if the episodes are real, --envs 1"
    )


def _packed(context: ImportContext, path: Path, fields: dict[Path, Field], lossy: set[Path]) -> Field:
    """With the codec that was asked for, if it is an image."""
    field, codec = fields[path], None if context.codec == KEEP else context.codec
    is_depth = (
        str(codec).startswith(("png", "jpeg"))
        and field.dtype == np.uint16
        and len(field.shape) > 1
        and field.form.has_fixed_shape
    )
    if not (is_image(field) or is_depth or field.codec or path in lossy):
        return field
    paired = fields.get(("obs", *path[1:])) == fields.get(("next_obs", *path[1:])) == field
    field = replace(field, dedupe=paired and path[0] in ("obs", "next_obs"))
    is_video = ("obs", *path[1:]) in lossy if path[0] == "next_obs" else path in lossy
    try:
        return replace(field, codec=field.codec or codec or ("jpeg" if is_video else None))
    except ArgumentError:
        context.note(f"{format_path(path)} is no image that {codec} can hold, so it has zstd")
        return replace(field, codec="zstd")
