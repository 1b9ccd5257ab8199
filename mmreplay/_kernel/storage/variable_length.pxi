# Packs of variable-length values: text and ragged arrays.
#
# Each step has one entry, which is a header and then the value's bytes. Steps of one pack that have equal values may
# share their entry's data.

# Zarr's vlen codecs begin a chunk with this.
cdef struct ValueHeader:
    uint32_t values  # It is always 1.
    uint32_t bytes


@cython.final
cdef class VariableLengthWrite(PackWrite):
    """A write in which several steps may have the same entry. Within a pack, each distinct entry is written once.

    `data` and `sizes` describe the distinct entries. `choices` gives the index of each step's entry among them.
    `origins` gives, for each entry, the id of a stored step that has it already, or -1.
    """

    cdef cnp.ndarray choice_array, origin_array, edge_array
    cdef const int64_t *choices
    cdef const int64_t *origins
    cdef const int64_t *edges  # Where each distinct entry begins in the data.
    cdef int64_t entries

    def __cinit__(self, column, data, sizes, references, cnp.ndarray choices not None, cnp.ndarray origins not None):
        self.entries = self.steps  # `PackWrite.__cinit__` has run, and has taken each distinct entry for a step.
        self.choice_array, self.origin_array = choices.copy(), origins.copy()
        self.edge_array = np.cumsum(self.size_array) - self.size_array.ravel()
        self.choices, self.origins = id_values(self.choice_array), id_values(self.origin_array)
        self.edges = id_values(self.edge_array)
        self.steps = cnp.PyArray_SIZE(choices)
        if (self.lanes != 1 or len(references) or not self.steps or self.size_array.min() < 0
                or cnp.PyArray_SIZE(origins) != self.entries
                or first_outside(self.choice_array, 0, self.entries) is not None):
            raise ValueError("the entries do not fit the steps")

    cdef int write_data(self, int fd, int64_t done, int64_t steps, const char **unused, bint fresh, uint64_t file_bytes,
                        Extent *extents) noexcept nogil:
        cdef Extent *placed = <Extent *>calloc(self.entries, sizeof(Extent))
        if placed == NULL:
            return ENOMEM
        cdef int code = self.place_entries(fd, done, steps, extents, placed, file_bytes, fresh)
        if code and code != WRONG_SIZE and ftruncate(fd, file_bytes) != 0:
            code = errno
        free(placed)
        return code

    cdef int place_entries(self, int fd, int64_t done, int64_t steps, Extent *extents, Extent *placed,
                           uint64_t file_bytes, bint fresh) noexcept nogil:
        """Give each step an extent, and write the entries that the pack lacks. Return 0 or an error code.

        Entries that are neighbours in the data are written by one system call.
        `placed` has each distinct entry's extent in this pack. An offset of 0 means that it has none yet.
        """
        cdef int64_t i, entry, first = self.start + done, row = first & self.column.row_mask
        # This run of the data is still to be written. In the file, it will end at `end`.
        cdef int64_t run_start = 0, run_bytes = 0
        cdef uint64_t end = file_bytes
        cdef Extent *extent
        cdef int code = 0
        for i in range(steps):
            entry = self.choices[done + i]
            extent = &placed[entry]
            if extent.offset == 0 and not fresh and first - row <= self.origins[entry] < first:
                # An earlier step of this pack has the entry. Share its extent, if that is sound.
                code = transfer(fd, <char *>extent, sizeof(Extent),
                                (self.origins[entry] - first + row) * sizeof(Extent), False)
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


cdef inline bint header_matches(const ValueHeader *header, int64_t bytes) noexcept:
    return header.values == 1 and header.bytes == bytes


def pad_entries(Column column not None, cnp.ndarray ids, int64_t item_bytes):
    """Return the steps' values as rows of bytes, padded with zeros to the longest, and their lengths in items.

    An id of -1 has the length 0.
    """
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i, longest = -1, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray lengths = new_vector(count, cnp.NPY_INT64), headers = new_vector(count, cnp.NPY_INT64)
    cdef int64_t *sizes = id_values(lengths)
    cdef ValueHeader *found = <ValueHeader *>cnp.PyArray_DATA(headers)
    if item_bytes < 1 or column.row_bytes != sizeof(Extent):
        raise ValueError("the column has no such entries")
    cdef int64_t width = 0, began = begin_batch(column.cursor)
    cdef int64_t stop = begin_entries(column, values, count, -1)
    cdef Extent extent
    cdef Map *map
    for i in range(count):
        sizes[i] = 0
        if values[i] != -1:
            locate(column, values[i], stop, &extent)
            sizes[i] = <int64_t>extent.bytes - <int64_t>sizeof(ValueHeader)
            if sizes[i] < 0 or sizes[i] % item_bytes:
                raise column.directory.failure(WRONG_SIZE, column.chunk_name(values[i] >> column.shift))
            if sizes[i] > width:
                longest, width = i, sizes[i]
    if longest >= 0:  # The longest size decides how much is allocated, so it is checked first.
        map = locate(column, values[longest], stop, &extent)
        memcpy(found, map.base + extent.offset, min(sizeof(ValueHeader), extent.bytes))
        if not header_matches(found, width):
            raise column.directory.failure(WRONG_SIZE, column.chunk_name(values[longest] >> column.shift))
    mm_expect_batches(count * width)
    cdef cnp.ndarray rows = np.empty((count, width), np.uint8)
    cdef char *row
    cdef Span *entry
    cdef Spans spans
    open_spans(&spans, began < 0, threads_for(count * width))
    try:
        for i in range(count):
            row = cnp.PyArray_BYTES(rows) + i * width
            if spans.count > MAX_SPANS - 3:  # A step needs up to three spans: its header, its value and its padding.
                copy_spans(&spans)
            if values[i] != -1:
                # The whole entry is added, and its span is then split into the header and the value.
                add_entry(&spans, column, values[i], stop, <char *>&found[i], sizes[i] + sizeof(ValueHeader))
                entry = &spans.each[spans.count - 1]
                entry.bytes = sizeof(ValueHeader)
                spans.each[spans.count] = Span(entry.source + sizeof(ValueHeader), row, sizes[i], NULL)
                spans.count += 1
            spans.each[spans.count] = Span(NULL, row + sizes[i], width - sizes[i], NULL)
            spans.count += 1
            spans.bytes += width - sizes[i]
        copy_spans(&spans)
    finally:
        close_spans(&spans)
    for i in range(count):
        if values[i] != -1 and not header_matches(&found[i], sizes[i]):
            raise column.directory.failure(WRONG_SIZE, column.chunk_name(values[i] >> column.shift))
        sizes[i] //= item_bytes
    end_batch(column.cursor, began, count)
    return rows, lengths
