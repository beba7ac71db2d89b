/* Choosing the factor by which each channel of the last norm shrinks. */
#include "study/calibrate/balance.h"

#include <math.h>
#include <stdlib.h>

#include "study/inputs.h"

/* Factors are tried in steps of this ratio. A column that would grow by less stays as it is. */
#define FACTOR_STEP 1.1
#define LEAST_FACTOR 1.5

/* Of a grown column, relative to a typical one. */
#define MOST_SPREAD 1.5

static bool is_private(const Graph *g, const Op *op, WeightId id) {
    if (!id) return true;
    const GgufTensor *tensor = g->weights[id].origin;
    if (!tensor || g->weights[id].constant || tensor->type->id != TYPE_F32) return false;
    for (const Op *other = g->ops; other < g->ops + g->n_ops; other++) {
        const Norm *norm = NULL;
        if (has_matrices(other))
            norm = &other->linear.norm;
        else if (other->kind == OP_NORM)
            norm = &other->norm.norm;
        if (other != op && norm && (norm->weight == id || norm->bias == id)) return false;
    }
    return true;
}

bool qn_can_balance(const Graph *g, const Op *op) {
    const Linear *l = &op->linear;
    return op->kind == OP_LINEAR && op->out == main_output(g) && g->kind == MODEL_DECODER &&
           linear_parts(l) == 1 && l->norm.weight && is_private(g, op, l->norm.weight) &&
           is_private(g, op, l->norm.bias);
}

double qn_row_energy(const float *rows, int n_rows, int cols) {
    double sum = 0;
    for (size_t i = 0; i < (size_t)n_rows * cols; i++) sum += (double)rows[i] * rows[i];
    return sum / n_rows;
}

/* The relative squared error of a product that one large channel rules: from the rounding of its
 * weight, and of the activations that share its 8-bit scale. */
static double product_noise(const WeightType *type) {
    const double bits = 8.0 * type->block_bytes / type->block_values;
    return 3 * exp2(-2 * bits) + input_block(type) / (12.0 * 127 * 127);
}

/* The factor s, up to `most`, with the least noise / s^2 + harm * (s - 1)^2. */
static float best_factor(double noise, double harm, double most) {
    double best = 1, least = noise;
    for (int step = 0; step < 64; step++) {
        const double s = LEAST_FACTOR * pow(FACTOR_STEP, step);
        const double cost = noise / (s * s) + harm * (s - 1) * (s - 1);
        if (s <= most && cost < least) {
            best = s;
            least = cost;
        }
    }
    return (float)best;
}

QuernStatus qn_balance_init(Balance *b, const Op *op, const Moments *m, const WeightType *type,
                            const float *sample, int n_rows, QuernError *err) {
    const size_t cols = m->cols;
    *b = (Balance){calloc(cols, sizeof(float)), calloc(cols, sizeof(float))};
    if (!b->factors || !b->centers) return FAIL_MEMORY(err);
    const double energy = qn_row_energy(sample, n_rows, m->cols), typical = energy / m->cols;
    const double scale = op->linear.scale != 0 ? op->linear.scale : 1;
    for (size_t j = 0; j < cols; j++) {
        double mean = 0, variance = 0;
        /* A curve on the logits would notice that they moved. */
        for (int i = 0; !op->linear.activation && i < n_rows; i++)
            mean += sample[i * cols + j] / n_rows;
        for (int i = 0; i < n_rows; i++) variance += pow(sample[i * cols + j] - mean, 2) / n_rows;

        /* Noise of variance v in the logits costs about v / 2. A table of tokens that is also this
         * matrix is harmed by the growth, and no column should become an outlier itself. */
        const double power = scale * scale * m->square[j * cols + j] / (double)m->n_rows;
        b->centers[j] = (float)mean;
        b->factors[j] =
            best_factor(0.5 * typical * product_noise(type) * power,
                        LOOKUP_COST * variance / energy, MOST_SPREAD * sqrt(typical / variance));
    }
    return QUERN_OK;
}

void qn_balance_free(Balance *b) {
    free(b->factors);
    free(b->centers);
    *b = (Balance){0};
}

void qn_balance_rows(const Balance *b, float *rows, int n_rows, int cols) {
    for (int i = 0; b->factors && i < n_rows; i++, rows += cols)
        for (int j = 0; j < cols; j++) rows[j] += (b->factors[j] - 1) * (rows[j] - b->centers[j]);
}
