# Following streams and episodes through a task's index. storage/index.pxi describes its rows.
#
# The successor of a step is the row that links back to it. Its id is first guessed from the stream's *stride*, which
# is how many ids the step lies after its predecessor. That guess is nearly always right, and saves a look at the
# forward word.

# What comes after a step.
cdef enum Outcome:
    GOES_ON  # There is a next step.
    ENDED  # A flag or `end_episode` has ended the episode.
    CUT  # The episode has not ended, but nothing will ever follow.
    WRITING  # The writer lives, and may add more.

cdef enum:
    REMEMBERED_ENDS = 8192  # The size of the hash table in which `episode_outcome` remembers its answers.

# A step at which a walk through the index stands.
cdef struct Step:
    int64_t id
    Link link


cdef inline int64_t position_of(const Step *step) noexcept:
    return step.link.position_word & LOW_BITS


cdef inline bint same_episode(const Step *one, const Step *other) noexcept:
    return one.id - one.link.first == other.id - other.link.first


@cython.final
cdef class Links:
    """Walks through a task's index. It is safe between threads: every call holds the GIL, and runs no Python code."""

    cdef Cursor cursor
    cdef Column links, forward
    # `begin` resets the rest for each call.
    cdef Bounds bounds
    cdef int64_t known_owner  # The owner number of the last writer that the call checked for being alive, or -1.
    cdef bint known_owner_lives
    cdef int64_t *known_ends  # A hash table. Each value is (an episode's first id + 1) * 4 + its outcome.
    cdef bint knows_ends  # Whether this call has cleared that table yet.

    def __cinit__(self, Column links not None, Column forward not None):
        if links.row_bytes != sizeof(Link) or forward.row_bytes != 4:
            raise ValueError("impossible index")
        self.cursor = links.cursor
        self.links = links
        self.forward = forward

    def __dealloc__(self):
        free(self.known_ends)

    cdef int begin(self) except -1:
        """Begin a call. Allocate the results first, since a garbage collection could let another thread in."""
        self.bounds = self.cursor.checked_bounds()
        self.known_owner = -1
        self.knows_ends = False
        self.cursor.require_unchanged()

    cdef inline int load(self, int64_t id, Step *step) except -1:
        cdef Link *link = <Link *>self.links.row_or_raise(id)
        step.id = id
        step.link = link[0]

    cdef inline int load_stored(self, int64_t id, Step *step) except -1:
        """Load a step whose id comes from the caller. Raise `IdError` unless the task has ever had that step.

        An evicted step can still be read. Once its chunk is deleted, that may raise `StaleRead`.
        """
        if not 0 <= id < self.bounds.stop:
            raise IdError(f"step {id} is not stored")
        return self.load(id, step)

    cdef inline int64_t run(self, Step *step, int64_t most, bint cross) noexcept:
        """Move on by up to `most` steps, for as long as the stream keeps its stride and its chunk. Return how many.

        Without `cross`, stop at the episode's last step. This is faster than `advance`, where each load from memory
        must wait for the one before.
        """
        cdef int64_t moved = 0, id = step.id, stride = max(step.link.back, 1)
        cdef int64_t end = min((id | self.links.row_mask) + 1, self.bounds.stop)
        cdef Map *map = self.links.mapped(id >> self.links.shift)
        if map == NULL:
            return 0
        cdef const Link *link = <Link *>map.base + (id & self.links.row_mask)
        while moved < most and id + stride < end and link[stride].back == stride and (cross or link[stride].first):
            link += stride
            id += stride
            moved += 1
        step.id = id
        step.link = link[0]
        return moved

    cdef inline int advance(self, Step *step, bint cross) except -1:
        """Move on to the next step of the episode, or with `cross` of the stream. Return an `Outcome`."""
        cdef Step following
        cdef int64_t distance = max(step.link.back, 1)
        cdef int outcome
        if step.link.position_word & ENDS and not cross:
            return ENDED
        following.link.back = 0
        if step.id + distance < self.bounds.stop:
            self.load(step.id + distance, &following)
        if following.link.back != distance:
            outcome = self.follow_hint(step, cross, &following)
            if outcome != GOES_ON:
                return outcome
        if position_of(&following) == 0 and not cross:
            return ENDED if self.forward_word(step.id) & MARKED_END else CUT
        step[0] = following
        return GOES_ON

    cdef int follow_hint(self, const Step *step, bint cross, Step *following) except -1:
        """Load the successor that the step's forward word names into `following`. Return an `Outcome`."""
        cdef int64_t word = self.forward_word(step.id)
        cdef int64_t distance = word & LOW_BITS
        if word & MARKED_END and not cross:
            return ENDED
        if word & OPEN:  # The low bits are then an owner number, and no distance.
            if distance != self.known_owner:
                self.known_owner = distance
                self.known_owner_lives = self.cursor.locks.owner_lives(distance)
            return WRITING if self.known_owner_lives else CUT
        if distance == 0:
            return CUT
        if step.id + distance >= self.bounds.stop:
            return WRITING
        self.load(step.id + distance, following)
        return GOES_ON if following.link.back == distance else CUT

    cdef int64_t forward_word(self, int64_t id) except -1:
        return (<uint32_t *>self.forward.row_or_raise(id))[0]

    cdef inline int retreat(self, Step *step) except -1:
        """Move back to the episode's previous step, if that is stored. Return whether it is."""
        if position_of(step) == 0 or step.link.back == 0 or step.id - step.link.back < self.bounds.start:
            return False
        self.load(step.id - step.link.back, step)
        return True

    cdef int seek_position(self, Step *step, int64_t target) except -1:
        """Move as near to the position `target` of the episode as its stored steps allow.

        Return GOES_ON if the position was reached, and else the `Outcome` that was in the way. A `target` of LOW_BITS
        finds the episode's last step. The search leaps by multiples of the stride, and keeps a leap that lands in the
        same episode.
        """
        cdef Step landing
        cdef int64_t id, missing, direction = 1 if target > position_of(step) else -1
        # The way to the last step has an unknown length, so the leaps start small. Otherwise one leap is tried first.
        cdef int64_t leap = 16 if target == LOW_BITS else LOW_BITS
        cdef int outcome
        while True:
            missing = (target - position_of(step)) * direction
            if missing <= 0:
                return GOES_ON
            leap = min(leap, missing)
            if leap > 1:
                id = step.id + direction * leap * max(step.link.back, 1)
                if self.bounds.start <= id < self.bounds.stop:
                    self.load(id, &landing)
                    if same_episode(step, &landing) and (target - position_of(&landing)) * direction >= 0:
                        step[0] = landing
                        leap *= 2
                        continue
                leap //= 4
                continue
            if direction > 0:
                outcome = self.advance(step, False)
            else:
                outcome = GOES_ON if self.retreat(step) else CUT
            if outcome != GOES_ON:
                return outcome
            leap = 2

    cdef int episode_outcome(self, Step *step) except -1:
        """Return the `Outcome` after the last step of this step's episode.

        The answer is remembered during the call. Otherwise, asking for each step of a long episode would take quadratic
        time.
        """
        cdef int64_t key = max(step.id - step.link.first, 0) + 1
        cdef int64_t *entry
        cdef int outcome, probe
        if self.known_ends == NULL:
            self.known_ends = <int64_t *>allocated(malloc(REMEMBERED_ENDS * sizeof(int64_t)))
        if not self.knows_ends:
            memset(self.known_ends, 0, REMEMBERED_ENDS * sizeof(int64_t))
            self.knows_ends = True
        for probe in range(8):  # If all eight entries belong to other episodes, the last one is replaced.
            entry = self.known_ends + (scramble(key) + probe) % REMEMBERED_ENDS
            if entry[0] >> 2 == key:
                return entry[0] & 3
            if entry[0] == 0:
                break
        outcome = self.seek_position(step, LOW_BITS)
        entry[0] = key * 4 + outcome
        return outcome

    def positions(self, cnp.ndarray ids):
        """Return each step's position in its episode, and -1 for padding."""
        return self.read_links(ids, True)

    def first_ids(self, cnp.ndarray ids):
        """Return the id of the first step of each step's episode, and -1 for padding."""
        return self.read_links(ids, False)

    cdef inline cnp.ndarray read_links(self, cnp.ndarray ids, bint wants_positions):
        cdef const int64_t *values = id_values(ids)
        cdef cnp.ndarray result = np.empty_like(ids)
        cdef int64_t *found = id_values(result)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        cdef Step step
        self.begin()
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.links.prefetch(values[i + PREFETCH_ROWS])
            found[i] = -1
            if values[i] != -1:
                self.load_stored(values[i], &step)
                found[i] = position_of(&step) if wants_positions else step.id - step.link.first
        return result

    def count_cuts(self, const int64_t[::1] ids not None):
        """Return (cut, joined): how many of the steps begin an episode, and how many continue one.

        Only those steps count whose predecessor in the stream is stored and has not ended its episode.
        """
        cdef Py_ssize_t i, cut = 0, joined = 0
        cdef Step step
        self.begin()
        for i in range(ids.shape[0]):
            self.load_stored(ids[i], &step)
            if step.link.back == 0 or step.id - step.link.back < self.bounds.start:
                continue
            if position_of(&step) > 0:
                joined += 1
                continue
            self.load(step.id - step.link.back, &step)
            cut += not (step.link.position_word & ENDS or self.forward_word(step.id) & MARKED_END)
        return cut, joined

    def seek(self, const int64_t[::1] ids not None, const int64_t[::1] positions not None):
        """Return the (ids, positions) of the stored steps that are nearest to those positions in the same episodes."""
        cdef Py_ssize_t i, count = ids.shape[0]
        if positions.shape[0] != count:
            raise ValueError("each id needs one position")
        result = np.empty((2, count), np.int64)
        cdef int64_t[:, ::1] found = result
        cdef Step step
        self.begin()
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.links.prefetch(ids[i + PREFETCH_ROWS])
            self.load_stored(ids[i], &step)
            self.seek_position(&step, min(max(positions[i], 0), LOW_BITS))
            found[0, i] = step.id
            found[1, i] = position_of(&step)
        return result[0], result[1]

    def after(self, cnp.ndarray ids, Py_ssize_t length, bint cross):
        """Return (windows, counts). Each window has up to `length` ids from a step on, and is padded with -1.

        With `cross`, a window goes on into the stream's next episodes.
        """
        cdef const int64_t *starts = id_values(ids)
        cdef Py_ssize_t i, j, k, count = cnp.PyArray_SIZE(ids)
        cdef int64_t stride
        if length < 1:
            raise ValueError("a window needs a step")
        cdef cnp.ndarray windows = new_rows((count,), (length,), cnp.NPY_INT64)
        cdef cnp.ndarray counts = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *window
        cdef Step step
        self.begin()
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.links.prefetch(starts[i + PREFETCH_ROWS])
            self.load_stored(starts[i], &step)
            window = <int64_t *>cnp.PyArray_DATA(windows) + i * length
            window[0] = step.id
            k = 1
            while True:
                stride = max(step.link.back, 1)
                for j in range(self.run(&step, length - k, cross)):
                    window[k] = window[k - 1] + stride
                    k += 1
                if k == length or self.advance(&step, cross) != GOES_ON:
                    break
                window[k] = step.id
                k += 1
            (<int64_t *>cnp.PyArray_DATA(counts))[i] = k
            for k in range(k, length):
                window[k] = -1
        return windows, counts

    def before(self, const int64_t[::1] ids not None, Py_ssize_t length):
        """Return the `length` ids before each step in its episode, oldest first, padded with -1 on the left."""
        cdef Py_ssize_t i, k, count = ids.shape[0]
        result = np.full((count, length), -1, np.int64)
        cdef int64_t[:, ::1] windows = result
        cdef Step step
        self.begin()
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.links.prefetch(ids[i + PREFETCH_ROWS])
            self.load_stored(ids[i], &step)
            k = length
            while k > 0 and self.retreat(&step):
                k -= 1
                windows[i, k] = step.id
        return result
