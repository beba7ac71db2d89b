/* --hellaswag, --winogrande and --multiple-choice: each model in turn on the same tasks. */
#include <math.h>
#include <stdlib.h>

#include "cli/json_out.h"
#include "common/input.h"
#include "job.h"
#include "results.h"
#include "study/tasks.h"

enum {
    MAX_TASK_FILE = 1 << 28,

    /* Enough tasks at once to fill the engine's passes. */
    USUAL_SEQUENCES = 32,
    USUAL_TOKENS = 2048,
};

typedef struct Tally {
    size_t n_tasks, n_correct, n_answers;
} Tally;

typedef struct Sitting {
    const PerplexityJob *job;
    const char *label;
    Exam exam;
    Tally tally;
    QuernModel *model;
    QuernContext *ctx;
} Sitting;

/* Figures */

static double accuracy(Tally t) {
    return (double)t.n_correct / (double)t.n_tasks;
}

static double chance(Tally t) {
    return (double)t.n_tasks / (double)t.n_answers;
}

static double standard_error(double share, Tally t) {
    return t.n_tasks > 1 ? sqrt(share * (1 - share) / (double)(t.n_tasks - 1)) : 0;
}

/* An end of Wilson's 95% interval: side is -1 or 1. */
static double wilson(Tally t, int side) {
    const double z = 1.95996398454, n = (double)t.n_tasks, p = accuracy(t);
    const double reach = z * sqrt(p * (1 - p) / n + z * z / (4 * n * n));
    return fmin(fmax((p + z * z / (2 * n) + side * reach) / (1 + z * z / n), 0), 1);
}

/* Output. Scripts read one model's lines, so those are llama-perplexity's. */

static bool prints_lines(const PerplexityJob *job) {
    return !cli.json && job->n_models == 1;
}

static void print_task(const Sitting *s, const Task *task) {
    const Tally t = s->tally;
    const double percent = 100 * accuracy(t), *scores = s->exam.scores + task->first_answer;
    switch (s->job->task_kind) {
    case TASKS_HELLASWAG:
        if (t.n_tasks == 1) puts("task\tacc_norm\t95% confidence interval");
        printf("%zu\t%.8f%%\t[%.4f%%, %.4f%%]\n", t.n_tasks, percent, 100 * wilson(t, -1),
               100 * wilson(t, 1));
        break;
    case TASKS_WINOGRANDE:
        printf("%zu\t%.4f\t%10.6f  %10.6f  %d  %d\n", t.n_tasks, percent, scores[0], scores[1],
               qn_exam_choice(&s->exam, task) + 1, answers_of(s->exam.set, task)->correct ? 1 : 2);
        break;
    case TASKS_MULTIPLE_CHOICE:
        if (t.n_tasks == 1) puts("task\tacc_norm");
        printf("%zu\t%.8f\n", t.n_tasks, percent);
        break;
    }
}

static void print_closing(TaskKind kind, Tally t) {
    const double percent = 100 * accuracy(t), error = 100 * standard_error(accuracy(t), t);
    if (kind == TASKS_WINOGRANDE)
        printf("\nFinal Winogrande score(%zu tasks): %.4f +/- %.4f\n", t.n_tasks, percent, error);
    if (kind == TASKS_MULTIPLE_CHOICE)
        printf("\nFinal result: %.4f +/- %.4f\nRandom chance: %.4f +/- %.4f\n", percent, error,
               100 * chance(t), 100 * standard_error(chance(t), t));
}

static void print_row(const Sitting *s, bool is_first) {
    static const TableColumn columns[] = {{"tasks", 6}, {"accuracy", 15}, {"95% interval", 17}};
    const Tally t = s->tally;
    int width = 0;
    for (size_t i = 0; i < s->job->n_models; i++)
        width = MAX(width, name_width(s->job->models[i].label));
    if (is_first) print_table_head(columns, COUNT(columns), width);
    print_name_cell(s->label, width);
    printf(" %6zu | %6.2f%% ± %5.2f | %6.2f to %6.2f%% |\n", t.n_tasks, 100 * accuracy(t),
           100 * standard_error(accuracy(t), t), 100 * wilson(t, -1), 100 * wilson(t, 1));
}

static json_t *task_json(const Exam *exam, const Task *task) {
    const int32_t choice = qn_exam_choice(exam, task);
    json_t *scores = json_array();
    for (int32_t i = 0; i < task->n_answers; i++)
        list_add(&scores, json_real(exam->scores[task->first_answer + i]));
    return json_pack("{si si sb so}", "index", task->index, "choice", choice, "correct",
                     answers_of(exam->set, task)[choice].correct, "logprobs", scores);
}

static json_t *sitting_json(const Sitting *s) {
    static const char *const names[] = {[TASKS_HELLASWAG] = "hellaswag",
                                        [TASKS_WINOGRANDE] = "winogrande",
                                        [TASKS_MULTIPLE_CHOICE] = "multiple-choice"};
    const Tally t = s->tally;
    json_t *tasks = json_array();
    for (size_t i = 0; i < t.n_tasks; i++)
        list_add(&tasks, task_json(&s->exam, task_at(s->exam.set, i)));
    return json_pack("{so ss sI sI sf sf s[ff] sf so}", "model", json_text(s->label), "benchmark",
                     names[s->job->task_kind], "n_tasks", (json_int_t)t.n_tasks, "n_correct",
                     (json_int_t)t.n_correct, "accuracy", accuracy(t), "accuracy_error",
                     standard_error(accuracy(t), t), "interval", wilson(t, -1), wilson(t, 1),
                     "chance", chance(t), "tasks", tasks);
}

