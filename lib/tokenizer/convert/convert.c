#include "tokenizer/convert/convert.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "format/sniff.h"
#include "tokenizer/convert/spec.h"
#include "tokenizer/rwkv.h"
#include "tokenizer/vocab.h"

enum { MAX_TEMPLATES = 16, MAX_LISTED_TEMPLATES = 4096 };

const char *const qn_settings_files[N_SETTINGS] = {
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "config.json",           "generation_config.json",  "chat_template.json",
};

typedef struct Conversion {
    Gguf *gguf;
    const char *folder; /* NULL for a bare file */
    TokenizerFiles *files;
    json_t *tokenizer;
    MappedFile model;
    TokenizerSpec spec;
} Conversion;

/* Notes a file as read, and returns whether it is there. */
static bool note_file(Conversion *c, const char *path) {
    struct stat info;
    FileId id;
    if (c->files && c->files->count < MAX_TOKENIZER_FILES && qn_file_id(&id, path))
        c->files->ids[c->files->count++] = id;
    return !lstat(path, &info);
}

static QuernStatus in_path(const char *path, QuernStatus status, QuernError *err) {
    if (status) qn_error_prefix(err, path);
    return status;
}

static QuernStatus read_tokenizer(Conversion *c, const char *path, QuernError *err) {
    QuernStatus status;
    TRY(qn_file_map(&c->model, path, err));
    if (text_ends(text_of(path), TEXT(".model"))) {
        TRY(qn_refuse_other_kind(c->model.data, c->model.size, path, "a SentencePiece model", err));
        status = qn_spec_from_sentencepiece(&c->spec, text_at(c->model.data, c->model.size), err);
    } else if (text_ends(text_of(path), TEXT(RWKV_VOCAB_FILE))) {
        TRY(qn_refuse_other_kind(c->model.data, c->model.size, path, "RWKV's vocabulary", err));
        status = qn_spec_from_rwkv(&c->spec, text_at(c->model.data, c->model.size), err);
    } else {
        TRY(qn_spec_parse(&c->spec, &c->tokenizer, text_at(c->model.data, c->model.size), path,
                          err));
        status = qn_spec_from_json(&c->spec, c->tokenizer, err);
    }
    return in_path(path, status, err);
}

static QuernStatus read_folder(Conversion *c, QuernError *err) {
    static const char *const names[] = {RWKV_VOCAB_FILE, "tokenizer.json", "tokenizer.model",
                                        "spiece.model"};
    char path[PATH_MAX];
    for (int i = 0; i < N_SETTINGS; i++) {
        TRY(qn_path(path, err, "%s/%s", c->folder, qn_settings_files[i]));
        if (note_file(c, path)) TRY(qn_json_load(&c->spec.settings[i], path, err));
    }
    bool found = false;
    for (size_t i = 0; i < COUNT(names); i++) {
        TRY(qn_path(path, err, "%s/%s", c->folder, names[i]));
        if (!note_file(c, path) || found) continue;
        TRY(read_tokenizer(c, path, err));
        found = true;
    }
    if (found) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_FORMAT, "%s: has no tokenizer.json or tokenizer.model", c->folder);
    qn_error_hint(err, "transformers writes tokenizer.json when it saves a tokenizer");
    return QUERN_ERR_FORMAT;
}

static QuernStatus write_pipeline(Conversion *c, QuernError *err) {
    char *text = json_dumps(c->spec.pipeline, JSON_COMPACT | JSON_SORT_KEYS);
    if (!text) return FAIL_MEMORY(err);
    const QuernStatus status = qn_gguf_set_string(c->gguf, QUERN_KEY("pipeline"), text, err);
    free(text);
    return status ? status : qn_gguf_set_u32(c->gguf, QUERN_KEY("version"), PIPELINE_VERSION, err);
}

