/* The layouts of llama-embedding's --embd-output-format, which scripts parse. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "results.h"

/* What goes around the rows, around each, and between its values. */
static const struct Layout {
    const char *opening, *between, *closing;
    const char *row_opening, *comma, *row_closing;
} layouts[] = {
    [LLAMA_TEXT] = {"", "", "", "", " ", "\n"},
    [LLAMA_RAW] = {"", "", "", "", " ", "\n"},
    [LLAMA_ARRAY] = {"[", ",", "]\n", "[", ",", "]"},
    [LLAMA_JSON] = {"{\n  \"object\": \"list\",\n  \"data\": [\n", ",\n", "\n  ]", "[", ",",
                    "]\n    }"},
};

static const struct Layout *layout_of(const Results *r) {
    return &layouts[r->llama_format == LLAMA_JSON_PLUS ? LLAMA_JSON : r->llama_format];
}

static PRINTF_LIKE(2, 3) void add(Results *r, const char *format, ...) {
    char text[128];
    va_list args;
    va_start(args, format);
    const int size = vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    buffer_add(&r->bytes, text, MIN((size_t)size, sizeof(text) - 1));
}

static QuernStatus flush(Results *r, QuernError *err) {
    const size_t size = r->bytes.size;
    r->bytes.size = 0;
    if (r->bytes.failed || r->vectors.failed) return FAIL_MEMORY(err);
    return size ? qn_output_write(r->file, r->bytes.data, size, err) : QUERN_OK;
}

static bool is_json(const Results *r) {
    return r->llama_format == LLAMA_JSON || r->llama_format == LLAMA_JSON_PLUS;
}

static bool has_cosines(const Results *r) {
    const bool wanted = r->llama_format == LLAMA_TEXT || r->llama_format == LLAMA_JSON_PLUS;
    return wanted && !r->scores && !r->nested;
}

static void add_row(Results *r, int64_t index, const float *values, int width) {
    const struct Layout *layout = layout_of(r);
    const bool is_text = r->llama_format == LLAMA_TEXT;
    add(r, "%s", index ? layout->between : layout->opening);
    if (is_text) add(r, "%s %lld: ", r->scores ? "rerank score" : "embedding", (long long)index);
    if (is_json(r))
        add(r,
            "    {\n      \"object\": \"embedding\",\n      \"index\": %lld,\n      "
            "\"embedding\": ",
            (long long)index);
    const int digits = r->norm == NORM_INT16 ? 0 : !is_text ? 7 : r->scores ? 3 : 6;
    const int columns = !is_text ? 0 : r->scores ? 8 : digits ? 9 : 6;
    for (int i = 0; i < width; i++)
        add(r, "%s%*.*f", i ? layout->comma : layout->row_opening, columns, digits, values[i]);
    add(r, "%s", layout->row_closing);
}

QuernStatus llama_format_take(Results *r, const Embedded *x, QuernError *err) {
    for (int i = 0; i < x->n_rows; i++)
        add_row(r, r->n_rows - x->n_rows + i, x->values + (size_t)i * x->width, x->width);
    if (has_cosines(r)) buffer_add(&r->vectors, x->values, x->width * sizeof(float));
    return flush(r, err);
}

static double cosine(const Results *r, int64_t row, int64_t column) {
    const float *vectors = (const float *)r->vectors.data;
    const float *a = vectors + row * r->width, *b = vectors + column * r->width;
    double ab = 0, aa = 0, bb = 0;
    for (int i = 0; i < r->width; i++) {
        ab += (double)a[i] * b[i];
        aa += (double)a[i] * a[i];
        bb += (double)b[i] * b[i];
    }
    return aa && bb ? ab / sqrt(aa * bb) : aa == bb;
}

static QuernStatus write_cosines(Results *r, QuernError *err) {
    const bool json = is_json(r);
    add(r, "%s", json ? ",\n  \"cosineSimilarity\": [\n" : "\ncosine similarity matrix:\n\n");
    for (int64_t row = 0; row < r->n_rows; row++) {
        if (json) add(r, "%s    [", row ? ",\n" : "");
        for (int64_t column = 0; column < r->n_rows; column++)
            add(r, "%s%6.2f", !column ? "" : json ? ", " : " ", cosine(r, row, column));
        add(r, "%s", json ? " ]" : "\n");
        TRY(flush(r, err));
    }
    if (json) add(r, "\n  ]");
    return QUERN_OK;
}

QuernStatus llama_format_end(Results *r, QuernError *err) {
    add(r, "%s%s", r->n_rows ? "" : layout_of(r)->opening, layout_of(r)->closing);
    if (has_cosines(r) && r->n_rows > 1) TRY(write_cosines(r, err));
    if (is_json(r)) add(r, "\n}\n");
    return flush(r, err);
}
