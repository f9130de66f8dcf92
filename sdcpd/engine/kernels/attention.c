// Attention over a float16 cache that several sequences share.
//
// Neighbouring rows of one sequence form a tile, and a tile reads each key and value once.
//
// Where a position lies in the cache depends on what other sessions did, so no sum over cells may
// depend on their order. Such sums start from a large constant, which makes every addition round
// its term to one fixed grid; additions on a grid are exact and so can be reordered.
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "simd.h"

#define TILE_ROWS 16
#define TASK_QUERIES 64 // bounds a thread's scratch space for scores
#define DOUBLES (LANES / 2)
#define HIDDEN 0xFC00 // -inf as a float16

// Weights add up to 1 and a float16 is below 2^16, so a sum never leaves this constant's binade.
#define VALUE_ANCHOR 0x1.8p18
// Cells this far below the best score weigh less than the rounding of the sum of weights.
#define LOWEST_EXPONENT -22.0f

struct tile {
    int64_t first_row, num_rows;
    int64_t num_cells; // those visible to any row, padded to whole vectors
    int32_t *cells;
    float *bias; // [row][cell]
};

// Some heads of one tile. Queries are numbered [head][row].
struct task {
    const struct attention *attention;
    const struct tile *tile;
    int64_t first_kv_head, num_kv_heads, group_size;
    float *scores; // [query][cell]
    double *sums;  // [query][dimension]
};

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE const char *head_at(const struct heads *heads, int64_t index, int64_t head) {
    return heads->data + index * heads->step + head * heads->head_step;
}

// One head of a cell, while fetching the same head of the cell that comes a vector later.
INLINE const uint16_t *read_cell(const struct task *task, const struct heads *heads, int64_t index,
                                 int64_t kv_head) {
    const int32_t *cells = task->tile->cells;
    const int64_t head = task->first_kv_head + kv_head;
    const char *next = head_at(heads, cells[min(index + LANES, task->tile->num_cells - 1)], head);
    for (int64_t byte = 0; byte < 2 * task->attention->head_size; byte += CACHE_LINE)
        _mm_prefetch(next + byte, _MM_HINT_T1);
    return (const uint16_t *)head_at(heads, cells[index], head);
}

INLINE void score_cells(const struct task *task, int64_t start, int64_t kv_head, int size) {
    const struct attention *attention = task->attention;
    const struct tile *tile = task->tile;
    vfloat keys[MAX_HEAD_SIZE / LANES][LANES];
    for (int c = 0; c < LANES; c++) {
        const uint16_t *key = read_cell(task, &attention->keys, start + c, kv_head);
        for (int d = 0; d < size / LANES; d++) keys[d][c] = load_halves(key + d * LANES);
    }
    for (int64_t head = kv_head * task->group_size; head < (kv_head + 1) * task->group_size; head++)
        for (int64_t row = 0; row < tile->num_rows; row++) {
            const float *query = (const float *)head_at(&attention->queries, tile->first_row + row,
                                                        task->first_kv_head * task->group_size + head);
            vfloat dots[LANES];
            UNROLL for (int c = 0; c < LANES; c++) dots[c] = V(loadu_ps)(query) * keys[0][c];
            for (int d = 1; d < size / LANES; d++) {
                const vfloat part = V(loadu_ps)(query + d * LANES);
                UNROLL for (int c = 0; c < LANES; c++) dots[c] = V(fmadd_ps)(part, keys[d][c], dots[c]);
            }
            const vfloat bias = V(loadu_ps)(tile->bias + row * tile->num_cells + start);
            V(storeu_ps)(task->scores + (head * tile->num_rows + row) * tile->num_cells + start,
                         V(fmadd_ps)(sum_each(dots), V(set1_ps)(attention->scale), bias));
        }
}

