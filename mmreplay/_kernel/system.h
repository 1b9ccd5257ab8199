/* All that the kernel asks of the operating system beyond POSIX. Functions return 0 or an errno value. */
#ifndef MM_SYSTEM_H
#define MM_SYSTEM_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <sys/vfs.h>
/* A wheel is built with older headers than the kernel that it runs on. New calls have one number everywhere. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_process_madvise
#define SYS_process_madvise 440
#endif
#else
#include <sys/mount.h>
#endif

#ifndef F_OFD_SETLK
#error "mmreplay needs open file description locks (Linux 3.15 or later)"
#endif

#ifdef O_NOATIME
#define MM_NO_ACCESS_TIME O_NOATIME
#else
#define MM_NO_ACCESS_TIME 0
#endif

#define mm_clear_errno() (errno = 0)

/* Give the range blocks of its own, so that a store through a map cannot fail for lack of space. */
static int mm_allocate(int fd, int64_t offset, int64_t bytes) {
#ifdef __linux__
    /* A reflinked copy shares its blocks; plain allocation leaves them shared. */
    int mode = 0x40; /* FALLOC_FL_UNSHARE_RANGE */
    while (fallocate(fd, mode, offset, bytes) != 0) {
        if (errno == EINTR) continue;
        if (errno != EOPNOTSUPP && errno != EINVAL && errno != ENOSYS) return errno;
        /* Not posix_fallocate: its emulation writes to the file, racing with the other writers. */
        if (mode == 0) return 0;
        mode = 0;
    }
#endif
    return 0;
}

/* Give back the blocks of a range, if the file system can. */
static void mm_punch(int fd, int64_t offset, int64_t bytes) {
#ifdef __linux__
    while (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) != 0 && errno == EINTR) {}
#endif
}

/* Start writing the file out without waiting, so that many files are written side by side. */
static void mm_start_sync(int fd, int64_t offset, int64_t bytes) {
#ifdef __linux__
    sync_file_range(fd, offset, bytes, SYNC_FILE_RANGE_WRITE);
#endif
}

static int mm_sync(int fd) {
    int result;
    do {
#ifdef F_FULLFSYNC
        result = fcntl(fd, F_FULLFSYNC);
#else
        result = fsync(fd);
#endif
    } while (result != 0 && errno == EINTR);
    if (result == 0) return 0;
    /* Some network file systems cannot sync a directory, and have no need to. */
    struct stat status;
    int code = errno;
    return code == EINVAL && fstat(fd, &status) == 0 && S_ISDIR(status.st_mode) ? 0 : code;
}

/* Have these parts of mapped files read, without waiting for them. It is only advice, so it cannot fail. */
static void mm_will_need(struct iovec *ranges, int count) {
    uintptr_t page_mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    for (int i = 0; i < count; i++) {
        uintptr_t ahead = (uintptr_t)ranges[i].iov_base & page_mask;
        ranges[i].iov_base = (char *)ranges[i].iov_base - ahead;
        ranges[i].iov_len += ahead;
    }
#ifdef __linux__
    /* One call for all lets the disk be handed many requests at once. Before Linux 6.13 it needs a privilege. */
    static int refused;
    int self = count > 8 && !refused ? (int)syscall(SYS_pidfd_open, getpid(), 0) : -1;
    if (self >= 0) {
        long advised = syscall(SYS_process_madvise, self, ranges, (size_t)count, MADV_WILLNEED, 0);
        refused = advised < 0 && errno != ENOMEM;
        close(self);
        /* It stops at a range that fails. */
        for (; count > 0 && advised >= (long)ranges->iov_len; ranges++, count--) advised -= ranges->iov_len;
    }
#endif
    for (int i = 0; i < count; i++) madvise(ranges[i].iov_base, ranges[i].iov_len, MADV_WILLNEED);
}

/* Take the write faults of this part of a mapped file now, in one call. Before Linux 5.14 it does nothing. */
static void mm_will_write(char *start, int64_t bytes) {
#ifdef __linux__
    uintptr_t ahead = (uintptr_t)start & ((uintptr_t)sysconf(_SC_PAGESIZE) - 1);
    madvise(start - ahead, bytes + ahead, 23); /* MADV_POPULATE_WRITE */
#endif
}

/* The 512-byte blocks that this process has had read, and its major faults. */
static int64_t mm_blocks_read(int64_t *major_faults) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    *major_faults = usage.ru_majflt;
    return usage.ru_inblock;
}

