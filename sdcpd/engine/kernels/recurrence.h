// The recurrent layer that the kernels compute themselves. Other kinds are left to ggml.
#pragma once

#include "rowwise.h"

struct delta_rule {
    const struct abi_tensor *op;
    // Where the states go. Snapshot n is the state n tokens before the end. Steps are in bytes.
    char *states;
    size_t sequence_step, snapshot_step;
};

bool claims_delta_rule(const struct abi_tensor *op);
struct delta_rule delta_rule_of(const struct abi_tensor *op);

// llama.cpp copies a rule's new states to its own memory.
bool claims_state_copy(const struct abi_tensor *copy);
void copy_states(const struct thread *thread, const struct abi_tensor *copy);
// Has the rule write its states straight to the copy's target, so that the copy need not run.
void redirect_states(struct delta_rule *rule, const struct abi_tensor *copy);

void run_delta_rule(const struct thread *thread, const struct delta_rule *rule);
