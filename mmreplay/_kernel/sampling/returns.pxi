# N-step returns: discounted sums of the rewards over the next steps of an episode.
#
# Most windows are *plain*, which here means that each reward is one number, the ids are evenly spaced, and the rows lie
# in one mapped chunk of each column. A first pass does those windows, on several threads if the batch is large. A
# second pass follows the others step by step.

cdef enum:
    PIECE_WINDOWS = 256  # A thread takes this many windows at a time.

cdef struct ReturnsJob:
    const int64_t *ids
    Py_ssize_t count
    int64_t n
    int64_t stop  # The task's `stop` when the call began.
    double gamma
    MapTable links
    MapTable rewards
    MapTable terminals
    void *terminals_column  # It is NULL if the task has none.
    int type_number  # This and `item_bytes` describe the rewards.
    int64_t item_bytes
    int64_t *last  # The last id of each window, or -1 if the window is left to the second pass.
    char *sums
    char *discounts


cdef inline void store_real(char *array, Py_ssize_t i, double value, int type_number) noexcept nogil:
    """Store a value at index `i` of a result. That is float64 if the rewards' `type_number` is, and else float32."""
    if type_number == cnp.NPY_DOUBLE:
        (<double *>array)[i] = value
    else:
        (<float *>array)[i] = <float>value


cdef inline int64_t plain_return(const ReturnsJob *job, Py_ssize_t i) noexcept nogil:
    """Compute the return of window `i`, and return its last id. Return -1 if the window is not plain."""
    cdef int64_t k = 1, id = job.ids[i]
    cdef const Link *link = <Link *>row_in(&job.links, id)
    cdef const char *row = row_in(&job.rewards, id)
    if link == NULL or row == NULL or id >= job.stop:
        return -1
    cdef int64_t stride = max(link.back, 1)
    cdef int64_t end = min((id | (job.links.row_mask & job.rewards.row_mask)) + 1, job.stop)
    cdef double weight = job.gamma, total = 0
    total += number_at(row, 0, job.type_number, job.item_bytes)  # As in the second pass, -0.0 becomes 0.0.
    while k < job.n and not link.position_word & ENDS:
        if id + stride >= end or link[stride].back != stride or not link[stride].first:
            return -1
        link += stride
        row += stride * job.item_bytes
        id += stride
        total += weight * number_at(row, 0, job.type_number, job.item_bytes)
        weight *= job.gamma
        k += 1
    if job.terminals_column != NULL and link.position_word & ENDS:
        row = row_in(&job.terminals, id)
        if row == NULL:
            return -1
        if is_set(<Column>job.terminals_column, row, job.terminals.row_bytes):
            weight = 0
    store_real(job.sums, i, total, job.type_number)
    store_real(job.discounts, i, weight, job.type_number)
    return id


cdef inline void prefetch_window(const ReturnsJob *job, int64_t id) noexcept nogil:
    cdef const char *link = row_in(&job.links, id)
    mm_prefetch(row_in(&job.rewards, id))
    if link != NULL:
        mm_prefetch(link)
        mm_prefetch(link + min(job.n - 1, 4) * sizeof(Link))


cdef void plain_returns(void *shared, int64_t piece) noexcept nogil:
    """Do the first pass for one piece of the batch. Several threads may run this at once."""
    cdef ReturnsJob job = (<ReturnsJob *>shared)[0]
    cdef Py_ssize_t i, first = piece * PIECE_WINDOWS, last = min(first + PIECE_WINDOWS, job.count)
    for i in range(first, min(first + PREFETCH_ROWS, last)):
        prefetch_window(&job, job.ids[i])
    for i in range(first, last):
        if i + PREFETCH_ROWS < last:
            prefetch_window(&job, job.ids[i + PREFETCH_ROWS])
        job.last[i] = plain_return(&job, i)


cdef int share_plain_returns(ReturnsJob *job, Column links, Column rewards, Column terminals, int threads) except -1:
    """Do the first pass, without the GIL and on several threads if that is worth it."""
    cdef int64_t pieces = (job.count + PIECE_WINDOWS - 1) // PIECE_WINDOWS
    if threads == 1 or not (is_worth_pinning(links, job.count) and is_worth_pinning(rewards, job.count)):
        job.links, job.rewards, job.terminals = table_of(links), table_of(rewards), table_of(terminals)
        mm_share(plain_returns, job, pieces, 1)
        return 0
    job.links.buckets = job.rewards.buckets = job.terminals.buckets = NULL
    try:
        pin_table(links, &job.links)
        pin_table(rewards, &job.rewards)
        pin_table(terminals, &job.terminals)
        with nogil:
            mm_share(plain_returns, job, pieces, threads)
    finally:
        unpin_table(&job.links)
        unpin_table(&job.rewards)
        unpin_table(&job.terminals)
    return 0


