"""Making a batch: a pick chooses slots from some tasks, and a view builds the rows round them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay._base.arguments import Batch, Ids
from mmreplay._base.retries import Moved
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.misreadings import ROLES, misreadings
from mmreplay._fields.unpacking import Gatherer
from mmreplay._kernel import core
from mmreplay._sampling.columns import Columns, FieldNames, checked_names, columns_like, columns_of
from mmreplay._sampling.output import Output, SharedOutput
from mmreplay._sampling.picks import NothingToDraw, Pick, Prioritized, ZeroPriorities
from mmreplay._sampling.sources import Drawn, Source, by_source
from mmreplay._sampling.views import STEP, View, weight_axes
from mmreplay.errors import ArgumentError, ArgumentTypeError, EmptyError, IdError

MAX_BATCH = 2**40

Group = tuple[Sequence[Log], int, bool]
"""Some tasks, how many rows to draw from all their steps together, and whether it is one named task."""

_UNIFORM = Pick()
_TASK_IDS = frozenset({"task_ids"})


class Request:
    """The options of one call, checked."""

    __slots__ = ("out", "pick", "prefixes", "random", "view")

    def __init__(
        self,
        random: core.Random,
        view: Any,
        pick: Any = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> None:
        if view is not None and not isinstance(view, View):
            raise ArgumentTypeError(f"view must be one view, such as mr.NStep(3, 0.99), not {view!r:.60}")
        if pick is not None and not isinstance(pick, Pick):
            raise ArgumentTypeError(f"pick must be one pick, such as mr.Recent(1000), not {pick!r:.60}")
        self.random = random
        self.view: View = view or STEP
        self.pick: Pick = pick or _UNIFORM
        self.prefixes = None if fields is None else checked_names(fields)
        self.out = out

    def checked_columns(self, log: Log, columns: Columns, added: frozenset[str] = frozenset()) -> Columns:
        options = (self.view, self.pick._adds, added)
        if columns.last_checked == options:
            return columns
        for adds in (self.view._adds, self.pick._adds, added):
            if not adds.isdisjoint(columns.names):
                raise ArgumentError(
                    f"this call adds {min(adds & columns.names)!r} to the batch, and task {log.name!r} has a "
                    "field of that name; leave the field out with fields="
                )
        self.view._check(log, columns)
        columns.last_checked = options
        return columns

    def draw(self, logs: Sequence[Log], count: int, alone: bool) -> Drawn:
        rule, newest = self.view._rule, self.pick._newest
        sources = [Source(log, rule, newest, alone) for log in logs]
        try:
            return self.pick._draw(sources, self.random, count)
        except NothingToDraw as reason:
            if any(source.is_outrun() for source in sources):
                raise Moved from None
            names = ", ".join(repr(log.name) for log in logs[:5]) + ", ..." * (len(logs) > 5)
            tasks = f"tasks {names} have" if len(logs) > 1 else f"task {names} has"
            among = "" if newest is None else f" among the newest {newest} steps"
            lack = f"{self.view._lack()}{among}, so nothing can be drawn"
            if isinstance(reason, ZeroPriorities):
                lack = "a priority of zero on all that could be drawn; add a small constant to the priorities"
            raise EmptyError(f"{tasks} {lack}", logs[0].name if len(logs) == 1 else None) from None


def sample_task(log: Log, request: Request, count: int) -> Batch:
    """From one task. The same as `sample_groups` less "task_ids", with less to work out."""
    with request.pick._turn():
        return _sample_task(log, request, count)


def _sample_task(log: Log, request: Request, count: int) -> Batch:
    if log.layout is None:
        log.stored_bounds()
    columns = request.checked_columns(log, columns_of(log, request.prefixes))
    drawn = request.draw((log,), count, True)
    output = Output() if request.out is None else SharedOutput((count,), request.out)
    request.view._sized([(log, drawn.slots)])._build(log, columns, drawn.slots, output, request.random)
    if drawn.masses is not None:
        _put_weights(log, request, drawn.masses, output)
    return output.batch()


def sample_groups(groups: Sequence[Group], request: Request, leading: tuple[int, ...]) -> Batch:
    """The rows of each group in turn, with "task_ids"."""
    with request.pick._turn():
        return _sample_groups(groups, request, leading)


def _sample_groups(groups: Sequence[Group], request: Request, leading: tuple[int, ...]) -> Batch:
    first = groups[0][0][0]
    first.stored_bounds()
    model = columns_of(first, request.prefixes)
    columns: dict[int, Columns] = {}
    for logs, _, _ in groups:
        for log in logs:
            if log.id not in columns:
                log.stored_bounds()
                if first.notices.told:  # Tasks that are sampled together have the same faults.
                    log.notices.told.update(misreadings(first, ROLES).keys() & first.notices.told)
                like = columns_like(log, request.prefixes, model, first.name)
                columns[log.id] = request.checked_columns(log, like, _TASK_IDS)
    output = SharedOutput(leading, request.out)
    if request.view is STEP and request.pick is _UNIFORM and groups[0][2]:
        return _sample_plainly(groups, columns, request.random, output)

    parts: list[tuple[Log, Ids, int | Ids]] = []
    draws = []
    offset = 0
    for logs, count, alone in groups:
        drawn = request.draw(logs, count, alone)
        if drawn.sources is None or not count:
            parts.append((logs[0], drawn.slots, offset))
        else:
            parts += [(logs[i], drawn.slots[rows], rows + offset) for i, rows in by_source(drawn.sources)]
        draws.append(drawn)
        offset += count

    view = request.view._sized([(log, slots) for log, slots, _ in parts])
    task_ids = np.empty(offset, np.int64)
    for log, slots, rows in parts:
        output.rows = rows
        view._build(log, columns[log.id], slots, output, request.random)
        task_ids[slice(rows, rows + len(slots)) if isinstance(rows, int) else rows] = log.id
    output.rows = 0
    output.put(("task_ids",), task_ids)
    if isinstance(request.pick, Prioritized):
        masses = np.concatenate([against_its_group(drawn, view) for drawn in draws])
        _put_weights(first, request, masses, output)
    return output.batch()


def against_its_group(drawn: Drawn, view: View) -> Any:
    """A group's share is given, so what needs correcting is each row's chance against its group's mean."""
    if drawn.masses is None or view._rule is None or not len(drawn.masses):
        return np.ones(len(drawn.slots)) if drawn.masses is None else drawn.masses / drawn.mean_mass
    # The tree's mean takes in steps that start no window. The draws' harmonic mean estimates the right one.
    return drawn.masses * (1 / drawn.masses).mean()


