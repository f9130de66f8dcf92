#include "rowwise.h"

#include "elementary.h"

#define SMALL_OP_FLOATS 4096

INLINE float float_param(const struct abi_tensor *op, int index) {
    float value;
    memcpy(&value, &op->params[index], sizeof value);
    return value;
}

INLINE int64_t count_rows(const struct abi_tensor *t) { return t->shape[1] * t->shape[2] * t->shape[3]; }

static bool has_float_rows(const struct abi_tensor *t) { return t->type == ABI_F32 && t->steps[0] == sizeof(float); }

// We take no YaRN. For a text, we take only whole vectors of plain or NeoX pairs from the start of a head.
static bool claims_rope(const struct abi_tensor *op, bool for_images) {
    const int mode = op->params[ABI_ROPE_MODE];
    if (float_param(op, ABI_ROPE_YARN_SHARE) != 0) return false;
    if (mode == ABI_ROPE_VISION) return for_images && op->params[ABI_ROPE_SECTIONS] > 0 && op->params[ABI_ROPE_SECTIONS + 1] > 0 &&
                                        op->params[ABI_ROPE_SECTIONS] + op->params[ABI_ROPE_SECTIONS + 1] == op->params[ABI_ROPE_DIMENSIONS];
    return (mode == ABI_ROPE_PLAIN || mode == ABI_ROPE_NEOX) &&
           (for_images || (op->params[ABI_ROPE_OFFSET] == 0 && op->params[ABI_ROPE_DIMENSIONS] % (2 * LENGTH_MULTIPLE) == 0));
}

bool claims_rowwise(const struct abi_tensor *op, bool for_images) {
    const struct abi_tensor *in = op->sources[0], *other = op->sources[1];
    if (!in || !has_float_rows(in) || (in->shape[0] % LENGTH_MULTIPLE && !for_images)) return false;
    const int kind = op->params[0];
    switch (op->op) {
    case ABI_OP_ADD:
    case ABI_OP_MUL:
        return has_float_rows(op) && other->type == ABI_F32 &&
               (other->shape[0] == 1 || (has_float_rows(other) && other->shape[0] == in->shape[0]));
    case ABI_OP_UNARY:
        return has_float_rows(op) && (kind == ABI_UNARY_TANH || kind == ABI_UNARY_SIGMOID || kind == ABI_UNARY_GELU || kind == ABI_UNARY_SILU);
    case ABI_OP_SCALE:
    case ABI_OP_RMS_NORM: return has_float_rows(op);
    case ABI_OP_NORM:
    case ABI_OP_CLAMP: return for_images && has_float_rows(op);
    case ABI_OP_ROPE: return has_float_rows(op) && claims_rope(op, for_images);
    case ABI_OP_GLU:
        return (kind == ABI_GLU_SWIGLU || kind == ABI_GLU_GEGLU || kind == ABI_GLU_SWIGLU_OAI) && other &&
               has_float_rows(op) && has_float_rows(other);
    case ABI_OP_SET_ROWS: // the writing of keys and values to the cache
        return op->type == ABI_F16 && op->steps[0] == 2 && in->shape[2] * in->shape[3] == 1 && other->type == ABI_I64;
    case ABI_OP_CPY: // the rounding of an image's, which have no cache
        return for_images && op->type == ABI_F16 && op->steps[0] == 2 && !memcmp(op->shape, in->shape, sizeof op->shape);
    default: return false;
    }
}

bool continues_in_place(const struct abi_tensor *op, const struct abi_tensor *earlier) {
    const struct abi_tensor *other = op->sources[1];
    const bool is_of_two = op->op == ABI_OP_ADD || op->op == ABI_OP_MUL;
    if (!is_of_two && op->op != ABI_OP_UNARY && op->op != ABI_OP_CLAMP) return false;
    // Another row of that result might not be ready.
    if (is_of_two && owner_of(other) == owner_of(earlier)) return false;
    return op->sources[0] == earlier && op->data == earlier->data && !memcmp(op->steps, earlier->steps, sizeof op->steps);
}

bool is_small(const struct abi_tensor *op) {
    return op->sources[0]->shape[0] * count_rows(op->sources[0]) <= SMALL_OP_FLOATS;
}

// A row's place in the three outer dimensions of a tensor.
struct place {
    uint32_t index[3];
};

// Rows are numbered as they lie in memory, also where heads and tokens have changed places.
static struct place place_of(const struct abi_tensor *t, uint32_t row) {
    const uint32_t inner = t->shape[1], middle = t->shape[2];
    if (t->steps[1] > t->steps[2]) return (struct place){{row / middle % inner, row % middle, row / inner / middle}};
    return (struct place){{row % inner, row / inner % middle, row / inner / middle}};
}

// A source that has fewer rows than the result repeats them.
INLINE float *row_at(const struct abi_tensor *t, struct place place) {
    char *row = t->data;
    EACH(i, 3) {
        const uint32_t index = place.index[i], size = t->shape[i + 1];
        row += (index < size ? index : index % size) * t->steps[i + 1];
    }
    return (float *)row;
}

