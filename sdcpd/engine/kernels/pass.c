#include "pass.h"

#include <stdlib.h>

struct tuning tuning = {2, 2048, 4, 200};
EXPORT void sdcpd_tune(const struct tuning *chosen) { tuning = *chosen; }

bool reserve(struct buffer *buffer, size_t size) {
    if (size <= buffer->size) {
        ALLOW(buffer->data, size);
        return true;
    }
    free(buffer->data);
    // With room to spare, since the need grows with the context. Untouched pages cost nothing.
    buffer->size = round_up(size + size / 2, CACHE_LINE);
    buffer->data = aligned_alloc(CACHE_LINE, buffer->size);
    if (!buffer->data) buffer->size = 0;
    else FORBID(buffer->data + size, buffer->size - size);
    return buffer->data;
}

void free_workspace(struct workspace *workspace) {
    free(workspace->scratch.data);
    free(workspace->angles.data);
    for (int i = 0; i < NUM_MASKS; i++) free(workspace->tiles[i].data);
}

static bool reserve_for(const struct step *step, int num_threads, struct workspace *workspace) {
    switch (step->kind) {
    case MULTIPLY: return reserve(&workspace->scratch, matmul_scratch_bytes(&step->matmul));
    case FIND_TILES: return reserve(&workspace->tiles[step->mask], tiles_bytes(&step->attention));
    case ATTEND: return reserve(&workspace->scratch, attention_scratch_bytes(&step->attention, num_threads));
    case ATTEND_TO_PATCHES: return reserve(&workspace->scratch, patch_attention_scratch_bytes(&step->attention, num_threads));
    case FIND_ANGLES: return reserve(&workspace->angles, angles_bytes(step->op));
    default: return true;
    }
}

static void run_step(struct thread *thread, const struct step *step, const struct workspace *workspace) {
    char *scratch = workspace->scratch.data, *tiles = workspace->tiles[step->mask].data;
    float *angles = (float *)workspace->angles.data;
    switch (step->kind) {
    case MULTIPLY: multiply(thread, &step->matmul, scratch); break;
    case FIND_TILES: find_tiles(&step->attention, tiles); break;
    case ATTEND: attend(thread, &step->attention, tiles, scratch); break;
    case ATTEND_TO_PATCHES: attend_to_patches(thread, &step->attention, scratch); break;
    case FIND_ANGLES: find_angles(thread, step->op, angles); break;
    case ROWWISE: run_rowwise(thread, &step->chain, angles); break;
    case DELTA_RULE: run_delta_rule(thread, &step->delta_rule); break;
    case COPY_STATES: copy_states(thread, step->op); break;
    }
}

static bool is_for_one_thread(const struct step *step) {
    return step->kind == FIND_TILES || (step->kind == ROWWISE && is_small(step->chain.ops[0]));
}

struct pass {
    const struct step *steps;
    size_t num_steps;
    struct workspace *workspace;
    bool has_memory;
};

// The memory is idle during the light steps between two matmuls, so a thread that has to wait there
// fetches its first weights of the next.
static void look_ahead(const struct thread *thread, const struct step *next, const struct step *end) {
    while (next < end && next->kind != MULTIPLY) next++;
    thread->team->members[thread->index].lookahead = next < end ? first_weights_of(thread, &next->matmul) : (struct lookahead){0};
}

static void run_pass(struct thread *thread, void *argument) {
    struct pass *pass = argument;
    const struct step *steps = pass->steps;
    struct thread alone = {.count = 1};
    // Only here is it known how many threads OpenMP has given.
    if (thread->index == 0)
        for (size_t i = 0; i < pass->num_steps; i++) pass->has_memory &= reserve_for(&steps[i], thread->count, pass->workspace);
    wait_for_team(thread);

    for (size_t i = 0; pass->has_memory && i < pass->num_steps; i++) {
        const bool is_alone = is_for_one_thread(&steps[i]);
        if (i > 0 && !(is_alone && is_for_one_thread(&steps[i - 1]))) wait_for_team(thread);
        if (!is_alone || thread->index == 0) run_step(is_alone ? &alone : thread, &steps[i], pass->workspace);
        if (steps[i].kind == MULTIPLY) look_ahead(thread, &steps[i + 1], &steps[pass->num_steps]);
    }
}

bool run_steps(const struct step *steps, size_t num_steps, int num_threads, struct workspace *workspace) {
    struct pass pass = {steps, num_steps, workspace, true};
    run_team(num_threads, run_pass, &pass);
    return pass.has_memory;
}

// The self-check and the tests call the two heavy kernels through these, without ggml.

static bool run_once(const struct step *steps, size_t num_steps, int num_threads) {
    struct workspace workspace = {0};
    const bool has_run = run_steps(steps, num_steps, num_threads, &workspace);
    free_workspace(&workspace);
    return has_run;
}

// `experts` is NULL, or the one that each row chose.
EXPORT bool sdcpd_matmul(const struct matrix *matrix, const float *in, const int32_t *experts, float *out,
                         int64_t num_rows, int num_threads) {
    const struct matmul matmul = {in, matrix->num_inputs, 1, num_rows, {experts, 1, 1}, 1, {{matrix, out}}};
    return run_once(&(struct step){MULTIPLY, .matmul = matmul}, 1, num_threads);
}

EXPORT bool sdcpd_attend(const struct attention *attention, int num_threads) {
    const struct step steps[] = {{FIND_TILES, .attention = *attention}, {ATTEND, .attention = *attention}};
    return run_once(steps, 2, num_threads);
}
