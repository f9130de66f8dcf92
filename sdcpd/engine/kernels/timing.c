// Timed loops, by which the kernels are tuned and measured. Each returns nanoseconds.
#include <stdlib.h>

#include "tile.h"

#define TIMED_INPUTS 2048
#define READ_LINES 4 // of one stream, before the next has its turn

struct timed_matmul {
    struct matmul matmul;
    struct tile tile;
    int64_t num_repeats;
};

static void repeat_matmul(struct thread *thread, void *argument) {
    const struct timed_matmul *timed = argument;
    const struct range pairs = own_share(thread, pairs_for(timed->matmul.products[0].matrix->num_outputs));
    for (int64_t repeat = 0; repeat < timed->num_repeats; repeat++)
        for (int64_t pair = pairs.start; pair < pairs.end; pair++) multiply_tile(&timed->matmul, &timed->tile, 0, pair);
}

// Takes `memory` for a packed matrix of `num_weights`, and multiplies it `num_repeats` times by at most
// TILE_ROWS rows. Whatever bytes it holds will do, so one piece of memory serves for every layout.
// Returns -1 if the matrix would not fit there, or if memory runs out.
EXPORT int64_t sdcpd_time_matmul(int type, uint8_t *memory, size_t memory_bytes, int64_t num_weights, int num_rows,
                                 int64_t num_repeats, int num_threads) {
    struct matrix matrix = lay_out_matrix(type, TIMED_INPUTS, num_weights / TIMED_INPUTS, 1);
    matrix.panels = memory;
    float in[TIMED_INPUTS], *out = malloc(num_rows * matrix.num_outputs * sizeof *out);
    struct activations *activations = malloc(num_rows * TIMED_INPUTS / BLOCK * FLOAT_BLOCK_ROOM * sizeof *activations);
    int64_t elapsed = -1;
    if (out && activations && matrix.mapped_bytes <= memory_bytes) {
        int32_t rows[TILE_ROWS];
        for (int r = 0; r < num_rows; r++) rows[r] = r;
        for (int i = 0; i < TIMED_INPUTS; i++) in[i] = i % 7 - 3;
        memset(out, 1, num_rows * matrix.num_outputs * sizeof *out); // so that no page is first touched in the timing
        struct timed_matmul timed = {{in, 0, 1, num_rows, {0}, 1, {{&matrix, out}}}, {0, num_rows, rows, activations}, num_repeats};
        quantise_tile(&timed.matmul, &timed.tile, (struct range){0, TIMED_INPUTS / BLOCK});
        const int64_t started = now_ns();
        run_team(num_threads, repeat_matmul, &timed);
        elapsed = now_ns() - started;
    }
    free(out);
    free(activations);
    return elapsed;
}

struct timed_read {
    const uint8_t *memory;
    size_t num_bytes;
};

static void read_share(struct thread *thread, void *argument) {
    const struct timed_read *timed = argument;
    const int64_t num_streams = tuning.streams, ahead = tuning.prefetch_bytes, run_bytes = READ_LINES * CACHE_LINE;
    // An odd count of runs keeps the streams from competing for the same sets of a cache.
    const int64_t num_runs = (timed->num_bytes / run_bytes / num_streams - 1) | 1;
    const struct range runs = own_share(thread, num_runs);
    vint seen = {0};
    for (int64_t run = runs.start; run < runs.end; run++)
        for (int64_t stream = 0; stream < num_streams; stream++) {
            const uint8_t *start = timed->memory + (stream * num_runs + run) * run_bytes;
            EACH(line, READ_LINES) {
                prefetch_near(start + ahead + line * CACHE_LINE);
                seen |= load_ints(start + line * CACHE_LINE);
            }
        }
    __asm__ volatile("" : : "m"(seen));
}

// Brings each line of `memory`, which must have at least a page, to a core, and does nothing with it.
EXPORT int64_t sdcpd_time_read(const uint8_t *memory, size_t num_bytes, int num_threads) {
    const int64_t started = now_ns();
    run_team(num_threads, read_share, &(struct timed_read){memory, num_bytes});
    return now_ns() - started;
}

static void wake_once(struct thread *thread, void *argument) {
    int64_t *waking_ns = argument;
    wait_for_team(thread);
    // Long enough for the other to stop spinning, and for its core to go idle.
    const int64_t end = now_ns() + 1000LL * (tuning.spin_us + 500);
    while (thread->index == 0 && now_ns() < end) pause_briefly();
    wait_for_team(thread);
    if (thread->index == 1 && thread->team->woken_at_ns) *waking_ns = now_ns() - thread->team->woken_at_ns;
}

// How long a thread that has gone to sleep at a barrier takes to run again.
EXPORT int64_t sdcpd_time_waking(void) {
    int64_t waking_ns = 0;
    run_team(2, wake_once, &waking_ns);
    return waking_ns;
}
