/* A group of tasks runs in two steps: each task's prefix in one sequence, and then each answer's
 * tail in a copy of it. Logits are asked for only where a token is scored. */
#include "study/tasks.h"

#include <math.h>
#include <stdlib.h>

#include "run/context.h"
#include "study/divergence.h"

/* Rows whose logits are held at once; the engine computes as many in a pass. */
enum { STEP = 128 };

typedef struct TaskTokens {
    size_t prefix; /* where it starts among the exam's tokens */
    int32_t n_prefix, n_cached;

    /* In a Winogrande task with a short end, llama-perplexity scores the first token of the second
     * option as if it followed the whole of the first sentence. Its figures depend on that. */
    bool second_follows_first;
} TaskTokens;

/* An answer's tokens after the prefix. Those from `first` to before `end` are scored. */
typedef struct AnswerTokens {
    size_t tail;
    int32_t first, end, n_run;
} AnswerTokens;

/* Preparing */

typedef struct Ids {
    int32_t *ids;
    size_t count;
} Ids;

static QuernStatus tokenize(const QuernVocab *vocab, const Text parts[3], Ids *out,
                            QuernError *err) {
    Buffer text = {0};
    for (int i = 0; i < 3; i++) buffer_add(&text, parts[i].data, parts[i].size);
    const QuernStatus status = text.failed
                                   ? FAIL_MEMORY(err)
                                   : quern_tokenize(vocab, (char *)text.data, text.size,
                                                    QUERN_ADD_SPECIAL, &out->ids, &out->count, err);
    free(text.data);
    return status;
}

static int32_t common_prefix(const Ids *texts, int32_t n_texts, size_t limit) {
    size_t length = limit;
    for (int32_t i = 1; i < n_texts; i++) {
        size_t same = 0;
        while (same < length && texts[i].ids[same] == texts->ids[same]) same++;
        length = same;
    }
    return (int32_t)length;
}

/* Winogrande scores the words after the option, if there are enough, and not the full stop. */
static QuernStatus narrow_to_ending(Exam *e, const Task *task, TaskTokens *t,
                                    const QuernVocab *vocab, QuernError *err) {
    enum { SHORT_TAIL = 3 };
    AnswerTokens *options = e->answers + task->first_answer;
    const bool skip_option = options[0].end > SHORT_TAIL && options[1].end > SHORT_TAIL;
    const int32_t first_length = options[0].end;
    for (int i = 0; i < 2; i++) {
        AnswerTokens *a = &options[i];
        if (skip_option) {
            Ids start;
            TRY(tokenize(vocab, (Text[3]){task->before, answers_of(e->set, task)[i].text, TEXT("")},
                         &start, err));
            free(start.ids);
            a->first = MIN(MAX((int32_t)start.count - t->n_prefix, a->first), a->end - 1);
        }
        if (a->end - a->first > 1) a->end--;
        a->n_run = a->end - 1;
    }
    t->second_follows_first = !options[1].first;
    if (t->second_follows_first) options[0].n_run = first_length;
    return QUERN_OK;
}

static QuernStatus prepare_task(Exam *e, size_t index, const QuernVocab *vocab, Ids *texts,
                                QuernError *err) {
    const Task *task = task_at(e->set, index);
    const bool has_gap = e->set->kind == TASKS_WINOGRANDE;
    size_t shortest = 0;
    for (int32_t i = 0; i < task->n_answers; i++) {
        const Text answer = answers_of(e->set, task)[i].text;
        const Text in_gap[] = {task->before, answer, task->after};
        const Text at_end[] = {task->before, TEXT(" "), answer};
        TRY(tokenize(vocab, has_gap ? in_gap : at_end, &texts[i], err));
        shortest = i ? MIN(shortest, texts[i].count) : texts[i].count;
        e->positions = MAX(e->positions, (int32_t)texts[i].count);
    }
    if (shortest < 2)
        return FAIL(err, QUERN_ERR_FORMAT, "task %d: too short to score", task->index + 1);

    TaskTokens *t = &e->tasks[index];
    AnswerTokens *answers = e->answers + task->first_answer;
    t->prefix = BUFFER_COUNT(e->tokens, int32_t);
    /* Each answer keeps a token to score. */
    t->n_cached = t->n_prefix = common_prefix(texts, task->n_answers, shortest - 1);
    buffer_add(&e->tokens, texts->ids, t->n_prefix * sizeof(int32_t));
    for (int32_t i = 0; i < task->n_answers; i++) {
        const int32_t n_tail = (int32_t)texts[i].count - t->n_prefix;
        /* Nothing predicts a text's first token, and its last predicts nothing. */
        answers[i] = (AnswerTokens){.tail = BUFFER_COUNT(e->tokens, int32_t),
                                    .first = !t->n_prefix,
                                    .end = n_tail,
                                    .n_run = n_tail - 1};
        buffer_add(&e->tokens, texts[i].ids + t->n_prefix, n_tail * sizeof(int32_t));
        t->n_cached += n_tail;
    }
    e->cached_tokens = MAX(e->cached_tokens, t->n_cached);
    e->sequences = MAX(e->sequences, task->n_answers);
    if (e->tokens.failed) return FAIL_MEMORY(err);
    return has_gap ? narrow_to_ending(e, task, t, vocab, err) : QUERN_OK;
}

