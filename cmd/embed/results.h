/* Where vectors and scores go: JSON lines, all or the best, or one array in a .npy file. */
#pragma once

#include "base/buffer.h"
#include "base/output.h"
#include "run/embed.h"

typedef enum LlamaFormat {
    LLAMA_NONE,
    LLAMA_TEXT,
    LLAMA_ARRAY,
    LLAMA_JSON,
    LLAMA_JSON_PLUS,
    LLAMA_RAW,
} LlamaFormat;

/* Values of --embd-normalize. Any other is the p of a p-norm. */
enum { NORM_NONE = -1, NORM_INT16, NORM_EUCLIDEAN = 2 };

typedef struct Results {
    OutputFile *file;
    bool npy;
    LlamaFormat llama_format;
    int norm;     /* to apply to the vectors that the embedder gives */
    bool scores;  /* rather than vectors */
    bool nested;  /* a vector for each token */
    int width;    /* of a vector, or the number of scores */
    size_t top;   /* if not 0, only so many, the best first */
    float *query; /* if set, a text's score is the cosine of its vector with this one */

    json_t *texts;  /* of the scores that are still to come */
    Buffer best;    /* of ScoredLine */
    Buffer bytes;   /* a line that is being put together */
    Buffer scaled;  /* the latest result, by `norm` */
    Buffer vectors; /* all so far, if their cosines are wanted */
    int64_t n_rows;
    size_t n_texts, n_tokens, n_cut;
} Results;

/* Call it once the fields of the first group are set. It claims room for the rows that are known to
 * be coming, which for .npy must be all of them. */
QuernStatus results_begin(Results *r, int64_t n_rows, QuernError *err);

/* Announces the text that the embedder has just taken. */
QuernStatus results_expect(Results *r, Text text, QuernError *err);

/* An EmbedSink. */
QuernStatus results_take(Results *r, const Embedded *result, QuernError *err);

/* Completes the file and commits it. */
QuernStatus results_end(Results *r, QuernError *err);

void results_free(Results *r);

/* llama_formats.c, for results.c. The first takes a result that `n_rows` counts already. */
QuernStatus llama_format_take(Results *r, const Embedded *result, QuernError *err);
QuernStatus llama_format_end(Results *r, QuernError *err);
