/* One token's step of a wkv op's head. */
#include "curves.h"

enum { TOGETHER = MIN(SPAN / LANES, 4) };

/* For each row of the state. */
typedef struct Factors {
    float decay[MAX_HEAD_SIZE], key[MAX_HEAD_SIZE];
    float removed[MAX_HEAD_SIZE], erased[MAX_HEAD_SIZE]; /* RWKV-7's u, and -a * u */
} Factors;

/* -e^w, which from w = 5 on gives a decay of 0 anyway. */
SIMD vfloat minus_exp(vfloat w) {
    const vfloat e = exp_negative(minus_abs(at_most(w, 5)));
    return -choose(w < 0, e, 1 / e);
}

SIMD void find_factors(WkvRule rule, Factors *f, const WkvToken *t) {
    const float root = 0.60653066f; /* of 1 / e */
    const int padded = ROUND_UP(t->size, SPAN);
    for (int i = 0; i < padded; i += LANES) {
        const vfloat w = load(t->w + i);
        vfloat k = load(t->k + i);
        vfloat log_decay = rule == WKV_7 ? times_sigmoid(splat(-root), w) : minus_exp(w);
        if (rule == WKV_GATED) {
            log_decay = -at_most(-log_decay, 5);
            k *= -expm1_negative(log_decay);
        } else if (rule == WKV_7) {
            store(f->removed + i, k * load(t->k_k + i));
            k *= fused(load(t->a + i) - 1, load(t->k_a + i), splat(1));
        }
        store(f->decay + i, exp_negative(log_decay));
        store(f->key + i, k);
    }
    if (rule != WKV_7) return;
    const float length = sqrtf(row_sum(f->removed, padded, 0, true));
    const float scale = 1 / MAX(length, 1e-12f);
    for (int i = 0; i < padded; i += LANES) {
        const vfloat u = load(f->removed + i) * scale;
        store(f->removed + i, u);
        store(f->erased + i, -u * load(t->a + i));
    }
}

/* Some columns of the state, which stay in the nearest cache. The decay is fused with the new
 * product, since what it leaves on its own may be subnormal. */
SIMD void step_columns(WkvRule rule, float *out, float *state, const float *values,
                       const WkvToken *t, const Factors *f) {
    vfloat value[TOGETHER], recalled[TOGETHER] = {0}, y[TOGETHER] = {0};
    const float *r = t->r;
    const int size = t->size;
    UNROLLED for (int v = 0; v < TOGETHER; v++) value[v] = load(values + v * LANES);
    for (int k = 0; rule == WKV_7 && k < size; k++) {
        const vfloat along = splat(f->removed[k]);
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            recalled[v] = fused(load(state + k * SPAN + v * LANES), along, recalled[v]);
        }
    }
    for (int k = 0; k < size; k++) {
        const vfloat decay = splat(f->decay[k]), key = splat(f->key[k]), asked = splat(r[k]);
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            float *at = state + k * SPAN + v * LANES;
            const vfloat old = load(at);
            vfloat s = fused(old, decay, key * value[v]);
            if (rule == WKV_7) s = fused(recalled[v], splat(f->erased[k]), s);
            store(at, s);
            y[v] = fused(rule == WKV_6 ? old : s, asked, y[v]);
        }
    }
    const float scale = rule == WKV_GATED ? 1 / sqrtf((float)size) : 1;
    UNROLLED for (int v = 0; v < TOGETHER; v++) store(out + v * LANES, y[v] * scale);
}

SIMD float step_by(WkvRule rule, float *out, float *state, const WkvToken *t) {
    const int padded = ROUND_UP(t->size, SPAN);
    Factors f;
    find_factors(rule, &f, t);
    for (int i = 0; i < padded; i += TOGETHER * LANES)
        step_columns(rule, out + i, state + i / SPAN * t->size * SPAN + i % SPAN, t->v + i, t, &f);
    if (rule == WKV_GATED) return 0;
    for (int i = 0; i < padded; i += LANES)
        store(f.key + i, load(f.key + i) * load(t->r + i) * load(t->bonus + i));
    return row_sum(f.key, padded, 0, false);
}

static float wkv(float *out, float *state, const WkvToken *t) {
    switch (t->rule) {
    case WKV_6: return step_by(WKV_6, out, state, t);
    case WKV_7: return step_by(WKV_7, out, state, t);
    default: return step_by(WKV_GATED, out, state, t);
    }
}

void FOR_ISA(qn_cpu_wkv)(Kernels *k) {
    k->wkv = wkv;
}
