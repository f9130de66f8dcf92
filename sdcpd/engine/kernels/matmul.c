// Quantised weights times a few rows of activations.
//
// Each block of weights is read and unpacked once for all the rows, so verifying a short draft
// costs little more than decoding one token. An output is computed by one thread, block after
// block, so its bits depend neither on the other rows nor on the thread count.
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "panels.h"

#define TILE_ROWS 32 // their activations stay in the L2 cache while the weights stream past
#define PREFETCH_BYTES 4096

// 32 activations in 8 bits.
struct activations {
    int8_t levels[BLOCK];
    // Weights are multiplied unsigned; these undo their offset. 16-bit sums may wrap on the way,
    // but the centred total always fits. The layout is [half of the block][pair within a group].
    int16_t offsets[2][2];
    float scale;
    float sum;
};

// The unsigned level that stands for zero. Q8_0 is multiplied as two nibbles: this is the high one's.
INLINE int centre_of(enum weight_type type) { return type == Q8_0 ? 8 : 1 << (bits_of(type) - 1); }

static void quantise(enum weight_type type, const float *in, struct activations *out) {
    __m256 x[4], top = _mm256_setzero_ps();
    for (int i = 0; i < 4; i++) {
        x[i] = _mm256_loadu_ps(in + 8 * i);
        top = _mm256_max_ps(top, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x[i]));
    }
    top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4E));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0xB1));
    const float to_levels = top[0] > 1e-30f ? 127 / top[0] : 0;

    __m256i level[4];
    for (int i = 0; i < 4; i++) level[i] = _mm256_cvtps_epi32(x[i] * to_levels);
    const __m256i shuffled = _mm256_packs_epi16(_mm256_packs_epi32(level[0], level[1]),
                                                _mm256_packs_epi32(level[2], level[3]));
    const __m256i bytes =
        _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((void *)out->levels, bytes);

    __v16hi sums = (__v16hi)_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    sums += (__v16hi)_mm256_shuffle_epi32((__m256i)sums, 0x4E);
    sums += (__v16hi)_mm256_shuffle_epi32((__m256i)sums, 0xB1);
    for (int pair = 0; pair < 2; pair++) {
        // Only Q6_K has a scale for each half; the others take one offset for the whole block.
        const int first = sums[pair], second = sums[8 + pair];
        out->offsets[0][pair] = -centre_of(type) * (type == Q6_K ? first : first + second);
        out->offsets[1][pair] = -centre_of(type) * second;
    }
    out->scale = top[0] / 127;
    out->sum = out->scale * (sums[0] + sums[1] + sums[8] + sums[9]);
}

INLINE vint bit_field(vint bytes, int shift, int width) {
    return V_BITS(and)(V(srli_epi16)(bytes, shift), V(set1_epi8)((1 << width) - 1));
}

// `total` plus the products of groups [first, last), as two 16-bit sums a lane.
INLINE vint add_products(vint total, const vint *weights, const int8_t *levels, int first, int last) {
    UNROLL for (int g = first; g < last; g++)
        total = V(add_epi16)(total, V(maddubs_epi16)(weights[g], broadcast_4_bytes(levels + 4 * g)));
    return total;
}

// Byte `which` of each lane's 16-bit scale, sign-extended.
INLINE vint scale_byte(vint scales, int which) {
    return V(srai_epi32)(V(slli_epi32)(scales, 24 - 8 * which), 24);
}

INLINE vint in_both_halves(vint value) {
    return V_BITS(or)(V(slli_epi32)(value, 16), V_BITS(and)(value, V(set1_epi32)(0xFFFF)));
}

