/* --prompts: many prompts in one run, as JSON lines. */
#pragma once

#include "cli/tool.h"

extern const Option prompts_options[];
extern const char prompts_manual[];

/* Whether the flags ask for more than one prompt or sequence. */
bool prompts_wanted(void);

/* Returns the exit status. */
int run_prompts(void);
