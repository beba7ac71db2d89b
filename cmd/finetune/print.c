/* What a run shows: the examples of a dry run, its steps and its outcome. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "cli/json_out.h"
#include "job.h"
#include "tokenizer/encode.h"

static bool prints_prose(void) {
    return !cli.json && cli.verbosity >= 0 && !(flags.output && qn_is_stdout(flags.output)) &&
           !(flags.plot && qn_is_stdout(flags.plot));
}

/* A dry run */

/* Spells the next run of tokens that are all targets, or all not. */
static bool take_span(const QuernVocab *vocab, Ids ids, size_t *at, Buffer *span) {
    const int32_t mark = ids.at[*at] & IS_TARGET;
    span->size = 0;
    for (; *at < ids.count && (ids.at[*at] & IS_TARGET) == mark; ++*at) {
        const Text piece = qn_token_piece(vocab, id_of(ids.at[*at]));
        buffer_add(span, piece.data, piece.size);
    }
    return mark;
}

static const char *spelling_of(const Buffer *span) {
    return span->size ? (const char *)span->data : "";
}

/* Labels are as transformers takes them. */
static json_t *example_json(const QuernVocab *vocab, const TrainText *text, Ids ids, Buffer *span) {
    json_t *tokens = json_array(), *labels = json_array(), *targets = json_array();
    for (size_t i = 0; i < ids.count; i++) {
        list_add(&tokens, json_integer(id_of(ids.at[i])));
        list_add(&labels, json_integer(ids.at[i] & IS_TARGET ? id_of(ids.at[i]) : -100));
    }
    for (size_t at = 0; at < ids.count;)
        if (take_span(vocab, ids, &at, span))
            list_add(&targets, json_bytes(spelling_of(span), span->size));
    return json_pack("{so sb so so so}", "line",
                     text->line ? json_integer(text->line) : json_null(), "held_out",
                     text->is_held_out, "tokens", tokens, "labels", labels, "targets", targets);
}

static void print_example(const QuernVocab *vocab, const TrainText *text, size_t number, Ids ids,
                          Buffer *span) {
    const bool colors = use_color(stdout);
    printf("%s %zu%s: ", text->line ? "line" : "window", text->line ? text->line : number,
           text->is_held_out ? ", held out" : "");
    for (size_t at = 0; at < ids.count;) {
        const bool is_target = take_span(vocab, ids, &at, span);
        if (is_target) fputs(colors ? "\033[32m«" : "«", stdout);
        print_escaped(stdout, spelling_of(span), span->size);
        if (is_target) fputs(colors ? "»\033[0m" : "»", stdout);
    }
    putchar('\n');
}

QuernStatus print_examples(const FinetuneJob *job, QuernError *err) {
    Buffer span = {0};
    QuernStatus status = QUERN_OK;
    for (size_t i = 0; i < count_texts(&job->data) && !status && flush_output(); i++) {
        const TrainText *text = text_number(&job->data, i);
        const Ids ids = {tokens_of(&job->data, text), text->length};
        if (cli.json)
            status = print_json(example_json(job->vocab, text, ids, &span), err);
        else
            print_example(job->vocab, text, i + 1, ids, &span);
        if (span.failed) status = FAIL_MEMORY(err);
    }
    free(span.data);
    return status;
}

/* Training */

void print_plan(const FinetuneJob *job) {
    const DataTotals *d = &job->training;
    const RateSchedule *s = &job->params.schedule;
    if (flags.seed < 0) report_note("the seed is %u", job->origin.seed);
    if (!prints_prose()) return;
    printf("%zu %s%s of %zu tokens, with the loss on %zu; %zu more held out\n", d->n_texts,
           job->is_plain ? "window" : "example", d->n_texts == 1 ? "" : "s", d->n_rows,
           d->n_targets, job->held_out.n_texts);
    printf("%d step%s at a rate of up to %.3g\n", s->n_steps, s->n_steps == 1 ? "" : "s", s->peak);
    flush_output();
}

