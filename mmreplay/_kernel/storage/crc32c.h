/* CRC-32C (Castagnoli). It uses the CPU's instruction where there is one, and a table otherwise. */
#pragma once

#include <stdint.h>
#include <string.h>

static uint32_t mm_crc_table[256];

static inline uint32_t mm_table_u8(uint32_t crc, uint8_t byte) {
    return mm_crc_table[(crc ^ byte) & 0xff] ^ (crc >> 8);
}

static inline uint32_t mm_table_u32(uint32_t crc, uint32_t word) {
    for (int shift = 0; shift < 32; shift += 8) crc = mm_table_u8(crc, (uint8_t)(word >> shift));
    return crc;
}

static inline uint32_t mm_table_u64(uint32_t crc, uint64_t word) {
    return mm_table_u32(mm_table_u32(crc, (uint32_t)word), (uint32_t)(word >> 32));
}

/* Define two functions. NAME_crc returns the CRC of some bytes. NAME_digest adds `factor` times each row's CRC to
 * that row's digest (see index.pxi). U8, U32 and U64 are the functions that feed 8, 32 and 64 bits into a CRC. TARGET
 * is the attribute, if any, that lets the compiler use their instructions. */
#define MM_DEFINE_CRC(NAME, TARGET, U8, U32, U64)                                                    \
    TARGET static inline uint32_t NAME##_crc(const char *data, size_t bytes) {                       \
        uint64_t crc = 0xffffffffu, wide;                                                            \
        uint32_t narrow;                                                                             \
        for (; bytes >= 8; data += 8, bytes -= 8) memcpy(&wide, data, 8), crc = U64(crc, wide);      \
        if (bytes >= 4) memcpy(&narrow, data, 4), crc = U32(crc, narrow), data += 4, bytes -= 4;     \
        for (; bytes; data++, bytes--) crc = U8(crc, (uint8_t)*data);                                \
        return ~(uint32_t)crc;                                                                       \
    }                                                                                                \
    TARGET static void NAME##_digest(uint32_t *digests, const char *rows, size_t count,              \
                                     size_t row_bytes, uint32_t factor) {                            \
        for (size_t i = 0; i < count; i++)                                                           \
            digests[i] += factor * NAME##_crc(rows + i * row_bytes, row_bytes);                      \
    }

MM_DEFINE_CRC(mm_portable, , mm_table_u8, mm_table_u32, mm_table_u64)

#if defined(MM_PORTABLE)
/* This build keeps to the table on every CPU, so that the tests can reach it. */
#elif defined(__x86_64__)
#include <nmmintrin.h>
#if defined(__clang__) && __clang_major__ >= 14 /* That version counts the instruction as a feature of its own. */
#define MM_CRC_FEATURES "sse4.2,crc32"
#else
#define MM_CRC_FEATURES "sse4.2"
#endif
MM_DEFINE_CRC(mm_native, __attribute__((target(MM_CRC_FEATURES))), _mm_crc32_u8, _mm_crc32_u32, _mm_crc32_u64)
#define MM_HAS_NATIVE_CRC() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
MM_DEFINE_CRC(mm_native, , __crc32cb, __crc32cw, __crc32cd)
#define MM_HAS_NATIVE_CRC() 1
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#ifdef __clang__
MM_DEFINE_CRC(mm_native, __attribute__((target("crc"))), __builtin_arm_crc32cb, __builtin_arm_crc32cw,
              __builtin_arm_crc32cd)
#else
#include <arm_acle.h>
MM_DEFINE_CRC(mm_native, __attribute__((target("+crc"))), __crc32cb, __crc32cw, __crc32cd)
#endif
#define MM_HAS_NATIVE_CRC() (getauxval(AT_HWCAP) & (1 << 7)) /* HWCAP_CRC32 */
#endif

static uint32_t (*mm_crc)(const char *, size_t) = mm_portable_crc;
static void (*mm_digest)(uint32_t *, const char *, size_t, size_t, uint32_t) = mm_portable_digest;

/* Fill the table, and point mm_crc and mm_digest at the fastest functions that this CPU can run. */
static void mm_choose_crc(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78u : 0);
        mm_crc_table[byte] = crc;
    }
#ifdef MM_HAS_NATIVE_CRC
    if (MM_HAS_NATIVE_CRC()) mm_crc = mm_native_crc, mm_digest = mm_native_digest;
#endif
}
