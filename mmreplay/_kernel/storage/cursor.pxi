# The live state of a task: a small file that every process maps.
#
# Invariants:
# - Rows below `stop` are complete. `stop` is published last, with a release store.
# - start = max(floor, stop - capacity), and never falls.
# - `stop`, `floor` and `capacity` change only under the append lock, or while `revision` is odd.
# - `revision` is odd while the task's fields or existence are being changed. No append runs then.
#
# The append lock is a word that holds its owner's token. Taking it costs no system call. A waiter asks
# the lock file whether the owner lives, and takes the lock from a dead one: whatever that one left
# unfinished lies past `stop`.

cdef enum:
    JOURNAL_ENTRIES = 8192
    # Counters that tell other processes to look again: two for each kind of note, the labels' first, and then these.
    ENDS_MARKED = 6
    VALUES_UPDATED = 7
    FOLDED = 8  # For each kind of note: its count of entries when its document last had them all.
    COUNTERS = 11

cdef struct Live:
    int64_t magic
    int64_t stop
    int64_t floor
    int64_t capacity
    int64_t revision
    int64_t append_lock
    int64_t touched_from  # The lowest id whose mutable values changed since a commit last looked.
    int64_t syncing_from  # The same, for the commit under way; it outlasts a committer that is killed.
    int64_t committed_start
    int64_t committed_stop
    int64_t closed_stop
    int64_t home
    int64_t sync_failed
    float largest_mass  # What new steps get in the column of priorities.
    int64_t[2] apart  # Appends, counters and updates keep out of each other's cache lines.
    int64_t[COUNTERS] counters
    int64_t[5] further_apart
    int64_t update_lock
    int64_t journal_begun  # Counts of entries: those announced, and those whose writes are done.
    int64_t journal_ended
    uint32_t[JOURNAL_ENTRIES] journal  # A ring of the blocks whose priorities were updated.

cdef enum:
    LIVE_BYTES = 4096 + 4 * JOURNAL_ENTRIES
    SPINS = 64
    PAUSES_A_SPIN = 4  # Each look takes the word's cache line from the owner.
    YIELDS = 4  # The owner may be waiting for this very core.
    LONGEST_NAP_US = 1000

cdef int64_t LIVE_MAGIC = 0x31_65_76_69_6c_2d_6d_6d  # "mm-live1"
cdef int64_t ID_LIMIT = <int64_t>1 << 62

CURSOR_BYTES = LIVE_BYTES


cdef struct Bounds:
    int64_t start
    int64_t stop


cdef inline void lower(int64_t *word, int64_t value) noexcept nogil:
    cdef int64_t seen = mm_load(word)
    while value < seen and not mm_swap_if(word, seen, value):
        seen = mm_load(word)


