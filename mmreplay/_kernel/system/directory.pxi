# A buffer's open directory, and the file operations inside it.
#
# Files are named relative to the directory's descriptor, so a handle never reaches into another buffer that has
# taken its path.
#
# The operations that a commit needs take lists of files, and release the GIL once for the whole list. A background
# thread waits up to 5 ms for the GIL after each call that released it. So a commit that made its system calls one
# by one would crawl beside a busy training loop.

cdef enum:
    # An error code that is used along with the errno values: the file is not a regular one of the expected size.
    WRONG_SIZE = -1

cdef enum Action:
    START_SYNC, SYNC, WRITE, RENAME, LINK, REMOVE, SET_TIME

# One file of the list that `Directory.apply` works through.
cdef struct Operation:
    const char *path
    const char *argument  # The content to write, the new name, or the time.
    int64_t bytes  # The size of the content to write.


cdef inline int open_at(int directory, const char *path, int flags) noexcept nogil:
    """Open a file as `openat` does. A FIFO cannot hang the call, and a symbolic link cannot redirect a write."""
    flags |= O_CLOEXEC | O_NONBLOCK | (O_NOFOLLOW if flags & O_RDWR else 0)
    cdef int fd = openat(directory, path, flags, 0o666)
    while fd < 0 and errno == EINTR:
        fd = openat(directory, path, flags, 0o666)
    return fd


cdef int open_sized(int directory, const char *path, int flags, int64_t bytes, int *code,
                    bint or_more=False) noexcept nogil:
    """Open a regular file that has exactly `bytes` bytes, or with `or_more` at least that many.

    With O_CREAT, a file of another size is resized. On failure, set `code` and return -1.
    """
    cdef struct_stat status
    cdef int fd = open_at(directory, path, flags)
    if fd < 0 or fstat(fd, &status) != 0:
        code[0] = errno
    elif or_more and S_ISREG(status.st_mode) and status.st_size > bytes:
        return fd
    elif not S_ISREG(status.st_mode) or (status.st_size != bytes and not flags & O_CREAT):
        code[0] = WRONG_SIZE
    elif status.st_size != bytes and ftruncate(fd, bytes) != 0:
        code[0] = errno
    else:
        return fd
    if fd >= 0:
        close(fd)
    return -1


cdef int transfer(int fd, char *data, int64_t bytes, int64_t offset, bint writing) noexcept nogil:
    """Read or write the whole range. Return 0, an errno value, or WRONG_SIZE if the file ends too soon."""
    cdef int64_t done
    while bytes > 0:
        done = pwrite(fd, data, bytes, offset) if writing else pread(fd, data, bytes, offset)
        if done < 0 and errno == EINTR:
            continue
        if done <= 0:
            return errno if done < 0 else WRONG_SIZE
        data += done
        offset += done
        bytes -= done
    return 0


cdef int perform(int directory, Action action, Operation *operation, bint is_last) noexcept nogil:
    """Do one operation of a list, and return 0 or an error code. `is_last` marks the list's end, for `mm_sync`."""
    cdef int code = 0
    if action == RENAME:
        return errno if renameat(directory, operation.path, directory, operation.argument) != 0 else 0
    if action == LINK:
        return errno if linkat(directory, operation.path, directory, operation.argument, AT_SYMLINK_FOLLOW) != 0 else 0
    if action == SET_TIME:
        mm_set_time(directory, operation.path, (<const int64_t *>operation.argument)[0])
        return 0
    if action == REMOVE:
        return errno if unlinkat(directory, operation.path, 0) != 0 and errno != ENOENT else 0
    cdef int fd = open_at(directory, operation.path, O_RDWR | O_CREAT | O_TRUNC if action == WRITE else O_RDONLY)
    if fd < 0:
        return errno
    if action == WRITE:
        code = transfer(fd, <char *>operation.argument, operation.bytes, 0, True)
    elif action == START_SYNC:
        mm_start_sync(fd)
    else:
        code = mm_sync(fd, is_last)
    close(fd)
    return code


