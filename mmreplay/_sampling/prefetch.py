"""The iterator that `batches` returns, which can sample ahead on a background thread.

The thread draws from copies of the random state and of the pick. The user's own objects move only when a
batch is delivered, so they may be saved at any time. If something else has moved them meanwhile, the batches
that were drawn ahead are dropped, and the thread starts again from the present state. The same happens
after a rewind, and after the writes that `own_writes.py` reports.

The two threads share only `SimpleQueue`s and plain attributes, so a `KeyboardInterrupt` cannot leave a lock
held.
"""

import copy
import queue
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mmreplay._remote.transfers import Cancellation, start_thread, wait_for_item
from mmreplay._sampling.own_writes import OwnWrites
from mmreplay._sampling.picks.pick import Moves
from mmreplay._sampling.random_state import DrawPosition, claim_tracker, random_at
from mmreplay._sampling.replay_ratio import Rewound, StepCounter, Throttle
from mmreplay._sampling.request import SampleRequest
from mmreplay._util import system
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.classes import Closing
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ClosedError, EmptyError, Error

MOST_PREFETCHED = 1024
_NAP_S = 0.002  # How long a producer waits for more steps before it looks again.
# After a write has stopped the thread, it starts again once this many batches have passed without another.
_QUIET_BATCHES = 4


class BatchSource(NamedTuple):
    """What an iterator needs of its source."""

    # It takes a request and how many batches are drawn ahead, and returns the function that draws one batch.
    make_sampler: Callable[[SampleRequest, int], Callable[[], Batch]]
    make_step_counter: Callable[[], StepCounter]
    timeline: Callable[[], Hashable]  # Its result changes with each rewind.


class _Prefetched(NamedTuple):
    """A batch that was drawn ahead, or the error from drawing it, and how it moves the user's state."""

    result: Batch | BaseException
    before: DrawPosition
    after: DrawPosition
    moves: Moves


