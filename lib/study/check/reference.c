/* Finding a reference's tokens, logits and hidden states in .npz, .npy and raw files. */
#include "study/check/reference.h"
#include "run/context.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/half.h"
#include "format/npz.h"
#include "study/check/tolerance.h"
#include "tokenizer/tokens.h"

typedef enum ArrayKind { TOKENS, LOGITS, STATES } ArrayKind;

static const char *const kind_names[N_REFERENCE_KINDS] = {"tokens", "logits", "hidden_states"};

/* The arrays, as they are found in the files. */
typedef struct ReferenceReader {
    Reference *reference;
    const Check *check;
    Graph graph; /* the checkpoint's */
    ModelInfo info;
    int32_t logits_width, state_width;
    NpyArray arrays[N_REFERENCE_KINDS];
    const char *paths[N_REFERENCE_KINDS];
    char beside[PATH_MAX];
} ReferenceReader;

static QuernStatus keep(ReferenceReader *g, ArrayKind kind, NpyArray array, const char *path,
                        QuernError *err) {
    if (g->paths[kind])
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: %s has given the %s already", path,
                    g->paths[kind], kind_names[kind]);
    if (array.is_integer != (kind == TOKENS) || !array.count || !array.n_dims)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: %s should be an array of %s", path,
                    kind_names[kind], kind == TOKENS ? "integers" : "floats");
    g->arrays[kind] = array;
    g->paths[kind] = path;
    return QUERN_OK;
}

static QuernStatus take_archive(ReferenceReader *g, size_t index, const char *path,
                                QuernError *err) {
    static const struct {
        const char *name;
        ArrayKind kind;
    } members[] = {{"tokens", TOKENS}, {"input_ids", TOKENS}, {"token_ids", TOKENS},
                   {"ids", TOKENS},    {"logits", LOGITS},    {"hidden_states", STATES}};
    const MappedFile *file = &g->reference->files[index];
    bool taken[N_REFERENCE_KINDS] = {0};
    for (size_t i = 0; i < COUNT(members); i++) {
        const ArrayKind kind = members[i].kind;
        NpyArray array;
        if (taken[kind]) continue;
        TRY(qn_npz_find(&array, &g->reference->inflated[index][kind], file->data, file->size,
                        members[i].name, path, err));
        taken[kind] = array.data;
        if (taken[kind]) TRY(keep(g, kind, array, path, err));
    }
    if (taken[LOGITS] || taken[STATES]) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: it has no array named logits or hidden_states", path);
}

/* A lone array is known by its shape. */
static QuernStatus take_array(ReferenceReader *g, const MappedFile *file, const char *path,
                              QuernError *err) {
    NpyArray a;
    TRY(qn_npy_parse(&a, file->data, file->size, path, err));
    if (a.is_integer || !a.n_dims) return keep(g, TOKENS, a, path, err);
    const int64_t width = a.shape[a.n_dims - 1];
    const bool stacked = a.n_dims > 2 && a.shape[0] > 1;
    const bool pooled = g->graph.kind == MODEL_ENCODER && a.count == (size_t)width;
    const bool states = width == g->state_width && !pooled &&
                        (stacked || width != g->logits_width || g->graph.kind == MODEL_ENCODER);
    return keep(g, states ? STATES : LOGITS, a, path, err);
}

/* llama.cpp's scripts write bare values, and say what they are in the file's name. */
static QuernStatus take_raw(ReferenceReader *g, const MappedFile *file, const char *path,
                            QuernError *err) {
    const size_t count = file->size / sizeof(float);
    const bool many = count > (size_t)g->logits_width;
    const bool states =
        g->graph.kind == MODEL_ENCODER ? many : text_ends(text_of(path), TEXT("-embeddings.bin"));
    ArrayKind kind = states ? STATES : LOGITS;
    int32_t width = states ? g->state_width : g->logits_width;
    if (text_ends(text_of(path), TEXT("-tokens.bin"))) {
        kind = TOKENS;
        width = 1;
    }
    if (!count || file->size % (width * sizeof(float)))
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: not .npz or .npy, and its %zu bytes are not rows of %d 32-bit values",
                    path, file->size, width);
    const NpyArray array = {.type = qn_type(kind == TOKENS ? TYPE_I32 : TYPE_F32),
                            .is_integer = kind == TOKENS,
                            .n_dims = 2,
                            .shape = {(int64_t)count / width, width},
                            .count = count,
                            .data = file->data};
    return keep(g, kind, array, path, err);
}

