#include "format/gguf_value.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "format/json.h"

typedef char Word[64]; /* a number or a boolean, terminated */

static const struct {
    int64_t min;
    uint64_t max;
} ranges[N_GGUF_TYPES] = {
    [GGUF_U8] = {0, UINT8_MAX},   [GGUF_I8] = {INT8_MIN, INT8_MAX},
    [GGUF_U16] = {0, UINT16_MAX}, [GGUF_I16] = {INT16_MIN, INT16_MAX},
    [GGUF_U32] = {0, UINT32_MAX}, [GGUF_I32] = {INT32_MIN, INT32_MAX},
    [GGUF_U64] = {0, UINT64_MAX}, [GGUF_I64] = {INT64_MIN, INT64_MAX},
};

/* llama.cpp reads a key in one type only, and "general.version=2" or "rope.scaling.factor=4" does
 * not look like its own. The first match counts. */
static const struct {
    const char *pattern;
    GgufType type;
    bool is_array;
} conventions[] = {
    {"general.alignment", GGUF_U32, false},
    {"general.file_type", GGUF_U32, false},
    {"general.quantization_version", GGUF_U32, false},
    {"general.parameter_count", GGUF_U64, false},
    {"general.*.count", GGUF_U32, false},
    {"general.tags", GGUF_STRING, true},
    {"general.languages", GGUF_STRING, true},
    {"general.datasets", GGUF_STRING, true},
    {"general.sampling.sequence", GGUF_STRING, false},
    {"general.sampling.top_k", GGUF_I32, false},
    {"general.sampling.penalty_last_n", GGUF_I32, false},
    {"general.sampling.mirostat", GGUF_I32, false},
    {"general.sampling.*", GGUF_F32, false},
    {"general.*", GGUF_STRING, false},
    {"tokenizer.chat_templates", GGUF_STRING, true},
    {"tokenizer.chat_template*", GGUF_STRING, false},
    {"tokenizer.ggml.*_token_id", GGUF_U32, false},
    {"tokenizer.ggml.add_*", GGUF_BOOL, false},
    {"tokenizer.ggml.scores", GGUF_F32, true},
    {"*.rope.freq_base*", GGUF_F32, false},
    {"*.rope.scaling.*factor", GGUF_F32, false},
    {"*.rope.scaling.yarn_*", GGUF_F32, false},
    {"*.attention.*_epsilon", GGUF_F32, false},
    {"*.attention.scale", GGUF_F32, false},
    {"*_scale", GGUF_F32, false},
    {"*_logit_softcapping", GGUF_F32, false},
    {"adapter.lora.alpha", GGUF_F32, false},
};

static bool is_integer(GgufType type) {
    return ranges[type].max != 0;
}

static bool is_real(GgufType type) {
    return type == GGUF_F32 || type == GGUF_F64;
}

ValueType qn_take_value_type(Text *text) {
    const char *colon = text->size ? memchr(text->data, ':', text->size) : NULL;
    if (!colon) return (ValueType){0};
    Text name = {text->data, colon - text->data};
    ValueType found = {.is_array = text_ends(name, TEXT("[]"))};
    if (found.is_array) name.size -= 2;
    if (text_equal(name, TEXT("str"))) name = TEXT("string");
    if (text_equal(name, TEXT("int"))) found.class = VALUE_INTEGER;
    if (text_equal(name, TEXT("float"))) found.class = VALUE_REAL;
    for (GgufType type = 0; type < N_GGUF_TYPES; type++) {
        if (type == GGUF_ARRAY || !text_equal(name, text_of(qn_gguf_types[type].name))) continue;
        found.class = VALUE_EXACT;
        found.type = type;
    }
    if (found.class == VALUE_ANY) return (ValueType){0};
    *text = (Text){colon + 1, text->data + text->size - (colon + 1)};
    return found;
}

/* Numbers and booleans. Each reader stores an element, or says why it cannot. */

static QuernStatus read_integer(void *out, GgufType type, const char *word, QuernError *err) {
    const bool negative = *word == '-';
    const char *digits = word + (negative || *word == '+');
    char *end;
    errno = 0;
    const uint64_t magnitude = strtoull(digits, &end, 10);
    if (!isdigit((unsigned char)*digits) || *end)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%s' is not a whole number", word);
    if (errno || magnitude > (negative ? 0 - (uint64_t)ranges[type].min : ranges[type].max))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s is out of range: %s holds %" PRId64 " to %" PRIu64,
                    word, qn_gguf_types[type].name, ranges[type].min, ranges[type].max);
    const uint64_t bits = negative ? 0 - magnitude : magnitude;
    memcpy(out, &bits, qn_gguf_types[type].size); /* little-endian */
    return QUERN_OK;
}

static QuernStatus read_real(void *out, GgufType type, const char *word, QuernError *err) {
    char *end;
    errno = 0;
    const double value = type == GGUF_F32 ? strtof(word, &end) : strtod(word, &end);
    if (end == word || *end) return FAIL(err, QUERN_ERR_ARGUMENT, "'%s' is not a number", word);
    if (errno && (value == 0 || isinf(value)))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s is out of range for %s", word,
                    qn_gguf_types[type].name);
    if (type == GGUF_F32)
        memcpy(out, &(float){(float)value}, sizeof(float));
    else
        memcpy(out, &value, sizeof(value));
    return QUERN_OK;
}

