# Declares the system calls that the kernel makes: those of POSIX, and the wrappers in `system.h`.

from posix.fcntl cimport AT_FDCWD, F_RDLCK, F_UNLCK, F_WRLCK, openat
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_DIRECTORY, O_NONBLOCK, O_RDONLY, O_RDWR, O_TRUNC
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE
from posix.mman cimport MADV_RANDOM, madvise, mmap, munmap
from posix.stat cimport S_ISREG, fstat, fstatat, struct_stat
from posix.uio cimport iovec
from posix.unistd cimport close, ftruncate, pread, pwrite, usleep

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR
    struct dirent:
        char *d_name
    DIR *fdopendir(int fd)
    dirent *readdir(DIR *listing)
    int closedir(DIR *listing)

cdef extern from "system/system.h" nogil:
    enum:
        O_NOFOLLOW, MM_NO_ACCESS_TIME, MM_IS_PORTABLE
    void mm_clear_errno()
    int mm_allocate(int fd, int64_t offset, int64_t bytes, int64_t unused)
    int64_t mm_allocation_bytes()
    void mm_punch(int fd, int64_t offset, int64_t bytes)
    void mm_start_sync(int fd)
    void mm_will_write(char *start, int64_t bytes)
    void mm_will_need(iovec *ranges, int count)
    int64_t mm_blocks_read(int64_t *major_faults)
    int64_t mm_address_room(int64_t known_bytes)
    int64_t mm_change_time(int directory, const char *path)
    void mm_set_time(int directory, const char *path, int64_t ns)
    int64_t mm_now_ns()
    void mm_expect_batches(int64_t bytes)
    int mm_sync(int fd, bint is_last)
    int mm_lock_byte(int fd, int type, int64_t offset)
    int mm_try_range(int fd, int64_t offset, int64_t bytes)
    int mm_rename_or_exchange(const char *source, const char *target, bint exchange)
    int mm_range_is_held(int fd, int64_t offset, int64_t bytes)
    uint32_t mm_file_system(int fd)
    # Cython's `posix` package lacks these.
    int pthread_atfork(void (*before)() noexcept nogil, void (*parent)() noexcept nogil, void (*child)() noexcept nogil)
    int sched_yield()
    int unlinkat(int directory, const char *path, int flags)
    int renameat(int old_directory, const char *old, int new_directory, const char *new)
    int linkat(int directory, const char *path, int new_directory, const char *new_path, int flags)
    const int AT_SYMLINK_FOLLOW

IS_PORTABLE = bool(MM_IS_PORTABLE)  # Whether this build makes the system calls of macOS, and not those of Linux.
