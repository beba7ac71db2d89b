/* Scores a model on tasks as llama-perplexity does: an answer's score is the mean log-probability
 * of its tokens. What a task's answers have in common runs once, and tasks run side by side. */
#pragma once

#include "study/task_file.h"

/* The tasks as one vocabulary's tokens. */
typedef struct Exam {
    const TaskSet *set;
    Buffer tokens;
    struct TaskTokens *tasks;
    struct AnswerTokens *answers; /* these two have an entry for each of the set's answers */
    double *scores;

    /* The most that any task needs. */
    int32_t positions, cached_tokens, sequences;
} Exam;

/* The set must outlast the exam. Free the exam even on failure. */
QuernStatus qn_exam_prepare(Exam *exam, const TaskSet *set, const QuernVocab *vocab,
                            QuernError *err);
void qn_exam_free(Exam *exam);

typedef struct ExamParams {
    int32_t batch; /* the most tokens to run at once */

    /* Says that the first n_done tasks have their scores. A failure ends the run. */
    QuernStatus (*scored)(void *arg, size_t n_done, QuernError *err);
    void *arg;
} ExamParams;

/* The context has at least the exam's cached tokens and sequences; with more, more tasks run at
 * once. On the CPU no score depends on that, or on the threads or the batch. */
QuernStatus qn_exam_run(Exam *exam, QuernContext *ctx, const ExamParams *params, QuernError *err);

/* Which of a task's answers the model prefers. */
int32_t qn_exam_choice(const Exam *exam, const Task *task);