/* Reads a template as Python's text mode does, and without a byte-order mark. */
static QuernStatus read_template(Conversion *c, const char *path, Text name, json_t *templates,
                                 QuernError *err) {
    MappedFile file;
    if (!note_file(c, path)) return QUERN_OK;
    TRY(qn_file_map(&file, path, err));
    Buffer text = {0};
    const Text saved = without_bom(text_at(file.data, file.size));
    for (size_t i = 0; i < saved.size; i++)
        if (saved.data[i] != '\r' || i + 1 == saved.size || saved.data[i + 1] != '\n')
            buffer_add(&text, &saved.data[i], 1);
    json_t *value = json_stringn(text.size ? (const char *)text.data : "", text.size);
    qn_file_unmap(&file);
    free(text.data);
    if (!value) return FAIL(err, QUERN_ERR_FORMAT, "%s: is not UTF-8 text", path);
    const int failed = json_object_setn_new_nocheck(templates, name.data, name.size, value);
    return failed || text.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus too_many_templates(const char *folder, int limit, QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has more than %d templates", folder, limit);
}

static int is_template(const struct dirent *entry) {
    return text_ends(text_of(entry->d_name), TEXT(".jinja"));
}

static QuernStatus read_template_files(Conversion *c, json_t *templates, QuernError *err) {
    char path[PATH_MAX], folder[PATH_MAX];
    TRY(qn_path(path, err, "%s/chat_template.jinja", c->folder));
    TRY(read_template(c, path, TEXT("default"), templates, err));
    TRY(qn_path(folder, err, "%s/additional_chat_templates", c->folder));
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_template, alphasort);
    QuernStatus status =
        count > MAX_TEMPLATES ? too_many_templates(folder, MAX_TEMPLATES, err) : QUERN_OK;
    for (int i = 0; i < count; i++) {
        const Text name = {entries[i]->d_name, strlen(entries[i]->d_name) - strlen(".jinja")};
        if (!status) status = qn_path(path, err, "%s/%s", folder, entries[i]->d_name);
        if (!status) status = read_template(c, path, name, templates, err);
        free(entries[i]);
    }
    free(entries);
    return status;
}

/* Idefics3's tokenizer may still have the template of the text model that it was made from, which
 * is not how it was taught to see. */
static bool prefers_processor(const Conversion *c) {
    const Text type = field_text(c->spec.settings[MODEL_CONFIG], "model_type");
    return (text_equal(type, TEXT("idefics3")) || text_equal(type, TEXT("smolvlm"))) &&
           json_is_string(json_object_get(c->spec.settings[CHAT_JSON], "chat_template"));
}

/* Gathers them by name. Those in files of their own replace those in the settings. */
static QuernStatus read_templates(Conversion *c, json_t *templates, QuernError *err) {
    json_t *set = json_object_get(c->spec.settings[TOKENIZER_CONFIG], "chat_template");
    if (json_is_absent(set) || prefers_processor(c))
        set = json_object_get(c->spec.settings[CHAT_JSON], "chat_template");
    if (json_array_size(set) > MAX_LISTED_TEMPLATES)
        return too_many_templates(c->folder, MAX_LISTED_TEMPLATES, err);
    int failed = json_is_string(set) && json_object_set(templates, "default", set);
    for (size_t i = 0; i < json_array_size(set); i++) {
        const json_t *entry = json_array_get(set, i);
        const Text name = field_text(entry, "name");
        json_t *text = json_object_get(entry, "template");
        if (json_is_string(text)) failed |= json_object_setn(templates, name.data, name.size, text);
    }
    return failed ? FAIL_MEMORY(err) : read_template_files(c, templates, err);
}

typedef char TemplateKey[128];

/* `keys` and `names` have room for each template. */
static QuernStatus write_templates(Gguf *gguf, json_t *templates, TemplateKey *keys, Text *names,
                                   QuernError *err) {
    static const char prefix[] = "tokenizer.chat_template";
    size_t count = 0;
    const char *name;
    json_t *value;
    json_object_foreach(templates, name, value) {
        const bool named = strcmp(name, "default") != 0;
        char *key = keys[count];
        snprintf(key, sizeof(keys[0]), named ? "%s.%s" : "%s", prefix, name);
        for (char *c = key + sizeof(prefix); named && *c; c++)
            if (!isalnum((uint8_t)*c)) *c = '_';
        const Text text = json_as_text(value);
        TRY(qn_gguf_set(gguf, (GgufKey){key, GGUF_STRING, false, 1, &text}, err));
        if (named) names[count++] = text_of(key + sizeof(prefix));
    }
    if (!count) return QUERN_OK;
    return qn_gguf_set(gguf, (GgufKey){"tokenizer.chat_templates", GGUF_STRING, true, count, names},
                       err);
}

static QuernStatus convert_templates(Conversion *c, QuernError *err) {
    json_t *templates = json_object();
    QuernStatus status = templates ? read_templates(c, templates, err) : FAIL_MEMORY(err);
    TemplateKey *keys = calloc(json_object_size(templates) + 1, sizeof(*keys));
    Text *names = calloc(json_object_size(templates) + 1, sizeof(*names));
    if (!status)
        status = keys && names ? write_templates(c->gguf, templates, keys, names, err)
                               : FAIL_MEMORY(err);
    free(keys);
    free(names);
    json_decref(templates);
    return status;
}

