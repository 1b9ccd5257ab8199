"""The actor that owns one ordinary buffer. Ray runs its calls one at a time, in each caller's order."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray

from mmreplay._base.arguments import Array, Batch, Ids, Path, flatten, nest
from mmreplay._base.fields import Field
from mmreplay._buffer import Mode, open
from mmreplay._engine.durability import schema
from mmreplay._engine.live.locks import is_at
from mmreplay._engine.live.log import Log
from mmreplay._kernel import core
from mmreplay._sampling.batches import Request
from mmreplay._sampling.sources import Source
from mmreplay._task import Task
from mmreplay._writer import Writer
from mmreplay.errors import DataWarning, EmptyError, Error, UnknownTaskError
from mmreplay.integrations.ray import _ids as cluster_ids
from mmreplay.integrations.ray._proposals import Offer, build, propose

RECEIPT = "_receipt"
"""The field that says which write stored a step. Being part of the step, it is there exactly when that is."""
SERIAL_BITS = 24

_TASK_ID = "_cluster_task_id"
_IDLE_WRITER_S = 600


@dataclass(frozen=True)
class Facts:
    """Of one shard's part of a task."""

    id: int
    start: int
    stop: int
    capacity: int | None
    alpha: float | None
    attrs: dict[str, Any]
    fields: dict[Path, Field]


@dataclass
class Write:
    """Steps of one client's streams, to be stored once however often they are sent."""

    task: str
    task_id: int
    receipt: int  # The writer's number, above the write's.
    fields: dict[Path, Field]
    rows: dict[Path, Array]
    envs: Ids
    jumps: Array
    last_ids: Ids  # Of the streams before it, for a shard that has restarted.
    ends: Array | None = None  # The streams whose episodes end after it.
    closes: bool = False
    is_retry: bool = False

    def last_ids_after(self, first_id: int) -> Ids:
        last_ids = self.last_ids.copy()
        np.maximum.at(last_ids, self.envs, first_id + np.arange(len(self.envs)))
        return last_ids


@dataclass(frozen=True)
class Noted:
    """A call's result, with the text of each `DataWarning` that it gave."""

    result: Any
    notes: list[str]


