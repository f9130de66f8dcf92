// The parts of ggml's binary interface that we rely on, for the pinned llama-cpp-python.
// They are declared here because an isolated build has no ggml headers, and because the back-end
// tables are in no installed header. tests/engine/test_abi.py compares what it can.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ABI_VERSION = 3, ABI_DEVICE_ACCEL = 3, ABI_USAGE_WEIGHTS = 1 };
enum { ABI_F32 = 0, ABI_F16 = 1, ABI_I64 = 27 };
enum { ABI_SUCCESS = 0, ABI_ALLOC_FAILED = -2 };
enum { ABI_FLAG_COMPUTE = 16 };
enum {
    ABI_OP_ADD = 2,
    ABI_OP_MUL = 6,
    ABI_OP_NORM = 23,
    ABI_OP_RMS_NORM = 24,
    ABI_OP_MUL_MAT = 28,
    ABI_OP_MUL_MAT_ID = 29,
    ABI_OP_SCALE = 31,
    ABI_OP_CPY = 33,
    ABI_OP_RESHAPE = 35,
    ABI_OP_SET_ROWS = 41,
    ABI_OP_ROPE = 45,
    ABI_OP_CLAMP = 47,
    ABI_OP_FLASH_ATTN_EXT = 71,
    ABI_OP_GATED_DELTA_NET = 83,
    ABI_OP_UNARY = 89,
    ABI_OP_GLU = 98,
    ABI_OP_COUNT = 101,
};
enum { ABI_UNARY_TANH = 4, ABI_UNARY_SIGMOID = 7, ABI_UNARY_GELU = 8, ABI_UNARY_SILU = 10 };
enum { ABI_GLU_GEGLU = 1, ABI_GLU_SWIGLU = 2, ABI_GLU_SWIGLU_OAI = 3 };
enum { ABI_ROPE_PLAIN = 0, ABI_ROPE_NEOX = 2, ABI_ROPE_VISION = 24 };
// Where a rotary position embedding keeps its parameters. No header has these; the tests run it.
enum {
    ABI_ROPE_DIMENSIONS = 1,
    ABI_ROPE_MODE = 2,
    ABI_ROPE_BASE = 5,
    ABI_ROPE_SCALE = 6,
    ABI_ROPE_YARN_SHARE = 7,
    ABI_ROPE_GAIN = 8,
    ABI_ROPE_SECTIONS = 11,
    ABI_ROPE_OFFSET = 15,
};

struct abi_tensor {
    int type;
    void *buffer;
    int64_t shape[4];
    size_t steps[4];
    int op;
    int32_t params[16];
    int32_t flags;
    struct abi_tensor *sources[10];
    struct abi_tensor *view_of;
    size_t view_offset;
    void *data;
    char name[64];
    void *unused[2];
};

static inline const struct abi_tensor *owner_of(const struct abi_tensor *t) { return t->view_of ? t->view_of : t; }

struct abi_device_properties {
    const char *name, *description;
    size_t memory_free, memory_total;
    int type;
    const char *id;
    bool is_async, has_host_buffer, wraps_host_memory, has_events, supports_mmap;
};

struct abi_device;
struct abi_registry;

struct abi_backend {
    const uint8_t *guid;
    const char *(*name)(struct abi_backend *);
    void (*free)(struct abi_backend *);
    void *unused_transfers_and_plans[10];
    int (*compute)(struct abi_backend *, void *graph);
    void *unused_events[2];
    void (*optimise)(struct abi_backend *, void *graph, void *options);
    struct abi_device *device;
    void *context;
};

struct abi_device {
    const char *(*name)(struct abi_device *);
    const char *(*description)(struct abi_device *);
    void (*memory)(struct abi_device *, size_t *free, size_t *total);
    int (*type)(struct abi_device *);
    void (*properties)(struct abi_device *, struct abi_device_properties *);
    struct abi_backend *(*open)(struct abi_device *, const char *options);
    void *(*buffer_type)(struct abi_device *);
    void *unused_host_buffers[2];
    bool (*supports_op)(struct abi_device *, const struct abi_tensor *);
    bool (*supports_buffer_type)(struct abi_device *, void *buffer_type);
    void *unused_offload_and_events[4];
    struct abi_registry *registry;
    void *context;
};

struct abi_registry {
    int version;
    const char *(*name)(struct abi_registry *);
    size_t (*num_devices)(struct abi_registry *);
    struct abi_device *(*device)(struct abi_registry *, size_t index);
    void *(*function)(struct abi_registry *, const char *name);
    void *context;
};
