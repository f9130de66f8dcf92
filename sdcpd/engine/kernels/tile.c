// Weights times a few rows of activations.
//
// Each block of weights is read from memory once for all the rows of a tile, so verifying a short
// draft costs little more than decoding one token. An output is computed by one thread, block after
// block, so its bits depend neither on the other rows, nor on the thread count, nor on LANES.
#include "tile.h"

// A step is the rows whose sums are in registers together. `tuning` chooses between these two counts.
#define STEP_ROWS 4
#define MAX_STEP_ROWS 5
// A tile of up to STEP_ROWS has code for its own count of rows. For this many, their totals fit in registers too.
#define FEW_ROWS (NUM_REGISTERS == 16 ? 3 : STEP_ROWS)
#define SUPER_SCALES_AHEAD 1024 // bytes of prefetching

// Group `g` of a block, a level in each byte.
INLINE vint unpack(enum weight_type type, const uint8_t *stored, int g, int part) {
    const vint levels = read_group(type, stored, g);
    if (!has_codebook(type)) return is_split_by_nibble(type) ? levels >> (part == 0 ? 4 : 0) & 0x0F0F0F0F : levels;
    byte_table table;
    memcpy(&table, codebook_of(type), sizeof table);
    table += (uint8_t)offset_of(type);
    return look_up(!is_split_by_nibble(type) ? table : part == 0 ? table >> 4 : table & 15, levels);
}

// With 16 registers, a block's unpacked levels do not fit beside the sums, and would go through the
// stack. It is quicker for each step to unpack them afresh, unless that takes a table, or VNNI makes
// the steps too short to hide the work.
INLINE bool unpacks_in_each_step(enum weight_type type, bool is_only_step) {
    return is_only_step || (NUM_REGISTERS == 16 && !DOT_TAKES_WHOLE_BYTES && !has_codebook(type));
}

// One part of one block of a panel, ready to be multiplied.
struct weights {
    const uint8_t *stored;
    vint groups[GROUPS]; // unless each step unpacks its own
    vfloat scale, shift; // a weight is scale * level + shift
    vint factors;        // in place of those two, for integer sums
};

// What the blocks of one panel's super-block share.
struct super_block {
    const uint8_t *stored;
    vfloat scale, minimum;
};

INLINE void read_part(enum weight_type type, const uint8_t *unit, int panel, int part, const struct super_block *super,
                      int block_of_super, bool is_only_step, struct weights *out) {
    const uint8_t *scales = unit + scales_at(type, panel), *levels = unit + levels_at(type, panel);
    const int num_groups = groups_of_part(type);
    out->stored = levels;
    if (!unpacks_in_each_step(type, is_only_step))
        EACH(i, num_groups) out->groups[i] = unpack(type, levels, (part * num_groups + i) % GROUPS, part);
    if (has_integer_sums(type)) {
        out->factors = load_dot_factors(super->stored + BLOCK_SCALES_AT + block_of_super * LANES);
        return;
    }
    if (has_super_scale(type)) {
        const vint bytes = load_bytes(scales + (has_halves(type) ? part * LANES : 0));
        // Q2_K has a half's scale and minimum in one byte.
        out->scale = super->scale * to_floats(type == Q2_K ? bytes & 15 : bytes);
        if (has_minimum(type))
            out->shift = -super->minimum * to_floats(type == Q2_K ? bytes >> 4 & 15 : load_bytes(scales + LANES));
    } else {
        out->scale = type == MXFP4 ? load_bfloats(scales) : load_halves(scales);
        if (has_minimum(type)) out->shift = load_halves(scales + SCALE_BYTES);
    }
    if (has_minimum(type) && centre_of(type, part)) out->shift += out->scale * (float)centre_of(type, part);
}

