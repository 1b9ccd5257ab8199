# A handle's random numbers: NumPy's PCG64, drawn from under the GIL without NumPy's overhead per call.

from cpython.pycapsule cimport PyCapsule_GetPointer

cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void *state
        uint64_t (*next_uint64)(void *state) noexcept nogil

cdef extern from *:
    ctypedef unsigned long long uint128_t "unsigned __int128"


cdef inline cnp.ndarray new_vector(cnp.npy_intp count, int type_number):
    return cnp.PyArray_EMPTY(1, &count, type_number, 0)


@cython.final
cdef class Random:
    """Safe between threads. In a forked child it moves to a sequence of its own."""

    cdef object generator
    cdef bitgen_t *bits
    cdef uint64_t lineage

    def __cinit__(self, seed):
        self.adopt(np.random.PCG64(seed))

    cdef adopt(self, generator):
        self.bits = <bitgen_t *>PyCapsule_GetPointer(generator.capsule, "BitGenerator")
        self.generator = generator
        self.lineage = process_lineage

    cdef inline int ready(self) except -1:
        if self.lineage != process_lineage:
            self.adopt(np.random.PCG64([self.next(), self.next(), process_lineage]))
        return 0

    @property
    def state(self):
        self.ready()
        return self.generator.state

    @state.setter
    def state(self, state):
        generator = np.random.PCG64(0)
        generator.state = state
        self.adopt(generator)

    cdef inline uint64_t next(self) noexcept:
        return self.bits.next_uint64(self.bits.state)

    cdef inline uint64_t below(self, uint64_t bound) noexcept:
        """Exactly uniform, by Lemire's multiply-and-reject method."""
        cdef uint128_t product = <uint128_t>self.next() * bound
        if <uint64_t>product < bound:
            while <uint64_t>product < (0 - bound) % bound:
                product = <uint128_t>self.next() * bound
        return <uint64_t>(product >> 64)

    cpdef cnp.ndarray integers(self, int64_t start, int64_t stop, Py_ssize_t count):
        if not 0 <= start < stop:
            raise ValueError("the range is empty")
        self.ready()
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *values = <int64_t *>cnp.PyArray_DATA(result)
        cdef Py_ssize_t i
        for i in range(count):
            values[i] = start + self.below(stop - start)
        return result
