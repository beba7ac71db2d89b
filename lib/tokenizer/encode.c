#include "tokenizer/encode.h"

#include <stdlib.h>

#include "tokenizer/batch.h"
#include "tokenizer/cache.h"
#include "tokenizer/vocab.h"

/* How far a pattern that we do not know is assumed to look from where it matches. */
enum { PATTERN_REACH = 8192, MAX_TRIALS = 32 };

QuernStatus qn_encoder_new(Encoder **encoder, const QuernVocab *vocab, WordCache *cache,
                           unsigned flags, QuernError *err) {
    Encoder *e = *encoder = calloc(1, sizeof(*e));
    if (!e) return FAIL_MEMORY(err);
    e->vocab = vocab;
    e->cache = cache;
    e->add_special = flags & QUERN_ADD_SPECIAL;
    e->parse_special = flags & QUERN_PARSE_SPECIAL;
    e->wants_ranges = flags & ENCODE_RANGES;
    e->unit_size = SIZE_MAX;
    if (!cache || e->wants_ranges || !vocab->from_bytes) return QUERN_OK;
    e->batch = calloc(1, sizeof(*e->batch));
    if (e->batch) return QUERN_OK;
    free(e);
    *encoder = NULL;
    return FAIL_MEMORY(err);
}

static void free_scratch(StepScratch *scratch) {
    free(scratch->text.data);
    free(scratch->sources.data);
    free(scratch->other.data);
}

void qn_encoder_free(Encoder *e) {
    if (!e) return;
    for (int i = 0; i < MAX_STEPS; i++) free_scratch(&e->scratch[i]);
    free_scratch(&e->model);
    free(e->memos);
    free(e->batch);
    free(e->waiting.data);
    free(e->ids.data);
    free(e->ranges.data);
    qn_regex_scratch_free(e->regex);
    free(e);
}

StepScratch *qn_step_scratch(Encoder *e, const TextStep *step) {
    return &e->scratch[step - e->vocab->steps];
}

void qn_emit_unknown(Encoder *e, const Slice *slice, size_t start, size_t end,
                     bool *after_unknown) {
    const QuernVocab *v = e->vocab;
    bool as_bytes = v->byte_fallback;
    for (size_t at = start; at < end; at++) as_bytes &= v->byte_ids[slice->data[at]] != NO_TOKEN;
    if (as_bytes) {
        for (size_t at = start; at < end; at++)
            emit(e, v->byte_ids[slice->data[at]], slice, at, at + 1);
    } else if (!*after_unknown || !v->fuse_unknown) {
        if (v->unknown != NO_TOKEN) emit(e, v->unknown, slice, start, end);
    } else if (v->unknown != NO_TOKEN && e->ranges.size) {
        ((Range *)(e->ranges.data + e->ranges.size))[-1].end = slice_source(slice, start, end).end;
    }
    *after_unknown = !as_bytes;
}

static bool scratch_failed(const StepScratch *scratch) {
    return scratch->text.failed || scratch->sources.failed || scratch->other.failed;
}

QuernStatus qn_encoder_outcome(const Encoder *e, QuernError *err) {
    bool failed =
        e->ids.failed || e->ranges.failed || e->waiting.failed || scratch_failed(&e->model);
    for (int i = 0; i < e->vocab->n_steps; i++) failed |= scratch_failed(&e->scratch[i]);
    if (failed) return FAIL_MEMORY(err);
    return e->trouble ? FAIL(err, QUERN_ERR_UNSUPPORTED, "tokenizer: %s", e->trouble) : QUERN_OK;
}

/* A shorter text seldom has more than one new word. */
enum { WORTH_BATCHING = 256 };

/* Appends to the result. */
static void run_steps(Encoder *e, Text text, bool first) {
    const Slice slice = {(const uint8_t *)text.data, text.size,
                         .flags = first ? SLICE_TEXT_START : 0};
    e->batching = e->batch && text.size >= WORTH_BATCHING;
    if (text.size) e->vocab->steps->run(e, e->vocab->steps, &slice);
    qn_encoder_settle(e);
}

static void emit_list(Encoder *e, const TokenList *list, size_t at) {
    for (size_t i = 0; e->add_special && i < list->count; i++)
        emit(e, list->ids[i], &(Slice){0}, at, at);
}

QuernStatus qn_encode(Encoder *e, Chunk chunk, Encoded *result, QuernError *err) {
    e->ids.size = e->ranges.size = 0;
    e->trouble = NULL;
    if (chunk.first) emit_list(e, &e->vocab->before, 0);
    run_steps(e, chunk.text, chunk.first);
    if (chunk.last) emit_list(e, &e->vocab->after, chunk.text.size);
    if (e->n_cached >= 64) {
        e->cache->n_entries += e->n_cached;
        e->n_cached = 0;
    }
    *result = (Encoded){(const int32_t *)e->ids.data, (const Range *)e->ranges.data,
                        BUFFER_COUNT(e->ids, int32_t)};
    return qn_encoder_outcome(e, err);
}

