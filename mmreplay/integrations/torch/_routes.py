"""By which way each field reaches the device: whole, as frames that are stacked there, or from a mirror."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from mmreplay._sampling.plan import FieldRows
from mmreplay._sampling.steps import Frames, Steps
from mmreplay._schema.fields import Field
from mmreplay._util.trees import Path
from mmreplay.integrations.torch._cuts import DTYPES, Cutter, Piece, Shape, strides_of

# From this size on, a field has a table to itself, and a frame is worth finding again in a batch.
WIDE_BYTES = 1024
_ROW_ALIGNMENT = 16

Resident = bool | tuple[Path, ...]
"""All fields, none, or those under some names."""


class Packing(NamedTuple):
    """Fields side by side in the rows of one table."""

    offsets: dict[Path, int]
    row_bytes: int


class Contents(NamedTuple):
    """Those of a task's mirror."""

    tables: list[Packing]
    stacks: list[Path]


def contents_of(steps: Steps, resident: Resident) -> Contents:
    """A mutable field is in no mirror: nothing tells which of its rows another process has changed.

    Nor is text, or a ragged one.
    """
    if isinstance(resident, bool):
        named = set(steps.fields if resident else ())
    else:
        named = {path for prefix in resident if prefix != ("ids",) for path in steps.paths_under(prefix)}
    fields = {
        p: f for p, f in steps.fields.items() if p in named and not f.mutable and f.form.has_fixed_shape
    }
    stacks = [path for path in fields if _frames(steps, path)]
    wide = [path for path in fields if path not in stacks and fields[path].row_bytes >= WIDE_BYTES]
    tables = [Packing({path: 0}, fields[path].row_bytes) for path in wide]
    offsets, size = {}, 0
    for path in sorted(
        fields.keys() - {*stacks, *wide}, key=lambda path: (-fields[path].dtype.itemsize, path)
    ):
        offsets[path], size = size, size + fields[path].row_bytes
    if offsets:
        tables.append(Packing(offsets, -(-size // _ROW_ALIGNMENT) * _ROW_ALIGNMENT))
    return Contents(tables, stacks)


def _frames(steps: Steps, path: Path) -> Frames | None:
    return steps.frames(path) if steps.fields[path].row_bytes >= WIDE_BYTES else None


@dataclass
class Unpacking:
    """Some fields out of rows of a mirror's table."""

    table: int
    row_bytes: int
    paths: list[Path]
    places: list[tuple[int, Shape, np.dtype[Any]]]
    _last: tuple[Shape, Cutter] | None = field(default=None, compare=False)

    def cut(self, rows: torch.Tensor, leading: Shape) -> Sequence[torch.Tensor]:
        if (last := self._last) is None or last[0] != leading:
            pieces = (
                Piece(
                    dtype,
                    leading + shape,
                    strides_of(leading, self.row_bytes // dtype.itemsize) + strides_of(shape),
                    offset // dtype.itemsize,
                )
                for offset, shape, dtype in self.places
            )
            self._last = last = leading, Cutter(pieces)
        return last[1].cut(rows)


@dataclass
class Stacking:
    """One field out of its frames, which lie one after the other."""

    paths: list[Path]
    origin: Literal["mirror", "cargo"]
    shape: Shape
    dtype: np.dtype[Any]
    stack: int
    runs: int  # Of elements, in which a frame lies in its stack.
    frames: Frames = field(compare=False)

    @property
    def frame_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize // self.stack

    def cut(self, frames: torch.Tensor, leading: Shape) -> Sequence[torch.Tensor]:
        values = frames.view(DTYPES[self.dtype])
        if self.runs > 1:
            run = values.shape[1] // self.runs
            values = values.view(prod(leading), self.stack, self.runs, run).transpose(1, 2).contiguous()
        return [values.view(leading + self.shape)]


class Route:
    """For some rows of one task. With `resident` None, every field is sent whole."""

    def __init__(self, steps: Steps, fields: dict[Path, Field], resident: Resident | None) -> None:
        self.lookups: list[Unpacking | Stacking] = []
        contents = contents_of(steps, resident or False)
        for number, packing in enumerate(contents.tables):
            if paths := [path for path in fields if path in packing.offsets]:
                places = [(packing.offsets[p], fields[p].shape, fields[p].dtype) for p in paths]
                self.lookups.append(Unpacking(number, packing.row_bytes, paths, places))
        for path, own in fields.items() if resident is not None else ():
            if frames := _frames(steps, path):
                origin: Any = "mirror" if path in contents.stacks else "cargo"
                runs = prod(own.shape[: own.stack_axis])
                self.lookups.append(Stacking([path], origin, own.shape, own.dtype, own.stack, runs, frames))
        looked_up = {path for lookup in self.lookups for path in lookup.paths}
        self.whole = FieldRows(
            steps, tuple(p for p, own in fields.items() if p not in looked_up and own.form.has_fixed_shape)
        )
        self.varied = FieldRows(
            steps, tuple(path for path, own in fields.items() if not own.form.has_fixed_shape)
        )
        self.needs_mirror = any(
            isinstance(each, Unpacking) or each.origin == "mirror" for each in self.lookups
        )


def route_of(rows: FieldRows, resident: Resident | None) -> Route:
    if (route := rows.derived.get((Route, resident))) is None:
        route = rows.derived[Route, resident] = Route(rows.steps, rows.fields, resident)
    if rows.gatherer_for is not None:  # Mutable fields are always sent whole.
        route = copy.copy(route)
        route.whole = route.whole.through(rows.gatherer_for)
    return route
