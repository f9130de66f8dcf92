// The light operations between a layer's matrices. We take them from ggml so that a pass is one
// piece of work for our threads. Each treats every row alone, in the same way in any batch.
#pragma once

#include "ggml_abi.h"
#include "team.h"

// The same for every variant, so that all claim the same operations.
#define LENGTH_MULTIPLE SUM_LANES

// Whether we take this operation. That must not depend on the batch's size, since ggml rounds differently.
// For images we take more kinds, and rows of any length.
bool claims_rowwise(const struct abi_tensor *op, bool for_images);
// Whether one thread would finish before several had met at a barrier.
bool is_small(const struct abi_tensor *op);
// Operations that each row goes through at once, while it is in the cache. Each after the first
// overwrites the result of the one before it.
#define MAX_CHAIN 4
struct chain {
    int length;
    const struct abi_tensor *ops[MAX_CHAIN];
};

// Whether `op` overwrites the result of `earlier`, each number by itself.
bool continues_in_place(const struct abi_tensor *op, const struct abi_tensor *earlier);
// Computes a thread's share. A rotary position embedding (RoPE) needs `angles` found for one like it.
void run_rowwise(const struct thread *thread, const struct chain *chain, const float *angles);

size_t angles_bytes(const struct abi_tensor *rope);
bool have_same_angles(const struct abi_tensor *rope, const struct abi_tensor *other);
void find_angles(const struct thread *thread, const struct abi_tensor *rope, float *angles);