class Shard:
    def __init__(self, path: str, number: int, sync_every: float | None) -> None:
        self._path, self._number, self._sync_every = path, number, sync_every
        self._opened: Any = None
        self._writers: dict[int, tuple[Writer, float]] = {}  # By number, least recently used first.
        # The actor has its process to itself.
        self._notes: list[str] = []
        self._show_warning, warnings.showwarning = warnings.showwarning, self._note  # type: ignore[assignment]
        warnings.simplefilter("always", DataWarning)

    def call(self, method: str, *arguments: Any) -> Any:
        """Our errors and warnings about data are returned, so that the client raises them as they are."""
        result = self._call(method, *arguments)
        notes, self._notes = self._notes, []
        return Noted(result, notes) if notes else result

    def _note(self, message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, DataWarning):
            self._notes.append(str(message))
        else:
            self._show_warning(message, category, *where)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            if self._opened is not None and method in ("node", "create") and not self._is_open():
                self._opened, self._writers = None, {}
            # A restarted shard never creates its buffer: one whose directory is gone must not seem empty.
            self._buffer = self._opened or self._open("a" if method == "create" else "r+")
            return getattr(self, method)(*arguments)
        except Error as error:
            return error

    def _is_open(self) -> bool:
        """It outlives its clients, and the next may find its buffer closed, or deleted."""
        return not self._opened.closed and is_at(self._opened._handle.store.root.directory, self._path)

    def _open(self, mode: Mode) -> Any:
        self._opened = open(self._path, mode, sync_every=self._sync_every)
        return self._opened

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    create = node  # Opening has done it.

    def sync_every(self) -> float | None:
        return self._sync_every

    def on_buffer(self, method: str, *arguments: Any) -> Any:
        return getattr(self._buffer, method)(*arguments)

    def on_task(self, name: str, method: str, *arguments: Any) -> Any:
        return getattr(self._buffer[name], method)(*arguments) if name in self._buffer else None

    # Tasks

    def task_ids(self) -> dict[str, int]:
        return {name: facts.id for name in self._buffer.tasks if (facts := self.facts(name))}

    def facts(self, name: str) -> Facts | None:
        if name not in self._buffer:
            return None
        task: Task = self._buffer[name]
        attrs, fields = task.attrs, flatten(task.fields)
        fields.pop((RECEIPT,), None)
        start, stop = task._handle.log().cursor.bounds()
        return Facts(attrs.pop(_TASK_ID, task.id), start, stop, task.capacity, task.alpha, attrs, fields)

    def create_task(self, name: str, capacity: int | None, attrs: dict[str, Any], task_id: int | None) -> Any:
        """The first shard gives the task its id."""
        if name not in self._buffer:
            self._buffer.task(
                name, capacity=capacity, attrs=attrs | ({} if task_id is None else {_TASK_ID: task_id})
            )
        return self.facts(name)

    def define(self, name: str, fields: Mapping[Path, Field]) -> Any:
        """Does nothing to a task that has fields."""
        if not (task := self._buffer[name]).fields:
            task._handle.change(schema.define_fields, {**fields, (RECEIPT,): Field((), "int64")})
        return self.facts(name)

    def drop(self, name: str) -> None:
        if name in self._buffer:
            self._buffer.drop(name)

    # Writing

    def write(self, write: Write) -> int:
        """Returns the first step's id."""
        task = self._buffer[write.task]
        if task._handle.log().attrs.get(_TASK_ID, task.id) != write.task_id:
            raise UnknownTaskError(f"task {write.task!r} was dropped; ask the buffer for it anew")
        if not task.fields:
            self.define(write.task, write.fields)
        first = self._find(task, write) if write.is_retry and len(write.envs) else None
        writer = self._writer(task, write, write.last_ids if first is None else write.last_ids_after(first))
        if first is None and len(write.envs):
            rows = write.rows | {(RECEIPT,): np.full(len(write.envs), write.receipt)}
            first = writer._append_rows(nest(rows.items()), write.envs, write.jumps)
        if write.ends is not None:
            writer.end_episode(write.ends)
        if write.closes:
            self._writers.pop(write.receipt >> SERIAL_BITS)[0].close()
        return task.stop if first is None else first

    def _find(self, task: Task, write: Write) -> int | None:
        log = task._handle.log()
        start, stop = log.cursor.bounds()
        since = int(_still_own(task, write, write.last_ids).max()) + 1
        for first, last in log.blocks(max(start, since), stop, 8):
            if len(found := np.flatnonzero(log.field_column((RECEIPT,)).read(first, last) == write.receipt)):
                # Its first rows may have been evicted, so it is told by its last.
                tail = log.field_column((RECEIPT,)).read(
                    at := first + int(found[0]), min(at + len(write.envs), stop)
                )
                return at + int((tail == write.receipt).sum()) - len(write.envs)
        return None

    def _writer(self, task: Task, write: Write, last_ids: Ids) -> Writer:
        """That of a client which has gone silent is closed, and can be taken up again."""
        now, number = time.monotonic(), write.receipt >> SERIAL_BITS
        writer, _ = self._writers.pop(number, (None, 0))
        while self._writers and now - self._writers[oldest := next(iter(self._writers))][1] > _IDLE_WRITER_S:
            self._writers.pop(oldest)[0].close()
        if writer is None:
            writer = task.writer(len(last_ids), after=_still_own(task, write, last_ids))
        self._writers[number] = (writer, now)
        return writer

    # Reading

    def offers(
        self, cells: Sequence[tuple[str, int, int | None, float]], options: Any, seed: int
    ) -> list[Offer]:
        """For each (task, number of proposals, limit to the newest steps, the cluster's largest mass)."""
        request, offers = Request(core.Random(seed), *options), []
        for name, count, newest, largest_mass in cells:
            try:
                if newest == 0:
                    raise EmptyError(name)
                handle = self._buffer[name]._handle
                handle.log().cursor.raise_largest_mass(largest_mass)
                offer = handle.reading(propose, request, count, newest)
                offers.append(replace(offer, batch=offer.batch and self._outward(offer.batch, request)))
            except (EmptyError, UnknownTaskError):
                offers.append(Offer())
        return offers

    def source(self, name: str, view: Any, method: str, *arguments: Any) -> Any:
        """`Source.judge` or `Source.shortlist`."""

        def ask(log: Log) -> Any:
            return getattr(Source(log, view._rule, None, True), method)(*arguments)

        return self._buffer[name]._handle.reading(ask)

    def rows(self, name: str, slots: Ids, options: Any, seed: int) -> tuple[Array, Batch | None]:
        """(which have not been evicted since they were drawn, their batch)."""
        request = Request(core.Random(seed), *options)
        valid = self.source(name, request.view, "judge", slots)
        if not (valid := np.ones(len(slots), bool) if valid is None else valid).any():
            return valid, None
        return valid, self._outward(self._buffer[name]._handle.reading(build, request, slots[valid]), request)

    def read(self, name: str, ids: Ids | None, view: Any, fields: Any) -> Batch:
        return self._outward(
            self._buffer[name].read(ids, view=view, fields=fields), Request(core.Random(0), view)
        )

    def _outward(self, batch: Batch, request: Request) -> Batch:
        for level in (
            (batch, batch["history"]) if "history" in request.view._adds & batch.keys() else (batch,)
        ):
            level.pop(RECEIPT, None)
            level["ids"] = cluster_ids.joined(self._number, level["ids"])
        return batch


def _still_own(task: Task, write: Write, ids: Ids) -> Ids:
    """After a power cut, a writer's ids may be unwritten or another's. Those become -1."""
    ids = np.where((ids >= task.start) & (ids < task.stop), ids, -1)
    numbers = task._handle.log().take_field((RECEIPT,), ids) >> SERIAL_BITS
    return np.where(numbers == write.receipt >> SERIAL_BITS, ids, -1)
