// Put ahead of the kernels' sources, this builds their VNNI variant for a processor that lacks VNNI.
// x86.h has one line of assembly and one intrinsic for those instructions, and these take their place.
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define __AVXVNNI__ 1
#define _mm256_dpwssd_avx_epi32(totals, a, b) _mm256_add_epi32(totals, _mm256_madd_epi16(a, b))
#define __builtin_cpu_supports(feature) 1
#define __asm__(...) add_byte_products(&sums, &weights, &four, sizeof sums)

static __attribute__((noinline, unused)) void add_byte_products(void *sums, const void *weights, const void *levels, int size) {
    int32_t lanes[16];
    memcpy(lanes, sums, size);
    for (int i = 0; i < size; i++) lanes[i / 4] += ((const uint8_t *)weights)[i] * ((const int8_t *)levels)[i];
    memcpy(sums, lanes, size);
}

#include "simd.h"
#undef __asm__

_Static_assert(DOT_TAKES_WHOLE_BYTES, "x86.h has not taken its path for VNNI");
