# Sharing one job among several threads. `thread_pool.h` has the pool.

cdef extern from "system/thread_pool.h" nogil:
    void mm_share(void (*work)(void *job, int64_t piece) noexcept nogil, void *job, int64_t pieces, int threads)
    void mm_forget_helpers() noexcept

pthread_atfork(NULL, NULL, mm_forget_helpers)

cdef enum:
    # Work is measured in the bytes that could be copied in the time that it takes.
    MISS_BYTES = 128  # The cost of finding a row that is in no cache.
    THREAD_BYTES = 512 << 10  # A job gets one thread for each such amount of work.
    PIECE_BYTES = 128 << 10  # A thread takes about this much work at a time.


cdef int threads_for(int64_t work_bytes) except -1:
    """Return how many threads should share the work. This runs Python code, so call it before taking any address."""
    return 1 if work_bytes < 2 * THREAD_BYTES else min(work_bytes // THREAD_BYTES, <int64_t>thread_limit())


def wait_until_empty(set running not None):
    """Wait until other threads have emptied the set. No signal handler runs meanwhile, so none can end the wait."""
    while running:
        with nogil:
            usleep(50)


# Each thread counts its own writes. A prefetching iterator learns from that whether its batches are out of date.

cdef extern from *:
    """static _Thread_local int64_t mm_own_writes, mm_own_steps;"""
    int64_t mm_own_writes, mm_own_steps


cpdef inline void count_write(int64_t steps) noexcept:
    """Count a call of this thread that has changed a task, and the steps that it has added."""
    global mm_own_writes, mm_own_steps
    mm_own_writes += 1
    mm_own_steps += steps


def own_writes():
    """Return (how many calls of this thread have changed any task, how many steps they have added)."""
    return mm_own_writes, mm_own_steps