/* How much more the process may map under its limit on address space, or INT64_MAX if it has none. */
static int64_t mm_address_room(int64_t known_bytes) {
    struct rlimit limit;
    char text[32] = "";
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur >= INT64_MAX) return INT64_MAX;
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        if (read(fd, text, sizeof text - 1) > 0) known_bytes = atoll(text) * sysconf(_SC_PAGESIZE);
        close(fd);
    }
    return (int64_t)limit.rlim_cur - known_bytes;
}

/* When a file's content or inode last changed, in nanoseconds; -1 if it cannot be found. */
static int64_t mm_change_time(int directory, const char *path) {
    struct stat status;
    if (fstatat(directory, path, &status, 0) != 0) return -1;
    return (int64_t)status.st_ctim.tv_sec * 1000000000 + status.st_ctim.tv_nsec;
}

/* Set a file's modification time. Only its owner may choose the time; for others it is the present. */
static void mm_set_time(int directory, const char *path, int64_t ns) {
    struct timespec times[2] = {{0, UTIME_OMIT}, {ns / 1000000000, ns % 1000000000}};
    if (utimensat(directory, path, times, AT_SYMLINK_NOFOLLOW) != 0)
        utimensat(directory, path, NULL, AT_SYMLINK_NOFOLLOW);
}

static inline int64_t mm_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Have the C library keep freed memory of this size for the next batch. glibc gives it back to the system, and
 * each page then faults anew, until it has seen a block that large freed: see M_MMAP_THRESHOLD in mallopt(3). */
static inline void mm_expect_batches(int64_t bytes) {
#ifdef __GLIBC__
    static int64_t expected = 64 << 10;
    const int64_t most = 31 << 20;
    if (bytes > expected && expected < most) {
        expected = 2 * bytes < most ? 2 * bytes : most;
        void *volatile block = malloc(2 * expected < most ? 2 * expected : most);
        free(block);
    }
#endif
}

/* The cores that the calling thread may run on. If they are not known, setting them fails and does nothing. */
#ifdef __linux__
typedef cpu_set_t mm_cores;
#define mm_get_cores(cores) (sched_getaffinity(0, sizeof(mm_cores), cores) ? memset(cores, 0, sizeof(mm_cores)) : 0)
#define mm_set_cores(cores) sched_setaffinity(0, sizeof(mm_cores), cores)
#define mm_name_thread(thread, name) pthread_setname_np(thread, name)
#else
typedef char mm_cores;
#define mm_get_cores(cores) ((void)0)
#define mm_set_cores(cores) ((void)0)
#define mm_name_thread(thread, name) ((void)0)
#endif

static struct flock mm_range(int type, int64_t offset, int64_t bytes) {
    struct flock range;
    memset(&range, 0, sizeof range);
    range.l_type = type;
    range.l_whence = SEEK_SET;
    range.l_start = offset;
    range.l_len = bytes;
    return range;
}

/* Lock or unlock one byte, waiting if need be. The lock belongs to the descriptor, not the process. */
static int mm_lock_byte(int fd, int type, int64_t offset) {
    struct flock range = mm_range(type, offset, 1);
    while (fcntl(fd, F_OFD_SETLKW, &range) != 0)
        if (errno != EINTR) return errno;
    return 0;
}

/* Lock a range alone, without waiting. */
static int mm_try_range(int fd, int64_t offset, int64_t bytes) {
    struct flock range = mm_range(F_WRLCK, offset, bytes);
    return fcntl(fd, F_OFD_SETLK, &range) == 0 ? 0 : errno == EACCES ? EAGAIN : errno;
}

/* Swap two paths, or rename to one that must be free. */
static int mm_rename_exactly(const char *from, const char *to, int exchange) {
#if defined(SYS_renameat2)
    /* RENAME_EXCHANGE or RENAME_NOREPLACE, by number: not every C library has the call. */
    return syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, exchange ? 2 : 1) == 0 ? 0 : errno;
#else
    return ENOSYS;
#endif
}

/* 1 if another descriptor locks a byte of the range, 0 if none does, else minus the errno value. */
static int mm_range_is_held(int fd, int64_t offset, int64_t bytes) {
    struct flock range = mm_range(F_WRLCK, offset, bytes);
    if (fcntl(fd, F_OFD_GETLK, &range) != 0) return -errno;
    return range.l_type != F_UNLCK;
}

/* The magic number of the file system (see statfs(2)), or 0. */
static uint32_t mm_file_system(int fd) {
#ifdef __linux__
    struct statfs status;
    if (fstatfs(fd, &status) == 0) return (uint32_t)status.f_type;
#endif
    return 0;
}

#endif
