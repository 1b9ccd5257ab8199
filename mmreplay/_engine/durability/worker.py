"""The one thread of a handle that changes metadata.

Signal handlers run in the main thread, so Ctrl-C cannot stop a change half way, and a handler may call
`flush` or `close` whatever it has interrupted. The worker also needs no mutex beside the metadata lock.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from mmreplay.errors import ClosedError

_T = TypeVar("_T")


class _Job(Generic[_T]):
    result: _T

    def __init__(self, function: Callable[[], _T]) -> None:
        self.function = function
        self.error: BaseException | None = None
        self.running = threading.Lock()
        self.running.acquire()

    def run(self) -> None:
        try:
            self.result = self.function()
        except BaseException as error:
            self.error = error
        self.running.release()


class BackgroundWorker:
    """Runs jobs in order, and `tick` between them every `period_s`. Safe between threads."""

    def __init__(self, tick: Callable[[], None], period_s: float) -> None:
        # SimpleQueue.put may be entered again by a finalizer or a signal handler.
        self._jobs: queue.SimpleQueue[_Job[Any]] = queue.SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, args=(tick, period_s), name="mmreplay", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._stopped = True  # After Ctrl-C it may be running, and would keep the buffer open for good.
            raise

    @property
    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def post(self, function: Callable[[], _T]) -> _Job[_T]:
        """Have it run, without waiting. Safe in a finalizer."""
        job = _Job(function)
        self._jobs.put(job)
        if self._stopped:
            self._forget_jobs()
        return job

    def call(self, function: Callable[[], _T]) -> _T:
        """Have it run, and wait. If the wait is interrupted, it still runs to its end."""
        if self.is_calling:
            return function()
        job = self.post(function)
        while not job.running.acquire(timeout=0.1):
            if not self._thread.is_alive() and job.running.locked():
                raise ClosedError("the buffer is closed; open it again")
        if job.error is not None:
            try:
                raise job.error
            finally:
                job.error = None  # Or its traceback would keep this frame, and the handle, alive.
        return job.result

    def stop(self) -> None:
        """For a job to call: it is the last."""
        self._stopped = True
        self._forget_jobs()

    def _forget_jobs(self) -> None:
        """A job that will never run must not stay in the queue.

        It may refer to the handle, whose finalizer refers to this worker, so neither would ever be collected.
        """
        with suppress(queue.Empty):
            while True:
                self._jobs.get_nowait()

    def _run(self, tick: Callable[[], None], period_s: float) -> None:
        due = time.monotonic() + period_s
        while not self._stopped:
            wait_s = due - time.monotonic()
            if wait_s <= 0:
                tick()
                due = time.monotonic() + period_s
                continue
            try:
                self._jobs.get(timeout=wait_s).run()
            except queue.Empty:
                continue
