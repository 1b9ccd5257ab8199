# Gathering a batch: copying the rows of some steps, in several columns, into arrays.
#
# `Gatherer.gather` chooses among three ways:
# - A small batch of scattered steps is copied with the GIL, one column after the other (`gather_column`).
# - A large one is copied in pieces without the GIL, perhaps on several threads, from pinned tables of maps.
# - Runs of consecutive steps, wide rows, and the batches of a cold task are copied as spans (see spans.pxi).
#
# After any of them, the steps that an update may have torn are copied again (see update_journal.pxi).

from cpython.tuple cimport PyTuple_GET_ITEM

cdef enum:
    # A batch is copied as spans if its runs of consecutive ids have at least this mean length.
    RUN_ROWS = 4


# A batch that threads share.
cdef struct GatherJob:
    const int64_t *ids
    Py_ssize_t count
    Py_ssize_t width  # How many columns there are. Each has a target and a table.
    Py_ssize_t piece_rows
    const Target *targets
    MapTable *tables
    uint8_t *missed  # For each piece: whether it met a chunk that was not mapped, and is still to be done.


cdef void gather_piece(void *shared, int64_t piece) noexcept nogil:
    """Copy one piece of a batch, in all its columns. Several threads may run this at once."""
    cdef GatherJob *job = <GatherJob *>shared
    cdef char *rows[BLOCK_ROWS]
    cdef Py_ssize_t c, first = piece * job.piece_rows, count = min(job.piece_rows, job.count - first)
    cdef Target target
    for c in range(job.width):
        if find_mapped(job.tables[c], job.ids + first, count, rows) < count:
            job.missed[piece] = True
            return
        target = target_from(job.targets[c], first)
        copy_scattered(&target, rows, count)


