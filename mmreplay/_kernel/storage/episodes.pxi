# Reading a step's flags: whether they end its episode. `_schema/flags.py` has the rule.

cdef enum:
    # What a pair of flags stands for: `Role` in `_schema/flags.py`.
    ANY_ELEMENT, AGENTS, EVERY_ELEMENT

cdef struct Flag:
    # The columns of its `terminals` and its `truncations`. If there is only one, both are that.
    Py_ssize_t terminals
    Py_ssize_t truncations
    int role

cdef struct Tally:
    int64_t done
    int64_t count


cdef bint is_set(Column column, const char *row, int64_t bytes) noexcept nogil:
    """Whether any element in those bytes is a number other than zero. NaN is not."""
    cdef int64_t i, size = column.sign_every
    cdef double value
    if size == 0:
        for i in range(bytes):
            if row[i]:
                return True
        return False
    for i in range(bytes // size):
        value = number_at(row, i, cnp.NPY_FLOAT if size == 4 else cnp.NPY_DOUBLE if size == 8 else cnp.NPY_FLOAT16, size)
        if value < 0 or value > 0:
            return True
    return False


cdef inline int64_t count_set(Column column, const char *row) noexcept nogil:
    cdef int64_t i, count = 0
    for i in range(column.row_bytes // column.item_bytes):
        count += is_set(column, row + i * column.item_bytes, column.item_bytes)
    return count


cdef void tally(Column one, const char *ones, Column other, const char *others, Tally *agents) noexcept nogil:
    """Add the agents that a pair of flags stands for, and those of them that are done."""
    cdef int64_t i, count = one.row_bytes // one.item_bytes, other_count = other.row_bytes // other.item_bytes
    if count < other_count:
        tally(other, others, one, ones, agents)
        return
    agents.count += count
    if count > other_count:  # The shorter one speaks for all.
        agents.done += count if count_set(other, others) == other_count else count_set(one, ones)
        return
    for i in range(count):
        agents.done += (is_set(one, ones + i * one.item_bytes, one.item_bytes)
                        or is_set(other, others + i * other.item_bytes, other.item_bytes))


cdef inline bint ends_episode(const Flag *flags, Py_ssize_t flag_count, void **columns, const Source *sources,
                              int64_t row, uint32_t *has_done_agents) noexcept nogil:
    """It also tells whether some agents are done, if not all."""
    cdef Tally agents = Tally(0, 0), whole
    cdef Py_ssize_t i, a, b
    cdef const char *ones
    cdef const char *others
    cdef bint ends = False
    has_done_agents[0] = False
    for i in range(flag_count):
        a, b = flags[i].terminals, flags[i].truncations
        ones = sources[a].data + row * (<Column>columns[a]).row_bytes
        others = sources[b].data + row * (<Column>columns[b]).row_bytes
        if flags[i].role == AGENTS:
            tally(<Column>columns[a], ones, <Column>columns[b], others, &agents)
        elif (is_set(<Column>columns[a], ones, (<Column>columns[a]).row_bytes)
              or is_set(<Column>columns[b], others, (<Column>columns[b]).row_bytes)):
            whole = Tally(0, 0)
            tally(<Column>columns[a], ones, <Column>columns[b], others, &whole)
            ends |= whole.done == whole.count or flags[i].role == ANY_ELEMENT
            has_done_agents[0] = True
    has_done_agents[0] |= agents.done > 0
    return ends or 0 < agents.count == agents.done


# Noticing a step whose observation is not the one that its stream's last step led to.
#
# Each row has a fingerprint of its `obs` and one of its `next_obs`, made of the CRCs that its digest needs
# anyway. Equal fingerprints mean that there is no jump. Where they differ, plain fields are compared number by
# number, since the same numbers can have other bytes: in another dtype, as -0.0, or as another NaN.

cdef enum:
    # Whether some streams' episodes are cut at jumps: `Cuts` in `_schema/jumps.py`.
    CUTS_AS_THE_TASK, CUTS_ALWAYS, CUTS_NEVER

cdef struct Fingerprints:
    uint32_t obs
    uint32_t next_obs

cdef struct Succession:
    # The columns of one part of `obs`, and of that part of `next_obs`.
    Py_ssize_t obs
    Py_ssize_t next_obs


cdef bint same_numbers(Column one, const char *ones, Column other, const char *others) noexcept nogil:
    """Where two dtypes differ, the numbers may differ by the rounding of the narrower one."""
    cdef Py_ssize_t i
    cdef double a, b, tolerance = 0
    if one.dtype.type_num == other.dtype.type_num:
        if memcmp(ones, others, one.row_bytes) == 0:
            return True
        if one.sign_every != one.item_bytes:  # Only real floats have two forms of a number.
            return False
    elif one.sign_every == 2 or other.sign_every == 2:
        tolerance = 1.0 / (1 << 10)
    elif one.sign_every == 4 or other.sign_every == 4:
        tolerance = 1.0 / (1 << 23)
    for i in range(one.row_bytes // one.item_bytes):
        a = number_at(ones, i, one.dtype.type_num, one.item_bytes)
        b = number_at(others, i, other.dtype.type_num, other.item_bytes)
        # The second term is for numbers that are too small for the narrower dtype's full precision.
        if a != b and (a == a or b == b) and not fabs(a - b) <= tolerance * (min(fabs(a), fabs(b)) + 1.0 / (1 << 14)):
            return False
    return True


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
    cdef Py_ssize_t count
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
