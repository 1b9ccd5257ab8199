"""`ShardedTask`, whose steps lie on all shards, and its selections."""

# A task uses the private methods of its writers, and a selection those of its task.
# ruff: noqa: SLF001

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn
from weakref import WeakSet

import numpy as np

from mmreplay._api.base.editing import Purge
from mmreplay._api.base.source import Selectable
from mmreplay._api.base.task import BaseTask
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._conditions.criteria import Criterion, EpisodeCriterion, StepCriterion, equality_key
from mmreplay._conditions.functions import UserFunction
from mmreplay._sampling.executor import assemble
from mmreplay._sampling.request import SampleRequest
from mmreplay._schema.conversion import conform, merge_keywords
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutPolicy
from mmreplay._schema.labels import NO_IDS, OWN_COLUMNS, Label, require_same_kind
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._sharding import editing
from mmreplay._sharding.cluster import call_all
from mmreplay._sharding.parts import Bounds, TaskParts
from mmreplay._sharding.sampler import ShardSampler
from mmreplay._sharding.shard import SelectionName
from mmreplay._sharding.source import POLL_S, ShardedSource, plan_pieces, sample_batches
from mmreplay._sharding.timeline import Timeline
from mmreplay._sharding.writer import ShardedWriter
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch, Path, nest
from mmreplay.errors import ArgumentError


def _refuse(call: str, remedy: str) -> NoReturn:
    raise ArgumentError(f"{call} cannot be sharded; {remedy}")


