# The update journal of a task, and how readers use it to see each step's update wholly or not at all.
#
# The journal is a file that every process maps. An update is cut into *bursts* of whole steps. Under the update
# lock, an updater copies a burst into the journal, marks its steps, makes `sequence` odd, copies the burst
# into the columns, and makes `sequence` even again (see updater.pxi).
#
# Invariants:
# - A burst counts as done from the moment `sequence` is odd. Until it is even again, the burst's values
#   are those in the journal, and its rows in the columns may hold anything.
# - The journal's burst changes only while `sequence` is even, and the columns only while it is odd.
# - A step's *mark*, `marks[id % MARKS]`, is at least the odd `sequence` of the last burst that had the step. It is set
#   before that burst changes any column. `column_marks[number % COLUMN_MARKS]` is the same for a column.
# - A file that is absent means the same as one of zeros: no burst has happened.
#
# A reader notes `sequence`, copies its rows as if nobody were updating, and looks at `sequence` again. If that
# is odd or has changed, the reader copies anew each step whose mark is that of a burst since then. A reader writes
# nothing and waits for nobody, whether the updater is running, stopped or dead.
#
# The order of memory operations is a seqlock's. The updater has a full fence after each change of `sequence`,
# before the plain stores that the change permits. A reader has an acquire fence after its plain loads, before
# it looks at `sequence` and the marks. So a reader that has seen any such store also sees what announced it.

cdef enum:
    MARKS = 4096
    COLUMN_MARKS = 64
    BURST_STEPS = 256  # A burst holds at most this many steps.
    BURST_BYTES = 64 << 10  # A burst holds at most this many bytes of values, unless one step has more.

cdef struct JournalHead:
    int64_t sequence
    int64_t abandoned_below  # Evicted steps below this id may be half updated for good.
    int64_t[6] padding
    int64_t[COLUMN_MARKS] column_marks
    int64_t[MARKS] marks

JOURNAL_HEAD_BYTES = sizeof(JournalHead)

# A burst follows the head. After this struct come a `BurstColumn` for each of `width` columns, then `count` ids, and
# then the rows of each column in turn. The first column is that of the steps' mutable checksums.
cdef struct Burst:
    int64_t checksum  # It covers all that follows. After a power cut, it tells one burst from a mixture of several.
    int64_t sequence
    int64_t bytes
    int64_t count
    int64_t width

cdef struct BurstColumn:
    int64_t number
    int64_t row_bytes


cdef inline BurstColumn *columns_of(Burst *burst) noexcept:
    return <BurstColumn *>(burst + 1)


cdef inline int64_t *ids_of(Burst *burst) noexcept:
    return <int64_t *>(columns_of(burst) + burst.width)


cdef inline int64_t burst_bytes(int64_t width, int64_t count, int64_t step_bytes) noexcept:
    """Return the size of a burst of `count` steps in `width` columns, where a step's rows have `step_bytes` in all.

    With a `step_bytes` of 4, the result is the size up to the end of the first column, which has the checksums.
    """
    return sizeof(Burst) + width * sizeof(BurstColumn) + count * (sizeof(int64_t) + step_bytes)


cdef void digest_burst(Burst *burst, uint32_t *digests) noexcept:
    """Compute, for each step, what the burst's values add to its mutable checksum."""
    cdef const char *rows = <char *>burst + burst_bytes(burst.width, burst.count, 4)
    cdef BurstColumn *parts = columns_of(burst)
    cdef int64_t i
    memset(digests, 0, 4 * burst.count)
    for i in range(1, burst.width):
        mm_digest(digests, rows, burst.count, parts[i].row_bytes, 2 * parts[i].number + 1)
        rows += burst.count * parts[i].row_bytes


cdef inline uint32_t burst_checksum(Burst *burst, const uint32_t *digests) noexcept:
    """Return the burst's own checksum. It covers the values through their digests, so they are read only once."""
    return (mm_crc(<char *>&burst.sequence, burst_bytes(burst.width, burst.count, 4) - sizeof(burst.checksum))
            + mm_crc(<const char *>digests, 4 * burst.count))


cdef bint is_sound(Burst *burst, int64_t bytes) noexcept:
    """Return whether the `bytes` bytes at that address hold exactly one burst that matches its checksum."""
    cdef int64_t i, step_bytes = 0
    cdef uint32_t digests[BURST_STEPS]
    if not (0 < burst.count <= BURST_STEPS and 0 < burst.width < bytes
            and burst_bytes(burst.width, burst.count, 4) <= bytes and columns_of(burst)[0].row_bytes == 4):
        return False
    for i in range(burst.width):
        if not 0 < columns_of(burst)[i].row_bytes <= bytes - step_bytes:
            return False
        step_bytes += columns_of(burst)[i].row_bytes
    if burst_bytes(burst.width, burst.count, step_bytes) != bytes:
        return False
    digest_burst(burst, digests)
    return burst.checksum == burst_checksum(burst, digests)


