"""Reading some steps of a sharded task: all that are not discarded, or a selection."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from mmreplay._api.base.selectable import Selectable
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._conditions.criteria import Criterion, EpisodeCriterion, StepCriterion, equality_key
from mmreplay._conditions.functions import UserFunction
from mmreplay._sampling.executor import assemble
from mmreplay._sampling.request import SampleRequest
from mmreplay._schema.labels import NO_IDS, OWN_COLUMNS, Label
from mmreplay._sharding import ids as cluster_ids
from mmreplay._sharding.offers import Selecting
from mmreplay._sharding.pieces import draw_batches, parts_of
from mmreplay._sharding.source import Bounds, ShardedSource
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError
from mmreplay.integrations.ray._parts import Parts


def refuse(call: str, remedy: str) -> NoReturn:
    raise ArgumentError(f"{call} cannot be sharded; {remedy}")


class ShardedSteps(ShardedSource, Selectable):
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

    def _make_selection(self, criteria: tuple[Criterion, ...]) -> "ShardedSelection":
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
        # A step that keeps its old priority is still weighted rightly, so a missing shard does no harm.
        self._on_steps("update_priorities", ids, priorities.ravel().take, of_all=False)

    def _on_steps(self, method: str, ids: Ids, values_at: Callable[[Ids], Any], of_all: bool) -> None:
        shares = cluster_ids.by_shard(ids.ravel(), self._parts.cluster.count, least=-1)
        self._parts.cluster.ask(
            {n: ("on_task", self.name, method, own, values_at(at)) for n, (at, own) in shares.items()},
            of_all=of_all,
        )

    def _bounds_for(self, request: SampleRequest) -> Bounds:
        return self._parts.bounds()

    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        return draw_batches(self._drawer, request, [[self._target()]], lambda: [n], (n,), batches, None)

    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch:
        self._send_own_steps()
        shares = {} if ids is None else cluster_ids.by_shard(ids.ravel(), self._parts.cluster.count, least=0)
        wanted: dict[int, Ids | None] = {n: own for n, (_, own) in shares.items()} or {
            n: None if ids is None else ids.ravel() for n in range(self._parts.cluster.count)
        }
        target = self._target()
        calls = {n: ("read", target, own, request.view, request.prefixes) for n, own in wanted.items()}
        answers = self._parts.cluster.ask(calls, of_all=True, patient=True)
        pieces, count = [], 0
        for shard, batch in sorted(answers.items()):
            if size := len(batch["ids"]):
                pieces.append((batch, shares[shard][0] if shares else np.arange(count, count + size)))
                count += size
        if not pieces:
            return dict(max(answers.values(), key=len))  # One that knows the fields.
        return assemble(parts_of(pieces, request.view), (count,) if ids is None else ids.shape)

    def _table(self, target: str, with_discarded: bool = False) -> EpisodeColumns:
        answers = self._parts.cluster.ask(("episodes", target, with_discarded), of_all=True, patient=True)
        return EpisodeColumns.joined(
            [columns for _, columns in sorted(answers.items()) if columns is not None]
        )


class ShardedSelection(ShardedSteps):
    """Like a `Selection`. Made by `select` and `split`."""

    def __init__(self, task: Any, criteria: tuple[Criterion, ...]) -> None:
        self._whole, self._criteria = task, criteria
        self._drawer, self._parts = task._drawer, task._parts  # noqa: SLF001 (both are `ShardedSteps`)
        self._send_own_steps = task._send_own_steps  # noqa: SLF001
        self._uid = os.urandom(8).hex()
        self._resolved: tuple[Any, Selecting] | None = None  # With the states that it is for.
        self._labels: dict[str, Label] = {}  # Those that any shard is known to have, without values.
        self._semantics = self._parts.cluster.path, self.name, equality_key(criteria)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedSelection) and self._semantics == other._semantics

    def __hash__(self) -> int:
        return hash(self._semantics)

    def _task(self) -> ShardedSteps:
        task: ShardedSteps = self._whole
        return task

    def _target(self) -> str:
        on_episodes = {i: each for i, each in enumerate(self._criteria) if isinstance(each, EpisodeCriterion)}
        needs_all = any(each.needs_all for each in on_episodes.values())
        known = EpisodeColumns(dict.fromkeys(OWN_COLUMNS, NO_IDS), self._labels)
        facts = {}
        if needs_all or any(each.lack(known) for each in on_episodes.values()):
            facts = self._parts.facts()
            self._labels = self._labels | {k: v for own in facts.values() for k, v in own.labels.items()}
        states = self._version(), needs_all and {n: own.state for n, own in facts.items()}
        if (resolved := self._resolved) is None or resolved[0] != states:
            criteria = list(self._criteria)
            for place, each in on_episodes.items():
                if each.needs_all:
                    table = self._table(self._named(criteria[:place]))
                    criteria[place] = replace(each, condition=table.own["first_ids"][each.mask(table)])
                else:
                    criteria[place] = replace(each, other_labels=self._labels)
            self._resolved = resolved = states, self._named(criteria)
        return resolved[1]

    def _version(self) -> str:
        """It changes when the shards must hear of a new label, or that a function's variable has changed."""
        conditions = [each.condition for each in self._criteria if isinstance(each, StepCriterion)]
        changes = [each.change() for each in conditions if isinstance(each, UserFunction)]
        return str([*self._labels, *(change.name for change in changes if change is not None)])

    def _named(self, criteria: list[Criterion]) -> Selecting:
        target = Selecting(self.name)
        target.uid, target.criteria = f"{self._uid}-{len(criteria)}", tuple(criteria)
        target.version = str(list(map(str, criteria))) + self._version()
        target.key = ", ".join(map(str, self._criteria))
        return target

    def episodes(self) -> dict[str, Array]:
        self._send_own_steps()
        return self._table(self._target()).shown()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedSelection, (self._whole, self._criteria)

    def __repr__(self) -> str:
        return (
            f"<mmreplay selection of {self._whole!r}: {', '.join(map(str, self._criteria)) or 'all steps'}>"
        )