class ShardedSteps(ShardedSource, Selectable):
    """What a `ShardedTask` and its selections share."""

    def __init__(self, sampler: ShardSampler, parts: TaskParts) -> None:
        self._sampler = sampler
        self._parts = parts
        self._cluster = parts.cluster

    def _target(self) -> str:
        """Return the name to send to the shards: the task's name, or for a selection a `SelectionName`."""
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
        infos = self._cluster.in_one_timeline(lambda: self._parts.infos(target=self._target()))
        return sum(info.count for info in infos.values())

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexing by position", "shards share no order, so use read(ids)")

    def stats(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task has no statistics."""
        _refuse("stats", "compute them from a large sample")

    def priorities(self, ids: Any = None) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task's priorities cannot be read back."""
        _refuse("priorities", "read them from a shard's own buffer")

    def _first_ids(self, ids: Ids) -> Ids:
        self._send_own_steps()
        calls = {n: ("first_ids", self.name, own) for n, (_, own) in self._cluster.ids_by_shard(ids).items()}
        return np.concatenate([NO_IDS, *self._cluster.ask(calls, of_all=True).values()])

    def _update_priorities(self, ids: Ids, priorities: Array, began_in: Timeline | None = None) -> None:
        if not (np.isfinite(priorities) & (priorities >= 0))[ids >= 0].all():
            raise ArgumentError(
                "priorities must be finite and at least 0; pass abs(error) plus a small constant"
            )
        # A missing shard does no harm: its steps keep their old priorities, and get weights that match those.
        self._on_steps("update_priorities", ids, priorities.ravel().take, of_all=False, began_in=began_in)

    def _on_steps(
        self,
        method: str,
        ids: Ids,
        values_at: Callable[[Ids], Any],
        of_all: bool,
        began_in: Timeline | None = None,
    ) -> None:
        """Have each shard call `task.method(local_ids, values)` for those of the `ids` that it holds.

        `values_at` takes their indices in the flattened `ids`, and returns their values. `began_in` is the
        timeline that the client knew of when the user's call began, if that call has asked the shards since.
        """
        by_shard, first = self._cluster.ids_by_shard(ids.ravel()), began_in or self._cluster.timeline

        def send() -> None:
            rewinds = self._cluster.own_timeline().number - first.number
            if rewinds > 1:
                return  # A shard knows only which ids its last rewind has taken back.
            calls = {
                shard: ("on_steps", self.name, method, local_ids, values_at(indices), rewinds > 0)
                for shard, (indices, local_ids) in by_shard.items()
            }
            self._cluster.ask(calls, of_all=of_all)

        self._cluster.in_one_timeline(send)

    def _bounds_for(self, request: SampleRequest) -> Bounds:
        return self._parts.bounds()

    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        return sample_batches(self._sampler, request, [[self._target()]], np.full((batches, 1), n), (n,))

    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch:
        self._send_own_steps()
        return self._cluster.in_one_timeline(self._read_from_shards, request, ids)

    def _read_from_shards(self, request: SampleRequest, ids: Ids | None) -> Batch:
        by_shard = {} if ids is None else self._cluster.ids_by_shard(ids.ravel(), allow_padding=False)
        wanted: dict[int, Ids | None] = {shard: local_ids for shard, (_, local_ids) in by_shard.items()}
        if not wanted:  # All steps are wanted, or none. Even then some shard must tell the fields.
            wanted = dict.fromkeys(range(self._cluster.count), None if ids is None else NO_IDS)
        target = self._target()
        calls = {n: ("read", target, local, request.view, request.prefixes) for n, local in wanted.items()}
        answers = self._cluster.ask(calls, of_all=True, patient=True)
        pieces, count = [], 0
        for shard, batch in sorted(answers.items()):
            if size := len(batch["ids"]):
                pieces.append((batch, by_shard[shard][0] if by_shard else np.arange(count, count + size)))
                count += size
        if not pieces:
            return dict(max(answers.values(), key=len))  # A shard that knows the fields sends the most keys.
        return assemble(plan_pieces(pieces, request.view), (count,) if ids is None else ids.shape)

    def _episode_table(self, target: str, with_discarded: bool = False) -> EpisodeColumns:
        """Return the episodes of all shards, in the shards' order."""
        answers = self._cluster.ask(("episodes", target, with_discarded), of_all=True, patient=True)
        return EpisodeColumns.concatenate([part for _, part in sorted(answers.items()) if part is not None])


class ShardedSelection(ShardedSteps):
    """Like a `Selection`, but of a sharded task. It is made by `select` and `split`."""

    def __init__(self, task: "ShardedTask", criteria: tuple[Criterion, ...]) -> None:
        super().__init__(task._sampler, task._parts)
        self._whole = task
        self._criteria = criteria
        self._uid = os.urandom(8).hex()
        # The last result of `_target`, as (the state that it was computed for, the name).
        self._resolved: tuple[Any, SelectionName] | None = None
        self._labels: dict[str, Label] = {}  # The labels seen on any shard, with dtypes but no values.
        self._cached_in = self._cluster.timeline  # The timeline that those two were found in.
        self._identity = self._cluster.path, self.name, equality_key(criteria)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedSelection) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def _make_selection(self, criteria: tuple[Criterion, ...]) -> "ShardedSelection":
        return self._whole._make_selection(criteria)

    def _send_own_steps(self) -> None:
        self._whole._send_own_steps()

    def _target(self) -> str:
        """Return the selection's `SelectionName`, with criteria that each shard can apply by itself.

        A criterion that needs all episodes is evaluated here, and replaced by the ids that it chooses. Any
        other criterion on episodes is given the labels of all shards, since a shard may lack some of them.
        """
        if self._cached_in != self._cluster.own_timeline():
            self._resolved, self._labels, self._cached_in = None, {}, self._cluster.own_timeline()
        on_episodes = {i: each for i, each in enumerate(self._criteria) if isinstance(each, EpisodeCriterion)}
        needs_all = any(each.needs_all for each in on_episodes.values())
        # An empty table with the labels seen so far. If a criterion names another, ask the shards again.
        seen = EpisodeColumns(dict.fromkeys(OWN_COLUMNS, NO_IDS), self._labels)
        infos = {}
        if needs_all or any(each.describe_unknown_label(seen) for each in on_episodes.values()):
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
        """Return the `SelectionName` for these criteria, which may be just the selection's first few."""
        target = SelectionName(self.name)
        target.uid, target.criteria = f"{self._uid}-{len(criteria)}", tuple(criteria)
        target.version = str(list(map(str, criteria))) + self._version()
        target.key = ", ".join(map(str, self._criteria))
        return target

    def episodes(self) -> dict[str, Array]:
        self._send_own_steps()
        return self._cluster.in_one_timeline(lambda: self._episode_table(self._target())).shown()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedSelection, (self._whole, self._criteria)

    def __repr__(self) -> str:
        criteria = ", ".join(map(str, self._criteria)) or "all steps"
        return f"<mmreplay selection of {self._whole!r}: {criteria}>"


