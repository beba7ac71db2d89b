/* Reading the three kinds of task file. */
#include "study/task_file.h"

#include <ctype.h>
#include <stdlib.h>

typedef struct TaskReader {
    TaskSet *set;
    char *at, *end;
    size_t line; /* of `at`, from 1 */
    QuernError *err;
} TaskReader;

static QuernStatus add_task(TaskReader *r, Task task, const Answer *answers) {
    const size_t index = task_count(r->set);
    if (index == MAX_TASKS)
        return FAIL(r->err, QUERN_ERR_FORMAT, "has more than the limit of %d tasks", MAX_TASKS);
    for (int32_t i = 0; i < task.n_answers; i++)
        if (task.before.size + answers[i].text.size + task.after.size > MAX_TASK_TEXT)
            return FAIL(r->err, QUERN_ERR_FORMAT, "task %zu: longer than the limit of %d bytes",
                        index + 1, MAX_TASK_TEXT);
    task.index = (int32_t)index;
    task.first_answer = (int32_t)BUFFER_COUNT(r->set->answers, Answer);
    buffer_add(&r->set->tasks, &task, sizeof(task));
    buffer_add(&r->set->answers, answers, task.n_answers * sizeof(*answers));
    return r->set->tasks.failed || r->set->answers.failed ? FAIL_MEMORY(r->err) : QUERN_OK;
}

static Text trimmed(Text t) {
    while (t.size && isspace((unsigned char)t.data[t.size - 1])) t.size--;
    while (t.size && isspace((unsigned char)t.data[0])) t = (Text){t.data + 1, t.size - 1};
    return t;
}

/* The value of "2", or of "2.0" as a spreadsheet may write it; otherwise -1. */
static int digit_of(Text t) {
    t = trimmed(t);
    if (text_ends(t, TEXT(".0"))) t.size -= 2;
    return t.size == 1 && isdigit((unsigned char)t.data[0]) ? t.data[0] - '0' : -1;
}

/* Lines end with LF, CRLF or CR. */
static bool at_line_end(const TaskReader *r) {
    return r->at == r->end || *r->at == '\n' || *r->at == '\r';
}

static void pass_line_end(TaskReader *r) {
    if (r->at < r->end && *r->at == '\r') r->at++;
    r->set->last_unended = r->at == r->end;
    if (r->at < r->end && *r->at == '\n') r->at++;
    r->line++;
}

static Text take_line(TaskReader *r) {
    Text line = {r->at, 0};
    for (; !at_line_end(r); r->at++) line.size++;
    pass_line_end(r);
    return line;
}

static bool only_space_left(const TaskReader *r) {
    const char *at = r->at;
    while (at < r->end && isspace((unsigned char)*at)) at++;
    return at == r->end;
}

/* HellaSwag */

static QuernStatus read_hellaswag(TaskReader *r) {
    enum { N_ENDINGS = 4 };
    while (!only_space_left(r)) {
        const size_t line = r->line;
        const Task task = {.before = take_line(r), .n_answers = N_ENDINGS};
        const int label = digit_of(take_line(r));
        if (label < 0 || label >= N_ENDINGS)
            return FAIL(r->err, QUERN_ERR_FORMAT, "line %zu: is not a label from 0 to 3", line + 1);
        Answer endings[N_ENDINGS];
        for (int i = 0; i < N_ENDINGS; i++) {
            if (r->at == r->end)
                return FAIL(r->err, QUERN_ERR_FORMAT,
                            "incomplete: the task at line %zu has %d of its 4 endings", line, i);
            endings[i] = (Answer){take_line(r), i == label};
        }
        TRY(add_task(r, task, endings));
    }
    return QUERN_OK;
}

/* Winogrande */

/* Takes away the quotes around a field, and one of each pair within it. */
static Text unquoted(char *field, size_t size) {
    if (size < 2 || field[0] != '"' || field[size - 1] != '"') return (Text){field, size};
    size_t kept = 0;
    for (size_t i = 1; i < size - 1; i++) {
        i += field[i] == '"' && field[i + 1] == '"' && i + 2 < size;
        field[kept++] = field[i];
    }
    return (Text){field, kept};
}

/* As for llama-perplexity, quotes in the middle of a field protect commas too. Only a field that
 * starts with one may go on to another line. */
static QuernStatus take_field(TaskReader *r, Text *field) {
    char *start = r->at;
    const size_t line = r->line;
    bool quoted = false;
    for (; r->at < r->end; r->at++) {
        if (at_line_end(r) ? !quoted || *start != '"' : *r->at == ',' && !quoted) break;
        quoted ^= *r->at == '"';
        r->line += *r->at == '\n';
    }
    if (quoted) return FAIL(r->err, QUERN_ERR_FORMAT, "line %zu: a quote is not closed", line);
    *field = unquoted(start, r->at - start);
    return QUERN_OK;
}

enum { ROW_ID, ROW_SENTENCE, ROW_FIRST, ROW_SECOND, ROW_ANSWER, ROW_FIELDS };

/* Further fields are dropped. *count is 0 for a row that holds nothing. */
static QuernStatus take_row(TaskReader *r, Text fields[ROW_FIELDS], int *count) {
    bool blank = true;
    for (*count = 0;; r->at++) {
        Text field;
        TRY(take_field(r, &field));
        blank &= !trimmed(field).size;
        if (*count < ROW_FIELDS) fields[(*count)++] = field;
        if (at_line_end(r)) break;
    }
    if (blank) *count = 0;
    pass_line_end(r);
    return QUERN_OK;
}

