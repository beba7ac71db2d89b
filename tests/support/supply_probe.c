/* Runs a prompt with supplied rows, and writes the logits of its wanted rows as floats.
 *
 *     supply-probe MODEL DEVICE LAYERS ISA|- THREADS PASS_ROWS [head] < prompt
 *
 * The input is a Header, then a Row for each row, and then the floats of the supplied ones. The
 * rows with places go in one batch. The rest follow one at a time, as in generating: in a copy of
 * the sequence, and each after a wrong token that is cut off. A prediction head guesses all along.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/head.h"
#include "run/head.h"

enum { MAX_ROWS = 1024, MAX_FLOATS = 1 << 20 };

typedef struct Header {
    int32_t n_rows, n_placed, rope_offset, longest_run;
} Header;

typedef struct Row {
    int32_t token, supplied, joined, wanted;
    RopePosition place;
} Row;

static Header header;
static Row rows[MAX_ROWS];
static float floats[MAX_FLOATS];
static QuernContext *ctx;
static Head *head;

static void write_logits(int row) {
    const float *logits = quern_logits(ctx, row);
    if (logits) fwrite(logits, sizeof(float), output_width(qn_context_graph(ctx)), stdout);
}

static QuernStatus read_placed(QuernError *err) {
    static int32_t tokens[MAX_ROWS];
    static bool joined[MAX_ROWS], wanted[MAX_ROWS];
    static RopePosition places[MAX_ROWS];
    static const float *supplied[MAX_ROWS];
    const float *next = floats;
    for (int i = 0; i < header.n_placed; i++) {
        tokens[i] = rows[i].token;
        joined[i] = rows[i].joined;
        wanted[i] = rows[i].wanted;
        places[i] = rows[i].place;
        if (!rows[i].supplied) continue;
        supplied[i] = next;
        next += qn_supplied_width(qn_context_graph(ctx));
    }
    const Batch batch = {.n_rows = header.n_placed,
                         .tokens = tokens,
                         .wanted = wanted,
                         .rope_positions = places,
                         .joined = joined,
                         .supplied = supplied};
    TRY(qn_eval(ctx, &batch, err));
    for (int i = 0; i < header.n_placed; i++) write_logits(i);
    return QUERN_OK;
}

static QuernStatus read_token(int32_t seq, int32_t token, QuernError *err) {
    HeadGuess guess;
    if (head) TRY(qn_head_guess(head, seq, &token, 1, false, &guess, err));
    return quern_eval(ctx, &(QuernBatch){.n_rows = 1, .tokens = &token, .sequences = &seq}, err);
}

static QuernStatus read_rest(QuernError *err) {
    qn_sequence_set_rope_offset(ctx, 0, header.rope_offset);
    TRY(quern_sequence_copy(ctx, 1, 0, err));
    quern_sequence_drop(ctx, 0);
    if (qn_sequence_rope_offset(ctx, 0))
        return FAIL(err, QUERN_ERR_ARGUMENT, "the offset outlasts its sequence");
    for (int i = header.n_placed; i < header.n_rows; i++) {
        TRY(read_token(1, 0, err));
        quern_sequence_cut(ctx, 1, i);
        TRY(read_token(1, rows[i].token, err));
        if (rows[i].wanted) write_logits(0);
    }
    return QUERN_OK;
}

static int number(const char *text) {
    return (int)strtol(text, NULL, 10);
}

static QuernStatus run(int argc, char **argv, QuernError *err) {
    Source *source;
    QuernModel *model;
    TRY(qn_source_open(&source, argv[1], 0, err));
    if (argc == 8) TRY(qn_source_use_head(&source, NULL, err));
    const QuernModelParams where = {.device = argv[2],
                                    .gpu_layers = number(argv[3]),
                                    .isa = strcmp(argv[4], "-") != 0 ? argv[4] : NULL,
                                    .threads = 1};
    QuernContextParams params = {.length = MAX_ROWS,
                                 .sequences = 2,
                                 .threads = number(argv[5]),
                                 .pass_rows = number(argv[6]),
                                 .key_type = "f32",
                                 .value_type = "f32",
                                 .rollback = true};
    TRY(qn_model_load(&model, source, &where, err));
    fputs(qn_model_placement(model)->notice, stderr);
    if (joins_matter(qn_model_graph(model))) qn_allow_joins(&params, header.longest_run);
    const QuernStatus status = quern_context_new(&ctx, model, &params, err);
    quern_model_close(model);
    if (status) return status;
    if (qn_model_head(qn_context_model(ctx))) TRY(qn_head_new(&head, ctx, err));
    TRY(read_placed(err));
    return read_rest(err);
}

int main(int argc, char **argv) {
    if (argc < 7 || !fread(&header, sizeof(header), 1, stdin)) return 2;
    if (header.n_rows < 1 || header.n_rows > MAX_ROWS || header.n_placed > header.n_rows) return 2;
    if (!fread(rows, header.n_rows * sizeof(Row), 1, stdin)) return 2;
    if (fread(floats, sizeof(float), MAX_FLOATS, stdin) == MAX_FLOATS) return 2;
    QuernError err;
    const QuernStatus status = run(argc, argv, &err);
    if (status) fprintf(stderr, "%s\n", err.message);
    qn_head_free(head);
    quern_context_free(ctx);
    return status != QUERN_OK;
}
