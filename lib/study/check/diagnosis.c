/* Says what is wrong with a tensor that has failed. The simplest cause that fits is named. */
#include <math.h>

#include "study/check/values.h"

/* The row of the same matrix of the checkpoint that a row of the file is nearest to, if it is near
 * enough to be that row; otherwise -1. */
static int64_t find_row(const Comparer *c, int64_t row, double limit) {
    const TensorPair *p = &c->pair;
    const int64_t cols = p->wanted->dims[0], base = row - row % p->rows;
    const float *found = qn_read_rows(c, 0, true, row, 1);
    double least = MIN(limit, 0.6);
    int64_t nearest = -1;
    for (int64_t start = 0; start < p->rows; start += c->band_rows) {
        const int64_t count = MIN(c->band_rows, p->rows - start);
        const float *wanted = qn_read_rows(c, 0, false, base + start, count);
        for (int64_t i = 0; i < count; i++) {
            const Sums s = qn_sum_up(wanted + i * cols, found, cols);
            if (!(s.error < least * s.energy)) continue;
            least = s.error / s.energy;
            nearest = base + start + i;
        }
    }
    return nearest == row ? -1 : nearest;
}

/* One number explains a fault if it accounts for most of the error that rounding does not. */
static bool is_shifted(const Sums *s, double count) {
    return s->shift * s->shift / count > 0.75 * s->error;
}

static bool is_only_scaled(const Sums *s, const TensorResult *r) {
    const double rest = s->error - s->along * s->along / s->energy;
    return is_scaled(r) && rest < MAX(s->error / 4, r->limit * r->scale * r->scale * s->energy);
}

void qn_diagnose(const Comparer *c, const Tally *t, const TensorResult *r, double count) {
    Check *check = c->check;
    const long long n_rows = (long long)count / c->pair.wanted->dims[0];
    const long long n_bad = t->n_bad_rows, row = t->first_bad_row;
    if (!isfinite(t->sums.error)) {
        qn_fault(check, r->name, "row %lld has values that are not finite", row);
        return;
    }
    if (is_shifted(&t->sums, count)) {
        qn_fault(check, r->name, "its values are the checkpoint's %s %.4g",
                 t->sums.shift < 0 ? "minus" : "plus", fabs(t->sums.shift / count));
        return;
    }
    if (is_only_scaled(&t->sums, r) && !t->n_misplaced) {
        qn_fault(check, r->name, "its values are the checkpoint's times %.4g", r->scale);
        return;
    }
    const long long source =
        n_bad ? find_row(c, row, qn_block_limit(&c->pair.limits, r->fresh_error, 1)) : -1;
    const Spot *spot = t->loss > 1 ? &t->lost : &t->misplaced;
    if (source >= 0)
        qn_fault(check, r->name,
                 "row %lld holds what belongs in row %lld; %lld of %lld rows differ", row, source,
                 n_bad, n_rows);
    else if (r->error > r->limit && r->type->unpack && (!n_bad || n_bad > 2) && r->error < 0.5)
        qn_fault(check, r->name,
                 "its error is %.2g, but rounding to %s loses %.2g and the limit is %.2g; was it "
                 "made from other weights, or from a quantized file?",
                 r->error, r->type->name, r->fresh_error, r->limit);
    else if (n_bad && t->loss > 1)
        qn_fault(check, r->name,
                 "%lld of %lld rows differ, first row %lld; value %lld of row %lld is %.4g, but "
                 "%.4g in the checkpoint",
                 n_bad, n_rows, row, (long long)spot->column, (long long)spot->row, spot->found,
                 spot->wanted);
    else if (n_bad)
        qn_fault(check, r->name,
                 "%lld of %lld rows differ, first row %lld; the worst error is %.2g, and %s allows "
                 "%.2g",
                 n_bad, n_rows, row, r->worst, r->type->name, r->worst_limit);
    else if (t->n_misplaced > 4)
        qn_fault(
            check, r->name,
            "%lld groups of values are no rounding of the checkpoint's, first in row %lld; was "
            "it made from other weights, or with error feedback (see --calibrated)?",
            (long long)t->n_misplaced, (long long)t->misplaced.row);
    else if (t->loss > 1 || t->n_misplaced)
        qn_fault(check, r->name, "value %lld of row %lld is %.4g, but %.4g in the checkpoint",
                 (long long)spot->column, (long long)spot->row, spot->found, spot->wanted);
    else
        qn_fault(check, r->name, "its error is %.2g, at %.4g times the scale; %s allows %.2g",
                 r->error, r->scale, r->type->name, r->limit);
}
