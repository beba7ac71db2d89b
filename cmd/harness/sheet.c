#include "sheet.h"

#include <stdlib.h>
#include <string.h>

#include "cli/escape.h"
#include "cli/json_out.h"
#include "markdown.h"
#include "sweep.h"

const char *const format_names[] = {"md", "csv", "json", "jsonl", "sql", "none", NULL};

enum { JSON_STYLE = JSON_ENCODE_ANY | JSON_REAL_PRECISION(10) };

/* A new reference, to null if the row has no value. */
static json_t *field_value(const SheetField *field, const Row *row) {
    json_t *value = json_object_get(row, field->name);
    if (json_is_string(value)) return json_text(json_string_value(value));
    if (value) return json_incref(value);
    if (field->fixed) return json_loads(field->fixed, JSON_DECODE_ANY, NULL);
    return field->kind == FIELD_LIST ? json_array() : json_null();
}

static bool is_left_out(const Sheet *s, const SheetField *field) {
    return field->optional && !sweep_has(s->plan, field->name);
}

static void write_object(const Sheet *s, const Row *row, const char *open, const char *between,
                         const char *close) {
    for (const SheetField *f = s->layout->fields; f->name; f++) {
        if (is_left_out(s, f)) continue;
        json_auto_t *value = field_value(f, row);
        char *text = dump_json(value, JSON_STYLE);
        fprintf(s->out, "%s\"%s\": %s", f == s->layout->fields ? open : between, f->name,
                text ? text : "null");
        free(text);
    }
    fputs(close, s->out);
}

/* The field after `f`, or with NULL the first, that CSV or SQL has; NULL after the last. */
static const SheetField *next_flat(const Sheet *s, const SheetField *f) {
    for (f = f ? f + 1 : s->layout->fields; f->name; f++) {
        if (s->format == FORMAT_SQL && !s->extra && !strcmp(f->name, s->layout->first_extra)) break;
        if (f->kind != FIELD_LIST && !is_left_out(s, f)) return f;
    }
    return NULL;
}

static void write_names(const Sheet *s, const char *between) {
    for (const SheetField *f = next_flat(s, NULL); f; f = next_flat(s, f))
        fprintf(s->out, "%s%s", f->name, next_flat(s, f) ? between : "");
}

/* Numbers are quoted too, as llama-bench's are. */
static void write_values(const Sheet *s, const Row *row) {
    const bool sql = s->format == FORMAT_SQL;
    const char quote = sql ? '\'' : '"';
    for (const SheetField *f = next_flat(s, NULL); f; f = next_flat(s, f)) {
        json_auto_t *v = field_value(f, row);
        if (sql && json_is_null(v)) {
            fputs("NULL", s->out);
        } else {
            fputc(quote, s->out);
            if (json_is_string(v))
                write_escaped(s->out, json_string_value(v), sql ? SYNTAX_SQL : SYNTAX_CSV);
            if (json_is_boolean(v)) fputc(json_is_true(v) ? '1' : '0', s->out);
            if (json_is_integer(v)) json_dumpf(v, s->out, JSON_STYLE);
            if (json_is_real(v)) fprintf(s->out, "%f", json_real_value(v));
            fputc(quote, s->out);
        }
        if (next_flat(s, f)) fputs(sql ? ", " : ",", s->out);
    }
}

static void csv_begin(Sheet *s) {
    write_names(s, ",");
    fputc('\n', s->out);
}

static void csv_add(const Sheet *s, const Row *row) {
    write_values(s, row);
    fputc('\n', s->out);
}

static void json_begin(Sheet *s) {
    fputs("[\n", s->out);
}

static void json_add(const Sheet *s, const Row *row) {
    write_object(s, row, s->n_rows ? ",\n  {\n    " : "  {\n    ", ",\n    ", "\n  }");
}

static void json_end(const Sheet *s) {
    fputs(s->n_rows ? "\n]\n" : "]\n", s->out);
}

static void jsonl_add(const Sheet *s, const Row *row) {
    write_object(s, row, "{", ", ", "}\n");
}

static void sql_begin(Sheet *s) {
    static const char *const types[] = {[FIELD_TEXT] = "TEXT",
                                        [FIELD_INT] = "INTEGER",
                                        [FIELD_BOOL] = "INTEGER",
                                        [FIELD_REAL] = "REAL"};
    fprintf(s->out, "CREATE TABLE IF NOT EXISTS %s (\n", s->layout->sql_table);
    for (const SheetField *f = next_flat(s, NULL); f; f = next_flat(s, f))
        fprintf(s->out, "  %s %s%s\n", f->name, types[f->kind], next_flat(s, f) ? "," : "");
    fputs(");\n\n", s->out);
}

static void sql_add(const Sheet *s, const Row *row) {
    fprintf(s->out, "INSERT INTO %s (", s->layout->sql_table);
    write_names(s, ", ");
    fputs(") VALUES (", s->out);
    write_values(s, row);
    fputs(");\n", s->out);
}

static const struct {
    void (*begin)(Sheet *sheet);
    void (*add)(const Sheet *sheet, const Row *row);
    void (*end)(const Sheet *sheet);
} writers[FORMAT_NONE + 1] = {
    [FORMAT_MD] = {markdown_begin, markdown_add, markdown_end},
    [FORMAT_CSV] = {csv_begin, csv_add, NULL},
    [FORMAT_JSON] = {json_begin, json_add, json_end},
    [FORMAT_JSONL] = {NULL, jsonl_add, NULL},
    [FORMAT_SQL] = {sql_begin, sql_add, NULL},
};

void sheet_begin(Sheet *sheet) {
    if (writers[sheet->format].begin) writers[sheet->format].begin(sheet);
    fflush(sheet->out);
}

void sheet_add(Sheet *sheet, const Row *row) {
    if (writers[sheet->format].add) writers[sheet->format].add(sheet, row);
    sheet->n_rows++;
    fflush(sheet->out);
}

void sheet_end(Sheet *sheet) {
    if (writers[sheet->format].end) writers[sheet->format].end(sheet);
    fflush(sheet->out);
}
