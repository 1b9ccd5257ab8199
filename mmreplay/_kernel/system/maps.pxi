# The process's memory maps of chunk files.
#
# The maps stay within two budgets, one for their number and one for their bytes. The oldest map goes first. No
# descriptor is kept for a map.
#
# Invariants:
# - A map is referenced by at most one *bucket*, which is a pointer in a column. It is also referenced by each call
#   that has *pinned* it, in order to use it without the GIL. It is unmapped when the last reference goes.
# - A pointer into a map that is not pinned is valid only until the next map is made or the GIL is released.

cdef struct Map:
    int64_t chunk
    char *base
    int64_t bytes
    int64_t allocated_bytes  # Stores below this offset cannot fail for lack of space.
    int64_t references  # Its bucket counts as one, and so does each pin.
    Map **bucket  # The bucket that points to this map.
    Map *older
    Map *newer

cdef Map map_ring  # The head of a circular list of the maps. Its `newer` is the oldest, and its `older` the newest.
map_ring.older = map_ring.newer = &map_ring
cdef int64_t map_count = 0
cdef int64_t map_budget = 16384  # A quarter of what Linux allows a process by default (vm.max_map_count).
cdef int64_t mapped_bytes = 0  # It includes the maps that only a pin keeps.
cdef int64_t byte_budget = INT64_MAX  # It is worked out anew whenever a map is made.
cdef int64_t largest_map_bytes = 0


def set_map_budget(int64_t count):
    """Limit how many chunks are mapped at once. Return the previous limit."""
    global map_budget
    previous, map_budget = map_budget, max(count, 1)
    return previous


cdef inline void unpin(Map *map) noexcept:
    """Drop one reference to a map, and unmap it if that was the last."""
    global mapped_bytes
    map.references -= 1
    if map.references == 0:
        munmap(map.base, map.bytes)
        mapped_bytes -= map.bytes
        free(map)


cdef void vacate(Map **bucket) noexcept:
    """Empty a bucket. Its map is unmapped as soon as no call has it pinned."""
    global map_count
    cdef Map *map = bucket[0]
    if map == NULL:
        return
    bucket[0] = NULL
    map.older.newer = map.newer
    map.newer.older = map.older
    map_count -= 1
    unpin(map)


def vacate_all():
    """Unmap every chunk, in a forked child."""
    while map_count:
        map_ring.newer.references = 1  # The threads that had pinned it are not in the child.
        vacate(map_ring.newer.bucket)


# A forked child maps what it needs anew. Its parent's maps would keep deleted chunks on the disk.
os.register_at_fork(after_in_child=vacate_all)


cdef inline bint maps_are_crowded() noexcept:
    """Return whether the next map may need the room of older ones. A call should then unpin its maps first."""
    return mapped_bytes > byte_budget - largest_map_bytes


cdef Map *map_into(Map **bucket, int fd, int64_t chunk, int64_t bytes, bint writable, int *code) noexcept:
    """Map a whole file into a bucket, in the place of what the bucket held. On failure, set `code` and return NULL."""
    global map_count, mapped_bytes, byte_budget, largest_map_bytes
    cdef void *base
    vacate(bucket)
    # Under a limit on address space, the maps may take half of the space that the rest of the program is not using.
    cdef int64_t room = mm_address_room(mapped_bytes)
    byte_budget = INT64_MAX if room == INT64_MAX else (room + mapped_bytes) // 2
    largest_map_bytes = max(largest_map_bytes, bytes)
    while map_count >= map_budget or (map_count and mapped_bytes + bytes > byte_budget):
        vacate(map_ring.newer.bucket)
    while True:
        base = mmap(NULL, bytes, PROT_READ | (PROT_WRITE if writable else 0), MAP_SHARED, fd, 0)
        if base != MAP_FAILED:
            break
        if errno != ENOMEM or map_count == 0:
            code[0] = errno
            return NULL
        vacate(map_ring.newer.bucket)
    cdef Map *map = <Map *>malloc(sizeof(Map))
    if map == NULL:
        munmap(base, bytes)
        code[0] = ENOMEM
        return NULL
    map[0] = Map(chunk, <char *>base, bytes, 0, 1, bucket, map_ring.older, &map_ring)
    map_ring.older.newer = map
    map_ring.older = map
    map_count += 1
    mapped_bytes += bytes
    bucket[0] = map
    return map
