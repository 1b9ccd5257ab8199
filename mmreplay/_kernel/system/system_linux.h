/* The part of `system.h` that uses calls which only Linux has. */

#define MM_IS_PORTABLE 0

/* A wheel is built with older headers than those of the Linux that it runs on. New calls have the same number
 * on every architecture. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_process_madvise
#define SYS_process_madvise 440
#endif

/* Give the range blocks of its own, so that a store through a map cannot fail for lack of space. The bytes
 * from the offset `unused` on hold nothing yet, and may be overwritten. */
static int mm_allocate(int fd, int64_t offset, int64_t bytes, int64_t unused) {
    /* A reflinked copy shares its blocks; plain allocation leaves them shared. */
    int mode = 0x40; /* FALLOC_FL_UNSHARE_RANGE */
    while (fallocate(fd, mode, offset, bytes) != 0) {
        if (errno == EINTR) continue;
        if (errno != EOPNOTSUPP && errno != EINVAL && errno != ENOSYS) return errno;
        /* Give up. posix_fallocate would emulate the call by writing to the file, and race with other writers. */
        if (mode == 0) return 0;
        mode = 0;
    }
    return 0;
}

/* Give back the blocks of a range, if the file system can. */
static void mm_punch(int fd, int64_t offset, int64_t bytes) {
    while (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) != 0 && errno == EINTR) {}
}

/* Start writing the file out without waiting, so that many files are written side by side. */
static void mm_start_sync(int fd) { sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE); }

/* Sync one file of a list, with what was stored through its maps. The files lie on one disk. All of them are
 * durable once the call with `is_last` has returned. */
static int mm_sync(int fd, int is_last) { return mm_fsync(fd); }

/* Give MADV_WILLNEED for as many of these ranges as one process_madvise call can, and return how many. The disk is
 * then handed many requests at once. Before Linux 6.13 that call needs a privilege, so a refusal is remembered. For
 * a few ranges it is not worth opening the descriptor that it takes. */
static int mm_advise(const struct iovec *ranges, int count) {
    static int refused;
    int done = 0, self = count > 8 && !refused ? (int)syscall(SYS_pidfd_open, getpid(), 0) : -1;
    if (self < 0) return 0;
    long advised = syscall(SYS_process_madvise, self, ranges, (size_t)count, MADV_WILLNEED, 0);
    refused = advised < 0 && errno != ENOMEM;
    close(self);
    /* The call returns a number of bytes, and stops at a range that fails. Count the ranges that it has covered. */
    for (; done < count && advised >= (long)ranges[done].iov_len; done++) advised -= ranges[done].iov_len;
    return done;
}

/* Have these parts of mapped files read, without waiting for them. It is only advice, so it cannot fail. */
static void mm_will_need(struct iovec *ranges, int count) {
    uintptr_t page_mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    for (int i = 0; i < count; i++) {
        uintptr_t ahead = (uintptr_t)ranges[i].iov_base & page_mask;
        ranges[i].iov_base = (char *)ranges[i].iov_base - ahead;
        ranges[i].iov_len += ahead;
    }
    for (int i = mm_advise(ranges, count); i < count; i++)
        madvise(ranges[i].iov_base, ranges[i].iov_len, MADV_WILLNEED);
}

/* Return how many 512-byte blocks this process has read from disks, and give its count of major page faults. */
static int64_t mm_blocks_read(int64_t *major_faults) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    *major_faults = usage.ru_majflt;
    return usage.ru_inblock;
}

/* Take the write faults of this part of a mapped file now, in one call. Before Linux 5.14 it does nothing. */
static void mm_will_write(char *start, int64_t bytes) {
    uintptr_t ahead = (uintptr_t)start & ((uintptr_t)sysconf(_SC_PAGESIZE) - 1);
    madvise(start - ahead, bytes + ahead, 23); /* MADV_POPULATE_WRITE */
}

/* Return the address space that the process has taken, or `known_bytes` if the system does not tell. */
static int64_t mm_mapped_bytes(int64_t known_bytes) {
    char text[32] = "";
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return known_bytes;
    if (read(fd, text, sizeof text - 1) > 0) known_bytes = atoll(text) * sysconf(_SC_PAGESIZE);
    close(fd);
    return known_bytes;
}

/* The cores that the calling thread may run on. If they are not known, setting them fails and does nothing. */
typedef cpu_set_t mm_cores;
#define mm_get_cores(cores) (sched_getaffinity(0, sizeof(mm_cores), cores) ? memset(cores, 0, sizeof(mm_cores)) : 0)
#define mm_set_cores(cores) sched_setaffinity(0, sizeof(mm_cores), cores)
#define mm_name_thread(thread, name) pthread_setname_np(thread, name)