// Up to LANES floats, and then zeros.
INLINE vfloat load_some(const float *in, int64_t count) {
    vfloat x = {0};
    memcpy(&x, in, count * sizeof *in);
    return x;
}

// Runs `statement` for the `count` columns from each `i` on: whole vectors, and then what is left.
#define FOR_COLUMNS(columns, statement)                                                            \
    do {                                                                                           \
        int64_t i = (columns).start;                                                               \
        for (const int64_t count = LANES; i + count <= (columns).end; i += count) statement;       \
        const int64_t count = (columns).end - i;                                                   \
        if (count) statement;                                                                      \
    } while (0)
#define AT(row) load_some((row) + i, count)
#define WRITE(columns, out, value) FOR_COLUMNS(columns, ({ const vfloat y = (value); memcpy((out) + i, &y, count * sizeof(float)); }))

// The sum of a row's numbers, or of their squares.
INLINE double add_up(const float *in, int64_t length, bool squares) {
    vdouble sums[2 * SLICES] = {0};
    int64_t i = 0;
    for (; i + SUM_LANES <= length; i += SUM_LANES)
        EACH(part, 2 * SLICES) {
            const vdouble x = load_floats_wide(in + i + part * DOUBLES);
            sums[part] = squares ? multiply_add_wide(x, x, sums[part]) : sums[part] + x;
        }
    double total = 0;
    EACH(part, SLICES) EACH(lane, DOUBLES) total += sums[part][lane] + sums[SLICES + part][lane];
    for (; i < length; i++) total += squares ? (double)in[i] * in[i] : in[i];
    return total;
}

// A layer norm takes away the mean first, and an RMS norm does not.
static void normalise(const struct abi_tensor *op, const float *in, float *out) {
    const struct range all = {0, op->shape[0]};
    if (op->op == ABI_OP_NORM) {
        const float mean = add_up(in, all.end, false) / all.end;
        WRITE(all, out, AT(in) - mean);
        in = out;
    }
    const float factor = 1 / sqrt(add_up(in, all.end, true) / all.end + float_param(op, 0));
    WRITE(all, out, AT(in) * factor);
}

INLINE vfloat activate(int kind, vfloat x) {
    if (kind == ABI_UNARY_TANH) return hyperbolic_tangent(x);
    if (kind == ABI_UNARY_SIGMOID) return times_sigmoid(all_floats(1), x);
    return kind == ABI_UNARY_SILU ? times_sigmoid(x, x) : gelu(x);
}

INLINE vfloat gated(const struct abi_tensor *op, vfloat gate, vfloat x) {
    const int kind = op->params[0];
    if (kind != ABI_GLU_SWIGLU_OAI) return activate(kind == ABI_GLU_SWIGLU ? ABI_UNARY_SILU : ABI_UNARY_GELU, gate) * x;
    // gpt-oss has a steeper sigmoid, and limits both inputs.
    const vfloat lowest = all_floats(-float_param(op, 3)), limited = -larger(-gate, lowest);
    return times_sigmoid(limited, float_param(op, 2) * limited) * (1 - larger(-larger(x, lowest), lowest));
}

// For vision, ggml counts pairs. They are NeoX's, and those of the second section turn by a second position.
INLINE int rotated_size(const struct abi_tensor *rope) {
    return rope->params[ABI_ROPE_DIMENSIONS] * (rope->params[ABI_ROPE_MODE] == ABI_ROPE_VISION ? 2 : 1);
}

// For each position: a cosine for every rotated dimension, and then a sine, which has the sign with
// which the dimension takes in its partner.
size_t angles_bytes(const struct abi_tensor *rope) {
    return rope->shape[2] * 2 * rotated_size(rope) * sizeof(float);
}

bool have_same_angles(const struct abi_tensor *rope, const struct abi_tensor *other) {
    return rope->sources[1] == other->sources[1] && rope->sources[2] == other->sources[2] &&
           memcmp(rope->params, other->params, sizeof rope->params) == 0;
}

void find_angles(const struct thread *thread, const struct abi_tensor *rope, float *angles) {
    const float *divisors = rope->sources[2] ? rope->sources[2]->data : NULL;
    const int size = rotated_size(rope), mode = rope->params[ABI_ROPE_MODE];
    const bool is_neox = mode != ABI_ROPE_PLAIN;
    const int first_section = mode == ABI_ROPE_VISION ? rope->params[ABI_ROPE_SECTIONS] : size / 2;
    const double gain = float_param(rope, ABI_ROPE_GAIN), log_base = log_of(float_param(rope, ABI_ROPE_BASE));
    const struct range pairs = own_share(thread, size / 2);
    for (int64_t pair = pairs.start; pair < pairs.end; pair++) {
        const bool is_second = pair >= first_section;
        const int32_t *positions = (int32_t *)rope->sources[1]->data + is_second * rope->shape[2];
        const double frequency = exp_of(log_base * (-2.0 * (pair - is_second * first_section) / rope->params[ABI_ROPE_DIMENSIONS])) *
                                 float_param(rope, ABI_ROPE_SCALE) / (divisors ? divisors[pair] : 1);
        const int64_t first = is_neox ? pair : 2 * pair, second = first + (is_neox ? size / 2 : 1);
        for (int64_t token = 0; token < rope->shape[2]; token++) {
            float *cosines = angles + token * 2 * size, *sines = cosines + size;
            const struct turn turn = turn_by(positions[token] * frequency);
            cosines[first] = cosines[second] = gain * turn.cosine;
            sines[second] = gain * turn.sine;
            sines[first] = -sines[second];
        }
    }
}