#if DOT_PAIRS_ROWS
// Gives the integer sums of one part of a block. Only a tile's last step has an odd count of rows.
//
// A step of four rows holds the unit's 16 vectors of levels, 8 of sums, and 2 of activations at a time,
// each of which serves four instructions. That leaves 6 registers for the scales and minimums.
INLINE void sum_row_pairs(enum weight_type type, const struct weights weights[PAIR], int part, bool is_only_step,
                          const struct activations *rows, int num_rows, vint (*out)[PAIR]) {
    const int num_pairs = num_rows / 2, last = num_rows - 1, num_groups = groups_of_part(type);
    vint sums[STEP_ROWS / 2][PAIR][2], odd_sums[PAIR][2];
    EACH(n, num_pairs) EACH(p, PAIR) EACH(side, 2)
        sums[n][p][side] = has_start(type, part) ? two_rows_start(rows[2 * n + part].starts) : (vint){0};
    if (num_rows % 2) EACH(p, PAIR) EACH(side, 2) odd_sums[p][side] = one_row_start(has_start(type, part) ? rows[last].starts[part] : 0);
    EACH(i, num_groups) EACH(p, PAIR) {
        const int g = part * num_groups + i, side = g % 2, eight = g / 2;
        const vint group = unpacks_in_each_step(type, is_only_step) ? unpack(type, weights[p].stored, g, part) : weights[p].groups[i];
        EACH(n, num_pairs) sums[n][p][side] = two_rows_add(sums[n][p][side], group, rows[2 * n + eight / 2].levels + eight % 2 * 16);
        if (num_rows % 2) odd_sums[p][side] = one_row_add(odd_sums[p][side], group, rows[last].levels + 8 * eight);
    }
    EACH(r, 2 * num_pairs) EACH(p, PAIR) out[r][p] = two_rows_total(sums[r / 2][p], r % 2);
    if (num_rows % 2) EACH(p, PAIR) out[last][p] = one_row_total(odd_sums[p]);
}
#endif

// Adds the products with `num_rows` rows, a constant of at most MAX_STEP_ROWS, to `totals`. Groups are
// the outer loop, so that no addition has to wait for the one before it. Integers that are not yet
// part of a total wait in `pending`: the sums of high nibbles, or those of a super-block so far.
INLINE void multiply_rows(enum weight_type type, const struct weights weights[PAIR], int part, bool is_only_step,
                          const struct activations *rows, int num_rows, vint (*pending)[PAIR], vfloat (*totals)[PAIR]) {
    vint sums[MAX_STEP_ROWS][PAIR];
#if DOT_PAIRS_ROWS
    sum_row_pairs(type, weights, part, is_only_step, rows, num_rows, sums);
#else
    EACH(r, num_rows) EACH(p, PAIR) sums[r][p] = all_ints(has_start(type, part) ? rows[r].starts[part] : 0);
    const int num_groups = groups_of_part(type);
    const uint8_t *stored = weights[0].stored;
    const bool unpacks = unpacks_in_each_step(type, is_only_step);
    EACH(i, num_groups) {
        const int g = (part * num_groups + i) % GROUPS;
        // Hides the address, or the compiler would unpack all the groups ahead of the sums.
        if (unpacks && NUM_REGISTERS == 16) __asm__ volatile("" : "+r"(stored));
        vint group[PAIR];
        EACH(p, PAIR) {
            const uint8_t *own = stored + (levels_at(type, p) - levels_at(type, 0));
            group[p] = unpacks ? unpack(type, own, g, part) : weights[p].groups[i];
        }
        EACH(r, num_rows) EACH(p, PAIR) sums[r][p] = dot_add(sums[r][p], group[p], rows[r].levels, g);
    }
#endif
    if (has_integer_sums(type)) {
        EACH(r, num_rows) EACH(p, PAIR) pending[r][p] = add_scaled_dot(pending[r][p], sums[r][p], weights[p].factors);
        return;
    }
    if (is_split_by_nibble(type) && part == 0) {
        EACH(r, num_rows) EACH(p, PAIR) pending[r][p] = dot_ints(sums[r][p], 16);
        return;
    }
    EACH(r, num_rows) EACH(p, PAIR) {
        const vfloat sum = is_split_by_nibble(type) ? to_floats(pending[r][p] + dot_ints(sums[r][p], 1)) : dot_total(sums[r][p]);
        const vfloat scale = all_floats(rows[r].scale);
        const vfloat dot = DOT_ORIGIN || bias_undoes_centre(type) ? multiply_add(sum, scale, all_floats(rows[r].bias)) : sum * scale;
        vfloat total = multiply_add(dot, weights[p].scale, totals[r][p]);
        if (has_minimum(type)) total = multiply_add(weights[p].shift, all_floats(rows[r].sums[part]), total);
        totals[r][p] = total;
    }
}

