# Copying runs of bytes out of the maps.
#
# A call first collects the *spans* that it wants copied, with the GIL, and pins their maps. It then copies them all
# at once. So it releases the GIL only once, can announce all its reads first, and can share the work among threads.
# The order of calls is `open_spans`, `add_rows` any number of times, `copy_spans`, and `close_spans` in a `finally`.

cdef enum:
    MAX_SPANS = 4096
    PREFETCH_ROWS = 12  # How far ahead loops over ids prefetch.
    PREFETCH_BYTES = 256  # This much of each row or span is prefetched. The hardware follows on from there.
    # A smaller batch keeps the GIL, since copying it takes less time than getting the GIL back from a busy thread.
    RELEASE_GIL_BYTES = 256 << 10

cdef struct Span:
    const char *source  # If it is NULL, zeros are written.
    char *out
    int64_t bytes
    Map *pinned  # The map to unpin after the copy, or NULL.

cdef struct Spans:
    Span *each  # An array with room for MAX_SPANS, of which `count` are in use.
    Py_ssize_t count
    int64_t bytes  # The size of all the spans together.
    bint cold  # Whether to announce the spans before copying them.
    int threads
    Py_ssize_t piece_spans  # How many spans a thread takes at a time.


cdef inline void prefetch_row(const char *row, int64_t row_bytes) noexcept nogil:
    cdef uintptr_t address = <uintptr_t>row  # Padding is NULL, which C allows no arithmetic on.
    cdef int64_t offset = 0
    row_bytes = min(row_bytes, PREFETCH_BYTES)
    while offset < row_bytes - 1:
        mm_prefetch(<const char *>(address + offset))
        offset += 64
    if row_bytes != 4:  # The row's end may lie in a further cache line. That of a 4-byte row never does.
        mm_prefetch(<const char *>(address + row_bytes - 1))


cdef int open_spans(Spans *spans, bint cold, int threads) except -1:
    spans[0] = Spans(<Span *>allocated(malloc(MAX_SPANS * sizeof(Span))), 0, 0, cold, threads, 0)


cdef void drop_spans(Spans *spans) noexcept:
    """Unpin the spans' maps, and empty the list."""
    cdef Py_ssize_t i
    for i in range(spans.count):
        if spans.each[i].pinned != NULL:
            unpin(spans.each[i].pinned)
    spans.count = spans.bytes = 0


cdef void close_spans(Spans *spans) noexcept:
    drop_spans(spans)
    free(spans.each)


cdef inline int add_rows(Spans *spans, Column column, int64_t id, int64_t count, char *out) except -1:
    """Add spans that copy `count` rows from `id` on to `out`, or zeros if `id` is negative.

    The earlier spans are copied first if the list is full, or if their pins are in the way of a new map.
    """
    cdef int64_t part
    cdef Map *map = NULL
    cdef const char *source = NULL
    cdef Fault fault
    while count > 0:
        if spans.count == MAX_SPANS:
            copy_spans(spans)
        part = count
        if id >= 0:
            part = min(count, column.row_mask + 1 - (id & column.row_mask))
            map = column.mapped(id >> column.shift)
            if map == NULL and spans.count and maps_are_crowded():
                copy_spans(spans)
                continue
            if map == NULL:
                map = column.map_chunk(id >> column.shift, &fault)
                if map == NULL:
                    raise_fault(&fault)
            map.references += 1
            source = column.address(map, id)
            id += part
        spans.each[spans.count] = Span(source, out, part * column.row_bytes, map)
        spans.count += 1
        spans.bytes += part * column.row_bytes
        out += part * column.row_bytes
        count -= part


cdef void copy_spans(Spans *spans) noexcept:
    """Copy all the spans, and empty the list. This may release the GIL."""
    cdef Announcement pending
    cdef Py_ssize_t i
    cdef int64_t work_bytes = spans.bytes + spans.count * MISS_BYTES
    if spans.bytes < RELEASE_GIL_BYTES and not spans.cold:
        copy_each(spans.each, spans.count)
    else:
        with nogil:
            pending.count = 0
            if spans.cold:
                for i in range(spans.count):
                    if spans.each[i].source != NULL:
                        announce(&pending, spans.each[i].source, spans.each[i].bytes)
            if pending.count:
                send_announcement(&pending)
            spans.piece_spans = max(spans.count * PIECE_BYTES // (work_bytes + 1), 4)
            mm_share(copy_piece_of_spans, spans, (spans.count + spans.piece_spans - 1) // spans.piece_spans,
                     min(spans.threads, work_bytes // THREAD_BYTES))
    drop_spans(spans)


cdef void copy_piece_of_spans(void *job, int64_t piece) noexcept nogil:
    cdef Spans *spans = <Spans *>job
    cdef Py_ssize_t first = piece * spans.piece_spans
    copy_each(spans.each + first, min(spans.piece_spans, spans.count - first))


cdef void copy_each(const Span *spans, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, ahead
    for i in range(count):
        ahead = i + (PREFETCH_ROWS // 2 if spans[i].bytes > PREFETCH_BYTES else 2 * PREFETCH_ROWS)
        if ahead < count:
            prefetch_row(spans[ahead].source, spans[ahead].bytes)
        if spans[i].source == NULL:
            memset(spans[i].out, 0, spans[i].bytes)
        elif spans[i].bytes == 1:  # A copy of a constant size compiles to one move.
            spans[i].out[0] = spans[i].source[0]
        elif spans[i].bytes == 4:
            memcpy(spans[i].out, spans[i].source, 4)
        else:
            memcpy(spans[i].out, spans[i].source, spans[i].bytes)


cdef copy_mapped(Column column, int64_t id, int64_t count, char *out):
    """Copy a run of rows to `out` through the maps."""
    cdef Spans spans
    open_spans(&spans, True, 1)
    try:
        add_rows(&spans, column, id, count, out)
        copy_spans(&spans)
    finally:
        close_spans(&spans)
