# A set of ids that can be counted and drawn from uniformly. A selection keeps its steps in one.
#
# The ids are divided into blocks of 4,096. A block that has all or none of its ids takes no memory beyond its count,
# so a long run of steps costs only as much as its two ends. Any other block is a bitmap, with a count for each *line*
# of 512 bits, which is one cache line.
#
# The *rank* of an id is the number of members below it. A draw picks a rank, and finds the block, the line, the word
# and the bit that have it. A small set that is searched often between two changes makes a table of its members by rank.

# Unlike `malloc`, these let `tracemalloc` see what a selection holds.
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree, PyMem_RawMalloc

cdef enum:
    SET_SHIFT = 12
    SET_BLOCK = 1 << SET_SHIFT
    SET_LINES = SET_BLOCK >> 9
    SET_WORDS = SET_BLOCK >> 6
    LONGEST_TABLE = 1 << 20  # A larger one would miss the cache as often as a search does.
    DRAWN_AT_ONCE = 64  # How many searches `find_some` runs side by side.

cdef struct Bitmap:
    uint16_t counts[SET_LINES]  # How many bits are set in each line.
    uint64_t words[SET_WORDS]

cdef uint64_t EACH_BYTE = 0x0101010101010101ULL  # Multiplying a byte by this repeats it in all bytes of a word.
cdef uint8_t BIT_OF_BYTE[256][8]  # BIT_OF_BYTE[byte][n] is the position of the byte's nth set bit, counting from 0.


cdef void fill_bit_of_byte() noexcept:
    for byte in range(256):
        for n, position in enumerate([bit for bit in range(8) if byte >> bit & 1]):
            BIT_OF_BYTE[byte][n] = position


fill_bit_of_byte()


cdef inline uint64_t running_bits(uint64_t word) noexcept:
    """Return a word in which each byte counts the set bits of `word` up to the end of that byte."""
    word -= (word >> 1) & 0x55 * EACH_BYTE
    word = (word & 0x33 * EACH_BYTE) + ((word >> 2) & 0x33 * EACH_BYTE)
    return ((word + (word >> 4)) & 0x0f * EACH_BYTE) * EACH_BYTE


cdef inline int64_t bits_in(uint64_t word) noexcept:
    return running_bits(word) >> 56


cdef inline int64_t find_line(const Bitmap *bitmap, int64_t *rank) noexcept:
    """Return the line that has the set bit of that rank, and make `rank` relative to the line. It has no branch."""
    cdef int64_t i, total = 0, line = 0, before = 0
    for i in range(SET_LINES - 1):
        total += bitmap.counts[i]
        line += total <= rank[0]
        before += bitmap.counts[i] & -<int64_t>(total <= rank[0])
    rank[0] -= before
    return line


cdef inline int64_t find_bit(const uint64_t *line, int64_t rank) noexcept:
    """Return the position, within a line, of the set bit of that rank."""
    cdef int64_t i, bits, total = 0, word = 0, before = 0
    for i in range(7):
        bits = bits_in(line[i])
        total += bits
        word += total <= rank
        before += bits & -<int64_t>(total <= rank)
    rank -= before
    cdef uint64_t running = running_bits(line[word])
    # The subtraction compares the rank with all eight running counts at once, and the product adds up the results.
    cdef int shift = 8 * (((((rank * EACH_BYTE | 0x80 * EACH_BYTE) - running) >> 7 & EACH_BYTE) * EACH_BYTE) >> 56)
    return 64 * word + shift + BIT_OF_BYTE[line[word] >> shift & 255][(rank - (running << 8 >> shift & 255)) & 7]


