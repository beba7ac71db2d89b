/* Cutting added tokens out of text. */
#include <stdlib.h>

#include "tokenizer/vocab.h"

QuernStatus qn_added_add(AddedSet *set, Text text, int32_t id, unsigned flags, QuernError *err) {
    if (text.size > MAX_ADDED_SIZE)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "added token %d: has %zu bytes; the limit is %d",
                    id, text.size, MAX_ADDED_SIZE);
    if (!text.size) return QUERN_OK;
    buffer_add(&set->tokens, &(AddedToken){{NULL, text.size}, id, -1, flags}, sizeof(AddedToken));
    buffer_add(&set->spellings, text.data, text.size);
    return set->tokens.failed || set->spellings.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static int compare_tokens(const void *left, const void *right) {
    const AddedToken *a = left, *b = right;
    const int order = memcmp(a->text.data, b->text.data, MIN(a->text.size, b->text.size));
    if (order) return order;
    return a->text.size == b->text.size ? b->id - a->id : a->text.size < b->text.size ? -1 : 1;
}

void qn_added_finish(AddedSet *set) {
    AddedToken *tokens = (AddedToken *)set->tokens.data;
    const size_t count = BUFFER_COUNT(set->tokens, AddedToken);
    for (size_t i = 0, at = 0; i < count; at += tokens[i++].text.size)
        tokens[i].text.data = (const char *)set->spellings.data + at;
    if (count) qsort(tokens, count, sizeof(*tokens), compare_tokens);

    for (size_t i = 0; i < count; i++) {
        const Text text = tokens[i].text;
        int32_t shorter = (int32_t)i - 1;
        while (shorter >= 0 && !text_starts(text, tokens[shorter].text))
            shorter = tokens[shorter].shorter;
        tokens[i].shorter = shorter;

        const uint8_t first = text.data[0];
        if (!i || tokens[i - 1].text.data[0] != text.data[0]) set->firsts[set->n_firsts++] = first;
        if (text.size > 1) pair_set_add(&set->starts, first, text.data[1]);
        for (int second = 0; text.size == 1 && second < 256; second++)
            pair_set_add(&set->starts, first, second);
        set->flags |= tokens[i].flags;
        set->max_size = MAX(set->max_size, text.size);
    }
}

static const AddedToken *shorter_than(const AddedSet *set, const AddedToken *token) {
    return token->shorter < 0 ? NULL : (const AddedToken *)set->tokens.data + token->shorter;
}

/* The longest token that starts the text is the last that sorts before it, or starts that one. */
static const AddedToken *longest_at(const AddedSet *set, Text text) {
    const AddedToken *tokens = (const AddedToken *)set->tokens.data;
    size_t low = 0, high = BUFFER_COUNT(set->tokens, AddedToken);
    while (low < high) {
        const size_t middle = (low + high) / 2;
        const Text own = tokens[middle].text;
        const int order = memcmp(own.data, text.data, MIN(own.size, text.size));
        if (order < 0 || (!order && own.size <= text.size))
            low = middle + 1;
        else
            high = middle;
    }
    const AddedToken *token = low ? &tokens[low - 1] : NULL;
    while (token && !text_starts(text, token->text)) token = shorter_than(set, token);
    return token;
}

typedef uint8_t Block __attribute__((vector_size(16)));

/* Skips whole blocks that hold no first byte of a token. */
static size_t skip_blocks(const AddedSet *set, const uint8_t *text, size_t at, size_t end) {
    if (set->n_firsts == 1) {
        const uint8_t *found = memchr(text + at, set->firsts[0], end - at);
        return found ? (size_t)(found - text) : end;
    }
    for (; set->n_firsts <= 8 && end - at >= sizeof(Block); at += sizeof(Block)) {
        Block block, hits = {0};
        uint64_t halves[2];
        memcpy(&block, text + at, sizeof(block));
        for (int i = 0; i < set->n_firsts; i++) hits |= (Block)(block == set->firsts[i]);
        memcpy(halves, &hits, sizeof(halves));
        if (halves[0] | halves[1]) break;
    }
    return at;
}

/* The longest token at the first place, from *at and before `end`, where there is one. */
static const AddedToken *next_token(const AddedSet *set, const uint8_t *text, size_t size,
                                    size_t *at, size_t end) {
    for (size_t i = *at; i < end;) {
        i = skip_blocks(set, text, i, end);
        const size_t stop = MIN(end, i + (set->n_firsts == 1 ? 1 : sizeof(Block)));
        for (; i < stop; i++) {
            if (!pair_set_has(&set->starts, text[i], i + 1 < size ? text[i + 1] : 0)) continue;
            const AddedToken *token = longest_at(set, text_at(text + i, size - i));
            *at = i;
            if (token) return token;
        }
    }
    return NULL;
}

static size_t white_before(const uint8_t *text, size_t floor, size_t at) {
    while (at > floor) {
        const Char c = qn_last_char(text + floor, at - floor);
        if (!qn_is_white(c.code)) break;
        at -= c.size;
    }
    return at;
}

static size_t white_after(const uint8_t *text, size_t size, size_t at) {
    while (at < size) {
        const Char c = read_char(text + at, size - at);
        if (!qn_is_white(c.code)) break;
        at += c.size;
    }
    return at;
}

bool qn_added_near(const AddedSet *set, const uint8_t *text, size_t size, size_t at) {
    enum { MAX_WHITE = 256, CONTEXT = 4 };
    size_t start = at, end = at;
    if (set->flags & (ADDED_LSTRIP | ADDED_RSTRIP)) {
        start = white_before(text, at - MIN(at, MAX_WHITE), at);
        end = white_after(text, MIN(size, at + MAX_WHITE), at);
        if (end - start >= MAX_WHITE - CONTEXT) return true;
    }
    start -= MIN(start, CONTEXT);
    end += CONTEXT;
    if (end + set->max_size > size) return true;
    for (size_t i = start - MIN(start, set->max_size);; i++) {
        const AddedToken *token = next_token(set, text, size, &i, end);
        if (!token) return false;
        if (i + token->text.size > start) return true;
    }
}

