# Finding the frames of new steps among those of their streams' last steps.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize

cdef struct Known:
    const char *frame
    int64_t reference

cdef struct Recent:
    int64_t count  # Of the distinct frames of the stream's last step.
    int64_t *references  # Room for `lanes`, and after them as many frames; NULL before its first step.
    int64_t pending  # One more than its newest step in the call under way, or 0.


@cython.final
cdef class RecentFrames:
    """A copy of each stream's last frames, with their references. Safe between threads.

    Steps come as `stacks`: for each field, its (steps, stack, frame's bytes) values. Their `references` are
    (fields, steps, stack). While one thread uses the memory, others do without it.
    """

    cdef int64_t lanes, frame_bytes
    cdef Recent *each
    cdef int64_t room
    cdef bint is_busy

    def __cinit__(self, int64_t lanes, int64_t frame_bytes):
        if not (0 < lanes <= 512 and 0 < frame_bytes <= <int64_t>1 << 40):
            raise ValueError("impossible frames")
        self.lanes = lanes
        self.frame_bytes = frame_bytes

    def __dealloc__(self):
        cdef int64_t i
        for i in range(self.room):
            free(self.each[i].references)
        free(self.each)

    cdef int take(self, tuple stacks, cnp.ndarray streams, cnp.ndarray references, const char **values) except -1:
        """Check a call's arguments, make room for its streams, and become busy."""
        cdef const int64_t *numbers = id_values(streams)
        cdef int64_t i, needed = 0, steps = cnp.PyArray_SIZE(streams)
        id_values(references)
        if (references.ndim != 3 or references.shape[0] != len(stacks) or references.shape[1] != steps
                or not 0 < len(stacks) * references.shape[2] <= self.lanes or not cnp.PyArray_ISWRITEABLE(references)):
            raise ValueError("the references do not fit the steps")
        for i in range(len(stacks)):
            if (type(stacks[i]) is not cnp.ndarray or not cnp.PyArray_IS_C_CONTIGUOUS(stacks[i])
                    or cnp.PyArray_NBYTES(stacks[i]) != steps * references.shape[2] * self.frame_bytes):
                raise ValueError("the frames do not fit the steps")
            values[i] = cnp.PyArray_BYTES(stacks[i])
        for i in range(steps):
            if not 0 <= numbers[i] < 1 << 30:
                raise ValueError("no such stream")
            needed = max(needed, numbers[i] + 1)
        cdef Recent *grown
        if needed > self.room:
            grown = <Recent *>realloc(self.each, needed * sizeof(Recent))
            if grown == NULL:
                raise MemoryError
            memset(grown + self.room, 0, (needed - self.room) * sizeof(Recent))
            self.each, self.room = grown, needed
        self.is_busy = True
        return 0

    cdef inline char *kept_frame(self, Recent *recent, int64_t i) noexcept nogil:
        return <char *>(recent.references + self.lanes) + i * self.frame_bytes

    cdef int64_t frames_of(self, int64_t step, const char **values, const int64_t *references,
                           const cnp.npy_intp *shape, Known *found) noexcept nogil:
        """A step's unique_with_inverse frames, in order. Returns how many."""
        cdef int64_t field, position, i, reference, count = 0, steps = shape[1], stack = shape[2]
        for field in range(shape[0]):
            for position in range(stack):
                reference = references[(field * steps + step) * stack + position]
                i = 0
                while i < count and found[i].reference != reference:
                    i += 1
                if i == count:
                    found[count] = Known(values[field] + (step * stack + position) * self.frame_bytes, reference)
                    count += 1
        return count

    def match(self, tuple stacks not None, cnp.ndarray streams not None, int64_t first_id, int64_t reach,
              cnp.ndarray references not None):
        """Fill in the references. Returns (the new frames side by side, the sizes of the steps' entries).

        A new frame's reference is negative, as `PackWrite` has it. `first_id` is a guess at the first step's.
        """
        cdef const char *values[512]
        streams = streams.copy()  # Checked once, used later: nobody else may reach it.
        cdef int64_t i, fresh = 0, steps = cnp.PyArray_SIZE(streams)
        cdef cnp.ndarray sizes = new_rows((steps,), (self.lanes,), cnp.NPY_INT64)
        cdef int64_t *entries = id_values(sizes)
        cdef const int64_t *numbers = id_values(streams)
        cdef int64_t *found = id_values(references)
        if not (0 <= first_id < ID_LIMIT // self.lanes and 0 <= reach <= LOW_BITS + 1):
            raise ValueError("impossible reach")
        if self.is_busy:
            return RecentFrames(self.lanes, self.frame_bytes).match(stacks, streams, first_id, reach, references)
        self.take(stacks, streams, references, values)
        cdef bint is_large = steps * self.lanes * self.frame_bytes >= 4 * RELEASE_GIL_BYTES
        if is_large:
            with nogil:
                fresh = self.match_steps(values, numbers, first_id, reach, found, references.shape, entries)
        else:
            fresh = self.match_steps(values, numbers, first_id, reach, found, references.shape, entries)
        self.is_busy = False
        data = PyBytes_FromStringAndSize(NULL, fresh * self.frame_bytes)
        cdef char *out = data
        for i in range(steps * self.lanes):
            if entries[i]:
                out = <char *>memcpy(out, <const char *>entries[i], self.frame_bytes) + self.frame_bytes
            entries[i] = self.frame_bytes if entries[i] else -1
        return data, sizes

    cdef int64_t match_steps(self, const char **values, const int64_t *streams, int64_t first_id, int64_t reach,
                             int64_t *references, const cnp.npy_intp *shape, int64_t *entries) noexcept nogil:
        """Each entry becomes its frame's address, or 0. Returns how many are used."""
        cdef Known last[512]
        cdef Known known[1024]
        cdef int64_t step, field, position, i, count, lane, fresh = 0, steps = shape[1], stack = shape[2]
        cdef int64_t reference
        cdef const char *frame
        cdef Recent *recent
        memset(entries, 0, steps * self.lanes * sizeof(int64_t))
        for step in range(steps):
            recent = &self.each[streams[step]]
            if recent.pending:
                i = self.frames_of(recent.pending - 1, values, references, shape, last)
            else:
                for i in range(recent.count):
                    last[i] = Known(self.kept_frame(recent, i), recent.references[i])
                i = recent.count
            count = lane = 0
            for i in reversed(range(i)):
                reference = last[i].reference
                if (reference - first_id * self.lanes if reference >= 0 else -1 - reference) >= (step - reach) * self.lanes:
                    known[count] = last[i]
                    count += 1
            for field in range(shape[0]):
                for position in range(stack):
                    frame = values[field] + (step * stack + position) * self.frame_bytes
                    i = 0
                    while i < count and memcmp(known[i].frame, frame, self.frame_bytes) != 0:
                        i += 1
                    if i == count:
                        known[count] = Known(frame, -1 - (step * self.lanes + lane))
                        entries[step * self.lanes + lane] = <int64_t>frame
                        count += 1
                        lane += 1
                    references[(field * steps + step) * stack + position] = known[i].reference
            fresh += lane
            recent.pending = step + 1
        for step in range(steps):
            self.each[streams[step]].pending = 0
        return fresh

    def remember(self, tuple stacks not None, cnp.ndarray streams not None, cnp.ndarray references not None):
        """Of steps that have been stored, whose references the append has made absolute."""
        cdef const char *values[512]
        cdef Known last[512]
        cdef const int64_t *numbers = id_values(streams)
        cdef const int64_t *found = id_values(references)
        cdef int64_t step, i, steps = cnp.PyArray_SIZE(streams)
        cdef Recent *recent
        if first_outside(references, 0, INT64_MAX) is not None:
            raise ValueError("the steps have not been stored")
        if self.is_busy:
            return
        self.take(stacks, streams, references, values)
        for step in range(steps):
            self.each[numbers[step]].pending = step + 1
        for step in range(steps):
            recent = &self.each[numbers[step]]
            if recent.pending == step + 1:
                if recent.references == NULL:
                    recent.references = <int64_t *>malloc(self.lanes * (sizeof(int64_t) + self.frame_bytes))
                recent.pending = 0
                recent.count = self.frames_of(step, values, found, references.shape, last) if recent.references else 0
                for i in range(recent.count):
                    recent.references[i] = last[i].reference
                    memcpy(self.kept_frame(recent, i), last[i].frame, self.frame_bytes)
        self.is_busy = False


cdef inline void weave(char *out, const char **frames, int64_t stack, int64_t pieces, int64_t piece_bytes) noexcept nogil:
    cdef int64_t i, j
    for i in range(pieces):
        for j in range(stack):
            memcpy(out + (i * stack + j) * piece_bytes, frames[j] + i * piece_bytes, piece_bytes)


def assemble_stacks(list frames not None, const int64_t[:, ::1] stacks, cnp.ndarray out not None, int64_t pieces):
    """Fill `out` with stacks of frames, which are buffers of one size.

    Each frame is `pieces` runs of bytes, which a stack interleaves.
    """
    cdef int64_t i, j, held = 0, count = stacks.shape[0], stack = stacks.shape[1]
    if not cnp.PyArray_ISCARRAY(out) or pieces < 1 or count < 1 or not 0 < stack <= 256:
        raise ValueError("the frames do not fit the array")
    cdef int64_t frame_bytes = cnp.PyArray_NBYTES(out) // (count * stack)
    cdef const char *sources[256]
    cdef char *row = <char *>cnp.PyArray_DATA(out)
    cdef bint valid = frame_bytes % pieces == 0 and cnp.PyArray_NBYTES(out) == count * stack * frame_bytes
    mm_expect_batches(2 * cnp.PyArray_NBYTES(out))
    cdef tuple kept = tuple(frames)
    cdef Py_buffer *views = <Py_buffer *>malloc((len(kept) + 1) * sizeof(Py_buffer))
    if views == NULL:
        raise MemoryError
    try:
        for frame in kept:
            PyObject_GetBuffer(frame, &views[held], PyBUF_SIMPLE)
            valid = valid and views[held].len == frame_bytes
            held += 1
        with nogil:
            for i in range(count):
                for j in range(stack):
                    valid = valid and 0 <= stacks[i, j] < held
                    sources[j] = <const char *>views[stacks[i, j]].buf if valid else NULL
                if not valid:
                    break
                if pieces == frame_bytes and stack == 4:
                    mm_weave_bytes(row, sources[0], sources[1], sources[2], sources[3], pieces)
                elif frame_bytes == 3 * pieces:
                    weave(row, sources, stack, pieces, 3)
                else:
                    weave(row, sources, stack, pieces, frame_bytes // pieces)
                row += stack * frame_bytes
    finally:
        for i in range(held):
            PyBuffer_Release(&views[i])
        free(views)
    if not valid:
        raise ValueError("the frames do not fit the array")
