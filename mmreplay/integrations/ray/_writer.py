"""A client's streams. Steps are checked at once, and sent in batches that are each stored once."""

import math
import os
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import ray
from numpy.typing import ArrayLike

from mmreplay._schema import conversion
from mmreplay._schema.encoded import encode_images, size_in_bytes
from mmreplay._schema.jumps import AS_THE_TASK, CutAtJumps, CutPolicy, KeyChangeDetector, require_successions
from mmreplay._schema.roles import Roles
from mmreplay._sharding import ids as cluster_ids
from mmreplay._sharding.receipts import SERIAL_BITS, Write
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import Closing
from mmreplay._util.tensors import copy_to_host
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ArgumentError, ClosedError, Error, ShardError, StorageWarning
from mmreplay.integrations.ray._parts import Parts

_BATCH_STEPS = 512
_BATCH_BYTES = 4 << 20
_DELAY_S = 0.2


class ShardedWriter(Closing):
    """Like `Writer`, on one shard, and made by `ShardedTask.writer`. An unpickled copy starts new episodes.

    A step is acknowledged once `extend`, `end_episode`, `flush` or `close` has returned after it was given.
    A call that raises a `ShardError` has still taken its steps: do not give them again. Safe between threads.
    """

    def __init__(
        self,
        task: Parts,
        num_envs: int | None = None,
        cutting: CutPolicy = AS_THE_TASK,
        shard: int | None = None,
    ) -> None:
        self._task, self._cluster = task, task.cluster
        self.num_envs = conversion.checked_num_envs(num_envs)
        self._wanted_shard = (
            None if shard is None else whole_number("shard", shard, 0, self._cluster.count - 1)
        )
        self._cutting, self._needs_successions = cutting, cutting.at_jumps == CutAtJumps.ALWAYS
        self._keys = None if cutting.key is None else KeyChangeDetector(cutting.key, self.num_envs or 1)
        self._lock = threading.RLock()
        self._waiting: list[tuple[dict[Path, Array], Ids, Array]] = []
        self._waiting_steps = self._waiting_bytes = 0
        self._timer: threading.Timer | None = None
        self._unanswered: Write | None = None
        self._loss: Error | None = None  # For the next call that would acknowledge something.
        self._loss_told: Error | None = None
        self._ended = np.zeros(self.num_envs or 1, bool)  # In case the shard never hears of it.
        self._closed = False
        self._number = self._serial = 0
        self._last_ids: Ids = np.empty(0, np.int64)
        self.shard: int | None = None
        """Where its streams are, once it has sent steps."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedWriter, (self._task, self.num_envs, self._cutting, self._wanted_shard)

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> None:
        """Like `Writer.add`, with `step` or `values`, and `where`. It has no id, and is sent in 0.2 s.

        If the shard has refused earlier steps, as on a full disk, it raises that error and takes no step.
        """
        leading = () if self.num_envs is None else (self.num_envs,)
        values, where = copy_to_host(conversion.merge_keywords(step, values), where)
        with self._lock:
            # A missing shard is replaced by another. After a refusal, all further steps would be lost too.
            if not isinstance(self._loss, ShardError):
                self._raise_loss()
            self._take(values, leading, conversion.checked_mask(where, self.num_envs))
            if self._waiting_steps >= _BATCH_STEPS or self._waiting_bytes >= _BATCH_BYTES:
                self._send_and_warn()
            elif self._timer is None:
                self._timer = threading.Timer(_DELAY_S, self._send_quietly)
                self._timer.daemon = True
                self._timer.start()

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Like `Writer.extend`, with `steps` or `values`. It waits for the shard, and returns the ids."""
        (values,) = copy_to_host(conversion.merge_keywords(steps, values))
        leading = (conversion.count_steps(values), *([] if self.num_envs is None else [self.num_envs]))
        with self._lock:
            self._take(values, leading, None)
            ids = self._send()
            self._raise_loss()
        return ids[len(ids) - math.prod(leading) :].reshape(leading)

    def end_episode(self, where: ArrayLike | None = None) -> None:
        """End the open episodes, or those of the mask `where`, and wait for the shard."""
        mask = conversion.checked_mask(where, self.num_envs)
        with self._lock:
            self._require_open()
            self._ended |= (ends := np.ones(self.num_envs or 1, bool) if mask is None else mask)
            self._send(ends=ends)
            self._raise_loss()

    def flush(self) -> None:
        """Send what is waiting. It raises if any step since the last such call may be lost."""
        with self._lock:
            self._send()
            self._raise_loss()

    def _flush_for_another(self) -> None:
        """Whoever gave the steps must still hear of a loss."""
        with self._lock:
            self._send()
            if self._loss is not None and self._loss is not self._loss_told:
                self._loss_told = self._loss
                raise self._loss

    def close(self) -> None:
        """Flush, and leave the open episodes cut."""
        with self._lock:
            if not self._closed:
                self._send(closes=not self._cluster.closed)
                self._closed = True
                self._raise_loss()

    def _require_open(self) -> None:
        if self._closed or self._cluster.closed:
            raise ClosedError(f"this writer for task {self._task.name!r} is closed; make a new one")

    def _raise_loss(self) -> None:
        loss, self._loss = self._loss, None
        if loss is not None:
            raise loss

    def _take(self, values: dict[str, Any], leading: conversion.Leading, mask: Array | None) -> None:
        self._require_open()
        leaves, name = flatten(values), self._task.name
        if not (fields := self._task.fields()):
            fields = conversion.infer_fields(leaves, leading, self._task.meaning())
            conversion.conform(leaves, leading, fields, name)
            fields = self._task.define(fields)
        if self._needs_successions:
            require_successions(Roles(fields, self._task.meaning()))
            self._needs_successions = False
        rows = conversion.conform(leaves, leading, fields, name)
        rows = {path: array.copy() if mask is None else array[mask] for path, array in rows.items()}
        rows = encode_images(rows, fields)
        envs = np.arange(math.prod(leading)) % (self.num_envs or 1) if mask is None else np.flatnonzero(mask)
        if len(envs):
            jumps = np.zeros(len(envs), np.uint8)
            if self._keys:
                jumps = self._keys.find(rows, envs)
                self._keys.remember(rows, envs)
            firsts = envs[: len(self._ended)]
            jumps[: len(firsts)] |= self._ended[firsts]
            self._ended[firsts] = False
            self._waiting.append((rows, envs, jumps))
            self._waiting_steps += len(envs)
            self._waiting_bytes += sum(map(size_in_bytes, rows.values()))

    def _send_quietly(self) -> None:
        """What cannot be sent is kept for the next call."""
        with self._lock, suppress(Error):
            self._send_and_warn()

    def _send_and_warn(self) -> None:
        """A collector that only adds would not hear of a loss otherwise."""
        known = self._loss
        self._send()
        if self._loss is not known:
            warnings.warn(str(self._loss), StorageWarning, stacklevel=3)

    def _send(self, ends: Array | None = None, closes: bool = False) -> Ids:
        """It raises if steps are kept for another try, and notes it if they are lost."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._unanswered is not None:
            self._deliver(self._unanswered)
        if not self._waiting and (self.shard is None or (ends is None and not closes)):
            return np.empty(0, np.int64)
        if self.shard is None or (self.shard not in self._cluster.present() and not self._cluster.strict):
            self._settle()
        parts = self._waiting
        paths = parts[0][0] if parts else {}
        rows = {
            path: np.concatenate([part[0][path] for part in parts]) if parts[1:] else paths[path]
            for path in paths
        }
        envs = np.concatenate([np.empty(0, np.int64), *(part[1] for part in parts)])
        jumps = np.concatenate([np.empty(0, np.uint8), *(part[2] for part in parts)])
        self._serial = (self._serial + 1) % (1 << SERIAL_BITS)
        receipt, task = self._number << SERIAL_BITS | self._serial, self._task
        write = Write(
            task.name,
            task.id,
            receipt,
            task.fields(),
            rows,
            envs,
            jumps,
            self._last_ids,
            ends,
            closes,
            self._cutting.at_jumps,
        )
        # It is kept until it is answered, also through a Ctrl-C.
        self._unanswered, self._waiting, self._waiting_steps, self._waiting_bytes = write, [], 0, 0
        return self._deliver(write)

    def _settle(self) -> None:
        """Begin new streams: on this node's shard if it has one."""
        cluster, luck = self._cluster, int.from_bytes(os.urandom(8), "little")
        if not (present := cluster.present()):
            raise cluster.error(range(cluster.count))
        node = ray.get_runtime_context().get_node_id()
        near = [n for n in present if n == self._wanted_shard] or [
            n for n in present if cluster.homes[n] == node
        ]
        if cluster.strict and self._wanted_shard not in (None, *present):
            raise cluster.error([self._wanted_shard or 0])
        self.shard = (near or present)[luck % len(near or present)]
        self._number, self._serial = luck >> (SERIAL_BITS + 1), 0
        self._last_ids = np.full(self.num_envs or 1, -1)

    def _deliver(self, write: Write) -> Ids:
        if (shard := self.shard) is None:
            raise ArgumentError("the writer has no shard")

        def retry() -> None:
            write.is_retry = True

        try:
            answers = self._cluster.call({shard: ("write", write)}, retry)
        except ClosedError:
            raise
        except Error as refusal:
            return self._give_up(refusal)
        finally:
            retry()
        if shard not in answers:
            count = len(write.envs)
            if self._cluster.strict:
                raise self._cluster.error([shard], f"; its {count} steps are kept for the next call")
            # It may be stored there, so it must not go anywhere else.
            return self._give_up(self._cluster.error([shard], f"; {count} steps sent to it may be lost"))
        self._unanswered, self._last_ids = None, write.last_ids_after(first := answers[shard])
        return cluster_ids.joined(shard, first + np.arange(len(write.envs)))

    def _give_up(self, loss: Error) -> Ids:
        """What follows starts new streams, so that no window spans the gap."""
        self._loss, self._unanswered, self.shard = loss, None, None
        return np.empty(0, np.int64)


# For the task and the buffer that a writer belongs to.
send_quietly = ShardedWriter._send_quietly  # noqa: SLF001
flush_for_another = ShardedWriter._flush_for_another  # noqa: SLF001
