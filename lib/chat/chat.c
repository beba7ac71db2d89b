/* Opening a model's templates, and making prompts with them. */
#include <stdio.h>
#include <stdlib.h>

#include "chat/internal.h"
#include "tokenizer/encode.h"
#include "tokenizer/rwkv.h"
#include "tokenizer/vocab.h"

#define TEMPLATE_KEY "tokenizer.chat_template"

static bool stored_source(const QuernVocab *vocab, const char *variant, Text *source) {
    char key[160] = TEMPLATE_KEY;
    if (strcmp(variant, "default") != 0) snprintf(key, sizeof(key), TEMPLATE_KEY ".%s", variant);
    if (qn_gguf_text(qn_gguf_key(&vocab->gguf, key), 0, source) && source->size) return true;
    if (vocab->model != qn_rwkv || strcmp(variant, "default") != 0) return false;
    *source = TEXT(RWKV_TEMPLATE);
    return true;
}

static QuernStatus blame_template(QuernStatus status, QuernError *err) {
    if (status) qn_error_prefix(err, "chat template");
    return status;
}

static QuernStatus name_tokens(Chat *chat, QuernError *err) {
    const QuernVocab *v = chat->vocab;
    const struct {
        const char *name, *key;
        int32_t otherwise;
    } roles[] = {
        {"bos_token", GGML_KEY("bos_token_id"), v->before.count ? v->before.ids[0] : NO_TOKEN},
        {"eos_token", GGML_KEY("eos_token_id"), v->eos},
        {"unk_token", GGML_KEY("unknown_token_id"), v->unknown},
        {"pad_token", GGML_KEY("padding_token_id"), NO_TOKEN},
        {"sep_token", GGML_KEY("seperator_token_id"), NO_TOKEN},
        {"mask_token", GGML_KEY("mask_token_id"), NO_TOKEN},
    };
    chat->tokens = json_object();
    chat->usual.tokens = chat->tokens;
    if (!chat->tokens) return FAIL_MEMORY(err);
    for (size_t i = 0; i < COUNT(roles); i++) {
        const int32_t id = qn_vocab_key_id(v, &v->gguf, roles[i].key, roles[i].otherwise);
        if (id == NO_TOKEN) continue;
        const Text text = qn_token_piece(v, id);
        if (json_object_set_new(chat->tokens, roles[i].name,
                                json_stringn_nocheck(text.data, text.size)))
            return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

bool qn_chat_has_template(const QuernVocab *vocab) {
    return stored_source(vocab, "default", &(Text){0});
}

/* Replaces `source` with Jinja that lasts as long as the chat. */
static QuernStatus find_source(Chat *chat, Text *source, QuernError *err) {
    const bool is_given = source->data;
    if (!is_given && !stored_source(chat->vocab, "default", source))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "the model has no chat template (%s)",
                    TEMPLATE_KEY);
    Buffer jinja = {0};
    if (!qn_chat_write_named(&jinja, *source, chat->vocab)) {
        if (!is_given) return blame_template(qn_chat_check_name(*source, err), err);
        buffer_add(&jinja, source->data, source->size);
    }
    chat->copy = (char *)jinja.data;
    *source = (Text){chat->copy, jinja.size};
    return jinja.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus open_chat(Chat *chat, Text source, QuernError *err) {
    const QuernVocab *v = chat->vocab;
    TRY(find_source(chat, &source, err));
    chat->usual.source = source;
    TRY(blame_template(qn_template_compile(&chat->usual.compiled, source, err), err));

    chat->tolerances = malloc(v->n_tokens);
    if (!chat->tolerances) return FAIL_MEMORY(err);
    qn_chat_tolerances(v, chat->tolerances);
    qn_chat_guard_tags(v, source, chat->tolerances);
    for (size_t i = 0; i < v->gguf.n_keys; i++)
        if (text_starts(text_of(v->gguf.keys[i].name), TEXT(TEMPLATE_KEY)) &&
            qn_gguf_text(&v->gguf.keys[i], 0, &source))
            qn_chat_guard_tags(v, source, chat->tolerances);
    return name_tokens(chat, err);
}

QuernStatus qn_chat_open(Chat **chat, const QuernVocab *vocab, Text source, QuernError *err) {
    *chat = calloc(1, sizeof(**chat));
    if (!*chat) return FAIL_MEMORY(err);
    (*chat)->vocab = vocab;
    const QuernStatus status = open_chat(*chat, source, err);
    if (status) {
        qn_chat_close(*chat);
        *chat = NULL;
    }
    return status;
}

void qn_chat_close(Chat *chat) {
    if (!chat) return;
    qn_template_free(chat->usual.compiled);
    json_decref(chat->tokens);
    free(chat->tolerances);
    free(chat->copy);
    free(chat);
}

Text qn_chat_source(const Chat *chat) {
    return chat->usual.source;
}

Text qn_chat_token_text(const Chat *chat, int32_t id) {
    const QuernVocab *v = chat->vocab;
    Text text;
    text.data = quern_token_text(v, id, &text.size);
    if (text.size || id < 0 || id >= v->n_tokens || quern_token_ends_text(v, id)) return text;
    return qn_reply_looks_for(qn_token_piece(v, id)) ? qn_token_piece(v, id) : text;
}

/* A named template is compiled for each request, so that a bad one spoils no other. */
static QuernStatus choose_template(const Chat *chat, const ChatRequest *request, ChatTemplate *t,
                                   QuernError *err) {
    const char *name = request->variant;
    if (!name) name = json_array_size(request->tools) ? "tool_use" : "default";
    Text source;
    *t = chat->usual;
    if (!strcmp(name, "default")) return QUERN_OK;
    if (!chat->copy && stored_source(chat->vocab, name, &source)) {
        t->source = source;
        return blame_template(qn_template_compile(&t->compiled, source, err), err);
    }
    if (!request->variant) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "chat template '%.80s': is not one of the model's", name);
}

static size_t without_blanks(const char *text, size_t size) {
    while (size && is_blank(text[size - 1])) size--;
    return size;
}

/* Where the last `word` ends; 0 if there is none. */
static size_t after_last(Text text, Text word) {
    while (text.size && !text_ends(text, word)) text.size--;
    return text.size;
}

static QuernStatus cut_at_mark(Rendering *out, QuernError *err) {
    const Text mark = {CONTINUE_MARK, strlen(CONTINUE_MARK) - 1};
    const size_t end = after_last((Text){out->text, out->size}, mark);
    if (!end)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "chat template: leaves out the last message, so that cannot be continued");
    out->size = end - mark.size;
    if (out->text[end] != ' ') out->size = without_blanks(out->text, out->size);
    out->text[out->size] = 0;
    return QUERN_OK;
}

