// Divides a matmul into tiles of rows, and their outputs among the threads.
#include "tile.h"

// Every thread quantises a tile of this size for itself, which is quicker than waiting for the others.
#define SMALL_TILE_BLOCKS 128
// A part of any core's second-level cache.
#define LOOKAHEAD_BYTES (128 << 10)
// In ggml, a row with this in place of an expert gives zeros.
#define NO_EXPERT -1

static int64_t count_pairs(const struct product *product) {
    return product->pairs ? product->num_pairs : pairs_for(product->matrix->num_outputs);
}

// The items of a tile are the pairs of all the matrices, in order.
static int64_t count_items(const struct matmul *matmul) {
    int64_t count = 0;
    for (int i = 0; i < matmul->num_products; i++) count += count_pairs(&matmul->products[i]);
    return count;
}

static void multiply_item(const struct matmul *matmul, const struct tile *tile, int64_t item) {
    for (int i = 0;; i++) {
        const struct product *product = &matmul->products[i];
        if (item < count_pairs(product)) return multiply_tile(matmul, tile, i, product->pairs ? product->pairs[item] : item);
        item -= count_pairs(product);
    }
}

// Tiles are of equal size, since a last one of a few rows would read all the weights again.
static int64_t count_tiles(int64_t num_rows) { return round_up(num_rows, TILE_ROWS) / TILE_ROWS; }

static void multiply_dense(struct thread *thread, const struct matmul *matmul, char *scratch) {
    const int64_t num_blocks = count_blocks(matmul), num_items = count_items(matmul);
    const int64_t num_tiles = count_tiles(matmul->num_rows);
    struct activations own[MAX_PRODUCTS * FLOAT_BLOCK_ROOM * SMALL_TILE_BLOCKS];
    int32_t rows[TILE_ROWS];

    for (int64_t index = 0; index < num_tiles; index++) {
        const struct range share = share_of(matmul->num_rows, index, num_tiles);
        for (int64_t row = share.start; row < share.end; row++) rows[row - share.start] = row;
        struct tile tile = {0, share.end - share.start, rows, own};
        if (index > 0) wait_for_team(thread);
        if (tile.num_rows * num_blocks <= SMALL_TILE_BLOCKS) {
            quantise_tile(matmul, &tile, (struct range){0, num_blocks});
        } else {
            tile.activations = (struct activations *)scratch;
            quantise_tile(matmul, &tile, own_share(thread, num_blocks));
            wait_for_team(thread);
        }
        begin_job(thread);
        FOR_ITEMS(item, thread, num_items) multiply_item(matmul, &tile, item);
    }
}

struct lookahead first_weights_of(const struct thread *thread, const struct matmul *matmul) {
    const struct range share = own_share(thread, count_items(matmul));
    if (matmul->choices.experts || share.start == share.end) return (struct lookahead){0};
    const struct product *product = matmul->products;
    int64_t item = share.start;
    while (item >= count_pairs(product)) item -= count_pairs(product++);
    const struct matrix *matrix = product->matrix;
    if (matrix->type == WORDS) return (struct lookahead){0};
    const int64_t num_pairs = min(share.end - share.start, count_pairs(product) - item);
    const int64_t num_bytes = min(LOOKAHEAD_BYTES, num_pairs * count_blocks(matmul) * unit_bytes(matrix->type));
    const uint8_t *start = unit_at(matrix->type, matrix, first_unit_of(matrix, 0, product->pairs ? product->pairs[item] : item));
    return (struct lookahead){start, matrix->stream_bytes, matrix->stream_bits, 0, num_bytes / CACHE_LINE};
}

// The start of the scratch space of a mixture of experts. Its rows and activations follow.
struct routing {
    int64_t num_tiles;
    struct tile tiles[];
};

static int32_t expert_of(const struct matmul *matmul, int64_t row) {
    const struct choices *choices = &matmul->choices;
    return choices->experts[row / choices->per_token * choices->step + row % choices->per_token];
}

static void clear_row(const struct matmul *matmul, int64_t row) {
    for (int i = 0; i < matmul->num_products; i++) {
        const int64_t num_outputs = matmul->products[i].matrix->num_outputs;
        memset(matmul->products[i].out + row * num_outputs, 0, num_outputs * sizeof(float));
    }
}

// Sorts the rows by expert, so that each expert's weights are read once for all that chose it.
static void route(const struct matmul *matmul, struct routing *routing) {
    const int64_t num_experts = matmul->products[0].matrix->num_experts;
    int32_t *rows = (int32_t *)(routing->tiles + matmul->num_rows), counts[num_experts], *ends[num_experts];
    struct activations *activations = (struct activations *)(rows + matmul->num_rows);
    memset(counts, 0, sizeof counts);
    for (int64_t row = 0; row < matmul->num_rows; row++) {
        if (expert_of(matmul, row) == NO_EXPERT) clear_row(matmul, row);
        else counts[expert_of(matmul, row)]++;
    }

    routing->num_tiles = 0;
    for (int64_t expert = 0; expert < num_experts; rows += counts[expert++]) {
        ends[expert] = rows;
        for (int64_t index = 0, num_tiles = count_tiles(counts[expert]); index < num_tiles; index++) {
            const struct range share = share_of(counts[expert], index, num_tiles);
            routing->tiles[routing->num_tiles++] = (struct tile){expert, share.end - share.start, rows + share.start, activations};
            activations += room_before(matmul, matmul->num_products) * count_blocks(matmul) * (share.end - share.start);
        }
    }
    for (int64_t row = 0; row < matmul->num_rows; row++)
        if (expert_of(matmul, row) != NO_EXPERT) *ends[expert_of(matmul, row)]++ = row;
}

// An expert is small, so the items of all the tiles are one job.
static void multiply_experts(struct thread *thread, const struct matmul *matmul, struct routing *routing) {
    if (thread->index == 0) route(matmul, routing);
    wait_for_team(thread);
    for (int64_t index = 0; index < routing->num_tiles; index++)
        quantise_tile(matmul, &routing->tiles[index], own_share(thread, count_blocks(matmul)));
    wait_for_team(thread);
    const int64_t num_items = count_items(matmul);
    begin_job(thread);
    FOR_ITEMS(item, thread, routing->num_tiles * num_items)
        multiply_item(matmul, &routing->tiles[item / num_items], item % num_items);
}

size_t matmul_scratch_bytes(const struct matmul *matmul) {
    const size_t row_bytes = room_before(matmul, matmul->num_products) * count_blocks(matmul) * sizeof(struct activations);
    if (!matmul->choices.experts) return min(matmul->num_rows, TILE_ROWS) * row_bytes;
    return sizeof(struct routing) + matmul->num_rows * (sizeof(struct tile) + sizeof(int32_t) + row_bytes);
}

void multiply(struct thread *thread, const struct matmul *matmul, char *scratch) {
    if (matmul->choices.experts) multiply_experts(thread, matmul, (struct routing *)scratch);
    else multiply_dense(thread, matmul, scratch);
}
