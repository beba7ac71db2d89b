/* --chat: a prompt from messages, and a conversation on a terminal. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/escape.h"
#include "common/generation.h"

static const GenerationFlags *const flags = &generation_flags;

int generator_check_chat(Generator *g) {
    generation_flags.chat |= flags->system || flags->system_file || flags->template ||
                             flags->template_file || flags->template_variables;
    if (flags->system && flags->system_file)
        return report_usage("--system and --system-file: give only one of them");
    if (flags->template && flags->template_file)
        return report_usage("--chat-template and --chat-template-file: give only one of them");
    if (flags->chat && (flags->no_chat || flags->prompt_ids))
        return report_usage("%s: conflicts with --chat and the flags that imply it",
                            flags->no_chat ? "-no-cnv" : "--prompt-ids");
    g->converses = !flags->prompt_file && !flags->prompts_file && !flags->prompt &&
                   !flags->prompt_ids && isatty(STDIN_FILENO);
    if (g->converses && (!flags->chat || flags->logits_file))
        return report_usage("no prompt: give -p TEXT or -f FILE, or pipe one in");
    return EXIT_OK;
}

bool generator_check_interrupt(Generator *g) {
    return g->interrupted;
}

int32_t generator_batch_size(const Generator *g, int32_t done, int32_t limit) {
    (void)g, (void)done;
    return limit;
}

void generator_close_chat(Generator *g) {
    json_decref(g->messages);
    json_decref(g->variables);
    qn_chat_close(g->chat);
}

static QuernStatus open_template(Generator *g, QuernError *err) {
    const char *given = flags->template;
    if (given && strcmp(given, "chatml") == 0) given = CHATML_TEMPLATE;
    if (given && !strchr(given, '{')) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                     "--chat-template: %.60s is not Jinja, and only chatml is built in", given);
        qn_error_hint(err, "--chat-template-file reads a file");
        return QUERN_ERR_UNSUPPORTED;
    }
    Bytes file = {0};
    if (flags->template_file)
        TRY(generator_read_file(g, input_read_settings, flags->template_file, MAX_PROMPT_BYTES,
                                &file, err));
    const Text source = given ? (Text){given, strlen(given)} : (Text){file.bytes, file.size};
    const QuernStatus status = qn_chat_open(&g->chat, g->vocab, source, err);
    if (status && flags->template_file) qn_error_prefix(err, flags->template_file);
    if (status && !source.data) qn_error_hint(err, "--chat-template-file gives it another");
    free(file.bytes);
    return status;
}

/* A constraint holds from the first token, so the template must not leave a thought open. */
static QuernStatus read_variables(Generator *g, QuernError *err) {
    json_error_t error;
    g->variables = json_loads(flags->template_variables ? flags->template_variables : "{}",
                              JSON_REJECT_DUPLICATES, &error);
    if (!json_is_object(g->variables))
        return FAIL(err, QUERN_ERR_FORMAT, "--chat-template-kwargs: not a JSON object%s%s",
                    g->variables ? "" : ": ", g->variables ? "" : error.text);
    if (!g->constraint.bytes || json_object_get(g->variables, "enable_thinking")) return QUERN_OK;
    return json_object_set_new(g->variables, "enable_thinking", json_false()) ? FAIL_MEMORY(err)
                                                                              : QUERN_OK;
}

