# Reading batches whose rows are not in memory.
#
# A page fault reads more than a row needs, and page faults wait for the disk one after the other. So maps are marked
# MADV_RANDOM, and a batch's rows are first *announced* with MADV_WILLNEED, which queues all their reads at once.
#
# An announcement takes as long as a whole batch from memory. So it is made only for a *cold* task, which is one whose
# batches have lately read from the disk. A task turns cold when a slow batch has had major faults. It turns warm again
# after a few batches that read next to nothing.

cdef enum:
    SLOW_BATCH_NS = 60_000  # Only a batch that takes longer pays the system call that counts major faults.
    QUIET_BATCHES = 3  # A task turns warm after this many batches in a row that read next to nothing.
    # The system reads no more for one announcement than its read-ahead size, which is at least this.
    ANNOUNCE_BYTES = 128 << 10
    RANGES_AT_ONCE = 1024

# Ranges that have been collected, and not yet sent to the system.
cdef struct Announcement:
    iovec ranges[RANGES_AT_ONCE]
    int count

cdef int64_t known_major_faults = 0  # The process's count of major page faults when it was last looked at.


cdef inline void announce(Announcement *pending, const char *start, int64_t bytes) noexcept nogil:
    """Add a range of a map to the announcement."""
    cdef int64_t part
    while bytes > 0:
        if pending.count == RANGES_AT_ONCE:
            send_announcement(pending)
        part = min(bytes, ANNOUNCE_BYTES)
        pending.ranges[pending.count] = iovec(<void *>start, part)
        pending.count += 1
        start += part
        bytes -= part


cdef inline void send_announcement(Announcement *pending) noexcept nogil:
    mm_will_need(pending.ranges, pending.count)
    pending.count = 0


cdef void announce_rows(Column column, const int64_t *ids, Py_ssize_t count, int64_t divisor=1) noexcept:
    """If the task is cold, announce the rows `id // divisor`. Padding and rows that cannot be mapped are skipped.

    A `divisor` lets the caller pass slots, or the entries of a pack, in the place of ids.
    """
    cdef Announcement pending
    cdef Bounds bounds
    cdef Fault fault
    cdef Py_ssize_t i
    cdef const char *row
    if not column.cursor.cold_batches or not column.cursor.read_bounds(&bounds):
        return
    pending.count = 0
    for i in range(count):
        if ids[i] >= 0 and ids[i] // divisor < bounds.stop:
            # Should a later map replace this one, the advice is lost, and no harm is done.
            row = column.row(ids[i] // divisor, &fault)
            if row != NULL:
                announce(&pending, row, column.row_bytes)
    send_announcement(&pending)


cdef inline int64_t begin_batch(Cursor cursor) noexcept:
    """Return a value to pass to `end_batch`. It is negative if the task is cold, and the batch is to be announced.

    For a cold task it encodes the blocks that the process has read so far. For a warm one it is the time.
    """
    cdef int64_t faults
    return -1 - mm_blocks_read(&faults) if cursor.cold_batches else mm_now_ns()


cdef inline void end_batch(Cursor cursor, int64_t began, int64_t pieces) noexcept:
    """Decide whether the task is cold now. `pieces` is how many separate ranges the batch has read."""
    global known_major_faults
    cdef int64_t faults, blocks
    if began < 0:
        blocks = mm_blocks_read(&known_major_faults) - (-1 - began)
        # Announcing pays from one read for every 128 pieces, since the two take about as long. A read has 8 blocks.
        cursor.cold_batches = QUIET_BATCHES if blocks * 16 > pieces else max(cursor.cold_batches - 1, 0)
    elif mm_now_ns() - began > SLOW_BATCH_NS:
        mm_blocks_read(&faults)
        if (faults - known_major_faults) * 128 > pieces:
            cursor.cold_batches = QUIET_BATCHES
        known_major_faults = faults
