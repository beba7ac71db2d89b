/* An importance matrix in memory. imatrix_file.c reads and writes its files. */
#include "format/imatrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void qn_imatrix_free(Imatrix *imatrix) {
    for (size_t i = 0; i < imatrix->n_entries; i++) {
        free(imatrix->entries[i].sums);
        free(imatrix->entries[i].counts);
    }
    for (size_t i = 0; i < imatrix->n_datasets; i++) free(imatrix->datasets[i]);
    free(imatrix->entries);
    free(imatrix->datasets);
    *imatrix = (Imatrix){0};
}

ImatrixEntry *qn_imatrix_find(const Imatrix *imatrix, const char *name) {
    for (size_t i = 0; i < imatrix->n_entries; i++)
        if (!strcmp(imatrix->entries[i].name, name)) return &imatrix->entries[i];
    return NULL;
}

static QuernStatus add_entry(Imatrix *imatrix, const char *name, size_t n_sums,
                             ImatrixEntry **entry, QuernError *err) {
    if (strlen(name) > GGUF_MAX_NAME)
        return FAIL(err, QUERN_ERR_FORMAT, "entry %.200s: the name is too long", name);
    if (imatrix->n_entries == MAX_IMATRIX_ENTRIES)
        return FAIL(err, QUERN_ERR_FORMAT, "more than %d entries", MAX_IMATRIX_ENTRIES);
    ImatrixEntry *grown = reallocarray(imatrix->entries, imatrix->n_entries + 1, sizeof(*grown));
    if (!grown) return FAIL_MEMORY(err);
    imatrix->entries = grown;
    ImatrixEntry *e = *entry = &grown[imatrix->n_entries++];
    *e = (ImatrixEntry){.n_sums = n_sums,
                        .n_counts = 1,
                        .sums = calloc(n_sums, sizeof(double)),
                        .counts = calloc(1, sizeof(double))};
    memcpy(e->name, name, strlen(name) + 1);
    return e->sums && e->counts ? QUERN_OK : FAIL_MEMORY(err);
}

QuernStatus qn_imatrix_entry(Imatrix *imatrix, const char *name, size_t n_sums, size_t n_counts,
                             ImatrixEntry **entry, QuernError *err) {
    if (!n_sums || !n_counts || n_sums % n_counts)
        return FAIL(err, QUERN_ERR_FORMAT, "entry %s: has %zu values for %zu counts", name, n_sums,
                    n_counts);
    *entry = qn_imatrix_find(imatrix, name);
    if (!*entry) TRY(add_entry(imatrix, name, n_sums, entry, err));
    ImatrixEntry *e = *entry;
    if (e->n_sums != n_sums || (e->n_counts > 1 && n_counts > 1 && e->n_counts != n_counts)) {
        qn_error_set(err, QUERN_ERR_FORMAT, "entry %s: has %zu x %zu values, but %zu x %zu before",
                     name, n_counts, n_sums / n_counts, e->n_counts, e->n_sums / e->n_counts);
        qn_error_hint(err, "only matrices from the same model can be merged");
        return QUERN_ERR_FORMAT;
    }
    if (n_counts <= e->n_counts) return QUERN_OK;
    double *counts = reallocarray(e->counts, n_counts, sizeof(double));
    if (!counts) return FAIL_MEMORY(err);
    for (size_t i = 1; i < n_counts; i++) counts[i] = counts[0];
    e->counts = counts;
    e->n_counts = n_counts;
    return QUERN_OK;
}

QuernStatus qn_imatrix_add_dataset(Imatrix *imatrix, Text name, QuernError *err) {
    char **grown = reallocarray(imatrix->datasets, imatrix->n_datasets + 1, sizeof(*grown));
    if (!grown) return FAIL_MEMORY(err);
    imatrix->datasets = grown;
    grown[imatrix->n_datasets] = strndup(name.size ? name.data : "", name.size);
    return grown[imatrix->n_datasets++] ? QUERN_OK : FAIL_MEMORY(err);
}

uint32_t qn_imatrix_chunks(const Imatrix *imatrix) {
    return (uint32_t)fmin(ceil(imatrix->n_tokens / MAX(imatrix->chunk_size, 1)), INT32_MAX);
}

double qn_imatrix_mean(const ImatrixEntry *entry, size_t i) {
    const double count = entry->counts[i / (entry->n_sums / entry->n_counts)];
    return count > 0 ? entry->sums[i] / count : 1;
}
