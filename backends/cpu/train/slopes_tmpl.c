/* Activations and softmaxes, with their derivatives. */
#include "../curves.h"
#include "train.h"

typedef struct Point {
    vfloat value, slope;
} Point;

/* x * sigmoid(t), where `rate` is the slope of t. The slope of the sigmoid is e / (1 + e)^2, which
 * does not cancel as s * (1 - s) would. */
SIMD Point gated(vfloat x, vfloat t, vfloat rate) {
    const vfloat e = exp_negative(minus_abs(t)), larger = 1 / (e + 1), smaller = e * larger;
    return (Point){times_sigmoid(x, t),
                   fused(x * (smaller * larger), rate, choose(t < 0, smaller, larger))};
}

SIMD Point gelu_tanh_point(vfloat x) {
    const float root = 1.5957691216f, cubic = 0.044715f * root; /* as in gelu_tanh() */
    return gated(x, x * fused(x * x, splat(cubic), splat(root)),
                 fused(x * x, splat(3 * cubic), splat(root)));
}

/* The slope is the normal distribution function, plus x times its density. */
SIMD Point gelu_point(vfloat x) {
    const vfloat y = gelu(x), below = choose(minus_abs(x) > -1e-10f, splat(0.5f), y / x);
    return (Point){y, fused(x * 0.39894228f, exp_negative(-0.5f * x * x), below)};
}

SIMD Point xielu_point(vfloat x, Curve c) {
    const vfloat grown = choose(x > MIN(c.limit, 0), splat(-1), expm1_negative(at_most(x, 0)));
    return (Point){xielu(x, c), c.linear + choose(x > 0, 2 * c.above * x, c.below * grown)};
}

SIMD Point point_of(Activation activation, vfloat x, Curve c) {
    const vfloat zero = splat(0), one = splat(1);
    switch (activation) {
    case ACT_SILU: return gated(x, x, one);
    case ACT_GELU_TANH: return gelu_tanh_point(x);
    case ACT_GELU: return gelu_point(x);
    case ACT_SIGMOID: {
        const vfloat y = times_sigmoid(one, x);
        return (Point){y, y * times_sigmoid(one, -x)};
    }
    case ACT_SOFTPLUS: return (Point){softplus(x), times_sigmoid(one, x)};
    case ACT_TANH: {
        const vfloat t = tanh_of(x / c.limit);
        return (Point){c.limit * t, fused(-t, t, one)};
    }
    case ACT_XIELU: return xielu_point(x, c);
    case ACT_CLAMPED_SILU: {
        const vfloat cut = at_most(x, c.limit);
        const Point p = gated(cut, c.linear * cut, splat(c.linear));
        return (Point){p.value, choose(x > c.limit, zero, p.slope)};
    }
    case ACT_RELU: return (Point){choose(x < 0, zero, x), choose(x > 0, one, zero)};
    case ACT_RELU_SQUARED: return (Point){choose(x < 0, zero, x * x), choose(x < 0, zero, x + x)};
    default: return (Point){x, one};
    }
}

static void activate_vectors(float *out, float *slopes, const float *x, int n,
                             Activation activation, Curve c) {
    UNROLLED for (int a = 0; a < N_ACTIVATIONS; a++) {
        for (int i = 0; a == (int)activation && i < n; i += LANES) {
            const Point p = point_of(a, load(x + i), c);
            store(out + i, p.value);
            if (slopes) store(slopes + i, p.slope);
        }
    }
}

static void activate(float *out, float *slopes, const float *x, int n, Activation activation,
                     Curve c) {
    const int whole = n / LANES * LANES;
    const size_t left = (n - whole) * sizeof(float);
    activate_vectors(out, slopes, x, whole, activation, c);
    if (!left) return;
    float last[LANES] = {0}, last_slopes[LANES];
    memcpy(last, x + whole, left);
    activate_vectors(last, last_slopes, last, LANES, activation, c);
    memcpy(out + whole, last, left);
    if (slopes) memcpy(slopes + whole, last_slopes, left);
}

