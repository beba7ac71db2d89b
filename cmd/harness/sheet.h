/* Writing rows, as they come, in llama-bench's five formats. */
#pragma once

#include <stdio.h>

#include "row.h"

typedef enum Format {
    FORMAT_MD,
    FORMAT_CSV,
    FORMAT_JSON,
    FORMAT_JSONL,
    FORMAT_SQL,
    FORMAT_NONE
} Format;
extern const char *const format_names[]; /* in that order; ends with NULL */

typedef enum FieldKind { FIELD_TEXT, FIELD_INT, FIELD_BOOL, FIELD_REAL, FIELD_LIST } FieldKind;

/* Lists appear in JSON only. */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tables give the first fields in order
typedef struct SheetField {
    const char *name;
    FieldKind kind;
    const char *fixed; /* as JSON: its value in every row that does not set it */
    bool optional;     /* written only if the sweep has it, so that other rows fit older tables */
} SheetField;

enum { CELL_SIZE = 4200 };

typedef enum Shown {
    SHOWN_ALWAYS,
    SHOWN_IF_SET, /* if the field is swept, or has another value than `usual` */
    SHOWN_IF_SWEPT,
    SHOWN_ON_ERROR, /* always, and in a row that failed it holds the error */
    SHOWN_IF_EXTRA,
    SHOWN_IF_LIMITS,
    SHOWN_IF_BASELINE,
} Shown;

/* A column of the Markdown table. Its cell is empty in a row that lacks the field. */
typedef struct Column {
    const char *title;
    const char *field;
    int width; /* negative: aligned left */
    Shown shown;
    const char *usual;                                           /* as JSON */
    int decimals;                                                /* for a real number */
    void (*cell)(char *text, const Row *row, const char *field); /* NULL: the field's value */
} Column;

/* What a tool writes. Each list ends with an entry that has no name. */
typedef struct Layout {
    const char *sql_table;
    const SheetField *fields;
    const char *first_extra; /* SQL has the fields from this one on only on request */
    const Column *columns;
    bool tight; /* the table is ruled as llama-batched-bench's is */
} Layout;

typedef struct Sheet {
    const Layout *layout;
    Format format;
    FILE *out;
    bool extra, limits, baseline; /* what was asked for */
    const json_t *plan;           /* every row of the sweep, run or not */

    size_t n_rows;
    uint64_t shown; /* a bit for each column */
} Sheet;

void sheet_begin(Sheet *sheet);
void sheet_add(Sheet *sheet, const Row *row);
void sheet_end(Sheet *sheet);
