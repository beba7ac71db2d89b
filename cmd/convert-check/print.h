/* What quern-convert-check prints. */
#pragma once

#include "study/check/check.h"

extern const char *const stage_names[N_STAGES];

extern const char *const method_names[N_METHODS];

/* Each returns NULL if there is none. */
const Finding *first_fault(const CheckResult *result, Stage *stage);
const Finding *first_doubt(const CheckResult *result, Stage *stage);

void print_text_report(const CheckResult *result);
QuernStatus print_json_report(const CheckResult *result, QuernError *err);
