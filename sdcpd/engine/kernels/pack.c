// Rewrites a weight matrix from its GGUF form into panels. No value changes, except in WORDS.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "panels.h"

#define HUGE_PAGE ((size_t)2 << 20)

// 32 weights of one output, whatever quantised type they came from.
struct plain_block {
    uint8_t levels[BLOCK];
    uint8_t scales[2], minimum[2];
    uint8_t super_scale[2], super_minimum[2];
};

INLINE void read_nibbles(const uint8_t *stored, struct plain_block *out) {
    for (int i = 0; i < 16; i++) {
        out->levels[i] = stored[i] & 15;
        out->levels[i + 16] = stored[i] >> 4;
    }
}

// Stored as: float16 scale, [float16 minimum], [32 fifth bits], 16 bytes of nibbles or 32 signed bytes.
INLINE void read_simple(enum weight_type type, const uint8_t *stored, struct plain_block *out) {
    memcpy(out->scales, stored, 2);
    if (has_minimum(type)) memcpy(out->minimum, stored + 2, 2);
    stored += has_minimum(type) ? 4 : 2;
    if (type == Q8_0) {
        for (int i = 0; i < BLOCK; i++) out->levels[i] = stored[i] + offset_of(type);
        return;
    }
    read_nibbles(stored + (bits_of(type) == 5 ? 4 : 0), out);
    if (bits_of(type) == 5)
        for (int i = 0; i < BLOCK; i++) out->levels[i] |= (stored[i / 8] >> i % 8 & 1) << 4;
}

// Stored as: an exponent e, and nibbles. The codebook is doubled, so the scale is 2^(e - 128).
INLINE void read_mxfp4(const uint8_t *stored, struct plain_block *out) {
    const int exponent = stored[0];
    const uint16_t bfloat = exponent >= 2 ? (exponent - 1) << 7 : 32 << exponent;
    memcpy(out->scales, &bfloat, 2);
    read_nibbles(stored + 1, out);
}

// Stored as: float16, the high bit pairs and then the nibbles of 8 scales that are 32 too high, nibbles.
INLINE void read_iq4_xs(const uint8_t *stored, int part, struct plain_block *out) {
    memcpy(out->super_scale, stored, 2);
    const int high = stored[2 + part / 4] >> part % 4 * 2 & 3, low = stored[4 + part / 2] >> part % 2 * 4 & 15;
    out->scales[0] = (high << 4 | low) - 32;
    read_nibbles(stored + 8 + 16 * part, out);
}

// In 64 bytes, four blocks share each run of 32.
INLINE void read_bit_pairs(const uint8_t *stored, int part, struct plain_block *out) {
    for (int i = 0; i < BLOCK; i++) out->levels[i] = stored[part / 4 * BLOCK + i] >> part % 4 * 2 & 3;
}

// Stored as: a byte with the scale and minimum of every 16 weights, bit pairs, two float16.
INLINE void read_two_bits(const uint8_t *stored, int part, struct plain_block *out) {
    memcpy(out->scales, stored + 2 * part, 2);
    read_bit_pairs(stored + 16, part, out);
    memcpy(out->super_scale, stored + 80, 2);
    memcpy(out->super_minimum, stored + 82, 2);
}

// Stored as: 32 bytes of third bits, bit pairs, the nibbles and then the high bit pairs of 16 scales
// that are 32 too high, float16.
INLINE void read_three_bits(const uint8_t *stored, int part, struct plain_block *out) {
    read_bit_pairs(stored + 32, part, out);
    for (int i = 0; i < BLOCK; i++) out->levels[i] |= (stored[i] >> part & 1) << 2;
    for (int half = 0; half < 2; half++) {
        const int index = 2 * part + half;
        const int low = stored[96 + index % 8] >> index / 8 * 4 & 15, high = stored[104 + index % 4] >> index / 4 * 2 & 3;
        out->scales[half] = (high << 4 | low) - 32;
    }
    memcpy(out->super_scale, stored + 108, 2);
}

// Stored as: two float16, 12 bytes of 6-bit scales and minimums, [32 bytes of fifth bits], nibbles.
INLINE void read_with_minimum(enum weight_type type, const uint8_t *stored, int part,
                              struct plain_block *out) {
    memcpy(out->super_scale, stored, 2);
    memcpy(out->super_minimum, stored + 2, 2);
    for (int which = 0; which < 2; which++) {
        const uint8_t shared = stored[4 + 4 * which + part % 4];
        const uint8_t nibble = stored[12 + part % 4] >> 4 * which & 15;
        out->scales[which] = part < 4 ? shared & 63 : (shared >> 6) << 4 | nibble;
    }
    const uint8_t *nibbles = stored + (type == Q5_K ? 48 : 16) + part / 2 * BLOCK;
    for (int i = 0; i < BLOCK; i++) {
        out->levels[i] = nibbles[i] >> part % 2 * 4 & 15;
        if (type == Q5_K) out->levels[i] |= (stored[16 + i] >> part & 1) << 4;
    }
}

