// A tile is some rows of a matmul that all go through the same weights. matmul.c divides a matmul
// into tiles and their items among threads, activations.c rounds the rows, and tile.c does the arithmetic.
#pragma once

#include "panels.h"

#define TILE_ROWS 64 // their activations stay in the L2 cache while the weights stream past

// 32 activations in 8 bits. With DOT_PAIRS_ROWS, an even row and the next share their `levels` and
// `starts`: the first has the first half of both rows, 8 levels or one start of each in turn, and the
// second has the rest. A last row with no partner stays as it is.
struct activations {
    int8_t levels[BLOCK];
    // The sum for each part starts from what undoes the offset of the weights' levels.
    int32_t starts[2];
    float scale;
    float bias; // takes DOT_ORIGIN, or that offset, out of a scaled sum
    union {
        float sums[2];                    // of each part, for the weights' minimums
        int16_t block_sums[SUPER_BLOCKS]; // with integer sums, the first block has those of all its super-block
    };
};

// For weights that are floats, a block of a row stays in floats, which take the room of two of those.
#define FLOAT_BLOCK_ROOM 2
_Static_assert(FLOAT_BLOCK_ROOM * sizeof(struct activations) == BLOCK * sizeof(float), "no gaps between rows");

// A block is summed in two parts if each half has a scale of its own. Levels of a whole byte are
// summed by nibble, high and then low, where the instruction set's sums would overflow. Those two
// sums are joined as integers, so that the block is rounded as it is on any other processor.
INLINE bool is_split_by_nibble(enum weight_type type) { return format_of(type).centre == 128 && !DOT_TAKES_WHOLE_BYTES; }
INLINE int parts_of(enum weight_type type) { return has_halves(type) || is_split_by_nibble(type) ? 2 : 1; }
INLINE int groups_of_part(enum weight_type type) { return has_halves(type) ? GROUPS / 2 : GROUPS; }

INLINE int centre_of(enum weight_type type, int part) {
    if (has_integer_sums(type)) return DOT_SCALES_SHORT_SUMS ? 8 : 0;
    return !is_split_by_nibble(type) ? offset_of(type) : part == 0 ? 8 : 0;
}

// Where sums of nibbles fit without a start, leaving it out saves an addition.
INLINE bool bias_undoes_centre(enum weight_type type) { return type == Q4_0 && !DOT_TAKES_WHOLE_BYTES; }
INLINE bool has_start(enum weight_type type, int part) {
    return DOT_ORIGIN || (centre_of(type, part) && !bias_undoes_centre(type));
}

struct tile {
    int64_t expert, num_rows;
    const int32_t *rows;
    // Indexed [product][block][row]. A product uses those of the first one that has its type.
    struct activations *activations;
};

INLINE const float *input_of(const struct matmul *matmul, int32_t row) {
    return matmul->in + row / matmul->rows_per_input * matmul->in_step;
}

INLINE int first_of_its_type(const struct matmul *matmul, int product) {
    int first = 0;
    while (matmul->products[first].matrix->type != matmul->products[product].matrix->type) first++;
    return first;
}

// How many `struct activations` the products before this one take, for one block of one row.
INLINE int room_before(const struct matmul *matmul, int product) {
    int room = 0;
    for (int i = 0; i < product; i++) {
        const enum weight_type type = matmul->products[i].matrix->type;
        room += is_float(type) || type == WORDS ? FLOAT_BLOCK_ROOM : 1;
    }
    return room;
}

INLINE struct activations *activations_of(const struct matmul *matmul, const struct tile *tile, int product) {
    return tile->activations + room_before(matmul, first_of_its_type(matmul, product)) * count_blocks(matmul) * tile->num_rows;
}

void quantise_tile(const struct matmul *matmul, const struct tile *tile, struct range blocks);
// Computes one pair of panels of one of the products.
void multiply_tile(const struct matmul *matmul, const struct tile *tile, int product, int64_t pair);

// Their parts for a matrix of WORDS. `rows` are the tile's activations.
void round_to_words(const float *in, int64_t length, struct range blocks, void *rows, int64_t row, int64_t num_rows);
void multiply_words(const struct matrix *matrix, int64_t pair, const void *rows, int num_rows, vfloat (*restrict totals)[PAIR]);
