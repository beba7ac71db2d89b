/* --calibrate, --bpw and --size. */
#pragma once

#include "quantize/job.h"

extern const Option calibration_options[];

/* Whether --bpw or --size stands for TYPE. */
bool has_budget(void);

/* Names a rung after each of their values, and returns how many there are. */
int name_budgets(Rung *rungs);

/* Refuses flags that do not go together. */
QuernStatus check_calibration_flags(QuernError *err);

/* With --calibrate: settles the chunks, and reads any text. */
QuernStatus open_calibration(QuantizeJob *job, QuernError *err);

/* Stands in for choose_types(), which it calls. */
QuernStatus plan_calibration(QuantizeJob *job, Rung *rung, QuernError *err);

/* With --calibrate: checks every rung, then calibrates and writes one after the other. */
QuernStatus calibrate(QuantizeJob *job, QuernError *err);

/* What is finished stays on the disk unless the job is. */
void close_calibration(bool finished);
