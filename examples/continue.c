/* Continues a prompt.  cc continue.c $(pkg-config --cflags --libs quern) */
#include <quern.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static QuernError err;

static void check(QuernStatus status) {
    if (!status) return;
    fprintf(stderr, "%s\n", err.message);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: continue MODEL PROMPT\n", stderr), 2;
    QuernVocab *vocab;
    QuernModel *model;
    QuernContext *ctx;
    QuernSampler *sampler;
    int32_t *ids, next;
    size_t n, size;
    check(quern_vocab_open(&vocab, argv[1], &err));
    check(quern_tokenize(vocab, argv[2], strlen(argv[2]), QUERN_ADD_SPECIAL, &ids, &n, &err));
    check(quern_model_open(&model, argv[1], NULL, &err));
    check(quern_context_new(&ctx, model, &(QuernContextParams){.length = (int32_t)n + 32}, &err));
    check(quern_sampler_new(&sampler, quern_model_vocab_size(model), NULL, &err));
    QuernBatch batch = {.n_rows = (int32_t)n, .tokens = ids};
    for (int i = 0; i < 32; i++) {
        check(quern_eval(ctx, &batch, &err));
        next = quern_sample(sampler, quern_logits(ctx, -1), NULL, 0);
        if (quern_token_ends_text(vocab, next)) break;
        const char *text = quern_token_text(vocab, next, &size);
        fwrite(text, 1, size, stdout);
        batch = (QuernBatch){.n_rows = 1, .tokens = &next};
    }
    quern_sampler_free(sampler), quern_context_free(ctx), quern_model_close(model);
    quern_vocab_close(vocab), free(ids);
    return 0;
}
