"""Taking each step of a task once, in order."""

import threading
import weakref
from typing import Any

import numpy as np

from mmreplay._api.task_handle import TaskHandle
from mmreplay._engine.durability import metadata_changes
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import escape
from mmreplay._format.task_metadata import ConsumerOffset
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import Closing
from mmreplay._util.retries import StaleRead, polls
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ArgumentTypeError, ClosedError, IdError, WaitTimeoutError


class Consumer(Closing):
    """A durable place in a task's steps. Made by `Task.consumer`.

    What was taken and not acknowledged comes again to the next holder of its name. It passes over discarded
    steps. Safe between threads; it belongs to its process, and does not pickle.
    """

    def __init__(self, task: TaskHandle, name: str) -> None:
        escape(name)
        self._task, self._name, self._lock = task, name, threading.RLock()
        task.refresh(writing=True)
        self._claim = task.buffer.store.root.locks.claim_consumer(task.id, task.name, name)
        self._close = weakref.finalize(self, self._claim.close)
        task.buffer.consumers.add(self)
        try:
            self._place = task.change(metadata_changes.find_consumer_offset, name)
        except BaseException:
            self.close()
            raise

    @property
    def position(self) -> int:
        """The id from which the next `take` goes on."""
        return self._now(self._log()).next_id

    @property
    def missed(self) -> int:
        """How many steps were evicted before they were taken, over all runs."""
        return self._now(self._log()).missed

    @property
    def pending(self) -> int:
        """How many steps are there to be taken."""
        self._log()
        return self._task.run_read(lambda log: _count(log, self._now(log).next_id))

    def _log(self) -> TaskLog:
        if self._claim.inherited or not self._close.alive:
            where = "belongs to the process that made it" if self._claim.inherited else "is closed"
            raise ClosedError(f"the consumer {self._name!r} {where}; call task.consumer again")
        return self._task.log()

    def _now(self, log: TaskLog) -> ConsumerOffset:
        next_id, missed = self._place
        start = max(log.bounds()[0], next_id)
        return ConsumerOffset(start, missed + start - next_id)

    def take(self, n: int, timeout: float | None = None, *, fields: FieldNames = None) -> Batch:
        """Wait for the next `n` steps, and return them in order.

        Args:
            n: How many. `take(consumer.pending)` gives all that are there.
            timeout: The most seconds to wait. By default there is no limit.
            fields: The names of the fields or groups to return. By default all.

        Raises:
            WaitTimeoutError: The time is up. Nothing was taken.
            ArgumentError: The task's capacity is below `n`.

        Examples:
            >>> with task.consumer("learner") as queue:
            ...     queue.take(2)["ids"].tolist(), queue.take(2)["ids"].tolist(), queue.pending
            ([0, 1], [2, 3], 96)
        """
        n, request = whole_number("n", n, 0, MAX_BATCH), SampleRequest(self._task.random, None, None, fields)
        if (log := self._log()).fields:
            request.choice(log)  # A wrong name is no reason to wait.
        for _ in polls(timeout):
            with self._lock:
                if (capacity := self._log().capacity) is not None and capacity < n:
                    raise ArgumentError(
                        f"task {self._task.name!r} has a capacity of {capacity}, so it never holds {n} steps"
                    )
                if (found := self._task.run_scan(self._next, request, n)) is not None:
                    batch, self._place = found
                    return batch
        raise WaitTimeoutError(
            f"the consumer {self._name!r} has {self.pending} of {n} steps after {timeout} seconds"
        )

    def _next(self, log: TaskLog, request: SampleRequest, n: int) -> tuple[Batch, ConsumerOffset] | None:
        members, (first, missed) = log.undiscarded(), self._now(log)
        if _count(log, first) < n:
            return None
        ids = first + np.arange(n) if members is None else members.at(np.arange(n), first, log.bounds()[1])
        if members is not None and log.bounds()[0] > first:
            raise StaleRead  # Steps have gone uncounted.
        try:
            return read(log, request, ids), ConsumerOffset(int(ids[-1]) + 1 if n else first, missed)
        except IdError:
            raise StaleRead from None

    def ack(self) -> None:
        """Store the place after the steps taken so far, as durably as a step."""
        with self._lock:
            self._task.change(metadata_changes.set_consumer_offset, self._name, self._now(self._log()))

    def seek(self, id: int) -> None:
        """Have the next `take` begin at a step. Like a `take`, it lasts once it is acknowledged.

        Args:
            id: From the task's `start` to its `stop`, which passes over all that is there.

        Raises:
            IdError: It is outside those.
        """
        with self._lock:
            (start, stop), id = (log := self._log()).bounds(), whole_number("id", id, 0)
            if not start <= id <= stop:
                raise IdError(
                    f"a consumer of task {log.name!r} can go to the ids from {start} to {stop}, not {id}"
                )
            self._place = ConsumerOffset(id, self._now(log).missed)

    def close(self) -> None:
        """Let go of the name. It acknowledges nothing."""
        self._close()

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(
            "a consumer has one holder, and does not pickle; pass the task, and call consumer there"
        )

    def __repr__(self) -> str:
        return f"<mmreplay Consumer {self._name!r} of task {self._task.name!r}>"


def _count(log: TaskLog, first: int) -> int:
    members, stop = log.undiscarded(), log.bounds()[1]
    return max(stop - first, 0) if members is None else members.count(first, stop)
