#include "base/math.h"

#include <math.h>

/* ln 2 in two parts; the first has so few bits that its product with an exponent is exact. */
static const double LN2_HIGH = 0x1.62e42feep-1, LN2_LOW = 0x1.a39ef35793c76p-33;

double qn_exp(double x) {
    if (isnan(x)) return x;
    if (fabs(x) > 750) return x < 0 ? 0 : INFINITY;
    const double n = floor(x * M_LOG2E + 0.5), r = x - n * LN2_HIGH - n * LN2_LOW;
    double sum = 1;
#pragma GCC unroll 13
    for (int k = 13; k > 0; k--) sum = 1 + sum * (r * (1.0 / k));
    return ldexp(sum, (int)n);
}

double qn_log(double x) {
    if (!(x > 0)) return x == 0 ? -INFINITY : NAN;
    if (isinf(x)) return x;
    int n;
    double m = frexp(x, &n);
    if (m < M_SQRT1_2) {
        m *= 2;
        n--;
    }
    /* ln m = 2 atanh s */
    const double s = (m - 1) / (m + 1), s2 = s * s;
    double sum = 0;
#pragma GCC unroll 11
    for (int k = 21; k > 0; k -= 2) sum = sum * s2 + 1.0 / k;
    return n * LN2_HIGH + (2 * s * sum + n * LN2_LOW);
}

double qn_pow(double base, double exponent) {
    return qn_exp(exponent * qn_log(base));
}
