/* The layout is that of Qwen2.5-Coder's training, with llama.cpp's names for what is not known:
 *
 *     BOS  REPOSITORY myproject  FILE name text ...  FILE filename
 *     PREFIX prefix line  SUFFIX suffix  MIDDLE
 */
#include "generate/infill.h"

#include <stdlib.h>

#include "tokenizer/length.h"
#include "tokenizer/vocab.h"

/* Text is cut this far beyond the longest that could be kept, so that the cut changes no id. */
enum { CUT_MARGIN = 64 << 10 };

/* Each holds ids. */
typedef struct Parts {
    Buffer project, chunks, file, before, after;
    Buffer starts; /* of size_t: where each chunk begins */
    bool trimmed;  /* before it was tokenized */
} Parts;

static size_t count(Buffer ids) {
    return BUFFER_COUNT(ids, int32_t);
}

static void add_ids(Buffer *out, Buffer ids, size_t first, size_t n) {
    if (n) buffer_add(out, ids.data + first * sizeof(int32_t), n * sizeof(int32_t));
    out->failed |= ids.failed;
}

static void add_role(Buffer *out, const QuernVocab *v, InfillRole role) {
    buffer_add(out, &v->infill[role], sizeof(int32_t));
}

/* Tokenizes the two texts as one. */
static QuernStatus add_text(Buffer *out, const QuernVocab *v, Text a, Text b, QuernError *err) {
    if (!a.size && !b.size) return QUERN_OK;
    Buffer text = {0};
    buffer_add(&text, a.data, a.size);
    buffer_add(&text, b.data, b.size);
    int32_t *ids = NULL;
    size_t n = 0;
    const QuernStatus status =
        text.failed ? FAIL_MEMORY(err)
                    : quern_tokenize(v, (const char *)text.data, text.size, 0, &ids, &n, err);
    if (!status) buffer_add(out, ids, n * sizeof(*ids));
    free(ids);
    free(text.data);
    return status;
}

static QuernStatus add_heading(Buffer *out, const QuernVocab *v, InfillRole role, Text name,
                               QuernError *err) {
    if (v->infill[role] == NO_TOKEN) return QUERN_OK;
    add_role(out, v, role);
    return add_text(out, v, name, TEXT("\n"), err);
}

/* A chunk that cannot fit is not tokenized, and nor are those before it, which would go first. */
static QuernStatus first_chunk(size_t *first, const QuernVocab *v, const Infill *in,
                               QuernError *err) {
    size_t total = 0;
    for (*first = in->n_chunks; *first; --*first) {
        const InfillChunk *chunk = &in->chunks[*first - 1];
        size_t name = 0, text;
        if (v->infill[INFILL_FILE] != NO_TOKEN)
            TRY(qn_least_tokens(v, chunk->name, 0, in->room, &name, err));
        TRY(qn_least_tokens(v, chunk->text, 0, in->room, &text, err));
        total += name + text;
        if (total > in->room) break;
    }
    return QUERN_OK;
}

/* Drops whole characters from one end, down to `most` bytes. */
static bool shorten(Text *text, size_t most, bool keeps_end) {
    if (text->size <= most) return false;
    size_t cut = keeps_end ? text->size - most : most;
    while (cut && is_continuation(text->data[cut])) cut--;
    *text = keeps_end ? (Text){text->data + cut, text->size - cut} : (Text){text->data, cut};
    return true;
}

static QuernStatus trim(Parts *p, const QuernVocab *v, Infill *in, QuernError *err) {
    const size_t most = MIN(in->window, in->room) * v->max_spelling + CUT_MARGIN;
    size_t first;
    TRY(first_chunk(&first, v, in, err));
    if (first) in->chunks += first;
    in->n_chunks -= first;
    p->trimmed = first;
    p->trimmed |= shorten(&in->prefix, most, true);
    p->trimmed |= shorten(&in->line, most, true);
    p->trimmed |= shorten(&in->suffix, most, false);
    return QUERN_OK;
}