static QuernStatus read_word(void *out, GgufType type, const char *word, QuernError *err) {
    if (is_integer(type)) return read_integer(out, type, word, err);
    if (is_real(type)) return read_real(out, type, word, err);
    const bool truth = !strcasecmp(word, "true");
    *(uint8_t *)out = truth;
    if (truth || !strcasecmp(word, "false")) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "'%s' is neither true nor false", word);
}

/* Without the white space around it, as a file would have. Returns false if it is no Word. */
static bool make_word(Word word, Text text) {
    while (text.size && isspace((unsigned char)text.data[0]))
        text = (Text){text.data + 1, text.size - 1};
    while (text.size && isspace((unsigned char)text.data[text.size - 1])) text.size--;
    snprintf(word, sizeof(Word), "%.*s", (int)MIN(text.size, sizeof(Word)), text.data);
    return strlen(word) == text.size;
}

static QuernStatus read_element(void *out, GgufType type, Text text, QuernError *err) {
    Word word;
    if (type == GGUF_STRING) {
        *(Text *)out = text;
        return QUERN_OK;
    }
    if (make_word(word, text)) return read_word(out, type, word, err);
    return FAIL(err, QUERN_ERR_ARGUMENT, "'%s...' is no %s", word, qn_gguf_types[type].name);
}

/* Other readers of GGUF fail on a string that is not UTF-8. */
static QuernStatus check_utf8(Text text, QuernError *err) {
    for (size_t at = 0; at < text.size;) {
        int32_t code;
        const ptrdiff_t size =
            utf8proc_iterate((const uint8_t *)text.data + at, (ptrdiff_t)(text.size - at), &code);
        if (size < 0) return FAIL(err, QUERN_ERR_ARGUMENT, "is not UTF-8, from byte %zu on", at);
        at += size;
    }
    return QUERN_OK;
}

/* Single values */

/* llama.cpp reads most integers as u32, so that is the type wherever the value fits. */
static GgufType guess_type(ValueClass class, Text text) {
    static const GgufType integers[] = {GGUF_U32, GGUF_I32, GGUF_I64};
    Word word;
    uint64_t unused;
    const bool is_word = make_word(word, text);
    const bool is_numeral = is_word && strpbrk(word, "0123456789") && !strpbrk(word, "xX");
    if (class == VALUE_REAL) return GGUF_F32;
    for (size_t i = 0; is_word && i < COUNT(integers); i++)
        if (!read_word(&unused, integers[i], word, NULL)) return integers[i];
    if (class == VALUE_INTEGER ||
        (is_numeral && !word[strspn(word, "-0123456789")] && !strchr(word + 1, '-')))
        return GGUF_U64;
    char *end = word;
    if (is_numeral) (void)strtod(word, &end);
    if (is_numeral && !*end) return GGUF_F32;
    return is_word && !read_word(&unused, GGUF_BOOL, word, NULL) ? GGUF_BOOL : GGUF_STRING;
}

static QuernStatus set_single(Gguf *gguf, const char *name, ValueType type, Text text,
                              QuernError *err) {
    union {
        uint64_t number;
        Text text;
    } value;
    if (type.class != VALUE_EXACT) type.type = guess_type(type.class, text);
    TRY(check_utf8(text, err));
    TRY(read_element(&value, type.type, text, err));
    return qn_gguf_set(gguf, (GgufKey){name, type.type, false, 1, &value}, err);
}

/* Arrays */

/* llama.cpp's converter writes lists of integers as i32. */
static QuernStatus guess_element_type(ValueType *type, const json_t *list, QuernError *err) {
    const json_t *first = json_array_get(list, 0);
    type->type = type->class == VALUE_REAL ? GGUF_F32 : GGUF_I32;
    if (type->class == VALUE_ANY) {
        if (!first)
            return FAIL(err, QUERN_ERR_ARGUMENT, "an empty array needs a type, as in str[]:[]");
        if (json_is_string(first)) type->type = GGUF_STRING;
        if (json_is_boolean(first)) type->type = GGUF_BOOL;
    }
    for (size_t i = 0; is_integer(type->type) && i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        const json_int_t whole = json_integer_value(item);
        if (whole != (int32_t)whole) type->type = GGUF_I64;
        if (json_is_real(item) && type->class == VALUE_ANY) type->type = GGUF_F32;
    }
    return QUERN_OK;
}

