/* Benchmarks in which a model picks the likeliest of some answers, in llama-perplexity's three file
 * formats. docs/evaluation.md describes them. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/text.h"

enum { MAX_TASKS = 1 << 18, MAX_ANSWERS = 100, MAX_TASK_TEXT = 1 << 20 };

typedef enum TaskKind { TASKS_HELLASWAG, TASKS_WINOGRANDE, TASKS_MULTIPLE_CHOICE } TaskKind;

typedef struct Answer {
    Text text;
    bool correct;
} Answer;

typedef struct Task {
    int32_t index;      /* in the file, from 0 */
    Text before, after; /* the question; only Winogrande's goes on after the answer */
    int32_t first_answer, n_answers;
} Task;

typedef struct TaskSet {
    TaskKind kind;
    Buffer tasks, answers; /* of Task and Answer */
    bool last_unended;     /* no newline follows the last task */
} TaskSet;

static inline size_t task_count(const TaskSet *set) {
    return BUFFER_COUNT(set->tasks, Task);
}

static inline const Task *task_at(const TaskSet *set, size_t i) {
    return (const Task *)set->tasks.data + i;
}

static inline const Answer *answers_of(const TaskSet *set, const Task *task) {
    return (const Answer *)set->answers.data + task->first_answer;
}

/* The set points into `data`, which is changed. Free the set even on failure. */
QuernStatus qn_tasks_parse(TaskSet *set, TaskKind kind, char *data, size_t size, QuernError *err);

/* Keeps the `count` tasks that llama-perplexity would draw, in its order. 0 asks for all. */
QuernStatus qn_tasks_draw(TaskSet *set, size_t count, QuernError *err);

void qn_tasks_free(TaskSet *set);
