"""`TaskParts`: what a client asks the shards about one task. Each shard holds one part of the task."""

from mmreplay._schema.fields import Field
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._sharding.cluster import Cluster
from mmreplay._sharding.shard import PartInfo
from mmreplay._util.trees import Path
from mmreplay.errors import UnknownTaskError

Bounds = dict[tuple[int, int], tuple[int, int]]
"""The `start` and `stop` of stored ranges, by the task's id and the shard's number."""


class TaskParts:
    """Asks the shards about one task. The task, its selections and its writers share one such object."""

    def __init__(self, cluster: Cluster, name: str, id: int) -> None:
        self.cluster, self.name, self.id = cluster, name, id
        self._fields: dict[Path, Field] = {}  # Cached, since a sharded task's fields never change.

    def infos(self, of_all: bool = False, target: str | None = None) -> dict[int, PartInfo]:
        """Return the `PartInfo` from each shard that answers and has the task, in the shards' order.

        `target` may be the `SelectionName` of a selection to describe. With `of_all`, every shard must
        answer. Raise an `UnknownTaskError` if the task was dropped, even if another now has its name.
        """
        answers = self.cluster.ask(("info", target or self.name), of_all=of_all)
        infos = {shard: info for shard, info in sorted(answers.items()) if info and info.id == self.id}
        if not infos:
            raise UnknownTaskError(f"task {self.name!r} was dropped from {self.cluster.path}")
        return infos

    def first_info(self) -> PartInfo:
        return next(iter(self.infos().values()))

    def bounds(self) -> Bounds:
        return {(self.id, shard): (info.start, info.stop) for shard, info in self.infos().items()}

    def fields(self) -> dict[Path, Field]:
        """Return the task's fields, which are empty until some shard has them."""
        if not self._fields:
            self._fields = next((info.fields for info in self.infos().values() if info.fields), {})
        return self._fields

    def semantics(self) -> TaskSemantics:
        """Return the semantics on the first shard that has fields. Only such a shard has found the roles."""
        infos = list(self.infos().values())
        return next((info for info in infos if info.fields), infos[0]).semantics

    def define(self, fields: dict[Path, Field]) -> dict[Path, Field]:
        """Give the task its fields, unless it has some, and return those that it has now.

        The first shard that answers decides between clients that try at once.
        """
        first = min(self.infos())
        info: PartInfo = self.cluster.ask({first: ("define", self.name, fields)}, of_all=True)[first]
        self._fields = info.fields
        return self._fields
