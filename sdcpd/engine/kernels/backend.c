// Offers the kernels to llama.cpp as an accelerator that works on ordinary host memory.
// ggml's scheduler sends it the operations it claims and keeps the rest for its own CPU code.
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ggml_abi.h"
#include "kernels.h"

#define NAME "sdcpd"
#define PAGE ((uintptr_t)4096)

static struct {
    void *(*backend_cpu_buffer_type)(void);
    bool (*backend_buft_is_host)(void *buffer_type);
    const char *(*backend_buffer_name)(void *buffer);
    int (*backend_buffer_get_usage)(void *buffer);
    int (*graph_n_nodes)(void *graph);
    struct abi_tensor *(*graph_node)(void *graph, int index);
    bool (*is_contiguous)(const struct abi_tensor *);
    size_t (*nbytes)(const struct abi_tensor *);
    const char *(*op_name)(int op);
} ggml;

// Resolves ggml's functions through the loaded libllama, since its wheel installs two copies of
// ggml. Returns false if this ggml is not the one that ggml_abi.h describes.
EXPORT bool sdcpd_bind(void *libllama) {
#define BIND(function) (*(void **)&ggml.function = dlsym(libllama, "ggml_" #function))
    return BIND(backend_cpu_buffer_type) && BIND(backend_buft_is_host) && BIND(backend_buffer_name) &&
           BIND(backend_buffer_get_usage) && BIND(graph_n_nodes) && BIND(graph_node) &&
           BIND(is_contiguous) && BIND(nbytes) && BIND(op_name) &&
           strcmp(ggml.op_name(ABI_OP_MUL_MAT), "MUL_MAT") == 0 &&
           strcmp(ggml.op_name(ABI_OP_FLASH_ATTN_EXT), "FLASH_ATTN_EXT") == 0;
}

// Ours alone, so that ggml's own operations can be given fewer.
static int num_threads = 1;
EXPORT void sdcpd_use_threads(int count) { num_threads = count; }

static bool has_declined_attention;
EXPORT bool sdcpd_has_declined_attention(void) { return has_declined_attention; }

// One for each llama.cpp context. Its packed weights go when the context does.
struct backend {
    struct abi_backend abi;
    size_t num_packed, last_found;
    struct packed {
        const void *original;
        struct matrix *matrix;
    } *packed;
};

// Packed on first use. A pass asks in the same order each time, so the search starts where it stopped.
static const struct matrix *packed_matrix(struct backend *backend, const struct abi_tensor *weights) {
    for (size_t tried = 0; tried < backend->num_packed; tried++) {
        backend->last_found = (backend->last_found + 1) % backend->num_packed;
        const struct packed *entry = &backend->packed[backend->last_found];
        if (entry->original == weights->data) return entry->matrix;
    }
    struct packed *grown = realloc(backend->packed, (backend->num_packed + 1) * sizeof *grown);
    if (!grown) return NULL;
    backend->packed = grown;
    struct matrix *matrix = sdcpd_pack(weights->type, weights->data, weights->shape[0],
                                       weights->shape[1], num_threads);
    if (!matrix) return NULL;
    grown[backend->num_packed++] = (struct packed){weights->data, matrix};

    // Hold the weights once. Pages of a mapped file come back if a tied embedding reads them.
    if (strcmp(ggml.backend_buffer_name(weights->buffer), "CPU_Mapped") == 0) {
        const uintptr_t start = ((uintptr_t)weights->data + PAGE - 1) & -PAGE;
        const uintptr_t end = ((uintptr_t)weights->data + ggml.nbytes(weights)) & -PAGE;
        if (end > start) madvise((void *)start, end - start, MADV_DONTNEED);
    }
    return matrix;
}

static bool claims_matmul(const struct abi_tensor *op) {
    const struct abi_tensor *weights = op->sources[0], *in = op->sources[1];
    return sdcpd_supports_type(weights->type) && weights->buffer && !weights->view_of &&
           ggml.backend_buffer_get_usage(weights->buffer) == ABI_USAGE_WEIGHTS &&
           weights->shape[2] * weights->shape[3] == 1 && in->type == ABI_F32 && ggml.is_contiguous(in);
}

static bool run_matmul(struct backend *backend, const struct abi_tensor *op) {
    const struct matrix *matrix = packed_matrix(backend, op->sources[0]);
    const int64_t num_rows = op->shape[1] * op->shape[2] * op->shape[3];
    return matrix && sdcpd_matmul(matrix, op->sources[1]->data, op->data, num_rows, num_threads);
}

