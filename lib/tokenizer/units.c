/* The fast path. Text is cut into units, and only those that the cache lacks go through the other
 * steps. Pieces of units that are too long or too rare to be there get a second chance. */
#include "tokenizer/cache.h"
#include "tokenizer/vocab.h"

enum { TAG_PIECE = 4, AHEAD = 96 };

static void remember(Encoder *e, Key key, Text text, size_t ids_before) {
    if (e->ids.failed || e->trouble) return;
    const size_t count = (e->ids.size - ids_before) / sizeof(int32_t);
    const int32_t *ids = count ? (const int32_t *)(e->ids.data + ids_before) : NULL;
    e->n_cached += qn_words_store(e->cache, key, text, ids, count);
}

void qn_step_model(Encoder *e, const TextStep *step, const Slice *slice) {
    (void)step;
    if (e->pieces_only) {
        emit(e, NO_TOKEN, slice, 0, slice->size);
    } else if (slice->size > MAX_PIECE) {
        e->trouble = "the text has a word of more than 64 MiB";
    } else if (!e->cache || e->wants_ranges || slice->size > MAX_KEY ||
               slice->size >= e->unit_size) {
        e->vocab->model(e, slice);
    } else {
        const Key key = qn_words_key(slice_text(slice), TAG_PIECE);
        const size_t before = e->ids.size;
        if (qn_words_find(e->cache, key, slice_text(slice), &e->ids)) return;
        e->vocab->model(e, slice);
        remember(e, key, slice_text(slice), before);
    }
}

static void encode_keyed(Encoder *e, const TextStep *step, Key key, Text text, unsigned flags) {
    const size_t before = e->ids.size;
    if (qn_words_find(e->cache, key, text, &e->ids)) return;
    e->unit_size = text.size;
    pass_on(e, step, &(Slice){(const uint8_t *)text.data, text.size, .flags = flags});
    e->unit_size = SIZE_MAX;
    remember(e, key, text, before);
}

static void encode_unit(Encoder *e, const TextStep *step, const uint8_t *data, size_t size,
                        unsigned flags) {
    const Text text = text_at(data, size);
    if (size > MAX_KEY)
        pass_on(e, step, &(Slice){data, size, .flags = flags});
    else if (size)
        encode_keyed(e, step, qn_words_key(text, flags), text, flags);
}

typedef struct Probe {
    Key key;
    const Slot *slot;
} Probe;

/* Copies the ids of units while they are in their home slots, and returns the first that is not. */
static size_t copy_hits(const Probe *probes, size_t i, size_t count, Buffer *ids) {
    uint8_t *out = ids->data + ids->size;
    for (; i < count; i++) {
        const Slot *slot = probes[i].slot;
        if (i + AHEAD < count) __builtin_prefetch(probes[i + AHEAD].slot);
        if (!slot_has(slot, probes[i].key) || slot->count > INLINE_IDS) break;
        memcpy(out, (const uint8_t *)slot + offsetof(Slot, ids), 16);
        out += slot->count * sizeof(int32_t);
    }
    ids->size = out - ids->data;
    return i;
}

/* Encodes the units between `count` + 1 cuts. Slots are asked for well before they are read.
 */
static void encode_between(Encoder *e, const TextStep *step, const uint8_t *text,
                           const uint16_t *cuts, size_t count) {
    Probe probes[CUT_BLOCK];
    const Slot *slots = e->cache->slots;
    const int bits = e->cache->bits;
    for (size_t i = 0; i < count; i++) {
        const size_t size = cuts[i + 1] - cuts[i];
        const Key key = short_key(text + cuts[i], MIN(size, SHORT_KEY + 1));
        probes[i] = (Probe){key, &slots[home_slot(key, bits)]};
        if (i < AHEAD) __builtin_prefetch(probes[i].slot);
    }
    for (size_t i = 0; i < count && buffer_room(&e->ids, 16 * (count - i)); i++) {
        i = copy_hits(probes, i, count, &e->ids);
        if (i == count) break;
        const size_t size = cuts[i + 1] - cuts[i];
        if (size <= SHORT_KEY)
            encode_keyed(e, step, probes[i].key, text_at(text + cuts[i], size), 0);
        else
            encode_unit(e, step, text + cuts[i], size, 0);
    }
}

void qn_step_units(Encoder *e, const TextStep *step, const Slice *slice) {
    const Cuts *rules = &e->vocab->cuts;
    if (!e->cache || e->wants_ranges || !rules->any) {
        pass_on(e, step, slice);
        return;
    }
    const uint8_t *text = slice->data;
    const unsigned flags = slice->flags & e->vocab->start_flags;
    size_t start = 0;
    if (flags) {
        while (start < slice->size && !qn_is_cut(rules, text, slice->size, start)) start++;
        encode_unit(e, step, text, start, flags);
    }
    for (size_t at = start + 1; at < slice->size; at += CUT_BLOCK) {
        const size_t left = slice->size - at, size = MIN(left, CUT_BLOCK);
        const uint8_t *block = text + at;
        uint8_t padded[1 + CUT_BLOCK + 2 * CUT_SLACK];
        if (left < CUT_BLOCK + CUT_SLACK) {
            /* To the rules, the end of the text is like a character that could be anything. */
            memcpy(padded, block - 1, left + 1);
            memset(padded + 1 + left, 0xc2, CUT_SLACK);
            block = padded + 1;
        }
        uint16_t cuts[CUT_BLOCK + CUT_SLACK];
        const size_t count = qn_list_cuts(rules, block, size, cuts);
        if (!count) continue;
        encode_unit(e, step, text + start, at + cuts[0] - start, 0);
        encode_between(e, step, block, cuts, count - 1);
        start = at + cuts[count - 1];
    }
    encode_unit(e, step, text + start, slice->size - start, 0);
}
