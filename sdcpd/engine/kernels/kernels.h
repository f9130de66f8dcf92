// What the kernels offer. They know ggml's weight formats and nothing else about ggml.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// Numbered as in GGUF files.
enum weight_type { Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14 };

// A weight matrix in the layout that panels.h describes.
struct matrix {
    enum weight_type type;
    int64_t num_inputs, num_outputs;
    uint8_t *panels;
    size_t mapped_bytes;
};

EXPORT bool sdcpd_supports_type(int type);

// `rows` is the matrix as a GGUF file holds it. Returns NULL when memory runs out.
EXPORT struct matrix *sdcpd_pack(int type, const uint8_t *rows, int64_t num_inputs,
                                 int64_t num_outputs, int num_threads);
EXPORT void sdcpd_free_matrix(struct matrix *matrix);

// out[row] = matrix * in[row], both dense. Returns false when memory runs out.
EXPORT bool sdcpd_matmul(const struct matrix *matrix, const float *in, float *out,
                         int64_t num_rows, int num_threads);

// Indexed [row or cell][head][dimension]; steps are in bytes.
struct heads {
    const char *data;
    size_t step, head_step;
};

#define HEAD_SIZE_MULTIPLE 64
#define MAX_HEAD_SIZE 256

struct attention {
    struct heads queries;      // float32
    struct heads keys, values; // float16
    const uint16_t *mask;      // float16 [row][cell], added to scores; -inf hides a cell
    float *out;                // dense [row][head][dimension]
    int64_t num_rows, num_cells, num_heads, num_kv_heads, head_size;
    float scale;
};

// Returns false when memory runs out.
EXPORT bool sdcpd_attend(const struct attention *attention, int num_threads);
