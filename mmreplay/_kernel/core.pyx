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
    const uint32_t MM_SOURCES

SOURCES = MM_SOURCES  # Their checksum, as `setup.py` found it.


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
include "sampling/random.pxi"
include "sampling/gather.pxi"
include "sampling/links.pxi"
include "sampling/id_set.pxi"
include "sampling/windows.pxi"
include "sampling/returns.pxi"
include "sampling/priorities.pxi"
