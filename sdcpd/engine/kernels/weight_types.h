// The types of weights that the kernels multiply, in one table.
//
// A quantised weight is a level of a few bits, which stands for scale * (level - centre) + minimum.
// The code is written once for all types and inlined with a constant one, which folds its branches.
#pragma once

#include "simd.h"

enum {
    HAS_MINIMUM = 1,
    HAS_SUPER_SCALE = 2, // a block's scale and minimum are integers, times a float16 for 256 weights
    HAS_HALVES = 4,      // each 16 weights of a block have a scale of their own
    HAS_CODEBOOK = 8,    // what is stored is an index into a table of levels
    IS_FLOAT = 16,
    // 256 activations share a scale, so that the blocks of a super-block are added up as integers.
    // That saves work on every processor only where a block's sum fits in 16 bits.
    HAS_INTEGER_SUMS = 32,
};

// The name, the number in GGUF files, bits for a level, the centre, the traits, and the bytes in
// the file for 32 weights, or for 256 with a super-scale. With a minimum any centre would do, and
// one is used only where sums would otherwise overflow.
#define FOR_EACH_TYPE(X)                                                                           \
    X(F32, 0, 32, 0, IS_FLOAT, 128)                                                                \
    X(F16, 1, 16, 0, IS_FLOAT, 64)                                                                 \
    X(BF16, 30, 16, 0, IS_FLOAT, 64)                                                               \
    X(Q4_0, 2, 4, 8, 0, 18)                                                                        \
    X(Q4_1, 3, 4, 0, HAS_MINIMUM, 20)                                                              \
    X(Q5_0, 6, 5, 16, 0, 22)                                                                       \
    X(Q5_1, 7, 5, 16, HAS_MINIMUM, 24)                                                             \
    X(Q8_0, 8, 8, 128, 0, 34)                                                                      \
    X(Q2_K, 10, 2, 0, HAS_SUPER_SCALE | HAS_HALVES | HAS_MINIMUM, 84)                              \
    X(Q3_K, 11, 3, 4, HAS_SUPER_SCALE | HAS_HALVES, 110)                                           \
    X(Q4_K, 12, 4, 0, HAS_SUPER_SCALE | HAS_MINIMUM | HAS_INTEGER_SUMS, 144)                       \
    X(Q5_K, 13, 5, 16, HAS_SUPER_SCALE | HAS_MINIMUM, 176)                                         \
    X(Q6_K, 14, 6, 32, HAS_SUPER_SCALE | HAS_HALVES, 210)                                          \
    X(IQ4_NL, 20, 4, 128, HAS_CODEBOOK, 18)                                                        \
    X(IQ4_XS, 23, 4, 128, HAS_SUPER_SCALE | HAS_CODEBOOK, 136)                                     \
    X(MXFP4, 39, 4, 12, HAS_CODEBOOK, 17)

#define NUMBERED(name, number, ...) name = number,
// No file has WORDS, and the table does not describe them. See words.c.
enum weight_type { FOR_EACH_TYPE(NUMBERED) WORDS = -1 };

// All zeros for a type that is not in the table.
INLINE struct format {
    int bits, centre, traits, stored_bytes;
} format_of(int type) {
#define DESCRIBE(name, number, ...) case name: return (struct format){__VA_ARGS__};
    switch (type) { FOR_EACH_TYPE(DESCRIBE) }
    return (struct format){0};
}

INLINE bool supports_type(int type) { return format_of(type).bits > 0; }
INLINE int bits_of(enum weight_type type) { return format_of(type).bits; }
INLINE bool has_minimum(enum weight_type type) { return format_of(type).traits & HAS_MINIMUM; }
INLINE bool has_super_scale(enum weight_type type) { return format_of(type).traits & HAS_SUPER_SCALE; }
INLINE bool has_halves(enum weight_type type) { return format_of(type).traits & HAS_HALVES; }
INLINE bool has_codebook(enum weight_type type) { return format_of(type).traits & HAS_CODEBOOK; }
INLINE bool has_integer_sums(enum weight_type type) { return format_of(type).traits & HAS_INTEGER_SUMS; }
INLINE bool is_float(enum weight_type type) { return format_of(type).traits & IS_FLOAT; }

// Levels that fill a byte need no offset where the processor multiplies signed bytes.
INLINE int offset_of(enum weight_type type) {
    return DOT_IS_SIGNED && format_of(type).centre == 128 ? 0 : format_of(type).centre;
}

// What each index stands for, before the offset is added.
INLINE const int8_t *codebook_of(enum weight_type type) {
    static const int8_t non_linear[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return type == MXFP4 ? doubled_e2m1 : non_linear;
}
