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
from mmreplay._schema.conversion import mark_pre_encoded
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutAtJumps, CutPolicy
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.trees import Path, nest

RECEIPT = ("_receipt",)
"""The field that says which write stored a step. Being part of the step, it is there exactly when that is."""
SERIAL_BITS = 24

_IDLE_WRITER_S = 600


@dataclass
class ShardWrite:
    """Steps of one client's streams, to be stored once however often they are sent."""

    task: str
    task_id: int
    receipt: int  # It has the writer's random number, above the `SERIAL_BITS` that count its writes.
    fields: dict[Path, Field]  # These are for a shard whose part of the task has none yet.
    rows: dict[Path, Array]
    envs: Ids  # This has each row's stream.
    jumps: Array  # It is 1 for a row that must begin an episode.
    last_ids: Ids  # A shard that has restarted goes on from these, the last steps of the writer's streams.
    ends: Array | None = None  # This is a mask of the streams whose episodes end after the rows.
    closes: bool = False  # Whether it is the writer's last write.
    cuts: CutAtJumps = CutAtJumps.AS_THE_TASK
    is_retry: bool = False  # Whether a shard that has restarted since may have stored it.

    def last_ids_after(self, first_id: int) -> Ids:
        """Return the last step of each stream, once the rows have been stored from that id on."""
        last_ids = self.last_ids.copy()
        np.maximum.at(last_ids, self.envs, first_id + np.arange(len(self.envs)))
        return last_ids


class _KnownWriter(NamedTuple):
    """A writer that a shard has heard from, with the receipt of its last write and the answer to that."""

    appender: StreamAppender
    heard_at: float
    receipt: int
    first_id: int


class WriteReceiver:
    """A shard's side of its clients' writers. It closes one that goes silent, and can take it up again."""

    def __init__(self) -> None:
        self._writers: dict[int, _KnownWriter] = {}  # By their numbers. The least recently used comes first.

    def store(self, task: Task, write: ShardWrite) -> int:
        """Store a write unless that has been done, and return its first step's id."""
        now, number, count = time.monotonic(), write.receipt >> SERIAL_BITS, len(write.envs)
        known, log = self._writers.get(number), handle_of(task).log()
        # Serial numbers wrap around, so half of them count as earlier than the last.
        if known and (known.receipt - write.receipt) % (1 << SERIAL_BITS) < 1 << (SERIAL_BITS - 1):
            return known.first_id  # If the write is older than the last, nobody waits for the answer.
        first = _find_stored(log, write) if write.is_retry and count else None
        if known:
            appender = known.appender
        else:
            appender = StreamAppender(handle_of(task), len(write.last_ids), CutPolicy(write.cuts))
            last_ids = write.last_ids if first is None else write.last_ids_after(first)
            appender.resume(_still_own(log, write, last_ids))
        if first is None and count:
            rows = nest(mark_pre_encoded(write.rows | {RECEIPT: np.full(count, write.receipt)}))
            first = appender.convert_and_add(rows, (count,), write.envs, None, write.jumps)
        elif first is None:
            first = task.stop
        if write.ends is not None:
            appender.end(write.ends)
        if write.closes:
            appender.close()
        self._writers.pop(number, None)
        self._writers[number] = _KnownWriter(appender, now, write.receipt, first)
        while now - next(iter(self._writers.values())).heard_at > _IDLE_WRITER_S:
            self._writers.pop(next(iter(self._writers))).appender.close()
        return first


def _find_stored(log: TaskLog, write: ShardWrite) -> int | None:
    """Search the receipts after the writer's last steps. Return the write's first id if it is stored."""
    start, stop = log.bounds()
    start = max(start, int(_still_own(log, write, write.last_ids).max()) + 1)
    for first, last in blocks(start, stop, 8):
        found = np.flatnonzero(log.read(RECEIPT, first, last) == write.receipt)
        if len(found):
            # Its first rows may have been evicted, so the first id is counted back from its last row.
            oldest = first + int(found[0])
            receipts = log.read(RECEIPT, oldest, min(oldest + len(write.envs), stop))
            return oldest + int((receipts == write.receipt).sum()) - len(write.envs)
    return None


def _still_own(log: TaskLog, write: ShardWrite, ids: Ids) -> Ids:
    """Replace by -1 the ids that are not the writer's.

    After a power cut they may be unwritten or another's.
    """
    start, stop = log.bounds()
    ids = np.where((ids >= start) & (ids < stop), ids, -1)
    return np.where(log.take(RECEIPT, ids) >> SERIAL_BITS == write.receipt >> SERIAL_BITS, ids, -1)