cdef char *rows_for(Burst *burst, Column column) noexcept:
    """Return the burst's rows for that column, or NULL if it has none."""
    cdef char *rows = <char *>(ids_of(burst) + burst.count)
    cdef BurstColumn *parts = columns_of(burst)
    cdef int64_t i
    for i in range(burst.width):
        if parts[i].number == column.number and parts[i].row_bytes == column.row_bytes:
            return rows
        rows += burst.count * parts[i].row_bytes
    return NULL


cdef inline int64_t row_in_burst(Burst *burst, int64_t id) noexcept:
    """Return the step's row in the burst, or -1. If the step has several, the last one counts."""
    cdef int64_t burst_row = burst.count - 1
    cdef const int64_t *ids = ids_of(burst)
    while burst_row >= 0 and ids[burst_row] != id:
        burst_row -= 1
    return burst_row


@cython.final
cdef class UpdateJournal:
    """One process's view of a task's update journal.

    It is safe between threads. `head` is used only with the GIL, and may change whenever the GIL is released.
    """

    cdef Cursor cursor
    # The directory is the buffer's own, even if the columns read their chunks through links in another one.
    cdef public Directory directory
    cdef readonly str name
    cdef bytes path
    cdef JournalHead *head  # It is NULL unless the file is mapped.
    cdef int64_t bytes
    cdef int64_t absent_at  # The cursor's count of updates when the file was last found absent, or -1.
    cdef Burst *burst  # A private copy of the burst `burst_sequence`, or NULL if that burst is damaged.
    cdef int64_t burst_sequence

    def __cinit__(self, Cursor cursor not None, str name not None):
        self.cursor = cursor
        self.directory = cursor.locks.directory
        self.name = name
        self.path = os.fsencode(name)
        self.absent_at = -1

    def __dealloc__(self):
        self.unmap()

    def add_column(self, Column column not None, int64_t number):
        """Have gatherers read the column through this journal from now on. `number` names the column in bursts."""
        column.journal, column.number = self, number

    # The file

    cdef void unmap(self) noexcept:
        if self.head != NULL:
            munmap(self.head, self.bytes)
        free(self.burst)
        self.head, self.bytes = NULL, 0
        self.burst, self.burst_sequence = NULL, 0
        self.absent_at = -1

    cdef int map(self) noexcept:
        """Map all that the file holds now. Return 0, an errno value or WRONG_SIZE."""
        cdef bint writable = self.cursor.writable and not self.cursor.private
        cdef struct_stat status
        cdef void *address = MAP_FAILED
        cdef int code = 0
        cdef int fd = open_sized(self.directory.fd, self.path, O_RDWR if writable else O_RDONLY,
                                 sizeof(JournalHead) + sizeof(Burst), &code, True)
        if fd < 0:
            return code
        if fstat(fd, &status) == 0:
            address = mmap(NULL, status.st_size, PROT_READ | (PROT_WRITE if writable else 0), MAP_SHARED, fd, 0)
        code = errno
        close(fd)
        if address == MAP_FAILED:
            return code
        self.unmap()
        self.head, self.bytes = <JournalHead *>address, status.st_size
        return 0

    cdef int exists(self) except -1:
        """Return whether the file exists, and map it if it does.

        Whoever creates the file counts an update in the live cursor before its first burst. So a file that was absent
        is looked for again only when that count has changed.
        """
        if self.head != NULL:
            return True
        cdef int64_t updates = mm_load(&self.cursor.live.counters[VALUES_UPDATED])
        if self.directory.is_remote or (updates == self.absent_at and not self.cursor.private):
            return False
        cdef int code = self.map()
        if code not in (0, ENOENT, ENOTDIR, WRONG_SIZE):
            raise self.directory.failure(code, self.name)
        self.absent_at = updates
        return code == 0

    cdef int copy_burst(self, int64_t sequence) noexcept:
        """Copy the burst of an odd `sequence` into `self.burst`.

        Return 0, an error code, or STALE if the journal has moved on from that burst.
        """
        if self.burst_sequence == sequence:
            return 0
        cdef int64_t bytes = mm_load(&(<Burst *>(self.head + 1)).bytes)
        cdef int code = self.map() if bytes > self.bytes - <int64_t>sizeof(JournalHead) else 0
        if code:
            return code
        cdef Burst *burst = NULL
        if <int64_t>sizeof(Burst) <= bytes <= self.bytes - <int64_t>sizeof(JournalHead):
            burst = <Burst *>malloc(bytes)
            if burst == NULL:
                return ENOMEM
            memcpy(burst, self.head + 1, bytes)
        mm_acquire_fence()
        if mm_load(&self.head.sequence) != sequence:
            free(burst)
            return STALE
        if burst != NULL and not (burst.sequence == sequence and is_sound(burst, bytes)):
            free(burst)
            burst = NULL
        free(self.burst)
        self.burst, self.burst_sequence = burst, sequence
        return 0

    # Reading

    cpdef int64_t sequence(self) except -1:
        """Return the sequence number. Rows read between two calls are whole if both gave the same even number."""
        mm_acquire_fence()
        return mm_load(&self.head.sequence) & INT64_MAX if self.exists() else 0

    cdef int mend_rows(self, int64_t began, tuple columns, const int64_t *ids, Py_ssize_t count,
                       const Target *targets) except -1:
        """Copy again those steps in the targets that an update may have torn.

        `began` is what `sequence` returned before the steps were first copied. Raise `StaleRead` if the journal is
        gone, or if a step was evicted half updated.
        """
        cdef int64_t now = self.sequence()
        cdef Py_ssize_t i
        # A journal that is absent now may have been deleted with its task. On an overlay file system, a writer
        # changes a copy of the journal, which this map does not show. After a rewind, it may be another journal.
        if ((self.head == NULL and (began or self.cursor.has_changed())) or self.cursor.is_superseded()
                or self.cursor.is_abandoned()):
            raise StaleRead
        if self.head == NULL:
            return 0
        # `began & ~1` is the even number below an odd `began`, so a burst that was under way then counts too.
        if now != began or now & 1:
            for i in range(count):
                if ids[i] >= 0 and self.mark_of(ids[i]) > began & ~1:
                    self.copy_step(began, columns, ids[i], targets, i)
        cdef int64_t abandoned_below = mm_load(&self.head.abandoned_below)
        cdef Bounds live
        if abandoned_below and self.cursor.read_live_bounds(&live):
            for i in range(count):
                if 0 <= ids[i] < min(abandoned_below, live.start):
                    raise StaleRead
        return 0

    def mend(self, int64_t began, tuple columns not None, cnp.ndarray ids, list arrays not None):
        """Do as `mend_rows` does, for steps that were read into one array for each column."""
        cdef const int64_t *values = id_values(ids)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(ids)
        cdef Target *targets = new_targets(columns, arrays, count, 0, NULL)
        try:
            self.mend_rows(began, columns, values, count, targets)
        finally:
            free(targets)

    cdef inline int64_t *column_mark(self, Column column) noexcept:
        return &self.head.column_marks[column.number & (COLUMN_MARKS - 1)]

    cdef inline int64_t mark_of(self, int64_t id) noexcept:
        return mm_load(&self.head.marks[id & (MARKS - 1)])

    cdef int copy_step(self, int64_t began, tuple columns, int64_t id, const Target *targets,
                       Py_ssize_t row) except -1:
        """Copy a step's values again and again, until no burst has come in between.

        An attempt fails only if an updater has got further meanwhile, so a stopped updater costs no time. Each attempt
        copies only the columns that have changed since the last one. So quick updates of a narrow field cannot keep a
        reader from finishing a wide one.
        """
        cdef int64_t sequence, burst_row
        cdef int code
        while True:
            sequence = mm_load(&self.head.sequence)
            burst_row = -1
            code = 0
            if sequence & 1 and self.mark_of(id) >= sequence:
                code = self.copy_burst(sequence)
                if code == 0 and self.burst != NULL:
                    burst_row = row_in_burst(self.burst, id)
            if code == 0:
                self.copy_values(began, columns, id, burst_row, targets, row)
                began = sequence
                mm_acquire_fence()
                if self.mark_of(id) <= sequence or mm_load(&self.head.sequence) == sequence:
                    return 0
            elif code != STALE:
                raise self.directory.failure(code, self.name)
            PyErr_CheckSignals()
            if not self.exists():
                raise StaleRead

    cdef int copy_values(self, int64_t began, tuple columns, int64_t id, int64_t burst_row, const Target *targets,
                         Py_ssize_t row) except -1:
        """Copy a step's values in the columns that have changed since `began`.

        A value comes from the row `burst_row` of the burst, if that is not -1 and the burst has the column. Otherwise
        it comes from the column.
        """
        cdef Column column
        cdef char *source
        cdef Py_ssize_t c
        for c in range(len(columns)):
            column = <Column>columns[c]
            if column.journal is not self or mm_load(self.column_mark(column)) <= began & ~1:
                continue
            source = rows_for(self.burst, column) if burst_row >= 0 else NULL
            source = column.row_or_raise(id) if source == NULL else source + burst_row * column.row_bytes
            store_row(address_in(&targets[c], row), source, column.row_bytes)