@cython.final
cdef class IdSet:
    """A set of ids from `start` on. Lower ids are never members. It is safe between threads: each call holds the GIL.
    """

    cdef int64_t start
    cdef int64_t first_block, blocks, room
    # These three arrays lie in one allocation. Each has `room` values, and index 0 is the block `first_block`.
    cdef Bitmap **bitmaps  # A block that is full or empty has NULL.
    cdef int64_t *counts
    cdef int64_t *before  # How many members the earlier blocks have.
    cdef int64_t counted  # `before` is up to date as far as this index. `rank_of` computes the rest.
    cdef uint32_t *table  # By rank, each id's distance from the beginning of the first block. It may be NULL.
    cdef int64_t searches  # How many ranks were searched for since the last change.

    def __cinit__(self, int64_t start):
        if not 0 <= start < ID_LIMIT:
            raise ValueError("impossible id")
        self.start, self.first_block = start, start >> SET_SHIFT
        self.grow_to(start)

    def __dealloc__(self):
        cdef int64_t i
        for i in range(self.blocks):
            PyMem_RawFree(self.bitmaps[i])
        PyMem_RawFree(self.bitmaps)
        PyMem_RawFree(self.table)

    def copy(self):
        cdef IdSet other = IdSet(self.start)
        cdef int64_t i
        other.grow_to((self.first_block + self.blocks - 1) << SET_SHIFT)
        for i in range(self.blocks):
            other.counts[i] = self.counts[i]
            if self.bitmaps[i] != NULL:
                other.bitmaps[i] = <Bitmap *>allocated(PyMem_RawMalloc(sizeof(Bitmap)))
                other.bitmaps[i][0] = self.bitmaps[i][0]
        return other

    cdef int grow_to(self, int64_t id) except -1:
        """Add empty blocks until one covers the id."""
        cdef int64_t room, blocks = (id >> SET_SHIFT) - self.first_block + 1
        cdef Bitmap **memory
        if blocks > self.room:
            room = 2 * blocks
            memory = <Bitmap **>allocated(PyMem_RawCalloc(3 * room + 1, sizeof(int64_t)))
            if self.blocks:
                memcpy(memory, self.bitmaps, self.blocks * sizeof(int64_t))
                memcpy(memory + room, self.counts, self.blocks * sizeof(int64_t))
            PyMem_RawFree(self.bitmaps)
            self.bitmaps, self.counts, self.before = memory, <int64_t *>memory + room, <int64_t *>memory + 2 * room
            self.room = room
            self.counted = 0
        self.blocks = max(self.blocks, blocks)

    cdef inline bint has(self, int64_t id) noexcept:
        cdef int64_t block = (id >> SET_SHIFT) - self.first_block
        if id < self.start or block >= self.blocks:
            return False
        if self.bitmaps[block] == NULL:
            return self.counts[block] != 0
        return self.bitmaps[block].words[(id & (SET_BLOCK - 1)) >> 6] >> (id & 63) & 1

    cdef int put_word(self, int64_t id, uint64_t mask, uint64_t bits) except -1:
        """In the word that holds `id`, replace the bits under `mask` by those of `bits`. The id is at least `start`."""
        cdef int64_t i, block = (id >> SET_SHIFT) - self.first_block, offset = (id & (SET_BLOCK - 1)) >> 6
        if block >= self.blocks:
            self.grow_to(id)
        cdef Bitmap *bitmap = self.bitmaps[block]
        cdef uint64_t old = bitmap.words[offset] if bitmap != NULL else -<uint64_t>(self.counts[block] != 0)
        cdef uint64_t new = (old & ~mask) | (bits & mask)
        if new == old:
            return 0
        if bitmap == NULL:
            bitmap = <Bitmap *>allocated(PyMem_RawMalloc(sizeof(Bitmap)))
            # The block was full or empty, so `old` is all ones or all zeros.
            memset(bitmap.words, old & 255, sizeof(bitmap.words))
            for i in range(SET_LINES):
                bitmap.counts[i] = old & 512
            self.bitmaps[block] = bitmap
        bitmap.words[offset] = new
        bitmap.counts[offset >> 3] += bits_in(new) - bits_in(old)
        self.counts[block] += bits_in(new) - bits_in(old)
        self.counted = min(self.counted, block)
        if self.counts[block] == 0 or self.counts[block] == SET_BLOCK:
            PyMem_RawFree(bitmap)
            self.bitmaps[block] = NULL
        return 0

    def assign(self, int64_t first, const uint8_t[::1] flags not None):
        """Make each id from `first` on a member or not, as its flag says."""
        if not 0 <= first < ID_LIMIT:
            raise ValueError("impossible id")
        cdef int64_t id = max(first, self.start), stop = first + flags.shape[0], each, end
        cdef uint64_t mask, bits
        while id < stop:
            mask = bits = 0
            end = min((id | 63) + 1, stop)
            for each in range(id, end):
                mask |= <uint64_t>1 << (each & 63)
                bits |= <uint64_t>(flags[each - first] != 0) << (each & 63)
            self.put_word(id, mask, bits)
            id = end

    def assign_episodes(self, Links index not None, const int64_t[::1] last_ids not None, bint is_member, IdSet among):
        """Add the stored steps of some episodes to the set, or without `is_member` remove them.

        Each episode is followed back from its step in `last_ids`. If `among` is given, only its members are added, and
        the other steps are removed. A step counts as stored from the set's `start` on, although a writer may have
        evicted it since.
        """
        cdef Py_ssize_t i
        cdef Step step
        index.begin()
        index.bounds.start = self.start
        for i in range(last_ids.shape[0]):
            if last_ids[i] < self.start:
                continue
            index.load_stored(last_ids[i], &step)
            while step.id >= self.start:
                self.put_word(step.id, <uint64_t>1 << (step.id & 63),
                              -<uint64_t>(is_member and (among is None or among.has(step.id))))
                if not index.retreat(&step):
                    break

    def add(self, const int64_t[::1] ids not None):
        cdef Py_ssize_t i
        for i in range(ids.shape[0]):
            if self.start <= ids[i] < ID_LIMIT:
                self.put_word(ids[i], <uint64_t>1 << (ids[i] & 63), -<uint64_t>1)

    def add_runs(self, const int64_t[:, ::1] runs not None):
        """Add the ids of each row (start, stop)."""
        cdef Py_ssize_t i
        cdef int64_t id, end
        if runs.shape[1] != 2:
            raise ValueError("each run needs a start and a stop")
        for i in range(runs.shape[0]):
            id = max(runs[i, 0], self.start)
            while id < min(runs[i, 1], ID_LIMIT):
                end = min((id | 63) + 1, runs[i, 1])
                self.put_word(id, -<uint64_t>1 >> (64 - (end - id)) << (id & 63), -<uint64_t>1)
                id = end

    def drop_below(self, int64_t start):
        """Raise `start`, which removes the members below it."""
        cdef int64_t i, gone = min((start >> SET_SHIFT) - self.first_block, self.blocks)
        if not self.start < start < ID_LIMIT:
            return
        if gone:
            for i in range(self.blocks):
                if i < gone:
                    PyMem_RawFree(self.bitmaps[i])
                self.bitmaps[i] = self.bitmaps[i + gone] if i + gone < self.blocks else NULL
                self.counts[i] = self.counts[i + gone] if i + gone < self.blocks else 0
            self.blocks = max(self.blocks - gone, 1)
            self.counted = 0
        self.start, self.first_block = start, start >> SET_SHIFT

    cdef int64_t rank_of(self, int64_t id) noexcept:
        """Return how many bits are set below the id. Some of them may lie below `start`, so only differences count."""
        cdef int64_t i, block = (max(id, self.start) >> SET_SHIFT) - self.first_block
        cdef int64_t offset = max(id, self.start) & (SET_BLOCK - 1)
        if self.counted < self.blocks:
            PyMem_RawFree(self.table)
            self.table, self.searches = NULL, 0
        for i in range(self.counted, self.blocks):
            self.before[i + 1] = self.before[i] + self.counts[i]
        self.counted = self.blocks
        if block >= self.blocks:
            return self.before[self.blocks]
        cdef Bitmap *bitmap = self.bitmaps[block]
        if bitmap == NULL:
            return self.before[block] + (offset if self.counts[block] else 0)
        cdef int64_t rank = self.before[block]
        for i in range(offset >> 9):
            rank += bitmap.counts[i]
        for i in range(offset >> 9 << 3, offset >> 6):
            rank += bits_in(bitmap.words[i])
        return rank + bits_in(bitmap.words[offset >> 6] & ((<uint64_t>1 << (offset & 63)) - 1))

    def count(self, int64_t first, int64_t last):
        """Return how many members lie from `first` to before `last`."""
        return max(self.rank_of(last) - self.rank_of(first), 0)

    cdef void find_some(self, int64_t *ranks, Py_ssize_t count) noexcept:
        """Turn up to DRAWN_AT_ONCE ranks into ids. The searches run side by side, so their cache misses overlap."""
        cdef int64_t blocks[DRAWN_AT_ONCE]
        cdef int64_t lines[DRAWN_AT_ONCE]
        cdef int64_t half, span = self.blocks
        cdef Py_ssize_t i
        cdef Bitmap *bitmap
        memset(blocks, 0, sizeof(blocks))
        while span > 1:
            half = span >> 1
            for i in range(count):
                blocks[i] += half & -<int64_t>(self.before[blocks[i] + half] <= ranks[i])
            span -= half
        for i in range(count):
            ranks[i] -= self.before[blocks[i]]
            mm_prefetch(self.bitmaps[blocks[i]])
        for i in range(count):
            bitmap = self.bitmaps[blocks[i]]
            if bitmap != NULL:
                lines[i] = find_line(bitmap, &ranks[i])
                prefetch_row(<char *>(bitmap.words + 8 * lines[i]), 64)
        for i in range(count):
            bitmap = self.bitmaps[blocks[i]]
            if bitmap != NULL:
                ranks[i] = 512 * lines[i] + find_bit(bitmap.words + 8 * lines[i], ranks[i])
            ranks[i] += (self.first_block + blocks[i]) << SET_SHIFT

    cdef void find(self, int64_t *ranks, Py_ssize_t count) noexcept:
        """Turn ranks into ids, in place. Call `rank_of` first, which brings `before` up to date."""
        cdef Py_ssize_t i
        # An entry is much cheaper than a search, so making the table adds little to what the searches have cost.
        if self.table == NULL and 4 * self.searches > self.before[self.blocks]:
            self.make_table()
        if self.table != NULL:
            for i in range(count):
                ranks[i] = (self.first_block << SET_SHIFT) + self.table[ranks[i]]
            return
        self.searches += count
        for i in range(0, count, DRAWN_AT_ONCE):
            self.find_some(ranks + i, min(count - i, DRAWN_AT_ONCE))

    cdef void make_table(self) noexcept:
        """Fill `table`, unless the set is too large or there is no memory."""
        cdef int64_t block, offset, rank = 0
        cdef uint64_t word
        if self.before[self.blocks] > LONGEST_TABLE or self.blocks >> (32 - SET_SHIFT):
            return
        self.table = <uint32_t *>PyMem_RawMalloc(self.before[self.blocks] * sizeof(uint32_t))
        for block in range(self.blocks if self.table != NULL else 0):
            for offset in range(SET_WORDS if self.counts[block] else 0):
                word = -<uint64_t>1 if self.bitmaps[block] == NULL else self.bitmaps[block].words[offset]
                while word:
                    self.table[rank] = (block << SET_SHIFT) + 64 * offset + bits_in(~word & (word - 1))
                    rank += 1
                    word &= word - 1

    def at(self, cnp.ndarray positions, int64_t first, int64_t last):
        """Number the members from `first` to before `last` from 0 on, and return those with the given `positions`.

        Raise `StaleRead` if the range has too few members.
        """
        cdef cnp.ndarray ids = positions.copy()
        cdef int64_t *ranks = id_values(ids)
        cdef int64_t lowest = self.rank_of(first), count = self.rank_of(last) - lowest
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(ids)):
            if not 0 <= ranks[i] < count:
                raise StaleRead
            ranks[i] += lowest
        self.find(ranks, cnp.PyArray_SIZE(ids))
        return ids

    def draw(self, Random random not None, int64_t first, int64_t last, Py_ssize_t count):
        """Draw `count` members of the range uniformly. Raise `StaleRead` if it has none."""
        cdef cnp.ndarray ids = new_vector(count, cnp.NPY_INT64)
        cdef int64_t *ranks = id_values(ids)
        random.begin_call()
        cdef int64_t lowest = self.rank_of(first), size = self.rank_of(last) - lowest
        cdef Py_ssize_t i
        if size <= 0:
            raise StaleRead
        for i in range(count):
            ranks[i] = lowest + random.below(size)
        self.find(ranks, count)
        random.last_result = ids
        return ids

    def contains(self, cnp.ndarray ids):
        cdef const int64_t *values = id_values(ids)
        cdef cnp.ndarray result = np.empty((<object>ids).shape, bool)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(ids)):
            cnp.PyArray_BYTES(result)[i] = self.has(values[i])
        return result
