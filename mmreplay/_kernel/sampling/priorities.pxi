# Priorities: a mutable column of *masses*, which are `priority ** alpha`, and a sum tree to draw from it.
#
# The column is the truth, and all processes share it. Each process that samples keeps a tree of its own, whose leaves
# are blocks of 32 rows. An update notes the blocks that it changes in a ring in the live cursor, `changed_blocks`.
# Before a draw, a process recomputes the blocks that were appended, evicted or noted there since its last draw. If the
# ring has overtaken it, it recomputes all blocks.
#
# Invariant: a node is always recomputed from its children, so the tree depends on the column alone. No crash can leave
# it wrong, and drawing takes no lock.

cdef enum:
    BLOCK_SHIFT = 5
    BLOCK = 1 << BLOCK_SHIFT
    QUARTER = 1 << (BLOCK_SHIFT - 2)
    FAN_SHIFT = 4
    FAN = 1 << FAN_SHIFT  # How many children a node has.
    TOP = FAN + 4  # The top level has up to this many nodes, and no parent.
    MAX_LEVELS = 16
    BLOCKS_AT_ONCE = 1024  # An updater puts at most this many blocks into the ring before it counts them.

cdef extern from "sampling/priority_sums.h" nogil:
    float mm_mass(const float *stored, float largest)
    void mm_quarters(const float *stored, float largest, double *ends)
    void mm_choose_quarters()

mm_choose_quarters()


cdef inline int64_t find_share(const double *ends, int64_t count, double *rest) noexcept:
    """Return the index of the share in which `rest` falls, and make `rest` the part that lies inside that share.

    `ends` has the running totals of `count` shares, and `count` is a multiple of 4. If `rest` lies beyond them all, the
    result is `count`.
    """
    cdef double target = rest[0]
    cdef int64_t i, passed = 0
    # The shares are counted by fours and then by ones. A search would mispredict a branch on nearly every draw.
    for i in range(1, count >> 2):
        passed += ends[4 * i - 1] <= target
    passed *= 4
    passed += ((ends[passed] <= target) + (ends[passed + 1] <= target)
               + (ends[passed + 2] <= target) + (ends[passed + 3] <= target))
    # Without a branch: before = ends[passed - 1] if passed else 0.
    cdef uint64_t bits
    cdef double before
    memcpy(&bits, &ends[passed - (passed > 0)], 8)
    bits &= -<uint64_t>(passed > 0)
    memcpy(&before, &bits, 8)
    rest[0] = target - before
    return passed


