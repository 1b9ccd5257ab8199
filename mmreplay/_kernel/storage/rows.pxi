# Copying single rows out of the maps, and into them. These are the inner loops of a batch of scattered steps.
#
# A `MapTable` says where a column's rows lie, in a form that can be used without the GIL. A `Target` says where the
# copies go.

cdef enum:
    BLOCK_ROWS = 512  # This many rows are looked up at a time, and then copied.
    ROWS_AHEAD = 24  # The distance between the row that is prefetched and the one that is copied.


# Where a column's rows lie. The members mean what those of `Column` do.
cdef struct MapTable:
    Map **buckets
    int64_t bucket_mask
    int64_t row_mask
    int64_t row_bytes
    int shift


cdef inline MapTable table_of(Column column) noexcept:
    """Return the column's own table. It is valid until the next map is made or the GIL is released."""
    return MapTable(column.buckets, column.bucket_mask, column.row_mask, column.row_bytes, column.shift)


cdef inline bint is_worth_pinning(Column column, Py_ssize_t rows) noexcept:
    """Return whether a call reads enough rows to pay for pinning all of the column's maps."""
    return column.bucket_mask < 2 * rows


cdef int pin_table(Column column, MapTable *table) except -1:
    """Copy the column's table and pin its maps, for use without the GIL until `unpin_table`."""
    cdef int64_t i
    cdef Map **buckets = <Map **>allocated(malloc((column.bucket_mask + 1) * sizeof(Map *)))
    table[0] = table_of(column)
    table.buckets = buckets
    for i in range(column.bucket_mask + 1):
        table.buckets[i] = column.buckets[i]
        if table.buckets[i] != NULL:
            table.buckets[i].references += 1


cdef void unpin_table(MapTable *table) noexcept:
    """Undo `pin_table`. A table whose `buckets` is NULL was never pinned, and is left alone."""
    cdef int64_t i
    if table.buckets == NULL:
        return
    for i in range(table.bucket_mask + 1):
        if table.buckets[i] != NULL:
            unpin(table.buckets[i])
    free(table.buckets)


cdef inline char *row_in(const MapTable *table, int64_t id) noexcept nogil:
    """Return a row's address, or NULL if the id is negative or its chunk is not in the table."""
    cdef Map *map = table.buckets[(id >> table.shift) & table.bucket_mask]
    if map == NULL or map.chunk != id >> table.shift:
        return NULL
    return map.base + (id & table.row_mask) * table.row_bytes


cdef struct Target:
    char *out
    const int64_t *places  # The row of `out` for each id. If it is NULL, the rows follow each other.
    int64_t row_bytes