QuernStatus qn_exam_prepare(Exam *e, const TaskSet *set, const QuernVocab *vocab, QuernError *err) {
    const size_t n_answers = BUFFER_COUNT(set->answers, Answer);
    *e = (Exam){.set = set,
                .tasks = calloc(task_count(set), sizeof(TaskTokens)),
                .answers = calloc(n_answers, sizeof(AnswerTokens)),
                .scores = calloc(n_answers, sizeof(double))};
    QuernStatus status = e->tasks && e->answers && e->scores ? QUERN_OK : FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < task_count(set); i++) {
        Ids texts[MAX_ANSWERS] = {0};
        status = prepare_task(e, i, vocab, texts, err);
        for (int32_t k = 0; k < task_at(set, i)->n_answers; k++) free(texts[k].ids);
    }
    return status;
}

void qn_exam_free(Exam *e) {
    free(e->tokens.data);
    free(e->tasks);
    free(e->answers);
    free(e->scores);
    *e = (Exam){0};
}

/* Running */

/* A token whose log-probability after a wanted row goes to an answer's score. */
typedef struct Target {
    int32_t wanted_index, token, answer;
} Target;

/* Rows gather here until they make a batch. */
typedef struct ExamRun {
    Exam *exam;
    QuernContext *ctx;
    int32_t vocab_size, max_rows, n_rows, n_wanted;
    int32_t *tokens, *sequences;
    bool *wanted;
    int32_t wanted_rows[STEP];
    Softmax softmaxes[STEP];
    Buffer targets;
    QuernError *err;
} ExamRun;

static void find_softmax(void *arg, int index, int thread) {
    ExamRun *r = arg;
    (void)thread;
    r->softmaxes[index] = qn_softmax(quern_logits(r->ctx, r->wanted_rows[index]), r->vocab_size);
}

static QuernStatus flush(ExamRun *r) {
    if (r->targets.failed) return FAIL_MEMORY(r->err);
    if (!r->n_rows) return QUERN_OK;
    const QuernBatch batch = {r->n_rows, r->tokens, r->sequences, .wanted = r->wanted};
    TRY(quern_eval(r->ctx, &batch, r->err));
    qn_pool_run(qn_context_pool(r->ctx), r->n_wanted, find_softmax, r);
    for (size_t i = 0; i < BUFFER_COUNT(r->targets, Target); i++) {
        const Target *t = (const Target *)r->targets.data + i;
        const double logprob = log_probability(&r->softmaxes[t->wanted_index], t->token);
        if (!isfinite(logprob)) return FAIL(r->err, QUERN_ERR_FORMAT, "its logits are not finite");
        r->exam->scores[t->answer] += logprob;
    }
    r->n_rows = r->n_wanted = 0;
    r->targets.size = 0;
    return QUERN_OK;
}

static int32_t token_at(const Exam *e, size_t index) {
    return ((const int32_t *)e->tokens.data)[index];
}

static QuernStatus add_row(ExamRun *r, size_t token_index, int32_t sequence) {
    if (r->n_rows == r->max_rows || r->n_wanted == STEP) TRY(flush(r));
    r->tokens[r->n_rows] = token_at(r->exam, token_index);
    r->sequences[r->n_rows] = sequence;
    r->wanted[r->n_rows++] = false;
    return QUERN_OK;
}

/* Scores a token of an answer's tail by the latest row. */
static void add_target(ExamRun *r, int32_t answer, int32_t index) {
    const int32_t row = r->n_rows - 1;
    if (!r->wanted[row]) r->wanted_rows[r->n_wanted++] = row;
    r->wanted[row] = true;
    const int32_t token = token_at(r->exam, r->exam->answers[answer].tail + index);
    buffer_add(&r->targets, &(Target){r->n_wanted - 1, token, answer}, sizeof(Target));
}

