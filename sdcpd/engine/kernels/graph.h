// What backend.c asks about ggml's graphs.
#pragma once

#include "pass.h"

// ggml's own functions, which sdcpd_bind finds.
extern struct ggml {
    void *(*backend_cpu_buffer_type)(void);
    bool (*backend_buft_is_host)(void *buffer_type);
    const char *(*backend_buffer_name)(void *buffer);
    int (*backend_buffer_get_usage)(void *buffer);
    int (*graph_n_nodes)(void *graph);
    struct abi_tensor **(*graph_nodes)(void *graph);
    size_t (*nbytes)(const struct abi_tensor *);
    const char *(*op_name)(int op);
} ggml;

// What we keep for one llama.cpp context, or one projector. But for `for_images`, it starts as zeros.
struct context {
    bool for_images;
    size_t num_packed, last_found;
    struct packed {
        const void *original;
        struct matrix *matrix;
    } *packed;
    struct buffer steps;
    struct workspace workspace;
};

bool claims(const struct abi_tensor *op, bool for_images);

// Moves matmuls of one input next to each other. It must come before ggml gives the nodes memory.
void gather_products(void *graph);
// Computes the graph. Returns false when memory runs out.
bool run_graph(struct context *context, void *graph, int num_threads);
void free_context(struct context *context);
