"""Sharing the rows of a large batch among the cores.

`_kernel/helpers.h` has a pool of threads that never touch Python. The caller pins a copy of each column's
table of maps, releases the GIL, and takes pieces of the batch from one counter, as its helpers do. What a
piece cannot do from those maps (an unmapped chunk, a window that changes its stride) it leaves to the caller,
who does it afterwards in the usual way. A second caller works alone. Codecs need Python, and have a pool of
their own.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

from mmreplay._base import system
from mmreplay._base.cores import MOST_THREADS, thread_limit

# A thread is worth waking for this much output.
_BYTES_A_THREAD = 512 << 10


def share(work: Callable[[int, int], None], rows: int, total_bytes: int) -> None:
    """Call `work(first, last)` for parts of the rows. It must spend its time without the GIL."""
    threads = min(total_bytes // _BYTES_A_THREAD, rows)
    if threads < 2 or (threads := min(threads, thread_limit())) < 2:
        work(0, rows)
        return
    own, *others = pairwise(rows * part // threads for part in range(threads + 1))
    futures = []
    try:
        for part in others:
            try:
                futures.append(_pool(system.lineage()).submit(work, *part))
            except RuntimeError:  # The interpreter is shutting down.
                work(*part)
        work(*own)
        for future in futures:
            future.result()
    except BaseException:
        wait(futures)  # Or they would go on writing to the caller's arrays.
        raise


@cache
def _pool(lineage: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(MOST_THREADS - 1, thread_name_prefix="mmreplay-decode")
