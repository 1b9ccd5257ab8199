"""Reading some steps of a sharded task: all that are not discarded, or a selection."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from mmreplay._base.arguments import Array, Batch, Ids
from mmreplay._base.labels import DEFAULTS, NO_IDS, OWN_COLUMNS
from mmreplay._sampling.batches import Request
from mmreplay._sampling.criteria import Criterion, Episodes
from mmreplay._sampling.executor import assemble
from mmreplay._sampling.pooling import ids as cluster_ids
from mmreplay._sampling.pooling.offers import Selecting
from mmreplay._sampling.pooling.pieces import draw_batches, parts_of
from mmreplay._sources.pooled import Bounds, PooledSource
from mmreplay._sources.selectable import Selectable
from mmreplay.errors import ArgumentError
from mmreplay.integrations.ray._parts import Parts


def refuse(call: str, remedy: str) -> NoReturn:
    raise ArgumentError(f"{call} cannot be sharded; {remedy}")


class ShardedSteps(PooledSource, Selectable):
    """What a `ShardedTask` and its selections share."""

    _parts: Parts

    def _target(self) -> str:
        """What the shards know these steps by."""
        return self.name

    @property
    def name(self) -> str:
        """The task's name in its buffer."""
        return self._parts.name

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""
        return self._parts.facts().popitem()[1].alpha

    def __len__(self) -> int:
        self._send_own_steps()
        return sum(facts.count for facts in self._parts.facts(target=self._target()).values())

    def __getitem__(self, index: Any) -> NoReturn:
        refuse("indexing by position", "shards share no order, so use read(ids)")

    def stats(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse all `arguments` and `options`: a sharded task has no statistics."""
        refuse("stats", "compute them from a large sample")

    def priorities(self, ids: Any = None) -> NoReturn:
        """Refuse any `ids`: a sharded task's priorities cannot be read back."""
        refuse("priorities", "read them from a shard's own buffer")

    def _selected(self, criteria: tuple[Criterion, ...]) -> "ShardedSelection":
        return ShardedSelection(self._task(), criteria)

    def _task(self) -> "ShardedSteps":
        return self

    def _first_ids(self, ids: Ids) -> Ids:
        self._send_own_steps()
        shares = cluster_ids.by_shard(ids, self._parts.cluster.count, least=-1)
        calls = {n: ("first_ids", self.name, own) for n, (_, own) in shares.items()}
        return np.concatenate([NO_IDS, *self._parts.cluster.ask(calls, of_all=True).values()])

    def _update_priorities(self, ids: Ids, priorities: Array) -> None:
        if not (np.isfinite(priorities) & (priorities >= 0))[ids >= 0].all():
            raise ArgumentError(
                "priorities must be finite and at least 0; pass abs(error) plus a small constant"
            )
        self._on_steps("update_priorities", ids, priorities.ravel().take)

    def _on_steps(self, method: str, ids: Ids, values_at: Callable[[Ids], Any]) -> None:
        shares = cluster_ids.by_shard(ids.ravel(), self._parts.cluster.count, least=-1)
        self._parts.cluster.ask(
            {n: ("on_task", self.name, method, own, values_at(at)) for n, (at, own) in shares.items()}
        )

    def _bounds_for(self, request: Request) -> Bounds:
        return self._parts.bounds()

    def _draw_several(self, request: Request, n: int, batches: int) -> list[Batch]:
        return draw_batches(self._drawer, request, [[self._target()]], lambda: [n], (n,), batches, None)

    def _read(self, request: Request, ids: Ids | None) -> Batch:
        self._send_own_steps()
        shares = {} if ids is None else cluster_ids.by_shard(ids.ravel(), self._parts.cluster.count, least=0)
        wanted: dict[int, Ids | None] = {n: own for n, (_, own) in shares.items()} or {
            n: None if ids is None else ids.ravel() for n in range(self._parts.cluster.count)
        }
        target = self._target()
        calls = {n: ("read", target, own, request.view, request.prefixes) for n, own in wanted.items()}
        answers = self._parts.cluster.ask(calls, of_all=ids is not None, patient=True)
        pieces, count = [], 0
        for shard, batch in sorted(answers.items()):
            if size := len(batch["ids"]):
                pieces.append((batch, shares[shard][0] if shares else np.arange(count, count + size)))
                count += size
        if not pieces:
            return dict(max(answers.values(), key=len))  # One that knows the fields.
        return assemble(parts_of(pieces, request.view), (count,) if ids is None else ids.shape)

    def _table(self, target: str, with_discarded: bool = False) -> dict[str, Array]:
        answers = sorted(self._parts.cluster.ask(("episodes", target, with_discarded), patient=True).items())
        parts = [own | {"first_ids": cluster_ids.joined(n, own["first_ids"])} for n, own in answers if own]
        # A shard knows only the labels that its own episodes have had.
        labels = {name: own for part in parts for name, own in part.items() if name not in OWN_COLUMNS}
        parts = [part for part in parts if len(part["lengths"])] or parts[:1]
        for part in parts:
            for name in labels.keys() - part.keys():
                part[name] = np.full(
                    len(part["lengths"]), DEFAULTS[labels[name].dtype.kind], labels[name].dtype
                )
        return {key: np.concatenate([part[key] for part in parts]) for key in (*OWN_COLUMNS, *labels)}


class ShardedSelection(ShardedSteps):
    """Like a `Selection`. Made by `select` and `split`."""

    def __init__(self, task: Any, criteria: tuple[Criterion, ...]) -> None:
        self._whole, self._criteria = task, criteria
        self._drawer, self._parts = task._drawer, task._parts  # noqa: SLF001 (both are `ShardedSteps`)
        self._send_own_steps = task._send_own_steps  # noqa: SLF001
        self._uid = os.urandom(8).hex()
        self._resolved: tuple[Any, Selecting] | None = None  # With the shards' states that it is for.

    def _task(self) -> ShardedSteps:
        task: ShardedSteps = self._whole
        return task

    def _target(self) -> str:
        functions = [
            i
            for i, each in enumerate(self._criteria)
            if isinstance(each, Episodes) and callable(each.condition)
        ]
        states = functions and {n: facts.state for n, facts in self._parts.facts().items()}
        if (resolved := self._resolved) is None or resolved[0] != states:
            criteria: list[Any] = list(self._criteria)
            for place in functions:
                table = self._table(self._named(criteria[:place]))
                first_ids = table["first_ids"].copy()
                criteria[place] = Episodes(first_ids[criteria[place].mask(table)], criteria[place].is_rest)
            self._resolved = resolved = states, self._named(criteria)
        return resolved[1]

    def _named(self, criteria: list[Any]) -> Selecting:
        target = Selecting(self.name)
        target.uid, target.criteria = f"{self._uid}-{len(criteria)}", tuple(criteria)
        target.version, target.key = str(list(map(str, criteria))), ", ".join(map(str, self._criteria))
        return target

    def episodes(self) -> dict[str, Array]:
        self._send_own_steps()
        return self._table(self._target())

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedSelection, (self._whole, self._criteria)

    def __repr__(self) -> str:
        return (
            f"<mmreplay selection of {self._whole!r}: {', '.join(map(str, self._criteria)) or 'all steps'}>"
        )
