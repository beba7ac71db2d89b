#include "stats.h"

#include <math.h>
#include <stdlib.h>

Summary summarize(const double *values, size_t n) {
    double sum = 0, squares = 0;
    for (size_t i = 0; i < n; i++) sum += values[i];
    const double mean = sum / (double)n;
    for (size_t i = 0; i < n; i++) squares += (values[i] - mean) * (values[i] - mean);
    return (Summary){mean, n > 1 ? sqrt(squares / (double)(n - 1)) : 0, n};
}

static int ascending(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double quantile(double *values, size_t n, double share) {
    qsort(values, n, sizeof(*values), ascending);
    const double rank = share * (double)(n - 1);
    const size_t below = (size_t)rank;
    if (below + 1 >= n) return values[n - 1];
    return values[below] + (rank - (double)below) * (values[below + 1] - values[below]);
}

/* With t = sqrt(degrees) tan(angle), Student's density is proportional to cos(angle)^(degrees - 1)
 * on a finite range, so a plain sum finds the quantile. */
double student_95(double degrees) {
    enum { STEPS = 8192 };
    const double step = M_PI_2 / STEPS;
    degrees = fmin(degrees, 1e4); /* as good as normal, and still many steps wide */

    double left = 0;
    for (int i = 0; i < STEPS; i++) left += 0.95 * pow(cos((i + 0.5) * step), degrees - 1);
    for (int i = 0;; i++) {
        const double slice = pow(cos((i + 0.5) * step), degrees - 1);
        if (slice >= left) return sqrt(degrees) * tan((i + left / slice) * step);
        left -= slice;
    }
}

static double relative_variance(Summary s) {
    return s.stddev * s.stddev / (s.mean * s.mean * (double)s.n);
}

/* Welch's interval, on the logarithm of the ratio so that swapping the sides inverts it. */
Ratio ratio_of_means(Summary over, Summary under) {
    const double value = over.mean / under.mean;
    if (over.n < 2 || under.n < 2) return (Ratio){value, NAN, NAN};

    const double a = relative_variance(over), b = relative_variance(under);
    if (a + b == 0) return (Ratio){value, value, value};
    const double degrees =
        (a + b) * (a + b) / (a * a / (double)(over.n - 1) + b * b / (double)(under.n - 1));
    const double spread = exp(student_95(degrees) * sqrt(a + b));
    return (Ratio){value, value / spread, value * spread};
}
