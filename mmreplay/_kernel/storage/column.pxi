# A column: one Zarr array of a task, seen as a log of rows of one size that lie in chunk files.
#
# Invariants:
# - A chunk file has its full size before any of its rows is published.
# - A file is replaced only by one that has the same values for all steps that this column's revision can read.
# - Only an append, under the append lock, creates a chunk file.
# - Nothing is stored through a map before its disk blocks are allocated. A full disk would otherwise kill the process.
#
# The methods that take a `Fault` may run under the append lock. So they create no Python object, which could start a
# garbage collection and so run any code. They describe a failure in the `Fault`, and return -1 or NULL. The caller
# raises it with `raise_fault` after the unlock.

cdef enum:
    PATH_BYTES = 4096
    MAX_BUCKETS = 1 << 16  # The most chunks that one column keeps mapped for reading.
    PREPARED_BYTES = 128 << 10  # How far ahead `Appender.prepare` takes page faults, in all columns together.
    # Maps of immutable rows up to this size keep the system's read-ahead. The neighbouring rows that it brings in are
    # soon drawn too, and the task's index is also read in order. Other maps are marked MADV_RANDOM.
    NARROW_BYTES = 128
    # An error code that becomes StaleRead: the chunk has been evicted, or the task has been changed.
    STALE = -2

cdef int64_t ALLOCATION_UNIT = mm_allocation_bytes()  # Chunk files get their disk blocks this many bytes at a time.
ALLOCATION_BYTES = ALLOCATION_UNIT

cdef struct Fault:
    int code  # An errno value, WRONG_SIZE or STALE.
    void *column
    int64_t chunk


cdef inline int64_t round_up(int64_t offset) noexcept:
    return (offset + ALLOCATION_UNIT - 1) // ALLOCATION_UNIT * ALLOCATION_UNIT


cdef int raise_fault(Fault *fault) except -1:
    if fault.code == STALE:
        raise StaleRead
    cdef Column column = <Column>fault.column
    raise column.directory.failure(fault.code, column.chunk_name(fault.chunk))


