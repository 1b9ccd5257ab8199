"""A client's streams into a sharded task. Steps are checked at once, and sent in writes of many steps.

At most one write is unanswered. It is kept until its shard answers, and is sent again before anything else.
`receipts.py` explains how the shard stores it only once. If the shard refuses the write, or is missing and
the cluster is not strict, the write is *lost*. It may or may not be stored, the next call that would
acknowledge steps raises an error, and new streams begin.

A step belongs to the timeline in which it was given. If a rewind ends that before the step is stored, it is
dropped without an error, just as it would have been taken back if it had been stored.
"""

# `_ResumableStreams` uses the private methods of its writer.
# ruff: noqa: SLF001

import math
import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._api.base.task import ended_ids
from mmreplay._schema import conversion
from mmreplay._schema.conversion import encode_images, size_in_bytes
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import AS_THE_TASK, CutAtJumps, CutPolicy, KeyChangeDetector, require_successions
from mmreplay._schema.roles import Roles
from mmreplay._sharding.cluster import join_ids, split_ids
from mmreplay._sharding.parts import TaskParts
from mmreplay._sharding.receipts import SERIAL_BITS, ShardWrite
from mmreplay._sharding.timeline import Timeline, TimelineEnded
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids, copy_to_host
from mmreplay._util.classes import Closing
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ClosedError, Error, ShardError, StorageWarning

# `add` sends the waiting steps once they reach this count or this size, and else after this delay.
_SEND_AT_STEPS = 512
_SEND_AT_BYTES = 4 << 20
_DELAY_S = 0.2


class _WaitingSteps(NamedTuple):
    """The steps of one call, checked and not yet sent. The members are as in `ShardWrite`."""

    rows: dict[Path, Array]
    envs: Ids
    jumps: Array


class _ResumableStreams:
    """A writer as the `WriterRegistry` sees it. These methods are no part of the writer's own interface."""

    def __init__(self, writer: "ShardedWriter") -> None:
        self._writer = weakref.ref(writer)  # A cycle would keep a writer that was dropped in the registry.

    def last_ids(self) -> Ids:
        writer = self._writer()
        return np.empty(0, np.int64) if writer is None else writer._acknowledged_ids()

    def go_on_after_rewind(self, ids: Ids, is_restored: bool) -> None:
        if writer := self._writer():
            writer._go_on_after_rewind(ids, is_restored)

    def cut(self) -> None:
        if writer := self._writer():
            writer._cut()


