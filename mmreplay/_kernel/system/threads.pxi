# Work on several threads, and the tables of maps that such work reads rows through.

cdef extern from "system/thread_pool.h" nogil:
    void mm_share(void (*work)(void *job, int64_t piece) noexcept nogil, void *job, int64_t pieces, int threads)
    void mm_forget_helpers() noexcept

pthread_atfork(NULL, NULL, mm_forget_helpers)

cdef enum:
    # Work is reckoned in the bytes that could be copied in its time.
    MISS_BYTES = 128  # Finding a row that is in no cache.
    THREAD_BYTES = 512 << 10  # Worth a thread.
    PIECE_BYTES = 128 << 10


cdef int threads_for(int64_t work_bytes) except -1:
    """It runs Python code, so call it before any address is taken."""
    return 1 if work_bytes < 2 * THREAD_BYTES else min(work_bytes // THREAD_BYTES, <int64_t>thread_limit())


def wait_until_empty(set running not None):
    """Wait until other threads have emptied the set. Signal handlers do not run, so none can cut it short."""
    while running:
        with nogil:
            usleep(50)
