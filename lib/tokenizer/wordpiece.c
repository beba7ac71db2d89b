/* WordPiece: the longest token from the left, again and again. */
#include "tokenizer/vocab.h"

static size_t count_chars(const Slice *word) {
    size_t count = 0;
    for (size_t at = 0; at < word->size; count++)
        at += read_char(word->data + at, word->size - at).size;
    return count;
}

/* The longest token that is `mark` and then at least `least` bytes of the text. */
static int32_t longest_token(Encoder *e, Text mark, Text text, size_t least, size_t *size) {
    const QuernVocab *v = e->vocab;
    Buffer *marked = &e->model.text;
    const size_t most = MIN(text.size, v->max_spelling);
    marked->size = 0;
    buffer_add(marked, mark.data, mark.size);
    buffer_add(marked, text.data, most);
    for (size_t n = most + 1; !marked->failed && n-- > least;) {
        const int32_t id = model_token(v, text_at(marked->data, mark.size + n));
        *size = n;
        if (id != NO_TOKEN) return id;
    }
    return NO_TOKEN;
}

static bool emit_parts(Encoder *e, const Slice *word) {
    const QuernVocab *v = e->vocab;
    bool first = true;
    for (size_t at = 0, size; at < word->size; at += size, first = false) {
        /* llama.cpp's mark for the start of a word can be a token by itself. */
        const size_t least = !(first && v->word_start.size);
        const int32_t id = longest_token(e, first ? v->word_start : v->word_inner,
                                         text_at(word->data + at, word->size - at), least, &size);
        if (id == NO_TOKEN) return false;
        emit(e, id, word, at, at + size);
    }
    return true;
}

void qn_wordpiece(Encoder *e, const Slice *word) {
    const QuernVocab *v = e->vocab;
    const size_t ids_size = e->ids.size, ranges_size = e->ranges.size;
    if (count_chars(word) <= v->max_word_chars && emit_parts(e, word)) return;
    e->ids.size = ids_size;
    e->ranges.size = ranges_size;
    if (v->unknown != NO_TOKEN) emit(e, v->unknown, word, 0, word->size);
}