class ShardedTask(ShardedSteps, BaseTask):
    """Like `Task`, and made by `ShardedBuffer.task`. It can be passed to Ray's tasks and actors.

    Reading first sends the steps that this object's own `add` is holding back. Any call may raise a
    `ShardError`.

    A selection's `where=` function runs on the shards. Its `episodes=` function runs in the client, on the
    table of all shards. `label`, `update_attrs`, `purge` and `rewrite` need every shard that they concern,
    and if one crashes meanwhile the others may have the change. In that case, make the call again.
    """

    _LONGEST_NAP_S = POLL_S
    _writer: ShardedWriter

    def __init__(self, sampler: ShardSampler, parts: TaskParts) -> None:
        super().__init__(sampler, parts)
        self._writer = ShardedWriter(parts, is_tasks_own=True)
        self._writers = WeakSet[ShardedWriter]()  # The writers made by this object, for `flush`.

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedTask, (self._sampler, self._parts)

    def __repr__(self) -> str:
        return f"<mmreplay ShardedTask {self.name!r} in {self._cluster.path}>"

    @property
    def id(self) -> int:
        return self._parts.current_id()

    @property
    def capacity(self) -> int | None:
        return sum(info.capacity or 0 for info in self._parts.infos(of_all=True).values()) or None

    def _semantics(self) -> TaskSemantics:
        return self._parts.semantics()

    def _set_semantics(self, semantics: TaskSemantics) -> None:
        if any(info.semantics.lacks(semantics) for info in self._parts.infos().values()):
            for only_checks in (True, False):  # A first pass only checks, so that a refusal changes no shard.
                call = ("set_semantics", self.name, semantics, only_checks)
                self._cluster.ask(call, of_all=True, patient=True)
            self._parts.infos()  # A writer needs the new settings if a rewind removes the task.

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

    def _make_selection(self, criteria: tuple[Criterion, ...]) -> ShardedSelection:
        named = self._cluster.in_one_timeline(lambda: tuple(map(self._parts.with_named_steps, criteria)))
        return ShardedSelection(self, named)

    def _known_fields(self) -> dict[Path, Field]:
        return self._parts.fields()

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Add a step as `Task.add` does, but return no id. The step is sent to its shard within 0.2 s."""
        self._writer.add(merge_keywords(step, values))

    def flush(self) -> None:
        """Send the waiting steps of this object and of its writers, and wait until the shards have them."""
        call_all([self._writer.flush, *(writer._flush_for_task for writer in list(self._writers))])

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
        self._writer._send_quietly()

    def clear(self) -> None:
        self.flush()
        self._cluster.ask(("on_task", self.name, "clear"), of_all=True, patient=True)

    def _prioritize(self, alpha: float) -> None:
        if any(info.alpha != alpha for info in self._parts.infos().values()):
            self._cluster.ask(("on_task", self.name, "prioritize", alpha), of_all=True, patient=True)
            self._parts.infos()  # A writer needs the new settings if a rewind removes the task.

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
            for shard, (rows, local_ids) in self._cluster.ids_by_shard(ids).items()
        }
        self._cluster.ask(calls, of_all=True, patient=True)

    def _episodes(self, with_discarded: bool) -> dict[str, Array]:
        self._send_own_steps()
        return self._episode_table(self.name, with_discarded).shown()

    def consumer(self, name: str) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task has no consumers."""
        _refuse("consumer", "shards share no order, so record into a local task")

    def extend_from(
        self, source: Any, *, only_new: bool = False, join: bool = False, transform: Any = None
    ) -> NoReturn:
        """Raise an `ArgumentError`, since a sharded task cannot be copied into."""
        _refuse("extend_from", "write the source's batches with extend")

    def _purge(self, drop_checkpoints: bool, dry_run: bool) -> Purge:
        self._send_own_steps()
        return editing.purge(self._parts, drop_checkpoints, dry_run)

    def _rewrite(self, ids: Ids, leaves: dict[Path, Any]) -> int:
        self._send_own_steps()
        return editing.rewrite(self._parts, ids, leaves)

    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None:
        fields = {path: field for path, field in self._parts.fields().items() if path in leaves}
        rows = conform(leaves, ids.shape, fields, self.name)

        def values_at(indices: Ids) -> Batch:
            return nest((path, array[indices]) for path, array in rows.items())

        self._on_steps("update", ids, values_at, of_all=True)
