#include "chart.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sweep.h"

static size_t count_distinct(const json_t *rows, const char *field) {
    json_auto_t *seen = json_object();
    for (size_t i = 0; i < json_array_size(rows); i++) {
        char key[16];
        snprintf(key, sizeof(key), "%d", row_int(json_array_get(rows, i), field));
        json_object_set_new(seen, key, json_true());
    }
    return json_object_size(seen);
}

static const Dimension *longest_axis(const json_t *rows, const Dimension *dimensions) {
    const Dimension *best = NULL;
    size_t most = 1;
    for (const Dimension *d = dimensions; d->field; d++) {
        const size_t n = d->axis ? count_distinct(rows, d->field) : 0;
        if (n > most) {
            best = d;
            most = n;
        }
    }
    return best;
}

/* The length of the folder that every row's text starts with. Labels leave it out. */
static size_t common_folder(const json_t *rows, const char *field) {
    const char *first = row_text(json_array_get(rows, 0), field);
    size_t size = first ? strlen(first) : 0;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const char *text = row_text(json_array_get(rows, i), field);
        while (size &&
               (!text || first[size - 1] != '/' || !first[size] || strncmp(first, text, size) != 0))
            size--;
    }
    return size;
}

static void add_words(char *label, const Dimension *d, const Row *row, size_t skip) {
    if (!json_object_get(row, d->field)) return;
    char number[16];
    snprintf(number, sizeof(number), "%d", row_is_true(row, d->field) + row_int(row, d->field));
    const char *text = row_text(row, d->field);
    size_t used = strlen(label);
    snprintf(label + used, LABEL_SIZE - used, "%s%s%s%s", used ? " · " : "", d->before,
             text ? text + skip : number, d->after);
    used = strlen(label);
    if (!text && !strcmp(number, "1") && label[used - 1] == 's') label[used - 1] = '\0';
}

static int by_series(const void *a, const void *b) {
    const Point *p = a, *q = b;
    return p->series != q->series ? p->series - q->series : (p->x > q->x) - (p->x < q->x);
}

/* Fills in the note, and a label for each row. */
static void name_rows(Chart *chart, const Dimension *dimensions, char (*labels)[LABEL_SIZE]) {
    const json_t *rows = chart->panel->rows;
    const Row *first = json_array_get(rows, 0);
    for (const Dimension *d = dimensions; d->field; d++) {
        if (d == chart->x) continue;
        const size_t skip = common_folder(rows, d->field);
        if (sweep_varies(rows, d->field)) {
            for (size_t i = 0; i < chart->n_points; i++)
                add_words(labels[i], d, json_array_get(rows, i), skip);
        } else if (d->noted && (row_text(first, d->field) || row_int(first, d->field))) {
            add_words(chart->note, d, first, skip);
        }
    }
}

bool chart_init(Chart *chart, const Panel *panel, const Dimension *dimensions) {
    const size_t n = json_array_size(panel->rows);
    *chart = (Chart){.panel = panel,
                     .x = longest_axis(panel->rows, dimensions),
                     .labels = json_array(),
                     .points = calloc(n, sizeof(Point)),
                     .n_points = n};
    char(*labels)[LABEL_SIZE] = chart->points ? calloc(n, LABEL_SIZE) : NULL;
    if (!labels) return false;
    name_rows(chart, dimensions, labels);

    json_auto_t *series = json_object();
    for (size_t i = 0; i < n; i++) {
        if (!json_object_get(series, labels[i])) {
            const json_int_t next = (json_int_t)json_array_size(chart->labels);
            json_object_set_new_nocheck(series, labels[i], json_integer(next));
            json_array_append_new(chart->labels, json_string_nocheck(labels[i]));
        }
        const Row *row = json_array_get(panel->rows, i);
        chart->points[i] =
            (Point){.x = chart->x ? row_int(row, chart->x->field) : (double)i,
                    .y = row_real(row, panel->value),
                    .spread = fmax(row_real(row, panel->spread), 0),
                    .series = row_int(series, labels[i]),
                    .group = json_object_get(row, dimensions->field) &&
                             !rows_agree(row, json_array_get(panel->rows, 0), dimensions->field)};
    }
    free(labels);
    qsort(chart->points, n, sizeof(Point), by_series);
    return true;
}

void chart_free(Chart *chart) {
    json_decref(chart->labels);
    free(chart->points);
}