// Adds one block of weights times `num_rows` blocks of activations to `totals`.
INLINE void multiply_block(enum weight_type type, const uint8_t *block, const uint8_t *super_scales,
                           const struct activations *rows, int num_rows, vfloat *totals) {
    const uint8_t *low = block + 2 * LANES, *high = low + 4 * VECTOR_BYTES;
    const int high_bits = bits_of(type) - 4;
    vint weights[GROUPS], high_nibbles[GROUPS];
    UNROLL for (int g = 0; g < GROUPS; g++) {
        weights[g] = bit_field(load_ints(low + g % 4 * VECTOR_BYTES), g / 4 * 4, 4);
        if (high_bits == 0) continue;
        const vint packed = load_ints(high + g * high_bits / 8 * VECTOR_BYTES);
        high_nibbles[g] = bit_field(packed, g * high_bits % 8, high_bits);
        if (type != Q8_0) weights[g] = V_BITS(or)(weights[g], V(slli_epi16)(high_nibbles[g], 4));
    }

    vfloat scale = load_halves(is_k_type(type) ? super_scales : block), shift = V(setzero_ps)();
    vint first_factor = V(set1_epi16)(type == Q8_0 ? 16 : 1), second_factor = V(set1_epi16)(1);
    if (type == Q6_K) {
        first_factor = in_both_halves(scale_byte(load_shorts(block), 0));
        second_factor = in_both_halves(scale_byte(load_shorts(block), 1));
    } else if (has_minimum(type)) {
        scale *= V(cvtepi32_ps)(scale_byte(load_shorts(block), 0));
        shift = scale * (float)centre_of(type) - load_halves(super_scales + 2 * LANES) *
                                                     V(cvtepi32_ps)(scale_byte(load_shorts(block), 1));
    }

    for (int r = 0; r < num_rows; r++) {
        const struct activations *row = rows + r;
        vint first = broadcast_4_bytes(row->offsets[0]), second = V_BITS(setzero)();
        if (type == Q8_0) {
            first = add_products(first, high_nibbles, row->levels, 0, 8);
            second = add_products(second, weights, row->levels, 0, 8);
        } else if (type == Q6_K) {
            first = add_products(first, weights, row->levels, 0, 4);
            second = add_products(broadcast_4_bytes(row->offsets[1]), weights, row->levels, 4, 8);
        } else {
            first = add_products(first, weights, row->levels, 0, 8);
        }
        vint dot = V(madd_epi16)(first, first_factor);
        if (type == Q8_0 || type == Q6_K) dot = V(add_epi32)(dot, V(madd_epi16)(second, second_factor));
        vfloat total = V(fmadd_ps)(V(cvtepi32_ps)(dot), scale * row->scale, totals[r]);
        if (has_minimum(type)) total = V(fmadd_ps)(shift, V(set1_ps)(row->sum), total);
        totals[r] = total;
    }
}

// `tile` is indexed [block][row].
INLINE void multiply_panel(enum weight_type type, const struct matrix *matrix, int64_t panel,
                           const struct activations *tile, int num_rows, float *out) {
    const uint8_t *block = matrix->panels + panel * panel_bytes(type, matrix->num_inputs);
    const uint8_t *super_scales = NULL;
    vfloat totals[TILE_ROWS];
    for (int r = 0; r < num_rows; r++) totals[r] = V(setzero_ps)();

    for (int64_t b = 0; b < matrix->num_inputs / BLOCK; b++, block += block_bytes(type)) {
        if (is_k_type(type) && b % SUPER_BLOCKS == 0) {
            super_scales = block;
            block += super_scale_bytes(type);
        }
        UNROLL for (size_t line = 0; line < block_bytes(type); line += CACHE_LINE)
            _mm_prefetch(block + PREFETCH_BYTES + line, _MM_HINT_T1);
        multiply_block(type, block, super_scales, tile + b * num_rows, num_rows, totals);
    }

    const int64_t first = panel * LANES, remaining = matrix->num_outputs - first;
    for (int r = 0; r < num_rows; r++) {
        float *target = out + r * matrix->num_outputs + first;
        if (remaining >= LANES) V(storeu_ps)(target, totals[r]);
        else memcpy(target, &totals[r], remaining * sizeof(float));
    }
}

bool sdcpd_matmul(const struct matrix *matrix, const float *in, float *out, int64_t num_rows,
                  int num_threads) {
    const int64_t num_blocks = matrix->num_inputs / BLOCK;
    const int64_t num_panels = (matrix->num_outputs + LANES - 1) / LANES;
    struct activations *tile = malloc(TILE_ROWS * num_blocks * sizeof *tile);
    if (!tile) return false;

#pragma omp parallel num_threads(num_threads)
    for (int64_t first = 0; first < num_rows; first += TILE_ROWS) {
        const int rows = num_rows - first < TILE_ROWS ? num_rows - first : TILE_ROWS;
        if (first > 0) {
#pragma omp barrier
        }
#pragma omp for schedule(static)
        for (int64_t b = 0; b < num_blocks; b++)
            for (int r = 0; r < rows; r++)
                quantise(matrix->type, in + (first + r) * matrix->num_inputs + b * BLOCK,
                         tile + b * rows + r);

        // Guided, so that a slow or interrupted core does not hold up the others.
#pragma omp for schedule(guided, 2) nowait
        for (int64_t panel = 0; panel < num_panels; panel++) {
            float *target = out + first * matrix->num_outputs;
            switch (matrix->type) {
#define CASE(T) case T: multiply_panel(T, matrix, panel, tile, rows, target); break;
                FOR_EACH_TYPE(CASE)
            }
        }
    }
    free(tile);
    return true;
}
