// Offers the kernels to llama.cpp as an accelerator that works on ordinary host memory.
// ggml's scheduler sends it the operations it claims and keeps the rest for its own CPU code.
#include <dlfcn.h>
#include <stdlib.h>

#include "graph.h"

#define NAME "sdcpd"

struct ggml ggml;

EXPORT PLAIN_CODE bool sdcpd_runs_here(void) { return processor_suffices(); }

// Resolves ggml's functions through the loaded libllama, since its wheel installs two copies of
// ggml. Returns false if this ggml is not the one that ggml_abi.h describes.
EXPORT bool sdcpd_bind(void *libllama) {
#define BIND(function) (*(void **)&ggml.function = dlsym(libllama, "ggml_" #function))
#define IS_NUMBERED(op) (strcmp(ggml.op_name(ABI_OP_##op), #op) == 0)
    return BIND(backend_cpu_buffer_type) && BIND(backend_buft_is_host) && BIND(backend_buffer_name) &&
           BIND(backend_buffer_get_usage) && BIND(graph_n_nodes) && BIND(graph_nodes) &&
           BIND(nbytes) && BIND(op_name) &&
           IS_NUMBERED(ADD) && IS_NUMBERED(MUL) && IS_NUMBERED(RMS_NORM) && IS_NUMBERED(MUL_MAT) &&
           IS_NUMBERED(SCALE) && IS_NUMBERED(SET_ROWS) && IS_NUMBERED(ROPE) &&
           IS_NUMBERED(FLASH_ATTN_EXT) && IS_NUMBERED(GLU) && IS_NUMBERED(MUL_MAT_ID) &&
           IS_NUMBERED(CPY) && IS_NUMBERED(GATED_DELTA_NET) && IS_NUMBERED(UNARY) &&
           IS_NUMBERED(NORM) && IS_NUMBERED(CLAMP) && IS_NUMBERED(RESHAPE);
}

// The count of threads for our kernels alone, so that ggml's own operations can be given fewer.
static int num_threads = 1;
EXPORT void sdcpd_use_threads(int count) { num_threads = count; }

// The kinds of operation of which we have left at least one of a model's to ggml.
static bool has_declined[ABI_OP_COUNT];
// The name of the nth such kind, or NULL if there are fewer.
EXPORT const char *sdcpd_declined(int n) {
    for (int op = 0; op < ABI_OP_COUNT; op++)
        if (has_declined[op] && n-- == 0) return ggml.op_name(op);
    return NULL;
}

// The second is for projectors. It takes more operations, whose bits need not be the same in any batch.
// The registry does not count it, so llama.cpp never gives it a model's.
static struct abi_device devices[2];
static bool is_for_images(const struct abi_device *device) { return device == &devices[1]; }

struct backend {
    struct abi_backend abi;
    struct context context;
};

static int compute(struct abi_backend *abi, void *graph) {
    return run_graph(&((struct backend *)abi)->context, graph, num_threads) ? ABI_SUCCESS : ABI_ALLOC_FAILED;
}

static void optimise(struct abi_backend *abi, void *graph, void *options) { gather_products(graph); }

static const char *backend_name(struct abi_backend *abi) { return NAME; }

static void close_backend(struct abi_backend *abi) {
    free_context(&((struct backend *)abi)->context);
    free(abi);
}

static struct abi_backend *open_backend(struct abi_device *device, const char *options) {
    static const uint8_t guid[16] = "sdcpd kernels 1";
    struct backend *backend = malloc(sizeof *backend);
    if (!backend) return NULL;
    *backend = (struct backend){{guid, backend_name, close_backend, .compute = compute,
                                 .optimise = optimise, .device = device}, {is_for_images(device)}};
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
    const bool is_ours = claims(op, is_for_images(device));
    // A graph also holds branches that are not computed, such as the one for images.
    has_declined[op->op] |= !is_ours && !is_for_images(device) && op->flags & ABI_FLAG_COMPUTE;
    return is_ours;
}

static bool supports_buffer_type(struct abi_device *device, void *type) {
    return ggml.backend_buft_is_host(type);
}

static const char *registry_name(struct abi_registry *registry) { return NAME; }
static size_t num_devices(struct abi_registry *registry) { return 1; }

static struct abi_device *get_device(struct abi_registry *registry, size_t index) {
    devices[index] = (struct abi_device){
        device_name, device_name, device_memory, device_type, device_properties, open_backend,
        buffer_type, .supports_op = supports_op, .supports_buffer_type = supports_buffer_type, .registry = registry};
    return &devices[index];
}

// ggml_backend_load calls this; sdcpd_bind must have succeeded first.
EXPORT struct abi_registry *ggml_backend_init(void) {
    static struct abi_registry registry = {ABI_VERSION, registry_name, num_devices, get_device};
    return &registry;
}
