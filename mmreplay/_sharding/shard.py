"""A shard, which owns one ordinary buffer and answers the clients' calls, one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from mmreplay._api import editing
from mmreplay._api.buffer import Mode, open, store_of
from mmreplay._api.internal import declare_fields, episode_first_ids, random_of
from mmreplay._api.selection import handle_of
from mmreplay._conditions.criteria import Criterion, SplitSide
from mmreplay._engine.durability import task_changes
from mmreplay._engine.editing.corrections import check_rewrite
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.named_steps import stored_checksums
from mmreplay._engine.live.selector import Selector
from mmreplay._engine.query.episode_table import episode_columns
from mmreplay._sampling.executor import UNPADDED, seeded_random
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import TaskSlots
from mmreplay._sampling.steps import StepSet, WindowRule, count_in_range, steps_at_one_moment
from mmreplay._sampling.views.view import View
from mmreplay._schema.fields import Field
from mmreplay._schema.labels import Label
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._sharding.checkpoints.jobs import JobOutcome, JobRunner
from mmreplay._sharding.checkpoints.keeper import CheckpointKeeper
from mmreplay._sharding.cluster import STEP_BITS, join_ids
from mmreplay._sharding.offers import Offer, offer_proposals, offer_slots
from mmreplay._sharding.receipts import RECEIPT, ShardWrite, WriteReceiver
from mmreplay._sharding.timeline import Timeline
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.system import is_at
from mmreplay._util.trees import Batch, Path
from mmreplay.errors import EmptyError, Error, UnknownTaskError

SlotsQuery = Callable[[TaskSlots], Any]
ProposalRequest = tuple[str, int, int | None, float]
"""A client's request for `size` proposals from one task, as (task, size, newest, largest_mass).

