/* What quern-perplexity prints. */
#pragma once

#include "study/perplexity.h"

typedef struct Result {
    const char *model; /* as the command line named it */
    size_t bytes;      /* of its tensors */
    size_t file_bytes; /* of all its shards; for a checkpoint folder, of its tensors */
    size_t n_weights;
    int32_t context, n_chunks;
    Scores scores;
} Result;

static inline double bits_per_weight(const Result *r) {
    return 8 * (double)r->bytes / (double)r->n_weights;
}

typedef struct SizeUnit {
    const char *name;
    double bytes;
} SizeUnit;

/* The largest that the size has one of. They are powers of 1000, as on the hub's pages. */
SizeUnit size_unit(double bytes);

/* A Markdown table whose first column, of `width`, names the models. */
typedef struct TableColumn {
    const char *title;
    int width; /* up to 21 */
} TableColumn;

int name_width(const char *name);
void print_table_head(const TableColumn *columns, size_t n_columns, int width);
void print_name_cell(const char *name, int width);

/* The values of --ppl-output-type. */
typedef enum RunningStyle { RUNNING_NONE = -1, RUNNING_LIST, RUNNING_ROWS } RunningStyle;

/* The perplexity so far, after a chunk. */
void print_running(const Chunks *chunks, int32_t index, Estimate loss, RunningStyle style);

/* JSON lines with --json; otherwise a table, or the lines that llama-perplexity ends with. */
QuernStatus print_results(const Result *results, size_t count, bool against_base, bool as_table,
                          QuernError *err);
