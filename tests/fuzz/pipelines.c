/* The lines of --prompts, the passages of quern-tokenize --chunk, and a reranker's template. */
#include <stdlib.h>
#include <string.h>

#include "../../cmd/generate/line_feed.h"
#include "../../cmd/generate/request.h"
#include "fuzz.h"
#include "run/embed_internal.h"
#include "tokenizer/passages.h"

static QuernError err;

static QuernVocab *served_vocab(void) {
    static QuernVocab *vocab;
    if (!vocab && quern_vocab_open(&vocab, "../served.gguf", &err)) abort();
    return vocab;
}

/* A file of JSON lines, plain or gzipped. */
void fuzz_prompts(Text input) {
    enum { MAX_LINES = 64 };
    static Generator g = {.length = 96};
    static const Graph decoder;
    static RequestReader reader = {.g = &g, .graph = &decoder};
    static LineFeed feed;
    g.vocab = served_vocab();
    reader.vocab_size = qn_vocab_size(g.vocab);
    put_file("prompts", input, 0);
    if (feed_open(&feed, "prompts", 4096, &err)) abort();
    while (!feed.ended && feed.number < MAX_LINES) {
        Text line;
        Request request = {0};
        if (OK(feed_next(&feed, true, &line, &err)) && line.data)
            OK(request_read(&request, &reader, line, &err));
        request_free(&request);
    }
    feed_close(&feed);
}

/* A byte for each limit, and a text. */
void fuzz_passages(Text input) {
    if (input.size < 2) return;
    const size_t max_tokens = 1 + (uint8_t)input.data[0];
    Divider d = {.text = {input.data + 2, input.size - 2},
                 .limits = {max_tokens, (uint8_t)input.data[1] % max_tokens}};
    WordCache *cache;
    if (qn_words_new(&cache, input.size, &err)) abort();
    if (qn_encoder_new(&d.encoder, served_vocab(), cache, QUERN_PARSE_SPECIAL, &err)) abort();
    Passage p;
    for (size_t end = 0; end < d.text.size && OK(qn_next_passage(&d, &p, &err)); end = p.end) {
        const Chunk whole = {{d.text.data + p.start, p.end - p.start}, true, true};
        Encoded alone;
        if (p.start > end || p.end <= end || p.end > d.text.size) abort();
        if (qn_encode(d.encoder, whole, &alone, &err)) abort();
        if (alone.count != p.n_tokens || alone.count > max_tokens) abort();
    }
    qn_divider_free(&d);
    qn_encoder_free(d.encoder);
    qn_words_free(cache);
}

static bool has_slot(Text text) {
    return memmem(text.data, text.size, "{query}", 7) ||
           memmem(text.data, text.size, "{document}", 10);
}

/* A byte that says whether texts are literal, and a template. No slot may be cut off its body. */
void fuzz_rerank_template(Text input) {
    if (!input.size) return;
    TextFormat f = {.vocab = served_vocab(), .literal = input.data[0] & 1};
    const Text template = {input.data + 1, input.size - 1};
    if (OK(qn_divide_template(&f, template, &err))) {
        const size_t first = f.pair.body.data - template.data, end = first + f.pair.body.size;
        if (first > end || end > template.size) abort();
        if (has_slot((Text){template.data, first})) abort();
        if (has_slot((Text){template.data + end, template.size - end})) abort();
        touch(f.pair.before.ids, f.pair.before.count * sizeof(int32_t));
        touch(f.pair.after.ids, f.pair.after.count * sizeof(int32_t));
    }
    qn_text_format_free(&f);
}
