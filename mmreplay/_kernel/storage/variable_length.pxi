# Packs of text and ragged values. An entry is a header and one value's bytes, and steps may share one.

cdef struct Header:  # As Zarr's vlen codecs begin a chunk.
    uint32_t values
    uint32_t bytes


@cython.final
cdef class VariableLengthWrite(PackWrite):
    """Steps that each have one of some unique_with_inverse entries. Within a pack, each of those is written once.

    `sizes` are the entries'. `choices` is each step's entry, and `origins` for each entry a stored step that
    has it already, or -1.
    """

    cdef cnp.ndarray choice_array, origin_array, edge_array
    cdef const int64_t *choices
    cdef const int64_t *origins
    cdef const int64_t *edges
    cdef int64_t entries

    def __cinit__(self, column, data, sizes, references, cnp.ndarray choices not None, cnp.ndarray origins not None):
        self.entries = self.steps
        self.choice_array, self.origin_array = choices.copy(), origins.copy()
        self.edge_array = np.cumsum(self.size_array) - self.size_array.ravel()
        self.choices, self.origins = id_values(self.choice_array), id_values(self.origin_array)
        self.edges = id_values(self.edge_array)
        self.steps = cnp.PyArray_SIZE(choices)
        if (self.lanes != 1 or len(references) or not self.steps or self.size_array.min() < 0
                or cnp.PyArray_SIZE(origins) != self.entries
                or first_outside(self.choice_array, 0, self.entries) is not None):
            raise ValueError("the entries do not fit the steps")

    cdef int write_part(self, int fd, int64_t done, int64_t steps, const char **unused, bint fresh) noexcept nogil:
        cdef struct_stat status
        if fstat(fd, &status) != 0:
            return errno
        cdef int64_t index_bytes = self.column.chunk_bytes
        cdef Extent *extents = <Extent *>malloc(index_bytes if fresh else steps * sizeof(Extent))
        cdef Extent *placed = <Extent *>calloc(self.entries, sizeof(Extent))
        cdef int code = ENOMEM if extents == NULL or placed == NULL else 0
        if code == 0 and fresh:
            code = transfer(fd, <char *>memset(extents, 0xff, index_bytes), index_bytes, 0, True)
        if code == 0:
            code = self.place(fd, done, steps, extents, placed, status.st_size, fresh)
            if code and code != WRONG_SIZE and ftruncate(fd, status.st_size) != 0:
                code = errno
        if code == 0:
            code = transfer(fd, <char *>extents, steps * sizeof(Extent),
                            ((self.start + done) & self.column.row_mask) * sizeof(Extent), True)
        free(extents)
        free(placed)
        return code

    cdef int place(self, int fd, int64_t done, int64_t steps, Extent *extents, Extent *placed, uint64_t file_bytes,
                   bint fresh) noexcept nogil:
        """Give each step an extent, and write the entries that the pack lacks. Neighbours go in one call."""
        cdef int64_t i, entry, first = self.start + done, row = first & self.column.row_mask
        cdef int64_t run_start = 0, run_bytes = 0  # In the data; it ends at `end` in the file.
        cdef uint64_t end = file_bytes
        cdef Extent *extent
        cdef int code = 0
        for i in range(steps):
            entry = self.choices[done + i]
            extent = &placed[entry]
            if extent.offset == 0 and not fresh and first - row <= self.origins[entry] < first:
                code = transfer(fd, <char *>extent, sizeof(Extent), (self.origins[entry] - first + row) * sizeof(Extent), False)
                if (extent.bytes != <uint64_t>self.sizes[entry] or extent.offset + extent.bytes > file_bytes
                        or not <uint64_t>self.column.chunk_bytes <= extent.offset <= file_bytes):
                    extent.offset = 0
            if code == 0 and extent.offset == 0:
                if end == file_bytes and not fresh:
                    code = check_length(fd, row, file_bytes, False)
                if code == 0 and run_start + run_bytes != self.edges[entry]:
                    code = transfer(fd, <char *>self.data + run_start, run_bytes, end - run_bytes, True)
                    run_start, run_bytes = self.edges[entry], 0
                extent[0] = Extent(end, self.sizes[entry])
                end += extent.bytes
                run_bytes += extent.bytes
            if code:
                return code
            extents[i] = extent[0]
        return transfer(fd, <char *>self.data + run_start, run_bytes, end - run_bytes, True)


cdef inline bint heads(const Header *header, int64_t bytes) noexcept:
    return header.values == 1 and header.bytes == bytes


def pad_entries(Column column not None, cnp.ndarray ids, int64_t item_bytes):
    """(the steps' values as rows of bytes, zero-padded to the longest; their lengths in items). -1 has none."""
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i, longest = -1, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray lengths = new_vector(count, cnp.NPY_INT64), headers = new_vector(count, cnp.NPY_INT64)
    cdef int64_t *sizes = id_values(lengths)
    cdef Header *found = <Header *>cnp.PyArray_DATA(headers)
    if item_bytes < 1 or column.row_bytes != sizeof(Extent):
        raise ValueError("the column has no such entries")
    cdef int64_t began = begin_batch(column.cursor), width = 0, stop = begin_entries(column, values, count, -1)
    cdef Extent extent
    cdef Map *map
    for i in range(count):
        sizes[i] = 0
        if values[i] != -1:
            locate(column, values[i], stop, &extent)
            sizes[i] = <int64_t>extent.bytes - <int64_t>sizeof(Header)
            if sizes[i] < 0 or sizes[i] % item_bytes:
                raise column.directory.failure(WRONG_SIZE, column.chunk_name(values[i] >> column.shift))
            if sizes[i] > width:
                longest, width = i, sizes[i]
    if longest >= 0:  # Its size decides the memory, so that must be right first.
        map = locate(column, values[longest], stop, &extent)
        memcpy(found, map.base + extent.offset, min(sizeof(Header), extent.bytes))
        if not heads(found, width):
            raise column.directory.failure(WRONG_SIZE, column.chunk_name(values[longest] >> column.shift))
    mm_expect_batches(count * width)
    cdef cnp.ndarray rows = np.empty((count, width), np.uint8)
    cdef char *row
    cdef Spans spans
    open_spans(&spans, began < 0, threads_for(count * width))
    try:
        for i in range(count):
            row = cnp.PyArray_BYTES(rows) + i * width
            if spans.count > MAX_SPANS - 3:
                copy_spans(&spans)
            if values[i] != -1:
                # The whole entry is added, and then parted into its header and the rest.
                add_entry(&spans, column, values[i], stop, <char *>&found[i], sizes[i] + sizeof(Header))
                spans.each[spans.count - 1].bytes = sizeof(Header)
                spans.each[spans.count] = Span(spans.each[spans.count - 1].source + sizeof(Header), row, sizes[i], NULL)
                spans.count += 1
            spans.each[spans.count] = Span(NULL, row + sizes[i], width - sizes[i], NULL)
            spans.count += 1
            spans.bytes += width - sizes[i]
        copy_spans(&spans)
    finally:
        close_spans(&spans)
    for i in range(count):
        if values[i] != -1 and not heads(&found[i], sizes[i]):
            raise column.directory.failure(WRONG_SIZE, column.chunk_name(values[i] >> column.shift))
        sizes[i] //= item_bytes
    end_batch(column.cursor, began, count)
    return rows, lengths
