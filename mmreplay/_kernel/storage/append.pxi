# The append: lock, write the rows and their index, publish `stop`, move the streams on, unlock.
#
# No Python code runs between the lock and the unlock, so no signal handler or exception can part them.
# A failure or a death before the publication leaves only bytes past `stop`, and forward words that point
# there. Readers trust a forward word only when the row that it names links back.

from cpython.sequence cimport PySequence_Fast_ITEMS

cdef enum:
    # From this size on, a column's rows are written by system calls, without the GIL.
    BULK_BYTES = 128 << 10
    IDENTITY_BYTES = 16

cdef struct Append:
    int64_t start  # The task's `stop` when the lock was taken.
    int64_t count
    const int64_t *envs  # The stream of each row, or NULL for stream 0.
    const uint8_t *jumps  # Whether each row must start an episode, or NULL.
    const uint32_t *places  # Of steps that are copied: each one's position and ENDS in its source. Or NULL.
    const char *identities  # Of steps that are copied, or NULL.
    Py_ssize_t width
    void **columns  # The fields' columns, then links, forward, and those of the index that the task has.
    Source *sources
    uint32_t *digests
    Link *links
    uint32_t *forward
    float *masses
    uint32_t *mutable_checksums  # NULL if the task has none.
    uint32_t *has_done_agents
    bint cuts_at_jumps
    Fingerprints *plain
    const Fingerprints *encoded  # Or NULL.
    const uint32_t *given_digests  # Of the fields that were encoded beforehand, or NULL.
    void **pack_writes
    Py_ssize_t pack_count