static ReplyStart find_start(const Rendering *out, bool continues) {
    const Text text = {out->text, without_blanks(out->text, out->size)};
    size_t start = out->size;
    while (continues && start && out->origins[start - 1] == FROM_ASSISTANT) start--;
    const Text begun = {out->text + start, out->size - start};
    for (int i = 0; i < N_REASONING_TAGS; i++) {
        const Text open = text_of(qn_reasoning_tags[i].open),
                   close = text_of(qn_reasoning_tags[i].close);
        if ((text_ends(text, open) && out->origins[text.size - 1] != FROM_DATA) ||
            after_last(begun, open) > after_last(begun, close))
            return (ReplyStart)(REPLY_REASONING + i);
    }
    return begun.size ? REPLY_CONTENT : REPLY_FRESH;
}

static QuernStatus append(Rendering *out, Text more, QuernError *err) {
    const size_t size = out->size + more.size;
    char *text = calloc(size + 1, 2);
    if (!text) return FAIL_MEMORY(err);
    memcpy(text, out->text, out->size);
    memcpy(text + out->size, more.data, more.size);
    uint8_t *origins = memcpy(text + size + 1, out->origins, out->size);
    free(out->text);
    *out = (Rendering){text, origins, size};
    return QUERN_OK;
}

static QuernStatus close_reasoning(Rendering *out, ReplyStart *start, QuernError *err) {
    if (*start < REPLY_REASONING) return QUERN_OK;
    const int kind = (int)*start - REPLY_REASONING;
    *start = REPLY_FRESH;
    return append(
        out, kind ? text_of(qn_reasoning_tags[kind].close) : TEXT("\n" THINK_CLOSE "\n\n"), err);
}

static QuernStatus end_prompt(Rendering *out, const ChatRequest *request, ReplyStart *start,
                              QuernError *err) {
    const ChatEnding ending = request->ending;
    if (ending == CHAT_CONTINUE) TRY(cut_at_mark(out, err));
    *start = find_start(out, ending == CHAT_CONTINUE);
    if (ending == CHAT_CALL || request->closes_reasoning) TRY(close_reasoning(out, start, err));
    if (ending != CHAT_CALL) return QUERN_OK;
    *start = REPLY_CALL;
    return append(out, TEXT(CALL_OPEN "\n"), err);
}

/* Returns whether any tool got a description. */
static bool describe_tools(const json_t *tools) {
    bool changed = false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = (json_t *)qn_tool_function(json_array_get(tools, i));
        if (json_is_absent(json_object_get(function, "description")))
            changed |= !json_object_set_new(function, "description", json_string(""));
    }
    return changed;
}

/* A tool need not have a description, but some templates fail without one. Others print all its
 * keys. */
static QuernStatus render(const ChatTemplate *t, json_t *variables, Rendering *out,
                          QuernError *err) {
    QuernStatus status;
    do status = qn_template_render(t->compiled, t->tokens, variables, qn_chat_origin, out, err);
    while (status && status != QUERN_ERR_MEMORY &&
           describe_tools(json_object_get(variables, "tools")));
    return blame_template(status, err);
}

QuernStatus qn_chat_prompt(const Chat *chat, const ChatRequest *request, ChatPrompt *prompt,
                           QuernError *err) {
    ChatTemplate t;
    json_t *variables = NULL;
    Rendering out = {0};
    *prompt = (ChatPrompt){0};
    QuernStatus status = choose_template(chat, request, &t, err);
    if (!status) status = qn_chat_variables(&variables, &t, request, err);
    if (!status) status = render(&t, variables, &out, err);
    if (!status && request->pictures) status = qn_chat_frame_pictures(&out, request->pictures, err);
    if (!status) status = end_prompt(&out, request, &prompt->start, err);
    if (!status && !request->text_only)
        status = qn_chat_encode(chat, &out, request->max_tokens, prompt, err);
    prompt->text = out.text;
    prompt->size = out.size;
    const size_t n_ids = prompt->n_ids;
    if (status) qn_chat_prompt_free(prompt);
    if (status == QUERN_ERR_FULL) prompt->n_ids = n_ids;
    if (t.compiled != chat->usual.compiled) qn_template_free(t.compiled);
    json_decref(variables);
    return status;
}

void qn_chat_prompt_free(ChatPrompt *prompt) {
    free(prompt->text);
    free(prompt->ids);
    *prompt = (ChatPrompt){0};
}