// Stored as: 128 bytes of nibbles, 64 of bit pairs, a signed scale for every 16 weights, float16.
INLINE void read_six_bits(const uint8_t *stored, int part, struct plain_block *out) {
    const int half = part / 4, quarter = part % 4;
    const uint8_t *nibbles = stored + 64 * half + quarter % 2 * BLOCK;
    const uint8_t *pairs = stored + 128 + BLOCK * half;
    for (int i = 0; i < BLOCK; i++)
        out->levels[i] = (nibbles[i] >> quarter / 2 * 4 & 15) | (pairs[i] >> 2 * quarter & 3) << 4;
    memcpy(out->scales, stored + 192 + 2 * part, 2);
    memcpy(out->super_scale, stored + 208, 2);
}

// `part` is the block's place among those that share a super-scale.
INLINE void read_block(enum weight_type type, const uint8_t *stored, int part, struct plain_block *out) {
    switch (type) {
    case Q2_K: return read_two_bits(stored, part, out);
    case Q3_K: return read_three_bits(stored, part, out);
    case Q4_K:
    case Q5_K: return read_with_minimum(type, stored, part, out);
    case Q6_K: return read_six_bits(stored, part, out);
    case IQ4_XS: return read_iq4_xs(stored, part, out);
    case MXFP4: return read_mxfp4(stored, out);
    default: return read_simple(type, stored, out);
    }
}

// Writes a block's levels to one lane of its vectors.
INLINE void write_levels(enum weight_type type, const struct plain_block *block, uint8_t *lane) {
    uint32_t groups[GROUPS], words[8] = {0};
    memcpy(groups, block->levels, BLOCK);
    EACH(i, MAX_PIECES) {
        const struct piece piece = piece_of(type, i);
        if (!piece.mask) continue;
        uint32_t wrong_bits = groups[piece.group];
        EACH(j, MAX_PIECES) {
            const struct piece other = piece_of(type, j);
            if (other.mask && other.group == piece.group) wrong_bits ^= words[other.vector] >> other.shift;
        }
        words[piece.vector] ^= (wrong_bits & in_each_byte(piece.mask)) << piece.shift;
    }
    EACH(i, bits_of(type)) memcpy(lane + i * VECTOR_BYTES, &words[i], 4);
}

INLINE void write_scales(enum weight_type type, const struct plain_block *block, uint8_t *scales, int lane) {
    EACH(i, 2) scales[has_super_scale(type) ? i * LANES + lane : 2 * lane + i] = block->scales[i];
    if (has_minimum(type) && !has_super_scale(type)) memcpy(scales + SCALE_BYTES + 2 * lane, block->minimum, 2);
}

// `part` is the block's place in its super-block.
INLINE void write_super_scales(enum weight_type type, const struct plain_block *block, int part, uint8_t *stored, int lane) {
    if (part == 0) {
        memcpy(stored + 2 * lane, block->super_scale, 2);
        memcpy(stored + SCALE_BYTES + 2 * lane, block->super_minimum, 2);
    }
    if (!has_integer_sums(type)) return;
    stored[BLOCK_SCALES_AT + part * LANES + lane] = block->scales[0];
    stored[BLOCK_MINIMUMS_AT + (part / 2 * LANES + lane) * 2 + part % 2] = block->scales[1];
}

INLINE void pack_row(enum weight_type type, const uint8_t *row, const struct matrix *matrix, int64_t expert, int64_t output) {
    const uint64_t first_unit = first_unit_of(matrix, expert, output / (PAIR * LANES));
    const int panel = output / LANES % PAIR, lane = output % LANES;
    for (int64_t b = 0; b < blocks_of(matrix); b++) {
        const uint8_t *stored = row + (has_super_scale(type) ? b / SUPER_BLOCKS : b) * format_of(type).stored_bytes;
        uint8_t *unit = unit_at(type, matrix, first_unit + b);
        if (is_float(type)) {
            const int size = bits_of(type) / 8;
            for (int i = 0; i < min(BLOCK, matrix->num_inputs - b * BLOCK); i++)
                memcpy(unit + levels_at(type, panel) + (i * LANES + lane) * size, stored + i * size, size);
            continue;
        }
        struct plain_block block = {0};
        read_block(type, stored, b % SUPER_BLOCKS, &block);
        if (has_super_scale(type))
            write_super_scales(type, &block, b % SUPER_BLOCKS, super_scales_at(type, matrix, first_unit + b, panel), lane);
        if (!has_integer_sums(type)) write_scales(type, &block, unit + scales_at(type, panel), lane);
        write_levels(type, &block, unit + levels_at(type, panel) + 4 * lane);
    }
}

#if DOT_PAIRS_ROWS
// Shuffles a unit's levels, as panels.h describes. A lane then holds bits of two outputs, which other
// threads may have packed, so this waits until all the rows are in place.
INLINE void pair_outputs(enum weight_type type, uint8_t *unit) {
    for (int panel = 0; panel < PAIR; panel++) {
        uint8_t *levels = unit + levels_at(type, panel);
        struct plain_block lanes[LANES];
        EACH(g, GROUPS) {
            const vint group = read_group(type, levels, g);
            EACH(output, LANES) {
                const int32_t four = group[output];
                memcpy(lanes[output % 2 * 2 + g % 2].levels + 4 * (g / 2 * 2 + output / 2), &four, sizeof four);
            }
        }
        for (int lane = 0; lane < LANES; lane++) write_levels(type, &lanes[lane], levels + 4 * lane);
    }
}
#endif