// The sum over a super-block of each block's integer, which come in `pairs`, times its activations.
INLINE vint times_block_sums(const vint pairs[SUPER_BLOCKS / 2], const struct activations *row) {
    vint total = {0};
    EACH(i, SUPER_BLOCKS / 2) {
        int32_t two_sums;
        memcpy(&two_sums, row->block_sums + 2 * i, sizeof two_sums);
        total = add_pair_products(total, pairs[i], all_ints(two_sums));
    }
    return total;
}

// Moves a panel's integer sums to its totals, less the minimums. `rows` are those of the first block.
INLINE void finish_super_block(enum weight_type type, const uint8_t *stored, int panel, const struct activations *rows,
                               int num_rows, vint (*pending)[PAIR], vfloat (*totals)[PAIR]) {
    const vfloat super_scale = load_halves(stored), super_minimum = load_halves(stored + SCALE_BYTES);
    vint scales[SUPER_BLOCKS / 2], minimums[SUPER_BLOCKS / 2];
    EACH(i, SUPER_BLOCKS / 2) {
        const uint8_t *two_scales = stored + BLOCK_SCALES_AT + 2 * i * LANES;
        scales[i] = load_bytes(two_scales) | load_bytes(two_scales + LANES) << 16;
        minimums[i] = load_byte_pairs(stored + BLOCK_MINIMUMS_AT + 2 * i * LANES);
    }
    for (int r = 0; r < num_rows; r++) {
        const vint centres = centre_of(type, 0) * times_block_sums(scales, rows + r);
        const vfloat shifts = to_floats(times_block_sums(minimums, rows + r)) * super_minimum;
        const vfloat sum = multiply_add(to_floats(pending[r][panel] + centres), super_scale, -shifts);
        totals[r][panel] = multiply_add(sum, all_floats(rows[r].scale), totals[r][panel]);
        pending[r][panel] = (vint){0};
    }
}

// Steps of nearly equal size, since a last one of a single row would leave the multipliers idle.
// The first `num_longer` have one row more than the others.
struct steps {
    int num_rows, size, num_longer;
};

INLINE struct steps steps_for(int num_rows) {
    const int most = num_rows > MAX_STEP_ROWS && tuning.step_rows == STEP_ROWS ? STEP_ROWS : MAX_STEP_ROWS;
    const int count = (num_rows + most - 1) / most;
    return (struct steps){num_rows, num_rows / count, num_rows % count};
}

// Runs `step` for all the rows from `r` on, each time with a constant `count` of them, at least `least`.
#define IN_STEPS(steps, least, r, count, step)                                                     \
    do {                                                                                           \
        const int end_of_longer = (steps).num_longer * ((steps).size + 1);                         \
        EACH(count, MAX_STEP_ROWS + 1) if (count >= (least)) {                                     \
            const int start = count == (steps).size ? end_of_longer : 0;                           \
            const int end = count == (steps).size ? (steps).num_rows : count == (steps).size + 1 ? end_of_longer : 0; \
            for (int r = start; r < end; r += count) step;                                         \
        }                                                                                          \
    } while (0)

INLINE void prefetch_bytes(const uint8_t *start, size_t count) {
    EACH(line, (int)round_up(count, CACHE_LINE) / CACHE_LINE) prefetch_near(start + line * CACHE_LINE);
}

// The tuning is timed with one type, and another's units may be longer than its distance. Their first
// lines would then be asked for only as they are needed.
INLINE size_t prefetch_distance(enum weight_type type) {
    return (size_t)tuning.prefetch_bytes > unit_bytes(type) ? tuning.prefetch_bytes : unit_bytes(type);
}

INLINE const uint8_t *fetch_unit(enum weight_type type, const struct matrix *matrix, uint64_t index, size_t ahead) {
    const uint8_t *unit = unit_at(type, matrix, index);
    prefetch_bytes(unit + ahead, unit_bytes(type));
    return unit;
}