// e^x for x <= 0, as 2^n times a Taylor series of the remainder; 0 below LOWEST_EXPONENT.
INLINE vfloat exponential(vfloat x) {
    const vint kept = (vint)(x >= LOWEST_EXPONENT);
    x = V(max_ps)(x, V(set1_ps)(LOWEST_EXPONENT));
    const vint n = V(cvtps_epi32)(x * 1.44269504f);
    const vfloat rest = V(fnmadd_ps)(V(cvtepi32_ps)(n), V(set1_ps)(0.693147181f), x);
    static const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vfloat series = V(set1_ps)(1 / 720.f);
    UNROLL for (int i = 0; i < 6; i++) series = V(fmadd_ps)(series, rest, V(set1_ps)(terms[i]));
    return (vfloat)(V(add_epi32)((vint)series, V(slli_epi32)(n, 23)) & kept);
}

static void softmax(float *scores, int64_t count) {
    vfloat tops = V(set1_ps)(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) tops = V(max_ps)(tops, V(loadu_ps)(scores + i));
    float top = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;

    // Terms are rounded to multiples of 2^-30, so doubles hold every partial sum exactly.
    vdouble totals = V(setzero_pd)();
    for (int64_t i = 0; i < count; i += LANES) {
        V(storeu_ps)(scores + i, exponential(V(loadu_ps)(scores + i) - top));
        for (int half = 0; half < LANES; half += DOUBLES)
            totals += (load_floats_wide(scores + i + half) + 0x1p22) - 0x1p22;
    }
    double total = 0;
    for (int lane = 0; lane < DOUBLES; lane++) total += totals[lane];
    const float inverse = total > 0 ? 1 / total : 0;
    for (int64_t i = 0; i < count; i += LANES) V(storeu_ps)(scores + i, V(loadu_ps)(scores + i) * inverse);
}

// A product that lay midway between two grid points would round towards the even sum, and so
// depend on the order. Setting a weight's last bit makes its products too long for that.
INLINE vdouble without_ties(vdouble weights) {
    return (vdouble)((vint)weights | ((vint)(weights > 0.0) & 1));
}

INLINE void add_values(const struct task *task, int64_t start, int64_t kv_head, int size) {
    const int64_t queries = task->group_size * task->tile->num_rows;
    vdouble values[LANES][MAX_HEAD_SIZE / DOUBLES];
    for (int c = 0; c < LANES; c++) {
        const uint16_t *value = read_cell(task, &task->attention->values, start + c, kv_head);
        for (int d = 0; d < size / DOUBLES; d++) values[c][d] = load_halves_wide(value + d * DOUBLES);
    }
    for (int64_t query = kv_head * queries; query < (kv_head + 1) * queries; query++) {
        const float *scores = task->scores + query * task->tile->num_cells + start;
        double weights[LANES];
        for (int half = 0; half < LANES; half += DOUBLES)
            V(storeu_pd)(weights + half, without_ties(load_floats_wide(scores + half)));
        for (int d = 0; d < size / DOUBLES; d += 8) {
            double *stored = task->sums + query * size + d * DOUBLES;
            vdouble sums[8];
            UNROLL for (int i = 0; i < 8; i++) sums[i] = V(loadu_pd)(stored + i * DOUBLES);
            _Pragma("GCC unroll 1") for (int c = 0; c < LANES; c++) {
                const vdouble weight = V(set1_pd)(weights[c]);
                UNROLL for (int i = 0; i < 8; i++) sums[i] = V(fmadd_pd)(weight, values[c][d + i], sums[i]);
            }
            UNROLL for (int i = 0; i < 8; i++) V(storeu_pd)(stored + i * DOUBLES, sums[i]);
        }
    }
}

