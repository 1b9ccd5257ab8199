# Finding the bytes of a step's values, for the kinds of value that training loops pass.
#
# Whatever is not plainly right is declined. `_schema/conversion.py` then converts it, or says what is wrong.

from cpython.dict cimport PyDict_GetItem
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport PyObject

cdef extern from "numpy/arrayobject.h":
    object PyArray_FromScalar(object scalar, void *dtype)

cdef object as_numpy = np.asarray

cdef struct Source:
    const char *data
    double scalar  # Room for a Python number, once converted.


@cython.final
cdef class InputField:
    """A field, or a group of them: `target` is a Column, or a tuple of entries.

    A value that its float field would round by a whole unit is declined, unless it `may_round`.
    """

    cdef object key
    cdef tuple children
    cdef Column column
    cdef Py_ssize_t index
    cdef object default
    cdef bint may_round
    cdef int type_number
    cdef int axes
    cdef int64_t sizes[32]  # The shape, less its axes of size 1.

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

    cdef int collect(self, dict values, int64_t count, Source *sources, list keep) except -1:
        """Fill in a group's sources; `count` is the length of the leading axis, or -1 for none."""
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

    cdef int take(self, object value, int64_t count, Source *source, list keep) except -1:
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

    cdef int take_number(self, object value, Source *source) except -1:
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
        return fabs(single - real) < 1 or not isfinite(real) or (isfinite(single) and self.may_round)

    cdef inline bint holds(self, long long whole) noexcept:
        cdef int64_t bits = 8 * self.column.item_bytes
        if self.type_number == cnp.NPY_BOOL:
            return whole == 0 or whole == 1
        if cnp.PyTypeNum_ISUNSIGNED(self.type_number):
            return whole >= 0 and (bits == 64 or whole >> bits == 0)
        return cnp.PyTypeNum_ISSIGNED(self.type_number) and (whole >> (bits - 1) == 0 or whole >> (bits - 1) == -1)

    cdef bint holds_all(self, cnp.ndarray array) noexcept:
        """Whether the field holds these int64 values exactly."""
        cdef const int64_t *values = <int64_t *>cnp.PyArray_DATA(array)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(array)):
            if not (-(1 << 24) <= values[i] <= 1 << 24 if self.type_number == cnp.NPY_FLOAT else self.holds(values[i])):
                return False
        return True

    cdef inline bint fits(self, cnp.ndarray array, int64_t count) noexcept:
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
        cdef int type_number = cnp.PyArray_TYPE(array)
        if cnp.PyTypeNum_ISNUMBER(type_number) and cnp.PyArray_CanCastSafely(type_number, self.type_number):
            # NumPy calls the cast from 64-bit integers to float64 safe.
            if (cnp.PyTypeNum_ISINTEGER(type_number) and cnp.PyArray_ITEMSIZE(array) == 8
                    and self.column.sign_every and not are_exact_doubles(array) and not self.may_round):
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
    """Of 64-bit integers."""
    cdef bint is_signed = cnp.PyTypeNum_ISSIGNED(cnp.PyArray_TYPE(array))
    array = cnp.PyArray_FROM_OTF(array, cnp.PyArray_TYPE(array), cnp.NPY_ARRAY_IN_ARRAY)
    cdef const int64_t *values = <int64_t *>cnp.PyArray_DATA(array)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(array)):
        if not is_exact_double(values[i]) or (values[i] < 0 and not is_signed):
            return False
    return True


cdef inline bint are_plain_bools(const char *data, Py_ssize_t count) noexcept:
    """NumPy takes any byte for a bool, and Zarr only 0 and 1."""
    cdef uint8_t seen = 0
    cdef Py_ssize_t i
    for i in range(count):
        seen |= data[i]
    return seen <= 1