def _sample_plainly(
    groups: Sequence[Group], columns: dict[int, Columns], random: core.Random, output: SharedOutput
) -> Batch:
    """Uniform steps from named tasks, with as little as possible done for each."""
    arrays = output.arrays_for(columns[groups[0][0][0].id].selection)
    offset, ids = 0, []
    for (log,), count, _ in groups:
        ids.append(random.integers(*log.stored_bounds(), count))
        columns[log.id].selection.gather(ids[-1], arrays, offset)
        offset += count
    output.put(("ids",), np.concatenate(ids))
    output.put(
        ("task_ids",), np.array([group[0][0].id for group in groups]).repeat([group[1] for group in groups])
    )
    return output.batch()


def _put_weights(log: Log, request: Request, masses: Any, output: Output) -> None:
    if isinstance(request.pick, Prioritized):
        weights = core.importance_weights(masses, request.pick.beta)
        output.put(("weights",), weights.reshape(len(weights), *weight_axes(log, request.view)))


def read(log: Log, request: Request, ids: Ids | None) -> Batch:
    """The view at those steps, or at all where it can start."""
    start, stop = log.cursor.bounds()
    view, rule = request.view, request.view._rule
    if ids is not None and (id := core.first_outside(ids, start, stop)) is not None:
        held = f"holds steps {start} to {stop - 1}" if start < stop else "is empty"
        raise IdError(
            f"step {id} {'was evicted' if 0 <= id < start else 'does not exist'}; task {log.name!r} {held}"
        )
    if log.layout is None:
        return {"ids": np.empty(0, np.int64) if ids is None else ids}
    columns = request.checked_columns(log, columns_of(log, request.prefixes))
    if ids is None and view is STEP:
        return _read_window(log, columns.selection, start, stop)
    variants = 1 if rule is None else rule.variants
    slots = np.arange(start * variants, stop * variants) if ids is None else ids.ravel() * variants
    if rule is not None and (valid := rule.judge(log.links, slots)) is not None:
        if ids is not None:
            id = int(ids.flat[valid.argmin()])
            raise IdError(
                f"step {id} of task {log.name!r} cannot start {view}; read() without ids gives all that can"
            )
        slots = slots[valid]
    output = Output() if ids is None or ids.ndim == 1 else SharedOutput(ids.shape, None)
    view._sized([(log, slots)])._build(log, columns, slots, output, request.random)
    return output.batch()


def _read_window(log: Log, selection: Gatherer, start: int, stop: int) -> Batch:
    """By system calls, which read ahead well and leave nothing mapped."""
    arrays = selection.allocate((stop - start,))
    # Oldest first in all fields, to stay ahead of the evictions.
    for first, last in log.blocks(start, stop, selection.row_bytes or 1):
        for column, array in zip(selection.columns, arrays, strict=True):
            column.read(first, last, array[first - start : last - start])
    return {**selection.nest(arrays, {}), "ids": np.arange(start, stop)}
