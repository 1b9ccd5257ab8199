# Where an append ends one episode and begins the next: the flags, jumps, and the state of a writer's streams.

# Flags. `_schema/flags.py` has the rule by which `terminals` and `truncations` end an episode.

cdef enum:
    # How a pair of flags ends the episode. These are the values of `FlagRule` in `_schema/flags.py`.
    ANY_ELEMENT, AGENTS, EVERY_ELEMENT

cdef struct FlagColumns:
    # The positions of the two columns among the appender's. If there is only one flag, both are its column.
    Py_ssize_t terminals
    Py_ssize_t truncations
    int rule

cdef struct AgentCount:
    int64_t done  # How many agents have their `terminals` or `truncations` set.
    int64_t count


cdef inline int float_type_of(int64_t size) noexcept nogil:
    if size == 4:
        return cnp.NPY_FLOAT
    return cnp.NPY_DOUBLE if size == 8 else cnp.NPY_FLOAT16


cdef bint is_set(Column column, const char *row, int64_t bytes) noexcept nogil:
    """Return whether any element in those bytes of a flag is a number other than zero. NaN does not count."""
    cdef int64_t i, size = column.float_bytes
    cdef double value
    if size == 0:
        for i in range(bytes):
            if row[i]:
                return True
        return False
    for i in range(bytes // size):
        value = number_at(row, i, float_type_of(size), size)
        if value < 0 or value > 0:
            return True
    return False


cdef inline int64_t count_set(Column column, const char *row) noexcept nogil:
    cdef int64_t i, count = 0
    for i in range(column.row_bytes // column.item_bytes):
        count += is_set(column, row + i * column.item_bytes, column.item_bytes)
    return count


cdef void count_agents(Column one, const char *ones, Column other, const char *others,
                       AgentCount *agents) noexcept nogil:
    """Add to `agents` how many agents a pair of flags stands for, and how many of them are done.

    `ones` is a row of the column `one`, and `others` a row of `other`. Each element of the longer row is an agent.
    """
    cdef int64_t i, count = one.row_bytes // one.item_bytes, other_count = other.row_bytes // other.item_bytes
    if count < other_count:
        count_agents(other, others, one, ones, agents)
        return
    agents.count += count
    if count > other_count:  # The shorter row ends all agents if all its elements are set, and otherwise none.
        agents.done += count if count_set(other, others) == other_count else count_set(one, ones)
        return
    for i in range(count):
        agents.done += (is_set(one, ones + i * one.item_bytes, one.item_bytes)
                        or is_set(other, others + i * other.item_bytes, other.item_bytes))


cdef inline bint ends_episode(const FlagColumns *flags, Py_ssize_t flag_count, void **columns, const RowSource *sources,
                              int64_t row, uint32_t *has_done_agents) noexcept nogil:
    """Return whether the flags of a new row end its episode. Set `has_done_agents` if any agent is done."""
    # `agents` counts over all pairs with the rule AGENTS. `whole` counts one pair with another rule.
    cdef AgentCount agents = AgentCount(0, 0), whole
    cdef Py_ssize_t i, a, b
    cdef const char *ones
    cdef const char *others
    cdef bint ends = False
    has_done_agents[0] = False
    for i in range(flag_count):
        a, b = flags[i].terminals, flags[i].truncations
        ones = sources[a].data + row * (<Column>columns[a]).row_bytes
        others = sources[b].data + row * (<Column>columns[b]).row_bytes
        if flags[i].rule == AGENTS:
            count_agents(<Column>columns[a], ones, <Column>columns[b], others, &agents)
        elif (is_set(<Column>columns[a], ones, (<Column>columns[a]).row_bytes)
              or is_set(<Column>columns[b], others, (<Column>columns[b]).row_bytes)):
            whole = AgentCount(0, 0)
            count_agents(<Column>columns[a], ones, <Column>columns[b], others, &whole)
            ends |= whole.done == whole.count or flags[i].rule == ANY_ELEMENT
            has_done_agents[0] = True
    has_done_agents[0] |= agents.done > 0
    return ends or 0 < agents.count == agents.done


# Jumps. A jump is a step whose `obs` is not the `next_obs` of the step before it in its stream.
#
# Each row has a fingerprint of its `obs` and one of its `next_obs`, made of the CRCs that its digest needs
# anyway. Equal fingerprints mean that there is no jump. Where they differ, plain fields are compared number by
# number, since the same numbers can have other bytes: in another dtype, as -0.0, or as another NaN. A *plain* field is
# stored as it is given. The others are *encoded*, and have fingerprints of their own, which the caller computes.

cdef enum:
    # Whether a writer cuts its episodes at jumps. These are the values of `CutAtJumps` in `_schema/jumps.py`.
    CUTS_AS_THE_TASK, CUTS_ALWAYS, CUTS_NEVER

cdef struct Fingerprints:
    uint32_t obs
    uint32_t next_obs

cdef struct ObsColumns:
    # The positions, among the appender's columns, of one part of `obs` and of the same part of `next_obs`.
    Py_ssize_t obs
    Py_ssize_t next_obs


cdef inline double part_at(Column column, const char *row, Py_ssize_t i, Py_ssize_t part) noexcept nogil:
    """Return the real part of element `i` of a row, or its imaginary part if `part` is 1."""
    if cnp.PyTypeNum_ISCOMPLEX(column.dtype.type_num):
        return number_at(row, 2 * i + part, float_type_of(column.float_bytes), column.float_bytes)
    return 0 if part else number_at(row, i, column.dtype.type_num, column.item_bytes)


cdef bint have_same_numbers(Column one, const char *ones, Column other, const char *others) noexcept nogil:
    """Return whether two rows hold the same numbers. If their dtypes differ, allow for the narrower one's rounding."""
    cdef Py_ssize_t i, part
    cdef bint is_complex = cnp.PyTypeNum_ISCOMPLEX(one.dtype.type_num) or cnp.PyTypeNum_ISCOMPLEX(other.dtype.type_num)
    cdef double a, b, tolerance = 0
    if one.dtype.type_num == other.dtype.type_num:
        if memcmp(ones, others, one.row_bytes) == 0:
            return True
        if not one.float_bytes:  # Only floats can have other bytes for the same number.
            return False
    elif one.float_bytes == 2 or other.float_bytes == 2:
        tolerance = 1.0 / (1 << 10)  # The epsilon of float16.
    elif one.float_bytes == 4 or other.float_bytes == 4:
        tolerance = 1.0 / (1 << 23)  # The epsilon of float32.
    for part in range(2 if is_complex else 1):
        for i in range(one.row_bytes // one.item_bytes):
            a = part_at(one, ones, i, part)
            b = part_at(other, others, i, part)
            # Two NaNs count as the same. Adding 2**-14 allows for numbers too small for the narrower dtype's precision.
            if a != b and (a == a or b == b) and not fabs(a - b) <= tolerance * (min(fabs(a), fabs(b)) + 1.0 / (1 << 14)):
                return False
    return True


# Streams. A writer remembers the last step of each of its streams, to link the next one to it.

cdef struct Stream:
    int64_t last_id  # It is -1 before the first step.
    Link last
    bint over  # Whether the next step starts an episode.
    bint marked  # Whether `end_episode` was called after the last step.
    int64_t pending  # The stream's newest row in the append under way, or -1.
    # The rest describes the last step.
    bint has_done_agents  # If some agents were done, the next observation may differ without being a jump.
    uint32_t plain_next_obs, encoded_next_obs  # The fingerprints of the plain and the encoded parts of `next_obs`.
    bint has_encoded_next_obs  # Whether the second fingerprint is known.
    uint32_t compared_parts  # The appender's `compared_parts` then. If that has changed, the step is not compared.


@cython.final
cdef class Streams:
    """The state of a writer's `count` streams, one for each environment.

    They start afresh in a forked child, and after a rewind. `cuts` says whether the writer begins a new episode at a jump.
    """

    cdef Stream *each
    cdef Py_ssize_t count
    cdef uint64_t lineage
    cdef int64_t timeline  # The timeline that the streams' steps belong to. See `Appender`.
    cdef int cuts

    def __cinit__(self, Py_ssize_t count, int cuts=CUTS_AS_THE_TASK):
        self.each = <Stream *>allocated(calloc(count, sizeof(Stream)) if count > 0 else NULL)
        self.count = count
        self.cuts = cuts
        self.forget()

    def __dealloc__(self):
        free(self.each)

    cdef void forget(self) noexcept:
        cdef Py_ssize_t i
        self.lineage = process_lineage
        for i in range(self.count):
            memset(&self.each[i], 0, sizeof(Stream))
            self.each[i].last_id = self.each[i].pending = -1
            self.each[i].over = True

    def last_ids(self, timeline=None):
        """Return the id of each stream's newest step, or -1 where it has none, or none in the given timeline."""
        if self.lineage != process_lineage or (timeline is not None and <int64_t>timeline != self.timeline):
            return np.full(self.count, -1, np.int64)
        return np.array([self.each[i].last_id for i in range(self.count)], np.int64)

    cdef inline void follow(self, int64_t timeline) noexcept:
        """Forget the streams if a fork or a rewind has come since they were last used. It needs the append lock."""
        if self.lineage != process_lineage or self.timeline != timeline:
            self.forget()
            self.timeline = timeline


cdef inline Link link_after(const Link *last, int64_t distance, bint over) noexcept nogil:
    """Return the link of a step that comes `distance` ids after its stream's last, without its checksum and flags.

    With `over`, the step begins an episode. So it does if a number would not fit into the link.
    """
    if distance > LOW_BITS:
        return Link(0, 0, 0, 0)
    cdef uint32_t position = last.position_word & LOW_BITS
    if over or last.position_word & ENDS or position == LOW_BITS or last.first + distance > UINT32_MAX:
        return Link(0, distance, 0, 0)
    return Link(0, distance, last.first + distance, position + 1)
