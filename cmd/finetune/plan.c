/* From the flags, the model's header and the data to a plan. No weight is loaded yet. */
#include <stdlib.h>

#include "base/math.h"
#include "cli/json_out.h"
#include "common/input.h"
#include "common/outputs.h"
#include "jinja/template.h"
#include "job.h"
#include "model/embedding.h"

typedef struct ModelFacts {
    int32_t width, vocab_size, context_length, max_positions;
} ModelFacts;

static QuernStatus open_model(FinetuneJob *job, ModelFacts *facts, QuernError *err) {
    if (flags.shape) {
        TRY(qn_source_shape(&job->source, flags.shape, flags.type, err));
        TRY(override_model(job->source, err));
    } else {
        TRY(open_model_source(&job->source, job->model_path, err));
        add_model_files(&job->inputs, job->source);
    }
    TRY(qn_source_need_decoder(job->source, err));
    Graph graph = {0};
    ModelInfo info = {0};
    const QuernStatus status = qn_source_graph(job->source, &graph, &info, err);
    *facts = (ModelFacts){.vocab_size = graph.vocab_size,
                          .context_length = MAX(info.context_length, 2),
                          .max_positions = graph.max_positions};
    qn_graph_free(&graph);
    const GgufTensor *table = qn_gguf_tensor(qn_source_gguf(job->source), "token_embd.weight");
    facts->width = table ? (int32_t)table->dims[0] : 1;
    return status;
}

static QuernStatus read_whole(FinetuneJob *job, const char *path, const char **name, char **text,
                              size_t *size, QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    *name = input.name;
    buffer_add(&job->inputs, &input.id, sizeof(input.id));
    const QuernStatus status = input_read_settings(&input, MAX_DATA_BYTES, text, size, err);
    input_close(&input);
    return status;
}

/* Chat */

static QuernStatus open_given_template(FinetuneJob *job, QuernError *err) {
    const char *name = "--chat-template";
    char *text = NULL;
    size_t size = 0;
    if (flags.template_file) TRY(read_whole(job, flags.template_file, &name, &text, &size, err));
    const Text source = flags.template ? text_of(flags.template) : (Text){text, size};
    QuernStatus status = qn_chat_check_name(source, err);
    if (!status) status = qn_chat_open(&job->reader.chat, job->vocab, source, err);
    if (status) qn_error_prefix(err, name);
    free(text);
    return status;
}

/* A template that prints the date gets that of the run's start, or a run that was resumed on a
 * later day would have other data. */
static QuernStatus set_variables(FinetuneJob *job, QuernError *err) {
    json_error_t error;
    json_auto_t *given = json_loads(flags.template_variables ? flags.template_variables : "{}",
                                    JSON_REJECT_DUPLICATES, &error);
    if (json_ran_out()) return FAIL_MEMORY(err);
    if (!json_is_object(given))
        return FAIL(err, QUERN_ERR_FORMAT, "--chat-template-kwargs: %s",
                    given ? "not a JSON object" : error.text);
    json_t **all = &job->reader.variables;
    *all = json_pack("{sI}", TEMPLATE_TIME, (json_int_t)job->origin.time);
    if (flags.reasoning != REASONING_AUTO)
        object_add(all, "enable_thinking", json_boolean(flags.reasoning == REASONING_ON));
    return json_object_update(*all, given) ? FAIL_MEMORY(err) : QUERN_OK;
}

/* Data */

static void warn_of_losses(const DataReader *r, const char *name) {
    static const char *const fates[] = {
        [OVERLONG_SKIP] = "skipped", [OVERLONG_TRUNCATE] = "truncated", [OVERLONG_SPLIT] = "split"};
    const DataTally *t = &r->tally;
    if (t->n_overlong)
        report_warning("%s: %s %zu example%s of over %d tokens, from line %zu on", name,
                       fates[r->overlong], t->n_overlong, t->n_overlong == 1 ? "" : "s",
                       r->max_length, t->first_overlong);
    if (t->n_lost_reasoning)
        report_warning("%s: the chat template leaves out the reasoning of %zu answer%s", name,
                       t->n_lost_reasoning, t->n_lost_reasoning == 1 ? "" : "s");
    if (r->chats && !t->n_conversations)
        report_warning("%s: has no messages or prompts, so the chat template is not used", name);
}

static QuernStatus read_side(FinetuneJob *job, const char *path, bool held_out, QuernError *err) {
    const char *name;
    char *text;
    size_t size;
    TRY(read_whole(job, path, &name, &text, &size, err));
    const QuernStatus status =
        read_examples(&job->reader, &job->data, held_out, name, text, size, err);
    free(text);
    if (!status) warn_of_losses(&job->reader, name);
    return status;
}

static QuernStatus read_data(FinetuneJob *job, QuernError *err) {
    TRY(open_model_vocab(&job->vocab, job->model_path, err));
    job->reader.vocab = job->vocab;
    if (flags.template || flags.template_file) TRY(open_given_template(job, err));
    TRY(set_variables(job, err));
    if (flags.held_out) TRY(input_check(flags.held_out, err));
    TRY(read_side(job, flags.data, false, err));
    job->is_plain = job->reader.tally.is_plain;
    if (flags.held_out) return read_side(job, flags.held_out, true, err);
    return qn_dataset_split(&job->data, flags.val_split, job->origin.seed, err);
}

