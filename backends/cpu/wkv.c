/* The wkv op. A unit is a head. Its inputs and its tables are vectors of whole spans. */
#include "recur.h"

enum { R, K, V, W, A };
enum { BONUS, K_K, K_A, BONUS_SUM, N_TABLES }; /* the last is one number, from the latest step */

static size_t padded(const Op *op) {
    return ROUND_UP(op->wkv.heads.size, SPAN);
}

static size_t own_head(const Unit *u) {
    return (size_t)u->index * u->op->wkv.heads.size;
}

static size_t key_head(const Unit *u) {
    const Heads h = u->op->wkv.heads;
    return (size_t)(u->index / (h.n_query / h.n_kv)) * h.size;
}

static void begin(const Unit *u) {
    const Wkv *op = &u->op->wkv;
    const WeightId tables[] = {[BONUS] = op->bonus, [K_K] = op->k_k, [K_A] = op->k_a};
    for (size_t i = 0; i < COUNT(tables) && tables[i]; i++)
        copy_padded(u->tables + i * padded(u->op), vector_of(u->program, tables[i]) + own_head(u),
                    op->heads.size);
}

static void gather(const Unit *u, int row, float *input) {
    const Wkv *op = &u->op->wkv;
    const ValueId values[] = {[R] = op->r, [K] = op->k, [V] = op->v, [W] = op->w, [A] = op->a};
    for (size_t i = 0; i < COUNT(values) && values[i]; i++) {
        const size_t first = i == K || i == V ? key_head(u) : own_head(u);
        copy_padded(input + i * padded(u->op), row_of(u, values[i], row) + first, op->heads.size);
    }
}

static void step(const Unit *u, const float *input) {
    const size_t n = padded(u->op);
    const WkvToken token = {
        .rule = u->op->wkv.rule,
        .r = input + R * n,
        .k = input + K * n,
        .v = input + V * n,
        .w = input + W * n,
        .a = input + A * n,
        .bonus = u->tables + BONUS * n,
        .k_k = u->tables + K_K * n,
        .k_a = u->tables + K_A * n,
        .size = u->op->wkv.heads.size,
    };
    u->tables[BONUS_SUM * n] = u->program->kernels->wkv(u->output, u->state, &token);
}

static void add_bonus(const Unit *u, int row, float *restrict out) {
    const float *restrict v = row_of(u, u->op->wkv.v, row) + key_head(u);
    const float sum = u->tables[BONUS_SUM * padded(u->op)];
    for (int i = 0; i < u->op->wkv.heads.size; i++) out[i] += sum * v[i];
}

static void store(const Unit *u, int row) {
    const Wkv *op = &u->op->wkv;
    const int size = op->heads.size;
    float *restrict out = stored_row(u->program, u->op->out, row) + own_head(u);
    const float *restrict gate = row_of(u, op->gate, row) + own_head(u);
    if (op->rule == WKV_6) add_bonus(u, row, u->output);
    if (op->norm.weight) {
        NormArgs norm = norm_args(u->program, op->norm);
        norm.weight += own_head(u);
        if (norm.bias) norm.bias += own_head(u);
        u->program->kernels->norm(out, u->output, size, &norm);
    } else {
        memcpy(out, u->output, size * sizeof(float));
    }
    if (op->rule == WKV_7) add_bonus(u, row, out);
    for (int i = 0; i < size; i++) out[i] *= gate[i];
}

static void run(CpuProgram *p, const Op *op) {
    static const Rule rule = {begin, gather, step, store};
    qn_cpu_recur(p, op, &rule);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.thread = qn_cpu_recur_scratch(p, op, N_TABLES * padded(op))};
}

const CpuOp qn_cpu_wkv = {.scratch = scratch, .run = run};
