// The packed layout of a weight matrix.
//
// A panel holds LANES outputs, one in each 32-bit lane, so a dot product never adds across lanes.
// It is a run of blocks of 32 inputs; a block is 8 groups of 4 inputs, a group being one vector of
// plain bytes once unpacked. Panels are multiplied in pairs, and the same block of both is a unit:
//
//   scales        for each panel: float16[LANES], and as many minimums if the type has them. MXFP4
//                 has bfloat16. A type with super-scales has two runs of LANES bytes
//   levels        for each panel: as many vectors as a level has bits. See `struct piece`
//
// With DOT_PAIRS_ROWS the levels are then shuffled within each panel's block, so that group g has
// 8 inputs, from 8 * (g / 2) on, of the outputs 2 * (g % 2) and 2 * (g % 2) + 1. Scales stay in their lanes.
//
// A unit of floats has no scales, and for each panel LANES weights of one input after another.
//
// Units are used in order, pair after pair and expert after expert, but are dealt in turn to one or
// more regions of memory, the streams. Some processors prefetch only a little way along one run of
// addresses, and get a third more from several at once. Others lose as much, so the count is tuned.
//
// Super-scales have one more region, with those of every eight units: for each panel, float16
// scale[LANES] and float16 minimum[LANES]. A type with integer sums has its blocks' bytes there too,
// and none in its units: scale[8][LANES], and then minimum[4][LANES][2].
#pragma once

#include "kernels.h"
#include "outer.h"

#define GROUPS 8
#define SUPER_BLOCKS 8
#define SCALE_BYTES (2 * LANES)
#define BLOCK_SCALES_AT (2 * SCALE_BYTES)
#define BLOCK_MINIMUMS_AT (BLOCK_SCALES_AT + SUPER_BLOCKS * LANES)

// Bits of a group that lie in one vector: in each byte, those of `mask` after a shift to the right.
//
// A group is the exclusive or of its pieces' shifted vectors, masked once at the end. The bits that
// a shift brings along from elsewhere are made up for when the piece is written, so pieces are
// written in their order here, and unpacking takes about half the operations of masking each.
struct piece {
    int group, vector, shift, mask;
};

#define MAX_PIECES 16

// Returns a piece with no mask after the last.
INLINE struct piece piece_of(enum weight_type type, int index) {
    static const struct piece of_three_bits[MAX_PIECES] = {
        {0, 0, 0, 7}, {1, 0, 3, 7}, {2, 1, 0, 7}, {3, 1, 3, 7}, {4, 2, 0, 7}, {5, 2, 3, 7},
        {6, 2, 4, 4}, {7, 2, 5, 4}, {6, 0, 6, 3}, {7, 1, 6, 3},
    };
    static const struct piece of_five_bits[MAX_PIECES] = {
        {0, 0, 0, 31}, {1, 1, 0, 31}, {2, 2, 0, 31}, {3, 3, 0, 31}, {4, 4, 0, 31},
        {5, 3, 6, 3}, {5, 0, 3, 28}, {6, 4, 6, 3}, {6, 1, 3, 28}, {7, 4, 5, 1}, {7, 3, 4, 2}, {7, 2, 3, 28},
    };
    static const struct piece of_six_bits[MAX_PIECES] = {
        {0, 0, 0, 63}, {1, 1, 0, 63}, {2, 2, 0, 63}, {3, 0, 2, 48}, {3, 1, 4, 12}, {3, 2, 6, 3},
        {4, 3, 0, 63}, {5, 4, 0, 63}, {6, 5, 0, 63}, {7, 3, 2, 48}, {7, 4, 4, 12}, {7, 5, 6, 3},
    };
    const int bits = bits_of(type);
    if (8 % bits) return (bits == 3 ? of_three_bits : bits == 5 ? of_five_bits : of_six_bits)[index];
    return (struct piece){index, index * bits / 8, index * bits % 8, index < GROUPS ? (1 << bits) - 1 : 0};
}

INLINE uint32_t in_each_byte(int mask) { return mask * 0x01010101u; }

// Group `g` of a panel's block, with what is stored for a weight in each byte.
INLINE vint read_group(enum weight_type type, const uint8_t *stored, int g) {
    vbits bits = {0};
    EACH(i, MAX_PIECES) {
        const struct piece piece = piece_of(type, i);
        if (piece.mask && piece.group == g) bits ^= (vbits)load_ints(stored + piece.vector * VECTOR_BYTES) >> piece.shift;
    }
    return (vint)(bits & in_each_byte((1 << bits_of(type)) - 1));
}

INLINE int64_t pairs_for(int64_t num_outputs) { return round_up(num_outputs, PAIR * LANES) / (PAIR * LANES); }

// Offsets within a unit.
INLINE size_t scales_at(enum weight_type type, int panel) {
    return panel * SCALE_BYTES * (is_float(type) || has_integer_sums(type) ? 0 : has_minimum(type) && !has_super_scale(type) ? 2 : 1);
}
INLINE size_t levels_at(enum weight_type type, int panel) {
    return scales_at(type, PAIR) + panel * bits_of(type) * VECTOR_BYTES;
}
INLINE size_t unit_bytes(enum weight_type type) { return levels_at(type, PAIR); }

// Units are numbered [expert][pair][block].
INLINE uint64_t first_unit_of(const struct matrix *matrix, int64_t expert, int64_t pair) {
    return (expert * pairs_for(matrix->num_outputs) + pair) * blocks_of(matrix);
}

INLINE uint8_t *unit_at(enum weight_type type, const struct matrix *matrix, uint64_t unit) {
    const uint64_t stream = unit & ((1 << matrix->stream_bits) - 1);
    return matrix->panels + stream * matrix->stream_bytes + (unit >> matrix->stream_bits) * unit_bytes(type);
}

// The size of one panel's super-scales.
INLINE size_t super_scale_bytes(enum weight_type type) {
    return has_integer_sums(type) ? BLOCK_MINIMUMS_AT + SUPER_BLOCKS * LANES : has_super_scale(type) ? 2 * SCALE_BYTES : 0;
}

INLINE uint8_t *super_scales_at(enum weight_type type, const struct matrix *matrix, uint64_t unit, int panel) {
    const size_t offset = (unit / SUPER_BLOCKS * PAIR + panel) * super_scale_bytes(type);
    return matrix->panels + (matrix->stream_bytes << matrix->stream_bits) + offset;
}

// Describes a matrix in the streams that `tuning` has now. It has no memory yet, and needs `mapped_bytes`.
struct matrix lay_out_matrix(enum weight_type type, int64_t num_inputs, int64_t num_outputs, int64_t num_experts);

// A matrix of WORDS has a layout of its own, in one stream.
size_t word_matrix_bytes(const struct matrix *matrix);
void pack_words(enum weight_type stored_type, const uint8_t *row, const struct matrix *matrix, int64_t output);
