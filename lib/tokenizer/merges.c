#include "tokenizer/merges.h"

#include <stdlib.h>

#include "base/pages.h"
#include "tokenizer/vocab.h"

static bool read_merge(const QuernVocab *v, const GgufKey *key, size_t i, int32_t pair[2]) {
    if (key->type == GGUF_I32) {
        memcpy(pair, (const char *)key->data + i * 2 * sizeof(*pair), 2 * sizeof(*pair));
    } else {
        const Text both = ((const Text *)key->data)[i];
        const char *space = both.size ? memchr(both.data + 1, ' ', both.size - 1) : NULL;
        if (!space) return false;
        const size_t size = space - both.data;
        pair[0] = model_token(v, (Text){both.data, size});
        pair[1] = model_token(v, (Text){space + 1, both.size - size - 1});
    }
    return pair[0] >= 0 && pair[0] < v->n_tokens && pair[1] >= 0 && pair[1] < v->n_tokens;
}

/* Merges mostly make tokens in the order of their ids, so a guess spares a look-up. */
static int32_t joined_token(const QuernVocab *v, const int32_t pair[2], int32_t guess,
                            Buffer *both) {
    const Text left = v->spellings[pair[0]], marked = v->spellings[pair[1]];
    const size_t skip = MIN(v->word_inner.size, marked.size);
    const Text right = {marked.data + skip, marked.size - skip};
    if (guess < v->n_tokens && !(v->flags[guess] & TOKEN_HIDDEN)) {
        const Text text = v->spellings[guess];
        if (text.size == left.size + right.size && text_starts(text, left) &&
            text_ends(text, right))
            return guess;
    }
    both->size = 0;
    buffer_add(both, left.data, left.size);
    buffer_add(both, right.data, right.size);
    return both->failed ? NO_TOKEN : model_token(v, text_at(both->data, both->size));
}

static void rank_byte_pairs(QuernVocab *v) {
    for (int i = 0; i < 256 * 256; i++)
        v->merges.of_bytes[i] = merge_rank(&v->merges, v->byte_ids[i / 256], v->byte_ids[i % 256]);
}

/* The tables are read at random, so they share a huge page. */
static QuernStatus map_merges(Merges *merges, size_t count, QuernError *err) {
    int bits = 4;
    while ((size_t)1 << bits < 2 * count) bits++;
    const size_t n_slots = (size_t)1 << bits, n_ranks = 256 * 256 + count;
    merges->shift = 64 - bits;
    merges->size = ROUND_UP(8 * n_slots + 4 * n_ranks + n_slots / 2, (size_t)2 << 20);
    merges->slots = qn_pages_alloc(merges->size);
    if (!merges->slots) return FAIL_MEMORY(err);
    memset(merges->slots, 0xff, 8 * n_slots);
    merges->filter = merges->slots + n_slots;
    merges->of_bytes = (uint32_t *)(merges->filter + n_slots / 16);
    merges->results = (int32_t *)merges->of_bytes + 256 * 256;
    return QUERN_OK;
}

QuernStatus qn_merges_load(QuernVocab *v, const Gguf *gguf, bool last_wins, QuernError *err) {
    const GgufKey *own = v->pipeline ? qn_gguf_key(gguf, QUERN_KEY("merges")) : NULL;
    const GgufKey *key = own ? own : qn_gguf_key(gguf, GGML_KEY("merges"));
    if (!key || (key->count && key->type != (own ? GGUF_I32 : GGUF_STRING)))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is missing or of the wrong type",
                    key ? key->name : GGML_KEY("merges"));
    Merges *merges = &v->merges;
    const size_t count = own ? key->count / 2 : key->count;
    if (count >= MAX_MERGES)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has %zu entries; the limit is %d", key->name,
                    count, MAX_MERGES - 1);
    TRY(map_merges(merges, count, err));
    Buffer both = {0};
    for (size_t rank = 0; rank < count; rank++) {
        int32_t pair[2];
        if (!read_merge(v, key, rank, pair)) continue;
        merges->results[rank] =
            joined_token(v, pair, rank ? merges->results[rank - 1] + 1 : 0, &both);
        const uint64_t both_ids = pair_key(pair[0], pair[1]);
        uint64_t *slot = merge_slot(merges, both_ids);
        if (merges->results[rank] == NO_TOKEN || (!last_wins && *slot != FREE_SLOT)) continue;
        *slot = both_ids | rank;
        const size_t bit = filter_bit(merges, both_ids);
        merges->filter[bit / 64] |= UINT64_C(1) << bit % 64;
    }
    free(both.data);
    if (v->from_bytes) rank_byte_pairs(v);
    return both.failed ? FAIL_MEMORY(err) : QUERN_OK;
}
