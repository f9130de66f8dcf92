// The vector width. Every source here is compiled once for AVX2 and once for AVX-512.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __AVX512BW__
#define LANES 16
#define V(op) _mm512_##op
#define V_BITS(op) _mm512_##op##_si512
typedef __m512i vint;
typedef __m512 vfloat;
typedef __m512d vdouble;

INLINE vfloat load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vint load_bytes(const void *p) { return _mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE vdouble load_floats_wide(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
INLINE vdouble load_halves_wide(const void *p) {
    return _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128(p)));
}
#else
#define LANES 8
#define V(op) _mm256_##op
#define V_BITS(op) _mm256_##op##_si256
typedef __m256i vint;
typedef __m256 vfloat;
typedef __m256d vdouble;

INLINE vfloat load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vint load_bytes(const void *p) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE vdouble load_floats_wide(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
INLINE vdouble load_halves_wide(const void *p) {
    return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadl_epi64(p)));
}
#endif

#define VECTOR_BYTES (4 * LANES)
#define CACHE_LINE 64

INLINE vint load_ints(const void *p) { return V_BITS(loadu)(p); }

INLINE vint broadcast_4_bytes(const void *p) {
    int32_t word;
    __builtin_memcpy(&word, p, sizeof word);
    return V(set1_epi32)(word);
}

// Lane i of the result is the sum of the lanes of v[i], added in the same order for every i.
INLINE vfloat sum_each(vfloat v[LANES]) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
        const vfloat a = v[2 * i], b = v[2 * i + 1];
        v[i] = V(shuffle_ps)(a, b, 0x88) + V(shuffle_ps)(a, b, 0xDD);
    }
    UNROLL for (int i = 0; i < LANES / 4; i++) {
        const vfloat a = v[2 * i], b = v[2 * i + 1];
        v[i] = V(shuffle_ps)(a, b, 0x88) + V(shuffle_ps)(a, b, 0xDD);
    }
#if LANES == 16
    UNROLL for (int i = 0; i < 2; i++) {
        const vfloat a = v[2 * i], b = v[2 * i + 1];
        v[i] = _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
    }
    return _mm512_shuffle_f32x4(v[0], v[1], 0x88) + _mm512_shuffle_f32x4(v[0], v[1], 0xDD);
#else
    return _mm256_permute2f128_ps(v[0], v[1], 0x20) + _mm256_permute2f128_ps(v[0], v[1], 0x31);
#endif
}
