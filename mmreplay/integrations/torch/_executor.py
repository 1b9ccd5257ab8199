"""Carrying plans out on a device.

All that the device lacks goes there in one cargo: values, frames, and the numbers of rows in a mirror.

Each field of a plan takes a route: whole, as frames, or from a mirror. A mirror is a ring in which step `id`
lies in row `id % size`. Since steps never change, it only has to catch up, and does so when a plan names a
step that it lacks. Narrow fields share one table, so that one gather serves them all.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mmreplay._sampling.executor import assemble, copy_converted, copy_rows, extent, ring_places
from mmreplay._sampling.plan import FieldRows, PlacedPlan, Plan
from mmreplay._sampling.steps import Steps
from mmreplay._schema.forms import array_to_batch
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch, Path, flatten_batch, nest
from mmreplay.integrations.torch._cuts import Shape, word_for
from mmreplay.integrations.torch._mirror import Mirror, Mirrors
from mmreplay.integrations.torch._routes import Resident, Route, Stacking, Unpacking, route_of
from mmreplay.integrations.torch._transfer import TransferBatch

# Each task costs calls to the device. Among many, those with fewer bytes than this are sent faster.
_FEW_TASKS = 16
_BYTES_A_TASK = 64 << 10

_Share = tuple[FieldRows, Ids, int | Ids]
"""One task's rows of some arrays of a batch, and their places."""
_Entry = tuple[Path, Array] | tuple[None, list[_Share]]
"""An array that was computed, or some that are to be copied."""


