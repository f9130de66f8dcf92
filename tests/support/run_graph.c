// Computes a graph with our kernels and without ggml, so that it can be built for another processor
// or with a sanitiser.
//
// It reads a `struct header`, each tensor's address in the process that made the graph, the size
// of each one's data, the tensors in the order of their making, and the memory that holds their data.
// It writes that memory back. Meanwhile each tensor's data has an allocation of exactly that size.
#include <stdio.h>
#include <stdlib.h>

#include "graph.h"

#define LACKS_INSTRUCTIONS 3

_Static_assert(sizeof(struct abi_tensor) == 336, "kernel_graph.py has this size too");

struct header {
    uint64_t for_images, num_threads, num_tensors, memory_address, memory_bytes;
};

struct graph {
    int num_nodes;
    struct abi_tensor **nodes;
};

bool sdcpd_runs_here(void);

static int count_nodes(void *graph) { return ((struct graph *)graph)->num_nodes; }
static struct abi_tensor **nodes_of(void *graph) { return ((struct graph *)graph)->nodes; }
static const char *buffer_name(void *buffer) { return "CPU"; }

static void *read_bytes(size_t count) {
    void *bytes = malloc(count);
    if (!bytes || fread(bytes, 1, count, stdin) != count) abort();
    return bytes;
}

static struct abi_tensor *moved(const struct abi_tensor *old, const uint64_t *addresses, struct abi_tensor *tensors) {
    if (!old) return NULL;
    while (*addresses++ != (uintptr_t)old) tensors++;
    return tensors;
}

static __attribute__((noinline)) int serve(void) {
    const struct header *header = read_bytes(sizeof *header);
    const uint64_t *addresses = read_bytes(header->num_tensors * sizeof *addresses);
    const uint64_t *sizes = read_bytes(header->num_tensors * sizeof *sizes);
    struct abi_tensor *tensors = read_bytes(header->num_tensors * sizeof *tensors), *nodes[header->num_tensors];
    char *memory = read_bytes(header->memory_bytes), *homes[header->num_tensors];

    struct graph graph = {0, nodes};
    for (size_t t = 0; t < header->num_tensors; t++) {
        struct abi_tensor *tensor = &tensors[t];
        homes[t] = memory + ((uintptr_t)tensor->data - header->memory_address);
        tensor->view_of = moved(tensor->view_of, addresses, tensors);
        if (tensor->view_of) tensor->data = (char *)tensor->view_of->data + tensor->view_offset;
        else tensor->data = memcpy(malloc(sizes[t]), homes[t], sizes[t]);
        for (size_t i = 0; i < sizeof tensor->sources / sizeof *tensor->sources; i++)
            tensor->sources[i] = moved(tensor->sources[i], addresses, tensors);
        if (tensor->op) nodes[graph.num_nodes++] = tensor;
    }
    ggml = (struct ggml){.graph_n_nodes = count_nodes, .graph_nodes = nodes_of, .backend_buffer_name = buffer_name};
    // No tuning may change a result, so each count of threads tries another.
    tuning.streams = 1 << header->num_threads % 4;
    tuning.step_rows = 4 + header->num_threads / 2 % 2;
    if (!run_graph(&(struct context){header->for_images}, &graph, header->num_threads)) return EXIT_FAILURE;
    for (size_t t = 0; t < header->num_tensors; t++)
        if (!tensors[t].view_of) memcpy(homes[t], tensors[t].data, sizes[t]);
    return fwrite(memory, 1, header->memory_bytes, stdout) == header->memory_bytes ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(void) { return sdcpd_runs_here() ? serve() : LACKS_INSTRUCTIONS; }
