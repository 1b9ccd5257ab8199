"""The actor that owns one ordinary buffer. Ray runs its calls one at a time, in each caller's order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from mmreplay._api.base.private_access import declare_fields, random_of
from mmreplay._api.buffer import Mode, open, store_of
from mmreplay._api.selection import handle_of
from mmreplay._engine.durability import schema_changes
from mmreplay._engine.live.episodes import episode_columns
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.selector import Selector
from mmreplay._engine.live.updates import first_ids_of
from mmreplay._sampling.executor import UNPADDED
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import StepSet, count_in_range, steps_at_one_moment
from mmreplay._schema.fields import Field
from mmreplay._schema.labels import Label
from mmreplay._schema.meaning import Meaning
from mmreplay._sharding import ids as cluster_ids
from mmreplay._sharding.offers import Offering, Selecting
from mmreplay._sharding.receipts import RECEIPT, Receiver, Write
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.system import is_at
from mmreplay._util.trees import Batch, Path
from mmreplay.errors import Error, UnknownTaskError

_MOST_SELECTIONS = 64  # One that is forgotten is found again, by a scan.
_TASK_ID = "_cluster_task_id"


@dataclass(frozen=True)
class Facts:
    """Of one shard's part of a task."""

    id: int
    start: int
    stop: int
    capacity: int | None
    alpha: float | None
    meaning: Meaning
    attrs: dict[str, Any]
    fields: dict[Path, Field]
    first_attrs: dict[str, Any]
    count: int  # Of the steps that are not discarded, or are selected.
    labels: dict[str, Label]  # Without values.
    state: tuple[int, ...]  # It changes with all that a selection depends on.


class Shard(Offering):
    def __init__(self, path: str, number: int, sync_every: float | None) -> None:
        self._path, self._number, self._sync_every = path, number, sync_every
        self._opened: Any = None
        self._receiver = Receiver()
        self._selectors: dict[str, tuple[str, Selector]] = {}  # Least recently used first.

    def call(self, method: str, *arguments: Any) -> Any:
        """Our errors are returned, so that the client raises them as they are."""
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
        return self.reading(name, _facts) if name in self._buffer else None

    def create_task(self, name: str, capacity: int | None, attrs: dict[str, Any], task_id: int | None) -> Any:
        """The first shard gives the task its id."""
        if name not in self._buffer:
            self._buffer.task(
                name, capacity=capacity, attrs=attrs | ({} if task_id is None else {_TASK_ID: task_id})
            )
        return self.facts(name)

    def define(self, name: str, fields: Mapping[Path, Field]) -> Any:
        """Does nothing to a task that has fields."""
        declare_fields(self._buffer[name], {**fields, RECEIPT: Field((), "int64")})
        return self.facts(name)

    def set_meaning(self, name: str, wished: Meaning, only_checks: bool) -> None:
        handle_of(self._buffer[name]).change(schema_changes.set_meaning, wished, only_checks)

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
        selector = self._selector(task) if isinstance(task, Selecting) else None
        handle = handle_of(self._buffer[str(task)])
        return handle.run_read(lambda log: function(log, selector and selector.members(log), *arguments))

    def _selector(self, task: Selecting) -> Selector:
        known = self._selectors.pop(task.uid, None)
        version, selector = known or (
            task.version,
            Selector(task.criteria, self._number << cluster_ids.STEP_BITS),
        )
        if version != task.version:
            selector.revise(task.criteria)
        self._selectors[task.uid] = task.version, selector
        if len(self._selectors) > _MOST_SELECTIONS:
            del self._selectors[next(iter(self._selectors))]
        return selector

    def episodes(self, task: str, with_discarded: bool) -> Any:
        if task not in self._buffer:
            return None
        if isinstance(task, Selecting):
            return self.reading(task, lambda log, members: members.episodes(log)).for_cluster()
        id_offset = self._number << cluster_ids.STEP_BITS
        return (
            handle_of(self._buffer[task]).run_scan(episode_columns, with_discarded, id_offset).for_cluster()
        )

    def first_ids(self, name: str, ids: Ids) -> Ids:
        return cluster_ids.joined(self._number, handle_of(self._buffer[name]).run_read(first_ids_of, ids))

    def label(self, name: str, ids: Ids, labels: dict[str, Array]) -> None:
        self._buffer[name].label(ids, **labels)

    def update_attrs(self, name: str, attrs: dict[str, Any]) -> None:
        self._buffer[name].update_attrs(**attrs)

    def share_largest_mass(self, task: str, mass: float) -> float:
        (cursor := handle_of(self._buffer[str(task)]).log().cursor).raise_largest_mass(mass)
        return cursor.largest_mass

    def read(self, name: str, ids: Ids | None, view: Any, fields: Any) -> Batch:
        request = SampleRequest(random_of(self._buffer[str(name)]), view, None, fields)
        request.executor = UNPADDED
        if isinstance(name, Selecting):
            batch = self.reading(name, lambda log, members: read(log, request, ids, members))
        else:
            batch = handle_of(self._buffer[name]).run_scan(read, request, ids)
        return self.outward(batch, request)

    def outward(self, batch: Batch, request: SampleRequest) -> Batch:
        for level in (batch, *(batch[name] for name in request.view.groups if name in batch)):
            level.pop(RECEIPT[0], None)
            level["ids"] = cluster_ids.joined(self._number, level["ids"])
        return batch


def _facts(log: TaskLog, members: StepSet | None) -> Facts:
    state = log.cursor.state()
    members, start, stop = steps_at_one_moment(log, members or log.undiscarded())
    first_attrs, attrs = (
        {k: v for k, v in own.items() if k != _TASK_ID} for own in (log.attrs, log.current_attrs())
    )
    fields = {path: field for path, field in log.fields.items() if path != RECEIPT}
    count = count_in_range(members, start, stop)
    labels = {name: Label.empty(label.dtype) for name, label in log.labels.now().items()}
    return Facts(
        log.attrs.get(_TASK_ID, log.id),
        start,
        stop,
        log.capacity,
        log.alpha,
        log.meaning,
        attrs,
        fields,
        first_attrs,
        count,
        labels,
        state,
    )
