// Quantised weights times a few rows of activations.
//
// Each block of weights is read and unpacked once for several rows, so verifying a short draft
// costs little more than decoding one token. An output is computed by one thread, block after
// block, so its bits depend neither on the other rows nor on the thread count.
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "panels.h"

#define TILE_ROWS 32 // their activations stay in the L2 cache while the weights stream past
#define STEP_ROWS 5  // their sums for a pair of panels stay in AVX2's 16 registers
#define SMALL_TILE_BLOCKS 256
#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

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
// Q4_K's sums fit in 16 bits as they are.
INLINE int centre_of(enum weight_type type) {
    return type == Q4_K ? 0 : type == Q8_0 ? 8 : 1 << (bits_of(type) - 1);
}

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

// Byte `which` of each lane's two scale bytes.
INLINE vint scale_byte(const uint8_t *block, int which) { return load_bytes(block + which * LANES); }

INLINE vint in_both_halves(vint value) {
    return V_BITS(or)(V(slli_epi32)(value, 16), V_BITS(and)(value, V(set1_epi32)(0xFFFF)));
}

// A block of Q8_0 is summed in two halves, by nibble, or its 16-bit sums would overflow. One of
// Q6_K is halved by position, because each half has a scale of its own.
INLINE int halves_of(enum weight_type type) { return type == Q8_0 || type == Q6_K ? 2 : 1; }

// Group `g` of a block, as unsigned bytes.
INLINE vint unpack(enum weight_type type, const uint8_t *block, int g, int half) {
    const uint8_t *low = block + 2 * LANES, *high = low + 4 * VECTOR_BYTES;
    const int bits = bits_of(type) - 4;
    const vint nibbles = bit_field(load_ints(low + g % 4 * VECTOR_BYTES), g / 4 * 4, 4);
    if (bits == 0 || (type == Q8_0 && half == 1)) return nibbles;
    const vint rest = bit_field(load_ints(high + g * bits / 8 * VECTOR_BYTES), g * bits % 8, bits);
    return type == Q8_0 ? rest : V_BITS(or)(nibbles, V(slli_epi16)(rest, 4));
}

// The same block of both panels of a pair.
struct blocks {
    const uint8_t *first;
    size_t stride;
    vfloat super_scale[PAIR], super_minimum[PAIR];
};

// Groups are the outer loop, so that each unpacked vector and each broadcast serves several sums.
INLINE void multiply_half(enum weight_type type, const struct blocks *blocks, int half,
                          const struct activations *rows, int num_rows, vint (*dots)[PAIR]) {
    // Hides from the compiler that it has read these before: reading again is cheaper than spilling.
    const uint8_t *first = blocks->first;
    __asm__ volatile("" : "+r"(first), "+r"(rows));
    vint sums[STEP_ROWS][PAIR];
    EACH(r, num_rows) EACH(p, PAIR)
        sums[r][p] = type == Q8_0 && half == 1 ? V_BITS(setzero)() : broadcast_4_bytes(rows[r].offsets[half]);
    const int num_groups = type == Q6_K ? GROUPS / 2 : GROUPS;
    EACH(i, num_groups) {
        const int g = (num_groups * half + i) % GROUPS;
        vint weights[PAIR];
        EACH(p, PAIR) weights[p] = unpack(type, first + p * blocks->stride, g, half);
        EACH(r, num_rows) {
            const vint levels = broadcast_4_bytes(rows[r].levels + 4 * g);
            EACH(p, PAIR) {
                vint sum = V(add_epi16)(sums[r][p], V(maddubs_epi16)(weights[p], levels));
                __asm__ volatile("" : "+v"(sum)); // or the compiler puts off the additions, and spills
                sums[r][p] = sum;
            }
        }
    }
    EACH(p, PAIR) {
        vint factor = V(set1_epi16)(type == Q8_0 && half == 0 ? 16 : 1);
        if (type == Q6_K) factor = in_both_halves(scale_byte(first + p * blocks->stride, half));
        EACH(r, num_rows) {
            const vint dot = V(madd_epi16)(sums[r][p], factor);
            dots[r][p] = half == 0 ? dot : V(add_epi32)(dots[r][p], dot);
        }
    }
}

