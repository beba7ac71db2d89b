#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"
#include "tokenizer/convert/convert.h"
#include "tokenizer/encode.h"
#include "tokenizer/vocab.h"

static const char *const alphabet[] = {
    "a",
    "s",
    "L",
    "7",
    "'",
    ".",
    "/",
    " ",
    "\t",
    "\n",
    "\x01",
    "\u00e9",
    "\xc2\xa0",
    "\u0663",
    /* Only random texts use the rest. */
    "l",
    "r",
    "e",
    "S",
    "\u017f",
    "\u0301",
    "\r",
    "\f",
    "~",
    "\u180e",
    "\u2003",
    "\u4e2d",
    "\u2019",
    "\xff",
    "\xe2",
    "\x80",
    " ",
    " ",
    "1",
    "\xc2\x85",
};
enum { N_COMMON = 14 };

static size_t random_text(uint64_t *seed, char *text, size_t n_chars) {
    char *end = text;
    for (size_t i = 0; i < n_chars; i++)
        end = stpcpy(end, alphabet[random_below(seed, COUNT(alphabet))]);
    return end - text;
}

/* Stands in for the model: its ids are the pieces' bytes, with -1 after each piece. */
static void spell_out(Encoder *e, const Slice *piece) {
    for (size_t i = 0; i < piece->size; i++) emit(e, piece->data[i], piece, i, i + 1);
    emit(e, -1, piece, 0, 0);
}

static QuernVocab *splitter(const uint8_t *patterns, size_t count, bool ggml, bool by_regex) {
    QuernVocab *v = calloc(1, sizeof(*v));
    assert_non_null(v);
    v->model = spell_out;
    assert_ok(qn_vocab_add_step(v, (TextStep){.run = qn_step_units}, &err));
    for (size_t i = 0; i < count && patterns[i]; i++) {
        TextStep step = {.run = qn_step_split, .find = qn_find_regex};
        if (by_regex)
            assert_ok(
                qn_regex_compile(&step.regex, text_of(qn_patterns[patterns[i]].spelling), &err));
        else
            assert_ok(qn_pattern_step(&step, patterns[i], ggml, &err));
        assert_ok(qn_vocab_add_step(v, step, &err));
    }
    assert_ok(qn_vocab_add_step(v, (TextStep){.run = qn_step_model}, &err));
    return v;
}

static Encoder *encoder(const QuernVocab *v, WordCache *cache) {
    Encoder *e;
    assert_ok(qn_encoder_new(&e, v, cache, 0, &err));
    return e;
}

static Encoded encode(Encoder *e, const char *text, size_t size) {
    Encoded result;
    assert_ok(qn_encode(e, (Chunk){{text, size}, true, true}, &result, &err));
    return result;
}

static void assert_alike(Encoder *a, Encoder *b, const char *text, size_t size) {
    const Encoded x = encode(a, text, size), y = encode(b, text, size);
    if (x.count != y.count || memcmp(x.ids, y.ids, x.count * sizeof(*x.ids)) != 0)
        fail_msg("'%.*s' splits in two ways", (int)size, text);
}

TEST(scanners_match_pcre2) {
    for (int id = 0; id < N_PATTERNS; id++) {
        if (!qn_patterns[id].fast.find) continue;
        QuernVocab *fast = splitter(&(uint8_t){id}, 1, false, false);
        QuernVocab *slow = splitter(&(uint8_t){id}, 1, false, true);
        Encoder *a = encoder(fast, NULL), *b = encoder(slow, NULL);
        char text[64];
        for (uint64_t seed = 0, i = 0; i < 20000; i++)
            assert_alike(a, b, text, random_text(&seed, text, 1 + i % 16));
        qn_encoder_free(a);
        qn_encoder_free(b);
        quern_vocab_close(fast);
        quern_vocab_close(slow);
    }
}

static void assert_cuts_hold(Encoder *whole, Encoder *parts, const char *text, size_t size) {
    const Encoded all = encode(whole, text, size);
    for (size_t at = 1; at < size; at++) {
        if (!qn_is_cut(&whole->vocab->cuts, (const uint8_t *)text, size, at)) continue;
        const Encoded left = encode(parts, text, at);
        const size_t n = left.count;
        assert_true(n < all.count);
        assert_memory_equal(left.ids, all.ids, n * sizeof(int32_t));
        const Encoded right = encode(parts, text + at, size - at);
        assert_int_equal(n + right.count, all.count);
        assert_memory_equal(right.ids, all.ids + n, right.count * sizeof(int32_t));
    }
}

static void check_cuts(const Pre *pre, bool ggml) {
    QuernVocab *v = splitter(pre->patterns, MAX_PRE_PATTERNS, ggml, false);
    qn_cuts_init(&v->cuts, pre->cuts);
    WordCache *cache;
    assert_ok(qn_words_new(&cache, 1 << 16, &err));
    Encoder *plain = encoder(v, NULL), *cached = encoder(v, cache);
    char text[8192];
    for (int code = 0; code < N_COMMON * N_COMMON * N_COMMON * N_COMMON; code++) {
        char *end = text;
        for (int i = 0, rest = code; i < 4; i++, rest /= N_COMMON)
            end = stpcpy(end, alphabet[rest % N_COMMON]);
        assert_alike(plain, cached, text, end - text);
    }
    for (uint64_t seed = 0, i = 0; i < 3000; i++) {
        assert_cuts_hold(plain, cached, text, random_text(&seed, text, 10));
        if (i % 200 == 0) assert_alike(plain, cached, text, random_text(&seed, text, 600 + i / 2));
    }
    qn_encoder_free(plain);
    qn_encoder_free(cached);
    qn_words_free(cache);
    quern_vocab_close(v);
}

