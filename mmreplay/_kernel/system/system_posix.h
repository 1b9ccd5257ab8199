/* The part of `system.h` for macOS, in the calls of POSIX. `system_linux.h` says what each function does. */

#define MM_IS_PORTABLE 1

/* macOS has no posix_fallocate, and its F_PREALLOCATE fills no hole. So zeros are written, where they can do no
 * harm: from `unused` on. The bytes before that got their blocks when they were written, unless the file is a
 * sparse copy. */
static int mm_allocate(int fd, int64_t offset, int64_t bytes, int64_t unused) {
    static char zeros[64 << 10];
    int64_t end = offset + bytes;
    for (offset = offset > unused ? offset : unused; offset < end;) {
        ssize_t done = pwrite(fd, zeros, end - offset < (int64_t)sizeof zeros ? end - offset : sizeof zeros, offset);
        if (done > 0) offset += done;
        else if (done == 0 || errno != EINTR) return done ? errno : ENOSPC;
    }
    return 0;
}

static void mm_punch(int fd, int64_t offset, int64_t bytes) {
#ifdef F_PUNCHHOLE
    /* The call takes only whole blocks. The offset is at the start of one already. */
    struct fpunchhole hole = {0, 0, offset, bytes - bytes % sysconf(_SC_PAGESIZE)};
    fcntl(fd, F_PUNCHHOLE, &hole);
#elif defined(FALLOC_FL_PUNCH_HOLE)
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes); /* POSIX has no such call. */
#endif
}

static void mm_start_sync(int fd) {}

/* Only msync is promised to write what was stored through a map. It acts on the file's pages, whoever's map
 * dirtied them. */
static int mm_sync_maps(int fd) {
    const int64_t most = 1 << 28;
    struct stat status;
    if (fstat(fd, &status) != 0) return errno;
    for (int64_t offset = 0; S_ISREG(status.st_mode) && offset < status.st_size; offset += most) {
        size_t bytes = status.st_size - offset < most ? status.st_size - offset : most;
        void *map = mmap(NULL, bytes, PROT_READ, MAP_SHARED, fd, offset);
        if (map == MAP_FAILED) return errno;
        int code = msync(map, bytes, MS_SYNC) == 0 ? 0 : errno;
        munmap(map, bytes);
        if (code) return code;
    }
    return 0;
}

/* The fsync of macOS leaves data in the drive's cache. F_FULLFSYNC empties that, of all that was synced before,
 * so one is enough for a list. A file system that lacks it has done what it can. */
static int mm_sync(int fd, int is_last) {
    int code = mm_sync_maps(fd);
    if (code == 0) code = mm_fsync(fd);
#ifdef F_FULLFSYNC
    while (code == 0 && is_last && fcntl(fd, F_FULLFSYNC) != 0) {
        if (errno == ENOTSUP || errno == ENOTTY || errno == EINVAL) break;
        if (errno != EINTR) code = errno;
    }
#endif
    return code;
}

/* No reads are announced here. The MADV_WILLNEED of macOS waits for the disk, so it gains nothing, and it dirties
 * the pages of a writable map. Its ru_inblock does not count page-ins either. With no faults reported here, no
 * task ever turns cold (see storage/cold_reads.pxi). */
static void mm_will_need(struct iovec *ranges, int count) {}
static int64_t mm_blocks_read(int64_t *major_faults) { return *major_faults = 0; }

/* The rest only makes things faster or easier to inspect, and POSIX has no calls for it. */
static void mm_will_write(char *start, int64_t bytes) {}
static int64_t mm_mapped_bytes(int64_t known_bytes) { return known_bytes; }
typedef char mm_cores;
#define mm_get_cores(cores) ((void)0)
#define mm_set_cores(cores) ((void)0)
#define mm_name_thread(thread, name) ((void)0)
