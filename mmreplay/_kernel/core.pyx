# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The kernel. It is one module, so that its parts inline into each other; each part has its own file.

All state that is private to the process (map tables, streams) is guarded by the GIL. Code that runs
without the GIL touches only what it has pinned, and shared memory.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EINTR, ENOENT, ENOMEM, ENOSPC, ENOTDIR, errno
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, NAN, fabs, isfinite, ldexp, pow, powf
from libc.stdint cimport INT64_MAX, UINT32_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_RDLCK, F_UNLCK, F_WRLCK, O_CREAT, O_NONBLOCK, O_RDONLY, O_RDWR, O_TRUNC
from posix.mman cimport (
    MADV_RANDOM, MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE,
    madvise, mmap, munmap,
)
from posix.stat cimport S_ISREG, fstat, struct_stat
from posix.uio cimport iovec
from posix.unistd cimport close, ftruncate, pread, pwrite, usleep

import os

import numpy as np

from mmreplay.errors import ClosedError, DamagedError, IdError, StorageError

cnp.import_array()


cdef extern from "platform.h" nogil:
    enum:
        AT_FDCWD, O_CLOEXEC, O_DIRECTORY, O_NOFOLLOW, EDQUOT, EBADF
    int64_t mm_load(int64_t *word)
    void mm_store(int64_t *word, int64_t value)
    bint mm_swap_if(int64_t *word, int64_t expected, int64_t value)
    void mm_fence()
    void mm_pause()
    void mm_clear_errno()
    void mm_prefetch(const void *address)
    int mm_allocate(int fd, int64_t offset, int64_t bytes)
    void mm_punch(int fd, int64_t offset, int64_t bytes)
    void mm_start_sync(int fd, int64_t offset, int64_t bytes)
    void mm_will_need(iovec *ranges, int count)
    int64_t mm_blocks_read(int64_t *major_faults)
    int64_t mm_address_room(int64_t known_bytes)
    int64_t mm_change_time(int directory, const char *path)
    void mm_set_time(int directory, const char *path, int64_t ns)
    int64_t mm_now_ns()
    void mm_weave_bytes(char *out, const char *a, const char *b, const char *c, const char *d, int64_t count)
    double mm_add_eight(const float *values)
    int mm_sync(int fd)
    int mm_lock_byte(int fd, int type, int64_t offset)
    int mm_try_range(int fd, int64_t offset, int64_t bytes)
    int mm_rename_exactly(const char *source, const char *target, bint exchange)
    int mm_range_is_held(int fd, int64_t offset, int64_t bytes)
    uint32_t mm_file_system(int fd)
    int openat(int directory, const char *path, int flags, int mode)
    int unlinkat(int directory, const char *path, int flags)
    int renameat(int old_directory, const char *old, int new_directory, const char *new)


cdef extern from *:
    const uint32_t MM_SOURCES

SOURCES = MM_SOURCES  # Their checksum, as `setup.py` found it.


class Moved(Exception):
    """The task changed under a call (its fields, or a chunk was evicted): look again and retry."""


class Backlog(Exception):
    """Steps are evicted faster than commits delete them. Nothing was stored: commit, and retry."""


include "files.pxi"
include "lockfile.pxi"
include "cursor.pxi"
include "maps.pxi"
include "column.pxi"
include "checksum.pxi"
include "random.pxi"
include "cold.pxi"
include "spans.pxi"
include "gather.pxi"
include "shards.pxi"
include "values.pxi"
include "flags.pxi"
include "append.pxi"
include "links.pxi"
include "starts.pxi"
include "returns.pxi"
include "priorities.pxi"
