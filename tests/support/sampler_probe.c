/* Shows what the sampling flags leave to draw from:
 *
 *     sampler-probe [flags] VOCAB_SIZE N_PROMPT [VOCABULARY] < steps
 *
 * The input has the prompt's ids, and for each step its logits and the token to take. For each step
 * a line has the ids that are left, each with its logit at the draw's temperature. */
#include <stdlib.h>

#include "common/sampling.h"
#include "sample/candidates.h"

enum { MAX_HISTORY = 4096 };

static int run(int n_operands, char **operands) {
    static int32_t history[MAX_HISTORY];
    const size_t vocab_size = strtoul(operands[0], NULL, 10);
    size_t n = strtoul(operands[1], NULL, 10);
    QuernError err;
    QuernVocab *vocab = NULL;
    if (n_operands > 2 && quern_vocab_open(&vocab, operands[2], &err)) return report_error(&err);
    const Sampling sampling = flag_sampling(vocab);
    QuernSampler *sampler;
    if (qn_sampler_new(&sampler, (int32_t)vocab_size, &sampling, &err)) return report_error(&err);

    float *logits = malloc(vocab_size * sizeof(*logits));
    if (!logits || n > MAX_HISTORY || fread(history, sizeof(*history), n, stdin) != n) abort();
    for (; n < MAX_HISTORY && fread(logits, sizeof(*logits), vocab_size, stdin) == vocab_size;
         n++) {
        Candidates list;
        double temperature;
        if (qn_sampler_narrow(sampler, logits, history, n, &list, &temperature, &err)) abort();
        for (const Candidate *c = list.at; c < list.at + list.n; c++)
            printf("%d %.9g ", c->id, c->logit / temperature);
        putchar('\n');
        if (fread(&history[n], sizeof(*history), 1, stdin) != 1) abort();
        qn_sampler_accept(sampler, history[n]);
    }
    free(logits);
    quern_sampler_free(sampler);
    quern_vocab_close(vocab);
    return EXIT_OK;
}

int main(int argc, char **argv) {
    static const Tool tool = {.name = "sampler-probe",
                              .options = sampling_options,
                              .min_operands = 2,
                              .max_operands = 3,
                              .run = run};
    return tool_main(&tool, argc, argv);
}
