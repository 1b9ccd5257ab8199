# Finding the bytes of the values that a user passes to `add`, without running Python code for the usual types.
#
# A value that is not plainly right for its field is *declined*. `_schema/conversion.py` then converts it, or says
# what is wrong with it. A method that declines returns False.

from cpython.dict cimport PyDict_GetItem
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport PyObject

cdef extern from "numpy/arrayobject.h":
    object PyArray_FromScalar(object scalar, void *dtype)

cdef object as_numpy = np.asarray

# Where an append finds the new rows of one column.
cdef struct RowSource:
    const char *data
    double scalar  # A Python number is converted into this, and `data` then points here.


@cython.final
cdef class InputField:
    """A key in the dict of a step's values. Its `target` is a `Column`, or for a nested dict a tuple of input fields.

    `default` stands in for a missing value when a single step is added. Unless `may_round` is set, a value is declined
    if the field's float dtype would change it by 1 or more.
    """

    cdef object key
    cdef tuple children
    cdef Column column
    cdef Py_ssize_t index  # The position of its column among the appender's.
    cdef object default
    cdef bint may_round
    cdef int type_number
    cdef int axes
    cdef int64_t sizes[32]  # The field's shape without its axes of size 1. It has `axes` numbers.

    def __cinit__(self, key, target, default=None, bint may_round=False):
        self.key = key
        self.default = default
        self.may_round = may_round
        if isinstance(target, tuple):
            self.children = tuple([<InputField?>child for child in target])
            return
        self.column = <Column?>target
        self.type_number = self.column.dtype.type_num
        for size in self.column.shape:
            if size != 1:
                self.sizes[self.axes] = size
                self.axes += 1

    cdef list leaves(self):
        if self.children is None:
            return [self]
        return [leaf for child in self.children for leaf in (<InputField>child).leaves()]

    cdef int collect(self, dict values, int64_t count, RowSource *sources, list keep) except -1:
        """Point the sources of this field's children at their `values`. A missing or unknown key is declined.

        `count` is the length of the values' leading axis, or -1 if they have none.
        The arrays that the sources point into are added to `keep`, which keeps them alive.
        """
        cdef InputField child
        cdef PyObject *found
        cdef Py_ssize_t used = 0
        for child in self.children:
            found = PyDict_GetItem(values, child.key)
            if found != NULL:
                value = <object>found
                used += 1
            elif child.default is not None and count < 0:
                value = child.default
            else:
                return False
            if child.children is None:
                if not child.take(value, count, &sources[child.index], keep):
                    return False
            elif type(value) is not dict or not child.collect(<dict>value, count, sources, keep):
                return False
        return used == len(values)

    cdef int take(self, object value, int64_t count, RowSource *source, list keep) except -1:
        """Point `source` at the bytes of one field's value."""
        cdef cnp.ndarray array
        if type(value) is cnp.ndarray:
            array = <cnp.ndarray>value
        elif count < 0 and self.axes == 0 and self.take_number(value, source):
            return True
        elif isinstance(value, cnp.generic):
            array = PyArray_FromScalar(value, NULL)
        elif type(value) is list or type(value) is tuple:
            try:
                array = as_numpy(value)
            except (ValueError, TypeError, RuntimeError):
                return False
        else:
            return False
        if not self.fits(array, count):
            return False
        if cnp.PyArray_TYPE(array) != self.type_number or not cnp.PyArray_ISCARRAY_RO(array):
            array = self.cast(array)
            if array is None:
                return False
        keep.append(array)
        source.data = <char *>cnp.PyArray_DATA(array)
        return self.type_number != cnp.NPY_BOOL or are_plain_bools(source.data, cnp.PyArray_SIZE(array))

    cdef int take_number(self, object value, RowSource *source) except -1:
        """Convert a Python float, int or bool into `source.scalar`."""
        cdef double real
        cdef long long whole
        cdef int overflow = 0
        source.data = <char *>&source.scalar
        if isinstance(value, float):
            real = value
        elif type(value) is bool or type(value) is int:
            whole = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return False
            if not cnp.PyTypeNum_ISFLOAT(self.type_number):
                # The machine is little-endian: a narrower integer is the first bytes of a wider one.
                memcpy(&source.scalar, &whole, 8)
                return self.holds(whole)
            real = whole
            if not is_exact_double(whole) and not self.may_round:
                return False
        else:
            return False
        cdef float single = <float>real
        if self.type_number == cnp.NPY_DOUBLE:
            source.scalar = real
            return True
        memcpy(&source.scalar, &single, 4)
        return self.type_number == cnp.NPY_FLOAT and self.accepts(single, real)

    cdef inline int accepts(self, float single, double real) except -1:
        """Return whether `single`, the float32 nearest to `real`, may be stored in its place."""
        return fabs(single - real) < 1 or not isfinite(real) or (isfinite(single) and self.may_round)

    cdef inline bint holds(self, long long whole) noexcept:
        """Return whether the field is of bools or integers, and can hold this number."""
        cdef int64_t bits = 8 * self.column.item_bytes
        if self.type_number == cnp.NPY_BOOL:
            return whole == 0 or whole == 1
        if cnp.PyTypeNum_ISUNSIGNED(self.type_number):
            return whole >= 0 and (bits == 64 or whole >> bits == 0)
        return cnp.PyTypeNum_ISSIGNED(self.type_number) and (whole >> (bits - 1) == 0 or whole >> (bits - 1) == -1)

    cdef bint holds_all(self, cnp.ndarray array) noexcept:
        """Return whether the field can hold these int64 values exactly."""
        cdef const int64_t *values = <int64_t *>cnp.PyArray_DATA(array)
        cdef Py_ssize_t i
        cdef bint is_float = self.type_number == cnp.NPY_FLOAT
        for i in range(cnp.PyArray_SIZE(array)):
            # A float32 holds every integer up to 2**24 exactly.
            if not (-(1 << 24) <= values[i] <= 1 << 24 if is_float else self.holds(values[i])):
                return False
        return True

    cdef inline bint fits(self, cnp.ndarray array, int64_t count) noexcept:
        """Return whether the array has the right shape. Axes of size 1 make no difference."""
        cdef int axis, matched = 0, axes = cnp.PyArray_NDIM(array)
        cdef cnp.npy_intp *sizes = cnp.PyArray_DIMS(array)
        if count >= 0 and (axes == 0 or sizes[0] != count):
            return False
        for axis in range(1 if count >= 0 else 0, axes):
            if sizes[axis] != 1:
                if matched == self.axes or sizes[axis] != self.sizes[matched]:
                    return False
                matched += 1
        return matched == self.axes

    cdef cnp.ndarray cast(self, cnp.ndarray array):
        """Return the array's values contiguous and in the field's dtype, or None to decline them."""
        cdef int type_number = cnp.PyArray_TYPE(array)
        if cnp.PyTypeNum_ISNUMBER(type_number) and cnp.PyArray_CanCastSafely(type_number, self.type_number):
            # NumPy calls the cast from 64-bit integers to float64 safe, although it may round.
            if (cnp.PyTypeNum_ISINTEGER(type_number) and cnp.PyArray_ITEMSIZE(array) == 8
                    and self.column.float_bytes and not are_exact_doubles(array) and not self.may_round):
                return None
            return cnp.PyArray_FROM_OTF(array, self.type_number, cnp.NPY_ARRAY_IN_ARRAY)
        if type_number == cnp.NPY_INT64 and cnp.PyArray_ISCARRAY_RO(array) and self.holds_all(array):
            return cnp.PyArray_Cast(array, self.type_number)
        if type_number != cnp.NPY_DOUBLE or self.type_number != cnp.NPY_FLOAT or not cnp.PyArray_ISCARRAY_RO(array):
            return None
        cdef Py_ssize_t i, size = cnp.PyArray_SIZE(array)
        cdef cnp.ndarray result = new_vector(size, cnp.NPY_FLOAT)
        cdef const double *wide = <double *>cnp.PyArray_DATA(array)
        cdef float *narrow = <float *>cnp.PyArray_DATA(result)
        for i in range(size):
            narrow[i] = <float>wide[i]
            if not self.accepts(narrow[i], wide[i]):
                return None
        return result


cdef inline bint is_exact_double(int64_t whole) noexcept:
    return -(<int64_t>1 << 53) <= whole <= <int64_t>1 << 53


cdef int are_exact_doubles(cnp.ndarray array) except -1:
    """Return whether float64 can hold all of these 64-bit integers exactly."""
    cdef bint is_signed = cnp.PyTypeNum_ISSIGNED(cnp.PyArray_TYPE(array))
    array = cnp.PyArray_FROM_OTF(array, cnp.PyArray_TYPE(array), cnp.NPY_ARRAY_IN_ARRAY)
    cdef const int64_t *values = <int64_t *>cnp.PyArray_DATA(array)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(array)):
        if not is_exact_double(values[i]) or (values[i] < 0 and not is_signed):
            return False
    return True


cdef inline bint are_plain_bools(const char *data, Py_ssize_t count) noexcept:
    """Return whether every byte is 0 or 1. NumPy takes any byte for a bool, but Zarr takes only those."""
    cdef uint8_t seen = 0
    cdef Py_ssize_t i
    for i in range(count):
        seen |= data[i]
    return seen <= 1
