# Looking at the live cursors of thousands of tasks in one call.

cdef enum:
    # The bits of the state that `survey_cursors` reports for a cursor.
    IS_STALE = 1  # The cursor is stale or impossible, so its bounds mean nothing.
    IS_AHEAD = 2  # The task has changed since its last commit.
    MAY_HAVE_DISCARDS = 4

    CURSORS_AHEAD = 24  # A survey prefetches the cursor that comes this many after the one that it reads.

SURVEY_STALE = IS_STALE


cdef inline bint is_ahead(CursorState *live) noexcept nogil:
    """Return whether the task has changed since its last commit."""
    cdef int64_t stop = mm_load(&live.stop), capacity = max(mm_load(&live.capacity), 0)
    return (stop != mm_load(&live.committed_stop) or stop < 0
            or max(mm_load(&live.floor), stop - capacity) != mm_load(&live.committed_start)
            or min(mm_load(&live.touched_from), mm_load(&live.syncing_from)) != INT64_MAX)


def survey_cursors(tuple cursors not None, bint with_commits):
    """Return an array of three rows: the cursors' starts, their stops and their states.

    A state can have IS_STALE. It can also have IS_AHEAD if `with_commits`, and MAY_HAVE_DISCARDS if not.
    """
    cdef Py_ssize_t i, count = len(cursors)
    cdef cnp.ndarray result = new_rows((3,), (count,), cnp.NPY_INT64)
    cdef int64_t *found = id_values(result)
    cdef Cursor cursor
    cdef Bounds bounds
    for i in range(count):
        if type(cursors[i]) is not Cursor or (<Cursor>cursors[i]).live == NULL:
            raise TypeError("only cursors can be surveyed")
    for i in range(count):
        if i + CURSORS_AHEAD < count:
            mm_prefetch((<Cursor>cursors[i + CURSORS_AHEAD]).live)
            mm_prefetch((<Cursor>cursors[i + CURSORS_AHEAD]).live.counters)
        cursor = <Cursor>cursors[i]
        bounds = Bounds(0, 0)
        found[2 * count + i] = ((0 if cursor.read_bounds(&bounds) and not cursor.is_stale() else IS_STALE)
                                | (IS_AHEAD if with_commits and is_ahead(cursor.live) else 0)
                                | (0 if with_commits or cursor.has_no_discards_now() else MAY_HAVE_DISCARDS))
        found[i], found[count + i] = bounds.start, bounds.stop
    return result


cdef cnp.ndarray survey_files(Directory directory, tuple paths):
    """Do the work of `Directory.cursors_ahead`. The files are read, not mapped."""
    cdef Py_ssize_t i, count = len(paths)
    cdef cnp.ndarray result = new_vector(count, cnp.NPY_BOOL)
    cdef uint8_t *found = <uint8_t *>cnp.PyArray_DATA(result)
    cdef cnp.ndarray addresses = new_vector(count, cnp.NPY_INTP)
    cdef const char **names = <const char **>cnp.PyArray_DATA(addresses)
    cdef CursorState live
    cdef int64_t head_bytes = <char *>&live.padding - <char *>&live  # `is_ahead` needs no more of the file.
    cdef int fd, no_access_time = MM_NO_ACCESS_TIME
    cdef bytes path
    for i in range(count):
        path = paths[i]  # The tuple keeps it alive.
        names[i] = path
    cdef int root = directory.enter()
    with nogil:
        for i in range(count):
            fd = open_at(root, names[i], O_RDONLY | no_access_time)
            if fd < 0 and errno == EPERM:  # Only a file's owner may use that flag.
                no_access_time = 0
                fd = open_at(root, names[i], O_RDONLY)
            # A file that cannot be opened, for lack of descriptors say, counts as ahead. The caller looks closer.
            found[i] = fd < 0 and errno != ENOENT
            if fd >= 0:
                found[i] = transfer(fd, <char *>&live, head_bytes, 0, False) or is_ahead(&live)
                close(fd)
    directory.leave()
    return result
