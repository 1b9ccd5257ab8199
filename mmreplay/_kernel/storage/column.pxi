# One Zarr array, seen as a log of fixed-size rows in chunk files.
#
# Invariants:
# - A chunk file has its full size before any of its rows is published, and is never replaced.
# - Only an append, under the append lock, creates one.
# - Nothing is stored through a map before its blocks are allocated.
#
# The cdef methods run under the append lock, so they create no Python object (which could start a garbage
# collection, and so run any code). They report through a Fault, which is raised after the unlock.

cdef enum:
    PATH_BYTES = 4096
    MAX_SLOTS = 1 << 16
    PREPARED_BYTES = 128 << 10  # Of all columns together, ahead of a steady writer.
    # Up to this size, rows keep the system's way with a page fault: the neighbours that it reads and maps
    # are soon drawn too, and the index is also scanned. Other maps are marked MADV_RANDOM.
    NARROW_BYTES = 128
    # A fault's code when the file went away for a good reason.
    MOVED = -2

cdef int64_t ALLOCATION_BYTES = mm_allocation_bytes()
RESERVATION_BYTES = ALLOCATION_BYTES

cdef struct Fault:
    int code
    void *column
    int64_t chunk


cdef inline int64_t round_up(int64_t offset) noexcept:
    return (offset + ALLOCATION_BYTES - 1) // ALLOCATION_BYTES * ALLOCATION_BYTES


cdef int raise_fault(Fault *fault) except -1:
    if fault.code == MOVED:
        raise StaleRead
    cdef Column column = <Column>fault.column
    raise column.directory.failure(fault.code, column.chunk_name(fault.chunk))


