// Rounds a tile's activations to 8 bits, in the form that each type of weights is multiplied with.
// For weights that are floats they are only put in order, so that a step reads one run of memory.
#include "tile.h"

// With 12 significant bits, a scale times the sum of a block's levels is exact, and so is a scale
// times DOT_ORIGIN. The processors that need either then round as the others do.
INLINE float shortened(float scale) {
    union { float value; uint32_t bits; } parts = {scale};
    parts.bits = (parts.bits + 0x800) & ~0xFFFu;
    return parts.value;
}

// `top` is the magnitude that becomes 127. Returns the sum of the levels.
INLINE int quantise_block(enum weight_type type, const float *in, float top, struct activations *out) {
    int sums[2][2];
    round_to_bytes(in, top > 1e-30f ? 127 / top : 0, out->levels, sums);
    const float scale = shortened(top / 127);
    const int whole[2] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
    EACH(part, parts_of(type)) {
        const int *pairs = has_halves(type) ? sums[part] : whole, centre = centre_of(type, part);
        out->starts[part] = dot_start(-centre * pairs[0], -centre * pairs[1]);
        if (has_minimum(type) && !has_integer_sums(type)) out->sums[part] = scale * (pairs[0] + pairs[1]);
    }
    out->scale = scale;
    out->bias = scale * (bias_undoes_centre(type) ? -centre_of(type, 0) * (whole[0] + whole[1]) : -DOT_ORIGIN);
    return whole[0] + whole[1];
}

// Interleaves one block of two rows, as `struct activations` describes.
INLINE void pair_rows(enum weight_type type, struct activations rows[2]) {
    int8_t levels[2][BLOCK];
    EACH(r, 2) memcpy(levels[r], rows[r].levels, BLOCK);
    EACH(half, 2) EACH(eight, 2) EACH(r, 2) memcpy(rows[half].levels + 16 * eight + 8 * r, levels[r] + 16 * half + 8 * eight, 8);
    const int32_t first_of_second = rows[1].starts[0];
    if (parts_of(type) == 2) rows[1].starts[0] = rows[0].starts[1];
    rows[0].starts[1] = first_of_second;
}

// Quantises block `b` of a row, whose blocks go to every `step`th place of `out`. Blocks that share
// a scale are all done with their first. An odd row comes after the even one before it.
INLINE void quantise(enum weight_type type, const float *in, int64_t b, struct activations *out, int64_t step, bool is_odd) {
    const int num_blocks = has_integer_sums(type) ? SUPER_BLOCKS : 1;
    if (b % num_blocks) return;
    const float top = largest_magnitude(in + b * BLOCK, num_blocks * BLOCK);
    for (int64_t i = b; i < b + num_blocks; i++) {
        const int sum = quantise_block(type, in + i * BLOCK, top, out + i * step);
        if (has_integer_sums(type)) out[b * step].block_sums[i - b] = sum;
        if (DOT_PAIRS_ROWS && is_odd) pair_rows(type, out + i * step - 1);
    }
}

static void copy_floats(const float *in, int64_t length, struct range blocks, float *out, int64_t num_rows) {
    for (int64_t b = blocks.start; b < blocks.end; b++) {
        float *block = out + b * num_rows * BLOCK;
        if (length - b * BLOCK >= BLOCK) memcpy(block, in + b * BLOCK, BLOCK * sizeof *in);
        else memcpy(memset(block, 0, BLOCK * sizeof *in), in + b * BLOCK, length % BLOCK * sizeof *in);
    }
}

void quantise_tile(const struct matmul *matmul, const struct tile *tile, struct range blocks) {
    for (int i = 0; i < matmul->num_products; i++) {
        const enum weight_type type = matmul->products[i].matrix->type;
        if (first_of_its_type(matmul, i) < i) continue;
        const int64_t length = matmul->products[i].matrix->num_inputs;
        struct activations *out = activations_of(matmul, tile, i);
        for (int64_t r = 0; r < tile->num_rows; r++) {
            const float *in = input_of(matmul, tile->rows[r]);
            if (type == WORDS) round_to_words(in, length, blocks, out, r, tile->num_rows);
            else if (is_float(type)) copy_floats(in, length, blocks, (float *)out + r * BLOCK, tile->num_rows);
            else for (int64_t b = blocks.start; b < blocks.end; b++) switch (type) {
#define QUANTISE(T, ...) case T: if (!is_float(T)) quantise(T, in, b, out + r, tile->num_rows, r % 2); break;
                FOR_EACH_TYPE(QUANTISE)
                case WORDS: break;
            }
        }
    }
}
