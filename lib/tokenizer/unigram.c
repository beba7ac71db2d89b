/* Unigram: of all ways to spell a piece, the one whose scores have the highest sum. */
#include "tokenizer/vocab.h"

/* The best way to spell the text up to some byte. */
typedef struct Path {
    double score;
    int32_t id;    /* its last token; NO_TOKEN for an unknown character */
    uint32_t size; /* of that token; 0 if no way is known */
    uint32_t next; /* where the winning path goes from here */
} Path;

/* Among equals, the first to be offered stays. */
static void offer(Path *from, size_t size, int32_t id, double score) {
    Path *to = from + size;
    if (!to->size || from->score + score > to->score)
        *to = (Path){from->score + score, id, size, 0};
}

static void extend_paths(const QuernVocab *v, const uint8_t *text, size_t left, Path *from) {
    const size_t first = read_char(text, left).size;
    bool known = false;
    for (size_t size = first; size <= MIN(left, v->max_spelling); size++) {
        const bool whole_chars = size == first || size == left || !is_continuation(text[size]);
        const int32_t id = whole_chars ? model_token(v, text_at(text, size)) : NO_TOKEN;
        if (id != NO_TOKEN) offer(from, size, id, v->scores[id]);
        known |= id != NO_TOKEN && size == first;
        if (size < left && !pair_set_has(&v->joined, text[size - 1], text[size])) break;
    }
    if (!known) offer(from, first, NO_TOKEN, v->unknown_score);
}

/* A run of these is one unknown token, or its bytes. */
static bool is_unknown(const QuernVocab *v, int32_t id) {
    return id == NO_TOKEN || id == v->unknown;
}

void qn_unigram(Encoder *e, const Slice *piece) {
    const QuernVocab *v = e->vocab;
    const size_t size = piece->size;
    Path *paths = buffer_reuse(&e->model.other, (size + 1) * sizeof(Path));
    if (!paths) return;
    memset(paths, 0, (size + 1) * sizeof(Path));
    for (size_t at = 0; at < size; at += read_char(piece->data + at, size - at).size)
        extend_paths(v, piece->data + at, size - at, &paths[at]);
    for (size_t at = size; at; at -= paths[at].size) paths[at - paths[at].size].next = at;

    for (size_t at = 0, end; at < size; at = end) {
        end = paths[at].next;
        int32_t id = paths[end].id;
        for (; end < size && is_unknown(v, id) && is_unknown(v, paths[paths[end].next].id);
             id = NO_TOKEN)
            end = paths[end].next;
        if (id == NO_TOKEN)
            qn_emit_unknown(e, piece, at, end, &(bool){false});
        else
            emit(e, id, piece, at, end);
    }
}
