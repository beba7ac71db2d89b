/* Reading a name such as "Qwen2.5-7B-Instruct-v0.1" as llama.cpp's converter does. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>
#include <utf8proc.h>

#include "common/card_internal.h"
#include "tokenizer/regex.h"

typedef enum WordKind { VERSION, PRECISION, SIZE, FINETUNE, PLAIN, BASENAME } WordKind;

/* For words in lower case. */
static const char *const patterns[PLAIN] = {
    [VERSION] = "\\A(v|iter)?[0-9]+(\\.[0-9]+)*\\z",
    [PRECISION] = "\\A(i?q[0-9](_[a-z0-9_])*|b?fp?(16|32))\\z",
    [SIZE] = "\\A((a|[0-9]+x)?[0-9]+([._][0-9]+)?[kmbt][0-9]?|small|mini|medium|large|x?xl)\\z",
    [FINETUNE] = "\\A(chat|instruct|vision|lora)\\z",
};

typedef struct Word {
    char text[MODEL_ID_SIZE + 1];
    WordKind kind;
} Word;

static bool has_digit(const char *text) {
    return strpbrk(text, "0123456789");
}

/* Titles */

/* Text in `word` is valid UTF-8. */
static size_t next_letter(const char *word, int32_t *letter) {
    return (size_t)utf8proc_iterate((const uint8_t *)word, -1, letter);
}

/* Versions, numbers and words that have capitals already stay as they are. */
static bool wants_capitals(const char *word) {
    const bool is_version =
        word[0] == 'v' && isdigit((uint8_t)word[1]) && !word[1 + strspn(word + 1, "0123456789.")];
    if (is_version || isdigit((uint8_t)*word)) return false;
    for (int32_t letter; *word;) {
        word += next_letter(word, &letter);
        if (utf8proc_isupper(letter)) return false;
    }
    return true;
}

/* Dashes become spaces, and each run of letters gets a capital. It uses up `text`. */
static void make_title(char *title, char *text) {
    char *out = title, *rest;
    for (char *word = strtok_r(text, "- ", &rest); word; word = strtok_r(NULL, "- ", &rest)) {
        const bool capitals = wants_capitals(word);
        if (out > title) *out++ = ' ';
        for (bool in_run = false; *word;) {
            int32_t letter;
            word += next_letter(word, &letter);
            const int32_t shown = capitals && !in_run ? utf8proc_totitle(letter) : letter;
            out += utf8proc_encode_char(shown, (uint8_t *)out);
            in_run = utf8proc_islower(letter);
        }
    }
    *out = '\0';
}

/* Sizes */

/* "1_5b" and "1b5" both become "1.5B". */
static void tidy_size(char *text) {
    char *last = text + strlen(text) - 1, *underscore = strchr(text, '_');
    if (underscore) *underscore = '.';
    if (isdigit((uint8_t)*last)) {
        last[1] = last[-1];
        last[-1] = '.';
        *(++last + 1) = '\0';
    }
    if (isdigit((uint8_t)last[-1])) *last = (char)toupper((uint8_t)*last);
}

/* A count far from that of the weights is something else, such as the "128k" of a context. */
static bool is_other_count(const char *text, int64_t n_weights) {
    static const char units[] = "KMBT";
    char *end;
    const double number = strtod(text, &end);
    if (!n_weights || strpbrk(text, "xX") || end == text || !*end || end[1]) return false;
    const double count = number * pow(1000, (double)(strchr(units, *end) - units + 1));
    const double known = fabs((double)n_weights);
    return n_weights < 0 ? count < floor(known / 8) : fabs(count - known) > floor(known * 7 / 8);
}

/* Words */

/* Returns false if memory ran out. */
static bool match_kind(Word *word, Regex *const *compiled) {
    uint8_t lower[sizeof(word->text)];
    const size_t size = strlen(word->text);
    for (size_t i = 0; i <= size; i++) lower[i] = (uint8_t)tolower((uint8_t)word->text[i]);
    RegexScratch *scratch = NULL;
    int found = 0;
    for (word->kind = VERSION; word->kind < PLAIN; word->kind++) {
        found = qn_regex_find(compiled[word->kind], &scratch, lower, size, 0, &(Range){0});
        if (found) break;
    }
    qn_regex_scratch_free(scratch);
    return found >= 0;
}

