// Attention over a float16 cache that several sequences share.
//
// Neighbouring rows of one sequence form a tile, and a tile reads each key and value once.
//
// Where a position lies in the cache depends on what other sessions did, so no sum over cells may
// depend on their order. Such sums start from a large constant, which makes every addition round
// its term to one fixed grid; additions on a grid are exact and so can be reordered.
//
// That also lets threads share a head. They form as many crews as divide the KV heads evenly, and
// the members of a crew divide the cells, so that all have equal work even if there is one head.
#include "elementary.h"
#include "kernels.h"

#define TILE_ROWS 16
#define TASK_QUERIES 64 // bounds a thread's scratch space for scores

// The queries of a step share each key or value that is loaded. These many fit in the registers.
#define KEY_STEP_QUERIES (LANES == 16 ? 4 : 2)
#define VALUE_STEP_QUERIES (LANES == 16 ? 4 : 3)
// For more queries than these, it pays to convert a block from float16 once, ahead of the steps.
#define FEW_QUERIES 4

// Weights add up to 1 and a float16 is below 2^16, so a sum never leaves this constant's binade.
#define VALUE_ANCHOR 0x1.8p18
// Cells this far below the best score weigh less than the rounding of the sum of weights.
#define LOWEST_EXPONENT -22.0f

struct tile {
    int64_t first_row, num_rows;
    int64_t num_cells; // those visible to any row, padded to whole vectors
    int32_t *cells;
    uint16_t *bias; // float16 [row][cell]
};

size_t tiles_bytes(const struct attention *attention) {
    const size_t cell_bytes = sizeof(int32_t) + sizeof(uint16_t);
    return attention->num_rows * (sizeof(struct tile) + (attention->num_cells + LANES) * cell_bytes);
}

// Starts a tile at its first row and adds the following rows that see that row's last visible cell.
static void find_tile(const struct attention *attention, struct tile *tile) {
    const int64_t width = attention->num_cells;
    const uint16_t *mask = attention->mask + tile->first_row * width;
    const int64_t max_rows = min(TILE_ROWS, attention->num_rows - tile->first_row);
    int64_t last = width - 1, rows = 1, count = 0;
    while (last > 0 && mask[last] == HIDDEN) last--;
    while (rows < max_rows && mask[rows * width + last] != HIDDEN) rows++;

    for (int64_t cell = 0; cell < width; cell++) {
        int64_t row = rows - 1;
        while (row > 0 && mask[row * width + cell] == HIDDEN) row--;
        tile->cells[count] = cell;
        count += mask[row * width + cell] != HIDDEN;
    }
    tile->num_rows = rows;
    tile->num_cells = round_up(count, LANES);
    tile->bias = (uint16_t *)(tile->cells + tile->num_cells);
    for (int64_t i = count; i < tile->num_cells; i++) tile->cells[i] = tile->cells[0];
    for (int64_t row = 0; row < rows; row++) {
        uint16_t *bias = tile->bias + row * tile->num_cells;
        for (int64_t i = 0; i < count; i++) bias[i] = mask[row * width + tile->cells[i]];
        for (int64_t i = count; i < tile->num_cells; i++) bias[i] = HIDDEN;
    }
}

void find_tiles(const struct attention *attention, char *tiles) {
    struct tile *tile = (struct tile *)tiles;
    void *unused = tile + attention->num_rows;
    for (int64_t row = 0; row < attention->num_rows; row += tile++->num_rows) {
        *tile = (struct tile){.first_row = row, .cells = unused};
        find_tile(attention, tile);
        unused = tile->bias + tile->num_rows * tile->num_cells;
    }
}

// What one thread has found for its cells. The others of its crew read all but the scores.
struct partial {
    double *tops, *totals; // [query]: the best score, and the sum of the weights
    double *sums;          // [query][dimension]
    float *scores;         // [query][cell]
};

// How the threads divide the work, and the scratch space that each has.
struct division {
    int64_t num_crews, crew_size, max_queries;
    size_t partial_bytes;
};

