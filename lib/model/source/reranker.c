/* Qwen3's classifiers, and Qwen3-Reranker: a language model that is asked whether a document
 * answers a query. Its classifier is the rows of the output matrix for "yes" and "no". */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/source/sentences.h"
#include "tokenizer/fields.h"

/* The words that it was trained on. */
#define QUESTION                                                                                   \
    "Judge whether the Document meets the requirements based on the Query and the Instruct "       \
    "provided"
#define INSTRUCTION "Given a web search query, retrieve relevant passages that answer the query"
#define PROMPT                                                                                     \
    "<|im_start|>system\n" QUESTION ". Note that the answer can only be \"yes\" or \"no\"."        \
    "<|im_end|>\n<|im_start|>user\n<Instruct>: %s\n<Query>: {query}\n<Document>: {document}"       \
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

static bool template_mentions(const Folder *f, const char *words) {
    const char *listed = json_string_value(json_object_get(f->tokenizer, "chat_template"));
    return (listed && strstr(listed, words)) || qn_folder_mentions(f, "chat_template.jinja", words);
}

/* sentence-transformers and vLLM lay out a pair with a chat template that has this role. */
static bool has_pair_template(const Folder *f) {
    return template_mentions(f, "\"document\"") || template_mentions(f, "'document'");
}

/* Nothing but its name tells the first release from a plain language model. */
static bool takes_qwen_prompt(const Folder *f) {
    static const char pattern[] = "*qwen3-reranker*";
    if (has_pair_template(f))
        return template_mentions(f, QUESTION) &&
               (qn_default_prompt(f).size || template_mentions(f, INSTRUCTION));
    const char *origin = json_string_value(json_object_get(f->config, "_name_or_path"));
    const char *folder = f->source->name + strlen(f->source->name);
    while (folder > f->source->name && folder[-1] == '/') folder--;
    while (folder > f->source->name && folder[-1] != '/') folder--;
    return qn_folder_mentions(f, "README.md", "# Qwen3-Reranker") ||
           !fnmatch(pattern, folder, FNM_CASEFOLD) ||
           (origin && !fnmatch(pattern, origin, FNM_CASEFOLD));
}

static QuernStatus write_template(const Folder *f, QuernError *err) {
    const Text prompt = qn_default_prompt(f);
    char *text;
    if (asprintf(&text, PROMPT, prompt.size ? prompt.data : INSTRUCTION) < 0)
        return FAIL_MEMORY(err);
    const QuernStatus status = qn_gguf_set_string(&f->source->gguf, RERANK_TEMPLATE_KEY, text, err);
    free(text);
    return status;
}

static QuernStatus take_token(const Folder *f, const json_t *id, const char *word, int *token,
                              QuernError *err) {
    int64_t value;
    if (!qn_json_int(id, &value) || value < 0 || value >= MAX_VOCAB)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is a reranker, but has no token for '%s'",
                    f->source->name, word);
    *token = (int)value;
    return QUERN_OK;
}

/* A LogitScore module names the two tokens, or only the first. */
static QuernStatus read_answers(Folder *f, QuernError *err) {
    json_auto_t *file = NULL;
    const json_t *yes, *no;
    if (qn_module_is(f, 1, "LogitScore")) {
        TRY(qn_module_settings(f, 1, &file, err));
        yes = qn_config_get(file, "true_token_id");
        no = qn_config_get(file, "false_token_id");
        if (!no) return take_token(f, yes, "yes", &f->found.yes_token, err);
    } else {
        TRY(qn_source_json(f->source, "tokenizer.json", &file, err));
        const json_t *vocab = json_object_get(json_object_get(file, "model"), "vocab");
        yes = json_object_get(vocab, "yes");
        no = json_object_get(vocab, "no");
    }
    TRY(take_token(f, yes, "yes", &f->found.yes_token, err));
    return take_token(f, no, "no", &f->found.no_token, err);
}

static QuernStatus refuse(const Folder *f, const char *what, QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s is supported only as Qwen3-Reranker has it",
                f->source->name, what);
}

static QuernStatus read_head(Folder *f, bool prompted, QuernError *err) {
    if (!qn_is_classifier(f)) {
        f->found.n_labels = 1;
        TRY(qn_read_score_curve(f, err));
        return read_answers(f, err);
    }
    if (!prompted && has_pair_template(f)) return refuse(f, "a chat template for pairs", err);
    if (!prompted && qn_default_prompt(f).size) return refuse(f, "default_prompt_name", err);
    f->found.headless = true;
    /* transformers scores the last token that is not padding. */
    const json_t *padding = qn_config_get(f->config, "pad_token_id");
    if (padding) TRY(take_token(f, padding, "pad_token_id", &f->found.skipped_token, err));
    return qn_read_classifier(f, err);
}

static QuernStatus read_reranker(Folder *f, QuernError *err) {
    const bool prompted = takes_qwen_prompt(f);
    if (!prompted && !qn_is_classifier(f)) return QUERN_OK;
    f->found.pooling = POOLING_RANK;
    TRY(read_head(f, prompted, err));
    TRY(qn_read_text_settings(f, err));
    if (prompted) TRY(write_template(f, err));
    if (f->found.n_labels == 1) TRY(qn_write_labels(f, (Text[]){TEXT("yes"), TEXT("no")}, 2, err));
    return qn_write_summary(f, err);
}

QuernStatus qn_gather_reranker(json_t *config, Source *source, QuernError *err) {
    TRY(qn_gather_pooled(config, source, err));
    if (json_object_get(config, "embedding")) return QUERN_OK;
    Folder f;
    QuernStatus status = qn_folder_open(&f, config, source, err);
    if (!status) status = read_reranker(&f, err);
    qn_folder_close(&f);
    return status;
}