A proposal is a slot that the pick has drawn, and that may yet prove invalid. The proposals must come from the
`newest` steps of the shard's part, unless `newest` is None. `largest_mass` is the largest mass in that task
that the client has heard of from any shard.
"""

_MOST_SELECTIONS = 64  # How many selections a shard caches. Any other costs a new scan of its task.
_TASK_ID = "_cluster_task_id"  # The attr in which the other shards keep the id that shard 0 gave the task.


@dataclass(frozen=True)
class PartInfo:
    """What a shard tells of its part of a task, or of a selection."""

    id: int
    start: int
    stop: int
    count: int  # The number of steps that are selected and not discarded.
    capacity: int | None
    alpha: float | None
    semantics: TaskSemantics
    attrs: dict[str, Any]
    first_attrs: dict[str, Any]  # The task was created with these.
    fields: dict[Path, Field]
    labels: dict[str, Label]  # These labels hold no values, and only give their dtypes.
    state: tuple[int, ...]  # This differs after any change of the task that can affect a selection.


class SelectionName(str):
    """A task's name that stands for a selection of that task. A shard takes it wherever it takes a name.

    A function of the episodes' table must see all shards' episodes together, so the client runs it and puts
    the chosen ids in its place in `criteria`.
    """

    uid: str  # The key under which a shard caches the selection's steps.
    version: str  # Text that changes whenever the criteria do.
    key: str  # A description of the selection, like `StepSet.key`.
    criteria: tuple[Criterion, ...]


class Shard:
    """The buffer in one shard's directory. Clients name its public methods in a `Call`.

    Where a method takes `options`, those are the view, the pick and the fields of a `SampleRequest`.
    """

    _keeper: CheckpointKeeper  # It is made whenever the buffer is opened.

    def __init__(self, path: str, number: int, sync_every: float | None, node: str) -> None:
        self._path, self._number, self._sync_every, self._node = path, number, sync_every, node
        self._id_offset = number << STEP_BITS
        self._buffer: Any = None
        self._timeline = Timeline()  # The timeline that the writers and selectors below belong to.
        self._receiver = WriteReceiver()
        self._jobs = JobRunner()
        # (version, selector) by the `uid` of the selection. The least recently used comes first.
        self._selectors: dict[str, tuple[str, Selector]] = {}

    def call(self, method: str, *arguments: Any) -> Any:
        """Run the method of that name, after opening the buffer if it is not open.

        An error of this library is returned and not raised, so that the client can raise it unchanged.
        """
        try:
            # A new client begins with one of these two calls. A shard outlives its clients, so an earlier one
            # may have closed or deleted the buffer.
            if self._buffer is not None and method in ("node", "create") and not self._is_open():
                self._buffer, self._receiver = None, WriteReceiver()
            if self._buffer is None:
                # A restarted shard never creates its buffer: one whose directory is gone must not seem empty.
                mode: Mode = "a" if method == "create" else "r+"
                buffer = open(self._path, mode, sync_every=self._sync_every)
                self._keeper, self._buffer = CheckpointKeeper(store_of(buffer)), buffer
            return getattr(self, method)(*arguments)
        except Error as error:
            return error

    def _is_open(self) -> bool:
        """Return whether the buffer is open, and its directory is still at the shard's path."""
        return not self._buffer.closed and is_at(store_of(self._buffer).root.directory, self._path)

    # Checkpoints and timelines

    def call_in(self, number: int, method: str, *arguments: Any) -> Any:
        """Run a method if the shard is in the timeline with that number. Otherwise return its `Timeline`."""
        timeline = self._keeper.rewinder.timeline
        if timeline.number != number:
            return timeline
        if timeline != self._timeline:
            self._timeline, self._receiver, self._selectors = timeline, WriteReceiver(), {}
            self._buffer._follow_rewind()  # noqa: SLF001 (as `Buffer.rewind` does)
        return getattr(self, method)(*arguments)

    def follow(self, timeline: Timeline) -> None:
        self._keeper.rewinder.follow(timeline)

    def on_checkpoints(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `CheckpointKeeper`, or with a dotted name one of its rewinder."""
        return attrgetter(method)(self._keeper)(*arguments)

    # The buffer and its tasks

    def node(self) -> str:
        return self._node

    create = node  # `call` creates the buffer when it sees this name, so nothing is left to do.

    def sync_every(self) -> float | None:
        return self._sync_every

    def on_buffer(self, method: str) -> None:
        """Call the buffer's `flush` or `close`."""
        if method == "close":
            self._keeper.close()
        getattr(self._buffer, method)()

    def on_task(self, name: str, method: str, *arguments: Any) -> Any:
        """Call a public method of a task. It does nothing if this shard lacks the task."""
        return getattr(self._buffer[name], method)(*arguments) if name in self._buffer else None

    def on_steps(self, name: str, method: str, ids: Ids, values: Any, is_late: bool) -> None:
        """Call a task's `update` or `update_priorities`, but skip the steps that a rewind has taken back."""
        if name in self._buffer:
            getattr(self._buffer[name], method)(self._without_abandoned(name, ids, is_late), values)

    def _without_abandoned(self, name: str, ids: Ids, is_late: bool) -> Ids:
        """Return the ids with -1 for the steps that the last rewind has taken back.

        If the call `is_late`, its ids are from before the rewind, and do not mean the steps that have got
        them since.
        """
        abandoned = self._keeper.rewinder.abandoned_ids(name)
        if not abandoned:
            return ids
        first = abandoned.start if is_late else max(abandoned.start, self._buffer[name].stop)
        return np.where((ids >= first) & (ids < abandoned.stop), -1, ids)

    def task_ids(self) -> dict[str, int]:
        infos = {name: self.info(name) for name in self._buffer.tasks}
        return {name: info.id for name, info in infos.items() if info}

    def info(self, name: str) -> PartInfo | None:
        return self._run_read(name, _describe_part) if name in self._buffer else None

    def create_task(self, name: str, capacity: int | None, attrs: dict[str, Any], task_id: int | None) -> Any:
        """Create a task unless it exists, and return its `PartInfo`.

        Shard 0 gets None as `task_id`, and chooses the id. The other shards get that id, and keep it in an
        attr.
        """
        if name not in self._buffer:
            attrs = attrs if task_id is None else attrs | {_TASK_ID: task_id}
            self._buffer.task(name, capacity=capacity, attrs=attrs)
        return self.info(name)

    def create_task_like(self, name: str, old: PartInfo, task_id: int | None) -> Any:
        """Do as `create_task` does, with all the settings of a part that a rewind has removed."""
        if name not in self._buffer:
            self.create_task(name, old.capacity, old.first_attrs, task_id)
            self.set_semantics(name, old.semantics, only_checks=False)
            if old.fields:
                self.define(name, old.fields)
            if old.alpha is not None:
                self._buffer[name].prioritize(old.alpha)
        return self.info(name)

    def define(self, name: str, fields: Mapping[Path, Field]) -> Any:
        """Give a task these fields and `RECEIPT`, unless it has fields. Return its `PartInfo`."""
        declare_fields(self._buffer[name], {**fields, RECEIPT: Field((), "int64")})
        return self.info(name)

    def set_semantics(self, name: str, semantics: TaskSemantics, only_checks: bool) -> None:
        handle_of(self._buffer[name]).change(task_changes.set_semantics, semantics, only_checks)

    def drop(self, name: str) -> None:
        if name in self._buffer:
            self._buffer.drop(name)

    # Writing

    def write(self, write: ShardWrite) -> int:
        """Store a writer's steps once, and return the first one's id."""
        task = self._buffer[write.task]
        if handle_of(task).log().attrs.get(_TASK_ID, task.id) != write.task_id:
            raise UnknownTaskError(f"task {write.task!r} was dropped; ask the buffer for it anew")
        if write.fields and not task.fields:
            self.define(write.task, write.fields)
        return self._receiver.store(task, write)

    def label(self, name: str, ids: Ids, labels: dict[str, Array]) -> None:
        self._buffer[name].label(ids, **labels)

    def update_attrs(self, name: str, attrs: dict[str, Any]) -> None:
        self._buffer[name].update_attrs(**attrs)

    # Erasing and correcting. `editing.py` has the client's side.

    def poll_purge(self, key: str, name: str, dry_run: bool) -> JobOutcome | None:
        """Purge a task as a job, so that the shard goes on serving. It drops no checkpoint."""
        return self._jobs.poll(key, partial(self._buffer[name].purge, dry_run=dry_run))

    def rewrite(self, name: str, ids: Ids, leaves: dict[Path, Any], is_late: bool, only_checks: bool) -> int:
        handle, ids = handle_of(self._buffer[name]), self._without_abandoned(name, ids, is_late)
        if only_checks:
            handle.run_read(check_rewrite, ids, leaves)
            return 0
        return editing.rewrite(handle, ids, leaves)

    # Reading

    def episodes(self, task: str, with_discarded: bool) -> Any:
        """Return the `EpisodeColumns` of a task or selection, or None if this shard lacks the task."""
        if task not in self._buffer:
            return None
        if isinstance(task, SelectionName):
            return self._run_read(task, lambda log, step_set: step_set.episodes(log)).for_cluster()
        columns = handle_of(self._buffer[task]).run_scan(episode_columns, with_discarded, self._id_offset)
        return columns.for_cluster()

    def first_ids(self, name: str, ids: Ids) -> Ids:
        return join_ids(self._number, episode_first_ids(self._buffer[name], ids))

    def checksums(self, name: str, ids: Ids) -> Ids:
        return handle_of(self._buffer[name]).run_read(stored_checksums, ids)

    def read(self, name: str, ids: Ids | None, view: Any, fields: Any) -> Batch:
        """Read the steps with these local ids, or all. The client pads the variable-length values."""
        request = SampleRequest(random_of(self._buffer[str(name)]), view, fields=fields)
        request.executor = UNPADDED
        if isinstance(name, SelectionName):
            batch: Batch = self._run_read(name, lambda log, step_set: read(log, request, ids, step_set))
        else:
            batch = handle_of(self._buffer[name]).run_scan(read, request, ids)
        self._prepare_for_client(batch, request.view)
        return batch

    # Drawing. `sampler.py` has the client's side.

    def propose(self, wanted: list[ProposalRequest], options: Any, seed: int) -> list[Offer]:
        """Return an offer for each of the requests in `wanted`. The pick must be an `IndependentPick`."""
        request, offers = SampleRequest(seeded_random(seed), *options), []
        for task, size, newest, largest_mass in wanted:
            try:
                # Pass on the other shards' largest mass, so that new steps get the largest priority of all.
                cursor = handle_of(self._buffer[str(task)]).log().cursor
                cursor.raise_largest_mass(largest_mass)
                largest_mass = cursor.largest_mass
                offer = (
                    Offer() if newest == 0 else self._run_read(task, offer_proposals, request, size, newest)
                )
                self._prepare_for_client(offer.batch, request.view)
                offers.append(replace(offer, largest_mass=largest_mass))
            except (EmptyError, UnknownTaskError):
                offers.append(Offer())
        return offers

    def rows(self, task: str, slots: Ids, options: Any, added: frozenset[str], seed: int) -> Offer:
        """Offer the rows of the slots that a client's pick has drawn."""
        request = SampleRequest(seeded_random(seed), *options)
        offer: Offer = self._run_read(task, offer_slots, request, slots, added)
        self._prepare_for_client(offer.batch, request.view)
        return offer

    def on_slots(self, task: str, rule: WindowRule | None, newest: int | None, query: SlotsQuery) -> Any:
        """Return `query(slots)` for this shard's slots of a task. It serves picks that draw in the client."""
        return self._run_read(task, lambda log, chosen: query(TaskSlots(log, rule, chosen, newest=newest)))

    def _run_read(self, task: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(log, step_set, *arguments)`. The set is None unless the name is a selection's."""
        selector = self._selector(task) if isinstance(task, SelectionName) else None
        handle = handle_of(self._buffer[str(task)])
        return handle.run_read(lambda log: function(log, selector and selector.members(log), *arguments))

    def _selector(self, task: SelectionName) -> Selector:
        """Return the cached selector of a selection, with its criteria brought up to date, or a new one."""
        if task.uid in self._selectors:
            version, selector = self._selectors.pop(task.uid)
            if version != task.version:
                selector.revise(list(map(self._localise, task.criteria)))
        else:
            selector = Selector(list(map(self._localise, task.criteria)), self._id_offset)
        self._selectors[task.uid] = task.version, selector
        if len(self._selectors) > _MOST_SELECTIONS:
            del self._selectors[next(iter(self._selectors))]
        return selector

    def _localise(self, criterion: Criterion) -> Criterion:
        """Have a criterion by ids check its steps if there has been a rewind since it was made.

        Its note has the number of the cluster's timeline, which need not be that of the shard's own buffer.
        """
        if isinstance(criterion, SplitSide) or criterion.named is None:
            return criterion
        is_current = criterion.named.timeline == self._timeline.number
        return replace(criterion, named=None if is_current else replace(criterion.named, timeline=-1))

    def _prepare_for_client(self, batch: Batch, view: View) -> None:
        """Remove the field `RECEIPT` from a batch, and turn its local ids into ids of the sharded task."""
        if batch:
            for level in (batch, *(batch[name] for name in view.groups if name in batch)):
                level.pop(RECEIPT[0], None)
                level["ids"] = join_ids(self._number, level["ids"])


def _describe_part(log: TaskLog, step_set: StepSet | None) -> PartInfo:
    state = log.cursor.state()  # It is read first, so that a later change is noticed.
    step_set, start, stop = steps_at_one_moment(log, step_set or log.undiscarded())
    return PartInfo(
        id=log.attrs.get(_TASK_ID, log.id),
        start=start,
        stop=stop,
        count=count_in_range(step_set, start, stop),
        capacity=log.capacity,
        alpha=log.alpha,
        semantics=log.semantics,
        attrs={key: value for key, value in log.current_attrs().items() if key != _TASK_ID},
        first_attrs={key: value for key, value in log.attrs.items() if key != _TASK_ID},
        fields={path: field for path, field in log.fields.items() if path != RECEIPT},
        labels={name: Label.empty(label.dtype) for name, label in log.labels.now().items()},
        state=state,
    )
