"""A task whose steps lie on all shards."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn
from weakref import WeakSet

from mmreplay._api.base.task import BaseTask
from mmreplay._schema.conversion import conform, merge_keywords
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutPolicy
from mmreplay._schema.labels import require_same_kind
from mmreplay._schema.meaning import Meaning
from mmreplay._sharding import ids as cluster_ids
from mmreplay._sharding.parts import TaskParts
from mmreplay._sharding.sampler import ShardSampler
from mmreplay._sharding.selection import ShardedSteps, refuse
from mmreplay._sharding.source import POLL_S
from mmreplay._sharding.writer import ShardedWriter, flush_for_another, send_quietly
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, nest
from mmreplay.errors import Error


class ShardedTask(ShardedSteps, BaseTask):
    """Like `Task`, and made by `ShardedBuffer.task`. It can be passed to Ray's tasks and actors.

    Reading first sends the steps that this object's own `add` is holding back. Any call may raise a
    `ShardError`.

    A selection's `where=` function runs on the shards. Its `episodes=` function runs in the client, on the
    table of all shards. `label` and `update_attrs` need every shard that they concern, and if one dies
    meanwhile the others may have the change: call them again.
    """

    _LONGEST_NAP_S = POLL_S
    _writer: ShardedWriter

    def __init__(self, sampler: ShardSampler, parts: TaskParts) -> None:
        self._sampler, self._parts, self._cluster = sampler, parts, parts.cluster
        self._writer = ShardedWriter(parts)
        self._writers = WeakSet[ShardedWriter]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedTask, (self._sampler, self._parts)

    def __repr__(self) -> str:
        return f"<mmreplay ShardedTask {self.name!r} in {self._cluster.path}>"

    @property
    def id(self) -> int:
        return self._parts.id

    @property
    def capacity(self) -> int | None:
        return sum(info.capacity or 0 for info in self._parts.infos(of_all=True).values()) or None

    def _semantics(self) -> Meaning:
        return self._parts.meaning()

    def _set_semantics(self, wished: Meaning) -> None:
        if any(info.meaning.lacks(wished) for info in self._parts.infos().values()):
            for only_checks in (True, False):  # No shard takes what another refuses.
                self._cluster.ask(("set_meaning", self.name, wished, only_checks), of_all=True, patient=True)

    def _first_and_current_attrs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        info = self._parts.first_info()
        return info.first_attrs, info.attrs

    def sizes(self) -> dict[int, int]:
        """Return the number of steps that `len` counts, by the number of each shard that answers."""
        self._send_own_steps()
        return {number: info.count for number, info in self._parts.infos().items()}

    def _size_and_capacity(self) -> tuple[int, int | None]:
        self._send_own_steps()
        infos = self._parts.infos().values()
        capacity = sum(info.capacity or 0 for info in infos) if len(infos) == self._cluster.count else 0
        return sum(info.count for info in infos), capacity or None

    def _known_fields(self) -> dict[Path, Field]:
        return self._parts.fields()

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Add a step as `Task.add` does, but return no id. The step is sent to its shard within 0.2 s."""
        self._writer.add(merge_keywords(step, values))

    def flush(self) -> None:
        """Have the steps of this object and of its writers acknowledged."""
        call_all([self._writer.flush, *(partial(flush_for_another, each) for each in list(self._writers))])

    def writer(
        self, num_envs: int | None = None, *, cut_on_jump: bool = False, shard: int | None = None
    ) -> ShardedWriter:
        """Return a writer, as `Task.writer` does.

        Its streams go to the shard number `shard`. By default they go to a shard on the node where the writer
        is used, or to any shard if that node has none.
        """
        return self._new_writer(num_envs, CutPolicy.of_writer(cut_on_jump), shard)

    def _new_writer(
        self, num_envs: int | None, cutting: CutPolicy, shard: int | None = None
    ) -> ShardedWriter:
        writer = ShardedWriter(self._parts, num_envs, cutting, shard)
        self._writers.add(writer)
        return writer

    def _declare(self, fields: dict[Path, Field]) -> None:
        self._parts.define(fields)

    def _commit(self) -> None:
        self.flush()
        self._cluster.ask(("on_buffer", "flush"), patient=True)

    def _send_own_steps(self) -> None:
        send_quietly(self._writer)

    def clear(self) -> None:
        self.flush()
        self._cluster.ask(("on_task", self.name, "clear"), of_all=True, patient=True)

    def _prioritize(self, alpha: float) -> None:
        if any(info.alpha != alpha for info in self._parts.infos().values()):
            self._cluster.ask(("on_task", self.name, "prioritize", alpha), of_all=True, patient=True)

    def _update_attrs(self, attrs: dict[str, Any]) -> None:
        self._cluster.ask(("update_attrs", self.name, attrs), of_all=True, patient=True)

    def _label(self, ids: Ids, labels: dict[str, Array]) -> None:
        self._send_own_steps()
        for info in self._parts.infos().values():
            for name in info.labels.keys() & labels.keys() if len(ids) else ():
                require_same_kind(name, info.labels[name].dtype, labels[name].dtype)
        self._first_ids(ids)  # A wrong id must stop the call before any shard has changed.
        calls = {
            shard: ("label", self.name, local_ids, {name: values[rows] for name, values in labels.items()})
            for shard, (rows, local_ids) in cluster_ids.by_shard(ids, self._cluster.count).items()
        }
        self._cluster.ask(calls, of_all=True, patient=True)

    def _episodes(self, with_discarded: bool) -> dict[str, Array]:
        self._send_own_steps()
        return self._episode_table(self.name, with_discarded).shown()

    def consumer(self, name: str) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task has no consumers."""
        refuse("consumer", "shards share no order, so record into a local task")

    def extend_from(self, source: Any) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task cannot be copied into."""
        refuse("extend_from", "write the source's batches with extend")

    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None:
        fields = {path: field for path, field in self._parts.fields().items() if path in leaves}
        rows = conform(leaves, ids.shape, fields, self.name)
        self._on_steps(
            "update", ids, lambda places: nest((path, a[places]) for path, a in rows.items()), of_all=True
        )


def call_all(calls: list[Callable[[], object]]) -> None:
    """Make all the calls even if some fail, and then raise the first failure."""
    failures = []
    for call in calls:
        try:
            call()
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