static QuernStatus tokenize(Parts *p, const QuernVocab *v, const Infill *in, QuernError *err) {
    const Text none = TEXT("");
    TRY(add_heading(&p->project, v, INFILL_REPOSITORY, TEXT("myproject"), err));
    for (size_t i = 0; i < in->n_chunks; i++) {
        buffer_add(&p->starts, &(size_t){count(p->chunks)}, sizeof(size_t));
        TRY(add_heading(&p->chunks, v, INFILL_FILE, in->chunks[i].name, err));
        if (v->infill[INFILL_FILE] == NO_TOKEN)
            TRY(add_text(&p->chunks, v, TEXT("\n\n--- snippet ---\n\n"), none, err));
        TRY(add_text(&p->chunks, v, in->chunks[i].text, none, err));
    }
    TRY(add_heading(&p->file, v, INFILL_FILE, TEXT("filename"), err));

    /* Apart, the prefix keeps its ids while the line is typed. But a vocabulary that starts each
     * text with a space would then indent the line. */
    const bool joined = v->added_space != SPACE_NEVER;
    TRY(add_text(&p->before, v, in->prefix, joined ? in->line : none, err));
    if (!joined) TRY(add_text(&p->before, v, in->line, none, err));
    TRY(add_text(&p->after, v, in->suffix, none, err));
    return p->starts.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* The ids of as many of the last chunks as fit. */
static size_t chunks_kept(const Parts *p, size_t room) {
    const size_t *starts = (const size_t *)p->starts.data;
    for (size_t i = 0; i < BUFFER_COUNT(p->starts, size_t); i++)
        if (count(p->chunks) - starts[i] <= room) return count(p->chunks) - starts[i];
    return 0;
}

static QuernStatus lay_out(Buffer *out, bool *trimmed, const Parts *p, const QuernVocab *v,
                           const Infill *in, QuernError *err) {
    const size_t fixed = v->before.count + count(p->project) + count(p->file) + 3;
    if (fixed > in->room)
        return FAIL(err, QUERN_ERR_FULL, "infill: needs at least %zu tokens, and has room for %zu",
                    fixed, in->room);

    /* What one side leaves of its share goes to the other. */
    const size_t window = MIN(in->window, in->room - fixed);
    const size_t before = MIN(count(p->before), window - MIN(count(p->after), window / 4));
    const size_t after = MIN(count(p->after), window - before);
    const size_t extra = chunks_kept(p, in->room - fixed - before - after);
    *trimmed = p->trimmed ||
               before + after + extra < count(p->before) + count(p->after) + count(p->chunks);

    buffer_add(out, v->before.ids, v->before.count * sizeof(int32_t));
    add_ids(out, p->project, 0, count(p->project));
    add_ids(out, p->chunks, count(p->chunks) - extra, extra);
    add_ids(out, p->file, 0, count(p->file));
    for (int turn = 0; turn < 2; turn++) {
        const bool is_prefix = turn == in->suffix_first;
        add_role(out, v, is_prefix ? INFILL_PREFIX : INFILL_SUFFIX);
        if (is_prefix)
            add_ids(out, p->before, count(p->before) - before, before);
        else
            add_ids(out, p->after, 0, after);
    }
    add_role(out, v, INFILL_MIDDLE);
    return out->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_infill_check(const QuernVocab *v, QuernError *err) {
    static const char *const names[] = {"prefix", "suffix", "middle"};
    for (size_t role = 0; role < COUNT(names); role++)
        if (v->infill[role] == NO_TOKEN)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "infill: the model has no %s token",
                        names[role]);
    return QUERN_OK;
}

QuernStatus qn_infill_prompt(const QuernVocab *v, const Infill *infill, int32_t **ids,
                             size_t *n_ids, bool *trimmed, QuernError *err) {
    TRY(qn_infill_check(v, err));
    Parts p = {0};
    Buffer out = {0};
    Infill near = *infill;
    QuernStatus status = trim(&p, v, &near, err);
    if (!status) status = tokenize(&p, v, &near, err);
    if (!status) status = lay_out(&out, trimmed, &p, v, infill, err);
    Buffer *const parts[] = {&p.project, &p.chunks, &p.file, &p.before, &p.after, &p.starts};
    for (size_t i = 0; i < COUNT(parts); i++) free(parts[i]->data);
    if (status) {
        free(out.data);
        return status;
    }
    *ids = (int32_t *)out.data;
    *n_ids = count(out);
    return QUERN_OK;
}
