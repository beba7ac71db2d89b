/* Vocabularies, templates and grammars. */
#include <stdlib.h>
#include <string.h>

#include "base/cpu_set.h"
#include "chat/chat.h"
#include "fuzz.h"
#include "grammar/grammar.h"
#include "sample/sampler.h"

static QuernError err;

static void tokenize(const char *path) {
    static const char text[] = "<s>Hello,  world's 123\r\n\te\xcc\x81 \xc2\xbe \xe4\xb8\xad "
                               "\xf0\x9f\x98\x80\0\xff\xe2\x82 aaaaaaa</s> [CLS] the thin mill ";
    QuernVocab *vocab = NULL;
    int32_t *ids = NULL;
    size_t n, size;
    if (OK(quern_vocab_open(&vocab, path, &err)) &&
        OK(quern_tokenize(vocab, text, sizeof(text) - 1, QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL,
                          &ids, &n, &err)))
        for (size_t i = 0; i < n; i++) {
            const char *piece = quern_token_text(vocab, ids[i], &size);
            touch(piece, size);
        }
    free(ids);
    quern_vocab_close(vocab);
}

void fuzz_vocab(Text input) {
    put_file("vocab.gguf", input, 0);
    tokenize("vocab.gguf");
}

void fuzz_spm(Text input) {
    put_file("tokenizer.model", input, 0);
    tokenize(".");
}

/* RWKV's vocabulary, a zero, and tokenizer_config.json. */
void fuzz_rwkv(Text input) {
    put_file("rwkv_vocab_v20230424.txt", take_part(&input), 0);
    put_file("tokenizer_config.json", input.size ? input : (Text){"{}", 2}, 0);
    tokenize(".");
}

/* tokenizer.json, a zero, and tokenizer_config.json. */
void fuzz_tokenizer(Text input) {
    put_file("tokenizer.json", take_part(&input), 0);
    put_file("tokenizer_config.json", input.size ? input : (Text){"{}", 2}, 0);
    tokenize(".");
}

/* That of the model that scripts/fuzz leaves above the working folder. */
static const QuernVocab *small_vocab(void) {
    static QuernVocab *vocab;
    if (!vocab && quern_vocab_open(&vocab, "../model.gguf", NULL)) abort();
    return vocab;
}

static void divide_reply(const ChatPrompt *prompt, const json_t *tools) {
    Reply *reply = NULL;
    ReplyParts news;
    const size_t half = prompt->size / 2;
    if (OK(qn_reply_new(&reply, prompt->start, tools, &err)) &&
        OK(qn_reply_feed(reply, (Text){prompt->text, half}, false, &news, &err)) &&
        OK(qn_reply_feed(reply, (Text){prompt->text + half, prompt->size - half}, true, &news,
                         &err)))
        touch(news.content.data, news.content.size);
    qn_reply_free(reply);
}

/* The template, and perhaps a zero and a request. What it makes is then read as a reply. */
void fuzz_template(Text input) {
    static const char usual[] =
        "{\"messages\": [{\"role\": \"user\", \"content\": \" a<|endoftext|>\\u00e9\"},"
        "{\"role\": \"assistant\", \"content\": null, \"tool_calls\": [{\"function\":"
        "{\"name\": \"f\", \"arguments\": \"{\\\"x\\\": [1, 2.5]}\"}}]}],"
        "\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"strict\": true,"
        "\"parameters\": {\"required\": [\"x\"], \"additionalProperties\": false, \"properties\": "
        "{\"x\":"
        "{\"anyOf\": [{\"$ref\": \"#\"}, {\"enum\": [[1], {}]}, {\"items\": {\"minimum\": "
        "1}}]}}}}}]}";
    Chat *chat = NULL;
    if (!OK(qn_chat_open(&chat, small_vocab(), take_part(&input), &err))) return;
    if (!input.size) input = (Text){usual, sizeof(usual) - 1};
    json_t *json = json_loadb(input.data, input.size, JSON_ALLOW_NUL, NULL);
    const json_t *messages = json_object_get(json, "messages");
    Text each[] = {TEXT("<|endoftext|>"), TEXT("\n")};
    const size_t n_pictures = MIN(qn_chat_pictures(messages, NULL), COUNT(each));
    const PictureFrames frames = {TEXT("<image>"), TEXT("("), TEXT(")"), each, n_pictures};
    const ChatRequest request = {.messages = messages,
                                 .pictures = n_pictures ? &frames : NULL,
                                 .tools = json_object_get(json, "tools"),
                                 .variables = json_object_get(json, "variables")};
    ChatPrompt prompt;
    if (OK(qn_chat_prompt(chat, &request, &prompt, &err))) divide_reply(&prompt, request.tools);
    qn_chat_prompt_free(&prompt);
    json_decref(json);
    qn_chat_close(chat);
}

