"""Running transfers in other threads, in such a way that the caller can cancel them at any moment.

Signal handlers run only in the main thread, so a library's locks are safe from Ctrl-C while it runs in
another thread. The caller waits on a `SimpleQueue`, which no interrupt can leave locked. A
`ThreadPoolExecutor` would not do: it takes a lock that the code which a signal handler has interrupted may
hold, and it refuses work while the interpreter exits.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from errno import EINTR
from queue import Empty, SimpleQueue
from threading import Thread, local
from typing import Any, TypeVar

from mmreplay.errors import StorageError

_T = TypeVar("_T")
_U = TypeVar("_U")

POLL_S = 0.05  # A long wait checks this often whether it has been cancelled.
_LONGEST_JOIN_S = 0.6  # `run_in_threads` waits at most this long for the work that it has cancelled.

_current = local()  # Its attribute `cancellation` is the one that applies to this thread's work.


class Cancellation:
    """A flag by which a caller tells other threads that it no longer wants the work they do for it.

    The caller assigns to `is_set` directly, without a method, because a signal handler may run at the start
    of any Python call.
    """

    def __init__(self, *, inherits: bool = True) -> None:
        """With `inherits`, the work is also cancelled when the calling thread's own work is."""
        self.is_set = False
        self.outer: Cancellation | None = getattr(_current, "cancellation", None) if inherits else None

    def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call the function in this thread. While it runs, `check_cancellation` checks this object."""
        before = getattr(_current, "cancellation", None)
        _current.cancellation = self
        try:
            return function(*arguments)
        finally:
            _current.cancellation = before


def check_cancellation() -> None:
    """Raise an error if this thread's work is no longer wanted. Every long wait calls it now and then."""
    cancellation = getattr(_current, "cancellation", None)
    while cancellation is not None:
        if cancellation.is_set:
            raise StorageError(EINTR, "the transfer was interrupted; try again")
        cancellation = cancellation.outer


def cancellable_sleep(seconds: float) -> None:
    """Sleep, but raise an error as soon as this thread's work is no longer wanted."""
    deadline = time.monotonic() + seconds
    check_cancellation()
    while time.monotonic() < deadline:
        time.sleep(min(POLL_S, seconds))
        check_cancellation()


def start_thread(target: Callable[[], None], name: str) -> Thread | None:
    """Start and return a daemon thread. Return None if the interpreter is exiting or has too many."""
    thread = Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        if str(error).startswith("can't"):  # Such as "can't start new thread".
            return None
        # Ctrl-C has hit `start` between two operations on its lock, and the lock's error hides the interrupt.
        raise (error.__context__ or error) from None
    return thread


def wait_for_item(queue: SimpleQueue[_T]) -> _T:
    """Take the queue's next item, and let Ctrl-C end the wait.

    A signal that comes just before a wait, or that reaches another thread, is handled only after that wait.
    So each one is short.
    """
    while True:
        try:
            return queue.get(timeout=POLL_S)
        except Empty:
            continue


def run_in_threads(
    work: Callable[[_T], _U], items: Iterable[_T], finished: Callable[[_T, _U], None], most: int = 1
) -> None:
    """Call `work(item)` for each item, in up to `most` other threads.

    As each result arrives, in any order, the calling thread calls `finished(item, result)`. If no thread can
    be started, the calling thread does the work too.

    If `work` raises, this function waits for the items that have begun, and raises that error. After any
    other error, such as Ctrl-C, it cancels those items and waits only briefly. An item that is stuck in a
    system call may therefore end after this function has returned.
    """
    waiting = deque(items)
    count = len(waiting)
    results: SimpleQueue[tuple[_T, Any, BaseException | None]] = SimpleQueue()
    cancellation = Cancellation()

    def run() -> None:
        with suppress(IndexError):  # `popleft` raises it when no item is left.
            while not cancellation.is_set:
                item = waiting.popleft()
                try:
                    results.put((item, cancellation.run(work, item), None))
                except BaseException as error:
                    waiting.clear()
                    results.put((item, None, error))

    threads = []
    try:
        for _ in range(min(count, most)):
            thread = start_thread(run, "mmreplay-transfer")
            if thread is None:
                run()
                break
            threads.append(thread)
        for _ in range(count):
            item, result, error = wait_for_item(results)
            if error is not None:
                for thread in threads:
                    thread.join()
                raise error
            finished(item, result)
    finally:
        cancellation.is_set = True
        deadline = time.monotonic() + _LONGEST_JOIN_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
