#include "train/optimizer.h"

#include <math.h>

#include "base/math.h"

double qn_euclidean_norm(const float *x, size_t count) {
    enum { LANES = 8 }; /* so that no addition waits for the one before */
    double sums[LANES] = {0}, sum = 0;
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++) sums[lane] += (double)x[i + lane] * x[i + lane];
    for (; i < count; i++) sum += (double)x[i] * x[i];
    for (size_t lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sqrt(sum);
}

static void adamw(Optimizer o, const Update *u, float clip) {
    const float shrink = (float)(1 - u->rate * o.weight_decay);
    const float step_size = (float)(u->rate / (1 - qn_pow(o.beta1, u->step)));
    const float correction = (float)sqrt(1 - qn_pow(o.beta2, u->step));
    float *means = u->moments, *squares = u->moments + u->count;
    for (size_t i = 0; i < u->count; i++) {
        const float g = clip * u->gradients[i];
        means[i] += (1 - o.beta1) * (g - means[i]);
        squares[i] = o.beta2 * squares[i] + (1 - o.beta2) * g * g;
        const float size = sqrtf(squares[i]) / correction + o.epsilon;
        u->values[i] = shrink * u->values[i] - step_size * (means[i] / size);
    }
}

static void sgd(Optimizer o, const Update *u, float clip) {
    const float rate = (float)u->rate;
    for (size_t i = 0; i < u->count; i++) {
        const float g = clip * u->gradients[i] + o.weight_decay * u->values[i];
        u->moments[i] = o.momentum * u->moments[i] + g;
        u->values[i] -= rate * u->moments[i];
    }
}

void qn_optimize(const Optimizer *o, const Update *update) {
    const double clip = o->max_norm ? fmin(o->max_norm / (update->gradient_norm + 1e-6), 1) : 1;
    (o->kind == OPTIMIZER_ADAMW ? adamw : sgd)(*o, update, (float)clip);
}

/* cos(pi x) for x from 0 to 1, by the series of the sine around the middle. */
static double cos_pi(double x) {
    const double angle = M_PI * (0.5 - x);
    double sum = 1;
    for (int k = 22; k > 0; k -= 2) sum = 1 - sum * angle * angle / (k * (k + 1));
    return angle * sum;
}

double qn_scheduled_rate(const RateSchedule *s, int32_t n_done) {
    if (n_done < s->n_warmup) return (double)s->peak * n_done / s->n_warmup;
    if (s->decay == DECAY_NONE) return s->peak;
    const double progress = (double)(n_done - s->n_warmup) / MAX(s->n_steps - s->n_warmup, 1);
    const double share = s->decay == DECAY_COSINE ? (1 + cos_pi(progress)) / 2 : 1 - progress;
    return s->least + share * ((double)s->peak - s->least);
}