enum { N_LOGITS = 288 };

/* Whatever a mask allows must be taken. */
static void walk(Matcher *matcher, uint32_t seed) {
    const uint64_t *mask;
    for (int i = 0; i < 24 && OK(qn_matcher_mask(matcher, &mask, &err)); i++) {
        int32_t token = (int32_t)((seed = seed * 1664525 + 1013904223) >> 8) % N_LOGITS;
        while (!mask_has(mask, token)) token = (token + 1) % N_LOGITS;
        if (quern_token_ends_text(small_vocab(), token)) return;
        if (qn_matcher_advance(matcher, token, &err) == QUERN_ERR_ARGUMENT) abort();
    }
}

/* A schema if it is JSON, and otherwise GBNF. */
void fuzz_grammar(Text input) {
    static Lexicon *lexicon;
    if (!lexicon && qn_lexicon_new(&lexicon, small_vocab(), N_LOGITS, NULL)) abort();
    json_t *schema = json_loadb(input.data, input.size, JSON_ALLOW_NUL, NULL);
    Grammar *grammar = NULL;
    Matcher *matcher = NULL;
    if (OK(schema ? qn_grammar_from_schema(&grammar, lexicon, schema, NULL, NULL, &err)
                  : qn_grammar_new(&grammar, lexicon, input.data, input.size, &err)) &&
        OK(qn_matcher_new(&matcher, grammar, &err)))
        walk(matcher, (uint32_t)input.size);
    qn_matcher_free(matcher);
    qn_grammar_free(grammar);
    json_decref(schema);
}

/* A list of samplers, two of DRY's breakers, and a byte for each token of a history. */
void fuzz_samplers(Text input) {
    enum { MOST = 256 };
    const Text names = take_part(&input), first = take_part(&input);
    const Text breakers[] = {first, take_part(&input)};
    Sampling s = {.base = {.temperature = 0.8f, .top_k = 40, .top_p = 0.9f, .repeat_penalty = 2},
                  .dry = {1, 2, 1, .breakers = breakers, .n_breakers = COUNT(breakers)},
                  .typical_p = 0.9f,
                  .xtc_probability = 0.5f,
                  .vocab = small_vocab()};
    QuernSampler *sampler;
    if (!OK(qn_read_samplers(&s.order, names, false, &err)) &&
        !OK(qn_read_samplers(&s.order, names, true, &err)))
        return;
    if (!OK(qn_sampler_new(&sampler, N_LOGITS, &s, &err))) return;
    static float logits[N_LOGITS];
    int32_t history[MOST], token;
    for (size_t n = 0; n < MIN(input.size, MOST); n++) {
        if (qn_sample_next(sampler, logits, history, n, &token, NULL)) abort();
        history[n] = (uint8_t)input.data[n];
    }
    quern_sampler_free(sampler);
}

/* A mask, a zero, and a list. What they come to must survive being written. */
void fuzz_cpus(Text input) {
    const Text first = take_part(&input);
    char *mask = strndup(first.data, first.size), *list = strndup(input.data, input.size);
    char written[CPU_MASK_SIZE];
    CpuSet set = {0}, again = {0};
    OK(qn_add_cpu_mask(&set, mask, &err));
    OK(qn_add_cpu_list(&set, list, &err));
    qn_write_cpu_mask(written, &set);
    if (qn_add_cpu_mask(&again, written, NULL) || memcmp(&set, &again, sizeof(set)) != 0) abort();
    free(mask);
    free(list);
}