cdef int follow_return(ReturnsJob *job, Py_ssize_t i, Links index, Column rewards, double *totals) except -1:
    """Compute the return of window `i`, plain or not. Return False if the window is still being written.

    `totals` has room for the elements of one reward.
    """
    cdef int64_t j, id, stride, _, k = 0, width = rewards.row_bytes // job.item_bytes
    cdef double weight = 1
    cdef const char *row
    cdef int outcome = GOES_ON
    cdef Step step
    index.load_stored(job.ids[i], &step)
    memset(totals, 0, width * sizeof(double))
    while outcome == GOES_ON:
        # Add up this step, and those that follow it at its stride.
        id, stride = step.id, max(step.link.back, 1)
        for _ in range(1 + index.run(&step, job.n - k - 1, False)):
            row = rewards.row_or_raise(id)
            for j in range(width):
                totals[j] += weight * number_at(row, j, job.type_number, job.item_bytes)
            weight *= job.gamma
            id += stride
            k += 1
        outcome = ENDED if k >= job.n else index.advance(&step, False)
    if job.terminals_column != NULL and step.link.position_word & ENDS:
        row = (<Column>job.terminals_column).row_or_raise(step.id)
        if is_set(<Column>job.terminals_column, row, (<Column>job.terminals_column).row_bytes):
            weight = 0
    job.last[i] = step.id
    store_real(job.discounts, i, weight, job.type_number)
    for j in range(width):
        store_real(job.sums, i * width + j, totals[j], job.type_number)
    return outcome != WRITING


def n_step_returns(Links index not None, cnp.ndarray ids, int64_t n, double gamma, Column rewards not None,
                   Column terminals):
    """Return (last ids, sums, discounts) for the windows of up to `n` steps from each id.

    Return None if a window is still being written. A discount is `gamma` to the power of the window's length, or 0 if
    the window ends in a terminal step. Sums and discounts are float32, unless the rewards are float64.
    """
    cdef ReturnsJob job
    job.ids, job.count, job.n, job.gamma = id_values(ids), cnp.PyArray_SIZE(ids), n, gamma
    job.type_number, job.item_bytes = rewards.dtype.type_num, rewards.item_bytes
    job.terminals_column = NULL if terminals is None else <void *>terminals
    if cnp.PyTypeNum_ISCOMPLEX(job.type_number):
        raise ValueError("the rewards must be real")
    cdef int result_type = cnp.NPY_DOUBLE if job.type_number == cnp.NPY_DOUBLE else cnp.NPY_FLOAT
    cdef cnp.ndarray last = new_vector(job.count, cnp.NPY_INT64)
    cdef cnp.ndarray sums = new_rows((job.count,), rewards.shape, result_type)
    cdef cnp.ndarray discounts = new_rows((job.count,), (1,) * len(rewards.shape), result_type)
    cdef cnp.ndarray totals = new_vector(rewards.row_bytes // job.item_bytes, cnp.NPY_DOUBLE)
    job.last, job.sums, job.discounts = id_values(last), cnp.PyArray_BYTES(sums), cnp.PyArray_BYTES(discounts)
    cdef int threads = threads_for(job.count * 3 * MISS_BYTES)  # A window costs about three cache misses.
    cdef Py_ssize_t i
    index.begin()
    announce_rows(index.links, job.ids, job.count)
    announce_rows(rewards, job.ids, job.count)
    job.stop = index.bounds.stop
    if rewards.row_bytes == job.item_bytes:
        # Without terminals, the rewards stand in for them, so that there is a table to pin. It is never read.
        share_plain_returns(&job, index.links, rewards, rewards if terminals is None else terminals, threads)
        index.begin()  # Other threads may have used the index meanwhile.
    else:
        memset(job.last, 0xff, job.count * sizeof(int64_t))  # All are -1.
    for i in range(job.count):
        if i + PREFETCH_ROWS < job.count and job.last[i + PREFETCH_ROWS] < 0:
            rewards.prefetch(job.ids[i + PREFETCH_ROWS])
            index.links.prefetch(job.ids[i + PREFETCH_ROWS])
        if job.last[i] < 0 and not follow_return(&job, i, index, rewards, <double *>cnp.PyArray_DATA(totals)):
            return None
    return last, sums, discounts
