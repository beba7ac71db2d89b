/* Which cases there are. Checked sizes sit on both sides of every tile, strip, page and segment. */
#include <stdio.h>

#include "ops/case.h"

const char *const op_names[N_OP_KINDS + 1] = {
    [OP_EMBED] = "embed",
    [OP_LINEAR] = "linear",
    [OP_ROPE_STORE] = "rope_store",
    [OP_ATTEND] = "attend",
};

#define EMBED .kind = OP_EMBED
#define LINEAR .kind = OP_LINEAR, .n_parts
#define STORE .kind = OP_ROPE_STORE, .heads
#define ATTEND .kind = OP_ATTEND, .heads

/* Columns are rounded up to whole blocks of each type. */
static const Case checked[] = {
    {EMBED, .rows = 5, .cols = 100},
    {EMBED, .rows = 70, .cols = 800, .residual = true},

    {LINEAR = 1, .rows = 1, .cols = 1, .outputs = 1},
    {LINEAR = 1, .rows = 1, .cols = 1100, .outputs = 257},
    {LINEAR = 1, .rows = 2, .cols = 288, .outputs = 31, .bias = true},
    {LINEAR = 2, .rows = 3, .cols = 520, .outputs = 33, .mixed = true, .norm = RMS_NORM},
    {LINEAR = 1, .rows = 4, .cols = 768, .outputs = 64, .residual = true},
    {LINEAR = 3, .rows = 5, .cols = 100, .outputs = 17, .mixed = true, .bias = true},
    {LINEAR = 2, .rows = 10, .cols = 1030, .outputs = 70, .gated = true, .activation = ACT_SILU},
    {LINEAR = 1, .rows = 35, .cols = 545, .outputs = 100, .norm = LAYER_NORM, .bias = true,
     .activation = ACT_GELU_TANH, .residual = true},
    {LINEAR = 2, .rows = 517, .cols = 64, .outputs = 40, .gated = true, .activation = ACT_SILU},

    {STORE = {1, 1, 2}, .rows = 1, .pairs = 1},
    {STORE = {6, 2, 64}, .rows = 37, .pairs = 32, .adjacent = true, .history = 30},
    {STORE = {4, 4, 80}, .rows = 9, .pairs = 10, .norm = RMS_NORM, .sequences = 3},
    {STORE = {2, 1, 100}, .rows = 3, .pairs = 50, .norm = LAYER_NORM, .history = 255},

    {ATTEND = {1, 1, 2}, .rows = 1},
    {ATTEND = {2, 2, 32}, .rows = 1, .history = 256},
    {ATTEND = {8, 2, 64}, .rows = 1, .history = 530, .pairs = 32},
    {ATTEND = {3, 1, 80}, .rows = 4, .history = 254, .pairs = 20},
    {ATTEND = {5, 1, 128}, .rows = 7, .history = 63, .sequences = 7},
    {ATTEND = {7, 1, 16}, .rows = 270},
    {ATTEND = {2, 2, 100}, .rows = 40, .history = 300, .window = 70},
    {ATTEND = {2, 1, 34}, .rows = 60, .history = 230, .window = 3},
    {ATTEND = {71, 1, 8}, .rows = 3, .history = 260},
    {ATTEND = {2, 1, 512}, .rows = 11, .history = 20, .sequences = 2},
};

/* Few rows are timed on more data than a cache holds, as they would meet it in a model. */
static const Case timed[] = {
    {EMBED, .rows = 512, .cols = 4096},
    {LINEAR = 1, .rows = 1, .cols = 4096, .outputs = 1 << 17},
    {LINEAR = 1, .rows = 4, .cols = 4096, .outputs = 1 << 17},
    {LINEAR = 1, .rows = 16, .cols = 4096, .outputs = 1 << 16},
    {LINEAR = 1, .rows = 512, .cols = 4096, .outputs = 4096},
    {STORE = {32, 8, 128}, .rows = 512, .pairs = 64},
    {ATTEND = {32, 8, 64}, .rows = 32, .history = 4095, .sequences = 32},
    {ATTEND = {16, 8, 128}, .rows = 32, .history = 2047, .sequences = 32},
    {ATTEND = {32, 8, 64}, .rows = 512, .history = 2048},
};

static bool takes(OpKind kind, const WeightType *type) {
    if (kind == OP_EMBED || kind == OP_LINEAR) return multiplies(type);
    return type->id == TYPE_F32 || type->id == TYPE_F16 || type->id == TYPE_Q8_0;
}

bool for_each_case(bool is_timed, bool (*visit)(const Case *c)) {
    const Case *list = is_timed ? timed : checked;
    const size_t count = is_timed ? COUNT(timed) : COUNT(checked);
    for (OpKind kind = 0; kind < N_OP_KINDS; kind++)
        for (int id = 0; id < N_TYPE_IDS; id++)
            for (size_t i = 0; qn_type(id) && takes(kind, qn_type(id)) && i < count; i++) {
                Case c = list[i];
                c.type = qn_type(id);
                c.cols = ROUND_UP(c.cols, c.type->block_values);
                c.sequences = MAX(c.sequences, 1);
                if (c.kind == kind && !visit(&c)) return false;
            }
    return true;
}

void case_describe(const Case *c, char *text, size_t size) {
    static const char *const norms[] = {"", " rms-norm", " layer-norm"};
    static const char *const activations[] = {"", " silu", " gelu"};
    if (c->kind == OP_EMBED)
        snprintf(text, size, "rows=%d cols=%d%s", c->rows, c->cols,
                 c->residual ? " positions" : "");
    else if (c->kind == OP_LINEAR)
        snprintf(text, size, "rows=%d cols=%d outputs=%dx%d%s%s%s%s%s%s", c->rows, c->cols,
                 c->n_parts, c->outputs, c->mixed ? " mixed" : "", norms[c->norm],
                 c->bias ? " bias" : "", activations[c->activation], c->gated ? " gated" : "",
                 c->residual ? " residual" : "");
    else
        snprintf(text, size, "rows=%d heads=%d/%dx%d history=%dx%d window=%d%s", c->rows,
                 c->heads.n_query, c->heads.n_kv, c->heads.size, c->sequences, c->history,
                 c->window, norms[c->norm]);
}