@cython.final
cdef class Priorities:
    """A task's priorities, and this process's sum tree over them.

    It is safe between threads: every call holds the GIL, and runs no Python code while it uses the tree.
    """

    cdef Cursor cursor
    cdef Column column
    cdef double alpha
    cdef double *memory  # The one allocation that holds the `sums` and `ends` of all levels.
    # Level 0 has a node for each block. Each level is a circular array, in which node k lies at `k & masks[level]`.
    cdef double *sums[MAX_LEVELS]
    cdef double *ends[MAX_LEVELS]  # For each node, the total of its sum and those of its earlier siblings.
    cdef int64_t masks[MAX_LEVELS]
    cdef double top_ends[TOP]  # The same running totals for the top level.
    cdef int levels
    cdef int64_t room  # The most rows that the levels can cover.
    cdef Bounds bounds  # The rows that the tree covers, or is being made to cover.
    cdef Bounds built  # The rows that it covered after the last refresh that ran to its end.
    cdef int64_t changes_seen  # How many of the changed blocks the tree has taken in.
    cdef float largest  # The mass of a row that was never written.

    def __cinit__(self, Column column not None, double alpha):
        if column.dtype.type_num != cnp.NPY_FLOAT or column.row_bytes != 4 or column.shift < BLOCK_SHIFT:
            raise ValueError("impossible priorities")
        self.cursor = column.cursor
        self.column = column
        self.alpha = alpha

    def __dealloc__(self):
        free(self.memory)

    # Updating

    def update(self, cnp.ndarray ids, cnp.ndarray priorities not None, bint write):
        """Check the priorities, and with `write` store them. Ids outside the stored range are skipped.

        Return -1 if all are good. Otherwise store nothing, and return the index of the first priority that is negative,
        not finite, or too large for its mass to be a float32.
        """
        cdef const int64_t *values = id_values(ids)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        if (cnp.PyArray_TYPE(priorities) != cnp.NPY_DOUBLE or not cnp.PyArray_ISCARRAY_RO(priorities)
                or cnp.PyArray_SIZE(priorities) != count or not self.column.updatable()):
            raise ValueError("each id needs one float64 priority")
        cdef const double *given = <double *>cnp.PyArray_DATA(priorities)
        cdef cnp.ndarray scratch = new_vector(count, cnp.NPY_FLOAT)
        cdef float *masses = <float *>cnp.PyArray_DATA(scratch)
        cdef double mass
        cdef Fault fault = Fault(0, NULL, 0)
        for i in range(count):
            if values[i] == -1:
                continue
            mass = pow(given[i], self.alpha)
            if not (given[i] >= 0 and isfinite(given[i]) and mass <= FLT_MAX):
                return i
            # A stored +0.0 means "never written" (see priority_sums.h). So zero is -0.0, and no mass may underflow.
            masses[i] = -0.0 if given[i] == 0 else max(mass, FLT_MIN)
        if not write:
            return -1
        count_write(0)
        for i in range(0, count, BLOCKS_AT_ONCE):
            self.cursor.acquire(&self.cursor.live.update_lock)
            self.write_burst(values + i, masses + i, min(count - i, BLOCKS_AT_ONCE), &fault)
            mm_store(&self.cursor.live.update_lock, 0)
            if fault.code:
                raise_fault(&fault)
        return -1

    cdef void write_burst(self, const int64_t *ids, const float *masses, Py_ssize_t count, Fault *fault) noexcept:
        """Store some masses, and note their blocks in the ring. The caller holds the update lock."""
        cdef CursorState *live = self.cursor.live
        cdef int64_t begun = live.changes_begun, lowest = INT64_MAX
        cdef float largest = self.cursor.largest_mass_now()
        cdef float *stored
        cdef Py_ssize_t i
        cdef Bounds bounds
        if self.cursor.has_changed() or not self.cursor.read_bounds(&bounds):
            fault.code = STALE
            return
        # The blocks are noted before the writes, so that the writes of an updater that dies are still seen.
        for i in range(count):
            live.changed_blocks[(begun + i) & (CHANGED_BLOCKS - 1)] = <uint32_t>(ids[i] >> BLOCK_SHIFT)
        mm_store(&live.changes_begun, begun + count)
        mm_fence()
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.column.prefetch(ids[i + PREFETCH_ROWS])
            if bounds.start <= ids[i] < bounds.stop:
                stored = <float *>self.column.row_to_update(ids[i], fault)
                if stored == NULL:
                    break
                if masses[i] > largest:
                    live.largest_mass = largest = masses[i]
                stored[0] = masses[i]
                lowest = min(lowest, ids[i])
        self.cursor.touch(lowest)
        mm_store(&live.changes_ended, begun + count)

    # The tree

    cdef inline int64_t first_node(self, int level) noexcept:
        return self.bounds.start >> (BLOCK_SHIFT + level * FAN_SHIFT)

    cdef inline int64_t last_node(self, int level) noexcept:
        return (self.bounds.stop - 1) >> (BLOCK_SHIFT + level * FAN_SHIFT)

    cdef inline const float *stored_block(self, int64_t block, float *spare, int64_t *first) except NULL:
        """Return the masses of a block's stored rows, and put the id of the first such row into `first`.

        A block that is only partly stored is copied to `spare`, and filled up with masses that count for nothing.
        """
        cdef Py_ssize_t i
        first[0] = max(block << BLOCK_SHIFT, self.bounds.start)
        cdef Py_ssize_t count = min((block + 1) << BLOCK_SHIFT, self.bounds.stop) - first[0]
        cdef const float *stored = <float *>self.column.row_or_raise(first[0])
        if count == BLOCK:
            return stored
        for i in range(BLOCK):
            spare[i] = stored[i] if i < count else -1
        return spare

    cdef inline int recompute(self, int level, int64_t node) except -1:
        """Recompute a node from its children, or on level 0 from the column."""
        cdef float spare[BLOCK]
        cdef double quarters[4]
        cdef double total = 0
        cdef int64_t i, first, low, high
        cdef const double *sums
        cdef double *ends
        if level == 0:
            mm_quarters(self.stored_block(node, spare, &first), self.largest, quarters)
            total = quarters[3]
        else:
            # A level's size is a multiple of FAN, so siblings lie side by side.
            first = node << FAN_SHIFT
            sums = self.sums[level - 1] + (first & self.masks[level - 1])
            ends = self.ends[level - 1] + (first & self.masks[level - 1])
            low, high = self.first_node(level - 1) - first, self.last_node(level - 1) - first
            for i in range(FAN):
                if low <= i <= high:
                    total += sums[i]
                ends[i] = total
        self.sums[level][node & self.masks[level]] = total

    cdef int recompute_rows(self, int64_t start, int64_t stop) except -1:
        """Recompute every node above the rows from `start` to before `stop`."""
        cdef int level, shift
        cdef int64_t node
        for level in range(self.levels):
            shift = BLOCK_SHIFT + level * FAN_SHIFT
            for node in range(start >> shift, ((stop - 1) >> shift) + 1):
                self.recompute(level, node)

    cdef void announce_bounds(self) noexcept:
        """Announce all stored rows, so that the first scan does not fault the column in page by page."""
        cdef Announcement pending
        cdef Fault fault
        cdef int64_t part, id = self.bounds.start
        cdef const char *row
        pending.count = 0
        while id < self.bounds.stop:
            part = min(self.bounds.stop, (id | self.column.row_mask) + 1) - id
            row = self.column.row(id, &fault)
            if row != NULL:
                announce(&pending, row, 4 * part)
            id += part
        send_announcement(&pending)

    cdef int replay_changes(self, int64_t begun) except -1:
        """Recompute every node above the changed blocks from `changes_seen` to before `begun`."""
        cdef int64_t entry, block, first = self.first_node(0), count = begun - self.changes_seen
        cdef uint32_t *ring = self.cursor.live.changed_blocks
        cdef int level
        for level in range(self.levels):
            if self.last_node(level) - self.first_node(level) < count:  # It is cheaper to recompute the whole level.
                for block in range(self.first_node(level), self.last_node(level) + 1):
                    self.recompute(level, block)
                continue
            for entry in range(self.changes_seen, begun):
                if entry + PREFETCH_ROWS < begun:
                    block = first + <uint32_t>(ring[(entry + PREFETCH_ROWS) & (CHANGED_BLOCKS - 1)] - <uint32_t>first)
                    self.prefetch_children(level, block >> (level * FAN_SHIFT))
                # An entry of the ring holds a block's low 32 bits, which tell apart all blocks of a stored range.
                block = first + <uint32_t>(ring[entry & (CHANGED_BLOCKS - 1)] - <uint32_t>first)
                if block <= self.last_node(0):
                    self.recompute(level, block >> (level * FAN_SHIFT))

    cdef inline bint ring_holds(self, int64_t begun) noexcept:
        """Return whether the ring still has all the changed blocks that the tree has not taken in.

        An updater may have overwritten BLOCKS_AT_ONCE more of them than `begun` counts.
        """
        return 0 <= self.changes_seen <= begun and begun - self.changes_seen <= CHANGED_BLOCKS - BLOCKS_AT_ONCE

    cdef int make_room(self, int64_t rows) except -1:
        """Size the levels for a stored range of `rows` rows. If they have to change, the tree is empty afterwards."""
        cdef int level, levels = 1
        cdef int64_t size, total = 0
        while rows >> (BLOCK_SHIFT + (levels - 1) * FAN_SHIFT) > FAN:
            levels += 1
        if rows <= self.room and levels == self.levels:
            return 0
        self.room = 0
        self.built = Bounds(0, 0)
        for level in range(levels):
            size = 4 * FAN
            while size < (rows >> (BLOCK_SHIFT + level * FAN_SHIFT)) + 2 * FAN + 1:
                size *= 2
            self.masks[level] = size - 1
            total += size
        free(self.memory)
        self.memory = NULL  # The allocation may fail.
        self.memory = <double *>allocated(calloc(2 * total, sizeof(double)))
        self.levels = levels
        self.room = INT64_MAX
        for level in range(levels):
            self.sums[level] = self.sums[level - 1] + self.masks[level - 1] + 1 if level else self.memory
            self.ends[level] = self.sums[level] + total
            self.room = min(self.room, (self.masks[level] + 1 - 2 * FAN) << (BLOCK_SHIFT + level * FAN_SHIFT))
        return 0

    cdef double refresh(self) except -1:
        """Bring the tree up to date, and return its total."""
        cdef CursorState *live = self.cursor.live
        cdef int64_t node, ended = mm_load(&live.changes_ended), begun = mm_load(&live.changes_begun)
        cdef double total = 0
        cdef Bounds built
        self.bounds = self.cursor.checked_bounds()
        self.largest = self.cursor.largest_mass_now()
        self.cursor.require_unchanged()
        if self.bounds.start == self.bounds.stop:
            return 0
        self.make_room(self.bounds.stop - self.bounds.start)
        built = self.built
        self.built = Bounds(0, 0)  # If an error interrupts this refresh, the next one starts afresh.
        cdef bint patched = built.start <= self.bounds.start < built.stop <= self.bounds.stop and self.ring_holds(begun)
        if patched:
            if built.stop < self.bounds.stop:
                self.recompute_rows(built.stop, self.bounds.stop)
            if built.start < self.bounds.start:
                self.recompute_rows(self.bounds.start, self.bounds.start + 1)
            self.replay_changes(begun)
            mm_fence()
        # Updaters may have overwritten the ring while it was replayed, so it is checked again.
        if not patched or not self.ring_holds(mm_load(&live.changes_begun)):
            if built.stop == 0:
                self.announce_bounds()
            self.recompute_rows(self.bounds.start, self.bounds.stop)
        self.built = self.bounds
        self.changes_seen = ended  # Blocks that were begun but not ended are recomputed again next time.
        cdef int top = self.levels - 1
        for node in range(TOP):
            if self.first_node(top) + node <= self.last_node(top):
                total += self.sums[top][(self.first_node(top) + node) & self.masks[top]]
            self.top_ends[node] = total
        return total

    # Drawing

    def total(self):
        """Return the sum of all stored steps' masses."""
        return self.refresh()

    def draw(self, Random random not None, Py_ssize_t count):
        """Draw `count` steps in proportion to their masses. Return (their ids, their masses, the total).

        An id is -1 where rounding or a concurrent update made the draw miss. The caller draws those again.
        """
        cdef cnp.ndarray ids = new_vector(count, cnp.NPY_INT64), found = new_vector(count, cnp.NPY_DOUBLE)
        # The results serve as scratch space. On the way down the tree, they hold each draw's node, and how much of its
        # random number is left. `pick_row` turns those into an id and a mass.
        cdef int64_t *nodes = <int64_t *>cnp.PyArray_DATA(ids)
        cdef double *rests = <double *>cnp.PyArray_DATA(found)
        cdef Py_ssize_t i
        cdef int level
        cdef int64_t passed
        random.begin_call()
        cdef double total = self.refresh()
        for i in range(count):
            rests[i] = random.fraction() * total
            passed = find_share(self.top_ends, TOP, &rests[i]) if total > 0 else TOP
            nodes[i] = self.first_node(self.levels - 1) + passed if passed < TOP else -1
        for level in reversed(range(self.levels - 1)):
            for i in range(count):
                if i + PREFETCH_ROWS < count:
                    prefetch_row(<char *>self.children(level, nodes[i + PREFETCH_ROWS]), FAN * sizeof(double))
                if nodes[i] >= 0:
                    passed = find_share(self.children(level, nodes[i]), FAN, &rests[i])
                    nodes[i] = (nodes[i] << FAN_SHIFT) + passed if passed < FAN else -1
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.prefetch_block(nodes[i + PREFETCH_ROWS])
            if nodes[i] >= 0:
                self.pick_row(&nodes[i], &rests[i])
        random.last_result = ids
        return ids, found, total

    cdef inline double *children(self, int level, int64_t parent) noexcept:
        """Return the running totals of a node's children, which are on `level`."""
        return self.ends[level] + ((parent * FAN) & self.masks[level])

    cdef inline void prefetch_children(self, int level, int64_t node) noexcept:
        """Prefetch what `recompute` will read and write for a node."""
        mm_prefetch(self.sums[level] + (node & self.masks[level]))
        if level == 0:
            self.prefetch_block(node)
        else:
            prefetch_row(<char *>(self.sums[level - 1] + ((node * FAN) & self.masks[level - 1])), FAN * sizeof(double))
            prefetch_row(<char *>self.children(level - 1, node), FAN * sizeof(double))

    cdef inline void prefetch_block(self, int64_t block) noexcept:
        self.column.prefetch(block * BLOCK)
        self.column.prefetch(block * BLOCK + BLOCK // 2)

    cdef inline int pick_row(self, int64_t *node, double *rest) except -1:
        """Finish a draw. Turn `node` from a block into the id of one of its rows, and `rest` into that row's mass."""
        cdef float spare[BLOCK]
        cdef float masses[QUARTER]
        cdef double ends[QUARTER]
        cdef double running = 0
        cdef int64_t i = QUARTER, first, row
        cdef const float *stored = self.stored_block(node[0], spare, &first)
        mm_quarters(stored, self.largest, ends)
        row = find_share(ends, 4, rest) * QUARTER
        if row < BLOCK:
            for i in range(QUARTER):
                masses[i] = mm_mass(stored + row + i, self.largest)
            for i in range(QUARTER):
                running += masses[i]
                ends[i] = running
            i = find_share(ends, QUARTER, rest)
        node[0] = first + row + i if i < QUARTER else -1
        rest[0] = masses[i] if i < QUARTER else 0

    def masses(self, cnp.ndarray ids):
        """Return each step's mass, and 0 for a step outside the stored range."""
        cdef const int64_t *values = id_values(ids)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        cdef cnp.ndarray result = np.zeros(count)
        cdef double *masses = <double *>cnp.PyArray_DATA(result)
        cdef Bounds bounds = self.cursor.checked_bounds()
        cdef float largest = self.cursor.largest_mass_now()
        self.cursor.require_unchanged()
        for i in range(count):
            if i + PREFETCH_ROWS < count:
                self.column.prefetch(values[i + PREFETCH_ROWS])
            if bounds.start <= values[i] < bounds.stop:
                masses[i] = mm_mass(<float *>self.column.row_or_raise(values[i]), largest)
        return result


def importance_weights(cnp.ndarray masses not None, double beta):
    """Return `(the smallest mass / mass) ** beta` for each mass, as float32."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(masses)
    cdef const double *values = <double *>values_of(masses, cnp.NPY_DOUBLE, -1, "the masses must be float64")
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_FLOAT)
    cdef double smallest = INFINITY
    for i in range(count):
        smallest = min(smallest, values[i])
    for i in range(count):
        (<float *>cnp.PyArray_DATA(result))[i] = powf(<float>(smallest / values[i]), <float>beta)
    return result