/* A number that JSON cannot hold comes as a string, as quern-gguf show prints it. */
static QuernStatus read_item(void *out, GgufType type, const json_t *item, QuernError *err) {
    Word word;
    if (json_is_string(item)) return read_element(out, type, text_of_json(item), err);
    if (type == GGUF_STRING) return FAIL(err, QUERN_ERR_ARGUMENT, "is not a string");
    if (json_is_integer(item))
        snprintf(word, sizeof(word), "%" JSON_INTEGER_FORMAT, json_integer_value(item));
    else if (json_is_real(item))
        snprintf(word, sizeof(word), "%.17g", json_real_value(item));
    else if (json_is_boolean(item))
        snprintf(word, sizeof(word), "%s", json_is_true(item) ? "true" : "false");
    else
        return FAIL(err, QUERN_ERR_ARGUMENT, "is no %s", qn_gguf_types[type].name);
    return read_word(out, type, word, err);
}

static QuernStatus read_items(uint8_t *out, GgufType type, const json_t *list, QuernError *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!read_item(out + i * qn_gguf_types[type].size, type, json_array_get(list, i), err))
            continue;
        char place[32];
        snprintf(place, sizeof(place), "element %zu", i);
        qn_error_prefix(err, place);
        return QUERN_ERR_ARGUMENT;
    }
    return QUERN_OK;
}

static QuernStatus set_list(Gguf *gguf, const char *name, ValueType type, const json_t *list,
                            QuernError *err) {
    if (type.class != VALUE_EXACT) TRY(guess_element_type(&type, list, err));
    const size_t count = json_array_size(list);
    uint8_t *data = calloc(count + 1, qn_gguf_types[type.type].size);
    QuernStatus status = data ? read_items(data, type.type, list, err) : FAIL_MEMORY(err);
    if (!status) status = qn_gguf_set(gguf, (GgufKey){name, type.type, true, count, data}, err);
    free(data);
    return status;
}

static bool starts_list(Text text) {
    size_t i = 0;
    while (i < text.size && isspace((unsigned char)text.data[i])) i++;
    return i < text.size && text.data[i] == '[';
}

/* Jansson may take a lack of memory for bad syntax; qn_json_parse() tells them apart. */
static QuernStatus explain_json(Text text, const json_error_t *problem, QuernError *err) {
    json_t *rounded;
    if (qn_json_parse(&rounded, text.data, text.size, "the array", NULL) == QUERN_ERR_FORMAT)
        return FAIL(err, QUERN_ERR_ARGUMENT, "is not a JSON array: line %d: %s", problem->line,
                    problem->text);
    json_decref(rounded);
    if (json_error_code(problem) != json_error_numeric_overflow) return FAIL_MEMORY(err);
    return FAIL(err, QUERN_ERR_ARGUMENT, "line %d: an integer this large goes in quotes",
                problem->line);
}

/* qn_json_parse() would round integers past 2^53. */
static QuernStatus set_array(Gguf *gguf, const char *name, ValueType type, Text text,
                             QuernError *err) {
    if (!starts_list(text))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "takes a JSON array, such as [1, 2] or [\"a\", \"b\"]");
    TRY(qn_json_check_shape(text, JSON_MAX_VALUES, 2, "the array", err));
    json_error_t problem = {0};
    json_t *list = json_loadb(text.data, text.size, JSON_ALLOW_NUL, &problem);
    if (!list) return explain_json(text, &problem, err);
    const QuernStatus status = set_list(gguf, name, type, list, err);
    json_decref(list);
    return status;
}

/* The type that the file or convention has for a name; VALUE_ANY if neither does. */
static ValueType usual_type(const Gguf *gguf, const char *name) {
    const GgufKey *old = qn_gguf_key(gguf, name);
    if (old) return (ValueType){VALUE_EXACT, old->type, old->is_array};
    for (size_t i = 0; i < COUNT(conventions); i++)
        if (!fnmatch(conventions[i].pattern, name, 0))
            return (ValueType){VALUE_EXACT, conventions[i].type, conventions[i].is_array};
    return (ValueType){0};
}

QuernStatus qn_gguf_set_text(Gguf *gguf, const char *name, ValueType type, Text text,
                             QuernError *err) {
    const ValueType usual = usual_type(gguf, name);
    if (type.class == VALUE_ANY) {
        type = usual;
        if (usual.class == VALUE_ANY) type.is_array = starts_list(text);
    } else if (usual.class == VALUE_EXACT &&
               ((type.class == VALUE_INTEGER && is_integer(usual.type)) ||
                (type.class == VALUE_REAL && is_real(usual.type)))) {
        type = (ValueType){VALUE_EXACT, usual.type, type.is_array};
    }
    QuernStatus status = check_utf8(text_of(name), err);
    if (!status) status = (type.is_array ? set_array : set_single)(gguf, name, type, text, err);
    if (status) qn_error_prefix(err, name);
    return status;
}

bool qn_gguf_same_value(const GgufKey *a, const GgufKey *b) {
    if (!a || !b || a->type != b->type || a->is_array != b->is_array || a->count != b->count)
        return false;
    if (a->type != GGUF_STRING)
        return !memcmp(a->data, b->data, a->count * qn_gguf_types[a->type].size);
    Text x, y;
    for (size_t i = 0; qn_gguf_text(a, i, &x) && qn_gguf_text(b, i, &y); i++)
        if (!text_equal(x, y)) return false;
    return true;
}
