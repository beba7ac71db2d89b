#include "saves.h"

#include <stdlib.h>
#include <unistd.h>

#include "cli/report.h"

QuernStatus saves_begin(Saves *s, QuernError *err) {
    TRY(qn_path(s->partial, err, "%s", s->output));
    for (unsigned n = 1; s->output_frequency && !access(s->partial, F_OK); n++)
        TRY(qn_path(s->partial, err, "%s.partial_%u", s->output, n));
    if (strcmp(s->partial, s->output) != 0)
        report_note("%s: it stays until the run ends; saves go to %s", s->output, s->partial);
    return QUERN_OK;
}

/* Writing sorts the entries, which the run knows by their places. */
static QuernStatus write_copy(const Saves *s, const Imatrix *imatrix, const char *path,
                              QuernError *err) {
    Imatrix copy = *imatrix;
    copy.entries = calloc(copy.n_entries + 1, sizeof(ImatrixEntry));
    if (!copy.entries) return FAIL_MEMORY(err);
    for (size_t i = 0; i < copy.n_entries; i++) copy.entries[i] = imatrix->entries[i];
    const QuernStatus status =
        qn_imatrix_write(&copy, path, s->format, s->inputs, s->n_inputs, err);
    free(copy.entries);
    if (!status) report_detail("%s: saved with %u chunks", path, qn_imatrix_chunks(imatrix));
    return status;
}

void saves_update(Saves *s, const Imatrix *imatrix, bool is_last) {
    const uint32_t chunks = qn_imatrix_chunks(imatrix);
    char path[PATH_MAX];
    QuernError err;
    if (s->output_frequency && chunks % s->output_frequency == 0 && !is_last) {
        if (write_copy(s, imatrix, s->partial, &err))
            report_warning("%s", err.message);
        else
            s->wrote_partial = true;
    }
    if (!s->save_frequency || chunks % s->save_frequency) return;
    if (qn_path(path, &err, "%s.at_%u", s->output, chunks) || write_copy(s, imatrix, path, &err)) {
        report_error(&err);
        s->lost_snapshot = true;
    }
}

void saves_finish(const Saves *s) {
    if (s->wrote_partial && strcmp(s->partial, s->output) != 0) unlink(s->partial);
}
