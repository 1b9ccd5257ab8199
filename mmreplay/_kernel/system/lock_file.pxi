# Byte locks on one file per buffer, which is never mapped. The operating system drops them when their
# holder dies, so a held byte is the proof that somebody lives.
#
# A forked child would share its parent's locks and keep them after the parent's death. So the child
# closes every lock file at once, in a handler that also runs for forks that Python never hears of.

cdef struct Descriptor:
    int fd
    Descriptor *next

cdef Descriptor *lock_descriptors = NULL
cdef uint64_t forks_made = 0
cdef uint64_t process_lineage = 0

# Tokens are the offsets from here up: a flag, 30 bits that name the owner of a stream, and 31 more.
cdef int64_t TOKEN_BASE = <int64_t>1 << 61
cdef enum:
    OWNER_SHIFT = 31


cdef inline uint64_t scramble(uint64_t value) noexcept nogil:
    """The SplitMix64 output function: a bijection in which each input bit affects all output bits."""
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ULL
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebULL
    return value ^ (value >> 31)


cdef void before_fork() noexcept nogil:
    global forks_made
    forks_made += 1


cdef void after_fork_in_child() noexcept nogil:
    global process_lineage
    process_lineage = scramble(process_lineage + forks_made)
    cdef Descriptor *descriptor = lock_descriptors
    while descriptor != NULL:
        if descriptor.fd >= 0:
            close(descriptor.fd)
            descriptor.fd = -1
        descriptor = descriptor.next


pthread_atfork(before_fork, NULL, after_fork_in_child)


@cython.final
cdef class LockFile:
    """One handle's locks. Without `name` it holds none, and only tells when the handle has ended."""

    cdef Descriptor descriptor
    cdef readonly Directory directory
    cdef str name
    cdef uint64_t lineage
    cdef int64_t token  # Held while a writing handle is open.
    cdef public bint closing  # No call may begin any more.
    cdef public bint alarm  # Sends every call on its slow path, where it learns why.

    def __cinit__(self, Directory directory not None, str name, bint writable):
        global lock_descriptors
        self.descriptor = Descriptor(-1, lock_descriptors)
        lock_descriptors = &self.descriptor
        self.directory = directory
        self.lineage = process_lineage
        if name is not None:
            self.open(name, writable)

    def open(self, str name not None, bint writable):
        """For one that was made without a name. Does nothing otherwise."""
        cdef bytes path = os.fsencode(name)
        if self.name is not None or self.ended():
            return
        self.descriptor.fd = open_at(self.directory.fd, path, O_RDWR | O_CREAT if writable else O_RDONLY)
        if self.descriptor.fd < 0:
            raise self.directory.failure(errno, name)
        self.name = name
        if writable:
            self.token = TOKEN_BASE | int.from_bytes(os.urandom(8), "little") >> 3
            self.hold(self.token)

    def __dealloc__(self):
        cdef Descriptor **link = &lock_descriptors
        if self.descriptor.fd >= 0:
            close(self.descriptor.fd)
        while link[0] != NULL and link[0] != &self.descriptor:
            link = &link[0].next
        if link[0] != NULL:
            link[0] = self.descriptor.next

    def close(self):
        cdef int fd = self.descriptor.fd
        self.closing = True
        self.descriptor.fd = -1
        if fd >= 0:
            close(fd)

    @property
    def inherited(self):
        """Whether this is a forked child's dead copy of its parent's object."""
        return self.lineage != process_lineage

    @property
    def fd(self):
        return self.descriptor.fd

    cdef inline bint ended(self) noexcept:
        return self.closing or self.lineage != process_lineage

    cdef set(self, int kind, int64_t offset):
        cdef int code, fd = self.descriptor.fd
        with nogil:
            code = mm_lock_byte(fd, kind, offset)
        if code:
            raise self.directory.failure(code, self.name)

    def hold(self, int64_t offset):
        """Take a byte, shared with others."""
        self.set(F_RDLCK, offset)

    def lock_exclusive(self, int64_t offset):
        """Take a byte alone, waiting for its holders."""
        self.set(F_WRLCK, offset)

    def try_lock_exclusive(self, int64_t offset, int64_t bytes):
        """Take a range alone, unless another holds part of it."""
        cdef int code = mm_try_range(self.descriptor.fd, offset, bytes)
        if code not in (0, EAGAIN):
            raise self.directory.failure(code, self.name)
        return code == 0

    def release(self, int64_t offset):
        self.set(F_UNLCK, offset)

    def held_by_another(self, int64_t offset, int64_t bytes=1):
        if self.name is None or bytes <= 0:
            return False
        cdef int held = mm_range_is_held(self.descriptor.fd, offset, bytes)
        if held < 0:
            raise self.directory.failure(-held, self.name)
        return held == 1

    cdef bint token_lives(self, int64_t token) noexcept:
        if token == self.token:
            return True
        # When the system cannot tell, it lives: waiting is safe, and taking its lock is not.
        return token >> 61 == 1 and mm_range_is_held(self.descriptor.fd, token, 1) != 0

    cdef inline uint32_t owner(self) noexcept:
        return (self.token - TOKEN_BASE) >> OWNER_SHIFT

    cdef bint owner_lives(self, int64_t owner) noexcept:
        if self.token and owner == self.owner():
            return True
        return mm_range_is_held(self.descriptor.fd, TOKEN_BASE + (owner << OWNER_SHIFT), <int64_t>1 << OWNER_SHIFT) == 1
