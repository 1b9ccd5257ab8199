"""Sharing the rows of a large batch among the cores.

`_kernel/helpers.h` has a pool of threads that never touch Python. The caller pins a copy of each column's
table of maps, releases the GIL, and takes pieces of the batch from one counter, as its helpers do. What a
piece cannot do from those maps (an unmapped chunk, a window that changes its stride) it leaves to the caller,
who does it afterwards in the usual way. A second caller works alone. Codecs need Python, and have a pool of
their own.

That pool must outlast Ctrl-C at any instruction. An executor, an event or a condition would not: Python code
takes their locks, and an interrupt can leave one taken. So it uses only calls that are one step in C.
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
_BYTES_A_THREAD = 512 << 10


def share(work: Callable[[int, int], None], rows: int, total_bytes: int) -> None:
    """Call `work(first, last)` for parts of the rows. It must spend its time without the GIL.

    However the call ends, no thread is in `work` afterwards.
    """
    threads = min(total_bytes // _BYTES_A_THREAD, rows)
    if threads > 1:
        threads = min(threads, system.thread_limit())
    if threads < 2:
        work(0, rows)
        return
    job = _Job(work, deque(pairwise(rows * part // threads for part in range(threads + 1))))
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


class _Job:
    """The caller and its helpers take parts from one queue, so a helper that never comes delays nothing."""

    def __init__(self, work: Callable[[int, int], None], parts: deque[tuple[int, int]]) -> None:
        self._work, self._parts = work, parts
        self.cancellation = Cancellation()
        self.running: set[int] = set()  # The helpers that may be in `work`.
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()  # One for each part of a helper.

    def next_part(self) -> tuple[int, int] | None:
        try:
            return None if self.cancellation.is_set else self._parts.popleft()
        except IndexError:
            return None

    def help(self) -> None:
        # It enters the set before it looks at the cancellation, and the caller does the reverse.
        self.running.add(get_ident())
        try:
            for part in iter(self.next_part, None):
                self.cancellation.run(self._work, *part)
                self.outcomes.put(None)
        except BaseException as error:
            self.outcomes.put(error)
        finally:
            self.running.remove(get_ident())


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._size = 0

    def offer(self, job: _Job, helpers: int) -> None:
        while self._size < helpers and start_thread(self._serve, "mmreplay-decode"):
            self._size += 1
        for _ in range(min(helpers, self._size)):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().help()


_pools: dict[int, _Pool] = {}


def _pool() -> _Pool:
    """One for each process: a forked child has none of its parent's threads."""
    lineage = system.lineage()
    return _pools.get(lineage) or _pools.setdefault(lineage, _Pool())
