/* quern-bench --prompts: what speculation gains on real prompts. */
#pragma once

#include <jansson.h>

#include "cli/tool.h"

extern const Option speculation_options[];

/* Whether any of those options was given. */
bool speculation_wanted(void);

/* Runs the sweep with these values of -n, and returns the exit status. */
int speculation_run(const json_t *lengths);

#define SPECULATION_HELP                                                                           \
    "With --prompts, each row continues every prompt by up to -n tokens, both by speculation and " \
    "plainly, and fails if the two differ. The file is JSON Lines or an array, of objects with a " \
    "\"prompt\". Reading the prompts is not timed, -r is 1 unless given, and a run in which the "  \
    "model only loops is counted and left out. A --draft-min above a row's --draft-max is "        \
    "lowered to it, so --draft-min 15 --draft-max 1-15 tries each fixed length. With "             \
    "--acceptance a drafter runs in full, and then each guess is replaced with the right token "   \
    "or a "                                                                                        \
    "wrong one; runs that loop count too."