QuernStatus qn_tally(Encoder *e, Text text, Buffer *tallies, QuernError *err) {
    Encoded tokens;
    tallies->size = 0;
    e->tallies = tallies;
    e->tallied = text;
    const QuernStatus status = qn_encode(e, (Chunk){.text = text}, &tokens, err);
    e->tallies = NULL;
    return !status && tallies->failed ? FAIL_MEMORY(err) : status;
}

bool qn_can_cut(const Encoder *e, Text text, size_t at) {
    const QuernVocab *v = e->vocab;
    const uint8_t *data = (const uint8_t *)text.data;
    bool safe = qn_is_cut(&v->cuts, data, text.size, at);
    for (int i = 0; safe && v->steps[i].added; i++)
        safe = !qn_added_near(v->steps[i].added, data, text.size, at);
    return safe;
}

size_t qn_cut_near_end(const Encoder *e, Text text, size_t reach) {
    for (size_t at = e->vocab->cuts.any ? text.size : 0; at && text.size - at < reach; at--)
        if (qn_can_cut(e, text, at)) return at;
    return 0;
}

/* Whether the text from `start` on gives the same ids when it is cut. */
static bool survives_cut(Encoder *e, Chunk chunk, size_t start, size_t cut) {
    const char *text = chunk.text.data;
    const bool first = chunk.first && !start;
    e->ids.size = 0;
    run_steps(e, (Text){text + start, chunk.text.size - start}, first);
    const size_t size = e->ids.size;
    run_steps(e, (Text){text + start, cut - start}, first);
    run_steps(e, (Text){text + cut, chunk.text.size - cut}, false);
    return e->ids.size == 2 * size && (!size || !memcmp(e->ids.data, e->ids.data + size, size));
}

/* Where the rules find nothing, splits the chunk into pieces and tries cuts between them. Both the
 * cut and the piece after it stay well clear of the end, where more text could change things. */
static size_t cut_by_trial(Encoder *e, Chunk chunk) {
    const size_t limit = chunk.text.size - MIN(chunk.text.size, PATTERN_REACH);
    e->ids.size = e->ranges.size = 0;
    e->wants_ranges = e->pieces_only = true;
    run_steps(e, chunk.text, chunk.first);
    e->wants_ranges = e->pieces_only = false;
    const Range *pieces = (const Range *)e->ranges.data;
    size_t n = BUFFER_COUNT(e->ranges, Range);
    while (n && pieces[n - 1].end > limit) n--;
    const size_t tried = n;

    for (; n > 1 && tried - n < MAX_TRIALS; n--) {
        const size_t before = pieces[n - 2].end, after = pieces[n - 1].start;
        size_t i = n - 2;
        while (i && pieces[i].start + PATTERN_REACH > before) i--;
        const size_t start = i ? pieces[i].start : 0;
        if (start >= before || before > after) continue;
        if (survives_cut(e, chunk, start, before)) return before;
        if (after > before && survives_cut(e, chunk, start, after)) return after;
    }
    return 0;
}

QuernStatus qn_find_cut(Encoder *e, Chunk chunk, size_t *cut, QuernError *err) {
    *cut = qn_cut_near_end(e, chunk.text, SIZE_MAX);
    if (*cut) return QUERN_OK;
    const bool wants_ranges = e->wants_ranges;
    e->trouble = NULL;
    *cut = cut_by_trial(e, chunk);
    e->wants_ranges = wants_ranges;
    return qn_encoder_outcome(e, err);
}

QuernStatus quern_tokenize(const QuernVocab *vocab, const char *text, size_t size, unsigned flags,
                           int32_t **ids, size_t *n_ids, QuernError *err) {
    enum { WORTH_CACHING = 2048 };
    *ids = NULL;
    *n_ids = 0;
    if (flags & ~(unsigned)(QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL))
        return FAIL(err, QUERN_ERR_ARGUMENT, "flags: %#x has unknown bits", flags);
    WordCache *cache = NULL;
    Encoder *e = NULL;
    Encoded result;
    QuernStatus status = size < WORTH_CACHING ? QUERN_OK : qn_words_new(&cache, size, err);
    if (!status) status = qn_encoder_new(&e, vocab, cache, flags, err);
    if (!status) status = qn_encode(e, (Chunk){{text, size}, true, true}, &result, err);
    if (!status) {
        *ids = (int32_t *)e->ids.data;
        *n_ids = result.count;
        e->ids.data = NULL;
    }
    qn_encoder_free(e);
    qn_words_free(cache);
    return status;
}
