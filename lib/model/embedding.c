/* An encoder's pooling and normalizing, and reading them from sentence-transformers' files. */
#include "model/embedding.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "model/family.h"
#include "model/source/maker.h"
#include "tokenizer/fields.h"

const char *const qn_pooling_names[] = {"none", "mean", "cls", "last", "rank", NULL};

static bool is_encoder(const Source *source) {
    Text name;
    return qn_gguf_text(qn_gguf_key(&source->gguf, "general.architecture"), 0, &name) &&
           text_equal(name, TEXT("bert"));
}

QuernStatus qn_source_need_decoder(const Source *source, QuernError *err) {
    if (!is_encoder(source)) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: is an encoder, which does not predict text",
                 source->name);
    qn_error_hint(err, "quern-embed gives its vectors or scores");
    return QUERN_ERR_UNSUPPORTED;
}

QuernStatus qn_source_embedding(const Source *source, Embedding *embedding, QuernError *err) {
    Hyper h;
    QuernStatus status = qn_hyper_from_gguf(&h, &source->gguf, err);
    if (!status && !is_encoder(source))
        status = FAIL(err, QUERN_ERR_UNSUPPORTED,
                      "is a %s language model, not an encoder such as BERT", h.family->name);
    if (status) {
        qn_error_prefix(err, source->name);
        return status;
    }
    *embedding = h.embedding;
    if (!embedding->max_tokens || embedding->max_tokens > h.context)
        embedding->max_tokens = h.context;
    return QUERN_OK;
}

QuernStatus qn_source_set_pooling(Source *source, PoolingType pooling, QuernError *err) {
    return qn_gguf_set_u32(&source->gguf, "bert.pooling_type", pooling, err);
}

/* Reading a checkpoint's folder */

typedef struct Folder {
    Source *source;
    const json_t *config;
    json_t *modules, *pooling, *transformer, *tokenizer, *model; /* its other files; maybe NULL */
    const char *transformer_file;
    Embedding found;
} Folder;

static QuernStatus refuse(const Folder *f, const char *file, const char *what, Text value,
                          QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s/%s: %s: '%.*s' is not supported", f->source->name,
                file, what, SHOWN(value));
}

/* Python's dotted names change from one release to the next, but not their last parts. */
static bool names_class(Text dotted, const char *name) {
    const char *dot = text_find_last(dotted, '.');
    const size_t start = dot ? (size_t)(dot + 1 - dotted.data) : 0;
    return text_equal((Text){dotted.data + start, dotted.size - start}, text_of(name));
}

/* Older files have a flag for each mode, and newer ones a name or a list of names. */
static Text pooling_mode(json_t *settings, size_t *count) {
    const json_t *named = json_object_get(settings, "pooling_mode"), *flag;
    *count = json_is_array(named) ? json_array_size(named) : named != NULL;
    if (named) return json_as_text(json_is_array(named) ? json_array_get(named, 0) : named);
    Text mode = TEXT("mean");
    const char *key;
    json_object_foreach(settings, key, flag) {
        if (!json_is_true(flag) || !text_starts(text_of(key), TEXT("pooling_mode_"))) continue;
        mode = text_of(key + TEXT("pooling_mode_").size);
        ++*count;
    }
    return mode;
}

static QuernStatus read_pooling(Folder *f, Text folder, QuernError *err) {
    static const struct {
        const char *name;
        PoolingType type;
    } modes[] = {{"mean", POOLING_MEAN},
                 {"mean_tokens", POOLING_MEAN},
                 {"cls", POOLING_CLS},
                 {"cls_token", POOLING_CLS},
                 {"lasttoken", POOLING_LAST}};
    char file[PATH_MAX];
    TRY(qn_path(file, err, "%s/config.json", folder.data));
    if (!qn_path_stays_inside(file)) return refuse(f, "modules.json", "path", folder, err);
    TRY(qn_source_json(f->source, file, &f->pooling, err));
    if (!f->pooling)
        return FAIL(err, QUERN_ERR_FORMAT, "%s/%s: is missing, and modules.json names it",
                    f->source->name, file);
    size_t count;
    const Text mode = pooling_mode(f->pooling, &count);
    if (count > 1)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s/%s: joins %zu kinds of pooling; quern does one",
                    f->source->name, file, count);
    for (size_t i = 0; i < COUNT(modes); i++) {
        f->found.pooling = modes[i].type;
        if (text_equal(mode, text_of(modes[i].name))) return QUERN_OK;
    }
    return refuse(f, file, "pooling_mode", mode, err);
}