/* Gemma 3's text-only models share a tokenizer whose last token they have no row for. */
static void drop_image_token(TokenizerSpec *spec, int64_t n_rows) {
    json_t *added = json_object_get(spec->pipeline, "added_tokens");
    const size_t last = json_array_size(added) - 1;
    const json_t *model = json_object_get(spec->pipeline, "model");
    if (spec_size(spec) != n_rows + 1 ||
        json_as_id(json_object_get(json_array_get(added, last), "id"), MAX_TOKENS) != n_rows ||
        json_as_id(json_object_get(model, "size"), MAX_TOKENS) > n_rows ||
        !text_equal(spec_tokens(spec)[n_rows].text, TEXT("<image_soft_token>")))
        return;
    json_array_remove(added, last);
    spec->tokens.size -= sizeof(SpecToken);
}

/* Programs that parse Gemma 4's thoughts and tool calls need their marks to be printed. */
static void adapt_to_gemma4(Conversion *c) {
    static const char *const marks[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                        "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                        "<|\"|>"};
    TokenizerSpec *spec = &c->spec;
    if (spec->kind != SPEC_SPM || !spec->has_merges || spec->space_prefix ||
        !text_starts(field_text(c->spec.settings[MODEL_CONFIG], "model_type"), TEXT("gemma4")))
        return;
    spec->kind = SPEC_GEMMA4;
    for (size_t i = 0; i < COUNT(marks); i++) {
        const int32_t id = qn_spec_find(spec, text_of(marks[i]));
        if (id != NO_TOKEN) spec_tokens(spec)[id].type = TOKEN_USER;
    }
}

static QuernStatus convert(Conversion *c, const char *path, int64_t n_rows, QuernError *err) {
    TokenizerSpec *spec = &c->spec;
    spec->pipeline = json_pack("{s{} s[] s[] s[]}", "model", "added_tokens", "before", "after");
    if (!spec->pipeline) return FAIL_MEMORY(err);
    if (!c->folder) note_file(c, path);
    TRY(c->folder ? read_folder(c, err) : read_tokenizer(c, path, err));
    const bool is_rwkv = spec->kind == SPEC_RWKV;
    TRY(in_path(path,
                (is_rwkv ? qn_spec_name_rwkv_tokens : qn_spec_apply_settings)(spec, n_rows, err),
                err));
    if (n_rows) drop_image_token(spec, n_rows);
    adapt_to_gemma4(c);

    if (n_rows && n_rows < spec_size(spec))
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: the tokenizer has %d tokens, but the embedding only %lld rows", path,
                    spec_size(spec), (long long)n_rows);
    if (n_rows > MAX_TOKENS)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: the embedding has %lld rows; the limit is %d",
                    path, (long long)n_rows, MAX_TOKENS);
    if (n_rows > spec_size(spec))
        TRY(qn_spec_set(spec, n_rows - 1, (SpecToken){.score = -1000, .type = TOKEN_UNUSED}, err));
    TRY(qn_spec_write(spec, c->gguf, err));
    if (is_rwkv) {
        TRY(in_path(path, qn_spec_write_rwkv_ids(spec, c->gguf, err), err));
    } else {
        TRY(in_path(path, qn_spec_write_ids(spec, c->gguf, err), err));
        TRY(write_pipeline(c, err));
    }
    return c->folder ? convert_templates(c, err) : QUERN_OK;
}

QuernStatus qn_tokenizer_keys(Gguf *gguf, const char *path, int64_t n_rows, TokenizerFiles *files,
                              QuernError *err) {
    struct stat info;
    Conversion c = {
        .gguf = gguf,
        .folder = !stat(path, &info) && S_ISDIR(info.st_mode) ? path : NULL,
        .files = files,
        .spec = {.bos = NO_TOKEN, .eos = NO_TOKEN, .unknown = NO_TOKEN, .padding = NO_TOKEN},
    };
    if (files) files->count = 0;
    const QuernStatus status = convert(&c, path, n_rows, err);
    for (int i = 0; i < N_SETTINGS; i++) json_decref(c.spec.settings[i]);
    json_decref(c.tokenizer);
    json_decref(c.spec.pipeline);
    qn_file_unmap(&c.model);
    free(c.spec.tokens.data);
    free(c.spec.merges.data);
    free(c.spec.charsmap.data);
    free(c.spec.unmasked.data);
    return status;
}

QuernStatus qn_tokenizer_convert(Gguf *gguf, const char *path, int64_t n_rows,
                                 TokenizerFiles *files, QuernError *err) {
    TRY(qn_tokenizer_keys(gguf, path, n_rows, files, err));
    QuernVocab *v;
    TRY(in_path(path, qn_vocab_load(&v, gguf, err), err));
    const Pre *pre = v->spells_bytes ? v->pre : NULL;
    quern_vocab_close(v);
    /* Without a name llama.cpp still loads the file, and warns that its splitting will be off. */
    if (!pre) return QUERN_OK;
    const Text name = {pre->names, strcspn(pre->names, " ")};
    return qn_gguf_set(gguf, (GgufKey){GGML_KEY("pre"), GGUF_STRING, false, 1, &name}, err);
}
