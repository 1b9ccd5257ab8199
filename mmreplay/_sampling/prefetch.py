"""An endless iterator of batches that are sampled in the background."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterator

from mmreplay._base import system
from mmreplay._base.arguments import Batch, real_number, whole_number
from mmreplay._base.closing import Closing
from mmreplay.errors import ArgumentError, ClosedError, EmptyError

_NAP_S = 0.002


class _Producer:
    """Draws batches at the pace allowed. It has no reference to the iterator, so that can be collected."""

    def __init__(
        self, sample: Callable[[], Batch], rows: int, allowed: Callable[[], float] | None, sampled: int
    ) -> None:
        self.sample = sample
        self.rows = rows
        self.allowed = allowed
        self.drawn = sampled
        self.stopped = threading.Event()
        self.ready: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
        self.room: queue.SimpleQueue[None] = queue.SimpleQueue()

    def next(self) -> Batch | None:
        """None once stopped."""
        while not self.stopped.is_set():
            try:
                if self.allowed is None or self.drawn + self.rows <= self.allowed():
                    batch = self.sample()
                    self.drawn += self.rows
                    return batch
            except EmptyError:
                if self.allowed is None:
                    raise
            self.stopped.wait(_NAP_S)
        return None

    def run(self) -> None:
        try:
            while True:
                self.room.get()
                if (batch := self.next()) is None:
                    return
                self.ready.put(batch)
        except BaseException as error:
            self.ready.put(error)

    def stop(self, lineage: int) -> None:
        if lineage == system.lineage():
            self.stopped.set()
            self.room.put(None)
            self.ready.put(None)


class Batches(Closing, Iterator[Batch]):
    """Made by `batches`. It stops when closed or collected, and after it has passed an error on.

    One thread iterates; any may close it. `sampled` counts the rows given out, over all runs.
    """

    def __init__(
        self,
        sample: Callable[[], Batch],
        rows: int,
        steps: Callable[[], tuple[int, int]],
        prefetch: int,
        replay_ratio: float | None,
        tolerance: float,
        sampled: int | None,
    ) -> None:
        """`steps()` gives the numbers of steps evicted and ever added."""
        slack = real_number("tolerance", tolerance, 0)
        ratio = None if replay_ratio is None else real_number("replay_ratio", replay_ratio, 1e-12, 1e12)
        if ratio is None and slack:
            raise ArgumentError("tolerance is a margin on replay_ratio; pass that too")
        if sampled is None:
            # Steps that are gone give no credit, or a resumed run would not wait for a long time.
            sampled = 0 if ratio is None else int(ratio * steps()[0])
        self.sampled = whole_number("sampled", sampled, 0)
        allowed = None if ratio is None else lambda: ratio * steps()[1] + slack
        self._producer = producer = _Producer(sample, rows, allowed, self.sampled)
        self._lineage = system.lineage()
        self._stop = weakref.finalize(self, producer.stop, self._lineage)
        self._thread = None
        if prefetch:
            for _ in range(prefetch):
                producer.room.put(None)
            self._thread = threading.Thread(target=producer.run, name="mmreplay-batches", daemon=True)
            self._thread.start()

    def __next__(self) -> Batch:
        producer = self._producer
        if self._lineage != system.lineage():
            raise ClosedError("this iterator belongs to the process that made it; call batches in this one")
        if producer.stopped.is_set():
            raise StopIteration
        result: Batch | BaseException | None
        try:
            result = producer.next() if self._thread is None else producer.ready.get()
        except Exception as error:
            result = error
        if result is None:
            raise StopIteration
        if isinstance(result, BaseException):
            self.close()
            raise result
        if self._thread is not None:
            producer.room.put(None)
        self.sampled += producer.rows
        return result

    def close(self) -> None:
        """Stop, and wait for the batch that is being drawn."""
        self._stop()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