/* It is the one file that holds an array. */
static QuernStatus load_modules(Folder *f, QuernError *err) {
    char path[PATH_MAX];
    struct stat info;
    MappedFile file;
    TRY(qn_path(path, err, "%s/modules.json", f->source->name));
    if (lstat(path, &info)) return QUERN_OK;
    TRY(qn_file_map(&file, path, err));
    QuernStatus status = qn_source_add_file(f->source, file.id, err);
    if (!status) status = qn_json_parse(&f->modules, file.data, file.size, path, err);
    qn_file_unmap(&file);
    if (status || json_is_array(f->modules)) return status;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: holds a JSON object, not an array", path);
}

static QuernStatus read_modules(Folder *f, QuernError *err) {
    static const char *const order[] = {"Transformer", "Pooling", "Normalize"};
    TRY(load_modules(f, err));
    const size_t count = json_array_size(f->modules);
    for (size_t i = 0; i < count; i++) {
        const Text type = field_text(json_array_get(f->modules, i), "type");
        if (i >= COUNT(order) || !names_class(type, order[i]))
            return refuse(f, "modules.json", "type", type, err);
    }
    const Text path = field_text(json_array_get(f->modules, 0), "path");
    if (path.size && !text_equal(path, TEXT(".")))
        return refuse(f, "modules.json", "path", path, err);
    f->found.unit_length = count == 3;
    if (count < 2) return QUERN_OK;
    return read_pooling(f, field_text(json_array_get(f->modules, 1), "path"), err);
}

/* Early releases named the Transformer module's file after the model. */
static QuernStatus load_transformer(Folder *f, QuernError *err) {
    static const char *const names[] = {"sentence_bert_config.json", "sentence_roberta_config.json",
                                        "sentence_xlm-roberta_config.json"};
    for (size_t i = 0; !f->transformer && i < COUNT(names); i++) {
        f->transformer_file = names[i];
        TRY(qn_source_json(f->source, names[i], &f->transformer, err));
    }
    return QUERN_OK;
}

static QuernStatus refuse_key(const Folder *f, const char *file, const char *key, QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s/%s: %.64s: the key is not supported",
                f->source->name, file, key);
}

static json_t *tokenizer_overrides(const Folder *f) {
    json_t *older = qn_config_get(f->transformer, "tokenizer_args");
    return older ? older : qn_config_get(f->transformer, "processor_kwargs");
}

/* That file can override the model's and the tokenizer's own settings. */
static QuernStatus check_overrides(const Folder *f, QuernError *err) {
    static const char *const refused[] = {"config_args", "config_kwargs", "processing_kwargs",
                                          "tokenizer_name_or_path"};
    for (size_t i = 0; i < COUNT(refused); i++) {
        const json_t *value = json_object_get(f->transformer, refused[i]);
        const size_t harmless = json_object_get(value, "trust_remote_code") != NULL;
        if (json_object_size(value) > harmless || json_string_length(value))
            return refuse_key(f, f->transformer_file, refused[i], err);
    }
    const char *key;
    json_t *value;
    json_object_foreach(tokenizer_overrides(f), key, value) {
        const bool known = !strcmp(key, "model_max_length") || !strcmp(key, "use_fast") ||
                           !strcmp(key, "trust_remote_code");
        if (!known && !json_equal(value, json_object_get(f->tokenizer, key)))
            return refuse_key(f, f->transformer_file, key, err);
    }
    const Text task = field_text(f->transformer, "transformer_task");
    const bool ranks = f->found.n_labels && text_equal(task, TEXT("sequence-classification"));
    if (task.size && !ranks && !text_equal(task, TEXT("feature-extraction")))
        return refuse(f, f->transformer_file, "transformer_task", task, err);

    const json_t *kept = qn_config_get(f->model, "truncate_dim");
    if (kept &&
        json_number_value(kept) != json_number_value(qn_config_get(f->config, "hidden_size")))
        return refuse_key(f, "config_sentence_transformers.json", "truncate_dim", err);
    return QUERN_OK;
}

