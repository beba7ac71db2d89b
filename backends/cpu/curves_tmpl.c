/* Activations, and the recurrences that are built on them. */
#include <math.h>

#include "curves.h"

SIMD vfloat curve_of(Activation activation, vfloat x, Curve c) {
    switch (activation) {
    case ACT_SILU: return times_sigmoid(x, x);
    case ACT_GELU_TANH: return gelu_tanh(x);
    case ACT_GELU: return gelu(x);
    case ACT_SIGMOID: return times_sigmoid(splat(1), x);
    case ACT_SOFTPLUS: return softplus(x);
    case ACT_TANH: return c.limit * tanh_of(x / c.limit);
    case ACT_XIELU: return xielu(x, c);
    case ACT_CLAMPED_SILU:
        return times_sigmoid(at_most(x, c.limit), c.linear * at_most(x, c.limit));
    case ACT_RELU: return choose(x < 0, splat(0), x);
    case ACT_RELU_SQUARED: return choose(x < 0, splat(0), x * x);
    default: return x;
    }
}

SIMD void activate_as(Activation activation, float *x, const float *times, size_t n, Curve c) {
    for (size_t i = 0; i < n; i += LANES) {
        vfloat y = curve_of(activation, load(x + i), c);
        if (activation == ACT_CLAMPED_SILU)
            y *= 1 - at_most(-at_most(load(times + i), c.limit), c.limit);
        else if (times)
            y *= load(times + i);
        store(x + i, y);
    }
}

static void activate(float *x, const float *times, size_t n, Activation activation, Curve c) {
    if (activation == ACT_NONE && !times) return;
    UNROLLED for (int a = 0; a < N_ACTIVATIONS; a++) {
        if (a == (int)activation) activate_as(a, x, times, n, c);
    }
}

static void softmax(float *x, int n) {
    const int padded = ROUND_UP(n, SPAN);
    for (int i = n; i < padded; i++) x[i] = -INFINITY;
    const float scale = 1 / exponentiate(x, (Range){0, padded}).sum;
    for (int i = 0; i < n; i++) x[i] *= scale;
}

enum { SPAN_VECTORS = SPAN / LANES, TOGETHER = MIN(SPAN_VECTORS, 4) };

static void scan(float *out, float *state, const ScanToken *t) {
    for (int i = 0; i < SPAN; i += LANES) {
        const vfloat x = load(t->x + i), step = load(t->step + i), push = step * x;
        vfloat y = load(t->d + i) * x;
        for (int n = 0; n < t->size; n++) {
            float *at = state + n * SPAN + i;
            const vfloat kept = exp_negative(step * load(t->a + n * SPAN + i));
            const vfloat h = fused(load(at), kept, push * t->b[n]);
            store(at, h);
            y = fused(h, splat(t->c[n]), y);
        }
        store(out + i, y);
    }
}

static void ssd_rates(float *steps, float *a, int n, float min_step, float max_step) {
    for (int i = 0; i < n; i += LANES) {
        vfloat step = at_most(softplus(load(steps + i)), max_step);
        step = choose(step < min_step, splat(min_step), step);
        store(steps + i, step);
        store(a + i, exp_negative(step * load(a + i)));
    }
}

static void ssd(float *out, float *state, const SsdToken *t) {
    const float *b = t->b, *c = t->c;
    const int size = t->size;
    for (int i = 0; i < SPAN; i += TOGETHER * LANES) {
        vfloat push[TOGETHER], decay[TOGETHER], y[TOGETHER] = {0};
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            push[v] = load(t->push + i + v * LANES);
            decay[v] = load(t->decay + i + v * LANES);
        }
        for (int n = 0; n < size; n++) {
            const vfloat along = splat(b[n]), asked = splat(c[n]);
            UNROLLED for (int v = 0; v < TOGETHER; v++) {
                float *at = state + n * SPAN + i + v * LANES;
                const vfloat h = fused(load(at), decay[v], push[v] * along);
                store(at, h);
                y[v] = fused(h, asked, y[v]);
            }
        }
        UNROLLED for (int v = 0; v < TOGETHER; v++) store(out + i + v * LANES, y[v]);
    }
}

typedef struct DeltaFactors {
    float decay, rate, key_scale, query_scale;
} DeltaFactors;

/* Some columns of the state, which are read twice while they are in the nearest cache. M k is
 * summed over even and odd rows apart, so that the additions do not wait for each other. */
SIMD void delta_columns(float *out, float *state, const float *value, const DeltaToken *t,
                        DeltaFactors f) {
    vfloat even[TOGETHER] = {0}, odd[TOGETHER] = {0}, change[TOGETHER], y[TOGETHER] = {0};
    const float *key = t->key, *query = t->query;
    const int size = t->size;
    for (int k = 0; k < size; k += 2) {
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            even[v] = fused(load(state + k * SPAN + v * LANES), splat(key[k]), even[v]);
        }
        if (k + 1 == size) break;
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            odd[v] = fused(load(state + (k + 1) * SPAN + v * LANES), splat(key[k + 1]), odd[v]);
        }
    }
    UNROLLED for (int v = 0; v < TOGETHER; v++) {
        const vfloat recalled = (even[v] + odd[v]) * (f.decay * f.key_scale);
        change[v] = (load(value + v * LANES) - recalled) * (f.rate * f.key_scale);
    }
    for (int k = 0; k < size; k++) {
        const vfloat along = splat(key[k]), asked = splat(query[k]);
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            float *at = state + k * SPAN + v * LANES;
            const vfloat m = fused(along, change[v], load(at) * f.decay);
            store(at, m);
            y[v] = fused(m, asked, y[v]);
        }
    }
    UNROLLED for (int v = 0; v < TOGETHER; v++) store(out + v * LANES, y[v] * f.query_scale);
}

static void delta(float *out, float *state, const DeltaToken *t) {
    const DeltaFactors f = {
        .decay = exp_negative(t->a * softplus(splat(t->alpha)))[0],
        .rate = times_sigmoid(splat(1), splat(t->beta))[0],
        .key_scale = 1 / sqrtf(row_sum(t->key, t->size, 0, true) + t->epsilon),
        .query_scale =
            1 / sqrtf((row_sum(t->query, t->size, 0, true) + t->epsilon) * (float)t->size),
    };
    for (int i = 0; i < ROUND_UP(t->size, SPAN); i += TOGETHER * LANES)
        delta_columns(out + i, state + i / SPAN * t->size * SPAN + i % SPAN, t->value + i, t, f);
}

void FOR_ISA(qn_cpu_curves)(Kernels *k) {
    k->activate = activate;
    k->softmax = softmax;
    k->scan = scan;
    k->ssd = ssd;
    k->ssd_rates = ssd_rates;
    k->delta = delta;
}
