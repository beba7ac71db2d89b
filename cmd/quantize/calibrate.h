/* --calibrate, --bpw and --size. */
#pragma once

#include "quantize/job.h"

extern const Option calibration_options[];

/* Whether --bpw or --size stands for TYPE. */
bool has_budget(void);

/* Refuses flags that do not go together. */
QuernStatus check_calibration_flags(QuernError *err);

/* The rest do nothing without --calibrate. */

/* Stands in for choose_types(), which it calls. */
QuernStatus plan_calibration(QuantizeJob *job, QuernError *err);

/* Settles the types, and has job->params supply the tensors. */
QuernStatus calibrate(QuantizeJob *job, QuernError *err);

/* What is finished stays on the disk unless the job is. */
void close_calibration(bool finished);
