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
from mmreplay.formats._conversion import checking, names
from mmreplay.formats._conversion.normalise import TERMINALS, TRUNCATIONS
from mmreplay.formats._conversion.reading import Part, Reading

_MOST_SHORT = 0.9


@dataclass
class Tally:
    steps: int = 0
    episodes: int = 0
    terminated: int = 0
    short: int = 0  # The episodes of one step.
    open_steps: int = 0

    def add(self, part: Part) -> None:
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

    def add(self, reading: Reading, parts: Iterator[Part]) -> Tally:
        tally = Tally()
        for part in parts:
            self._add_fields(reading, part)
            tally.add(part)
        self._lossy |= reading.lossy
        if unknown := reading.chosen_names.keys() - reading.seen:
            raise ArgumentError(
                f"--map names {min(unknown)!r}, but {reading.source.name} has {list(reading.mapping)}"
            )
        if not tally.steps:
            raise FormatError(f"{reading.source.name} holds no steps")
        checking.conclude(reading)
        _require_plausible(reading, tally)
        reading.say_figures()
        return tally

    def _add_fields(self, reading: Reading, part: Part) -> None:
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
                reading.skip(path, "not alike in all episodes or files")

    def fields(self, reading: Reading) -> dict[Path, Field]:
        kinds = dict(self._kinds)
        for path in [path for path in kinds if path[0] == "obs" and ("next_obs", *path[1:]) in kinds]:
            (shape, dtype), (next_shape, next_dtype) = (
                kinds[path],
                kinds[successor := ("next_obs", *path[1:])],
            )
            if squeezed(shape) == squeezed(next_shape):
                kinds[path] = kinds[successor] = (shape, np.result_type(dtype, next_dtype))
        fields = {path: self._special.get(path) or Field(*kind) for path, kind in kinds.items()}
        return {path: _packed(reading, path, fields, self._lossy) for path in fields}


def _require_plausible(reading: Reading, tally: Tally) -> None:
    flags = [name for name in names.FLAGS if name in reading.mapping.values()]
    is_settled = reading.is_export or reading.is_shuffled or reading.second_axis or reading.envs
    if (
        tally.short < max(_MOST_SHORT * tally.episodes, 3)
        or is_settled
        or any(map(reading.has_chosen, flags))
    ):
        return
    theirs = reading.theirs(flags[0]) if flags else "NAME"
    raise FormatError(
        f"{tally.short} of the {tally.episodes} episodes in {reading.source.name} would have one step. If "
        f"{theirs} is 1 - done, pass --map {theirs}=not_done; if it ends no episode, --map {theirs}=mark; "
        "if the arrays are (episodes, steps), --second-axis steps; and if the episodes are real, --envs 1"
    )


def _packed(reading: Reading, path: Path, fields: dict[Path, Field], lossy: set[Path]) -> Field:
    """With the codec that was asked for, if it is an image."""
    field, codec = fields[path], None if reading.codec == KEEP else reading.codec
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
        reading.note(f"{format_path(path)} is no image that {codec} can hold, so it has zstd")
        return replace(field, codec="zstd")