static void rotate(const struct abi_tensor *rope, const float *in, float *out, const float *cosines) {
    const int size = rotated_size(rope), offset = rope->params[ABI_ROPE_OFFSET];
    const bool is_neox = rope->params[ABI_ROPE_MODE] != ABI_ROPE_PLAIN;
    const struct range before = {0, offset}, after = {offset + size, rope->shape[0]};
    WRITE(before, out, AT(in));
    WRITE(after, out, AT(in));
    // Both runs are read before either is written, since `out` may be `in`. Neither parts a plain pair.
    const int num_runs = is_neox ? 2 : 1, length = size / num_runs;
    FOR_COLUMNS(((struct range){0, length}), ({
        const vfloat x[2] = {AT(in + offset), AT(in + offset + size - length)};
        EACH(run, 2) if (run < num_runs) {
            const vfloat partners = is_neox ? x[1 - run] : swap_neighbours(x[run]);
            const vfloat y = multiply_add(x[run], AT(cosines + run * length), partners * AT(cosines + size + run * length));
            memcpy(out + offset + run * length + i, &y, count * sizeof(float));
        }
    }));
}

static void narrow(const float *in, uint16_t *out, struct range columns) {
    uint16_t halves[LANES];
    FOR_COLUMNS(columns, (store_halves(halves, AT(in)), memcpy(out + i, halves, count * sizeof *out)));
}

// An operation that needs a whole row at once is always given one.
static void run_on_row(const struct abi_tensor *op, struct place place, struct range columns, const float *angles) {
    const float *in = row_at(op->sources[0], place);
    if (op->op == ABI_OP_SET_ROWS) {
        const int64_t *cell = (int64_t *)((char *)op->sources[1]->data + place.index[0] * op->sources[1]->steps[0]);
        return narrow(in, (uint16_t *)((char *)op->data + *cell * op->steps[1]), columns);
    }
    float *out = row_at(op, place);
    if (op->op == ABI_OP_CPY) {
        narrow(in, (uint16_t *)out, columns);
    } else if (op->op == ABI_OP_RMS_NORM || op->op == ABI_OP_NORM) {
        normalise(op, in, out);
    } else if (op->op == ABI_OP_ROPE) {
        rotate(op, in, out, angles + place.index[1] * 2 * rotated_size(op));
    } else if (op->op == ABI_OP_SCALE) {
        const float factor = float_param(op, 0), offset = float_param(op, 1);
        WRITE(columns, out, AT(in) * factor + offset);
    } else if (op->op == ABI_OP_CLAMP) {
        const vfloat lowest = all_floats(float_param(op, 0)), highest = all_floats(float_param(op, 1));
        WRITE(columns, out, larger(lowest, -larger(-highest, -AT(in))));
    } else if (op->op == ABI_OP_UNARY) {
        WRITE(columns, out, activate(op->params[0], AT(in)));
    } else {
        const float *other = row_at(op->sources[1], place);
        const bool is_scalar = op->sources[1]->shape[0] == 1;
#define OTHER (is_scalar ? all_floats(*other) : AT(other))
        if (op->op == ABI_OP_ADD) WRITE(columns, out, AT(in) + OTHER);
        if (op->op == ABI_OP_MUL) WRITE(columns, out, AT(in) * OTHER);
        if (op->op == ABI_OP_GLU) WRITE(columns, out, gated(op, AT(in), OTHER));
    }
}

void run_rowwise(const struct thread *thread, const struct chain *chain, const float *angles) {
    const struct abi_tensor *first = chain->ops[0], *in = first->sources[0];
    const int64_t length = in->shape[0];
    const bool needs_whole_rows = first->op == ABI_OP_RMS_NORM || first->op == ABI_OP_NORM || first->op == ABI_OP_ROPE;
    const int64_t grain = needs_whole_rows || length % LENGTH_MULTIPLE ? length : LENGTH_MULTIPLE;
    const struct range share = own_share(thread, count_rows(in) * length / grain);
    const int64_t start = share.start * grain, end = share.end * grain;
    for (uint32_t row = start / length; start < end && row * length < end; row++) {
        const struct range columns = {start > row * length ? start - row * length : 0, min(length, end - row * length)};
        const struct place place = place_of(in, row);
        for (int i = 0; i < chain->length; i++) run_on_row(chain->ops[i], place, columns, angles);
    }
}
