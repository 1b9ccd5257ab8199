"""The background thread of a store, which is the only one that commits or changes documents.

Signal handlers run in the main thread. So Ctrl-C cannot stop a change half way, and a handler may call
`flush` or `close` whatever it has interrupted. With a single thread, the store needs no mutex beside the
metadata lock.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from mmreplay.errors import ClosedError

_T = TypeVar("_T")


class _PendingCall(Generic[_T]):
    """A function that the worker is to run. The lock `running` is held until it has a result or an error."""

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
    """A thread that runs jobs in order, and `tick` between them every `period_s`.

    It is safe between threads.
    """

    def __init__(self, tick: Callable[[], None], period_s: float) -> None:
        # SimpleQueue.put may be entered again by a finalizer or a signal handler.
        self._jobs: queue.SimpleQueue[_PendingCall[Any]] = queue.SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, args=(tick, period_s), name="mmreplay", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._stopped = True  # After Ctrl-C it may be running, and would keep the buffer open for good.
            raise

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def post(self, function: Callable[[], _T]) -> _PendingCall[_T]:
        """Have the worker run a function, and do not wait for it. This is safe in a finalizer."""
        job = _PendingCall(function)
        self._jobs.put(job)
        if self._stopped:
            self._forget_jobs()
        return job

    def call(self, function: Callable[[], _T]) -> _T:
        """Have the worker run a function, and return its result or raise its error.

        The function runs to its end even if the wait is interrupted. Raise `ClosedError` if the worker has
        stopped before running it.
        """
        if self.is_current_thread:
            return function()
        job = self.post(function)
        while not job.running.acquire(timeout=0.1):
            if not self._thread.is_alive() and job.running.locked():
                raise ClosedError("the buffer is closed; open it again")
        if job.error is not None:
            try:
                raise job.error
            finally:
                job.error = None  # Otherwise its traceback would keep this frame and the handle alive.
        return job.result

    def stop(self) -> None:
        """End the thread once the running job is done. Only a job may call this."""
        self._stopped = True
        self._forget_jobs()

    def _forget_jobs(self) -> None:
        """Empty the queue of jobs that will never run.

        A job may refer to the handle, whose finalizer refers to this worker, so neither would ever be
        collected.
        """
        with suppress(queue.Empty):
            while True:
                self._jobs.get_nowait()

    def _run(self, tick: Callable[[], None], period_s: float) -> None:
        due = time.monotonic() + period_s
        while not self._stopped:
            wait_s = due - time.monotonic()
            if wait_s > 0:
                with suppress(queue.Empty):
                    self._jobs.get(timeout=wait_s).run()
            else:
                tick()
                due = time.monotonic() + period_s
