// Attention among an image's patches, of which there are thousands, all in one pass and in one order.
//
// Each lane has a query, so a head may have any size and the softmax never adds across lanes. Cells
// come in blocks, and a query's sums are scaled down whenever a block raises its best score. One
// thread takes a query through all the blocks, so its bits depend on neither the threads nor LANES.
#include <math.h>

#include "kernels.h"
#include "outer.h"

#define GROUP_QUERIES (PAIR * LANES)
#define TASK_QUERIES 128 // they share the widening of each key and value
#define BLOCK_CELLS 48   // whole steps on every processor, whose keys and values stay in the first cache
// Weights stop here, where they add nothing to a sum. Their products would soon be subnormal, and slow.
#define LOWEST_EXPONENT -50.0f

// What a group of queries has found so far.
struct group {
    vfloat tops[PAIR], totals[PAIR];
    vfloat dimensions[][PAIR]; // the queries', and then those of the weighted sums of values
};

INLINE size_t group_bytes(int64_t size) { return sizeof(struct group) + 2 * size * sizeof(vfloat[PAIR]); }
INLINE size_t block_bytes(int64_t size) { return BLOCK_CELLS * size * sizeof(float); }
INLINE size_t thread_bytes(int64_t size) { return TASK_QUERIES / GROUP_QUERIES * group_bytes(size) + 2 * block_bytes(size); }

size_t patch_attention_scratch_bytes(const struct attention *attention, int num_threads) {
    return num_threads * thread_bytes(attention->head_size);
}

INLINE void prefetch_run(const char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE) prefetch_far(start + at);
}

// A lane beyond the last row has that row again.
INLINE int64_t row_of(const struct attention *attention, int64_t first_row, int query) {
    return min(first_row + query, attention->num_rows - 1);
}

static void begin_group(const struct attention *attention, int64_t head, int64_t first_row, struct group *group) {
    const int64_t size = attention->head_size;
    EACH(p, PAIR) group->tops[p] = all_floats(-0x1p127f), group->totals[p] = (vfloat){0};
    for (int query = 0; query < GROUP_QUERIES; query++) {
        const float *in = head_at(&attention->queries, row_of(attention, first_row, query), head);
        for (int64_t d = 0; d < size; d++) group->dimensions[d][query / LANES][query % LANES] = in[d] * attention->scale;
    }
    memset(group->dimensions + size, 0, size * sizeof *group->dimensions);
}

static void end_group(const struct attention *attention, int64_t head, int64_t first_row, struct group *group) {
    const int64_t size = attention->head_size;
    vfloat(*sums)[PAIR] = group->dimensions + size;
    // A query that sees no cell gives zeros, as in ggml.
    EACH(p, PAIR) {
        const vfloat inverse = (vfloat)((vint)(1 / group->totals[p]) & (group->totals[p] != 0));
        for (int64_t d = 0; d < size; d++) sums[d][p] *= inverse;
    }
    for (int query = 0; query < min(GROUP_QUERIES, attention->num_rows - first_row); query++) {
        float *out = attention->out + ((first_row + query) * attention->num_heads + head) * size;
        for (int64_t d = 0; d < size; d++) out[d] = sums[d][query / LANES][query % LANES];
    }
}

static void widen(const struct heads *heads, int64_t head, struct range cells, int64_t size, float *out) {
    for (int64_t cell = cells.start; cell < cells.end; cell++, out += size) {
        const uint16_t *halves = head_at(heads, cell, head);
        prefetch_run(head_at(heads, cell + BLOCK_CELLS, head), size * sizeof *halves);
        // The last vector overlaps the one before it.
        for (int64_t d = 0; d < size; d += LANES) store_floats(out + min(d, size - LANES), load_halves(halves + min(d, size - LANES)));
    }
}

INLINE void score_step(const struct group *group, int64_t size, const float *keys, int count, vfloat (*scores)[PAIR]) {
    vfloat sums[OUTER_STEP][PAIR] = {0};
    _Pragma("GCC unroll 2") for (int64_t d = 0; d < size; d++) add_outer_product(sums, count, keys + d, size, group->dimensions[d]);
    EACH(c, count) EACH(p, PAIR) scores[c][p] = sums[c][p];
}

INLINE void add_step(vfloat (*stored)[PAIR], int count, const vfloat factors[PAIR], const float *values, int64_t size,
                     int num_cells, vfloat (*weights)[PAIR]) {
    vfloat sums[OUTER_STEP][PAIR] = {0};
    _Pragma("GCC unroll 2") for (int64_t c = 0; c < num_cells; c++) add_outer_product(sums, count, values + c * size, 1, weights[c]);
    EACH(d, count) EACH(p, PAIR) stored[d][p] = multiply_add(stored[d][p], factors[p], sums[d][p]);
}

