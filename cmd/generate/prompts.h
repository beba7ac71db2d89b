/* --prompts: many prompts in one run, as JSON lines. */
#pragma once

#include "cli/tool.h"

extern const Option prompts_options[];
extern const char prompts_manual[];

/* Whether --prompts was given. If not, it warns of a -np that then does nothing. */
bool prompts_wanted(void);

/* Returns the exit status. */
int run_prompts(void);