class _BatchProducer:
    """Draws batches, on a thread of its own or on the caller's, no faster than the replay ratio allows.

    A batch has `rows` rows, and `drawn` counts the rows that have been drawn. The producer has no reference
    to its iterator, so that the iterator can be garbage collected.
    """

    def __init__(
        self, sample: Callable[[], Batch], rows: int, throttle: Throttle | None, sampled: int
    ) -> None:
        self._sample, self._rows, self._throttle = sample, rows, throttle
        self.drawn = sampled
        self.is_stopped = False
        self.ready: queue.SimpleQueue[_Prefetched | None] = queue.SimpleQueue()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lineage = system.lineage()
        self._downloads = Cancellation(inherits=False)

    def next(self) -> Batch | None:
        """Draw a batch on the calling thread, waiting until that is allowed. Return None once stopped.

        With a replay ratio, a source that has nothing to draw is waited for too. Without one, it raises.
        """
        while not self.is_stopped:
            try:
                if self._throttle is None or self._throttle.allows(self.drawn + self._rows):
                    batch = self._sample()
                    self.drawn += self._rows
                    return batch
            except EmptyError:
                if self._throttle is None:
                    raise
            with suppress(queue.Empty):
                self._wakes.get(timeout=_NAP_S)
        return None

    def start(self, request: SampleRequest, position: DrawPosition, prefetch: int) -> None:
        """Start the thread, which keeps `prefetch` batches ready.

        `request` is the copy that this producer samples with, and `position` is its present random state.
        """
        run = partial(self._downloads.run, self._run, request, position, prefetch)
        self._thread = start_thread(run, "mmreplay-batches")

    def _run(self, request: SampleRequest, position: DrawPosition, prefetch: int) -> None:
        try:
            while True:
                while self.ready.qsize() >= prefetch and not self.is_stopped:
                    self._wakes.get()
                pick_before = request.pick.copy()
                batch = self.next()
                if batch is None:
                    return
                before, position = position, position._replace(state=request.random.state)
                self.ready.put(_Prefetched(batch, before, position, request.pick.moves_since(pick_before)))
        except BaseException as error:
            self.ready.put(_Prefetched(error, position, position, {}))
            self.is_stopped = True

    @property
    def has_thread(self) -> bool:
        return self._thread is not None

    def take(self) -> _Prefetched | None:
        """Wait for the thread's next batch. Return None if it will draw no more, or could not start."""
        if not self.has_thread or (self.is_stopped and self.ready.empty()):
            return None
        self._wake()  # The last call may have been interrupted before it woke the thread.
        prefetched = wait_for_item(self.ready)
        self._wake()
        return prefetched

    def _wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def stop(self) -> None:
        """Tell the thread to end, and wake whoever waits for it. In a forked child this does nothing."""
        if self._lineage == system.lineage():
            self.is_stopped = True
            self._wakes.put(None)
            self.ready.put(None)
            self._downloads.is_set = True  # The thread may be waiting for a server that stalls.

    def join(self) -> None:
        """Wait until the thread has ended, which it does after the batch that it is drawing."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()


class Batches(Closing, Iterator[Batch]):
    """An endless iterator of batches, which `batches` returns.

    It stops when it is closed or garbage collected, and after it has raised an error. Only one thread may
    iterate, but any may close it.
    """

    def __init__(
        self,
        source: BatchSource,
        request: SampleRequest,
        rows: int,
        prefetch: int,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> None:
        """Start the iterator. `rows` is the size of a batch, and the rest is as for `batches`."""
        margin = real_number("tolerance", tolerance, 0)
        ratio = None if replay_ratio is None else real_number("replay_ratio", replay_ratio, 1e-12, 1e12)
        if ratio is None and margin:
            raise ArgumentError("tolerance is a margin on replay_ratio; pass that too")
        self._throttle = (
            None if ratio is None else Throttle(source.make_step_counter, source.timeline, ratio, margin)
        )
        if sampled is None:
            sampled = 0 if self._throttle is None else self._throttle.forfeited_rows
        self._sampled = whole_number("sampled", sampled, 0)
        self._source, self._request, self._rows, self._prefetch = source, request, rows, prefetch
        self._lineage = system.lineage()
        self._is_closed = False
        self._batches_before_restart = 0  # So many are to be drawn on the caller's thread.
        if prefetch:
            self._tracker = claim_tracker(request.random)
            self._release = weakref.finalize(self, self._tracker.release)
            self._own_writes = OwnWrites(request.random, source.make_step_counter(), source.timeline)
            self._start_prefetching()
        else:
            self._new_producer(request, 0)

    @property
    def sampled(self) -> int:
        """The number of rows that have been delivered, including those of the runs that this one resumes.

        With a replay ratio, a rewind takes back the rows that the abandoned steps had earned. For an exact
        count, set it after the rewind to what it was at the checkpoint.
        """
        throttle, sampled = self._throttle, self._sampled
        with suppress(Error):  # The count is still wanted once the buffer is closed.
            if throttle is not None and not self._is_closed and throttle.is_out_of_date():
                return throttle.after_rewind(sampled)[1]
        return sampled

    @sampled.setter
    def sampled(self, rows: int) -> None:
        self._count_from(self._throttle and self._throttle.renewed(), whole_number("sampled", rows, 0))

    def _count_from(self, throttle: Throttle | None, sampled: int) -> None:
        """Go on with another throttle and count, which takes another producer."""
        self._stop_producer()
        self._throttle, self._sampled, self._batches_before_restart = throttle, sampled, 1

    def _follow_rewind(self) -> None:
        """If there is a replay ratio and the source has been rewound, count the rows in the new timeline."""
        if self._throttle is not None and self._throttle.is_out_of_date():
            self._count_from(*self._throttle.after_rewind(self._sampled))

    def _new_producer(self, request: SampleRequest, prefetch: int) -> _BatchProducer:
        """Make a producer the current one. It is stopped when the iterator is garbage collected."""
        sample = self._source.make_sampler(request, prefetch)
        producer = _BatchProducer(sample, self._rows, self._throttle, self._sampled)
        self._producer, self._stop = producer, weakref.finalize(self, producer.stop)
        if self._is_closed:  # Another thread has closed the iterator, and stopped only the last producer.
            producer.stop()
        return producer

    def _request_at(self, position: DrawPosition) -> SampleRequest:
        """Return a copy of the request that has a generator of its own, in that state."""
        request = copy.copy(self._request)
        request.random = random_at(position.state)
        return request

    def _start_prefetching(self) -> None:
        position = self._tracker.position()
        request = self._request_at(position)
        request.pick = request.pick.copy()
        self._timeline = self._source.timeline()  # All that the thread draws is void once this has changed.
        self._own_request: SampleRequest | None = None  # See `_redraw`.
        self._new_producer(request, self._prefetch).start(request, position, self._prefetch)

    def __next__(self) -> Batch:
        if self._lineage != system.lineage():
            raise ClosedError("this iterator belongs to the process that made it; call batches in this one")
        if self._is_closed:
            raise StopIteration
        try:
            self._follow_rewind()
            if not self._prefetch:
                return self._draw_here(self._request)
            if self._own_writes.are_new():
                self._batches_before_restart = _QUIET_BATCHES
                self._own_writes.mark_handled()
            if self._batches_before_restart:
                self._batches_before_restart -= 1
                return self._redraw()
            if not self._producer.has_thread:
                # Restart the thread before a batch is taken. Starting one is slow, and an interrupt that came
                # after the state had moved would lose the batch.
                self._stop_producer()
                self._start_prefetching()
            batch = self._take_prefetched()
            return self._redraw() if batch is None else self._deliver(batch)
        except Exception:
            self.close()
            raise

    def _take_prefetched(self) -> Batch | None:
        """Return the thread's batch, and move the user's state past it. Return None if it is out of date."""
        prefetched = self._producer.take()
        if prefetched is None or prefetched.before != self._tracker.position():
            return None
        if isinstance(prefetched.result, Rewound) or self._source.timeline() != self._timeline:
            return None
        if isinstance(prefetched.result, BaseException):
            raise prefetched.result
        if not self._request.pick.follow(prefetched.moves):
            return None
        self._tracker.advance(prefetched.before, prefetched.after)
        return prefetched.result

    def _redraw(self) -> Batch:
        """Draw the next batch on this thread with the user's own pick, so that it cannot be out of date.

        A loop may come here for every batch. So the copy of the request and its producer are kept until the
        thread starts again.
        """
        before, request = self._tracker.position(), self._own_request
        if request is None:
            self._stop_producer()
            request = self._own_request = self._request_at(before)
        elif request.random.state != before.state:
            request.random.state = before.state
        batch = self._draw_here(request)
        self._tracker.advance(before, before._replace(state=request.random.state))
        return batch

    def _draw_here(self, request: SampleRequest) -> Batch:
        """Draw and deliver a batch on this thread. The producer must be stopped, or be one for `request`."""
        while not self._is_closed:
            if self._producer.is_stopped:
                self._new_producer(request, 0)
            with suppress(Rewound):
                return self._deliver(self._producer.next())
            self._follow_rewind()
        raise StopIteration

    def _deliver(self, batch: Batch | None) -> Batch:
        """Count the batch and return it. None means that the producer was stopped."""
        if batch is None:
            raise StopIteration
        self._sampled += self._rows
        return batch

    def _stop_producer(self) -> None:
        self._producer.stop()
        self._stop.detach()
        self._producer.join()

    def close(self) -> None:
        """Stop sampling, and wait for the batch that is being drawn."""
        self._is_closed = True
        self._stop_producer()
        if self._prefetch:
            self._release()
