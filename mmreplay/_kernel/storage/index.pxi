# The index row of a step, and its checksum. docs/format.md specifies both.

cdef extern from "storage/crc32c.h" nogil:
    uint32_t mm_crc(const char *data, size_t bytes)
    void mm_digest(uint32_t *digests, const char *rows, size_t count, size_t row_bytes, uint32_t factor)
    void mm_choose_crc()

mm_choose_crc()

cdef struct Link:
    uint32_t checksum
    uint32_t back  # Ids back to the stream's previous step; 0 if it has none.
    uint32_t first  # Ids back to the episode's first step.
    uint32_t place  # The position in the episode, and two flags.

cdef uint32_t LOW_BITS = (1U << 30) - 1
# In `place`:
cdef uint32_t ENDS = 1U << 31  # `terminals` or `truncations` is set.
cdef uint32_t CLOSES_APPEND = 1U << 30
# In a forward word, whose low bits are otherwise the distance to the stream's next step, or 0:
cdef uint32_t MARKED_END = 1U << 31  # `end_episode` was called after this step.
cdef uint32_t OPEN = 1U << 30  # The stream may go on; the low bits name its owner.

cdef packed struct Sealed:
    int64_t id
    uint32_t digest
    uint32_t back
    uint32_t first
    uint32_t place
    uint32_t previous


cdef inline uint32_t checksum_of(int64_t id, uint32_t digest, const Link *link, uint32_t previous) noexcept nogil:
    # The id ties a row to its place. The previous checksum ties it to its history, so that rows
    # which a dead writer left past `stop` cannot be taken for the successors of newer ones.
    cdef Sealed sealed = Sealed(id, digest, link.back, link.first, link.place, previous)
    return mm_crc(<char *>&sealed, sizeof(Sealed))


def crc32c(bytes data):
    return mm_crc(data, len(data))


def add_digests(uint32_t[::1] digests not None, cnp.ndarray rows not None, uint32_t factor):
    """Add one column's part to the digests of its rows."""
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
    """Whether each row from `start` on matches its checksum; `previous` is that of the row before."""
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
