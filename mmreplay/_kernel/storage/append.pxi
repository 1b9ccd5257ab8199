# Appending steps to a task.
#
# An append first finds the values' bytes and computes their digests, without any lock. It then takes the append lock,
# makes the index rows, writes all rows, publishes `stop`, moves the streams on, and unlocks.
#
# Invariants:
# - No Python code runs between the lock and the unlock, so no signal handler or exception can come between them.
# - An error or a crash before `stop` is published leaves only bytes past `stop`, and forward words that point there.
#   Readers trust a forward word only if the row that it names links back.

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.sequence cimport PySequence_Fast_ITEMS

cdef enum:
    # From this size on, a column's rows are written by system calls, without the GIL.
    BULK_BYTES = 128 << 10
    IDENTITY_BYTES = 16  # The size of a row of `identities`. See "Copied steps" in docs/format.md.

# One call of `append`. Unless a comment says otherwise, each pointer leads to one value for each new row.
cdef struct AppendJob:
    int64_t start  # The id of the first row, which is the task's `stop` when the lock was taken.
    int64_t count
    bint cuts_at_jumps
    # These are arguments of `append`. Each is NULL if it was not given.
    const int64_t *envs
    const uint8_t *jumps
    const uint32_t *source_positions
    const char *identities
    const Fingerprints *encoded  # The argument `fingerprints`, which covers the encoded fields.
    const uint32_t *given_digests  # The argument `digests`.
    void **pack_writes  # It has one value for each array of packs.
    RowSource *sources  # It has one value for each of the appender's columns.
    # These are computed.
    uint32_t *digests
    Link *links
    uint32_t *forward
    float *masses
    uint32_t *mutable_checksums  # It is NULL if the task has none.
    uint32_t *has_done_agents
    Fingerprints *plain  # The fingerprints of the plain fields. See episodes.pxi.


