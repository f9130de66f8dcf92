#include "rowwise.h"

#include "elementary.h"

#define SMALL_OP_FLOATS 4096

INLINE float float_param(const struct abi_tensor *op, int index) {
    float value;
    memcpy(&value, &op->params[index], sizeof value);
    return value;
}

INLINE int64_t count_rows(const struct abi_tensor *t) { return t->shape[1] * t->shape[2] * t->shape[3]; }

static bool has_float_rows(const struct abi_tensor *t) {
    return t->type == ABI_F32 && t->steps[0] == sizeof(float) && t->shape[0] % LENGTH_MULTIPLE == 0;
}

// We take plain or NeoX pairs from the start of a head, with no YaRN.
static bool claims_rope(const struct abi_tensor *op) {
    const int mode = op->params[ABI_ROPE_MODE];
    return (mode == ABI_ROPE_PLAIN || mode == ABI_ROPE_NEOX) && float_param(op, ABI_ROPE_YARN_SHARE) == 0 &&
           op->params[ABI_ROPE_OFFSET] == 0 && op->params[ABI_ROPE_DIMENSIONS] % (2 * LENGTH_MULTIPLE) == 0;
}

bool claims_rowwise(const struct abi_tensor *op) {
    const struct abi_tensor *in = op->sources[0], *other = op->sources[1];
    const int kind = op->params[0];
    switch (op->op) {
    case ABI_OP_ADD:
    case ABI_OP_MUL:
        return has_float_rows(op) && has_float_rows(in) && other->type == ABI_F32 &&
               (other->shape[0] == 1 || (has_float_rows(other) && other->shape[0] == in->shape[0]));
    case ABI_OP_UNARY:
        return has_float_rows(op) && has_float_rows(in) && (kind == ABI_UNARY_TANH || kind == ABI_UNARY_SIGMOID ||
                                                            kind == ABI_UNARY_GELU || kind == ABI_UNARY_SILU);
    case ABI_OP_SCALE:
    case ABI_OP_RMS_NORM: return has_float_rows(op) && has_float_rows(in);
    case ABI_OP_ROPE: return has_float_rows(op) && has_float_rows(in) && claims_rope(op);
    case ABI_OP_GLU:
        return (kind == ABI_GLU_SWIGLU || kind == ABI_GLU_GEGLU || kind == ABI_GLU_SWIGLU_OAI) && other &&
               has_float_rows(op) && has_float_rows(in) && has_float_rows(other);
    case ABI_OP_SET_ROWS: // the writing of keys and values to the cache
        return op->type == ABI_F16 && op->steps[0] == 2 && has_float_rows(in) && in->shape[2] * in->shape[3] == 1 &&
               other->type == ABI_I64;
    default: return false;
    }
}

bool is_small(const struct abi_tensor *op) {
    return op->sources[0]->shape[0] * count_rows(op->sources[0]) <= SMALL_OP_FLOATS;
}

// A row's place in the three outer dimensions of a tensor.
struct place {
    uint32_t index[3];
};

