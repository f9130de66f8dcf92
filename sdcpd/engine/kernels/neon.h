// The operations that simd.h asks for, on 64-bit Arm with the dot-product extension, and with or
// without i8mm, which multiplies small matrices of bytes.
#pragma once

#include <arm_neon.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#define LANES 4
#define NUM_REGISTERS 32

#include "vectors.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
#define DOT_PAIRS_ROWS true
#else
#define DOT_PAIRS_ROWS false
#endif

// The compiler uses nothing newer than the first 64-bit Arm for two calls and their comparisons.
#define PLAIN_CODE
#ifdef __APPLE__
static inline bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
static inline bool processor_suffices(void) {
    return has_feature("hw.optional.arm.FEAT_DotProd") && (!DOT_PAIRS_ROWS || has_feature("hw.optional.arm.FEAT_I8MM"));
}
#else
#define HAS_I8MM (1 << 13) // Linux's HWCAP2_I8MM, which an older C library does not name
static inline bool processor_suffices(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP && (!DOT_PAIRS_ROWS || getauxval(AT_HWCAP2) & HAS_I8MM);
}
#endif

// The first `count` bytes at `p`, and then zeros.
INLINE uint8x8_t load_few(const void *p, size_t count) {
    uint64_t bytes = 0;
    memcpy(&bytes, p, count);
    return vcreate_u8(bytes);
}

INLINE vfloat load_halves(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_halves(void *p, vfloat x) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(x))); }
INLINE vfloat load_bfloats(const void *p) { return (vfloat)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(p)), 16); }
INLINE vint look_up(byte_table table, vint indices) { return (vint)vqtbl1q_u8(table, (uint8x16_t)indices); }
INLINE vint load_bytes(const void *p) { return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_few(p, 4))))); }
INLINE vint load_byte_pairs(const void *p) { return vreinterpretq_s32_u16(vmovl_u8(vld1_u8(p))); }
INLINE vdouble load_floats_wide(const float *p) { return vcvt_f64_f32(vld1_f32(p)); }
INLINE vdouble load_halves_wide(const void *p) {
    return vcvt_f64_f32(vget_low_f32(vcvt_f32_f16(vreinterpret_f16_u8(load_few(p, 4)))));
}

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vdouble multiply_add_wide(vdouble a, vdouble b, vdouble c) { return vfmaq_f64(c, a, b); }
// Arm's own maximum treats NaN and the sign of zero in another way than simd.h asks.
INLINE vfloat larger(vfloat a, vfloat b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE vint round_to_ints(vfloat x) { return vcvtnq_s32_f32(x); }
INLINE vfloat swap_neighbours(vfloat x) { return vrev64q_f32(x); }
// On most cores `yield` takes no time, so a thread's spins would be over at once.
INLINE void pause_briefly(void) { __asm__ volatile("isb"); }

INLINE vfloat sum_each(vfloat sums[LANES][SLICES]) {
    vfloat v[LANES];
    EACH(i, LANES) v[i] = vpaddq_f32(sums[i][0] + sums[i][2], sums[i][1] + sums[i][3]);
    return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]));
}

INLINE float largest_magnitude(const float *in, int count) {
    vfloat tops = {0};
    for (int start = 0; start < count; start += 32) EACH(i, 8) tops = vmaxq_f32(tops, vabsq_f32(load_floats(in + start + 4 * i)));
    return vmaxvq_f32(tops);
}

INLINE void round_to_bytes(const float *in, float factor, int8_t levels[32], int sums[2][2]) {
    EACH(half, 2) {
        vint four[4];
        EACH(i, 4) four[i] = round_to_ints(load_floats(in + 16 * half + 4 * i) * factor);
        EACH(i, 2) vst1_s8(levels + 16 * half + 8 * i, vmovn_s16(vmovn_high_s32(vmovn_s32(four[2 * i]), four[2 * i + 1])));
        const vint total = four[0] + four[1] + four[2] + four[3];
        EACH(pair, 2) sums[half][pair] = total[2 * pair] + total[2 * pair + 1];
    }
}

#define DOT_ORIGIN 0.0f
#define DOT_TAKES_WHOLE_BYTES true
#define DOT_IS_SIGNED true

INLINE int32_t dot_start(int first, int second) { return first + second; }
INLINE vint dot_ints(vint sums, int factor) { return sums * factor; }
INLINE vfloat dot_total(vint sums) { return to_floats(sums); }
INLINE vint add_pair_products(vint totals, vint a, vint b) {
    const int16x8_t x = vreinterpretq_s16_s32(a), y = vreinterpretq_s16_s32(b);
    return totals + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

// Many cores multiply 16-bit integers at half their speed for floats, and four dot products of bytes at all of it.
#define WORD_PARTS 2
INLINE vint add_word_products(vint sums, vint weights, int32_t group) {
    return vdotq_lane_s32(sums, (int8x16_t)weights, vcreate_s8((uint32_t)group), 0);
}

#define DOT_SCALES_SHORT_SUMS false
INLINE vint load_dot_factors(const void *p) { return load_bytes(p); }
INLINE vint add_scaled_dot(vint totals, vint sums, vint factors) { return totals + sums * factors; }

#if DOT_PAIRS_ROWS
INLINE vint in_both_halves(const void *p) {
    uint64_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return (vint)vdupq_n_u64(bytes);
}

// Lanes: the first output by the first and the second row, and then the second output likewise.
INLINE vint two_rows_start(const int32_t starts[2]) { return in_both_halves(starts); }
INLINE vint two_rows_add(vint sums, vint weights, const int8_t levels[16]) {
    return vmmlaq_s32(sums, (int8x16_t)weights, vld1q_s8(levels));
}
INLINE vint two_rows_total(const vint sums[2], int row) {
    return row == 0 ? vuzp1q_s32(sums[0], sums[1]) : vuzp2q_s32(sums[0], sums[1]);
}

// SMMLA would waste half of its products on one row. Lanes: two partial sums for each output.
INLINE vint one_row_start(int32_t start) { return (vint)vdupq_n_u64((uint32_t)start); }
INLINE vint one_row_add(vint sums, vint weights, const int8_t levels[8]) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)in_both_halves(levels));
}
INLINE vint one_row_total(const vint sums[2]) { return vpaddq_s32(sums[0], sums[1]); }
#else
INLINE vint dot_add(vint sums, vint weights, const int8_t *levels, int group) {
    // One load serves four groups. The instruction needs its lane as a literal.
    const int8x16_t four_groups = vld1q_s8(levels + group / 4 * 16);
    switch (group % 4) {
    case 0: return vdotq_laneq_s32(sums, (int8x16_t)weights, four_groups, 0);
    case 1: return vdotq_laneq_s32(sums, (int8x16_t)weights, four_groups, 1);
    case 2: return vdotq_laneq_s32(sums, (int8x16_t)weights, four_groups, 2);
    default: return vdotq_laneq_s32(sums, (int8x16_t)weights, four_groups, 3);
    }
}
#endif
