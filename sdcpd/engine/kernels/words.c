// A projector's 16-bit floats, multiplied as 16-bit integers, which x86-64 does up to twice as fast.
//
// A segment of weights or activations is scaled to a fixed Euclidean length, and no dot product exceeds
// the product of the lengths. So a segment's sum fits in 32 bits, is exact, and is the same on every
// processor. The rounding is about 1e-4 of a typical number, half of what ggml loses in its float16.
#include <math.h>

#include "tile.h"

// With a margin for rounding, their product is below 2^31. A word must also fit in two signed bytes.
#define LARGEST_WORD 32600.0f
#define WEIGHTS_LENGTH 65000.0f
#define SEGMENT_BLOCKS (SEGMENT / BLOCK)
// What a lane holds: two words, or a byte of each of four.
#define SEGMENT_GROUPS (SEGMENT / 2)
#define PART_GROUPS (SEGMENT_GROUPS / WORD_PARTS)
// Without VNNI, a product needs a register on its way to a sum.
#define WORD_STEP (NUM_REGISTERS == 16 && !DOT_TAKES_WHOLE_BYTES ? 4 : OUTER_STEP)

struct segment {
    int32_t groups[SEGMENT_GROUPS];
    float scale;
};

// A row of more than a segment has at least five blocks, so its segments fit in the room of its floats.
_Static_assert(2 * sizeof(struct segment) <= (SEGMENT_BLOCKS + 1) * BLOCK * sizeof(float), "room in a tile");

// One segment of a pair of panels. A matrix is a run of these, indexed [pair][segment].
struct word_unit {
    vint groups[SEGMENT_GROUPS][PAIR];
    vfloat scales[PAIR];
};

INLINE int64_t segments_of(const struct matrix *matrix) { return (matrix->num_inputs + SEGMENT - 1) / SEGMENT; }

INLINE struct word_unit *units_of(const struct matrix *matrix, int64_t pair) {
    return (struct word_unit *)matrix->panels + pair * segments_of(matrix);
}

size_t word_matrix_bytes(const struct matrix *matrix) {
    return pairs_for(matrix->num_outputs) * segments_of(matrix) * sizeof(struct word_unit);
}

INLINE float length_of(const float in[SEGMENT]) {
    vfloat squares[SLICES] = {0};
    EACH(i, SEGMENT / SUM_LANES) EACH(slice, SLICES) {
        const vfloat x = load_floats(in + i * SUM_LANES + slice * LANES);
        squares[slice] = multiply_add(x, x, squares[slice]);
    }
    float sums[SUM_LANES];
    memcpy(sums, squares, sizeof sums);
    EACH(round, 4) EACH(i, SUM_LANES / 2 >> round) sums[i] += sums[i + (SUM_LANES / 2 >> round)];
    return sqrtf(sums[0]);
}

// Rounds to multiples of `scale`. One so small that the squares may have vanished gives zeros.
INLINE void round_segment(const float in[SEGMENT], float scale, struct segment *out) {
    typedef int16_t vshort __attribute__((vector_size(VECTOR_BYTES / 2)));
    const float factor = scale > 1e-20f ? 1 / scale : 0;
    int16_t words[SEGMENT];
    for (int i = 0; i < SEGMENT; i += LANES) {
        const vshort some = __builtin_convertvector(round_to_ints(load_floats(in + i) * factor), vshort);
        memcpy(WORD_PARTS == 1 ? (void *)(out->groups + i / 2) : words + i, &some, sizeof some);
    }
    int8_t *bytes = (int8_t *)out->groups;
    if (WORD_PARTS == 2) for (int i = 0; i < SEGMENT; i++) bytes[i] = (words[i] + 128) >> 8, bytes[SEGMENT + i] = words[i];
    out->scale = scale;
}

