/* Summaries of timing samples. */
#pragma once

#include <stddef.h>

typedef struct Summary {
    double mean;
    double stddev; /* of the sample, so 0 for a single value */
    size_t n;
} Summary;

Summary summarize(const double *values, size_t n);

/* The value that a share of the others lie below, interpolated between ranks. Sorts `values`. */
double quantile(double *values, size_t n, double share);

/* The half-width, in standard errors, of Student's 95% interval. Takes any real degrees >= 1. */
double student_95(double degrees);

typedef struct Ratio {
    double value;
    double low, high; /* its 95% confidence interval; NAN unless both sides have two samples */
} Ratio;

/* The ratio of two positive means. */
Ratio ratio_of_means(Summary over, Summary under);