static QuernStatus add_prefix(ExamRun *r, size_t index, int32_t sequence) {
    const Task *task = task_at(r->exam->set, index);
    const TaskTokens *t = &r->exam->tasks[index];
    for (int32_t i = 0; i < t->n_prefix; i++) TRY(add_row(r, t->prefix + i, sequence));
    for (int32_t i = 0; i < task->n_answers - t->second_follows_first; i++)
        if (!r->exam->answers[task->first_answer + i].first)
            add_target(r, task->first_answer + i, 0);
    return QUERN_OK;
}

static QuernStatus add_tails(ExamRun *r, size_t index, int32_t sequence) {
    const Task *task = task_at(r->exam->set, index);
    for (int32_t i = 1; i < task->n_answers; i++)
        TRY(quern_sequence_copy(r->ctx, sequence + i, sequence, r->err));
    for (int32_t i = 0; i < task->n_answers; i++) {
        const int32_t answer = task->first_answer + i;
        const AnswerTokens *a = &r->exam->answers[answer];
        for (int32_t k = 0; k < a->n_run; k++) {
            TRY(add_row(r, a->tail + k, sequence + i));
            if (k + 1 >= a->first && k + 1 < a->end) add_target(r, answer, k + 1);
        }
        if (!i && r->exam->tasks[index].second_follows_first) add_target(r, answer + 1, 0);
    }
    return QUERN_OK;
}

/* The end of the tasks from `first` on that the context can hold together. */
static size_t group_end(const ExamRun *r, size_t first) {
    const Exam *e = r->exam;
    int32_t sequences = qn_context_capacity(r->ctx)->sequences;
    int32_t tokens = MAX(quern_context_length(r->ctx), e->cached_tokens);
    size_t end = first;
    for (; end < task_count(e->set); end++) {
        sequences -= task_at(e->set, end)->n_answers;
        tokens -= e->tasks[end].n_cached;
        if (end > first && (sequences < 0 || tokens < 0)) break;
    }
    return end;
}

static QuernStatus run_group(ExamRun *r, size_t first, size_t end) {
    const Exam *e = r->exam;
    for (int32_t i = 0; i < qn_context_capacity(r->ctx)->sequences; i++)
        quern_sequence_drop(r->ctx, i);
    for (int step = 0; step < 2; step++) {
        int32_t sequence = 0;
        for (size_t i = first; i < end; i++) {
            TRY((step ? add_tails : add_prefix)(r, i, sequence));
            sequence += task_at(e->set, i)->n_answers;
        }
        TRY(flush(r));
    }
    for (const Task *task = task_at(e->set, first); task < task_at(e->set, end); task++)
        for (int32_t i = task->first_answer; i < task->first_answer + task->n_answers; i++)
            e->scores[i] /= e->answers[i].end - e->answers[i].first;
    return QUERN_OK;
}

static QuernStatus run_groups(ExamRun *r, const ExamParams *params) {
    const Exam *e = r->exam;
    if (!r->tokens || !r->sequences || !r->wanted) return FAIL_MEMORY(r->err);
    TRY(qn_check_ids((const int32_t *)e->tokens.data, BUFFER_COUNT(e->tokens, int32_t),
                     r->vocab_size, "the tasks", r->err));
    for (size_t first = 0, end; first < task_count(e->set); first = end) {
        end = group_end(r, first);
        TRY(run_group(r, first, end));
        TRY(params->scored(params->arg, end, r->err));
    }
    return QUERN_OK;
}

QuernStatus qn_exam_run(Exam *exam, QuernContext *ctx, const ExamParams *params, QuernError *err) {
    const int32_t max_rows = MIN(params->batch, quern_context_length(ctx));
    ExamRun r = {.exam = exam,
                 .ctx = ctx,
                 .vocab_size = quern_model_vocab_size(qn_context_model(ctx)),
                 .max_rows = max_rows,
                 .tokens = calloc(max_rows, sizeof(int32_t)),
                 .sequences = calloc(max_rows, sizeof(int32_t)),
                 .wanted = calloc(max_rows, sizeof(bool)),
                 .err = err};
    const QuernStatus status = run_groups(&r, params);
    free(r.tokens);
    free(r.sequences);
    free(r.wanted);
    free(r.targets.data);
    return status;
}

int32_t qn_exam_choice(const Exam *exam, const Task *task) {
    const double *scores = exam->scores + task->first_answer;
    if (exam->set->kind == TASKS_WINOGRANDE) return scores[1] >= scores[0];
    int32_t best = 0;
    for (int32_t i = 1; i < task->n_answers; i++)
        if (scores[i] > scores[best]) best = i;
    return best;
}