static struct place place_of(const struct abi_tensor *t, uint32_t row) {
    const uint32_t inner = t->shape[1], middle = t->shape[2];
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

static void normalise(const float *in, float *out, int64_t length, float epsilon) {
    vdouble squares[2 * SLICES] = {0};
    for (int64_t i = 0; i < length; i += SUM_LANES)
        EACH(part, 2 * SLICES) {
            const vdouble x = load_floats_wide(in + i + part * DOUBLES);
            squares[part] = multiply_add_wide(x, x, squares[part]);
        }
    double total = 0;
    EACH(part, SLICES) EACH(lane, DOUBLES) total += squares[part][lane] + squares[SLICES + part][lane];
    const float factor = 1 / sqrt(total / length + epsilon);
    for (int64_t i = 0; i < length; i += LANES) store_floats(out + i, load_floats(in + i) * factor);
}

// GELU is in its usual approximation, whose (1 + tanh(y)) / 2 is the sigmoid of 2y.
INLINE vfloat activate(int kind, vfloat x) {
    if (kind == ABI_UNARY_TANH) return hyperbolic_tangent(x);
    if (kind == ABI_UNARY_SIGMOID) return times_sigmoid(all_floats(1), x);
    return times_sigmoid(x, kind == ABI_UNARY_SILU ? x : 1.59576912f * x * (1 + 0.044715f * x * x));
}

INLINE vfloat gated(const struct abi_tensor *op, vfloat gate, vfloat x) {
    const int kind = op->params[0];
    if (kind != ABI_GLU_SWIGLU_OAI) return activate(kind == ABI_GLU_SWIGLU ? ABI_UNARY_SILU : ABI_UNARY_GELU, gate) * x;
    // gpt-oss has a steeper sigmoid, and limits both inputs.
    const vfloat lowest = all_floats(-float_param(op, 3)), limited = -larger(-gate, lowest);
    return times_sigmoid(limited, float_param(op, 2) * limited) * (1 - larger(-larger(x, lowest), lowest));
}

// For each position: a cosine for every rotated dimension, and then a sine, which has the sign with
// which the dimension takes in its partner.
size_t angles_bytes(const struct abi_tensor *rope) {
    return rope->shape[2] * 2 * rope->params[ABI_ROPE_DIMENSIONS] * sizeof(float);
}

bool have_same_angles(const struct abi_tensor *rope, const struct abi_tensor *other) {
    return rope->sources[1] == other->sources[1] && rope->sources[2] == other->sources[2] &&
           memcmp(rope->params, other->params, sizeof rope->params) == 0;
}

void find_angles(const struct thread *thread, const struct abi_tensor *rope, float *angles) {
    const int32_t *positions = rope->sources[1]->data;
    const float *divisors = rope->sources[2] ? rope->sources[2]->data : NULL;
    const int size = rope->params[ABI_ROPE_DIMENSIONS];
    const bool is_neox = rope->params[ABI_ROPE_MODE] == ABI_ROPE_NEOX;
    const double gain = float_param(rope, ABI_ROPE_GAIN), log_base = log_of(float_param(rope, ABI_ROPE_BASE));
    const struct range pairs = own_share(thread, size / 2);
    for (int64_t pair = pairs.start; pair < pairs.end; pair++) {
        const double frequency = exp_of(log_base * (-2.0 * pair / size)) *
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
    const int size = rope->params[ABI_ROPE_DIMENSIONS];
    const bool is_neox = rope->params[ABI_ROPE_MODE] == ABI_ROPE_NEOX;
    // Both halves are read before either is written, since `out` may be `in`.
    for (int i = 0; i < size / 2; i += LANES) {
        const vfloat x[2] = {load_floats(in + i), load_floats(in + i + size / 2)};
        EACH(half, 2) {
            const int at = i + half * size / 2;
            const vfloat partners = is_neox ? x[1 - half] : swap_neighbours(x[half]);
            store_floats(out + at, multiply_add(x[half], load_floats(cosines + at),
                                                partners * load_floats(cosines + size + at)));
        }
    }
    for (int64_t i = size; i < rope->shape[0]; i += LANES) store_floats(out + i, load_floats(in + i));
}

// An operation that needs a whole row at once is always given one.
static void run_on_row(const struct abi_tensor *op, struct place place, struct range columns, const float *angles) {
    const float *in = row_at(op->sources[0], place);
#define FOR_COLUMNS for (int64_t i = columns.start; i < columns.end; i += LANES)
    if (op->op == ABI_OP_SET_ROWS) {
        const int64_t *cell = (int64_t *)((char *)op->sources[1]->data + place.index[0] * op->sources[1]->steps[0]);
        uint16_t *out = (uint16_t *)((char *)op->data + *cell * op->steps[1]);
        FOR_COLUMNS store_halves(out + i, load_floats(in + i));
        return;
    }
    float *out = row_at(op, place);
    if (op->op == ABI_OP_RMS_NORM) {
        normalise(in, out, op->shape[0], float_param(op, 0));
    } else if (op->op == ABI_OP_ROPE) {
        rotate(op, in, out, angles + place.index[1] * 2 * op->params[ABI_ROPE_DIMENSIONS]);
    } else if (op->op == ABI_OP_SCALE) {
        const float factor = float_param(op, 0), offset = float_param(op, 1);
        FOR_COLUMNS store_floats(out + i, load_floats(in + i) * factor + offset);
    } else if (op->op == ABI_OP_UNARY) {
        FOR_COLUMNS store_floats(out + i, activate(op->params[0], load_floats(in + i)));
    } else {
        const float *other = row_at(op->sources[1], place);
        const bool is_scalar = op->sources[1]->shape[0] == 1;
#define OTHER (is_scalar ? all_floats(*other) : load_floats(other + i))
        if (op->op == ABI_OP_ADD) FOR_COLUMNS store_floats(out + i, load_floats(in + i) + OTHER);
        if (op->op == ABI_OP_MUL) FOR_COLUMNS store_floats(out + i, load_floats(in + i) * OTHER);
        if (op->op == ABI_OP_GLU) FOR_COLUMNS store_floats(out + i, gated(op, load_floats(in + i), OTHER));
    }
}

void run_rowwise(const struct thread *thread, const struct abi_tensor *op, const float *angles) {
    const struct abi_tensor *in = op->sources[0];
    const int64_t length = in->shape[0];
    const int64_t grain = op->op == ABI_OP_RMS_NORM || op->op == ABI_OP_ROPE ? length : LENGTH_MULTIPLE;
    const struct range share = own_share(thread, count_rows(in) * length / grain);
    const int64_t start = share.start * grain, end = share.end * grain;
    for (uint32_t row = start / length; start < end && row * length < end; row++) {
        const struct range columns = {start > row * length ? start - row * length : 0, min(length, end - row * length)};
        run_on_row(op, place_of(in, row), columns, angles);
    }
}
