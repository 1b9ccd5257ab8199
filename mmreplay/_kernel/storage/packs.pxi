# Columns whose chunks are packs, which Zarr calls shards. They hold values that vary in size, such as encoded frames.
#
# A pack begins with an index, which has an extent (offset, bytes) for each *entry*. The entries' data follows. A step
# has a fixed number of entries, called `lanes`, so entry e belongs to step e // lanes. Any entry may be absent. The
# `Column` sees only the pack's index: a step's extents are its row, and `chunk_bytes` is the size of that index.
#
# Invariants:
# - Data is only ever added at the end of the file, by system calls, and before the extents that point to it.
# - Data is never read through a map before the file is known to be long enough.

cdef struct Extent:
    uint64_t offset
    uint64_t bytes

cdef uint64_t ABSENT = <uint64_t>-1  # Both numbers of an absent entry's extent.


cdef int check_length(int fd, int64_t entries, uint64_t file_bytes, bint is_in_order) noexcept nogil:
    """Return WRONG_SIZE if the pack is too short for its first `entries` entries, and else 0 or an errno value.

    Writing on at the end of a file that was cut short would put new data under old entries. If the data `is_in_order`,
    it is enough to check the last entry that is present.
    """
    cdef Extent extents[256]
    cdef int64_t i, part
    cdef int code
    while entries > 0:
        part = min(entries, 256)
        entries -= part
        code = transfer(fd, <char *>extents, part * sizeof(Extent), entries * sizeof(Extent), False)
        if code:
            return code
        for i in reversed(range(part)):
            if extents[i].offset != ABSENT:
                if extents[i].offset + extents[i].bytes > file_bytes:
                    return WRONG_SIZE
                if is_in_order:
                    return 0
    return 0


