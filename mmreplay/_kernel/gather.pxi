# Copying the rows of a batch out of the maps, and into them.

cdef enum:
    BLOCK_ROWS = 512
    ROWS_AHEAD = 24  # Between the row that is asked for and the one that is copied.
    # From this mean length on, runs of consecutive ids are copied whole.
    RUN_ROWS = 4


cdef struct Target:
    char *out
    const int64_t *places  # The row of `out` for each id, or NULL for one after the other.
    int64_t row_bytes


cdef inline void copy_sized(Target *target, char **rows, Py_ssize_t count, int64_t row_bytes,
                            int64_t piece_bytes) noexcept nogil:
    """Copy each row in pieces, of which the last may overlap the one before."""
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
    """Copy rows to the target, and move it on. A null row is padding."""
    cdef int64_t row_bytes = target.row_bytes
    # A piece of constant size compiles to one move. With fewer instructions a row, the CPU looks further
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
    if target.places == NULL:
        target.out += count * row_bytes
    else:
        target.places += count


cdef inline Py_ssize_t find_mapped(Column column, const int64_t *ids, Py_ssize_t count, char **rows) noexcept:
    """The addresses of the rows, up to the first whose chunk is not mapped. Returns how many.

    In a loop of its own: among the copies, these look-ups would queue behind a large task's page walks.
    """
    cdef Map **slots = column.slots
    cdef int64_t slot_mask = column.slot_mask, row_mask = column.row_mask, row_bytes = column.row_bytes
    cdef int shift = column.shift
    cdef Py_ssize_t i
    cdef Map *map
    for i in range(count):
        map = slots[(ids[i] >> shift) & slot_mask]
        if map != NULL and map.chunk == ids[i] >> shift:
            rows[i] = map.base + (ids[i] & row_mask) * row_bytes
        elif ids[i] < 0:
            rows[i] = NULL
        else:
            return i
    return count


cdef int gather_column(Column column, const int64_t *ids, Py_ssize_t count, Target *target) except -1:
    """Holds the GIL throughout, and so pins nothing."""
    cdef char *rows[BLOCK_ROWS]
    cdef Py_ssize_t waiting
    cdef Fault fault
    while True:
        waiting = find_mapped(column, ids, min(count, BLOCK_ROWS), rows)
        copy_scattered(target, rows, waiting)
        if waiting == count:
            return 0
        ids += waiting
        count -= waiting
        # Only now that the rows found so far are copied: making a map may unmap another.
        if ids[0] >= 0 and column.row(ids[0], &fault) == NULL:
            raise_fault(&fault)