static struct division divide(const struct attention *attention, int num_threads) {
    int64_t num_crews = min(num_threads, attention->num_kv_heads);
    while (num_threads % num_crews || attention->num_kv_heads % num_crews) num_crews--;
    const int64_t crew_size = num_threads / num_crews;
    const int64_t group_size = attention->num_heads / attention->num_kv_heads;
    const int64_t max_queries = round_up(TASK_QUERIES + group_size * TILE_ROWS, LANES);
    const int64_t max_cells = attention->num_cells / crew_size + 2 * LANES;
    const size_t query_bytes = (2 + attention->head_size) * sizeof(double) + max_cells * sizeof(float);
    return (struct division){num_crews, crew_size, max_queries, round_up(max_queries * query_bytes, CACHE_LINE)};
}

size_t attention_scratch_bytes(const struct attention *attention, int num_threads) {
    return num_threads * divide(attention, num_threads).partial_bytes;
}

// One thread's part of some heads of one tile. Queries are numbered [head][row].
struct task {
    const struct thread *thread;
    const struct attention *attention;
    const struct tile *tile;
    struct division division;
    char *crew_scratch;
    int64_t member, first_kv_head, num_kv_heads, group_size, num_queries;
    struct range cells; // whole vectors of the tile's
    struct partial own;
    const float **queries;
};

INLINE int64_t row_of(const struct task *task, int64_t query) {
    return task->tile->first_row + query % task->tile->num_rows;
}

INLINE int64_t head_of(const struct task *task, int64_t query) {
    return task->first_kv_head * task->group_size + query / task->tile->num_rows;
}

INLINE struct partial partial_of(const struct task *task, int64_t member) {
    const int64_t max_queries = task->division.max_queries;
    double *tops = (double *)(task->crew_scratch + member * task->division.partial_bytes);
    double *sums = tops + 2 * max_queries;
    return (struct partial){tops, tops + max_queries, sums, (float *)(sums + max_queries * task->attention->head_size)};
}

INLINE float *scores_of(const struct task *task, int64_t query) {
    return task->own.scores + query * (task->cells.end - task->cells.start);
}

INLINE void wait_for_crew(const struct task *task) {
    if (task->division.crew_size > 1) wait_for_team(task->thread);
}

// One KV head of one vector of cells, either keys or values.
struct block {
    const struct task *task;
    int64_t first_cell;
    struct range queries;
    const uint16_t *cells[LANES], *next_cells[LANES]; // at the task's first head
    size_t offset, next_offset;                       // to this head
};

INLINE const uint16_t *halves_of(const struct block *block, int cell) { return block->cells[cell] + block->offset; }

// Fetches the same head of the cell that comes a vector later.
INLINE void prefetch_next(const struct block *block, int cell, int size) {
    const uint16_t *halves = block->next_cells[cell] + block->next_offset;
    for (int d = 0; d < size; d += CACHE_LINE / sizeof *halves) prefetch_far(halves + d);
}

// A step that has fewer queries than it was compiled for computes the last one again.
INLINE int64_t query_of(const struct block *block, int64_t first, int index) {
    return min(first + index, block->queries.end - 1);
}

// Runs `step` for all of a block's queries, each time with a constant count of them.
#define IN_STEPS(step, full_count, block, converted)                                               \
    do {                                                                                           \
        int64_t first = (block)->queries.start;                                                    \
        const int64_t end = (block)->queries.end;                                                  \
        for (; end - first > 2; first += full_count) step(block, first, full_count, converted);    \
        if (end - first == 2) step(block, first, 2, converted);                                    \
        if (end - first == 1) step(block, first, 1, converted);                                    \
    } while (0)

// The dot products of `count` queries, a constant, with the block's keys. They are `converted`
// already if the queries are many, and otherwise come straight from the cache.
INLINE void score_step(const struct block *block, int64_t first, int count, const float *converted) {
    const struct task *task = block->task;
    const int64_t size = task->attention->head_size, num_cells = LANES / count;
    const float *queries[KEY_STEP_QUERIES];
    float *scores[KEY_STEP_QUERIES];
    EACH(q, count) {
        const int64_t query = query_of(block, first, q);
        queries[q] = task->queries[query];
        scores[q] = scores_of(task, query) + block->first_cell - task->cells.start;
    }
    for (int64_t cell = 0; cell < LANES; cell += num_cells) {
        if (!converted) EACH(c, num_cells) prefetch_next(block, cell + c, size);
        vfloat dots[LANES][SLICES];
        EACH(i, LANES) EACH(slice, SLICES) dots[i][slice] = (vfloat){0};
        FOR_TERMS(group, start, slice, size) EACH_OF(group, c, num_cells) {
            const int64_t d = start + slice * LANES;
            const vfloat key = converted ? load_floats(converted + (cell + c) * size + d) : load_halves(halves_of(block, cell + c) + d);
            EACH(q, count) {
                vfloat *dot = &dots[q * num_cells + c][slice];
                *dot = multiply_add(load_floats(queries[q] + d), key, *dot);
            }
        }
        const vfloat sums = sum_each(dots);
        EACH(q, count) memcpy(scores[q] + cell, (const float *)&sums + q * num_cells, num_cells * sizeof(float));
    }
}