@cython.final
cdef class Column:
    """Safe between threads."""

    cdef Cursor cursor
    cdef Directory directory
    cdef bytes prefix_bytes, suffix_bytes
    cdef const char *prefix
    cdef const char *suffix
    cdef readonly cnp.dtype dtype
    cdef readonly tuple shape
    cdef readonly int64_t row_bytes
    cdef int64_t item_bytes, chunk_bytes, row_mask
    cdef int shift
    cdef int sign_every  # For floats: the bytes from one sign bit to the next.
    cdef bint mutable
    cdef bint is_pack  # See packs.pxi. Its maps' `allocated_bytes` is the file's size, as last seen.
    cdef uint32_t factor  # Of this column's CRC in a row's digest; 0 if it has no part in it.
    cdef UpdateJournal journal  # For a mutable field and the checksums of such: see journal.pxi. Otherwise None.
    cdef int64_t number  # Its name in that journal.
    cdef int64_t rows_kept_behind
    cdef Map **slots  # Maps for reading and updating; chunk k lives in slot k & slot_mask.
    cdef int64_t slot_mask
    cdef Map *tail  # The map that appends go through.

    def __cinit__(self, Cursor cursor not None, str path, cnp.dtype dtype not None, tuple shape,
                  int64_t chunk_rows, uint32_t factor, bint mutable, int64_t rows_kept_behind,
                  int pack_axes=-1):
        row_bytes = dtype.itemsize
        for size in shape:
            row_bytes *= max(size, 0)
        self.prefix_bytes = os.fsencode(path) + b"/c."
        self.suffix_bytes = b".0" * (len(shape) if pack_axes < 0 else pack_axes)
        self.is_pack = pack_axes >= 0
        if (dtype.kind not in b"biufc" or (self.is_pack and (row_bytes % 16 or mutable))
                or len(shape) > 29 or chunk_rows & (chunk_rows - 1) or chunk_rows < 1
                or not 0 < row_bytes * <object>chunk_rows <= 1 << 40
                or len(self.prefix_bytes) + len(self.suffix_bytes) + 32 > PATH_BYTES):
            raise ValueError(f"impossible layout for {path}")
        self.cursor = cursor
        self.directory = cursor.locks.directory
        self.prefix = self.prefix_bytes
        self.suffix = self.suffix_bytes
        self.dtype = dtype
        self.shape = shape
        self.row_bytes = row_bytes
        self.item_bytes = dtype.itemsize
        self.chunk_bytes = row_bytes * chunk_rows
        self.row_mask = chunk_rows - 1
        self.shift = (<object>chunk_rows).bit_length() - 1
        self.sign_every = {"f": dtype.itemsize, "c": dtype.itemsize // 2}.get((<object>dtype).kind, 0)
        self.factor = factor
        self.mutable = mutable
        self.rows_kept_behind = rows_kept_behind
        self.slots = <Map **>calloc(1, sizeof(Map *))
        if self.slots == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.slots != NULL:
            self.unmap_below(INT64_MAX)
            free(self.slots)

    cdef str chunk_name(self, int64_t chunk):
        return os.fsdecode(self.prefix_bytes + b"%d" % chunk + self.suffix_bytes)

    def release(self, int64_t below_id):
        """Unmap the chunks that lie wholly below an id. With `MAX_ID`, unmap the journal too."""
        self.unmap_below(below_id >> self.shift)
        if below_id >= ID_LIMIT and self.journal is not None:
            self.journal.unmap()

    def map_stored_chunks(self):
        """Map the chunks of all stored steps. A chunk can be read through its map after it is deleted."""
        cdef Bounds bounds = self.cursor.checked_bounds()
        cdef int64_t chunk, first = max(bounds.start - self.rows_kept_behind, 0) >> self.shift
        cdef Fault fault
        if self.directory.is_remote:
            return
        for chunk in range(first, min(((bounds.stop - 1) >> self.shift) + 1, first + MAX_SLOTS)):
            # Damage is left to whoever needs those rows.
            if self.map_chunk(chunk, &fault) == NULL and fault.code == MOVED:
                raise StaleRead

    def release_tail(self):
        vacate(&self.tail)

    def punch_from(self, int64_t id):
        """Give back the blocks of the chunk that holds row `id`, from the next allocation boundary on."""
        cdef Fault fault
        if self.is_pack:
            return
        cdef int64_t offset = round_up((id & self.row_mask) * self.row_bytes)
        cdef int fd = self.open_chunk(self.directory.fd, id >> self.shift, O_RDWR, &fault)
        if fd >= 0:
            if offset < self.chunk_bytes:
                mm_punch(fd, offset, self.chunk_bytes - offset)
            close(fd)

    cdef void unmap_below(self, int64_t chunk) noexcept:
        cdef int64_t i
        for i in range(self.slot_mask + 1):
            if self.slots[i] != NULL and self.slots[i].chunk < chunk:
                vacate(&self.slots[i])
        if self.tail != NULL and self.tail.chunk < chunk:
            vacate(&self.tail)

    # Files

    cdef inline int fail(self, int code, int64_t chunk, Fault *fault) noexcept nogil:
        fault[0] = Fault(code, <void *>self, chunk)
        return -1

    cdef int open_chunk(self, int root, int64_t chunk, int flags, Fault *fault) noexcept nogil:
        cdef char path[PATH_BYTES]
        cdef int code = 0
        cdef Bounds bounds
        snprintf(path, PATH_BYTES, "%s%lld%s", self.prefix, <long long>chunk, self.suffix)
        cdef int fd
        if self.directory.is_remote:
            fd = self.directory.open_elsewhere(path, self.chunk_bytes, self.is_pack)
            return fd if fd >= 0 else self.fail(WRONG_SIZE, chunk, fault)
        fd = open_sized(root, path, flags, self.chunk_bytes, &code, self.is_pack)
        # Looked at after the open: the name may belong to another task or field by now.
        if mm_load(&self.cursor.live.revision) != self.cursor.known_revision:
            if fd >= 0:
                close(fd)
            return self.fail(MOVED, chunk, fault)
        if fd >= 0:
            return fd
        if self.cursor.read_live_bounds(&bounds) and chunk < (bounds.start - self.rows_kept_behind) >> self.shift:
            code = MOVED
        return self.fail(code, chunk, fault)

    cdef int copy_rows(self, int root, int64_t id, int64_t count, char *rows, bint writing,
                       int64_t published, Fault *fault) noexcept nogil:
        """Read or write rows by system calls. A write creates the chunks with no row below `published`."""
        cdef int64_t chunk, part, offset
        cdef int fd, code, flags
        while count > 0:
            chunk = id >> self.shift
            part = min(count, ((chunk + 1) << self.shift) - id)
            offset = (id & self.row_mask) * self.row_bytes
            flags = O_RDWR | (O_CREAT if chunk << self.shift >= published else 0) if writing else O_RDONLY
            fd = self.open_chunk(root, chunk, flags, fault)
            if fd < 0:
                return -1
            code = transfer(fd, rows, part * self.row_bytes, offset, writing)
            close(fd)
            if code:
                return self.fail(code, chunk, fault)
            id += part
            count -= part
            rows += part * self.row_bytes
        return 0

    cdef copy_array(self, int64_t id, cnp.ndarray rows, bint writing, int64_t published):
        cdef Fault fault
        cdef int result
        if (id < 0 or id >= ID_LIMIT or rows.dtype != self.dtype or (<object>rows).shape[1:] != self.shape
                or rows.ndim == 0 or not cnp.PyArray_IS_C_CONTIGUOUS(rows)
                or not (writing or cnp.PyArray_ISWRITEABLE(rows))):
            raise ValueError("the rows do not fit the column")
        cdef int64_t count = rows.shape[0]
        cdef char *data = <char *>cnp.PyArray_DATA(rows)
        if self.cursor.frozen:
            return copy_mapped(self, id, count, data)
        cdef int root = self.directory.enter()
        with nogil:
            result = self.copy_rows(root, id, count, data, writing, published, &fault)
        self.directory.leave()
        if result < 0:
            raise_fault(&fault)

    def read(self, int64_t start, int64_t stop, cnp.ndarray out=None):
        """Rows `start` to `stop`, published or not. They are read without a map, unless the cursor is frozen."""
        if out is None:
            out = np.empty((stop - start, *self.shape), self.dtype)
        elif len(out) != stop - start:
            raise ValueError("the rows do not fit the column")
        self.copy_array(start, out, False, 0)
        return out

    def write(self, int64_t start, cnp.ndarray rows not None, bint create=False):
        """Write rows without a map, outside any append."""
        self.cursor.require_writable()
        self.copy_array(start, rows, True, 0 if create else INT64_MAX)

    # Maps

    cdef inline Map *mapped(self, int64_t chunk) noexcept:
        cdef Map *map = self.slots[chunk & self.slot_mask]
        return map if map != NULL and map.chunk == chunk else NULL

    cdef void make_room(self, int64_t chunk) noexcept:
        """Grow the table until the chunk's slot is free or holds an evicted chunk, if it may grow."""
        cdef Bounds bounds
        cdef Map **slots
        cdef Map *map
        cdef int64_t i
        while self.slot_mask + 1 < MAX_SLOTS and self.cursor.read_bounds(&bounds):
            map = self.slots[chunk & self.slot_mask]
            if map == NULL or map.chunk == chunk or map.chunk < (bounds.start - self.rows_kept_behind) >> self.shift:
                return
            slots = <Map **>calloc(2 * (self.slot_mask + 1), sizeof(Map *))
            if slots == NULL:
                return
            for i in range(self.slot_mask + 1):
                map = self.slots[i]
                if map != NULL:
                    map.slot = &slots[map.chunk & (2 * self.slot_mask + 1)]
                    map.slot[0] = map
            free(self.slots)
            self.slots = slots
            self.slot_mask = 2 * self.slot_mask + 1

    cdef inline bint updatable(self) noexcept:
        return self.mutable and self.cursor.writable and not self.cursor.private

    cdef Map *map_chunk(self, int64_t chunk, Fault *fault) noexcept:
        cdef int code = 0
        cdef bint writable = self.updatable()
        cdef int fd = self.open_chunk(self.directory.fd, chunk, O_RDWR if writable else O_RDONLY, fault)
        if fd < 0:
            return NULL
        self.make_room(chunk)
        cdef struct_stat status
        status.st_size = self.chunk_bytes
        if self.is_pack and (fstat(fd, &status) != 0 or status.st_size < self.chunk_bytes):
            status.st_size = self.chunk_bytes
        # A pack may grow, so its map has room to spare.
        cdef Map *map = map_into(&self.slots[chunk & self.slot_mask], fd, chunk,
                                 status.st_size * (1 + self.is_pack), writable, &code)
        close(fd)
        if map == NULL:
            self.fail(code, chunk, fault)
            return NULL
        map.allocated_bytes = status.st_size if self.is_pack else 0
        if self.row_bytes > NARROW_BYTES or self.mutable or self.is_pack:
            madvise(map.base, map.bytes, MADV_RANDOM)
        return map

    cdef Map *map_grown(self, Map *map, Fault *fault) noexcept:
        """A map of all that a pack holds now."""
        cdef struct_stat status
        if self.directory.is_remote:
            return self.map_chunk(map.chunk, fault)
        cdef int fd = self.open_chunk(self.directory.fd, map.chunk, O_RDONLY, fault)
        if fd < 0:
            return NULL
        cdef bint fits = fstat(fd, &status) == 0 and status.st_size <= map.bytes
        close(fd)
        if not fits:
            return self.map_chunk(map.chunk, fault)
        map.allocated_bytes = status.st_size
        return map

    cdef inline char *address(self, Map *map, int64_t id) noexcept:
        return map.base + (id & self.row_mask) * self.row_bytes

    cdef inline char *row(self, int64_t id, Fault *fault) noexcept:
        """The address of a published row, for reading."""
        cdef Map *map = self.mapped(id >> self.shift)
        if map == NULL:
            map = self.map_chunk(id >> self.shift, fault)
        return self.address(map, id) if map != NULL else NULL

    cdef inline void prefetch(self, int64_t id) noexcept:
        """Any id will do."""
        cdef Map *map = self.mapped(id >> self.shift)
        if map != NULL:
            mm_prefetch(self.address(map, id))

    cdef inline char *recent_row(self, int64_t id, Fault *fault) noexcept:
        if self.tail != NULL and self.tail.chunk == id >> self.shift:
            return self.address(self.tail, id)
        return self.row(id, fault)

    cdef int allocate(self, Map *map, int64_t end_bytes, int64_t unused, Fault *fault) noexcept:
        cdef int fd = self.open_chunk(self.directory.fd, map.chunk, O_RDWR, fault)
        if fd < 0:
            return -1
        end_bytes = min(map.bytes, round_up(end_bytes))
        cdef int code = mm_allocate(fd, map.allocated_bytes, end_bytes - map.allocated_bytes, unused)
        close(fd)
        if code:
            return self.fail(code, map.chunk, fault)
        map.allocated_bytes = end_bytes
        return 0

    cdef inline char *row_to_update(self, int64_t id, Fault *fault) noexcept:
        """The address of a published row of a mutable column, for writing."""
        cdef int64_t chunk = id >> self.shift
        cdef int64_t end_bytes = ((id & self.row_mask) + 1) * self.row_bytes
        cdef Map *map = self.tail if self.tail != NULL and self.tail.chunk == chunk else self.mapped(chunk)
        if map == NULL:
            map = self.map_chunk(chunk, fault)
        if map == NULL or (end_bytes > map.allocated_bytes and self.allocate(map, end_bytes, INT64_MAX, fault) < 0):
            return NULL
        return self.address(map, id)

    cdef inline void prepare_rows(self, int64_t id, int64_t count) noexcept:
        """Take the faults of rows that appends will store soon, as far as the tail has blocks for them."""
        if self.tail == NULL or self.tail.chunk != id >> self.shift:
            return
        cdef int64_t offset = (id & self.row_mask) * self.row_bytes
        cdef int64_t bytes = min(count * self.row_bytes, self.tail.allocated_bytes - offset)
        if bytes > PREPARED_BYTES // 32:
            mm_will_write(self.tail.base + offset, bytes)

    cdef int append_mapped(self, int64_t id, int64_t count, const char *rows, Fault *fault) noexcept:
        """Store rows from `id`, the task's `stop`, on."""
        cdef int64_t chunk, part, end_bytes
        cdef int fd, code = 0
        while count > 0:
            chunk = id >> self.shift
            part = min(count, ((chunk + 1) << self.shift) - id)
            if self.tail == NULL or self.tail.chunk != chunk:
                fd = self.open_chunk(self.directory.fd, chunk, O_RDWR | (0 if id & self.row_mask else O_CREAT), fault)
                if fd < 0:
                    return -1
                map_into(&self.tail, fd, chunk, self.chunk_bytes, True, &code)
                close(fd)
                if self.tail == NULL:
                    return self.fail(code, chunk, fault)
                if not self.mutable:
                    # Nothing is ever stored before here, and XFS wants free room even for blocks that it has.
                    self.tail.allocated_bytes = (id & self.row_mask) * self.row_bytes // ALLOCATION_BYTES * ALLOCATION_BYTES
            end_bytes = ((id & self.row_mask) + part) * self.row_bytes
            if end_bytes > self.tail.allocated_bytes and self.allocate(
                    self.tail, end_bytes, (id & self.row_mask) * self.row_bytes, fault) < 0:
                return -1
            memcpy(self.address(self.tail, id), rows, part * self.row_bytes)
            id += part
            count -= part
            rows += part * self.row_bytes
        return 0
