/* Embedding: the jobs take turns to put a text into each pass. Of the texts that need several
 * passes, one at a time gets every other pass. */
#include <stdlib.h>

#include "base/clock.h"
#include "serve/engine.h"

_Static_assert(MAX_EMBED_BATCH <= (int)MAX_SLOTS, "a pass's texts must fit in `members`");

static QuernStatus keep_result(void *arg, const Embedded *result, QuernError *err) {
    Scheduler *s = arg;
    Task *task = s->n_embedded < s->n_members ? s->members[s->n_embedded++] : s->long_text;
    const size_t size = (size_t)result->n_rows * result->width * sizeof(float);
    task->values = malloc(size);
    if (!task->values) return FAIL_MEMORY(err);
    task->out.embedded = *result;
    task->out.embedded.index = task - task->job->tasks;
    task->out.embedded.values = memcpy(task->values, result->values, size);
    return QUERN_OK;
}

QuernStatus qn_texts_init(Scheduler *s, QuernModel *model, QuernError *err) {
    const SchedulerParams *p = &s->params;
    const EmbedParams params = {.context = p->context,
                                .normalizing = p->normalizing,
                                .truncate = p->truncate,
                                .literal = p->literal,
                                .sink = keep_result,
                                .arg = s};
    Embedding embedding;
    if (!p->vocab) return FAIL(err, QUERN_ERR_ARGUMENT, "an encoder needs its vocabulary");
    TRY(qn_source_embedding(qn_model_source(model), &embedding, err));
    TRY(qn_embedder_new(&s->embedder, model, p->vocab, &params, err));
    s->info.pooling = embedding.pooling;
    s->info.width = qn_embedder_width(s->embedder);
    s->info.max_tokens = qn_embedder_max_tokens(s->embedder);
    return QUERN_OK;
}

QuernStatus qn_submit_texts(Scheduler *s, Job **job, const EmbedInput *texts, size_t n_texts,
                            QuernError *err) {
    TRY(qn_job_new(s, job, TASK_TEXT, n_texts, err));
    EmbedReader *reader;
    QuernStatus status = qn_embed_reader_new(&reader, s->embedder, err);
    for (size_t i = 0; i < n_texts && !status; i++) {
        status = qn_embed_read(reader, &texts[i], &(*job)->tasks[i].to_embed, err);
        if (status) qn_name_input(*job, i, err);
    }
    qn_embed_reader_free(reader);
    return qn_job_start(job, status, err);
}

static void take_texts(Scheduler *s) {
    for (Job *job = s->queue; job;) {
        const EmbedTokens *tokens = &job->waiting->to_embed;
        if (!qn_embedder_is_long(s->embedder, tokens)) {
            if (!qn_embedder_put(s->embedder, tokens)) return;
            s->members[s->n_members++] = qn_queue_take(s, job);
            s->stats.prompt_tokens += tokens->count;
        } else if (s->long_text) {
            job = job->next;
            continue;
        } else {
            s->long_text = qn_queue_take(s, job);
        }
        job = s->queue;
    }
}

static double count_pass(Scheduler *s, double start) {
    const double seconds = qn_seconds() - start;
    s->stats.prompt_seconds += seconds;
    s->stats.prompt_passes++;
    return seconds;
}

static void run_short_texts(Scheduler *s) {
    const double start = qn_seconds();
    const int n_texts = s->n_members;
    QuernError err;
    s->n_embedded = 0;
    const QuernStatus status = qn_embedder_flush(s->embedder, &err);
    if (status) qn_check_device(s, &err);
    const double seconds = count_pass(s, start);
    for (int i = 0; i < n_texts; i++) {
        Task *task = s->members[i];
        task->timings = (Timings){.n_prompt = task->to_embed.count, .prompt_seconds = seconds};
        if (status) task->error = err;
        s->n_members--;
        qn_task_end(s, task, task->values ? FINISH_EOS : FINISH_FAILED);
    }
}

static void advance_long_text(Scheduler *s) {
    const double start = qn_seconds();
    Task *task = s->long_text;
    int n_done = task->timings.n_prompt;
    const QuernStatus status =
        qn_embedder_advance(s->embedder, &task->to_embed, &n_done, &task->error);
    if (status) qn_check_device(s, &task->error);
    s->stats.prompt_tokens += n_done - task->timings.n_prompt;
    task->timings.n_prompt = n_done;
    task->timings.prompt_seconds += count_pass(s, start);
    if (!status && !task->values) return;
    s->long_text = NULL;
    qn_task_end(s, task, status ? FINISH_FAILED : FINISH_EOS);
}

void qn_embed_texts(Scheduler *s) {
    take_texts(s);
    qn_show_stats(s);
    if (s->n_members) run_short_texts(s);
    if (s->long_text) advance_long_text(s);
}