@cython.final
cdef class Column:
    """An open array of a task, whose chunks lie in the directory `path`. It is safe between threads.

    `shape` is that of one row, and `chunk_rows` is a power of two. A row's CRC is multiplied by `factor` in its step's
    digest (see index.pxi), so 0 leaves the column out of the digest. `rows_kept_behind` is how many evicted rows stay
    on the disk because stored steps may need them. If the chunks are packs (see packs.pxi), `pack_axes` is how many
    axes an entry has. Otherwise it is -1. With a `staged_suffix`, a file whose name has that ending too stands in for
    the chunk's own.
    """

    cdef Cursor cursor
    cdef Directory directory
    cdef bytes prefix_bytes, suffix_bytes  # A chunk's name is its number between these.
    cdef bytes staged_bytes
    cdef const char *staged_suffix
    cdef const char *prefix
    cdef const char *suffix
    cdef readonly cnp.dtype dtype
    cdef readonly tuple shape
    cdef readonly int64_t row_bytes
    cdef int64_t item_bytes, chunk_bytes, row_mask
    cdef int shift  # Step `id` is row `id & row_mask` of chunk `id >> shift`.
    cdef int float_bytes  # The size of a float, or of one part of a complex number. It is 0 for other dtypes.
    cdef bint mutable
    cdef bint is_pack  # See packs.pxi. In a map of a pack, `allocated_bytes` is the file's size as last seen.
    cdef uint32_t factor
    cdef UpdateJournal journal  # It is None but for mutable fields and their checksums. See update_journal.pxi.
    cdef int64_t number  # The column's number in that journal.
    cdef int64_t rows_kept_behind
    cdef Map **buckets  # The maps for reading and updating. Chunk k lives in the bucket `k & bucket_mask`.
    cdef int64_t bucket_mask
    cdef Map *tail  # The map that appends go through.

    def __cinit__(self, Cursor cursor not None, str path, cnp.dtype dtype not None, tuple shape,
                  int64_t chunk_rows, uint32_t factor, bint mutable, int64_t rows_kept_behind,
                  int pack_axes=-1, str staged_suffix=""):
        row_bytes = dtype.itemsize
        for size in shape:
            row_bytes *= max(size, 0)
        self.prefix_bytes = os.fsencode(path) + b"/c."
        self.suffix_bytes = b".0" * (len(shape) if pack_axes < 0 else pack_axes)
        self.staged_bytes = os.fsencode(staged_suffix)
        self.staged_suffix = self.staged_bytes
        self.is_pack = pack_axes >= 0
        # A pack's row consists of extents of 16 bytes. A row of 29 axes leaves 3 of NumPy's 32 for a batch's leading
        # axes. A path needs room for a chunk's number.
        if (dtype.kind not in b"biufc" or (self.is_pack and (row_bytes % 16 or mutable))
                or len(shape) > 29 or chunk_rows & (chunk_rows - 1) or chunk_rows < 1
                or not 0 < row_bytes * <object>chunk_rows <= 1 << 40
                or len(self.prefix_bytes) + len(self.suffix_bytes) + len(self.staged_bytes) + 32 > PATH_BYTES):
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
        self.float_bytes = {"f": dtype.itemsize, "c": dtype.itemsize // 2}.get((<object>dtype).kind, 0)
        self.factor = factor
        self.mutable = mutable
        self.rows_kept_behind = rows_kept_behind
        self.buckets = <Map **>allocated(calloc(1, sizeof(Map *)))

    def __dealloc__(self):
        if self.buckets != NULL:
            self.unmap_below(INT64_MAX)
            free(self.buckets)

    cdef str chunk_name(self, int64_t chunk):
        return os.fsdecode(self.prefix_bytes + b"%d" % chunk + self.suffix_bytes)

    def release(self, int64_t below_id):
        """Unmap the chunks that lie wholly below an id. With the format's `MAX_ID`, unmap the update journal too."""
        self.unmap_below(below_id >> self.shift)
        if below_id >= ID_LIMIT and self.journal is not None:
            self.journal.unmap()

    def map_stored_chunks(self):
        """Map the chunks of all stored steps, so that they can still be read if their files are deleted."""
        cdef Bounds bounds = self.cursor.checked_bounds()
        cdef int64_t chunk, first = max(bounds.start - self.rows_kept_behind, 0) >> self.shift
        cdef Fault fault
        if self.directory.is_remote:
            return
        for chunk in range(first, min(((bounds.stop - 1) >> self.shift) + 1, first + MAX_BUCKETS)):
            # A damaged chunk is passed over. The error comes when its rows are read.
            if self.map_chunk(chunk, &fault) == NULL and fault.code == STALE:
                raise StaleRead

    def release_tail(self):
        """Unmap the chunk that appends go to."""
        vacate(&self.tail)

    def punch_from(self, int64_t id):
        """Free the disk blocks of the chunk that holds row `id`, from the next allocation boundary on."""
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
        for i in range(self.bucket_mask + 1):
            if self.buckets[i] != NULL and self.buckets[i].chunk < chunk:
                vacate(&self.buckets[i])
        if self.tail != NULL and self.tail.chunk < chunk:
            vacate(&self.tail)

    # Files

    cdef inline int fail(self, int code, int64_t chunk, Fault *fault) noexcept nogil:
        """Describe a failure in `fault`, and return -1."""
        fault[0] = Fault(code, <void *>self, chunk)
        return -1

    cdef int open_chunk(self, int root, int64_t chunk, int flags, Fault *fault) noexcept nogil:
        """Open a chunk's file, and return its descriptor. `root` is the descriptor of the buffer's directory."""
        cdef char path[PATH_BYTES]
        cdef int fd, code = 0
        cdef Bounds bounds
        snprintf(path, PATH_BYTES, "%s%lld%s%s", self.prefix, <long long>chunk, self.suffix, self.staged_suffix)
        if self.directory.is_remote:
            fd = self.directory.open_remote(path, self.chunk_bytes, self.is_pack)
            return fd if fd >= 0 else self.fail(WRONG_SIZE, chunk, fault)
        fd = open_sized(root, path, flags, self.chunk_bytes, &code, self.is_pack)
        if fd < 0 and code == ENOENT and self.staged_suffix[0]:  # It has no staged file, or that has been renamed.
            snprintf(path, PATH_BYTES, "%s%lld%s", self.prefix, <long long>chunk, self.suffix)
            fd = open_sized(root, path, flags, self.chunk_bytes, &code, self.is_pack)
        # The revision is checked after the open, since the name may belong to another task or field by now.
        if mm_load(&self.cursor.live.revision) != self.cursor.known_revision or self.cursor.is_abandoned():
            if fd >= 0:
                close(fd)
            return self.fail(STALE, chunk, fault)
        if fd >= 0:
            return fd
        if self.cursor.read_live_bounds(&bounds) and chunk < (bounds.start - self.rows_kept_behind) >> self.shift:
            code = STALE
        return self.fail(code, chunk, fault)

    cdef int copy_rows(self, int root, int64_t id, int64_t count, char *rows, bint writing,
                       int64_t published, Fault *fault) noexcept nogil:
        """Read or write `count` rows from `id` on, by system calls.

        A write may create a chunk's file only if none of the chunk's ids lies below `published`.
        """
        cdef int64_t chunk, part, offset
        cdef int fd, code, flags
        while count > 0:
            chunk = id >> self.shift
            part = min(count, ((chunk + 1) << self.shift) - id)
            offset = (id & self.row_mask) * self.row_bytes
            flags = O_RDWR if writing else O_RDONLY
            if writing and chunk << self.shift >= published:
                flags |= O_CREAT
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
        """Check an array, and then do `copy_rows` without the GIL."""
        cdef Fault fault = Fault(0, NULL, 0)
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
            self.copy_rows(root, id, count, data, writing, published, &fault)
        self.directory.leave()
        if fault.code:
            raise_fault(&fault)

    def read(self, int64_t start, int64_t stop, cnp.ndarray out=None):
        """Return the rows from `start` to `stop`, published or not.

        They are read by system calls, unless the cursor is frozen. Then they are read through the maps.
        """
        if out is None:
            out = np.empty((stop - start, *self.shape), self.dtype)
        elif len(out) != stop - start:
            raise ValueError("the rows do not fit the column")
        self.copy_array(start, out, False, 0)
        return out

    def write(self, int64_t start, cnp.ndarray rows not None, bint create=False):
        """Write rows by system calls, outside any append. With `create`, missing chunks are created."""
        self.cursor.require_writable()
        self.copy_array(start, rows, True, 0 if create else INT64_MAX)

    # Maps

    cdef inline Map *mapped(self, int64_t chunk) noexcept:
        """Return the chunk's map, or NULL if it has none now."""
        cdef Map *map = self.buckets[chunk & self.bucket_mask]
        return map if map != NULL and map.chunk == chunk else NULL

    cdef void make_room(self, int64_t chunk) noexcept:
        """Grow the table of buckets, up to MAX_BUCKETS, until this chunk's bucket holds no other stored chunk."""
        cdef Bounds bounds
        cdef Map **buckets
        cdef Map *map
        cdef int64_t i
        while self.bucket_mask + 1 < MAX_BUCKETS and self.cursor.read_bounds(&bounds):
            map = self.buckets[chunk & self.bucket_mask]
            if map == NULL or map.chunk == chunk or map.chunk < (bounds.start - self.rows_kept_behind) >> self.shift:
                return
            buckets = <Map **>calloc(2 * (self.bucket_mask + 1), sizeof(Map *))
            if buckets == NULL:
                return
            for i in range(self.bucket_mask + 1):
                map = self.buckets[i]
                if map != NULL:
                    map.bucket = &buckets[map.chunk & (2 * self.bucket_mask + 1)]
                    map.bucket[0] = map
            free(self.buckets)
            self.buckets = buckets
            self.bucket_mask = 2 * self.bucket_mask + 1

    cdef inline bint updatable(self) noexcept:
        return self.mutable and self.cursor.writable and not self.cursor.private

    cdef Map *map_chunk(self, int64_t chunk, Fault *fault) noexcept:
        """Map a chunk into its bucket. That may unmap any chunk of any column that is not pinned."""
        cdef int code = 0
        cdef bint writable = self.updatable()
        cdef int fd = self.open_chunk(self.directory.fd, chunk, O_RDWR if writable else O_RDONLY, fault)
        if fd < 0:
            return NULL
        self.make_room(chunk)
        cdef struct_stat status
        if not self.is_pack or fstat(fd, &status) != 0 or status.st_size < self.chunk_bytes:
            status.st_size = self.chunk_bytes
        # A pack may grow, so its map has room to spare.
        cdef Map *map = map_into(&self.buckets[chunk & self.bucket_mask], fd, chunk,
                                 2 * status.st_size if self.is_pack else status.st_size, writable, &code)
        close(fd)
        if map == NULL:
            self.fail(code, chunk, fault)
            return NULL
        map.allocated_bytes = status.st_size if self.is_pack else 0
        if self.row_bytes > NARROW_BYTES or self.mutable or self.is_pack:
            madvise(map.base, map.bytes, MADV_RANDOM)
        return map

    cdef Map *map_grown(self, Map *map, Fault *fault) noexcept:
        """Return a map that covers all that a pack holds now. It may be the given one."""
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
        """Return the address of a published row, for reading. Its chunk is mapped if need be."""
        cdef Map *map = self.mapped(id >> self.shift)
        if map == NULL:
            map = self.map_chunk(id >> self.shift, fault)
        return self.address(map, id) if map != NULL else NULL

    cdef inline char *row_or_raise(self, int64_t id) except NULL:
        """Do as `row` does, but raise a fault at once. It is for callers that hold no lock."""
        cdef Fault fault
        cdef char *row = self.row(id, &fault)
        if row == NULL:
            raise_fault(&fault)
        return row

    cdef inline void prefetch(self, int64_t id) noexcept:
        """Prefetch a row if its chunk is mapped. The id need not be that of a stored step."""
        cdef Map *map = self.mapped(id >> self.shift)
        if map != NULL:
            mm_prefetch(self.address(map, id))

    cdef inline char *recent_row(self, int64_t id, Fault *fault) noexcept:
        """Do as `row` does, but use the tail's map if that has the row."""
        if self.tail != NULL and self.tail.chunk == id >> self.shift:
            return self.address(self.tail, id)
        return self.row(id, fault)

    cdef int allocate(self, Map *map, int64_t end_bytes, int64_t unused, Fault *fault) noexcept:
        """Give a map's file disk blocks up to `end_bytes`, rounded up to the allocation unit.

        The bytes from the offset `unused` on hold nothing yet, and may be overwritten.
        """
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
        """Return the address of a published row of a mutable column, for writing."""
        cdef int64_t chunk = id >> self.shift
        cdef int64_t end_bytes = ((id & self.row_mask) + 1) * self.row_bytes
        cdef Map *map = self.tail if self.tail != NULL and self.tail.chunk == chunk else self.mapped(chunk)
        if map == NULL:
            map = self.map_chunk(chunk, fault)
        if map == NULL or (end_bytes > map.allocated_bytes and self.allocate(map, end_bytes, INT64_MAX, fault) < 0):
            return NULL
        return self.address(map, id)

    cdef inline void prepare_rows(self, int64_t id, int64_t count) noexcept:
        """Take the page faults of rows that appends will store soon, as far as the tail has disk blocks for them."""
        if self.tail == NULL or self.tail.chunk != id >> self.shift:
            return
        cdef int64_t offset = (id & self.row_mask) * self.row_bytes
        cdef int64_t bytes = min(count * self.row_bytes, self.tail.allocated_bytes - offset)
        if bytes > PREPARED_BYTES // 32:  # Up to 4 KiB are not worth a system call.
            mm_will_write(self.tail.base + offset, bytes)

    cdef int append_mapped(self, int64_t id, int64_t count, const char *rows, Fault *fault) noexcept:
        """Store rows through the tail's map, from `id` on, which is the task's `stop`."""
        cdef int64_t chunk, part, offset, end_bytes
        cdef int fd, code = 0
        while count > 0:
            chunk = id >> self.shift
            part = min(count, ((chunk + 1) << self.shift) - id)
            offset = (id & self.row_mask) * self.row_bytes
            if self.tail == NULL or self.tail.chunk != chunk:
                fd = self.open_chunk(self.directory.fd, chunk, O_RDWR if offset else O_RDWR | O_CREAT, fault)
                if fd < 0:
                    return -1
                map_into(&self.tail, fd, chunk, self.chunk_bytes, True, &code)
                close(fd)
                if self.tail == NULL:
                    return self.fail(code, chunk, fault)
                if not self.mutable:
                    # The earlier rows are never written again, so their blocks count as allocated. Asking for them
                    # again could fail, since XFS wants free space even for blocks that a file has.
                    self.tail.allocated_bytes = offset // ALLOCATION_UNIT * ALLOCATION_UNIT
            end_bytes = offset + part * self.row_bytes
            if end_bytes > self.tail.allocated_bytes and self.allocate(self.tail, end_bytes, offset, fault) < 0:
                return -1
            memcpy(self.address(self.tail, id), rows, part * self.row_bytes)
            id += part
            count -= part
            rows += part * self.row_bytes
        return 0
