/* The fast path. Text is cut into units, and only those that the cache lacks go through the other
 * steps. Pieces of units that are too long or too rare to be there get a second chance. */
#include "tokenizer/batch.h"
#include "tokenizer/cache.h"
#include "tokenizer/encode.h"
#include "tokenizer/vocab.h"

enum { TAG_PIECE = 4, AHEAD = 128 };

/* A text whose ids are not all known yet. */
typedef struct Waiting {
    Key key;
    BatchMark start, end;
    size_t size;
    char text[MAX_KEY]; /* only if the key does not hold it */
} Waiting;

static BatchMark here(const Encoder *e) {
    return (BatchMark){BUFFER_COUNT(e->ids, int32_t), e->batch ? e->batch->n_gaps : 0};
}

static uint16_t *waiting_number(Encoder *e, Key key) {
    return &e->waiting_numbers[key_hash(key) % COUNT(e->waiting_numbers)];
}

static void store(Encoder *e, Key key, Text text, size_t start, size_t end) {
    if (e->ids.failed || e->trouble) return;
    const int32_t *ids = start < end ? (const int32_t *)e->ids.data + start : NULL;
    e->n_cached += qn_words_store(e->cache, key, text, ids, end - start);
}

/* Gives the cache the ids since `start`, now or when they are settled. */
static void remember(Encoder *e, Key key, Text text, BatchMark start) {
    const BatchMark end = here(e);
    if (start.n_gaps == end.n_gaps) {
        store(e, key, text, start.n_ids, end.n_ids);
        return;
    }
    Waiting *w = buffer_room(&e->waiting, sizeof(*w));
    if (!w) return;
    e->waiting.size += sizeof(*w);
    *waiting_number(e, key) = BUFFER_COUNT(e->waiting, Waiting);
    w->key = key;
    w->start = start;
    w->end = end;
    w->size = text.size;
    if (text.size > SHORT_KEY) memcpy(w->text, text.data, text.size);
}

/* The ids close up as a batch's gaps are filled, and the tallies after the first follow them. */
static void move_tallies(Buffer *tallies, const Batch *batch, size_t n_gaps) {
    IdTally *all = (IdTally *)tallies->data;
    for (size_t i = BUFFER_COUNT(*tallies, IdTally); i--;) {
        while (n_gaps && batch->gaps[n_gaps - 1].end > all[i].n_ids) n_gaps--;
        if (!n_gaps) break;
        all[i].n_ids -= batch->spare[n_gaps];
    }
}

void qn_encoder_settle(Encoder *e) {
    Batch *batch = e->batch;
    if (!batch || !batch->n_gaps) return;
    const size_t n_gaps = batch->n_gaps;
    qn_batch_merge(batch, &e->vocab->merges, &e->ids);
    if (e->tallies) move_tallies(e->tallies, batch, n_gaps);
    for (size_t i = 0; i < BUFFER_COUNT(e->waiting, Waiting); i++) {
        const Waiting *w = (const Waiting *)e->waiting.data + i;
        store(e, w->key, (Text){w->text, w->size}, batch_moved(batch, w->start),
              batch_moved(batch, w->end));
        *waiting_number(e, w->key) = 0;
    }
    e->waiting.size = 0;
}

/* Settling moves ids, so it cannot happen inside a unit that is on its way into the cache. Half of
 * the batch is kept free for the words of such a unit. */
static void settle_if_due(Encoder *e) {
    if (e->unit_size == SIZE_MAX && here(e).n_gaps >= MAX_GAPS / 2) qn_encoder_settle(e);
}

/* Appends the text's ids if they are in the cache. A new word often comes again before it has got
 * there, and then it is not merged twice. */
static bool recall(Encoder *e, Key key, Text text) {
    if (qn_words_find(e->cache, key, text, &e->ids)) return true;
    const size_t number = *waiting_number(e, key);
    if (!number || text.size > SHORT_KEY) return false;
    const Waiting *w = (const Waiting *)e->waiting.data + number - 1;
    if (w->key.low != key.low || w->key.high != key.high) return false;
    if (!qn_batch_repeat(e->batch, w->start, w->end, &e->ids)) return false;
    settle_if_due(e);
    return true;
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
        if (recall(e, key, slice_text(slice))) return;
        const BatchMark start = here(e);
        e->vocab->model(e, slice);
        remember(e, key, slice_text(slice), start);
        settle_if_due(e);
    }
}

/* Whether a short text is all ASCII letters, but perhaps for a space before them. */
static bool is_word(Key key, size_t size) {
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    const KeyShape *shape = &qn_key_shapes[size];
    const Bytes text = (Bytes)((KeyBits){key.low, key.high} ^ shape->flip);
    const KeyBits others = (KeyBits)((Bytes)((text | 32) - 'a') >= 26) & shape->keep;
    return !(others[0] >> (text[0] == ' ' ? 8 : 0) | others[1]);
}

