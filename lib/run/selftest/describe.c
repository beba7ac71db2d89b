/* A case in words, and its least cost. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "run/selftest/case.h"

static const char *const norms[] = {"", " rms-norm", " layer-norm"};
static const char *const scorings[] = {"softmax", "sigmoid", "softmax-chosen"};
static const char *const rules[] = {"rwkv6", "rwkv7", "gated"};
static const char *const poolings[] = {"mean", "first", "last"};
const char *const qn_case_activations[N_ACTIVATIONS] = {
    "",      " silu",  " gelu",         " exact-gelu", " sigmoid",     " softplus",
    " tanh", " xielu", " clamped-silu", " relu",       " squared-relu"};

#define APPEND(...) snprintf(text + strlen(text), size - strlen(text), __VA_ARGS__)
#define FLAG(flag, word) APPEND("%s", (flag) ? " " word : "")

void qn_case_describe(const Case *c, char *text, size_t size) {
    const Heads h = c->heads;
    snprintf(text, size, "rows=%d", c->rows);
    if (c->cols) APPEND(" cols=%d", c->cols);
    if (c->n_experts) APPEND(" experts=%d/%d", c->n_chosen, c->n_experts);
    if (c->n_heads) APPEND(" heads=%d", c->n_heads);
    if (c->n_parts) APPEND(" outputs=%dx%d", c->n_parts, c->outputs);
    if (h.size) APPEND(" heads=%d/%dx%d", h.n_query, h.n_kv, h.size);
    if (h.value_size) APPEND(" latent=%d", h.value_size);
    if (h.size || c->history) APPEND(" history=%dx%d", c->sequences, c->history);
    if (c->kind == OP_ROPE_STORE || c->kind == OP_ATTEND) APPEND(" window=%d", c->window);
    if (c->kind == OP_NORM) APPEND(" group=%d", c->outputs);
    if (c->kind == OP_GATHER || c->kind == OP_CLAMP) APPEND(" piece=%d", c->outputs);
    if (c->kind == OP_ROUTE) APPEND(" %s", scorings[c->scoring]);
    if (c->kind == OP_CONV) APPEND(" taps=%d", c->taps);
    if (c->kind == OP_SCAN || c->kind == OP_SSD) APPEND(" state=%d", c->outputs);
    if (c->kind == OP_WKV) APPEND(" %s", rules[c->rule]);
    if (c->kind == OP_POOL) APPEND(" %s", poolings[c->pooling]);
    FLAG(c->mixed, "mixed");
    APPEND("%s", norms[c->norm]);
    FLAG(c->bias, "bias");
    APPEND("%s", qn_case_activations[c->activation]);
    FLAG(c->gated, "gated");
    FLAG(c->times, "times");
    FLAG(c->combined, "combined");
    FLAG(c->long_rope, "long-rope");
    FLAG(c->axes == AXES_BY_TURNS, "axes-by-turns");
    FLAG(c->axes == AXES_BY_HALVES, "axes-by-halves");
    FLAG(c->sinks, "sinks");
    FLAG(c->bidirectional, "bidirectional");
    FLAG(c->joined, "joined");
    FLAG(c->outliers, "outliers");
    FLAG(c->fixed_point, "fixed-point");
    FLAG(c->bf16_inputs, "bf16-inputs");
    FLAG(c->rewound, "rewound");
    FLAG(c->copied, "copied");
    FLAG(c->whole, "whole");
    if (c->residual) APPEND(c->kind == OP_EMBED ? " positions" : " residual");
}

CaseCost qn_case_cost(const Case *c) {
    const Heads h = c->heads;
    const double rows = c->rows, own = rows / c->sequences, row_of_floats = rows * sizeof(float);
    const double outputs = (double)c->n_parts * c->outputs * MAX(c->n_heads, 1),
                 head_values = (double)h.n_query * h.size;
    const double matrix_bytes = outputs * (double)type_bytes(c->type, c->cols);
    switch (c->kind) {
    case OP_LINEAR: return (CaseCost){matrix_bytes, rows * outputs * c->cols};
    case OP_EXPERTS:
        return (CaseCost){matrix_bytes * MIN(c->n_experts, rows * c->n_chosen),
                          rows * c->n_chosen * outputs * c->cols};
    case OP_ROPE_STORE: return (CaseCost){row_of_floats * (h.n_query + 2 * h.n_kv) * h.size, 0};
    case OP_ATTEND:
        return (CaseCost){(c->history + own) * c->sequences * h.n_kv * (h.value_size ? 1 : 2) *
                              (double)type_bytes(c->type, h.size),
                          rows * (c->history + (own + 1) / 2) * h.n_query *
                              (h.size + (h.value_size ? h.value_size : h.size))};
    case OP_ROUTE: return (CaseCost){row_of_floats * c->n_experts, 0};
    case OP_CONV: return (CaseCost){row_of_floats * c->cols, rows * c->cols * c->taps};
    case OP_SCAN: return (CaseCost){3 * row_of_floats * c->cols, 2 * rows * c->cols * c->outputs};
    case OP_SSD:
        return (CaseCost){(c->sequences * c->outputs + 3 * rows) * head_values * sizeof(float),
                          2 * rows * head_values * c->outputs};
    case OP_DELTA:
        return (CaseCost){(c->sequences * h.size + rows) * head_values * sizeof(float),
                          3 * rows * head_values * h.size};
    case OP_WKV:
        return (CaseCost){(c->sequences * h.size + 5 * rows) * head_values * sizeof(float),
                          (c->rule == WKV_7 ? 4 : 2) * rows * head_values * h.size};
    case OP_POOL: return (CaseCost){row_of_floats * head_values, 0};
    case OP_EMBED:
    case OP_GATHER:
    case OP_CLAMP:
    case OP_NORM: return (CaseCost){row_of_floats * c->cols, 0};
    default: assert(!"a timed case needs a cost"); return (CaseCost){0};
    }
}
