# Deduplicated fields, whose values are stacks of frames that consecutive steps share.
#
# On the way in, `RecentFrames` finds each frame of a new step among those of its stream's last step, so that only new
# frames are stored. A step then holds *references*, which are the numbers of its frames' entries (see packs.pxi). On
# the way out, `assemble_stacks` puts the frames together again.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize

cdef struct KnownFrame:
    const char *frame
    int64_t reference

# What is remembered of one stream.
cdef struct StreamFrames:
    int64_t count  # How many distinct frames its last step has.
    int64_t *references  # Room for `lanes` references, and then for as many frames. It is NULL before the first step.
    int64_t pending  # One more than the row of its newest step in the current call, or 0 if it has none there.


@cython.final
cdef class RecentFrames:
    """A copy of the frames of each stream's last step, with their references.

    Steps come as `stacks`, which has an array of the shape (steps, stack, bytes of a frame) for each field. `streams`
    gives each step's stream. `references` has the shape (fields, steps, stack). `lanes` is the most distinct frames
    that a step can have.

    It is safe between threads. While one thread uses it, the others work as if it remembered nothing.
    """

    cdef int64_t lanes, frame_bytes
    cdef StreamFrames *each
    cdef int64_t room  # How many streams `each` holds.
    cdef bint is_busy

    def __cinit__(self, int64_t lanes, int64_t frame_bytes):
        # The methods keep arrays of 512 frames, or twice that, on the C stack.
        if not (0 < lanes <= 512 and 0 < frame_bytes <= <int64_t>1 << 40):
            raise ValueError("impossible frames")
        self.lanes = lanes
        self.frame_bytes = frame_bytes

    def __dealloc__(self):
        cdef int64_t i
        for i in range(self.room):
            free(self.each[i].references)
        free(self.each)

    cdef int begin(self, tuple stacks, cnp.ndarray streams, cnp.ndarray references, const char **values) except -1:
        """Begin a call: check its arguments, make room for its streams, and set `is_busy`.

        The address of each field's frames is put into `values`.
        """
        cdef const int64_t *numbers = id_values(streams)
        cdef int64_t i, needed = 0, steps = cnp.PyArray_SIZE(streams)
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
        cdef StreamFrames *grown
        if needed > self.room:
            grown = <StreamFrames *>allocated(realloc(self.each, needed * sizeof(StreamFrames)))
            memset(grown + self.room, 0, (needed - self.room) * sizeof(StreamFrames))
            self.each, self.room = grown, needed
        self.is_busy = True

    cdef inline char *kept_frame(self, StreamFrames *recent, int64_t i) noexcept nogil:
        return <char *>(recent.references + self.lanes) + i * self.frame_bytes

    cdef int64_t frames_of(self, int64_t step, const char **values, const int64_t *references,
                           const cnp.npy_intp *shape, KnownFrame *found) noexcept nogil:
        """List a step's distinct frames in `found`, in order. Return how many there are."""
        cdef int64_t field, position, i, reference, count = 0, steps = shape[1], stack = shape[2]
        for field in range(shape[0]):
            for position in range(stack):
                reference = references[(field * steps + step) * stack + position]
                i = 0
                while i < count and found[i].reference != reference:
                    i += 1
                if i == count:
                    found[count] = KnownFrame(values[field] + (step * stack + position) * self.frame_bytes, reference)
                    count += 1
        return count

    def match(self, tuple stacks not None, cnp.ndarray streams not None, int64_t first_id, int64_t reach,
              cnp.ndarray references not None):
        """Fill in the references. Return (the new frames end to end, the sizes of the steps' entries).

        A new frame gets a negative reference, as `PackWrite` expects. `first_id` is a guess at the first step's id. A
        frame that was stored more than `reach` steps back is stored again.
        """
        cdef const char *values[512]
        streams = streams.copy()  # It is checked once and used later, so no other thread may change it.
        cdef int64_t i, fresh = 0, steps = cnp.PyArray_SIZE(streams)
        cdef cnp.ndarray sizes = new_rows((steps,), (self.lanes,), cnp.NPY_INT64)
        cdef int64_t *entries = id_values(sizes)
        cdef const int64_t *numbers = id_values(streams)
        cdef int64_t *found = id_values(references)
        if not (0 <= first_id < ID_LIMIT // self.lanes and 0 <= reach <= LOW_BITS + 1):
            raise ValueError("impossible reach")
        if self.is_busy:
            return RecentFrames(self.lanes, self.frame_bytes).match(stacks, streams, first_id, reach, references)
        self.begin(stacks, streams, references, values)
        if steps * self.lanes * self.frame_bytes >= 4 * RELEASE_GIL_BYTES:
            with nogil:
                fresh = self.match_steps(values, numbers, first_id, reach, found, references.shape, entries)
        else:
            fresh = self.match_steps(values, numbers, first_id, reach, found, references.shape, entries)
        self.is_busy = False
        data = PyBytes_FromStringAndSize(NULL, fresh * self.frame_bytes)
        cdef char *out = data
        # `match_steps` has left addresses in `entries`. Copy those frames, and replace each address by a size.
        for i in range(steps * self.lanes):
            if entries[i]:
                out = <char *>memcpy(out, <const char *>entries[i], self.frame_bytes) + self.frame_bytes
            entries[i] = self.frame_bytes if entries[i] else -1
        return data, sizes

    cdef int64_t match_steps(self, const char **values, const int64_t *streams, int64_t first_id, int64_t reach,
                             int64_t *references, const cnp.npy_intp *shape, int64_t *entries) noexcept nogil:
        """Do the work of `match`. Set each entry to its new frame's address, or 0, and return how many are new."""
        cdef KnownFrame last[512]
        cdef KnownFrame known[1024]  # The frames that a step may reuse: its predecessor's, and then its own new ones.
        cdef int64_t step, field, position, i, last_count, count, lane, fresh = 0, steps = shape[1], stack = shape[2]
        cdef int64_t reference, entry  # `entry` counts from the first entry of these steps.
        cdef const char *frame
        cdef StreamFrames *recent
        memset(entries, 0, steps * self.lanes * sizeof(int64_t))
        for step in range(steps):
            recent = &self.each[streams[step]]
            if recent.pending:
                last_count = self.frames_of(recent.pending - 1, values, references, shape, last)
            else:
                for i in range(recent.count):
                    last[i] = KnownFrame(self.kept_frame(recent, i), recent.references[i])
                last_count = recent.count
            count = lane = 0
            # The candidates are the last step's frames that are still within reach, the newest first.
            for i in reversed(range(last_count)):
                reference = last[i].reference
                entry = reference - first_id * self.lanes if reference >= 0 else -1 - reference
                if entry >= (step - reach) * self.lanes:
                    known[count] = last[i]
                    count += 1
            for field in range(shape[0]):
                for position in range(stack):
                    frame = values[field] + (step * stack + position) * self.frame_bytes
                    i = 0
                    while i < count and memcmp(known[i].frame, frame, self.frame_bytes) != 0:
                        i += 1
                    if i == count:
                        known[count] = KnownFrame(frame, -1 - (step * self.lanes + lane))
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
        """Keep the frames of each stream's last step. Call it after the append, which makes the references final."""
        cdef const char *values[512]
        cdef KnownFrame last[512]
        cdef const int64_t *numbers = id_values(streams)
        cdef const int64_t *found = id_values(references)
        cdef int64_t step, i, steps = cnp.PyArray_SIZE(streams)
        cdef StreamFrames *recent
        if first_outside(references, 0, INT64_MAX) is not None:
            raise ValueError("the steps have not been stored")
        if self.is_busy:
            return
        self.begin(stacks, streams, references, values)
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


cdef inline void interleave(char *out, const char **frames, int64_t stack, int64_t pieces,
                            int64_t piece_bytes) noexcept nogil:
    """Interleave frames: write the first piece of each, then the second piece of each, and so on."""
    cdef int64_t i, j
    for i in range(pieces):
        for j in range(stack):
            memcpy(out + (i * stack + j) * piece_bytes, frames[j] + i * piece_bytes, piece_bytes)


def assemble_stacks(list frames not None, const int64_t[:, ::1] stacks, cnp.ndarray out not None, int64_t pieces):
    """Fill `out` with stacks of frames.

    `frames` are buffers of one size, and each row of `stacks` lists indexes into them. Each frame consists of `pieces`
    runs of bytes, which a stack interleaves. With one piece, a stack's frames lie end to end.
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
    cdef Py_buffer *views = <Py_buffer *>allocated(malloc((len(kept) + 1) * sizeof(Py_buffer)))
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
                elif frame_bytes == 3 * pieces:  # These are RGB pixels. A constant size makes their copies faster.
                    interleave(row, sources, stack, pieces, 3)
                else:
                    interleave(row, sources, stack, pieces, frame_bytes // pieces)
                row += stack * frame_bytes
    finally:
        for i in range(held):
            PyBuffer_Release(&views[i])
        free(views)
    if not valid:
        raise ValueError("the frames do not fit the array")