static void pass_between(Encoder *e, const TextStep *step, const Slice *slice, size_t start,
                         size_t end) {
    if (start >= end) return;
    const Slice part = slice_part(slice, start, end);
    pass_on(e, step, &part);
}

static bool inside_word(const Slice *slice, size_t start, size_t end) {
    return (start && qn_is_word(qn_last_char(slice->data, start).code)) ||
           (end < slice->size && qn_is_word(read_char(slice->data + end, slice->size - end).code));
}

static bool is_allowed(const Encoder *e, const AddedToken *token, const Slice *slice, size_t at) {
    return !e->origins ||
           encoder_allows(e, token->id, slice_source(slice, at, at + token->text.size));
}

/* Hugging Face takes the leftmost match, and does not look inside one that it turns down. */
static void split_by_position(Encoder *e, const TextStep *step, const Slice *slice) {
    const uint8_t *text = slice->data;
    size_t done = 0, white_end = 0;
    for (size_t at = 0;;) {
        const AddedToken *token = next_token(step->added, text, slice->size, &at, slice->size);
        if (!token) break;
        while (token && !is_allowed(e, token, slice, at)) token = shorter_than(step->added, token);
        if (!token) {
            at++;
            continue;
        }
        size_t start = at, end = at += token->text.size;
        if (token->flags & ADDED_SPECIAL && !e->parse_special) continue;
        if (token->flags & ADDED_SINGLE_WORD && inside_word(slice, start, end)) continue;
        if (token->flags & ADDED_LSTRIP) start = MAX(white_before(text, done, start), done);
        if (token->flags & ADDED_RSTRIP)
            end = white_end = white_after(text, slice->size, MAX(end, white_end));
        pass_between(e, step, slice, done, start);
        if (start < end) emit(e, token->id, slice, start, end);
        done = end;
    }
    pass_between(e, step, slice, done, slice->size);
}

typedef struct Candidate {
    const AddedToken *token; /* NULL once nothing fits */
    size_t start, end;       /* the end is 0 until it is taken */
} Candidate;

static const AddedToken *usable(const Encoder *e, const AddedSet *set, const AddedToken *token,
                                const Slice *slice, size_t at) {
    while (token && ((token->flags & ADDED_SPECIAL && !e->parse_special) ||
                     !is_allowed(e, token, slice, at)))
        token = shorter_than(set, token);
    return token;
}

static bool is_free_white(const Slice *slice, const uint8_t *taken, size_t at) {
    return !taken[at] && slice->data[at] < 0x80 && qn_is_white(slice->data[at]);
}

static void claim(Candidate *c, const Slice *slice, uint8_t *taken) {
    const unsigned flags = c->token->flags;
    c->end = c->start + c->token->text.size;
    while (flags & ADDED_LSTRIP && c->start && is_free_white(slice, taken, c->start - 1))
        c->start--;
    while (flags & ADDED_RSTRIP && c->end < slice->size && is_free_white(slice, taken, c->end))
        c->end++;
    memset(taken + c->start, 1, c->end - c->start);
}

/* Gives the text to the candidates of one size, and returns the largest size that is left. */
static size_t claim_size(const Encoder *e, const AddedSet *set, const Slice *slice, uint8_t *taken,
                         Candidate *candidates, size_t count, size_t size) {
    size_t next = 0;
    for (Candidate *c = candidates; c < candidates + count; c++) {
        if (c->end) continue;
        if (taken[c->start]) c->token = NULL;
        while (c->token && c->token->text.size == size && memchr(taken + c->start, 1, size))
            c->token = usable(e, set, shorter_than(set, c->token), slice, c->start);
        if (c->token && c->token->text.size == size)
            claim(c, slice, taken);
        else if (c->token)
            next = MAX(next, c->token->text.size);
    }
    return next;
}

/* llama.cpp lets each token take all of its matches, starting with the longest. */
static void split_by_length(Encoder *e, const TextStep *step, const Slice *slice) {
    const AddedSet *set = step->added;
    StepScratch *scratch = qn_step_scratch(e, step);
    size_t size = 0, done = 0;
    scratch->other.size = 0;
    for (size_t at = 0;; at++) {
        const AddedToken *token = next_token(set, slice->data, slice->size, &at, slice->size);
        if (!token) break;
        token = usable(e, set, token, slice, at);
        if (!token) continue;
        buffer_add(&scratch->other, &(Candidate){token, at, 0}, sizeof(Candidate));
        size = MAX(size, token->text.size);
    }
    Candidate *candidates = (Candidate *)scratch->other.data;
    const size_t count = BUFFER_COUNT(scratch->other, Candidate);
    uint8_t *taken = count ? buffer_reuse(&scratch->text, slice->size) : NULL;
    if (taken) memset(taken, 0, slice->size);
    while (taken && size) size = claim_size(e, set, slice, taken, candidates, count, size);

    for (size_t i = 0; i < count; i++) {
        const Candidate *c = &candidates[i];
        if (!c->end) continue;
        pass_between(e, step, slice, done, c->start);
        emit(e, c->token->id, slice, c->start, c->end);
        done = c->end;
    }
    pass_between(e, step, slice, done, slice->size);
}

void qn_step_added(Encoder *e, const TextStep *step, const Slice *slice) {
    if (!step->added->n_firsts)
        pass_on(e, step, slice);
    else
        (step->added->by_length ? split_by_length : split_by_position)(e, step, slice);
}
