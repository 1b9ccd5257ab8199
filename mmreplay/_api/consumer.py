"""`Consumer`: reads each step of a task once, in order, and stores how far it has got."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from mmreplay._api.handles import TaskHandle
from mmreplay._engine.durability import metadata_writer
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import escape
from mmreplay._format.task_metadata import ConsumerOffset
from mmreplay._sampling.plan import FieldNames
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import Closing
from mmreplay._util.retries import StaleRead, polls
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ArgumentTypeError, ClosedError, IdError, WaitTimeoutError

_T = TypeVar("_T")
_Place = tuple[ConsumerOffset, int]


class Consumer(Closing):
    """Takes a task's steps in order, and resumes from a stored offset. `Task.consumer` makes it.

    Steps that were taken and not acknowledged are given again to the next consumer of the same name.
    Discarded steps are skipped. After a rewind, a consumer goes on from its offset in the checkpoint.

    A consumer is safe between threads. It belongs to its process, and cannot be pickled.
    """

    def __init__(self, task: TaskHandle, name: str) -> None:
        escape(name)  # This refuses a name that cannot be stored.
        self._task = task
        self._name = name
        self._lock = threading.RLock()
        task.refresh(writing=True)  # This refuses a buffer that is open for reading only.
        self._claim_name(task.id)
        task.buffer.consumers.add(self)
        try:
            # This is the offset, with the timeline that its ids belong to.
            self._place = task.change(
                lambda root, log: (metadata_writer.find_consumer_offset(root, log, name), log.timeline)
            )
        except BaseException:
            self.close()
            raise

    def _claim_name(self, task_id: int) -> None:
        """Take the lock that keeps out any other consumer of this name, for the task under that id."""
        claim = self._task.buffer.store.root.locks.claim_consumer(task_id, self._task.name, self._name)
        self._claim, self._release = claim, weakref.finalize(self, claim.close)
        self._claimed_id = task_id

    @property
    def position(self) -> int:
        """The id at which the next `take` begins."""
        return self._read(self._current_offset).next_id

    @property
    def missed(self) -> int:
        """The number of steps that were evicted before they were taken, over all runs."""
        return self._read(self._current_offset).missed

    @property
    def pending(self) -> int:
        """The number of steps that are ready to be taken."""
        return self._read(lambda log: _count_from(log, self._current_offset(log).next_id))

    def _read(self, function: Callable[[TaskLog], _T]) -> _T:
        self._log()  # This refuses a closed consumer.
        return self._task.run_read(function)

    def _log(self) -> TaskLog:
        """Return the task's current log. Raise a `ClosedError` if this consumer may no longer be used."""
        if self._claim.inherited or not self._release.alive:
            where = "belongs to the process that made it" if self._claim.inherited else "is closed"
            raise ClosedError(f"the consumer {self._name!r} {where}; call task.consumer again")
        log = self._task.log()
        if log.id != self._claimed_id:  # A rewind has given the task another id.
            with self._lock:
                if log.id != self._claimed_id:
                    release = self._release
                    self._claim_name(log.id)
                    release()
        return log

    def _current_offset(self, log: TaskLog) -> ConsumerOffset:
        """Return the offset, moved past the steps that were evicted. Those count as missed."""
        (next_id, missed), timeline = self._place
        if timeline != log.timeline:
            next_id, missed = log.consumers.now().get(self._name) or (log.bounds()[0], 0)
        start = max(log.bounds()[0], next_id)
        return ConsumerOffset(start, missed + start - next_id)

    def take(self, n: int, timeout: float | None = None, *, fields: FieldNames = None) -> Batch:
        """Wait for the next `n` steps, and return them in order.

        Args:
            n: The number of steps. `take(consumer.pending)` returns all that are ready.
            timeout: The most seconds to wait. By default there is no limit.
            fields: The names of the fields or groups to return. By default all are returned.

        Raises:
            WaitTimeoutError: The time is up. Nothing was taken.
            ArgumentError: The task's capacity is below `n`.

        Examples:
            >>> with task.consumer("learner") as queue:
            ...     queue.take(2)["ids"].tolist(), queue.take(2)["ids"].tolist(), queue.pending
            ([0, 1], [2, 3], 96)
        """
        n = whole_number("n", n, 0, MAX_BATCH)
        request = SampleRequest(self._task.random, view=None, fields=fields)
        log = self._log()
        if log.fields:
            request.choice(log)  # This refuses an unknown field now, and not after the wait.
        for _ in polls(timeout):
            with self._lock:
                capacity = self._log().most_steps
                if capacity is not None and capacity < n:
                    raise ArgumentError(
                        f"task {self._task.name!r} has a capacity of {capacity}, so it never holds {n} steps"
                    )
                if taken := self._task.run_scan(self._read_next, request, n):
                    batch, self._place = taken
                    return batch
        raise WaitTimeoutError(
            f"the consumer {self._name!r} has {self.pending} of {n} steps after {timeout} seconds"
        )

    def _read_next(self, log: TaskLog, request: SampleRequest, n: int) -> tuple[Batch, _Place] | None:
        """Return the next `n` steps and the place after them, or None if there are too few."""
        undiscarded = log.undiscarded()
        first, missed = self._current_offset(log)
        if _count_from(log, first) < n:
            return None
        if undiscarded is None:
            ids = first + np.arange(n)
        else:
            ids = undiscarded.at(np.arange(n), first, log.bounds()[1])
            if log.bounds()[0] > first:
                raise StaleRead  # Steps were evicted meanwhile, and `missed` does not count them.
        next_id = int(ids[-1]) + 1 if n else first
        try:
            return read(log, request, ids), (ConsumerOffset(next_id, missed), log.timeline)
        except IdError:
            raise StaleRead from None  # The steps were evicted meanwhile.

    def ack(self) -> None:
        """Acknowledge the steps taken so far. The offset after them is stored as durably as a step."""
        with self._lock:
            self._log()  # This refuses a closed consumer.
            self._task.change(
                lambda root, log: metadata_writer.set_consumer_offset(
                    root, log, self._name, self._current_offset(log)
                )
            )

    def seek(self, id: int) -> None:
        """Have the next `take` begin at the given step. The new offset is stored by the next `ack`.

        Args:
            id: An id from the task's `start` to its `stop`. Pass `stop` to skip all stored steps.

        Raises:
            IdError: The id is outside that range.
        """
        with self._lock:
            log, offset = self._read(lambda log: (log, self._current_offset(log)))
            start, stop = log.bounds()
            id = whole_number("id", id, 0)
            if not start <= id <= stop:
                raise IdError(
                    f"a consumer of task {log.name!r} can go to the ids from {start} to {stop}, not {id}"
                )
            self._place = ConsumerOffset(id, offset.missed), log.timeline

    def close(self) -> None:
        """Release the name, so that another consumer can have it. This acknowledges nothing."""
        self._release()

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(
            "a consumer has one holder, and does not pickle; pass the task, and call consumer there"
        )

    def __repr__(self) -> str:
        return f"<mmreplay Consumer {self._name!r} of task {self._task.name!r}>"


def _count_from(log: TaskLog, first: int) -> int:
    """Count the steps from the id `first` on that are not discarded."""
    undiscarded = log.undiscarded()
    stop = log.bounds()[1]
    return max(stop - first, 0) if undiscarded is None else undiscarded.count(first, stop)
