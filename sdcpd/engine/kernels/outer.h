// The inner loop of every product of floats: single numbers on one side, and vectors on the other.
// No sum crosses lanes, so no result depends on LANES or on the size of a step.
#pragma once

#include "simd.h"

#define PAIR 2
// A step's sums, a pair of vectors and one number fit in the registers.
#define OUTER_STEP (NUM_REGISTERS == 16 ? 6 : 8)

// To each of `count` sums, a constant, adds its number times a pair of vectors.
INLINE void add_outer_product(vfloat (*sums)[PAIR], int count, const float *numbers, int64_t step, const vfloat vectors[PAIR]) {
    EACH(r, count) EACH(p, PAIR) sums[r][p] = multiply_add(vectors[p], all_floats(numbers[r * step]), sums[r][p]);
}

// Runs `step` for all of `total` rows from `r` on, each time with a constant `count` of them.
#define IN_FULL_STEPS(total, full_count, r, count, step)                                           \
    do {                                                                                           \
        int r = 0;                                                                                 \
        for (const int count = (full_count); r + count <= (total); r += count) step;               \
        EACH(count, full_count) if (count && count == (total) % (full_count)) step;                \
    } while (0)
