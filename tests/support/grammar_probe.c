/* Lets test_grammar.py use a matcher with no model: grammar-probe VOCABULARY < requests.
 *
 * Each line is a JSON object with `gbnf`, or else `schema`, `before` and `after`. The reply has an
 * `error`, or else `accepted` for each of its `texts`, and the ids of `walks` random texts that
 * reached an end. With `check`, each mask on the way is compared with every token's own verdict.
 * With `fail`, that allocation fails, or else the reply has `spared`. */
#include <stdio.h>
#include <stdlib.h>

#include "base/math.h"
#include "grammar/grammar.h"
#include "tokenizer/encode.h"

enum { MAX_WALK = 400 };

static QuernVocab *vocab;
static Lexicon *lexicon;
static uint64_t seed;
static json_int_t doomed; /* the allocation that is to fail, counting from 1 */

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_realloc(void *data, size_t size), *__wrap_realloc(void *data, size_t size);
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);

void *__wrap_realloc(void *data, size_t size) {
    return --doomed == 0 ? NULL : __real_realloc(data, size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return --doomed == 0 ? NULL : __real_calloc(count, size);
}
// NOLINTEND(bugprone-reserved-identifier)

static QuernStatus accepts(Matcher *m, const json_t *text, bool *accepted, QuernError *err) {
    int32_t *ids;
    size_t count, n = 0;
    TRY(quern_tokenize(vocab, json_string_value(text), json_string_length(text),
                       QUERN_PARSE_SPECIAL, &ids, &count, err));
    qn_matcher_reset(m);
    const size_t reach = qn_matcher_reach(m, ids, (int32_t)count);
    QuernStatus status = QUERN_OK;
    while (n < count && !(status = qn_matcher_advance(m, ids[n], err))) n++;
    free(ids);
    if (status != QUERN_ERR_ARGUMENT) TRY(status);
    *accepted = n == count && qn_matcher_is_complete(m);
    return reach == n ? QUERN_OK : FAIL(err, QUERN_ERR_IO, "the reach is %zu, not %zu", reach, n);
}

/* What closes things is favoured, so that walks end. */
static int32_t pick(const uint64_t *mask) {
    int32_t picked = -1;
    uint64_t total = 0;
    const bool hurry = hash64(seed++) % 4 == 0;
    for (int32_t id = 0; id < qn_vocab_size(vocab); id++) {
        if (!mask_has(mask, id)) continue;
        size_t size;
        const char *text = quern_token_text(vocab, id, &size);
        const bool closes = size == 1 ? *text && strchr("\"]}", *text) : !size;
        const uint64_t weight = hurry && closes ? qn_vocab_size(vocab) : 1;
        total += weight;
        if (hash64(seed++) % total < weight) picked = id;
    }
    return picked;
}

static QuernStatus check_mask(Matcher *m, QuernError *err) {
    for (int32_t id = 0; id < qn_vocab_size(vocab); id++) {
        const uint64_t *mask;
        const bool allowed = qn_matcher_allows(m, id);
        TRY(qn_matcher_mask(m, &mask, err));
        if (mask_has(mask, id) != allowed) return FAIL(err, QUERN_ERR_IO, "wrong mask at %d", id);
    }
    return QUERN_OK;
}

static QuernStatus walk(Matcher *m, bool check, json_t *ids, bool *ended, QuernError *err) {
    qn_matcher_reset(m);
    for (*ended = false; !*ended && json_array_size(ids) < MAX_WALK;) {
        const uint64_t *mask;
        if (check) TRY(check_mask(m, err));
        TRY(qn_matcher_mask(m, &mask, err));
        const int32_t token = pick(mask);
        TRY(qn_matcher_advance(m, token, err));
        *ended = quern_token_ends_text(vocab, token);
        json_array_append_new(ids, json_integer(token));
    }
    return QUERN_OK;
}

static QuernStatus try_out(Matcher *m, const json_t *request, json_t *reply, QuernError *err) {
    const json_t *texts = json_object_get(request, "texts");
    for (size_t i = 0; i < json_array_size(texts); i++) {
        bool accepted;
        TRY(accepts(m, json_array_get(texts, i), &accepted, err));
        json_array_append_new(json_object_get(reply, "accepted"), json_boolean(accepted));
    }
    for (json_int_t n = json_integer_value(json_object_get(request, "walks")); n > 0; n--) {
        json_t *ids = json_array();
        bool ended;
        const QuernStatus status = walk(m, json_object_get(request, "check"), ids, &ended, err);
        if (ended) json_array_append(json_object_get(reply, "walks"), ids);
        json_decref(ids);
        TRY(status);
    }
    return QUERN_OK;
}

static QuernStatus compile(Grammar **grammar, const json_t *request, QuernError *err) {
    const json_t *gbnf = json_object_get(request, "gbnf");
    if (gbnf)
        return qn_grammar_new(grammar, lexicon, json_string_value(gbnf), json_string_length(gbnf),
                              err);
    return qn_grammar_from_schema(grammar, lexicon, json_object_get(request, "schema"),
                                  json_string_value(json_object_get(request, "before")),
                                  json_string_value(json_object_get(request, "after")), err);
}

static void answer(const json_t *request) {
    json_t *reply = json_pack("{s[] s[]}", "accepted", "walks");
    Grammar *grammar;
    Matcher *matcher = NULL;
    QuernError err;
    seed = 0;
    doomed = json_integer_value(json_object_get(request, "fail"));
    if (compile(&grammar, request, &err) || qn_matcher_new(&matcher, grammar, &err) ||
        try_out(matcher, request, reply, &err))
        json_object_set_new(reply, "error", json_string(err.message));
    if (doomed > 0) json_object_set_new(reply, "spared", json_true());
    json_dumpf(reply, stdout, JSON_COMPACT);
    putchar('\n');
    fflush(stdout);
    json_decref(reply);
    qn_matcher_free(matcher);
    qn_grammar_free(grammar);
}

int main(int argc, char **argv) {
    if (argc != 2 || quern_vocab_open(&vocab, argv[1], NULL) ||
        qn_lexicon_new(&lexicon, vocab, qn_vocab_size(vocab), NULL))
        return 1;
    char *line = NULL;
    size_t capacity = 0;
    json_t *request;
    while (getline(&line, &capacity, stdin) > 0 &&
           (request = json_loads(line, JSON_ALLOW_NUL, NULL))) {
        answer(request);
        json_decref(request);
    }
    free(line);
    qn_lexicon_free(lexicon);
    quern_vocab_close(vocab);
    return 0;
}
