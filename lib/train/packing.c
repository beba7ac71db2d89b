#include "train/packing.h"

#include <stdlib.h>

#include "base/math.h"

QuernStatus qn_loader_init(Loader *loader, const Dataset *data, bool held_out, const uint64_t *seed,
                           QuernError *err) {
    *loader = (Loader){.data = data, .shuffles = seed, .draws = seed ? hash64(~*seed) : 0};
    loader->order = calloc(count_texts(data) + 1, sizeof(*loader->order));
    if (!loader->order) return FAIL_MEMORY(err);
    for (uint32_t i = 0; i < count_texts(data); i++)
        if (text_number(data, i)->is_held_out == held_out) loader->order[loader->count++] = i;
    return QUERN_OK;
}

static void shuffle(Loader *loader) {
    for (size_t n = loader->count; n > 1; n--) {
        uint32_t *drawn = &loader->order[hash64(loader->draws++) % n];
        const uint32_t last = loader->order[n - 1];
        loader->order[n - 1] = *drawn;
        *drawn = last;
    }
}

TextList qn_loader_next(Loader *loader, StepLimits limits) {
    if (!loader->at && loader->shuffles) shuffle(loader);
    TextList list = {.numbers = loader->order + loader->at};
    const size_t most = MIN(loader->count - loader->at, (size_t)limits.n_texts);
    for (int64_t n_rows = 0; list.count < most; list.count++) {
        n_rows += text_number(loader->data, list.numbers[list.count])->length - 1;
        if (list.count && n_rows > limits.n_rows) break;
    }
    loader->at += list.count;
    if (loader->at == loader->count) {
        loader->at = 0;
        loader->n_epochs++;
    }
    return list;
}

QuernStatus qn_packer_init(Packer *packer, int32_t max_rows, QuernError *err) {
    int32_t *room = calloc(3 * (size_t)max_rows, sizeof(*room));
    if (!room) return FAIL_MEMORY(err);
    *packer = (Packer){max_rows, room, room + max_rows, room + 2 * (size_t)max_rows};
    return QUERN_OK;
}

TrainBatch qn_pack(const Packer *packer, const Dataset *data, TextList *list) {
    TrainBatch batch = {
        .lengths = packer->lengths, .tokens = packer->tokens, .targets = packer->targets};
    for (; list->count; list->numbers++, list->count--) {
        const TrainText *text = text_number(data, *list->numbers);
        const int32_t *tokens = tokens_of(data, text), n_rows = text->length - 1;
        if (n_rows > packer->max_rows - batch.n_rows) break;
        for (int32_t i = 0; i < n_rows; i++, batch.n_rows++) {
            packer->tokens[batch.n_rows] = id_of(tokens[i]);
            packer->targets[batch.n_rows] = tokens[i + 1] & IS_TARGET ? id_of(tokens[i + 1]) : -1;
        }
        packer->lengths[batch.n_texts++] = n_rows;
    }
    return batch;
}
