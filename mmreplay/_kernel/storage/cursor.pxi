# The live cursor: a small file with a task's stored range and counters, which every process maps.
#
# Invariants:
# - Rows below `stop` are complete. An append publishes `stop` last, with a release store.
# - The stored range begins at `start`, which is max(floor, stop - capacity) and never falls.
# - `stop`, `floor` and `capacity` change only under the append lock, or while `revision` is odd.
# - `revision` is odd while the task's fields or existence are being changed. No append runs then.
# - A rewind *abandons* the file, and puts another in its place. So no map ever sees the stored range fall.
#
# The append lock and the update lock are words that hold 0 or their owner's token (see lock_file.pxi). Taking one
# costs no system call. A waiter asks the lock file whether the owner lives, and takes the lock from an owner that has
# died. For the append lock that needs no repair, since whatever the dead writer left unfinished lies past `stop`.

cdef enum:
    CHANGED_BLOCKS = 8192  # The size of the ring `changed_blocks`.
    # Indexes into `counters`, which tell other processes that something has changed. The first six counters are two
    # for each kind of metadata, beginning with the labels. `_engine/live/metadata_reader.py` explains those.
    ENDS_MARKED = 6  # It rises when a writer ends or abandons episodes.
    VALUES_UPDATED = 7  # It rises when values change in place.
    METADATA_COMMITTED = 8  # From here on, for each kind of metadata: its count of entries when it was last committed.
    COUNTERS = 11

# The layout of the file.
cdef struct CursorState:
    int64_t magic
    int64_t stop
    int64_t floor  # No id below it is stored, whatever the capacity.
    int64_t capacity
    int64_t revision
    int64_t append_lock
    int64_t touched_from  # The lowest id whose mutable values have changed since a commit last looked.
    int64_t syncing_from  # The lowest id that the commit under way must sync. It outlasts a committer that is killed.
    # The two above are INT64_MAX if there is no such id. Properties of `Cursor` explain the next five.
    int64_t committed_start
    int64_t committed_stop
    int64_t closed_stop
    int64_t home
    int64_t sync_failed
    float largest_mass  # New steps get this value in the column of priorities.
    int64_t abandoned_from  # Once the cursor is abandoned: the first id that the rewind may give out again.
    int64_t chunks_replaced
    int64_t[COUNTERS] counters
    int64_t offers
    int64_t[4] padding  # Appends, counters and updates keep out of each other's cache lines.
    int64_t update_lock
    # A ring of the blocks whose priorities were updated. See priorities.pxi.
    int64_t changes_begun  # How many blocks have been put into the ring.
    int64_t changes_ended  # How many of those have their new priorities written.
    uint32_t[CHANGED_BLOCKS] changed_blocks

cdef enum:
    LIVE_BYTES = 4096 + 4 * CHANGED_BLOCKS  # The size of the file.
    # A waiter for a lock first spins, then yields its core, and then sleeps.
    SPINS = 64
    PAUSES_A_SPIN = 4  # A waiter pauses between its looks, since each takes the lock's cache line from the owner.
    YIELDS = 4  # The owner may be waiting for this very core.
    LONGEST_NAP_US = 1000

cdef int64_t LIVE_MAGIC = 0x31_65_76_69_6c_2d_6d_6d  # "mm-live1"
cdef int64_t ID_LIMIT = <int64_t>1 << 62  # All ids lie below it, so the sum of two cannot overflow.

cdef int64_t ABANDONED = ID_LIMIT - 1  # The revision of an abandoned cursor. It is odd, so the cursor stays stale.

CURSOR_BYTES = LIVE_BYTES


cdef struct Bounds:
    int64_t start
    int64_t stop


cdef inline void lower_to(int64_t *word, int64_t value) noexcept nogil:
    """Lower a shared word to `value`, atomically, unless it is as low already."""
    cdef int64_t seen = mm_load(word)
    while value < seen and not mm_swap_if(word, seen, value):
        seen = mm_load(word)