// Adds the blocks times those of `num_rows` rows, a constant of at most STEP_ROWS, to `totals`.
INLINE void multiply_blocks(enum weight_type type, const struct blocks *blocks,
                            const struct activations *rows, int num_rows, vfloat (*totals)[PAIR]) {
    vint dots[STEP_ROWS][PAIR];
    EACH(half, halves_of(type)) multiply_half(type, blocks, half, rows, num_rows, dots);
    EACH(p, PAIR) {
        const uint8_t *block = blocks->first + p * blocks->stride;
        vfloat scale = is_k_type(type) ? blocks->super_scale[p] : load_halves(block), shift = scale;
        if (has_minimum(type)) {
            scale *= V(cvtepi32_ps)(scale_byte(block, 0));
            shift = blocks->super_minimum[p] * V(cvtepi32_ps)(scale_byte(block, 1));
            if (centre_of(type)) shift -= scale * (float)centre_of(type);
        }
        EACH(r, num_rows) {
            vfloat total = V(fmadd_ps)(V(cvtepi32_ps)(dots[r][p]), scale * rows[r].scale, totals[r][p]);
            if (has_minimum(type)) total = V(fnmadd_ps)(shift, V(set1_ps)(rows[r].sum), total);
            totals[r][p] = total;
        }
    }
}

// `tile` is indexed [block][row].
INLINE void multiply_pair(enum weight_type type, const struct matrix *matrix, int64_t pair,
                          const struct activations *tile, int num_rows, float *out) {
    struct blocks blocks = {.stride = panel_bytes(type, matrix->num_inputs)};
    blocks.first = matrix->panels + pair * PAIR * blocks.stride;
    vfloat totals[TILE_ROWS][PAIR];
    memset(totals, 0, num_rows * sizeof *totals);
    const int step = STEP_ROWS + 1 - halves_of(type);

    for (int64_t b = 0; b < matrix->num_inputs / BLOCK; b++, blocks.first += block_bytes(type)) {
        // The same place in the next pair. Two streams get more from memory than one does.
        const size_t length = block_bytes(type) + super_scale_bytes(type);
        EACH(p, PAIR) EACH(line, (int)(length + CACHE_LINE - 1) / CACHE_LINE)
            _mm_prefetch(blocks.first + (PAIR + p) * blocks.stride + line * CACHE_LINE, _MM_HINT_T1);
        if (is_k_type(type) && b % SUPER_BLOCKS == 0) {
            EACH(p, PAIR) {
                blocks.super_scale[p] = load_halves(blocks.first + p * blocks.stride);
                blocks.super_minimum[p] = load_halves(blocks.first + p * blocks.stride + 2 * LANES);
            }
            blocks.first += super_scale_bytes(type);
        }
        const struct activations *rows = tile + b * num_rows;
        int r = 0;
        for (; r + step <= num_rows; r += step) multiply_blocks(type, &blocks, rows + r, step, totals + r);
        EACH(rest, step)
            if (rest && num_rows - r == rest) multiply_blocks(type, &blocks, rows + r, rest, totals + r);
    }

    const int64_t first = pair * PAIR * LANES, remaining = matrix->num_outputs - first;
    for (int r = 0; r < num_rows; r++) {
        float *target = out + r * matrix->num_outputs + first;
        if (remaining >= PAIR * LANES) memcpy(target, totals[r], sizeof totals[r]);
        else memcpy(target, totals[r], remaining * sizeof(float));
    }
}

bool sdcpd_matmul(const struct matrix *matrix, const float *in, float *out, int64_t num_rows,
                  int num_threads) {
    const int64_t num_blocks = matrix->num_inputs / BLOCK;
    // Every thread quantises a small tile for itself, which is quicker than waiting for the others.
    const bool is_small = num_rows <= TILE_ROWS && num_rows * num_blocks <= SMALL_TILE_BLOCKS;
    struct activations *shared = is_small ? NULL : malloc(TILE_ROWS * num_blocks * sizeof *shared);
    if (!is_small && !shared) return false;

#pragma omp parallel num_threads(num_threads)
    for (int64_t first = 0; first < num_rows; first += TILE_ROWS) {
        const int rows = num_rows - first < TILE_ROWS ? num_rows - first : TILE_ROWS;
        const int share = is_small ? 0 : omp_get_thread_num(), shares = is_small ? 1 : omp_get_num_threads();
        struct activations own[SMALL_TILE_BLOCKS], *tile = is_small ? own : shared;
        if (first > 0) {
#pragma omp barrier
        }
        for (int64_t b = num_blocks * share / shares; b < num_blocks * (share + 1) / shares; b++)
            for (int r = 0; r < rows; r++)
                quantise(matrix->type, in + (first + r) * matrix->num_inputs + b * BLOCK,
                         tile + b * rows + r);
        if (!is_small) {
#pragma omp barrier
        }

        // Guided, so that a slow or interrupted core does not hold up the others.
#pragma omp for schedule(guided) nowait
        for (int64_t pair = 0; pair < pairs_for(matrix->num_outputs); pair++) {
            float *target = out + first * matrix->num_outputs;
            switch (matrix->type) {
#define CASE(T) case T: multiply_pair(T, matrix, pair, tile, rows, target); break;
                FOR_EACH_TYPE(CASE)
            }
        }
    }
    free(shared);
    return true;
}
