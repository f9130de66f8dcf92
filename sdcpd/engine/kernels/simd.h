// The instruction set, behind a few named operations. No other file uses an intrinsic, so a new
// instruction set is one header like x86.h or neon.h. Every one must give the same bits, so no result
// may depend on LANES. It defines LANES and NUM_REGISTERS, includes vectors.h, and gives these:
//
//   processor_suffices           whether this code can run here; it is PLAIN_CODE, which always can
//   load_halves, store_halves    LANES float16 values, as floats
//   load_bfloats                 LANES bfloat16 values, as floats
//   look_up                      replaces each byte, which is below 16, by that entry of a table
//   load_bytes                   LANES signed bytes, as integers
//   load_byte_pairs              2 * LANES unsigned bytes, as 16-bit integers
//   load_floats_wide, load_halves_wide    LANES / 2 values, as doubles
//   multiply_add, multiply_add_wide       a * b + c, rounded once
//   larger, round_to_ints        lane by lane: a > b ? a : b, and to the nearest, with ties to even
//   swap_neighbours              exchanges lanes 0 and 1, 2 and 3, and so on
//   sum_each                     lane i is the total of the ith set of SUM_LANES sums. Sum j is first
//                                added to sum j + 8, and then neighbours are added until one is left
//   largest_magnitude            of a multiple of 32 floats
//   round_to_bytes               32 floats, times a factor, as signed bytes. It also gives the sums
//                                of the bytes by [half of the 32][pair within each four]
//   add_pair_products(totals, a, b)       adds both products of the two 16-bit integers in each lane
//   add_word_products(sums, weights, group)    adds, with wrapping, a lane's products with the group's:
//                                two of 16 bits if WORD_PARTS is 1, and four of signed bytes if it is 2
//   pause_briefly                a hint that the thread is spinning
//
// And for dot products of four bytes of weights with four signed ones, in each lane. Weights are
// unsigned unless DOT_IS_SIGNED:
//
//   dot_start(first, second)     a lane's first value, from an offset for each pair of its bytes.
//                                Offset and products together fit in 16 bits for each pair,
//                                unless DOT_TAKES_WHOLE_BYTES lets weights have all 8 bits
//   dot_add(sums, weights, levels, group)    adds the products with that group of four levels
//   dot_ints(sums, factor)       the sums times the factor, as integers. Only for levels that are split
//   dot_total(sums)              the sums plus DOT_ORIGIN, as floats
//   load_dot_factors             LANES bytes below 128, in the form that add_scaled_dot takes
//   add_scaled_dot(totals, sums, factors)    adds the sums times the factors, as integers. With
//                                DOT_SCALES_SHORT_SUMS, a sum must fit in 16 bits
//
// With DOT_PAIRS_ROWS, a vector of weights has 8 inputs of two outputs, and these stand for dot_add:
//
//   two_rows_start(starts)       the sums of two outputs by two rows, from each row's first value
//   two_rows_add(sums, weights, levels)      adds the products with 8 levels of each row
//   two_rows_total(sums, row)    from the sums of a panel's two pairs of outputs, one row's, an output in each lane
//   one_row_start, one_row_add, one_row_total    the same for one row
#pragma once

#ifdef __aarch64__
#include "neon.h"
#else
#include "x86.h"
#endif

#define CACHE_LINE 64
#define SMALL_PAGE 4096 // Arm systems may have larger ones

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// Into the first-level cache, for what is needed very soon, or into the second.
INLINE void prefetch_near(const void *p) { __builtin_prefetch(p, 0, 3); }
INLINE void prefetch_far(const void *p) { __builtin_prefetch(p, 0, 2); }

// e^x for x in [-87, 87], as 2^n times a Taylor series of the remainder.
INLINE vfloat exponential(vfloat x) {
    const vint n = round_to_ints(x * 1.44269504f);
    const vfloat rest = multiply_add(to_floats(n), all_floats(-0.693147181f), x);
    static const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vfloat series = all_floats(1 / 720.f);
    EACH(i, 6) series = multiply_add(series, rest, all_floats(terms[i]));
    return (vfloat)((vint)series + (n << 23));
}

// x / (1 + e^-gate). Beyond the bounds it is x or 0, as nearly as a float can tell.
INLINE vfloat times_sigmoid(vfloat x, vfloat gate) {
    const vfloat lowest = all_floats(-87);
    return x / (1 + exponential(larger(-larger(gate, lowest), lowest)));
}

INLINE vfloat hyperbolic_tangent(vfloat x) { return times_sigmoid(all_floats(2), 2 * x) - 1; }

// In its usual approximation, whose (1 + tanh(y)) / 2 is the sigmoid of 2y.
INLINE vfloat gelu(vfloat x) { return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x)); }