static QuernStatus take_file(ReferenceReader *g, size_t index, const char *path, QuernError *err) {
    MappedFile *file = &g->reference->files[index];
    if (!strcmp(path, "-"))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "-: a reference must be a named file");
    TRY(qn_file_map(file, path, err));
    if (qn_is_npy(file->data, file->size)) return take_array(g, file, path, err);
    if (index < MAX_REFERENCE_FILES && qn_is_npz(file->data, file->size))
        return take_archive(g, index, path, err);
    return take_raw(g, file, path, err);
}

/* NAME.bin and NAME.npy may have their tokens in NAME-tokens.bin or NAME-tokens.npy. */
static QuernStatus take_tokens_beside(ReferenceReader *g, const char *path, QuernError *err) {
    const char *dot = strrchr(path, '.');
    const int stem = (int)(dot && !strchr(dot, '/') ? dot - path : (ptrdiff_t)strlen(path));
    for (int i = 0; i < 2; i++) {
        TRY(qn_path(g->beside, err, "%.*s-tokens.%s", stem, path, i ? "npy" : "bin"));
        if (access(g->beside, F_OK)) continue;
        TRY(take_file(g, MAX_REFERENCE_FILES, g->beside, err));
        if (g->paths[TOKENS]) return QUERN_OK;
        break;
    }
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: it does not say which tokens it is for", path);
    qn_error_hint(err, "give them with --prompt-ids, or their text with -p or -f");
    return QUERN_ERR_ARGUMENT;
}

static QuernStatus copy_tokens(Reference *r, const NpyArray *array, QuernError *err) {
    r->n_tokens = (int32_t)MIN(array->count, MAX_CHECK_PROMPT + 1);
    r->tokens = calloc(r->n_tokens, sizeof(*r->tokens));
    if (!r->tokens) return FAIL_MEMORY(err);
    /* Every valid id is a float exactly. */
    for (int32_t i = 0; i < r->n_tokens; i++) {
        float id;
        qn_decode(array->type, &id, array->data + type_bytes(array->type, i), 1);
        r->tokens[i] = (int32_t)MAX(MIN(id, 2e9f), -2e9f);
    }
    return QUERN_OK;
}

static QuernStatus settle_prompt(ReferenceReader *g, QuernError *err) {
    const CheckParams *p = g->check->params;
    Reference *r = g->reference;
    const bool given = p->tokens || p->text.data;
    if (p->n_references && !given && !g->paths[TOKENS])
        TRY(take_tokens_beside(g, p->references[0], err));
    if (given && g->paths[TOKENS])
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: it has its own tokens, so give no prompt",
                    g->paths[TOKENS]);
    if (p->tokens)
        g->arrays[TOKENS] = (NpyArray){
            .type = qn_type(TYPE_I32), .count = p->n_tokens, .data = (const uint8_t *)p->tokens};
    TRY(g->arrays[TOKENS].data
            ? copy_tokens(r, &g->arrays[TOKENS], err)
            : qn_make_prompt(r, g->check, &g->graph, g->info.context_length, err));

    const bool answers = has_entry(&g->graph, ENTRY_ENCODER);
    r->n_input = qn_input_length(&g->graph, r->tokens, r->n_tokens);
    if (answers && !r->n_input)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "an encoder-decoder's prompt needs the ids %d,%d between its input and answer",
                    g->graph.input_end, g->graph.answer_start);
    if (answers && g->paths[STATES])
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "%s: an encoder-decoder's hidden states are not compared", g->paths[STATES]);
    int32_t most =
        answers || g->graph.kind == MODEL_ENCODER ? MAX_ENCODER_PROMPT : MAX_CHECK_PROMPT;
    if (g->graph.max_positions) most = MIN(most, g->graph.max_positions);
    if (r->n_tokens < 1 || r->n_tokens > most)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a prompt of %d tokens: this model takes 1 to %d",
                    r->n_tokens, most);
    for (int32_t i = 0; i < r->n_tokens; i++)
        if (r->tokens[i] < 0 || r->tokens[i] >= g->graph.vocab_size)
            return FAIL(err, QUERN_ERR_ARGUMENT, "token %d of the prompt: the ids are 0 to %d",
                        r->tokens[i], g->graph.vocab_size - 1);
    return QUERN_OK;
}

/* Refuses values that are not finite, and tells from the rest what precision they came from: floats
 * that were widened end in zeros. */
