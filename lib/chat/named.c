/* The templates that llama.cpp knows by name, as a table from which their Jinja is made. */
#include <stdio.h>

#include "chat/internal.h"
#include "tokenizer/encode.h"
#include "tokenizer/vocab.h"

/* Each field is Jinja, and may be NULL. */
typedef struct NamedTemplate {
    const char *name;
    const char *begin;
    const char *before; /* each message */
    const char *system, *user, *assistant, *tool;
    const char *any;   /* for a role without a field of its own, which is otherwise refused */
    const char *reply; /* opens the assistant's turn */
    bool no_bos;       /* even for a model that wants one */
} NamedTemplate;

#define ROLE "{{ m.role }}"
#define SAID "{{ m.content }}"
#define TRIMMED "{{ m.content | trim }}"
#define IF(condition, text) "{% if " condition " %}" text "{% endif %}"
#define IF_NO_SYSTEM(text) IF("messages[0].role != 'system'", text)
#define AFTER_ANSWER "not loop.first and loop.previtem.role == 'assistant'"
#define IF_NEW_TURN(text) IF("loop.first or " AFTER_ANSWER, text)

/* A model without a system role gets that text at the head of the user's next message. */
#define HOLD_NOTHING "{% set held = namespace(text='') %}"
#define HOLD(value) "{% set held.text = held.text + " value " %}"
#define HELD IF("held.text", "{{ held.text }}\n\n{% set held.text = '' %}")

#define LLAMA2(bos, content)                                                                       \
    .begin = "[INST] ", .before = IF(AFTER_ANSWER, bos "[INST] "), .user = content " [/INST]",     \
    .assistant = content "</s>"
#define LLAMA2_SYSTEM(content) .system = "<<SYS>>\n" content "\n<</SYS>>\n\n"
#define MISTRAL(lead, gap, answer)                                                                 \
    .before = IF_NEW_TURN(lead "[INST]" gap), .system = SAID "\n\n", .user = SAID lead "[/INST]",  \
    .assistant = gap answer "</s>"
#define MISTRAL_V7(gap)                                                                            \
    .system = "[SYSTEM_PROMPT]" gap SAID "[/SYSTEM_PROMPT]", .user = "[INST]" gap SAID "[/INST]",  \
    .assistant = gap SAID "</s>"
#define VICUNA                                                                                     \
    .user = "USER: " SAID "\n", .assistant = "ASSISTANT: " SAID "</s>\n", .reply = "ASSISTANT:"
#define EXAONE                                                                                     \
    .system = "[|system|]" TRIMMED "[|endofturn|]\n", .user = "[|user|]" TRIMMED "\n",             \
    .assistant = "[|assistant|]" TRIMMED "[|endofturn|]\n", .reply = "[|assistant|]"
#define BAILING(end)                                                                               \
    .user = "<role>HUMAN</role>" SAID end, .any = "<role>{{ m.role | upper }}</role>" SAID end

/* For the many that name the role between two marks. */
#define HEADED(open, close, body) .any = open ROLE close body, .reply = open "assistant" close
#define GRANITE HEADED("<|start_of_role|>", "<|end_of_role|>", SAID "<|end_of_text|>\n")

