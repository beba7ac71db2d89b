/* The words with which the pieces of a model's own sample begin. */
#pragma once

#include "base/common.h"

typedef enum TextKind {
    TEXT_PROSE,
    TEXT_CODE,
    TEXT_MATHS,
    TEXT_FOREIGN,
    TEXT_CHAT, /* what a user says */
    N_TEXT_KINDS
} TextKind;

enum { MAX_OPENER = 512 };

/* Consecutive turns go through a kind's genres or languages, from a place that the seed sets.
 * Those for `held` text share no subject and no language with the others. */
void qn_opener(char out[MAX_OPENER], TextKind kind, bool held, uint64_t seed, uint64_t turn);

/* A system message, or NULL for the template's own. */
const char *qn_system_message(uint64_t turn);
