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
