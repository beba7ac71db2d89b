#include "markdown.h"

#include <stdlib.h>

#include "cli/escape.h"
#include "sweep.h"

void size_cell(char *text, const Row *row, const char *field) {
    const double mib = row_real(row, field) / (1 << 20);
    snprintf(text, CELL_SIZE, "%.2f %s", mib < 1024 ? mib : mib / 1024, mib < 1024 ? "MiB" : "GiB");
}

static bool is_unusual(const Sheet *s, const Column *c) {
    json_auto_t *usual = json_loads(c->usual, JSON_DECODE_ANY, NULL);
    const json_t *value = json_object_get(json_array_get(s->plan, 0), c->field);
    return value && !json_equal(value, usual);
}

static bool is_shown(const Sheet *s, const Column *c) {
    switch (c->shown) {
    case SHOWN_IF_SET: return sweep_varies(s->plan, c->field) || is_unusual(s, c);
    case SHOWN_IF_SWEPT: return sweep_varies(s->plan, c->field);
    case SHOWN_IF_EXTRA: return s->extra;
    case SHOWN_IF_LIMITS: return s->limits;
    case SHOWN_IF_BASELINE: return s->baseline;
    default: return true;
    }
}

static void fill_cell(char *text, const Column *c, const Row *row) {
    const json_t *value = json_object_get(row, c->field);
    const char *error = row_text(row, "error");
    if (error && c->shown == SHOWN_ON_ERROR)
        snprintf(text, CELL_SIZE, "error: %s", error);
    else if (!value)
        *text = '\0';
    else if (c->cell)
        c->cell(text, row, c->field);
    else if (json_is_boolean(value))
        snprintf(text, CELL_SIZE, "%d", json_is_true(value));
    else if (json_is_string(value))
        snprintf(text, CELL_SIZE, "%s", json_string_value(value));
    else
        snprintf(text, CELL_SIZE, "%.*f", c->decimals, json_number_value(value));
}

static void write_cell(const Sheet *s, const Column *c, const char *text) {
    const int padding = MAX(0, abs(c->width) - write_escaped(NULL, text, SYNTAX_MARKDOWN));
    fprintf(s->out, " %*s", c->width > 0 ? padding : 0, "");
    write_escaped(s->out, text, SYNTAX_MARKDOWN);
    fprintf(s->out, "%*s |", c->width < 0 ? padding : 0, "");
}

static void write_rule(const Sheet *s, const Column *c) {
    const bool tight = s->layout->tight;
    fputc(tight ? '-' : ' ', s->out);
    for (int i = 1; i < abs(c->width); i++) fputc('-', s->out);
    fputs(tight ? "--|" : c->width > 0 ? ": |" : "- |", s->out);
}

void markdown_begin(Sheet *s) {
    const Column *columns = s->layout->columns;
    fputc('|', s->out);
    for (int i = 0; columns[i].title; i++) {
        if (!is_shown(s, &columns[i])) continue;
        s->shown |= UINT64_C(1) << i;
        write_cell(s, &columns[i], columns[i].title);
    }
    fputs("\n|", s->out);
    for (int i = 0; columns[i].title; i++)
        if (s->shown >> i & 1) write_rule(s, &columns[i]);
    fputc('\n', s->out);
}

void markdown_add(const Sheet *s, const Row *row) {
    const Column *columns = s->layout->columns;
    char text[CELL_SIZE];
    fputc('|', s->out);
    for (int i = 0; columns[i].title; i++) {
        if (!(s->shown >> i & 1)) continue;
        fill_cell(text, &columns[i], row);
        write_cell(s, &columns[i], text);
    }
    fputc('\n', s->out);
}

/* Scripts count the table's columns, so what they would not expect there goes below it. */
void markdown_end(const Sheet *s) {
    const Row *first = json_array_get(s->plan, 0), *largest = NULL;
    for (size_t i = 0; i < s->n_rows; i++) {
        const Row *row = json_array_get(s->plan, i);
        if (row_real(row, "peak_memory") > (largest ? row_real(largest, "peak_memory") : 0))
            largest = row;
    }
    fputc('\n', s->out);
    if (!sweep_varies(s->plan, "model_filename")) {
        fputs("file: ", s->out);
        write_escaped(s->out, row_text(first, "model_filename"), SYNTAX_MARKDOWN);
        fputc('\n', s->out);
    }
    if (largest) {
        char peak[CELL_SIZE], model[CELL_SIZE], cache[CELL_SIZE];
        size_cell(peak, largest, "peak_memory");
        size_cell(model, largest, "model_size");
        size_cell(cache, largest, "cache_size");
        fprintf(s->out, "peak memory: %s (model %s, cache %s)\n", peak, model, cache);
    }
    fprintf(s->out, "build: %s (%d)\n", row_text(first, "build_commit"),
            row_int(first, "build_number"));
}