/* The work */

static QuernStatus count_scored_tasks(void *arg, size_t n_done, QuernError *err) {
    Sitting *s = arg;
    const TaskSet *set = s->exam.set;
    if (prints_lines(s->job)) progress_clear();
    while (s->tally.n_tasks < n_done) {
        const Task *task = task_at(set, s->tally.n_tasks++);
        s->tally.n_correct += answers_of(set, task)[qn_exam_choice(&s->exam, task)].correct;
        s->tally.n_answers += task->n_answers;
        if (prints_lines(s->job)) print_task(s, task);
    }
    if (!flush_output()) return FAIL(err, QUERN_ERR_IO, "stopped");
    progress_show(s->label, (double)n_done, (double)task_count(set));
    return QUERN_OK;
}

static QuernStatus sit(Sitting *s, const char *path, const TaskSet *set, QuernError *err) {
    const PerplexityJob *job = s->job;
    QuernVocab *vocab;
    TRY(open_model_vocab(&vocab, path, err));
    QuernStatus status = qn_exam_prepare(&s->exam, set, vocab, err);
    quern_vocab_close(vocab);
    if (status) {
        qn_error_prefix(err, job->text);
        return status;
    }

    QuernContextParams params = job->engine.context;
    params.length = MAX(job->context ? job->context : USUAL_TOKENS, s->exam.cached_tokens);
    params.sequences =
        MAX(job->sequences > 0 ? job->sequences : USUAL_SEQUENCES, s->exam.sequences);
    Source *source;
    TRY(open_decoder(&source, path, err));
    TRY(load_model(&s->model, source, job->engine.model, &params, err));
    TRY(check_positions(s->model, path, "a task", s->exam.positions, err));
    TRY(quern_context_new(&s->ctx, s->model, &params, err));
    const ExamParams run = {.batch = job->engine.batch, .scored = count_scored_tasks, .arg = s};
    status = qn_exam_run(&s->exam, s->ctx, &run, err);
    progress_clear();
    if (status) qn_error_prefix(err, path);
    return status;
}

static QuernStatus read_binary(TextInput *input, char **data, size_t *size, QuernError *err) {
    enum { PIECE = 1 << 16 };
    Buffer bytes = {0};
    for (size_t got = PIECE; got == PIECE;) {
        void *room = buffer_room(&bytes, PIECE);
        *data = (char *)bytes.data;
        if (!room) return FAIL_MEMORY(err);
        TRY(input_read(input, room, PIECE, &got, err));
        *size = bytes.size += got;
        if (MAX(*size, input->file_size) > MAX_TASK_FILE)
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: longer than the limit of %d bytes",
                        input->name, MAX_TASK_FILE);
    }
    return QUERN_OK;
}

static QuernStatus read_tasks(const PerplexityJob *job, TaskSet *set, char **data,
                              QuernError *err) {
    const bool is_binary = job->task_kind == TASKS_MULTIPLE_CHOICE;
    TextInput input;
    size_t size = 0;
    TRY((is_binary && job->text_is_raw ? input_open_raw : input_open)(&input, job->text, err));
    QuernStatus status = is_binary ? read_binary(&input, data, &size, err)
                                   : input_read_settings(&input, MAX_TASK_FILE, data, &size, err);
    input_close(&input);
    TRY(status);
    /* What -f does to any text decides which of Winogrande's rows are drawn. */
    if (job->task_kind == TASKS_WINOGRANDE && !job->text_is_raw && size)
        size -= (*data)[size - 1] == '\n';
    status = qn_tasks_parse(set, job->task_kind, *data, size, err);
    if (status) qn_error_prefix(err, input.name);
    return status ? status : qn_tasks_draw(set, MAX(job->n_tasks, 0), err);
}

static QuernStatus print_sitting(const Sitting *s, bool is_first, QuernError *err) {
    if (cli.json) return print_json(sitting_json(s), err);
    if (prints_lines(s->job))
        print_closing(s->job->task_kind, s->tally);
    else
        print_row(s, is_first);
    return QUERN_OK;
}

/* A model that cannot be scored is reported, and does not stop the others. */
static int examine_all(const PerplexityJob *job, const TaskSet *set) {
    size_t n_scored = 0;
    for (const ModelName *m = job->models; m < job->models + job->n_models && flush_output(); m++) {
        if (!m->path) continue;
        Sitting s = {.job = job, .label = m->label};
        QuernError err;
        if (!sit(&s, m->path, set, &err) && !print_sitting(&s, !n_scored, &err))
            n_scored++;
        else if (flush_output())
            report_error(&err);
        quern_context_free(s.ctx);
        quern_model_close(s.model);
        qn_exam_free(&s.exam);
    }
    return n_scored == job->n_models ? EXIT_OK : EXIT_FAILED;
}

int run_exam(const PerplexityJob *job) {
    TaskSet set = {0};
    char *data = NULL;
    QuernError err;
    const int status =
        read_tasks(job, &set, &data, &err) ? report_error(&err) : examine_all(job, &set);
    qn_tasks_free(&set);
    free(data);
    return status;
}
