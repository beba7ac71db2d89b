/* What quern-convert-check prints. */
#pragma once

#include "study/check/check.h"

/* What was found in the operand, and then in the file of --mmproj. */
typedef struct Results {
    CheckResult each[2];
    size_t count;
} Results;

extern const char *const stage_names[N_STAGES];

/* NULL for a stage that such a file does not have. */
const char *stage_name(const CheckResult *result, Stage stage);

extern const char *const method_names[N_METHODS];

/* A finding, and where it was made. All is zero if there is none. */
typedef struct Found {
    const Finding *finding;
    const CheckResult *result;
    Stage stage;
} Found;

Found first_fault(const CheckResult *results, size_t count);
Found first_doubt(const CheckResult *results, size_t count);

void print_text_report(const Results *results);
QuernStatus print_json_report(const Results *results, QuernError *err);
