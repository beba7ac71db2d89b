#include "train/dataset.h"

#include <math.h>
#include <stdlib.h>

#include "base/math.h"

QuernStatus qn_dataset_add(Dataset *data, const int32_t *tokens, size_t count, TrainText origin,
                           QuernError *err) {
    while (count && !(tokens[count - 1] & IS_TARGET)) count--;
    if (count < 2) return QUERN_OK;
    const size_t first = BUFFER_COUNT(data->tokens, int32_t);
    if (count > MAX_DATASET_TOKENS - first)
        return FAIL(err, QUERN_ERR_FULL, "the data passes the limit of %d tokens",
                    MAX_DATASET_TOKENS);
    TrainText text = origin;
    text.first = (uint32_t)first;
    text.length = (int32_t)count;
    text.n_targets = 0;
    for (size_t i = 1; i < count; i++) text.n_targets += tokens[i] >= IS_TARGET;

    const int32_t opening = id_of(tokens[0]);
    buffer_add(&data->tokens, &opening, sizeof(opening));
    buffer_add(&data->tokens, tokens + 1, (count - 1) * sizeof(*tokens));
    if (!data->tokens.failed) buffer_add(&data->texts, &text, sizeof(text));
    return data->tokens.failed || data->texts.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_dataset_add_windows(Dataset *data, const int32_t *tokens, size_t count,
                                   size_t n_opening, int32_t rows, TrainText origin,
                                   QuernError *err) {
    int32_t *window = calloc((size_t)rows + 1, sizeof(*window));
    if (!window) return FAIL_MEMORY(err);
    /* With no opening, a window starts with the token that the one before it predicted last. */
    const size_t n_given = MAX(n_opening, 1), stride = (size_t)rows + 1 - n_given;
    QuernStatus status = QUERN_OK;
    for (size_t at = n_given; at < count && !status; at += stride) {
        const size_t n_new = MIN(stride, count - at), length = n_given + n_new;
        memcpy(window, n_opening ? tokens : tokens + at - 1, n_given * sizeof(*tokens));
        memcpy(window + n_given, tokens + at, n_new * sizeof(*tokens));
        TrainText text = origin;
        if (!text.group) text.group = qn_group_of(window + n_given, n_new);
        status = qn_dataset_add(data, window, length, text, err);
    }
    free(window);
    return status;
}

void qn_dataset_free(Dataset *data) {
    free(data->tokens.data);
    free(data->texts.data);
    *data = (Dataset){0};
}

uint64_t qn_group_of(const int32_t *tokens, size_t count) {
    uint64_t hash = count;
    for (size_t i = 0; i < count; i++) hash = hash64(hash ^ (uint32_t)tokens[i]);
    return hash | 1;
}

static uint64_t lot_of(const TrainText *text, uint64_t seed) {
    return hash64(text->group ^ hash64(seed));
}

static int by_value(const void *a, const void *b) {
    const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* Each group draws a lot, and the lowest are held out, so the order of the lines plays no part. */
QuernStatus qn_dataset_split(Dataset *data, double share, uint64_t seed, QuernError *err) {
    enum { USUAL_PART = 10, USUAL_MOST = 100 };
    const size_t n = count_texts(data);
    if (!n || share == 0) return QUERN_OK;
    uint64_t *lots = calloc(n, sizeof(*lots));
    if (!lots) return FAIL_MEMORY(err);
    for (size_t i = 0; i < n; i++) lots[i] = lot_of(text_number(data, i), seed);
    qsort(lots, n, sizeof(*lots), by_value);
    size_t n_groups = 1;
    for (size_t i = 1; i < n; i++)
        if (lots[i] != lots[n_groups - 1]) lots[n_groups++] = lots[i];

    size_t n_held = MIN(n_groups / USUAL_PART, USUAL_MOST);
    if (share > 0) n_held = MAX((size_t)llround(share * (double)n_groups), 1);
    const uint64_t lowest_kept = lots[MIN(n_held, n_groups - 1)];
    free(lots);
    for (size_t i = 0; i < n; i++)
        text_number(data, i)->is_held_out = lot_of(text_number(data, i), seed) < lowest_kept;
    return QUERN_OK;
}

DataTotals qn_dataset_totals(const Dataset *data, bool held_out) {
    DataTotals totals = {0};
    for (size_t i = 0; i < count_texts(data); i++) {
        const TrainText *text = text_number(data, i);
        if (text->is_held_out != held_out) continue;
        totals.n_texts++;
        totals.n_rows += text->length - 1;
        totals.n_targets += text->n_targets;
        totals.longest = MAX(totals.longest, text->length - 1);
        totals.digest = hash64(totals.digest ^ qn_group_of(tokens_of(data, text), text->length));
    }
    return totals;
}
