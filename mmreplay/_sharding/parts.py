"""A client's way to the parts of one task. Each shard has one part."""

from mmreplay._schema.fields import Field
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._sharding.cluster import Cluster
from mmreplay._sharding.shard import PartInfo
from mmreplay._util.trees import Path
from mmreplay.errors import UnknownTaskError

Bounds = dict[tuple[int, int], tuple[int, int]]
"""The `start` and `stop` of stored ranges, by the task's id and the shard's number."""


class TaskParts:
    """This asks the shards about one task. The task, its selections and its writers share the object."""

    def __init__(self, cluster: Cluster, name: str, id: int) -> None:
        self.cluster, self.name, self.id = cluster, name, id
        self._fields: dict[Path, Field] = {}  # They never change once they are known.

    def infos(self, of_all: bool = False, target: str | None = None) -> dict[int, PartInfo]:
        """Return, in the shards' order, what each that answers says of the task or of its selection."""
        answers = self.cluster.ask(("info", target or self.name), of_all=of_all)
        found = {shard: info for shard, info in sorted(answers.items()) if info and info.id == self.id}
        if not found:
            raise UnknownTaskError(f"task {self.name!r} was dropped from {self.cluster.path}")
        return found

    def first_info(self) -> PartInfo:
        return next(iter(self.infos().values()))

    def bounds(self) -> Bounds:
        return {(self.id, shard): (info.start, info.stop) for shard, info in self.infos().items()}

    def fields(self) -> dict[Path, Field]:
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
