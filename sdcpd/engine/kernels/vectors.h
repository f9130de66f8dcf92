// Vectors of LANES 32-bit lanes, and what the compiler can do with them on any processor.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

#define VECTOR_BYTES (4 * LANES)
#define DOUBLES (LANES / 2)

// Along a row, term i goes to running sum i % SUM_LANES on every processor, since the order of
// additions decides the rounding. A narrow processor holds those sums in several vectors, or slices.
#define SUM_LANES 16
#define SLICES (SUM_LANES / LANES)

// A step keeps LANES sets of such sums, one for each of its rows. The rows go in groups whose sums
// fill half of the registers. For each group, this visits the vectors at `start + slice * LANES`.
#define ROW_GROUPS (2 * SUM_LANES / NUM_REGISTERS)
#define FOR_TERMS(group, start, slice, length)                                                     \
    EACH(group, ROW_GROUPS) for (int64_t start = 0; start < (length); start += SUM_LANES) EACH(slice, SLICES)
// The rows of one group, out of `count` in all.
#define EACH_OF(group, row, count)                                                                 \
    _Pragma("GCC unroll 16") for (int n_ = 0, row = (group) * ((count) / ROW_GROUPS); n_ < (count) / ROW_GROUPS; n_++, row++)

typedef int32_t vint __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vbits __attribute__((vector_size(VECTOR_BYTES)));
typedef float vfloat __attribute__((vector_size(VECTOR_BYTES)));
typedef double vdouble __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t byte_table __attribute__((vector_size(16)));

// Going through memcpy lets an address be unaligned.
#define ACCESSORS(name, vector, scalar)                                                            \
    INLINE vector load_##name(const void *p) { vector v; memcpy(&v, p, sizeof v); return v; }      \
    INLINE void store_##name(void *p, vector v) { memcpy(p, &v, sizeof v); }                       \
    INLINE vector all_##name(scalar value) { return value - (vector){0}; }
ACCESSORS(ints, vint, int32_t)
ACCESSORS(floats, vfloat, float)
ACCESSORS(doubles, vdouble, double)

INLINE vfloat to_floats(vint x) { return __builtin_convertvector(x, vfloat); }
