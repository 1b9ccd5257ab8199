# What a copy of a running buffer needs: the stored ranges of many tasks at one moment, and the rows that have changed
# since they were copied. See `_engine/copies/buffers/capture.py`.

cdef enum:
    QUIET_TRIES = 8  # How often the stored ranges are read without locks, before appends are held off.
    MOST_TRIES = 200
    APPEND_PATIENCE_NS = 10_000_000
    COMPARED_BYTES = 512  # Rows are compared one by one only within a run of this size that differs.


cdef bint read_again(void **cursors, Py_ssize_t count, Bounds *bounds) noexcept nogil:
    """Read each cursor's stored range into `bounds`, and return whether all were there already."""
    cdef Bounds now = Bounds(0, 0)
    cdef bint is_same = True
    cdef Py_ssize_t i
    for i in range(count):
        (<Cursor>cursors[i]).read_live_bounds(&now)
        is_same &= now.start == bounds[i].start and now.stop == bounds[i].stop
        bounds[i] = now
    return is_same


def bounds_at_one_moment(tuple cursors not None):
    """Return a row (start, stop) for each cursor, such that all tasks had those ranges at once.

    A range only rises, so two readings that agree show one moment. If writers keep that from happening, their append
    locks are taken for the readings. Read-only cursors cannot do that, and may return ranges that are microseconds
    apart.
    """
    cdef Py_ssize_t i, count = len(cursors)
    cdef cnp.ndarray result = np.zeros((count, 2), np.int64), held = np.zeros(count, np.uint8)
    cdef Bounds *bounds = <Bounds *>cnp.PyArray_DATA(result)
    cdef uint8_t *is_held = <uint8_t *>cnp.PyArray_DATA(held)
    cdef void **items = <void **>PySequence_Fast_ITEMS(cursors)
    cdef int64_t deadline_ns
    cdef int tries
    for cursor in cursors:
        (<Cursor?>cursor).checked_bounds()
    with nogil:
        for tries in range(MOST_TRIES):
            if tries == QUIET_TRIES:
                deadline_ns = mm_now_ns() + APPEND_PATIENCE_NS
                for i in range(count):
                    is_held[i] = (<Cursor>items[i]).acquire_by(&(<Cursor>items[i]).live.append_lock, deadline_ns)
            if read_again(items, count, bounds) and tries:
                break
        for i in range(count):
            if is_held[i]:
                (<Cursor>items[i]).unlock()
    return result


def differing_rows(Column one not None, Column other not None, int64_t start, int64_t stop):
    """Return the ids from `start` to before `stop` whose rows differ between two columns of one shape."""
    if one.row_bytes != other.row_bytes or one.shift != other.shift or not 0 <= start <= stop < ID_LIMIT:
        raise ValueError("the columns cannot be compared")
    cdef cnp.ndarray result = new_vector(stop - start, cnp.NPY_INT64)
    cdef int64_t *found = id_values(result)
    cdef int64_t part, count = 0
    cdef const char *ones
    cdef const char *others
    cdef Map *map
    while start < stop:
        part = min(stop, (start | one.row_mask) + 1) - start
        ones = rows_to_scan(one, start, part)
        map = one.mapped(start >> one.shift)
        map.references += 1  # Mapping the other chunk must not unmap this one.
        try:
            others = rows_to_scan(other, start, part)
            count += list_differences(ones, others, one.row_bytes, start, part, found + count)
        finally:
            unpin(map)
        start += part
    return result[:count].copy()


cdef const char *rows_to_scan(Column column, int64_t id, int64_t count) except NULL:
    """Return the address of some rows in one chunk. If it was not mapped, have the system read them ahead."""
    cdef bint was_mapped = column.mapped(id >> column.shift) != NULL
    cdef const char *rows = column.row_or_raise(id)
    cdef Announcement pending
    if not was_mapped:
        pending.count = 0
        announce(&pending, rows, count * column.row_bytes)
        send_announcement(&pending)
    return rows


cdef int64_t list_differences(const char *ones, const char *others, int64_t row_bytes, int64_t first_id, int64_t rows,
                              int64_t *found) noexcept:
    """Put the ids of the rows that differ into `found`, and return their number."""
    cdef int64_t row, last, first = 0, count = 0, run = max(COMPARED_BYTES // row_bytes, 1)
    while first < rows:
        last = min(first + run, rows)
        if memcmp(ones + first * row_bytes, others + first * row_bytes, (last - first) * row_bytes):
            for row in range(first, last):
                if memcmp(ones + row * row_bytes, others + row * row_bytes, row_bytes):
                    found[count] = first_id + row
                    count += 1
        first = last
    return count


def write_rows(Column column not None, cnp.ndarray ids, cnp.ndarray rows not None):
    """Write a row for each id into chunks that exist. It uses system calls, so a full disk is an error."""
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t last, first = 0, count = cnp.PyArray_SIZE(ids)
    cdef Fault fault = Fault(0, NULL, 0)
    column.cursor.require_writable()
    if (not cnp.PyArray_ISCARRAY_RO(rows) or cnp.PyArray_NBYTES(rows) != count * column.row_bytes
            or first_outside(ids, 0, ID_LIMIT) is not None):
        raise ValueError("the rows do not fit the column")
    cdef char *data = <char *>cnp.PyArray_DATA(rows)
    cdef int root = column.directory.enter()
    with nogil:
        while first < count and fault.code == 0:
            last = first + 1
            while last < count and values[last] == values[last - 1] + 1:
                last += 1
            column.copy_rows(root, values[first], last - first, data + first * column.row_bytes, True, INT64_MAX,
                             &fault)
            first = last
    column.directory.leave()
    if fault.code:
        raise_fault(&fault)