/* Of the steps since the last milestone. */
static double recent_loss(const TrainLoop *t) {
    const int32_t step = t->progress.step, n = (step - 1) % t->params.eval_every + 1;
    double sum = 0;
    for (int32_t i = 0; i < n; i++) sum += t->losses[step - i].training;
    return sum / n;
}

/* The bar's own clock would start again with each new loss in its label. */
void show_progress(const FinetuneJob *job) {
    const TrainLoop *t = &job->loop;
    const int32_t step = t->progress.step, n_steps = t->params.schedule.n_steps;
    char left[40] = "", loss[32] = "", label[128];
    if (step > job->start_step) {
        const double each = (qn_seconds() - job->start_time) / (step - job->start_step);
        const long seconds = lround(each * (n_steps - step));
        snprintf(left, sizeof(left), "%ld:%02ld:%02ld left, ", seconds / 3600, seconds / 60 % 60,
                 seconds % 60);
    }
    if (step) snprintf(loss, sizeof(loss), "loss %.4g, ", t->losses[step].training);
    snprintf(label, sizeof(label), "%s%sstep %d/%d", left, loss, step, n_steps);
    progress_show(label, step, n_steps);
}

static double tokens_per_second(const StepReport *r) {
    return (double)r->n_rows / fmax(r->seconds, 1e-9);
}

static json_t *step_json(const TrainLoop *t) {
    const TrainProgress *p = &t->progress;
    const StepReport *r = &p->last;
    const Losses *losses = &t->losses[p->step];
    json_t *object = json_pack("{si sf sf si sf sf sf sI sI sf}", "step", p->step, "loss",
                               losses->training, "tokens_per_second", tokens_per_second(r), "steps",
                               t->params.schedule.n_steps, "epoch", r->epoch, "lr", r->rate,
                               "grad_norm", r->gradient_norm, "tokens", (json_int_t)r->n_rows,
                               "targets", (json_int_t)r->n_targets, "seconds", r->seconds);
    if (p->step == 1 && t->held_out.count)
        object_add(&object, "start_val_loss", json_real(t->losses[0].held_out));
    if (isnan(losses->held_out)) return object;
    object_add(&object, "val_loss", json_real(losses->held_out));
    object_add(&object, "kept_step", json_integer(p->kept_step));
    return object;
}

static void print_milestone(const TrainLoop *t) {
    const int32_t step = t->progress.step;
    const int width = snprintf(NULL, 0, "%d", t->params.schedule.n_steps);
    printf("step %*d", width, step);
    if (t->held_out.count) printf("  held-out loss %7.4f", t->losses[step].held_out);
    if (step)
        printf("  loss %7.4f  %.1f tokens/s", recent_loss(t), tokens_per_second(&t->progress.last));
    putchar('\n');
}

QuernStatus print_step(const FinetuneJob *job, QuernError *err) {
    const TrainLoop *t = &job->loop;
    const bool is_start = !t->progress.step;
    if (is_start && !t->held_out.count) return QUERN_OK;
    if (is_start && !prints_prose()) {
        report_note("the held-out loss starts at %.4f", t->losses[0].held_out);
    } else if (cli.json) {
        progress_clear();
        TRY(print_json(step_json(t), err));
    } else if (prints_prose() && is_milestone(t)) {
        progress_clear();
        print_milestone(t);
    }
    return QUERN_OK;
}

void print_outcome(const FinetuneJob *job) {
    const TrainLoop *t = &job->loop;
    const int32_t step = t->progress.kept_step;
    if (!flags.output) return;
    if (!step)
        report_warning("the held-out loss never fell, so the adapter is as it started; try a lower "
                       "--lr, or --keep last");
    if (!prints_prose()) return;
    print_escaped(stdout, flags.output, strlen(flags.output));
    printf(": the adapter of step %d", step);
    if (t->held_out.count) printf(", with a held-out loss of %.4f", t->losses[step].held_out);
    putchar('\n');
}
