// The operations that simd.h asks for, on x86-64. The compiler's flags choose among four variants:
// 256 or 512 bits, each with or without VNNI's four-byte dot product.
#pragma once

#include <immintrin.h>

#ifdef __AVX512BW__
#define LANES 16
#define NUM_REGISTERS 32
#define V(op) _mm512_##op
typedef __m512i raw_ints;
#else
#define LANES 8
#define NUM_REGISTERS 16
#define V(op) _mm256_##op
typedef __m256i raw_ints;
#endif

#include "vectors.h"

#define DOT_PAIRS_ROWS false

// Compiled for any x86-64 processor, since it runs before we know which this is.
#define PLAIN_CODE __attribute__((target("arch=x86-64")))
#define HAS(feature) __builtin_cpu_supports(feature)
static inline PLAIN_CODE bool processor_suffices(void) {
    bool suffices = HAS("avx2") && HAS("fma");
#ifdef __AVX512BW__
    suffices &= HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
#endif
#ifdef __AVX512VNNI__
    suffices &= HAS("avx512vnni") != 0;
#endif
#ifdef __AVXVNNI__
    suffices &= HAS("avxvnni") != 0;
#endif
    return suffices;
}

#if LANES == 16
INLINE vfloat load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_halves(void *p, vfloat x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, 0)); }
INLINE vfloat load_bfloats(const void *p) { return (vfloat)((vint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
INLINE vint look_up(byte_table table, vint indices) {
    return (vint)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (raw_ints)indices);
}
INLINE vint load_bytes(const void *p) { return (vint)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE vint load_byte_pairs(const void *p) { return (vint)_mm512_cvtepu8_epi16(_mm256_loadu_si256(p)); }
INLINE vdouble load_floats_wide(const float *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
INLINE vdouble load_halves_wide(const void *p) {
    return _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128(p)));
}
#else
INLINE vfloat load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_halves(void *p, vfloat x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, 0)); }
INLINE vfloat load_bfloats(const void *p) { return (vfloat)((vint)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16); }
INLINE vint look_up(byte_table table, vint indices) {
    return (vint)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (raw_ints)indices);
}
INLINE vint load_bytes(const void *p) { return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE vint load_byte_pairs(const void *p) { return (vint)_mm256_cvtepu8_epi16(_mm_loadu_si128(p)); }
INLINE vdouble load_floats_wide(const float *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
INLINE vdouble load_halves_wide(const void *p) {
    return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadl_epi64(p)));
}
#endif

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return V(fmadd_ps)(a, b, c); }
INLINE vdouble multiply_add_wide(vdouble a, vdouble b, vdouble c) { return V(fmadd_pd)(a, b, c); }
INLINE vfloat larger(vfloat a, vfloat b) { return V(max_ps)(a, b); }
INLINE vint round_to_ints(vfloat x) { return (vint)V(cvtps_epi32)(x); }
INLINE vfloat swap_neighbours(vfloat x) { return V(permute_ps)(x, 0xB1); }
INLINE void pause_briefly(void) { _mm_pause(); }

INLINE vfloat sum_each(vfloat sums[LANES][SLICES]) {
    vfloat v[8];
    EACH(i, 8) {
#if LANES == 16
        // Two sets share a vector, chosen so that the totals come out in order.
        const vfloat a = sums[i + i / 4 * 4][0], b = sums[i + i / 4 * 4 + 4][0];
        v[i] = _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xEE);
#else
        v[i] = sums[i][0] + sums[i][1];
#endif
    }
    EACH(round, 2) EACH(i, 4 >> round) {
        const vfloat a = v[2 * i], b = v[2 * i + 1];
        v[i] = V(shuffle_ps)(a, b, 0x88) + V(shuffle_ps)(a, b, 0xDD);
    }
#if LANES == 16
    return _mm512_shuffle_f32x4(v[0], v[1], 0x88) + _mm512_shuffle_f32x4(v[0], v[1], 0xDD);
#else
    return _mm256_permute2f128_ps(v[0], v[1], 0x20) + _mm256_permute2f128_ps(v[0], v[1], 0x31);
#endif
}

INLINE float largest_magnitude(const float *in, int count) {
    __m256 top = _mm256_setzero_ps();
    for (int start = 0; start < count; start += 32) {
        __m256 x[4];
        EACH(i, 4) x[i] = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(in + start + 8 * i));
        top = _mm256_max_ps(top, _mm256_max_ps(_mm256_max_ps(x[0], x[1]), _mm256_max_ps(x[2], x[3])));
    }
    top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4E));
    return _mm256_max_ps(top, _mm256_permute_ps(top, 0xB1))[0];
}

