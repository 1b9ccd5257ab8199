"""A client's way to the parts of one task, which its writers share with it."""

from mmreplay._schema.fields import Field
from mmreplay._schema.meaning import Meaning
from mmreplay._sharding.source import Bounds
from mmreplay._util.trees import Path
from mmreplay.errors import UnknownTaskError
from mmreplay.integrations.ray._cluster import Cluster
from mmreplay.integrations.ray._shard import Facts


class Parts:
    def __init__(self, cluster: Cluster, name: str, id: int) -> None:
        self.cluster, self.name, self.id = cluster, name, id
        self._fields: dict[Path, Field] = {}

    def facts(self, of_all: bool = False, target: str | None = None) -> dict[int, Facts]:
        """By shard: of the task, or of a selection of it."""
        answers = self.cluster.ask(("facts", target or self.name), of_all=of_all)
        if not (found := {n: facts for n, facts in answers.items() if facts and facts.id == self.id}):
            raise UnknownTaskError(f"task {self.name!r} was dropped from {self.cluster.path}")
        return found

    def bounds(self) -> Bounds:
        return {(self.id, number): (facts.start, facts.stop) for number, facts in self.facts().items()}

    def fields(self) -> dict[Path, Field]:
        self._fields = self._fields or next((f.fields for f in self.facts().values() if f.fields), {})
        return self._fields

    def meaning(self) -> Meaning:
        """Return what the first shard that has fields was told. Only such a one has taken its flags."""
        found = [facts for _, facts in sorted(self.facts().items())]
        return next((facts for facts in found if facts.fields), found[0]).meaning

    def define(self, fields: dict[Path, Field]) -> dict[Path, Field]:
        """The first shard that answers decides between clients that try at once."""
        first = min(self.facts())
        facts: Facts = self.cluster.ask({first: ("define", self.name, fields)}, of_all=True)[first]
        self._fields = facts.fields
        return self._fields
