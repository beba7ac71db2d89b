/* What changes from one pass to the next. It reaches a back end as the contents of a buffer, so a
 * GPU can replay one recorded program. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct StepRow {
    int32_t token, position;
    int32_t table; /* where its sequence's page numbers start in step_pages() */
} StepRow;

/* The rows are followed by the indexes of the wanted ones, ascending, and then by page numbers. */
typedef struct Step {
    int32_t n_rows, n_wanted, n_pages;
    StepRow rows[];
} Step;

static inline int32_t *step_wanted(const Step *step) {
    return (int32_t *)(step->rows + step->n_rows);
}

static inline int32_t *step_pages(const Step *step) {
    return step_wanted(step) + step->n_wanted;
}

static inline size_t step_bytes(size_t n_rows, size_t n_wanted, size_t n_pages) {
    return sizeof(Step) + n_rows * sizeof(StepRow) + (n_wanted + n_pages) * sizeof(int32_t);
}
