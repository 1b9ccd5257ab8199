/* Preloaded into the campaign. It counts the calls that touch files under one directory, and at the chosen
 * one fails, dies or stops. It can also take out the syncs or the locks, to show that the campaign notices. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { COUNT, FAIL_ONCE, FAIL_FROM_THEN_ON, KILL, STOP };

char shim_directory[4096];
long shim_calls, shim_chosen;
long shim_renames[256], shim_rename_count; /* The numbers of the calls that were the kernel's renames. */
int shim_action, shim_errno, shim_armed, shim_no_sync, shim_no_lock;

static int is_ours(int fd, const char *path) {
    char link[64], target[4096] = "";
    if (!path || path[0] != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (readlink(link, target, sizeof target - 1) < 0) return 0;
        path = target;
    }
    return strncmp(path, shim_directory, strlen(shim_directory)) == 0;
}

/* Whether the call is to fail. Only those that take space can lack it. */
static int strikes(int fd, const char *path, int takes_space) {
    if (shim_no_lock && takes_space) usleep(500); /* A waiter only asks after an owner that is slow. */
    if (!shim_armed || (shim_errno == ENOSPC && !takes_space) || !is_ours(fd, path)) return 0;
    long number = __atomic_add_fetch(&shim_calls, 1, __ATOMIC_SEQ_CST);
    if (number == shim_chosen && (shim_action == KILL || shim_action == STOP))
        kill(getpid(), shim_action == KILL ? SIGKILL : SIGSTOP);
    if (shim_action == FAIL_ONCE ? number != shim_chosen : shim_action != FAIL_FROM_THEN_ON || number < shim_chosen)
        return 0;
    errno = shim_errno;
    return 1;
}

static int strikes_rename(int fd, const char *path) {
    long before = shim_calls;
    int fails = strikes(fd, path, 1);
    if (shim_calls != before && shim_rename_count < 256) shim_renames[shim_rename_count++] = shim_calls;
    return fails;
}

#define REAL(type, name, parameters) \
    static type(*real) parameters;   \
    if (!real) real = dlsym(RTLD_NEXT, #name)
#define WRAP(type, name, parameters, arguments, fd, path, takes_space) \
    type name parameters {                                             \
        REAL(type, name, parameters);                                  \
        return strikes(fd, path, takes_space) ? (type)-1 : real arguments; \
    }
#define WRAP_OPEN(name, fd, head, ...)                                             \
    int name(__VA_ARGS__, int flags, ...) {                                        \
        REAL(int, name, (__VA_ARGS__, int, ...));                                  \
        va_list more;                                                              \
        va_start(more, flags);                                                     \
        int mode = va_arg(more, int);                                              \
        va_end(more);                                                              \
        return strikes(fd, path, flags & O_CREAT) ? -1 : real(head path, flags, mode); \
    }
#define AT at,

WRAP_OPEN(open64, AT_FDCWD, , const char *path)
WRAP_OPEN(openat64, at, AT, int at, const char *path)
WRAP(ssize_t, read, (int fd, void *b, size_t n), (fd, b, n), fd, 0, 0)
WRAP(ssize_t, write, (int fd, const void *b, size_t n), (fd, b, n), fd, 0, 1)
WRAP(ssize_t, pread64, (int fd, void *b, size_t n, off64_t o), (fd, b, n, o), fd, 0, 0)
WRAP(ssize_t, pwrite64, (int fd, const void *b, size_t n, off64_t o), (fd, b, n, o), fd, 0, 1)
WRAP(int, ftruncate64, (int fd, off64_t n), (fd, n), fd, 0, 1)
WRAP(int, fallocate64, (int fd, int m, off64_t o, off64_t n), (fd, m, o, n), fd, 0, 1)
WRAP(int, mkdir, (const char *p, mode_t m), (p, m), AT_FDCWD, p, 1)
WRAP(int, mkdirat, (int at, const char *p, mode_t m), (at, p, m), at, p, 1)
WRAP(int, rename, (const char *p, const char *q), (p, q), AT_FDCWD, p, 1)
WRAP(int, linkat, (int at, const char *p, int to, const char *q, int f), (at, p, to, q, f), at, p, 1)
WRAP(int, unlink, (const char *p), (p), AT_FDCWD, p, 0)
WRAP(int, unlinkat, (int at, const char *p, int f), (at, p, f), at, p, 0)
WRAP(int, rmdir, (const char *p), (p), AT_FDCWD, p, 0)

int renameat(int at, const char *p, int to, const char *q) {
    REAL(int, renameat, (int, const char *, int, const char *));
    return strikes_rename(at, p) ? -1 : real(at, p, to, q);
}

void *mmap64(void *address, size_t n, int protection, int flags, int fd, off64_t offset) {
    if (fd >= 0 && strikes(fd, 0, 0)) return MAP_FAILED;
    return (void *)syscall(SYS_mmap, address, n, protection, flags, fd, offset);
}

long syscall(long number, ...) {
    REAL(long, syscall, (long, ...));
    long a[6];
    va_list more;
    va_start(more, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(more, long);
    va_end(more);
    if (number == SYS_renameat2 && strikes_rename(AT_FDCWD, (char *)a[1])) return -1;
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

int fsync(int fd) {
    REAL(int, fsync, (int));
    return strikes(fd, 0, 1) ? -1 : shim_no_sync ? 0 : real(fd);
}

int sync_file_range(int fd, off64_t offset, off64_t n, unsigned flags) {
    REAL(int, sync_file_range, (int, off64_t, off64_t, unsigned));
    return shim_no_sync ? 0 : real(fd, offset, n, flags);
}

/* Without the lock, every owner of the append lock seems dead, and so it is taken from the living. */
int fcntl64(int fd, int command, ...) {
    REAL(int, fcntl64, (int, int, ...));
    va_list more;
    va_start(more, command);
    struct flock *range = va_arg(more, struct flock *);
    va_end(more);
    if (shim_no_lock && command == F_OFD_GETLK && range->l_len == 1 && range->l_start >> 61) {
        range->l_type = F_UNLCK;
        return 0;
    }
    return real(fd, command, range);
}

/* Its name in a kernel that was built for an older C library. */
int fcntl(int fd, int command, ...) __attribute__((alias("fcntl64")));
