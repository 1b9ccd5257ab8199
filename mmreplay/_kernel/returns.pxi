# Discounted sums over the next steps of an episode.

cdef inline double half_to_double(uint16_t bits) noexcept:
    cdef int exponent = (bits >> 10) & 31, fraction = bits & 1023
    cdef double size = (NAN if fraction else INFINITY) if exponent == 31 else ldexp(
        fraction + (1024 if exponent else 0), max(exponent, 1) - 25
    )
    return -size if bits >> 15 else size


cdef inline double number_at(const char *row, Py_ssize_t i, int type_number, int64_t item_bytes) noexcept:
    cdef uint64_t whole = 0
    if type_number == cnp.NPY_FLOAT:
        return (<const float *>row)[i]
    if type_number == cnp.NPY_DOUBLE:
        return (<const double *>row)[i]
    if cnp.PyTypeNum_ISFLOAT(type_number):
        return half_to_double((<const uint16_t *>row)[i])
    memcpy(&whole, row + i * item_bytes, item_bytes)
    if cnp.PyTypeNum_ISSIGNED(type_number):
        return <int64_t>(whole << (64 - 8 * item_bytes)) >> (64 - 8 * item_bytes)
    return whole


def n_step_returns(Links index not None, cnp.ndarray ids, int64_t n, double gamma, Column rewards not None,
                   Column terminals):
    """(last ids, sums, discounts) over up to `n` steps from each; None if a window is still being written.

    Sums and discounts are float32, unless the rewards are float64.
    """
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i, j, count = cnp.PyArray_SIZE(ids)
    cdef int type_number = rewards.dtype.type_num
    cdef int64_t k, item_bytes = rewards.dtype.itemsize, width = rewards.row_bytes // item_bytes
    if cnp.PyTypeNum_ISCOMPLEX(type_number):
        raise ValueError("the rewards must be real")
    cdef bint wide = type_number == cnp.NPY_DOUBLE
    cdef cnp.ndarray last = new_vector(count, cnp.NPY_INT64)
    cdef cnp.ndarray sums = new_rows((count,), rewards.shape, cnp.NPY_DOUBLE if wide else cnp.NPY_FLOAT)
    cdef cnp.ndarray discounts = new_rows((count,), (1,) * len(rewards.shape), cnp.PyArray_TYPE(sums))
    cdef cnp.ndarray scratch = new_vector(width, cnp.NPY_DOUBLE)
    cdef double *totals = <double *>cnp.PyArray_DATA(scratch)
    cdef double weight, total = 0
    cdef int64_t id, stride, _
    cdef const char *row
    cdef int tail
    cdef Step step
    cdef Fault fault
    index.begin()
    announce_rows(index.links, values, count)
    announce_rows(rewards, values, count)
    for i in range(count):
        if i + PREFETCH_ROWS < count:
            rewards.prefetch(values[i + PREFETCH_ROWS])
            index.links.prefetch(values[i + PREFETCH_ROWS])
            index.links.prefetch(values[i + PREFETCH_ROWS] + min(n - 1, 4))
        index.load_stored(values[i], &step)
        weight = 1
        k = 0
        while True:
            # This step, and those that follow it at its stride.
            id, stride = step.id, max(step.link.back, 1)
            row = NULL
            for _ in range(1 + index.run(&step, n - k - 1, False)):
                if row != NULL and id & rewards.row_mask >= stride:
                    row += stride * rewards.row_bytes
                else:
                    row = rewards.row(id, &fault)
                    if row == NULL:
                        raise_fault(&fault)
                if width == 1:
                    total = (total if k else 0) + weight * number_at(row, 0, type_number, item_bytes)
                else:
                    for j in range(width):
                        totals[j] = (totals[j] if k else 0) + weight * number_at(row, j, type_number, item_bytes)
                weight *= gamma
                id += stride
                k += 1
            tail = ENDED if k >= n else index.advance(&step, False)
            if tail == WRITING:
                return None
            if tail != GOES_ON:
                break
        if terminals is not None and step.link.place & ENDS:
            row = terminals.row(step.id, &fault)
            if row == NULL:
                raise_fault(&fault)
            if is_set(terminals, row, terminals.row_bytes):
                weight = 0
        (<int64_t *>cnp.PyArray_DATA(last))[i] = step.id
        store_real(discounts, i, weight, wide)
        for j in range(width):
            store_real(sums, i * width + j, total if width == 1 else totals[j], wide)
    return last, sums, discounts


cdef inline void store_real(cnp.ndarray array, Py_ssize_t i, double value, bint wide) noexcept:
    if wide:
        (<double *>cnp.PyArray_DATA(array))[i] = value
    else:
        (<float *>cnp.PyArray_DATA(array))[i] = <float>value
