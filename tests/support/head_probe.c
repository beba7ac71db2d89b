/* Writes a prediction head's logits to standard output, as floats.
 *
 *     head-probe MODEL HEAD|- DEVICE LAYERS PLAN < ids
 *
 * The letters of PLAN act on sequence 0, and each has a number:
 *
 *     r N  reads the next N ids in one batch         g N  writes the logits of N guesses, each of
 *     w N  reads N wrong ones, and cuts them off          which is given the next id
 *     f N  moves to a copy, and gives the other N    s N  saves and restores the sequence, with the
 *          wrong ones                                     file N in the working folder
 *     q N  as g, but for the frequent ids alone
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/head.h"
#include "run/head.h"
#include "run/state_file.h"

enum { MAX_IDS = 1024 };

static int32_t ids[MAX_IDS + ROLLBACK], seq;
static QuernContext *ctx;
static Head *head;

static QuernStatus read_ids(int32_t into, const int32_t *tokens, int n, QuernError *err) {
    int32_t sequences[MAX_IDS];
    for (int i = 0; i < n; i++) sequences[i] = into;
    return quern_eval(ctx, &(QuernBatch){.n_rows = n, .tokens = tokens, .sequences = sequences},
                      err);
}

static QuernStatus restore(int name, QuernError *err) {
    const SavedSequence saved = {seq, quern_sequence_length(ctx, seq)};
    StateIdentity identity;
    StateFile file;
    OutputFile *out;
    char path[16];
    size_t size;
    snprintf(path, sizeof(path), "%d", name);
    TRY(qn_state_identify(ctx, &identity, err));
    TRY(qn_state_create(&out, path, err));
    TRY(qn_state_write(ctx, &saved, 1, ids, NULL, &identity, out, &size, err));
    TRY(qn_output_commit(out, err));
    qn_output_close(out);
    quern_sequence_drop(ctx, seq);
    TRY(qn_state_open(&file, path, ctx, &identity, err));
    qn_state_load(ctx, &seq, 1, &file);
    qn_file_unmap(&file.mapped);
    return QUERN_OK;
}

static QuernStatus act(char action, int n, QuernError *err) {
    static const int32_t wrong[MAX_IDS];
    const int32_t length = quern_sequence_length(ctx, seq);
    if (action == 'r') return read_ids(seq, ids + length, n, err);
    if (action == 's') return restore(n, err);
    if (action == 'f') {
        TRY(quern_sequence_copy(ctx, !seq, seq, err));
        seq = !seq;
        return read_ids(!seq, wrong, n, err);
    }
    if (action == 'w') {
        TRY(read_ids(seq, wrong, n, err));
        quern_sequence_cut(ctx, seq, length);
        return QUERN_OK;
    }
    for (int i = 1; i <= n; i++) {
        HeadGuess guess;
        TRY(qn_head_guess(head, seq, ids + length, i, action == 'q', &guess, err));
        if (guess.logits) fwrite(guess.logits, sizeof(float), guess.n_logits, stdout);
    }
    return QUERN_OK;
}

static QuernStatus run(char **argv, QuernError *err) {
    Source *source, *side = NULL;
    QuernModel *model;
    TRY(qn_source_open(&source, argv[1], 0, err));
    if (strcmp(argv[2], "-") != 0) TRY(qn_source_open(&side, argv[2], SOURCE_HEAD_ONLY, err));
    TRY(qn_source_use_head(&source, side, err));
    const QuernContextParams params = {.length = 2 * MAX_IDS,
                                       .sequences = 2,
                                       .pass_rows = 160,
                                       .threads = 1,
                                       .key_type = "f32",
                                       .value_type = "f32",
                                       .rollback = true};
    const QuernModelParams where = {
        .device = argv[3], .threads = 1, .gpu_layers = (int)strtol(argv[4], NULL, 10)};
    TRY(qn_model_load(&model, source, &where, err));
    TRY(quern_context_new(&ctx, model, &params, err));
    quern_model_close(model);
    TRY(qn_head_new(&head, ctx, err));
    for (char *plan = argv[5]; *plan;) {
        const char action = *plan++;
        TRY(act(action, (int)strtol(plan, &plan, 10), err));
    }
    return QUERN_OK;
}

int main(int argc, char **argv) {
    if (argc != 6 || !fread(ids, sizeof(*ids), MAX_IDS, stdin)) return 2;
    QuernError err;
    const QuernStatus status = run(argv, &err);
    if (status) fprintf(stderr, "%s\n", err.message);
    qn_head_free(head);
    quern_context_free(ctx);
    return status != QUERN_OK;
}