static QuernStatus read_winogrande(TaskReader *r) {
    bool first_row = true, unended = false;
    while (r->at < r->end) {
        const size_t line = r->line;
        Text fields[ROW_FIELDS];
        int count;
        TRY(take_row(r, fields, &count));
        if (!count) continue;
        if (count < ROW_FIELDS)
            return FAIL(r->err, QUERN_ERR_FORMAT, "line %zu: has %d of 5 fields between commas",
                        line, count);
        const Text sentence = fields[ROW_SENTENCE];
        const char *gap = memchr(sentence.data, '_', sentence.size);
        const int answer = digit_of(fields[ROW_ANSWER]);
        const bool is_header = first_row && !gap && answer < 0;
        first_row = false;
        if (is_header) continue;
        if (!gap) return FAIL(r->err, QUERN_ERR_FORMAT, "line %zu: the sentence has no _", line);
        if (answer != 1 && answer != 2)
            return FAIL(r->err, QUERN_ERR_FORMAT, "line %zu: the answer is not 1 or 2", line);
        const size_t at = gap - sentence.data;
        const Task task = {.before = {sentence.data, at},
                           .after = {gap + 1, sentence.size - at - 1},
                           .n_answers = 2};
        const Answer options[] = {{fields[ROW_FIRST], answer == 1},
                                  {fields[ROW_SECOND], answer == 2}};
        TRY(add_task(r, task, options));
        unended = r->set->last_unended;
    }
    r->set->last_unended = unended;
    return QUERN_OK;
}

/* Multiple choice */

static QuernStatus take_bytes(TaskReader *r, size_t size, Text *bytes) {
    if (size > (size_t)(r->end - r->at))
        return FAIL(r->err, QUERN_ERR_FORMAT, "incomplete: it ends before the end of task %zu",
                    task_count(r->set) + 1);
    *bytes = (Text){r->at, size};
    r->at += size;
    return QUERN_OK;
}

static QuernStatus take_number(TaskReader *r, uint32_t *number) {
    Text bytes;
    TRY(take_bytes(r, sizeof(*number), &bytes));
    memcpy(number, bytes.data, sizeof(*number));
    return QUERN_OK;
}

static QuernStatus take_string(TaskReader *r, Text *string) {
    uint32_t size;
    TRY(take_number(r, &size));
    return take_bytes(r, size, string);
}

static QuernStatus take_answers(TaskReader *r, Answer answers[MAX_ANSWERS], uint32_t *count) {
    TRY(take_number(r, count));
    if (*count > MAX_ANSWERS)
        return FAIL(r->err, QUERN_ERR_FORMAT, "task %zu: has %u answers, and the limit is %d",
                    task_count(r->set) + 1, *count, MAX_ANSWERS);
    for (uint32_t i = 0; i < *count; i++) TRY(take_string(r, &answers[i].text));
    for (uint32_t i = 0, label; i < *count; i++) {
        TRY(take_number(r, &label));
        answers[i].correct = label == 1;
    }
    return QUERN_OK;
}

static QuernStatus read_multiple_choice(TaskReader *r) {
    uint32_t n_tasks;
    Text offsets; /* not needed, since each task follows the last */
    TRY(take_number(r, &n_tasks));
    if (n_tasks > MAX_TASKS)
        return FAIL(r->err, QUERN_ERR_FORMAT, "its first bytes give %u tasks, and the limit is %d",
                    n_tasks, MAX_TASKS);
    TRY(take_bytes(r, n_tasks * sizeof(uint32_t), &offsets));
    for (uint32_t i = 0; i < n_tasks; i++) {
        Answer answers[MAX_ANSWERS], unused[MAX_ANSWERS];
        uint32_t n_answers, n_unused;
        Text question;
        TRY(take_string(r, &question));
        TRY(take_answers(r, answers, &n_answers));
        TRY(take_answers(r, unused, &n_unused));
        bool whole = question.size && n_answers;
        for (uint32_t k = 0; k < n_answers; k++) whole &= answers[k].text.size > 0;
        if (!whole)
            return FAIL(r->err, QUERN_ERR_FORMAT, "task %u: its question or an answer is empty",
                        i + 1);
        TRY(add_task(r, (Task){.before = question, .n_answers = (int32_t)n_answers}, answers));
    }
    return QUERN_OK;
}

QuernStatus qn_tasks_parse(TaskSet *set, TaskKind kind, char *data, size_t size, QuernError *err) {
    static const struct {
        QuernStatus (*read)(TaskReader *r);
        const char *layout;
    } formats[] = {
        [TASKS_HELLASWAG] = {read_hellaswag,
                             "a HellaSwag task is six lines: a context, a label and four endings"},
        [TASKS_WINOGRANDE] = {read_winogrande,
                              "a Winogrande row is: id,sentence,option 1,option 2,answer"},
        [TASKS_MULTIPLE_CHOICE] = {read_multiple_choice,
                                   "multiple choice takes llama-perplexity's binary format"},
    };
    *set = (TaskSet){.kind = kind};
    TaskReader reader = {.set = set, .at = data, .end = data + size, .line = 1, .err = err};
    QuernStatus status = size ? formats[kind].read(&reader) : QUERN_OK;
    if (!status && !task_count(set)) status = FAIL(err, QUERN_ERR_FORMAT, "has no tasks");
    if (status == QUERN_ERR_FORMAT) qn_error_hint(err, "%s", formats[kind].layout);
    return status;
}

void qn_tasks_free(TaskSet *set) {
    free(set->tasks.data);
    free(set->answers.data);
    *set = (TaskSet){0};
}
