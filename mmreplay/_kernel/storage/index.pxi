# The index of a task, and the checksums of its steps. "The index" in docs/format.md specifies both.
#
# Each step has a *link*, which never changes, and a *forward word*, which does. The link leads back to earlier steps
# of its stream. The forward word is a hint at the next one.
#
# Three words are kept apart here. A *CRC* is the CRC-32C of one value. A step's *digest* is the sum of the CRCs of its
# immutable values, each multiplied by its column's *factor*. A step's *checksum* is the CRC-32C of a `ChecksumInput`,
# which holds the digest and the link. Of the three, the link stores only the checksum.

cdef extern from "storage/crc32c.h" nogil:
    uint32_t mm_crc(const char *data, size_t bytes)
    void mm_digest(uint32_t *digests, const char *rows, size_t count, size_t row_bytes, uint32_t factor)
    void mm_choose_crc()

mm_choose_crc()

cdef struct Link:
    uint32_t checksum
    uint32_t back  # How many ids back the stream's previous step lies, or 0 if there is none.
    uint32_t first  # How many ids back the episode's first step lies.
    uint32_t position_word  # The low bits are the step's position in its episode. The two high bits are flags.

cdef uint32_t LOW_BITS = (1U << 30) - 1  # It masks off a word's two flags, and is the largest position or distance.
# The flags in `position_word`:
cdef uint32_t ENDS = 1U << 31  # The step's `terminals` or `truncations` end its episode.
cdef uint32_t CLOSES_APPEND = 1U << 30  # The step is the last of its append.
# The flags in a forward word. Without OPEN, its low bits are the distance to the stream's next step, or 0.
cdef uint32_t MARKED_END = 1U << 31  # `end_episode` was called after this step.
cdef uint32_t OPEN = 1U << 30  # The stream may go on. The low bits are its writer's owner number (lock_file.pxi).

# The bytes whose CRC is a step's checksum.
cdef packed struct ChecksumInput:
    int64_t id
    uint32_t digest
    uint32_t back
    uint32_t first
    uint32_t position_word
    uint32_t previous  # The checksum of step `id - 1`.


cdef inline uint32_t checksum_of(int64_t id, uint32_t digest, const Link *link, uint32_t previous) noexcept nogil:
    # The id ties a row to its position in the log. The previous checksum ties it to its history, so that rows
    # which a dead writer left past `stop` cannot be taken for the successors of newer ones.
    cdef ChecksumInput covered = ChecksumInput(id, digest, link.back, link.first, link.position_word, previous)
    return mm_crc(<char *>&covered, sizeof(ChecksumInput))


def crc32c(bytes data):
    return mm_crc(data, len(data))


def add_digests(uint32_t[::1] digests not None, cnp.ndarray rows not None, uint32_t factor):
    """Add `factor` times the CRC of each row to that row's digest."""
    if rows.ndim == 0 or rows.shape[0] != digests.shape[0] or not cnp.PyArray_IS_C_CONTIGUOUS(rows):
        raise ValueError("each digest needs one contiguous row")
    cdef size_t count = digests.shape[0]
    if count == 0:
        return
    cdef size_t row_bytes = cnp.PyArray_NBYTES(rows) // count
    cdef char *data = <char *>cnp.PyArray_DATA(rows)
    with nogil:
        mm_digest(&digests[0], data, count, row_bytes, factor)


def intact_rows(int64_t start, uint32_t previous, const uint32_t[:, ::1] links not None,
                const uint32_t[::1] digests not None):
    """Return whether each row from `start` on matches its checksum. `previous` is the checksum of the row before."""
    if links.shape[0] != digests.shape[0] or links.shape[1] != 4:
        raise ValueError("each digest needs one link")
    result = np.empty(links.shape[0], np.uint8)
    cdef uint8_t[::1] intact = result
    cdef Py_ssize_t i
    cdef const Link *link
    for i in range(links.shape[0]):
        link = <const Link *>&links[i, 0]
        intact[i] = checksum_of(start + i, digests[i], link, previous) == link.checksum
        previous = link.checksum
    return result.view(np.bool_)