static QuernStatus survey(Reference *r, const NpyArray *a, const char *path, QuernError *err) {
    enum { BAND = 1024, ENOUGH = 16 };
    float values[BAND];
    uint32_t bits = 0;
    for (size_t first = 0; first < a->count; first += BAND) {
        const size_t n = MIN(a->count - first, BAND);
        qn_decode(a->type, values, a->data + type_bytes(a->type, first), n);
        for (size_t i = 0; i < n; i++) {
            if (!isfinite(values[i]))
                return FAIL(err, QUERN_ERR_FORMAT, "%s: value %zu is not finite", path, first + i);
            bits |= f32_bits(values[i]);
        }
    }
    r->noise = MAX(r->noise, FLOAT_NOISE);
    if (a->count >= ENOUGH && !(bits & 0x1fff))
        r->noise = MAX(r->noise, qn_precision_noise(qn_type(bits & 0xffff ? TYPE_F16 : TYPE_BF16)));
    return QUERN_OK;
}

static QuernStatus settle_rows(ReferenceReader *g, ArrayKind kind, Rows *rows, QuernError *err) {
    const NpyArray *a = &g->arrays[kind];
    Reference *r = g->reference;
    if (!a->data) return QUERN_OK;
    const int32_t width = kind == LOGITS ? g->logits_width : g->state_width;
    if (a->shape[a->n_dims - 1] != width)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: its %s are %lld wide, but the checkpoint's are %d",
                    g->paths[kind], kind_names[kind], (long long)a->shape[a->n_dims - 1], width);

    const size_t count = a->count / width, n = r->n_tokens, n_all = g->graph.n_layers + 1;
    if (kind == LOGITS && count > n)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: it has logits for %zu positions, but %zu tokens",
                    g->paths[kind], count, n);
    if (kind == STATES && count != n && count != n * n_all)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: it has %zu rows of hidden states, not 1 or %zu for each of %zu tokens",
                    g->paths[kind], count, n_all, n);
    if (kind == STATES) r->n_states = (int32_t)(count / n);
    *rows = (Rows){a->type, a->data, (int32_t)MIN(count, n), width};
    return survey(r, a, g->paths[kind], err);
}

static QuernStatus gather(ReferenceReader *g, QuernError *err) {
    const CheckParams *p = g->check->params;
    if (p->n_references > MAX_REFERENCE_FILES)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%zu reference files: the limit is %d",
                    p->n_references, MAX_REFERENCE_FILES);
    TRY(qn_source_graph(g->check->checkpoint, &g->graph, &g->info, err));
    g->logits_width = output_width(&g->graph);
    g->state_width = g->graph.values[g->graph.layers[0].in].width;
    for (size_t i = 0; i < p->n_references; i++) TRY(take_file(g, i, p->references[i], err));
    if (p->n_references && !g->paths[LOGITS] && !g->paths[STATES])
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: it holds only tokens", p->references[0]);
    TRY(settle_prompt(g, err));
    TRY(settle_rows(g, LOGITS, &g->reference->logits, err));
    return settle_rows(g, STATES, &g->reference->states, err);
}

QuernStatus qn_reference_open(Reference *reference, const Check *c, QuernError *err) {
    ReferenceReader g = {.reference = reference, .check = c};
    const QuernStatus status = gather(&g, err);
    qn_graph_free(&g.graph);
    return status;
}

void qn_reference_close(Reference *r) {
    for (size_t i = 0; i < COUNT(r->files); i++) qn_file_unmap(&r->files[i]);
    for (int i = 0; i < MAX_REFERENCE_FILES; i++)
        for (int kind = 0; kind < N_REFERENCE_KINDS; kind++) free(r->inflated[i][kind]);
    free(r->tokens);
}

static void read_row(const Rows *rows, size_t index, float *row) {
    qn_decode(rows->type, row, rows->data + type_bytes(rows->type, index * rows->width),
              rows->width);
}

bool qn_reference_logits(const Reference *r, int32_t position, float *row) {
    const int32_t first = r->n_tokens - r->logits.count;
    if (position >= first) read_row(&r->logits, position - first, row);
    return position >= first;
}

bool qn_reference_state(const Reference *r, int index, int n_layers, int32_t position, float *row) {
    const int first = n_layers + 1 - r->n_states;
    if (index >= first) read_row(&r->states, (size_t)(index - first) * r->n_tokens + position, row);
    return index >= first;
}