TEST(cuts_change_no_piece) {
    for (const Pre *pre = qn_pres; pre->names; pre++) {
        if (!pre->cuts || pre->patterns[0] == PATTERN_PUNCTUATION) continue;
        bool two_readings = false;
        for (int i = 0; i < MAX_PRE_PATTERNS; i++)
            two_readings |= !!qn_patterns[pre->patterns[i]].ggml;
        check_cuts(pre, false);
        if (two_readings) check_cuts(pre, true);
    }
}

TEST(vector_cuts_match_scalar) {
    uint8_t text[1 + CUT_BLOCK + CUT_SLACK];
    uint16_t a[CUT_BLOCK + CUT_SLACK], b[CUT_BLOCK + CUT_SLACK];
    for (uint64_t seed = 0, i = 0; i < 300; i++) {
        CutRule rules[MAX_CUT_RULES] = {{0}};
        for (size_t j = 0; j <= i % MAX_CUT_RULES; j++)
            rules[j] = (CutRule){random_below(&seed, ANY), random_below(&seed, ANY),
                                 random_below(&seed, ANY)};
        for (size_t j = 0; j < sizeof(text); j++) text[j] = random_below(&seed, 256);
        Cuts cuts;
        qn_cuts_init(&cuts, rules);
        const size_t size = i % 2 ? CUT_BLOCK : 1 + random_below(&seed, CUT_BLOCK);
        const size_t count = qn_list_cuts(&cuts, text + 1, size, a);
        cuts.simd = false;
        assert_int_equal(qn_list_cuts(&cuts, text + 1, size, b), count);
        assert_memory_equal(a, b, count * sizeof(*a));
    }
}

static void put_file(const char *folder, const char *name, const char *text) {
    char path[PATH_MAX];
    assert_ok(qn_path(path, &err, "%s/%s", folder, name));
    if (!text) {
        assert_int_equal(unlink(path), 0);
        return;
    }
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && !fclose(file));
}

static void assert_key(const Gguf *gguf, const char *name, const char *value) {
    assert_true(text_equal(qn_key_text(gguf, name), text_of(value)));
}

TEST(converts_a_folder) {
    char folder[] = "/tmp/quern-text-XXXXXX";
    assert_non_null(mkdtemp(folder));
    put_file(folder, "tokenizer.json",
             "{\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]},"
             "\"added_tokens\": [{\"content\": \"<e>\", \"special\": true}],"
             "\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false}}");
    put_file(folder, "tokenizer_config.json",
             "{\"eos_token\": \"<e>\", \"chat_template\": \"x\\ny\"}");
    Gguf gguf = {0};
    TokenizerFiles files;
    assert_int_equal(qn_tokenizer_convert(&gguf, folder, 3, NULL, NULL), QUERN_ERR_FORMAT);
    assert_ok(qn_tokenizer_convert(&gguf, folder, 6, &files, &err));
    assert_int_equal(files.count, 2);
    assert_int_equal(qn_gguf_key(&gguf, GGML_KEY("tokens"))->count, 6);
    assert_key(&gguf, GGML_KEY("pre"), "gpt-2");
    assert_key(&gguf, "tokenizer.chat_template", "x\ny");

    QuernVocab *v;
    int32_t *ids;
    size_t count, size;
    assert_ok(qn_vocab_load(&v, &gguf, &err));
    assert_ok(quern_tokenize(v, "ab<e>", 5, QUERN_PARSE_SPECIAL, &ids, &count, &err));
    assert_true(count == 2 && ids[0] == 2 && ids[1] == 3);
    assert_true(quern_token_ends_text(v, 3) && !quern_token_ends_text(v, 2));
    assert_memory_equal(quern_token_text(v, 2, &size), "ab", 2);
    for (int32_t id = 3; id < 8; id++) assert_true(quern_token_text(v, id, &size) && !size);
    free(ids);
    quern_vocab_close(v);
    qn_gguf_close(&gguf);

    put_file(folder, "tokenizer_config.json", NULL);
    put_file(folder, "chat_template.jinja", "\xef\xbb\xbfx\r\ny");
    gguf = (Gguf){0};
    assert_ok(qn_tokenizer_convert(&gguf, folder, 0, NULL, &err));
    assert_key(&gguf, "tokenizer.chat_template", "x\ny");
    qn_gguf_close(&gguf);
    put_file(folder, "chat_template.jinja", NULL);
    put_file(folder, "tokenizer.json", NULL);
    assert_int_equal(rmdir(folder), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scanners_match_pcre2),
        cmocka_unit_test(cuts_change_no_piece),
        cmocka_unit_test(vector_cuts_match_scalar),
        cmocka_unit_test(converts_a_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
