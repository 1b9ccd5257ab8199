# Updating mutable fields through the update journal. update_journal.pxi has the protocol and its invariants.
#
# Further invariants:
# - Only the holder of the update lock changes the journal or a stored step's mutable values. No Python code
#   runs between the lock and the unlock.
# - Whoever takes the lock and finds `sequence` odd finishes that burst first: its updater has died or failed.
# - A step's mutable checksum is the checksum in its link, plus `(2 * number + 1) * crc32c(value)` for each
#   mutable field. It is part of each burst, so it matches the values unless a power cut has torn them.

cdef inline uint32_t factor_of(Column column) noexcept nogil:
    """Return the factor of a mutable field's CRC in a step's mutable checksum."""
    return 2 * column.number + 1


cdef void digest_mutable(uint32_t *checksums, int64_t count, void **columns, const RowSource *sources,
                         Py_ssize_t width) noexcept nogil:
    """Compute, for an append, what the mutable fields add to the new steps' mutable checksums."""
    cdef Py_ssize_t c
    memset(checksums, 0, 4 * count)
    for c in range(width):
        if (<Column>columns[c]).mutable:
            mm_digest(checksums, sources[c].data, count, (<Column>columns[c]).row_bytes, factor_of(<Column>columns[c]))


@cython.final
cdef class Updater:
    """Overwrites the mutable values of a task's steps. It is safe between threads."""

    cdef Cursor cursor
    cdef UpdateJournal journal
    cdef Column links, checksums
    cdef tuple columns  # The column of the checksums comes first, and then those of all mutable fields.
    cdef readonly int64_t journal_bytes  # The size that the journal's file needs.

    def __cinit__(self, Column links not None, Column checksums not None, tuple fields not None):
        cdef Column column
        self.cursor = links.cursor
        self.journal = checksums.journal
        self.links, self.checksums = links, checksums
        self.columns = (checksums, *fields)
        for column in self.columns:
            if column is None or column.journal is None or column.journal is not self.journal or not column.updatable():
                raise ValueError("the columns cannot be updated")
        if links.row_bytes != sizeof(Link) or checksums.row_bytes != 4:
            raise ValueError("impossible index")
        self.journal_bytes = (sizeof(JournalHead) + burst_bytes(len(self.columns), BURST_STEPS, 0)
                              + max(step_bytes_of(self.columns), BURST_BYTES))

    def open(self):
        """Map the journal. Call this once the journal's file has its size, and before the first `update`."""
        cdef int code = self.journal.map()
        if code:
            raise self.journal.directory.failure(code, self.journal.name)
        mm_add(&self.cursor.live.counters[VALUES_UPDATED], 1)

    def update(self, cnp.ndarray ids, tuple fields not None, tuple arrays not None):
        """Overwrite rows of the columns `fields` with those of `arrays`. Ids outside the stored range are skipped."""
        cdef const int64_t *values = id_values(ids)
        cdef Py_ssize_t c, first = 0, count = cnp.PyArray_SIZE(ids)
        cdef Fault fault = Fault(0, NULL, 0)
        cdef Column column
        cdef cnp.ndarray array
        cdef tuple columns = (self.checksums, *fields)
        if len(arrays) != len(fields) or len(set(columns)) < len(columns):
            raise ValueError("each column needs one array")
        for c in range(len(fields)):
            column, array = fields[c], arrays[c]
            if (column not in self.columns or array is None or not cnp.PyArray_ISCARRAY_RO(array)
                    or cnp.PyArray_NBYTES(array) != count * column.row_bytes):
                raise ValueError("the rows do not fit the column")
        cdef int64_t began = begin_batch(self.cursor)
        cdef tuple needed = (*columns, self.links) if len(columns) == len(self.columns) else columns
        for column in needed:
            announce_rows(column, values, count)
        cdef Py_ssize_t steps = min(max(BURST_BYTES // step_bytes_of(columns), 1), BURST_STEPS)
        while first < count:
            if not self.journal.exists() or self.journal.bytes < self.journal_bytes:
                raise self.journal.directory.failure(WRONG_SIZE, self.journal.name)
            self.cursor.acquire(&self.cursor.live.update_lock)
            if self.cursor.has_changed() or self.journal.bytes < self.journal_bytes:
                fault.code = STALE
            elif self.finish_burst(&fault) == 0:
                self.run_burst(columns, arrays, values, first, min(first + steps, count), &fault)
            mm_store(&self.cursor.live.update_lock, 0)
            if fault.code:
                raise_fault(&fault)
            first += steps
            count_write(0)
        end_batch(self.cursor, began, count * len(needed))

    def finish(self):
        """Finish the burst of an updater that has died. Return False if a living one has the lock."""
        cdef Fault fault = Fault(0, NULL, 0)
        self.cursor.require_writable()
        if not self.try_lock():
            return False
        try:
            if self.journal.exists() and self.finish_burst(&fault) < 0:
                raise_fault(&fault)
        finally:
            mm_store(&self.cursor.live.update_lock, 0)
        return True

    def recover(self):
        """Finish a burst that a kill or a power cut has left, and reset a damaged `sequence`.

        No writer may be attached.
        """
        if self.journal.sequence() & 1:
            self.finish()
        if self.journal.exists() and not 0 <= self.journal.head.sequence < ID_LIMIT:
            mm_store(&self.journal.head.sequence, 0)

    cdef bint try_lock(self) noexcept:
        """Take the update lock, unless a living process has it. Return whether it was taken."""
        cdef int64_t *word = &self.cursor.live.update_lock
        cdef int64_t owner = mm_load(word)
        cdef LockFile locks = self.cursor.locks
        return (owner == 0 or not locks.token_lives(owner)) and mm_swap_if(word, owner, locks.token)

    # Under the update lock

    cdef int finish_burst(self, Fault *fault) noexcept:
        """If another updater has left a burst unfinished, copy it into the columns."""
        cdef int64_t sequence = mm_load(&self.journal.head.sequence)
        if not sequence & 1:
            return 0
        cdef int code = self.journal.copy_burst(sequence)
        if code:
            return self.checksums.fail(code, 0, fault)
        if self.journal.burst != NULL and self.apply(self.journal.burst, fault) < 0:
            return -1
        self.advance()
        return 0

    cdef inline void advance(self) noexcept:
        """Add one to `sequence`, which begins or ends a burst."""
        mm_store(&self.journal.head.sequence, <uint64_t>self.journal.head.sequence + 1)
        mm_fence()
        mm_add(&self.cursor.live.counters[VALUES_UPDATED], 1)

    cdef int run_burst(self, tuple columns, tuple arrays, const int64_t *ids, Py_ssize_t first, Py_ssize_t last,
                       Fault *fault) noexcept:
        """Update the steps `ids[first:last]` in one burst.

        `columns` has the column of the checksums, and then the column of each of `arrays`.
        """
        cdef Burst *burst = <Burst *>(self.journal.head + 1)
        cdef int64_t i, lowest = INT64_MAX
        mm_fence()  # An updater may have died between its last change of `sequence` and its own fence.
        if self.fill(burst, columns, arrays, ids, first, last, fault) < 0:
            return -1
        if burst.count == 0:
            return 0
        if self.seal(burst, columns, fault) < 0:
            return -1
        for i in range(burst.count):
            mm_store(&self.journal.head.marks[ids_of(burst)[i] & (MARKS - 1)], burst.sequence)
            lowest = min(lowest, ids_of(burst)[i])
        for i in range(len(columns)):
            mm_store(self.journal.column_mark(<Column>columns[i]), burst.sequence)
        self.cursor.touch(lowest)  # This makes a commit look at the task, even if this updater dies.
        self.advance()
        if self.apply(burst, fault) < 0:
            return -1
        self.advance()
        return 0

    cdef int fill(self, Burst *burst, tuple columns, tuple arrays, const int64_t *ids, Py_ssize_t first,
                  Py_ssize_t last, Fault *fault) noexcept:
        """Copy the new values into the journal, leaving out the steps that are not stored.

        The steps' rows in the columns get their disk blocks now, so that a full disk cannot interrupt the burst.
        """
        cdef Py_ssize_t kept[BURST_STEPS]  # The row in `arrays` of each step of the burst.
        cdef Py_ssize_t c, i, count = 0
        cdef Bounds bounds
        cdef Column column
        cdef const char *given
        cdef char *rows
        if not self.cursor.read_bounds(&bounds):
            return self.links.fail(STALE, 0, fault)
        burst.width = len(columns)
        cdef int64_t *steps = ids_of(burst)
        for i in range(first, last):
            kept[count], steps[count] = i, ids[i]
            count += bounds.start <= steps[count] < bounds.stop
        burst.count = count
        burst.sequence = <uint64_t>self.journal.head.sequence + 1
        burst.bytes = burst_bytes(burst.width, count, step_bytes_of(columns))
        for c in range(len(columns)):
            column = <Column>columns[c]
            columns_of(burst)[c] = BurstColumn(column.number, column.row_bytes)
            for i in range(count):
                rows = column.row_to_update(steps[i], fault)
                if rows == NULL:
                    return -1
                prefetch_row(rows, column.row_bytes)
        if len(columns) == len(self.columns):  # `seal` will read the links.
            for i in range(count):
                self.links.prefetch(steps[i])
        for c in range(1, len(columns)):
            column = <Column>columns[c]
            given = cnp.PyArray_BYTES(<cnp.ndarray>arrays[c - 1])
            rows = rows_for(burst, column)
            for i in range(count):
                store_row(rows + i * column.row_bytes, given + kept[i] * column.row_bytes, column.row_bytes)
        return 0

    cdef int seal(self, Burst *burst, tuple columns, Fault *fault) noexcept:
        """Compute the steps' new mutable checksums, and the burst's own checksum.

        If only some fields change, each old checksum is adjusted by the difference. So it goes on showing any damage to
        the other fields.
        """
        cdef uint32_t *checksums = <uint32_t *>rows_for(burst, self.checksums)
        cdef const int64_t *ids = ids_of(burst)
        cdef bint has_all = len(columns) == len(self.columns)
        cdef Column column = self.links if has_all else self.checksums
        cdef const char *row
        cdef Py_ssize_t c, i
        cdef uint32_t digests[BURST_STEPS]
        digest_burst(burst, digests)
        for i in range(burst.count):
            row = column.row(ids[i], fault)
            if row == NULL:
                return -1
            checksums[i] = (<const uint32_t *>row)[0] + digests[i]  # A link begins with its checksum.
        if not has_all:
            for c in range(1, len(columns)):
                column = <Column>columns[c]
                for i in range(burst.count):
                    row = column.row(ids[i], fault)
                    if row == NULL:
                        return -1
                    checksums[i] -= factor_of(column) * mm_crc(row, column.row_bytes)
        burst.checksum = burst_checksum(burst, digests)
        return 0

    cdef int apply(self, Burst *burst, Fault *fault) noexcept:
        """Copy a burst into the columns. Evicted steps get their values too, since a reader may still have them."""
        cdef const int64_t *ids = ids_of(burst)
        cdef int64_t i, lowest = INT64_MAX, stop = mm_load(&self.cursor.live.stop)
        cdef const char *rows
        cdef char *row
        cdef Column column
        cdef Py_ssize_t c
        for c in range(len(self.columns)):
            column = <Column>self.columns[c]
            rows = rows_for(burst, column)
            if rows == NULL:
                continue
            for i in range(burst.count):
                # A power cut may have lost the step, or its mark. Readers ignore the burst for an unmarked step.
                if not 0 <= ids[i] < stop or self.journal.mark_of(ids[i]) < burst.sequence:
                    continue
                row = column.row_to_update(ids[i], fault)
                if row != NULL:
                    store_row(row, rows + i * column.row_bytes, column.row_bytes)
                    lowest = min(lowest, ids[i])
                elif not self.can_pass_over(ids[i], fault):
                    return -1
        self.cursor.touch(lowest)
        return 0

    cdef bint can_pass_over(self, int64_t id, Fault *fault) noexcept:
        """Return whether the fault means that the step's chunk is gone, by eviction or damage.

        If so, clear the fault. An evicted step also raises the journal's `abandoned_below`, so that no reader uses it.
        """
        cdef Bounds live
        if (fault.code == STALE and mm_load(&self.cursor.live.revision) == self.cursor.known_revision
                and self.cursor.read_live_bounds(&live) and id < live.start):
            mm_store(&self.journal.head.abandoned_below, max(self.journal.head.abandoned_below, id + 1))
        elif fault.code not in (ENOENT, ENOTDIR, WRONG_SIZE):
            return False
        fault.code = 0
        return True


cdef inline int64_t step_bytes_of(tuple columns) noexcept:
    cdef int64_t total = 0
    cdef Py_ssize_t c
    for c in range(len(columns)):
        total += (<Column>columns[c]).row_bytes
    return total