// e^x for x up to 0. It keeps a NaN, which so reaches the query's outputs.
INLINE vfloat weight_of(vfloat x) {
    const vfloat weight = exponential(larger(x, all_floats(LOWEST_EXPONENT)));
    return (vfloat)(((vint)weight & (x >= LOWEST_EXPONENT)) | (x != x));
}

// Whether the mask hides all these cells from all these rows, as it does outside an image's windows.
static bool hides_all(const struct attention *attention, struct range rows, struct range cells) {
    uint16_t differences = 0;
    for (int64_t row = rows.start; row < rows.end && !differences; row++)
        for (int64_t cell = cells.start; cell < cells.end; cell++) differences |= attention->mask[row * attention->num_cells + cell] ^ HIDDEN;
    return !differences;
}

static void add_mask(const struct attention *attention, int64_t first_row, struct range cells, vfloat (*scores)[PAIR]) {
    for (int64_t cell = cells.start; cell < cells.end; cell++) {
        uint16_t halves[GROUP_QUERIES];
        for (int query = 0; query < GROUP_QUERIES; query++)
            halves[query] = attention->mask[row_of(attention, first_row, query) * attention->num_cells + cell];
        EACH(p, PAIR) scores[cell - cells.start][p] += load_halves(halves + p * LANES);
    }
}

static void attend_to_block(const struct attention *attention, int64_t first_row, struct group *group, struct range cells,
                            const float *keys, const float *values) {
    const int64_t size = attention->head_size;
    const int num_cells = cells.end - cells.start;
    vfloat scores[BLOCK_CELLS][PAIR], factors[PAIR];
    IN_FULL_STEPS(num_cells, OUTER_STEP, c, count, score_step(group, size, keys + c * size, count, scores + c));
    if (attention->mask) add_mask(attention, first_row, cells, scores);

    vfloat tops[PAIR] = {group->tops[0], group->tops[1]}, totals[PAIR] = {0};
    for (int c = 0; c < num_cells; c++) EACH(p, PAIR) tops[p] = larger(scores[c][p], tops[p]);
    for (int c = 0; c < num_cells; c++) EACH(p, PAIR) totals[p] += scores[c][p] = weight_of(scores[c][p] - tops[p]);
    EACH(p, PAIR) {
        factors[p] = weight_of(group->tops[p] - tops[p]);
        group->tops[p] = tops[p];
        group->totals[p] = multiply_add(group->totals[p], factors[p], totals[p]);
    }
    IN_FULL_STEPS(size, OUTER_STEP, d, count, add_step(group->dimensions + size + d, count, factors, values + d, size, num_cells, scores));
}

static void run_task(const struct attention *attention, int64_t head, struct range rows, char *scratch) {
    const int64_t size = attention->head_size, kv_head = head / (attention->num_heads / attention->num_kv_heads);
    float *keys = (float *)scratch, *values = (float *)(scratch + block_bytes(size));
#define FOR_GROUPS for (int64_t row = rows.start; row < rows.end; row += GROUP_QUERIES)
#define GROUP ((struct group *)(scratch + 2 * block_bytes(size) + (row - rows.start) / GROUP_QUERIES * group_bytes(size)))
    for (int64_t row = rows.start; row < rows.end; row++) prefetch_run(head_at(&attention->queries, row, head), size * sizeof(float));
    FOR_GROUPS begin_group(attention, head, row, GROUP);
    for (int64_t first = 0; first < attention->num_cells; first += BLOCK_CELLS) {
        const struct range cells = {first, min(first + BLOCK_CELLS, attention->num_cells)};
        if (attention->mask && hides_all(attention, rows, cells)) continue;
        widen(&attention->keys, kv_head, cells, size, keys);
        widen(&attention->values, kv_head, cells, size, values);
        FOR_GROUPS attend_to_block(attention, row, GROUP, cells, keys, values);
    }
    FOR_GROUPS end_group(attention, head, row, GROUP);
}

void attend_to_patches(struct thread *thread, const struct attention *attention, char *scratch) {
    const int64_t tasks_a_head = round_up(attention->num_rows, TASK_QUERIES) / TASK_QUERIES;
    begin_job(thread);
    FOR_ITEMS(task, thread, attention->num_heads * tasks_a_head) {
        const int64_t first_row = task % tasks_a_head * TASK_QUERIES;
        run_task(attention, task / tasks_a_head, (struct range){first_row, min(first_row + TASK_QUERIES, attention->num_rows)},
                 scratch + thread->index * thread_bytes(attention->head_size));
    }
}
