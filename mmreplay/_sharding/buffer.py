"""A sharded buffer's tasks, and the draws across them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._api.base.buffer import BaseBuffer, TaskSpec
from mmreplay._api.internal import declare_fields
from mmreplay._api.upload import Uploads
from mmreplay._sampling.mixing import apportion
from mmreplay._sampling.request import SampleRequest
from mmreplay._sharding.checkpointing import ShardedCheckpointing
from mmreplay._sharding.cluster import Cluster, call_all, split_ids
from mmreplay._sharding.parts import Bounds, TaskParts
from mmreplay._sharding.sampler import ShardSampler
from mmreplay._sharding.source import ShardedSource, sample_batches
from mmreplay._sharding.task import ShardedSteps, ShardedTask
from mmreplay._util.arguments import checked_seed, whole_number
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, StorageError, UnknownTaskError


class ClusterBuffer(BaseBuffer[ShardedTask], ShardedSource, ShardedCheckpointing):
    """A buffer on the shards of any `Cluster`.

    `ShardedBuffer` adds finding them on Ray's nodes, and backups.
    """

    def __init__(self, cluster: Cluster, seed: int | None, *, is_new: bool) -> None:
        """Have each shard open its buffer, or create it if the whole buffer `is_new`."""
        self._cluster = cluster
        self._sampler = ShardSampler(cluster, checked_seed(seed))
        self._tasks: dict[str, ShardedTask] = {}
        self._uploads = Uploads()
        self._is_owner = True  # An unpickled copy is not, and leaves the shards running when it is closed.
        greeting = ("create" if is_new else "node",)
        for number, node in cluster.ask(greeting, patient=True, in_any_timeline=True).items():
            cluster.node_of[number] = node  # The shard may have been running already, on another node.
        # A shard that was running already keeps its `sync_every`. Refuse one that commits less often.
        for actual in cluster.call(dict.fromkeys(range(cluster.count), ("sync_every",))).values():
            if cluster.sync_every is not None and (actual is None or actual > cluster.sync_every):
                raise ArgumentError(
                    f"shards of {cluster.path} are running already with sync_every={actual}, so they would "
                    f"not commit every {cluster.sync_every} s. Pass sync_every={actual}; to change it, close "
                    "that buffer and open it again"
                )
        with suppress(StorageError):  # A shard that cannot finish a rewind must not prevent another rewind.
            cluster.catch_up()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tasks": {}, "_is_owner": False}

    @property
    def path(self) -> str:
        return self._cluster.path

    @property
    def nodes(self) -> list[str | None]:
        """The id of each shard's node, or None for a shard that was found missing."""
        present = self._cluster.present()
        return [node if number in present else None for number, node in enumerate(self._cluster.node_of)]

    @staticmethod
    def locate(ids: ArrayLike) -> tuple[Ids, Ids]:
        """Return the shard of each of the `ids`, and its id in that shard's own buffer."""
        return split_ids(as_ids(ids))

    # Tasks

    def _create_or_resume(self, spec: TaskSpec) -> tuple[ShardedTask, int | None]:
        if spec.keep is not None:
            raise ArgumentError(
                f"a sharded task cannot have keep={spec.keep}, since its shards share no order of their "
                "episodes; use a local buffer for that task, or fill one from each shard with extend_from"
            )
        return self._cluster.in_one_timeline(self._find_or_create, spec)

    def _find_or_create(self, spec: TaskSpec) -> tuple[ShardedTask, int | None]:
        name, count = spec.name, self._cluster.count
        capacities: list[int | None] = [None] * count
        if spec.capacity:
            total = whole_number("capacity, for a step a shard,", spec.capacity, count)
            capacities = [total // count + int(number < total % count) for number in range(count)]
        infos = self._cluster.ask(("info", name))
        if not all(infos.values()):
            if missing := range(count) - infos.keys():
                raise self._cluster.error(missing, ", and a new task needs all")
            infos = self._create_parts(spec, capacities)
        if name in self._tasks and self._tasks[name].id != infos[min(infos)].id:
            del self._tasks[name]  # Another client has dropped the task that this one knew.
            self._sampler.forget(name)
        if spec.fields:
            declare_fields(self[name], spec.fields)
        for number, info in infos.items():  # A missing shard is taken to have what the caller expects.
            capacities[number] = info.capacity
        return self[name], sum(filter(None, capacities)) or None

    def _create_parts(self, spec: TaskSpec, capacities: list[int | None]) -> dict[int, Any]:
        """Create a task on each shard that lacks it. Shard 0 decides between clients that try at once."""
        call = ("create_task", spec.name, capacities[0], spec.attrs or {}, None)
        first = self._cluster.ask({0: call}, of_all=True)[0]
        spec._replace(capacity=capacities[0]).require(first.capacity, (first.first_attrs, first.attrs))
        if spec.capacity is None:  # Another client may have begun to create the task with a capacity.
            capacities = [first.capacity] * len(capacities)
        calls = {
            number: ("create_task", spec.name, capacity, first.first_attrs, first.id)
            for number, capacity in enumerate(capacities)
        }
        return self._cluster.ask(calls, of_all=True, patient=True)

    def _task_ids(self) -> dict[str, int]:
        answers = self._cluster.ask(("task_ids",))
        return dict(answers[min(answers)])

    def __getitem__(self, name: str) -> ShardedTask:
        if name not in self._tasks:
            task_ids = self._task_ids()
            if name not in task_ids:
                examples = list(task_ids)[:10]
                raise UnknownTaskError(f"{self.path} has no task {name!r}; its tasks are {examples}")
            parts = TaskParts(self._cluster, name, task_ids[name])
            parts.infos()  # A writer needs the task's settings if a rewind removes it.
            self._tasks.setdefault(name, ShardedTask(self._sampler, parts))
        self._tasks[name]._parts.current_id()  # noqa: SLF001 (it raises if a rewind has removed the task)
        return self._tasks[name]

    def drop(self, name: str) -> None:
        """Delete the task of that `name` from all shards. Stop its writers first."""
        self[name].flush()
        self._cluster.ask(("drop", name), of_all=True, patient=True)
        self._sampler.forget(name)
        del self._tasks[name]

    # Across tasks

    def _send_own_steps(self) -> None:
        for task in list(self._tasks.values()):
            task._send_own_steps()  # noqa: SLF001 (both are a `ShardedSource`)

    def _bounds_for(self, request: SampleRequest) -> Bounds:
        tasks = (TaskParts(self._cluster, name, self[name].id) for name in request.shares or self.tasks)
        return {key: bounds for task in tasks for key, bounds in task.bounds().items()}

    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        if request.shares is None:
            task_ids = self._task_ids()
            tasks, counts = [list(task_ids)], np.full((batches, 1), n)
        else:
            task_ids = {name: self[name].id for name in request.shares}
            tasks = [[name] for name in request.shares]
            counts = apportion(n, list(request.shares.values()), request.random, batches)
        return sample_batches(self._sampler, request, tasks, counts, (n,), task_ids)

    def _draw_each(self, request: SampleRequest, names: Sequence[str], n: int) -> Batch:
        self._send_own_steps()
        tasks, counts = [[name] for name in names], np.full((1, len(names)), n)

        def draw() -> Batch:
            task_ids = {name: self[name].id for name in names}
            return sample_batches(self._sampler, request, tasks, counts, (len(names), n), task_ids)[0]

        return self._cluster.in_one_timeline(draw)

    def _update_priorities(self, parts: list[tuple[int, Ids, Array]]) -> None:
        began_in = self._cluster.timeline
        known = [task._parts for task in list(self._tasks.values())]  # noqa: SLF001
        names = {each.id: each.name for each in known if not each.is_out_of_date}
        if any(task_id not in names for task_id, _, _ in parts):
            task_ids = self._task_ids()
            if self._cluster.timeline == began_in:  # A rewind may have given the batch's ids to other tasks.
                names = {task_id: name for name, task_id in task_ids.items()}
        for task_id, ids, values in parts:
            if task_id in names:
                with suppress(UnknownTaskError):
                    self[names[task_id]]._update_priorities(ids, values, began_in)  # noqa: SLF001

    # The files

    def _flush_writers(self) -> None:
        call_all([task.flush for task in list(self._tasks.values())])

    def flush(self) -> None:
        """Send the waiting steps of this object's tasks and writers, and have every shard commit."""
        self._flush_writers()
        self._cluster.ask(("on_buffer", "flush"), patient=True)

    def close(self) -> None:
        """Flush and close. Unless this is an unpickled copy, also stop the shards, for all clients."""
        cluster = self._cluster
        if cluster.closed:
            return
        closing = dict.fromkeys(range(cluster.count) if self._is_owner else (), ("on_buffer", "close"))
        try:
            call_all(
                [self._flush_writers, self._uploads.finish, partial(cluster.call, closing, patient=True)]
            )
        finally:
            cluster.closed = True
            if self._is_owner:
                cluster.stop()

    def __repr__(self) -> str:
        return f"<mmreplay ShardedBuffer {self.path}, {self._cluster.count} shards>"


def buffer_of(steps: ShardedSteps) -> ClusterBuffer:
    """Return the buffer of a task or selection, with the same random state. It does not own the shards."""
    buffer, sampler = object.__new__(ClusterBuffer), steps._sampler  # noqa: SLF001
    tasks = {steps.name: steps} if isinstance(steps, ShardedTask) else {}
    vars(buffer).update(
        _cluster=sampler.cluster, _sampler=sampler, _tasks=tasks, _uploads=Uploads(), _is_owner=False
    )
    return buffer