// `matrix` is a copy, which the compiler can keep in registers. With `is_only_step`, `num_rows` is a constant.
INLINE void multiply_quantised(enum weight_type type, const struct matrix matrix, uint64_t first_unit,
                               const struct activations *tile, int num_rows, bool is_only_step, vint (*pending)[PAIR],
                               vfloat (*totals)[PAIR]) {
    const struct steps steps = steps_for(num_rows);
    const size_t ahead = prefetch_distance(type);
    const int num_sharing = has_super_scale(type) ? SUPER_BLOCKS : 1;
    for (int64_t first = 0; first < matrix.num_inputs / BLOCK; first += num_sharing) {
        struct super_block supers[PAIR];
        if (has_super_scale(type)) EACH(p, PAIR) {
            const uint8_t *stored = super_scales_at(type, &matrix, first_unit + first, p);
            prefetch_bytes(stored + SUPER_SCALES_AHEAD, super_scale_bytes(type));
            supers[p] = (struct super_block){stored, load_halves(stored), load_halves(stored + SCALE_BYTES)};
        }
        _Pragma("GCC unroll 1") for (int b = 0; b < num_sharing; b++) {
            const uint8_t *unit = fetch_unit(type, &matrix, first_unit + first + b, ahead);
            const struct activations *rows = tile + (first + b) * num_rows;
            EACH(part, parts_of(type)) {
                // Keeps the compiler from holding more totals in registers than there is room for.
                if (is_only_step && num_rows > FEW_ROWS) __asm__ volatile("" : : "r"(pending), "r"(totals) : "memory");
                struct weights weights[PAIR];
                EACH(p, PAIR) read_part(type, unit, p, part, &supers[p], b, is_only_step, &weights[p]);
                if (is_only_step) multiply_rows(type, weights, part, true, rows, num_rows, pending, totals);
                // A step must not part rows that are stored in pairs, so those take no tuning.
                else if (DOT_PAIRS_ROWS) IN_FULL_STEPS(num_rows, STEP_ROWS, r, count, multiply_rows(type, weights, part, false, rows + r, count, pending + r, totals + r));
                else IN_STEPS(steps, 3, r, count, multiply_rows(type, weights, part, false, rows + r, count, pending + r, totals + r));
            }
        }
        if (has_integer_sums(type))
            EACH(p, PAIR) finish_super_block(type, supers[p].stored, p, tile + first * num_rows, num_rows, pending, totals);
    }
}

INLINE void multiply_any_rows(enum weight_type type, const struct matrix matrix, uint64_t first_unit,
                              const struct activations *tile, int num_rows, vfloat (*totals)[PAIR]) {
    EACH(count, FEW_ROWS + 1) if (count && count == num_rows) {
        vint pending[FEW_ROWS][PAIR] = {0};
        vfloat own[FEW_ROWS][PAIR] = {0};
        multiply_quantised(type, matrix, first_unit, tile, count, true, pending, own);
        EACH(r, count) EACH(p, PAIR) totals[r][p] = own[r][p];
    }
    if (num_rows <= FEW_ROWS) return; // not from within the loop, which would then not be unrolled around it
    vint pending[TILE_ROWS][PAIR];
    if (has_integer_sums(type)) memset(pending, 0, num_rows * sizeof *pending);
    memset(totals, 0, num_rows * sizeof *totals);
    if (FEW_ROWS < STEP_ROWS && num_rows == STEP_ROWS) multiply_quantised(type, matrix, first_unit, tile, STEP_ROWS, true, pending, totals);
    else multiply_quantised(type, matrix, first_unit, tile, num_rows, false, pending, totals);
}

// The weights of one input, in both panels of a unit.
INLINE void read_floats(enum weight_type type, const uint8_t *unit, size_t input, vfloat out[PAIR]) {
    EACH(p, PAIR) {
        const uint8_t *stored = unit + levels_at(type, p) + input * LANES * bits_of(type) / 8;
        out[p] = type == F32 ? load_floats(stored) : type == F16 ? load_halves(stored) : load_bfloats(stored);
    }
}