INLINE void round_to_bytes(const float *in, float factor, int8_t levels[32], int sums[2][2]) {
    __m256i level[4];
    EACH(i, 4) level[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(in + 8 * i) * factor);
    const __m256i shuffled = _mm256_packs_epi16(_mm256_packs_epi32(level[0], level[1]),
                                                _mm256_packs_epi32(level[2], level[3]));
    const __m256i bytes =
        _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((void *)levels, bytes);

    __v16hi pairs = (__v16hi)_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    pairs += (__v16hi)_mm256_shuffle_epi32((__m256i)pairs, 0x4E);
    pairs += (__v16hi)_mm256_shuffle_epi32((__m256i)pairs, 0xB1);
    EACH(half, 2) EACH(pair, 2) sums[half][pair] = pairs[8 * half + pair];
}

#define DOT_IS_SIGNED false

INLINE vint four_levels(const int8_t *levels, int group) {
    int32_t four;
    memcpy(&four, levels + 4 * group, sizeof four);
    return all_ints(four);
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
// Floats near this one are 1 apart, so adding an integer to its bits adds that much to its value.
// A sum that starts from those bits is a float already, and needs no conversion.
#define DOT_ORIGIN 0x1.8p23f
#define DOT_TAKES_WHOLE_BYTES true

INLINE int32_t dot_start(int first, int second) { return 0x4B400000 + first + second; }
INLINE vint dot_ints(vint sums, int factor) { return (sums - dot_start(0, 0)) * factor; }
INLINE vfloat dot_total(vint sums) { return (vfloat)sums; }
INLINE vint dot_add(vint sums, vint weights, const int8_t *levels, int group) {
    const vint four = four_levels(levels, group);
    // In assembly, because GCC copies the sum to another register around the intrinsic.
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(four));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(four));
#endif
    return sums;
}

INLINE vint add_pair_products(vint totals, vint a, vint b) {
#ifdef __AVX512VNNI__
    return (vint)V(dpwssd_epi32)((raw_ints)totals, (raw_ints)a, (raw_ints)b);
#else
    return (vint)V(dpwssd_avx_epi32)((raw_ints)totals, (raw_ints)a, (raw_ints)b);
#endif
}

// A factor's upper 16 bits are zeros, which leaves those of the sum, and so DOT_ORIGIN, out.
#define DOT_SCALES_SHORT_SUMS true
INLINE vint load_dot_factors(const void *p) { return load_bytes(p); }
#else
// Each lane holds two 16-bit sums, one for each pair of its four bytes. They may wrap on the way.
#define DOT_ORIGIN 0.0f
#define DOT_TAKES_WHOLE_BYTES false

INLINE int32_t dot_start(int first, int second) { return (uint16_t)first | (uint32_t)second << 16; }
INLINE vint dot_ints(vint sums, int factor) { return (vint)V(madd_epi16)((raw_ints)sums, V(set1_epi16)(factor)); }
INLINE vfloat dot_total(vint sums) { return to_floats(dot_ints(sums, 1)); }
INLINE vint dot_add(vint sums, vint weights, const int8_t *levels, int group) {
    const vint four = four_levels(levels, group);
    sums = (vint)V(add_epi16)((raw_ints)sums, V(maddubs_epi16)((raw_ints)weights, (raw_ints)four));
    __asm__ volatile("" : "+v"(sums)); // or the compiler puts off the additions, and spills
    return sums;
}

INLINE vint add_pair_products(vint totals, vint a, vint b) { return totals + (vint)V(madd_epi16)((raw_ints)a, (raw_ints)b); }

// A lane has its factor twice, once for each of its sums.
#define DOT_SCALES_SHORT_SUMS false
INLINE vint load_dot_factors(const void *p) {
    vint indices;
    EACH(lane, LANES) indices[lane] = 0x80008000 + lane * 0x00010001; // an index of 0x80 gives a zero
#if LANES == 16
    const raw_ints bytes = _mm512_broadcast_i32x4(_mm_loadu_si128(p));
#else
    const raw_ints bytes = _mm256_broadcastq_epi64(_mm_loadl_epi64(p));
#endif
    return (vint)V(shuffle_epi8)(bytes, (raw_ints)indices);
}
#endif

INLINE vint add_scaled_dot(vint totals, vint sums, vint factors) { return add_pair_products(totals, sums, factors); }

#define WORD_PARTS 1
INLINE vint add_word_products(vint sums, vint weights, int32_t group) {
    sums = add_pair_products(sums, weights, all_ints(group));
    __asm__ volatile("" : "+v"(sums)); // or the compiler puts off the additions, and spills
    return sums;
}