static void score_block(const struct block *block) {
    const int64_t count = block->queries.end - block->queries.start, size = block->task->attention->head_size;
    if (count <= FEW_QUERIES) {
        IN_STEPS(score_step, KEY_STEP_QUERIES, block, NULL);
        return;
    }
    alignas(VECTOR_BYTES) float keys[LANES * MAX_HEAD_SIZE];
    for (int c = 0; c < LANES; c++) {
        prefetch_next(block, c, size);
        const uint16_t *halves = halves_of(block, c);
        for (int d = 0; d < size; d += HEAD_SIZE_MULTIPLE) EACH(i, HEAD_SIZE_MULTIPLE / LANES)
            store_floats(keys + c * size + d + i * LANES, load_halves(halves + d + i * LANES));
    }
    IN_STEPS(score_step, KEY_STEP_QUERIES, block, keys);
}

INLINE float sink_of(const struct task *task, int64_t query) {
    return task->attention->sinks ? task->attention->sinks[head_of(task, query)] : -INFINITY;
}

// Scales, caps and masks a query's dot products, and returns the best score.
// A visible NaN would get no weight and so go unnoticed. It makes the best score infinite instead.
static float finish_scores(const struct task *task, int64_t query) {
    const struct tile *tile = task->tile;
    const uint16_t *bias = tile->bias + query % tile->num_rows * tile->num_cells + task->cells.start;
    float *scores = scores_of(task, query);
    const float scale = task->attention->scale, cap = task->attention->soft_cap;
    vfloat tops = all_floats(sink_of(task, query));
    vint has_nan = {0};
    for (int64_t i = 0, count = task->cells.end - task->cells.start; i < count; i += LANES) {
        const vfloat dot = load_floats(scores + i), mask = load_halves(bias + i);
        const vfloat score = multiply_add(cap ? hyperbolic_tangent(dot * (scale / cap)) : dot,
                                          all_floats(cap ? cap : scale), mask);
        has_nan |= (dot != dot) & (mask > -INFINITY);
        store_floats(scores + i, score);
        tops = larger(tops, score);
    }
    float top = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) top = has_nan[lane] ? INFINITY : tops[lane] > top ? tops[lane] : top;
    return top;
}

// Turns scores into e^(score - top), and returns their sum.
static double exponentiate(float *scores, int64_t count, float top) {
    // Terms are rounded to multiples of 2^-30, so doubles hold every partial sum exactly.
    vdouble totals = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const vfloat x = load_floats(scores + i) - top;
        const vfloat weights = exponential(larger(x, all_floats(LOWEST_EXPONENT)));
        store_ints(scores + i, (vint)weights & (x >= LOWEST_EXPONENT));
        for (int half = 0; half < LANES; half += DOUBLES)
            totals += (load_floats_wide(scores + i + half) + 0x1p22) - 0x1p22;
    }
    double total = 0;
    for (int lane = 0; lane < DOUBLES; lane++) total += totals[lane];
    return total;
}

static void softmax(const struct task *task) {
    const int64_t count = task->cells.end - task->cells.start;
    for (int64_t query = 0; query < task->num_queries; query++)
        task->own.tops[query] = finish_scores(task, query);
    wait_for_crew(task);
    double sink_weights[task->num_queries];
    for (int64_t query = 0; query < task->num_queries; query++) {
        double top = -INFINITY;
        for (int64_t member = 0; member < task->division.crew_size; member++) {
            const double other = partial_of(task, member).tops[query];
            top = other > top ? other : top;
        }
        task->own.totals[query] = exponentiate(scores_of(task, query), count, top);
        sink_weights[query] = task->attention->sinks ? exp_of(sink_of(task, query) - top) : 0;
        if (top == INFINITY) sink_weights[query] = NAN; // which reaches every output of the query
    }
    wait_for_crew(task);
    for (int64_t query = 0; query < task->num_queries; query++) {
        double total = 0;
        for (int64_t member = 0; member < task->division.crew_size; member++)
            total += partial_of(task, member).totals[query];
        total += sink_weights[query];
        const float inverse = total == 0 ? 0 : 1 / total;
        float *weights = scores_of(task, query);
        for (int64_t i = 0; i < count; i += LANES) store_floats(weights + i, load_floats(weights + i) * inverse);
    }
}