/* Enough windows to fill a step, and an epoch is one step. */
static QuernStatus draw_data(FinetuneJob *job, QuernError *err) {
    const DataReader *r = &job->reader;
    const int32_t n_windows = flags.batch ? flags.batch : MAX(flags.batch_rows / r->window, 1);
    const size_t count = (size_t)n_windows * r->window + 1;
    if (count > MAX_DATASET_TOKENS)
        return FAIL(err, QUERN_ERR_FULL, "--batch: passes the limit of %d tokens",
                    MAX_DATASET_TOKENS);
    int32_t *tokens = calloc(count, sizeof(*tokens));
    if (!tokens) return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)(hash64(hash64(job->origin.seed) + i) % r->vocab_size) | IS_TARGET;
    const QuernStatus status =
        qn_dataset_add_windows(&job->data, tokens, count, 0, r->window, (TrainText){0}, err);
    free(tokens);
    job->is_plain = true;
    return status ? status : qn_dataset_split(&job->data, MAX(flags.val_split, 0), 0, err);
}

static QuernStatus check_data(const FinetuneJob *job, const ModelFacts *model, QuernError *err) {
    const int32_t longest = MAX(job->training.longest, job->held_out.longest);
    if (model->max_positions && longest > model->max_positions) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: has %d positions, too few for %d tokens",
                     job->model_path, model->max_positions, longest);
        qn_error_hint(err, "give -c %d", model->max_positions);
        return QUERN_ERR_ARGUMENT;
    }
    if (longest > model->context_length)
        report_warning("-c %d: the model was made for %d tokens", flags.context,
                       model->context_length);
    if (flags.val_split > 0 && !job->held_out.n_texts)
        report_warning("--val-split: nothing is held out, as the data has only one %s",
                       job->is_plain ? "window; a lower -c makes more" : "example");
    if (!flags.batch && flags.batch_rows && flags.batch_rows < job->training.longest)
        report_warning("-b %d: counts tokens, and an example has up to %d; --batch counts examples",
                       flags.batch_rows, job->training.longest);
    return QUERN_OK;
}

/* Steps */

static QuernStatus count_steps(FinetuneJob *job, QuernError *err) {
    int32_t *n_steps = &job->params.schedule.n_steps;
    *n_steps = flags.steps;
    if (flags.steps && !flags.epochs) return QUERN_OK;
    TRY(qn_count_steps(&job->data, &job->params, flags.epochs ? flags.epochs : USUAL_EPOCHS,
                       flags.steps ? flags.steps : MAX_TRAIN_STEPS + 1, n_steps, err));
    if (*n_steps <= MAX_TRAIN_STEPS) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "--epochs: the run would pass the limit of %d steps",
                MAX_TRAIN_STEPS);
}

/* Ten times in a run, but with at least twice as many tokens trained between as are held out. */
static QuernStatus space_evaluations(FinetuneJob *job, QuernError *err) {
    int32_t per_epoch;
    TRY(qn_count_steps(&job->data, &job->params, 1, INT32_MAX, &per_epoch, err));
    const size_t least = 2 * job->held_out.n_rows * per_epoch / job->training.n_rows;
    const size_t tenth = DIV_UP(job->params.schedule.n_steps, 10);
    job->params.eval_every = (int32_t)MIN(MAX(tenth, least), MAX_TRAIN_STEPS);
    return QUERN_OK;
}

static QuernStatus plan_rates(TrainParams *p, const ModelFacts *model, QuernError *err) {
    RateSchedule *s = &p->schedule;
    /* Adam moves every weight by about the rate, and a wider matrix adds up more such moves. */
    if (s->peak < 0)
        s->peak =
            (p->optimizer.kind == OPTIMIZER_SGD ? 100.0F : 1.0F) / (float)MAX(model->width, 1000);
    if (s->n_warmup < 0) s->n_warmup = MIN(s->n_steps / 10, 100);
    if (s->n_warmup >= s->n_steps)
        report_warning("--warmup-steps %d: the run has only %d, so the rate never reaches --lr",
                       s->n_warmup, s->n_steps);
    s->least = MAX(s->least, 0); /* llama.cpp has -1 for none */
    if (s->least <= s->peak) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "--lr-min: %g is above the peak rate of %g", s->least,
                s->peak);
}

static QuernStatus plan_steps(FinetuneJob *job, const ModelFacts *model, QuernError *err) {
    TrainParams *p = &job->params;
    *p = flags.train;
    p->seed = job->origin.seed;
    p->keeps_last = flags.keep;
    p->max_rows = MAX(flags.pass_rows, MAX(job->training.longest, job->held_out.longest));
    p->limits = (StepLimits){.n_texts = job->is_plain ? 1 : USUAL_BATCH, .n_rows = INT32_MAX};
    if (flags.batch)
        p->limits.n_texts = flags.batch;
    else if (flags.batch_rows)
        p->limits = (StepLimits){.n_texts = INT32_MAX, .n_rows = flags.batch_rows};
    TRY(count_steps(job, err));
    if (!p->eval_every) TRY(space_evaluations(job, err));
    return plan_rates(p, model, err);
}

QuernStatus plan_run(FinetuneJob *job, QuernError *err) {
    ModelFacts model;
    TRY(open_model(job, &model, err));
    DataReader *r = &job->reader;
    *r = flags.reader;
    r->vocab_size = model.vocab_size;
    r->window = flags.context ? flags.context : MIN(USUAL_WINDOW, model.context_length);
    r->max_length = flags.context ? flags.context : MIN(USUAL_MAX_LENGTH, model.context_length);
    TRY(flags.shape ? draw_data(job, err) : read_data(job, err));
    job->training = qn_dataset_totals(&job->data, false);
    job->held_out = qn_dataset_totals(&job->data, true);
    TRY(check_data(job, &model, err));
    return plan_steps(job, &model, err);
}
