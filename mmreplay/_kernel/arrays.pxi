# Helpers for NumPy arrays, and small loops over ids that NumPy would need several calls for.

cdef cnp.dtype ID_TYPE = np.dtype(np.int64)


cdef inline cnp.ndarray new_vector(cnp.npy_intp count, int type_number):
    return cnp.PyArray_EMPTY(1, &count, type_number, 0)


cdef cnp.ndarray new_rows(tuple leading, tuple shape, int type_number):
    """Return an uninitialised array of the shape `leading + shape`."""
    # NumPy 1 allows at most 32 axes.
    cdef cnp.npy_intp sizes[32]
    cdef Py_ssize_t axis, axes = len(leading)
    if axes + len(shape) > 32:
        raise ValueError("too many axes")
    for axis in range(axes):
        sizes[axis] = leading[axis]
    for axis in range(len(shape)):
        sizes[axes + axis] = shape[axis]
    return cnp.PyArray_EMPTY(axes + len(shape), sizes, type_number, 0)


cdef inline void *values_of(cnp.ndarray array, int type_number, Py_ssize_t count, str complaint) except NULL:
    """Return the address of a contiguous array's `count` values of that type. A `count` of -1 allows any size.

    Raise `ValueError(complaint)` for any other array.
    """
    if (array is None or not cnp.PyArray_ISCARRAY_RO(array) or (count >= 0 and cnp.PyArray_SIZE(array) != count)
            or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)):
        raise ValueError(complaint)
    return cnp.PyArray_DATA(array)


cdef int64_t *id_values(cnp.ndarray ids) except NULL:
    """Return the address of the values of a contiguous int64 array. Raise `ValueError` for any other array."""
    return <int64_t *>values_of(ids, cnp.NPY_INT64, -1, "ids must be a contiguous int64 array")


cdef inline double half_to_double(uint16_t bits) noexcept nogil:
    """Return the number that the bits of a float16 stand for."""
    cdef int exponent = (bits >> 10) & 31, fraction = bits & 1023
    cdef double size
    if exponent == 31:
        size = NAN if fraction else INFINITY
    else:
        size = ldexp(fraction + (1024 if exponent else 0), max(exponent, 1) - 25)
    return -size if bits >> 15 else size


cdef inline double number_at(const char *row, Py_ssize_t i, int type_number, int64_t item_bytes) noexcept nogil:
    """Return element `i` of a row of any real dtype, as a double."""
    cdef uint64_t whole = 0
    if type_number == cnp.NPY_FLOAT:
        return (<const float *>row)[i]
    if type_number == cnp.NPY_DOUBLE:
        return (<const double *>row)[i]
    if cnp.PyTypeNum_ISFLOAT(type_number):
        return half_to_double((<const uint16_t *>row)[i])
    memcpy(&whole, row + i * item_bytes, item_bytes)
    # The two shifts extend the sign of a narrower integer.
    if cnp.PyTypeNum_ISSIGNED(type_number):
        return <int64_t>(whole << (64 - 8 * item_bytes)) >> (64 - 8 * item_bytes)
    return whole


def first_outside(cnp.ndarray ids, int64_t start, int64_t stop):
    """Return the first id that is not in the range from `start` to before `stop`, or None."""
    cdef const int64_t *values = id_values(ids)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        if not start <= values[i] < stop:
            return values[i]
    return None


def id_range(cnp.ndarray ids):
    """Return the lowest id, and one more than the highest. Padding is left out.

    If there is nothing but padding, the first number is greater than the second.
    """
    cdef const int64_t *values = id_values(ids)
    cdef uint64_t lowest = ID_LIMIT
    cdef int64_t highest = -1
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        # As an unsigned number, -1 is the largest, so padding is never the lowest.
        lowest = min(lowest, <uint64_t>values[i])
        highest = max(highest, values[i])
    return lowest, min(highest, ID_LIMIT) + 1


def ring_rows(cnp.ndarray ids, int64_t start, int64_t stop, int64_t size, cnp.ndarray out):
    """Write into `out` the row of each id in a ring of `size` rows that holds the steps from `start` to `stop`.

    The row is `id % size`. Padding gets the row `size`.
    """
    cdef const int64_t *values = id_values(ids)
    cdef int64_t *rows = id_values(out)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    if (not (0 <= start <= stop < ID_LIMIT and stop - start <= size and size > 0) or cnp.PyArray_SIZE(out) != count
            or not cnp.PyArray_ISWRITEABLE(out)):
        raise ValueError("impossible ring")
    # The loop has no division and no branch. Each id lies less than two turns of the ring above `base`.
    cdef int64_t id, row, base = start - start % size
    cdef bint held = True
    for i in range(count):
        id = values[i]
        held &= (id == -1) | (<uint64_t>id - start < <uint64_t>(stop - start))
        row = <int64_t>(<uint64_t>id - base)
        row -= size & -<int64_t>(row >= size)
        rows[i] = size if id < 0 else row
    if not held:
        raise ValueError("an id is not in the ring")


def unique_with_inverse(cnp.ndarray entries):
    """Do what `np.unique(entries, return_inverse=True)` does, without its overhead."""
    cdef const int64_t *values = id_values(entries)
    cdef Py_ssize_t i, found = 0, count = cnp.PyArray_SIZE(entries)
    cdef cnp.ndarray order = cnp.PyArray_ArgSort(entries.ravel(), 0, cnp.NPY_QUICKSORT)
    cdef cnp.ndarray unique = new_vector(count, cnp.NPY_INT64), inverse = new_vector(count, cnp.NPY_INT64)
    cdef int64_t *ranks = id_values(order)
    cdef int64_t *uniques = id_values(unique)
    cdef int64_t *inverses = id_values(inverse)
    for i in range(count):
        if found == 0 or values[ranks[i]] != uniques[found - 1]:
            uniques[found] = values[ranks[i]]
            found += 1
        inverses[ranks[i]] = found - 1
    return unique[:found], inverse


def chain_heads(const int64_t[::1] before not None):
    """Follow chains of rows back, and return for each row the one that its chain begins at.

    `before[i]` is the earlier row that row `i` follows, or a negative number if it follows none.
    """
    result = np.empty(before.shape[0], np.int64)
    cdef int64_t[::1] heads = result
    cdef int64_t i, earlier
    for i in range(before.shape[0]):
        earlier = before[i]
        heads[i] = heads[earlier] if 0 <= earlier < i else i
    return result