// A product that lay midway between two grid points would round towards the even sum, and so
// depend on the order. Setting a weight's last bit makes its products too long for that.
INLINE vdouble without_ties(vdouble weights) {
    typedef int64_t vlong __attribute__((vector_size(VECTOR_BYTES)));
    return (vdouble)((vlong)weights | ((weights > 0.0) & 1));
}

// Adds `num_vectors` vectors of each of the block's values, from dimension `d`, to `count` queries' sums.
INLINE void add_span(const struct block *block, int count, const double *converted, const double (*weights)[LANES],
                     double *const *stored, int64_t d, int num_vectors) {
    const int64_t size = block->task->attention->head_size;
    vdouble sums[FEW_QUERIES][8];
    EACH(q, count) EACH(i, num_vectors) sums[q][i] = load_doubles(stored[q] + d + i * DOUBLES);
    _Pragma("GCC unroll 1") for (int64_t c = 0; c < LANES; c++) {
        if (!converted && d == 0) prefetch_next(block, c, size);
        EACH(i, num_vectors) {
            const int64_t at = d + i * DOUBLES;
            const vdouble value = converted ? load_doubles(converted + c * size + at) : load_halves_wide(halves_of(block, c) + at);
            EACH(q, count) sums[q][i] = multiply_add_wide(all_doubles(weights[q][c]), value, sums[q][i]);
        }
    }
    EACH(q, count) EACH(i, num_vectors) store_doubles(stored[q] + d + i * DOUBLES, sums[q][i]);
}

// Adds the block's values, weighted, to the sums of `count` queries. The arguments are as in score_step.
INLINE void add_step(const struct block *block, int64_t first, int count, const double *converted) {
    const struct task *task = block->task;
    // A power of two, so that spans divide a head. The sums take up to three quarters of the registers.
    const int size = task->attention->head_size, num_vectors = count == 1 ? 8 : NUM_REGISTERS / (count == 4 ? 8 : 4);
    double weights[FEW_QUERIES][LANES], *stored[FEW_QUERIES];
    EACH(q, count) {
        const int64_t query = query_of(block, first, q);
        const float *scores = scores_of(task, query) + block->first_cell - task->cells.start;
        EACH(half, 2) store_doubles(weights[q] + half * DOUBLES, without_ties(load_floats_wide(scores + half * DOUBLES)));
        stored[q] = task->own.sums + query * size;
    }
    const int span = num_vectors * DOUBLES;
    int64_t d = 0;
    for (; d + span <= size; d += span) add_span(block, count, converted, weights, stored, d, num_vectors);
    if (span > HEAD_SIZE_MULTIPLE && d < size) add_span(block, count, converted, weights, stored, d, num_vectors / 2);
}

static void add_block(const struct block *block) {
    const int64_t count = block->queries.end - block->queries.start, size = block->task->attention->head_size;
    // Widening a value is slow, so a few queries take one step, and do it once.
    switch (count) {
    case 1: return add_step(block, block->queries.start, 1, NULL);
    case 2: return add_step(block, block->queries.start, 2, NULL);
    case 3: return add_step(block, block->queries.start, 3, NULL);
    case 4: return add_step(block, block->queries.start, 4, NULL);
    }
    alignas(VECTOR_BYTES) double values[LANES * MAX_HEAD_SIZE];
    for (int c = 0; c < LANES; c++) {
        prefetch_next(block, c, size);
        const uint16_t *halves = halves_of(block, c);
        for (int d = 0; d < size; d += HEAD_SIZE_MULTIPLE) EACH(i, HEAD_SIZE_MULTIPLE / DOUBLES)
            store_doubles(values + c * size + d + i * DOUBLES, load_halves_wide(halves + d + i * DOUBLES));
    }
    IN_STEPS(add_step, VALUE_STEP_QUERIES, block, values);
}