static void encode_keyed(Encoder *e, const TextStep *step, Key key, Text text, unsigned flags) {
    if (recall(e, key, text)) return;
    const BatchMark start = here(e);
    const Slice unit = {(const uint8_t *)text.data, text.size, .flags = flags};
    e->unit_size = text.size;
    if (e->vocab->keeps_words && text.size <= SHORT_KEY && is_word(key, text.size))
        e->vocab->model(e, &unit);
    else
        pass_on(e, step, &unit);
    e->unit_size = SIZE_MAX;
    remember(e, key, text, start);
    settle_if_due(e);
}

static void encode_unit(Encoder *e, const TextStep *step, const uint8_t *data, size_t size,
                        unsigned flags) {
    const Text text = text_at(data, size);
    if (size > MAX_KEY)
        pass_on(e, step, &(Slice){data, size, .flags = flags});
    else if (size)
        encode_keyed(e, step, qn_words_key(text, flags), text, flags);
}

/* Up to AHEAD units in a row, which lie between `count` + 1 cuts. */
typedef struct Probes {
    _Alignas(16) Key keys[AHEAD];
    uint32_t offsets[AHEAD]; /* of their home slots */
    const uint16_t *cuts;
    size_t count;
} Probes;

/* Makes the keys, and asks for their slots. Three small loops run faster than one. */
static void start_probes(Probes *p, const WordCache *cache, const uint8_t *text,
                         const uint16_t *cuts, size_t count) {
    const Slot *slots = cache->slots;
    const size_t mask = offset_mask(cache);
    uint16_t shapes[AHEAD]; /* offsets in bytes */
    for (size_t i = 0; i < count; i++) {
        const int16_t size = cuts[i + 1] - cuts[i], most = SHORT_KEY + 1;
        shapes[i] = MIN(size, most) * sizeof(KeyShape);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) {
        const KeyShape *shape = (const KeyShape *)((const char *)qn_key_shapes + shapes[i]);
        shape_key(&p->keys[i], text + cuts[i], shape);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) {
        const size_t offset = key_hash(p->keys[i]) & mask;
        p->offsets[i] = offset;
        __builtin_prefetch(slot_at(slots, offset));
    }
    p->cuts = cuts;
    p->count = count;
}

/* A block of the text, in which cuts count from `text`. */
typedef struct Block {
    const uint8_t *text;
    bool is_tallied;
    uint32_t offset; /* if so, in the encoder's `tallied` */
} Block;

/* Copies the ids of units while they are in their home slots, and returns the first that is not. If
 * there are `tallies`, it writes those of the units that it looked at. */
static ALWAYS_INLINE size_t copy_hits(const Slot *slots, const Probes *p, size_t i, Buffer *ids,
                                      IdTally *tallies, uint32_t offset) {
    uint8_t *const start = ids->data, *out = start + ids->size;
    for (const size_t count = p->count; i < count; i++) {
        if (tallies)
            tallies[i] = (IdTally){offset + p->cuts[i], (size_t)(out - start) / sizeof(int32_t)};
        const Slot *slot = slot_at(slots, p->offsets[i]);
        if (!slot_has(slot, &p->keys[i]) || slot->count > INLINE_IDS) break;
        out += copy_ids(out, slot);
    }
    ids->size = out - start;
    return i;
}

static void finish_probes(Encoder *e, const TextStep *step, Block block, const Probes *p) {
    IdTally *tallies = block.is_tallied ? buffer_room(e->tallies, AHEAD * sizeof(IdTally)) : NULL;
    for (size_t i = 0; buffer_room(&e->ids, SLOT_COPY * AHEAD); i++) {
        if (tallies) {
            i = copy_hits(e->cache->slots, p, i, &e->ids, tallies, block.offset);
            e->tallies->size = (uint8_t *)&tallies[MIN(i + 1, p->count)] - e->tallies->data;
        } else {
            i = copy_hits(e->cache->slots, p, i, &e->ids, NULL, 0);
        }
        if (i == p->count) break;
        const uint8_t *unit = block.text + p->cuts[i];
        const size_t size = p->cuts[i + 1] - p->cuts[i];
        if (size <= SHORT_KEY)
            encode_keyed(e, step, p->keys[i], text_at(unit, size), 0);
        else
            encode_unit(e, step, unit, size, 0);
    }
}

/* Encodes the units between `count` + 1 cuts. The slots of one group of them arrive while the group
 * before it is read. */
static void encode_between(Encoder *e, const TextStep *step, Block block, const uint16_t *cuts,
                           size_t count) {
    Probes groups[2];
    start_probes(&groups[0], e->cache, block.text, cuts, MIN(count, AHEAD));
    for (size_t i = 0, turn = 0; i < count; i += AHEAD, turn ^= 1) {
        const size_t next = i + AHEAD;
        if (next < count)
            start_probes(&groups[turn ^ 1], e->cache, block.text, cuts + next,
                         MIN(count - next, AHEAD));
        finish_probes(e, step, block, &groups[turn]);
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
    /* Places in text that a normalizer has rewritten are not those of the input. */
    const bool is_tallied = e->tallies && slice->offset < e->tallied.size &&
                            (const char *)text == e->tallied.data + slice->offset;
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
        encode_between(e, step, (Block){block, is_tallied, slice->offset + at}, cuts, count - 1);
        start = at + cuts[count - 1];
    }
    encode_unit(e, step, text + start, slice->size - start, 0);
}