// Cells are the outer loop because the heads of one cell are adjacent in memory.
INLINE void run_task(const struct task *task, int size) {
    const struct tile *tile = task->tile;
    const int64_t num_queries = task->num_kv_heads * task->group_size * tile->num_rows;
    for (int64_t start = 0; start < tile->num_cells; start += LANES)
        for (int64_t head = 0; head < task->num_kv_heads; head++) score_cells(task, start, head, size);
    for (int64_t query = 0; query < num_queries; query++)
        softmax(task->scores + query * tile->num_cells, tile->num_cells);
    for (int64_t i = 0; i < num_queries * size; i++) task->sums[i] = VALUE_ANCHOR;
    for (int64_t start = 0; start < tile->num_cells; start += LANES)
        for (int64_t head = 0; head < task->num_kv_heads; head++) add_values(task, start, head, size);

    for (int64_t query = 0; query < num_queries; query++) {
        const int64_t row = tile->first_row + query % tile->num_rows;
        const int64_t head = task->first_kv_head * task->group_size + query / tile->num_rows;
        float *out = task->attention->out + (row * task->attention->num_heads + head) * size;
        for (int d = 0; d < size; d++) out[d] = task->sums[query * size + d] - VALUE_ANCHOR;
    }
}

// Starts a tile at `first_row` and adds the following rows that see its last visible cell.
static void find_tile(const struct attention *attention, int64_t first_row, struct tile *tile) {
    const int64_t width = attention->num_cells;
    const uint16_t *mask = attention->mask + first_row * width;
    int64_t last = width - 1, rows = 1, count = 0;
    while (last > 0 && mask[last] == HIDDEN) last--;
    while (rows < min(TILE_ROWS, attention->num_rows - first_row) && mask[rows * width + last] != HIDDEN)
        rows++;

    for (int64_t cell = 0; cell < width; cell++) {
        int64_t row = rows - 1;
        while (row > 0 && mask[row * width + cell] == HIDDEN) row--;
        tile->cells[count] = cell;
        count += mask[row * width + cell] != HIDDEN;
    }
    tile->first_row = first_row;
    tile->num_rows = rows;
    tile->num_cells = (count + LANES - 1) / LANES * LANES;
    for (int64_t i = count; i < tile->num_cells; i++) tile->cells[i] = tile->cells[0];
    for (int64_t row = 0; row < rows; row++) {
        float *bias = tile->bias + row * tile->num_cells;
        for (int64_t i = 0; i < count; i++) bias[i] = _cvtsh_ss(mask[row * width + tile->cells[i]]);
        for (int64_t i = count; i < tile->num_cells; i++) bias[i] = -INFINITY;
    }
}

// Every thread finds the same tiles and takes its own share of their heads, so none waits.
static bool attend_share(const struct attention *attention, int thread, int num_threads) {
    const int64_t group_size = attention->num_heads / attention->num_kv_heads;
    const int64_t max_cells = attention->num_cells + LANES;
    const int64_t max_queries = TASK_QUERIES + group_size * TILE_ROWS;
    struct tile tile = {.cells = malloc(max_cells * sizeof(int32_t)),
                        .bias = malloc(TILE_ROWS * max_cells * sizeof(float))};
    struct task task = {attention, &tile, .group_size = group_size,
                        .scores = malloc(max_queries * max_cells * sizeof(float)),
                        .sums = malloc(max_queries * attention->head_size * sizeof(double))};
    const bool allocated = tile.cells && tile.bias && task.scores && task.sums;

    for (int64_t row = 0, turn = thread; allocated && row < attention->num_rows; row += tile.num_rows) {
        find_tile(attention, row, &tile);
        // Shares rotate from tile to tile, which evens them out when heads are few.
        const int64_t share = turn++ % num_threads;
        const int64_t end = attention->num_kv_heads * (share + 1) / num_threads;
        const int64_t step = (TASK_QUERIES - 1) / (group_size * tile.num_rows) + 1;
        for (int64_t head = attention->num_kv_heads * share / num_threads; head < end; head += step) {
            task.first_kv_head = head;
            task.num_kv_heads = min(step, end - head);
            if (attention->head_size == 64) run_task(&task, 64);
            else run_task(&task, attention->head_size);
        }
    }
    free(tile.cells);
    free(tile.bias);
    free(task.scores);
    free(task.sums);
    return allocated;
}

bool sdcpd_attend(const struct attention *attention, int num_threads) {
    bool succeeded = true;
#pragma omp parallel num_threads(num_threads) reduction(&& : succeeded)
    succeeded = attend_share(attention, omp_get_thread_num(), omp_get_num_threads());
    return succeeded;
}