SIMD void exp_into(PartialSums *s, float *x, float shift) {
    UNROLLED for (int v = 0; v < SUM_LANES / LANES; v++) {
        const vfloat e = exp_negative(load(x + v * LANES) - shift);
        store(x + v * LANES, e);
        s->vectors[v] += e;
    }
}

static float exp_row(float *x, int n, float shift) {
    PartialSums s = {0};
    const int whole = n / SUM_LANES * SUM_LANES;
    for (int i = 0; i < whole; i += SUM_LANES) exp_into(&s, x + i, shift);
    float last[SUM_LANES];
    for (int i = 0; i < SUM_LANES; i++) last[i] = whole + i < n ? x[whole + i] : -INFINITY;
    exp_into(&s, last, shift);
    memcpy(x + whole, last, (n - whole) * sizeof(float));
    return sum_of(s);
}

/* Whether some query does not see some key. */
SIMD bool has_edge(const Scores *s) {
    return s->first_key + s->n_keys > 1 || (s->window && SPAN - 1 - s->first_key >= s->window);
}

SIMD vfloat masked(const Scores *s, vfloat scores, int key, int query) {
    static const int32_t lanes[MAX_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    /* A key after its query wraps round to be the furthest. */
    const vword distance = (vword)load(lanes) + (uint32_t)(query - s->first_key - key);
    const uint32_t reach = s->window ? s->window : INT32_MAX;
    return choose(distance < reach, scores, splat(-INFINITY));
}

enum { QUERY_VECTORS = SPAN / LANES };

static void weigh(const Scores *given, RunningSoftmax *softmax, float *out, int size) {
    const Scores s = *given;
    float *const end = s.scores + s.n_keys * SPAN;
    for (float *at = s.scores; s.limit && at < end; at += LANES)
        store(at, s.limit * tanh_of(load(at) / s.limit));
    const bool edge = has_edge(&s);
    for (int i = 0; edge && i < s.n_keys * SPAN; i += LANES)
        store(s.scores + i, masked(&s, load(s.scores + i), i / SPAN, i % SPAN));

    vfloat max[QUERY_VECTORS], sum[QUERY_VECTORS] = {0};
    memcpy(max, softmax->max, sizeof(max));
    for (const float *at = s.scores; at < end; at += SPAN) {
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) max[v] =
            maximum(load(at + v * LANES), max[v]);
    }
    for (float *at = s.scores; at < end; at += SPAN) {
        UNROLLED for (int v = 0; v < QUERY_VECTORS; v++) {
            const vfloat weight = exp_negative(load(at + v * LANES) - max[v]);
            store(at + v * LANES, weight);
            sum[v] += weight;
        }
    }
    for (int v = 0, q = 0; v < QUERY_VECTORS; v++, q += LANES) {
        const vfloat kept = exp_negative(load(softmax->max + q) - max[v]);
        store(softmax->max + q, max[v]);
        store(softmax->sum + q, fused(load(softmax->sum + q), kept, sum[v]));
        for (int i = 0; i < size; i++) store(out + i * SPAN + q, load(out + i * SPAN + q) * kept);
    }
}

static void weigh_backward(const Scores *given, float *gradients, const float *log_sums,
                           const float *means) {
    const Scores s = *given;
    const bool edge = has_edge(&s);
    for (int q = 0; q < SPAN; q += LANES) {
        const vfloat log_sum = load(log_sums + q), mean = load(means + q);
        for (int key = 0; key < s.n_keys; key++) {
            const int at = key * SPAN + q;
            vfloat score = load(s.scores + at), gradient = load(gradients + at) - mean;
            if (s.limit) {
                const vfloat t = tanh_of(score / s.limit);
                score = s.limit * t;
                gradient *= fused(-t, t, splat(1));
            }
            if (edge) score = masked(&s, score, key, q);
            const vfloat probability = exp_negative(score - log_sum);
            store(s.scores + at, probability);
            store(gradients + at, probability * gradient);
        }
    }
}

void FOR_ISA(qn_cpu_slopes)(TrainKernels *k) {
    k->activate = activate;
    k->exp = exp_row;
    k->weigh = weigh;
    k->weigh_backward = weigh_backward;
}
