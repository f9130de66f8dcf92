// What the kernels offer. Every thread of a team calls a kernel, which picks that thread's share.
// Its output is whole once the team has met again. `scratch` is memory that the team shares.
#pragma once

#include <stddef.h>

#include "team.h"
#include "tuning.h"
#include "weight_types.h"

// Marks memory that is only padding, so that the address sanitiser reports any use of it.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define FORBID ASAN_POISON_MEMORY_REGION
#define ALLOW ASAN_UNPOISON_MEMORY_REGION
#else
#define FORBID(start, bytes) ((void)0)
#define ALLOW(start, bytes) ((void)0)
#endif

#define BLOCK 32 // inputs. The last block of a matrix of floats may be filled up with zeros

// A weight matrix, or one for each expert, in the layout that panels.h describes.
struct matrix {
    enum weight_type type;
    int64_t num_inputs, num_outputs, num_experts;
    uint8_t *panels;
    int stream_bits; // the count of streams is two to this power
    size_t stream_bytes, mapped_bytes;
};

INLINE int64_t blocks_of(const struct matrix *matrix) { return (matrix->num_inputs + BLOCK - 1) / BLOCK; }

// Packs `rows`, the matrix as a GGUF file holds it. Returns NULL when memory runs out.
EXPORT struct matrix *sdcpd_pack(int type, const uint8_t *rows, int64_t num_inputs, int64_t num_outputs,
                                 int64_t num_experts, int num_threads);
// The same for F16 or BF16, which it rounds to WORDS. There must be at least a segment of inputs.
#define SEGMENT 128
struct matrix *pack_as_words(int type, const uint8_t *rows, int64_t num_inputs, int64_t num_outputs, int num_threads);
EXPORT void sdcpd_free_matrix(struct matrix *matrix);

#define MAX_PRODUCTS 4

// out[row] = matrix * in[row / rows_per_input], for each of the matrices that take the same input.
struct matmul {
    const float *in;
    int64_t in_step, rows_per_input, num_rows; // the step is in floats, and `out` is dense
    // In a mixture of experts, a token has a row for each expert that it chose. Otherwise zeros.
    struct choices {
        const int32_t *experts;
        int64_t per_token, step;
    } choices;
    int num_products;
    struct product {
        const struct matrix *matrix;
        float *out;
        // Unless it is NULL, only these pairs of panels are computed.
        const int32_t *pairs;
        int64_t num_pairs;
        // Unless it is NULL, these are added to each row, and GELU may then follow. That needs a
        // multiple of SUM_LANES outputs.
        const float *biases;
        bool has_gelu;
    } products[MAX_PRODUCTS];
};

INLINE int64_t count_blocks(const struct matmul *matmul) { return blocks_of(matmul->products[0].matrix); }

size_t matmul_scratch_bytes(const struct matmul *matmul);
// The start of the thread's share. It is empty for experts, which are not chosen yet, and for WORDS.
struct lookahead first_weights_of(const struct thread *thread, const struct matmul *matmul);
void multiply(struct thread *thread, const struct matmul *matmul, char *scratch);

// Indexed [row or cell][head][dimension]; steps are in bytes.
struct heads {
    const char *data;
    size_t step, head_step;
};

INLINE const void *head_at(const struct heads *heads, int64_t index, int64_t head) {
    return heads->data + index * heads->step + head * heads->head_step;
}

#define HIDDEN 0xFC00 // -inf as a float16
#define HEAD_SIZE_MULTIPLE 32
#define MAX_HEAD_SIZE 512

struct attention {
    struct heads queries;      // float32
    struct heads keys, values; // float16
    const uint16_t *mask;      // float16 [row][cell], added to scores; -inf hides a cell
    float *out;                // dense [row][head][dimension]
    int64_t num_rows, num_cells, num_heads, num_kv_heads, head_size;
    float scale;
    float soft_cap;     // unless it is 0, a score s becomes soft_cap * tanh(s / soft_cap)
    const float *sinks; // NULL, or for each head the score of a cell that has no value
};

// `tiles` says which cells each row sees. One thread makes it, for all the layers that share a mask.
size_t tiles_bytes(const struct attention *attention);
void find_tiles(const struct attention *attention, char *tiles);
size_t attention_scratch_bytes(const struct attention *attention, int num_threads);
void attend(const struct thread *thread, const struct attention *attention, const char *tiles,
            char *scratch);

// For an image's patches. A head has any size from SUM_LANES, and the mask may be NULL. There are no
// sinks and no soft cap, and the result depends on the order of the cells.
size_t patch_attention_scratch_bytes(const struct attention *attention, int num_threads);
void attend_to_patches(struct thread *thread, const struct attention *attention, char *scratch);
