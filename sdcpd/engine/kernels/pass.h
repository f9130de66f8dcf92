// A forward pass as a list of steps, and the running of it.
#pragma once

#include "kernels.h"
#include "recurrence.h"
#include "rowwise.h"

// A model may have two kinds of layer, each with its own mask: with a sliding window, and without.
#define NUM_MASKS 2

struct step {
    enum { MULTIPLY, FIND_TILES, ATTEND, ATTEND_TO_PATCHES, FIND_ANGLES, ROWWISE, DELTA_RULE, COPY_STATES } kind;
    int mask; // which of the NUM_MASKS, for FIND_TILES and ATTEND
    union {
        struct matmul matmul;
        struct attention attention;
        struct delta_rule delta_rule;
        struct chain chain;
        const struct abi_tensor *op;
    };
};

// Memory that only grows, so that a pass like an earlier one allocates nothing.
struct buffer {
    char *data;
    size_t size;
};

struct workspace {
    struct buffer scratch, angles, tiles[NUM_MASKS];
};

// Makes a buffer at least this large, without keeping what it held. False when memory runs out.
bool reserve(struct buffer *buffer, size_t size);
void free_workspace(struct workspace *workspace);

// Runs the steps on a team of threads. Returns false, with nothing computed, when memory runs out.
bool run_steps(const struct step *steps, size_t num_steps, int num_threads, struct workspace *workspace);
