# Which steps may start a view's window, and drawing from those.
#
# A window may begin up to `before` steps before its episode does, and is then padded on the left. The number of those
# steps is its *overhang*. So `before + 1` windows, called `variants`, start at an episode's first step. A *slot* names
# one window: it is the id of the window's first real step times `variants`, plus the overhang.

cpdef enum:
    # What a rule asks of the whole episode.
    EPISODE_ANY = 0
    EPISODE_SETTLED = 1  # Nothing more will be added to it.
    EPISODE_COMPLETE = 2  # It has ended, and the window starts at its first step.


@cython.final
cdef class WindowChecker:
    """Applies a `WindowRule` (see `_sampling/steps.py`) to a task's index. It is immutable.

    A window needs `length` steps. It may lack up to `before` of them at the beginning of an episode, and up to `after`
    at the end of one that is over. Its start's position in the episode must be a multiple of `stride`, which is not the
    stream's stride of links.pxi. With `cross`, the steps of the stream's next episodes count too. `episode` is one of
    the EPISODE constants.
    """

    cdef int64_t length, after, stride, variants
    cdef bint cross
    cdef int episode

    def __cinit__(self, int64_t length, int64_t before, int64_t after, int64_t stride, bint cross, int episode):
        if not (0 <= before < length <= LOW_BITS and 0 <= after < length and 0 < stride <= LOW_BITS):
            raise ValueError("impossible rule")
        self.length = length
        self.variants = before + 1
        self.after = after
        self.stride = <int64_t>LOW_BITS + 1 if episode == EPISODE_COMPLETE else stride
        self.cross = cross
        self.episode = episode

    cdef inline int64_t steps_needed(self, int64_t overhang) noexcept:
        """Return the fewest stored steps that a window with that overhang can have."""
        return max(self.length - overhang - self.after, 1)

    cdef inline bint on_stride(self, int64_t position) noexcept:
        return self.stride == 1 or position == 0 or (self.episode != EPISODE_COMPLETE and position % self.stride == 0)

    cdef inline int allows(self, Links index, int64_t id, int64_t overhang) except -1:
        """Return whether a window with that overhang may start at the step."""
        cdef Step step
        cdef int outcome = GOES_ON
        cdef int64_t found = 1
        if not 0 <= id < index.bounds.stop:
            return False
        index.load(id, &step)
        if (overhang and position_of(&step)) or not self.on_stride(position_of(&step) - overhang):
            return False
        if self.episode == EPISODE_COMPLETE:
            return index.seek_position(&step, LOW_BITS) == ENDED
        if self.episode == EPISODE_SETTLED:
            return index.episode_outcome(&step) in (ENDED, CUT)
        while True:
            found += index.run(&step, self.length - overhang - found, self.cross)
            if found == self.length - overhang:
                return True
            outcome = index.advance(&step, self.cross)
            if outcome != GOES_ON:
                return outcome != WRITING and found >= self.steps_needed(overhang)
            found += 1

    cdef inline int allows_at(self, Links index, const int64_t *slots, Py_ssize_t i, Py_ssize_t count) except -1:
        """Return whether `slots[i]` is valid, and prefetch for the slots after it."""
        cdef int64_t id
        if i + PREFETCH_ROWS < count:
            id = slots[i + PREFETCH_ROWS] if self.variants == 1 else slots[i + PREFETCH_ROWS] // self.variants
            index.links.prefetch(id)
            if 1 < self.length <= 5:
                index.links.prefetch(id + self.length - 1)
        if self.variants == 1:
            return self.allows(index, slots[i], 0)
        return slots[i] >= 0 and self.allows(index, slots[i] // self.variants, slots[i] % self.variants)

    def which_valid(self, Links index not None, cnp.ndarray slots):
        """Return whether each slot starts a valid window, or None if all do.

        Each slot must be -1, or belong to a step that is stored or was evicted only just now.
        """
        cdef const int64_t *values = id_values(slots)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(slots), allowed = 0
        cdef cnp.ndarray result = new_vector(count, cnp.NPY_BOOL)
        cdef uint8_t *verdicts = <uint8_t *>cnp.PyArray_DATA(result)
        index.begin()
        announce_rows(index.links, values, count, self.variants)
        for i in range(count):
            verdicts[i] = self.allows_at(index, values, i, count)
            allowed += verdicts[i]
        return None if allowed == count else result

    def draw(self, Links index not None, Random random not None, int64_t first, int64_t last, Py_ssize_t count,
             int64_t patience, int64_t rarest):
        """Draw `count` valid slots uniformly from `first` to before `last`, by rejection.

        After `patience` tries, give up as soon as less than `1 / rarest` of all tries have been valid. The result then
        has fewer slots.
        """
        cdef cnp.ndarray result = random.integers(first, last, count)
        cdef int64_t *slots = <int64_t *>cnp.PyArray_DATA(result)
        cdef int64_t spare[64]
        cdef int64_t tried = count
        cdef Py_ssize_t i, spares, kept = 0
        index.begin()
        announce_rows(index.links, slots, count, self.variants)
        for i in range(min(count, PREFETCH_ROWS)):
            index.links.prefetch(slots[i] // self.variants)
        for i in range(count):
            if self.allows_at(index, slots, i, count):
                slots[kept] = slots[i]
                kept += 1
        while kept < count and (tried < patience or kept * rarest >= tried):
            # If most slots are refused, many are tried at a time, so that their index rows are fetched side by side.
            spares = 64 if tried > 2 * kept else 1
            tried += spares
            for i in range(spares):
                spare[i] = first + random.below(last - first)
            for i in range(spares):
                if kept < count and self.allows_at(index, spare, i, spares):
                    slots[kept] = spare[i]
                    kept += 1
        return result if kept == count else result[:kept]

    def window_ends(self, Links index not None, int64_t start, int64_t stop):
        """Return an array of two rows: the window ends among the steps from `start` to `stop`, and the slot of each.

        A window's *end* is the last step that must be stored for the window to be valid. Every valid window has an end.
        Whether a step is an end depends only on its position in its episode, so a list of ends never has to be revised.
        The slot is -1 if the window's first step has been evicted.
        """
        cdef int64_t id, overhang, position, needed, count = 0
        cdef int64_t room = max(stop - start, 0) * self.variants
        result = np.empty((2, room), np.int64)
        cdef int64_t[:, ::1] found = result
        cdef Step step, first
        index.begin()
        for id in range(max(start, index.bounds.start), min(stop, index.bounds.stop)):
            index.load(id, &step)
            for overhang in range(self.variants if position_of(&step) < self.length else 1):
                # A position says nothing about earlier episodes. So a window that may cross them ends at its start.
                needed = 1 if self.cross else self.steps_needed(overhang)
                position = position_of(&step) - (needed - 1)
                if position < 0 or (overhang and position) or not self.on_stride(position - overhang):
                    continue
                first = step
                index.seek_position(&first, position)
                found[0, count] = id
                found[1, count] = first.id * self.variants + overhang if position_of(&first) == position else -1
                count += 1
        return result[:, :count].copy()
