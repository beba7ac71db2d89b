/* What a calibration runs on: the model's own sample, and the text of --calibrate. */
#pragma once

#include "quantize/job.h"
#include "study/calibrate/calibrate.h"

extern const Option sample_options[];

/* TEXT may be left out, which the parser cannot know. This marks a --calibrate that has none. */
void mark_bare_calibrate(int argc, char **argv);

/* Refuses flags that do not go together. */
QuernStatus check_sample_flags(QuernError *err);

/* A mistyped IN after --calibrate is taken for TEXT, and OUT for IN. This blames the right word. */
QuernStatus check_text_exists(const QuantizeJob *job, QuernError *err);

/* Reads the vocabulary and any text, and fills in what `params` say about tokens. */
QuernStatus open_sample(QuantizeJob *job, CalibrationParams *params, QuernError *err);

/* These do nothing without --save-sample, nor does the second when it is called again. `state` may
 * be NULL. */
QuernStatus open_sample_file(const QuantizeJob *job, const char *state, QuernError *err);
QuernStatus save_sample(const Calibration *calibration, QuernError *err);

/* For messages. */
const char *sample_name(void);

void close_sample(void);