@cython.final
cdef class Gatherer:
    """Some columns of a task, each with its path in a nested batch. Safe between threads."""

    cdef Cursor cursor
    cdef readonly tuple paths
    cdef readonly tuple columns
    cdef readonly int64_t row_bytes

    def __cinit__(self, Cursor cursor not None, tuple paths not None, tuple columns not None):
        if len(paths) != len(columns) or not all(type(path) is tuple and path for path in paths):
            raise ValueError("each column needs one path")
        self.cursor = cursor
        self.paths = paths
        self.columns = columns
        self.row_bytes = sum([(<Column?>column).row_bytes for column in columns])

    def sample(self, Random random not None, Py_ssize_t count):
        """A uniform batch in one call, or None if the task is empty or its cursor stale."""
        cdef Bounds bounds = self.cursor.checked_bounds()
        if bounds.start == bounds.stop or self.cursor.is_stale():
            return None
        cdef cnp.ndarray ids = random.integers(bounds.start, bounds.stop, count)
        cdef dict batch = {}
        self.fill(batch, ids)
        batch["ids"] = ids
        return batch

    cpdef fill(self, dict batch, cnp.ndarray ids):
        """Add these steps to a batch, as new arrays."""
        cdef list arrays = self.allocate((<object>ids).shape)
        self.gather(ids, arrays)
        self.nest(arrays, batch)

    cpdef list allocate(self, tuple leading):
        """One uninitialised array for each column."""
        cdef Column column
        return [new_rows(leading, column.shape, column.dtype.type_num) for column in self.columns]

    cpdef dict nest(self, list arrays, dict batch):
        """Put these arrays, one for each column, into a batch."""
        cdef dict level
        cdef tuple path
        cdef Py_ssize_t i, depth
        if len(arrays) != len(self.paths):
            raise ValueError("each column needs one array")
        for i in range(len(self.paths)):
            path = <tuple>self.paths[i]
            level = batch
            for depth in range(len(path) - 1):
                level = level.setdefault(path[depth], {})
            level[path[len(path) - 1]] = arrays[i]
        return batch

    cpdef gather(self, cnp.ndarray ids, list arrays, Py_ssize_t offset=0, cnp.ndarray places=None):
        """Copy the rows into `arrays`: from row `offset` on, or to `places`. Rows count over all leading axes.

        An id of -1 gives zeros. An evicted row is either read, whole, or raises Moved.
        """
        cdef const int64_t *values = id_values(ids)
        cdef Py_ssize_t i, runs = 1, count = cnp.PyArray_SIZE(ids), width = len(self.columns)
        cdef Column column
        cdef cnp.ndarray array
        cdef int64_t stop = self.cursor.checked_bounds().stop
        if self.cursor.moved():
            raise Moved
        cdef bint stored = True
        for i in range(count):
            stored &= <uint64_t>(values[i] + 1) <= <uint64_t>stop
        if not stored:
            raise IdError(f"step {first_outside(ids, -1, stop)} is not stored")
        for i in range(1, count):
            runs += not continues(values, i)
        if len(arrays) != width or not 0 <= offset < 1 << 40:
            raise ValueError("each column needs one array")
        cdef const int64_t *rows = NULL
        cdef int64_t began, rows_needed = offset + count
        if places is not None:
            places = places.copy()  # Checked once, used later: nobody else may reach it.
            rows = id_values(places)
            if cnp.PyArray_SIZE(places) != count or offset or (count and places.min() < 0):
                raise ValueError("each id needs one place")
            rows_needed = places.max() + 1 if count else 0
        cdef Target *targets = <Target *>malloc((width + 1) * sizeof(Target))
        if targets == NULL:
            raise MemoryError
        try:
            for i in range(width):
                column = <Column>self.columns[i]
                array = <cnp.ndarray?>arrays[i]
                if (array is None or not cnp.PyArray_ISCARRAY(array) or not cnp.PyArray_EquivTypes(array.descr, column.dtype)
                        or <uint64_t>(cnp.PyArray_NBYTES(array) // column.row_bytes) < <uint64_t>rows_needed):
                    raise ValueError("an array does not fit its column")
                targets[i] = Target(<char *>cnp.PyArray_DATA(array) + offset * column.row_bytes, rows, column.row_bytes)
            began = begin_batch(self.cursor)
            if began >= 0 and count * self.row_bytes < RELEASE_GIL_BYTES and runs * RUN_ROWS > count:
                for i in range(width):
                    gather_column(<Column>self.columns[i], values, count, &targets[i])
            elif count:
                self.gather_spans(values, count, targets, began < 0)
            if count and width:
                end_batch(self.cursor, began, runs * width)
        finally:
            free(targets)

    cdef int gather_spans(self, const int64_t *ids, Py_ssize_t count, Target *targets, bint cold) except -1:
        cdef Py_ssize_t c, first = 0, last, width = len(self.columns)
        cdef const int64_t *places = targets[0].places if width else NULL
        cdef Spans spans
        open_spans(&spans, cold)
        try:
            while first < count:
                last = first + 1
                while last < count and continues(ids, last) and (places == NULL or continues(places, last)):
                    last += 1
                for c in range(width):
                    add_rows(&spans, <Column>self.columns[c], ids[first], last - first,
                             targets[c].out + (first if places == NULL else places[first]) * targets[c].row_bytes)
                first = last
            copy_spans(&spans)
        finally:
            close_spans(&spans)
        return 0


cdef inline bint continues(const int64_t *ids, Py_ssize_t i) noexcept:
    """Whether id `i` is the next in a run of steps, or of padding."""
    return ids[i] == ids[i - 1] + (ids[i - 1] >= 0)


def scatter(Column column not None, cnp.ndarray ids not None, cnp.ndarray rows not None):
    """Overwrite rows of a mutable column. Ids outside the stored range are skipped."""
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef Bounds bounds = column.cursor.checked_bounds()
    cdef int64_t id, lowest = INT64_MAX
    cdef Fault fault
    cdef char *row
    if (not column.updatable() or not cnp.PyArray_ISCARRAY_RO(rows)
            or cnp.PyArray_NBYTES(rows) != count * column.row_bytes):
        raise ValueError("the rows do not fit the column")
    if column.cursor.moved():
        raise Moved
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


def first_outside(cnp.ndarray ids, int64_t start, int64_t stop):
    """The first id that is not in the range, or None."""
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        if not start <= values[i] < stop:
            return values[i]
    return None


cdef int64_t *id_values(cnp.ndarray ids) except NULL:
    if ids is None or not cnp.PyArray_ISCARRAY_RO(ids) or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(ids), cnp.NPY_INT64):
        raise ValueError("ids must be a contiguous int64 array")
    return <int64_t *>cnp.PyArray_DATA(ids)
