# Locks on single bytes of a buffer's lock file, and noticing a fork.
#
# The operating system drops these locks when their holder dies, so a locked byte proves that its holder lives.
# `_engine/live/locks.py` lists what the bytes mean. The file is never mapped.
#
# A forked child would share its parent's locks, and keep them after the parent has died. So the child closes every
# lock file at once. It does so in a `pthread_atfork` handler, which also runs for forks that bypass Python.

cdef struct Descriptor:
    int fd
    Descriptor *next

cdef Descriptor *lock_descriptors = NULL  # A linked list of the descriptors that a forked child must close.
cdef uint64_t forks_made = 0  # Counting the forks gives each child of one parent a lineage of its own.
cdef uint64_t process_lineage = 0  # It differs between a process and each of its forked descendants.

# Each writing handle locks one random byte from TOKEN_BASE up, for as long as it is open. That byte's offset is the
# handle's *token*. Bits 31 to 60 of the token are its *owner number*, which is short enough to be stored in a
# step's forward word (see storage/index.pxi).
cdef int64_t TOKEN_BASE = <int64_t>1 << 61
cdef enum:
    OWNER_SHIFT = 31


cdef inline uint64_t scramble(uint64_t value) noexcept nogil:
    """Apply SplitMix64's output function, a bijection in which each input bit affects all output bits."""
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
    """The locks of one handle.

    Without a `name`, the object opens no file and holds no locks. It then only tells whether the handle has ended.
    """

    cdef Descriptor descriptor
    cdef readonly Directory directory
    cdef str name
    cdef uint64_t lineage
    cdef int64_t token  # It is 0 for a handle that only reads.
    cdef public bint closing  # Whether the handle is being closed. No call may begin from then on.
    cdef public bint alarm  # A failure in the background sets it. Every cursor is then stale, so the next call notices.

    def __cinit__(self, Directory directory not None, str name, bint writable):
        global lock_descriptors
        self.descriptor = Descriptor(-1, lock_descriptors)
        lock_descriptors = &self.descriptor
        self.directory = directory
        self.lineage = process_lineage
        if name is not None:
            self.open(name, writable)

    def open(self, str name not None, bint writable):
        """Open the file, if this object was made without a name and has not ended. Otherwise do nothing."""
        cdef bytes path = os.fsencode(name)
        if self.name is not None or self.has_ended():
            return
        self.descriptor.fd = open_at(self.directory.fd, path, O_RDWR | O_CREAT if writable else O_RDONLY)
        if self.descriptor.fd < 0:
            raise self.directory.failure(errno, name)
        self.name = name
        if writable:
            # The shift leaves 61 random bits.
            self.token = TOKEN_BASE | int.from_bytes(os.urandom(8), "little") >> 3
            self.lock_shared(self.token)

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
        """Whether this object is a forked child's copy of its parent's. Such a copy holds no locks."""
        return self.lineage != process_lineage

    @property
    def fd(self):
        return self.descriptor.fd

    cdef inline bint has_ended(self) noexcept:
        """Return whether the handle is being closed, or belongs to the parent of this process."""
        return self.closing or self.lineage != process_lineage

    cdef set_lock(self, int kind, int64_t offset):
        """Set a byte's lock to `kind`, which is F_RDLCK, F_WRLCK or F_UNLCK. The GIL is released for the wait."""
        cdef int code, fd = self.descriptor.fd
        with nogil:
            code = mm_lock_byte(fd, kind, offset)
        if code:
            raise self.directory.failure(code, self.name)

    def lock_shared(self, int64_t offset):
        """Take a shared lock on a byte, waiting if another holds it exclusively."""
        self.set_lock(F_RDLCK, offset)

    def lock_exclusive(self, int64_t offset):
        """Take an exclusive lock on a byte, waiting for its holders."""
        self.set_lock(F_WRLCK, offset)

    def try_lock_exclusive(self, int64_t offset, int64_t bytes):
        """Take an exclusive lock on a range, unless another holds part of it. Return whether it was taken."""
        cdef int code = mm_try_range(self.descriptor.fd, offset, bytes)
        if code not in (0, EAGAIN):
            raise self.directory.failure(code, self.name)
        return code == 0

    def release(self, int64_t offset):
        self.set_lock(F_UNLCK, offset)

    def held_by_another(self, int64_t offset, int64_t bytes=1):
        """Return whether another descriptor has a lock on any byte of the range."""
        if self.name is None or bytes <= 0:
            return False
        cdef int held = mm_range_is_held(self.descriptor.fd, offset, bytes)
        if held < 0:
            raise self.directory.failure(-held, self.name)
        return held == 1

    cdef bint token_lives(self, int64_t token) noexcept nogil:
        """Return whether the writing handle with that token is still open."""
        if token == self.token:
            return True
        # If the system cannot tell, the holder counts as alive: waiting is safe, and taking its lock is not.
        return token >> 61 == 1 and mm_range_is_held(self.descriptor.fd, token, 1) != 0

    cdef inline uint32_t owner(self) noexcept:
        """Return this handle's owner number."""
        return (self.token - TOKEN_BASE) >> OWNER_SHIFT

    cdef bint owner_lives(self, int64_t owner) noexcept:
        """Return whether a writing handle with that owner number is still open."""
        if self.token and owner == self.owner():
            return True
        return mm_range_is_held(self.descriptor.fd, TOKEN_BASE + (owner << OWNER_SHIFT), <int64_t>1 << OWNER_SHIFT) == 1
