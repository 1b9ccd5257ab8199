/* What differs between processors and compilers: atomic operations, fences, and hints to the processor. */
#pragma once

#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "mmreplay needs a 64-bit little-endian machine"
#endif

/* These work on words that processes share. mm_add returns the old value, and mm_swap_if whether it stored. */
#define mm_load(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define mm_store(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define mm_add(word, value) __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL)
#define mm_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define mm_acquire_fence() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define mm_swap_if(word, expected, value) __sync_bool_compare_and_swap(word, expected, value)
/* Without the empty statement, GCC takes a function that only prefetches for a pure one, and drops its calls. */
#define mm_prefetch(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)

/* Tell the processor that this is a spin loop. */
#if defined(__x86_64__)
#define mm_pause() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define mm_pause() __asm__ volatile("yield")
#else
#define mm_pause() ((void)0)
#endif

/* Interleave four grey frames into one whose channels come last. It is in C because only `restrict` lets the
 * compiler vectorise it. */
static void mm_weave_bytes(char *restrict out, const char *restrict a, const char *restrict b,
                           const char *restrict c, const char *restrict d, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        out[4 * i] = a[i], out[4 * i + 1] = b[i], out[4 * i + 2] = c[i], out[4 * i + 3] = d[i];
}
