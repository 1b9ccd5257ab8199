/* Adding up a block of 32 masses (see priorities.pxi). It uses AVX2 where the CPU has it. The plain loop adds in
 * the same order, so a seeded draw gives the same steps on every CPU. */
#pragma once

#include <stdint.h>
#include <string.h>

/* Return the mass that a stored value stands for. +0.0 is what a power cut leaves of a new step's mass, so it
 * stands for `largest`. A priority of zero is stored as -0.0. */
static inline float mm_mass(const float *stored, float largest) {
    uint32_t bits, largest_bits;
    float mass;
    memcpy(&bits, stored, 4);
    memcpy(&largest_bits, &largest, 4);
    /* Negative values, infinity and NaN all have bits from 0x7f800000 up, and give 0. Masks avoid a branch. */
    bits = (bits & -(uint32_t)(bits < 0x7f800000u)) | (largest_bits & -(uint32_t)(bits == 0));
    memcpy(&mass, &bits, 4);
    return mass;
}

/* Write the block's running total after each quarter to `ends`. Four short sums are faster than one long one. */
static void mm_portable_quarters(const float *stored, float largest, double *ends) {
    float masses[32];
    double pairs[4], total = 0;
    for (int i = 0; i < 32; i++) masses[i] = mm_mass(stored + i, largest);
    for (int quarter = 0; quarter < 4; quarter++) {
        for (int i = 0; i < 4; i++) pairs[i] = (double)masses[8 * quarter + i] + (double)masses[8 * quarter + i + 4];
        ends[quarter] = total += (pairs[0] + pairs[2]) + (pairs[1] + pairs[3]);
    }
}

static void (*mm_quarters)(const float *, float, double *) = mm_portable_quarters;

/* MM_PORTABLE keeps to the loop above on every CPU, so that the tests can reach it. */
#if defined(__x86_64__) && !defined(MM_PORTABLE)
#include <immintrin.h>

__attribute__((target("avx2"))) static void mm_avx2_quarters(const float *stored, float largest, double *ends) {
    double total = 0;
    for (int quarter = 0; quarter < 4; quarter++) {
        __m256i bits = _mm256_loadu_si256((const __m256i *)stored + quarter);
        __m256i is_finite = _mm256_cmpeq_epi32(_mm256_min_epu32(bits, _mm256_set1_epi32(0x7f7fffff)), bits);
        __m256 is_new = _mm256_castsi256_ps(_mm256_cmpeq_epi32(bits, _mm256_setzero_si256()));
        __m256 masses = _mm256_or_ps(_mm256_castsi256_ps(_mm256_and_si256(bits, is_finite)),
                                     _mm256_and_ps(_mm256_set1_ps(largest), is_new));
        __m256d pairs = _mm256_add_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(masses)),
                                      _mm256_cvtps_pd(_mm256_extractf128_ps(masses, 1)));
        __m128d fours = _mm_add_pd(_mm256_castpd256_pd128(pairs), _mm256_extractf128_pd(pairs, 1));
        ends[quarter] = total += _mm_cvtsd_f64(fours) + _mm_cvtsd_f64(_mm_unpackhi_pd(fours, fours));
    }
}

#define mm_choose_quarters() (mm_quarters = __builtin_cpu_supports("avx2") ? mm_avx2_quarters : mm_quarters)
#else
#define mm_choose_quarters() ((void)0)
#endif