@cython.final
@cython.no_gc_clear
cdef class Cursor:
    """A view of a task's live state; without `name`, a private one. Safe between threads."""

    cdef Live *live
    cdef readonly LockFile locks
    cdef str name
    cdef bint writable
    cdef bint private
    cdef public bint is_final  # For a private one: the task cannot change, so it does not go stale.
    cdef readonly int cold_batches  # How many more batches to announce; see cold.pxi.
    cdef public int64_t known_revision  # The revision that the caller's idea of the task belongs to.
    cdef public int64_t no_discards_at  # A `labels_version` at which no step was discarded, or -1.
    cdef bytes watched_path
    cdef int64_t watched_ns
    cdef Cursor source  # For a frozen one: the cursor whose map it shares.
    cdef bint frozen
    cdef bint is_pausing  # It holds off the appends of all others, and may append itself.
    cdef Bounds frozen_bounds

    def __init__(self, LockFile locks not None, str name, bint writable, bint watched=False):
        """One that is `watched` asks the file system at each call whether it is `superseded`."""
        cdef int code = 0, fd
        cdef void *address = MAP_FAILED
        cdef bytes path
        if self.live != NULL:
            raise ValueError("the cursor is mapped already")
        self.locks = locks
        self.name = name
        self.cold_batches = 1
        self.no_discards_at = -1
        self.private = name is None
        self.writable = writable or self.private
        if self.private:
            address = mmap(NULL, LIVE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
            code = errno
        else:
            path = os.fsencode(name)
            if watched:
                self.watched_path = path
                self.watched_ns = mm_change_time(locks.directory.fd, path)
            fd = open_sized(locks.directory.fd, path, O_RDWR if writable else O_RDONLY, LIVE_BYTES, &code)
            if fd >= 0:
                address = mmap(NULL, LIVE_BYTES, PROT_READ | (PROT_WRITE if writable else 0), MAP_SHARED, fd, 0)
                code = errno
                close(fd)
        if address == MAP_FAILED:
            raise locks.directory.failure(code, name)
        self.live = <Live *>address
        self.known_revision = mm_load(&self.live.revision)

    def __dealloc__(self):
        if self.live != NULL and not self.frozen:
            munmap(self.live, LIVE_BYTES)

    def freeze(self):
        """A read-only cursor whose stored range stays as it is now."""
        cdef Cursor frozen = Cursor.__new__(Cursor)
        frozen.frozen, frozen.no_discards_at = True, -1
        frozen.source, frozen.live, frozen.locks, frozen.name = self, self.live, self.locks, self.name
        frozen.private, frozen.cold_batches = self.private, self.cold_batches
        frozen.known_revision = self.known_revision
        frozen.frozen_bounds = self.checked_bounds()
        return frozen

    def detach(self):
        """Wait for this handle's last append, then let go of the file. No append may begin any more."""
        cdef Live last
        while self.locks.token and mm_load(&self.live.append_lock) == self.locks.token:
            with nogil:
                usleep(100)
        # Other threads may still hold the address, so it stays valid.
        last = self.live[0]
        if mmap(self.live, LIVE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED:
            self.live[0] = last

    # Reading

    cdef inline bint read_bounds(self, Bounds *bounds) noexcept nogil:
        """False if the state is impossible."""
        if self.frozen:
            bounds[0] = self.frozen_bounds
            return True
        return self.read_live_bounds(bounds)

    cdef inline bint read_live_bounds(self, Bounds *bounds) noexcept nogil:
        cdef int64_t capacity, floor
        cdef int attempt
        # The floor is read last, since `resize` raises it first. It can pass a `stop` read before a `clear`.
        for attempt in range(1000):
            bounds.stop = mm_load(&self.live.stop)
            capacity = mm_load(&self.live.capacity)
            floor = mm_load(&self.live.floor)
            if 0 <= floor <= bounds.stop < ID_LIMIT and capacity > 0:
                bounds.start = max(floor, bounds.stop - capacity)
                return True
        return False

    cdef Bounds checked_bounds(self) except *:
        cdef Bounds bounds
        if not self.read_bounds(&bounds):
            raise DamagedError(
                f"{self.locks.directory.path}/{self.name} holds an impossible cursor; "
                "close the buffer in every process and open it again"
            )
        return bounds

    def bounds(self):
        """(start, stop)."""
        cdef Bounds bounds = self.checked_bounds()
        return bounds.start, bounds.stop

    cdef inline bint moved(self) noexcept:
        return (mm_load(&self.live.revision) != self.known_revision and not self.frozen) or self.locks.ended()

    cdef inline bint is_stale(self) noexcept:
        return self.moved() or (self.known_revision & 1 and not self.is_pausing) \
            or (self.private and not self.is_final) or self.locks.alarm or self.is_superseded()

    cdef inline bint is_superseded(self) noexcept:
        return (self.watched_path is not None
                and mm_change_time(self.locks.directory.fd, self.watched_path) != self.watched_ns)

    @property
    def superseded(self):
        """Whether the file has changed since it was mapped, which on an overlay leaves the map behind."""
        return self.is_superseded()

    @property
    def stale(self):
        """Whether the caller must look at the task's files again before it goes on."""
        return self.is_stale()

    @property
    def initialised(self):
        cdef Bounds bounds
        return self.live.magic == LIVE_MAGIC and self.read_bounds(&bounds)

    @property
    def revision(self):
        return mm_load(&self.live.revision)

    cdef inline int64_t labels_version_now(self) noexcept:
        return (<uint64_t>mm_load(&self.live.counters[0]) + <uint64_t>mm_load(&self.live.counters[1])) & INT64_MAX

    @property
    def labels_version(self):
        return self.labels_version_now()

    cdef inline bint is_whole_now(self) noexcept:
        return self.no_discards_at == self.labels_version_now()

    @property
    def is_whole(self):
        """Whether it is known that no step is discarded."""
        return self.is_whole_now()

    def metadata_counters(self, int kind):
        """Those of a kind of note: of its journals, and of their entries."""
        if not 0 <= kind < ENDS_MARKED // 2:
            raise ValueError("no such kind")
        return mm_load(&self.live.counters[2 * kind]), mm_load(&self.live.counters[2 * kind + 1])

    def add_to_metadata_counters(self, int kind, int journals, int entries):
        self.require_writable()
        self.metadata_counters(kind)
        mm_add(&self.live.counters[2 * kind], journals)
        mm_add(&self.live.counters[2 * kind + 1], entries)

    def is_metadata_committed(self, int kind):
        return self.metadata_counters(kind)[1] == mm_load(&self.live.counters[FOLDED + kind])

    def mark_metadata_committed(self, int kind):
        """It counts an entry too, for the sake of one whose writer died before it could."""
        self.add_to_metadata_counters(kind, 0, 1)
        mm_store(&self.live.counters[FOLDED + kind], self.metadata_counters(kind)[1])

    def request_commit(self):
        """Have the next commit take the task in, though no step has changed."""
        self.require_writable()
        self.touch(self.checked_bounds().stop)

    def state(self):
        """All that a selection depends on: (revision, start, stop, labels, ends marked, values updated)."""
        cdef Bounds bounds = self.checked_bounds()
        return (self.known_revision, bounds.start, bounds.stop, self.labels_version_now(),
                mm_load(&self.live.counters[ENDS_MARKED]), mm_load(&self.live.counters[VALUES_UPDATED]))

    @property
    def capacity(self):
        return mm_load(&self.live.capacity)

    @property
    def touched(self):
        """Whether values that changed in place, or that a commit left unsynced, await a sync."""
        return min(mm_load(&self.live.touched_from), mm_load(&self.live.syncing_from)) != INT64_MAX

    cdef inline float largest_mass_now(self) noexcept:
        cdef float mass = self.live.largest_mass
        return mass if 1 <= mass <= FLT_MAX else 1

    @property
    def largest_mass(self):
        return self.largest_mass_now()

    def raise_largest_mass(self, float mass):
        """For a task that is part of a larger one. An update that races with this may lose its raise."""
        self.require_writable()
        if self.largest_mass_now() < mass <= FLT_MAX:
            self.live.largest_mass = mass

    # The append lock

    cdef int acquire(self, int64_t *word, bint even_if_closing=False) except -1:
        """Take a lock word: 1 if from a dead owner, else 0. The GIL is never awaited with the lock held."""
        cdef int64_t owner, token = self.locks.token
        cdef int spin, _, yields = YIELDS, nap_us = 20
        self.require_writable()
        while True:
            if self.locks.descriptor.fd < 0 or (self.locks.closing and not even_if_closing):
                raise StaleRead
            for spin in range(SPINS):
                owner = mm_load(word)
                if owner == 0 and mm_swap_if(word, 0, token):
                    return 0
                for _ in range(PAUSES_A_SPIN):
                    mm_pause()
            if yields:
                yields -= 1
                with nogil:
                    sched_yield()
                continue
            if owner != 0 and not self.locks.token_lives(owner) and mm_swap_if(word, owner, token):
                return 1
            with nogil:
                usleep(nap_us)
            nap_us = min(2 * nap_us, LONGEST_NAP_US)
            PyErr_CheckSignals()

    cdef inline void unlock(self) noexcept nogil:
        mm_store(&self.live.append_lock, 0)

    cdef inline int require_writable(self) except -1:
        if not self.writable:
            raise RuntimeError("the cursor is mapped read-only")
        return 0

    cdef inline void touch(self, int64_t id) noexcept nogil:
        """Call after changing a mutable value."""
        mm_fence()
        lower(&self.live.touched_from, id)

    # Changes; the caller holds the buffer's metadata lock.

    def reset(self, int64_t start, int64_t stop, int64_t capacity, float largest_mass=1):
        """Set the state that recovery found. No writer may be attached."""
        self.require_writable()
        # In this order, a reader that follows along never sees an impossible state.
        if not 0 <= self.live.floor <= stop:
            mm_store(&self.live.floor, start)
        mm_store(&self.live.stop, stop)
        mm_store(&self.live.floor, start)
        mm_store(&self.live.capacity, capacity)
        self.live.append_lock = self.live.update_lock = 0
        self.live.largest_mass = largest_mass
        # Far enough on that every sum tree is built anew.
        self.live.journal_begun = (self.live.journal_begun & (ID_LIMIT - 1)) + 2 * JOURNAL_ENTRIES
        self.live.journal_ended = self.live.journal_begun
        if self.live.magic != LIVE_MAGIC or min(self.live.touched_from, self.live.syncing_from) < 0:
            self.live.touched_from = self.live.syncing_from = INT64_MAX
            self.live.closed_stop = -1
            self.live.sync_failed = 0
        mm_store(&self.live.revision, (self.live.revision & (ID_LIMIT - 2)) + 2)
        mm_store(&self.live.magic, LIVE_MAGIC)

    def resize(self, int64_t capacity, bint clear):
        cdef Bounds bounds
        self.acquire(&self.live.append_lock, True)
        if self.read_bounds(&bounds):
            mm_store(&self.live.floor, bounds.stop if clear else bounds.start)
            mm_store(&self.live.capacity, capacity)
        self.unlock()

    def begin_change(self):
        """Let running appends finish, and hold off new ones until `end_change`."""
        self.acquire(&self.live.append_lock, True)
        mm_store(&self.live.revision, self.live.revision | 1)
        self.unlock()

    def end_change(self):
        self.require_writable()
        mm_store(&self.live.revision, (self.live.revision | 1) + 1)

    def begin_pause(self):
        """Like `begin_change`, but this cursor may go on appending."""
        self.begin_change()
        self.known_revision, self.is_pausing = mm_load(&self.live.revision), True

    def end_pause(self):
        """The revision is again what it was, so that nobody has to rebuild what it knows of the task."""
        if self.is_pausing:
            self.is_pausing = False
            mm_store(&self.live.revision, self.known_revision - 1)

    def follow(self, int64_t stop):
        """During a change: publish the rows that a commit has taken in already."""
        self.require_writable()
        if mm_load(&self.live.stop) < stop < ID_LIMIT:
            mm_store(&self.live.stop, stop)

    def begin_sync(self, int64_t synced):
        """The lowest id with unsynced values, given that no row from `synced` on has been synced."""
        self.require_writable()
        cdef int64_t seen
        lower(&self.live.syncing_from, synced)
        while True:
            seen = mm_load(&self.live.touched_from)
            lower(&self.live.syncing_from, seen)
            if mm_swap_if(&self.live.touched_from, seen, INT64_MAX):
                return self.live.syncing_from

    def end_sync(self):
        self.require_writable()
        mm_store(&self.live.syncing_from, INT64_MAX)

    @property
    def committed(self):
        """(start, stop) of the last commit: a hint that saves reading the record."""
        return mm_load(&self.live.committed_start), mm_load(&self.live.committed_stop)

    @committed.setter
    def committed(self, bounds):
        self.require_writable()
        self.live.committed_start, self.live.committed_stop = bounds

    @property
    def closed_stop(self):
        """`stop` when a writer last closed the buffer."""
        return self.live.closed_stop

    @closed_stop.setter
    def closed_stop(self, int64_t value):
        self.require_writable()
        self.live.closed_stop = value

    @property
    def home(self):
        """A stamp of the directory in which this state was written. A copy has another."""
        return self.live.home

    @home.setter
    def home(self, int64_t value):
        self.require_writable()
        self.live.home = value

    @property
    def sync_failed(self):
        return self.live.sync_failed != 0

    @sync_failed.setter
    def sync_failed(self, bint value):
        self.require_writable()
        self.live.sync_failed = value