@cython.final
@cython.no_gc_clear
cdef class Cursor:
    """One handle's map of a task's live cursor. It is safe between threads.

    Without a `name`, the cursor is *private*: its state lies in this process's memory alone.

    A `watched` cursor asks the file system at each call whether it is `superseded`. A reader needs that on an overlay
    file system, where a writer gets a copy of the file, and older maps do not show its changes.
    """

    cdef CursorState *live
    cdef readonly LockFile locks
    cdef str name
    cdef bint writable
    cdef bint private
    cdef public bint is_final  # A private cursor is always stale, unless this says that its task cannot change.
    cdef readonly int cold_batches  # How many more batches count as cold. See cold_reads.pxi.
    cdef public int64_t known_revision  # The revision at which the caller read the task's record.
    cdef public int64_t no_discards_at  # A `labels_version` at which no step was discarded, or -1.
    cdef bytes watched_name
    cdef const char *watched_path  # The bytes of that name, for use without the GIL, or NULL.
    cdef int64_t watched_ns  # The watched file's change time when the watch began.
    cdef bint is_pausing  # Whether this cursor holds off the appends of all others. It may still append itself.
    cdef readonly bint frozen  # Whether `freeze` has made this cursor.
    cdef Cursor source  # A frozen cursor shares the map of this one.
    cdef Bounds frozen_bounds

    def __init__(self, LockFile locks not None, str name, bint writable, bint watched=False):
        cdef int code = 0, fd
        cdef void *address = MAP_FAILED
        cdef bytes path
        if self.live != NULL:
            raise ValueError("the cursor is mapped already")
        self.locks = locks
        self.name = name
        self.cold_batches = 1  # The first batch finds out whether the rows are in memory.
        self.no_discards_at = -1
        self.private = name is None
        self.writable = writable or self.private
        if self.private:
            address = mmap(NULL, LIVE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
            code = errno
        else:
            path = os.fsencode(name)
            if watched:
                self.watch(name)
            fd = open_sized(locks.directory.fd, path, O_RDWR if writable else O_RDONLY, LIVE_BYTES, &code)
            if fd >= 0:
                address = mmap(NULL, LIVE_BYTES, PROT_READ | (PROT_WRITE if writable else 0), MAP_SHARED, fd, 0)
                code = errno
                close(fd)
        if address == MAP_FAILED:
            raise locks.directory.failure(code, name)
        self.live = <CursorState *>address
        self.known_revision = mm_load(&self.live.revision)

    def __dealloc__(self):
        if self.live != NULL and not self.frozen:
            munmap(self.live, LIVE_BYTES)

    def watch(self, str name not None):
        """Count as `superseded` once the file of that name is changed, created or replaced."""
        self.watched_name = os.fsencode(name)
        self.watched_path = self.watched_name
        self.watched_ns = mm_change_time(self.locks.directory.fd, self.watched_path)

    def freeze(self):
        """Return a read-only cursor whose stored range stays as it is now."""
        cdef Cursor frozen = Cursor.__new__(Cursor)
        frozen.frozen = True
        frozen.no_discards_at = -1
        frozen.source = self
        frozen.live, frozen.locks, frozen.name = self.live, self.locks, self.name
        frozen.private, frozen.cold_batches = self.private, self.cold_batches
        frozen.known_revision = self.known_revision
        if self.private:
            frozen.watched_path, frozen.watched_ns = self.watched_path, self.watched_ns
        frozen.frozen_bounds = self.checked_bounds()
        return frozen

    def detach(self):
        """Wait for this handle's last append, and then unmap the file. The caller lets no further append begin."""
        cdef CursorState last
        while self.locks.token and mm_load(&self.live.append_lock) == self.locks.token:
            with nogil:
                usleep(100)
        # Other threads may still hold the address. So a private copy of the state takes the place of the map.
        last = self.live[0]
        if mmap(self.live, LIVE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED:
            self.live[0] = last

    # Reading

    cdef inline bint read_bounds(self, Bounds *bounds) noexcept nogil:
        """Read the stored range, or a frozen cursor's own. Return False if the state is impossible."""
        if self.frozen:
            bounds[0] = self.frozen_bounds
            return True
        return self.read_live_bounds(bounds)

    cdef inline bint read_live_bounds(self, Bounds *bounds) noexcept nogil:
        """Read the present stored range, even through a frozen cursor. Return False if the state is impossible."""
        cdef int64_t capacity, floor
        cdef int attempt
        # The floor is read last, since `resize` raises it first. After a `clear`, it can lie above the `stop` that
        # was read just before. The loop then reads again.
        for attempt in range(1000):
            bounds.stop = mm_load(&self.live.stop)
            capacity = mm_load(&self.live.capacity)
            floor = mm_load(&self.live.floor)
            if 0 <= floor <= bounds.stop < ID_LIMIT and capacity > 0:
                bounds.start = max(floor, bounds.stop - capacity)
                return True
        return False

    cdef Bounds checked_bounds(self) except *:
        """Return the stored range, or raise `DamagedError` if the state is impossible."""
        cdef Bounds bounds
        if not self.read_bounds(&bounds):
            raise DamagedError(
                f"{self.locks.directory.path}/{self.name} holds an impossible cursor; "
                "close the buffer in every process and open it again"
            )
        return bounds

    def bounds(self):
        """Return the stored range as (start, stop)."""
        cdef Bounds bounds = self.checked_bounds()
        return bounds.start, bounds.stop

    cdef inline bint has_changed(self) noexcept:
        """Return whether the task has been changed since `known_revision`, or the handle has ended."""
        return (mm_load(&self.live.revision) != self.known_revision and not self.frozen) or self.locks.has_ended()

    cdef inline int require_unchanged(self) except -1:
        if self.has_changed():
            raise StaleRead

    def raise_if_changed(self):
        """Raise `StaleRead` if the task has been changed since `known_revision`."""
        self.require_unchanged()

    cdef inline bint is_stale(self) noexcept:
        """Return whether the caller must read the task's files again. An odd revision means a change is under way."""
        return (self.has_changed() or (self.known_revision & 1 and not self.is_pausing)
                or (self.private and not self.is_final) or self.locks.alarm or self.is_superseded())

    cdef inline bint is_superseded(self) noexcept nogil:
        return (self.watched_path != NULL
                and mm_change_time(self.locks.directory.fd, self.watched_path) != self.watched_ns)

    cdef inline bint is_abandoned(self) noexcept nogil:
        """Return whether a rewind has put other files under the task's names. A private cursor must `watch` for it."""
        return self.is_superseded() if self.private else mm_load(&self.live.revision) == ABANDONED

    @property
    def abandoned_from(self):
        """None, or if a rewind has abandoned this cursor, the first id that may be given out again."""
        return mm_load(&self.live.abandoned_from) if self.is_abandoned() else None

    @property
    def superseded(self):
        """Whether a watched file has changed since it was mapped. On an overlay, the map then shows the old file."""
        return self.is_superseded()

    @property
    def stale(self):
        """Whether the caller must read the task's files again before it goes on."""
        return self.is_stale()

    @property
    def initialised(self):
        """Whether the file has been through `reset`, and holds a possible state."""
        cdef Bounds bounds
        return self.live.magic == LIVE_MAGIC and self.read_bounds(&bounds)

    @property
    def revision(self):
        return mm_load(&self.live.revision)

    cdef inline int64_t labels_version_now(self) noexcept:
        return (<uint64_t>mm_load(&self.live.counters[0]) + <uint64_t>mm_load(&self.live.counters[1])) & INT64_MAX

    @property
    def labels_version(self):
        """A number that changes whenever the task's labels do, which include its discards."""
        return self.labels_version_now()

    cdef inline bint has_no_discards_now(self) noexcept:
        return self.no_discards_at == self.labels_version_now()

    @property
    def has_no_discards(self):
        """Whether it is known that no step is discarded."""
        return self.has_no_discards_now()

    def metadata_counters(self, int kind):
        """Return the two counters of a kind of metadata: that of its journals, and that of their entries."""
        if not 0 <= kind < ENDS_MARKED // 2:
            raise ValueError("no such kind")
        return mm_load(&self.live.counters[2 * kind]), mm_load(&self.live.counters[2 * kind + 1])

    def add_to_metadata_counters(self, int kind, int journals, int entries):
        """Add `journals` and `entries` to the two counters that `metadata_counters` returns."""
        self.require_writable()
        self.metadata_counters(kind)  # This checks `kind`.
        mm_add(&self.live.counters[2 * kind], journals)
        mm_add(&self.live.counters[2 * kind + 1], entries)

    def is_metadata_committed(self, int kind):
        """Return whether that kind of metadata has had no new entry since it was last committed."""
        return self.metadata_counters(kind)[1] == mm_load(&self.live.counters[METADATA_COMMITTED + kind])

    def mark_metadata_committed(self, int kind):
        """Record that a kind of metadata has been committed.

        One more entry is counted too, in case a writer has died between writing an entry and counting it.
        """
        self.add_to_metadata_counters(kind, 0, 1)
        mm_store(&self.live.counters[METADATA_COMMITTED + kind], self.metadata_counters(kind)[1])

    def request_commit(self):
        """Have the next commit include the task, although no step has changed."""
        self.require_writable()
        self.touch(self.checked_bounds().stop)

    def state(self):
        """Return all that a selection depends on.

        That is the revision, `start`, `stop`, `labels_version`, and the counters of marked ends and of updates.
        """
        cdef Bounds bounds = self.checked_bounds()
        return (self.known_revision, bounds.start, bounds.stop, self.labels_version_now(),
                mm_load(&self.live.counters[ENDS_MARKED]), mm_load(&self.live.counters[VALUES_UPDATED]))

    @property
    def priority_changes(self):
        """A value that changes whenever an update of priorities begins or ends."""
        return mm_load(&self.live.changes_begun), mm_load(&self.live.changes_ended)

    @property
    def capacity(self):
        return mm_load(&self.live.capacity)

    @property
    def touched(self):
        """Whether some values await a sync, because they changed in place or a commit left them unsynced."""
        return min(mm_load(&self.live.touched_from), mm_load(&self.live.syncing_from)) != INT64_MAX

    cdef inline float largest_mass_now(self) noexcept:
        cdef float mass = self.live.largest_mass
        return mass if 1 <= mass <= FLT_MAX else 1

    @property
    def largest_mass(self):
        """The largest `priority ** alpha` that a step has had, and at least 1."""
        return self.largest_mass_now()

    def raise_largest_mass(self, float mass):
        """Raise `largest_mass` to another shard's `mass`. If an update raises it meanwhile, that may be lost."""
        self.require_writable()
        if self.largest_mass_now() < mass <= FLT_MAX:
            self.live.largest_mass = mass

    @property
    def offers(self):
        """How many episodes or steps have been offered to a task that has a `keep`."""
        return mm_load(&self.live.offers) & (ID_LIMIT - 1)

    @offers.setter
    def offers(self, int64_t count):
        self.require_writable()
        mm_store(&self.live.offers, count)

    def number_offers(self, int64_t count):
        """Count that many more offers, and return the number of the first. No other process gets the same numbers."""
        self.require_writable()
        cdef int64_t seen = mm_load(&self.live.offers)
        while not mm_swap_if(&self.live.offers, seen, <uint64_t>seen + count):
            seen = mm_load(&self.live.offers)
        self.touch(mm_load(&self.live.stop))  # The next commit stores the count.
        return seen & (ID_LIMIT - 1)

    @property
    def chunks_replaced(self):
        """A number that rises when a chunk is replaced. The old file takes up space until nobody has it mapped."""
        return mm_load(&self.live.chunks_replaced)

    def count_replaced_chunk(self):
        self.require_writable()
        mm_add(&self.live.chunks_replaced, 1)

    # The locks

    cdef int acquire(self, int64_t *word, bint even_if_closing=False) except -1:
        """Take the append lock or the update lock. Return 1 if it was taken from a dead owner, and else 0.

        Raise `StaleRead` if the handle is closed, or without `even_if_closing` if it is being closed. The GIL is
        released while waiting, but not between taking the lock and returning.
        """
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

    cdef bint acquire_by(self, int64_t *word, int64_t deadline_ns) noexcept nogil:
        """Take a lock as `acquire` does, but give up at the deadline. Return whether it was taken."""
        cdef int64_t owner
        cdef int spin
        while self.writable and self.locks.token:
            for spin in range(SPINS):
                owner = mm_load(word)
                if owner == 0 and mm_swap_if(word, 0, self.locks.token):
                    return True
                mm_pause()
            if owner != 0 and not self.locks.token_lives(owner) and mm_swap_if(word, owner, self.locks.token):
                return True
            if mm_now_ns() > deadline_ns:
                break
            sched_yield()
        return False

    def hold_updates(self, double patience_s):
        """Hold off updates of values and priorities until `release_updates`.

        Return False, with nothing held, if a running update takes longer than `patience_s` or the cursor is read-only.
        """
        cdef bint is_held = self.acquire_by(&self.live.update_lock, 0)
        if not is_held:
            with nogil:
                is_held = self.acquire_by(&self.live.update_lock, mm_now_ns() + <int64_t>(1e9 * patience_s))
        return is_held

    def release_updates(self):
        self.require_writable()
        mm_store(&self.live.update_lock, 0)

    cdef inline void unlock(self) noexcept nogil:
        """Release the append lock."""
        mm_store(&self.live.append_lock, 0)

    cdef inline int require_writable(self) except -1:
        if not self.writable:
            raise RuntimeError("the cursor is mapped read-only")

    cdef inline void touch(self, int64_t id) noexcept nogil:
        """Tell the next commit to sync the mutable values from `id` on. Call it after changing such a value.

        An `id` of INT64_MAX means that nothing has changed.
        """
        mm_fence()
        lower_to(&self.live.touched_from, id)

    # Changes. The caller holds the buffer's metadata lock.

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
        # The count jumps so far that every process builds its sum tree anew.
        self.live.changes_begun = (self.live.changes_begun & (ID_LIMIT - 1)) + 2 * CHANGED_BLOCKS
        self.live.changes_ended = self.live.changes_begun
        if self.live.magic != LIVE_MAGIC or min(self.live.touched_from, self.live.syncing_from) < 0:
            self.live.touched_from = self.live.syncing_from = INT64_MAX
            self.live.closed_stop = -1
            self.live.sync_failed = 0
        # The revision moves on to the next even number. The mask also brings a damaged one back into range.
        mm_store(&self.live.revision, (self.live.revision & (ID_LIMIT // 2 - 2)) + 2)
        mm_store(&self.live.magic, LIVE_MAGIC)

    def resize(self, int64_t capacity, bint clear):
        """Set the capacity, and with `clear` evict every step. Evicted steps do not come back."""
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

    def abandon(self, int64_t from_id):
        """Make every map of this file stale for good. The ids from `from_id` on may be given out again."""
        self.require_writable()
        mm_store(&self.live.abandoned_from, from_id)
        mm_store(&self.live.revision, ABANDONED)

    def begin_pause(self):
        """Hold off appends as `begin_change` does, except those that go through this cursor."""
        self.begin_change()
        self.known_revision = mm_load(&self.live.revision)
        self.is_pausing = True

    def end_pause(self):
        """Put the revision back to what it was, so that nobody has to rebuild what it knows of the task."""
        if self.is_pausing:
            self.is_pausing = False
            mm_store(&self.live.revision, self.known_revision - 1)

    def raise_stop(self, int64_t stop):
        """Raise `stop`, to publish rows that the task's record has already. Call it only during a change."""
        self.require_writable()
        if mm_load(&self.live.stop) < stop < ID_LIMIT:
            mm_store(&self.live.stop, stop)

    def raise_floor(self, int64_t floor):
        """Evict the steps below an id. Call it only during a change."""
        self.require_writable()
        if mm_load(&self.live.floor) < floor <= mm_load(&self.live.stop):
            mm_store(&self.live.floor, floor)

    def begin_sync(self, int64_t synced):
        """Begin a commit, and return the lowest id whose values it must sync.

        The rows from `synced` on have never been synced. Earlier ones count if they have changed in place.
        """
        self.require_writable()
        cdef int64_t seen
        lower_to(&self.live.syncing_from, synced)
        while True:
            seen = mm_load(&self.live.touched_from)
            lower_to(&self.live.syncing_from, seen)
            if mm_swap_if(&self.live.touched_from, seen, INT64_MAX):
                return self.live.syncing_from

    def end_sync(self):
        """End the commit that `begin_sync` began, once its values are durable."""
        self.require_writable()
        mm_store(&self.live.syncing_from, INT64_MAX)

    @property
    def committed(self):
        """The (start, stop) of the last commit. It is a hint that saves reading the record."""
        return mm_load(&self.live.committed_start), mm_load(&self.live.committed_stop)

    @committed.setter
    def committed(self, bounds):
        self.require_writable()
        self.live.committed_start, self.live.committed_stop = bounds

    @property
    def closed_stop(self):
        """The value of `stop` when a writer last closed the buffer, or -1."""
        return self.live.closed_stop

    @closed_stop.setter
    def closed_stop(self, int64_t value):
        self.require_writable()
        self.live.closed_stop = value

    @property
    def home(self):
        """A number that identifies the directory in which this state was written.

        Recovery compares it with that of the present directory, to tell whether the buffer is a copy.
        """
        return self.live.home

    @home.setter
    def home(self, int64_t value):
        self.require_writable()
        self.live.home = value

    @property
    def sync_failed(self):
        """Whether a commit has failed to sync. The next one then writes the unsynced rows again before it syncs."""
        return self.live.sync_failed != 0

    @sync_failed.setter
    def sync_failed(self, bint value):
        self.require_writable()
        self.live.sync_failed = value