class DeviceExecutor:
    """Safe between threads and across `fork`."""

    def __init__(self, device: torch.device, resident: Resident) -> None:
        self._device, self._resident = device, resident
        self._mirrors: dict[int, Mirrors] = {}  # By process.

    def prepare(self, steps: Steps) -> None:
        """Make room for a task's mirror now."""
        if self._resident and steps.fields:
            (mirrors := self._own_mirrors()).use(mirrors.of, steps)

    def execute(self, plan: Plan) -> Batch:
        entries: list[Any] = [
            (None, [(target, array, 0)]) if isinstance(target, FieldRows) else (target, array)
            for target, array in plan
        ]
        return self._deliver(entries, None)

    def assemble(self, parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        found: dict[Any, list[_Share]] = {}  # Without shares: the path of a computed array.
        computed: list[PlacedPlan] = []
        for plan, places in parts:
            computed.append(([], places))
            for target, array in plan:
                if isinstance(target, FieldRows):
                    found.setdefault(target.key, []).append((target, array, places))
                else:
                    found.setdefault(target, [])
                    computed[-1][0].append((target, array))
        arrays = flatten_batch(assemble(computed, leading, finish=False))
        return self._deliver(
            [(None, shares) if shares else (key, arrays[key]) for key, shares in found.items()], leading
        )

    def _own_mirrors(self) -> Mirrors:
        lineage = system.lineage()
        return self._mirrors.get(lineage) or self._mirrors.setdefault(
            lineage, Mirrors(self._device, self._resident)
        )

    def _deliver(self, entries: list[_Entry], leading: Shape | None) -> Batch:
        if self._resident:
            mirrors = self._own_mirrors()
            if (batch := mirrors.use(self._from_mirrors, entries, leading, mirrors)) is not None:
                return batch
        routes = [None if path else _routes(content, False) for path, content in entries]
        return _Delivery(self._device, leading, {}).make(entries, routes)

    def _from_mirrors(self, entries: list[_Entry], leading: Shape | None, mirrors: Mirrors) -> Batch | None:
        """None if a writer has outrun the plan."""
        routes = [None if path else _routes(content, self._resident) for path, content in entries]
        ranges: dict[Steps, tuple[int, int]] = {}
        for (_, shares), own in zip(entries, routes, strict=True):
            for rows, ids, _ in shares if own and own[0].needs_mirror else ():
                lowest, highest = extent(ids)
                known = ranges.get(steps := rows.steps, (lowest, highest))
                ranges[steps] = min(lowest, known[0]), max(highest, known[1])
        if any(steps.is_retired for steps in ranges):
            return None
        used = {steps: mirrors.of(steps) for steps in ranges}
        for steps, (lowest, highest) in ranges.items():
            if not (lowest < highest and used[steps].cover(steps, lowest, highest)):
                return None
        return _Delivery(self._device, leading, used).make(entries, routes)


def _routes(shares: Any, resident: Resident) -> list[Route]:
    """One for each share, all alike."""
    if len(shares) == 1:
        return [route_of(shares[0][0], resident)]
    size_bytes = sum(ids.size for _, ids, _ in shares) * sum(
        f.row_bytes for f in shares[0][0].fields.values()
    )
    is_alike = all(rows.dtypes == shares[0][0].dtypes for rows, _, _ in shares)
    if is_alike and len(shares) <= max(_FEW_TASKS, size_bytes // _BYTES_A_TASK):
        routes = [route_of(rows, resident) for rows, _, _ in shares]
        if all(route.lookups == routes[0].lookups for route in routes):
            return routes
    return [route_of(rows, None) for rows, _, _ in shares]


class _Pool:
    """The frames that a batch needs from one array. Each travels once."""

    def __init__(self, stacking: Stacking) -> None:
        self._stacking = stacking
        self._references: list[Ids] = []

    def want(self, cargo: TransferBatch, references: Ids) -> int:
        """Returns the number in the cargo of their rows in the pool."""
        first = sum(map(len, self._references))
        self._references.append(references)
        return _book_index(
            cargo, len(references), lambda out: np.copyto(out, self._rows[first : first + len(out)])
        )

    def book(self, cargo: TransferBatch) -> None:
        numbers, self._rows = np.unique(np.concatenate(self._references), return_inverse=True)
        word = word_for(frame_bytes := self._stacking.frame_bytes)
        form = (len(numbers), frame_bytes // word.itemsize), word
        gather = self._stacking.frames.gather
        self.number = cargo.book([form], lambda arrays: gather(numbers, arrays[0]), False)


def _book_index(cargo: TransferBatch, count: int, fill: Callable[[Ids], object]) -> int:
    return cargo.book([((count,), _INDEX)], lambda arrays: fill(arrays[0]), False)


_INDEX = np.dtype(np.int64)


class _Delivery:
    """One batch."""

    def __init__(self, device: torch.device, leading: Shape | None, mirrors: dict[Steps, Mirror]) -> None:
        self._leading, self._mirrors = leading, mirrors
        self._cargo = TransferBatch(device)
        self._numbers: dict[Path, Any] = {}  # In the batch's order. None for what is looked up.
        self._pools: dict[tuple[Steps, str], _Pool] = {}
        self._lookups: list[tuple[Any, ...]] = []

    def make(self, entries: list[Any], routes: list[Any]) -> Batch:
        for (path, content), own in zip(entries, routes, strict=True):
            if path:
                self._put(path, array_to_batch(path, content))
            else:
                self._book(content, own)
        for pool in self._pools.values():
            pool.book(self._cargo)
        sent = self._cargo.send()
        tensors = {path: _arrived(number, sent) for path, number in self._numbers.items()}
        for lookup, group, shape, sources, order in self._lookups:
            parts = [
                (sent[table.number] if type(table) is _Pool else table).index_select(0, sent[index])
                for table, index in sources
            ]
            rows = torch.cat(parts) if len(parts) > 1 else parts[0]
            if order is not None:
                rows = rows.view(len(sent[order]), -1).index_select(0, sent[order]).view(rows.shape)
            for path, tensor in zip(lookup.paths, lookup.cut(rows, shape), strict=True):
                tensors[group + path] = tensor
        return nest(tensors.items())

    def _put(self, path: Path, values: Any) -> None:
        """Text stays on the host."""
        if isinstance(values, dict):
            self._numbers[path] = {key: self._cargo.put(array) for key, array in values.items()}
        else:
            self._numbers[path] = values if values.dtype.kind == "T" else self._cargo.put(values)

    def _book(self, shares: list[_Share], routes: list[Route]) -> None:
        (rows, ids, _), route = shares[0], routes[0]
        shape = ids.shape if self._leading is None else self._leading + ids.shape[1:]
        group = () if rows.under is None else (rows.under,)
        for path in rows.fields:
            self._numbers[group + path] = None
        if fields := route.whole.fields:
            forms = [(shape + field.shape, field.dtype) for field in fields.values()]
            first = self._cargo.book(forms, partial(_gather, shares, [own.whole for own in routes]))
            for number, path in enumerate(fields, first):
                self._numbers[group + path] = number
        if fields := route.varied.fields:
            cells = [field.form.empty(shape) for field in fields.values()]
            _gather(shares, [own.varied for own in routes], cells)
            for (path, field), own_cells in zip(fields.items(), cells, strict=True):
                self._put(group + path, field.form.to_batch(own_cells))
        if route.lookups:
            order = self._order(shares) if len(shares) > 1 else None
            sources = [
                self._sources(rows.steps, ids, own)
                for (rows, ids, _), own in zip(shares, routes, strict=True)
            ]
            for lookup, own_sources in zip(route.lookups, zip(*sources, strict=True), strict=True):
                self._lookups.append((lookup, group, shape, own_sources, order))

    def _order(self, shares: list[_Share]) -> int | None:
        """In the cargo: which of the shares' rows each of the batch's is. None if they are in order."""
        places = np.concatenate(
            [np.arange(at, at + len(ids)) if isinstance(at, int) else at for _, ids, at in shares]
        )
        order = np.empty_like(places)
        order[places] = counted = np.arange(len(places))
        return None if (order == counted).all() else self._cargo.put(order, False)

    def _sources(self, steps: Steps, ids: Ids, route: Route) -> list[tuple[Any, int]]:
        """For each lookup: (a table, the number in the cargo of the rows to take from it)."""
        sources: list[tuple[Any, int]] = []
        index = None
        for lookup in route.lookups:
            if isinstance(lookup, Stacking) and lookup.origin == "cargo":
                pool = self._pools.setdefault((steps, lookup.frames.pool), _Pool(lookup))
                sources.append((pool, pool.want(self._cargo, lookup.frames.references(ids).ravel())))
                continue
            mirror = self._mirrors[steps]
            place = partial(ring_places, ids, mirror.start, mirror.stop, mirror.size)
            if isinstance(lookup, Unpacking):
                index = _book_index(self._cargo, ids.size, place) if index is None else index
                sources.append((mirror.rows[lookup.table].table, index))
            else:
                place(places := np.empty(ids.size, np.int64))
                ring = mirror.frames[lookup.frames.pool]
                sources.append((ring.table, self._cargo.put(ring.rows_for(lookup.paths[0], places), False)))
        return sources


def _arrived(number: Any, sent: Sequence[torch.Tensor]) -> Any:
    if type(number) is int:
        return sent[number]
    return {key: sent[own] for key, own in number.items()} if isinstance(number, dict) else number


def _gather(shares: Sequence[_Share], each: Sequence[FieldRows], arrays: list[Array]) -> None:
    """`each` is some of each share's fields."""
    for (_, ids, places), rows in zip(shares, each, strict=True):
        if rows.dtypes == each[0].dtypes:
            copy_rows(rows.gatherer, ids, arrays, places)
        else:
            copy_converted(rows, ids, arrays, places, each[0])