def rename_or_exchange(str source not None, str target not None, bint exchange):
    """Swap two paths, or without `exchange` rename to a path that must be free. Return 0 or an errno value."""
    return mm_rename_or_exchange(os.fsencode(source), os.fsencode(target), exchange)


cdef class Directory:
    """The open root directory of a buffer. It is safe between threads.

    A subclass that sets `is_remote` supplies the chunks through a method `open_chunk(name, size, or_more)`. That method
    returns a descriptor, or -1. After -1, the subclass's `failure` returns the error to raise.
    """

    cdef readonly int fd
    cdef public str path
    cdef public bint is_remote
    cdef int users  # How many calls are using the descriptor without the GIL. It stays open until they end.
    cdef bint closed

    def __cinit__(self, str path, *_):
        self.fd = -1
        self.path = path
        self.fd = open_at(AT_FDCWD, os.fsencode(path), O_RDONLY | O_DIRECTORY)
        if self.fd < 0:
            raise self.failure(errno, "")

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    def close(self):
        self.closed = True
        self.enter()
        self.leave()  # This closes the descriptor, unless a call is still using it.

    cdef inline int enter(self) noexcept:
        """Return the descriptor, and keep it open until `leave`. Call both with the GIL."""
        self.users += 1
        return self.fd

    cdef inline void leave(self) noexcept:
        self.users -= 1
        if self.closed and self.users == 0 and self.fd >= 0:
            close(self.fd)
            self.fd = -1

    cdef int open_remote(self, const char *path, int64_t size, bint or_more) noexcept with gil:
        """Have the subclass fetch a chunk, and return its descriptor or -1.

        Fetching releases the GIL, so the caller may hold no pointer into a map.
        """
        try:
            return self.open_chunk(os.fsdecode(<bytes>path), size, or_more)
        except BaseException:
            return -1

    cpdef object failure(self, int code, str name):
        """Return the error to raise for a failed operation on a file that ought to exist."""
        path = os.path.join(self.path, name) if name else self.path
        if self.closed and code == EBADF:
            return ClosedError(f"the buffer at {self.path} is closed; open it again")
        if code in (ENOENT, ENOTDIR, WRONG_SIZE):
            fault = "has the wrong size" if code == WRONG_SIZE else "is missing"
            return DamagedError(f"{path} {fault}; `mmreplay verify` lists all damage")
        remedy = "; free some space, or clear or resize a task" if code in (ENOSPC, EDQUOT) else ""
        if code == ENOMEM:
            remedy = "; raise the limit on address space (ulimit -v), or vm.max_map_count"
        return StorageError(code, f"{os.strerror(code)}: {path}{remedy}")

    @property
    def file_system(self):
        """The magic number of the file system, as statfs(2) reports it."""
        return mm_file_system(self.fd)

    def read(self, str name, int64_t limit_bytes):
        """Return a file's content, or None if it is missing. A file above `limit_bytes` raises `DamagedError`."""
        cdef struct_stat status
        cdef bytes path = os.fsencode(name)
        cdef int code = WRONG_SIZE
        cdef int fd = open_at(self.fd, path, O_RDONLY)
        if fd < 0:
            if errno == ENOENT or errno == ENOTDIR:
                return None
            raise self.failure(errno, name)
        try:
            if fstat(fd, &status) == 0 and S_ISREG(status.st_mode) and status.st_size <= limit_bytes:
                content = bytearray(status.st_size)
                code = transfer(fd, content, status.st_size, 0, False)
                if code == 0:
                    return bytes(content)
        finally:
            close(fd)
        raise self.failure(code, name)

    def cursors_ahead(self, tuple paths not None):
        """Return, for each path of a live cursor, whether its task may have changed since its last commit.

        A missing file gives False.
        """
        return survey_files(self, paths)

    def has(self, str name, int64_t size_bytes, bint or_more=False):
        """Return whether there is a regular file of that size, or with `or_more` of at least that size."""
        cdef int code = 0
        cdef bytes path = os.fsencode(name)
        cdef int fd = open_sized(self.fd, path, O_RDONLY, size_bytes, &code, or_more)
        if fd >= 0:
            close(fd)
        elif code not in (ENOENT, ENOTDIR, WRONG_SIZE):
            raise self.failure(code, name)
        return fd >= 0

    def names(self, str name):
        """Return the names in a subdirectory. `os.listdir` would release the GIL for each one."""
        cdef bytes path = os.fsencode(name)
        cdef int fd = open_at(self.fd, path, O_RDONLY | O_DIRECTORY)
        cdef DIR *listing = fdopendir(fd) if fd >= 0 else NULL
        cdef int code = errno
        if listing == NULL:
            if fd >= 0:
                close(fd)
            raise self.failure(code, name)
        cdef list found = []
        cdef dirent *entry
        try:
            while True:
                mm_clear_errno()  # Only errno tells a failure from the end of the listing.
                entry = readdir(listing)
                code = errno
                if entry == NULL:
                    break
                found.append(<bytes>entry.d_name)
        finally:
            closedir(listing)
        if code:
            raise self.failure(code, name)
        return [os.fsdecode(each) for each in found if each not in (b".", b"..")]

    def sync(self, list names):
        """Make files and directories durable. All writes are started first, so that they overlap."""
        self.apply(START_SYNC, names, None)
        self.apply(SYNC, names, None)

    def write(self, list names, list contents):
        """Create or overwrite small files, without syncing them."""
        self.apply(WRITE, names, contents)

    def rename(self, list names, list new_names):
        self.apply(RENAME, names, [os.fsencode(name) for name in new_names])

    def link(self, list names, list new_names):
        """Make hard links to files, in order."""
        self.apply(LINK, names, [os.fsencode(name) for name in new_names])

    def remove(self, list names):
        """Delete files, in order. One that is absent is no error."""
        self.apply(REMOVE, names, None)

    def set_times(self, list names, list times_ns):
        """Set the files' modification times. A failure is ignored."""
        self.apply(SET_TIME, names, [time_ns.to_bytes(8, "little") for time_ns in times_ns])

    def allocate(self, str name, int64_t size_bytes, int64_t backed_bytes=0, bint is_blank=False):
        """Give a file exactly that size, with disk blocks for all of it. The file is created if need be.

        The first `backed_bytes` are known to have their blocks. With `is_blank`, the file's content may be overwritten.
        """
        cdef int code = 0
        cdef struct_stat status
        cdef bytes path = os.fsencode(name)
        cdef int64_t used_bytes = 0
        if not is_blank and fstatat(self.fd, path, &status, 0) == 0:
            used_bytes = status.st_size
        elif not is_blank and errno != ENOENT:
            raise self.failure(errno, name)
        cdef int fd = open_sized(self.fd, path, O_RDWR | O_CREAT, size_bytes, &code)
        if fd >= 0:
            # A file that has its blocks is allocated too, since a reflinked copy may share them. A full XFS refuses
            # that even if nothing is shared, which is no error.
            code = mm_allocate(fd, backed_bytes, size_bytes - backed_bytes, used_bytes)
            if code in (ENOSPC, EDQUOT) and fstat(fd, &status) == 0 and status.st_blocks * 512 >= size_bytes:
                code = 0
            close(fd)
        if code:
            raise self.failure(code, name)

    cdef apply(self, Action action, list names, list arguments):
        """Do one action on each file in turn, without the GIL. Stop at the first failure, and raise it."""
        cdef Py_ssize_t i, count = len(names)
        cdef int fd, code = 0
        cdef bytes argument
        cdef list paths = [os.fsencode(name) for name in names]
        if count == 0:
            return
        if arguments is not None and len(arguments) != count:
            raise ValueError("each name needs one argument")
        cdef bytearray memory = bytearray(count * sizeof(Operation))
        cdef Operation *operations = <Operation *><char *>memory
        for i in range(count):
            operations[i].path = <bytes>paths[i]
            if arguments is not None:
                argument = arguments[i]
                operations[i].argument = argument
                operations[i].bytes = len(argument)
        fd = self.enter()
        with nogil:
            for i in range(count):
                code = perform(fd, action, &operations[i], i == count - 1)
                if code:
                    break
        self.leave()
        if code:
            raise self.failure(code, names[i])
