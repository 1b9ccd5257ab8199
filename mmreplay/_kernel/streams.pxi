# What a writer remembers of its streams between appends, and how a step is linked to the one before it.

cdef struct Stream:
    int64_t last_id  # -1 before its first step.
    Link last
    bint over  # Its next step starts an episode.
    bint marked  # By `end_episode`.
    int64_t pending  # Its newest row in the append under way, or -1.
    # Of its last step:
    bint has_done_agents  # Their observations need not go on.
    uint32_t plain_next_obs, encoded_next_obs  # The fingerprints of these parts.
    bint has_encoded_next_obs  # Whether the latter is known.
    uint32_t compared_parts  # Which parts the task had then. A field that was added later has a placeholder.


@cython.final
cdef class Streams:
    """Where the open episodes of some environments stand. A forked child starts them afresh."""

    cdef Stream *each
    cdef readonly Py_ssize_t count
    cdef uint64_t lineage
    cdef int cuts

    def __cinit__(self, Py_ssize_t count, int cuts=CUTS_AS_THE_TASK):
        self.each = <Stream *>calloc(count, sizeof(Stream)) if count > 0 else NULL
        if self.each == NULL:
            raise MemoryError
        self.count = count
        self.cuts = cuts
        self.forget()

    def __dealloc__(self):
        free(self.each)

    cdef void forget(self) noexcept:
        cdef Py_ssize_t i
        self.lineage = process_lineage
        for i in range(self.count):
            self.each[i] = Stream(-1, Link(0, 0, 0, 0), True, False, -1, False, 0, 0, False, 0)

    def last_ids(self):
        """Each stream's newest step, or -1."""
        self.ready()
        return np.array([self.each[i].last_id for i in range(self.count)], np.int64)

    cdef inline void ready(self) noexcept:
        if self.lineage != process_lineage:
            self.forget()


cdef inline Link link_after(const Link *last, int64_t distance, bint over) noexcept nogil:
    """The link of a step that comes `distance` ids after its stream's last. Overflow cuts the episode."""
    if distance > LOW_BITS:
        return Link(0, 0, 0, 0)
    if over or last.place & ENDS or last.place & LOW_BITS == LOW_BITS or last.first + distance > UINT32_MAX:
        return Link(0, distance, 0, 0)
    return Link(0, distance, last.first + distance, (last.place & LOW_BITS) + 1)
