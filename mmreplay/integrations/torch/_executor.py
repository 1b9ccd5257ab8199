"""Executes a batch's plans on a device.

Everything that the device lacks goes there in one `TransferBatch`: whole values, frames, and the indices of
rows in a mirror. A mirror is a copy of a task's steps on the device (see `_mirror.py`). Each stored field
takes one of these routes:

- Whole: The host gathers the values, and sends them. Mutable fields always go this way.
- Variable length: The host gathers and pads ragged values, and sends them. Text stays on the host.
- `TableLookup`: The device takes rows from a table of the task's mirror. Only their indices are sent.
- `FrameLookup`: The device stacks a deduplicated field from its frames. The frames are in the mirror, or else
  each distinct one is sent once.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from mmreplay._sampling.executor import assemble, copy_converted, copy_rows, id_range, ring_rows
from mmreplay._sampling.plan import FieldRows, PlacedPlan, Plan
from mmreplay._sampling.steps import Frames, Steps
from mmreplay._schema.forms import array_to_batch
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch, Path, flatten_batch, nest
from mmreplay.integrations.torch._mirror import Mirror, MirrorCache, Resident, mirror_layout, wide_frames
from mmreplay.integrations.torch._transfer import (
    TORCH_DTYPES,
    ArrayInBlock,
    BlockSplitter,
    Dtype,
    Shape,
    TransferBatch,
    contiguous_strides,
    widest_word,
)

# Lookups cost calls to the device for each task. So if a batch is from more than a few tasks, and has fewer
# bytes than this for each, sending its values whole is faster.
_FEW_TASKS = 16
_BYTES_PER_TASK = 64 << 10

_INDEX_DTYPE = np.dtype(np.int64)

_TaskRows = tuple[FieldRows, Ids, int | Ids]
"""What one task gives to some arrays of a batch: (the fields, the steps' ids, their rows in the batch).

As in a `PlacedPlan`, the rows are either an array, or an integer that is the first of consecutive rows.
"""
_Output = tuple[Path, Array] | tuple[None, list[_TaskRows]]
"""Either (path, an array that the host has computed), or (None, the tasks' rows of some stored fields)."""


@dataclass
class TableLookup:
    """Gets some fields from the rows of one table of a mirror."""

    table: int  # Its index in `MirrorLayout.tables`.
    row_bytes: int
    paths: list[Path]
    columns: list[tuple[int, Shape, Dtype]]  # (offset in bytes, shape, dtype), for each path.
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
    dtype: Dtype
    stack: int
    # In a stack, a frame lies in this many contiguous runs, interleaved with the other frames. That is the
    # product of the axes before `stack_axis`.
    runs: int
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

    `resident` says which fields are mirrored. With False, only large deduplicated fields get lookups, and
    their frames are sent. With None there are no lookups at all, so even those fields are sent whole.
    """

    def __init__(self, rows: FieldRows, resident: Resident | None) -> None:
        self.lookups = [] if resident is None else _plan_lookups(rows, resident)
        self.needs_mirror = any(isinstance(item, TableLookup) or item.in_mirror for item in self.lookups)
        looked_up = {path for lookup in self.lookups for path in lookup.paths}
        sent = [path for path in rows.fields if path not in looked_up]
        whole = tuple(path for path in sent if rows.fields[path].form.has_fixed_shape)
        self.whole = FieldRows(rows.steps, whole)
        self.variable_length = FieldRows(rows.steps, tuple(path for path in sent if path not in whole))


def _plan_lookups(rows: FieldRows, resident: Resident) -> list[TableLookup | FrameLookup]:
    """Return a lookup for each mirrored table that has some of the fields, and each field kept as frames."""
    steps, fields = rows.steps, rows.fields
    layout = mirror_layout(steps, resident)
    lookups: list[TableLookup | FrameLookup] = []
    for number, table in enumerate(layout.tables):
        if paths := [path for path in fields if path in table.offsets]:
            columns = [(table.offsets[path], fields[path].shape, fields[path].dtype) for path in paths]
            lookups.append(TableLookup(number, table.row_bytes, paths, columns))
    for path, spec in fields.items():
        if frames := wide_frames(steps, path):
            runs = prod(spec.shape[: spec.stack_axis])
            in_mirror = path in layout.pools.get(frames.pool, ())
            lookups.append(FrameLookup([path], in_mirror, spec.shape, spec.dtype, spec.stack, runs, frames))
    return lookups


def _routes_for(rows: FieldRows, resident: Resident | None) -> FieldRoutes:
    """Return the routes of those fields. They are worked out once, and then cached on `rows`."""
    routes: FieldRoutes | None = rows.derived.get((FieldRoutes, resident))
    if routes is None:
        routes = rows.derived[FieldRoutes, resident] = FieldRoutes(rows, resident)
    if rows.gatherer_for is not None:  # This batch's mutable values were read when it was planned.
        routes = copy.copy(routes)
        routes.whole = routes.whole.through(rows.gatherer_for)
    return routes


class DeviceExecutor:
    """An `Executor` whose batches are tensors on a device. It is safe between threads and across `fork`."""

    def __init__(self, device: torch.device, resident: Resident) -> None:
        self._device = device
        self._resident = resident
        self._mirrors: dict[int, MirrorCache] = {}  # By process.

    def prepare(self, steps: Steps) -> None:
        """Allocate a task's mirror now, so that one which does not fit is refused before the first batch."""
        if self._resident and steps.fields:
            mirrors = self._own_mirrors()
            mirrors.use(mirrors.mirror_of, steps)

    def execute(self, plan: Plan) -> Batch:
        outputs: list[Any] = [
            (None, [(target, array, 0)]) if isinstance(target, FieldRows) else (target, array)
            for target, array in plan
        ]
        return self._make_batch(outputs, leading=None)

    def assemble(self, parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        # `stored` lists the batch's outputs in order. Stored fields have their tasks' rows there. A computed
        # array has an empty list under its path, which only keeps its place.
        stored: dict[Any, list[_TaskRows]] = {}
        computed: list[PlacedPlan] = []
        for plan, batch_rows in parts:
            computed.append(([], batch_rows))
            for target, array in plan:
                if isinstance(target, FieldRows):
                    stored.setdefault(target.key, []).append((target, array, batch_rows))
                else:
                    stored.setdefault(target, [])
                    computed[-1][0].append((target, array))
        arrays = flatten_batch(assemble(computed, leading, pad=False))
        outputs: list[_Output] = []
        for key, rows in stored.items():
            if not rows:
                outputs.append((key, arrays[key]))
            elif not any(path in arrays for path in rows[0][0].fields if rows[0][0].under is None):
                # A task that gives no rows may name a stored field where the others have computed its values.
                outputs.append((None, rows))
        return self._make_batch(outputs, leading)

    def _own_mirrors(self) -> MirrorCache:
        """Return this process's mirrors. A forked child makes its own."""
        lineage = system.lineage()
        mirrors = self._mirrors.get(lineage)
        return mirrors or self._mirrors.setdefault(lineage, MirrorCache(self._device, self._resident))

    def _make_batch(self, outputs: list[_Output], leading: Shape | None) -> Batch:
        """Make a batch from the mirrors if that is possible, and else send all of it.

        `leading` is the batch's leading axes. It is None for a single plan, whose ids have them already.
        """
        if self._resident:
            mirrors = self._own_mirrors()
            batch = mirrors.use(self._make_from_mirrors, outputs, leading, mirrors)
            if batch is not None:
                return batch
        routes = [None if path else _choose_routes(tasks, resident=False) for path, tasks in outputs]
        return _DeviceBatchBuilder(self._device, leading, {}).build(outputs, routes)

    def _make_from_mirrors(
        self, outputs: list[_Output], leading: Shape | None, mirrors: MirrorCache
    ) -> Batch | None:
        """Return the batch, or None if a mirror cannot hold its steps, as after a writer has evicted them."""
        routes = [None if path else _choose_routes(tasks, self._resident) for path, tasks in outputs]
        needed: dict[Steps, tuple[int, int]] = {}  # The range of ids that each task's mirror must hold.
        for (_, tasks), task_routes in zip(outputs, routes, strict=True):
            if task_routes and task_routes[0].needs_mirror:
                for rows, ids, _ in tasks:
                    steps = rows.steps
                    if steps.erased and steps.erased.contains(ids).any():
                        return None  # Reading them on the host gives the error.
                    lowest, highest = id_range(ids)
                    so_far = needed.get(steps, (lowest, highest))
                    needed[steps] = min(lowest, so_far[0]), max(highest, so_far[1])
        if any(steps.is_retired for steps in needed):
            return None
        used = {steps: mirrors.mirror_of(steps) for steps in needed}
        for steps, (lowest, highest) in needed.items():
            # The range is empty if the task gives the batch nothing but padding.
            first, last = (
                used[steps].ranks(np.array([lowest, highest])).tolist() if steps.erased else (lowest, highest)
            )
            if not (first < last and used[steps].cover(steps, first, last)):
                return None
        return _DeviceBatchBuilder(self._device, leading, used).build(outputs, routes)


def _choose_routes(tasks: Any, resident: Resident) -> list[FieldRoutes]:
    """Return the routes for each of the `_TaskRows`. They all have the same lookups, or else none has any."""
    first = tasks[0][0]
    if len(tasks) == 1:
        return [_routes_for(first, resident)]
    step_count = sum(ids.size for _, ids, _ in tasks)
    size_bytes = step_count * sum(spec.row_bytes for spec in first.fields.values())
    has_same_dtypes = all(rows.dtypes == first.dtypes for rows, _, _ in tasks)
    if has_same_dtypes and len(tasks) <= max(_FEW_TASKS, size_bytes // _BYTES_PER_TASK):
        routes = [_routes_for(rows, resident) for rows, _, _ in tasks]
        if all(each.lookups == routes[0].lookups for each in routes):
            return routes
    return [_routes_for(rows, resident=None) for rows, _, _ in tasks]


class _SentFrames:
    """The frames that a batch needs from one pool that is not mirrored. Each distinct frame is sent once.

    A pool is the frames that some deduplicated fields share, such as `obs` and `next_obs`.
    """

    number: int  # The number in the transfer of the table of frames, once that is reserved.

    def __init__(self, lookup: FrameLookup) -> None:
        self._lookup = lookup
        self._references: list[Ids] = []

    def request(self, transfer: TransferBatch, references: Ids) -> int:
        """Ask for some frames. Their rows in the table go into the transfer; return that array's number."""
        first = sum(map(len, self._references))
        self._references.append(references)

        def fill(out: Ids) -> None:
            out[:] = self._rows[first : first + len(out)]

        return transfer.reserve_internal((len(references),), _INDEX_DTYPE, fill)

    def reserve_table(self, transfer: TransferBatch) -> None:
        """Add the distinct frames to the transfer. Call this after the last `request`."""
        lookup = self._lookup
        distinct, self._rows = np.unique(np.concatenate(self._references), return_inverse=True)
        frame_bytes = prod(lookup.shape) * lookup.dtype.itemsize // lookup.stack
        word = widest_word(frame_bytes)
        shape = len(distinct), frame_bytes // word.itemsize
        self.number = transfer.reserve_internal(shape, word, partial(lookup.frames.gather, distinct))


class _DeviceBatchBuilder:
    """Makes one batch. It collects what must be sent, sends it, and does the lookups on the device."""

    def __init__(self, device: torch.device, leading: Shape | None, mirrors: dict[Steps, Mirror]) -> None:
        self._leading = leading
        self._mirrors = mirrors
        self._transfer = TransferBatch(device)
        # For each path, in the batch's order: its number in the transfer, a dict of those for a ragged field,
        # the array itself for text, or None for a field that is looked up.
        self._numbers: dict[Path, Any] = {}
        self._sent_frames: dict[tuple[Steps, str], _SentFrames] = {}  # By task and pool.
        # Each entry is (a lookup, the group that its fields go under, their leading axes, each task's result
        # from `_add_indices` for that lookup, the result of `_add_row_order`).
        self._lookups: list[tuple[Any, ...]] = []

    def build(self, outputs: list[Any], routes: list[Any]) -> Batch:
        """Return the batch. For each output that is not a computed array, `routes` has its tasks' routes."""
        for (path, content), task_routes in zip(outputs, routes, strict=True):
            if path:
                self._add_values(path, array_to_batch(path, content))
            else:
                self._add_fields(content, task_routes)
        for frames in self._sent_frames.values():
            frames.reserve_table(self._transfer)
        sent = self._transfer.send()
        tensors = {path: _resolve_number(number, sent) for path, number in self._numbers.items()}
        for lookup, group, shape, tables, order in self._lookups:
            parts = [
                (sent[table.number] if type(table) is _SentFrames else table).index_select(0, sent[index])
                for table, index in tables
            ]
            rows = torch.cat(parts) if len(parts) > 1 else parts[0]
            if order is not None:
                rows = rows.view(len(sent[order]), -1).index_select(0, sent[order]).view(rows.shape)
            for path, tensor in zip(lookup.paths, lookup.unpack(rows, shape), strict=True):
                tensors[group + path] = tensor
        return nest(tensors.items())

    def _add_values(self, path: Path, values: Any) -> None:
        """Add an array that the host has already to the transfer, or the dict of a padded ragged field."""
        if isinstance(values, dict):
            self._numbers[path] = {key: self._transfer.add(array) for key, array in values.items()}
        else:  # Text stays on the host.
            self._numbers[path] = values if values.dtype.kind == "T" else self._transfer.add(values)

    def _add_fields(self, tasks: list[_TaskRows], routes: list[FieldRoutes]) -> None:
        """Add stored fields to the transfer, or note their lookups. The first task's routes stand for all."""
        rows, ids, _ = tasks[0]
        first_routes = routes[0]
        shape = ids.shape if self._leading is None else self._leading + ids.shape[1:]
        group = () if rows.under is None else (rows.under,)
        for path in rows.fields:
            self._numbers[group + path] = None
        if fields := first_routes.whole.fields:
            specs = [(shape + spec.shape, spec.dtype) for spec in fields.values()]
            first = self._transfer.reserve(specs, partial(_gather, tasks, [each.whole for each in routes]))
            for number, path in enumerate(fields, first):
                self._numbers[group + path] = number
        if fields := first_routes.variable_length.fields:
            unpadded = [spec.form.empty(shape) for spec in fields.values()]
            _gather(tasks, [each.variable_length for each in routes], unpadded)
            for (path, spec), values in zip(fields.items(), unpadded, strict=True):
                self._add_values(group + path, spec.form.to_batch(values))
        if first_routes.lookups:
            order = self._add_row_order(tasks) if len(tasks) > 1 else None
            tables_by_task = [
                self._add_indices(rows.steps, ids, each)
                for (rows, ids, _), each in zip(tasks, routes, strict=True)
            ]
            for lookup, tables in zip(first_routes.lookups, zip(*tables_by_task, strict=True), strict=True):
                self._lookups.append((lookup, group, shape, tables, order))

    def _add_row_order(self, tasks: list[_TaskRows]) -> int | None:
        """Add to the transfer the permutation that puts the tasks' concatenated rows into the batch's order.

        Returns its number in the transfer, or None if the rows are in that order already.
        """
        batch_rows = np.concatenate(
            [np.arange(at, at + len(ids)) if isinstance(at, int) else at for _, ids, at in tasks]
        )
        in_order = np.arange(len(batch_rows))
        order = np.empty_like(batch_rows)
        order[batch_rows] = in_order
        return None if (order == in_order).all() else self._transfer.add(order, for_user=False)

    def _add_indices(self, steps: Steps, ids: Ids, routes: FieldRoutes) -> list[tuple[Any, int]]:
        """Add to the transfer the indices that one task's lookups need.

        Returns, for each lookup, (its table, the number in the transfer of the indices into that). The table
        is a tensor of the mirror, or a `_SentFrames`.
        """
        tables: list[tuple[Any, int]] = []
        step_index = None  # All tables that have a row for each step share one index.
        for lookup in routes.lookups:
            if isinstance(lookup, FrameLookup) and not lookup.in_mirror:
                frames = self._sent_frames.setdefault((steps, lookup.frames.pool), _SentFrames(lookup))
                tables.append((frames, frames.request(self._transfer, lookup.frames.references(ids).ravel())))
                continue
            mirror = self._mirrors[steps]
            write_step_rows = partial(ring_rows, mirror.ranks(ids), mirror.start, mirror.stop, mirror.size)
            if isinstance(lookup, TableLookup):
                if step_index is None:
                    step_index = self._transfer.reserve_internal((ids.size,), _INDEX_DTYPE, write_step_rows)
                tables.append((mirror.rows[lookup.table].table, step_index))
            else:
                step_rows = np.empty(ids.size, np.int64)
                write_step_rows(step_rows)
                ring = mirror.frames[lookup.frames.pool]
                frame_rows = ring.rows_for(lookup.paths[0], step_rows)
                tables.append((ring.table, self._transfer.add(frame_rows, for_user=False)))
        return tables


def _resolve_number(number: Any, sent: Sequence[torch.Tensor]) -> Any:
    """Return the tensor for a number in the transfer, or tensors for a dict of them. Other values stay."""
    if type(number) is int:
        return sent[number]
    return {key: sent[part] for key, part in number.items()} if isinstance(number, dict) else number


def _gather(tasks: Sequence[_TaskRows], fields: Sequence[FieldRows], arrays: list[Array]) -> None:
    """Copy each task's steps into its rows of the arrays. `fields` says, for each task, which to copy."""
    for (_, ids, batch_rows), rows in zip(tasks, fields, strict=True):
        if rows.dtypes == fields[0].dtypes:
            copy_rows(rows.gatherer, ids, arrays, batch_rows)
        else:
            copy_converted(rows, ids, arrays, batch_rows, fields[0])