class ShardedWriter(Closing):
    """Like `Writer`, on one shard, and made by `ShardedTask.writer`. An unpickled copy starts new episodes.

    A step is acknowledged, which means that its shard has stored it, once `extend`, `end_episode`, `flush` or
    `close` has returned after the step was given. A call that raises a `ShardError` has still taken its
    steps: do not give them again. Threads can share a writer.
    """

    def __init__(
        self,
        task: TaskParts,
        num_envs: int | None = None,
        cutting: CutPolicy = AS_THE_TASK,
        shard: int | None = None,
        is_tasks_own: bool = False,
    ) -> None:
        self._task, self._cluster = task, task.cluster
        self.num_envs = conversion.checked_num_envs(num_envs)
        last_shard = self._cluster.count - 1
        self._wanted_shard = None if shard is None else whole_number("shard", shard, 0, last_shard)
        self._cutting, self._must_check_roles = cutting, cutting.at_jumps == CutAtJumps.ALWAYS
        # With `cutting.key`, an episode is cut wherever the value of that field changes.
        self._by_key = None if cutting.key is None else KeyChangeDetector(cutting.key, self.num_envs or 1)
        self._lock = threading.RLock()
        self._waiting: list[_WaitingSteps] = []
        self._waiting_steps = self._waiting_bytes = 0
        self._fields: dict[Path, Field] = {}  # The task's fields in this timeline, once steps are given.
        self._timer: threading.Timer | None = None
        self._unanswered: ShardWrite | None = None
        self._loss: Error | None = None  # The error of a lost write, for the next acknowledging call.
        # The loss that the task's or the buffer's `flush` has raised already.
        self._reported_loss: Error | None = None
        # The next step of these streams must begin an episode, even if the shard never heard of their ends.
        self._ended = np.zeros(self.num_envs or 1, bool)
        self._closed = False
        self._number = self._serial = 0  # The writer's random number and its count of writes, for receipts.
        self._last_ids: Ids = np.empty(0, np.int64)
        self.shard: int | None = None
        """The number of the shard that has this writer's streams. It is None until steps are sent."""
        self._timeline = self._cluster.timeline  # The streams and all unsent steps belong to it.
        self._is_restored: bool | None = None  # See `ShardWrite`.
        self._resumable = _ResumableStreams(self)
        self._cluster.writers.add(
            self._resumable, task.name, "task" if is_tasks_own else f"writer({self.num_envs})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedWriter, (self._task, self.num_envs, self._cutting, self._wanted_shard)

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> None:
        """Add a step as `Writer.add` does, but return no ids. The step is sent to the shard within 0.2 s.

        If the shard has refused earlier steps, as on a full disk, `add` raises that error and takes no step.
        """
        leading = () if self.num_envs is None else (self.num_envs,)
        values, where = copy_to_host(conversion.merge_keywords(step, values), where)
        with self._lock:
            # Raise a shard's refusal now, since further steps would be lost too. A `ShardError` can wait,
            # since another shard takes over from a missing one.
            if not isinstance(self._loss, ShardError):
                self._raise_loss()
            self._require_open()
            self._follow(self._cluster.present_timeline(self.shard))
            self._take(values, leading, conversion.checked_mask(where, self.num_envs))
            if self._waiting_steps >= _SEND_AT_STEPS or self._waiting_bytes >= _SEND_AT_BYTES:
                self._send_and_warn()
            elif self._timer is None:
                self._timer = threading.Timer(_DELAY_S, self._send_quietly)
                self._timer.daemon = True
                self._timer.start()

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Add steps as `Writer.extend` does. It waits for the shard, and returns their ids."""
        (values,) = copy_to_host(conversion.merge_keywords(steps, values))
        count = conversion.count_steps(values)
        leading = (count,) if self.num_envs is None else (count, self.num_envs)
        with self._lock:
            while True:
                self._follow(self._cluster.timeline)
                timeline = self._timeline
                self._take(values, leading, None)
                ids = self._send()
                self._raise_loss()
                # If the write was dropped, the rewind may have come before this call, so it is made again.
                if len(ids) or self._timeline == timeline:
                    break
        # The write may begin with steps that `add` had left waiting.
        return ids[len(ids) - math.prod(leading) :].reshape(leading)

    def end_episode(self, where: ArrayLike | None = None) -> Any:
        """End the open episodes, or those of the mask `where`. Wait, and return the last ids."""
        mask = conversion.checked_mask(where, self.num_envs)
        with self._lock:
            self._require_open()
            ends = np.ones(self.num_envs or 1, bool) if mask is None else mask
            self._ended |= ends
            self._send(ends=ends)
            self._raise_loss()
            return ended_ids(self._acknowledged_ids(), mask, self.num_envs)

    def flush(self) -> None:
        """Send the waiting steps. Raise an error if any step since the last acknowledgement may be lost."""
        with self._lock:
            self._send()
            self._raise_loss()

    def _flush_for_task(self) -> None:
        """Flush for the task or the buffer.

        A loss is raised here only once. It is also kept, since the writer's own user must hear of it too.
        """
        with self._lock:
            self._send()
            if self._loss is not None and self._loss is not self._reported_loss:
                self._reported_loss = self._loss
                raise self._loss

    def close(self) -> None:
        """Flush, and leave the open episodes cut."""
        with self._lock:
            if not self._closed:
                self._send(closes=not self._cluster.closed)
                self._closed = True
                self._cluster.writers.remove(self._resumable)
                self._raise_loss()

    # Rewinds. The first three methods are for `_ResumableStreams`.

    def _acknowledged_ids(self) -> Ids:
        """Return the id of each stream's last acknowledged step, or -1 if it has none in this timeline."""
        with self._lock:
            if self.shard is None or self._timeline != self._cluster.timeline:
                return np.full(self.num_envs or 1, -1)
            return join_ids(self.shard, self._last_ids)

    def _go_on_after_rewind(self, ids: Ids, is_restored: bool) -> None:
        """Have the next write continue the streams from these steps, where the shard finds that right."""
        shards, local_ids = split_ids(ids)
        shard = int(shards.max())
        with self._lock:
            self._follow(self._cluster.timeline)
            is_unused = self.shard is None and not self._waiting
            if is_unused and shard >= 0 and self._wanted_shard in (None, shard):
                self._task.current_id()  # The next write may have no steps, and so not look at the task.
                self._begin_streams(shard)
                self._last_ids, self._is_restored = local_ids, is_restored

    def _cut(self) -> None:
        """Have every stream's next step begin a new episode."""
        with self._lock:
            self._ended[:] = True

    def _follow(self, timeline: Timeline) -> None:
        """If that is a new timeline, drop the streams and the steps of the old one."""
        if timeline != self._timeline:
            self._unanswered, self._waiting, self._waiting_steps, self._waiting_bytes = None, [], 0, 0
            self._ended[:] = False
            self._timeline, self.shard, self._fields = timeline, None, {}

    def _require_open(self) -> None:
        if self._closed or self._cluster.closed:
            raise ClosedError(f"this writer for task {self._task.name!r} is closed; make a new one")

    def _raise_loss(self) -> None:
        loss, self._loss = self._loss, None
        if loss is not None:
            raise loss

    def _take(self, values: dict[str, Any], leading: conversion.Leading, mask: Array | None) -> None:
        """Check a call's steps, and put a copy of them among the waiting ones."""
        self._require_open()
        leaves, name = flatten(values), self._task.name
        self._fields = fields = self._fields or self._cluster.in_one_timeline(
            self._fields_for, leaves, leading
        )
        rows = conversion.conform(leaves, leading, fields, name)
        rows = {path: array.copy() if mask is None else array[mask] for path, array in rows.items()}
        rows = encode_images(rows, fields)
        envs = np.arange(math.prod(leading)) % (self.num_envs or 1) if mask is None else np.flatnonzero(mask)
        if len(envs):
            jumps = np.zeros(len(envs), np.uint8)
            if self._by_key:
                jumps = self._by_key.find(rows, envs)
                self._by_key.remember(rows, envs)
            # The first rows of a call hold the first step of each of its streams.
            firsts = envs[: len(self._ended)]
            jumps[: len(firsts)] |= self._ended[firsts]
            self._ended[firsts] = False
            self._waiting.append(_WaitingSteps(rows, envs, jumps))
            self._waiting_steps += len(envs)
            self._waiting_bytes += sum(map(size_in_bytes, rows.values()))

    def _fields_for(self, leaves: dict[Path, Any], leading: conversion.Leading) -> dict[Path, Field]:
        """Return the task's fields. If it has none, infer them from these steps."""
        self._task.follow_to_write()
        fields = self._task.fields()
        if not fields:
            fields = conversion.infer_fields(leaves, leading, self._task.semantics())
            conversion.conform(leaves, leading, fields, self._task.name)
            fields = self._task.define(fields)
        if self._must_check_roles:
            require_successions(Roles(fields, self._task.semantics()))
            self._must_check_roles = False
        return fields

    def _send_quietly(self) -> None:
        """Send the waiting steps without raising an error. What cannot be sent is kept for the next call."""
        with self._lock, suppress(Error):
            self._send_and_warn()

    def _send_and_warn(self) -> None:
        """Send the waiting steps. Warn of a loss, since a collector that only adds would not hear of it."""
        earlier_loss = self._loss
        self._send()
        if self._loss is not earlier_loss:
            warnings.warn(str(self._loss), StorageWarning, stacklevel=3)

    def _send(self, ends: Array | None = None, closes: bool = False) -> Ids:
        """Send the waiting steps as one write, and return their ids.

        The write also ends the episodes in the mask `ends`, and with `closes` it closes the streams. If the
        steps are kept for another try, raise an error. If they are lost, set `_loss` and return no ids.
        """
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._follow(self._cluster.timeline)
        if self._unanswered is not None:
            self._deliver(self._unanswered)
        if not self._waiting and (self.shard is None or (ends is None and not closes)):
            return np.empty(0, np.int64)
        if self.shard is None or (self.shard not in self._cluster.present() and not self._cluster.strict):
            self._choose_shard()
        waiting, task = self._waiting, self._task
        rows = waiting[0].rows if waiting else {}
        if len(waiting) > 1:
            rows = {path: np.concatenate([steps.rows[path] for steps in waiting]) for path in rows}
        self._serial = (self._serial + 1) % (1 << SERIAL_BITS)
        write = ShardWrite(
            task=task.name,
            task_id=task.id,
            receipt=(self._number << SERIAL_BITS) | self._serial,
            fields=self._fields,
            rows=rows,
            envs=np.concatenate([np.empty(0, np.int64), *(steps.envs for steps in waiting)]),
            jumps=np.concatenate([np.empty(0, np.uint8), *(steps.jumps for steps in waiting)]),
            last_ids=self._last_ids,
            ends=ends,
            closes=closes,
            cuts=self._cutting.at_jumps,
            is_restored=self._is_restored,
        )
        # One statement moves the steps into the write, so that a Ctrl-C neither loses nor doubles them.
        self._unanswered, self._waiting, self._waiting_steps, self._waiting_bytes = write, [], 0, 0
        return self._deliver(write)

    def _choose_shard(self) -> None:
        """Begin new streams: on the shard that was asked for, or else on this node's, or else on any."""
        cluster = self._cluster
        present = cluster.present()
        if not present:
            raise cluster.error(range(cluster.count))
        if self._wanted_shard in present:
            choices = [self._wanted_shard]
        elif self._wanted_shard is not None and cluster.strict:
            raise cluster.error([self._wanted_shard])
        else:
            node = cluster.own_node()
            choices = [shard for shard in present if cluster.node_of[shard] == node] or present
        self._begin_streams(choices[int.from_bytes(os.urandom(4)) % len(choices)])

    def _begin_streams(self, shard: int) -> None:
        self.shard, self._is_restored = shard, None
        # The number has as many bits as leave a receipt within a positive int64.
        self._number, self._serial = int.from_bytes(os.urandom(8)) >> (SERIAL_BITS + 1), 0
        self._last_ids = np.full(self.num_envs or 1, -1)

    def _deliver(self, write: ShardWrite) -> Ids:
        """Send a write to the shard, and return the ids of its steps, or no ids if the write is lost."""
        shard = cast(int, self.shard)  # The shard is never None while a write is unanswered.

        def mark_as_retry() -> None:
            write.is_retry = True

        try:
            answers = self._cluster.call_in(self._timeline, {shard: ("write", write)}, mark_as_retry)
        except TimelineEnded:
            self._follow(self._cluster.timeline)
            return np.empty(0, np.int64)
        except ClosedError:
            raise
        except Error as refusal:
            return self._give_up(refusal)
        finally:
            mark_as_retry()  # If the write is ever sent again, the shard may have stored it.
        if shard not in answers:
            count = len(write.envs)
            if self._cluster.strict:
                raise self._cluster.error([shard], f"; its {count} steps are kept for the next call")
            # The missing shard may have stored the write, so it must not go to another.
            return self._give_up(self._cluster.error([shard], f"; {count} steps sent to it may be lost"))
        first = answers[shard]
        self._unanswered, self._last_ids, self._is_restored = None, write.last_ids_after(first), None
        return join_ids(shard, first + np.arange(len(write.envs)))

    def _give_up(self, loss: Error) -> Ids:
        """Count the unanswered write as lost. Later steps begin new streams, so no window spans the gap."""
        self._loss, self._unanswered, self.shard = loss, None, None
        return np.empty(0, np.int64)
