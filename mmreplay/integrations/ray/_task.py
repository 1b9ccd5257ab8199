"""A task whose steps lie on all shards."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from mmreplay._base.arguments import Array, Batch, Ids, Path, nest
from mmreplay._base.conversion import conform, merged
from mmreplay._base.fields import Field
from mmreplay._base.jumps import JumpDetector
from mmreplay._sampling.batches import Request
from mmreplay._sampling.executor import assemble
from mmreplay._sampling.pooling import ids as cluster_ids
from mmreplay._sampling.pooling.drawer import Drawer
from mmreplay._sampling.pooling.pieces import draw_batches, parts_of
from mmreplay._sources.any_task import AnyTask
from mmreplay._sources.pooled import NAP_S, Bounds, PooledSource
from mmreplay.errors import ArgumentError, Error
from mmreplay.integrations.ray._parts import Parts
from mmreplay.integrations.ray._writer import ShardedWriter, flush_for_another, send_quietly


class ShardedTask(PooledSource, AnyTask):
    """Like `Task`, and made by `ShardedBuffer.task`. It can be passed to Ray's tasks and actors.

    Reading first sends the steps that this object's own `add` is holding back. Any call may raise a
    `ShardError`.
    """

    _LONGEST_NAP_S = NAP_S
    _writer: ShardedWriter

    def __init__(self, drawer: Drawer, parts: Parts) -> None:
        self._drawer, self._parts, self._cluster = drawer, parts, parts.cluster
        self._writer = ShardedWriter(parts)
        self._writers = WeakSet[ShardedWriter]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedTask, (self._drawer, self._parts)

    def __repr__(self) -> str:
        return f"<mmreplay ShardedTask {self.name!r} in {self._cluster.path}>"

    @property
    def name(self) -> str:
        return self._parts.name

    @property
    def id(self) -> int:
        return self._parts.id

    @property
    def capacity(self) -> int | None:
        return sum(facts.capacity or 0 for facts in self._parts.facts(of_all=True).values()) or None

    @property
    def attrs(self) -> dict[str, Any]:
        return self._parts.facts().popitem()[1].attrs

    @property
    def alpha(self) -> float | None:
        return self._parts.facts().popitem()[1].alpha

    def sizes(self) -> dict[int, int]:
        """Return the number of stored steps, by the number of each shard that answers."""
        self._send_own_steps()
        return {number: facts.stop - facts.start for number, facts in self._parts.facts().items()}

    def _fill(self) -> tuple[int, int | None]:
        self._send_own_steps()
        facts = self._parts.facts().values()
        capacity = sum(own.capacity or 0 for own in facts) if len(facts) == self._cluster.count else 0
        return sum(own.stop - own.start for own in facts), capacity or None

    def _known_fields(self) -> dict[Path, Field]:
        return self._parts.fields()

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Like `Task.add`, with `step` or `values`; but it is sent within 0.2 s, and has no id."""
        self._writer.add(merged(step, values))

    def flush(self) -> None:
        """Have the steps of this object and of its writers acknowledged."""
        each([self._writer.flush, *(partial(flush_for_another, writer) for writer in list(self._writers))])

    def writer(
        self, num_envs: int | None = None, *, cut_on_jump: bool = False, shard: int | None = None
    ) -> ShardedWriter:
        """Like `Task.writer`, with `num_envs` and `cut_on_jump`.

        Its streams go to `shard`, or else to one on the node where it is used, or else to any.
        """
        return self._new_writer(num_envs, JumpDetector if cut_on_jump else None, shard)

    def _new_writer(
        self, num_envs: int | None, detector: type[JumpDetector] | None, shard: int | None = None
    ) -> ShardedWriter:
        self._writers.add(writer := ShardedWriter(self._parts, num_envs, detector, shard))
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
        if any(facts.alpha != alpha for facts in self._parts.facts().values()):
            self._cluster.ask(("on_task", self.name, "prioritize", alpha), of_all=True, patient=True)

    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None:
        fields = {path: field for path, field in self._parts.fields().items() if path in leaves}
        rows = conform(leaves, ids.shape, fields, self._parts.notices)
        self._on_steps("update", ids, lambda places: nest((path, a[places]) for path, a in rows.items()))

    def _update_priorities(self, ids: Ids, priorities: Array) -> None:
        if not (np.isfinite(priorities) & (priorities >= 0))[ids >= 0].all():
            raise ArgumentError(
                "priorities must be finite and at least 0; pass abs(error) plus a small constant"
            )
        self._on_steps("update_priorities", ids, priorities.ravel().take)

    def _on_steps(self, method: str, ids: Ids, values_at: Callable[[Ids], Any]) -> None:
        shares = cluster_ids.by_shard(ids.ravel(), self._cluster.count, least=-1)
        self._cluster.ask(
            {n: ("on_task", self.name, method, own, values_at(at)) for n, (at, own) in shares.items()}
        )

    # Reading

    def _bounds_for(self, request: Request) -> Bounds:
        return self._parts.bounds()

    def _draw_several(self, request: Request, n: int, batches: int) -> list[Batch]:
        return draw_batches(self._drawer, request, [[self.name]], lambda: [n], (n,), batches, None)

    def _read(self, request: Request, ids: Ids | None) -> Batch:
        self._send_own_steps()
        shares = {} if ids is None else cluster_ids.by_shard(ids.ravel(), self._cluster.count, least=0)
        wanted: dict[int, Ids | None] = {n: own for n, (_, own) in shares.items()} or {
            n: None if ids is None else ids.ravel() for n in range(self._cluster.count)
        }
        calls = {n: ("read", self.name, own, request.view, request.prefixes) for n, own in wanted.items()}
        answers = self._cluster.ask(calls, of_all=ids is not None, patient=True)
        pieces, count = [], 0
        for shard, batch in sorted(answers.items()):
            if size := len(batch["ids"]):
                pieces.append((batch, shares[shard][0] if shares else np.arange(count, count + size)))
                count += size
        if not pieces:
            return dict(max(answers.values(), key=len))  # One that knows the fields.
        return assemble(parts_of(pieces, request.view), (count,) if ids is None else ids.shape)

    def episodes(self) -> dict[str, Array]:
        self._send_own_steps()
        answers = sorted(self._cluster.ask(("on_task", self.name, "episodes"), patient=True).items())
        parts = [own | {"first_ids": cluster_ids.joined(n, own["first_ids"])} for n, own in answers if own]
        parts = [part for part in parts if len(part["lengths"])] or parts
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def each(calls: list[Callable[[], object]]) -> None:
    """Make all the calls, then raise the first failure."""
    failures = []
    for call in calls:
        try:
            call()
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