static const NamedTemplate templates[] = {
    {"bailing", BAILING(""), .reply = "<role>ASSISTANT</role>"},
    {"bailing-think", BAILING(""), .reply = "<role>ASSISTANT</role><think>"},
    {"bailing2", .begin = IF_NO_SYSTEM("<role>SYSTEM</role>detailed thinking off<|role_end|>"),
     BAILING("<|role_end|>"), .reply = "<role>ASSISTANT</role>"},
    {"chatglm3", .begin = "[gMASK]sop", .any = "<|" ROLE "|>\n " SAID, .reply = "<|assistant|>"},
    {"chatglm4", .begin = "[gMASK]<sop>", HEADED("<|", "|>\n", SAID)},
    {"chatml", HEADED("<|im_start|>", "\n", SAID "<|im_end|>\n"), .no_bos = true},
    {"command-r", .before = "<|START_OF_TURN_TOKEN|>",
     .system = "<|SYSTEM_TOKEN|>" TRIMMED "<|END_OF_TURN_TOKEN|>",
     .user = "<|USER_TOKEN|>" TRIMMED "<|END_OF_TURN_TOKEN|>",
     .assistant = "<|CHATBOT_TOKEN|>" TRIMMED "<|END_OF_TURN_TOKEN|>",
     .reply = "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"},
    {"deepseek", .system = SAID, .user = "### Instruction:\n" SAID "\n",
     .assistant = "### Response:\n" SAID "\n<|EOT|>\n", .reply = "### Response:\n"},
    {"deepseek-ocr", .any = SAID},
    {"deepseek2", .system = SAID "\n\n", .user = "User: " SAID "\n\n",
     .assistant = "Assistant: " SAID "<｜end▁of▁sentence｜>", .reply = "Assistant:"},
    {"deepseek3", .system = SAID "\n\n", .user = "<｜User｜>" SAID,
     .assistant = "<｜Assistant｜>" SAID "<｜end▁of▁sentence｜>", .reply = "<｜Assistant｜>"},
    {"exaone-moe", HEADED("<|", "|>\n", TRIMMED "<|endofturn|>\n")},
    {"exaone3", EXAONE},
    {"exaone4", EXAONE, .tool = "[|tool|]" TRIMMED "[|endofturn|]\n"},
    {"falcon3", HEADED("<|", "|>\n", SAID "\n")},
    {"gemma", .begin = HOLD_NOTHING, .system = HOLD("m.content | trim"),
     .assistant = "<start_of_turn>model\n" TRIMMED "<end_of_turn>\n",
     .any = "<start_of_turn>" ROLE "\n" HELD TRIMMED "<end_of_turn>\n",
     .reply = "<start_of_turn>model\n"},
    {"gigachat", .begin = "<s>", .system = SAID "<|message_sep|>",
     .user = "user<|role_sep|>" SAID "<|message_sep|>"
             "available functions<|role_sep|>[]<|message_sep|>",
     .assistant = "assistant<|role_sep|>" SAID "<|message_sep|>", .reply = "assistant<|role_sep|>"},
    {"glmedge", .any = "<|" ROLE "|>\n" SAID, .reply = "<|assistant|>"},
    {"gpt-oss", .before = "<|start|>" ROLE "<|message|>", .assistant = SAID "<|return|>",
     .any = SAID "<|end|>", .reply = "<|start|>assistant"},
    {"granite", GRANITE},
    {"granite-4.0", GRANITE},
    {"granite-4.1", GRANITE},
    {"grok-2", .system = "System: " TRIMMED "<|separator|>\n\n",
     .user = "Human: " TRIMMED "<|separator|>\n\n",
     .assistant = "Assistant: " SAID "<|separator|>\n\n", .reply = "Assistant:"},
    {"hunyuan-dense", .system = SAID "<｜hy_place▁holder▁no▁3｜>",
     .user = "<｜hy_User｜>" SAID "<｜hy_Assistant｜>",
     .assistant = "<｜hy_Assistant｜>" SAID "<｜hy_place▁holder▁no▁2｜>"},
    {"hunyuan-moe", .system = "<|startoftext|>" SAID "<|extra_4|>", .assistant = SAID "<|eos|>",
     .any = "<|startoftext|>" SAID "<|extra_0|>"},
    {"hunyuan-vl", .begin = "<｜hy_begin▁of▁sentence｜>",
     .system = SAID "<｜hy_place▁holder▁no▁3｜>", .user = SAID "<｜hy_User｜>",
     .assistant = SAID "<｜hy_Assistant｜>"},
    {"kimi-k2", .user = "<|im_user|>user<|im_middle|>" SAID "<|im_end|>",
     .assistant = "<|im_assistant|>assistant<|im_middle|>" SAID "<|im_end|>",
     .any = "<|im_system|>" ROLE "<|im_middle|>" SAID "<|im_end|>",
     .reply = "<|im_assistant|>assistant<|im_middle|>"},
    {"llama2", LLAMA2("", SAID), .system = SAID "\n"},
    {"llama2-sys", LLAMA2("", SAID), LLAMA2_SYSTEM(SAID)},
    {"llama2-sys-bos", LLAMA2("<s>", SAID), LLAMA2_SYSTEM(SAID)},
    {"llama2-sys-strip", LLAMA2("", TRIMMED), LLAMA2_SYSTEM(TRIMMED)},
    {"llama3", HEADED("<|start_header_id|>", "<|end_header_id|>\n\n", TRIMMED "<|eot_id|>")},
    {"llama4", HEADED("<|header_start|>", "<|header_end|>\n\n", TRIMMED "<|eot|>")},
    {"megrez", HEADED("<|role_start|>", "<|role_end|>", SAID "<|turn_end|>")},
    {"minicpm", .user = "<用户>" TRIMMED "<AI>", .any = TRIMMED},
    {"mistral-v1", MISTRAL(" ", " ", SAID)},
    {"mistral-v3", MISTRAL("", " ", TRIMMED)},
    {"mistral-v3-tekken", MISTRAL("", "", SAID)},
    {"mistral-v7", MISTRAL_V7(" ")},
    {"mistral-v7-tekken", MISTRAL_V7("")},
    {"monarch", .before = IF("not loop.first", "<s>"), .any = ROLE "\n" SAID "</s>\n",
     .reply = "<s>assistant\n"},
    {"openchat", .system = SAID "<|end_of_turn|>",
     .any = "GPT4 Correct {{ m.role | capitalize }}: " SAID "<|end_of_turn|>",
     .reply = "GPT4 Correct Assistant:"},
    {"orion", .begin = HOLD_NOTHING, .system = HOLD("m.content"),
     .user = "Human: " HELD SAID "\n\nAssistant: </s>", .assistant = SAID "</s>"},
    {"pangu-embedded", .begin = IF_NO_SYSTEM("[unused9]系统：[unused10]"), .before = "[unused9]",
     .system = "系统：" SAID "[unused10]", .user = "用户：" SAID "[unused10]",
     .assistant = "助手：" SAID "[unused10]", .tool = "工具：" SAID "[unused10]",
     .reply = "[unused9]助手："},
    {"phi3", HEADED("<|", "|>\n", SAID "<|end|>\n")},
    {"phi4", HEADED("<|im_start|>", "<|im_sep|>", SAID "<|im_end|>")},
    {"rwkv-world", .any = "{{ m.role | capitalize }}: " TRIMMED "\n\n", .reply = "Assistant:"},
    {"seed_oss", .assistant = "<seed:bos>assistant\n" TRIMMED "<seed:eos>",
     HEADED("<seed:bos>", "\n", SAID "<seed:eos>")},
    {"smolvlm", .begin = "<|im_start|>", .system = SAID "\n\n",
     .user = "User: " SAID "<end_of_utterance>\n",
     .assistant = "Assistant: " SAID "<end_of_utterance>\n", .reply = "Assistant:"},
    {"solar-open", .any = "<|begin|>" ROLE "<|content|>" SAID "<|end|>",
     .reply = "<|begin|>assistant"},
    {"vicuna", VICUNA, .system = SAID "\n\n"},
    {"vicuna-orca", VICUNA, .system = "SYSTEM: " SAID "\n"},
    {"yandex", .user = " Пользователь: " SAID "\n\n", .assistant = " Ассистент: " SAID "\n\n",
     .reply = " Ассистент:[SEP]"},
    {"zephyr", HEADED("<|", "|>\n", SAID "<|endoftext|>\n")},
};

