"""Decides by which route each field of a batch reaches the device.

- Whole: The host gathers the values, and sends them. Mutable fields always go this way.
- Variable length: The host gathers and pads ragged values, and sends them. Text stays on the host.
- `TableLookup`: The device takes rows from a table of the task's mirror. Only their indices are sent.
- `FrameLookup`: The device stacks a deduplicated field from its frames. The frames are in the mirror, or else
  each distinct one is sent once.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from mmreplay._sampling.plan import FieldRows
from mmreplay._sampling.steps import Frames, Steps
from mmreplay._schema.fields import Field
from mmreplay._util.trees import Path
from mmreplay.integrations.torch._transfer import (
    TORCH_DTYPES,
    ArrayInBlock,
    BlockSplitter,
    Shape,
    contiguous_strides,
)

# A field whose values have at least this size gets a table to itself. If it is deduplicated, it is
# sent and mirrored as frames.
WIDE_BYTES = 1024
_ROW_ALIGNMENT = 16

Resident = bool | tuple[Path, ...]
"""Which fields are mirrored: all, none, or those under some paths."""


class TableLayout(NamedTuple):
    """How some fields lie side by side in the rows of one table of a mirror."""

    offsets: dict[Path, int]  # In bytes, from the start of a row.
    row_bytes: int


class MirrorLayout(NamedTuple):
    """What a task's mirror holds: tables with a row for each step, and fields that it keeps as frames."""

    tables: list[TableLayout]
    pools: dict[str, dict[Path, Frames]]  # The fields that share their frames, by the name of their pool.


def mirror_layout(steps: Steps, resident: Resident) -> MirrorLayout:
    """Lay out the mirror for those fields of a task.

    Mutable fields are left out, since nothing tells which of their rows another process has changed. Text and
    ragged fields are left out too. All narrow fields share one table, so that one lookup serves them all.
    """
    if isinstance(resident, bool):
        named = set(steps.fields if resident else ())
    else:
        named = {path for prefix in resident if prefix != ("ids",) for path in steps.paths_under(prefix)}
    layout = MirrorLayout(tables=[], pools={})
    narrow = []
    for path, own in steps.fields.items():
        if path not in named or own.mutable or not own.form.has_fixed_shape:
            continue
        if own.row_bytes < WIDE_BYTES:
            narrow.append(path)
        elif frames := steps.frames(path):
            layout.pools.setdefault(frames.pool, {})[path] = frames
        else:
            layout.tables.append(TableLayout({path: 0}, own.row_bytes))
    offsets, size = {}, 0
    # The widest dtypes come first, so that each field is aligned.
    for path in sorted(narrow, key=lambda path: (-steps.fields[path].dtype.itemsize, path)):
        offsets[path] = size
        size += steps.fields[path].row_bytes
    if offsets:
        layout.tables.append(TableLayout(offsets, size + -size % _ROW_ALIGNMENT))
    return layout


@dataclass
class TableLookup:
    """Gets some fields from the rows of one table of a mirror."""

    table: int  # Its index in `MirrorLayout.tables`.
    row_bytes: int
    paths: list[Path]
    columns: list[tuple[int, Shape, np.dtype[Any]]]  # (offset in bytes, shape, dtype), for each path.
    _last: tuple[Shape, BlockSplitter] | None = field(default=None, compare=False)

    def unpack(self, rows: torch.Tensor, leading: Shape) -> Sequence[torch.Tensor]:
        """Split rows that were taken from the table into a tensor for each path, with those leading axes."""
        last = self._last  # Most batches have the shape of the previous one, and can use its splitter.
        if last is None or last[0] != leading:
            arrays = []
            for offset, shape, dtype in self.columns:
                row_strides = contiguous_strides(leading, self.row_bytes // dtype.itemsize)
                strides = row_strides + contiguous_strides(shape)
                arrays.append(ArrayInBlock(dtype, leading + shape, strides, offset // dtype.itemsize))
            self._last = last = leading, BlockSplitter(arrays)
        return last[1].split(rows)


@dataclass
class FrameLookup:
    """Gets one deduplicated field by stacking its frames."""

    paths: list[Path]  # It has one path, in a list like that of a `TableLookup`.
    in_mirror: bool  # If the frames are not in the mirror, they are sent with the batch.
    shape: Shape
    dtype: np.dtype[Any]
    stack: int
    runs: int  # In a stack, a frame lies in this many runs of elements, interleaved with the other frames.
    frames: Frames = field(compare=False)

    def unpack(self, frames: torch.Tensor, leading: Shape) -> Sequence[torch.Tensor]:
        """Turn rows that hold one frame each into the field's tensor, with those leading axes."""
        values = frames.view(TORCH_DTYPES[self.dtype])
        if self.runs > 1:
            run = values.shape[1] // self.runs
            values = values.view(prod(leading), self.stack, self.runs, run).transpose(1, 2).contiguous()
        return [values.view(leading + self.shape)]


class FieldRoutes:
    """Sorts some fields of one task by their routes: into `lookups`, `whole` and `variable_length`.

    With `resident=None` there are no lookups at all, so even deduplicated fields are sent whole.
    """

    def __init__(self, steps: Steps, fields: dict[Path, Field], resident: Resident | None) -> None:
        self.lookups = (
            [] if resident is None else _plan_lookups(steps, fields, mirror_layout(steps, resident))
        )
        self.needs_mirror = any(isinstance(each, TableLookup) or each.in_mirror for each in self.lookups)
        looked_up = {path for lookup in self.lookups for path in lookup.paths}
        sent = {path: own.form.has_fixed_shape for path, own in fields.items() if path not in looked_up}
        self.whole = FieldRows(steps, tuple(path for path, is_fixed in sent.items() if is_fixed))
        self.variable_length = FieldRows(
            steps, tuple(path for path, is_fixed in sent.items() if not is_fixed)
        )


def _plan_lookups(
    steps: Steps, fields: dict[Path, Field], layout: MirrorLayout
) -> list[TableLookup | FrameLookup]:
    lookups: list[TableLookup | FrameLookup] = []
    for number, table in enumerate(layout.tables):
        if paths := [path for path in fields if path in table.offsets]:
            columns = [(table.offsets[path], fields[path].shape, fields[path].dtype) for path in paths]
            lookups.append(TableLookup(number, table.row_bytes, paths, columns))
    for path, own in fields.items():
        frames = steps.frames(path) if own.row_bytes >= WIDE_BYTES else None
        if frames:
            runs = prod(own.shape[: own.stack_axis])
            in_mirror = path in layout.pools.get(frames.pool, ())
            lookups.append(FrameLookup([path], in_mirror, own.shape, own.dtype, own.stack, runs, frames))
    return lookups


def routes_for(rows: FieldRows, resident: Resident | None) -> FieldRoutes:
    """Return the routes of those fields. They are worked out once, and then cached on `rows`."""
    routes: FieldRoutes | None = rows.derived.get((FieldRoutes, resident))
    if routes is None:
        routes = rows.derived[FieldRoutes, resident] = FieldRoutes(rows.steps, rows.fields, resident)
    if rows.gatherer_for is not None:  # This batch's mutable values were read when it was planned.
        routes = copy.copy(routes)
        routes.whole = routes.whole.through(rows.gatherer_for)
    return routes
