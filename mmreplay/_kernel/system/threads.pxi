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