@cython.final
cdef class Appender:
    """Writes steps to a task. Safe between threads.

    `flags` has (the column of terminals, that of truncations, their role). `successions` has (the column of a plain
    part of obs, that of next_obs). The fingerprints of the other parts come with the steps, and
    `compared_parts` is a number for which parts there are of either kind.
    """

    cdef Cursor cursor
    cdef InputField root
    cdef Column links, forward
    cdef tuple columns  # Keeps alive what `column_table` points to.
    cdef void **column_table
    cdef Py_ssize_t width, column_count, pack_count
    cdef bint is_encoded  # Some field's values must be encoded first, and then come with their digests.
    cdef Column amends, identities, mutable_checksums, priorities
    cdef Flag *flags
    cdef Py_ssize_t flag_count
    cdef bint has_agents
    cdef Succession *successions
    cdef Py_ssize_t succession_count
    cdef Fingerprints *weights  # Of each field's CRC in a row's fingerprints.
    cdef uint32_t compared_parts
    cdef bint cuts_at_jumps
    cdef int64_t row_bytes
    cdef int64_t mapped_from  # Rows below this id are written by system calls, which reserve no space.
    # As many evicted rows may await their deletion as the stored range holds, within these limits.
    cdef int64_t least_backlog, most_backlog
    cdef int64_t prepared_stop, own_rows  # How far `prepare` has come, and the rows stored since.

    def __cinit__(self, tuple entries, Column links not None, Column forward not None, Column amends,
                  Column identities, Column priorities, list flags not None, list successions not None,
                  uint32_t compared_parts, bint cuts_at_jumps, int64_t mapped_from,
                  Py_ssize_t pack_count, bint is_encoded, tuple backlog_rows, Column mutable_checksums=None):
        cdef InputField entry
        cdef Py_ssize_t i
        words = [column for column in (forward, amends, mutable_checksums, priorities) if column is not None]
        if (links.row_bytes != sizeof(Link) or any([column.row_bytes != 4 for column in words])
                or not forward.mutable or (identities is not None and identities.row_bytes != IDENTITY_BYTES)):
            raise ValueError("impossible index")
        index = [column for column in (forward, amends, identities, mutable_checksums, priorities) if column is not None]
        self.cursor = links.cursor
        self.root = InputField(None, entries)
        self.links = links
        self.forward = forward
        self.pack_count = pack_count
        self.is_encoded = is_encoded or pack_count > 0
        self.amends = amends
        self.identities = identities
        self.mutable_checksums = mutable_checksums
        self.priorities = priorities
        self.mapped_from = mapped_from
        self.least_backlog, self.most_backlog = backlog_rows
        leaves = self.root.leaves()
        self.width = len(leaves)
        self.columns = tuple([(<InputField>leaf).column for leaf in leaves]) + (links, *index)
        self.column_count = len(self.columns)
        self.column_table = <void **>calloc(self.column_count, sizeof(void *))
        if self.column_table == NULL:
            raise MemoryError
        for i in range(self.column_count):
            self.column_table[i] = <void *>self.columns[i]
        for i, entry in enumerate(leaves):
            entry.index = i
            self.row_bytes += entry.column.row_bytes
        self.flags = <Flag *>calloc(len(flags) + 1, sizeof(Flag))
        if self.flags == NULL:
            raise MemoryError
        fields = self.columns[:self.width]
        for terminals, truncations, role in flags:
            self.flags[self.flag_count] = Flag(fields.index(terminals), fields.index(truncations), role)
            self.flag_count += 1
            self.has_agents |= role != ANY_ELEMENT
        self.compared_parts, self.cuts_at_jumps = compared_parts, cuts_at_jumps
        self.successions = <Succession *>calloc(len(successions) + 1, sizeof(Succession))
        self.weights = <Fingerprints *>calloc(self.width + 1, sizeof(Fingerprints))
        if self.successions == NULL or self.weights == NULL:
            raise MemoryError
        for i, (obs, next_obs) in enumerate(successions):
            if obs.row_bytes // obs.dtype.itemsize != next_obs.row_bytes // next_obs.dtype.itemsize:
                raise ValueError("obs and next_obs differ in size")
            self.successions[i] = Succession(fields.index(obs), fields.index(next_obs))
            self.weights[self.successions[i].obs].obs = 2 * i + 1
            self.weights[self.successions[i].next_obs].next_obs = 2 * i + 1
        self.succession_count = len(successions)

    def __dealloc__(self):
        free(self.column_table)
        free(self.flags)
        free(self.successions)
        free(self.weights)

    def append(self, Streams streams not None, dict values not None, int64_t count=-1,
               cnp.ndarray envs=None, const uint8_t[::1] jumps=None, tuple pack_writes=(),
               cnp.ndarray digests=None, const uint32_t[::1] places=None, const int64_t[:, ::1] identities=None,
               cnp.ndarray fingerprints=None):
        """Store one step, or `count` along a leading axis. Returns the first id.

        A copy gives `places`: a row without a predecessor keeps that position, and a row with ENDS ends its episode.

        Returns -1, with nothing stored, if the values need converting or encoding, if the cursor is stale,
        or if a reference to a frame is out of reach.
        """
        cdef Append job
        cdef int64_t i, rows = 1 if count < 0 else count
        cdef list keep = []
        cdef char *zeros = NULL
        if self.cursor.is_stale() or not 0 < rows <= LOW_BITS or len(pack_writes) != self.pack_count:
            return -1
        if self.is_encoded and digests is None:
            return -1
        job.pack_count = self.pack_count
        job.given_digests = NULL
        if self.is_encoded:
            if digests.dtype != np.uint32 or cnp.PyArray_SIZE(digests) != rows or not cnp.PyArray_ISCARRAY_RO(digests):
                raise ValueError("each row needs one digest")
            for write in pack_writes:
                if write is None or (<PackWrite?>write).steps != rows:
                    raise ValueError("each row needs its entries")
            job.given_digests = <uint32_t *>cnp.PyArray_DATA(digests)
            job.pack_writes = <void **>PySequence_Fast_ITEMS(pack_writes)
        job.count = rows
        job.width = self.width
        job.columns = self.column_table
        job.envs = NULL
        job.jumps = NULL
        if envs is not None:
            envs = envs.copy()  # Checked once, used later: nobody else may reach it.
            job.envs = id_values(envs)
            if cnp.PyArray_SIZE(envs) != rows:
                raise ValueError("each row needs one stream")
            for i in range(rows):
                if not 0 <= job.envs[i] < streams.count:
                    raise ValueError("no such stream")
        if jumps is not None:
            if jumps.shape[0] != rows:
                raise ValueError("each row needs one flag")
            job.jumps = &jumps[0]
        job.places = NULL
        job.identities = NULL
        if places is not None:
            if places.shape[0] != rows:
                raise ValueError("each row needs one place")
            job.places = &places[0]
        if identities is not None:
            if self.identities is None or identities.shape[0] != rows or 8 * identities.shape[1] != IDENTITY_BYTES:
                raise ValueError("each row needs one identity, and the task an array for them")
            job.identities = <const char *>&identities[0, 0]
        job.encoded = NULL
        if fingerprints is not None:
            if (fingerprints.dtype != np.uint32 or cnp.PyArray_SIZE(fingerprints) != 2 * rows
                    or not cnp.PyArray_ISCARRAY_RO(fingerprints)):
                raise ValueError("each row needs two fingerprints")
            job.encoded = <const Fingerprints *>cnp.PyArray_DATA(fingerprints)
        # A copy keeps its source's episodes.
        job.cuts_at_jumps = streams.cuts == CUTS_ALWAYS or (
            streams.cuts == CUTS_AS_THE_TASK and self.cuts_at_jumps and job.places == NULL)
        job.sources = <Source *>malloc(
            self.column_count * sizeof(Source) + rows * (sizeof(Link) + 20 + sizeof(Fingerprints) + IDENTITY_BYTES))
        if job.sources == NULL:
            raise MemoryError
        try:
            job.links = <Link *>(job.sources + self.column_count)
            job.digests = <uint32_t *>(job.links + rows)
            job.forward = job.digests + rows
            job.sources[self.width].data = <char *>job.links
            job.sources[self.width + 1].data = <char *>job.forward
            job.mutable_checksums = NULL
            if self.mutable_checksums is not None:
                job.mutable_checksums = job.forward + rows
                job.sources[self.column_count - 1 - (self.priorities is not None)].data = <char *>job.mutable_checksums
            job.masses = <float *>(job.forward + 2 * rows)
            job.has_done_agents = <uint32_t *>(job.masses + rows)
            job.plain = <Fingerprints *>(job.has_done_agents + rows)
            if self.amends is not None or self.identities is not None:
                zeros = <char *>memset(job.plain + rows, 0, IDENTITY_BYTES * rows)
            if self.amends is not None:
                job.sources[self.width + 2].data = zeros
            if self.identities is not None:
                job.sources[self.width + 2 + (self.amends is not None)].data = (
                    zeros if job.identities == NULL else <char *>job.identities)
            if self.priorities is not None:
                job.sources[self.column_count - 1].data = <char *>job.masses
            if not self.root.collect(values, count, job.sources, keep):
                return -1
            if rows * self.row_bytes < BULK_BYTES:
                self.digest(&job)
            else:
                with nogil:
                    self.digest(&job)
            streams.ready()
            self.prepare(rows)
            self.store(&job, streams)
            return job.start
        except StaleRead:
            return -1
        finally:
            free(job.sources)

    cdef inline void prepare(self, int64_t rows) noexcept:
        """Each process takes its own page faults. Under the lock, every other writer would wait for them."""
        cdef int64_t stop = mm_load(&self.cursor.live.stop)
        cdef int64_t count
        cdef Py_ssize_t c
        self.own_rows += rows
        if stop < self.prepared_stop or not 0 <= stop < ID_LIMIT:
            return
        count = PREPARED_BYTES // (self.row_bytes + sizeof(Link))
        # One that stores few of the task's steps would not meet most of these pages.
        if self.own_rows >= 8 and rows < count:
            for c in range(self.column_count):
                (<Column>self.column_table[c]).prepare_rows(stop, count)
        self.prepared_stop, self.own_rows = stop + count, 0

    cdef void digest(self, Append *job) noexcept nogil:
        """All that can be worked out before the ids are known."""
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
        for c in range(job.width):
            factor, row_bytes = (<Column>job.columns[c]).factor, (<Column>job.columns[c]).row_bytes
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
            digest_mutable(job.mutable_checksums, job.count, job.columns, job.sources, job.width)
        if job.identities != NULL:
            mm_digest(job.digests, job.identities, job.count, IDENTITY_BYTES, 1)
        for i in range(job.count):
            if ends_episode(self.flags, self.flag_count, job.columns, job.sources, i, &job.has_done_agents[i]):
                job.links[i].place = ENDS
            if job.places != NULL:
                job.links[i].place |= job.places[i] & ENDS

    cdef inline int is_jump(self, Append *job, const Stream *stream, int64_t row, int64_t bounds_start,
                            Fault *fault) noexcept:
        """1 if a row does not go on from its stream's last step, 0 if it does, -1 for a fault."""
        cdef int64_t last = stream.pending
        if last >= 0:
            if job.links[last].place & ENDS or job.has_done_agents[last]:
                return 0
            if job.encoded != NULL and job.encoded[row].obs != job.encoded[last].next_obs:
                return 1
            if job.plain[row].obs == job.plain[last].next_obs:
                return 0
        else:
            if stream.over or stream.last_id < 0 or stream.has_done_agents or stream.compared_parts != self.compared_parts:
                return 0
            if job.encoded != NULL and stream.has_encoded_next_obs and job.encoded[row].obs != stream.encoded_next_obs:
                return 1
            # Nothing joins an evicted step, and its episode is not whole any more.
            if job.plain[row].obs == stream.plain_next_obs or not bounds_start <= stream.last_id < job.start:
                return 0
        return self.numbers_jump(job, stream, row, fault)

    cdef int numbers_jump(self, Append *job, const Stream *stream, int64_t row, Fault *fault) noexcept:
        """Like `is_jump`, by the values of the plain fields."""
        cdef Py_ssize_t i, a, b
        cdef const char *expected
        for i in range(self.succession_count):
            a, b = self.successions[i].obs, self.successions[i].next_obs
            if stream.pending >= 0:
                expected = job.sources[b].data + stream.pending * (<Column>job.columns[b]).row_bytes
            else:
                expected = (<Column>job.columns[b]).recent_row(stream.last_id, fault)
                if expected == NULL:
                    return -1
            if not same_numbers(<Column>job.columns[a], job.sources[a].data + row * (<Column>job.columns[a]).row_bytes,
                                <Column>job.columns[b], expected):
                return 1
        return 0

    cdef inline bint is_bulk(self, Append *job, Py_ssize_t c) noexcept nogil:
        return job.start < self.mapped_from or job.count * (<Column>job.columns[c]).row_bytes >= BULK_BYTES

    cdef int store(self, Append *job, Streams streams) except -1:
        cdef Fault fault = Fault(0, NULL, 0)
        cdef Bounds bounds
        cdef Py_ssize_t c
        cdef bint bulk = job.pack_count > 0
        cdef int root
        self.cursor.acquire(&self.cursor.live.append_lock)
        if self.cursor.moved() or not self.cursor.read_bounds(&bounds) or bounds.stop + job.count >= ID_LIMIT:
            self.cursor.unlock()
            self.cursor.checked_bounds()
            raise StaleRead
        if mm_load(&self.cursor.live.committed_start) < bounds.start - min(
                max(bounds.stop - bounds.start, self.least_backlog), self.most_backlog):
            self.cursor.unlock()
            raise Backlog
        job.start = bounds.stop
        for c in range(job.pack_count):
            if not (<PackWrite>job.pack_writes[c]).resolve(job.start):
                self.cursor.unlock()
                raise StaleRead
        if self.link(job, streams.each, bounds.start, &fault) == 0:
            for c in range(self.column_count):
                if self.is_bulk(job, c):
                    bulk = True
                elif (<Column>job.columns[c]).append_mapped(job.start, job.count, job.sources[c].data, &fault) < 0:
                    break
        if bulk and fault.code == 0:
            root = self.cursor.locks.directory.enter()
            with nogil:
                for c in range(self.column_count):
                    if self.is_bulk(job, c) and (<Column>job.columns[c]).copy_rows(
                            root, job.start, job.count, <char *>job.sources[c].data, True, job.start, &fault) < 0:
                        break
                for c in range(job.pack_count):
                    if fault.code == 0:
                        (<PackWrite>job.pack_writes[c]).write(root, job.start, False, &fault)
                self.finish(job, streams.each, fault.code == 0)
            self.cursor.locks.directory.leave()
        else:
            self.finish(job, streams.each, fault.code == 0)
        return raise_fault(&fault) if fault.code else 0

    cdef int link(self, Append *job, Stream *streams, int64_t bounds_start, Fault *fault) noexcept:
        """Make the index rows, and point the streams' last steps at their successors."""
        cdef uint32_t previous = 0, ends, open_word = OPEN | self.cursor.locks.owner()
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
            ends = link.place
            if stream.pending >= 0:
                link[0] = link_after(&job.links[stream.pending], i - stream.pending, jump)
                job.forward[stream.pending] = link.back
            elif 0 <= stream.last_id < id:
                link[0] = link_after(&stream.last, id - stream.last_id, jump or stream.over)
                if stream.last_id >= bounds_start:
                    if self.point(stream.last_id, link.back | (MARKED_END if stream.marked else 0), fault) < 0:
                        return -1
                    touched = min(touched, stream.last_id)
            else:
                link[0] = Link(0, 0, 0, 0 if job.places == NULL else job.places[i] & LOW_BITS)
            link.place |= ends | (CLOSES_APPEND if i == job.count - 1 else 0)
            previous = link.checksum = checksum_of(id, job.digests[i], link, previous)
            if job.mutable_checksums != NULL:
                job.mutable_checksums[i] += link.checksum
            job.forward[i] = open_word
            job.masses[i] = mass
            stream.pending = i
        self.cursor.touch(touched)
        return 0

    cdef inline int point(self, int64_t id, uint32_t word, Fault *fault) noexcept:
        """Set the forward word of a published step."""
        if id < self.mapped_from:
            return self.forward.copy_rows(self.forward.directory.fd, id, 1, <char *>&word, True, INT64_MAX, fault)
        cdef uint32_t *address = <uint32_t *>self.forward.row_to_update(id, fault)
        if address == NULL:
            return -1
        address[0] = word
        return 0

    cdef void finish(self, Append *job, Stream *streams, bint written) noexcept nogil:
        cdef int64_t i
        cdef Stream *stream
        if written:
            mm_store(&self.cursor.live.stop, job.start + job.count)
        for i in range(0 if job.envs != NULL else job.count - 1, job.count):
            stream = &streams[job.envs[i] if job.envs != NULL else 0]
            if written:
                stream[0] = Stream(job.start + i, job.links[i], job.links[i].place & ENDS != 0, False, -1,
                                   job.has_done_agents[i], job.plain[i].next_obs, 0, False, self.compared_parts)
                if job.encoded != NULL:
                    stream.encoded_next_obs, stream.has_encoded_next_obs = job.encoded[i].next_obs, True
            stream.pending = -1
        self.cursor.unlock()

    def end(self, Streams streams not None, const uint8_t[::1] where, bint abandon):
        """End the open episodes of the streams in `where` (None: all), or abandon them, leaving them cut.

        Returns False, with nothing changed, if the cursor is stale.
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
        streams.ready()
        try:
            self.cursor.acquire(&self.cursor.live.append_lock)
        except StaleRead:
            return False
        if self.cursor.moved() or not self.cursor.read_bounds(&bounds):
            self.cursor.unlock()
            self.cursor.checked_bounds()
            return False
        for i in range(streams.count):
            stream = &streams.each[i]
            if (where is not None and not where[i]) or (stream.over and not abandon):
                continue
            if bounds.start <= stream.last_id < bounds.stop:
                word = (MARKED_END if stream.marked else 0) if abandon else MARKED_END | OPEN | self.cursor.locks.owner()
                if self.point(stream.last_id, word, &fault) < 0:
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
               const uint32_t[:, ::1] fingerprints=None):
        """Have new streams go on from stored steps; an id that is not in the stored range is skipped.

        Returns the index of a step that has a successor or a living writer, or -1. Raises StaleRead if stale.
        """
        cdef Fault fault = Fault(0, NULL, 0)
        cdef Bounds bounds
        cdef Link *link
        cdef Py_ssize_t i, refused = -1
        cdef uint32_t word = 0
        if ids.shape[0] != streams.count:
            raise ValueError("each stream needs one id")
        if fingerprints is not None and (fingerprints.shape[0] != streams.count or fingerprints.shape[1] != 2):
            raise ValueError("each stream needs two fingerprints")
        if self.cursor.is_stale():
            raise StaleRead
        streams.ready()
        self.cursor.acquire(&self.cursor.live.append_lock)
        if self.cursor.moved() or not self.cursor.read_bounds(&bounds):
            self.cursor.unlock()
            raise StaleRead
        for i in range(streams.count):
            if streams.each[i].last_id >= 0 or not bounds.start <= ids[i] < bounds.stop:
                continue
            if self.is_continued(ids[i], bounds.stop, &word, &fault) != 0:
                refused = i
                break
            link = <Link *>self.links.row(ids[i], &fault)
            if link == NULL:
                break
            streams.each[i] = Stream(ids[i], link[0], (link.place & ENDS | word & MARKED_END) != 0,
                                     word & MARKED_END != 0, -1, self.has_agents, 0, 0, False, self.compared_parts)
            if fingerprints is not None:
                streams.each[i].encoded_next_obs = fingerprints[i, 1]
                streams.each[i].has_encoded_next_obs = True
            if self.point(ids[i], word & MARKED_END | OPEN | self.cursor.locks.owner(), &fault) < 0:
                break
            self.cursor.touch(ids[i])
        self.cursor.unlock()
        if fault.code:
            raise_fault(&fault)
        return refused

    cdef int is_continued(self, int64_t id, int64_t stop, uint32_t *word, Fault *fault) noexcept:
        """1 if the step's stream goes on or may, 0 if not, -1 for a fault. It gives the step's forward word."""
        cdef char *row = self.forward.row(id, fault)
        if row == NULL:
            return -1
        word[0] = (<uint32_t *>row)[0]
        cdef int64_t distance = word[0] & LOW_BITS
        if word[0] & OPEN:
            return self.cursor.locks.owner_lives(distance)
        if distance == 0 or id + distance >= stop:
            return 0
        row = self.links.row(id + distance, fault)
        return -1 if row == NULL else (<Link *>row).back == distance
