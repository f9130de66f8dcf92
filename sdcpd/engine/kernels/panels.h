// The packed layout of a weight matrix.
//
// A panel holds LANES outputs, one in each 32-bit lane, so a dot product never adds across lanes.
// It is a run of blocks of 32 inputs; a block is 8 groups of 4 inputs, a group being one vector of
// unsigned bytes once unpacked. Each block holds, in order:
//
//   super-scales  K types, every eighth block only: float16 scale[LANES], float16 minimum[LANES]
//   scales        float16[LANES], or for K types two runs of LANES bytes that scale the super-scales
//   low nibbles   4 vectors: group g in the low half of vector g, group g + 4 in the high half
//   high bits     bits - 4 vectors, each byte holding the high bits of successive groups
#pragma once

#include "kernels.h"
#include "simd.h"

#define BLOCK 32
#define GROUPS 8
#define SUPER_BLOCKS 8
#define PAIR 2 // panels are multiplied two at a time

// Loops are written once for all types and inlined with a constant type, which folds the branches.
#define FOR_EACH_TYPE(X) X(Q4_0) X(Q5_0) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K)

INLINE bool is_k_type(enum weight_type type) { return type >= Q4_K; }
INLINE bool has_minimum(enum weight_type type) { return type == Q4_K || type == Q5_K; }

INLINE int bits_of(enum weight_type type) {
    return type == Q8_0 ? 8 : type == Q6_K ? 6 : type == Q5_0 || type == Q5_K ? 5 : 4;
}

INLINE size_t block_bytes(enum weight_type type) { return 2 * LANES + bits_of(type) * VECTOR_BYTES; }
INLINE size_t super_scale_bytes(enum weight_type type) { return is_k_type(type) ? 4 * LANES : 0; }

INLINE int64_t pairs_for(int64_t num_outputs) { return (num_outputs + PAIR * LANES - 1) / (PAIR * LANES); }

INLINE size_t panel_bytes(enum weight_type type, int64_t num_inputs) {
    const int64_t num_blocks = num_inputs / BLOCK;
    return num_blocks * block_bytes(type) + num_blocks / SUPER_BLOCKS * super_scale_bytes(type);
}
