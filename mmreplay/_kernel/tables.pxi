# Work on several threads, and the tables of maps that such work reads rows through.

cdef extern from "helpers.h" nogil:
    void mm_share(void (*work)(void *job, int64_t piece) noexcept nogil, void *job, int64_t pieces, int threads)
    void mm_forget_helpers() noexcept

pthread_atfork(NULL, NULL, mm_forget_helpers)

cdef enum:
    # Work is reckoned in the bytes that could be copied in its time.
    MISS_BYTES = 128  # Finding a row that is in no cache.
    THREAD_BYTES = 512 << 10  # Worth a thread.
    PIECE_BYTES = 128 << 10

cdef struct Table:
    Map **slots
    int64_t slot_mask
    int64_t row_mask
    int64_t row_bytes
    int shift


cdef int threads_for(int64_t work_bytes) except -1:
    """It runs Python code, so call it before any address is taken."""
    return 1 if work_bytes < 2 * THREAD_BYTES else min(work_bytes // THREAD_BYTES, <int64_t>thread_limit())


cdef inline Table table_of(Column column) noexcept:
    """Valid until the next map is made or the GIL is released."""
    return Table(column.slots, column.slot_mask, column.row_mask, column.row_bytes, column.shift)


cdef inline bint is_worth_pinning(Column column, Py_ssize_t rows) noexcept:
    return column.slot_mask < 2 * rows


cdef int pin_table(Column column, Table *table) except -1:
    """The chunks that are mapped now, for use without the GIL until `unpin_table`."""
    cdef int64_t i
    table[0] = table_of(column)
    table.slots = <Map **>malloc((column.slot_mask + 1) * sizeof(Map *))
    if table.slots == NULL:
        raise MemoryError
    for i in range(column.slot_mask + 1):
        table.slots[i] = column.slots[i]
        if table.slots[i] != NULL:
            table.slots[i].references += 1
    return 0


cdef void unpin_table(Table *table) noexcept:
    """One whose slots are null was never pinned."""
    cdef int64_t i
    for i in range(table.slot_mask + 1 if table.slots != NULL else 0):
        if table.slots[i] != NULL:
            unpin(table.slots[i])
    free(table.slots)


cdef inline char *row_in(const Table *table, int64_t id) noexcept nogil:
    """NULL if its chunk is not in the table, or the id is negative."""
    cdef Map *map = table.slots[(id >> table.shift) & table.slot_mask]
    if map == NULL or map.chunk != id >> table.shift:
        return NULL
    return map.base + (id & table.row_mask) * table.row_bytes


def wait_until_empty(set running not None):
    """Wait until other threads have emptied the set. Signal handlers do not run, so none can cut it short."""
    while running:
        with nogil:
            usleep(50)