static void refine_kind(Word *word, bool is_first, int64_t n_weights) {
    if (is_first && word->kind >= SIZE) word->kind = PLAIN;
    if (word->kind == FINETUNE && n_weights < 0 && !strcasecmp(word->text, "lora"))
        word->kind = PRECISION; /* it says what the file is, not what the model is */
    if (word->kind != SIZE) return;
    tidy_size(word->text);
    if (!is_other_count(word->text, n_weights)) return;
    char *unit = word->text + strlen(word->text) - 1;
    *unit = (char)tolower((uint8_t)*unit);
    word->kind = FINETUNE;
}

/* The base name is the words and versions that the name starts with. Other words are the tune's. */
static void place_plain_words(Word *words, size_t n) {
    bool has_count = false;
    for (size_t i = 0; i < n; i++) has_count |= words[i].kind == SIZE && has_digit(words[i].text);
    for (size_t i = 0; i < n && has_count; i++) /* so "mini" is part of the name */
        if (words[i].kind == SIZE && !has_digit(words[i].text)) words[i].kind = PLAIN;

    size_t n_base = 0;
    for (; n_base < n; n_base++) {
        const uint8_t first = words[n_base].text[0];
        const bool is_word = words[n_base].kind == PLAIN && (isalpha(first) || first > 127);
        if (!is_word && words[n_base].kind != VERSION) break;
    }
    if (n_base == n) /* then the versions at its end are the model's */
        while (n_base && words[n_base - 1].kind == VERSION) n_base--;
    for (size_t i = 0; i < n; i++) {
        if (i < n_base) words[i].kind = BASENAME;
        if (words[i].kind == PLAIN) words[i].kind = FINETUNE;
    }
}

static void join(char *out, const Word *words, size_t n, WordKind kind) {
    char *end = out;
    for (size_t i = 0; i < n; i++) {
        bool wanted = words[i].kind == kind;
        for (size_t j = 0; kind == SIZE && j < i; j++)
            wanted &= words[j].kind != SIZE || strcmp(words[j].text, words[i].text) != 0;
        if (!wanted) continue;
        if (end > out) *end++ = '-';
        end = stpcpy(end, words[i].text);
    }
}

static QuernStatus split_name(ModelId *parts, const char *name, int64_t n_weights,
                              QuernError *err) {
    Regex *compiled[PLAIN] = {0};
    Word words[MODEL_ID_SIZE / 2];
    size_t n = 0;
    QuernStatus status = QUERN_OK;
    for (int i = 0; !status && i < PLAIN; i++)
        status = qn_regex_compile(&compiled[i], text_of(patterns[i]), err);
    for (size_t length; !status && *(name += strspn(name, "-")); name += length, n++) {
        length = strcspn(name, "-");
        snprintf(words[n].text, sizeof(words[n].text), "%.*s", (int)length, name);
        if (match_kind(&words[n], compiled))
            refine_kind(&words[n], !n, n_weights);
        else
            status = FAIL_MEMORY(err);
    }
    for (int i = 0; i < PLAIN; i++) qn_regex_free(compiled[i]);
    TRY(status);

    place_plain_words(words, n);
    join(parts->size_label, words, n, SIZE);
    join(parts->finetune, words, n, FINETUNE);
    join(parts->version, words, n, VERSION);
    if (*parts->size_label || *parts->finetune || *parts->version)
        join(parts->basename, words, n, BASENAME);
    return QUERN_OK;
}

QuernStatus parse_model_id(ModelId *parts, const char *id, int64_t n_weights, QuernError *err) {
    char copy[MODEL_ID_SIZE], *name = copy;
    *parts = (ModelId){0};
    if (strnlen(id, sizeof(copy)) == sizeof(copy)) return QUERN_OK;
    for (const char *at = id; *at;) {
        int32_t letter;
        const ssize_t length = utf8proc_iterate((const uint8_t *)at, (ssize_t)strlen(at), &letter);
        if (length < 0) return QUERN_OK;
        at += length;
    }
    snprintf(copy, sizeof(copy), "%s", id);
    if (!strchr(id, ' ')) { /* with a space it is a title already */
        char *slash = strchr(copy, '/');
        if (slash) {
            *slash = '\0';
            make_title(parts->organization, copy);
            name = slash + 1;
        }
        TRY(split_name(parts, name, n_weights, err));
    }
    make_title(parts->name, name);
    return QUERN_OK;
}