@cython.final
cdef class Appender:
    """Appends steps to a task. It is safe between threads.

    inputs: The fields whose rows are appended as they are given.
    links, forward, amends, identities, priorities, mutable_checksums: The columns of the task's index, which
        docs/format.md describes. The last four may be None.
    flags: For each pair of flags, (the column of terminals, the column of truncations, their `FlagRule`).
    successions: For each plain part of `obs`, (its column, the column of that part of `next_obs`).
    compared_parts: A hash of which parts of `obs` are compared to find jumps. It changes when those parts do.
    cuts_at_jumps: Whether a jump begins a new episode, for writers that do not decide that themselves.
    mapped_from: Rows below this id are written by system calls, which reserve no disk space ahead.
    pack_count: How many of the task's arrays consist of packs.
    is_encoded: Whether some field's values must be encoded first. They then come with their digests.
    backlog_rows: The (least, most) limits on how many evicted rows may await their deletion. Between those limits,
        the number allowed is that of the stored rows. Beyond it, an append raises `Backlog`.
    has_scores: Whether the last of `inputs` is no field, but the scores of a task that has a `keep`.
    timeline: How often the buffer has been rewound. No stream goes on from a step of another timeline.
    """

    cdef Cursor cursor
    cdef InputField root, fields  # The second lacks the scores.
    cdef Column links, forward
    cdef tuple kept_columns  # The fields come first, then links, forward, and the rest of the index.
    cdef void **columns  # The items of that tuple, for use without the GIL.
    cdef Py_ssize_t width, column_count, pack_count  # `width` counts the columns of fields, without the index.
    cdef bint is_encoded
    cdef Column amends, identities, mutable_checksums, priorities
    cdef FlagColumns *flags
    cdef Py_ssize_t flag_count
    cdef bint has_agents  # Whether some agents can be done while the episode goes on.
    cdef ObsColumns *successions
    cdef Py_ssize_t succession_count
    cdef Fingerprints *weights  # For each field: the factors of its CRC in a row's fingerprints.
    cdef uint32_t compared_parts
    cdef bint cuts_at_jumps
    cdef int64_t row_bytes  # The size of one step's rows in the columns of fields.
    cdef int64_t mapped_from, timeline
    cdef int64_t least_backlog, most_backlog
    cdef int64_t prepared_stop  # The id up to which `prepare` has taken the page faults.
    cdef int64_t own_rows  # How many rows this appender has been given since `prepared_stop` was last set.

    def __cinit__(self, tuple inputs, Column links not None, Column forward not None, Column amends,
                  Column identities, Column priorities, list flags not None, list successions not None,
                  uint32_t compared_parts, bint cuts_at_jumps, int64_t mapped_from,
                  Py_ssize_t pack_count, bint is_encoded, tuple backlog_rows, Column mutable_checksums=None,
                  int64_t timeline=0, bint has_scores=False):
        cdef InputField field
        cdef Py_ssize_t i
        index = [each for each in (forward, amends, identities, mutable_checksums, priorities) if each is not None]
        if (links.row_bytes != sizeof(Link) or not forward.mutable
                or any([each.row_bytes != (IDENTITY_BYTES if each is identities else 4) for each in index])):
            raise ValueError("impossible index")
        self.cursor = links.cursor
        self.root = InputField(None, inputs)
        self.fields = InputField(None, inputs[:len(inputs) - has_scores])
        self.links = links
        self.forward = forward
        self.pack_count = pack_count
        self.is_encoded = is_encoded or pack_count > 0
        self.amends = amends
        self.identities = identities
        self.mutable_checksums = mutable_checksums
        self.priorities = priorities
        self.mapped_from, self.timeline = mapped_from, timeline
        self.least_backlog, self.most_backlog = backlog_rows
        leaves = self.root.leaves()
        self.width = len(leaves)
        self.kept_columns = tuple([(<InputField>leaf).column for leaf in leaves]) + (links, *index)
        self.column_count = len(self.kept_columns)
        self.columns = <void **>PySequence_Fast_ITEMS(self.kept_columns)
        for i, field in enumerate(leaves):
            field.index = i
            self.row_bytes += field.column.row_bytes
        self.flags = <FlagColumns *>allocated(calloc(len(flags) + 1, sizeof(FlagColumns)))
        fields = self.kept_columns[:self.width]
        for terminals, truncations, rule in flags:
            self.flags[self.flag_count] = FlagColumns(fields.index(terminals), fields.index(truncations), rule)
            self.flag_count += 1
            self.has_agents |= rule != ANY_ELEMENT
        self.compared_parts = compared_parts
        self.cuts_at_jumps = cuts_at_jumps
        self.successions = <ObsColumns *>allocated(calloc(len(successions) + 1, sizeof(ObsColumns)))
        self.weights = <Fingerprints *>allocated(calloc(self.width + 1, sizeof(Fingerprints)))
        for i, (obs, next_obs) in enumerate(successions):
            if obs.row_bytes // obs.dtype.itemsize != next_obs.row_bytes // next_obs.dtype.itemsize:
                raise ValueError("obs and next_obs differ in size")
            self.successions[i] = ObsColumns(fields.index(obs), fields.index(next_obs))
            # Each part gets its own odd factor, so that swapping the values of two parts changes the fingerprint.
            self.weights[self.successions[i].obs].obs = 2 * i + 1
            self.weights[self.successions[i].next_obs].next_obs = 2 * i + 1
        self.succession_count = len(successions)

    def __dealloc__(self):
        free(self.flags)
        free(self.successions)
        free(self.weights)

    def append(self, Streams streams not None, dict values not None, int64_t count=-1,
               cnp.ndarray envs=None, const uint8_t[::1] jumps=None, tuple pack_writes=(),
               cnp.ndarray digests=None, const uint32_t[::1] source_positions=None,
               const int64_t[:, ::1] identities=None, cnp.ndarray fingerprints=None):
        """Store one step, or `count` steps along a leading axis. Return the id of the first.

        envs: The stream of each row. By default, all rows belong to stream 0.
        jumps: Whether each row must begin an episode.
        pack_writes, digests, fingerprints: What the encoded fields contribute.
        source_positions: For copied steps, each one's position in its episode, with the bit ENDS. A row without a
            predecessor keeps that position, and a row with ENDS ends its episode.
        identities: For copied steps, which original each one is a copy of.

        Return -1, with nothing stored, if the values need converting or encoding, if the cursor is stale, or if a
        reference to a frame is out of reach.
        """
        cdef AppendJob job
        cdef int64_t i, rows = 1 if count < 0 else count
        cdef list keep = []
        if self.cursor.is_stale() or not 0 < rows <= LOW_BITS or len(pack_writes) != self.pack_count:
            return -1
        if self.is_encoded and digests is None:
            return -1
        memset(&job, 0, sizeof(job))
        job.count = rows
        if self.is_encoded:
            job.given_digests = <uint32_t *>values_of(digests, cnp.NPY_UINT32, rows, "each row needs one digest")
            for write in pack_writes:
                if write is None or (<PackWrite?>write).steps != rows:
                    raise ValueError("each row needs its entries")
            job.pack_writes = <void **>PySequence_Fast_ITEMS(pack_writes)
        if envs is not None:
            envs = envs.copy()  # It is checked once and used later, so no other thread may change it.
            job.envs = <int64_t *>values_of(envs, cnp.NPY_INT64, rows, "each row needs one stream")
            for i in range(rows):
                if not 0 <= job.envs[i] < streams.count:
                    raise ValueError("no such stream")
        if jumps is not None:
            if jumps.shape[0] != rows:
                raise ValueError("each row needs one flag")
            job.jumps = &jumps[0]
        if source_positions is not None:
            if source_positions.shape[0] != rows:
                raise ValueError("each row needs one position")
            job.source_positions = &source_positions[0]
        if identities is not None:
            if self.identities is None or identities.shape[0] != rows or 8 * identities.shape[1] != IDENTITY_BYTES:
                raise ValueError("each row needs one identity, and the task an array for them")
            job.identities = <const char *>&identities[0, 0]
        if fingerprints is not None:
            job.encoded = <Fingerprints *>values_of(fingerprints, cnp.NPY_UINT32, 2 * rows,
                                                    "each row needs two fingerprints")
        # Copied steps keep the episodes of their source, so the task's rule does not cut them.
        job.cuts_at_jumps = streams.cuts == CUTS_ALWAYS or (
            streams.cuts == CUTS_AS_THE_TASK and self.cuts_at_jumps and job.source_positions == NULL)
        self.allocate_job(&job)
        try:
            if not self.root.collect(values, count, job.sources, keep):
                return -1
            if rows * self.row_bytes < BULK_BYTES:
                self.digest(&job)
            else:
                with nogil:
                    self.digest(&job)
            self.prepare(rows)
            self.store(&job, streams)
            count_write(rows)
            return job.start
        except StaleRead:
            return -1
        finally:
            free(job.sources)

    def pack(self, dict values not None):
        """Check one step of a task with scores, and store nothing. Return (its values end to end, whether it ends).

        Return None where `append` would return -1.
        """
        cdef Py_ssize_t c, width = self.width - 1
        cdef uint32_t has_done_agents
        cdef list keep = []
        if self.cursor.is_stale() or self.is_encoded or len(self.fields.children) == len(self.root.children):
            return None
        cdef bytes packed = PyBytes_FromStringAndSize(NULL, self.row_bytes - (<Column>self.columns[width]).row_bytes)
        cdef char *out = packed
        cdef RowSource *sources = <RowSource *>allocated(malloc(self.width * sizeof(RowSource)))
        try:
            if not self.fields.collect(values, -1, sources, keep):
                return None
            for c in range(width):
                memcpy(out, sources[c].data, (<Column>self.columns[c]).row_bytes)
                out += (<Column>self.columns[c]).row_bytes
            return packed, ends_episode(self.flags, self.flag_count, self.columns, sources, 0, &has_done_agents)
        finally:
            free(sources)

    cdef inline int allocate_job(self, AppendJob *job) except -1:
        """Allocate the job's arrays in one block, which begins at `job.sources`. Point the index's sources at them."""
        cdef int64_t rows = job.count
        cdef int64_t row_bytes = sizeof(Link) + 5 * sizeof(uint32_t) + sizeof(Fingerprints) + IDENTITY_BYTES
        job.sources = <RowSource *>allocated(malloc(self.column_count * sizeof(RowSource) + rows * row_bytes))
        job.links = <Link *>(job.sources + self.column_count)
        job.digests = <uint32_t *>(job.links + rows)
        job.forward = job.digests + rows
        job.mutable_checksums = NULL if self.mutable_checksums is None else job.forward + rows
        job.masses = <float *>(job.forward + 2 * rows)
        job.has_done_agents = <uint32_t *>(job.masses + rows)
        job.plain = <Fingerprints *>(job.has_done_agents + rows)
        cdef char *zeros = <char *>(job.plain + rows)
        if self.amends is not None or self.identities is not None:
            memset(zeros, 0, IDENTITY_BYTES * rows)

        # The order is that of `self.kept_columns`.
        cdef RowSource *source = job.sources + self.width
        source[0].data = <char *>job.links
        source[1].data = <char *>job.forward
        source += 2
        if self.amends is not None:
            source.data = zeros
            source += 1
        if self.identities is not None:
            source.data = zeros if job.identities == NULL else <char *>job.identities
            source += 1
        if self.mutable_checksums is not None:
            source.data = <char *>job.mutable_checksums
            source += 1
        if self.priorities is not None:
            source.data = <char *>job.masses

    cdef inline void prepare(self, int64_t rows) noexcept:
        """Take the page faults of the next rows before taking the lock, where every other writer would wait for them.

        Each process has its own maps, and so must take its own faults.
        """
        cdef int64_t stop = mm_load(&self.cursor.live.stop)
        cdef int64_t count
        cdef Py_ssize_t c
        self.own_rows += rows
        if stop < self.prepared_stop or not 0 <= stop < ID_LIMIT:
            return
        count = PREPARED_BYTES // (self.row_bytes + sizeof(Link))
        # Only a writer that stores many of the task's steps, a few at a time, gains by this. One that stores few of
        # them would never touch most of these pages.
        if self.own_rows >= 8 and rows < count:
            for c in range(self.column_count):
                (<Column>self.columns[c]).prepare_rows(stop, count)
        self.prepared_stop = stop + count
        self.own_rows = 0

    cdef void digest(self, AppendJob *job) noexcept nogil:
        """Compute all that does not depend on the ids: the digests, the fingerprints, and which rows end an episode."""
        cdef Py_ssize_t c
        cdef int64_t i, row_bytes
        cdef uint32_t crc, factor
        cdef Fingerprints weights
        if job.given_digests == NULL:
            memset(job.digests, 0, 4 * job.count)
        else:
            memcpy(job.digests, job.given_digests, 4 * job.count)
        memset(job.links, 0, sizeof(Link) * job.count)
        memset(job.plain, 0, sizeof(Fingerprints) * job.count)
        for c in range(self.width):
            factor, row_bytes = (<Column>self.columns[c]).factor, (<Column>self.columns[c]).row_bytes
            weights = self.weights[c]
            if weights.obs or weights.next_obs:
                for i in range(job.count):
                    crc = mm_crc(job.sources[c].data + i * row_bytes, row_bytes)
                    job.digests[i] += factor * crc
                    job.plain[i].obs += weights.obs * crc
                    job.plain[i].next_obs += weights.next_obs * crc
            elif factor:
                mm_digest(job.digests, job.sources[c].data, job.count, row_bytes, factor)
        if job.mutable_checksums != NULL:
            digest_mutable(job.mutable_checksums, job.count, self.columns, job.sources, self.width)
        if job.identities != NULL:
            mm_digest(job.digests, job.identities, job.count, IDENTITY_BYTES, 1)
        for i in range(job.count):
            if ends_episode(self.flags, self.flag_count, self.columns, job.sources, i, &job.has_done_agents[i]):
                job.links[i].position_word = ENDS
            if job.source_positions != NULL:
                job.links[i].position_word |= job.source_positions[i] & ENDS

    cdef inline int is_jump(self, AppendJob *job, const Stream *stream, int64_t row, int64_t bounds_start,
                            Fault *fault) noexcept:
        """Return 1 if a row does not go on from its stream's last step, 0 if it does, and -1 for a fault.

        The result is also 0 if there is nothing to compare, such as after the end of an episode. `bounds_start` is the
        start of the stored range.
        """
        cdef int64_t last = stream.pending
        if last >= 0:  # The stream's last step is an earlier row of this append.
            if job.links[last].position_word & ENDS or job.has_done_agents[last]:
                return 0
            if job.encoded != NULL and job.encoded[row].obs != job.encoded[last].next_obs:
                return 1
            if job.plain[row].obs == job.plain[last].next_obs:
                return 0
        else:
            if (stream.over or stream.last_id < 0 or stream.has_done_agents
                    or stream.compared_parts != self.compared_parts):
                return 0
            if job.encoded != NULL and stream.has_encoded_next_obs and job.encoded[row].obs != stream.encoded_next_obs:
                return 1
            # An evicted step cannot be compared. That does no harm, since no window can reach back to it.
            if job.plain[row].obs == stream.plain_next_obs or not bounds_start <= stream.last_id < job.start:
                return 0
        return self.is_jump_by_values(job, stream, row, fault)

    cdef int is_jump_by_values(self, AppendJob *job, const Stream *stream, int64_t row, Fault *fault) noexcept:
        """Answer as `is_jump` does, by comparing the values of the plain fields."""
        cdef Py_ssize_t i, a, b
        cdef const char *expected
        cdef const char *given
        for i in range(self.succession_count):
            a, b = self.successions[i].obs, self.successions[i].next_obs
            if stream.pending >= 0:
                expected = job.sources[b].data + stream.pending * (<Column>self.columns[b]).row_bytes
            else:
                expected = (<Column>self.columns[b]).recent_row(stream.last_id, fault)
                if expected == NULL:
                    return -1
            given = job.sources[a].data + row * (<Column>self.columns[a]).row_bytes
            if not have_same_numbers(<Column>self.columns[a], given, <Column>self.columns[b], expected):
                return 1
        return 0

    cdef inline bint is_bulk(self, AppendJob *job, Py_ssize_t c) noexcept nogil:
        """Return whether the rows of column `c` are written by system calls, and not through a map."""
        return job.start < self.mapped_from or job.count * (<Column>self.columns[c]).row_bytes >= BULK_BYTES

    cdef int store(self, AppendJob *job, Streams streams) except -1:
        """Do the part of an append that holds the lock.

        Raise `Backlog` if too many evicted rows await their deletion. Raise `StaleRead` if the task has changed, or a
        reference to a frame is out of reach.
        """
        cdef Fault fault = Fault(0, NULL, 0)
        cdef Bounds bounds
        cdef Py_ssize_t c
        cdef bint bulk = self.pack_count > 0  # Whether anything is written by system calls.
        cdef int root
        self.cursor.acquire(&self.cursor.live.append_lock)
        if self.cursor.has_changed() or not self.cursor.read_bounds(&bounds) or bounds.stop + job.count >= ID_LIMIT:
            self.cursor.unlock()
            self.cursor.checked_bounds()  # This raises if the cursor is damaged.
            raise StaleRead
        cdef int64_t allowed_backlog = min(max(bounds.stop - bounds.start, self.least_backlog), self.most_backlog)
        if mm_load(&self.cursor.live.committed_start) < bounds.start - allowed_backlog:
            self.cursor.unlock()
            raise Backlog
        job.start = bounds.stop
        streams.follow(self.timeline)
        for c in range(self.pack_count):
            if not (<PackWrite>job.pack_writes[c]).resolve(job.start):
                self.cursor.unlock()
                raise StaleRead
        if self.link(job, streams.each, bounds.start, &fault) == 0:
            for c in range(self.column_count):
                if self.is_bulk(job, c):
                    bulk = True
                elif (<Column>self.columns[c]).append_mapped(job.start, job.count, job.sources[c].data, &fault) < 0:
                    break
        if bulk and fault.code == 0:
            root = self.cursor.locks.directory.enter()
            with nogil:
                for c in range(self.column_count):
                    if self.is_bulk(job, c) and (<Column>self.columns[c]).copy_rows(
                            root, job.start, job.count, <char *>job.sources[c].data, True, job.start, &fault) < 0:
                        break
                for c in range(self.pack_count):
                    if fault.code == 0:
                        (<PackWrite>job.pack_writes[c]).write(root, job.start, False, &fault)
                self.finish(job, streams.each, fault.code == 0)
            self.cursor.locks.directory.leave()
        else:
            self.finish(job, streams.each, fault.code == 0)
        return raise_fault(&fault) if fault.code else 0

    cdef int link(self, AppendJob *job, Stream *streams, int64_t bounds_start, Fault *fault) noexcept:
        """Make the new steps' index rows, and point the streams' last steps at their successors."""
        cdef uint32_t previous = 0, ends, word, open_word = OPEN | self.cursor.locks.owner()
        cdef int64_t i, id, touched = INT64_MAX
        cdef Stream *stream
        cdef Link *link
        cdef int jump
        cdef float mass = self.cursor.largest_mass_now()
        if job.start > 0:
            link = <Link *>self.links.recent_row(job.start - 1, fault)
            if link == NULL:
                return -1
            previous = link.checksum
        for i in range(job.count):
            id = job.start + i
            stream = &streams[job.envs[i] if job.envs != NULL else 0]
            jump = job.jumps != NULL and job.jumps[i]
            if job.cuts_at_jumps and not jump:
                jump = self.is_jump(job, stream, i, bounds_start, fault)
                if jump < 0:
                    return -1
            link = &job.links[i]
            ends = link.position_word  # `digest` has left only the flag ENDS there.
            if stream.pending >= 0:
                link[0] = link_after(&job.links[stream.pending], i - stream.pending, jump)
                job.forward[stream.pending] = link.back
            elif 0 <= stream.last_id < id:
                link[0] = link_after(&stream.last, id - stream.last_id, jump or stream.over)
                if stream.last_id >= bounds_start:
                    word = link.back | (MARKED_END if stream.marked else 0)
                    if self.set_forward_word(stream.last_id, word, fault) < 0:
                        return -1
                    touched = min(touched, stream.last_id)
            else:
                link[0] = Link(0, 0, 0, 0 if job.source_positions == NULL else job.source_positions[i] & LOW_BITS)
            link.position_word |= ends | (CLOSES_APPEND if i == job.count - 1 else 0)
            previous = link.checksum = checksum_of(id, job.digests[i], link, previous)
            if job.mutable_checksums != NULL:
                job.mutable_checksums[i] += link.checksum
            job.forward[i] = open_word
            job.masses[i] = mass
            stream.pending = i
        self.cursor.touch(touched)
        return 0

    cdef inline int set_forward_word(self, int64_t id, uint32_t word, Fault *fault) noexcept:
        """Set the forward word of a published step."""
        if id < self.mapped_from:
            return self.forward.copy_rows(self.forward.directory.fd, id, 1, <char *>&word, True, INT64_MAX, fault)
        cdef uint32_t *address = <uint32_t *>self.forward.row_to_update(id, fault)
        if address == NULL:
            return -1
        address[0] = word
        return 0

    cdef void finish(self, AppendJob *job, Stream *streams, bint written) noexcept nogil:
        """If the rows were `written`, publish them and move the streams on. In any case, release the lock."""
        cdef int64_t i
        cdef Stream *stream
        if written:
            mm_store(&self.cursor.live.stop, job.start + job.count)
        # With a single stream, only the last row matters.
        for i in range(0 if job.envs != NULL else job.count - 1, job.count):
            stream = &streams[job.envs[i] if job.envs != NULL else 0]
            if written:
                stream[0] = Stream(
                    last_id=job.start + i, last=job.links[i], over=job.links[i].position_word & ENDS != 0, marked=False,
                    pending=-1, has_done_agents=job.has_done_agents[i], plain_next_obs=job.plain[i].next_obs,
                    encoded_next_obs=0, has_encoded_next_obs=False, compared_parts=self.compared_parts)
                if job.encoded != NULL:
                    stream.encoded_next_obs = job.encoded[i].next_obs
                    stream.has_encoded_next_obs = True
            stream.pending = -1
        self.cursor.unlock()

    def end(self, Streams streams not None, const uint8_t[::1] where, bint abandon):
        """End the open episodes of the streams that `where` selects, or of all streams if it is None.

        With `abandon`, close the streams instead. Their open episodes are then *cut*: they have not ended, but nothing
        will follow. Return False, with nothing changed, if the cursor is stale.
        """
        cdef Fault fault = Fault(0, NULL, 0)
        cdef Bounds bounds
        cdef Stream *stream
        cdef Py_ssize_t i
        cdef uint32_t word
        if where is not None and where.shape[0] != streams.count:
            raise ValueError("each stream needs one flag")
        if self.cursor.is_stale():
            return False
        try:
            self.cursor.acquire(&self.cursor.live.append_lock)
        except StaleRead:
            return False
        if self.cursor.has_changed() or not self.cursor.read_bounds(&bounds):
            self.cursor.unlock()
            self.cursor.checked_bounds()  # This raises if the cursor is damaged.
            return False
        streams.follow(self.timeline)
        count_write(0)
        for i in range(streams.count):
            stream = &streams.each[i]
            if (where is not None and not where[i]) or (stream.over and not abandon):
                continue
            if bounds.start <= stream.last_id < bounds.stop:
                if abandon:
                    word = MARKED_END if stream.marked else 0
                else:
                    word = MARKED_END | OPEN | self.cursor.locks.owner()
                if self.set_forward_word(stream.last_id, word, &fault) < 0:
                    break
                self.cursor.touch(stream.last_id)
            stream.over = stream.marked = True
            if abandon:
                stream.last_id = -1
        mm_add(&self.cursor.live.counters[ENDS_MARKED], 1)
        self.cursor.unlock()
        if fault.code:
            raise_fault(&fault)
        return True

    def resume(self, Streams streams not None, const int64_t[::1] ids not None,
               const uint32_t[:, ::1] fingerprints=None, const uint8_t[::1] is_erased=None):
        """Have each stream `i` that has no step yet go on from the step `ids[i]`, if that is stored.

        `fingerprints` has those of the steps' encoded fields. A step that has a successor or a living writer cannot be
        resumed: stop at the first such step, and return its index in `ids`. Otherwise return -1.

        A step that `is_erased` has no values, so its successor is not checked for a jump.
        """
        cdef Fault fault = Fault(0, NULL, 0)
        cdef Bounds bounds
        cdef Link *link
        cdef Py_ssize_t i, refused = -1
        cdef uint32_t word = 0
        if ids.shape[0] != streams.count or (is_erased is not None and is_erased.shape[0] != streams.count):
            raise ValueError("each stream needs one id")
        if fingerprints is not None and (fingerprints.shape[0] != streams.count or fingerprints.shape[1] != 2):
            raise ValueError("each stream needs two fingerprints")
        if self.cursor.is_stale():
            raise StaleRead
        self.cursor.acquire(&self.cursor.live.append_lock)
        if self.cursor.has_changed() or not self.cursor.read_bounds(&bounds):
            self.cursor.unlock()
            raise StaleRead
        streams.follow(self.timeline)
        count_write(0)
        for i in range(streams.count):
            if streams.each[i].last_id >= 0 or not bounds.start <= ids[i] < bounds.stop:
                continue
            if self.is_continued(ids[i], bounds.stop, &word, &fault) != 0:
                refused = i
                break
            link = <Link *>self.links.row(ids[i], &fault)
            if link == NULL:
                break
            streams.each[i] = Stream(
                last_id=ids[i], last=link[0], over=(link.position_word & ENDS | word & MARKED_END) != 0,
                marked=word & MARKED_END != 0, pending=-1, has_done_agents=self.has_agents, plain_next_obs=0,
                encoded_next_obs=0, has_encoded_next_obs=False, compared_parts=self.compared_parts)
            if is_erased is not None and is_erased[i]:
                streams.each[i].has_done_agents = True
            if fingerprints is not None:
                streams.each[i].encoded_next_obs = fingerprints[i, 1]
                streams.each[i].has_encoded_next_obs = True
            if self.set_forward_word(ids[i], word & MARKED_END | OPEN | self.cursor.locks.owner(), &fault) < 0:
                break
            self.cursor.touch(ids[i])
        self.cursor.unlock()
        if fault.code:
            raise_fault(&fault)
        return refused

    cdef int is_continued(self, int64_t id, int64_t stop, uint32_t *word, Fault *fault) noexcept:
        """Return 1 if the step has a successor or a living writer, 0 if not, and -1 for a fault.

        The step's forward word is put into `word`.
        """
        cdef char *row = self.forward.row(id, fault)
        if row == NULL:
            return -1
        word[0] = (<uint32_t *>row)[0]
        cdef int64_t distance = word[0] & LOW_BITS
        if word[0] & OPEN:  # The low bits are then an owner number, and no distance.
            return self.cursor.locks.owner_lives(distance)
        if distance == 0 or id + distance >= stop:
            return 0
        row = self.links.row(id + distance, fault)
        return -1 if row == NULL else (<Link *>row).back == distance
