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


cdef extern from "cpu.h" nogil:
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


include "system.pxi"
include "files.pxi"
include "lockfile.pxi"
include "cursor.pxi"
include "surveys.pxi"
include "maps.pxi"
include "column.pxi"
include "checksum.pxi"
include "random.pxi"
include "cold.pxi"
include "tables.pxi"
include "spans.pxi"
include "gather.pxi"
include "journal.pxi"
include "packs.pxi"
include "varied.pxi"
include "frames.pxi"
include "values.pxi"
include "updater.pxi"
include "flags.pxi"
include "jumps.pxi"
include "streams.pxi"
include "append.pxi"
include "links.pxi"
include "members.pxi"
include "starts.pxi"
include "returns.pxi"
include "priorities.pxi"
