# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The kernel: the compiled part of mmreplay. It is one module, so that its parts inline into each other.

    system/     System calls, the open directory, file locks, memory maps and the pool of threads.
    storage/    A task's files: its live cursor, its columns and index, and how steps are appended and updated.
    sampling/   Random numbers, batches, windows, sets of steps and priorities.

These rules hold in every file:
- The GIL guards all state that is private to the process, such as the tables of maps. Code that runs without
  the GIL touches only the maps that it has pinned (see system/maps.pxi), and memory that processes share.
- Any Python code may run a signal handler or switch threads, and so may creating a Python object, since that can
  start a garbage collection. So while a lock in the live cursor is held, no Python code runs and no object is created.
- An id of -1 is padding. A range from `start` to `stop` leaves out `stop`.
- A *handle* is one open `Buffer`. A process may have several, and each has its own locks and maps.
- `width` is usually a number of columns, `c` the index of a column, and `root` the buffer directory's descriptor.
- `StaleRead` means that another process has evicted the rows or changed the task. The caller starts again.
- `ValueError` means that the package has passed a wrong argument. These checks keep a mistake from corrupting memory.
- A `cdef int` function with `except -1` and no `return` has no result. Its `int` is Cython's cheapest way to raise.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EBADF, EDQUOT, EINTR, ENOENT, ENOMEM, ENOSPC, ENOTDIR, EPERM, errno
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, NAN, fabs, isfinite, ldexp, pow, powf
from libc.stdint cimport INT64_MAX, UINT32_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset

import os

import numpy as np

from mmreplay._util.system import thread_limit
from mmreplay._util.retries import Backlog, StaleRead
from mmreplay.errors import ClosedError, DamagedError, IdError, StorageError

cnp.import_array()


cdef extern from "system/cpu.h" nogil:
    int64_t mm_load(int64_t *word)
    void mm_store(int64_t *word, int64_t value)
    bint mm_swap_if(int64_t *word, int64_t expected, int64_t value)
    int64_t mm_add(int64_t *word, int64_t value)
    void mm_fence()
    void mm_acquire_fence()
    void mm_pause()
    void mm_prefetch(const void *address)
    void mm_weave_bytes(char *out, const char *a, const char *b, const char *c, const char *d, int64_t count)


cdef extern from *:
    ctypedef unsigned long long uint128_t "unsigned __int128"
    const uint32_t MM_SOURCES

SOURCES = MM_SOURCES  # The checksum of the sources, as `setup.py` computed it.


cdef inline void *allocated(void *memory) except NULL:
    """Return the result of an allocation, or raise `MemoryError` if it has failed."""
    if memory == NULL:
        raise MemoryError
    return memory


include "system/calls.pxi"
include "system/directory.pxi"
include "system/lock_file.pxi"
include "system/maps.pxi"
include "system/threads.pxi"
include "arrays.pxi"
include "storage/cursor.pxi"
include "storage/many_cursors.pxi"
include "storage/column.pxi"
include "storage/index.pxi"
include "storage/cold_reads.pxi"
include "storage/spans.pxi"
include "storage/rows.pxi"
include "storage/update_journal.pxi"
include "storage/packs.pxi"
include "storage/variable_length.pxi"
include "storage/frames.pxi"
include "storage/input_fields.pxi"
include "storage/updater.pxi"
include "storage/episodes.pxi"
include "storage/append.pxi"
include "storage/capture.pxi"
include "sampling/random.pxi"
include "sampling/gather.pxi"
include "sampling/links.pxi"
include "sampling/id_set.pxi"
include "sampling/windows.pxi"
include "sampling/returns.pxi"
include "sampling/priorities.pxi"