// As multiply_rows, for at most OUTER_STEP rows. The activations are not rounded.
INLINE void multiply_float_rows(enum weight_type type, const uint8_t *unit, const float *rows, int num_rows, vfloat (*totals)[PAIR]) {
    vfloat sums[OUTER_STEP][PAIR] = {0};
    _Pragma("GCC unroll 2") for (size_t i = 0; i < BLOCK; i++) {
        vfloat weights[PAIR];
        read_floats(type, unit, i, weights);
        add_outer_product(sums, num_rows, rows + i, BLOCK, weights);
    }
    EACH(r, num_rows) EACH(p, PAIR) totals[r][p] += sums[r][p];
}

// For a unit of F32, and more rows than a step has.
static void multiply_wide_unit(const uint8_t *unit, const float *rows, int num_rows, vfloat (*restrict totals)[PAIR]) {
    IN_FULL_STEPS(num_rows, OUTER_STEP, r, count, multiply_float_rows(F32, unit, rows + r * BLOCK, count, totals + r));
}

INLINE void multiply_floats(enum weight_type type, const struct matrix matrix, uint64_t first_unit, const float *rows,
                            int num_rows, vfloat (*totals)[PAIR]) {
    memset(totals, 0, num_rows * sizeof *totals);
    for (int64_t b = 0; b < blocks_of(&matrix); b++, rows += num_rows * BLOCK) {
        const uint8_t *unit = fetch_unit(type, &matrix, first_unit + b, prefetch_distance(type));
        EACH(count, OUTER_STEP + 1) if (count && count == num_rows) multiply_float_rows(type, unit, rows, count, totals);
        if (num_rows <= OUTER_STEP) continue;
        // Widening takes the multipliers' time, so it is done once for all the steps.
        vfloat wide[PAIR][BLOCK], weights[PAIR];
        if (type != F32) for (int i = 0; i < BLOCK; i++) {
            read_floats(type, unit, i, weights);
            EACH(p, PAIR) wide[p][i] = weights[p];
        }
        multiply_wide_unit(type == F32 ? unit : (const uint8_t *)wide, rows, num_rows, totals);
    }
}

// A function for each type, since the compiler assigns registers badly in one that holds them all.
#define DEFINE_MULTIPLY(T, ...)                                                                    \
    static __attribute__((noinline)) void multiply_##T(const struct matmul *matmul, const struct tile *tile,     \
                                                       int product, uint64_t first_unit, vfloat (*restrict totals)[PAIR]) { \
        const struct matrix matrix = *matmul->products[product].matrix;                            \
        const struct activations *rows = activations_of(matmul, tile, product);                    \
        if (is_float(T)) multiply_floats(T, matrix, first_unit, (const float *)rows, tile->num_rows, totals); \
        else multiply_any_rows(T, matrix, first_unit, rows, tile->num_rows, totals);               \
    }
FOR_EACH_TYPE(DEFINE_MULTIPLY)

static void finish(const struct product *product, int64_t first, int num_rows, vfloat (*totals)[PAIR]) {
    for (int p = 0; p < PAIR && first + p * LANES < product->matrix->num_outputs; p++) {
        const vfloat biases = load_floats(product->biases + first + p * LANES);
        for (int r = 0; r < num_rows; r++) totals[r][p] = product->has_gelu ? gelu(totals[r][p] + biases) : totals[r][p] + biases;
    }
}

void multiply_tile(const struct matmul *matmul, const struct tile *tile, int product, int64_t pair) {
    const struct matrix *matrix = matmul->products[product].matrix;
    vfloat totals[TILE_ROWS][PAIR];
    switch (matrix->type) {
#define MULTIPLY(T, ...) case T: multiply_##T(matmul, tile, product, first_unit_of(matrix, tile->expert, pair), totals); break;
        FOR_EACH_TYPE(MULTIPLY)
    case WORDS: multiply_words(matrix, pair, activations_of(matmul, tile, product), tile->num_rows, totals); break;
    }
    const int64_t first = pair * PAIR * LANES, remaining = matrix->num_outputs - first;
    if (matmul->products[product].biases) finish(&matmul->products[product], first, tile->num_rows, totals);
    for (int r = 0; r < tile->num_rows; r++) {
        float *target = matmul->products[product].out + tile->rows[r] * matrix->num_outputs + first;
        if (remaining >= PAIR * LANES) memcpy(target, totals[r], sizeof totals[r]);
        else memcpy(target, totals[r], remaining * sizeof(float));
    }
}