// Maps zeroed memory, in huge pages where whole ones fit: a pass reads every weight once, so with
// small pages it would miss the TLB every 4 KiB.
static uint8_t *map_weights(size_t bytes) {
    uint8_t *mapped = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    const size_t lead = -(uintptr_t)mapped % HUGE_PAGE;
    if (lead) munmap(mapped, lead);
    munmap(mapped + lead + bytes, HUGE_PAGE - lead);
#ifdef MADV_HUGEPAGE
    madvise(mapped + lead, bytes, MADV_HUGEPAGE);
#endif
    return mapped + lead;
}

static size_t super_region_bytes(enum weight_type type, int64_t num_units) {
    return num_units / SUPER_BLOCKS * PAIR * super_scale_bytes(type);
}

struct matrix lay_out_matrix(enum weight_type type, int64_t num_inputs, int64_t num_outputs, int64_t num_experts) {
    struct matrix matrix = {type, num_inputs, num_outputs, num_experts, .stream_bits = __builtin_ctz(tuning.streams)};
    const int64_t num_units = first_unit_of(&matrix, num_experts, 0), num_streams = 1 << matrix.stream_bits;
    // The lines beyond whole pages keep the streams from competing for the same sets of a cache.
    matrix.stream_bytes = round_up(round_up(num_units, num_streams) / num_streams * unit_bytes(type), SMALL_PAGE) + 9 * CACHE_LINE;
    matrix.mapped_bytes = round_up(num_streams * matrix.stream_bytes + super_region_bytes(type, num_units), sysconf(_SC_PAGESIZE));
    return matrix;
}

static struct matrix *with_memory(struct matrix layout) {
    struct matrix *matrix = malloc(sizeof *matrix);
    if (!matrix) return NULL;
    *matrix = layout;
    matrix->panels = map_weights(matrix->mapped_bytes);
    if (matrix->panels) return matrix;
    free(matrix);
    return NULL;
}

struct matrix *pack_as_words(int type, const uint8_t *rows, int64_t num_inputs, int64_t num_outputs, int num_threads) {
    struct matrix layout = {WORDS, num_inputs, num_outputs, 1};
    layout.stream_bytes = word_matrix_bytes(&layout);
    layout.mapped_bytes = round_up(layout.stream_bytes, sysconf(_SC_PAGESIZE));
    struct matrix *matrix = with_memory(layout);
    if (!matrix) return NULL;
    FORBID(matrix->panels + layout.stream_bytes, layout.mapped_bytes - layout.stream_bytes);
#pragma omp parallel for num_threads(num_threads) schedule(static)
    for (int64_t output = 0; output < num_outputs; output++) pack_words(type, rows + output * num_inputs * sizeof(uint16_t), matrix, output);
    return matrix;
}

struct matrix *sdcpd_pack(int type, const uint8_t *rows, int64_t num_inputs, int64_t num_outputs,
                          int64_t num_experts, int num_threads) {
    const size_t row_bytes = num_inputs * format_of(type).stored_bytes / BLOCK / (has_super_scale(type) ? SUPER_BLOCKS : 1);
    struct matrix *matrix = with_memory(lay_out_matrix(type, num_inputs, num_outputs, num_experts));
    if (!matrix) return NULL;
    const int64_t num_units = first_unit_of(matrix, num_experts, 0);
    FORBID(matrix->panels, matrix->mapped_bytes);
    for (int64_t unit = 0; unit < num_units; unit++) ALLOW(unit_at(type, matrix, unit), unit_bytes(type));
    ALLOW(super_scales_at(type, matrix, 0, 0), super_region_bytes(type, num_units));

#pragma omp parallel for num_threads(num_threads) schedule(static)
    for (int64_t index = 0; index < num_experts * num_outputs; index++) {
        const uint8_t *row = rows + index * row_bytes;
        switch (type) {
#define CASE(T, ...) case T: pack_row(T, row, matrix, index / num_outputs, index % num_outputs); break;
            FOR_EACH_TYPE(CASE)
        }
    }
#if DOT_PAIRS_ROWS
#pragma omp parallel for num_threads(num_threads) schedule(static)
    for (int64_t unit = 0; unit < num_units; unit++) {
        switch (type) {
#define PAIR_OUTPUTS(T, ...) case T: if (!is_float(T)) pair_outputs(T, unit_at(T, matrix, unit)); break;
            FOR_EACH_TYPE(PAIR_OUTPUTS)
        }
    }
#endif
    return matrix;
}

void sdcpd_free_matrix(struct matrix *matrix) {
    ALLOW(matrix->panels, matrix->mapped_bytes);
    munmap(matrix->panels, matrix->mapped_bytes);
    free(matrix);
}