@cython.final
cdef class Gatherer:
    """Copies steps out of some columns of a task. It is safe between threads.

    `paths` gives each column's keys in a nested batch. The steps in `erased` are refused, and so are those below its
    start, since their rows may be zeros.
    """

    cdef Cursor cursor
    cdef UpdateJournal journal  # It is None unless a column belongs to a mutable field.
    cdef tuple paths, columns
    cdef IdSet erased
    cdef int64_t row_bytes

    def __cinit__(self, Cursor cursor not None, tuple paths not None, tuple columns not None, IdSet erased=None):
        if len(paths) != len(columns) or not all(type(path) is tuple and path for path in paths):
            raise ValueError("each column needs one path")
        self.cursor = cursor
        self.paths = paths
        self.columns = columns
        self.erased = erased
        self.row_bytes = sum([(<Column?>column).row_bytes for column in columns])
        for column in columns:
            if (<Column>column).journal is not None:
                self.journal = (<Column>column).journal

    def sample(self, Random random not None, Py_ssize_t count, out=None):
        """Draw a uniform batch and gather it, all in one call. The batch goes into `out`, if that is given.

        Return None if the task is empty, is stale or may have discarded steps, or if `out` does not fit. The caller
        then samples the general way, with a plan.
        """
        cdef list arrays = None
        if out is not None:
            arrays = self.arrays_in(out, count)
            if arrays is None:
                return None
        cdef Bounds bounds = self.cursor.checked_bounds()
        if bounds.start == bounds.stop or self.cursor.is_stale() or not self.cursor.has_no_discards_now():
            return None
        cdef cnp.ndarray ids = random.integers(bounds.start, bounds.stop, count)
        if arrays is None:
            out = {}
            self.fill(out, ids)
            out["ids"] = ids
        else:
            given_ids = arrays.pop()
            self.gather(ids, arrays)
            cnp.PyArray_CopyInto(given_ids, ids)
        return out

    cdef list arrays_in(self, batch, Py_ssize_t count):
        """Return the batch's array for each column, and then its array of ids.

        Return None unless the batch has exactly those, each with `count` rows of the right shape and dtype.
        """
        cdef list arrays = []
        cdef Py_ssize_t i, j, width = len(self.paths)
        cdef Column column
        if count_leaves(batch, 0) != width + 1:
            return None
        for i in range(width + 1):
            found = batch
            for key in <tuple>self.paths[i] if i < width else ("ids",):
                found = (<dict>found).get(key) if type(found) is dict else None
            if i < width:
                column = <Column>self.columns[i]
                if not has_rows(found, count, column.shape, column.dtype):
                    return None
            elif not has_rows(found, count, (), ID_TYPE):
                return None
            for j in range(i):
                if arrays[j] is found:  # Two keys may not share one array.
                    return None
            arrays.append(found)
        return arrays

    cpdef fill(self, dict batch, cnp.ndarray ids):
        """Add these steps to a batch, as new arrays."""
        cdef list arrays = self.allocate((<object>ids).shape)
        self.gather(ids, arrays)
        self.nest(arrays, batch)

    cpdef list allocate(self, tuple leading):
        """Return an uninitialised array for each column, with these leading axes."""
        cdef Column column
        return [new_rows(leading, column.shape, column.dtype.type_num) for column in self.columns]

    cdef nest(self, list arrays, dict batch):
        """Put the arrays that `allocate` has made into a batch under their paths."""
        cdef dict level
        cdef tuple path
        cdef Py_ssize_t i, depth
        for i in range(len(self.paths)):
            path = <tuple>self.paths[i]
            level = batch
            for depth in range(len(path) - 1):
                level = level.setdefault(path[depth], {})
            level[path[len(path) - 1]] = arrays[i]

    cpdef gather(self, cnp.ndarray ids, list arrays, Py_ssize_t offset=0, cnp.ndarray places=None):
        """Copy the steps into `arrays`, one for each column. They go to the rows from `offset` on, or to `places`.

        Rows are counted over all leading axes. An id of -1 gives zeros. An evicted step is either read whole, or raises
        `StaleRead`. A step's mutable values are all from before an update, or all from after it.
        """
        cdef const int64_t *values = id_values(ids)
        cdef Py_ssize_t i, runs = 1, count = cnp.PyArray_SIZE(ids), width = len(self.columns)
        cdef Target target
        cdef int threads = threads_for(count * (self.row_bytes + width * MISS_BYTES))
        mm_expect_batches(count * self.row_bytes)
        cdef int64_t stop = self.cursor.checked_bounds().stop
        self.cursor.require_unchanged()
        cdef bint stored = True
        for i in range(count):
            stored &= <uint64_t>(values[i] + 1) <= <uint64_t>stop  # That is, -1 <= id < stop.
        if not stored:
            raise IdError(f"step {first_outside(ids, -1, stop)} is not stored")
        if self.erased is not None:
            self.require_unerased(values, count)
        for i in range(1, count):
            runs += not continues(values, i)
        if not 0 <= offset < 1 << 40:
            raise ValueError("impossible offset")
        cdef const int64_t *rows = NULL
        cdef int64_t began, sequence, rows_needed = offset + count
        if places is not None:
            places = places.copy()  # It is checked once and used later, so no other thread may change it.
            rows = id_values(places)
            if cnp.PyArray_SIZE(places) != count or offset or (count and places.min() < 0):
                raise ValueError("each id needs one place")
            rows_needed = places.max() + 1 if count else 0
        cdef Target *targets = new_targets(self.columns, arrays, rows_needed, offset, rows)
        try:
            sequence = 0 if self.journal is None else self.journal.sequence()
            began = begin_batch(self.cursor)
            if began < 0 or runs * RUN_ROWS <= count:
                self.gather_spans(values, count, targets, began < 0, threads)
            elif threads == 1 and count * self.row_bytes < RELEASE_GIL_BYTES:
                for i in range(width):
                    target = targets[i]
                    gather_column(<Column>self.columns[i], values, count, &target)
            elif not self.gather_pinned(values, count, targets, threads):
                self.gather_spans(values, count, targets, False, threads)
            if count and width:
                end_batch(self.cursor, began, runs * width)
            if self.journal is not None:
                self.journal.mend_rows(sequence, self.columns, values, count, targets)
        finally:
            free(targets)

    cdef int require_unerased(self, const int64_t *ids, Py_ssize_t count) except -1:
        cdef Py_ssize_t i
        for i in range(count):
            if 0 <= ids[i] < self.erased.start:
                raise StaleRead
            if self.erased.has(ids[i]):
                raise IdError(f"step {ids[i]} was erased, so no window can hold it")

    cdef int gather_pinned(self, const int64_t *ids, Py_ssize_t count, Target *targets, int threads) except -1:
        """Copy the steps without the GIL, through pinned tables.

        Return False, with nothing done, if the rows are wide, or too few to pay for pinning every chunk.
        """
        cdef Py_ssize_t c, first, width = len(self.columns)
        cdef Py_ssize_t rows = min(2 * PIECE_BYTES // (self.row_bytes + width * MISS_BYTES + 1), BLOCK_ROWS)
        cdef Target target
        for c in range(width):
            if rows < ROWS_AHEAD or not is_worth_pinning(<Column>self.columns[c], count):
                return False
        # Each piece begins with nothing prefetched. So a large batch gets larger pieces, about 16 for each thread.
        rows = min(max(rows, count // (16 * threads)), BLOCK_ROWS)
        cdef int64_t piece, pieces = (count + rows - 1) // rows
        cdef MapTable *tables = <MapTable *>allocated(calloc(1, width * sizeof(MapTable) + pieces + 1))
        cdef GatherJob job = GatherJob(ids, count, width, rows, targets, tables, <uint8_t *>(tables + width))
        try:
            try:
                for c in range(width):
                    pin_table(<Column>self.columns[c], &tables[c])
                with nogil:
                    mm_share(gather_piece, &job, pieces, threads)
            finally:
                for c in range(width):
                    unpin_table(&tables[c])
            for piece in range(pieces):
                if not job.missed[piece]:
                    continue
                first = piece * rows
                for c in range(width):
                    target = target_from(targets[c], first)
                    gather_column(<Column>self.columns[c], ids + first, min(rows, count - first), &target)
        finally:
            free(tables)
        return True

    cdef int gather_spans(self, const int64_t *ids, Py_ssize_t count, Target *targets, bint cold,
                          int threads) except -1:
        """Copy the steps as spans, one for each run of consecutive steps in each column."""
        cdef Py_ssize_t c, first = 0, last, width = len(self.columns)
        cdef const int64_t *places = targets[0].places if width else NULL
        cdef Spans spans
        open_spans(&spans, cold, threads)
        try:
            while first < count:
                last = first + 1
                while last < count and continues(ids, last) and (places == NULL or continues(places, last)):
                    last += 1
                for c in range(width):
                    add_rows(&spans, <Column>self.columns[c], ids[first], last - first,
                             address_in(&targets[c], first))
                first = last
            copy_spans(&spans)
        finally:
            close_spans(&spans)


def gather_across(tuple gatherers not None, const int64_t[::1] sources not None, cnp.ndarray ids, dict batch not None):
    """Add to a batch steps from several tasks. Step `ids[i]` comes from `gatherers[sources[i]]`.

    The gatherers' columns must be alike.
    """
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i, c, count = cnp.PyArray_SIZE(ids)
    cdef list chosen = [gatherers[sources[i]] for i in range(sources.shape[0]) if 0 <= sources[i] < len(gatherers)]
    if not 0 < len(chosen) == sources.shape[0] == count:
        raise ValueError("each id needs one source")
    for each in (*chosen, gatherers[len(gatherers) - 1]):
        if type(each) is not Gatherer:
            raise TypeError("only gatherers can be sources")
    cdef Gatherer gatherer, first = <Gatherer>chosen[0]
    cdef Py_ssize_t width = len(first.columns)
    cdef list arrays = first.allocate((count,))
    cdef int threads = threads_for(count * (first.row_bytes + width * MISS_BYTES))
    cdef int64_t id
    cdef Column column
    cdef Spans spans
    cdef int64_t[::1] sequences = None  # For each row, the sequence number of its task's update journal.
    mm_expect_batches(count * first.row_bytes)
    # The last task's cursor tracks whether all the tasks are cold, since they share their batches and the page cache.
    cdef Cursor leader = (<Gatherer>gatherers[len(gatherers) - 1]).cursor
    cdef int64_t began = begin_batch(leader)
    open_spans(&spans, began < 0, threads)
    try:
        for i in range(count):
            if i + 8 < count:
                prefetch_pointers(chosen, i)
            gatherer, id = <Gatherer>chosen[i], values[i]
            gatherer.cursor.require_unchanged()
            if not 0 <= id < gatherer.cursor.checked_bounds().stop:
                raise IdError(f"step {id} is not stored")
            if gatherer.journal is not None:
                if sequences is None:
                    sequences = np.zeros(count, np.int64)
                sequences[i] = gatherer.journal.sequence()
            for c in range(width):
                column = <Column>gatherer.columns[c] if len(gatherer.columns) == width else None
                if column is None or column.row_bytes != (<Column>first.columns[c]).row_bytes:
                    raise ValueError("the columns differ")
                add_rows(&spans, column, id, 1, cnp.PyArray_BYTES(arrays[c]) + i * column.row_bytes)
        copy_spans(&spans)
    finally:
        close_spans(&spans)
    end_batch(leader, began, count * width)
    if sequences is not None:
        mend_across(chosen, values, &sequences[0], arrays)
    first.nest(arrays, batch)


cdef int mend_across(list gatherers, const int64_t *ids, const int64_t *sequences, list arrays) except -1:
    """Copy again the rows that an update may have torn. Each row has its own gatherer and sequence number."""
    cdef Gatherer gatherer = <Gatherer>gatherers[0]
    cdef Target *targets = new_targets(gatherer.columns, arrays, len(gatherers), 0, NULL)
    cdef Py_ssize_t i, c
    try:
        for i in range(len(gatherers)):
            gatherer = <Gatherer>gatherers[i]
            if gatherer.journal is not None:
                gatherer.journal.mend_rows(sequences[i], gatherer.columns, ids + i, 1, targets)
            for c in range(len(arrays)):
                targets[c].out += targets[c].row_bytes
    finally:
        free(targets)


cdef inline void prefetch_pointers(list gatherers, Py_ssize_t i) noexcept:
    """Prefetch the objects that lead to the rows after row `i`.

    Among thousands of tasks, not even the pointers to a row are in a cache. Each of the four stages follows a pointer
    that the stage before it prefetched two rows earlier. The sizes are roughly those of a tuple, a `Column` and a
    `Map`, as far as they are read.
    """
    cdef Gatherer gatherer = <Gatherer>gatherers[i + 8]
    cdef Py_ssize_t c
    prefetch_row(<char *><void *>gatherer.columns, 96)
    gatherer = <Gatherer>gatherers[i + 6]
    mm_prefetch(gatherer.cursor.live)
    for c in range(len(gatherer.columns)):
        prefetch_row(<char *><void *>PyTuple_GET_ITEM(gatherer.columns, c), 192)
    gatherer = <Gatherer>gatherers[i + 4]
    for c in range(len(gatherer.columns)):
        mm_prefetch((<Column>PyTuple_GET_ITEM(gatherer.columns, c)).buckets)
    gatherer = <Gatherer>gatherers[i + 2]
    for c in range(len(gatherer.columns)):
        prefetch_row(<char *>(<Column>PyTuple_GET_ITEM(gatherer.columns, c)).buckets[0], 40)


cdef Py_ssize_t count_leaves(tree, int depth) noexcept:
    """Count the leaves of nested dicts. An empty dict is one leaf, and so is whatever lies deeper than a field can."""
    cdef Py_ssize_t count = 0
    if type(tree) is not dict or depth > 16:
        return 1
    for value in (<dict>tree).values():
        count += count_leaves(value, depth + 1)
        if count > 1 << 16:
            break
    return max(count, 1)


cdef bint has_rows(array, Py_ssize_t count, tuple shape, cnp.dtype dtype) except -1:
    """Return whether `array` is a writable, contiguous array of `count` rows with that shape and dtype."""
    cdef Py_ssize_t axis
    if (type(array) is not cnp.ndarray or not cnp.PyArray_ISCARRAY(array) or cnp.PyArray_NDIM(array) != len(shape) + 1
            or cnp.PyArray_DIM(array, 0) != count or not cnp.PyArray_EquivTypes((<cnp.ndarray>array).descr, dtype)):
        return False
    for axis in range(len(shape)):
        if cnp.PyArray_DIM(array, axis + 1) != <Py_ssize_t>shape[axis]:
            return False
    return True


cdef inline bint continues(const int64_t *ids, Py_ssize_t i) noexcept:
    """Return whether `ids[i]` continues a run of consecutive steps, or of padding."""
    return ids[i] == ids[i - 1] + (ids[i - 1] >= 0)
