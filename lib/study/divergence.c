/* Softmax and KL divergence in vector code, with an exponential of our own so that no libm changes
 * a bit. */
#include "study/divergence.h"

#include <math.h>

#include "base/math.h"
#include "quant/lanes.h"

/* Floats sum this many values, and a double sums those sums. */
enum { RUN = 16 * LANES };

/* Where e^x stops being a normal float. Nothing below it counts for anything. */
#define LOWEST (-87.0f)

/* For x up to 0, within two units in the last place. A NaN stays one. */
static ALWAYS_INLINE Floats exponential(Floats x) {
    x = greater(splat(LOWEST), x);
    const Floats shifted = x * (float)M_LOG2E + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Floats r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, r2 = r * r;
    const Floats high = (1 / 24.0f + r * (1 / 120.0f)) + r2 * (1 / 720.0f + r * (1 / 5040.0f));
    const Floats sum = 1 + (r + r2 * ((0.5f + r * (1 / 6.0f)) + r2 * high));
    return sum * (Floats)(((Bits)shifted + 127) << 23);
}

/* Lanes past the end of the row hold minus infinity. */
static ALWAYS_INLINE Floats load(const Softmax *s, int32_t first) {
    Floats x = splat(-INFINITY);
    if (first + LANES <= s->size)
        memcpy(&x, s->logits + first, sizeof(x));
    else
        memcpy(&x, s->logits + first, (s->size - first) * sizeof(float));
    return x;
}

static ALWAYS_INLINE double sum_lanes(Floats x) {
    double sum = 0;
    for (int l = 0; l < LANES; l++) sum += x[l];
    return sum;
}

static int32_t find_top(const Softmax *s) {
    float best = -INFINITY;
    int32_t top = 0;
    for (int32_t first = 0; first < s->size; first += RUN) {
        Floats most = splat(best);
        for (int32_t i = first; i < MIN(first + RUN, s->size); i += LANES)
            most = greater(load(s, i), most);
        if (greatest_lane(most) == best) continue;
        best = greatest_lane(most);
        top = first;
        while (s->logits[top] != best) top++;
    }
    return top;
}

Softmax qn_softmax(const float *logits, int32_t size) {
    Softmax s = {.logits = logits, .size = size};
    s.top = find_top(&s);
    const float most = logits[s.top];
    double total = 0;
    for (int32_t first = 0; first < size; first += RUN) {
        Floats sum = {0};
        for (int32_t i = first; i < MIN(first + RUN, size); i += LANES)
            sum += exponential(load(&s, i) - most);
        total += sum_lanes(sum);
    }
    s.norm = most + qn_log(total);
    return s;
}

/* Taking the top logit away first keeps the precision of the likely tokens. */
static ALWAYS_INLINE Floats load_log_probabilities(const Softmax *s, int32_t first) {
    const float most = s->logits[s->top];
    return (load(s, first) - most) - (float)(s->norm - most);
}

double qn_kl_divergence(const Softmax *base, const Softmax *tested, float cutoff) {
    cutoff = MAX(cutoff, LOWEST);
    double total = 0;
    for (int32_t first = 0; first < base->size; first += RUN) {
        Floats sum = {0};
        for (int32_t i = first; i < MIN(first + RUN, base->size); i += LANES) {
            const Floats p = load_log_probabilities(base, i), q = load_log_probabilities(tested, i);
            sum += choose(p > cutoff, exponential(p) * (p - q), splat(0));
        }
        total += sum_lanes(sum);
    }
    return isfinite(base->norm) ? total : NAN;
}

void qn_probabilities(const Softmax *s, float power, float *out) {
    for (int32_t i = 0; i < s->size; i += LANES) {
        const Floats p = load_log_probabilities(s, i);
        const Floats x = choose(p > KL_CUTOFF, exponential(p * power), splat(0));
        if (i + LANES <= s->size)
            memcpy(out + i, &x, sizeof(x));
        else
            memcpy(out + i, &x, (s->size - i) * sizeof(float));
    }
}
