"""`TaskParts`: what a client asks the shards about one task. Each shard holds one part of the task."""

from dataclasses import replace

import numpy as np

from mmreplay._conditions.criteria import Criterion, NamedSteps, SplitSide
from mmreplay._engine.live.named_steps import ids_to_name
from mmreplay._schema.fields import Field
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._sharding.cluster import Cluster, split_ids
from mmreplay._sharding.shard import PartInfo
from mmreplay._util.trees import Path
from mmreplay.errors import UnknownTaskError

Bounds = dict[tuple[int, int], tuple[int, int]]
"""The `start` and `stop` of stored ranges, by the task's id and the shard's number."""


class TaskParts:
    """Asks the shards about one task. The task, its selections and its writers share one such object.

    It follows the task's name through a rewind, after which the task may have another id and other fields.
    """

    def __init__(self, cluster: Cluster, name: str, id: int) -> None:
        self.cluster, self.name, self.id = cluster, name, id
        self._fields: dict[Path, Field] = {}  # Cached, since a sharded task's fields never change.
        self._timeline = cluster.own_timeline()  # The timeline that the id and the fields belong to.
        self._written_in = self._timeline  # The last one in which a writer has found all parts.
        self._last_infos: dict[int, PartInfo] = {}

    def infos(self, of_all: bool = False, target: str | None = None) -> dict[int, PartInfo]:
        """Return the `PartInfo` from each shard that answers and has the task, in the shards' order.

        `target` may be the `SelectionName` of a selection to describe. With `of_all`, every shard must
        answer. Raise an `UnknownTaskError` if the task was dropped, even if another now has its name.
        """
        return self.cluster.in_one_timeline(self._ask_for_infos, of_all, target or self.name)

    def _ask_for_infos(self, of_all: bool, target: str) -> dict[int, PartInfo]:
        answers = self.cluster.ask(("info", target), of_all=of_all)
        infos = {shard: info for shard, info in sorted(answers.items()) if info}
        if self.is_out_of_date:
            if not infos:
                raise UnknownTaskError(
                    f"{self.cluster.path} was rewound to a checkpoint that has no task {self.name!r}"
                )
            self.id, self._fields, self._timeline = infos[min(infos)].id, {}, self.cluster.own_timeline()
        infos = {shard: info for shard, info in infos.items() if info.id == self.id}
        if not infos:
            raise UnknownTaskError(f"task {self.name!r} was dropped from {self.cluster.path}")
        self._last_infos = self._last_infos | infos
        return infos

    @property
    def is_out_of_date(self) -> bool:
        """Whether this client has heard of a rewind since the shards last told of the task."""
        return self._timeline.number < self.cluster.own_timeline().number

    def current_id(self) -> int:
        if self.is_out_of_date:
            self.infos()
        return self.id

    def follow_to_write(self) -> None:
        """After a rewind, look at the task again. If the rewind has removed it, create it again, empty."""
        if self._written_in.number < self.cluster.own_timeline().number:
            self.cluster.in_one_timeline(self._create_missing_parts)

    def _create_missing_parts(self) -> None:
        cluster, last = self.cluster, self._last_infos
        if last and not all(cluster.ask(("info", self.name)).values()):
            old = next((info for info in last.values() if info.fields), last[min(last)])
            old = replace(old, fields=self._fields or old.fields)
            like = [replace(old, capacity=last.get(n, old).capacity) for n in range(cluster.count)]
            first = cluster.ask({0: ("create_task_like", self.name, like[0], None)}, of_all=True)[0]
            calls = {n: ("create_task_like", self.name, info, first.id) for n, info in enumerate(like)}
            cluster.ask(calls, of_all=True, patient=True)
        self.current_id()
        self._written_in = cluster.own_timeline()

    def first_info(self) -> PartInfo:
        return next(iter(self.infos().values()))

    def bounds(self) -> Bounds:
        return {(info.id, shard): (info.start, info.stop) for shard, info in self.infos().items()}

    def fields(self) -> dict[Path, Field]:
        """Return the task's fields, which are empty until some shard has them."""
        if not self._fields or self.is_out_of_date:
            self._fields = next((info.fields for info in self.infos().values() if info.fields), {})
        return self._fields

    def semantics(self) -> TaskSemantics:
        """Return the semantics on the first shard that has fields. Only such a shard has found the roles."""
        infos = list(self.infos().values())
        return next((info for info in infos if info.fields), infos[0]).semantics

    def with_named_steps(self, criterion: Criterion) -> Criterion:
        """Return the criterion, and if it is by ids, with a note of the steps that they mean now."""
        ids = ids_to_name(criterion)
        if ids is None or isinstance(criterion, SplitSide):
            return criterion
        (shards, local_ids), checksums = split_ids(ids), np.full(len(ids), -1, np.int64)
        calls = {n: ("checksums", self.name, local_ids[shards == n]) for n in range(self.cluster.count)}
        for shard, answer in self.cluster.ask(calls).items():
            checksums[shards == shard] = answer
        return replace(criterion, named=NamedSteps(self.cluster.own_timeline().number, checksums))

    def define(self, fields: dict[Path, Field]) -> dict[Path, Field]:
        """Give the task its fields, unless it has some, and return those that it has now.

        The first shard that answers decides between clients that try at once.
        """
        first = min(self.infos())
        info: PartInfo = self.cluster.ask({first: ("define", self.name, fields)}, of_all=True)[first]
        self._fields, self._last_infos = info.fields, self._last_infos | {first: info}
        return self._fields
