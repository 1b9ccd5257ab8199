"""Storing each write once, however often it is sent, and in whatever order its copies arrive.

A *receipt* is a number that identifies one write. Its high bits are the writer's random number, and its low
`SERIAL_BITS` count that writer's writes. The receipt is stored as a field of the write's steps, so after a
crash it is there exactly if they are. While it runs, a shard also remembers each writer's last receipt, and
so ignores a copy that arrives late.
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
"""The path of the hidden field that holds the receipt of the write that stored a step."""
SERIAL_BITS = 24

_IDLE_WRITER_S = 600  # A shard closes the streams of a writer that has been silent for this long.


@dataclass
class ShardWrite:
    """Steps of one client's streams, to be stored once however often they are sent."""

    task: str
    task_id: int
    receipt: int
    fields: dict[Path, Field]  # The task's fields, for a shard whose part has none yet.
    rows: dict[Path, Array]
    envs: Ids  # Each row's stream.
    jumps: Array  # 1 for each row that must begin an episode.
    last_ids: Ids  # The local id of each stream's last step, from which a restarted shard goes on.
    ends: Array | None = None  # A mask of the streams whose episodes end after the rows.
    closes: bool = False  # Whether it is the writer's last write.
    cuts: CutAtJumps = CutAtJumps.AS_THE_TASK
    # It is set if `last_ids` come from a checkpoint, and says whether the environments were restored.
    is_restored: bool | None = None
    is_retry: bool = False  # Whether the write was sent before, so that it may be stored already.

    def last_ids_after(self, first_id: int) -> Ids:
        """Return the last step of each stream, once the rows have been stored from that id on."""
        last_ids = self.last_ids.copy()
        np.maximum.at(last_ids, self.envs, first_id + np.arange(len(self.envs)))
        return last_ids


class _KnownWriter(NamedTuple):
    """A writer that a shard has heard from, with the receipt and the first id of its last write."""

    appender: StreamAppender
    heard_at: float
    receipt: int
    first_id: int


class WriteReceiver:
    """A shard's side of its clients' writers. A silent writer is closed, and resumed if it writes again."""

    def __init__(self) -> None:
        self._writers: dict[int, _KnownWriter] = {}  # By writer number, least recently used first.

    def store(self, task: Task, write: ShardWrite) -> int:
        """Store a write unless that has been done, and return its first step's id."""
        now, number, count = time.monotonic(), write.receipt >> SERIAL_BITS, len(write.envs)
        writer, log = self._writers.get(number), handle_of(task).log()
        # The write is a repeat if its serial number is the last one or an earlier one. Serial numbers wrap
        # around, so the half that lies behind the last one counts as earlier.
        if writer and (writer.receipt - write.receipt) % (1 << SERIAL_BITS) < 1 << (SERIAL_BITS - 1):
            return writer.first_id  # If the write is older than the last, nobody waits for the answer.
        first = _find_stored(log, write) if write.is_retry and count else None
        if writer:
            appender = writer.appender
        else:
            appender = StreamAppender(handle_of(task), len(write.last_ids), CutPolicy(write.cuts))
            if first is None and write.is_restored is not None:
                appender.go_on_after_rewind(write.last_ids, write.is_restored)
            else:
                last_ids = write.last_ids if first is None else write.last_ids_after(first)
                appender.resume(_verified_ids(log, write, last_ids))
        if first is None and count:
            rows = nest(mark_pre_encoded(write.rows | {RECEIPT: np.full(count, write.receipt)}))
            first = int(appender.convert_and_add(rows, (count,), write.envs, None, write.jumps)[0])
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
    start = max(start, int(_verified_ids(log, write, write.last_ids).max()) + 1)
    for first, last in blocks(start, stop, row_bytes=8):  # A receipt is an int64.
        matches = np.flatnonzero(log.read(RECEIPT, first, last) == write.receipt)
        if len(matches):
            # Its first rows may have been evicted, so the first id is counted back from its last row.
            oldest = first + int(matches[0])
            receipts = log.read(RECEIPT, oldest, min(oldest + len(write.envs), stop))
            return oldest + int((receipts == write.receipt).sum()) - len(write.envs)
    return None


def _verified_ids(log: TaskLog, write: ShardWrite, ids: Ids) -> Ids:
    """Return `ids`, with -1 in place of each that is not a stored step of this write's writer.

    A step may have been evicted. After a power cut it may also be lost, and its id given to another writer's
    step. An erased step has no receipt any more, and is taken to be this writer's.
    """
    start, stop = log.bounds()
    ids = np.where((ids >= start) & (ids < stop), ids, -1)
    is_own = log.take(RECEIPT, log.without_erased(ids)) >> SERIAL_BITS == write.receipt >> SERIAL_BITS
    return np.where(is_own | log.erased.contains(ids), ids, -1)
