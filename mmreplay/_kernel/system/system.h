/* The seam between the kernel and the operating system. Unless its comment says otherwise, a function that returns
 * an int returns 0 or an errno value.
 *
 * This file has what Linux and macOS share. `system_linux.h` and `system_posix.h` each have the rest: mm_allocate,
 * mm_punch, mm_start_sync, mm_sync, mm_will_need, mm_blocks_read, mm_will_write, mm_mapped_bytes, and the calls that
 * name threads and bind them to cores. MM_PORTABLE chooses `system_posix.h` on Linux too, so that it can be tested. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/syscall.h>
#include <sys/vfs.h>
#define MM_NO_ACCESS_TIME O_NOATIME
#elif defined(__APPLE__)
#include <sys/mount.h>
#define MM_NO_ACCESS_TIME 0
#define st_ctim st_ctimespec
#ifndef F_OFD_SETLK /* macOS has had these locks since 10.11, but its headers name them only since 14. */
#define F_OFD_SETLK 90
#define F_OFD_SETLKW 91
#define F_OFD_GETLK 92
#endif
#else
#error "mmreplay needs Linux or macOS: other systems lack locks that belong to a descriptor"
#endif

#define mm_clear_errno() (errno = 0)

/* Call fsync, again if a signal interrupts it. */
static int mm_fsync(int fd) {
    struct stat status;
    while (fsync(fd) != 0) {
        int code = errno;
        if (code == EINTR) continue;
        /* Some network file systems cannot sync a directory, and have no need to. */
        return code == EINVAL && fstat(fd, &status) == 0 && S_ISDIR(status.st_mode) ? 0 : code;
    }
    return 0;
}

#if defined(__linux__) && !defined(MM_PORTABLE)
#include "system_linux.h"
#else
#include "system_posix.h"
#endif

/* Return the unit in which disk blocks are allocated. On Linux a write fault claims a whole large folio, and the
 * largest is what one page of a page table maps, but at most 2,048 pages: 2 MiB with pages of 4 KiB. */
static int64_t mm_allocation_bytes(void) {
    int64_t page = sysconf(_SC_PAGESIZE);
#ifdef __linux__
    return page * (page / 8 < 2048 ? page / 8 : 2048);
#else
    return page * 16;
#endif
}

/* Return how much more the process may map under its limit on address space, or INT64_MAX if it has none.
 * `known_bytes` stands in for what the process has mapped, where the system does not tell. */
static int64_t mm_address_room(int64_t known_bytes) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur >= INT64_MAX) return INT64_MAX;
    return (int64_t)limit.rlim_cur - mm_mapped_bytes(known_bytes);
}

/* Return when a file's content or inode last changed, in nanoseconds, or -1 if the file cannot be found. */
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

/* Have the C library keep freed memory of this size for the next batch. glibc returns large freed blocks to the
 * system, so each page of the next batch faults anew. But it raises its threshold for that when it sees a larger
 * block freed, up to 32 MiB: see M_MMAP_THRESHOLD in mallopt(3). So one such block is allocated and freed here. */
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

static struct flock mm_range(int type, int64_t offset, int64_t bytes) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = bytes};
}

/* Lock or unlock one byte, waiting if need be. The lock belongs to the descriptor, not the process. */
static int mm_lock_byte(int fd, int type, int64_t offset) {
    struct flock range = mm_range(type, offset, 1);
    while (fcntl(fd, F_OFD_SETLKW, &range) != 0)
        if (errno != EINTR) return errno;
    return 0;
}

/* Lock a range exclusively, without waiting. Return EAGAIN if another holds part of it. */
static int mm_try_range(int fd, int64_t offset, int64_t bytes) {
    struct flock range = mm_range(F_WRLCK, offset, bytes);
    if (fcntl(fd, F_OFD_SETLK, &range) == 0) return 0;
    return errno == EACCES ? EAGAIN : errno;
}

/* With `exchange`, swap two paths. Without it, rename `from` to `to`, which must not exist. */
static int mm_rename_or_exchange(const char *from, const char *to, int exchange) {
#ifdef __linux__
    /* The flags are RENAME_EXCHANGE and RENAME_NOREPLACE. Not every C library has them, or the call. */
    return syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, exchange ? 2 : 1) == 0 ? 0 : errno;
#else
    return renamex_np(from, to, exchange ? RENAME_SWAP : RENAME_EXCL) == 0 ? 0 : errno;
#endif
}

/* Return 1 if another descriptor locks a byte of the range, 0 if none does, or minus the errno value. */
static int mm_range_is_held(int fd, int64_t offset, int64_t bytes) {
    struct flock range = mm_range(F_WRLCK, offset, bytes);
    if (fcntl(fd, F_OFD_GETLK, &range) != 0) return -errno;
    return range.l_type != F_UNLCK;
}

/* Return Linux's magic number for the file system (see statfs(2)), or 0. On macOS, return 1 if the file system
 * is not local, and else 0. */
static uint32_t mm_file_system(int fd) {
    struct statfs status;
    if (fstatfs(fd, &status) != 0) return 0;
#ifdef __linux__
    return (uint32_t)status.f_type;
#else
    return !(status.f_flags & MNT_LOCAL);
#endif
}
