# A handle's random numbers. They come from NumPy's PCG64, but are drawn directly and under the GIL, which avoids
# NumPy's overhead for each call.

from cpython.pycapsule cimport PyCapsule_GetPointer

cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void *state
        uint64_t (*next_uint64)(void *state) noexcept nogil


@cython.final
cdef class Random:
    """A random generator that is safe between threads. In a forked child, it moves to a sequence of its own."""

    cdef object generator
    cdef bitgen_t *bits
    cdef uint64_t lineage
    cdef object last_result  # What the last call returned, if that call can be taken back.
    cdef uint64_t last_draws  # How many numbers that call has drawn.
    cdef dict trackers
    cdef public bint is_repeatable  # Whether it was seeded, or its state has been saved or restored.

    def __cinit__(self, seed):
        self.trackers = {}
        self.is_repeatable = seed is not None
        self.adopt(np.random.PCG64(seed))

    cdef adopt(self, generator):
        self.bits = <bitgen_t *>PyCapsule_GetPointer(generator.capsule, "BitGenerator")
        self.generator = generator
        self.lineage = process_lineage
        self.last_result = None

    cdef inline int begin_call(self) except -1:
        """Begin a call that draws. After a fork, this first derives a new generator from the parent's."""
        if self.lineage != process_lineage:
            self.adopt(np.random.PCG64([self.next(), self.next(), process_lineage]))
            self.trackers = {}
        self.last_result = None
        self.last_draws = 0

    def take_back(self, result not None):
        """Undo the call that returned these ids, unless another thread has drawn since."""
        if result is self.last_result:
            self.last_result = None
            # The generator's period is 2**128, so this moves it back by `last_draws`.
            self.generator.advance(2**128 - <object>self.last_draws)

    @property
    def state(self):
        self.begin_call()
        return self.generator.state

    @state.setter
    def state(self, state):
        generator = np.random.PCG64(0)
        generator.state = state
        if self.lineage != process_lineage:
            self.trackers = {}
        self.adopt(generator)

    def replace_state(self, old, new):
        """Move to the state `new` if the state is `old`, and return whether it was. No thread draws in between."""
        self.begin_call()
        if self.generator.state != old:
            return False
        self.generator.state = new
        return True

    @property
    def position_trackers(self):
        """The position trackers of this process's prefetching iterators. See `_sampling/random_state.py`."""
        self.begin_call()
        return self.trackers

    cdef inline uint64_t next(self) noexcept:
        self.last_draws += 1
        return self.bits.next_uint64(self.bits.state)

    cdef inline uint64_t below(self, uint64_t bound) noexcept:
        """Draw an integer below `bound`. Lemire's multiply-and-reject method makes it exactly uniform."""
        cdef uint128_t product = <uint128_t>self.next() * bound
        if <uint64_t>product < bound:
            while <uint64_t>product < (0 - bound) % bound:
                product = <uint128_t>self.next() * bound
        return <uint64_t>(product >> 64)

    cdef inline double fraction(self) noexcept:
        """Draw a number from [0, 1): 53 random bits, divided by 2**53."""
        return (self.next() >> 11) * (1.0 / 9007199254740992.0)

    def fractions(self, Py_ssize_t count):
        """Draw `count` numbers uniformly from [0, 1)."""
        self.begin_call()
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_DOUBLE)
        cdef Py_ssize_t i
        for i in range(count):
            (<double *>cnp.PyArray_DATA(result))[i] = self.fraction()
        return result

    cpdef cnp.ndarray integers(self, int64_t start, int64_t stop, Py_ssize_t count):
        """Draw `count` integers uniformly from `start` to before `stop`."""
        if not 0 <= start < stop:
            raise ValueError("the range is empty")
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_INT64)
        self.begin_call()
        cdef int64_t *values = <int64_t *>cnp.PyArray_DATA(result)
        cdef Py_ssize_t i
        for i in range(count):
            values[i] = start + self.below(stop - start)
        self.last_result = result
        return result

    def permute(self, cnp.ndarray indices, uint64_t size, uint64_t key, bint inverse=False):
        """Return where each index is sent by the permutation of `range(size)` that `key` stands for. Nothing is drawn.

        A Feistel network permutes the numbers below the next power of four. It is applied until the result is in range.
        """
        cdef const int64_t *values = id_values(indices)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(indices)
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int round, rounds, half = 2  # `half` is the number of bits in each half of a value.
        if size > <uint64_t>ID_LIMIT:
            raise ValueError("the range is too large")
        while <uint64_t>1 << (2 * half) < size:
            half += 1
        rounds = 16 if half < 6 else 6  # Narrow halves mix slowly.
        cdef uint64_t value, left, right, mask = (<uint64_t>1 << half) - 1
        for i in range(count):
            value = values[i]
            if value >= size:
                raise ValueError("an index is out of range")
            while True:
                left, right = value >> half, value & mask
                for round in range(rounds):
                    if inverse:
                        left, right = right ^ scramble(key + (<uint64_t>(rounds - 1 - round) << 32) + left) & mask, left
                    else:
                        left, right = right, left ^ scramble(key + (<uint64_t>round << 32) + right) & mask
                value = left << half | right
                if value < size:
                    break
            (<int64_t *>cnp.PyArray_DATA(result))[i] = value
        return result