cdef class PackWrite:
    """The entries of some new steps, which are written once the steps have their ids.

    `data` holds the entries end to end. `sizes` has the shape (steps, lanes). `references` has the shape (fields,
    steps, references per step), and names the entries that make up each step's values. A negative reference stands
    for the entry `-1 - reference` of this write. It is replaced in place by that entry's number in the task.
    """

    cdef Column column
    cdef bytes data_bytes
    cdef const char *data
    cdef cnp.ndarray size_array, reference_array
    cdef const int64_t *sizes  # The size of an absent entry is -1.
    cdef int64_t *references
    cdef int64_t steps, lanes, references_a_step
    cdef readonly int64_t start  # The first step's id, once they are written.

    def __cinit__(self, Column column not None, bytes data not None, cnp.ndarray sizes not None,
                  cnp.ndarray references not None, *more):
        self.column = column
        self.lanes = column.row_bytes // sizeof(Extent)
        self.data = self.data_bytes = data
        self.size_array = sizes.copy()
        self.sizes = id_values(self.size_array)
        self.reference_array = references
        self.references = id_values(references)
        if (not column.is_pack or sizes.ndim != 2 or sizes.shape[1] != self.lanes or sizes.shape[0] == 0
                or references.ndim != 3 or references.shape[1] != sizes.shape[0] or not references.flags.writeable
                or sizes.max() > len(data) or np.maximum(sizes, 0).sum() != len(data)):
            raise ValueError("the entries do not fit the column")
        self.steps = sizes.shape[0]
        self.references_a_step = references.shape[2]

    cdef bint resolve(self, int64_t start) noexcept:
        """Turn the negative references into entry numbers, given the first step's id.

        Return False if a reference is out of reach: it leads to a later step, or more than `rows_kept_behind` back.
        """
        cdef int64_t step, field, position
        cdef int64_t *reference = self.references
        for field in range(self.reference_array.shape[0]):
            for step in range(start, start + self.steps):
                for position in range(self.references_a_step):
                    if reference[0] < 0:
                        reference[0] = start * self.lanes + (-1 - reference[0])
                    if not (step - self.column.rows_kept_behind) * self.lanes <= reference[0] < (step + 1) * self.lanes:
                        return False
                    reference += 1
        return True

    def write_at(self, int64_t start, bint continues):
        """Write the steps from the id `start` on, outside any append, into an array that is being built.

        `continues` says that the array has earlier steps. Without it, the first pack is created anew.
        """
        cdef Fault fault
        self.column.cursor.require_writable()
        if not 0 <= start < ID_LIMIT // self.lanes - self.steps or not self.resolve(start):
            raise ValueError("a reference is out of reach")
        if self.write(self.column.directory.fd, start, not continues, &fault) < 0:
            raise_fault(&fault)

    cdef int write(self, int root, int64_t id, bint fresh, Fault *fault) noexcept nogil:
        """Write the steps from `id` on. With `fresh`, create the first pack anew even if `id` is not its first row."""
        cdef int64_t chunk, part, done = 0
        cdef const char *data = self.data
        cdef int fd, code
        self.start = id
        while done < self.steps:
            chunk = id >> self.column.shift
            part = min(self.steps - done, ((chunk + 1) << self.column.shift) - id)
            fresh = fresh or id & self.column.row_mask == 0
            fd = self.column.open_chunk(root, chunk, O_RDWR | (O_CREAT | O_TRUNC if fresh else 0), fault)
            if fd < 0:
                return -1
            code = self.write_part(fd, done, part, &data, fresh)
            close(fd)
            if code:
                return self.column.fail(code, chunk, fault)
            id += part
            done += part
            fresh = False
        return 0

    cdef int write_part(self, int fd, int64_t done, int64_t steps, const char **data, bint fresh) noexcept nogil:
        """Write the `steps` steps that follow the first `done`, all into one pack. Return 0 or an error code."""
        cdef struct_stat status
        cdef int64_t row = (self.start + done) & self.column.row_mask
        cdef int64_t index_bytes = self.column.chunk_bytes, row_bytes = self.column.row_bytes
        if fstat(fd, &status) != 0:
            return errno
        cdef Extent *extents = <Extent *>malloc(index_bytes if fresh else steps * row_bytes)
        cdef int code = 0
        if extents == NULL:
            return ENOMEM
        if fresh:  # Every entry of a new pack is absent.
            code = transfer(fd, <char *>memset(extents, 0xff, index_bytes), index_bytes, 0, True)
        if code == 0:
            code = self.write_data(fd, done, steps, data, fresh, status.st_size, extents)
        if code == 0:
            code = transfer(fd, <char *>extents, steps * row_bytes, row * row_bytes, True)
        free(extents)
        return code

    cdef int write_data(self, int fd, int64_t done, int64_t steps, const char **data, bint fresh, uint64_t file_bytes,
                        Extent *extents) noexcept nogil:
        """Add the data of those steps to the pack, fill in their `extents`, and move `data` past them.

        If the write fails, the file is cut back to its `file_bytes`.
        """
        cdef int64_t i, row = (self.start + done) & self.column.row_mask
        cdef const int64_t *sizes = self.sizes + done * self.lanes
        cdef uint64_t end = file_bytes
        cdef int code = 0 if fresh else check_length(fd, row * self.lanes, file_bytes, True)
        if code:
            return code
        for i in range(steps * self.lanes):
            extents[i] = Extent(ABSENT, ABSENT) if sizes[i] < 0 else Extent(end, sizes[i])
            end += max(sizes[i], 0)
        code = transfer(fd, <char *>data[0], end - file_bytes, file_bytes, True)
        data[0] += end - file_bytes
        return errno if code and ftruncate(fd, file_bytes) != 0 else code


cdef Map *locate(Column column, int64_t entry, int64_t stop, Extent *found) except NULL:
    """Return the map that holds an entry's data, and put the entry's extent into `found`.

    Raise `DamagedError` if the entry's step is not below `stop`, or if the extent does not lie in the file.
    """
    cdef int64_t lanes = column.row_bytes // sizeof(Extent)
    cdef int64_t step = entry // lanes, chunk = step >> column.shift
    cdef Fault fault
    if entry < 0 or step >= stop:
        raise DamagedError(f"{column.directory.path}/{column.chunk_name(0)}: a step refers to frame {entry}, which "
                           "is not stored; `mmreplay verify` lists all damage")
    cdef Extent extent = (<Extent *>column.row_or_raise(step))[entry % lanes]
    cdef Map *map = column.mapped(chunk)
    # An absent entry fails this test, as does an extent that is absurdly large or points into the pack's index.
    if extent.offset >> 48 or extent.bytes >> 32 or extent.offset < <uint64_t>column.chunk_bytes:
        raise column.directory.failure(WRONG_SIZE, column.chunk_name(chunk))
    if <int64_t>(extent.offset + extent.bytes) > map.allocated_bytes:
        map = column.map_grown(map, &fault)
        if map == NULL:
            raise_fault(&fault)
        if <int64_t>(extent.offset + extent.bytes) > map.allocated_bytes:
            raise column.directory.failure(WRONG_SIZE, column.chunk_name(chunk))
    found[0] = extent
    return map