// Plain masked attention only: no ALiBi (parameter 1), soft cap (2), sinks (source 4) or row lists (5).
static bool claims_attention(const struct abi_tensor *op) {
    const struct abi_tensor *q = op->sources[0], *k = op->sources[1], *v = op->sources[2];
    const struct abi_tensor *mask = op->sources[3];
    return !op->params[1] && !op->params[2] && !op->sources[4] && !op->sources[5] &&
           q->type == ABI_F32 && k->type == ABI_F16 && v->type == ABI_F16 &&
           q->steps[0] == 4 && k->steps[0] == 2 && v->steps[0] == 2 &&
           k->shape[0] == v->shape[0] && k->shape[2] == v->shape[2] && q->shape[3] == 1 &&
           k->shape[0] % HEAD_SIZE_MULTIPLE == 0 && k->shape[0] <= MAX_HEAD_SIZE &&
           mask && mask->shape[0] == k->shape[1] && mask->shape[2] == 1;
}

static struct heads heads_of(const struct abi_tensor *tensor) {
    return (struct heads){tensor->data, tensor->steps[1], tensor->steps[2]};
}

static bool run_attention(const struct abi_tensor *op) {
    const struct abi_tensor *q = op->sources[0], *k = op->sources[1];
    struct attention attention = {
        heads_of(q), heads_of(k), heads_of(op->sources[2]), op->sources[3]->data, op->data,
        .num_rows = q->shape[1], .num_cells = k->shape[1],
        .num_heads = q->shape[2], .num_kv_heads = k->shape[2], .head_size = k->shape[0],
    };
    memcpy(&attention.scale, op->params, sizeof attention.scale);
    return sdcpd_attend(&attention, num_threads);
}

static int compute(struct abi_backend *abi, void *graph) {
    struct backend *backend = (struct backend *)abi;
    for (int i = 0; i < ggml.graph_n_nodes(graph); i++) {
        const struct abi_tensor *op = ggml.graph_node(graph, i);
        if (!(op->flags & ABI_FLAG_COMPUTE)) continue;
        // Any other node in our part of the graph is a view, which computes nothing.
        if (op->op == ABI_OP_MUL_MAT && !run_matmul(backend, op)) return ABI_ALLOC_FAILED;
        if (op->op == ABI_OP_FLASH_ATTN_EXT && !run_attention(op)) return ABI_ALLOC_FAILED;
    }
    return ABI_SUCCESS;
}

static const char *backend_name(struct abi_backend *abi) { return NAME; }

static void close_backend(struct abi_backend *abi) {
    struct backend *backend = (struct backend *)abi;
    for (size_t i = 0; i < backend->num_packed; i++) sdcpd_free_matrix(backend->packed[i].matrix);
    free(backend->packed);
    free(backend);
}

static struct abi_backend *open_backend(struct abi_device *device, const char *options) {
    static const uint8_t guid[16] = "sdcpd kernels 1";
    struct backend *backend = malloc(sizeof *backend);
    if (!backend) return NULL;
    *backend = (struct backend){{guid, backend_name, close_backend, .compute = compute, .device = device}};
    return &backend->abi;
}

static const char *device_name(struct abi_device *device) { return NAME; }
static void device_memory(struct abi_device *device, size_t *free, size_t *total) { *free = *total = 0; }
static int device_type(struct abi_device *device) { return ABI_DEVICE_ACCEL; }
static void *buffer_type(struct abi_device *device) { return ggml.backend_cpu_buffer_type(); }

static void device_properties(struct abi_device *device, struct abi_device_properties *out) {
    *out = (struct abi_device_properties){NAME, NAME, .type = ABI_DEVICE_ACCEL, .supports_mmap = true};
}

static bool supports_op(struct abi_device *device, const struct abi_tensor *op) {
    if (op->op != ABI_OP_FLASH_ATTN_EXT) return op->op == ABI_OP_MUL_MAT && claims_matmul(op);
    has_declined_attention |= !claims_attention(op);
    return claims_attention(op);
}

static bool supports_buffer_type(struct abi_device *device, void *type) {
    return ggml.backend_buft_is_host(type);
}

static const char *registry_name(struct abi_registry *registry) { return NAME; }
static size_t num_devices(struct abi_registry *registry) { return 1; }

static struct abi_device *get_device(struct abi_registry *registry, size_t index) {
    static struct abi_device device = {
        device_name, device_name, device_memory, device_type, device_properties, open_backend,
        buffer_type, .supports_op = supports_op, .supports_buffer_type = supports_buffer_type};
    device.registry = registry;
    return &device;
}

// ggml_backend_load calls this; sdcpd_bind must have succeeded first.
EXPORT struct abi_registry *ggml_backend_init(void) {
    static struct abi_registry registry = {ABI_VERSION, registry_name, num_devices, get_device};
    return &registry;
}
