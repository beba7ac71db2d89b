/* Saves during a run: --output-frequency and --save-frequency. */
#pragma once

#include "format/imatrix.h"

typedef struct Saves {
    const char *output;
    ImatrixFormat format;
    const FileId *inputs;
    size_t n_inputs;
    int32_t output_frequency, save_frequency; /* in chunks; 0 for never */

    char partial[PATH_MAX]; /* where the unfinished matrix goes */
    bool wrote_partial, lost_snapshot;
} Saves;

/* Chooses `partial`: the output's name if no file has it, since a run that is cut short must not
 * cost a finished matrix. */
QuernStatus saves_begin(Saves *saves, QuernError *err);

/* Writes what is due after a chunk. A failure is reported, and the run goes on. */
void saves_update(Saves *saves, const Imatrix *imatrix, bool is_last);

/* For when the finished output is in place. */
void saves_finish(const Saves *saves);
