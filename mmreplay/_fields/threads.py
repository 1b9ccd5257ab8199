"""Sharing the rows of a large batch among the cores, for the codecs, which need Python threads.

This pool must survive Ctrl-C at any instruction. An executor, an event or a condition would not: Python code
takes their locks, and an interrupt can leave one taken. So the pool uses only calls that are atomic in C.

Plain fields do not use this pool. The kernel has one of its own, whose threads never touch Python. There the
caller pins a copy of each column's table of maps and releases the GIL. Then the caller and its helper threads
take pieces of the batch from one counter. Rows that cannot be copied from those maps (their chunk is not
mapped, or their window's ids are unevenly spaced) are left to the caller, who copies them afterwards. While
one caller uses the kernel's pool, a second one works alone.
"""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from queue import SimpleQueue
from threading import get_ident

from mmreplay._kernel import core
from mmreplay._remote.transfers import Cancellation, start_thread
from mmreplay._util import system

# A thread is worth waking for this much output.
_BYTES_PER_THREAD = 512 << 10


def share(work: Callable[[int, int], None], rows: int, total_bytes: int) -> None:
    """Call `work(start, stop)` for parts of the rows, on more threads the larger `total_bytes` is.

    `work` must spend its time without the GIL. However the call ends, no thread is in `work` afterwards.
    """
    threads = min(total_bytes // _BYTES_PER_THREAD, rows)
    if threads > 1:
        threads = min(threads, system.thread_limit())
    if threads < 2:
        work(0, rows)
        return
    job = _SharedWork(work, deque(pairwise(rows * part // threads for part in range(threads + 1))))
    try:
        _pool().offer(job, threads - 1)
        left_to_helpers = threads
        for part in iter(job.next_part, None):
            work(*part)
            left_to_helpers -= 1
        for _ in range(left_to_helpers):
            error = job.outcomes.get()
            if error is not None:
                raise error
    finally:
        # Python runs no signal handler before or between these two lines. Any more code here would let a
        # second Ctrl-C skip the wait, and the helpers would go on writing to the caller's arrays.
        job.cancellation.is_set = True
        core.wait_until_empty(job.running)


class _SharedWork:
    """The work of one call to `share`.

    The caller and its helpers take parts from one queue, so a helper that never starts delays nothing.
    """

    def __init__(self, work: Callable[[int, int], None], parts: deque[tuple[int, int]]) -> None:
        self._work, self._parts = work, parts
        self.cancellation = Cancellation()
        self.running: set[int] = set()  # The helpers that may be in `work`.
        # For each part that a helper has taken, this gets None or the error that it raised.
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def next_part(self) -> tuple[int, int] | None:
        """Take a part, or return None if none is left or the caller has given up."""
        try:
            return None if self.cancellation.is_set else self._parts.popleft()
        except IndexError:
            return None

    def help(self) -> None:
        """Do parts in a helper thread until none is left."""
        # A helper enters the set before it looks at the cancellation, and the caller does the reverse. So
        # either the helper sees that it must not start, or the caller sees that it must wait.
        self.running.add(get_ident())
        try:
            for part in iter(self.next_part, None):
                self.cancellation.run(self._work, *part)
                self.outcomes.put(None)
        except BaseException as error:
            self.outcomes.put(error)
        finally:
            self.running.remove(get_ident())


class _HelperPool:
    """Helper threads, which are started as they are needed and never end."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_SharedWork] = SimpleQueue()
        self._size = 0

    def offer(self, job: _SharedWork, helpers: int) -> None:
        """Wake that many helpers for the work, or as many as can be started."""
        while self._size < helpers and start_thread(self._serve, "mmreplay-decode"):
            self._size += 1
        for _ in range(min(helpers, self._size)):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().help()


_pools: dict[int, _HelperPool] = {}


def _pool() -> _HelperPool:
    """Return this process's pool. A forked child needs its own, since it has none of its parent's threads."""
    lineage = system.lineage()
    return _pools.get(lineage) or _pools.setdefault(lineage, _HelperPool())
