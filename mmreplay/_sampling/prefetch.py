"""An endless iterator of batches that are sampled in the background.

The thread draws from copies of the random state and of the pick. The user's own move only when a batch is
delivered, so they may be saved at any time. If they have moved in another way meanwhile, what was drawn ahead
is dropped, and the thread starts again from where they are.

The two threads share only `SimpleQueue`s and plain attributes, so `KeyboardInterrupt` cannot strand a lock.
"""

import copy
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mmreplay._remote.transfers import Cancellation, start_thread
from mmreplay._sampling.picks.pick import Moves
from mmreplay._sampling.random_state import Position, random_at, take_place
from mmreplay._sampling.request import SampleRequest
from mmreplay._util import system
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.classes import Closing
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ClosedError, EmptyError

MOST_PREFETCHED = 1024
_NAP_S = 0.002

Sampler = Callable[[SampleRequest, int], Callable[[], Batch]]
"""Gives the function that draws a request's batches, for a caller that draws that many ahead."""


class _Ahead(NamedTuple):
    """A batch that was drawn ahead, or the error of drawing it, and how it moves the user's state."""

    result: Batch | BaseException
    before: Position
    after: Position
    moves: Moves


class _Producer:
    """Draws batches at the pace allowed. It has no reference to the iterator, so that can be collected."""

    def __init__(
        self, sample: Callable[[], Batch], rows: int, allowed: Callable[[], float] | None, sampled: int
    ) -> None:
        self._sample, self._rows, self._allowed = sample, rows, allowed
        self.drawn = sampled
        self.is_stopped = False
        self.ready: queue.SimpleQueue[_Ahead | None] = queue.SimpleQueue()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lineage = system.lineage()
        self._downloads = Cancellation(inherits=False)

    def next(self) -> Batch | None:
        """Draw a batch in the calling thread. Returns None once stopped."""
        while not self.is_stopped:
            try:
                if self._allowed is None or self.drawn + self._rows <= self._allowed():
                    batch = self._sample()
                    self.drawn += self._rows
                    return batch
            except EmptyError:
                if self._allowed is None:
                    raise
            with suppress(queue.Empty):
                self._wakes.get(timeout=_NAP_S)
        return None

    def start(self, request: SampleRequest, position: Position, prefetch: int) -> None:
        """Keep that many batches ready. `request` is the one that it samples, and is at `position`."""
        run = partial(self._downloads.run, self._run, request, position, prefetch)
        self._thread = start_thread(run, "mmreplay-batches")

    def _run(self, request: SampleRequest, position: Position, prefetch: int) -> None:
        try:
            while True:
                while self.ready.qsize() >= prefetch and not self.is_stopped:
                    self._wakes.get()
                pick_before = request.pick.copy()
                batch = self.next()
                if batch is None:
                    return
                before, position = position, position._replace(state=request.random.state)
                self.ready.put(_Ahead(batch, before, position, request.pick.moves_since(pick_before)))
        except BaseException as error:
            self.ready.put(_Ahead(error, position, position, {}))
            self.is_stopped = True

    @property
    def has_thread(self) -> bool:
        return self._thread is not None

    def take(self) -> _Ahead | None:
        """Wait for the thread's next batch. Returns None if it will draw no more, or could not start."""
        if not self.has_thread or (self.is_stopped and self.ready.empty()):
            return None
        self._wake()  # The last call may have been interrupted before it could.
        ahead = self.ready.get()
        self._wake()
        return ahead

    def _wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def stop(self) -> None:
        """Have the thread end, and wake whoever waits for it."""
        if self._lineage == system.lineage():
            self.is_stopped = True
            self._wakes.put(None)
            self.ready.put(None)
            self._downloads.is_set = True  # Its batch may be waiting for a server that stalls.

    def join(self) -> None:
        """Wait for the batch that is being drawn."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()


class Batches(Closing, Iterator[Batch]):
    """Made by `batches`. It stops when closed or collected, and after it has passed an error on.

    One thread iterates; any may close it. `sampled` counts the rows given out, over all runs.
    """

    def __init__(
        self,
        sampler: Sampler,
        request: SampleRequest,
        rows: int,
        steps: Callable[[], tuple[int, int]],
        prefetch: int,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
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
        self._allowed = None if ratio is None else lambda: ratio * steps()[1] + slack
        self._sampler, self._request, self._rows, self._prefetch = sampler, request, rows, prefetch
        self._lineage, self._is_closed = system.lineage(), False
        if prefetch:
            self._place = take_place(request.random)
            self._release = weakref.finalize(self, self._place.release)
            self._draw_ahead()
        else:
            self._new_producer(request, 0)

    def _new_producer(self, request: SampleRequest, prefetch: int) -> _Producer:
        producer = _Producer(self._sampler(request, prefetch), self._rows, self._allowed, self.sampled)
        self._producer, self._stop = producer, weakref.finalize(self, producer.stop)
        if self._is_closed:  # By another thread, which has stopped the producer before this one.
            producer.stop()
        return producer

    def _request_at(self, position: Position) -> SampleRequest:
        request = copy.copy(self._request)
        request.random = random_at(position.state)
        return request

    def _draw_ahead(self) -> None:
        position = self._place.position()
        request = self._request_at(position)
        request.pick = request.pick.copy()
        self._new_producer(request, self._prefetch).start(request, position, self._prefetch)

    def __next__(self) -> Batch:
        if self._lineage != system.lineage():
            raise ClosedError("this iterator belongs to the process that made it; call batches in this one")
        if self._is_closed:
            raise StopIteration
        try:
            if not self._prefetch:
                return self._delivered(self._producer.next())
            if not self._producer.has_thread:
                # Before anything is delivered, since starting a thread is a long time for an interrupt.
                self._stop_producer()
                self._draw_ahead()
            batch = self._take_ahead()
            return self._draw_again() if batch is None else self._delivered(batch)
        except Exception:
            self.close()
            raise

    def _take_ahead(self) -> Batch | None:
        """Return the thread's batch, and move the user's state past it. None if it is not the next one."""
        ahead = self._producer.take()
        if ahead is None or ahead.before != self._place.position():
            return None
        if isinstance(ahead.result, BaseException):
            raise ahead.result
        if not self._request.pick.follow(ahead.moves):
            return None
        self._place.advance(ahead.before, ahead.after)
        return ahead.result

    def _draw_again(self) -> Batch:
        """Draw this batch with the user's own pick, which no other thread can then get ahead of."""
        self._stop_producer()
        if self._is_closed:
            raise StopIteration
        before = self._place.position()
        request = self._request_at(before)
        batch = self._delivered(self._new_producer(request, 0).next())
        self._place.advance(before, before._replace(state=request.random.state))
        return batch

    def _delivered(self, batch: Batch | None) -> Batch:
        if batch is None:
            raise StopIteration
        self.sampled += self._rows
        return batch

    def _stop_producer(self) -> None:
        self._producer.stop()
        self._stop.detach()
        self._producer.join()

    def close(self) -> None:
        """Stop, and wait for the batch that is being drawn."""
        self._is_closed = True
        self._stop_producer()
        if self._prefetch:
            self._release()