static QuernStatus add_message(Generator *g, const char *role, Bytes text, QuernError *err) {
    json_t *content = json_stringn(text.size ? text.bytes : "", text.size);
    if (!content) return FAIL(err, QUERN_ERR_FORMAT, "%s message: not valid UTF-8", role);
    json_t *message = json_pack("{ss so}", "role", role, "content", content);
    return json_array_append_new(g->messages, message) ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus add_system(Generator *g, QuernError *err) {
    Bytes text;
    if (flags->system) {
        TRY(generation_copy_text(&text, flags->system, err));
    } else {
        TRY(generator_read_file(g, input_read_text, flags->system_file, MAX_PROMPT_BYTES, &text,
                                err));
        if (flags->escape) text.size = unescape(text.bytes, text.size);
    }
    const QuernStatus status = add_message(g, "system", text, err);
    free(text.bytes);
    return status;
}

QuernStatus generator_open_chat(Generator *g, QuernError *err) {
    if (!flags->chat) return QUERN_OK;
    TRY(open_template(g, err));
    TRY(read_variables(g, err));
    g->messages = json_array();
    if (!g->messages) return FAIL_MEMORY(err);
    return flags->system || flags->system_file ? add_system(g, err) : QUERN_OK;
}

/* A template may rewrite earlier turns, so the cache is cut to where the tokens still agree. The
 * prompt's last token is always run, for its logits. */
static void reuse_cache(Generator *g) {
    const Prompt reusable = qn_prompt_prefix(g->prompt, g->prompt.length - 1);
    g->n_cached = quern_sequence_cut(g->ctx, 0, qn_prompt_common(g->gen.sequence, reusable));
}

QuernStatus generator_ask(Generator *g, QuernError *err) {
    TRY(add_message(g, "user", g->prompt_text, err));
    const ChatRequest request = {.messages = g->messages, .variables = g->variables};
    ChatPrompt prompt;
    TRY(qn_chat_prompt(g->chat, &request, &prompt, err));
    qn_prompt_free(&g->prompt);
    g->prompt = (Prompt){prompt.ids, (int32_t)MIN(prompt.n_ids, INT32_MAX)};
    g->reply_start = g->grammar ? REPLY_CONTENT : prompt.start;
    prompt.ids = NULL;
    qn_chat_prompt_free(&prompt);
    if (!g->prompt.length) return FAIL(err, QUERN_ERR_FORMAT, "chat template: it wrote nothing");
    return QUERN_OK;
}

/* The template decides what to keep of the reasoning. */
static QuernStatus remember_answer(Generator *g, QuernError *err) {
    Reply *reply;
    ReplyParts parts;
    TRY(qn_reply_new(&reply, g->reply_start, NULL, err));
    const TextStream *answer = &g->gen.stream;
    const Text text = {answer->size ? answer->text : "", answer->size};
    QuernStatus status = qn_reply_feed(reply, text, true, &parts, err);
    if (!status) {
        json_t *message = json_pack("{ss so}", "role", "assistant", "content",
                                    json_bytes(parts.content.data, parts.content.size));
        if (json_array_append_new(g->messages, message) ||
            (parts.reasoning.size &&
             json_object_set_new(message, "reasoning_content",
                                 json_bytes(parts.reasoning.data, parts.reasoning.size))))
            status = FAIL_MEMORY(err);
    }
    qn_reply_free(reply);
    return status;
}

static void invite(const char *prompt) {
    fputs(prompt, stderr);
    fflush(stderr);
}

/* Skips empty lines. The message is empty only at the end of the input. */
static QuernStatus read_message(Generator *g, QuernError *err) {
    Buffer text = {0};
    invite("> ");
    for (int c; (c = getchar()) != EOF && text.size <= MAX_PROMPT_BYTES;) {
        if (c != '\n') {
            buffer_add(&text, &(char){(char)c}, 1);
        } else if (!text.size) {
            invite("> ");
        } else if (text.data[text.size - 1] == '\\') { /* the message goes on in the next line */
            text.data[text.size - 1] = '\n';
            invite("  ");
        } else {
            break;
        }
    }
    if (feof(stdin)) fputc('\n', stderr);
    free(g->prompt_text.bytes);
    g->prompt_text = (Bytes){(char *)text.data, text.size};
    if (flags->escape && text.size) g->prompt_text.size = unescape(g->prompt_text.bytes, text.size);
    if (text.failed) return FAIL_MEMORY(err);
    return ferror(stdin) ? FAIL_ERRNO(err, "standard input") : QUERN_OK;
}

static QuernStatus start_turn(Generator *g, QuernError *err) {
    if (g->gen.finish) TRY(remember_answer(g, err));
    TRY(generator_ask(g, err));
    TRY(generator_shorten_conversation(g, err));
    reuse_cache(g);
    g->prompt_seconds = 0;
    return generator_restart(g, err);
}

int generator_take_turns(Generator *g, GeneratorTurn *turn) {
    if (!g->converses) return turn(g);
    report_note("each line is a message; Ctrl-D ends the conversation");
    for (;;) {
        QuernError err;
        if (read_message(g, &err)) return report_error(&err);
        if (!g->prompt_text.size) return EXIT_OK;
        if (start_turn(g, &err)) return report_error(&err);
        const int status = turn(g);
        if (status || flags->single_turn || g->gen.finish == FINISH_CONTEXT) return status;
    }
}
