/* Works out how to show some rows: what goes along the x axis, and what tells series apart. */
#pragma once

#include "row.h"

/* A field that a sweep may vary. A list of them ends with one that has no field. */
typedef struct Dimension {
    const char *field;
    const char *before, *after; /* the words around its value, in a label */
    const char *axis;           /* its title as an x axis; NULL if it cannot be one */
    bool noted;                 /* named under the title even if it does not vary */
} Dimension;

typedef struct Panel {
    const char *title, *unit;
    const char *value, *spread; /* the fields of a mean and of its standard deviation */
    json_t *rows;               /* those that have the value */
} Panel;

enum { LABEL_SIZE = 512 };

typedef struct Point {
    double x, y, spread;
    int series; /* an index into the chart's labels */
    int group;  /* 1 if it differs from the first point in the first dimension, else 0 */
} Point;

typedef struct Chart {
    const Panel *panel;
    const Dimension *x; /* NULL if no number varies, which calls for bars */
    char note[LABEL_SIZE];
    json_t *labels;
    Point *points; /* in order of series, then of x */
    size_t n_points;
} Chart;

/* The panel must have rows. Returns false if memory ran out; free the chart either way. */
bool chart_init(Chart *chart, const Panel *panel, const Dimension *dimensions);
void chart_free(Chart *chart);