cdef int add_entry(Spans *spans, Column column, int64_t entry, int64_t stop, char *out, int64_t bytes) except -1:
    """Add a span that copies an entry to `out`, or zeros if the entry is -1. The entry must have `bytes` bytes."""
    cdef int64_t chunk = entry // <int64_t>(column.row_bytes // sizeof(Extent)) >> column.shift
    cdef Extent extent
    cdef Map *map = NULL
    cdef const char *source = NULL
    if spans.count == MAX_SPANS or (maps_are_crowded() and column.mapped(chunk) == NULL):
        copy_spans(spans)
    if entry != -1:
        map = locate(column, entry, stop, &extent)
        if extent.bytes != <uint64_t>bytes:
            raise column.directory.failure(WRONG_SIZE, column.chunk_name(chunk))
        map.references += 1
        source = map.base + extent.offset
    spans.each[spans.count] = Span(source, out, bytes, map)
    spans.count += 1
    spans.bytes += bytes


cdef int64_t begin_entries(Column column, const int64_t *entries, Py_ssize_t count, int64_t stop) except -1:
    """Prepare to read entries. Return the id below which steps may be read: `stop`, or the task's if that is -1."""
    if not column.is_pack:
        raise ValueError("the column has no packs")
    if stop < 0:
        stop = column.cursor.checked_bounds().stop
        column.cursor.require_unchanged()
    announce_rows(column, entries, count, column.row_bytes // sizeof(Extent))
    return stop


def copy_entries(Column column not None, cnp.ndarray entries, cnp.ndarray out not None, int64_t entry_bytes,
                 int64_t stop=-1):
    """Copy entries that all have one size into `out`, end to end. The entry -1 gives zeros."""
    cdef const int64_t *values = id_values(entries)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(entries)
    if not cnp.PyArray_ISCARRAY(out) or entry_bytes < 1 or cnp.PyArray_NBYTES(out) // entry_bytes != count:
        raise ValueError("the entries do not fit the array")
    cdef int threads = threads_for(cnp.PyArray_NBYTES(out))
    mm_expect_batches(cnp.PyArray_NBYTES(out))
    cdef int64_t began = begin_batch(column.cursor)
    stop = begin_entries(column, values, count, stop)
    cdef Spans spans
    open_spans(&spans, began < 0, threads)
    try:
        for i in range(count):
            add_entry(&spans, column, values[i], stop, <char *>cnp.PyArray_DATA(out) + i * entry_bytes, entry_bytes)
        copy_spans(&spans)
    finally:
        close_spans(&spans)
    end_batch(column.cursor, began, count)


def read_entries(Column column not None, cnp.ndarray entries, int64_t stop=-1):
    """Return (data, edges) for up to MAX_ENTRIES entries of any size. Entry i is `data[edges[i]:edges[i + 1]]`."""
    cdef const int64_t *values = id_values(entries)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(entries)
    if count > MAX_SPANS:
        raise ValueError("too many entries at once")
    cdef cnp.ndarray data, edges = new_vector(count + 1, cnp.NPY_INT64)
    cdef int64_t *offsets = id_values(edges)
    cdef int64_t began = begin_batch(column.cursor)
    stop = begin_entries(column, values, count, stop)
    cdef Extent extent
    offsets[0] = 0
    for i in range(count):
        locate(column, values[i], stop, &extent)
        offsets[i + 1] = offsets[i] + extent.bytes
    data = new_vector(offsets[count], cnp.NPY_UINT8)
    cdef Spans spans
    open_spans(&spans, began < 0, 1)
    try:
        for i in range(count):
            add_entry(&spans, column, values[i], stop, <char *>cnp.PyArray_DATA(data) + offsets[i],
                      offsets[i + 1] - offsets[i])
        copy_spans(&spans)
    finally:
        close_spans(&spans)
    end_batch(column.cursor, began, count)
    return data, edges


MAX_ENTRIES = MAX_SPANS
