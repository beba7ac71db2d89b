/* Saved caches, for a model of each kind of state. */
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "fuzz.h"
#include "generate/prompt.h"
#include "run/context_internal.h"
#include "run/state_file.h"

/* Places in the header: see docs/slots.md. */
enum { IDENTITY_AT = 12, SIZE_AT = 56, HEADER_BYTES = 64, MAX_FILE_BYTES = 1 << 20 };

enum { SEQUENCES = 3 };

typedef struct Subject {
    const char *path;
    bool rollback;
    QuernModel *model;
    QuernContext *ctx;
    StateIdentity identity;
} Subject;

static QuernError err;

static void open_subject(Subject *s) {
    const QuernContextParams params = {.length = 256,
                                       .sequences = SEQUENCES,
                                       .pass_rows = 8,
                                       .threads = 1,
                                       .rollback = s->rollback};
    if (quern_model_open(&s->model, s->path, &(QuernModelParams){.threads = 1}, &err) ||
        quern_context_new(&s->ctx, s->model, &params, &err) ||
        qn_state_identify(s->ctx, &s->identity, &err))
        abort();
}

/* No search would find the checksums, so they are put right, and zeros make up the stated size. */
static void put_sealed(Text input, const StateIdentity *identity) {
    uint64_t size = 0;
    if (input.size >= HEADER_BYTES) memcpy(&size, input.data + SIZE_AT, sizeof(size));
    char *bytes = size > HEADER_BYTES + 4 && size <= MAX_FILE_BYTES ? calloc(size, 1) : NULL;
    if (bytes) {
        memcpy(bytes, input.data, MIN(size, input.size));
        memcpy(bytes + IDENTITY_AT, identity, sizeof(*identity));
        const uint32_t sum = (uint32_t)crc32_z(0, (const uint8_t *)bytes, size - sizeof(sum));
        memcpy(bytes + size - sizeof(sum), &sum, sizeof(sum));
    }
    put_file("cache", bytes ? (Text){bytes, size} : input, 0);
    free(bytes);
}

/* Whatever opens must bear a cut and a step in each of its sequences, and give back every page. */
static void go_on(Subject *s, const StateFile *file, const int32_t *seqs, int n_seqs) {
    for (const int32_t *seq = seqs; seq < seqs + n_seqs; seq++) {
        const int32_t length = quern_sequence_length(s->ctx, *seq);
        if (length) quern_sequence_cut(s->ctx, *seq, MAX(0, length - file->tokens[0] % 64));
        const QuernBatch batch = {.n_rows = 1, .tokens = &(int32_t){1}, .sequences = seq};
        OK(quern_eval(s->ctx, &batch, &err));
    }
    for (int i = 0; i < n_seqs; i++) quern_sequence_drop(s->ctx, seqs[i]);
    for (int kind = 0; kind < s->ctx->cache.n_kinds; kind++)
        if (s->ctx->cache.pages[kind].n_spare != s->ctx->plan.capacity.pages[kind]) abort();
}

/* Whatever the spans of a file say, no answer about its text may lie outside it. */
static void walk_text(const StateFile *file) {
    const Prompt text = qn_prompt_of_file(file);
    for (int32_t at = 0; at <= text.length; at += 1 + at / 8) {
        const int32_t common = qn_prompt_common(text, qn_prompt_prefix(text, at));
        const int32_t past = qn_prompt_past_picture(text, at);
        if (common < 0 || common > at || past < at || past > text.length) abort();
        if (qn_prompt_rope_offset(text, at) + at < 0) abort();
    }
}

/* As a slot, and then as a prompt cache, of which only a start is wanted. */
static void restore(Subject *s) {
    const int32_t seqs[SEQUENCES] = {0, 1, 2};
    StateFile file;
    if (OK(qn_state_open(&file, "cache", s->ctx, &s->identity, &err))) {
        const int n_seqs = MIN(file.extents.count, SEQUENCES);
        qn_state_load(s->ctx, seqs, n_seqs, &file);
        go_on(s, &file, seqs, n_seqs);
        qn_file_unmap(&file.mapped);
    }
    if (OK(qn_state_open_text(&file, "cache", &err))) {
        walk_text(&file);
        qn_file_unmap(&file.mapped);
    }
    if (!OK(qn_state_open_long(&file, "cache", s->ctx, &s->identity, &err))) return;
    if (file.n_tokens) {
        const int32_t length = 1 + file.tokens[file.n_tokens - 1] % quern_context_length(s->ctx);
        qn_state_load_start(s->ctx, seqs, SEQUENCES, &file, length);
        go_on(s, &file, seqs, SEQUENCES);
    }
    qn_file_unmap(&file.mapped);
}

void fuzz_cache(Text input) {
    static Subject subjects[] = {{.path = "../windowed.gguf"},
                                 {.path = "../hybrid.gguf"},
                                 {.path = "../hybrid.gguf", .rollback = true}};
    for (Subject *s = subjects; s < subjects + COUNT(subjects); s++) {
        if (!s->ctx) open_subject(s);
        put_sealed(input, &s->identity);
        restore(s);
    }
}
