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
from mmreplay._sharding.parts import Bounds, TaskParts
from mmreplay._sharding.pieces import plan_pieces, sample_batches
from mmreplay._sharding.shard import SelectionName
from mmreplay._sharding.source import ShardedSource
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError


def refuse(call: str, remedy: str) -> NoReturn:
    raise ArgumentError(f"{call} cannot be sharded; {remedy}")


class ShardedSteps(ShardedSource, Selectable):
    """What a `ShardedTask` and its selections share."""

    _parts: TaskParts

    def _target(self) -> str:
        """Return the name by which the shards know these steps."""
        return self.name

    @property
    def name(self) -> str:
        """The task's name in its buffer."""
        return self._parts.name

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""
        return self._parts.first_info().alpha

    def __len__(self) -> int:
        self._send_own_steps()
        return sum(info.count for info in self._parts.infos(target=self._target()).values())

    def __getitem__(self, index: Any) -> NoReturn:
        refuse("indexing by position", "shards share no order, so use read(ids)")

    def stats(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task has no statistics."""
        refuse("stats", "compute them from a large sample")

    def priorities(self, ids: Any = None) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task's priorities cannot be read back."""
        refuse("priorities", "read them from a shard's own buffer")

    def _make_selection(self, criteria: tuple[Criterion, ...]) -> "ShardedSelection":
        return ShardedSelection(self._task(), criteria)

    def _task(self) -> "ShardedSteps":
        return self

    def _first_ids(self, ids: Ids) -> Ids:
        self._send_own_steps()
        shares = cluster_ids.by_shard(ids, self._parts.cluster.count)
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
        """Have each shard call `task.method(ids, values)` for its own ids, whose indices give the values."""
        calls = {
            shard: ("on_task", self.name, method, local_ids, values_at(indices))
            for shard, (indices, local_ids) in cluster_ids.by_shard(
                ids.ravel(), self._parts.cluster.count
            ).items()
        }
        self._parts.cluster.ask(calls, of_all=of_all)

    def _bounds_for(self, request: SampleRequest) -> Bounds:
        return self._parts.bounds()

    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        return sample_batches(self._sampler, request, [[self._target()]], np.full((batches, 1), n), (n,))

    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch:
        self._send_own_steps()
        cluster = self._parts.cluster
        shares = {} if ids is None else cluster_ids.by_shard(ids.ravel(), cluster.count, allow_padding=False)
        wanted: dict[int, Ids | None] = {shard: local_ids for shard, (_, local_ids) in shares.items()}
        if not wanted:  # All steps are wanted, or none. Even then some shard must tell the fields.
            wanted = dict.fromkeys(range(cluster.count), None if ids is None else NO_IDS)
        target = self._target()
        calls = {
            shard: ("read", target, own, request.view, request.prefixes) for shard, own in wanted.items()
        }
        answers = cluster.ask(calls, of_all=True, patient=True)
        pieces, count = [], 0
        for shard, batch in sorted(answers.items()):
            if size := len(batch["ids"]):
                pieces.append((batch, shares[shard][0] if shares else np.arange(count, count + size)))
                count += size
        if not pieces:
            return dict(max(answers.values(), key=len))  # The longest is from a shard that knows the fields.
        return assemble(plan_pieces(pieces, request.view), (count,) if ids is None else ids.shape)

    def _episode_table(self, target: str, with_discarded: bool = False) -> EpisodeColumns:
        answers = self._parts.cluster.ask(("episodes", target, with_discarded), of_all=True, patient=True)
        return EpisodeColumns.concatenate(
            [columns for _, columns in sorted(answers.items()) if columns is not None]
        )


class ShardedSelection(ShardedSteps):
    """Like a `Selection`, but of a sharded task. It is made by `select` and `split`."""

    def __init__(self, task: ShardedSteps, criteria: tuple[Criterion, ...]) -> None:
        self._whole, self._criteria = task, criteria
        self._sampler, self._parts = task._sampler, task._parts  # noqa: SLF001 (both are `ShardedSteps`)
        self._uid = os.urandom(8).hex()
        self._resolved: tuple[Any, SelectionName] | None = None  # The last target, after the state it is for.
        self._labels: dict[str, Label] = {}  # These are known to exist on some shard. They have no values.
        self._identity = self._parts.cluster.path, self.name, equality_key(criteria)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedSelection) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def _task(self) -> ShardedSteps:
        return self._whole

    def _send_own_steps(self) -> None:
        self._whole._send_own_steps()  # noqa: SLF001 (both are `ShardedSteps`)

    def _target(self) -> str:
        """Return the name, with criteria that each shard can apply by itself.

        A criterion that needs all episodes is replaced by the ids that it chooses. The others are told of the
        labels that only other shards have.
        """
        on_episodes = {i: each for i, each in enumerate(self._criteria) if isinstance(each, EpisodeCriterion)}
        needs_all = any(each.needs_all for each in on_episodes.values())
        known = EpisodeColumns(dict.fromkeys(OWN_COLUMNS, NO_IDS), self._labels)
        infos = {}
        if needs_all or any(each.describe_unknown_label(known) for each in on_episodes.values()):
            infos = self._parts.infos()
            self._labels = self._labels | {k: v for info in infos.values() for k, v in info.labels.items()}
        state = self._version(), {shard: info.state for shard, info in infos.items() if needs_all}
        resolved = self._resolved
        if resolved is None or resolved[0] != state:
            criteria = list(self._criteria)
            for index, each in on_episodes.items():
                if each.needs_all:
                    table = self._episode_table(self._named(criteria[:index]))
                    criteria[index] = replace(each, condition=table.builtin["first_ids"][each.mask(table)])
                else:
                    criteria[index] = replace(each, other_labels=self._labels)
            self._resolved = resolved = state, self._named(criteria)
        return resolved[1]

    def _version(self) -> str:
        """Return text that changes when there is a new label, or when a function's variable has changed."""
        conditions = [each.condition for each in self._criteria if isinstance(each, StepCriterion)]
        changes = [each.change() for each in conditions if isinstance(each, UserFunction)]
        return str([*self._labels, *(change.name for change in changes if change is not None)])

    def _named(self, criteria: list[Criterion]) -> SelectionName:
        target = SelectionName(self.name)
        target.uid, target.criteria = f"{self._uid}-{len(criteria)}", tuple(criteria)
        target.version = str(list(map(str, criteria))) + self._version()
        target.key = ", ".join(map(str, self._criteria))
        return target

    def episodes(self) -> dict[str, Array]:
        self._send_own_steps()
        return self._episode_table(self._target()).shown()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedSelection, (self._whole, self._criteria)

    def __repr__(self) -> str:
        return (
            f"<mmreplay selection of {self._whole!r}: {', '.join(map(str, self._criteria)) or 'all steps'}>"
        )