cdef Target *new_targets(tuple columns, list arrays, int64_t rows, int64_t offset, const int64_t *places) except NULL:
    """Return a target for each column, which the caller frees.

    Each array must have at least `rows` rows. The copies go to its rows from `offset` on, or to `places`.
    """
    cdef Py_ssize_t i, width = len(columns)
    cdef Column column
    cdef cnp.ndarray array
    if len(arrays) != width:
        raise ValueError("each column needs one array")
    cdef Target *targets = <Target *>allocated(malloc((width + 1) * sizeof(Target)))
    try:
        for i in range(width):
            column, array = columns[i], arrays[i]
            if (column is None or array is None or not cnp.PyArray_ISCARRAY(array)
                    or not cnp.PyArray_EquivTypes(array.descr, column.dtype)
                    or <uint64_t>(cnp.PyArray_NBYTES(array) // column.row_bytes) < <uint64_t>rows):
                raise ValueError("an array does not fit its column")
            targets[i] = Target(<char *>cnp.PyArray_DATA(array) + offset * column.row_bytes, places, column.row_bytes)
    except BaseException:
        free(targets)
        raise
    return targets


cdef inline char *address_in(const Target *target, Py_ssize_t row) noexcept nogil:
    return target.out + (row if target.places == NULL else target.places[row]) * target.row_bytes


cdef inline Target target_from(Target target, Py_ssize_t row) noexcept nogil:
    """Return the target without its first `row` rows."""
    if target.places == NULL:
        target.out += row * target.row_bytes
    else:
        target.places += row
    return target


cdef inline void copy_sized(Target *target, char **rows, Py_ssize_t count, int64_t row_bytes,
                            int64_t piece_bytes) noexcept nogil:
    """Copy rows to the target in pieces of `piece_bytes`. A row's last piece may overlap the one before it."""
    cdef Py_ssize_t i
    cdef int64_t offset
    cdef char *base = target.out
    cdef char *out
    cdef const int64_t *places = target.places
    for i in range(min(count, ROWS_AHEAD)):
        prefetch_row(rows[i], row_bytes)
    for i in range(count):
        if i + ROWS_AHEAD < count:
            prefetch_row(rows[i + ROWS_AHEAD], row_bytes)
        out = base + (i if places == NULL else places[i]) * row_bytes
        if rows[i] == NULL:
            memset(out, 0, row_bytes)
        else:
            offset = 0
            while offset < row_bytes - piece_bytes:
                memcpy(out + offset, rows[i] + offset, piece_bytes)
                offset += piece_bytes
            memcpy(out + row_bytes - piece_bytes, rows[i] + row_bytes - piece_bytes, piece_bytes)


cdef void copy_scattered(Target *target, char **rows, Py_ssize_t count) noexcept nogil:
    """Copy rows to the target, and move the target past them. A row that is NULL is padding, and gives zeros."""
    cdef int64_t row_bytes = target.row_bytes
    # A piece of constant size compiles to one move. With fewer instructions per row, the CPU looks further
    # ahead, and waits for more rows at once.
    if row_bytes == 1:
        copy_sized(target, rows, count, 1, 1)
    elif row_bytes == 4:
        copy_sized(target, rows, count, 4, 4)
    elif 8 <= row_bytes < 16:
        copy_sized(target, rows, count, row_bytes, 8)
    elif 16 <= row_bytes < 32:
        copy_sized(target, rows, count, row_bytes, 16)
    elif 32 <= row_bytes <= PREFETCH_BYTES:
        copy_sized(target, rows, count, row_bytes, 32)
    else:
        copy_sized(target, rows, count, row_bytes, row_bytes)
    target[0] = target_from(target[0], count)


cdef inline Py_ssize_t find_mapped(MapTable table, const int64_t *ids, Py_ssize_t count, char **rows) noexcept nogil:
    """Find the addresses of the rows, up to the first whose chunk is not mapped. Return how many were found.

    The look-ups have a loop of their own. Between the copies, they would wait behind the TLB misses of a large task.
    """
    cdef Py_ssize_t i
    for i in range(count):
        rows[i] = row_in(&table, ids[i])
        if rows[i] == NULL and ids[i] >= 0:
            return i
    return count


cdef int gather_column(Column column, const int64_t *ids, Py_ssize_t count, Target *target) except -1:
    """Copy rows of one column to the target. It holds the GIL throughout, and so pins nothing."""
    cdef char *rows[BLOCK_ROWS]
    cdef Py_ssize_t waiting  # How many rows have been found, and wait to be copied.
    while True:
        waiting = find_mapped(table_of(column), ids, min(count, BLOCK_ROWS), rows)
        copy_scattered(target, rows, waiting)
        if waiting == count:
            return 0
        ids += waiting
        count -= waiting
        # The next chunk is mapped only now that the rows found so far are copied, since mapping may unmap theirs.
        if ids[0] >= 0:
            column.row_or_raise(ids[0])


def scatter_index_rows(Column column not None, cnp.ndarray ids not None, cnp.ndarray rows not None):
    """Overwrite rows of a mutable column that no update journal covers. Ids outside the stored range are skipped."""
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef Bounds bounds = column.cursor.checked_bounds()
    cdef int64_t id, lowest = INT64_MAX
    cdef Fault fault
    cdef char *row
    if (not column.updatable() or column.journal is not None or not cnp.PyArray_ISCARRAY_RO(rows)
            or cnp.PyArray_NBYTES(rows) != count * column.row_bytes):
        raise ValueError("the rows do not fit the column")
    column.cursor.require_unchanged()
    announce_rows(column, values, count)
    try:
        for i in range(count):
            id = values[i]
            if bounds.start <= id < bounds.stop:
                row = column.row_to_update(id, &fault)
                if row == NULL:
                    raise_fault(&fault)
                store_row(row, <char *>cnp.PyArray_DATA(rows) + i * column.row_bytes, column.row_bytes)
                lowest = min(lowest, id)
    finally:
        column.cursor.touch(lowest)
        mm_add(&column.cursor.live.counters[VALUES_UPDATED], 1)


cdef inline void store_row(char *row, const char *value, int64_t row_bytes) noexcept nogil:
    # A copy of constant size is a single store, which no reader can see half done.
    if row_bytes == 2:
        memcpy(row, value, 2)
    elif row_bytes == 4:
        memcpy(row, value, 4)
    elif row_bytes == 8:
        memcpy(row, value, 8)
    else:
        memcpy(row, value, row_bytes)