/* A name that was saved in a file has a newline after it. */
static const NamedTemplate *find(Text name) {
    while (name.size && is_blank(name.data[name.size - 1])) name.size--;
    for (size_t i = 0; i < COUNT(templates); i++)
        if (text_equal(name, text_of(templates[i].name))) return &templates[i];
    return NULL;
}

QuernStatus qn_chat_check_name(Text source, QuernError *err) {
    if (text_find(source, TEXT("{")) || find(source)) return QUERN_OK;
    char names[sizeof(err->message)];
    size_t size = 0;
    for (size_t i = 0; i < COUNT(templates); i++)
        size += snprintf(names + size, sizeof(names) - size, " %s", templates[i].name);
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "'%.*s' is neither Jinja nor one of these names:%s",
                (int)MIN(source.size, 60), source.data, names);
}

static void add(Buffer *jinja, const char *text) {
    if (text) buffer_add(jinja, text, strlen(text));
}

/* The layouts leave BOS to the tokenizer, but a chat's prompt gets nothing from that. */
static bool lacks_bos(const NamedTemplate *t, const QuernVocab *vocab) {
    if (t->no_bos || !vocab->before.count) return false;
    const char *const starts[] = {t->begin, t->before, t->any, t->user};
    size_t first = 0;
    while (!starts[first]) first++;
    return !text_starts(text_of(starts[first]), qn_token_piece(vocab, vocab->before.ids[0]));
}

bool qn_chat_write_named(Buffer *jinja, Text name, const QuernVocab *vocab) {
    const NamedTemplate *t = find(name);
    if (!t) return false;
    const struct {
        const char *role, *layout;
    } cases[] = {
        {"system", t->system}, {"user", t->user}, {"assistant", t->assistant}, {"tool", t->tool}};

    if (lacks_bos(t, vocab)) add(jinja, "{{ bos_token }}");
    add(jinja, t->begin);
    add(jinja, "{% for m in messages %}");
    add(jinja, t->before);
    bool branches = false;
    for (size_t i = 0; i < COUNT(cases); i++) {
        if (!cases[i].layout) continue;
        add(jinja, branches ? "{% elif m.role == '" : "{% if m.role == '");
        add(jinja, cases[i].role);
        add(jinja, "' %}");
        add(jinja, cases[i].layout);
        branches = true;
    }
    if (branches) add(jinja, "{% else %}");
    add(jinja, t->any ? t->any : "{{ raise_exception('it has no place for the role ' + m.role) }}");
    if (branches) add(jinja, "{% endif %}");
    add(jinja, "{% endfor %}{% if add_generation_prompt %}");
    add(jinja, t->reply);
    add(jinja, "{% endif %}");
    return true;
}
