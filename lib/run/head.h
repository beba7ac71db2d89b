/* Runs a model's prediction head (model/head.h) beside a context.
 *
 * The head's KV cache has the context's page numbers. At each position it holds what the head made
 * of that token and of the target's hidden state before it, and it is written after every pass. So
 * whatever shares, cuts or copies a sequence does the same to the head's cache. Guesses go to two
 * pages of the head's own, and change nothing in the context. */
#pragma once

#include "run/context.h"

typedef struct Head Head;

/* The context's model must have a head. It follows every pass from now on, until it is freed, which
 * has to be before the context is. */
QuernStatus qn_head_new(Head **head, QuernContext *ctx, QuernError *err);
void qn_head_free(Head *head);

typedef struct HeadGuess {
    const float *logits; /* NULL if the head lacks the sequence's last state, until its next pass */
    int32_t n_logits;
    int n_steps; /* that it took; a call that adds one token to the last call's takes one */
} HeadGuess;

/* Gives the logits of what follows a sequence and 1 to ROLLBACK more tokens: all of them, or with
 * `frequent` perhaps only the first FREQUENT_IDS. */
QuernStatus qn_head_guess(Head *head, int32_t seq, const int32_t *tokens, int n_tokens,
                          bool frequent, HeadGuess *guess, QuernError *err);

/* What a context tells its head. */
QuernStatus qn_head_follow(Head *head, QuernError *err); /* after a pass */
void qn_head_copy_page(Head *head, StateKind kind, int to, int from);
void qn_head_copy_sequence(Head *head, int32_t to, int32_t from);

/* The sequence got its pages from elsewhere. The head attends only to what follows them. */
void qn_head_forget(Head *head, int32_t seq);
