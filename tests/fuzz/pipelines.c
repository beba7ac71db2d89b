/* The lines of quern-generate --prompts, and the passages of quern-tokenize --chunk. */
#include <stdlib.h>

#include "../../cmd/generate/line_feed.h"
#include "../../cmd/generate/request.h"
#include "fuzz.h"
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
    static RequestReader reader = {.g = &g};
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
