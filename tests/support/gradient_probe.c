/* Writes the loss of a batch, and an adapter with its gradients.
 *
 *     gradient-probe MODEL|SHAPE:PRESET [NAME=VALUE]... < batch
 *
 * The batch is numbers: how many texts, their lengths, the tokens and the targets. The names are
 * those of LearnerParams, with `threads` and `isa`; `weight`; and `runs`, of the backward pass.
 *
 * The output is a line of JSON, and then all the values and all the gradients as floats.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "train/learner.h"

enum { MAX_ROWS = 4096 };

static char **settings;

static const char *setting(const char *name, const char *otherwise) {
    for (char **s = settings; *s; s++)
        if (!strncmp(*s, name, strlen(name)) && (*s)[strlen(name)] == '=')
            return *s + strlen(name) + 1;
    return otherwise;
}

static int number(const char *name, const char *otherwise) {
    return (int)strtol(setting(name, otherwise), NULL, 10);
}

static void read_numbers(int32_t *numbers, int n) {
    char word[16];
    if (n > MAX_ROWS) abort();
    for (int i = 0; i < n && scanf("%15s", word) == 1; i++)
        numbers[i] = (int32_t)strtol(word, NULL, 10);
}

static TrainBatch read_batch(void) {
    static int32_t lengths[MAX_ROWS], tokens[MAX_ROWS], targets[MAX_ROWS];
    TrainBatch batch = {.lengths = lengths, .tokens = tokens, .targets = targets};
    read_numbers(&batch.n_texts, 1);
    read_numbers(lengths, batch.n_texts);
    for (int i = 0; i < batch.n_texts; i++) batch.n_rows += lengths[i];
    read_numbers(tokens, batch.n_rows);
    read_numbers(targets, batch.n_rows);
    return batch;
}

static void report(const Parameters *all, double loss, double loss_alone) {
    printf("{\"loss\": \"%a\", \"loss_alone\": \"%a\", \"alpha\": %.9g, \"parameters\": [", loss,
           loss_alone, all->alpha);
    for (const Parameter *p = all->each; p < all->each + all->n; p++) {
        printf("%s[\"%s\", %zu, [", p == all->each ? "" : ", ", p->name, p->first);
        for (int i = 0; i < p->n_dims; i++) printf("%s%lld", i ? ", " : "", (long long)p->dims[i]);
        printf("]]");
    }
    printf("]}\n");
    fwrite(all->values, sizeof(float), all->count, stdout);
    fwrite(all->gradients, sizeof(float), all->count, stdout);
}

static QuernStatus run(Learner **learner, char *model, QuernError *err) {
    const TrainBatch batch = read_batch();
    const int max_rows = number("max_rows", "0");
    const LearnerParams params = {
        .model = {.threads = number("threads", "1"), .isa = setting("isa", NULL)},
        .max_rows = max_rows ? max_rows : batch.n_rows,
        .room = number("room", "0"),
        .rank = number("rank", "4"),
        .alpha = strtof(setting("alpha", "6"), NULL),
        .seed = number("seed", "0"),
        .targets = setting("targets", NULL),
        .start = setting("start", NULL),
    };
    Source *source;
    char *preset = strchr(model, '/') ? NULL : strchr(model, ':');
    if (preset) *preset++ = '\0';
    TRY(preset ? qn_source_shape(&source, model, preset, err)
               : qn_source_open(&source, model, 0, err));
    TRY(qn_learner_new(learner, source, &params, err));

    const float weight = strtof(setting("weight", "1"), NULL);
    double loss = 0, loss_alone;
    TRY(qn_learner_loss(*learner, &batch, &loss_alone, err));
    for (int i = number("runs", "1"); i > 0; i--)
        TRY(qn_learner_backward(*learner, &batch, weight, &loss, err));
    report(qn_learner_parameters(*learner), loss, loss_alone);
    return QUERN_OK;
}

int main(int argc, char **argv) {
    static char in[BUFSIZ], out[BUFSIZ]; /* so that every allocation is the library's */
    Learner *learner = NULL;
    QuernError err;
    if (argc < 2) return 2;
    setvbuf(stdin, in, _IOFBF, sizeof(in));
    setvbuf(stdout, out, _IOFBF, sizeof(out));
    settings = argv + 2;
    const QuernStatus status = run(&learner, argv[1], &err);
    if (status) fprintf(stderr, "%s\n", err.message);
    qn_learner_free(learner);
    return status != QUERN_OK;
}