static QuernStatus read_text_settings(Folder *f, QuernError *err) {
    const json_t *limit = qn_config_get(tokenizer_overrides(f), "model_max_length");
    if (!limit) limit = qn_config_get(f->transformer, "max_seq_length");
    if (!limit) limit = qn_config_get(f->tokenizer, "model_max_length");
    const double tokens = json_number_value(limit);
    if (limit && tokens < 1)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: max_seq_length or model_max_length: not a positive number",
                    f->source->name);
    f->found.max_tokens = limit ? (int)MIN(tokens, MAX_VOCAB) : MAX_VOCAB;
    f->found.lowercase = field_flag(f->transformer, "do_lower_case", false);

    const Text prompt = field_text(f->model, "default_prompt_name");
    if (!field_text(json_object_get(f->model, "prompts"), prompt.data).size) return QUERN_OK;
    refuse(f, "config_sentence_transformers.json", "default_prompt_name", prompt, err);
    qn_error_hint(err, "remove that key, and put the prompt before each text");
    return QUERN_ERR_UNSUPPORTED;
}

/* llama.cpp counts a classifier's outputs by their names. */
static QuernStatus write_labels(const Folder *f, QuernError *err) {
    const int count = f->found.n_labels;
    Text *labels = calloc(count, sizeof(*labels));
    char(*numbers)[16] = calloc(count, sizeof(*numbers));
    for (int i = 0; labels && numbers && i < count; i++) {
        snprintf(numbers[i], sizeof(numbers[i]), "%d", i);
        labels[i] = field_text(json_object_get(f->config, "id2label"), numbers[i]);
        if (!labels[i].size) labels[i] = text_of(numbers[i]);
    }
    const GgufKey key = {"bert.classifier.output_labels", GGUF_STRING, true, count, labels};
    const QuernStatus status =
        labels && numbers ? qn_gguf_set(&f->source->gguf, key, err) : FAIL_MEMORY(err);
    free(labels);
    free(numbers);
    return status;
}

static QuernStatus read_classifier(Folder *f, QuernError *err) {
    const Text head = json_as_text(json_array_get(json_object_get(f->config, "architectures"), 0));
    if (!text_ends(head, TEXT("ForSequenceClassification"))) return QUERN_OK;
    int64_t count = (int64_t)json_object_size(json_object_get(f->config, "id2label"));
    if (!count && !qn_json_int(json_object_get(f->config, "num_labels"), &count)) count = 2;
    if (count < 1 || count > MAX_WIDTH)
        return FAIL(err, QUERN_ERR_FORMAT, "%s/config.json: %lld labels is not between 1 and %d",
                    f->source->name, (long long)count, MAX_WIDTH);
    f->found.n_labels = (int)count;

    /* Where three generations of sentence-transformers have kept it. */
    Text curve = field_text(f->model, "activation_fn");
    const char *file = curve.size ? "config_sentence_transformers.json" : "config.json";
    if (!curve.size)
        curve = field_text(json_object_get(f->config, "sentence_transformers"), "activation_fn");
    if (!curve.size) curve = field_text(f->config, "sbert_ce_default_activation_function");
    f->found.sigmoid = curve.size ? names_class(curve, "Sigmoid") : count == 1;
    if (curve.size && !f->found.sigmoid && !names_class(curve, "Identity"))
        return refuse(f, file, "activation_fn", curve, err);
    return write_labels(f, err);
}

static QuernStatus read_folder(Folder *f, json_t *config, QuernError *err) {
    TRY(load_transformer(f, err));
    TRY(qn_source_json(f->source, "config_sentence_transformers.json", &f->model, err));
    TRY(qn_source_json(f->source, "tokenizer_config.json", &f->tokenizer, err));
    TRY(read_classifier(f, err));
    f->found.pooling = f->found.n_labels ? POOLING_RANK : POOLING_MEAN;
    TRY(read_modules(f, err));
    TRY(check_overrides(f, err));
    TRY(read_text_settings(f, err));

    const Embedding *e = &f->found;
    json_t *summary = json_pack("{si si si sb sb sb}", "pooling", e->pooling, "max_tokens",
                                e->max_tokens, "n_labels", e->n_labels, "unit_length",
                                e->unit_length, "sigmoid", e->sigmoid, "lowercase", e->lowercase);
    return json_object_set_new(config, "embedding", summary) ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_embedding_gather(json_t *config, Source *source, QuernError *err) {
    Folder f = {.source = source, .config = config};
    const QuernStatus status = read_folder(&f, config, err);
    json_t *const files[] = {f.modules, f.pooling, f.transformer, f.tokenizer, f.model};
    for (size_t i = 0; i < COUNT(files); i++) json_decref(files[i]);
    return status;
}