// Adds up the crew's sums, for this member's share of the outputs.
static void write_out(const struct task *task) {
    const struct attention *attention = task->attention;
    const int64_t size = attention->head_size, pieces = size / HEAD_SIZE_MULTIPLE;
    const struct range share = share_of(task->num_queries * pieces, task->member, task->division.crew_size);
    for (int64_t piece = share.start; piece < share.end; piece++) {
        double sums[HEAD_SIZE_MULTIPLE] = {0};
        for (int64_t member = 0; member < task->division.crew_size; member++) {
            const double *part = partial_of(task, member).sums + piece * HEAD_SIZE_MULTIPLE;
            for (int d = 0; d < HEAD_SIZE_MULTIPLE; d++) sums[d] += part[d] - VALUE_ANCHOR;
        }
        const int64_t query = piece / pieces, head = row_of(task, query) * attention->num_heads + head_of(task, query);
        float *out = attention->out + head * size + piece % pieces * HEAD_SIZE_MULTIPLE;
        for (int d = 0; d < HEAD_SIZE_MULTIPLE; d++) out[d] = sums[d];
    }
}

// Cells are the outer loop because the heads of one cell are adjacent in memory. The last block
// prefetches from `following`.
static void for_each_block(const struct task *task, const struct heads *heads, const struct heads *following,
                           void (*run)(const struct block *)) {
    const int64_t num_queries = task->group_size * task->tile->num_rows;
    struct block block = {task};
    for (block.first_cell = task->cells.start; block.first_cell < task->cells.end; block.first_cell += LANES) {
        const bool is_last = block.first_cell + LANES == task->cells.end;
        const struct heads *next_heads = is_last ? following : heads;
        const int32_t *cells = task->tile->cells + block.first_cell;
        const int32_t *next_cells = is_last ? task->tile->cells + task->cells.start : cells + LANES;
        for (int c = 0; c < LANES; c++) {
            block.cells[c] = (const uint16_t *)head_at(heads, cells[c], task->first_kv_head);
            block.next_cells[c] = (const uint16_t *)head_at(next_heads, next_cells[c], task->first_kv_head);
        }
        for (int64_t head = 0; head < task->num_kv_heads; head++) {
            block.queries = (struct range){head * num_queries, (head + 1) * num_queries};
            block.offset = head * heads->head_step / sizeof(uint16_t);
            block.next_offset = head * next_heads->head_step / sizeof(uint16_t);
            run(&block);
        }
    }
}

static void run_task(const struct task *task) {
    const struct attention *attention = task->attention;
    for (int64_t query = 0; query < task->num_queries; query++)
        task->queries[query] = (const float *)head_at(&attention->queries, row_of(task, query), head_of(task, query));
    for_each_block(task, &attention->keys, &attention->values, score_block);
    softmax(task);
    for (int64_t i = 0; i < task->num_queries * attention->head_size; i++) task->own.sums[i] = VALUE_ANCHOR;
    for_each_block(task, &attention->values, &attention->values, add_block);
    wait_for_crew(task);
    write_out(task);
}

void attend(const struct thread *thread, const struct attention *attention, const char *tiles, char *scratch) {
    const struct division division = divide(attention, thread->count);
    const int64_t crew = thread->index / division.crew_size;
    const struct range kv_heads = share_of(attention->num_kv_heads, crew, division.num_crews);
    struct task task = {thread, attention, (const struct tile *)tiles, division,
                        .crew_scratch = scratch + crew * division.crew_size * division.partial_bytes,
                        .member = thread->index % division.crew_size,
                        .group_size = attention->num_heads / attention->num_kv_heads};
    const float *queries[division.max_queries];
    task.queries = queries;
    task.own = partial_of(&task, task.member);

    for (int64_t row = 0; row < attention->num_rows; row += task.tile++->num_rows) {
        const struct range vectors = share_of(task.tile->num_cells / LANES, task.member, division.crew_size);
        task.cells = (struct range){vectors.start * LANES, vectors.end * LANES};
        const int64_t step = (TASK_QUERIES - 1) / (task.group_size * task.tile->num_rows) + 1;
        for (task.first_kv_head = kv_heads.start; task.first_kv_head < kv_heads.end; task.first_kv_head += step) {
            task.num_kv_heads = min(step, kv_heads.end - task.first_kv_head);
            task.num_queries = task.num_kv_heads * task.group_size * task.tile->num_rows;
            run_task(&task);
        }
    }
}
