/* Finding values that are out of order, or of the wrong sign, within their group. */
#include "study/check/order.h"

#include <math.h>

#include "quant/lanes.h"

enum { SIGN_RUN = 8 };

/* Converters may work a weight out in 16 bits, so two that are this close can change places. */
#define SLACK 0x1p-7f

/* Compares each value with the next n / 2, going round, which covers every pair. */
static ALWAYS_INLINE bool has_inversion(const float *wanted, const float *found, int n) {
    float w[2 * SPAN], f[2 * SPAN];
    for (int half = 0; half < 2; half++) {
        memcpy(w + half * n, wanted, n * sizeof(float));
        memcpy(f + half * n, found, n * sizeof(float));
    }
    Floats least = {0};
    for (int i = 0; i < n; i += LANES) {
        Floats own_w, own_f, other_w, other_f, own_least = {0};
        memcpy(&own_w, w + i, sizeof(Floats));
        memcpy(&own_f, f + i, sizeof(Floats));
        for (int k = 1; k <= n / 2; k++) {
            memcpy(&other_w, w + i + k, sizeof(Floats));
            memcpy(&other_f, f + i + k, sizeof(Floats));
            own_least = lesser((own_w - other_w) * (own_f - other_f), own_least);
        }
        least = lesser(own_least, least);
    }
    bool any = false;
    for (int l = 0; l < LANES; l++) any |= least[l] < 0;
    return any;
}

/* Each of these gives a value that is out of place, or -1. */

static int find_out_of_order(const float *wanted, const float *found, int n) {
    if (!(n == SPAN ? has_inversion(wanted, found, SPAN) : has_inversion(wanted, found, SPAN / 2)))
        return -1;
    int worst = -1;
    float most = -1;
    for (int i = 0; i < n; i++) {
        const float error = fabsf(found[i] - wanted[i]);
        if (!(error > most)) continue;
        int n_crossed = 0;
        for (int j = 0; j < n; j++) {
            const float gap = wanted[i] - wanted[j];
            n_crossed +=
                (gap * (found[i] - found[j]) < 0) & (fabsf(gap) > SLACK * fabsf(wanted[i]));
        }
        if (!n_crossed) continue;
        worst = i;
        most = error;
    }
    return worst;
}

static int find_flipped(const float *wanted, const float *found, int n_allowed) {
    int count = 0, last = -1;
    for (int i = 0; i < SIGN_RUN; i++) {
        const bool flipped = wanted[i] * found[i] < 0;
        count += flipped;
        last = flipped ? i : last;
    }
    /* A search may end on a negative scale, which flips them all. */
    return MIN(count, SIGN_RUN - count) > n_allowed ? last : -1;
}

int64_t qn_count_misplaced(const WeightType *type, const float *wanted, const float *found,
                           int64_t n, int64_t *first) {
    const Keeps kept = type->loss.keeps;
    const int run = kept == KEEPS_ORDER ? type->group : SIGN_RUN;
    int64_t count = 0;
    for (int64_t at = 0; kept != KEEPS_NOTHING && at < n; at += run) {
        const int place = kept == KEEPS_ORDER
                              ? find_out_of_order(wanted + at, found + at, run)
                              : find_flipped(wanted + at, found + at, kept == KEEPS_SEVEN_SIGNS);
        if (place < 0) continue;
        if (!count) *first = at + place;
        count++;
    }
    return count;
}
