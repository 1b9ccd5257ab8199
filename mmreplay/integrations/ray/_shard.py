"""The actor that owns one ordinary buffer. Ray runs its calls one at a time, in each caller's order."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from mmreplay._base.arguments import Batch, Ids, Path
from mmreplay._base.fields import Field
from mmreplay._buffer import Mode, open, store_of
from mmreplay._engine.live.locks import is_at
from mmreplay._receipts import RECEIPT, Receiver, Write
from mmreplay._sampling.batches import Request
from mmreplay._sampling.pooling import ids as cluster_ids
from mmreplay._sampling.pooling.offers import Offering
from mmreplay._sources.inside import declare, random_of
from mmreplay._task import handle_of
from mmreplay.errors import DataWarning, Error, UnknownTaskError

_TASK_ID = "_cluster_task_id"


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


@dataclass(frozen=True)
class Noted:
    """A call's result, with the text of each `DataWarning` that it gave."""

    result: Any
    notes: list[str]


class Shard(Offering):
    def __init__(self, path: str, number: int, sync_every: float | None) -> None:
        self._path, self._number, self._sync_every = path, number, sync_every
        self._opened: Any = None
        self._receiver = Receiver()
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
                self._opened, self._receiver = None, Receiver()
            # A restarted shard never creates its buffer: one whose directory is gone must not seem empty.
            self._buffer = self._opened or self._open("a" if method == "create" else "r+")
            return getattr(self, method)(*arguments)
        except Error as error:
            return error

    def _is_open(self) -> bool:
        """It outlives its clients, and the next may find its buffer closed, or deleted."""
        return not self._opened.closed and is_at(store_of(self._opened).root.directory, self._path)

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

    def task_ids(self) -> dict[str, int]:
        return {name: facts.id for name in self._buffer.tasks if (facts := self.facts(name))}

    def facts(self, name: str) -> Facts | None:
        if name not in self._buffer:
            return None
        log = handle_of(self._buffer[name]).log()
        attrs, fields = (
            dict(log.attrs),
            {path: field for path, field in log.fields.items() if path != RECEIPT},
        )
        return Facts(attrs.pop(_TASK_ID, log.id), *log.bounds(), log.capacity, log.alpha, attrs, fields)

    def create_task(self, name: str, capacity: int | None, attrs: dict[str, Any], task_id: int | None) -> Any:
        """The first shard gives the task its id."""
        if name not in self._buffer:
            self._buffer.task(
                name, capacity=capacity, attrs=attrs | ({} if task_id is None else {_TASK_ID: task_id})
            )
        return self.facts(name)

    def define(self, name: str, fields: Mapping[Path, Field]) -> Any:
        """Does nothing to a task that has fields."""
        declare(self._buffer[name], {**fields, RECEIPT: Field((), "int64")})
        return self.facts(name)

    def drop(self, name: str) -> None:
        if name in self._buffer:
            self._buffer.drop(name)

    def write(self, write: Write) -> int:
        """Returns the first step's id."""
        task = self._buffer[write.task]
        if handle_of(task).log().attrs.get(_TASK_ID, task.id) != write.task_id:
            raise UnknownTaskError(f"task {write.task!r} was dropped; ask the buffer for it anew")
        if not task.fields:
            self.define(write.task, write.fields)
        return self._receiver.store(task, write)

    def reading(self, task: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return handle_of(self._buffer[task]).reading(function, *arguments)

    def share_largest_mass(self, task: str, mass: float) -> float:
        (cursor := handle_of(self._buffer[task]).log().cursor).raise_largest_mass(mass)
        return cursor.largest_mass

    def read(self, name: str, ids: Ids | None, view: Any, fields: Any) -> Batch:
        task = self._buffer[name]
        return self.outward(task.read(ids, view=view, fields=fields), Request(random_of(task), view))

    def outward(self, batch: Batch, request: Request) -> Batch:
        for level in (batch, batch["history"]) if "history" in request.view.adds & batch.keys() else (batch,):
            level.pop(RECEIPT[0], None)
            level["ids"] = cluster_ids.joined(self._number, level["ids"])
        return batch
