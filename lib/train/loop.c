#include "train/loop.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"

static QuernStatus open_loader(Loader *loader, const Dataset *data, const TrainParams *params,
                               QuernError *err) {
    return qn_loader_init(loader, data, false, params->shuffles ? &params->seed : NULL, err);
}

QuernStatus qn_count_steps(const Dataset *data, const TrainParams *params, int32_t n_epochs,
                           int32_t most, int32_t *n_steps, QuernError *err) {
    Loader loader;
    TRY(open_loader(&loader, data, params, err));
    for (*n_steps = 0; *n_steps < most && loader.n_epochs < n_epochs; ++*n_steps)
        qn_loader_next(&loader, params->limits);
    free(loader.order);
    return QUERN_OK;
}

QuernStatus qn_loop_init(TrainLoop *t, Learner *learner, const Dataset *data,
                         const TrainParams *params, QuernError *err) {
    *t = (TrainLoop){.params = *params,
                     .learner = learner,
                     .parameters = qn_learner_parameters(learner),
                     .progress = {.judged = -1, .kept_step = -1}};
    TRY(open_loader(&t->loader, data, params, err));
    TRY(qn_loader_init(&t->held_out, data, true, NULL, err));
    TRY(qn_packer_init(&t->packer, params->max_rows, err));
    t->losses = calloc((size_t)params->schedule.n_steps + 1, sizeof(*t->losses));
    t->moments = calloc(t->parameters->count, count_moments(&params->optimizer) * sizeof(float));
    t->kept = calloc(t->parameters->count, sizeof(float));
    if (!t->losses || !t->moments || !t->kept) return FAIL_MEMORY(err);
    t->losses[0] = (Losses){NAN, NAN};
    return QUERN_OK;
}

void qn_loop_free(TrainLoop *t) {
    free(t->loader.order);
    free(t->held_out.order);
    free(t->packer.lengths);
    free(t->losses);
    free(t->moments);
    free(t->kept);
    *t = (TrainLoop){0};
}

static QuernStatus check_finite(TrainLoop *t, double value, const char *what, int32_t step,
                                QuernError *err) {
    if (isfinite(value)) return QUERN_OK;
    t->diverged = true;
    return FAIL(err, QUERN_ERR_FORMAT, "step %d: %s is not finite", step, what);
}

static void keep_values(TrainLoop *t) {
    memcpy(t->kept, t->parameters->values, t->parameters->count * sizeof(float));
    t->progress.kept_step = t->progress.step;
}

static StepReport measure(const Dataset *data, TextList list) {
    StepReport report = {0};
    for (size_t i = 0; i < list.count; i++) {
        report.n_rows += text_number(data, list.numbers[i])->length - 1;
        report.n_targets += text_number(data, list.numbers[i])->n_targets;
    }
    return report;
}

/* The mean is over all the list's targets, so that it does not depend on how passes divide them. */
static QuernStatus mean_loss(TrainLoop *t, TextList list, bool with_gradients, double *mean,
                             QuernError *err) {
    const double n_targets = (double)measure(t->loader.data, list).n_targets;
    double sum = 0;
    while (list.count && isfinite(sum)) {
        t->stopped = t->params.should_stop && t->params.should_stop();
        if (t->stopped) break;
        const TrainBatch batch = qn_pack(&t->packer, t->loader.data, &list);
        double loss;
        if (with_gradients)
            TRY(qn_learner_backward(t->learner, &batch, (float)(1 / n_targets), &loss, err));
        else
            TRY(qn_learner_loss(t->learner, &batch, &loss, err));
        sum += loss;
    }
    *mean = sum / n_targets;
    return QUERN_OK;
}

static QuernStatus evaluate(TrainLoop *t, QuernError *err) {
    const TrainProgress *p = &t->progress;
    double loss;
    TRY(mean_loss(t, (TextList){t->held_out.order, t->held_out.count}, false, &loss, err));
    if (t->stopped) return QUERN_OK;
    TRY(check_finite(t, loss, "the held-out loss", p->step, err));
    t->losses[p->step].held_out = loss;
    if (!keeps_best(t) || p->kept_step < 0 || loss < t->losses[p->kept_step].held_out)
        keep_values(t);
    return QUERN_OK;
}

/* No later step would show that the last update spoiled the adapter, so it runs on a few tokens. */
static QuernStatus try_last_update(TrainLoop *t, QuernError *err) {
    enum { TRIAL_ROWS = 16 };
    TrainBatch batch = qn_pack(&t->packer, t->loader.data, &(TextList){t->loader.order, 1});
    batch.n_rows = t->packer.lengths[0] = MIN(batch.n_rows, TRIAL_ROWS);
    batch.targets = batch.tokens;
    double loss;
    TRY(qn_learner_loss(t->learner, &batch, &loss, err));
    TRY(check_finite(t, loss, "the loss after it", t->progress.step, err));
    keep_values(t);
    return QUERN_OK;
}

QuernStatus qn_loop_judge(TrainLoop *t, QuernError *err) {
    if (t->held_out.count && is_milestone(t))
        TRY(evaluate(t, err));
    else if (t->progress.step == t->params.schedule.n_steps)
        TRY(try_last_update(t, err));
    if (!t->stopped) t->progress.judged = t->progress.step;
    return QUERN_OK;
}

QuernStatus qn_loop_step(TrainLoop *t, QuernError *err) {
    const double start = qn_seconds();
    const Parameters *p = t->parameters;
    const int32_t step = t->progress.step + 1;
    const TextList list = qn_loader_next(&t->loader, t->params.limits);
    double loss;
    memset(p->gradients, 0, p->count * sizeof(float));
    TRY(mean_loss(t, list, true, &loss, err));
    if (t->stopped) return QUERN_OK;

    const Update update = {.step = step,
                           .rate = qn_scheduled_rate(&t->params.schedule, step - 1),
                           .gradient_norm = qn_euclidean_norm(p->gradients, p->count),
                           .gradients = p->gradients,
                           .values = p->values,
                           .moments = t->moments,
                           .count = p->count};
    TRY(check_finite(t, loss, "the loss", step, err));
    TRY(check_finite(t, update.gradient_norm, "the gradient", step, err));
    if (!keeps_best(t)) keep_values(t);
    qn_optimize(&t->params.optimizer, &update);
    TRY(check_finite(t, qn_euclidean_norm(p->values, p->count), "the update", step, err));

    StepReport report = measure(t->loader.data, list);
    report.rate = update.rate;
    report.gradient_norm = update.gradient_norm;
    report.epoch = t->loader.n_epochs + (double)t->loader.at / (double)t->loader.count;
    report.seconds = qn_seconds() - start;
    t->progress.last = report;
    t->progress.step = step;
    t->losses[step] = (Losses){loss, NAN};
    return QUERN_OK;
}