void pack_words(enum weight_type stored_type, const uint8_t *row, const struct matrix *matrix, int64_t output) {
    struct word_unit *unit = units_of(matrix, output / (PAIR * LANES));
    const int panel = output / LANES % PAIR, lane = output % LANES;
    for (int64_t first = 0; first < matrix->num_inputs; first += SEGMENT, unit++) {
        uint16_t stored[SEGMENT] = {0};
        float weights[SEGMENT];
        memcpy(stored, row + first * sizeof *stored, min(SEGMENT, matrix->num_inputs - first) * sizeof *stored);
        for (int i = 0; i < SEGMENT; i += LANES) store_floats(weights + i, stored_type == F16 ? load_halves(stored + i) : load_bfloats(stored + i));
        const float by_length = length_of(weights) / WEIGHTS_LENGTH, by_top = largest_magnitude(weights, SEGMENT) / LARGEST_WORD;
        struct segment segment;
        round_segment(weights, by_top > by_length ? by_top : by_length, &segment);
        // Other threads write the other lanes, so the vectors must not be read and written whole.
        for (int g = 0; g < SEGMENT_GROUPS; g++) memcpy((int32_t *)&unit->groups[g][panel] + lane, &segment.groups[g], sizeof(int32_t));
        memcpy((float *)&unit->scales[panel] + lane, &segment.scale, sizeof(float));
    }
}

void round_to_words(const float *in, int64_t length, struct range blocks, void *rows, int64_t row, int64_t num_rows) {
    for (int64_t s = round_up(blocks.start, SEGMENT_BLOCKS) / SEGMENT_BLOCKS; s * SEGMENT_BLOCKS < blocks.end; s++) {
        const float *some = in + s * SEGMENT;
        float last[SEGMENT];
        if (length - s * SEGMENT < SEGMENT) some = memcpy(memset(last, 0, sizeof last), some, length % SEGMENT * sizeof *in);
        round_segment(some, length_of(some) / LARGEST_WORD, (struct segment *)rows + s * num_rows + row);
    }
}

// Adds the products with `num_rows` rows, a constant, to `totals`. Where words are in two parts, the
// high bytes' sums come first and move up to make room for the next. They may wrap on the way.
INLINE void multiply_word_rows(const struct word_unit *unit, const struct segment *rows, int num_rows, const char *ahead,
                               vfloat (*totals)[PAIR]) {
    vint sums[WORD_STEP][PAIR] = {0};
    EACH(rank, 2 * WORD_PARTS - 1) {
        EACH(r, num_rows) EACH(p, PAIR) sums[r][p] = (vint)((vbits)sums[r][p] << 8);
        EACH(part, WORD_PARTS) if (rank - part >= 0 && rank - part < WORD_PARTS)
            _Pragma("GCC unroll 1") for (size_t first = 0; first < PART_GROUPS; first += 4) {
                prefetch_far(ahead + first / 4 * CACHE_LINE);
                EACH(i, 4) EACH(r, num_rows) EACH(p, PAIR)
                    sums[r][p] = add_word_products(sums[r][p], unit->groups[part * PART_GROUPS + first + i][p],
                                                   rows[r].groups[(rank - part) * PART_GROUPS + first + i]);
            }
    }
    EACH(r, num_rows) EACH(p, PAIR) totals[r][p] = multiply_add(to_floats(sums[r][p]), unit->scales[p] * rows[r].scale, totals[r][p]);
}

void multiply_words(const struct matrix *matrix, int64_t pair, const void *rows, int num_rows, vfloat (*restrict totals)[PAIR]) {
    const struct word_unit *unit = units_of(matrix, pair), *end = unit + segments_of(matrix);
    memset(totals, 0, num_rows * sizeof *totals);
    // Each step of a whole tile fetches its part of the next unit.
    for (const struct segment *some = rows; unit < end; unit++, some += num_rows)
        IN_FULL_STEPS(num_rows, WORD_STEP, r, count,
                      multiply_word_rows(unit, some + r, count, (const char *)(unit + 1) + r * sizeof unit->groups / TILE_ROWS, totals + r));
}
