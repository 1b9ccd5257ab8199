"""Storing each write once, however often it is sent, and in whatever order its copies arrive.

A write's receipt is a field of its steps, so nothing else can disagree with them after a crash. While it
runs, a shard also remembers each writer's last receipt, and so ignores a copy that arrives late.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmreplay._api.selection import handle_of
from mmreplay._api.stream_appender import StreamAppender
from mmreplay._api.task import Task
from mmreplay._engine.live.log import TaskLog
from mmreplay._schema.encoded import mark_pre_encoded
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutAtJumps, CutPolicy
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.trees import Path, nest

RECEIPT = ("_receipt",)
"""The field that says which write stored a step. Being part of the step, it is there exactly when that is."""
SERIAL_BITS = 24

_IDLE_WRITER_S = 600


@dataclass
class Write:
    """Steps of one client's streams, to be stored once however often they are sent."""

    task: str
    task_id: int
    receipt: int  # The writer's number, above the write's.
    fields: dict[Path, Field]
    rows: dict[Path, Array]
    envs: Ids
    jumps: Array
    last_ids: Ids  # Of the streams before it, for a shard that has restarted.
    ends: Array | None = None  # The streams whose episodes end after it.
    closes: bool = False
    cuts: CutAtJumps = CutAtJumps.AS_THE_TASK
    is_retry: bool = False  # Whether a shard that has restarted since may have stored it.

    def last_ids_after(self, first_id: int) -> Ids:
        last_ids = self.last_ids.copy()
        np.maximum.at(last_ids, self.envs, first_id + np.arange(len(self.envs)))
        return last_ids


class _Writer(NamedTuple):
    appending: StreamAppender
    heard_at: float
    receipt: int  # Of its last write,
    first_id: int  # and the answer to that.


class Receiver:
    """A shard's side of its clients' writers. One that goes silent is closed, and can be taken up again."""

    def __init__(self) -> None:
        self._writers: dict[int, _Writer] = {}  # By number, least recently used first.

    def store(self, task: Task, write: Write) -> int:
        """Returns the first step's id."""
        now, number, count = time.monotonic(), write.receipt >> SERIAL_BITS, len(write.envs)
        known, log = self._writers.get(number), handle_of(task).log()
        if known and (known.receipt - write.receipt) % (1 << SERIAL_BITS) < 1 << (SERIAL_BITS - 1):
            return known.first_id  # If it is older than the last, nobody waits for the answer.
        first = _find(log, write) if write.is_retry and count else None
        appending = (
            known.appending
            if known
            else StreamAppender(handle_of(task), len(write.last_ids), CutPolicy(write.cuts))
        )
        if known is None:
            last_ids = write.last_ids if first is None else write.last_ids_after(first)
            appending.resume(_still_own(log, write, last_ids))
        if first is None:
            rows = nest(mark_pre_encoded(write.rows | {RECEIPT: np.full(count, write.receipt)}))
            first = (
                appending.convert_and_add(rows, (count,), write.envs, None, write.jumps)
                if count
                else task.stop
            )
        if write.ends is not None:
            appending.end(write.ends)
        if write.closes:
            appending.close()
        self._writers.pop(number, None)
        self._writers[number] = _Writer(appending, now, write.receipt, first)
        while now - self._writers[oldest := next(iter(self._writers))].heard_at > _IDLE_WRITER_S:
            self._writers.pop(oldest).appending.close()
        return first


def _find(log: TaskLog, write: Write) -> int | None:
    """The first id of a write that is stored already."""
    start, stop = log.bounds()
    for first, last in blocks(max(start, int(_still_own(log, write, write.last_ids).max()) + 1), stop, 8):
        if len(found := np.flatnonzero(log.read(RECEIPT, first, last) == write.receipt)):
            # Its first rows may have been evicted, so it is told by its last.
            tail = log.read(RECEIPT, at := first + int(found[0]), min(at + len(write.envs), stop))
            return at + int((tail == write.receipt).sum()) - len(write.envs)
    return None


def _still_own(log: TaskLog, write: Write, ids: Ids) -> Ids:
    """After a power cut, a writer's ids may be unwritten or another's. Those become -1."""
    start, stop = log.bounds()
    ids = np.where((ids >= start) & (ids < stop), ids, -1)
    return np.where(log.take(RECEIPT, ids) >> SERIAL_BITS == write.receipt >> SERIAL_BITS, ids, -1)
